"""Run the steps of a save or a load so that they fail on all ranks together, now or in the background."""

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
_log = logging.getLogger(__name__)


def together(control: ControlPlane, doing: str, action: Callable[[], _T]) -> _T:
    """Run a local `action` on every rank. If it raises on one rank, this raises on all."""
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


class Background:
    """Runs saves and removals in order on background threads, while training continues.

    No job runs after one has failed, so an old checkpoint is never removed before its successor is saved.
    `WorkerThread` does not fit here: its wait has no timeout, and it runs jobs, which may call a user's
    `CheckpointIO`, in inference mode.
    """

    def __init__(self, timeout: timedelta | None) -> None:
        """All ranks must call it, after a negotiation."""
        self.control = ControlPlane(open_group("saving", timeout))
        """Background jobs have their own control plane, so their messages cannot mix with training's."""
        self._seconds = (timeout or dist.default_pg_timeout).total_seconds()
        self._latest: futures.Future[None] | None = None
        self._thread: threading.Thread | None = None
        self._is_stuck = False

    def submit(self, job: Callable[[], object]) -> None:
        """Start `job` on a daemon thread, so that the process can exit even if the storage hangs."""
        previous, self._latest = self._latest, futures.Future()
        arguments = ([job], previous, self._latest)
        self._thread = threading.Thread(target=_run, args=arguments, name="lightning_dp_save", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Wait for all jobs, and raise the first error among them."""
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
    """Run a job after `previous`. Popping it from `jobs` frees its copy of the state before the next save."""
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
