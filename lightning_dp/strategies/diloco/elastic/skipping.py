"""Bring a replica that is behind to the step that the run has reached, through iterations without training.

Counters and schedules move as they would have. One that is merely slow still validates and saves on its way,
and so trains at least once in each epoch. A joiner passes in silence, and reads past its slot's batches.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_dp.comm.control import ControlPlane, Intent
from lightning_dp.replicas.elastic.rounds import ElasticRounds
from lightning_dp.strategies._lightning import DataLoaderIterDataFetcher, ModelCheckpoint, Trainer
from lightning_dp.strategies.patches import override_on


class Skipping:
    def __init__(
        self, trainer: Trainer, control: ControlPlane, rounds: Callable[[], ElasticRounds], undo: ExitStack
    ) -> None:
        self.on_arrival: Callable[[], object] | None = None
        """Set for a joiner. It is called at the place in the loop at which the peer had been."""
        self.has_stepped_in_epoch = False
        self.rereads = False
        """Whether a resumed loader is at its beginning, and not where the checkpoint left it."""
        self._trainer, self._control, self._rounds = trainer, control, rounds
        self._is_silent = self._has_just_arrived = False
        fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._train, self._start_epoch = loop.advance, loop.on_run_start
        self._end_batch, self._end_epoch = loop.on_advance_end, fit_loop.on_advance_end
        override_on(loop, "advance", self._advance, undo)
        override_on(loop, "on_run_start", self._on_epoch_start, undo)
        override_on(loop, "on_advance_end", self._on_batch_end, undo)
        override_on(fit_loop, "on_advance_end", self._on_epoch_end, undo)

    def _on_epoch_start(self, fetcher: Any) -> None:
        done = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        if self.rereads and done and not isinstance(fetcher, DataLoaderIterDataFetcher):
            iter(fetcher)
            for _ in range(done):
                fetcher.fetched -= next(fetcher, None) is not None  # Lightning is about to add them
        self.rereads = self.has_stepped_in_epoch = False
        self._start_epoch(fetcher)

    def _advance(self, fetcher: Any) -> None:
        self._is_silent, self._has_just_arrived = self.on_arrival is not None, False
        if self._rounds().is_behind and (self._is_silent or self.has_stepped_in_epoch):
            self._skip(fetcher)
        else:
            self._train(fetcher)

    def _skip(self, fetcher: Any) -> None:
        trainer = self._trainer
        loop: Any = trainer.fit_loop.epoch_loop
        progress = loop.batch_progress
        progress.is_last_batch = self._pass_batch(fetcher)
        loop.val_loop.restarting = False
        progress.increment_ready()
        progress.increment_started()
        has_stepped = not loop._should_accumulate()
        if has_stepped:
            self._count_step()
        if self.on_arrival is not None and not self._rounds().is_behind:
            arrive, self.on_arrival = self.on_arrival, None
            arrive()
            self._has_just_arrived = True
            trainer.fit_loop._restarting = False  # or a plateau scheduler would miss this epoch
        progress.increment_processed()
        loop.update_lr_schedulers("step", update_plateau_schedulers=False)
        if loop._num_ready_batches_reached():
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        for saver in trainer.checkpoint_callbacks if has_stepped and not self._is_silent else ():
            if isinstance(saver, ModelCheckpoint):
                saver.on_train_batch_end(trainer, trainer.lightning_module, None, None, loop.batch_idx)
        progress.increment_completed()

    def _pass_batch(self, fetcher: Any) -> bool:
        """Returns whether it was the epoch's last."""
        fit_loop, rounds = self._trainer.fit_loop, self._rounds()
        left = fit_loop.max_batches - fit_loop.epoch_loop.batch_progress.current.ready
        if isinstance(fetcher, DataLoaderIterDataFetcher):  # only the module knows what a batch is
            return left <= 1
        if left == math.inf or fetcher.length is None:
            is_empty = next(fetcher, None) is None
            if self._control.unanimous(Intent.END_OF_DATA, is_empty):
                raise StopIteration
            return self._control.unanimous(Intent.LAST_BATCH, is_empty or fetcher.done)
        steps_left = math.ceil(left / self._trainer.accumulate_grad_batches)
        if self._is_silent and rounds.news.step - rounds.clock < steps_left and not rounds.is_over:
            next(fetcher, None)
        else:
            fetcher.fetched += 1
        return left <= 1

    def _count_step(self) -> None:
        trainer, rounds = self._trainer, self._rounds()
        loop: Any = trainer.fit_loop.epoch_loop
        if trainer.lightning_module.automatic_optimization:
            progress, steps = loop.automatic_optimization.optim_progress.optimizer.step, 1
        else:
            progress = loop.manual_optimization.optim_step_progress
            steps = (rounds.news.global_step - trainer.global_step) // (rounds.news.step - rounds.clock)
        for _ in range(steps):
            progress.increment_ready()
            progress.increment_completed()
        for optimizer in trainer.optimizers:  # or a scheduler would warn that it has come first
            optimizer._opt_called = True  # type: ignore[attr-defined]
        rounds.clock += 1
        rounds.report_progress(trainer.global_step)

    def _on_batch_end(self, fetcher: Any) -> None:
        loop = self._trainer.fit_loop.epoch_loop
        if self._is_silent and not self._has_just_arrived:
            loop._batches_that_stepped += not loop._should_accumulate()
        else:
            self._end_batch(fetcher)

    def _on_epoch_end(self) -> None:
        """Hooks and callbacks would miss the epoch's outputs and metrics."""
        if not self._is_silent:
            self._end_epoch()
            return
        trainer = self._trainer
        monitors = {config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau}
        if self._has_just_arrived and monitors <= trainer.callback_metrics.keys():  # as its peer is about to
            trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        trainer._logger_connector.reset_results()
        progress = trainer.fit_loop.epoch_progress
        progress.increment_processed()
        progress.increment_completed()
