"""One rank's measurements during one `fit`. Nothing here communicates or waits for a device in a step."""

import math
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from lightning_dp.callbacks.batch_size import loader_batch_size
from lightning_dp.callbacks.efficiency import counting
from lightning_dp.callbacks.efficiency.stopwatch import Mark
from lightning_dp.callbacks.efficiency.tally import Tally
from lightning_dp.callbacks.efficiency.timeline import Timeline
from lightning_dp.strategies._lightning import DataLoaderIterDataFetcher, Trainer

Counter = Callable[[Any], Any]


class Recorder:
    def __init__(
        self,
        trainer: Trainer,
        warmup_steps: int,
        batch_size: int | Counter | None,
        tokens_per_sample: int | None,
        count_tokens: Counter | None,
    ) -> None:
        self.undo = ExitStack()
        self.timeline = Timeline(trainer, self.undo)
        self.steps = 0
        """Those of this run, with the warm-up. A step is all the batches of one accumulation."""
        self.counts_batches = False
        """Whether a batch's size was unknown, so that it counted as one sample."""
        self.total, self._window = Tally(trainer.global_rank), Tally(trainer.global_rank)
        self._trainer, self._warmup_steps = trainer, warmup_steps
        self._batch_size, self._tokens_per_sample = batch_size, tokens_per_sample
        self._count_tokens = count_tokens or counting.count_tokens
        self._batches = self._samples = 0
        self._tokens: Any = 0
        self._unread: deque[tuple[list[Mark], int, Any, int]] = deque()
        self._peak_rate: Any = None
        self.begin_epoch()

    @property
    def learning_rate(self) -> float | None:
        """The highest that the first parameter group has had, or the last if it is a tensor."""
        return None if self._peak_rate is None else float(self._peak_rate)

    def begin_epoch(self) -> None:
        loaders = self._trainer.fit_loop._combined_loader
        self._full_batch = loader_batch_size(self._trainer)
        self._is_combined = loaders is not None and len(loaders.flattened) > 1
        if self._batches:  # `on_train_batch_start` has ended the epoch, and refused a batch that was counted
            self._batches = self._samples = self._tokens = 0
            self.timeline.is_spoilt = self._trainer.accumulate_grad_batches > 1

    def begin_batch(self, batch: Any) -> None:
        self.timeline.begin_batch()
        if batch is not None and not self._module_fetches():
            self._count(batch, 1)  # before `training_step` can take it apart

    def note_rate(self) -> None:
        groups = self._trainer.optimizers[0].param_groups if self._trainer.optimizers else []
        if (rate := groups[0].get("lr") if groups else None) is not None:
            keeps_last = isinstance(rate, Tensor) or not isinstance(self._peak_rate, int | float)
            self._peak_rate = rate if keeps_last else max(rate, self._peak_rate)

    def end_batch(self, batch: Any) -> bool:
        """Returns whether it has ended a step."""
        trainer, timeline = self._trainer, self.timeline
        if timeline.fetches and batch is not None:
            self._count(batch, timeline.fetches)
        if trainer.fit_loop._should_accumulate():
            return False
        marks = timeline.watch.lap()
        if self.steps >= self._warmup_steps and not timeline.is_spoilt:
            gradients = math.ceil(self._batches / trainer.accumulate_grad_batches)
            self._unread.append((marks, self._samples, self._tokens, gradients))
        self._batches = self._samples = self._tokens = 0
        timeline.is_spoilt = False
        self.steps += 1
        self.read(wait=False)
        return True

    def read(self, wait: bool) -> None:
        """Tally the steps that the device has finished, or all."""
        watch = self.timeline.watch
        while self._unread and (wait or watch.clock.has_passed(self._unread[0][0][-1][0])):
            marks, *counts = self._unread.popleft()
            seconds, sent = watch.read(marks)
            if any(seconds.values()):
                self.total.add(seconds, sent, *counts)
                self._window.add(seconds, sent, *counts)

    def take_window(self) -> Tally:
        """The steps since the last call."""
        self.read(wait=True)
        window, self._window = self._window, Tally(self._window.rank)
        return window

    def _module_fetches(self) -> bool:
        return isinstance(self._trainer.fit_loop._data_fetcher, DataLoaderIterDataFetcher)

    def _count(self, batch: Any, times: int) -> None:
        if not getattr(self._trainer.strategy, "has_batch", True):
            return
        if self._batch_size is not None:
            samples = int(self._batch_size(batch)) if callable(self._batch_size) else self._batch_size
        elif self._is_combined and self._full_batch is not None:
            samples = self._full_batch
        elif (found := counting.count_samples(batch, self._full_batch)) is not None:
            samples = found
        else:
            samples, self.counts_batches = 1, True
        tokens = samples * self._tokens_per_sample if self._tokens_per_sample else self._count_tokens(batch)
        if isinstance(tokens, Tensor):
            tokens = tokens.sum(dtype=torch.int64)  # a total in half precision would soon stop growing
        self._batches += 1
        self._samples += times * samples
        self._tokens = self._tokens + times * tokens
