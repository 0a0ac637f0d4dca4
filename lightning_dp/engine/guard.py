"""Catch the first use of a parameter whose values are not ready.

A guarded parameter's class is swapped for one that intercepts torch functions. The first use runs a
callback, which must make the values right and lift the guard. From then on it is a plain `Parameter`,
so forward pays nothing, and no module needs a hook.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_ATTRIBUTES = ("shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_meta", "is_sparse")
_AUTOGRAD_ATTRIBUTES = ("grad", "grad_fn", "is_leaf", "requires_grad", "retains_grad")

# What can be asked of a tensor without its values.
METADATA_FUNCTIONS = frozenset(
    [getattr(Tensor, name).__get__ for name in (*_ATTRIBUTES, *_AUTOGRAD_ATTRIBUTES)]
    + [getattr(Tensor, name).__set__ for name in ("grad", "requires_grad")]
    + [Tensor.grad.__delete__]  # type: ignore[union-attr]
    + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.nelement, Tensor.element_size, Tensor.__len__]
    + [Tensor.is_floating_point, Tensor.is_complex, Tensor.requires_grad_, torch.numel]
)

_on_use: dict[int, Callable[[], None]] = {}


class GuardedParameter(nn.Parameter):
    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in METADATA_FUNCTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        for param in list(_guarded_in((args, kwargs))):
            use(param)
        return func(*args, **kwargs)

    # These three would otherwise copy or show the class.
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return use(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return use(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(use(self))


def can_guard(param: Tensor) -> bool:
    return type(param) in (nn.Parameter, GuardedParameter)


def is_guarded(param: Tensor) -> bool:
    return type(param) is GuardedParameter


def guard(param: Tensor, on_use: Callable[[], None]) -> None:
    _on_use[id(param)] = on_use
    param.__class__ = GuardedParameter


def unguard(param: Tensor) -> None:
    if _on_use.pop(id(param), None) is not None:
        param.__class__ = nn.Parameter


def use(param: Tensor) -> Tensor:
    if is_guarded(param):
        _on_use[id(param)]()
    return param


def _guarded_in(value: Any) -> Iterator[Tensor]:
    if type(value) is GuardedParameter:
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _guarded_in(item)
    elif isinstance(value, slice):
        yield from _guarded_in((value.start, value.stop, value.step))
