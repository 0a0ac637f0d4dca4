"""Activation checkpointing that leaves modules' names, classes and state dict keys alone."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial, update_wrapper
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_dp.engine.copies import hide_from_copies
from lightning_dp.strategies.patches import override_on


def recompute_in_backward(modules: list[nn.Module], undo: ExitStack) -> None:
    for module in modules:
        has_state = any(set(m._buffers) - m._non_persistent_buffers_set for m in module.modules())
        hide_from_copies(module)
        forward = partial(_checkpointed, module.forward, module if has_state else None)
        override_on(module, "forward", update_wrapper(forward, module.forward), undo)


def _checkpointed(
    forward: Callable[..., Any], stateful: nn.Module | None, /, *args: Any, **kwargs: Any
) -> Any:
    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:  # keeps clear of `checkpoint`'s keywords
        return forward(*args, **kwargs)

    if stateful is None:
        return checkpoint(run, args, kwargs, use_reentrant=False)
    return checkpoint(run, args, kwargs, use_reentrant=False, context_fn=partial(_contexts, stateful))


def _contexts(module: nn.Module) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    return nullcontext(), _BuffersAsBefore(module)


class _BuffersAsBefore(AbstractContextManager[None]):
    """Recompute on copies of the buffers as forward found them, so that BatchNorm counts a batch once."""

    def __init__(self, module: nn.Module) -> None:
        self._before = [
            (owner._buffers, name, buffer.clone())
            for owner in module.modules()
            for name, buffer in owner._buffers.items()
            if buffer is not None and name not in owner._non_persistent_buffers_set
        ]

    def __enter__(self) -> None:
        self._real = [buffers[name] for buffers, name, _ in self._before]
        for buffers, name, before in self._before:
            buffers[name] = before.clone()

    def __exit__(self, *_: object) -> None:
        for (buffers, name, _before), real in zip(self._before, self._real, strict=True):
            buffers[name] = real
