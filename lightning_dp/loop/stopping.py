"""Make all ranks act at the same step: to stop early, to validate by the clock, or to save after a signal.

Lightning's signal handlers communicate on the spot, and its loop broadcasts on every batch. Here a signal
only sets a flag (a `Notice`), which travels with the next negotiation at no cost. The ranks then save one
checkpoint where the next run will find it, and under SLURM they requeue the job.
"""

import logging
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any

from lightning_dp._compat.lightning import (
    ModelCheckpoint,
    MultiProcessingLauncher,
    OnExceptionCheckpoint,
    SIGTERMException,
    SLURMEnvironment,
    TorchElasticEnvironment,
    Trainer,
    TrainerFn,
)
from lightning_dp._compat.patches import override_on
from lightning_dp.comm.control import ControlPlane, Notice, Op
from lightning_dp.loop import hooks

PREEMPTION = Notice.TERMINATE | Notice.REQUEUE
_SECONDS_FOR_SLURM = 20
_log = logging.getLogger(__name__)


def agree_on_decisions(trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
    """Have the ranks vote on `should_stop` and on timed validation, which Lightning leaves to each."""
    fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop

    def set_should_stop(stop: bool) -> None:
        trainer.should_stop = stop
        if stop and (control.notices | control.agreed_notices) & Notice.STOP_EARLY:
            control.notices &= ~Notice.STOP_EARLY.value
            control.agreed_notices &= ~Notice.STOP_EARLY.value

    def stop_if_unanimous() -> None:
        """A rank that alone wants to stop tells the others in the next step, and all stop after it."""
        wanted = trainer.should_stop or bool(control.agreed_notices & Notice.STOP_EARLY)
        if wanted:
            control.notices |= Notice.STOP_EARLY
        set_should_stop(control.unanimous(Op.EARLY_STOP, wanted))

    def on_batch_end(end_batch: hooks.Method, fetcher: Any) -> None:
        stop_if_unanimous()
        with ExitStack() as meanwhile:
            if getattr(trainer, "_val_check_time_interval", None) is not None:
                due = control.unanimous(Op.TIMED_VALIDATION, loop._should_check_val_fx(fetcher))
                hooks.replace(loop, "_should_check_val_fx", "stopping", lambda _: due, meanwhile)
            end_batch(fetcher)
        stop_if_unanimous()

    def on_epoch_end(end_epoch: hooks.Method) -> None:
        end_epoch()
        requests = control.negotiate(Op.END_OF_EPOCH, detail=bool(trainer.should_stop))
        set_should_stop(any(r.detail for r in requests) or bool(control.agreed_notices & Notice.STOP_EARLY))

    hooks.wrap(loop, "on_advance_end", "stopping", on_batch_end, undo)
    hooks.wrap(fit_loop, "on_advance_end", "stopping", on_epoch_end, undo)


def handle(number: int, handler: Callable[..., Any], undo: ExitStack) -> None:
    """Install a signal handler until `undo` is closed, unless the user has installed one."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(number) in (signal.SIG_DFL, signal.SIG_IGN):
        undo.callback(signal.signal, number, signal.signal(number, handler))


def save_signal(trainer: Trainer) -> int | None:
    """Return the signal that asks for a checkpoint. `lightning-dp launch` hides SLURM, but forwards it."""
    return signal.SIGUSR1 if "LIGHTNING_DP_INCARNATION" in os.environ else requeue_signal(trainer)


def hold_requeue_signal(trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
    """Catch the signal during set-up, when Lightning has no handlers yet and it would be fatal."""
    if (number := save_signal(trainer)) is not None:
        handle(number, lambda *_: note_requeue(trainer, control), undo)


def defer_signals(trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
    note_signals(trainer, control, undo)
    if trainer.state.fn == TrainerFn.FITTING:
        _PreemptionPoints(trainer, control, undo)


def note_signals(trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
    """Replace Lightning's signal handlers with ones that only set a notice."""
    connector = trainer._signal_connector

    def on_sigterm(number: int, _: FrameType | None) -> None:
        if not control.notices & Notice.TERMINATE and trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(number)
        control.notices |= Notice.TERMINATE
        if trainer.state.fn != TrainerFn.FITTING:
            connector.received_sigterm = True  # evaluation has no steps to agree on

    hooks.replace(connector, "_sigterm_notifier_fn", "signals", on_sigterm, undo)
    hooks.replace(
        connector, "_slurm_sigusr_handler_fn", "signals", lambda *_: note_requeue(trainer, control), undo
    )
    hooks.replace(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", "signals", lambda: None, undo)


def note_requeue(trainer: Trainer, control: ControlPlane) -> None:
    if trainer.state.fn == TrainerFn.FITTING:  # an evaluation has nothing to save, and cannot resume
        control.notices |= Notice.REQUEUE


class _PreemptionPoints:
    """Acts on a signal at the next point from which a run resumes with nothing skipped or done twice.

    Those points are the end of a step, with its validation, and the end of an epoch, with its hooks.
    """

    def __init__(self, trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
        self._trainer, self._control = trainer, control
        self._last_step = 0
        self._loop = loop = trainer.fit_loop
        hooks.wrap(loop.epoch_loop, "on_advance_end", "signals", self._on_batch_end, undo)
        hooks.wrap(loop, "on_advance_end", "signals", self._on_epoch_end, undo)
        hooks.wrap(loop.epoch_loop.val_loop, "run", "signals", self._on_validation, undo)

    def _on_validation(self, validate: hooks.Method) -> Any:
        outputs = validate()
        self._control.negotiate(Op.END_OF_VALIDATION)  # spreads a signal now, and not one step later
        return outputs

    def _on_batch_end(self, end_batch: hooks.Method, fetcher: Any) -> None:
        end_batch(fetcher)
        step, previous = self._trainer.global_step, self._last_step
        self._last_step = step
        is_new_step = self._due and step != previous
        if is_new_step and not (self._loop._should_accumulate() or self._loop.epoch_loop.done):
            self._preempt()

    def _on_epoch_end(self, end_epoch: hooks.Method) -> None:
        end_epoch()
        if self._due and not self._loop.done:  # a run that is complete only has to finish
            self._preempt()

    @property
    def _due(self) -> int:
        return self._control.agreed_notices and self._control.agreed_notices & PREEMPTION

    def _preempt(self) -> None:
        preempt(self._trainer, self._control, Notice(self._due))
        # The run goes on, and the next such signal saves again.
        self._control.notices &= ~Notice.REQUEUE
        self._control.agreed_notices &= ~Notice.REQUEUE


def terminated() -> SIGTERMException:
    """Return Lightning's exception for SIGTERM, with the usual exit status in place of 0."""
    stop = SIGTERMException()
    stop.code = 128 + signal.SIGTERM
    return stop


def requeue_signal(trainer: Trainer) -> int | None:
    """Return the signal on which this SLURM job requeues itself, or None if it does not."""
    environment = trainer._accelerator_connector.cluster_environment
    requeues = isinstance(environment, SLURMEnvironment) and environment.auto_requeue
    return environment.requeue_signal if requeues else None  # type: ignore[attr-defined]


def preempt(trainer: Trainer, control: ControlPlane, notice: Notice) -> None:
    """Save and stop, on all ranks. It returns if the signal only asks for a save, or a requeue fails."""
    # These launchers would take Lightning's exit status of 0 for a finished run.
    is_spawned = isinstance(trainer.strategy.launcher, MultiProcessingLauncher)
    needs_status = TorchElasticEnvironment.detect() or is_spawned
    stop = terminated() if needs_status else SIGTERMException()
    path = save_for_resume(trainer, stop)
    only_saves = requeue_signal(trainer) is None and Notice.TERMINATE not in notice
    if trainer.is_global_zero:
        event = "Signalled" if only_saves else "Preempted"
        _log.warning("%s after step %d, which is saved as '%s'.", event, trainer.global_step, path)
    if only_saves:
        return
    if requeue_signal(trainer) is not None:
        for logger in trainer.loggers:  # SLURM may end the job as soon as it is requeued
            logger.save()
        control.negotiate(Op.BARRIER)
        requeued = control.share(trainer.is_global_zero and _requeue(Notice.TERMINATE in notice))
        if not requeued and Notice.TERMINATE not in notice:
            return
    trainer._signal_connector.received_sigterm = True
    replace_saves_on_exception(trainer, lambda *_: None, trainer.strategy._undo)  # type: ignore[attr-defined]
    raise stop


def replace_saves_on_exception(trainer: Trainer, hook: Callable[..., None], undo: ExitStack) -> None:
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, OnExceptionCheckpoint) or getattr(callback, "save_on_exception", False):
            hooks.replace(callback, "on_exception", "no_save", hook, undo)


def save_for_resume(trainer: Trainer, stop: BaseException) -> str:
    """Save a checkpoint where the next run will look for one, and return its path."""
    for callback in trainer.checkpoint_callbacks if requeue_signal(trainer) is None else ():
        if isinstance(callback, OnExceptionCheckpoint):
            callback.on_exception(trainer, trainer.lightning_module, stop)
            return callback.ckpt_path
    for callback in trainer.checkpoint_callbacks if requeue_signal(trainer) is None else ():
        if isinstance(callback, ModelCheckpoint) and (callback.save_last or callback.save_on_exception):
            candidates = callback._monitor_candidates(trainer)
            if callback.save_last:
                with ExitStack() as meanwhile:
                    override_on(callback, "save_last", True, meanwhile)  # a link would lead to an older step
                    callback._save_last_checkpoint(trainer, candidates)
            else:
                callback._save_checkpoint(trainer, callback.format_checkpoint_name(candidates))
            return callback._last_checkpoint_saved
    path = trainer.strategy.broadcast(trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir))
    trainer.save_checkpoint(path)
    return path


def _requeue(was_terminated: bool) -> bool:
    job = os.environ.get("SLURM_JOB_ID", "")
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    if was_terminated and (state := _job_state(job)) not in ("", "RUNNING"):
        # `scancel` sends SIGTERM too, and a cancelled job must not come back.
        _log.warning("Job %s is %s, so SLURM decides whether it runs again.", job, state)
        return False
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, timeout=_SECONDS_FOR_SLURM)
    except (OSError, subprocess.SubprocessError) as error:
        _log.warning("Job %s could not be requeued (was it submitted with --requeue?): %s", job, error)
        return False
    return True


def _job_state(job: str) -> str:
    with suppress(OSError, subprocess.TimeoutExpired):
        command = ["squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T"]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=_SECONDS_FOR_SLURM / 2
        ).stdout.strip()
    return ""
