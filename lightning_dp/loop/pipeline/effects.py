"""What a step does besides returning: its logs, and its changes to the LightningModule's plain attributes.

Only the last stage runs a step to its end. So its effects are recorded and applied on all ranks, and those of
the other stages are undone.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_dp._compat.lightning import LightningModule
from lightning_dp._compat.patches import override_on
from lightning_dp.comm.messages import is_plain, leaves, map_leaves
from lightning_dp.engine.interop.absent import is_absent


class Effects(NamedTuple):
    """All of it is plain data and tensors, so that it can be sent."""

    logs: list[tuple[str, Any, str | None, dict[str, Any]]]
    """Each call's name and value, the path of the `Metric` that it logged, if any, and its options."""
    assigned: dict[str, Any]
    appended: dict[str, list[Any]]


def plain_attributes(module: LightningModule) -> dict[str, Any]:
    """Return the user's attributes that are numbers, strings or tensors."""
    own = ((name, value) for name, value in vars(module).items() if name not in _lightnings_attributes())
    return {name: value for name, value in own if is_plain(value) or isinstance(value, Tensor)}


def changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in after.items() if name not in before or before[name] is not value}


@contextmanager
def recording(module: LightningModule, attributes: dict[str, Any]) -> Iterator[Effects]:
    """Give the module `attributes`, and yield a record of the effects, which are undone at the end."""
    effects, fields, usual = Effects([], {}, {}), vars(module), plain_attributes(module)
    lengths = {name: (value, len(value)) for name, value in fields.items() if type(value) is list}

    def log(name: str, value: Any, *args: Any, **options: Any) -> None:
        options |= dict(zip(_LOG_OPTIONS, args, strict=False))
        options["reduce_fx"] = getattr(options.get("reduce_fx"), "__name__", options.get("reduce_fx", "mean"))
        path = (
            next((path for path, each in module.named_modules() if each is value), None)
            if isinstance(value, Metric)
            else None
        )
        effects.logs.append((name, detached(value if path is None else value._forward_cache), path, options))

    with ExitStack() as undo:
        override_on(module, "log", log, undo)
        fields.update(attributes)
        before = plain_attributes(module)
        try:
            yield effects
        finally:
            effects.assigned.update(changes(before, plain_attributes(module)))
            fields.update(usual)
            for name, (items, length) in lengths.items():
                if len(items) > length and name not in _lightnings_attributes():
                    effects.appended[name] = items[length:]
                    del items[length:]


def sendable(effects: Effects) -> tuple[Any, ...]:
    """Leave out the attributes that hold other stages' values. Using one of them is still an error."""
    assigned = {name: value for name, value in effects.assigned.items() if not is_absent(value)}
    appended = {
        n: items for n, items in effects.appended.items() if not any(is_absent(x) for _, x in leaves(items))
    }
    return effects.logs, detached(assigned), detached(appended)


def apply(module: LightningModule, effects: Effects, is_last_stage: bool) -> None:
    vars(module).update(effects.assigned)
    for name, items in effects.appended.items():
        vars(module)[name].extend(items)
    for name, value, path, options in effects.logs:
        if path is not None:
            metric: Any = module.get_submodule(path)
            # Its state is on the last stage, and `compute` collects it from there.
            metric._forward_cache, metric._computed, metric._update_count = (
                value,
                None,
                metric._update_count or 1,
            )
            value = metric
        elif not is_last_stage and options.get("sync_dist") and options["reduce_fx"] == "sum":
            value = torch.zeros_like(value) if isinstance(value, Tensor) else 0.0
        module.log(name, value, **options)


@contextmanager
def noting_reads(module: LightningModule, names: set[str]) -> Iterator[None]:
    """Add to `names` the attributes of the module that are read inside."""
    kind = type(module)

    def get(self: Any, name: str) -> Any:
        names.add(name)
        return kind.__getattribute__(self, name)

    module.__class__ = type(kind.__name__, (kind,), {"__getattribute__": get, "__module__": kind.__module__})
    try:
        yield
    finally:
        module.__class__ = kind


def detached(tree: Any) -> Any:
    return map_leaves(lambda _, leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, tree)


_LOG_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist")


@cache
def _lightnings_attributes() -> frozenset[str]:
    return frozenset(vars(LightningModule()))
