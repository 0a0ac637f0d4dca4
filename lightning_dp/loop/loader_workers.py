"""Make data loader workers survive a signal to the whole job, and checkpoint their random state.

`torchrun`, SLURM and container runtimes signal all of a job's processes, and torch lets a worker die of that
before its rank can save. Here a worker starts with those signals blocked and then ignores them. Its own rank
ends it with another signal.
"""

import _thread
import gc
import math
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import threading
import time
import traceback
import warnings
import zlib
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, TypeVar
from weakref import proxy

import torch
from torch import Tensor
from torch.utils.data import DataLoader, _DatasetKind
from torch.utils.data._utils import signal_handling

from lightning_dp._compat.patches import patch
from lightning_dp.checkpoint.rank_states import capture_generators, restore_generators
from lightning_dp.comm import messages

_STATE_BYTES = 2**14 + 2**12
_RECENT_STATES = 10  # enough for a `prefetch_factor` of 9
_SECONDS_FOR_PREFETCHES = 20
_CPU = torch.device("cpu")
_SECONDS_TO_QUIT = 2.0
_SECONDS_TO_DIE = 0.2
_T = TypeVar("_T")
# The usual fork server would die of the signal too. This one blocks it, so it starts only loader workers.
_fork_server = multiprocessing.forkserver.ForkServer()


class LoaderWorkers:
    """Protects every worker that starts until `undo` closes, also of loaders that Lightning does not see."""

    def __init__(self, signals: Collection[int], undo: ExitStack) -> None:
        self._deaths: list[str] = []
        self._is_over = threading.Event()
        undo.callback(self._is_over.set)
        self._torch_check_workers, start = signal_handling._error_if_any_worker_fails, BaseProcess.start

        def start_process(process: Any) -> None:
            is_worker = getattr(process._target, "__name__", "") == "_worker_loop"  # torch's or torchdata's
            if is_worker and os.name == "posix":
                self._replace_torchs_check()
                _start_worker(process, start, signals)
            else:
                start(process)

        patch(BaseProcess, "start", start_process, undo)
        self._undo = undo
        if multiprocessing.active_children():
            self._replace_torchs_check()

    def _replace_torchs_check(self) -> None:
        """Patch torch only once there is a worker, so that a run without any leaves it as it is."""
        if signal_handling._error_if_any_worker_fails is self._torch_check_workers:
            patch(signal_handling, "_error_if_any_worker_fails", self._record_deaths, self._undo)

    def run_and_report_deaths(self, run: Callable[[], _T]) -> _T:
        """Call `run`. If it raises, add a note about each worker that had died."""
        try:
            return run()
        except Exception as error:
            if isinstance(error, ConnectionError | EOFError):  # a worker that died while it passed a batch
                time.sleep(_SECONDS_TO_DIE)
                self._record_deaths()
            for death in self._deaths:
                error.__dict__.setdefault("__notes__", []).append(f"Before that: {death}")
            raise

    def _record_deaths(self) -> None:
        """Replace the check in torch's `SIGCHLD` handler, which raises at any line, even inside a lock.

        This one raises only in a wait for a batch, which would never end if the worker had sent half of it.
        """
        try:
            self._torch_check_workers()
        except RuntimeError as error:
            if not self._deaths:
                _thread.start_new_thread(self._repeat_the_signal, ())  # `threading` would take locks
            self._deaths.append(str(error).strip())
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
        if self._deaths and "_try_get_data" in callers:
            raise RuntimeError(self._deaths[0])

    def _repeat_the_signal(self) -> None:
        while not self._is_over.wait(_SECONDS_TO_DIE):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGCHLD)


def _start_worker(process: Any, start: Callable[[Any], None], signals: Collection[int]) -> None:
    generators = WorkerGenerators()
    process._target = partial(_run_worker, process._target, signals, generators, gc.isenabled())
    with ExitStack() as meanwhile:
        usual_server: Any = multiprocessing.forkserver._forkserver
        _fork_server.set_forkserver_preload(usual_server._preload_modules)
        connect = _fork_server.connect_to_new_process
        patch(multiprocessing.forkserver, "connect_to_new_process", connect, meanwhile)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        meanwhile.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        meanwhile.callback(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()
        start(process)
    process.generators = generators
    process._popen.terminate = partial(_terminate, proxy(process._popen))  # also called at exit


def _run_worker(
    loop: Callable[..., None],
    signals: Collection[int],
    generators: "WorkerGenerators",
    gc_was_enabled: bool,
    /,
    *args: Any,
) -> None:
    gc.freeze()  # the rank's garbage may hold a Gloo group, whose destructor crashes without its threads
    if gc_was_enabled:
        gc.enable()
    set_torchs_handlers = signal_handling._set_worker_signal_handlers

    def set_handlers() -> None:
        set_torchs_handlers()
        for number in signals:
            signal.signal(number, lambda *_: None)  # unlike `SIG_IGN`, it is not passed on to subprocesses
            signal.siginterrupt(number, False)
        signal.signal(signal.SIGURG, lambda *_: os._exit(0))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)

    patch(signal_handling, "_set_worker_signal_handlers", set_handlers, undo=None)
    generators.record_in_worker()
    loop(*args)


def _terminate(child: Any) -> None:
    child._send_signal(signal.SIGURG)
    if child.wait(_SECONDS_TO_QUIT) is None:
        child.kill()


class _SharedState:
    """One random state in memory that a worker shares with its rank. A checksum detects a partial write."""

    def __init__(self) -> None:
        self._memory: Any = multiprocessing.RawArray("c", _STATE_BYTES)

    def write(self, state: Tensor | None) -> None:
        data = b"" if state is None else state.numpy().tobytes()
        self._memory.raw = len(data).to_bytes(4, "little") + zlib.crc32(data).to_bytes(4, "little") + data

    def read(self) -> Tensor | None:
        raw = self._memory.raw
        data = raw[8 : 8 + int.from_bytes(raw[:4], "little")]
        is_complete = data and zlib.crc32(data) == int.from_bytes(raw[4:8], "little")
        return torch.frombuffer(bytearray(data), dtype=torch.uint8) if is_complete else None


class _Restore(NamedTuple):
    """Sent to a worker in place of a batch's indices. It takes the state, if any, and loads nothing."""

    state: bytes = b""


class WorkerGenerators:
    """The random state of one worker, which for a persistent one carries over from each epoch into the next.

    Other workers are seeded by their rank at each epoch's start, so they need it only in mid-epoch.
    """

    def __init__(self) -> None:
        self.at_epoch_start = _SharedState()
        """This is empty in the worker's first epoch."""
        self.latest = _SharedState()
        self.recent = [_SharedState() for _ in range(_RECENT_STATES)]
        """A ring of the states after the last few batches, since a worker is ahead of its rank."""
        self.for_next_epoch = _SharedState()
        self.fetched: Any = multiprocessing.RawValue("d")
        """The batches that the worker has made in this epoch, or infinity once its dataset has ended."""

    def record_in_worker(self) -> None:
        """Record the state at each epoch and batch. Call it in the worker, which makes a fetcher an epoch."""
        create_fetcher, is_first_epoch = _DatasetKind.create_fetcher, True

        def begin_epoch(*args: Any) -> Any:
            nonlocal is_first_epoch
            if not is_first_epoch:
                if (state := self.for_next_epoch.read()) is not None:
                    restore_generators(messages.from_bytes(state), _CPU)
                    self.for_next_epoch.write(None)
                self.at_epoch_start.write(_current_state())
            is_first_epoch, fetcher = False, create_fetcher(*args)
            fetch = fetcher.fetch

            def fetch_and_record(indices: Any) -> Any:
                try:
                    if not isinstance(indices, _Restore):
                        return fetch(indices)
                    if indices.state:
                        state = torch.frombuffer(bytearray(indices.state), dtype=torch.uint8)
                        restore_generators(messages.from_bytes(state), _CPU)
                    return None
                except StopIteration:
                    self.fetched.value = math.inf
                    raise
                finally:
                    self._record(self.fetched.value + 1)

            fetcher.fetch = fetch_and_record
            self._record(0)
            return fetcher

        patch(_DatasetKind, "create_fetcher", staticmethod(begin_epoch), undo=None)

    def _record(self, fetched: float) -> None:
        self.latest.write(state := _current_state())
        if fetched < math.inf:
            self.recent[int(fetched) % _RECENT_STATES].write(state)
        self.fetched.value = fetched


def capture_workers_in_mid_epoch(combined_loader: Any) -> list[Tensor | None]:
    """Return the state of each of a map-style loader's workers, as of the last batch that the rank has taken.

    A None follows for each batch of the workers' current turn. The list is empty if a state is not known.
    """
    (loader,) = combined_loader.flattened
    iterator = next(iter(getattr(combined_loader._iterator, "iterators", ())), None)
    workers = _generators_of(iterator)
    if iterator is None or not workers or loader.prefetch_factor >= _RECENT_STATES:
        return []
    turns, rest = divmod(iterator._rcvd_idx, len(workers))
    deadline = time.monotonic() + _SECONDS_FOR_PREFETCHES
    while not turns and time.monotonic() < deadline and any(each.latest.read() is None for each in workers):
        time.sleep(0.005)  # a worker that has given no batch may still be starting
    states = [each.recent[(turns + (n < rest)) % _RECENT_STATES].read() for n, each in enumerate(workers)]
    return [] if any(state is None for state in states) else [*states, *[None] * rest]


def restoring_tasks(loader: Any, saved: Sequence[Tensor | None]) -> list[Any]:
    """Return what must come before the first batch's indices to restore `capture_workers_in_mid_epoch`."""
    if sum(state is not None for state in saved) != loader.num_workers:
        return []
    return [_Restore() if state is None else _Restore(state.numpy().tobytes()) for state in saved]


def capture_worker_generators(combined_loader: Any, at_epoch_start: bool) -> list[list[Tensor | None] | None]:
    """Return each persistent loader's worker states, or None for one that had no workers at that moment."""
    for loader in () if at_epoch_start else _persistent(combined_loader):
        _await_prefetches(loader)
    workers = (_generators_of(loader._iterator) for loader in _persistent(combined_loader))
    states = ([(w.at_epoch_start if at_epoch_start else w.latest).read() for w in own] for own in workers)
    return [own if any(state is not None for state in own) else None for own in states]


def restore_worker_generators(combined_loader: Any, saved: Sequence[Sequence[Tensor | None] | None]) -> None:
    """Have each loader's next epoch begin as the saved one did: with the old workers, or with new ones."""
    for loader, states in zip(_persistent(combined_loader), saved, strict=False):
        if states is None:
            loader._iterator = None
            continue
        if loader._iterator is None:
            with torch.random.fork_rng(devices=[]):  # the run that was saved has already drawn their seed
                iter(loader)
        for generators, state in zip(_generators_of(loader._iterator), states, strict=False):
            generators.for_next_epoch.write(state)


def is_persistent(loader: Any) -> bool:
    """A stateful loader does not count, since it replaces its workers when it is given its state."""
    is_stateful = hasattr(loader, "load_state_dict")
    return isinstance(loader, DataLoader) and loader.persistent_workers and not is_stateful


def _persistent(combined_loader: Any) -> list[DataLoader[Any]]:
    return [] if combined_loader is None else list(filter(is_persistent, combined_loader.flattened))


def _await_prefetches(loader: Any) -> None:
    """Wait for prefetches, which still draw random numbers after `limit_train_batches` ended the epoch."""
    workers, deadline = _generators_of(loader._iterator), time.monotonic() + _SECONDS_FOR_PREFETCHES
    while workers and sum(worker.fetched.value for worker in workers) < loader._iterator._send_idx:
        if not all(process.is_alive() for process in loader._iterator._workers):
            return
        if time.monotonic() > deadline:
            warnings.warn("A loader's workers are still busy, so a resume will not be exact.", stacklevel=1)
            return
        time.sleep(0.005)


def _generators_of(iterator: Any) -> list[WorkerGenerators]:
    workers = getattr(iterator, "_workers", ())
    return [worker.generators for worker in workers if getattr(worker, "generators", None)]


def _current_state() -> Tensor:
    return messages.to_bytes(capture_generators(_CPU))
