"""This rank's part of the model: for norms, for saving and for loading."""

from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from lightning_dp.checkpoint.reading import read_box
from lightning_dp.engine.local_gradients import LocalGradients
from lightning_dp.strategies.fsdp2 import float8
from lightning_dp.strategies.fsdp2.shard import Shard, allow_raw_reads, bare, current, part_as_shard
from lightning_dp.strategies.fsdp2.spread import Team
from lightning_dp.strategies.patches import override_on


def local_gradients(params: Iterable[Tensor], team: Team, per_rank: Collection[int]) -> LocalGradients:
    """Of the ranks that hold the same elements, only the first counts them."""
    gradients = LocalGradients(team.everyone, sharded=True)
    first_replica, first_part = (team.mesh.get_local_rank(name) == 0 for name in ("replicate", "tensor"))
    with bare():
        for param in params:
            grad = param.grad
            if isinstance(grad, DTensor) and grad._local_tensor.numel():
                names = grad.device_mesh.mesh_dim_names or ()
                split = "tensor" in names and not grad.placements[-1].is_replicate()
                counts = first_replica and (first_part or split)
                (gradients.pieces if counts else gradients.copies).append(grad._local_tensor)
            elif grad is not None and not isinstance(grad, DTensor) and grad.numel():
                counted = gradients.pieces if id(param) in per_rank else gradients.replicated
                counted.append(grad._values() if grad.is_sparse else grad)
    return gradients


def plain(value: Any) -> Any:
    """A DTensor without our class or torchao's wrapper, which a checkpoint must not need."""
    if not isinstance(value, DTensor):
        return value
    # Not `from_local`, which would move an offloaded shard to the GPU.
    return DTensor(float8.plain(value._local_tensor).detach(), value._spec, requires_grad=False)


class Unlisted(dict[str, Any]):
    """A module's parameters, of which `nn.Module.to` does not come across the hidden ones."""

    def __init__(self, params: dict[str, Any], is_hidden: Callable[[Any], bool]) -> None:
        super().__init__(dict.items(params))
        self._is_hidden = is_hidden

    def items(self) -> Any:
        return [(name, param) for name, param in super().items() if not self._is_hidden(param)]


def keep_sharded(module: nn.Module) -> None:
    """Under `load_state_dict(assign=True)` and `to`, which would make new parameters."""
    module.register_load_state_dict_pre_hook(_load_parts)
    module._register_state_dict_hook(_mark_entries)
    vars(module)["_apply"] = partial(_apply, module)


def _mark_entries(module: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    for name in module._parameters:
        allow_raw_reads(state_dict.get(prefix + name))


def _apply(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    def is_sharded(param: Tensor | None) -> bool:
        return param is not None and isinstance(current(param), Shard)

    for shard in map(current, filter(is_sharded, module._parameters.values())):
        sample = shard._spread.local.new_empty([1] * shard.ndim)
        team, converted = shard._spread.team, convert(sample)
        is_in_use = converted.dtype in (
            sample.dtype,
            None if team.settings.autocasts else team.settings.low_dtype,
        )
        if not is_in_use or converted.device not in (sample.device, team.settings.device):
            raise RuntimeError(
                f"{shard._spread} is sharded, and cannot change its device or dtype. Convert a "
                "`copy.deepcopy` of the model, or use `strategy='ldp_zero2'`."
            )
    if isinstance(module, FSDPModule):
        module.reshard()  # now, or its shards would go to the stand-in below
    with ExitStack() as undo:
        override_on(module, "_parameters", Unlisted(module._parameters, is_sharded), undo)
        return type(module)._apply(module, convert, recurse)


def _load_parts(module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    for name, shard in module._parameters.items() if metadata.get("assign_to_params_buffers") else ():
        value = state_dict.get(prefix + name)
        if isinstance(shard, Shard) and isinstance(value, Tensor) and value.shape == shard.shape:
            state_dict[prefix + name] = shard.detach().copy_(value.detach())


def optimizer_state_for(param: Tensor | None, whole: Any) -> Any:
    """One entry of a parameter's state, placed as the optimizer would have made it."""
    if not isinstance(whole, Tensor):
        return whole
    if isinstance(param, Shard) and whole.shape == param.shape:
        return plain(part_as_shard(whole, param))
    return read_box(whole, [0] * whole.ndim, whole.shape) if not whole.is_sparse else whole.clone()
