"""Signals set a flag, and all ranks act on it at the same step boundary.

Lightning's own handlers communicate on the spot, and its loop broadcasts on every batch. Our flags
ride on the control plane's meetings instead, at no cost.
"""

import signal
from contextlib import ExitStack
from types import FrameType

from lightning_dp.comm.control import ControlPlane, Notice
from lightning_dp.strategies._lightning import SIGTERMException, Trainer, TrainerFn
from lightning_dp.strategies.patches import override_on


def defer_signals(trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
    if trainer.world_size == 1:  # Lightning's handlers then communicate with nobody
        return
    connector, loop = trainer._signal_connector, trainer.fit_loop.epoch_loop
    save_and_requeue = connector._slurm_sigusr_handler_fn
    control.notices = control.agreed_notices = 0
    handled = 0

    def on_sigterm(number: int, _: FrameType | None) -> None:
        if not control.notices & Notice.TERMINATE and trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(number)
        control.notices |= Notice.TERMINATE
        if trainer.state.fn != TrainerFn.FITTING:
            connector.received_sigterm = True  # evaluation has no steps to agree on

    def on_requeue_signal(_number: int, _: FrameType | None) -> None:
        control.notices |= Notice.REQUEUE

    def before_batch() -> None:
        nonlocal handled
        if loop.batch_progress.current.ready % trainer.accumulate_grad_batches:
            return
        due = control.agreed_notices & ~handled
        handled |= due
        if due & Notice.REQUEUE:
            save_and_requeue(signal.SIGUSR1, None)  # type: ignore[arg-type]
        if due & Notice.TERMINATE:
            connector.received_sigterm = True
            raise SIGTERMException

    override_on(connector, "_sigterm_notifier_fn", on_sigterm, undo)
    override_on(loop, "_broadcast_sigterm_tensor", before_batch, undo)
    if trainer.state.fn == TrainerFn.FITTING:
        override_on(connector, "_slurm_sigusr_handler_fn", on_requeue_signal, undo)
