"""Steps that succeed or fail on all ranks together.

A thread that saves while training goes on.
"""

import logging
import threading
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from typing_extensions import override

from lightning_dp.checkpoint.format import CheckpointError
from lightning_dp.comm.consistency import Consistency
from lightning_dp.comm.control import CachedSchedule, ControlPlane
from lightning_dp.comm.topology import open_group

_T = TypeVar("_T")


class Alone(ControlPlane):
    """The control plane of a process with no peers, such as the one that spawned the ranks."""

    group: Any = None

    def __init__(self) -> None:
        self.rank, self.world_size = 0, 1
        self._handlers = {}
        self.notices = self.agreed_notices = self.negotiations = self.votes = 0
        self.patience = None
        self.schedule = CachedSchedule(int)
        self.consistency = Consistency()

    @override
    def count_launches(self) -> int:
        return 0


def together(control: ControlPlane, doing: str, action: Callable[[], _T]) -> _T:
    """Run a step that does not communicate. If it raises on one rank, it raises on all."""
    try:
        result = action()
    except Exception as error:
        error.__dict__.setdefault("__notes__", []).append(f"This happened while {doing}.")
        _first_failure(control, f"{type(error).__name__}: {error}")
        raise
    if failure := _first_failure(control, None):
        raise CheckpointError(f"Rank {failure[0]} failed while {doing}: {failure[1]}")
    return result


def on_rank_zero(control: ControlPlane, doing: str, action: Callable[[], _T]) -> _T | None:
    return together(control, doing, lambda: action() if control.rank == 0 else None)


def _first_failure(control: ControlPlane, message: str | None) -> tuple[int, str] | None:
    rank = control.first_rank(message is not None)
    return None if rank is None else (rank, control.share(message, rank))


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
