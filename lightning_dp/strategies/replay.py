"""Bring a loader that has no state back to where a preemption stopped it, by reading up to there again.

Lightning would start it from its beginning, and so train twice on the first batches and never on the last.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from itertools import islice
from typing import Any

from lightning_dp.checkpoint import random_state
from lightning_dp.strategies._lightning import DataLoaderIterDataFetcher, Trainer
from lightning_dp.strategies.patches import override_on


class Replay:
    """Loaders draw their seeds when they start or at their first batch, so both moments are recorded."""

    def __init__(self, trainer: Trainer, saved: Mapping[str, Any] | None, undo: ExitStack) -> None:
        self._loop = loop = trainer.fit_loop
        self._device = trainer.strategy.root_device
        self._saved = saved
        self._generators: dict[str, Any] = {}
        self._before_first_start = loop._load_combined_loader_states
        self._start_epoch = loop.epoch_loop.on_run_start
        override_on(loop, "_load_combined_loader_states", self._on_new_loaders, undo)
        override_on(loop.epoch_loop, "on_run_start", self._on_epoch_start, undo)

    def state_dict(self) -> dict[str, Any] | None:
        loaders = self._loop._combined_loader
        if loaders is None or any(hasattr(loader, "load_state_dict") for loader in loaders.flattened):
            return None
        return self._generators or None

    def _on_new_loaders(self) -> None:
        self._before_first_start()
        self._generators = {"start": random_state.capture(self._device)}

    def _on_epoch_start(self, fetcher: Any) -> None:
        saved, self._saved = self._saved, None
        done = self._loop.epoch_loop.batch_progress.current.ready
        if saved is not None and done and not isinstance(fetcher, DataLoaderIterDataFetcher):
            self._skip(fetcher, done, saved)
        before, iterator = random_state.capture(self._device), fetcher.combined_loader._iterator
        self._start_epoch(fetcher)
        if done:
            self._generators = dict(saved or {})
            return
        if fetcher.combined_loader._iterator is not iterator or "start" not in self._generators:
            self._generators = {"start": before}
        self._generators["first_batch"] = random_state.capture(self._device)

    def _skip(self, fetcher: Any, count: int, generators: Mapping[str, Any]) -> None:
        now = random_state.capture(self._device)
        random_state.restore(generators["start"], self._device)
        iter(fetcher)
        random_state.restore(generators["first_batch"], self._device)
        # `iter` on a fetcher starts it again, so `islice` may not be given it.
        skipped = sum(1 for _ in islice(iter(lambda: next(fetcher, None), None), count))
        fetcher.fetched -= skipped  # Lightning is about to add them
        random_state.restore(now, self._device)
