"""Shard a model a block at a time, so that no device ever holds all of it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from lightning_dp.comm.broadcast import broadcast_tensors
from lightning_dp.strategies.fsdp2 import float8, meta_start, shards
from lightning_dp.strategies.fsdp2.limits import check_unit
from lightning_dp.strategies.fsdp2.settings import MeshShape, Settings
from lightning_dp.strategies.fsdp2.sharded_model import Root, ShardedModel
from lightning_dp.strategies.fsdp2.unit import Unit
from lightning_dp.strategies.patches import override_on


class Place(NamedTuple):
    """Where a parameter is registered. Unlike a reference, it does not keep the whole tensor alive."""

    path: str
    attribute: str

    def owner(self, model: nn.Module) -> nn.Module:
        return model.get_submodule(self.path)

    def parameter(self, model: nn.Module) -> nn.Parameter:
        return getattr(self.owner(model), self.attribute)

    def __str__(self) -> str:
        return f"{self.path}.{self.attribute}".lstrip(".")


Places = list[Place]  # of one parameter: several if it is tied


def shard_model(
    model: nn.Module, blocks: list[nn.Module], styles: dict[str, ParallelStyle], settings: Settings
) -> ShardedModel:
    """`styles` says how to split modules for tensor parallelism, by their paths."""
    members, tied = _assign(model, blocks)
    for parameters in members.values():
        check_unit({str(places[0]): places[0].parameter(model) for places in parameters}, settings)
    sharder = _Sharder(model, styles, settings)
    if settings.float8:
        untied = [places[0] for block in blocks for places in members[block] if len(places) == 1]
        sharder.float8_paths = float8.choose(model, {place.path for place in untied}, blocks, settings)
    _place_buffers(model, settings)
    sharder.prepare(members[model])
    root = Root(model, [places[0].parameter(model) for places in tied])
    units = []
    for number, block in reversed(list(enumerate(blocks, 1))):  # inner blocks first
        sharder.prepare(members[block])
        # The last block's backward follows its forward at once, so releasing it would save nothing.
        reshard = settings.reshard_after_forward and number < len(blocks)
        units.append(sharder.shard(number, block, members[block], set(root.tied), reshard))
    units.append(sharder.shard(0, root, members[model], set(), reshard=False))
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            # cuDNN would move the gathered weights to a buffer that later gathers do not reach.
            vars(module)["flatten_parameters"] = lambda: None
            module._init_flat_weights()
    shards.accept_whole_weights(model)
    return ShardedModel(model, units[::-1], sharder.mesh, settings)


class _Sharder:
    def __init__(self, model: nn.Module, styles: dict[str, ParallelStyle], settings: Settings) -> None:
        self.mesh = init_device_mesh(settings.device.type, settings.mesh, mesh_dim_names=MeshShape._fields)
        self.float8_paths: set[str] = set()
        self._model = model
        self._styles = styles
        self._settings = settings
        self._attributes: dict[Place, dict[str, object]] = {}
        for path, style in styles.items():
            if next(model.get_submodule(path).parameters(recurse=False), None) is None:
                parallelize_module(model.get_submodule(path), self.mesh["tensor"], style)

    def prepare(self, parameters: list[Places]) -> None:
        """Give a unit rank 0's values, then FP8 and tensor parallelism, which `fully_shard` builds on."""
        model, settings = self._model, self._settings
        params = [places[0].parameter(model) for places in parameters]
        for places, param in zip(parameters, params, strict=True):
            meta_start.make_whole(param)
            self._attributes[places[0]] = dict(vars(param))
            # The optimizer steps fp32 weights.
            upcast = settings.low_dtype and param.requires_grad and param.itemsize == 2
            param.data = param.data.to(settings.device, torch.float32 if upcast else None).contiguous()
        broadcast_tensors(params, dist.group.WORLD, settings.device)
        for path in dict.fromkeys(places[0].path for places in parameters):
            if path in self.float8_paths:
                float8.convert(model, path, settings, split=path in self._styles)
            if path in self._styles:
                module = model.get_submodule(path)
                parallelize_module(module, self.mesh["tensor"], self._styles[path], src_data_rank=None)

    def shard(
        self,
        number: int,
        module: nn.Module,
        parameters: list[Places],
        others: set[nn.Parameter],
        reshard: bool,
    ) -> Unit:
        model, settings = self._model, self._settings
        hooks = [places[0].parameter(model)._backward_hooks or {} for places in parameters]
        offload = CPUOffloadPolicy(pin_memory=settings.device.type != "cpu")
        fully_shard(
            module,
            mesh=self.mesh["replicate", "shard"] if settings.mesh.replicate > 1 else self.mesh["shard"],
            reshard_after_forward=reshard,
            mp_policy=_precision_policy(settings),
            offload_policy=offload if settings.cpu_offload else OffloadPolicy(),
            ignored_params=others or None,
        )
        full_precision = set()
        for places, own_hooks in zip(parameters, hooks, strict=True):
            shard = places[0].parameter(model)
            vars(shard).update(self._attributes.pop(places[0]))  # such as marks for `configure_optimizers`
            for hook in own_hooks.values():
                shard.register_hook(hook)
            if settings.autocasts and not all(_autocast_rounds(place.owner(model)) for place in places):
                full_precision.add(id(shard))
        return Unit(number, module, full_precision, gathers=settings.mesh.shard > 1)


def _assign(model: nn.Module, blocks: list[nn.Module]) -> tuple[dict[nn.Module, list[Places]], list[Places]]:
    """Each unit's parameters, and those that several units share, which go to the root."""
    places: dict[int, Places] = defaultdict(list)
    users: dict[int, set[nn.Module]] = defaultdict(set)
    for unit, place in _walk(model, "", model, set(blocks)):
        key = id(place.parameter(model))
        places[key].append(place)
        users[key].add(unit)
    members: dict[nn.Module, list[Places]] = {unit: [] for unit in (model, *blocks)}
    for key, units in users.items():
        members[next(iter(units)) if len(units) == 1 else model].append(places[key])
    return members, [places[key] for key, units in users.items() if len(units) > 1]


def _walk(
    module: nn.Module, path: str, unit: nn.Module, blocks: set[nn.Module]
) -> Iterator[tuple[nn.Module, Place]]:
    unit = module if module in blocks else unit
    for name, _ in module.named_parameters(recurse=False, remove_duplicate=False):
        yield unit, Place(path, name)
    for name, child in module.named_children():
        yield from _walk(child, f"{path}.{name}".lstrip("."), unit, blocks)


def _place_buffers(model: nn.Module, settings: Settings) -> None:
    """Do what `model.to(device, dtype)` does, except to the parameters."""
    dtype = None if settings.autocasts else settings.low_dtype
    with ExitStack() as undo:
        for module in model.modules():  # through `to`, which metrics and LightningModules override
            override_on(module, "_parameters", dict.fromkeys(module._parameters), undo)
        model.to(settings.device, dtype) if dtype else model.to(settings.device)


def _precision_policy(settings: Settings) -> MixedPrecisionPolicy:
    if settings.low_dtype is None:
        return MixedPrecisionPolicy()
    reduce_dtype = torch.bfloat16 if settings.precision == "bf16-true" else torch.float32
    # Lightning casts the batch, and the model may mean to pass fp32 tensors to a block.
    return MixedPrecisionPolicy(settings.low_dtype, reduce_dtype, cast_forward_inputs=False)


def _autocast_rounds(module: nn.Module) -> bool:
    """Whether autocast would cast the module's weights anyway, and keep the copies until backward."""
    matrix_layers = (nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention)
    return isinstance(module, matrix_layers) or type(module).__name__ == "Conv1D"  # Hugging Face's GPT-2
