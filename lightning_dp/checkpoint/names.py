"""Name weights and optimizer state for saving, and match saved ones to the live model when loading."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from operator import or_
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_dp.checkpoint.boxes import Leaf, is_divisible, is_sharded, local_parts, shape_of
from lightning_dp.checkpoint.format import PRIVATE_KEY, CheckpointError
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.routes import fold
from lightning_dp.engine.interop import quantised_state
from lightning_dp.optim.onebit_adam import OneBitAdam

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
OPTIMIZED_NAMES = "optimized_names"
"""Under the private key: for each optimizer, its parameters' names in the order of its groups."""
OPTIMIZER_CLASSES = "optimizer_classes"
"""Under the private key: for each optimizer, the names of its class and base classes."""
OPAQUE = "own_format"
"""In a folder, the key that holds an optimizer's state dict if it is not in torch's format."""
_ELEMENTWISE_STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "sum")
_IDENTIFYING_SETTINGS = ("alpha", "betas", "eps", "etas", "lr_decay", "momentum", "momentum_decay", "rho")
_FROZEN_TOLERANCE = 0.01  # allows for weights that were cast to 16 bits


def plain_name(name: str) -> str:
    """The name without the parts that `torch.compile` and activation checkpointing insert."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def rename(state_dict: Mapping[str, Any], new_name: Callable[[str], str]) -> dict[str, Any]:
    renamed: Any = OrderedDict((new_name(key), value) for key, value in state_dict.items())
    if (versions := getattr(state_dict, "_metadata", None)) is not None:
        renamed._metadata = OrderedDict((new_name(key), value) for key, value in versions.items())
    return renamed


def rename_extras(extras: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Rename the parameters in a strategy's extra state, in keys (as for master weights) and in lists."""

    def renamed(value: Any) -> Any:
        if isinstance(value, dict):
            return {names.get(key, key): renamed(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(renamed, value))
        return names.get(value, value) if isinstance(value, str) else value

    return {kind: renamed(value) for kind, value in extras.items()}


def first_names(module: nn.Module) -> dict[str, str]:
    """Map each plain name of a parameter to its first name. The two differ only for tied parameters."""
    first: dict[int, str] = {}
    named = module.named_parameters(remove_duplicate=False)
    return {plain_name(name): first.setdefault(id(param), plain_name(name)) for name, param in named}


def optimized_names(module: nn.Module, optimizer: Optimizer) -> list[str]:
    names = {id(param): plain_name(name) for name, param in module.named_parameters()}
    params = (param for group in optimizer.param_groups for param in group["params"])
    return [names.get(id(param), f"unnamed:{number}") for number, param in enumerate(params)]


def class_names(optimizer: Optimizer) -> list[str]:
    """The class and its bases up to torch's first, since AdamW derives from Adam but has another rule."""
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
    groups = [{**g, "params": [new_keys[key] for key in g["params"]]} for g in packed["param_groups"]]
    of_params = {new_keys[key]: state[key] for key in keys_of(packed) if key in state}
    others = {key: value for key, value in state.items() if key not in new_keys}
    return {**packed, "state": of_params | others, "param_groups": groups}


def name_optimizers(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Convert to the form that folders store: `optimizer_0` and so on, keyed by parameter name."""
    named = dict(checkpoint)
    states = checkpoint.get("optimizer_states", [])
    all_names = checkpoint[PRIVATE_KEY].get(OPTIMIZED_NAMES, [])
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
        with suppress(ImportError):  # The weights can be read without torchao.
            numbered = quantised_state.pack(numbered)
        states.append(packed.get(OPAQUE, numbered))
        names.append([plain_name(str(key)) for key in keys])
    if states:
        checkpoint["optimizer_states"] = states
        checkpoint.setdefault(PRIVATE_KEY, {})[OPTIMIZED_NAMES] = names


def match_weights(
    saved: Mapping[str, Any],
    live: Mapping[str, Any],
    module: nn.Module,
    strict: bool,
    omitted: Collection[str],
) -> dict[str, Any]:
    """Return `saved` under the live module's keys. `omitted` names the weights left out on purpose."""
    paths = [*(name for name, _ in module.named_modules(remove_duplicate=False)), *live]
    live_names = {plain_name(name): name for name in paths}
    weights = rename(saved, lambda key: live_names.get(plain_name(key), key))
    custom_prefixes = _prefixes_with_custom_loading(module)
    problems = [
        f"'{plain_name(key)}' has shape {list(value.shape)} there and {list(shape_of(live[key]))} here"
        for key, value in weights.items()
        if isinstance(value, Tensor)
        and isinstance(live.get(key), Leaf)
        and not key.startswith(custom_prefixes)
        if not is_lazy(live[key]) and value.shape != shape_of(live[key])
    ]
    if strict:
        expected = [key for key in live if plain_name(key) not in omitted]
        comparisons = ((expected, weights, "is missing"), (weights, live, "is not in the model"))
        for keys, others, problem in comparisons:
            unmatched = (key for key in keys if key not in others and not key.startswith(custom_prefixes))
            problems += [f"'{plain_name(key)}' {problem}" for key in unmatched]
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise CheckpointError(f"{'; '.join(problems[:5])}{more}.")
    return weights


def match_optimizer(
    saved: Mapping[str, Any], names: Sequence[str] | None, optimizer: Optimizer, module: nn.Module
) -> dict[str, Any]:
    """Renumber `saved` for the live optimizer: by name if the model has those names, else by position."""
    groups = optimizer.param_groups
    sizes = [[len(group["params"]) for group in side] for side in (saved["param_groups"], groups)]
    if sizes[0] != sizes[1]:
        raise CheckpointError(
            f"its optimizer has groups of {sizes[0]} parameters, and this one of {sizes[1]}."
        )
    live_names, keys = optimized_names(module, optimizer), keys_of(saved)
    known = first_names(module)
    positions = list(range(len(keys)))
    if names is not None and len(names) == len(keys) and all(name in known for name in names):
        positions = _positions([known[name] for name in names], live_names, sizes[1])
    packed = rekey(saved, dict(zip(keys, positions, strict=True)))
    for group in packed["param_groups"]:
        if "param_names" in group:
            pairs = zip(group["params"], group["param_names"], strict=True)
            group["param_names"] = [name for _, name in sorted(pairs)]
        group["params"].sort()
    if type(optimizer).__module__.startswith("torch.optim"):
        _require_same_kind(packed, optimizer, live_names)
    return packed


def require_same_class(saved: Sequence[str], optimizer: Optimizer) -> None:
    """Refuse another optimizer's state, which may use the same keys for other values. Subclasses pass."""
    live = class_names(optimizer)
    continues_adam = isinstance(optimizer, OneBitAdam) and not {"Adam", "AdamW"}.isdisjoint(saved)
    # torch, torchao and bitsandbytes use the same names for their classes.
    theirs, ours = (
        "".join(f"{library}." for base, library in quantised_state.LIBRARIES.items() if base in classes)
        for classes in (saved, live)
    )
    if theirs != ours or (saved[0] not in live and live[0] not in saved and not continues_adam):
        raise CheckpointError(
            f"its optimizer is {theirs}{saved[0]}, so it is not {ours}{live[0]}. In `on_load_checkpoint`, "
            "empty `checkpoint['optimizer_states']` to start this optimizer afresh, or delete "
            f"`checkpoint['{PRIVATE_KEY}']['{OPTIMIZER_CLASSES}']` if it understands that state."
        )


def _positions(names: list[str], live_names: list[str], sizes: list[int]) -> list[int]:
    group_at = [number for number, size in enumerate(sizes) for _ in range(size)]
    live = {(name, group_at[position]): position for position, name in enumerate(live_names)}
    for name, group in zip(names, group_at, strict=True):
        if (name, group) not in live:
            raise CheckpointError(f"its optimizer has '{name}' in group {group}, and this one does not.")
    return [live[place] for place in zip(names, group_at, strict=True)]


def _require_same_kind(packed: dict[str, Any], optimizer: Optimizer, names: list[str]) -> None:
    for setting in _IDENTIFYING_SETTINGS:
        if setting in optimizer.defaults and any(setting not in group for group in packed["param_groups"]):
            raise CheckpointError(
                f"its optimizer has no `{setting}`, so it is not {type(optimizer).__name__}."
            )
    params = (param for group in optimizer.param_groups for param in group["params"])
    for position, param in enumerate(params):
        for key, value in packed["state"].get(position, {}).items():
            checkable = key in _ELEMENTWISE_STATE and isinstance(value, Tensor) and not is_lazy(param)
            if checkable and value.shape != param.shape:
                raise CheckpointError(
                    f"the optimizer state '{key}' of '{names[position]}' has shape {list(value.shape)}, but "
                    f"the parameter has {list(param.shape)}."
                )


def _prefixes_with_custom_loading(root: nn.Module) -> tuple[str, ...]:
    """The prefixes of modules that may rename or reshape while they load, and so check their own keys."""
    if type(root).load_state_dict is not nn.Module.load_state_dict:
        return ("",)
    return tuple(
        f"{name}." if name else ""
        for name, module in root.named_modules(remove_duplicate=False)
        if not module._load_from_state_dict.__module__.startswith("torch.nn.")
        or any(not _is_from_sharding(hook) for hook in module._load_state_dict_pre_hooks.values())
    )


def _is_from_sharding(hook: Any) -> bool:
    origin = getattr(getattr(hook, "hook", hook), "__module__", None) or ""
    packages = ("lightning_dp.", "torch.distributed.", "lightning.", "pytorch_lightning.", "functools")
    return origin.startswith(packages)


def sample_frozen(weights: Mapping[str, Any], control: ControlPlane) -> dict[str, float | None]:
    """Sample the first element of each frozen weight that a checkpoint omits, to recognise it on loading.

    Only rank 0 gets all the samples. All ranks must call it, after a negotiation.
    """
    return dict.fromkeys(weights) | (fold(control, _first_elements(weights, control.rank), or_) or {})


def is_same_sample(saved: float, value: float) -> bool:
    return math.isclose(saved, value, rel_tol=_FROZEN_TOLERANCE, abs_tol=1e-6)


def require_same_frozen(samples: Mapping[str, float | None], live: Mapping[str, Any], rank: int) -> None:
    omitted = {plain_name(key): leaf for key, leaf in live.items() if plain_name(key) in samples}
    for name, value in _first_elements(omitted, rank).items():
        saved = samples[name]
        if saved is not None and not is_same_sample(saved, value):
            raise CheckpointError(
                f"it leaves out the frozen '{name}', which had other values than in this model. Build the "
                "model with the same frozen weights, or set `strict_loading = False` on the module."
            )


def _first_elements(weights: Mapping[str, Any], rank: int) -> dict[str, float]:
    return {
        name: float(values[(0,) * values.ndim])
        for name, leaf in weights.items()
        if is_sharded(leaf) or (rank == 0 and is_divisible(leaf))  # set-up broadcasts rank 0's weights
        for box, values in local_parts(leaf)
        if not any(box.offsets) and values.is_floating_point()
    }
