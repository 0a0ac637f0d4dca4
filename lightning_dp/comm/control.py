"""The control plane: how ranks agree on what happens next. It runs on the CPU, so no GPU waits for it.

Note [Negotiation]

Before ranks communicate they *negotiate*: each sends a `Row` with the op that it is about to run. If all name
the same op, they go ahead. Some ops, such as a gather or a backward's reductions, need all ranks even if only
one rank's code has asked. These have a *handler*, which the other ranks run before they negotiate again. Any
other disagreement is an error that names the ranks. So all ranks issue the same collectives in the same
order, whatever their own code did.

Note [Votes]

Some decisions need a rare condition to hold on every rank, such as the end of the data. All ranks count these
votes, but only a rank on which the condition holds stops to negotiate. The vote is won once all ranks ask,
and lost once a negotiation shows that a rank has gone past it. An ordinary step thus pays nothing. The count
also tells which ranks are behind, and their ops are handled first.

Note [Cached schedule]

Each rank records the gathers and reductions of its last two passes of a kind, such as training batches. To a
negotiation it brings a digest of its *prediction*: the ops that came next in both passes. If all digests are
equal, the ranks have *agreed* on those ops and run them without negotiating. A rank whose code then takes
another path first takes part in the agreed ops, as a handler would, and only then negotiates. So a wrong
prediction costs time, and nothing else.
"""

import secrets
import select
import socket
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from enum import Enum, IntEnum, IntFlag, auto
from functools import reduce
from itertools import count, takewhile
from operator import or_
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from lightning_dp.comm import messages, sockets
from lightning_dp.comm.consistency import Consistency
from lightning_dp.comm.errors import PeersLostError, RanksDisagreeError
from lightning_dp.comm.streams import Job
from lightning_dp.comm.topology import distances, is_large
from lightning_dp.comm.user_collectives import count_calls, count_launches

# A rank that leaves the schedule reduces the agreed buckets early, and holds their gradients for a new pass.
_MAX_AGREED_REDUCTIONS = 12
_FULL_PARAMETERS_HINT = (
    " If this rank alone is using sharded weights, do that inside "
    "`with trainer.strategy.full_parameters():`, entered on all ranks."
)
# Outside a run no negotiation is due, so a rank that asks for an op alone would wait for the whole timeout.
TIMEOUT_BETWEEN_RUNS = timedelta(seconds=60)
_shared_by_group: "weakref.WeakKeyDictionary[dist.ProcessGroup, _GroupState]" = weakref.WeakKeyDictionary()


class Op(IntEnum):
    """What a rank is about to do with the others.

    The order matters. Ops up to `REDUCE_GRADIENTS` may have handlers, of which the lowest runs first. Ops
    from `END_OF_DATA` on are votes. Add any other op between those two.
    """

    BORROW_BATCH = auto()
    CATCH_UP = auto()
    SHARE_WEIGHTS = auto()
    GATHER_QUANTISED = auto()
    GATHER_WEIGHTS = auto()
    WRITE_WEIGHTS = auto()
    REDUCE_LOGS = auto()
    SYNC_BATCH_NORM = auto()
    READ_GRADIENTS = auto()
    READ_OPTIMIZER_STATE = auto()
    WRITE_OUTSIDE_FORWARD = auto()
    SHARD_PARAMETER = auto()
    WRITE_QUANTISED = auto()
    CHANGE_LAYOUT = auto()
    BACKWARD = auto()
    REDUCE_GRADIENTS = auto()
    WEIGHT_LOSSES = auto()
    USE_GRADIENTS = auto()
    OPTIMIZER_STEP = auto()
    SYNC_BUFFERS = auto()
    SAVE_CHECKPOINT = auto()
    BARRIER = auto()
    BROADCAST = auto()
    REDUCE = auto()
    ALL_GATHER = auto()
    COMPUTE_METRIC = auto()
    END_OF_EPOCH = auto()
    SET_UP = auto()
    LOAD_CHECKPOINT = auto()
    END_OF_VALIDATION = auto()
    CALL_TO_TORCH_DISTRIBUTED = auto()
    FULL_PARAMETERS = auto()
    END_OF_RUN = auto()
    # The rest are votes. See Note [Votes].
    END_OF_DATA = auto()
    EMPTY_BATCH = auto()
    LAST_BATCH = auto()
    STEP_THAT_COMMUNICATES = auto()
    STEP_WITHOUT_LOSS = auto()
    TIMED_VALIDATION = auto()
    EARLY_STOP = auto()


class Notice(IntFlag):
    """News that one rank may get at any time, and on which all ranks must act together."""

    TERMINATE = auto()
    REQUEUE = auto()
    STOP_EARLY = auto()


class Request(NamedTuple):
    """An op's arguments, and the ranks that asked with them. There are seldom many distinct requests."""

    ranks: Sequence[int]
    subject: int  # what the op is for, such as an optimizer; only ops with a handler may differ in it
    detail: int  # any value of the rank's own

    @property
    def rank(self) -> int:
        """The lowest of the ranks. Lists of requests are sorted by it."""
        return self.ranks[0]


Handler = Callable[[list[Request]], object]


class Row(NamedTuple):
    """The integers that one rank sends to all the others in a negotiation."""

    op: int
    subject: int
    detail: int
    notices: int
    votes: int
    prediction: int
    launches: int
    plane: int
    """The number of the control plane, and so of the engine, that the op is for."""
    has_handler: int


Rows = dict[Row, Sequence[int]]
"""The distinct rows of a negotiation, each with the ranks that sent it."""


class HeldReductions(Protocol):
    """Collectives that are held back until a negotiation, so that all ranks launch them at one point."""

    def count_ready(self) -> int: ...

    def launch_ready(self, count: int) -> None: ...


class ControlPlane:
    """Keeps the collectives of all ranks in one order. See Note [Negotiation].

    Each strategy has one. The engine, the loop and the checkpointer call `negotiate` before they communicate.
    `maximum`, `first_rank`, `exchange`, `share` and `share_all` are plain collectives that run no handlers,
    so ranks may call them only after a negotiation has brought them all to the same place.
    """

    number = 0
    _is_large = False
    _distances: Sequence[int] = ()
    deferred: Job | None = None
    """Runs the collectives that this rank has put off. It is called before the next negotiation."""

    def __init__(self, group: dist.ProcessGroup, device_group: dist.ProcessGroup | None = None) -> None:
        """All ranks must create the planes of a group in the same order."""
        self.group = group
        self.device_group = device_group or group
        """The same ranks on the devices' backend, for tensors that travel right after a negotiation."""
        self.rank = group.rank()
        self.world_size = group.size()
        self._is_large, self._distances = is_large(self.world_size), distances(self.world_size)
        self._handlers: dict[Op, Handler] = {}
        self.notices = 0
        """The `Notice` bits that this rank wants all ranks to know. A signal handler may set them."""
        self.agreed_notices = 0
        """The union of all ranks' notices at the last negotiation in which all asked for the same op."""
        self.patience: timedelta | None = None
        """How long to wait for a peer. None stands for the group's timeout."""
        self.negotiations = 0
        """How many negotiations this rank has entered. After a failure it shows who was behind."""
        self.joint_calls = 0
        """How many negotiations were for a barrier, a broadcast or `full_parameters`."""
        self.log_collectives = 0
        """How many collectives reduced logged values. A rank can join those from any negotiation."""
        self.votes = 0
        self._shared = _shared_by_group.setdefault(group, _GroupState(self.device_group))
        self.number = next(self._shared.numbers)
        self._shared.planes[self.number] = self
        self.schedule = self._shared.schedule
        self.consistency = Consistency()
        self.held_reductions: HeldReductions | None = None
        self.idle = False
        """Whether this rank has no batch of its own in the current step."""
        self._last_rows: Rows = {}

    def register(self, op: Op, handler: Handler, undo: ExitStack | None = None) -> None:
        """Take part in `op` through `handler` whenever another rank asks for it.

        Any negotiation may run any of these handlers. `diloco/groups.py` forwards them all within a replica.

        BORROW_BATCH, CATCH_UP                        loop/uneven.py
        SHARE_WEIGHTS                                 engine/zero3/units.py
        WRITE_WEIGHTS, WRITE_OUTSIDE_FORWARD          engine/zero3/edits.py
        GATHER_QUANTISED                              engine/quantised/blocks.py
        GATHER_WEIGHTS                                engine/zero3/units.py, fsdp2/collectives.py
        REDUCE_LOGS                                   loop/metrics.py
        SYNC_BATCH_NORM                               loop/batchnorm.py
        READ_GRADIENTS                                engine/interop/gradient_access.py
        READ_OPTIMIZER_STATE                          engine/optimizer_state.py
        SHARD_PARAMETER                               engine/zero3/init.py
        CHANGE_LAYOUT                                 engine/engine.py
        BACKWARD                                      engine/reducer.py
        REDUCE_GRADIENTS                              fsdp2/collectives.py
        """
        assert op <= Op.REDUCE_GRADIENTS, f"{op.name} needs every rank's own call, and so takes no handler"
        self._handlers[op] = handler
        if undo is not None:
            undo.callback(self.unregister, op)

    def unregister(self, op: Op) -> None:
        self._handlers.pop(op, None)

    def handles(self, op: int) -> bool:
        return op in self._handlers

    def connect_directly(self, host: str | None) -> None:
        """Negotiate through sockets of our own, which are faster. If any rank cannot, all stay with Gloo.

        `host` is the address to listen on, or None for Gloo's. Call it only after a negotiation. The group's
        other planes switch too, or ranks in different Trainers would miss each other.
        """
        if self.world_size == 1 or self._shared.has_tried_sockets or not hasattr(select, "poll"):
            return
        self._shared.has_tried_sockets = True
        token = secrets.token_hex(16)
        outgoing: dict[int, socket.socket] = {}
        incoming: dict[int, socket.socket] = {}
        with ExitStack() as listening, ExitStack() as on_failure:
            address = None
            with suppress(OSError):
                listener = listening.enter_context(sockets.listen_like_gloo(host))
                address = (*listener.getsockname()[:2], token)
            for distance in self._distances:
                ahead, behind = ((self.rank + step) % self.world_size for step in (distance, -distance))
                if theirs := self.exchange({ahead: address}, [behind])[behind]:
                    with suppress(OSError):
                        outgoing[distance] = on_failure.enter_context(sockets.dial(theirs, distance))
            if self.first_rank(len(outgoing) < len(self._distances)) is not None:
                return
            with suppress(OSError):
                incoming = sockets.accept(listener, token, len(self._distances))
            if self.first_rank(not incoming) is None:
                on_failure.pop_all()
                self._shared.sockets = sockets.NeighbourSockets(self.group, outgoing, incoming)

    def negotiate(self, op: Op, subject: int = 0, detail: int = 0) -> list[Request]:
        """Wait until all ranks will run `op`, and return the requests of the ranks that asked for it."""
        self.schedule.note_break()
        self.joint_calls += op in (Op.BARRIER, Op.BROADCAST, Op.FULL_PARAMETERS)
        requests = self._negotiation_loop(op, subject, detail)
        assert requests is not None
        return requests

    def negotiate_cached(
        self, op: Op, subject: int, detail: int, take_part: Job | None, reduces: bool = False
    ) -> list[Request]:
        """Like `negotiate`, but with no message if the op is already agreed. See Note [Cached schedule]."""
        scheduled = ScheduledOp((self.number, op, subject, detail), reduces, take_part)
        self.finish_deferred()
        self.schedule.note(scheduled)
        if self.schedule.take(scheduled):
            return [Request(range(self.world_size), subject, detail)]
        requests = self._negotiation_loop(op, subject, detail, self.schedule.predict(scheduled))
        assert requests is not None
        return requests

    def unanimous(self, vote_op: Op, condition: bool) -> bool:
        """Vote on whether `condition` holds on all ranks. Only ranks where it holds wait: Note [Votes]."""
        self.schedule.note_break()
        holds = condition and self._negotiation_loop(vote_op, 0, 0) is not None
        self.votes += 1
        return holds

    def finish_deferred(self) -> None:
        if self.deferred is not None:
            finish, self.deferred = self.deferred, None
            finish()

    def is_from_all(self, requests: Sequence[Request]) -> bool:
        return sum(len(request.ranks) for request in requests) == self.world_size

    def describe_positions(self) -> str:
        """Say which op each rank was at in the last negotiation, for an error message."""
        return _describe_positions(self._last_rows)

    def count_launches(self) -> int:
        """Count the device group's collectives, if their order matters. See Note [Launch order]."""
        return count_launches(self.device_group)

    def maximum(self, values: Sequence[int]) -> list[int]:
        """Return the element-wise maximum over the ranks."""
        result = list(map(int, values))
        for distance in self._distances:
            result = list(map(max, result, self._shift(result, distance)))
        return result

    def first_rank(self, condition: bool) -> int | None:
        """Return the lowest rank on which `condition` holds, or None."""
        (from_end,) = self.maximum([self.world_size - self.rank if condition else 0])
        return self.world_size - from_end if from_end else None

    def exchange(
        self, outgoing: Mapping[int, Any], sources: Sequence[int], device: torch.device | None = None
    ) -> dict[int, Any]:
        """Send plain data and tensors to some ranks, and receive from `sources`."""
        return messages.exchange(self.group, outgoing, sources, device or torch.device("cpu"))

    def share(self, message: Any, source: int = 0) -> Any:
        """Broadcast the message of rank `source`."""
        position = (self.rank - source) % self.world_size
        for distance in self._distances:
            if position < distance and position + distance < self.world_size:
                self.exchange({(self.rank + distance) % self.world_size: message}, [])
            elif distance <= position < 2 * distance:
                (message,) = self.exchange({}, [(self.rank - distance) % self.world_size]).values()
        return message

    def share_all(self, message: Any) -> list[Any]:
        """All-gather the ranks' messages, in the order of the ranks."""
        known = [message]
        for distance in self._distances:
            ahead, behind = ((self.rank + step) % self.world_size for step in (distance, -distance))
            known += self.exchange({behind: known[: self.world_size - distance]}, [ahead])[ahead]
        return known[-self.rank :] + known[: -self.rank]

    def _negotiation_loop(
        self, op: Op, subject: int, detail: int, prediction: Sequence["ScheduledOp"] = ()
    ) -> list[Request] | None:
        """Run handlers until it is the turn of `op`, and return its requests. None means a lost vote."""
        self.finish_deferred()
        self.schedule.finish_agreed_ops()
        digest = hash(tuple(scheduled.key for scheduled in prediction))
        while True:
            progress = (self.notices, self.votes, digest, self.count_launches())
            rows = self._last_rows = self._exchange_rows(
                Row(op, subject, detail, *progress, self.number, op in self._handlers)
            )
            if prediction and len({row._replace(notices=0) for row in rows}) == 1:
                self.schedule.agree_on(prediction)
            lost = [row for row in rows if row.op >= Op.END_OF_DATA and _is_lost(row, rows)]
            if any(self.rank in rows[row] for row in lost):
                return None
            if lost:
                continue
            priorities = {row: (row.votes, row.op, row.plane) for row in rows if row.has_handler}
            first = min(priorities.values(), default=None)
            requests = _requests({row: ranks for row, ranks in rows.items() if priorities.get(row) == first})
            if first is None:
                _require_unanimity(rows)
                self.agreed_notices = reduce(or_, (row.notices for row in rows))
            else:
                _require_same_launches(rows, Op(first[1]))
            if any(self.rank in request.ranks for request in requests):
                return requests
            assert first is not None
            self._dispatch_to_plane(first[2], Op(first[1]), requests)

    def _dispatch_to_plane(self, number: int, op: Op, requests: list[Request]) -> None:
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
            if self._is_large and self._all_rows_equal(own):
                return {own: range(self.world_size)}
            gathered = self._all_gather(list(own))
        except RuntimeError as error:
            uses_shards = own.op in (Op.GATHER_WEIGHTS, Op.WRITE_WEIGHTS, Op.WRITE_OUTSIDE_FORWARD)
            raise PeersLostError(
                f"Rank {self.rank} lost its peers while waiting for them at {_spell(Op(own.op))}: "
                "another rank failed, left early, or is in a collective that this rank is not in."
                + (_FULL_PARAMETERS_HINT if uses_shards else "")
            ) from error
        ranks: dict[tuple[int, ...], list[int]] = {}
        for rank, row in enumerate(gathered):
            ranks.setdefault(tuple(row), []).append(rank)
        return {Row(*row): senders for row, senders in ranks.items()}

    def _all_rows_equal(self, own: Row) -> bool:
        """Test the usual case with messages of a fixed size: each field's maximum equals its minimum."""
        extremes = [*own, *(~value for value in own)]
        highest = self.maximum(extremes)
        return highest[: len(own)] == [~value for value in highest[len(own) :]]

    def _all_gather(self, row: list[int]) -> list[list[int]]:
        # Bruck's algorithm takes log N steps, where Gloo's ring takes N.
        width, known = len(row), row
        for distance in self._distances:
            known = known + self._shift(known[: (self.world_size - distance) * width], distance)
        rows = [known[start : start + width] for start in range(0, len(known), width)]
        return rows[-self.rank :] + rows[: -self.rank]

    def _shift(self, values: list[int], distance: int) -> list[int]:
        """Return the `values` of the rank that is `distance` ahead."""
        if self._shared.sockets is not None:
            return self._shared.sockets.shift(values, distance, self.patience)
        sent = torch.tensor(values, dtype=torch.int64, device="cpu")
        received = torch.empty_like(sent)
        works = (
            self.group.recv([received], (self.rank + distance) % self.world_size, 1),
            self.group.send([sent], (self.rank - distance) % self.world_size, 1),
        )
        for work in works:
            work.wait(self.patience or timedelta(0))
        return received.tolist()


class _GroupState:
    """What the control planes of one group share. A process has one plane for each strategy."""

    def __init__(self, device_group: dist.ProcessGroup) -> None:
        self.numbers = count(1)
        self.sockets: sockets.NeighbourSockets | None = None
        self.has_tried_sockets = False
        self.planes: weakref.WeakValueDictionary[int, ControlPlane] = weakref.WeakValueDictionary()
        group = weakref.ref(device_group)
        self.schedule = CachedSchedule(lambda: count_calls(group()))


@dataclass(frozen=True)
class ScheduledOp:
    """A gather or a reduction, as the cached schedule records it."""

    key: tuple[int, ...]
    is_reduction: bool
    take_part: Job | None = field(compare=False)
    """Joins the op for the other ranks' sake, without negotiating. With None, the op is never agreed."""

    def run_for_others(self) -> None:
        assert self.take_part is not None
        self.take_part()


class _ScheduleBreak(Enum):
    """Something else that came between two scheduled ops, and so ends a prediction."""

    NEGOTIATION = auto()
    USERS_COLLECTIVE = auto()
    """A rank that waits in one runs no handlers, so the ops just before it are never agreed."""


_Pass = list[ScheduledOp | _ScheduleBreak]


class CachedSchedule:
    """Lets ranks agree on several gathers and reductions at one negotiation. See Note [Cached schedule]."""

    def __init__(self, count_collectives: Callable[[], int]) -> None:
        """`count_collectives` returns how many collectives have run on the users' process group."""
        self._count_collectives = count_collectives
        self._collectives = 0
        self._agreed: deque[ScheduledOp] = deque()
        self._passes: dict[str, tuple[_Pass, _Pass]] = {}
        self._current: _Pass | None = None
        self._expected: _Pass = []

    def begin(self, kind: str | None) -> None:
        """Start a pass, such as a training batch. None means between passes, where nothing is predicted."""
        self.finish_agreed_ops()
        self.note_break()
        self._current, self._expected = None, []
        if kind is not None:
            older, last = self._passes.get(kind, ([], []))
            common = takewhile(lambda pair: pair[0] == pair[1], zip(last, older, strict=False))
            self._current, self._expected = [], [entry for entry, _ in common]
            self._passes[kind] = (last, self._current)

    def forget(self) -> None:
        """Drop the schedule without communicating, at the end of a run."""
        self._agreed.clear()
        self._passes.clear()
        self._current, self._expected = None, []

    def note(self, scheduled: ScheduledOp) -> None:
        if self._current is not None:
            if (collectives := self._count_collectives()) != self._collectives:
                self.note_break()
            self._collectives = collectives
            self._record(scheduled)

    def note_break(self) -> None:
        if self._current and isinstance(self._current[-1], ScheduledOp):
            is_users = self._count_collectives() != self._collectives
            self._record(_ScheduleBreak.USERS_COLLECTIVE if is_users else _ScheduleBreak.NEGOTIATION)

    def take(self, scheduled: ScheduledOp) -> bool:
        """Return whether the op is agreed. If it is, first take part in the agreed ops before it."""
        if scheduled not in self._agreed:
            return False
        while (earlier := self._agreed.popleft()) != scheduled:
            earlier.run_for_others()
        return True

    def finish_agreed_ops(self) -> None:
        while self._agreed:
            self._agreed.popleft().run_for_others()

    def predict(self, scheduled: ScheduledOp) -> list[ScheduledOp]:
        """Return the ops that usually follow the one that was just noted.

        Reductions are predicted only from within a backward, since `zero_grad` may come before a backward.
        """
        reductions = _MAX_AGREED_REDUCTIONS if scheduled.is_reduction else 0
        ops: list[ScheduledOp] = []
        for following in self._expected[len(self._current or ()) :]:
            if not isinstance(following, ScheduledOp):
                return ops if following is _ScheduleBreak.NEGOTIATION else []
            if following.take_part is None or (reductions := reductions - following.is_reduction) < 0:
                break
            ops.append(following)
        return ops

    def agree_on(self, ops: Sequence[ScheduledOp]) -> None:
        self._agreed.extend(ops)

    def _record(self, entry: ScheduledOp | _ScheduleBreak) -> None:
        assert self._current is not None
        if self._expected[len(self._current) : len(self._current) + 1] != [entry]:
            self._expected = []
        self._current.append(entry)


def _is_lost(vote: Row, rows: Rows) -> bool:
    return any(row.plane == vote.plane and row.votes > vote.votes for row in rows)


def _requests(rows: Rows) -> list[Request]:
    grouped = _ranks_by(rows, lambda row: (row.subject, row.detail))
    return [Request(ranks, *asked) for asked, ranks in grouped.items()]


def _ranks_by(rows: Rows, key: Callable[[Row], Any]) -> dict[Any, Sequence[int]]:
    grouped: dict[Any, Sequence[int]] = {}
    for row, ranks in rows.items():
        grouped[key(row)] = sorted([*grouped[key(row)], *ranks]) if key(row) in grouped else ranks
    return grouped


def _describe_positions(rows: Rows) -> str:
    return "; ".join(
        f"ranks {ranks} are at {_spell(Op(op))}" + (f" ({subject})" if subject else "")
        for (op, subject), ranks in _ranks_by(rows, lambda row: (row.op, row.subject)).items()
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


def _require_same_launches(rows: Rows, op: Op) -> None:
    """See Note [Launch order] in `user_collectives.py`."""
    if len(grouped := _ranks_by(rows, lambda row: row.launches)) > 1:
        raise RanksDisagreeError(
            f"Ranks {grouped[max(grouped)]} have launched a collective of your own that the others have not "
            f"reached, and all must {_spell(op)} first. NCCL may hang on two orders. Use "
            "`self.all_gather` or `trainer.strategy.reduce`, or call `trainer.strategy.barrier()` just "
            "before the collective."
        )


def _spell(op: Op) -> str:
    return f"'{op.name.lower().replace('_', ' ')}'"
