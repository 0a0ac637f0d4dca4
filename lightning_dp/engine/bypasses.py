"""The places where torch would read a parameter past its guard: `torch.func` and `nn.Parameter(weight)`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import eager_transforms, vmap
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from lightning_dp.engine.guard import LentParameter, is_guarded, keeper_of

in_transform = torch._C._are_functorch_transforms_active


@contextmanager
def outside_transforms(context: AbstractContextManager[object]) -> Iterator[None]:
    """Enter and leave `context` unseen by the active transforms, which would wrap its tensors."""
    stack = ExitStack()
    with temporarily_clear_interpreter_stack():
        stack.enter_context(context)
    try:
        yield
    finally:
        with temporarily_clear_interpreter_stack():
            stack.close()


@cache
def close_bypasses() -> None:
    """For good, since guards outlive a run. Nothing changes for other tensors."""
    # `nn.Parameter(weight)`, as in `weight_norm`, refuses a subclass that detaches to a plain tensor.
    original = vars(nn.Parameter)["__new__"]

    def new(cls: type, data: Tensor | None = None, requires_grad: bool = True) -> Tensor:
        if data is not None and (is_guarded(data) or type(data) is LentParameter):
            data = data.detach()
        return original(cls, data, requires_grad)

    nn.Parameter.__new__ = staticmethod(new)  # type: ignore[assignment]
    # A transform wraps its inputs in C++.
    for module, name in ((eager_transforms, "_wrap_for_grad"), (vmap, "_add_batch_dim")):
        setattr(module, name, _fetching(getattr(module, name)))


def _fetching(wrap: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(wrap)
    def fetch_and_wrap(tensor: Tensor, *args: Any) -> Tensor:
        if is_guarded(tensor) and (keeper := keeper_of(tensor)) is not None:
            with keeper.lend():
                return wrap(tensor, *args)
        return wrap(tensor, *args)

    return fetch_and_wrap
