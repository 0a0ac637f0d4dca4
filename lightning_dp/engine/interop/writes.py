"""Keep users' writes to weights from being lost, in `full_parameters()` or through a stale view."""

import warnings
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from lightning_dp.comm.control import ControlPlane, Op
from lightning_dp.comm.errors import RanksDisagreeError
from lightning_dp.comm.messages import broadcast_tensors
from lightning_dp.engine.interop.guard import is_guarded
from lightning_dp.engine.quantised.weights import is_quantised, quantised_weights
from lightning_dp.engine.registry import saved_buffers
from lightning_dp.engine.zero3.units import unit_of
from lightning_dp.engine.zero3.weights import checksum

_UNCHANGED = -(2**63)


@contextmanager
def sharing_writes(
    module: nn.Module, per_rank: Collection[int], control: ControlPlane, device: torch.device
) -> Iterator[None]:
    """Give all ranks what one of them writes in this context, as when rank 0 loads weights.

    All ranks must enter it. `per_rank` has the ids of the tensors that are not synchronised.
    """
    before = {name: checksum(tensor) for name, tensor in _tensors(module, per_rank).items()}
    yield
    control.negotiate(Op.FULL_PARAMETERS)
    names, tensors = control.share(list(before)), _tensors(module, per_rank)
    flags = []
    for name in names:
        now = checksum(tensors[name]) >> 1 if name in tensors and name in before else None
        is_changed = now is not None and now != before[name] >> 1
        flags += [now, ~now, control.world_size - control.rank] if is_changed and now else [_UNCHANGED] * 3
    agreed = control.maximum(flags)
    by_source: dict[int, list[Tensor]] = {}
    for name, highest, inverse_of_lowest, source_from_end in zip(names, *[iter(agreed)] * 3, strict=True):
        if source_from_end != _UNCHANGED and highest == ~inverse_of_lowest:
            by_source.setdefault(control.world_size - source_from_end, []).append(tensors[name])
        elif source_from_end != _UNCHANGED and isinstance(tensors[name], nn.Parameter):
            raise RanksDisagreeError(
                f"The ranks wrote different values to '{name}' inside `full_parameters()`. Write it on one "
                "rank, or alike on all."
            )
    for source, changed in sorted(by_source.items()):
        broadcast_tensors(changed, control.device_group, device, source)


def _tensors(module: nn.Module, per_rank: Collection[int]) -> dict[str, Tensor]:
    buffers = ((full_name, owner._buffers[name]) for full_name, owner, name in saved_buffers(module))
    params = (pair for pair in module.named_parameters() if not is_quantised(pair[1]))
    components = (
        (f"{weight.names[0]} ({name})", component)
        for weight in quantised_weights(module)
        for name, component in weight.components().items()
        if id(weight.tensor) not in per_rank
    )
    return {
        name: tensor
        for name, tensor in (*params, *buffers, *components)
        if tensor is not None and id(tensor) not in per_rank and _is_dense(tensor)
    }


def _is_dense(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or (is_guarded(tensor) and unit_of(tensor)):
        return False
    is_plain = type(tensor) is Tensor or issubclass(type(tensor), nn.Parameter)
    return is_plain and tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)


class EarlierViews:
    """Warns if user code keeps a view of a weight that set-up has since moved into a bucket or a shard."""

    def __init__(self) -> None:
        self._storages: list[tuple[str, weakref.ref[torch.UntypedStorage]]] = []

    def note(self, module: nn.Module) -> None:
        """Remember the parameters' storages. Call it before the weights move."""
        for name, param in module.named_parameters():
            if (storage := _storage_of(param)) is not None:
                self._storages.append((name, weakref.ref(storage)))

    def warn_if_kept(self, module: nn.Module) -> None:
        """Warn if an old storage is still alive. Call it once set-up itself holds none of them."""
        storages, self._storages = self._storages, []
        kept = [(name, storage) for name, reference in storages if (storage := reference()) is not None]
        if not kept:
            return
        in_use = [_storage_of(tensor) for tensor in chain(module.parameters(), module.buffers())]
        addresses = {storage._cdata for storage in in_use if storage is not None}
        if (name := next((name for name, old in kept if old._cdata not in addresses), None)) is not None:
            warn_of_cut_off_views(f"Set-up has moved '{name}' in memory.")


def warn_of_cut_off_views(cause: str) -> None:
    warnings.warn(
        f"{cause} Your code keeps a view from before, such as its `.data` or a `state_dict()`, which no "
        "longer follows training, and writes to which are lost. If it should follow, take it again, in "
        "`on_train_start` or later.",
        stacklevel=1,
    )


def _storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    if type(tensor) not in (Tensor, nn.Parameter) or unit_of(tensor) is not None:
        return None
    return tensor.untyped_storage() if tensor.layout == torch.strided and not tensor.is_meta else None
