"""Lightning's callbacks broadcast rank 0's clock in every batch. Here only a rank whose time is up asks."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning_dp.comm.control import ControlPlane, Intent
from lightning_dp.strategies._lightning import ModelCheckpoint, Timer, Trainer
from lightning_dp.strategies.patches import override_on


def agree_on_clocks(trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
    def vote_first(is_due_if: bool, hook: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        def vote(value: bool) -> bool:
            meanwhile.close()  # a save that follows has broadcasts of its own
            return control.unanimous(Intent.TIMED_VALIDATION, value == is_due_if) == is_due_if

        with ExitStack() as meanwhile:
            override_on(trainer.strategy, "broadcast", vote, meanwhile)
            hook(*args, **kwargs)

    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        is_timer = isinstance(callback, Timer)  # it broadcasts whether to stop; the other, whether to skip
        if is_timer or (isinstance(callback, ModelCheckpoint) and callback._train_time_interval is not None):
            hook = partial(vote_first, is_timer, callback.on_train_batch_end)
            override_on(callback, "on_train_batch_end", hook, undo)
