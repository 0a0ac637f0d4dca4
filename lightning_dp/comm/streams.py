"""All that differs by device: where work runs while the caller computes, stream order, and pinned memory.

Note [Several streams]

A wait for a collective orders only the current stream, and a launch waits only for that one. But a model may
run a branch on a stream of its own, and autograd then runs that branch's backward there. So whenever we touch
a bucket, the current stream first waits for all known compute streams, and they wait for it afterwards. With
one stream, as is usual, that costs nothing on the device.
"""

import ctypes
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch

from lightning_dp._compat.patches import patch

Job = Callable[[], object]
_Item = tuple[Job, Future[None], list[BaseException]]
_SECONDS_TO_END = 2.0
_libc = ctypes.CDLL(None) if os.name == "posix" else None
_NO_JOIN = nullcontext()
_comm_streams: "weakref.WeakSet[CommStream]" = weakref.WeakSet()
_workers: "weakref.WeakSet[_Worker]" = weakref.WeakSet()


class WorkQueue(Protocol):
    """Runs jobs in order while the caller computes: a `CommStream` on a GPU, a `WorkerThread` on the CPU."""

    def submit(self, job: Job) -> Job:
        """Run `job` after earlier jobs. Once the returned function is called, its results may be used."""


def yield_to_workers() -> None:
    """Let a worker thread run now. Before Python 3.13, `os.sched_yield` would keep the interpreter's lock."""
    if _libc is not None:
        _libc.sched_yield()


def open_work_queue(device: torch.device) -> WorkQueue:
    return CommStream(device) if is_accelerator(device) else WorkerThread()


def host_buffer(numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Allocate CPU memory that `device` can copy to and from at full speed."""
    return torch.empty(numel, dtype=dtype, device="cpu", pin_memory=is_accelerator(device))


def drain(device: torch.device) -> None:
    """Wait for the work that the caller has queued on `device`."""
    if is_accelerator(device):
        torch.get_device_module(device).current_stream(device).synchronize()


def record_marker(device: torch.device) -> Job:
    """Return a function that makes the host wait for the work that is now queued on the current stream."""
    wait: Job = torch.get_device_module(device).current_stream(device).record_event().synchronize
    return wait


def numel_at_once(device: torch.device, on_cpu: int, itemsize: int) -> int:
    """Return how many elements to work on at a time: what fits a CPU's cache, or a GPU's spare memory."""
    return on_cpu if device.type == "cpu" else 2**28 // itemsize


def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def is_comm_stream(stream: Any) -> bool:
    return any(stream == comm.stream for comm in list(_comm_streams))


class CommStream:
    """A work queue on a side stream. It orders work by events, so the host never waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        self._device = device
        self.stream = self._module.Stream(device, priority=-1)
        self.submitted = self.known_finished = 0
        _comm_streams.add(self)

    def submit(self, job: Job) -> "Queued":
        self.stream.wait_stream(self.callers_stream())
        with self._module.stream(self.stream), torch.no_grad():
            job()
        self.submitted += 1
        return Queued(self, job)

    def for_a_thread(self, job: Job) -> Job:
        """Wrap `job` for another thread: it runs after the caller's queued work, and blocks until it ends."""
        ready = self.callers_stream().record_event()

        def run() -> None:
            self.stream.wait_event(ready)
            with self._module.stream(self.stream):
                job()
            self.stream.synchronize()

        return run

    def callers_stream(self) -> Any:
        return self._module.current_stream(self._device)


class Queued:
    """A job on a `CommStream`. It keeps the job's tensors from the allocator for as long as it is held."""

    def __init__(self, work_queue: CommStream, job: Job) -> None:
        self._work_queue, self._job, self._number = work_queue, job, work_queue.submitted
        self._done = work_queue.stream.record_event()

    def __call__(self) -> None:
        """Make the current stream wait."""
        self._work_queue.callers_stream().wait_event(self._done)

    def finish(self) -> None:
        """Make the host wait."""
        if self._number > self._work_queue.known_finished:
            self._done.synchronize()
            self._work_queue.known_finished = self._number


class WorkerThread:
    """A work queue on a daemon thread, which unlike an executor's cannot keep a failed rank from exiting.

    Jobs behind a failed one fail with it until the caller has seen the error. Otherwise a peer would take the
    next collective's messages for those of the failed one.
    """

    def __init__(self) -> None:
        self._worker = _Worker()
        self._errors: list[BaseException] = []
        weakref.finalize(self, self._worker.jobs.put, None).atexit = False

    def submit(self, job: Job) -> Job:
        done: Future[None] = Future()
        self._worker.submit((job, done, self._errors))
        return partial(self._wait, done, self._errors)

    def _wait(self, done: Future[None], errors: list[BaseException]) -> None:
        if (error := done.exception()) is not None:
            if errors is self._errors:
                self._errors = []
            raise error


class _Worker:
    """The thread of a `WorkerThread`. It starts with a job, and ends when None is last in its queue."""

    is_between_runs = False

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[_Item | None] = queue.SimpleQueue()
        self.thread: threading.Thread | None = None
        self._lock = threading.Lock()
        _workers.add(self)

    def submit(self, item: _Item) -> None:
        with self._lock:
            self.jobs.put(item)
            if self.is_between_runs:
                self.jobs.put(None)
            if self.thread is None:
                self.thread = threading.Thread(target=self._work, name="lightning_dp", daemon=True)
                self.thread.start()

    def _work(self) -> None:
        while True:
            while (item := self.jobs.get()) is not None:
                job, done, errors = item
                if errors:
                    done.set_exception(errors[0])
                    continue
                try:
                    with torch.inference_mode():  # The buffers may be inference tensors or normal ones.
                        job()
                except BaseException as error:
                    errors.append(error)
                    done.set_exception(error)
                else:
                    del job, item  # An idle thread must hold no view of a buffer.
                    done.set_result(None)
            with self._lock:
                if self.jobs.empty():
                    self.thread = None
                    return


@contextmanager
def keeping_threads() -> Iterator[None]:
    """Keep worker threads alive during a run. After it, a queue has a thread only while it has work."""
    _Worker.is_between_runs = False
    try:
        yield
    finally:
        _Worker.is_between_runs = True
        threads = {worker: thread for worker in list(_workers) if (thread := worker.thread)}
        for worker in threads:
            worker.jobs.put(None)
        for thread in threads.values():
            thread.join(_SECONDS_TO_END / len(threads))


class ComputeStreams:
    """Tracks the streams on which user code computes. See Note [Several streams]."""

    def __init__(self, device: torch.device) -> None:
        self.exist = is_accelerator(device)
        self._device = device
        self._module: Any = torch.get_device_module(device) if self.exist else None
        self._known: list[Any] = []
        self._last_current: object = None

    @torch.compiler.disable
    def note_current(self) -> None:
        # `torch.accelerator` is several times as fast, but its streams do not mix with the module's events.
        if (
            self.exist
            and (seen := torch.accelerator.current_stream(self._device.index)) != self._last_current
        ):
            self._last_current = seen
            self._note(self._module.current_stream(self._device))

    def joined(self) -> AbstractContextManager[None]:
        """Order the work inside after all that the compute streams have queued, and before what follows."""
        self.note_current()
        return _NO_JOIN if len(self._known) < 2 else self._joined()

    @contextmanager
    def _joined(self) -> Iterator[None]:
        current = self._module.current_stream(self._device)
        others = [stream for stream in self._known if stream != current]
        for other in others:
            current.wait_stream(other)
        yield
        for other in others:
            other.wait_stream(current)

    @contextmanager
    def watching_forks(self) -> Iterator[None]:
        """Discover a step's streams. Each must wait for another before it reads weights, which we see."""
        if not self.exist:
            yield
            return
        self.note_current()
        kind, thread = self._module.Stream, threading.get_ident()

        def noting(wait: Callable[..., None]) -> Callable[..., None]:
            def note_and_wait(stream: Any, other: Any) -> None:
                if not torch.compiler.is_compiling() and threading.get_ident() == thread:
                    self._note(stream)
                wait(stream, other)

            return note_and_wait

        with ExitStack() as undo:
            for name in ("wait_stream", "wait_event"):
                patch(kind, name, noting(getattr(kind, name)), undo)
            yield

    def _note(self, stream: Any) -> None:
        if stream not in self._known and not is_comm_stream(stream):
            self._known.append(stream)
            for earlier in self._known[:-1]:  # These have waited for all the weights that are in use.
                stream.wait_stream(earlier)
