"""All that differs by device: where work runs while the caller computes, and pinned memory."""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Protocol

import torch

Job = Callable[[], object]
_Item = tuple[Job, Future[None], list[BaseException]]


class Lane(Protocol):
    def submit(self, job: Job) -> Job:
        """Run `job` after earlier jobs. Once the returned function is called, its results may be used."""


def open_lane(device: torch.device) -> Lane:
    return StreamLane(device) if _is_accelerator(device) else ThreadLane()


def host_buffer(numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """CPU memory that `device` can copy to and from at full speed."""
    return torch.empty(numel, dtype=dtype, device="cpu", pin_memory=_is_accelerator(device))


def drain(device: torch.device) -> None:
    """Wait for the work that the caller has queued on `device`."""
    if _is_accelerator(device):
        torch.get_device_module(device).current_stream(device).synchronize()


def _is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


class StreamLane:
    """Orders work by events, so the host never waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        self._device = device
        self._stream = self._module.Stream(device, priority=-1)

    def submit(self, job: Job) -> Job:
        self._stream.wait_stream(self._module.current_stream(self._device))
        with self._module.stream(self._stream), torch.no_grad():
            job()
        done = self._stream.record_event()

        # Holding the job keeps its tensors from the allocator until the caller has waited.
        def wait(_job: Job = job) -> None:
            self._module.current_stream(self._device).wait_event(done)

        return wait


class ThreadLane:
    """A daemon thread: unlike an executor's, it cannot keep a failed rank from exiting.

    Jobs behind a failed one fail with it until the caller has seen the error. Otherwise a peer would take
    the next collective's messages for those of the failed one.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Item | None] = queue.SimpleQueue()
        self._errors: list[BaseException] = []
        threading.Thread(target=_work, args=(self._jobs,), name="lightning_dp", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def submit(self, job: Job) -> Job:
        done: Future[None] = Future()
        self._jobs.put((job, done, self._errors))
        return partial(self._wait, done, self._errors)

    def _wait(self, done: Future[None], errors: list[BaseException]) -> None:
        if (error := done.exception()) is not None:
            if errors is self._errors:
                self._errors = []
            raise error


def _work(jobs: "queue.SimpleQueue[_Item | None]") -> None:
    while (item := jobs.get()) is not None:
        job, done, errors = item
        if errors:
            done.set_exception(errors[0])
            continue
        try:
            with torch.inference_mode():  # the caller's buffers may be of either kind
                job()
        except BaseException as error:
            errors.append(error)
            done.set_exception(error)
        else:
            del job, item  # an idle lane must hold no view of a buffer
            done.set_result(None)
