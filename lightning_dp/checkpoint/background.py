"""A thread that saves while training goes on."""

import logging
import threading
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta

import torch.distributed as dist

from lightning_dp.checkpoint.format import CheckpointError
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.topology import open_group

_log = logging.getLogger(__name__)


class Background:
    """Runs jobs in order, and none after one has failed: a removal never outruns the save before it."""

    def __init__(self, timeout: timedelta | None) -> None:
        """All ranks must call it, after a meeting."""
        self.control = ControlPlane(open_group("saving", timeout))
        """The thread's own, so that its messages cannot mix with those of training."""
        self._seconds = (timeout or dist.default_pg_timeout).total_seconds()
        self._latest: futures.Future[None] | None = None
        self._thread: threading.Thread | None = None
        self._is_stuck = False

    def submit(self, job: Callable[[], object]) -> None:
        """On a daemon thread: unlike an executor's, one that hangs on the storage lets the process exit."""
        previous, self._latest = self._latest, futures.Future()
        arguments = ([job], previous, self._latest)
        self._thread = threading.Thread(target=_run, args=arguments, name="lightning_dp_save", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Raises what a job has raised."""
        if (latest := self._latest) is None:
            return
        if not futures.wait([latest], 0 if self._is_stuck else self._seconds).done:
            self._is_stuck = True
            raise CheckpointError(
                f"A save in the background has not ended within the timeout of {self._seconds:g} s. The "
                "storage hangs, or `timeout` is too short for it."
            )
        self._latest = None
        latest.result()

    def close(self) -> None:
        if self._thread is not None:
            self._thread.join(0 if self._is_stuck else self._seconds)
        if dist.is_initialized() and not (self._thread and self._thread.is_alive()):
            dist.destroy_process_group(self.control.group)


def _run(
    jobs: list[Callable[[], object]], previous: futures.Future[None] | None, own: futures.Future[None]
) -> None:
    """The job is taken out of `jobs`, so that its copy of the state is freed before the next save."""
    if previous is not None and (earlier := previous.exception()) is not None:
        own.set_exception(earlier)
        return
    try:
        jobs.pop()()
    except BaseException as error:
        _log.error("A checkpoint could not be saved in the background: %s", error)
        own.set_exception(error)
    else:
        own.set_result(None)
