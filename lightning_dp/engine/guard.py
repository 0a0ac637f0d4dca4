"""Catch the use of a parameter whose values are not there.

A guarded parameter's class is swapped for one that intercepts torch functions. Each runs inside a
context of the parameter's keeper, which makes the values right and lifts the guard. While the guard
is off the parameter intercepts no function, so forward pays nothing.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_map_only

from lightning_dp.comm.users_calls import call_collective, is_collective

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

_ALIASING = frozenset([Tensor.detach, Tensor.data.__get__])  # type: ignore[attr-defined]
_KEEPER = "_lightning_dp_keeper"
_hidden_keepers: dict[int, "Keeper"] = {}
"""By the ids of the parameters that look ordinary for a while."""


class Keeper:
    def lend(self, to_read: bool = False) -> AbstractContextManager[object]:
        """A context in which the parameters have their values and no guard. `to_read` rules out writes."""
        raise NotImplementedError

    def note_alias(self) -> None:
        """A forward has taken a parameter's `.data`, through which it may write unseen."""

    def as_alias(self, tensor: Tensor) -> Tensor:
        """What user code gets for a parameter's `.data` or `detach()`."""
        return tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # if a parameter is pickled in its own forward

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
        if is_collective(func):  # it may outlast a loan, so it gets views, which hold back a release
            return call_collective(func, *tree_map_only(GuardedParameter, Tensor.detach, (args, kwargs)))
        if func in _ALIASING:
            keeper = vars(args[0])[_KEEPER]
            with keeper.lend():
                return keeper.as_alias(func(*args))
        is_recorded = func in _TRANSPOSING and torch.is_grad_enabled() and args[0].requires_grad
        with _lent(args, kwargs, to_read=is_recorded or (func in _READING and "out" not in kwargs)):
            return func(*args, **kwargs)

    # These three would otherwise copy or show the class.
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with _lent(self, to_read=True), looking_ordinary(self):
            return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _lent(self, to_read=True), looking_ordinary(self):
            copy = nn.Parameter(self.detach().clone(), self.requires_grad)
            vars(copy).update(vars(self))
            return copy.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        with _lent(self, to_read=True), looking_ordinary(self):
            return repr(self)


class LentParameter(nn.Parameter):
    """The class of a paged parameter while it is in use. Only writes through `.data` raise no version."""

    @property
    def data(self) -> Tensor:
        _note_alias(self)
        return _DATA.__get__(self)

    @data.setter
    def data(self, values: Tensor) -> None:
        _note_alias(self)
        _DATA.__set__(self, values)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with looking_ordinary(self):
            return self.__deepcopy__(memo)


_DATA: Any = Tensor.data
set_data: Callable[[Tensor, Tensor], None] = _DATA.__set__


@torch.compiler.disable
def _note_alias(param: Tensor) -> None:
    if (keeper := keeper_of(param)) is not None:
        keeper.note_alias()


@contextmanager
def looking_ordinary(param: Tensor) -> Iterator[None]:
    """A parameter that is lent then has no class or attribute of ours, for copies and exporters."""
    kind, keeper = type(param), vars(param).pop(_KEEPER, None)
    if keeper is None:
        yield
        return
    param.__class__, _hidden_keepers[id(param)] = nn.Parameter, keeper
    try:
        yield
    finally:
        if _hidden_keepers.pop(id(param), None) is not None and _KEEPER not in vars(param):
            param.__class__, vars(param)[_KEEPER] = kind, keeper


def can_guard(param: Tensor) -> bool:
    return type(param) in (nn.Parameter, GuardedParameter, LentParameter)


def is_guarded(param: Tensor) -> bool:
    return type(param) is GuardedParameter


def keeper_of(param: Tensor) -> Keeper | None:
    return vars(param).get(_KEEPER) or _hidden_keepers.get(id(param))


def guard(param: Tensor, keeper: Keeper) -> None:
    vars(param)[_KEEPER] = keeper
    param.__class__ = GuardedParameter


def lift_guard(param: Tensor, kind: type = nn.Parameter) -> None:
    """For a while: the parameter still has its keeper."""
    if id(param) not in _hidden_keepers:
        param.__class__ = kind


def unguard(param: Tensor) -> None:
    if _hidden_keepers.pop(id(param), None) is not None or vars(param).pop(_KEEPER, None) is not None:
        param.__class__ = nn.Parameter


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
