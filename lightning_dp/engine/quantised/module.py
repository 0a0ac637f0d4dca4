"""What the strategies do with a module's quantised weights: share, move, shard and unshard them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer

from lightning_dp._compat.patches import override_on
from lightning_dp.comm.control import ControlPlane, Op
from lightning_dp.comm.messages import broadcast_tensors
from lightning_dp.comm.transport import Transport
from lightning_dp.engine.layout import ALIGNMENT_BYTES, Geometry
from lightning_dp.engine.offload import OffloadTarget
from lightning_dp.engine.quantised.blocks import BlockGatherer, ByteBlock
from lightning_dp.engine.quantised.component import ShardedComponent, block_of, with_data
from lightning_dp.engine.quantised.weights import (
    DATA,
    QuantisedWeight,
    inner_tensors,
    is_quantised,
    is_wrapper,
    quantised_weights,
)
from lightning_dp.engine.registry import describe, ignored_ids, require_same
from lightning_dp.engine.zero3.init import Sharder
from lightning_dp.engine.zero3.pretrained import is_loaded

_TRUE_DTYPES = {"bf16-true": torch.bfloat16, "16-true": torch.float16, "64-true": torch.float64}


@torch.no_grad()
def share_quantised(root: nn.Module, control: ControlPlane, device: torch.device, precision: str) -> None:
    """Finish quantising, and give every rank the values of rank 0. All ranks must call it."""
    per_rank = ignored_ids(root)
    for weight in quantised_weights(root):
        if id(weight.tensor) in per_rank and _blocks_of(weight):
            raise ValueError(
                f"'{weight.names[0]}' is in `_ddp_params_and_buffers_to_ignore`, but was sharded when it was "
                "built. Build it in `__init__`, or use `strategy='ldp_zero2'`."
            )
        _prepare(weight, device, _TRUE_DTYPES.get(precision))
    named = [
        (f"{weight.names[0]} ({name})", component)
        for weight in _shared_weights(root)
        for name, component in weight.components().items()
    ]
    if not named:  # If other ranks have some, the comparison of the rest of the model names them.
        return
    control.negotiate(Op.SET_UP)
    require_same(control, "models", [describe(*pair) for pair in named])
    whole = (component for _, component in named if not isinstance(component, ShardedComponent))
    broadcast_tensors(whole, control.device_group, device)


def _prepare(weight: QuantisedWeight, device: torch.device, dtype: torch.dtype | None) -> None:
    tensor = weight.tensor
    if tensor.requires_grad:
        raise ValueError(
            f"'{weight.names[0]}' is quantised and requires a gradient, but quantised weights can only be "
            "frozen. Set `requires_grad=False` on it, and train adapters such as LoRA."
        )
    if weight.is_pending:  # Lightning casts it, and then moves it, which quantises it.
        origin, tensor.data = tensor.device, tensor.data.to("cpu", dtype)
        tensor.to(device)
        _put(weight, weight.components(), origin)  # The whole model may not fit on the device.
    for owner, _ in weight.places if weight.has_4_bits else ():
        if getattr(tensor.quant_state, "packing_format_for_cpu", False):
            owner.state_dict()  # This undoes the repacking that is described below.
        if hasattr(owner, "quant_state"):  # In a copy of the layer it would be a second set of scales.
            owner.quant_state = tensor.quant_state
        # On some CPUs, a forward in eval mode repacks the weight for good, for a kernel with no backward.
        if getattr(owner, "support_avx512bf16_for_cpu", False):
            vars(owner)["support_avx512bf16_for_cpu"] = False


def move_quantised(root: nn.Module, device: torch.device) -> None:
    """Move the weights with all their components. `Module.to` would leave the scales of some behind."""
    for weight in quantised_weights(root):
        if not weight.is_pending and not _blocks_of(weight):
            _put(weight, weight.components(), device)


@torch.no_grad()
def shard_quantised(
    root: nn.Module,
    blocks: Sequence[nn.Module],
    gatherer: BlockGatherer,
    transport: Transport,
    target: OffloadTarget,
) -> None:
    """Shard the weights by the innermost of `blocks` around each, or else by its own module.

    All ranks must call it, and have the same values. `blocks` lists outer ones first.
    """
    enclosing = {module: block for block in blocks for module in block.modules()}
    groups: dict[nn.Module, list[QuantisedWeight]] = {}
    for weight in _shared_weights(root):
        owner = weight.places[0][0]
        groups.setdefault(enclosing.get(owner, owner), []).append(weight)
    with _releasing(root):
        for weights in groups.values():
            first, *others = map(_blocks_of, weights)
            is_placed = any(
                (b.gatherer, b.transport, b.target) == (gatherer, transport, target) for b in first
            )
            if not (is_placed and all(other == first for other in others)):
                _shard_together(weights, gatherer, transport, target)


@contextmanager
def sharding_as_built(
    sharder: Sharder, gatherer: Callable[[], BlockGatherer], transport: Transport, target: OffloadTarget
) -> Iterator[None]:
    """Shard each finished weight that a module registers in this context, inside `sharder.building`."""
    newest: list[nn.Module] = []

    @torch.no_grad()
    def shard_newest() -> None:
        for weight in quantised_weights(newest.pop()) if newest else ():
            if _is_finished(weight) and not _blocks_of(weight) and sharder.all_ranks_shard(weight.tensor):
                _prepare(weight, transport.device, None)
                group = gatherer().control.device_group
                broadcast_tensors(weight.components().values(), group, transport.device)
                _shard_together([weight], gatherer(), transport, target)

    def on_parameter(module: nn.Module, _: str, param: Tensor) -> None:
        shard_newest()  # The hook runs before the module has the parameter, so each waits for the next.
        if is_quantised(param):
            newest.append(module)

    with register_module_parameter_registration_hook(on_parameter):
        yield
    shard_newest()


def _is_finished(weight: QuantisedWeight) -> bool:
    """Code that makes a bitsandbytes weight by hand may go on to assign its data or its scales."""
    tensor = weight.tensor
    is_final = is_wrapper(tensor) or is_loaded(tensor)
    return is_final and not (tensor.is_meta or tensor.requires_grad or weight.is_pending)


def _shard_together(
    weights: list[QuantisedWeight], gatherer: BlockGatherer, transport: Transport, target: OffloadTarget
) -> None:
    # They may be sharded already, in another way. Scalars stay whole, since hosts read them.
    whole = [_whole_components(weight) for weight in weights]
    tensors = [tensor for components in whole for tensor in components.values() if tensor.ndim]
    sizes = (-(-tensor.nbytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES for tensor in tensors)
    *offsets, end = accumulate(sizes, initial=0)
    block = ByteBlock(weights[0].names[0], end, gatherer, transport, target)
    sharded = {id(t): _shard(t, block, offset) for t, offset in zip(tensors, offsets, strict=True)}
    for weight, components in zip(weights, whole, strict=True):
        _put(weight, {name: sharded.get(id(t), t) for name, t in components.items()}, transport.device)


def _shard(values: Tensor, block: ByteBlock, offset: int) -> Tensor:
    geometry = Geometry.of(values)
    flat = torch.empty(block.nbytes, dtype=torch.uint8, device="meta").view(values.dtype)
    layout = geometry.view(flat, offset // values.itemsize, geometry.everything)
    block.store(layout, values)
    return ShardedComponent(block, layout)


def unshard_quantised(root: nn.Module) -> None:
    """Make the sharded weights ordinary ones for good, in host memory. All ranks must call it."""
    with _releasing(root):
        for weight in filter(_blocks_of, quantised_weights(root)):
            _put(weight, _whole_components(weight), torch.device("cpu"))


@contextmanager
def quantised_held_whole(root: nn.Module) -> Iterator[None]:
    """Make the sharded weights ordinary ones for a while. All ranks must leave it with the same values."""
    held = [
        (weight, weight.tensor, weight.components()) for weight in filter(_blocks_of, quantised_weights(root))
    ]
    with _releasing(root):
        for weight, tensor, _ in held:
            _put(weight, _whole_components(weight), tensor.device)
    has_ended = False
    try:
        yield
        has_ended = True
    finally:
        remaining = {tuple(weight.places) for weight in quantised_weights(root)}
        for weight, tensor, sharded in held:
            # One that has been replaced, given another form or sharded by a new run stays as it is.
            if tuple(weight.places) not in remaining or _blocks_of(weight):
                continue
            if _forms(now := weight.components()) != _forms(sharded):
                continue
            for name in sharded if has_ended else ():
                sharded[name].copy_(now[name])
            _put(weight, sharded, tensor.device)


@contextmanager
def loading_quantised(root: nn.Module) -> Iterator[None]:
    """Let each rank read only its own part of the values. All ranks must be loading one checkpoint."""
    with ExitStack() as undo:
        for gatherer in _gatherers_of(root):
            override_on(gatherer, "is_loading", True, undo)
        yield


@contextmanager
def following_quantised(root: nn.Module, optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """If a weight becomes another object in this context, replace it in the optimizers' groups too."""
    weights = {id(weight.tensor): weight for weight in quantised_weights(root)}
    lists = (group["params"] for optimizer in optimizers for group in optimizer.param_groups)
    listed = [(each, at, weights[id(p)]) for each in lists for at, p in enumerate(each) if id(p) in weights]
    yield
    for params, position, weight in listed:
        params[position] = weight.tensor


def has_sharded_components(tensor: Tensor) -> bool:
    return any(isinstance(part, ShardedComponent) for part in (tensor, *inner_tensors(tensor).values()))


@contextmanager
def _releasing(root: nn.Module) -> Iterator[None]:
    """Begin with nothing gathered, so that no rank drops a shard which another has yet to ask for."""
    gatherers = _gatherers_of(root)
    for gatherer in gatherers:
        gatherer.release()
    yield
    for gatherer in gatherers:
        gatherer.release()


def _gatherers_of(root: nn.Module) -> set[BlockGatherer]:
    return {block.gatherer for weight in quantised_weights(root) for block in _blocks_of(weight)}


def _shared_weights(root: nn.Module) -> list[QuantisedWeight]:
    per_rank = ignored_ids(root)
    return [weight for weight in quantised_weights(root) if id(weight.tensor) not in per_rank]


def _blocks_of(weight: QuantisedWeight) -> set[ByteBlock]:
    return {block_of(part) for part in weight.components().values() if isinstance(part, ShardedComponent)}


def _whole_components(weight: QuantisedWeight) -> dict[str, Tensor]:
    with torch.inference_mode(False):
        parts = weight.components().items()
        return {name: part.clone() if isinstance(part, ShardedComponent) else part for name, part in parts}


def _forms(components: Mapping[str, Tensor]) -> dict[str, object]:
    return {name: (part.shape, part.dtype) for name, part in components.items()}


def _put(weight: QuantisedWeight, components: Mapping[str, Tensor], device: torch.device) -> None:
    """Give the weight these components, on `device`. It becomes another object only where it has to."""
    tensor = weight.tensor
    components = {name: part.to(device) for name, part in components.items()}
    if not is_wrapper(tensor) and any(isinstance(t, ShardedComponent) for t in (tensor, components[DATA])):
        weight.register(with_data(tensor, components[DATA]))
    weight.set_components(components)
    if is_wrapper(tensor) and tensor.device != device:
        moved = tensor.to(device)
        weight.register(nn.Parameter(moved, False) if isinstance(tensor, nn.Parameter) else moved)
