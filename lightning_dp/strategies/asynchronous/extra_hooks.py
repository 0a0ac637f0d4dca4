"""Batch hooks for the extra batches of a fast rank, which the other ranks do not run.

They may count the batch and change it. What they would do to the model or with other ranks is left to the
call of the same hook that all ranks make in that step.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_dp.replicas.versions.plane import VersionPlane
from lightning_dp.strategies._lightning import ModelCheckpoint, Timer, Trainer
from lightning_dp.strategies.asynchronous import limits
from lightning_dp.strategies.patches import override_on

_LIGHTNING = Trainer.__module__.partition(".")[0]


class _CutShort(BaseException):
    """The hook has reached a call that needs all ranks. No `except Exception` may catch it."""


class ExtraHook:
    def __init__(self, trainer: Trainer, plane: VersionPlane, name: str) -> None:
        self._trainer, self._plane, self._name = trainer, plane, name
        self._written: list[Tensor] | None = None
        """The frozen parameters that the hook writes, such as a moving average."""

    def confine(self, undo: ExitStack) -> None:
        """Until `undo` is closed."""
        trainer, name = self._trainer, self._name
        has_users_code = False
        for owner in (*trainer.callbacks, trainer.lightning_module):  # type: ignore[attr-defined]
            hook = getattr(owner, name)
            package = str(getattr(hook, "__module__", "")).partition(".")[0]
            if package == _LIGHTNING or isinstance(owner, ModelCheckpoint | Timer):  # these count steps
                override_on(owner, name, lambda *_, **__: None, undo)
            else:
                override_on(owner, name, partial(self._call, hook), undo)
                has_users_code |= package != "lightning_dp"
        if has_users_code:
            self._take_back_writes(undo)

    def _call(self, hook: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        with self._plane.alone(_CutShort), suppress(_CutShort):
            hook(*args, **kwargs)

    def _take_back_writes(self, undo: ExitStack) -> None:
        """Frozen weights may be many, so only those are copied that the hook wrote in its first call."""
        params: list[Tensor] = list(self._trainer.lightning_module.parameters())
        frozen = {param: param._version for param in params if not param.requires_grad}
        copies = {param: param.detach().clone() for param in params if param.requires_grad}
        if self._written is None:
            copies |= {param: param.detach().to("cpu", copy=True) for param in frozen}
        else:
            copies |= {param: param.detach().clone() for param in self._written}
        groups = (group for optimizer in self._trainer.optimizers for group in optimizer.param_groups)
        rates = [(group, group["lr"]) for group in groups if "lr" in group]

        @torch.no_grad()
        def take_back(error: type[BaseException] | None, *_: object) -> None:
            written = {param for param, version in frozen.items() if param._version != version}
            if self._written is None:  # a write through `.data` shows only in the values
                self._written = [p for p in frozen if p in written or not torch.equal(p.cpu(), copies[p])]
            for param, values in copies.items():
                param.copy_(values)
            for group, rate in rates:
                group["lr"] = rate
            if error is None and not written <= copies.keys():
                raise limits.unrepeatable_write(self._name)

        undo.push(take_back)
