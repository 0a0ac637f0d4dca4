"""Which rank works on which data. A *portion* is the batches of one gradient.

The rules by which gradients enter versions, for one epoch. Pure data: it needs no process group.

Note [Tickets]

Update `v` makes version `v + 1` of the model. A gradient that was computed on version `base` and enters
update `v` has the staleness `v - base`. A rank computes only with a *ticket*, which names its data and the
oldest version that it may use, and reserves a place in some update up to `base + max_staleness`. A finished
gradient takes the first place that no other ticket needs. So the bound holds and no gradient is lost: an
update whose last place is reserved waits. With backup workers nothing is reserved, and late gradients are
dropped.

Whether a rank should wait a moment for the next update, or start a gradient that is one step staler.

Ranks of equal speed finish at about the same time, so a short wait saves most of the staleness. Timing only
decides about that wait: the bound is the ledger's.

Rank 0's part: it keeps the ledger, counts votes, and notices ranks that are out of step.

No gradient passes through here. It runs on whichever thread brings a message.
"""

import math
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, Protocol

_LONGEST_RUN = 1024


class Assignment(NamedTuple):
    portion: int | None = None
    """Its place in its shard, times the world size, plus that shard's rank. None is the rank's next."""
    run: list[int] | None = None
    """If the rank leaves its own loader's order here, this portion and those that will follow."""


class Supply(Protocol):
    def take(self, rank: int) -> Assignment | None: ...

    def put_back(self, portion: int | None) -> None: ...

    def end(self, rank: int) -> None:
        """The rank's loader has ended."""

    def holders(self) -> set[int]:
        """The ranks whose data is not used up."""


class OwnData:
    """Each rank can load only its own portions, of which it has `counts[rank]`."""

    def __init__(self, counts: Sequence[float]) -> None:
        self._left = list(counts)

    def take(self, rank: int) -> Assignment | None:
        if not self._left[rank]:
            return None
        self._left[rank] -= 1
        return Assignment()

    def put_back(self, portion: int | None) -> None:
        """A loader gives a batch only once."""

    def end(self, rank: int) -> None:
        self._left[rank] = 0

    def holders(self) -> set[int]:
        return {rank for rank, left in enumerate(self._left) if left}


class SharedData:
    """A rank works through its own shard, and then takes over half of the longest remainder."""

    def __init__(self, portions: Iterable[int], world_size: int, from_the_start: bool) -> None:
        self._queues: list[deque[int]] = [deque() for _ in range(world_size + 1)]
        """One for each rank, and one for the portions that were dropped."""
        for portion in portions:
            self._queues[portion % world_size].append(portion)
        self._unannounced = set() if from_the_start else set(range(world_size))

    def take(self, rank: int) -> Assignment | None:
        own = self._queues[rank]
        if not own:
            longest = max(self._queues, key=len)
            own.extendleft([longest.pop() for _ in range(min(math.ceil(len(longest) / 2), _LONGEST_RUN))])
            self._unannounced.add(rank)
        if not own:
            return None
        run = list(own) if rank in self._unannounced else None
        self._unannounced.discard(rank)
        return Assignment(own.popleft(), run)

    def put_back(self, portion: int | None) -> None:
        assert portion is not None
        self._queues[-1].append(portion)

    def end(self, rank: int) -> None:
        """The rank goes on with the others' portions."""

    def holders(self) -> set[int]:
        return {rank for rank, queue in enumerate(self._queues) if queue}


_LEFT_BEHIND = 0.75  # a rank that has brought fewer gradients an update


@dataclass(frozen=True)
class StalenessRules:
    world_size: int
    max_staleness: int
    backup_workers: int

    @property
    def window(self) -> int:
        """The staleness that is really allowed. With none, a rank gives one gradient an update at most."""
        return 0 if self.backup_workers or self.world_size == 1 else self.max_staleness

    @property
    def quorum(self) -> int:
        return self.world_size - self.backup_workers

    @property
    def is_synchronous(self) -> bool:
        return not self.window and not self.backup_workers


class Ticket(NamedTuple):
    base: int
    portion: int | None
    run: list[int] | None


class GradientReport(NamedTuple):
    """What a rank says when it gives a ticket back."""

    base: int
    received: int
    """How many updates have reached the rank. It applies them before it starts another gradient."""
    numel: int
    """The length of its packed gradient; 0 if the loader had nothing."""
    has_more: bool
    logs: dict[str, Any]
    """By key, how a value was logged, and the value."""


class Update(NamedTuple):
    staleness: list[int]
    """Of each gradient."""
    portions: list[int]
    numel: int
    logs: dict[str, Any]
    """By key, how values were logged, and the values."""
    dropped: int
    """How many gradients came too late since the update before."""
    notices: int
    is_last: bool


class _PendingGradient(NamedTuple):
    rank: int
    portion: int | None
    report: GradientReport


class Ledger:
    def __init__(
        self, rules: StalenessRules, supply: Supply, updates: float, portions: float, limit: float = math.inf
    ) -> None:
        """The epoch spreads `portions` over `updates`, and is cut off after `limit`. All may be infinite."""
        self.notices = 0
        """Bits that go out with the next update."""
        self.tell: Callable[[int | None, str, Any], None] = lambda *_: None
        """Gets a rank, or None for all, and what it must learn."""
        self._rules, self._supply = rules, supply
        self._updates, self._portions, self._limit = updates, portions, min(updates, limit)
        self._open = 0
        self._entries: dict[int, list[_PendingGradient]] = defaultdict(list)
        self._tickets: dict[int, Ticket] = {}
        self._deadlines: Counter[int] = Counter()
        self._free = dict.fromkeys(range(rules.world_size), 0)
        """The ranks without a ticket, the longest waiting first, with the updates that each has received."""
        self._resting: list[int] = []
        self._handed_in: Counter[int] = Counter()
        self._dropped = 0
        self._is_over = False

    def hand_in(self, rank: int, report: GradientReport) -> None:
        ticket = self._tickets.pop(rank)
        self._deadlines[ticket.base + self._rules.window] -= 1
        self._handed_in[rank] += 1
        if not report.has_more:
            self._supply.end(rank)
        allowed = range(self._open, report.base + self._rules.window + 1) if report.numel else ()
        update = next(filter(self._has_place, allowed), None)
        if update is not None:
            self._entries[update].append(_PendingGradient(rank, ticket.portion, report))
        elif report.numel:
            self._supply.put_back(ticket.portion)
            self._dropped += 1
        if update is None or self._rules.window:
            self._free[rank] = report.received
        else:
            self._resting.append(rank)
        self.tell(rank, "placed", update)
        self.advance()

    def advance(self) -> None:
        """Give out tickets, and close the updates that are full, or to which nobody can add."""
        while not self._is_over:
            if self._open >= self._limit:
                self._end()
                return
            if self._room(self._open):
                self._give_tickets()
                if self._tickets:
                    return
                if not any(self._entries.values()):
                    self._end()
                    return
            self._close_update()

    def awaited(self) -> tuple[int, Iterable[int]]:
        """How many gradients the open update lacks, and the ranks that are computing one."""
        return self._room(self._open), self._tickets.keys()

    def _room(self, update: int) -> int:
        if update >= self._limit or self._is_over:
            return 0
        size = self._rules.quorum
        if self._portions < math.inf:
            each, rest = divmod(int(self._portions), int(self._updates))
            size = min(size, each + (update < rest))
        return size - len(self._entries.get(update, ()))

    def _has_place(self, update: int) -> bool:
        return self._room(update) > 0 and (not self._rules.window or self._can_spare(update))

    def _can_spare(self, deadline: int) -> bool:
        """Whether every ticket keeps a place in time, if one more place is taken up to `deadline`."""
        spare, later = 0, len(self._tickets)
        for update in count(self._open):
            spare += self._room(update) - self._deadlines[update]
            later -= self._deadlines[update]
            if spare > later or update >= self._limit or (update >= deadline and spare < 1):
                break
        return spare > later

    def _give_tickets(self) -> None:
        window = self._rules.window
        for rank, received in list(self._free.items()):
            # One update may be on its way while a rank computes. More would only add staleness.
            bases = range(max(self._open - 1, received), self._open + 1)
            base = next((b for b in bases if self._can_spare(b + window)), None) if window else self._open
            if base is not None and (assignment := self._supply.take(rank)) is not None:
                del self._free[rank]
                self._tickets[rank] = Ticket(base, *assignment)
                self._deadlines[base + window] += 1
                self.tell(rank, "ticket", self._tickets[rank])

    def _close_update(self) -> None:
        entries = self._entries.pop(self._open, [])
        logs: dict[str, Any] = {}
        for entry in entries:
            for key, (how, value) in entry.report.logs.items():
                logs.setdefault(key, (how, []))[1].append(value)
        update = Update(
            staleness=[self._open - entry.report.base for entry in entries],
            portions=[entry.portion for entry in entries if entry.portion is not None],
            numel=max((entry.report.numel for entry in entries), default=0),
            logs=logs,
            dropped=self._dropped,
            notices=self.notices,
            is_last=self._is_out_of_data(),
        )
        self.tell(None, "update", update)
        self._deadlines = +self._deadlines
        self._open += 1
        self._free |= dict.fromkeys(self._resting, self._open)
        self._resting, self._dropped, self.notices = [], 0, 0
        if update.is_last:
            self._end()

    def _is_out_of_data(self) -> bool:
        """An epoch of unknown length does not wait for the data of ranks that it has left behind."""
        holders = self._supply.holders() | self._tickets.keys()
        if self._updates == math.inf and len(holders) <= self._rules.backup_workers:
            holders = {rank for rank in holders if self._handed_in[rank] >= _LEFT_BEHIND * self._open}
        return not holders and not any(self._entries.values())

    def _end(self) -> None:
        self._is_over = True
        self.tell(None, "end", None)


_SHARE = 0.15  # of its time in gradients, that a rank may spend on such waits


class Forecast:
    """The sequencer's: each rank is expected to take as long as it did last time."""

    def __init__(self) -> None:
        self._last: dict[int, float] = {}
        self._periods: dict[int, float] = {}

    def note_gradient(self, rank: int) -> None:
        now = time.perf_counter()
        if rank in self._last:
            self._periods[rank] = now - self._last[rank]
        self._last[rank] = now

    def seconds_until(self, count: int, ranks: Iterable[int]) -> float:
        """Until `count` of `ranks` have brought a gradient. Those that are long overdue do not count."""
        now = time.perf_counter()
        times = (
            (self._last[r] + self._periods[r] - now, self._periods[r]) for r in ranks if r in self._periods
        )
        waits = sorted(max(wait, 0.0) for wait, period in times if wait > -period / 2)
        return waits[count - 1] if 0 < count <= len(waits) else math.inf


class Allowance:
    """A rank's: it earns time by computing gradients, and can save that of two."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.until_closed = math.inf
        """The forecast for the update that was open when this rank last handed in."""
        self._reduction = self._started = 0.0

    def start_gradient(self) -> None:
        self._started = time.perf_counter()

    def end_gradient(self) -> None:
        earned = _SHARE * (time.perf_counter() - self._started)
        self.seconds = min(self.seconds + earned, 2 * earned)

    def note_reduction(self, seconds: float) -> None:
        self._reduction += (seconds - self._reduction) / 4

    def covers(self, is_closed: bool) -> bool:
        """Whether it is likely to last until the update arrives."""
        return self._reduction + (0 if is_closed else self.until_closed) < self.seconds


Events = list[tuple[str, Any]]


class Position(NamedTuple):
    """Where a rank is in the part of the loop that all ranks run alike, and what it wants them to know."""

    votes: int
    negotiations: int
    notices: int


class _Seen(NamedTuple):
    place: float
    """In milestones. A rank that votes at one is half way past it."""
    negotiations: int
    rank: int
    doing: str = ""


class Sequencer:
    def __init__(self, ledger: Ledger, senders: Sequence[Callable[[Events], None]]) -> None:
        self._ledger, self._senders = ledger, senders
        self._lock = threading.Lock()
        self._outboxes: list[Events] = [[] for _ in senders]
        self._front = _Seen(-1, 0, 0)
        self._negotiated_control: _Seen | None = None
        self._votes: dict[int, float] = {}
        self._gone: set[int] = set()
        self._forecast = Forecast()
        ledger.tell = self._tell

    def start(self) -> None:
        with self._lock:
            self._ledger.advance()
            self._tell(None, "started", None)
            self._send()

    def handle(self, rank: int, kind: str, position: Sequence[int], content: Any) -> None:
        with self._lock:
            if kind == "leave":
                self._gone.add(rank)
                if len(self._gone) == len(self._senders):
                    self._tell(None, "closed", None)
            elif not self._gone:
                self._serve(rank, kind, Position(*position), content)
            self._send()

    def _serve(self, rank: int, kind: str, position: Position, content: Any) -> None:
        self._ledger.notices |= position.notices
        seen = _Seen(position.votes + (kind == "vote") / 2, position.negotiations, rank)
        if seen.place > self._front.place:
            self._front = seen
        if kind == "gradient":
            self._ledger.hand_in(rank, GradientReport(*content))
            self._forecast.note_gradient(rank)
            self._tell(rank, "forecast", self._forecast.seconds_until(*self._ledger.awaited()))
        elif kind == "vote":
            self._votes[rank] = seen.place
        elif kind == "meeting":
            self._negotiated_control = seen._replace(doing=content)
        self._count_votes()
        self._check_meeting()

    def _count_votes(self) -> None:
        """A vote is lost once a rank has gone past it. See Note [Milestones]."""
        lost = [rank for rank, place in self._votes.items() if place < self._front.place]
        if lost or len(self._votes) == len(self._senders):
            for rank in lost or list(self._votes):
                del self._votes[rank]
                self._tell(rank, "outcome", not lost)

    def _check_meeting(self) -> None:
        meeting, front = self._negotiated_control, self._front
        if meeting is not None and front.place > meeting.place and front.negotiations <= meeting.negotiations:
            self._negotiated_control = None
            self._tell(
                None,
                "disagreement",
                f"The ranks are out of step: rank {meeting.rank} waits at '{meeting.doing}', and rank "
                f"{front.rank} has trained on. Every rank must leave an epoch at the same step, and make the "
                "same calls to `save_checkpoint`, `all_gather` and a metric's `compute`.",
            )

    def _tell(self, rank: int | None, kind: str, content: Any) -> None:
        for outbox in self._outboxes if rank is None else [self._outboxes[rank]]:
            outbox.append((kind, content))

    def _send(self) -> None:
        """One message to a rank, so that its next ticket is there no later than an update."""
        for rank in reversed(range(len(self._senders))):  # this process's own may take a while
            if events := self._outboxes[rank]:
                self._outboxes[rank] = []
                self._senders[rank](events)
