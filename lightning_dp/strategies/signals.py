"""Signals set a flag, and all ranks act on it at the same step boundary.

Lightning's own handlers communicate on the spot, and its loop broadcasts on every batch. Our flags
ride on the control plane's meetings instead, at no cost.
"""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from lightning_dp.comm.control import ControlPlane, Intent, Notice
from lightning_dp.strategies._lightning import Trainer, TrainerFn
from lightning_dp.strategies.patches import override_on
from lightning_dp.strategies.preemption import preempt, requeue_signal

PREEMPTION = Notice.TERMINATE | Notice.REQUEUE


def handle(number: int, handler: Callable[..., Any], undo: ExitStack) -> None:
    """Handle a signal for the time being, unless the user does."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(number) in (signal.SIG_DFL, signal.SIG_IGN):
        undo.callback(signal.signal, number, signal.signal(number, handler))


def save_signal(trainer: Trainer) -> int | None:
    """The one that asks for a checkpoint. `lightning-dp launch` passes SLURM's on, but hides SLURM."""
    return signal.SIGUSR1 if "LIGHTNING_DP_INCARNATION" in os.environ else requeue_signal(trainer)


def hold_requeue_signal(trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
    """Until Lightning installs its handlers, after a set-up that may be long, the signal would be fatal."""
    if (number := save_signal(trainer)) is not None:
        handle(number, lambda *_: note_requeue(trainer, control), undo)


def defer_signals(trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
    note_signals(trainer, control, undo)
    if trainer.state.fn == TrainerFn.FITTING:
        _Boundaries(trainer, control, undo)


def note_signals(trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
    connector = trainer._signal_connector

    def on_sigterm(number: int, _: FrameType | None) -> None:
        if not control.notices & Notice.TERMINATE and trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(number)
        control.notices |= Notice.TERMINATE
        if trainer.state.fn != TrainerFn.FITTING:
            connector.received_sigterm = True  # evaluation has no steps to agree on

    override_on(connector, "_sigterm_notifier_fn", on_sigterm, undo)
    override_on(connector, "_slurm_sigusr_handler_fn", lambda *_: note_requeue(trainer, control), undo)
    override_on(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None, undo)


def note_requeue(trainer: Trainer, control: ControlPlane) -> None:
    if trainer.state.fn == TrainerFn.FITTING:  # an evaluation has nothing to save, and cannot resume
        control.notices |= Notice.REQUEUE


class _Boundaries:
    """The places from which a run resumes with nothing skipped or done twice.

    They are the end of a step, with the validation that follows it, and the end of an epoch, with its hooks.
    """

    def __init__(self, trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
        self._trainer, self._control = trainer, control
        self._last_step = 0
        self._loop = loop = trainer.fit_loop
        self._end_batch, self._end_epoch = loop.epoch_loop.on_advance_end, loop.on_advance_end
        self._validate = loop.epoch_loop.val_loop.run
        override_on(loop.epoch_loop, "on_advance_end", self._on_batch_end, undo)
        override_on(loop, "on_advance_end", self._on_epoch_end, undo)
        override_on(loop.epoch_loop.val_loop, "run", self._on_validation, undo)

    def _on_validation(self) -> Any:
        outputs = self._validate()
        self._control.meet(Intent.END_OF_VALIDATION)  # or a signal would wait for another step
        return outputs

    def _on_batch_end(self, fetcher: Any) -> None:
        self._end_batch(fetcher)
        step, previous = self._trainer.global_step, self._last_step
        self._last_step = step
        if (
            self._due
            and step != previous
            and not (self._loop._should_accumulate() or self._loop.epoch_loop.done)
        ):
            self._act()

    def _on_epoch_end(self) -> None:
        self._end_epoch()
        if self._due and not self._loop.done:  # a run that is complete only has to finish
            self._act()

    @property
    def _due(self) -> int:
        return self._control.agreed_notices and self._control.agreed_notices & PREEMPTION

    def _act(self) -> None:
        preempt(self._trainer, self._control, Notice(self._due))
        # The run goes on, and the next such signal saves again.
        self._control.notices &= ~Notice.REQUEUE
        self._control.agreed_notices &= ~Notice.REQUEUE
