"""Run an element-wise operation on this rank's part of each operand. See Note [Shards]."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from lightning_dp.engine.operations import classify
from lightning_dp.strategies.fsdp2.spread import Spread


def run(func: Any, args: Any, kwargs: dict[str, Any], wrap: Callable[[Tensor, Spread], Tensor]) -> Any:
    """Returns `NotImplemented` if the operands must be gathered after all. `wrap` makes a part a shard."""
    operation = classify(func)
    # A `_foreach` operation is one operation for each position in its lists.
    rows: list[Sequence[Any]] = [[*args, *kwargs.values()]]
    if operation.on_lists:
        rows = list(zip(*(item for item in rows[0] if isinstance(item, list | tuple) and item), strict=True))
    spreads = [next(filter(None, map(_spread_of, row)), None) for row in rows]
    some = next(filter(None, spreads), None)
    if some is None or not args or "out" in kwargs or not (operation.in_place or some.team.is_stepping):
        return NotImplemented
    for row, spread in zip(rows, spreads, strict=True):
        if spread is not None and not all(fits(item, spread) for item in row):
            return NotImplemented
        if operation.in_place and spread is not None and _spread_of(row[0]) is None:
            return NotImplemented
    operands = tree_leaves((args[1:], kwargs))
    for spread in filter(None, spreads) if operation.in_place else ():
        spread.before_write(func.__name__, *operands)
        operands = []

    def localise(item: Any) -> Any:
        if not operation.on_lists:
            return _part(item, some)
        return list(map(_part, item, spreads)) if isinstance(item, list | tuple) else item

    result = func(*map(localise, args), **{key: localise(value) for key, value in kwargs.items()})
    if operation.in_place:
        return args[0]
    if not operation.on_lists:
        return wrap(result, some)
    return [part if like is None else wrap(part, like) for part, like in zip(result, spreads, strict=True)]


def fits(item: Any, spread: Spread) -> bool:
    """Whether this rank has the elements of `item` that go with its part of `spread`."""
    spec = spread.spec
    if isinstance(item, DTensor):
        own = item._spec
        return (own.shape, own.placements, own.mesh) == (spec.shape, spec.placements, spec.mesh)
    if not isinstance(item, Tensor):
        return True
    pairs = zip(reversed(item.shape), reversed(spec.shape), strict=False)
    broadcasts = item.ndim <= len(spec.shape) and all(size in (1, full) for size, full in pairs)
    return broadcasts and item.layout == torch.strided


def _part(item: Any, spread: Spread | None) -> Any:
    if (own := _spread_of(item)) is not None:
        return own.local
    if spread is None or not isinstance(item, Tensor) or not item.ndim:
        return item
    shape = spread.spec.shape
    return spread.part_of(item if item.shape == shape else item.expand(shape)).to(spread.local.device)


def _spread_of(item: Any) -> Spread | None:
    return vars(item)["_spread"] if isinstance(item, DTensor) else None
