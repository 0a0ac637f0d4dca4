"""What a signal leads to: one checkpoint, a requeue under SLURM, and a resume from that checkpoint."""

import logging
import os
import signal
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, suppress

from lightning_dp.comm.control import ControlPlane, Intent, Notice
from lightning_dp.strategies._lightning import (
    ModelCheckpoint,
    MultiProcessingLauncher,
    OnExceptionCheckpoint,
    SIGTERMException,
    SLURMEnvironment,
    TorchElasticEnvironment,
    Trainer,
)
from lightning_dp.strategies.patches import override_on

_SECONDS_FOR_SLURM = 20

_log = logging.getLogger(__name__)


def requeue_signal(trainer: Trainer) -> int | None:
    """None unless this is a SLURM job that requeues itself."""
    environment = trainer._accelerator_connector.cluster_environment
    requeues = isinstance(environment, SLURMEnvironment) and environment.auto_requeue
    return environment.requeue_signal if requeues else None  # type: ignore[attr-defined]


def preempt(trainer: Trainer, control: ControlPlane, notice: Notice) -> None:
    """Save and stop, on all ranks. It returns if the signal only asks for a save, or a requeue fails."""
    stop = SIGTERMException()
    if TorchElasticEnvironment.detect() or isinstance(trainer.strategy.launcher, MultiProcessingLauncher):
        stop.code = 128 + signal.SIGTERM  # these take Lightning's status of 0 for a finished run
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
        control.meet(Intent.BARRIER)
        requeued = control.share(trainer.is_global_zero and _requeue(Notice.TERMINATE in notice))
        if not requeued and Notice.TERMINATE not in notice:
            return
    trainer._signal_connector.received_sigterm = True
    replace_saves_on_exception(trainer, lambda *_: None, trainer.strategy._undo)  # type: ignore[attr-defined]
    raise stop


def replace_saves_on_exception(trainer: Trainer, hook: Callable[..., None], undo: ExitStack) -> None:
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, OnExceptionCheckpoint) or getattr(callback, "save_on_exception", False):
            override_on(callback, "on_exception", hook, undo)


def save_for_resume(trainer: Trainer, stop: BaseException) -> str:
    """Save where the next run will look."""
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


def _requeue(terminated: bool) -> bool:
    job = os.environ.get("SLURM_JOB_ID", "")
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    if terminated and (state := _job_state(job)) not in ("", "RUNNING"):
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
