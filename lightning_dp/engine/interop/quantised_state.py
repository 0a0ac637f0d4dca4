"""What we know of torchao's and bitsandbytes' optimizers, which quantise their state in blocks.

Note [Quantised state]
Both libraries divide a flattened parameter into blocks, and store a code for each element and a scale for
each block. So a shard gets the update that one process would give it if two things hold. It starts at a block
boundary of its parameter, which the layout ensures. And its state is quantised if and only if that of the
whole parameter would be, which `stepping` ensures.

State is moved, saved and loaded as codes and scales, and is never quantised again. torchao wraps these in a
tensor subclass that supports few operations, so `unpack` turns it into a dict of ordinary tensors.
"""

import copy
import inspect
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dp._compat.patches import override_on
from lightning_dp.comm.messages import dtype_name, map_leaves
from lightning_dp.engine.layout import Geometry

LIBRARIES = {"_AdamBase": "torchao", "Optimizer8bit": "bitsandbytes"}
"""The name of the class that each library's optimizers derive from."""
_TORCHAO_MODULES = {
    "OptimState8bit": "torchao.optim.subclass_8bit",
    "OptimState4bit": "torchao.optim.subclass_4bit",
    "OptimStateFp8": "torchao.optim.subclass_fp8",
}
_CLASS_KEY = "torchao_class"
_BNB_NESTED_KEY = "__bnb_optimizer_quant_state__"
_BNB_BLOCK = 256
# With any other value, bitsandbytes computes a norm or a maximum of the whole tensor.
_BNB_BLOCKWISE_SETTINGS = {"max_unorm": 0.0, "percentile_clipping": 100, "block_wise": True}

Units = Mapping[str, int]
"""For each key of the state, how many elements of the parameter one element of that tensor stands for."""


class StateBlocks(NamedTuple):
    """How an optimizer quantises its state."""

    size: int
    units: Units
    may_cut: bool  # False if its update needs whole tensors.


def library_of(optimizer: Optimizer) -> str | None:
    """Return "torchao" or "bitsandbytes" for their quantising optimizers, and for subclasses of these."""
    for base in type(optimizer).__mro__:
        if (library := LIBRARIES.get(base.__name__)) and base.__module__.startswith(f"{library}."):
            never_quantises = library == "torchao" and math.isinf(vars(optimizer)["block_size"])
            return None if never_quantises else library
    return None


def blocks_of(optimizer: Any) -> StateBlocks | None:
    """Return None for other optimizers, and for a subclass that overrides a method other than `__init__`."""
    library = library_of(optimizer)
    if library is None or not _has_stock_methods(type(optimizer), library):
        return None
    if library == "torchao":
        size = optimizer.block_size
        codes = optimizer._subclass_zeros(torch.empty(2 * size, device="meta"), True, size).codes
        units = dict.fromkeys(("exp_avg", "exp_avg_sq", "max_exp_avg_sq"), 1)
        return StateBlocks(size, units | {"codes": 2 * size // codes.numel(), "scale": size}, True)
    manager = optimizer.mng
    overrides = (*manager.pid2config.values(), *(triple[2] for triple in manager.module_weight_config_triple))
    # AdEMAMix stacks two moments in one tensor.
    may_cut = optimizer.optimizer_name != "ademamix" and all(
        map(_is_blockwise, (vars(optimizer.args), *overrides))
    )
    units = {"state1": 1, "state2": 1, "absmax1": _BNB_BLOCK, "absmax2": _BNB_BLOCK}
    return StateBlocks(_BNB_BLOCK, units, may_cut)


def _has_stock_methods(kind: type, library: str) -> bool:
    stock = next(base for base in kind.__mro__ if base.__module__.startswith(f"{library}."))
    names = (name for name in dir(stock) if name[:2] != "__" and callable(getattr(stock, name)))
    # torch wraps the `step` of each class that it instantiates, also an inherited one.
    return all(inspect.unwrap(getattr(kind, name)) is inspect.unwrap(getattr(stock, name)) for name in names)


def _is_blockwise(config: Mapping[str, Any]) -> bool:
    return all(config.get(name, usual) == usual for name, usual in _BNB_BLOCKWISE_SETTINGS.items())


def locate(
    units: Units | None, path: Sequence[Any], geometry: Geometry, *parts: range
) -> tuple[Geometry, Sequence[range]] | None:
    """Return the whole geometry of the state tensor at a pytree `path`, and its range for each of `parts`.

    It is None for a tensor that every holder has whole, such as a table of codes. Without `units`, any tensor
    may have one element for each of the parameter's.
    """
    unit = 1 if units is None else units.get(getattr(path[-1], "key", ""))
    if unit is None:
        return None
    if unit == 1:
        return geometry, parts
    whole, *ranges = (range(-(-r.start // unit), -(-r.stop // unit)) for r in (geometry.everything, *parts))
    return Geometry(torch.Size([len(whole)]), (1,)), ranges


def unpack(tree: Any, shape: Sequence[int] | None = None) -> Any:
    """Replace torchao's state tensors with dicts. `shape` is the parameter's, if they are shards of it."""

    def unpacked(_: Any, leaf: Any) -> Any:
        if type(leaf).__name__ not in _TORCHAO_MODULES:
            return leaf
        fields = {name: getattr(leaf, name) for name in (*leaf.tensor_attrs, "signed") if hasattr(leaf, name)}
        dtype = dtype_name(leaf.dtype)
        return {_CLASS_KEY: type(leaf).__name__, **fields, "shape": list(shape or leaf.shape), "dtype": dtype}

    return map_leaves(unpacked, tree)


def pack(tree: Any, shape: Sequence[int] | None = None) -> Any:
    """Undo `unpack`. State for a step needs the `shape` that is stepped, and state for a file has none."""
    if type(tree) in (list, tuple):
        return type(tree)(pack(value, shape) for value in tree)
    if not isinstance(tree, dict):
        return tree
    if _CLASS_KEY not in tree:
        packed = copy.copy(tree)  # This keeps the class, and a state dict's `_metadata`.
        packed.update((key, pack(value, shape)) for key, value in tree.items())
        return packed
    fields = dict(tree)
    name, whole, dtype = (fields.pop(key) for key in (_CLASS_KEY, "shape", "dtype"))
    if name == "OptimState4bit":  # The others have the shape of their codes.
        fields["shape"] = torch.Size(shape or whole)
    state = getattr(import_module(_TORCHAO_MODULES[name]), name)(**fields, dtype=getattr(torch, dtype))
    if shape is None:
        # Lightning loads with a function as `map_location`, which torch refuses for a wrapper subclass. So it
        # is pickled as a call of its class, which `weights_only` allows as well.
        names, attributes = state.__tensor_flatten__()
        call = (type(state), (*(getattr(state, name) for name in names), *attributes))
        state.__reduce_ex__ = lambda _: call
    return state


def cloned(tree: Any) -> Any:
    """Return a state dict with a copy of each tensor, which torchao's cannot make themselves."""
    return pack(map_leaves(lambda _, x: x.clone() if isinstance(x, Tensor) else x, unpack(tree)))


def as_in_memory(saved: dict[str, Any]) -> dict[str, Any]:
    """Return one parameter's state without the nesting that bitsandbytes adds in `state_dict()`."""
    values = dict(saved)
    nested = values.pop(_BNB_NESTED_KEY, {})
    return values | nested


def tensors_in(values: dict[str, Any]) -> list[tuple[dict[str, Any], str, Tensor]]:
    """Return the ordinary tensors of one parameter's state, each with the dict and the key that hold it."""
    places: list[tuple[dict[str, Any], str, Tensor]] = []
    for key, value in values.items():
        if type(value).__name__ in _TORCHAO_MODULES:
            places += [(vars(value), name, vars(value)[name]) for name in value.tensor_attrs]
        elif isinstance(value, Tensor):
            places.append((values, key, value))
    return places


@contextmanager
def stepping(optimizer: Any, blocks: StateBlocks, stand_ins: Mapping[int, Tensor]) -> Iterator[None]:
    """Within this context, the optimizer treats a shard as it would treat the whole parameter.

    Enter it while the groups list all parameters, with their whole shapes. `stand_ins` has the tensors that
    are stepped in the place of parameters, by the parameters' ids.
    """
    places = {
        id(stand_ins.get(id(param), param)): (param, (number, position))
        for number, group in enumerate(optimizer.param_groups)
        for position, param in enumerate(group["params"])
    }
    with ExitStack() as undo:
        if library_of(optimizer) == "torchao":
            _steer_torchao(optimizer, {key: param.shape for key, (param, _) in places.items()}, undo)
        else:
            _steer_bitsandbytes(optimizer, places, blocks, undo)
        yield


def _steer_torchao(optimizer: Any, shapes: Mapping[int, torch.Size], undo: ExitStack) -> None:
    original = optimizer._new_buffer

    def new_buffer(shard: Tensor, signed: bool) -> Tensor:
        if type(original(torch.empty(shapes[id(shard)], device="meta"), signed)) is Tensor:
            return torch.zeros_like(shard)
        return optimizer._subclass_zeros(shard, signed, optimizer.block_size)

    override_on(optimizer, "_new_buffer", new_buffer, undo)


def _steer_bitsandbytes(
    optimizer: Any, places: Mapping[int, tuple[Tensor, tuple[int, int]]], blocks: StateBlocks, undo: ExitStack
) -> None:
    """Give it each tensor's settings by id. Its overrides go by position, which a shard does not keep."""
    manager, original = optimizer.mng, optimizer.get_state_buffer
    if not optimizer.initialized:
        optimizer.check_overrides()
        optimizer.initialized = True
    configs = {}
    for key, (param, position) in places.items():
        config = manager.index2config.get(position, {}) | manager.pid2config.get(id(param), {})
        if blocks.may_cut and not _is_blockwise(config):
            raise RuntimeError(
                f"The bitsandbytes override {config} needs whole tensors, but it came after the optimizer "
                "was set up. Register it in `configure_optimizers` or earlier."
            )
        is_small = param.numel() < config.get("min_8bit_size", optimizer.args.min_8bit_size)
        configs[key] = config | {"min_8bit_size": math.inf if is_small else 0}
    override_on(optimizer, "mng", SimpleNamespace(index2config={}, pid2config=configs), undo)
    # Its kernels ignore strides, so a copy of `channels_last` state would have its elements in another order.
    override_on(optimizer, "get_state_buffer", lambda *a, **k: original(*a, **k).contiguous(), undo)


@contextmanager
def keeping_overrides(model: nn.Module) -> Iterator[None]:
    """Pass bitsandbytes' overrides, which go by id, on to the parameters that replace the model's."""
    library = sys.modules.get("bitsandbytes.optim")
    configs = library.GlobalOptimManager.get_instance().pid2config if library else {}
    by_name = {name: configs.pop(id(p)) for name, p in model.named_parameters() if id(p) in configs}
    yield
    configs.update((id(p), by_name[name]) for name, p in model.named_parameters() if name in by_name)
