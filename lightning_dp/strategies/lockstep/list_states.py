"""torchmetrics gathers a list state item by item, and aborts or hangs if the ranks' lists do not match."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lightning_dp.comm.control import ControlPlane

Gather = Callable[..., list[Tensor]]


def even_out_lists(metric: Metric, control: ControlPlane, gather: Gather) -> Gather:
    """Fill shorter lists with stand-ins, and return a gather that drops them. Call it only after a meeting.

    The metric has put its own lists aside by now, and takes them back after `compute`.
    """
    names = [name for name, default in metric._defaults.items() if isinstance(default, list)]
    if not names:
        return gather
    own = {name: _items(metric, name) for name in names}
    everyones = control.share_all({name: _describe(items) for name, items in own.items()})
    holders: dict[int, list[int]] = {}
    for name, items in own.items():
        described = [states[name] for states in everyones]
        if items is None or None in described:
            continue
        for position, (dtype, shape) in enumerate(max(described, key=len)):
            if position == len(items):
                items.append(torch.zeros(shape, dtype=getattr(torch, dtype), device=metric.device))
            holders[id(items[position])] = [r for r, theirs in enumerate(described) if position < len(theirs)]
        setattr(metric, name, items)

    def gather_real_items(item: Tensor, **kwargs: Any) -> list[Tensor]:
        gathered = gather(item, **kwargs)
        return [gathered[rank] for rank in holders[id(item)]] if id(item) in holders else gathered

    return gather_real_items


def _items(metric: Metric, name: str) -> list[Tensor] | None:
    state = getattr(metric, name)
    if not isinstance(state, list) or not all(isinstance(item, Tensor) for item in state):
        return None
    if state and metric._reductions[name] is dim_zero_cat:
        state = [dim_zero_cat(state)]
    return [item.view_as(item) for item in state]  # a tensor that is listed twice gets two identities


def _describe(items: list[Tensor] | None) -> list[tuple[str, list[int]]] | None:
    if items is None:
        return None
    return [(str(item.dtype).removeprefix("torch."), list(item.shape)) for item in items]
