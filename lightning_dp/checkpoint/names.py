"""The names under which weights and optimizer state are saved."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_dp.checkpoint.format import PRIVATE_KEY

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
OPTIMIZED_NAMES = "optimized_names"
"""Under the private key: for each optimizer, its parameters' names in the order of its groups."""
OPTIMIZER_CLASSES = "optimizer_classes"
"""Under the private key: for each optimizer, the names of its class and of that one's bases."""
OPAQUE = "own_format"
"""In a folder, the key under which an optimizer's state dict lies if it is not in torch's format."""


def plain_name(name: str) -> str:
    """Without what `torch.compile` and activation checkpointing insert."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def rename(state_dict: Mapping[str, Any], new_name: Callable[[str], str]) -> dict[str, Any]:
    renamed: Any = OrderedDict((new_name(key), value) for key, value in state_dict.items())
    if (versions := getattr(state_dict, "_metadata", None)) is not None:
        renamed._metadata = OrderedDict((new_name(key), value) for key, value in versions.items())
    return renamed


def rename_extras(extras: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Extras name parameters in keys, as the masters do, and in lists."""

    def renamed(value: Any) -> Any:
        if isinstance(value, dict):
            return {names.get(key, key): renamed(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(renamed, value))
        return names.get(value, value) if isinstance(value, str) else value

    return {kind: renamed(value) for kind, value in extras.items()}


def first_names(module: nn.Module) -> dict[str, str]:
    """For each plain name of a parameter, the first one. They differ for tied parameters."""
    first: dict[int, str] = {}
    named = module.named_parameters(remove_duplicate=False)
    return {plain_name(name): first.setdefault(id(param), plain_name(name)) for name, param in named}


def optimized_names(module: nn.Module, optimizer: Optimizer) -> list[str]:
    names = {id(param): plain_name(name) for name, param in module.named_parameters()}
    params = (param for group in optimizer.param_groups for param in group["params"])
    return [names.get(id(param), f"unnamed:{number}") for number, param in enumerate(params)]


def class_names(optimizer: Optimizer) -> list[str]:
    """Up to the first of torch's, since its AdamW derives from Adam and yet has another rule."""
    names = []
    for cls in (cls for cls in type(optimizer).__mro__ if cls not in Optimizer.__mro__):
        names.append(cls.__name__)
        if cls.__module__.startswith("torch.optim"):
            break
    return names or [Optimizer.__name__]


def keys_of(packed: Mapping[str, Any]) -> list[Any]:
    """The keys that an optimizer's state dict gives its parameters, in the order of its groups."""
    return [key for group in packed["param_groups"] for key in group["params"]]


def rekey(packed: Mapping[str, Any], new_keys: Mapping[Any, Any]) -> dict[str, Any]:
    state = packed.get("state", {})
    groups = [
        {**group, "params": [new_keys[key] for key in group["params"]]} for group in packed["param_groups"]
    ]
    return {
        **packed,
        "state": {new_keys[key]: state[key] for key in keys_of(packed) if key in state}
        | {key: value for key, value in state.items() if key not in new_keys},
        "param_groups": groups,
    }


def name_optimizers(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The checkpoint as folders have it: `optimizer_0` and so on, keyed by parameter name."""
    named = dict(checkpoint)
    states, all_names = (
        checkpoint.get("optimizer_states", []),
        checkpoint[PRIVATE_KEY].get(OPTIMIZED_NAMES, []),
    )
    for number, packed in enumerate(states):
        keys = keys_of(packed)
        names = all_names[number] if number < len(all_names) else []
        # A hook may have put another optimizer's state here, for which we have no names.
        new_keys = names if len(names) == len(keys) else [f"unnamed:{key}" for key in keys]
        named[f"optimizer_{number}"] = rekey(packed, dict(zip(keys, new_keys, strict=True)))
    if states:
        del named["optimizer_states"]
    return named


def number_optimizers(checkpoint: dict[str, Any]) -> None:
    """Undo `name_optimizers` in place, and keep the names."""
    states, names = [], []
    for number in itertools.count():
        if (packed := checkpoint.pop(f"optimizer_{number}", None)) is None:
            break
        keys = keys_of(packed)
        numbered = rekey(packed, {key: position for position, key in enumerate(keys)})
        states.append(packed.get(OPAQUE, numbered))
        names.append([plain_name(str(key)) for key in keys])
    if states:
        checkpoint["optimizer_states"] = states
        checkpoint.setdefault(PRIVATE_KEY, {})[OPTIMIZED_NAMES] = names
