"""Recover from a backward that raised while user code goes on, as it does after running out of memory.

Some gradients are then in flight, where `zero_grad` would miss them. Nothing may communicate yet, since the
exception may be about to end the run. So every `.grad` becomes a marker that records what user code does to
it. Before this rank next communicates, it finishes the backward and applies the same changes to the results.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_dp._compat.patches import patch
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.errors import RanksDisagreeError
from lightning_dp.comm.user_collectives import before_collectives, has_listener
from lightning_dp.engine.gradient_shards import ShardedGrad

_GRAD: Any = Tensor.grad


def failed_on_some_ranks() -> RanksDisagreeError:
    return RanksDisagreeError(
        "Backward raised an exception on some ranks only, and your code went on. Parts of that batch are "
        "already averaged with the other ranks' gradients, so it cannot be dropped. Let the exception end "
        "the run, and resume from a checkpoint with a smaller batch."
    )


class FailedBackward:
    """Holds the markers from the exception until the control plane calls `settle`, or the run ends."""

    def __init__(self, params: Iterable[Tensor], finish: Callable[[], None], control: ControlPlane) -> None:
        """`finish` completes the backward on all ranks."""
        self._finish, self._control = finish, control
        self._hidden: list[tuple[Tensor, Tensor | None, ShardedGrad]] = []
        self._undo = ExitStack()
        with torch._C.DisableTorchFunctionSubclass():
            for param in (param for param in params if param.requires_grad):
                like = torch.empty(0, dtype=param.grad_dtype or param.dtype, device="meta")
                stride = torch.empty(param.shape, device="meta").stride()
                marker = ShardedGrad(
                    param.shape, stride, like, param.device, partial(self._real_gradient, param)
                )
                self._hidden.append((param, _GRAD.__get__(param), marker))
                _GRAD.__set__(param, marker)
        control.deferred = self.settle
        if not has_listener(control.device_group):
            before_collectives(control.device_group, control.finish_deferred, self._undo)

    def settle(self) -> None:
        """Finish the backward, and repeat on the real gradients what user code did to the markers."""
        changes = self.abandon()
        self._finish()
        with torch.no_grad():
            for param, marker, assigned in changes:
                if assigned is not marker:
                    param.grad = assigned
                elif marker.zeroed and param.grad is not None:
                    param.grad.zero_()

    def abandon(self) -> list[tuple[Tensor, ShardedGrad, Tensor | None]]:
        """Restore the real gradients. Return each parameter, its marker, and what its `.grad` had become."""
        self._undo.close()
        self._control.deferred = None
        hidden, self._hidden, changes = self._hidden, [], []
        with torch._C.DisableTorchFunctionSubclass():
            for param, gradient, marker in hidden:
                changes.append((param, marker, _GRAD.__get__(param)))
                _GRAD.__set__(param, gradient)
        return changes

    def _real_gradient(self, param: Tensor) -> Tensor:
        self._control.finish_deferred()
        return torch.zeros_like(param) if param.grad is None else param.grad


def watch_backwards(control: ControlPlane, on_failure: Callable[[], None], undo: ExitStack) -> None:
    """Call `on_failure` when a backward raises. User code that starts one may hide that from the strategy."""
    run = torch.autograd._engine_run_backward

    def watched(*args: Any, **kwargs: Any) -> Any:
        if torch._C._current_graph_task_id() != -1:
            return run(*args, **kwargs)
        control.finish_deferred()
        try:
            return run(*args, **kwargs)
        except Exception:
            on_failure()
            raise

    patch(torch.autograd, "_engine_run_backward", watched, undo)
