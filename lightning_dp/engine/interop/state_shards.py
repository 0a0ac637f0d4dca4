"""What user code finds in `optimizer.state` under ZeRO: pieces that allow only what is right for a piece."""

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
    """`optimizer.state` while we or the optimizer work on it."""

    on_access: Callable[[Sequence[Any] | None], None]
    """It gets the parameters whose state is being replaced, or None for all."""
    empty_piece_of: Callable[[Any], Tensor | None]
    """For a parameter of whose state this rank holds nothing."""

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
    """And at other times. A run in which user code never looks at it pays nothing."""

    __getitem__, __setitem__, __delitem__ = map(_reporting, ("__getitem__", "__setitem__", "__delitem__"))
    values, items, pop = map(_reporting, ("values", "items", "pop"))
    setdefault, update, clear = map(_reporting, ("setdefault", "update", "clear"))

    def __contains__(self, param: object) -> bool:
        return self.get(param) is not None

    def get(self, param: Any, default: Any = None) -> Any:
        self.on_access(())
        self.empty_piece_of(param)  # which notes that this rank's answer is not the whole one
        return dict.get(self, param, default)

    def __missing__(self, param: Any) -> Any:
        piece = self.empty_piece_of(param)
        if piece is not None:
            return _HeldElsewhere(piece)
        return dict.setdefault(self, param, {})


class _HeldElsewhere(dict[str, Any]):
    """It has an empty piece under any key, so that an edit which all ranks make runs on this one too."""

    def __init__(self, piece: Tensor) -> None:
        self._piece = piece

    def __missing__(self, key: str) -> Tensor:
        return self._piece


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
        piece = next(operand for operand in operands if isinstance(operand, cls))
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
        on_write = piece._on_write if operation.kind in (Kind.ALIAS, Kind.CONVERT) else lambda: None
        args, kwargs = tree_map_only(Tensor, piece._own_part, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
        return result if writes else tree_map_only(Tensor, lambda t: mark(t, piece._place, on_write), result)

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
