"""Decisions that Lightning leaves to each rank: to stop early, and to validate by the clock."""

from contextlib import ExitStack
from typing import Any

from lightning_dp.comm.control import ControlPlane, Intent, Notice
from lightning_dp.strategies._lightning import Trainer
from lightning_dp.strategies.patches import override_on


def agree_on_decisions(trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
    fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    end_batch, end_epoch, is_validation_due = (
        loop.on_advance_end,
        fit_loop.on_advance_end,
        loop._should_check_val_fx,
    )

    def settle(stop: bool) -> None:
        trainer.should_stop = stop
        if stop and (control.notices | control.agreed_notices) & Notice.STOP_EARLY:
            control.notices &= ~Notice.STOP_EARLY.value
            control.agreed_notices &= ~Notice.STOP_EARLY.value

    def stop_if_all_know() -> None:
        """A rank that alone wants to stop tells the others in the next step, and all stop after it."""
        wanted = trainer.should_stop or bool(control.agreed_notices & Notice.STOP_EARLY)
        if wanted:
            control.notices |= Notice.STOP_EARLY
        settle(control.unanimous(Intent.EARLY_STOP, wanted))

    def on_batch_end(fetcher: Any) -> None:
        stop_if_all_know()
        with ExitStack() as meanwhile:
            if getattr(trainer, "_val_check_time_interval", None) is not None:
                due = control.unanimous(Intent.TIMED_VALIDATION, is_validation_due(fetcher))
                override_on(loop, "_should_check_val_fx", lambda _: due, meanwhile)
            end_batch(fetcher)
        stop_if_all_know()

    def on_epoch_end() -> None:
        end_epoch()
        requests = control.meet(Intent.END_OF_EPOCH, detail=bool(trainer.should_stop))
        settle(any(r.detail for r in requests) or bool(control.agreed_notices & Notice.STOP_EARLY))

    override_on(loop, "on_advance_end", on_batch_end, undo)
    override_on(fit_loop, "on_advance_end", on_epoch_end, undo)
