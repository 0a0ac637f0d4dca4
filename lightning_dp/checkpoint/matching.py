"""Fit saved weights and optimizer state to the live ones, or say why they do not fit."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_dp.checkpoint.boxes import Leaf, shape_of
from lightning_dp.checkpoint.format import PRIVATE_KEY, CheckpointError
from lightning_dp.checkpoint.names import (
    OPTIMIZER_CLASSES,
    class_names,
    first_names,
    keys_of,
    optimized_names,
    plain_name,
    rekey,
    rename,
)
from lightning_dp.optim.onebit_adam import OneBitAdam

_SHAPED_LIKE_THE_PARAMETER = (
    "exp_avg",
    "exp_avg_sq",
    "max_exp_avg_sq",
    "momentum_buffer",
    "square_avg",
    "sum",
)
_TELLTALE_SETTINGS = ("alpha", "betas", "eps", "etas", "lr_decay", "momentum", "momentum_decay", "rho")


def match_weights(
    saved: Mapping[str, Any],
    live: Mapping[str, Any],
    module: nn.Module,
    strict: bool,
    omitted: Collection[str],
) -> dict[str, Any]:
    """`saved` under the live module's keys. `omitted` names what was left out of it on purpose."""
    paths = [*(name for name, _ in module.named_modules(remove_duplicate=False)), *live]
    live_names = {plain_name(name): name for name in paths}
    weights = rename(saved, lambda key: live_names.get(plain_name(key), key))
    own_rules = _prefixes_with_own_rules(module)
    problems = [
        f"'{plain_name(key)}' has shape {list(value.shape)} there and {list(shape_of(live[key]))} here"
        for key, value in weights.items()
        if isinstance(value, Tensor) and isinstance(live.get(key), Leaf) and not key.startswith(own_rules)
        if not is_lazy(live[key]) and value.shape != shape_of(live[key])
    ]
    if strict:
        expected = [key for key in live if plain_name(key) not in omitted]
        for keys, others, verdict in (
            (expected, weights, "is missing"),
            (weights, live, "is not in the model"),
        ):
            strays = (key for key in keys if key not in others and not key.startswith(own_rules))
            problems += [f"'{plain_name(key)}' {verdict}" for key in strays]
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise CheckpointError(f"{'; '.join(problems[:5])}{more}.")
    return weights


def match_optimizer(
    saved: Mapping[str, Any], names: Sequence[str] | None, optimizer: Optimizer, module: nn.Module
) -> dict[str, Any]:
    """`saved` in the live optimizer's numbering: by name if the model has those names, else by position."""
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
            group["param_names"] = [
                n for _, n in sorted(zip(group["params"], group["param_names"], strict=True))
            ]
        group["params"].sort()
    if type(optimizer).__module__.startswith("torch.optim"):
        _require_same_kind(packed, optimizer, live_names)
    return packed


def require_same_class(saved: Sequence[str], optimizer: Optimizer) -> None:
    """Another rule may keep state under the same keys. A subclass passes."""
    live = class_names(optimizer)
    takes_over = isinstance(optimizer, OneBitAdam) and not {"Adam", "AdamW"}.isdisjoint(saved)
    if saved[0] not in live and live[0] not in saved and not takes_over:
        raise CheckpointError(
            f"its optimizer is {saved[0]}, so it is not {live[0]}. In `on_load_checkpoint`, empty "
            f"`checkpoint['optimizer_states']` to start this optimizer afresh, or delete "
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
    for setting in _TELLTALE_SETTINGS:
        if setting in optimizer.defaults and any(setting not in group for group in packed["param_groups"]):
            raise CheckpointError(
                f"its optimizer has no `{setting}`, so it is not {type(optimizer).__name__}."
            )
    params = (param for group in optimizer.param_groups for param in group["params"])
    for position, param in enumerate(params):
        for key, value in packed["state"].get(position, {}).items():
            checkable = key in _SHAPED_LIKE_THE_PARAMETER and isinstance(value, Tensor) and not is_lazy(param)
            if checkable and value.shape != param.shape:
                raise CheckpointError(
                    f"the optimizer state '{key}' of '{names[position]}' has shape {list(value.shape)}, but "
                    f"the parameter has {list(param.shape)}."
                )


def _prefixes_with_own_rules(root: nn.Module) -> tuple[str, ...]:
    """Modules that rename or reshape while they load judge their keys themselves."""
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
    return origin.startswith(
        ("lightning_dp.", "torch.distributed.", "lightning.", "pytorch_lightning.", "functools")
    )
