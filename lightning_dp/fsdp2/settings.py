"""`FSDP2Strategy`'s settings: the checks of its arguments, the device mesh, and FP8 through torchao.

The checks accept all the forms that Lightning's `FSDPStrategy` takes.
"""

from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_dp import _values
from lightning_dp.comm.groups import device_timeout
from lightning_dp.comm.topology import open_group

SHARDING_STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2")

_ALL_ARE_SHARDED = "every parameter is sharded; freeze those that should not train"
_REPLACEMENTS = {
    "ignored_modules": _ALL_ARE_SHARDED,
    "ignored_states": _ALL_ARE_SHARDED,
    "param_init_fn": "give each module that is built on the meta device a `reset_parameters()`",
    "device_id": "choose devices with `Trainer(devices=...)`",
}
_TILE = 16  # FP8 kernels need both sides of a weight to be multiples of this.


class MeshShape(NamedTuple):
    """The mesh's sizes. The ranks of a tensor-parallel group are consecutive, as are those of a replica."""

    replicate: int
    shard: int
    tensor: int


@dataclass(frozen=True)
class ShardingSettings:
    """How a model is sharded. It cannot change while the model stays sharded."""

    mesh: MeshShape
    device: torch.device
    precision: str
    reshard_after_forward: bool
    cpu_offload: bool
    float8: bool

    @property
    def low_dtype(self) -> torch.dtype | None:
        """The 16-bit dtype that weights are gathered in, if any. The shards stay fp32."""
        return {"bf16": torch.bfloat16, "16": torch.float16}.get(self.precision.partition("-")[0])

    @property
    def autocasts(self) -> bool:
        return self.precision.endswith("-mixed")


def choose_mesh(
    sharding_strategy: str, requested: tuple[int, int] | None, tensor: int, nodes: int, ranks_per_node: int
) -> MeshShape:
    world_size = nodes * ranks_per_node
    data_parallel, remainder = divmod(world_size, tensor)
    if remainder:
        raise ValueError(f"`tensor_parallel_size={tensor}` must divide the number of ranks, {world_size}.")
    if requested is not None:
        if requested[0] * requested[1] != data_parallel:
            raise ValueError(
                f"`device_mesh={requested}` must multiply to the number of data-parallel ranks, "
                f"{data_parallel}."
            )
        return MeshShape(*requested, tensor)
    if sharding_strategy == "NO_SHARD":
        return MeshShape(data_parallel, 1, tensor)
    if "HYBRID" not in sharding_strategy:
        return MeshShape(1, data_parallel, tensor)
    if ranks_per_node % tensor:
        raise ValueError(
            f"`tensor_parallel_size={tensor}` does not divide a node's {ranks_per_node} ranks, so "
            f"{sharding_strategy} cannot shard within nodes. Give `device_mesh=(replicas, shards)`."
        )
    return MeshShape(nodes, ranks_per_node // tensor, tensor)


# A process's models share the mesh, since nothing ever closes its groups.
@lru_cache(maxsize=1)
def open_mesh(
    world: dist.ProcessGroup, device_type: str, shape: MeshShape, timeout: timedelta | None
) -> DeviceMesh:
    """Make only this rank's groups. torch would make those of every row, and with its default timeout."""
    ranks = torch.tensor(dist.get_process_group_ranks(world), dtype=torch.int, device="cpu").view(*shape)
    own: list[Any] = [int(index) for index in (ranks == dist.get_rank()).nonzero()[0]]
    timeout = device_timeout(timeout, dist.get_backend(world))
    groups = [
        open_group(name, timeout, None, ranks[(*own[:dim], slice(None), *own[dim + 1 :])].tolist())
        for dim, name in enumerate(MeshShape._fields)
    ]
    return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=MeshShape._fields)


def refuse_unless_none(**given: Any) -> None:
    for name, value in given.items():
        if _values.optional(value) is not None:
            raise ValueError(f"`{name}={value!r}` is not supported: {_REPLACEMENTS[name]}.")


def sharding_strategy_name(value: Any) -> str:
    name = getattr(value, "name", value)  # It may be torch's enum.
    return _values.one_of("sharding_strategy", name, SHARDING_STRATEGIES)


def offloads(value: Any) -> bool:
    value = _values.optional(value)
    return _values.flag("cpu_offload", False if value is None else getattr(value, "offload_params", value))


def compile_options(value: Any) -> dict[str, Any] | None:
    if isinstance(value, dict):
        names = ("backend", "dynamic", "fullgraph", "mode", "options")
        return {_values.one_of("compile", name, names): _values.optional(value[name]) for name in value}
    return {} if _values.flag("compile", value) else None


def mesh_shape(value: Any, sharding_strategy: str) -> tuple[int, int] | None:
    if _values.optional(value) is None:
        return None
    shape = getattr(value, "shape", value)  # It may be a `DeviceMesh`.
    if not (isinstance(shape, tuple | list) and len(shape) == 2 and all(map(is_count, shape))):
        raise ValueError(f"`device_mesh={value!r}` is not valid. Give two counts: (replicas, shards).")
    if sharding_strategy == "NO_SHARD" and shape[1] > 1:
        raise ValueError(f"`device_mesh={value!r}` has shards. Use `sharding_strategy='HYBRID_SHARD'`.")
    return shape[0], shape[1]


def is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def require_torchao() -> None:
    if find_spec("torchao") is None:
        raise ModuleNotFoundError("`float8=True` needs torchao: `pip install torchao`.")


def choose_float8_layers(
    model: nn.Module, paths: set[str], blocks: list[nn.Module], settings: ShardingSettings
) -> set[str]:
    """Return the `paths` that can compute in FP8. The layers outside blocks are too sensitive for it."""
    device = settings.device
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise ValueError(
            f"`float8=True` needs compute capability 8.9, which {torch.cuda.get_device_name(device)} lacks. "
            "Use `precision='bf16-mixed'` alone."
        )
    modules = {path: model.get_submodule(path) for path in paths}
    chosen = {
        path
        for path, module in modules.items()
        if type(module) is nn.Linear
        and module not in blocks
        and module.in_features % _TILE == module.out_features % _TILE == 0
    }
    if not chosen:
        raise ValueError(
            f"`float8=True` found no `nn.Linear` inside a block whose sizes are multiples of {_TILE}. "
            "Choose blocks that have some with `auto_wrap_policy`, or leave `float8` off."
        )
    return chosen


def convert_to_float8(model: nn.Module, path: str, settings: ShardingSettings, split: bool) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training  # type: ignore[import-untyped]

    linear = model.get_submodule(path)
    assert isinstance(linear, nn.Linear)
    # torchao's all-gather does not pad, and it would scale each tensor-parallel part differently.
    gathers = settings.mesh.shard > 1 and linear.out_features % settings.mesh.shard == 0 and not split
    config = Float8LinearConfig(
        enable_fsdp_float8_all_gather=gathers, emulate=settings.device.type == "cpu", pad_inner_dim=True
    )
    model.set_submodule(path, convert_to_float8_training(linear, config=config).train(linear.training))


def without_float8(local: Tensor) -> Tensor:
    """Return a shard without torchao's wrapper, which casts it for the all-gather."""
    return local._tensor if hasattr(local, "fsdp_pre_all_gather") else local  # type: ignore[attr-defined]
