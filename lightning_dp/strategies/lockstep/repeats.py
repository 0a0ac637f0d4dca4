"""An idle rank's hooks and step see an earlier batch again, which its torchmetrics must not count twice."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn
from torchmetrics import Metric, MetricCollection

from lightning_dp.strategies.patches import override_on


def discard_metric_updates(root: nn.Module, undo: ExitStack) -> None:
    """An update runs, since `forward` returns its value, and is then taken back. A `reset` stays."""
    is_inside = False

    def call_and_take_back(
        holder: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        nonlocal is_inside
        if is_inside:
            return method(*args, **kwargs)
        saved = [(metric, _state(metric)) for metric in holder.modules() if isinstance(metric, Metric)]
        is_inside = True
        try:
            return method(*args, **kwargs)
        finally:
            is_inside = False
            for metric, state in saved:
                for name, value in state.items():
                    setattr(metric, name, value)

    for holder in root.modules():
        if isinstance(holder, Metric | MetricCollection):
            for name in ("update", "forward"):
                override_on(holder, name, partial(call_and_take_back, holder, getattr(holder, name)), undo)


def _state(metric: Metric) -> dict[str, Any]:
    values = {name: getattr(metric, name) for name in (*metric._defaults, "_update_count")}
    return {name: list(v) if isinstance(v, list) else copy.deepcopy(v) for name, v in values.items()}
