"""Act together on what one rank learns between rounds: a signal, a time limit, a wish to stop.

Lightning broadcasts such things on every batch. Here the rank rings the doorbell. Those that hear it stop
after their step, the ones behind go on until they are level, and then all meet.
"""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning_dp.comm.control import Intent
from lightning_dp.replicas.doorbell import Doorbell
from lightning_dp.replicas.world import WorldPlane
from lightning_dp.strategies._lightning import ModelCheckpoint, Timer, Trainer
from lightning_dp.strategies.lockstep.drift import mean_over_ranks
from lightning_dp.strategies.patches import override_on

_STOP, _VALIDATE = "stop", "validate"


class Decisions:
    def __init__(self, trainer: Trainer, world: WorldPlane, doorbell: Doorbell, undo: ExitStack) -> None:
        self._trainer, self._world, self._doorbell = trainer, world, doorbell
        self._wishes: set[str | int] = set()
        self._granted: set[str | int] = set()
        """What all ranks have agreed to do. A number stands for a callback's timed save."""
        self._validated_batch = -1
        self._timed_saves = [
            callback
            for callback in trainer.checkpoint_callbacks
            if isinstance(callback, ModelCheckpoint) and callback._train_time_interval is not None
        ]
        fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._end_batch, self._end_epoch = loop.on_advance_end, fit_loop.on_advance_end
        self._is_validation_due, self._monitored = loop._should_check_val_fx, loop._get_monitor_value
        override_on(loop, "on_advance_end", self._on_batch_end, undo)
        override_on(fit_loop, "on_advance_end", self._on_epoch_end, undo)
        override_on(loop, "_get_monitor_value", self._monitor_value, undo)
        override_on(loop.val_loop, "run", partial(self._validate, loop.val_loop.run), undo)
        for number, callback in enumerate(self._timed_saves):
            save = partial(self._save_if_granted, number, callback.on_train_batch_end)
            override_on(callback, "on_train_batch_end", save, undo)
        for timer in (c for c in trainer.callbacks if isinstance(c, Timer)):  # type: ignore[attr-defined]
            for hook in ("on_train_batch_end", "on_train_epoch_end"):
                override_on(timer, hook, partial(self._without_broadcast, getattr(timer, hook)), undo)

    def _on_batch_end(self, fetcher: Any) -> None:
        trainer = self._trainer
        by_clock = getattr(trainer, "_val_check_time_interval", None) is not None
        if (
            by_clock
            and trainer.is_global_zero
            and not trainer.should_stop
            and self._is_validation_due(fetcher)
        ):
            self._wishes.add(_VALIDATE)
        self._agree()
        with ExitStack() as meanwhile:
            if by_clock:
                override_on(
                    trainer.fit_loop.epoch_loop, "_should_check_val_fx", self._by_agreed_clock, meanwhile
                )
            self._end_batch(fetcher)
        self._agree()

    def _by_agreed_clock(self, fetcher: Any) -> bool:
        with ExitStack() as meanwhile:  # Lightning's other reasons to validate stay
            last = -math.inf if _VALIDATE in self._granted else math.inf
            override_on(self._trainer, "_last_val_time", last, meanwhile)
            return self._is_validation_due(fetcher)

    def _on_epoch_end(self) -> None:
        self._end_epoch()
        self._agree()

    def _agree(self) -> None:
        trainer, world = self._trainer, self._world
        if not trainer.should_stop:
            self._granted.discard(_STOP)
        elif _STOP not in self._granted:
            self._wishes.add(_STOP)
        saves = enumerate(self._timed_saves)
        self._wishes.update(n for n, c in saves if n not in self._granted and self._is_save_due(c))
        if self._wishes or world.notices & ~world.agreed_notices:
            self._doorbell.ring()
        if world.unanimous(Intent.EARLY_STOP, self._doorbell.is_ringing()):
            self._doorbell.answer()
            self._granted.update(*world.share_all(list(self._wishes)))
            self._wishes.clear()
        trainer.should_stop = _STOP in self._granted

    def _is_save_due(self, callback: Any) -> bool:
        since = callback._last_time_checked
        if since is None or not (
            self._trainer.is_global_zero and self._trainer.lightning_module.automatic_optimization
        ):
            return False
        return time.monotonic() - since >= callback._train_time_interval.total_seconds()

    def _save_if_granted(self, number: int, hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if number in self._granted:
            self._granted.remove(number)
            hook(*args, **kwargs)

    def _without_broadcast(self, hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with ExitStack() as meanwhile:
            override_on(self._trainer.strategy, "broadcast", lambda value, src=0: value, meanwhile)
            hook(*args, **kwargs)

    def _validate(self, run: Callable[[], Any]) -> Any:
        self._validated_batch = self._trainer.fit_loop.epoch_loop.total_batch_idx
        self._granted.discard(_VALIDATE)
        self._wishes.discard(_VALIDATE)
        return run()

    def _monitor_value(self, key: str) -> Any:
        """All replicas' `ReduceLROnPlateau` get one value, unless that would take a meeting in every step."""
        trainer, own = self._trainer, self._monitored(key)
        is_frequent = any(c.monitor == key and c.interval == "step" for c in trainer.lr_scheduler_configs)
        if is_frequent and self._validated_batch != trainer.fit_loop.epoch_loop.total_batch_idx:
            return own
        return mean_over_ranks(self._world, own)
