"""What user code finds in `optimizer.state` under ZeRO: local shards that refuse unsafe operations."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_dp.comm.errors import RanksDisagreeError
from lightning_dp.engine.interop.guard import Kind, classify
from lightning_dp.engine.layout import Geometry

_COPYING = ("clone", "__deepcopy__", "__repr__", "__format__")


def changed_on_some_ranks() -> RanksDisagreeError:
    return RanksDisagreeError(
        "Only some ranks have changed `optimizer.state`, or have looked in it for what another rank holds. "
        "Change it alike on all ranks, and read `optimizer.state_dict()`."
    )


class OpenState(defaultdict[Any, Any]):
    """The class of `optimizer.state` while the engine or the optimizer works on it. It reports no access."""

    on_access: Callable[[Sequence[Any] | None], None]
    """It is called with the parameters whose state is being replaced, or with None for all of them."""
    empty_shard_of: Callable[[Any], Tensor | None]
    """It returns an empty shard for a parameter whose state is all on other ranks, and else None."""

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, iter(dict.items(self))


def _reporting(name: str) -> Any:
    method = getattr(defaultdict, name)

    def call(self: OpenState, *args: Any, **kwargs: Any) -> Any:
        replaced = args[:1] if name in ("__setitem__", "__delitem__", "pop") else ()
        self.on_access(None if name in ("update", "clear") else replaced)
        return method(self, *args, **kwargs)

    return call


class WatchedState(OpenState):
    """The class of `optimizer.state` at all other times. It reports each access by user code."""

    __getitem__, __setitem__, __delitem__ = map(_reporting, ("__getitem__", "__setitem__", "__delitem__"))
    values, items, pop = map(_reporting, ("values", "items", "pop"))
    setdefault, update, clear = map(_reporting, ("setdefault", "update", "clear"))

    def __contains__(self, param: object) -> bool:
        return self.get(param) is not None

    def get(self, param: Any, default: Any = None) -> Any:
        self.on_access(())
        self.empty_shard_of(param)  # This records a look-up of state that another rank holds.
        return dict.get(self, param, default)

    def __missing__(self, param: Any) -> Any:
        shard = self.empty_shard_of(param)
        if shard is not None:
            return _RemoteState(shard)
        return dict.setdefault(self, param, {})


class _RemoteState(dict[str, Any]):
    """State that other ranks hold. Any key gives an empty shard, so an edit by all ranks runs here too."""

    def __init__(self, shard: Tensor) -> None:
        self._shard = shard

    def __missing__(self, key: str) -> Tensor:
        return self._shard


class StateShard(Tensor):
    """This rank's elements of one state tensor. Element-wise operations run on them, and others raise."""

    _place: tuple[Geometry, range]
    _on_write: Callable[[], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation, kwargs = classify(func), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if operation.kind is Kind.METADATA:
                return func(*args, **kwargs)
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        shard = next(operand for operand in operands if isinstance(operand, cls))
        is_copy = operation.kind in (Kind.ALIAS, Kind.CONVERT) or operation.name in _COPYING
        writes = tree_leaves(args[:1]) if operation.in_place else tree_leaves(kwargs.get("out", []))
        is_local = (operation.elementwise or is_copy) and all(isinstance(target, cls) for target in writes)
        places = {operand._place for operand in operands if isinstance(operand, cls)}
        if not is_local or (len(places) > 1 and not (operation.on_lists and operation.in_place)):
            raise RuntimeError(
                f"Under ZeRO each rank has only pieces of `optimizer.state`, on which `{operation.name}` "
                "would give a wrong result. Use element-wise operations, assign whole tensors, work on "
                "`optimizer.state_dict()` and load it again, or use "
                "`ZeROStrategy(optimizer_sharding='none')` or `strategy='ldp_ddp'`."
            )
        for target in writes:
            target._on_write()
        on_write = shard._on_write if operation.kind in (Kind.ALIAS, Kind.CONVERT) else lambda: None
        args, kwargs = tree_map_only(Tensor, shard._own_part, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
        return result if writes else tree_map_only(Tensor, lambda t: mark(t, shard._place, on_write), result)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def _own_part(self, operand: Tensor) -> Tensor:
        geometry, held = self._place
        if isinstance(operand, StateShard) or operand.ndim == 0:
            return operand
        whole = operand.detach().expand(geometry.shape).to(self.device)
        return whole if held == geometry.everything else geometry.flatten(whole)[held.start : held.stop]


def mark(tensor: Tensor, place: tuple[Geometry, range], on_write: Callable[[], None]) -> Tensor:
    if type(tensor) is Tensor:
        vars(tensor).update(_place=place, _on_write=on_write)
        tensor.__class__ = StateShard
    return tensor


def unmark(tensor: Tensor) -> Tensor:
    if type(tensor) is StateShard:
        tensor.__class__ = Tensor  # type: ignore[assignment]
        del vars(tensor)["_place"], vars(tensor)["_on_write"]
    return tensor
