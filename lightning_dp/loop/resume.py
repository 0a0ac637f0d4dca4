"""Restore each rank's random state and loader state, at the point of the loop where they were saved.

Lightning saves no generators, and only rank 0's loader state. When it resumes, it starts the loaders before
it tells their samplers the epoch, and does not start them again at the epoch's start. A loader with
Lightning's sampler needs no state: see `position.py`.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_dp._compat.lightning import DataLoaderIterDataFetcher, Trainer
from lightning_dp._compat.patches import override_on
from lightning_dp.checkpoint.rank_states import capture_generators, restore_generators
from lightning_dp.comm.messages import dotted, is_plain, leaves, map_leaves
from lightning_dp.loop import hooks
from lightning_dp.loop.loader_workers import (
    capture_worker_generators,
    is_persistent,
    restore_worker_generators,
)
from lightning_dp.loop.sample_order import describe_batching

_FINISHED = "_iterator_finished"  # in the state of torchdata's `StatefulDataLoader`


def capture_rank(trainer: Trainer, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    loop = trainer.fit_loop
    loaders = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader", [])
    # Lightning reads a loader of unknown length one batch ahead, so its state is past that batch.
    read_ahead = list(getattr(loop._data_fetcher, "batches", [])) if loaders else []
    return {
        "random": capture_generators(trainer.strategy.root_device),
        "loaders": _if_sendable(loaders, "The data loader's state"),
        "read_ahead": _if_sendable(read_ahead, "The batch that was read ahead"),
        "out_of_data": bool(getattr(loop._data_fetcher, "done", False)),
        "epoch_is_over": _epoch_is_over(trainer),
        "batching": describe_batching(trainer),
        "validating": trainer.validating,
        "validation_is_due": _validation_is_due(trainer),
        "workers": capture_worker_generators(loop._combined_loader, not _epoch_is_over(trainer)),
        "validation_workers": capture_worker_generators(loop.epoch_loop.val_loop._combined_loader, False),
    }


def resume_ranks(trainer: Trainer, ranks: Sequence[Mapping[str, Any]], undo: ExitStack) -> None:
    """Restore what `capture_rank` saved. At another world size, only the loop's position is restored."""
    if len(ranks) == trainer.world_size:
        _Resumption(trainer, ranks[trainer.global_rank], undo)
        return
    _Resumption(
        trainer, {**ranks[0], "random": None, "loaders": [], "workers": [], "validation_workers": []}, undo
    )


class _Resumption:
    """Wraps the start of a resumed `fit`, to restore each piece of state at the right moment."""

    def __init__(self, trainer: Trainer, saved: Mapping[str, Any], undo: ExitStack) -> None:
        self._trainer, self._saved = trainer, saved
        self._loader_states: list[Any] = []
        self._loop = loop = trainer.fit_loop
        self._in_first_epoch = True
        self._was_restarting = False
        self._batches_at_start: int | None = None
        if saved["loaders"] is not None:
            hooks.replace(loop, "_load_combined_loader_states", "resume", self._use_own_loader_states, undo)
        hooks.wrap(loop, "reset", "resume", self._on_reset, undo)
        hooks.wrap(loop, "on_run_start", "resume", self._on_training_start, undo)
        hooks.wrap(loop.epoch_loop, "on_run_start", "resume", self._on_epoch_start, undo)
        # Lightning repeats a validation that was under way, and pretends to run one that was due.
        validation = loop.epoch_loop.val_loop
        for name in ("on_run_end", "increment_progress_to_evaluation_end"):
            hooks.wrap(validation, name, "resume", self._after_validation, undo)
        self._validation_workers = saved.get("validation_workers", [])
        hooks.wrap(validation, "reset", "resume", self._start_validation, undo)

    def _start_validation(self, reset: Callable[[], None]) -> None:
        workers, self._validation_workers = self._validation_workers, []
        if self._saved["validation_is_due"]:  # the skipped validation would have started the workers
            workers = [states or [] for states in workers]
        restore_worker_generators(self._loop.epoch_loop.val_loop._combined_loader, workers)
        reset()

    def _use_own_loader_states(self) -> None:
        """Lightning would give every rank the position that rank 0 had in its data."""
        if self._loop._combined_loader_states_to_load:  # unless `on_load_checkpoint` has dropped them
            self._loader_states = self._saved["loaders"]
            self._loop._combined_loader_states_to_load = []

    def _on_reset(self, reset: hooks.Method) -> None:
        """After an epoch's last batch, begin the next epoch.

        Under `max_steps`, or with a loader of unknown length, Lightning would re-enter the old one.
        """
        loop = self._loop
        batches: Any = loop.epoch_loop.batch_progress
        self._was_restarting = loop.restarting
        if self._saved["loaders"] is not None:
            self._use_own_loader_states()  # `estimated_stepping_batches` may have set up the data too early
        if self._in_first_epoch and self._saved["epoch_is_over"] and not self._saved["validating"]:
            epochs: Any = loop.epoch_progress
            if batches.total.completed < batches.total.processed:
                batches.increment_completed()
                loop.epoch_loop._batches_that_stepped += 1
            if epochs.total.processed < epochs.total.started:
                epochs.increment_processed()
            for tracker in (epochs.total, epochs.current):
                tracker.ready = tracker.started = tracker.completed = tracker.processed
            batches.reset_on_run()
            loop._restarting = loop.epoch_loop.restarting = False
        reset()

    def _on_training_start(self, start: hooks.Method) -> None:
        start()
        if self._in_first_epoch:
            if self._saved["epoch_is_over"]:
                self._finish_loaders()
            if self._saved["epoch_is_over"] or self._saved.get("replay"):
                restore_worker_generators(self._loop._combined_loader, self._saved.get("workers", []))
            self._restore_generators()

    def _on_epoch_start(self, start: hooks.Method, fetcher: Any) -> None:
        if self._in_first_epoch:
            self._in_first_epoch = False
            progress = self._loop.epoch_loop.batch_progress
            self._batches_at_start = progress.total.ready
            done = progress.current.ready
            if not done and not self._saved.get("position"):
                iter(fetcher)
            elif self._saved["epoch_is_over"] and self._loop.max_batches not in (done, math.inf):
                # It was saved in the epoch's last validation. At another length, Lightning would train on.
                self._loop.epoch_loop.restarting = False
                self._loop.epoch_loop._batches_that_stepped += 1
            elif self._loader_states and not self._saved["epoch_is_over"]:
                self._continue_loaders(fetcher)
                self._restore_generators()
        start(fetcher)

    def _after_validation(self, end_validation: Callable[[], Any]) -> Any:
        outputs = end_validation()
        if self._loop.epoch_loop.batch_progress.total.ready == self._batches_at_start:
            self._restore_generators()
        return outputs

    def _restore_generators(self) -> None:
        if self._saved["random"] is None:
            return
        restore_generators(self._saved["random"], self._trainer.strategy.root_device)
        validation = self._loop.epoch_loop.val_loop._combined_loader
        if self._saved["validation_is_due"] and validation is not None:
            # That validation is skipped, and its loaders would each have drawn a seed.
            running = map(bool, self._saved.get("validation_workers", []))
            for loader in validation.flattened:
                keeps_its_seed = is_persistent(loader) and next(running, False)
                if isinstance(loader, DataLoader) and loader.generator is None and not keeps_its_seed:
                    torch.empty((), dtype=torch.int64, device="cpu").random_()

    def _continue_loaders(self, fetcher: Any) -> None:
        fetcher.combined_loader._load_state_dicts(self._loader_states)
        with ExitStack() as undo:
            if read_ahead := self._saved["read_ahead"]:
                override_on(fetcher, "prefetch_batches", 0, undo)
            iter(fetcher)
        if read_ahead:
            fetcher.batches = list(read_ahead)
        elif self._saved["out_of_data"]:  # other ranks have more, and this rank's loader must not restart
            fetcher.batches, fetcher.done = [], True

    def _finish_loaders(self) -> None:
        """Bring stateful loaders to the end of the saved epoch, from where they shuffle the next."""
        combined, states = self._loop._combined_loader, self._loader_states
        if combined is None or not states:
            return
        stateful = [loader for loader in combined.flattened if hasattr(loader, "load_state_dict")]
        if not all(_FINISHED in state for state in states) and not self._was_restarting:
            return  # as Lightning does, which other stateful loaders may rely on
        # torchdata applies a state at the next `iter`, which for a finished one also begins a new epoch.
        combined._load_state_dicts([{**s, _FINISHED: False} if _FINISHED in s else s for s in states])
        for loader, state in zip(stateful, states, strict=True):
            if _FINISHED in state:
                iterator = iter(loader)
                if hasattr(loader.sampler, "next_yielded"):  # its distributed sampler waits for a batch
                    next(iterator, None)


def _epoch_is_over(trainer: Trainer) -> bool:
    loop = trainer.fit_loop
    progress: Any = loop.epoch_loop.batch_progress
    last = progress.is_last_batch or 0 < loop.max_batches <= progress.current.ready
    return last and progress.current.processed == progress.current.ready


def _validation_is_due(trainer: Trainer) -> bool:
    """Return whether this is the end of a batch, and a validation comes next."""
    loop = trainer.fit_loop
    progress: Any = loop.epoch_loop.batch_progress.current
    if not trainer.training or progress.completed == progress.processed or loop._data_fetcher is None:
        return False
    by_clock = getattr(trainer, "_val_check_time_interval", None) is not None
    return not by_clock and loop.epoch_loop._should_check_val_fx(loop._data_fetcher)


def _if_sendable(values: list[Any], what: str) -> list[Any] | None:
    for path, value in leaves(values):
        if not is_plain(value) and not isinstance(value, Tensor):
            warnings.warn(
                f"{what} is not saved for each rank, so a resume will not be exact: '{dotted(path)}' is a "
                f"{type(value).__name__}. Use tensors, numbers, strings, lists and dicts.",
                stacklevel=1,
            )
            return None
    return map_leaves(lambda _, value: value.cpu().clone() if isinstance(value, Tensor) else value, values)


class Replay:
    """Brings a stateless loader of unknown order back to where a preemption stopped it, by reading it again.

    Lightning would restart it, and so train twice on the first batches and never on the last. A loader draws
    its seed when it starts or at its first batch, so the generators are recorded at both moments.
    """

    def __init__(self, trainer: Trainer, saved: Mapping[str, Any] | None, undo: ExitStack) -> None:
        self._loop = loop = trainer.fit_loop
        self._device = trainer.strategy.root_device
        self._saved = saved
        self._generators: dict[str, Any] = {}
        hooks.wrap(loop, "_load_combined_loader_states", "replay", self._on_new_loaders, undo)
        hooks.wrap(loop.epoch_loop, "on_run_start", "replay", self._on_epoch_start, undo)

    def state_dict(self) -> dict[str, Any] | None:
        loaders = self._loop._combined_loader
        if loaders is None or any(hasattr(loader, "load_state_dict") for loader in loaders.flattened):
            return None
        return self._generators or None

    def _on_new_loaders(self, load_states: hooks.Method) -> None:
        load_states()
        self._generators = {"start": capture_generators(self._device)}

    def _on_epoch_start(self, start: hooks.Method, fetcher: Any) -> None:
        saved, self._saved = self._saved, None
        done = self._loop.epoch_loop.batch_progress.current.ready
        if saved is not None and done and not isinstance(fetcher, DataLoaderIterDataFetcher):
            self._skip(fetcher, done, saved)
        before, iterator = capture_generators(self._device), fetcher.combined_loader._iterator
        start(fetcher)
        if done:
            self._generators = dict(saved or {})
            return
        if fetcher.combined_loader._iterator is not iterator or "start" not in self._generators:
            self._generators = {"start": before}
        self._generators["first_batch"] = capture_generators(self._device)

    def _skip(self, fetcher: Any, count: int, generators: Mapping[str, Any]) -> None:
        now = capture_generators(self._device)
        restore_generators(generators["start"], self._device)
        iter(fetcher)
        restore_generators(generators["first_batch"], self._device)
        # `iter` on a fetcher starts it again, so `islice` may not be given it.
        skipped = sum(1 for _ in islice(iter(lambda: next(fetcher, None), None), count))
        fetcher.fetched -= skipped  # Lightning is about to count them again
        restore_generators(now, self._device)
