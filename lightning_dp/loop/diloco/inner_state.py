"""Save, restore and transfer a replica's inner state: optimizer state, schedulers and the loss scale.

A checkpoint has the first replica's state in the usual places, where any strategy finds it. The others' is
under the private key, and takes those places when the same replica resumes. A replica that joins an elastic
run copies a peer's state, in place of what the skipped steps would have built.
"""

import warnings
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_dp._compat.lightning import ModelCheckpoint, Trainer
from lightning_dp.comm.messages import is_plain, leaves, map_leaves
from lightning_dp.engine.interop.quantised_state import unpack
from lightning_dp.engine.layout import LocalShard
from lightning_dp.loop.precision import unwrap


def without_local_shards(tree: Any) -> Any:
    """Empty all local shards. Another replica may shard differently, and would overlap the first."""

    def emptied(_: Any, leaf: Any) -> Any:
        if not isinstance(leaf, LocalShard) or not leaf.elements:
            return leaf
        return replace(leaf, elements=range(0), values=leaf.values.new_empty(0))

    return map_leaves(emptied, tree)


def capture(trainer: Trainer, optimizers: list[dict[str, Any]], is_first: bool) -> dict[str, Any]:
    """Return this replica's state, from local optimizer state dicts. Only dicts are merged across ranks."""
    return {
        "states": {} if is_first else {number: packed["state"] for number, packed in enumerate(optimizers)},
        "groups": [[_settings(group) for group in packed["param_groups"]] for packed in optimizers],
        "schedulers": [_settings(config.scheduler.state_dict()) for config in trainer.lr_scheduler_configs],
        "precision": _settings(trainer.precision_plugin.state_dict()),
    }


def substitute(trainer: Trainer, checkpoint: MutableMapping[str, Any], first: Any, own: Any) -> None:
    """Put a replica's state into `checkpoint`. Settings that a hook has edited there hold for all."""
    checkpoint["optimizer_states"] = [
        {
            **packed,
            "state": own["states"][number],
            "param_groups": _overlay_all(
                packed["param_groups"], first["groups"][number], own["groups"][number]
            ),
        }
        for number, packed in enumerate(checkpoint["optimizer_states"])
    ]
    if "lr_schedulers" in checkpoint:
        checkpoint["lr_schedulers"] = _overlay_all(
            checkpoint["lr_schedulers"], first["schedulers"], own["schedulers"]
        )
    plugin = trainer.precision_plugin
    if shared := checkpoint.get(type(plugin).__qualname__):
        plugin.load_state_dict(_overlay(shared, first["precision"], own["precision"]))


def _overlay_all(shared: list[Any], first: list[Any], own: list[Any]) -> list[Any]:
    if not len(shared) == len(first) == len(own):
        return shared
    return list(map(_overlay, shared, first, own))


def _overlay(shared: Mapping[str, Any], first: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    unedited = [key for key in own if key in shared and key in first and _is_same(shared[key], first[key])]
    return {**shared, **{key: map_leaves(_copied, own[key]) for key in unedited}}


def _is_same(one: Any, other: Any) -> bool:
    def as_text(tree: Any) -> str:
        return repr([leaf.tolist() if isinstance(leaf, Tensor) else leaf for _, leaf in leaves(tree)])

    return as_text(one) == as_text(other)


def _copied(_: Any, leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def _settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries that can be sent between ranks as they are."""
    return {
        key: value
        for key, value in values.items()
        if key not in ("params", "param_names")
        and all(is_plain(leaf) or isinstance(leaf, Tensor) for leaf in _items(value))
    }


def _items(value: Any) -> list[Any]:
    return list(value) if type(value) in (list, tuple) else [value]


def capture_for_joiner(
    trainer: Trainer, whole_state: Callable[[Optimizer], dict[str, Any]]
) -> dict[str, Any]:
    """Return the state that a joining replica needs. All ranks call it, and the first gets all of it."""
    optimizers = [unpack(whole_state(unwrap(optimizer))) for optimizer in trainer.optimizers]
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


def restore_from_peer(
    trainer: Trainer, captured: Mapping[str, Any], load: Callable[[Optimizer, dict[str, Any]], None]
) -> None:
    """Load a peer's state. What could not be sent, such as a function, keeps this replica's value."""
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
    """Leave out `ModelCheckpoint`, which gets its state from the writer through `adopt_notes`."""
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
