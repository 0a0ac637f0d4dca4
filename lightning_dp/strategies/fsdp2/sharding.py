"""Shard a model a block at a time, so that no device ever holds all of it."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from lightning_dp.comm.broadcast import broadcast_tensors
from lightning_dp.engine.copies import hiding_additions
from lightning_dp.engine.registry import ignored_ids
from lightning_dp.strategies.fsdp2 import float8, meta_start, shards
from lightning_dp.strategies.fsdp2.replicated import unshardable
from lightning_dp.strategies.fsdp2.rounding import ExactOutsideAutocast, autocast_rounds
from lightning_dp.strategies.fsdp2.settings import Settings
from lightning_dp.strategies.fsdp2.shard import retire
from lightning_dp.strategies.fsdp2.sharded_model import Root, ShardedModel
from lightning_dp.strategies.fsdp2.spread import Team
from lightning_dp.strategies.fsdp2.unit import Unit
from lightning_dp.strategies.fsdp2.whole import forget_earlier_sharding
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
    model: nn.Module,
    blocks: list[nn.Module],
    styles: dict[str, ParallelStyle],
    settings: Settings,
    mesh: DeviceMesh,
) -> ShardedModel:
    """`styles` says how to split modules for tensor parallelism, by their paths."""
    forget_earlier_sharding(model)
    with hiding_additions(model):
        return _shard_model(model, blocks, styles, settings, mesh)


def _shard_model(
    model: nn.Module,
    blocks: list[nn.Module],
    styles: dict[str, ParallelStyle],
    settings: Settings,
    mesh: DeviceMesh,
) -> ShardedModel:
    plain = unshardable(model)
    blocks = [block for block in blocks if not isinstance(block, torch.jit.ScriptModule)]
    members, tied = assign_parameters(model, blocks, set(plain))
    sharder = _Sharder(model, styles, settings, mesh)
    if settings.float8:
        untied = [places[0] for block in blocks for places in members[block] if len(places) == 1]
        sharder.float8_paths = float8.choose(model, {place.path for place in untied}, blocks, settings)
    _place_buffers(model, settings)
    per_rank = ignored_ids(model)
    _place_plain(plain, per_rank, settings)
    sharder.prepare(members[model])
    root = Root(model, [places[0].parameter(model) for places in tied])
    units = []
    for number, block in reversed(list(enumerate(blocks, 1))):  # inner blocks first
        sharder.prepare(members[block])
        # The last block's backward follows its forward at once, so releasing it would save nothing.
        reshard = settings.reshard_after_forward and number < len(blocks)
        units.append(sharder.shard(number, block, members[block], {*root.tied, *plain}, reshard))
    units.append(sharder.shard(0, root, members[model], set(plain), reshard=False))
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            # cuDNN would move the gathered weights to a buffer that later gathers do not reach.
            vars(module)["flatten_parameters"] = lambda: None
        if module._parameters and not isinstance(module, torch.jit.ScriptModule):
            shards.keep_sharded(module)
            if settings.autocasts and autocast_rounds(module):
                module._parameters = ExactOutsideAutocast(module._parameters, settings)
    return ShardedModel(model, units[::-1], [p for p in plain if id(p) not in per_rank], sharder.team)


class _Sharder:
    def __init__(
        self, model: nn.Module, styles: dict[str, ParallelStyle], settings: Settings, mesh: DeviceMesh
    ) -> None:
        self.mesh = mesh
        self.team = Team(self.mesh, settings)
        self.float8_paths: set[str] = set()
        self._model = model
        self._styles = styles
        self._settings = settings
        self._attributes: dict[Place, dict[str, object]] = {}
        self._originals: dict[Place, weakref.ref[nn.Parameter]] = {}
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
            self._originals[places[0]] = weakref.ref(param)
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
        hooks = [_hooks_of(places[0].parameter(model)) for places in parameters]
        offload = CPUOffloadPolicy(pin_memory=settings.device.type != "cpu")
        fully_shard(
            module,
            mesh=self.mesh["replicate", "shard"] if settings.mesh.replicate > 1 else self.mesh["shard"],
            reshard_after_forward=reshard,
            mp_policy=precision_policy(settings),
            offload_policy=offload if settings.cpu_offload else OffloadPolicy(),
            ignored_params=others or None,
        )
        full_precision = set()
        for places, own_hooks in zip(parameters, hooks, strict=True):
            shard = places[0].parameter(model)
            vars(shard).update(self._attributes.pop(places[0]))  # such as marks for `configure_optimizers`
            for register, hook in own_hooks:
                getattr(shard, register)(hook)
            if (original := self._originals.pop(places[0])()) is not None:
                retire(original, shard)
            if settings.autocasts and not all(autocast_rounds(place.owner(model)) for place in places):
                full_precision.add(id(shard))
        return Unit(number, module, full_precision, self.team)


def _hooks_of(param: nn.Parameter) -> list[tuple[str, Any]]:
    kinds = {
        "register_hook": param._backward_hooks,
        "register_post_accumulate_grad_hook": param._post_accumulate_grad_hooks,
    }
    return [(register, hook) for register, hooks in kinds.items() for hook in (hooks or {}).values()]


def assign_parameters(
    model: nn.Module, blocks: list[nn.Module], plain: set[nn.Parameter]
) -> tuple[dict[nn.Module, list[Places]], list[Places]]:
    """Each unit's parameters, and those that several units share, which go to the root."""
    places: dict[int, Places] = defaultdict(list)
    users: dict[int, set[nn.Module]] = defaultdict(set)
    for unit, place in _walk(model, "", model, set(blocks)):
        if place.parameter(model) in plain:
            continue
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
    if isinstance(module, torch.jit.ScriptModule):
        return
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
            if not isinstance(module, torch.jit.ScriptModule):
                override_on(module, "_parameters", shards.Unlisted(module._parameters, lambda _: True), undo)
        model.to(settings.device, dtype) if dtype else model.to(settings.device)


def _place_plain(params: list[nn.Parameter], per_rank: set[int], settings: Settings) -> None:
    """With no fp32 shard behind them, they take a "-true" precision's dtype. Scalars can do without."""
    for param in params:
        meta_start.make_whole(param)
        rounds = not settings.autocasts and param.ndim and param.is_floating_point()
        # As in one process, those that share their memory go on doing so unless they are moved or cast.
        param.data = param.data.to(settings.device, settings.low_dtype if rounds else None)
    broadcast_tensors([p for p in params if id(p) not in per_rank], dist.group.WORLD, settings.device)


def precision_policy(settings: Settings) -> MixedPrecisionPolicy:
    if settings.low_dtype is None:
        return MixedPrecisionPolicy()
    reduce_dtype = torch.bfloat16 if settings.precision == "bf16-true" else torch.float32
    # Lightning casts the batch, and the model may mean to pass fp32 tensors to a block.
    return MixedPrecisionPolicy(settings.low_dtype, reduce_dtype, cast_forward_inputs=False)
