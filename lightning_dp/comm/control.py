"""Agree on a run of gathers and reductions at one meeting, instead of meeting before each.

Note [Routine]

Each rank remembers the *errands* of its last two passes of a kind, and brings to a meeting a digest of
those that followed both times. If all ranks bring the same, they have *promised* that run and go through
it without meeting. A rank whose code takes another turn first keeps its promise, as it would serve the
others, and only then meets them. So a wrong forecast costs time, and nothing else.

The control plane: how ranks agree on what happens next, on the CPU, so that no GPU waits for it.
"""

import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import timedelta
from enum import Enum, IntEnum, IntFlag, auto
from functools import reduce
from itertools import count, takewhile
from operator import or_
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_dp.comm import messages
from lightning_dp.comm.consistency import Consistency
from lightning_dp.comm.errors import PeersLostError, RanksDisagreeError
from lightning_dp.comm.shared_memory import MOST_VALUES
from lightning_dp.comm.topology import distances, is_large
from lightning_dp.comm.transport import LocalChannel
from lightning_dp.comm.user_collectives import count_calls, count_launches

# A rank that turns away reduces these buckets early, and holds their gradients until a second round.
_MOST_REDUCTIONS = 12


@dataclass(frozen=True)
class ScheduledOp:
    key: tuple[int, ...]
    is_reduction: bool
    instead: Callable[[], object] | None = field(compare=False)
    """How to take part in it for the others' sake, without meeting. With None it is never promised."""

    def stand_in(self) -> None:
        assert self.instead is not None
        self.instead()


class _Break(Enum):
    MEETING = auto()
    USERS_COLLECTIVE = auto()
    """A rank that waits in one serves nobody, so the run before it is never promised."""


_Pass = list[ScheduledOp | _Break]


class CachedSchedule:
    def __init__(self, count_collectives: Callable[[], int]) -> None:
        """`count_collectives` tells how many there have been on the group that users have."""
        self._count_collectives = count_collectives
        self._collectives = 0
        self._promised: deque[ScheduledOp] = deque()
        self._passes: dict[str, tuple[_Pass, _Pass]] = {}
        self._current: _Pass | None = None
        self._usual: _Pass = []

    def begin(self, kind: str | None) -> None:
        """Start a pass, such as a training batch. Between passes, with None, nothing is forecast."""
        self.keep_promises()
        self.note_break()
        self._current, self._usual = None, []
        if kind is not None:
            older, last = self._passes.get(kind, ([], []))
            alike = takewhile(lambda pair: pair[0] == pair[1], zip(last, older, strict=False))
            self._current, self._usual = [], [entry for entry, _ in alike]
            self._passes[kind] = (last, self._current)

    def forget(self) -> None:
        """Without communication, for the end of a run."""
        self._promised.clear()
        self._passes.clear()
        self._current, self._usual = None, []

    def note(self, errand: ScheduledOp) -> None:
        if self._current is not None:
            if (collectives := self._count_collectives()) != self._collectives:
                self.note_break()
            self._collectives = collectives
            self._record(errand)

    def note_break(self) -> None:
        if self._current and isinstance(self._current[-1], ScheduledOp):
            is_users = self._count_collectives() != self._collectives
            self._record(_Break.USERS_COLLECTIVE if is_users else _Break.MEETING)

    def take(self, errand: ScheduledOp) -> bool:
        """Whether `errand` was promised. If so, what was promised before it is now done."""
        if errand not in self._promised:
            return False
        while (earlier := self._promised.popleft()) != errand:
            earlier.stand_in()
        return True

    def keep_promises(self) -> None:
        while self._promised:
            self._promised.popleft().stand_in()

    def forecast(self, errand: ScheduledOp) -> list[ScheduledOp]:
        """What usually follows the errand that was just noted.

        Reductions are promised only from within a backward, since `zero_grad` may come before one.
        """
        reductions = _MOST_REDUCTIONS if errand.is_reduction else 0
        run: list[ScheduledOp] = []
        for following in self._usual[len(self._current or ()) :]:
            if not isinstance(following, ScheduledOp):
                return run if following is _Break.MEETING else []
            if following.instead is None or (reductions := reductions - following.is_reduction) < 0:
                break
            run.append(following)
        return run

    def promise(self, run: Sequence[ScheduledOp]) -> None:
        self._promised.extend(run)

    def _record(self, entry: ScheduledOp | _Break) -> None:
        assert self._current is not None
        if self._usual[len(self._current) : len(self._current) + 1] != [entry]:
            self._usual = []
        self._current.append(entry)


_WAY_TO_WORK_ALONE = (
    " If this rank alone is using sharded weights, do that inside "
    "`with trainer.strategy.full_parameters():`, entered on all ranks."
)
# Outside a run no meeting is due, so a rank that asks for a service alone would wait for the whole timeout.
PATIENCE_BETWEEN_RUNS = timedelta(seconds=60)


class Op(IntEnum):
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


Handler = Callable[[list[Request]], object]


class Row(NamedTuple):
    op: int
    subject: int
    detail: int
    notices: int
    votes: int
    forecast: int
    launches: int
    plane: int
    """The number of the control plane, and so of the engine, that the request is for."""
    has_handler: int


Rows = dict[Row, Sequence[int]]
"""What was said at a meeting, and by which ranks."""


class Backlog(Protocol):
    """Collectives that wait for a meeting, so that all ranks launch them at the same point."""

    def count_ready(self) -> int: ...

    def launch_ready(self, count: int) -> None: ...


_pipes_by_group: "weakref.WeakKeyDictionary[dist.ProcessGroup, LocalChannel]" = weakref.WeakKeyDictionary()


class _Shared:
    """What the control planes of one group have in common. A process has one plane for each strategy."""

    def __init__(self, device_group: dist.ProcessGroup) -> None:
        self.numbers = count(1)
        self.planes: weakref.WeakValueDictionary[int, ControlPlane] = weakref.WeakValueDictionary()
        group = weakref.ref(device_group)
        self.schedule = CachedSchedule(lambda: count_calls(group()))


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
    _is_large = False
    _distances: Sequence[int] = ()
    unfinished: Callable[[], object] | None = None
    """Collectives that this rank still owes the others, and that go before its next meeting."""

    def __init__(self, group: dist.ProcessGroup, device_group: dist.ProcessGroup | None = None) -> None:
        """All ranks must make a group's planes in the same order."""
        self.group = group
        self.device_group = device_group or group
        """The same ranks on the devices' backend, for tensors that travel during a meeting."""
        self.rank = group.rank()
        self.world_size = group.size()
        self._is_large, self._distances = is_large(self.world_size), distances(self.world_size)
        self._handlers: dict[Op, Handler] = {}
        self.notices = 0
        """Bits that this rank wants everyone to know of. Safe to set in a signal handler."""
        self.agreed_notices = 0
        """All ranks' notices at the last meeting that every rank asked for."""
        self.patience: timedelta | None = None
        """How long to wait for a peer, if not for the group's timeout."""
        self.negotiations = 0
        """How many this rank has come to, which after a failure shows who was behind."""
        self.joint_calls = 0
        """How many meetings were for calls that all ranks must make, and that no backend counts."""
        self.log_collectives = 0
        """How many collectives reduced logged values, which a rank can serve from anywhere."""
        self.votes = 0
        self._shared = _shared_by_group.setdefault(group, _Shared(self.device_group))
        self.number = next(self._shared.numbers)
        self._shared.planes[self.number] = self
        self.schedule = self._shared.schedule
        self.consistency = Consistency()
        self.backlog: Backlog | None = None
        self.idle = False
        """Whether this rank has no batch of its own in the current step."""
        self._last_rows: Rows = {}

    def register(self, op: Op, handler: Handler, undo: ExitStack | None = None) -> None:
        """Take part in `op` through `handler` whenever another rank asks for it during a negotiation."""
        assert op <= Op.REDUCE_GRADIENTS, f"{op.name} needs every rank's own call, and so takes no handler"
        self._handlers[op] = handler
        if undo is not None:
            undo.callback(self.unregister, op)

    def unregister(self, op: Op) -> None:
        self._handlers.pop(op, None)

    def handles(self, op: int) -> bool:
        return op in self._handlers

    def switch_to(self, pipes: LocalChannel) -> None:
        """Meet through pipes from now on. Call it only after a meeting.

        So do the group's other planes, or ranks in different Trainers would miss each other.
        """
        _pipes_by_group[self.group] = pipes

    def negotiate(self, op: Op, subject: int = 0, detail: int = 0) -> list[Request]:
        """Wait until all ranks will do `op`; return the requests of those that asked for it."""
        self.schedule.note_break()
        self.joint_calls += op in (Op.BARRIER, Op.BROADCAST, Op.FULL_PARAMETERS)
        requests = self._attend(op, subject, detail)
        assert requests is not None
        return requests

    def negotiate_cached(
        self,
        op: Op,
        subject: int,
        detail: int,
        instead: Callable[[], object] | None,
        reduces: bool = False,
    ) -> list[Request]:
        """Like `negotiate`, but with no message if the ranks have promised this. See Note [Routine]."""
        errand = ScheduledOp((self.number, op, subject, detail), reduces, instead)
        self.finish_what_is_owed()
        self.schedule.note(errand)
        if self.schedule.take(errand):
            return [Request(range(self.world_size), subject, detail)]
        requests = self._attend(op, subject, detail, self.schedule.forecast(errand))
        assert requests is not None
        return requests

    def unanimous(self, vote_op: Op, condition: bool) -> bool:
        """Whether `condition` holds on all ranks. All must call it, but only those where it holds wait."""
        self.schedule.note_break()
        holds = condition and self._attend(vote_op, 0, 0) is not None
        self.votes += 1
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
        for distance in self._distances:
            if position < distance and position + distance < self.world_size:
                self.exchange({(self.rank + distance) % self.world_size: message}, [])
            elif distance <= position < 2 * distance:
                (message,) = self.exchange({}, [(self.rank - distance) % self.world_size]).values()
        return message

    def share_all(self, message: Any) -> list[Any]:
        """Every rank's message, on every rank. Call it only after a meeting."""
        known = [message]
        for distance in self._distances:
            ahead, behind = ((self.rank + step) % self.world_size for step in (distance, -distance))
            known += self.exchange({behind: known[: self.world_size - distance]}, [ahead])[ahead]
        return known[-self.rank :] + known[: -self.rank]

    @property
    def _pipes(self) -> LocalChannel | None:
        return _pipes_by_group.get(self.group) if self.world_size > 1 else None

    def _attend(
        self, op: Op, subject: int, detail: int, forecast: Sequence[ScheduledOp] = ()
    ) -> list[Request] | None:
        """The requests for `op` once it is its turn, or None if a rank has passed this milestone."""
        self.finish_what_is_owed()
        self.schedule.keep_promises()
        digest = hash(tuple(errand.key for errand in forecast))
        while True:
            progress = (self.notices, self.votes, digest, self.count_launches())
            rows = self._last_rows = self._exchange_rows(
                Row(op, subject, detail, *progress, self.number, op in self._handlers)
            )
            if forecast and len({row._replace(notices=0) for row in rows}) == 1:
                self.schedule.promise(forecast)
            passed = [row for row in rows if row.op >= Op.END_OF_DATA and _is_passed(row, rows)]
            if any(self.rank in rows[row] for row in passed):
                return None
            if passed:
                continue
            turns = {row: (row.votes, row.op, row.plane) for row in rows if row.has_handler}
            first = min(turns.values(), default=None)
            requests = _requests({row: ranks for row, ranks in rows.items() if turns.get(row) == first})
            if first is None:
                _require_unanimity(rows)
                self.agreed_notices = reduce(or_, (row.notices for row in rows))
            else:
                _require_same_launches(rows, Op(first[1]))
            if any(self.rank in request.ranks for request in requests):
                return requests
            assert first is not None
            self._serve_for(first[2], Op(first[1]), requests)

    def _serve_for(self, number: int, op: Op, requests: list[Request]) -> None:
        plane = self._shared.planes.get(number)
        if plane is None or op not in plane._handlers:
            raise RanksDisagreeError(
                f"Rank {requests[0].rank} is at {_spell(op)} for a model or a run that rank {self.rank} "
                "no longer has. Keep a sharded model on all ranks for as long as one of them uses it."
            )
        plane._handlers[op](requests)

    def _exchange_rows(self, own: Row) -> Rows:
        self.negotiations += 1
        try:
            if self._pipes is None and self._is_large and self._all_say(own):
                return {own: range(self.world_size)}
            said = self._all_gather(list(own))
        except RuntimeError as error:
            uses_shards = own.op in (Op.GATHER_WEIGHTS, Op.WRITE_WEIGHTS, Op.EDIT_WEIGHTS)
            raise PeersLostError(
                f"Rank {self.rank} lost its peers while waiting for them at {_spell(Op(own.op))}: "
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
        for distance in self._distances:
            torch.maximum(result, self._shift(result, distance), out=result)
        return result.tolist()

    def _all_gather(self, row: list[int]) -> Sequence[Sequence[int]]:
        if (pipes := self._pipes) is not None:
            return pipes.tell(row, self.patience)
        # Bruck's algorithm: log N rounds, where Gloo's ring takes N.
        rows = torch.tensor([row], dtype=torch.int64, device="cpu")
        for distance in self._distances:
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


def _is_passed(vote_op: Row, rows: Rows) -> bool:
    return any(row.plane == vote_op.plane and row.votes > vote_op.votes for row in rows)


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
        f"ranks {ranks} are at {_spell(Op(op))}" + (f" ({subject})" if subject else "")
        for (op, subject), ranks in _camps(rows, lambda row: (row.op, row.subject)).items()
    )


def _require_unanimity(rows: Rows) -> None:
    if len({(row.op, row.subject) for row in rows}) > 1:
        positions = _describe_positions(rows)
        if any(row.op == Op.WRITE_WEIGHTS for row in rows):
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


def _require_same_launches(rows: Rows, handler: Op) -> None:
    """See Note [Launch order] in `users_calls.py`."""
    if len(camps := _camps(rows, lambda row: row.launches)) > 1:
        raise RanksDisagreeError(
            f"Ranks {camps[max(camps)]} have launched a collective of your own that the others have not "
            f"reached, and all must {_spell(handler)} first. NCCL may hang on two orders. Use "
            "`self.all_gather` or `trainer.strategy.reduce`, or call `trainer.strategy.barrier()` just "
            "before the collective."
        )


def _spell(op: Op) -> str:
    return f"'{op.name.lower().replace('_', ' ')}'"
