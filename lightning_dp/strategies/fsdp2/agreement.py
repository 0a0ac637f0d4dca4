"""Keep the ranks' collectives in step, which `fully_shard` leaves to chance.

Blocks have equal sizes, so ranks that gather different ones would mix their weights without an error.
"""

from collections.abc import Callable
from enum import IntEnum, auto
from functools import partial
from weakref import WeakKeyDictionary, ref

from lightning_dp.comm.control import ControlPlane, Intent, Request
from lightning_dp.comm.errors import RanksDisagreeError

# A request's subject has the job, then the serial number of the model's agreement, and then the job's number.
_NUMBER_BITS, _SERIAL_BITS = 40, 18
_agreements: "WeakKeyDictionary[ControlPlane, list[ref[Agreement]]]" = WeakKeyDictionary()


class Job(IntEnum):
    """The services of Note [Meetings], the most urgent on top.

    Forwards thus end, and `zero_grad` runs, before any gradient arrives; and all gradients have arrived
    before a backward returns or one of them is read.
    """

    READ_WEIGHT = auto()
    KEEP_EDITS = auto()
    GATHER = auto()
    REDUCE = auto()
    AVERAGE_REPLICATED = auto()
    FINISH_BACKWARD = auto()
    READ_GRADIENT = auto()
    OVERWRITE = auto()


class Agreement:
    def __init__(self, control: ControlPlane) -> None:
        self.control = control
        self.servers: dict[Job, Callable[[int, list[Request]], object]] = {}
        """How this rank helps with a job that only other ranks have asked for, given the job's number."""
        known = _agreements.setdefault(control, [])
        self._serial = len(known)
        known.append(ref(self))
        self._serve = partial(_serve, known)
        control.services[Intent.GATHER_WEIGHTS] = control.services[Intent.REDUCE_GRADIENTS] = self._serve

    def ask(
        self, job: Job, number: int = 0, detail: int = 0, instead: Callable[[], object] | None = None
    ) -> list[Request]:
        """Return once all ranks will do this job, having helped with what others wanted first.

        A job that comes with `instead` may be promised; see Note [Routine]. A reduction may not: if no rank
        then had the gradient, it would be zero where it must be None.
        """
        # What a rank needs on its way to a SyncBatchNorm layer goes before that layer's turn.
        intent = Intent.GATHER_WEIGHTS if job <= Job.REDUCE else Intent.REDUCE_GRADIENTS
        subject = (job << _SERIAL_BITS | self._serial) << _NUMBER_BITS | number
        requests = self.control.meet_routinely(intent, subject, detail, instead)
        while (first := _most_urgent(requests))[0].subject != subject:
            self._serve(first)
            requests = self.control.meet(intent, subject, detail)
        return first

    def union(self, flags: list[bool], requests: list[Request]) -> list[bool]:
        """Which flags are set on any rank. Those that asked gave `fingerprint(flags)` as the detail."""
        if len(requests) == 1 and self.control.is_from_all(requests):
            return flags
        return list(map(bool, self.control.maximum(flags)))


def _serve(known: "list[ref[Agreement]]", requests: list[Request]) -> None:
    first = _most_urgent(requests)
    rest, number = divmod(first[0].subject, 1 << _NUMBER_BITS)
    job, serial = divmod(rest, 1 << _SERIAL_BITS)
    if (agreement := known[serial]()) is None:
        raise RanksDisagreeError(
            f"Rank {first[0].rank} is using a sharded model that this rank no longer has. Keep it on all "
            "ranks for as long as one of them uses it."
        )
    agreement.servers[Job(job)](number, first)


def fingerprint(flags: list[bool]) -> int:
    return hash(tuple(flags))


def _most_urgent(requests: list[Request]) -> list[Request]:
    subject = min(request.subject for request in requests)
    return [request for request in requests if request.subject == subject]
