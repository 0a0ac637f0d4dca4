"""Set-up: check a model, then initialise and shard it a block at a time, so no device holds all of it."""

import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from lightning_dp._compat.patches import override_on
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.messages import broadcast_tensors
from lightning_dp.engine.interop.absent import is_absent
from lightning_dp.engine.interop.module_copies import hiding_additions
from lightning_dp.engine.interop.quantised_state import keeping_overrides
from lightning_dp.engine.registry import ignored_ids
from lightning_dp.engine.zero3.init import Sharder
from lightning_dp.engine.zero3.module import make_unit_whole
from lightning_dp.fsdp2.distributed_values import DistributedValue, MeshContext
from lightning_dp.fsdp2.model import Root, ShardedModel
from lightning_dp.fsdp2.reduction import unshardable
from lightning_dp.fsdp2.settings import ShardingSettings, choose_float8_layers, convert_to_float8
from lightning_dp.fsdp2.shard import Shard, retire
from lightning_dp.fsdp2.state import HiddenParameters, forget_earlier_sharding, keep_sharded
from lightning_dp.fsdp2.unit import FSDPUnit
from lightning_dp.fsdp2.weight import ExactOutsideAutocast, autocast_rounds
from lightning_dp.model.meta_init import materialise

_DTENSOR_SYMPTOMS = (
    "DTensor",
    "sharding strategy",
    "data is not allocated yet",
    "invalid python storage",
    "incompatible tensor type",
    "have different slots",
)


def shard_model(
    model: nn.Module,
    blocks: list[nn.Module],
    styles: dict[str, ParallelStyle],
    settings: ShardingSettings,
    mesh: DeviceMesh,
    group: dist.ProcessGroup,
    is_local: bool = False,
) -> ShardedModel:
    """Shard `model` in place over `group`, which has the ranks of `mesh`.

    `styles` says how to split modules for tensor parallelism, by their paths. With `is_local`, as for a
    pipeline stage of one rank, the parameters stay ordinary ones, which saves their copies.
    """
    forget_earlier_sharding(model)
    with hiding_additions(model), keeping_overrides(model):
        return _shard_model(model, blocks, styles, settings, mesh, group, is_local)


def _shard_model(
    model: nn.Module,
    blocks: list[nn.Module],
    styles: dict[str, ParallelStyle],
    settings: ShardingSettings,
    mesh: DeviceMesh,
    group: dist.ProcessGroup,
    is_local: bool,
) -> ShardedModel:
    plain = list(model.parameters()) if is_local else unshardable(model)
    blocks = [block for block in blocks if not isinstance(block, torch.jit.ScriptModule)]
    members, tied = assign_parameters(model, blocks, set(plain))
    sharder = _BlockSharder(model, styles, settings, mesh, group)
    if settings.float8:
        untied = [places[0] for block in blocks for places in members[block] if len(places) == 1]
        sharder.float8_paths = choose_float8_layers(model, {place.path for place in untied}, blocks, settings)
    _place_buffers(model, settings)
    per_rank = ignored_ids(model) | {id(param) for param in plain if is_local or is_absent(param)}
    _place_plain([param for param in plain if not is_absent(param)], per_rank, settings, group)
    if tied:  # Preparing may replace them, and the blocks must know which to ignore.
        sharder.prepare(members[model])
    root = Root(model, [places[0].parameter(model) for places in tied])
    units = []
    for number, block in reversed(list(enumerate(blocks, 1))):  # Inner blocks go first.
        sharder.prepare(members[block])
        # The last block's backward follows its forward at once, so resharding it would save nothing.
        reshard = settings.reshard_after_forward and number < len(blocks)
        units.append(sharder.shard(number, block, members[block], {*root.tied, *plain}, reshard))
    if not tied:
        sharder.prepare(members[model])
    units.append(sharder.shard(0, root, members[model], set(plain), reshard=False))
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            # cuDNN would move the gathered weights to a buffer that later gathers do not reach.
            vars(module)["flatten_parameters"] = lambda: None
        if module._parameters and not isinstance(module, torch.jit.ScriptModule):
            keep_sharded(module)
            if settings.autocasts and autocast_rounds(module):
                module._parameters = ExactOutsideAutocast(module._parameters, settings)
    return ShardedModel(model, units[::-1], plain, per_rank, sharder.context)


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


Places = list[Place]  # All places of one parameter, of which a tied one has several.


class _BlockSharder:
    """Shards one unit at a time: `prepare`, then `shard`. Parameters keep their attributes and hooks."""

    def __init__(
        self,
        model: nn.Module,
        styles: dict[str, ParallelStyle],
        settings: ShardingSettings,
        mesh: DeviceMesh,
        group: dist.ProcessGroup,
    ) -> None:
        self._group = group
        self.mesh = mesh
        self.context = MeshContext(self.mesh, settings)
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
            make_unit_whole(param, settings.device)
            self._attributes[places[0]] = dict(vars(param))
            self._originals[places[0]] = weakref.ref(param)
            # The optimizer steps fp32 weights.
            upcast = settings.low_dtype and param.requires_grad and param.itemsize == 2
            param.data = param.data.to(settings.device, torch.float32 if upcast else None).contiguous()
        broadcast_tensors(params, self._group, settings.device)
        for path in dict.fromkeys(places[0].path for places in parameters):
            if path in self.float8_paths:
                convert_to_float8(model, path, settings, split=path in self._styles)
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
    ) -> FSDPUnit:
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
            vars(shard).update(self._attributes.pop(places[0]))  # The user's marks may guide the optimizers.
            for register, hook in own_hooks:
                getattr(shard, register)(hook)
            if (original := self._originals.pop(places[0])()) is not None:
                retire(original, shard)
            if settings.autocasts and not all(autocast_rounds(place.owner(model)) for place in places):
                full_precision.add(id(shard))
        return FSDPUnit(number, module, full_precision, self.context)


def _hooks_of(param: nn.Parameter) -> list[tuple[str, Any]]:
    kinds = {
        "register_hook": param._backward_hooks,
        "register_post_accumulate_grad_hook": param._post_accumulate_grad_hooks,
    }
    return [(register, hook) for register, hooks in kinds.items() for hook in (hooks or {}).values()]


def assign_parameters(
    model: nn.Module, blocks: list[nn.Module], plain: set[nn.Parameter]
) -> tuple[dict[nn.Module, list[Places]], list[Places]]:
    """Return each unit's parameters, and those that several units share, which go to the root."""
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


def _place_buffers(model: nn.Module, settings: ShardingSettings) -> None:
    """Do what `model.to(device, dtype)` does, except to the parameters."""
    dtype = None if settings.autocasts else settings.low_dtype
    with ExitStack() as undo:
        for module in model.modules():  # Metrics and LightningModules override `to`, so it must be called.
            if not isinstance(module, torch.jit.ScriptModule):
                override_on(module, "_parameters", HiddenParameters(module._parameters, lambda _: True), undo)
        model.to(settings.device, dtype) if dtype else model.to(settings.device)


def _place_plain(
    params: list[nn.Parameter], per_rank: set[int], settings: ShardingSettings, group: dist.ProcessGroup
) -> None:
    """Place the unsharded parameters. Under a "-true" precision all but scalars take its dtype."""
    for param in params:
        make_unit_whole(param, settings.device)
        rounds = not settings.autocasts and param.ndim and param.is_floating_point()
        # As in one process, parameters that share memory keep sharing it, unless they are moved or cast.
        param.data = param.data.to(settings.device, settings.low_dtype if rounds else None)
    broadcast_tensors([p for p in params if id(p) not in per_rank], group, settings.device)


def precision_policy(settings: ShardingSettings) -> MixedPrecisionPolicy:
    if settings.low_dtype is None:
        return MixedPrecisionPolicy()
    reduce_dtype = torch.bfloat16 if settings.precision == "bf16-true" else torch.float32
    # Lightning casts the batch, and the model may mean to pass fp32 tensors to a block.
    return MixedPrecisionPolicy(settings.low_dtype, reduce_dtype, cast_forward_inputs=False)


def materialise_by_block(
    model: nn.Module, blocks: list[nn.Module], sharder: Sharder, device: torch.device
) -> list[str]:
    """Initialise a model that was built on the meta device. Return the names of tensors that nothing set.

    One block is whole at a time. Initialisers always see whole tensors and rank 0's values win, so the
    weights are those of one process.
    """
    block_of = {id(param): block for block in reversed(blocks) for param in block.parameters()}
    unfinished = None

    def on_created(param: Tensor) -> None:
        nonlocal unfinished
        if block_of.get(id(param)) is not unfinished:
            sharder.shard_queued()
        unfinished = block_of.get(id(param))
        sharder.offer(param)

    with sharder.building(model):
        return materialise(model, device, on_created)


def align_serial_numbers(control: ControlPlane) -> None:
    """The stages of an earlier pipeline have made different numbers of values. Negotiate first."""
    (DistributedValue.made,) = control.maximum([DistributedValue.made])


def check_settings(settings: ShardingSettings) -> None:
    if settings.precision not in ("32-true", "64-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true"):
        raise ValueError(
            f"FSDP2Strategy does not support `precision='{settings.precision}'`. Choose from '32-true', "
            "'64-true', 'bf16-mixed', '16-mixed', 'bf16-true' and '16-true'; for FP8, add `float8=True`."
        )


def check_unchanged(before: ShardingSettings, now: ShardingSettings) -> None:
    for name, value in vars(before).items():
        if vars(now)[name] != value:
            raise ValueError(
                f"The model was sharded with {name}={value!r}, and cannot change to {vars(now)[name]!r}. "
                "Save a checkpoint and load it into a new model."
            )


def check_model(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if hasattr(module, "_get_fsdp_state"):
            raise ValueError(
                f"'{path}' is sharded already. Remove the calls to `fully_shard`, which FSDP2Strategy makes "
                "itself, and choose the blocks with `auto_wrap_policy`."
            )


@cache
def refuse_shards_as_data() -> torch.library.Library:
    """Make `tensor.data = shard` raise, where torch would crash. It stays so, since shards outlive a run."""
    check = torch.ops.aten._has_compatible_shallow_copy_type.default

    def before_assigning_data(target: torch.Tensor, source: torch.Tensor) -> bool:
        if type(source) is Shard and not isinstance(target, DTensor):
            raise RuntimeError("An ordinary tensor cannot take a DTensor as its `.data`.")
        with torch._C.DisableTorchFunction():
            return check.decompose(target, source)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns, but the old kernel only passes the call on.
        library.impl(check, before_assigning_data, "PythonTLSSnapshot")
    return library


def explain_failure(error: BaseException) -> None:
    """Add the cause to torch's errors about code that takes a shard for an ordinary tensor."""
    if isinstance(error, RuntimeError) and any(symptom in str(error) for symptom in _DTENSOR_SYMPTOMS):
        error.args = (
            f"{error}\nUnder FSDP2Strategy, weights and gradients are DTensor shards, and a block's whole "
            "weights exist only while that block is being called. To keep one, or to pass it to a "
            f"`torch.func` transform, take a `.clone()`, which is an ordinary tensor. To save or export the "
            "model, enter `with trainer.strategy.full_parameters():` on all ranks. "
            "Or use `strategy='ldp_zero3'`.",
        )
