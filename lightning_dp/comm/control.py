"""The control plane: how ranks agree on what happens next, on the CPU, so that no GPU waits for it."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from enum import IntEnum, IntFlag, auto
from functools import reduce
from itertools import count
from operator import or_
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_dp.comm import messages
from lightning_dp.comm.consistency import Consistency
from lightning_dp.comm.errors import PeersLostError, RanksDisagreeError
from lightning_dp.comm.pipes import MOST_VALUES, Pipes
from lightning_dp.comm.routine import Errand, Routine
from lightning_dp.comm.topology import distances, is_large
from lightning_dp.comm.users_calls import count_calls, count_launches

_WAY_TO_WORK_ALONE = (
    " If this rank alone is using sharded weights, do that inside "
    "`with trainer.strategy.full_parameters():`, entered on all ranks."
)
# Outside a run no meeting is due, so a rank that asks for a service alone would wait for the whole timeout.
PATIENCE_BETWEEN_RUNS = timedelta(seconds=60)


class Intent(IntEnum):
    """What a rank is about to do with the others. Services come first, the most urgent on top."""

    BORROW_BATCH = auto()
    CATCH_UP = auto()
    SHARE_WEIGHTS = auto()
    GATHER_WEIGHTS = auto()
    WRITE_WEIGHTS = auto()
    REDUCE_LOGS = auto()
    SYNC_BATCH_NORM = auto()
    READ_GRADIENTS = auto()
    READ_OPTIMIZER_STATE = auto()
    EDIT_WEIGHTS = auto()
    CHANGE_LAYOUT = auto()
    BACKWARD = auto()
    REDUCE_GRADIENTS = auto()
    USE_GRADIENTS = auto()
    OPTIMIZER_STEP = auto()
    SYNC_BUFFERS = auto()
    SAVE_CHECKPOINT = auto()
    BARRIER = auto()
    BROADCAST = auto()
    REDUCE = auto()
    ALL_GATHER = auto()
    SHARD_PARAMETER = auto()
    COMPUTE_METRIC = auto()
    END_OF_EPOCH = auto()
    SET_UP = auto()
    LOAD_CHECKPOINT = auto()
    END_OF_VALIDATION = auto()
    CALL_TO_TORCH_DISTRIBUTED = auto()
    FULL_PARAMETERS = auto()
    END_OF_RUN = auto()
    # See Note [Milestones].
    END_OF_DATA = auto()
    EMPTY_BATCH = auto()
    LAST_BATCH = auto()
    STEP_THAT_COMMUNICATES = auto()
    STEP_WITHOUT_LOSS = auto()
    TIMED_VALIDATION = auto()
    EARLY_STOP = auto()


class Notice(IntFlag):
    """What one rank may learn at any time, and all must act on together."""

    TERMINATE = auto()
    REQUEUE = auto()
    STOP_EARLY = auto()


class Request(NamedTuple):
    """What some ranks have asked for. Those that ask for the same share one, so there are seldom many."""

    ranks: Sequence[int]
    subject: int
    detail: int

    @property
    def rank(self) -> int:
        """The lowest. Lists of requests are in this order."""
        return self.ranks[0]


class Row(NamedTuple):
    intent: int
    subject: int
    detail: int
    notices: int
    milestones: int
    forecast: int
    launches: int
    plane: int
    """The number of the control plane, and so of the engine, that the request is for."""
    is_service: int


Rows = dict[Row, Sequence[int]]
"""What was said at a meeting, and by which ranks."""


class Backlog(Protocol):
    """Collectives that wait for a meeting, so that all ranks launch them at the same point."""

    def count_ready(self) -> int: ...

    def launch_ready(self, count: int) -> None: ...


_pipes_by_group: "weakref.WeakKeyDictionary[dist.ProcessGroup, Pipes]" = weakref.WeakKeyDictionary()


class _Shared:
    """What the control planes of one group have in common. A process has one plane for each strategy."""

    def __init__(self, device_group: dist.ProcessGroup) -> None:
        self.numbers = count(1)
        self.planes: weakref.WeakValueDictionary[int, ControlPlane] = weakref.WeakValueDictionary()
        group = weakref.ref(device_group)
        self.routine = Routine(lambda: count_calls(group()))


_shared_by_group: "weakref.WeakKeyDictionary[dist.ProcessGroup, _Shared]" = weakref.WeakKeyDictionary()


class ControlPlane:
    """Note [Meetings]

    Before ranks communicate they *meet*: each says what it is about to do. If all say the same, they go
    ahead. If some ask for a *service*, which needs everyone's help but nobody's consent (a gather, a
    backward's reductions), the others provide it and then ask again. Anything else is an error that
    names the ranks. So all ranks issue the same collectives in the same order, whatever their code did.

    Note [Milestones]

    Some decisions need a rare condition to hold on every rank: that the data has ended, say. All ranks
    count these points in their loop, and only a rank on which the condition holds stops to ask. It has its
    answer once all ask, or a meeting shows a rank that has gone past. An ordinary step thus pays nothing.
    The count also tells who is behind, and those ranks are served first.
    """

    number = 0
    unfinished: Callable[[], object] | None = None
    """Collectives that this rank still owes the others, and that go before its next meeting."""

    def __init__(self, group: dist.ProcessGroup, device_group: dist.ProcessGroup | None = None) -> None:
        """All ranks must make a group's planes in the same order."""
        self.group = group
        self.device_group = device_group or group
        """The same ranks on the devices' backend, for tensors that travel during a meeting."""
        self.rank = group.rank()
        self.world_size = group.size()
        self.services: dict[Intent, Callable[[list[Request]], object]] = {}
        self.notices = 0
        """Bits that this rank wants everyone to know of. Safe to set in a signal handler."""
        self.agreed_notices = 0
        """All ranks' notices at the last meeting that every rank asked for."""
        self.patience: timedelta | None = None
        """How long to wait for a peer, if not for the group's timeout."""
        self.meetings = 0
        """How many this rank has come to, which after a failure shows who was behind."""
        self.joint_calls = 0
        """How many meetings were for calls that all ranks must make, and that no backend counts."""
        self.log_collectives = 0
        """How many collectives reduced logged values, which a rank can serve from anywhere."""
        self.milestones = 0
        self._shared = _shared_by_group.setdefault(group, _Shared(self.device_group))
        self.number = next(self._shared.numbers)
        self._shared.planes[self.number] = self
        self.routine = self._shared.routine
        self.consistency = Consistency()
        self.backlog: Backlog | None = None
        self.idle = False
        """Whether this rank has no batch of its own in the current step."""
        self._last_rows: Rows = {}

    def switch_to(self, pipes: Pipes) -> None:
        """Meet through pipes from now on. Call it only after a meeting.

        So do the group's other planes, or ranks in different Trainers would miss each other.
        """
        _pipes_by_group[self.group] = pipes

    def meet(self, intent: Intent, subject: int = 0, detail: int = 0) -> list[Request]:
        """Wait until all ranks will do `intent`; return the requests of those that asked for it."""
        self.routine.note_break()
        self.joint_calls += intent in (Intent.BARRIER, Intent.BROADCAST, Intent.FULL_PARAMETERS)
        requests = self._attend(intent, subject, detail)
        assert requests is not None
        return requests

    def meet_routinely(
        self,
        intent: Intent,
        subject: int,
        detail: int,
        instead: Callable[[], object] | None,
        reduces: bool = False,
    ) -> list[Request]:
        """Like `meet`, but with no message if the ranks have promised this. See Note [Routine]."""
        errand = Errand((self.number, intent, subject, detail), reduces, instead)
        self.finish_what_is_owed()
        self.routine.note(errand)
        if self.routine.take(errand):
            return [Request(range(self.world_size), subject, detail)]
        requests = self._attend(intent, subject, detail, self.routine.forecast(errand))
        assert requests is not None
        return requests

    def unanimous(self, milestone: Intent, condition: bool) -> bool:
        """Whether `condition` holds on all ranks. All must call it, but only those where it holds wait."""
        self.routine.note_break()
        holds = condition and self._attend(milestone, 0, 0) is not None
        self.milestones += 1
        return holds

    def finish_what_is_owed(self) -> None:
        if self.unfinished is not None:
            finish, self.unfinished = self.unfinished, None
            finish()

    def is_from_all(self, requests: Sequence[Request]) -> bool:
        return sum(len(request.ranks) for request in requests) == self.world_size

    def describe_positions(self) -> str:
        """Where the ranks were at the last meeting, for an error."""
        return _describe_positions(self._last_rows)

    def count_launches(self) -> int:
        """Of the device group's collectives, if their order beside those of other groups matters."""
        return count_launches(self.device_group)

    def maximum(self, values: Sequence[int]) -> list[int]:
        """The element-wise maximum over the ranks. Call it only after a meeting."""
        if (pipes := self._pipes) is not None and len(values) <= MOST_VALUES:
            return list(map(max, zip(*pipes.tell(values, self.patience), strict=True)))
        return self._maximum(values)

    def first_rank(self, condition: bool) -> int | None:
        """The lowest rank on which `condition` holds. Call it only after a meeting."""
        (from_end,) = self.maximum([self.world_size - self.rank if condition else 0])
        return self.world_size - from_end if from_end else None

    def exchange(
        self, outgoing: Mapping[int, Any], sources: Sequence[int], device: torch.device | None = None
    ) -> dict[int, Any]:
        """Send plain data and tensors to some ranks and receive from others. Call it only after a meeting."""
        return messages.exchange(self.group, outgoing, sources, device or torch.device("cpu"))

    def share(self, message: Any, source: int = 0) -> Any:
        """`source`'s message, on every rank. Call it only after a meeting."""
        position = (self.rank - source) % self.world_size
        for distance in distances(self.world_size):
            if position < distance and position + distance < self.world_size:
                self.exchange({(self.rank + distance) % self.world_size: message}, [])
            elif distance <= position < 2 * distance:
                (message,) = self.exchange({}, [(self.rank - distance) % self.world_size]).values()
        return message

    def share_all(self, message: Any) -> list[Any]:
        """Every rank's message, on every rank. Call it only after a meeting."""
        known = [message]
        for distance in distances(self.world_size):
            ahead, behind = ((self.rank + step) % self.world_size for step in (distance, -distance))
            known += self.exchange({behind: known[: self.world_size - distance]}, [ahead])[ahead]
        return known[-self.rank :] + known[: -self.rank]

    @property
    def _pipes(self) -> Pipes | None:
        return _pipes_by_group.get(self.group) if self.world_size > 1 else None

    def _attend(
        self, intent: Intent, subject: int, detail: int, forecast: Sequence[Errand] = ()
    ) -> list[Request] | None:
        """The requests for `intent` once it is its turn, or None if a rank has passed this milestone."""
        self.finish_what_is_owed()
        self.routine.keep_promises()
        digest = hash(tuple(errand.key for errand in forecast))
        while True:
            progress = (self.notices, self.milestones, digest, self.count_launches())
            rows = self._last_rows = self._roll_call(
                Row(intent, subject, detail, *progress, self.number, intent in self.services)
            )
            if forecast and len({row._replace(notices=0) for row in rows}) == 1:
                self.routine.promise(forecast)
            passed = [row for row in rows if row.intent >= Intent.END_OF_DATA and _is_passed(row, rows)]
            if any(self.rank in rows[row] for row in passed):
                return None
            if passed:
                continue
            turns = {row: (row.milestones, row.intent, row.plane) for row in rows if row.is_service}
            first = min(turns.values(), default=None)
            requests = _requests({row: ranks for row, ranks in rows.items() if turns.get(row) == first})
            if first is None:
                _require_unanimity(rows)
                self.agreed_notices = reduce(or_, (row.notices for row in rows))
            else:
                _require_same_launches(rows, Intent(first[1]))
            if any(self.rank in request.ranks for request in requests):
                return requests
            assert first is not None
            self._serve_for(first[2], Intent(first[1]), requests)

    def _serve_for(self, number: int, intent: Intent, requests: list[Request]) -> None:
        plane = self._shared.planes.get(number)
        if plane is None or intent not in plane.services:
            raise RanksDisagreeError(
                f"Rank {requests[0].rank} is at {_spell(intent)} for a model or a run that rank {self.rank} "
                "no longer has. Keep a sharded model on all ranks for as long as one of them uses it."
            )
        plane.services[intent](requests)

    def _roll_call(self, own: Row) -> Rows:
        self.meetings += 1
        try:
            if self._pipes is None and is_large(self.world_size) and self._all_say(own):
                return {own: range(self.world_size)}
            said = self._all_gather(list(own))
        except RuntimeError as error:
            uses_shards = own.intent in (Intent.GATHER_WEIGHTS, Intent.WRITE_WEIGHTS, Intent.EDIT_WEIGHTS)
            raise PeersLostError(
                f"Rank {self.rank} lost its peers while waiting for them at {_spell(Intent(own.intent))}: "
                "another rank failed, left early, or is in a collective that this rank is not in."
                + _WAY_TO_WORK_ALONE
                * uses_shards
            ) from error
        ranks: dict[tuple[int, ...], list[int]] = {}
        for rank, row in enumerate(said):
            ranks.setdefault(tuple(row), []).append(rank)
        return {Row(*row): those for row, those in ranks.items()}

    def _all_say(self, own: Row) -> bool:
        """The usual case, in messages of a fixed size: each field's maximum is also its minimum."""
        extremes = [*own, *(~value for value in own)]
        highest = self._maximum(extremes)
        return highest[: len(own)] == [~value for value in highest[len(own) :]]

    def _maximum(self, values: Sequence[int]) -> list[int]:
        result = torch.tensor(values, dtype=torch.int64, device="cpu")
        for distance in distances(self.world_size):
            torch.maximum(result, self._shift(result, distance), out=result)
        return result.tolist()

    def _all_gather(self, row: list[int]) -> Sequence[Sequence[int]]:
        if (pipes := self._pipes) is not None:
            return pipes.tell(row, self.patience)
        # Bruck's algorithm: log N rounds, where Gloo's ring takes N.
        rows = torch.tensor([row], dtype=torch.int64, device="cpu")
        for distance in distances(self.world_size):
            rows = torch.cat([rows, self._shift(rows[: self.world_size - distance], distance)])
        return rows.roll(self.rank, 0).tolist()

    def _shift(self, tensor: Tensor, distance: int) -> Tensor:
        """The `tensor` of the rank that is `distance` ahead."""
        received = torch.empty_like(tensor)
        works = (
            self.group.recv([received], (self.rank + distance) % self.world_size, 1),
            self.group.send([tensor], (self.rank - distance) % self.world_size, 1),
        )
        for work in works:
            work.wait(self.patience or timedelta(0))
        return received


def _is_passed(milestone: Row, rows: Rows) -> bool:
    return any(row.plane == milestone.plane and row.milestones > milestone.milestones for row in rows)


def _requests(rows: Rows) -> list[Request]:
    camps = _camps(rows, lambda row: (row.subject, row.detail))
    return [Request(ranks, *wish) for wish, ranks in camps.items()]


def _camps(rows: Rows, key: Callable[[Row], Any]) -> dict[Any, Sequence[int]]:
    camps: dict[Any, Sequence[int]] = {}
    for row, ranks in rows.items():
        camps[key(row)] = sorted([*camps[key(row)], *ranks]) if key(row) in camps else ranks
    return camps


def _describe_positions(rows: Rows) -> str:
    return "; ".join(
        f"ranks {ranks} are at {_spell(Intent(intent))}" + (f" ({subject})" if subject else "")
        for (intent, subject), ranks in _camps(rows, lambda row: (row.intent, row.subject)).items()
    )


def _require_unanimity(rows: Rows) -> None:
    if len({(row.intent, row.subject) for row in rows}) > 1:
        positions = _describe_positions(rows)
        if any(row.intent == Intent.WRITE_WEIGHTS for row in rows):
            raise RanksDisagreeError(
                f"Only some ranks are changing a sharded weight or gradient: {positions}. Change it alike on "
                "all ranks, or on one inside `with trainer.strategy.full_parameters():`, entered on all, or "
                "use `strategy='ldp_ddp'`."
            )
        raise RanksDisagreeError(
            f"The ranks are out of step: {positions}. Every rank must step the same optimizers, leave "
            "an epoch at the same batch, and make the same calls to `save_checkpoint`, `all_gather`, "
            "`full_parameters`, `torch.distributed` and a metric's `compute`."
        )


def _require_same_launches(rows: Rows, service: Intent) -> None:
    """See Note [Launch order] in `users_calls.py`."""
    if len(camps := _camps(rows, lambda row: row.launches)) > 1:
        raise RanksDisagreeError(
            f"Ranks {camps[max(camps)]} have launched a collective of your own that the others have not "
            f"reached, and all must {_spell(service)} first. NCCL may hang on two orders. Use "
            "`self.all_gather` or `trainer.strategy.reduce`, or call `trainer.strategy.barrier()` just "
            "before the collective."
        )


def _spell(intent: Intent) -> str:
    return f"'{intent.name.lower().replace('_', ' ')}'"
