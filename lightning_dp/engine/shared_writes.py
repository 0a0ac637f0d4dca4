"""Give all ranks what one of them writes while it holds the whole model, as when rank 0 loads weights."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lightning_dp.comm.broadcast import broadcast_tensors
from lightning_dp.comm.control import ControlPlane, Intent
from lightning_dp.comm.errors import RanksDisagreeError
from lightning_dp.engine.buffers import saved_buffers
from lightning_dp.engine.guard import is_guarded
from lightning_dp.engine.paged_weights import checksum
from lightning_dp.engine.unit import unit_of

_NOTHING = -(2**63)


@contextmanager
def sharing_writes(
    module: nn.Module, per_rank: Collection[int], control: ControlPlane, device: torch.device
) -> Iterator[None]:
    """All ranks must enter it. `per_rank` has the ids of the tensors of which each rank has its own."""
    before = {name: checksum(tensor) for name, tensor in _tensors(module, per_rank).items()}
    yield
    control.meet(Intent.FULL_PARAMETERS)
    names, tensors = control.share(list(before)), _tensors(module, per_rank)
    flags = []
    for name in names:
        now = checksum(tensors[name]) >> 1 if name in tensors and name in before else None
        is_changed = now is not None and now != before[name] >> 1
        flags += [now, ~now, control.world_size - control.rank] if is_changed and now else [_NOTHING] * 3
    agreed = control.maximum(flags)
    by_source: dict[int, list[Tensor]] = {}
    for name, highest, inverse_of_lowest, source_from_end in zip(names, *[iter(agreed)] * 3, strict=True):
        if source_from_end != _NOTHING and highest == ~inverse_of_lowest:
            by_source.setdefault(control.world_size - source_from_end, []).append(tensors[name])
        elif source_from_end != _NOTHING and isinstance(tensors[name], nn.Parameter):
            raise RanksDisagreeError(
                f"The ranks wrote different values to '{name}' inside `full_parameters()`. Write it on one "
                "rank, or alike on all."
            )
    for source, changed in sorted(by_source.items()):
        broadcast_tensors(changed, control.device_group, device, source)


def _tensors(module: nn.Module, per_rank: Collection[int]) -> dict[str, Tensor]:
    buffers = ((full_name, owner._buffers[name]) for full_name, owner, name in saved_buffers(module))
    return {
        name: tensor
        for name, tensor in (*module.named_parameters(), *buffers)
        if tensor is not None and id(tensor) not in per_rank and _is_dense(tensor)
    }


def _is_dense(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or (is_guarded(tensor) and unit_of(tensor)):
        return False
    is_plain = type(tensor) is Tensor or issubclass(type(tensor), nn.Parameter)
    return is_plain and tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)
