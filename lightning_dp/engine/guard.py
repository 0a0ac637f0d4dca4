"""Catch the use of a parameter whose values are not there.

A guarded parameter's class is swapped for one that intercepts torch functions. Each runs inside a
context of the parameter's keeper, which makes the values right and lifts the guard. While the guard
is off the parameter is a plain `Parameter`, so forward pays nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_map_only

_READABLE = (
    *("shape", "dtype", "device", "ndim", "layout", "nbytes", "itemsize"),
    *("is_cuda", "is_cpu", "is_meta", "is_sparse", "grad_fn", "is_leaf", "retains_grad", "_version"),
)
_WRITABLE = ("grad", "grad_dtype", "requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")

# What can be done with a tensor without its values.
METADATA_FUNCTIONS = frozenset(
    [getattr(Tensor, name).__get__ for name in (*_READABLE, *_WRITABLE)]
    + [getattr(Tensor, name).__set__ for name in _WRITABLE]
    + [Tensor.grad.__delete__]  # type: ignore[union-attr]
    + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.nelement, Tensor.element_size, Tensor.__len__]
    + [Tensor.is_floating_point, Tensor.is_complex, Tensor.is_inference, torch.numel]
    + [Tensor.requires_grad_, Tensor.register_hook, Tensor.register_post_accumulate_grad_hook]
)

# These neither change their arguments nor return views of them, unless they are given `out=`.
_COMPUTING = ("matmul", "mm", "bmm", "addmm", "add", "sub", "mul", "div", "pow", "sum", "mean", "norm")
_READING = frozenset(
    [getattr(owner, name) for owner in (torch, Tensor) for name in _COMPUTING]
    + [getattr(Tensor, f"__{side}{name}__") for side in ("", "r") for name in ("add", "sub", "mul", "matmul")]
    + [getattr(nn.functional, name) for name in ("linear", "conv1d", "conv2d", "layer_norm", "rms_norm")]
    + [torch.cat, torch.stack]
)
# Autograd forbids writes to these views of a weight that it is recording.
_TRANSPOSING = frozenset(
    [Tensor.t, Tensor.transpose, *(getattr(Tensor, name).__get__ for name in ("T", "mT"))]
)

_KEEPER = "_lightning_dp_keeper"


class LeftBehindByCopies:
    """An attribute of a parameter or a module that pickles and deep copies turn into nothing."""

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


class Keeper(LeftBehindByCopies):
    def lend(self, to_read: bool = False) -> AbstractContextManager[object]:
        """A context in which the parameters have their values and no guard. `to_read` rules out writes."""
        raise NotImplementedError

    def overwrite(self, param: Tensor, values: Tensor) -> bool:
        """Replace all of a parameter's values without lending it, if that is possible."""
        return False


def _direct(name: str) -> Any:
    """A tensor's attribute without the slow detour through `__torch_function__`."""
    attribute = getattr(Tensor, name)

    def without_subclass(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            with torch._C.DisableTorchFunctionSubclass():
                return method(*args)

        return call

    get, set_, delete = map(without_subclass, (attribute.__get__, attribute.__set__, attribute.__delete__))
    return property(get, set_, delete)


class GuardedParameter(nn.Parameter):
    # A step reads these a dozen times for each parameter.
    grad, requires_grad, _version = map(_direct, ("grad", "requires_grad", "_version"))

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in METADATA_FUNCTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func is torch.autograd.backward and list(_guarded_in(kwargs.get("inputs"))):
            with torch._C.DisableTorchFunctionSubclass():  # a loan would outlast a change of layout
                edges = tree_map_only(GuardedParameter, get_gradient_edge, kwargs["inputs"])
            return func(*args, **{**kwargs, "inputs": edges})
        if func is Tensor.copy_ and _is_overwrite(*args) and vars(args[0])[_KEEPER].overwrite(*args[:2]):
            return args[0]
        is_recorded = func in _TRANSPOSING and torch.is_grad_enabled() and args[0].requires_grad
        with _lent(args, kwargs, to_read=is_recorded or (func in _READING and "out" not in kwargs)):
            return func(*args, **kwargs)

    # These three would otherwise copy or show the class.
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with _lent(self):
            return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _lent(self):
            return self.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        with _lent(self):
            return repr(self)


def can_guard(param: Tensor) -> bool:
    return type(param) in (nn.Parameter, GuardedParameter)


def is_guarded(param: Tensor) -> bool:
    return type(param) is GuardedParameter


def keeper_of(param: Tensor) -> Keeper | None:
    return vars(param).get(_KEEPER) or None


def guard(param: Tensor, keeper: Keeper) -> None:
    vars(param)[_KEEPER] = keeper
    param.__class__ = GuardedParameter


def lift_guard(param: Tensor) -> None:
    """For a while: the parameter still has its keeper."""
    param.__class__ = nn.Parameter


def unguard(param: Tensor) -> None:
    if vars(param).pop(_KEEPER, None) is not None:
        lift_guard(param)


def _is_overwrite(target: Tensor, source: object = None, *_: object) -> bool:
    plain = isinstance(source, Tensor) and not is_guarded(source) and source.shape == target.shape
    return plain and not torch.is_grad_enabled()


def _lent(*arguments: Any, to_read: bool = False) -> ExitStack:
    with ExitStack() as loans:
        for param in list(_guarded_in(arguments)):
            if is_guarded(param):  # an earlier loan may have covered it
                loans.enter_context(vars(param)[_KEEPER].lend(to_read))
        return loans.pop_all()


def _guarded_in(value: Any) -> Iterator[Tensor]:
    if type(value) is GuardedParameter:
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _guarded_in(item)
    elif isinstance(value, slice):
        yield from _guarded_in((value.start, value.stop, value.step))
