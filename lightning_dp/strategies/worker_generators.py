"""The random generators in persistent loader workers, which run on from one epoch into the next.

Other workers are seeded by their rank at each epoch's start, so the rank's own generators are enough.
"""

import math
import multiprocessing
import time
import warnings
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, _DatasetKind

from lightning_dp.checkpoint import random_state
from lightning_dp.comm import messages

_SLOT_BYTES = 2**14 + 2**12
_SECONDS_FOR_PREFETCHES = 20
_CPU = torch.device("cpu")


class _Slot:
    """One state in memory that a worker shares with its rank. A checksum guards against half a write."""

    def __init__(self) -> None:
        self._memory: Any = multiprocessing.RawArray("c", _SLOT_BYTES)

    def write(self, state: Tensor | None) -> None:
        data = b"" if state is None else state.numpy().tobytes()
        self._memory.raw = len(data).to_bytes(4, "little") + zlib.crc32(data).to_bytes(4, "little") + data

    def read(self) -> Tensor | None:
        raw = self._memory.raw
        data = raw[8 : 8 + int.from_bytes(raw[:4], "little")]
        is_whole = data and zlib.crc32(data) == int.from_bytes(raw[4:8], "little")
        return torch.frombuffer(bytearray(data), dtype=torch.uint8) if is_whole else None


class WorkerGenerators:
    def __init__(self) -> None:
        self.at_epoch_start = _Slot()
        """Empty in the worker's first epoch."""
        self.latest = _Slot()
        self.for_next_epoch = _Slot()
        self.fetched: Any = multiprocessing.RawValue("d")
        """How many batches it has made in this epoch. Infinite once an iterable dataset has ended."""

    def follow_worker(self) -> None:
        """Call it in the worker, which makes a fetcher for each epoch."""
        create_fetcher, is_first_epoch = _DatasetKind.create_fetcher, True

        def begin_epoch(*args: Any) -> Any:
            nonlocal is_first_epoch
            if not is_first_epoch:
                if (state := self.for_next_epoch.read()) is not None:
                    random_state.restore(messages.from_bytes(state), _CPU)
                    self.for_next_epoch.write(None)
                self.at_epoch_start.write(_current())
            is_first_epoch, fetcher = False, create_fetcher(*args)
            fetch, self.fetched.value = fetcher.fetch, 0

            def fetch_and_record(indices: Any) -> Any:
                try:
                    return fetch(indices)
                except StopIteration:
                    self.fetched.value = math.inf
                    raise
                finally:
                    self.latest.write(_current())
                    self.fetched.value += 1

            fetcher.fetch = fetch_and_record
            self.latest.write(_current())
            return fetcher

        _DatasetKind.create_fetcher = staticmethod(begin_epoch)  # type: ignore[method-assign]


def capture(combined_loader: Any, at_epoch_start: bool) -> list[list[Tensor | None] | None]:
    """For each persistent loader its workers' states, or None if it had no workers at that moment."""
    for loader in () if at_epoch_start else _persistent(combined_loader):
        _await_prefetches(loader)
    states = (
        [(each.at_epoch_start if at_epoch_start else each.latest).read() for each in _generators_of(loader)]
        for loader in _persistent(combined_loader)
    )
    return [own if any(state is not None for state in own) else None for own in states]


def restore(combined_loader: Any, saved: Sequence[Sequence[Tensor | None] | None]) -> None:
    """Have each loader's next epoch begin as the saved one did: with the old workers, or with new ones."""
    for loader, states in zip(_persistent(combined_loader), saved, strict=False):
        if states is None:
            loader._iterator = None
            continue
        if loader._iterator is None:
            with torch.random.fork_rng(devices=[]):  # the run that was saved has already drawn their seed
                iter(loader)
        for generators, state in zip(_generators_of(loader), states, strict=False):
            generators.for_next_epoch.write(state)


def is_persistent(loader: Any) -> bool:
    """A stateful loader does not count, since it replaces its workers when it is given its state."""
    is_stateful = hasattr(loader, "load_state_dict")
    return isinstance(loader, DataLoader) and loader.persistent_workers and not is_stateful


def _persistent(combined_loader: Any) -> list[DataLoader[Any]]:
    return [] if combined_loader is None else list(filter(is_persistent, combined_loader.flattened))


def _await_prefetches(loader: Any) -> None:
    """After an epoch that `limit_train_batches` has cut short, they still draw random numbers."""
    workers, deadline = _generators_of(loader), time.monotonic() + _SECONDS_FOR_PREFETCHES
    while workers and sum(worker.fetched.value for worker in workers) < loader._iterator._send_idx:
        if not all(process.is_alive() for process in loader._iterator._workers):
            return
        if time.monotonic() > deadline:
            warnings.warn("A loader's workers are still busy, so a resume will not be exact.", stacklevel=1)
            return
        time.sleep(0.005)


def _generators_of(loader: DataLoader[Any]) -> list[WorkerGenerators]:
    workers = getattr(loader._iterator, "_workers", ())
    return [worker.generators for worker in workers if getattr(worker, "generators", None)]


def _current() -> Tensor:
    return messages.to_bytes(random_state.capture(_CPU))
