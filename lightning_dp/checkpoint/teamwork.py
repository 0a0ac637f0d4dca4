"""Steps that succeed or fail on all ranks together."""

from collections.abc import Callable
from typing import Any, TypeVar

from typing_extensions import override

from lightning_dp.checkpoint.format import CheckpointError
from lightning_dp.comm.consistency import Consistency
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.routine import Routine

_T = TypeVar("_T")


class Alone(ControlPlane):
    """The control plane of a process with no peers, such as the one that spawned the ranks."""

    group: Any = None

    def __init__(self) -> None:
        self.rank, self.world_size = 0, 1
        self.services = {}
        self.notices = self.agreed_notices = self.meetings = self.milestones = 0
        self.patience = None
        self.routine = Routine(int)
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
