"""The callback that measures a run for `lightning-dp scale`, and keeps it from saving.

It lives among the callbacks, which are served to both of Lightning's namespaces.
"""

import math
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from typing_extensions import override

from lightning_dp.callbacks.efficiency.callback import ScalingEfficiency
from lightning_dp.strategies._lightning import EarlyStopping, LightningModule, ModelCheckpoint, Trainer

_SECONDS_BETWEEN_NEWS = 0.5


class Probe(ScalingEfficiency):
    def __init__(self, steps: int, scratch: str, progress_file: Path, **settings: Any) -> None:
        super().__init__(log_every_n_steps=0, **settings)
        self._steps, self._scratch, self._progress_file = steps, scratch, progress_file
        self._last_news = -math.inf

    def join(self, trainer: Any) -> None:
        """Take the place of the user's `ScalingEfficiency`, and count samples and tokens as it would."""
        others = []
        for callback in trainer.callbacks:
            if isinstance(callback, ScalingEfficiency):
                self._counting = callback._counting if callback is not self else self._counting
                continue
            others.append(callback)
            if isinstance(callback, ModelCheckpoint):
                callback.dirpath, callback.save_top_k, callback.save_last = self._scratch, 0, False
            elif isinstance(callback, EarlyStopping):
                callback.patience = sys.maxsize
        trainer.callbacks = [self, *others]

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.join(trainer)  # again, for those from `configure_callbacks`
        vars(trainer)["save_checkpoint"] = partial(self._save_in_scratch, trainer.save_checkpoint)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if not pl_module.automatic_optimization:  # `global_step` then counts each optimizer, or none
            trainer.fit_loop.epoch_loop.max_steps *= max(1, len(trainer.optimizers))

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        super().on_train_batch_end(trainer, pl_module, *args)
        assert self._recorder is not None
        steps = trainer.global_step if pl_module.automatic_optimization else self._recorder.steps
        if not pl_module.automatic_optimization and steps >= self._warmup_steps + self._steps:
            trainer.should_stop = True
        if trainer.local_rank == 0 and time.monotonic() - self._last_news > _SECONDS_BETWEEN_NEWS:
            self._progress_file.write_text(str(steps))
            self._last_news = time.monotonic()

    def _save_in_scratch(self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Lightning's tuners read back what they save there. Any other place is the user's."""
        if str(filepath).startswith(self._scratch):
            save(filepath, *args, **kwargs)
