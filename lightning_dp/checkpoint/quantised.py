"""Save and load quantised weights. A file has them as the module's own `state_dict()` does.

bitsandbytes lists a weight's components under keys of their own, but cannot load those again. torchao's
weights are tensor subclasses, which travel to rank 0, and lie in a folder, as dicts of their components.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dp.checkpoint.boxes import Leaf
from lightning_dp.checkpoint.format import CheckpointError
from lightning_dp.checkpoint.names import plain_name, rename
from lightning_dp.comm.messages import map_leaves
from lightning_dp.engine.quantised.component import ShardedComponent, local_shard
from lightning_dp.engine.quantised.weights import (
    DATA,
    QuantisedWeight,
    is_quantised,
    is_wrapper,
    quantised_weights,
)

_SHELL = "tensor_subclass"
"""In the dict of a tensor subclass's components, the key of that tensor without them."""
_OFFSET = "nested_offset"


def split_components(weights: dict[str, Any]) -> dict[str, Any]:
    """Return the state dict with each quantised weight as its components, or as this rank's part of them."""
    done: dict[int, Any] = {}  # keyed by id, so that tied weights stay tied

    def split(value: Any) -> Any:
        if isinstance(value, ShardedComponent):
            return local_shard(value)
        if not is_wrapper(value):
            return value
        names = value.__tensor_flatten__()[0]
        shell = _copy_on_cpu(value, dict.fromkeys(names))
        return {_SHELL: shell, **{name: split(getattr(value, name)) for name in names}}

    def visit(_: Any, value: Any) -> Any:
        if not (isinstance(value, ShardedComponent) or (is_wrapper(value) and is_quantised(value))):
            return value
        return done.setdefault(id(value), split(value))

    return map_leaves(visit, weights)


def join_components(tree: Any) -> Any:
    """Undo `split_components`, in place, once the components are whole."""
    if isinstance(tree, dict):
        tree.update({key: join_components(value) for key, value in tree.items()})
        if is_wrapper(tree.get(_SHELL)):
            return _copy_on_cpu(tree[_SHELL], {name: part for name, part in tree.items() if name != _SHELL})
    return tree


def _copy_on_cpu(tensor: Tensor, components: Mapping[str, Any]) -> Tensor:
    """Copy a tensor subclass as unpickling does, but with other components."""
    copy = Tensor._make_wrapper_subclass(
        type(tensor), tensor.shape, tensor.stride(), dtype=tensor.dtype, device=torch.device("cpu")
    )
    vars(copy).update({**vars(tensor), **components})
    return copy


def without_scales(state_dict: Mapping[str, Any], module: nn.Module) -> dict[str, Any]:
    """Return the state dict without the keys that bitsandbytes adds beside each of the module's weights."""
    added = {key for weight, name in _of_bitsandbytes(module) for key in _added_keys(weight, name).values()}
    result = rename(state_dict, str)
    for key in [key for key in result if plain_name(key) in added]:
        del result[key]
    return result


def first_scales(module: nn.Module) -> dict[str, Leaf]:
    """Return a component of each weight by which it can be recognised, where packed values cannot serve."""
    scales = {}
    for weight in quantised_weights(module):
        parts = (part for name, part in weight.components().items() if name not in (DATA, "quant_map"))
        if (scale := next((p for p in parts if p.is_floating_point() and p.itemsize > 1), None)) is not None:
            scales.update(dict.fromkeys(map(plain_name, weight.names), scale))
    return split_components(scales)


def match_scales(state_dict: Mapping[str, Any], module: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Pair the scales of the module's bitsandbytes weights with the saved ones. Raise if they do not fit."""
    saved, pairs = rename(state_dict, plain_name), []
    for weight, name in _of_bitsandbytes(module):
        if name not in saved:
            continue
        keys, live = _added_keys(weight, name), weight.components()
        found = {part: saved[key] for part, key in keys.items() if key in saved} | {DATA: saved[name]}
        if "settings" in found:
            settings = json.loads(bytes(found["settings"].tolist()))
            if _OFFSET in settings:
                found[_OFFSET] = torch.tensor(
                    settings[_OFFSET], dtype=getattr(torch, settings["nested_dtype"])
                )
        has_settings = "settings" in found or not weight.has_4_bits
        if not has_settings or not all(_fits(found.get(part), values) for part, values in live.items()):
            raise CheckpointError(
                f"'{name}' is not quantised there as it is here. Build the model with the same bits, type, "
                "block size, storage dtype and double quantisation."
            )
        pairs += [(values, found[part]) for part, values in live.items() if part != DATA]
    return pairs


def load_with_scales(
    module: nn.Module, load: Callable[..., Any], state_dict: Mapping[str, Any], **options: Any
) -> Any:
    """Load into a model that no strategy has set up. `load` is its `load_state_dict`."""
    for weight in quantised_weights(module):
        if weight.is_pending:
            weight.tensor.to("cpu")  # This quantises it, which gives it the components to load into.
    for scale, values in match_scales(state_dict, module):
        scale.copy_(values)
    return load(without_scales(state_dict, module), **options)


def _fits(saved: Tensor | None, live: Tensor) -> bool:
    return saved is not None and (saved.shape, saved.dtype) == (live.shape, live.dtype)


def _of_bitsandbytes(module: nn.Module) -> Iterator[tuple[QuantisedWeight, str]]:
    for weight in quantised_weights(module):
        if not is_wrapper(weight.tensor):
            yield from ((weight, plain_name(name)) for name in weight.names)


def _added_keys(weight: QuantisedWeight, name: str) -> dict[str, str]:
    if not weight.has_4_bits:
        return {part: name.removesuffix("weight") + part for part in ("SCB", "weight_format")}
    keys = {part: f"{name}.{part}" for part in ("absmax", "quant_map", "nested_absmax", "nested_quant_map")}
    return keys | {"settings": f"{name}.quant_state.bitsandbytes__{weight.tensor.quant_type}"}
