"""What a joiner takes from a peer besides the global state: all that the steps it skips would have built."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_dp.comm.trees import is_plain
from lightning_dp.strategies._lightning import ModelCheckpoint, Trainer
from lightning_dp.strategies.precision import unwrap


def capture(trainer: Trainer, whole_state: Callable[[Optimizer], dict[str, Any]]) -> dict[str, Any]:
    """On all ranks of the replica. The result is whole on its first."""
    optimizers = [whole_state(unwrap(optimizer)) for optimizer in trainer.optimizers]
    return {
        "optimizers": [
            {
                "state": packed["state"] if _is_sendable(packed["state"]) else {},
                "param_groups": list(map(_sendable, packed["param_groups"])),
            }
            for packed in optimizers
        ],
        "schedulers": [_sendable(config.scheduler.state_dict()) for config in trainer.lr_scheduler_configs],
        "precision": _sendable(trainer.precision_plugin.state_dict()),
        "callbacks": {
            c.state_key: s for c in _callbacks(trainer) if (s := c.state_dict()) and _is_sendable(s)
        },
    }


def restore(
    trainer: Trainer, captured: Mapping[str, Any], load: Callable[[Optimizer, dict[str, Any]], None]
) -> None:
    """What could not be sent, such as a function, stays this replica's own."""
    for optimizer, packed in zip(map(unwrap, trainer.optimizers), captured["optimizers"], strict=True):
        own, theirs = optimizer.param_groups, packed["param_groups"]
        if [len(group["params"]) for group in own] != [len(group["params"]) for group in theirs]:
            warnings.warn(
                "This replica's optimizer lacks parameter groups that the others have added in mid-run, so "
                "it joins without their optimizer state.",
                stacklevel=1,
            )
            continue
        load(optimizer, {**packed, "param_groups": [a | b for a, b in zip(own, theirs, strict=True)]})
    for config, state in zip(trainer.lr_scheduler_configs, captured["schedulers"], strict=False):
        config.scheduler.load_state_dict({**config.scheduler.state_dict(), **state})
    if captured["precision"]:
        trainer.precision_plugin.load_state_dict(captured["precision"])
    for callback in _callbacks(trainer):
        if callback.state_key in captured["callbacks"]:
            callback.load_state_dict(captured["callbacks"][callback.state_key])


def _callbacks(trainer: Trainer) -> list[Any]:
    """Checkpoint callbacks follow the writer's notes."""
    return [c for c in trainer.callbacks if not isinstance(c, ModelCheckpoint)]  # type: ignore[attr-defined]


def _sendable(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if _is_sendable(value)}


def _is_sendable(tree: Any) -> bool:
    """A `Counter` would arrive as a dict, and an enum as a number."""
    if isinstance(tree, dict):
        return not hasattr(tree, "elements") and all(map(is_plain, tree)) and _is_sendable([*tree.values()])
    if type(tree) in (list, tuple):
        return all(map(_is_sendable, tree))
    if isinstance(tree, Tensor):
        return not tree.is_sparse
    return is_plain(tree) and type(tree).__module__ in ("builtins", "numpy")
