"""This rank's part of a DTensor: for norms, for saving and for loading."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from lightning_dp.checkpoint.reading import read_box
from lightning_dp.comm.transport import Transport
from lightning_dp.engine.local_gradients import LocalGradients
from lightning_dp.strategies.fsdp2 import float8


def local_gradients(params: Iterable[Tensor], mesh: DeviceMesh, transport: Transport) -> LocalGradients:
    """Of the ranks that hold the same elements, only the first counts them."""
    gradients = LocalGradients(transport, sharded=True)
    first_replica, first_part = (mesh.get_local_rank(name) == 0 for name in ("replicate", "tensor"))
    for param in params:
        if isinstance(grad := param.grad, DTensor) and grad._local_tensor.numel():
            names = grad.device_mesh.mesh_dim_names or ()
            split = "tensor" in names and not grad.placements[-1].is_replicate()
            counts = first_replica and (first_part or split)
            (gradients.pieces if counts else gradients.copies).append(grad._local_tensor)
    return gradients


def plain(value: Any) -> Any:
    """`value` without torchao's wrapper, which a checkpoint must not need."""
    if isinstance(value, DTensor) and (local := float8.plain(value._local_tensor)) is not value._local_tensor:
        return _like(value, local.detach())
    return value


@torch.no_grad()
def _fill(target: Tensor, whole: Any) -> None:
    """Copy this rank's part of a whole tensor, which may still be on disk."""
    local = float8.plain(target._local_tensor) if isinstance(target, DTensor) else target
    if local.numel():
        local.copy_(read_box(whole, _offsets(target), list(local.shape)))


def accept_whole_weights(model: nn.Module) -> None:
    """Let `load_state_dict` take ordinary tensors, of which each rank reads its part."""
    for module in model.modules():
        if own := dict(module.named_parameters(recurse=False, remove_duplicate=False)):
            module.register_load_state_dict_pre_hook(partial(_load_parts, own))


def _load_parts(own: dict[str, Any], _: nn.Module, state_dict: dict[str, Any], prefix: str, *__: Any) -> None:
    for name, shard in own.items():
        value = state_dict.get(prefix + name)
        if isinstance(value, Tensor) and not isinstance(value, DTensor) and value.shape == shard.shape:
            _fill(shard, value)
            state_dict[prefix + name] = shard.detach()


def optimizer_state_for(param: Tensor | None, whole: Any) -> Any:
    """One entry of a parameter's state, placed as the optimizer would have made it."""
    if not isinstance(whole, Tensor):
        return whole
    if not isinstance(param, DTensor) or not whole.shape:
        return read_box(whole, [0] * whole.ndim, whole.shape)
    if whole.shape == param.shape:
        state = _like(param, torch.empty(param._local_tensor.shape, dtype=param.dtype, device=param.device))
    else:  # such as a statistic of each row
        state = param.new_empty(whole.shape)
    _fill(state, whole)
    return state


def _like(template: DTensor, local: Tensor) -> Tensor:
    # Not `from_local`, which would move an offloaded shard to the GPU.
    return DTensor(local, template._spec, requires_grad=False)


def _offsets(tensor: Tensor) -> list[int]:
    offsets, sizes = [0] * tensor.ndim, list(tensor.shape)
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        for axis in reversed(range(mesh.ndim)):  # `fully_shard` cuts what tensor parallelism has cut
            if (dim := getattr(tensor.placements[axis], "dim", None)) is not None:
                sizes[dim] = -(-sizes[dim] // mesh.size(axis))
                offsets[dim] += mesh.get_local_rank(axis) * sizes[dim]
    return offsets
