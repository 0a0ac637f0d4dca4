"""Rank 0's part of asynchronous training: it decides which gradients enter which update, and sees none.

Note [Tickets]

Update `v` makes version `v + 1` of the model. A gradient that was computed on version `base` and enters
update `v` has the staleness `v - base`. A rank computes only with a *ticket*, which names its *portion* (the
batches of one gradient) and the oldest version that it may use, and reserves a place in some update up to
`base + max_staleness`. A finished gradient takes the first place that no other ticket needs. So the bound
holds and no gradient is lost: an update whose last place is reserved waits. With backup workers nothing is
reserved, and late gradients are dropped.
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
_LEFT_BEHIND = 0.75  # A rank that has submitted fewer gradients per update than this is left behind.
_WAIT_SHARE = 0.15  # A rank may spend this share of its compute time waiting for the next update.
Events = list[tuple[str, Any]]


class Assignment(NamedTuple):
    """The data of a rank's next gradient."""

    portion: int | None = None
    """Its index in its shard, times the world size, plus the shard's rank. None means the rank's next."""
    run: list[int] | None = None
    """If the rank leaves its own loader's order here, this lists the portion and those that will follow."""


@dataclass(frozen=True)
class StalenessRules:
    """The user's settings for staleness, and what follows from them."""

    world_size: int
    max_staleness: int
    backup_workers: int

    @property
    def window(self) -> int:
        """The staleness that is really allowed. With 0, a rank gives at most one gradient to an update."""
        return 0 if self.backup_workers or self.world_size == 1 else self.max_staleness

    @property
    def quorum(self) -> int:
        return self.world_size - self.backup_workers

    @property
    def is_synchronous(self) -> bool:
        return not self.window and not self.backup_workers


class Ticket(NamedTuple):
    """A rank's permission to compute one gradient. See Note [Tickets]."""

    base: int
    portion: int | None
    run: list[int] | None


class GradientReport(NamedTuple):
    """What a rank sends to the sequencer when it has finished the gradient of a ticket."""

    base: int
    received: int
    """How many updates have reached the rank. It applies them before it starts another gradient."""
    numel: int
    """The length of its packed gradient; 0 if the loader had nothing."""
    has_more: bool
    logs: dict[str, Any]
    """For each logged key, how it was logged and its value."""


class Update(NamedTuple):
    """What all ranks learn when an update closes, so that they can reduce and apply its gradients."""

    staleness: list[int]
    """The staleness of each gradient."""
    portions: list[int]
    numel: int
    logs: dict[str, Any]
    """For each logged key, how it was logged and the values of the update's gradients."""
    dropped: int
    """How many gradients came too late since the update before."""
    notices: int
    is_last: bool


class _PendingGradient(NamedTuple):
    rank: int
    portion: int | None
    report: GradientReport


class Position(NamedTuple):
    """How far a rank is in the part of the loop that all ranks share, and its `Notice` bits."""

    votes: int
    negotiations: int
    notices: int


class _Progress(NamedTuple):
    place: float
    """The number of votes that the rank has passed. One at which it waits counts as a half."""
    negotiations: int
    rank: int
    doing: str = ""


class Sequencer:
    """Keeps the ledger, counts votes, and notices ranks that are out of step.

    It lives on rank 0 for one epoch, and runs on whichever thread brings a message to `handle`.
    """

    def __init__(self, ledger: "Ledger", senders: Sequence[Callable[[Events], None]]) -> None:
        self._ledger, self._senders = ledger, senders
        self._lock = threading.Lock()
        self._outboxes: list[Events] = [[] for _ in senders]
        self._furthest = _Progress(-1, 0, 0)
        self._negotiating: _Progress | None = None
        self._votes: dict[int, float] = {}
        self._gone: set[int] = set()
        self._estimator = ArrivalEstimator()
        ledger.notify = self._post

    def start(self) -> None:
        with self._lock:
            self._ledger.advance()
            self._post(None, "started", None)
            self._send()

    def handle(self, rank: int, kind: str, position: Sequence[int], content: Any) -> None:
        with self._lock:
            if kind == "leave":
                self._gone.add(rank)
                if len(self._gone) == len(self._senders):
                    self._post(None, "closed", None)
            elif not self._gone:
                self._process(rank, kind, Position(*position), content)
            self._send()

    def _process(self, rank: int, kind: str, position: Position, content: Any) -> None:
        self._ledger.notices |= position.notices
        seen = _Progress(position.votes + (kind == "vote") / 2, position.negotiations, rank)
        if seen.place > self._furthest.place:
            self._furthest = seen
        if kind == "gradient":
            self._ledger.submit(rank, GradientReport(*content))
            self._estimator.note_gradient(rank)
            self._post(rank, "estimate", self._estimator.seconds_until(*self._ledger.awaited()))
        elif kind == "vote":
            self._votes[rank] = seen.place
        elif kind == "negotiation":
            self._negotiating = seen._replace(doing=content)
        self._count_votes()
        self._check_in_step()

    def _count_votes(self) -> None:
        """A vote is lost once a rank has gone past it. See Note [Votes]."""
        lost = [rank for rank, place in self._votes.items() if place < self._furthest.place]
        if lost or len(self._votes) == len(self._senders):
            for rank in lost or list(self._votes):
                del self._votes[rank]
                self._post(rank, "outcome", not lost)

    def _check_in_step(self) -> None:
        waiting, ahead = self._negotiating, self._furthest
        if waiting is not None and ahead.place > waiting.place and ahead.negotiations <= waiting.negotiations:
            self._negotiating = None
            self._post(
                None,
                "disagreement",
                f"The ranks are out of step: rank {waiting.rank} waits at '{waiting.doing}', and rank "
                f"{ahead.rank} has trained on. Every rank must leave an epoch at the same step, and make the "
                "same calls to `save_checkpoint`, `all_gather` and a metric's `compute`.",
            )

    def _post(self, rank: int | None, kind: str, content: Any) -> None:
        for outbox in self._outboxes if rank is None else [self._outboxes[rank]]:
            outbox.append((kind, content))

    def _send(self) -> None:
        """Send a rank all its events in one message, so that its ticket arrives no later than an update."""
        for rank in reversed(range(len(self._senders))):  # Rank 0 goes last, since its sender may be slow.
            if events := self._outboxes[rank]:
                self._outboxes[rank] = []
                self._senders[rank](events)


class Ledger:
    """Issues one epoch's tickets and places gradients in updates, as pure data. See Note [Tickets]."""

    def __init__(
        self,
        rules: StalenessRules,
        supply: "Supply",
        updates: float,
        portions: float,
        limit: float = math.inf,
    ) -> None:
        """The epoch spreads `portions` over `updates`, and is cut off after `limit`. All may be infinite."""
        self.notices = 0
        """The `Notice` bits that go out with the next update."""
        self.notify: Callable[[int | None, str, Any], None] = lambda *_: None
        """Sends an event. It takes a rank (None for all), the event's kind, and its content."""
        self._rules, self._supply = rules, supply
        self._updates, self._portions, self._limit = updates, portions, min(updates, limit)
        self._open = 0
        self._entries: dict[int, list[_PendingGradient]] = defaultdict(list)
        self._tickets: dict[int, Ticket] = {}
        self._deadlines: Counter[int] = Counter()
        self._free = dict.fromkeys(range(rules.world_size), 0)
        """The ranks without a ticket, the longest waiting first, with the updates that each has received."""
        self._awaiting_update: list[int] = []
        self._submitted: Counter[int] = Counter()
        self._dropped = 0
        self._is_over = False

    def submit(self, rank: int, report: GradientReport) -> None:
        ticket = self._tickets.pop(rank)
        self._deadlines[ticket.base + self._rules.window] -= 1
        self._submitted[rank] += 1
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
            self._awaiting_update.append(rank)
        self.notify(rank, "placed", update)
        self.advance()

    def advance(self) -> None:
        """Issue tickets, and close the updates that are full or to which no rank can add."""
        while not self._is_over:
            if self._open >= self._limit:
                self._end()
                return
            if self._free_places(self._open):
                self._issue_tickets()
                if self._tickets:
                    return
                if not any(self._entries.values()):
                    self._end()
                    return
            self._close_update()

    def awaited(self) -> tuple[int, Iterable[int]]:
        """Return how many gradients the open update lacks, and the ranks that are computing one."""
        return self._free_places(self._open), self._tickets.keys()

    def _free_places(self, update: int) -> int:
        if update >= self._limit or self._is_over:
            return 0
        size = self._rules.quorum
        if self._portions < math.inf:
            each, rest = divmod(int(self._portions), int(self._updates))
            size = min(size, each + (update < rest))
        return size - len(self._entries.get(update, ()))

    def _has_place(self, update: int) -> bool:
        return self._free_places(update) > 0 and (not self._rules.window or self._can_spare(update))

    def _can_spare(self, deadline: int) -> bool:
        """Return whether every ticket keeps a place in time, if one more is taken up to `deadline`."""
        spare, later = 0, len(self._tickets)
        for update in count(self._open):
            spare += self._free_places(update) - self._deadlines[update]
            later -= self._deadlines[update]
            if spare > later or update >= self._limit or (update >= deadline and spare < 1):
                break
        return spare > later

    def _issue_tickets(self) -> None:
        window = self._rules.window
        for rank, received in list(self._free.items()):
            # One update may be on its way while a rank computes. More would only add staleness.
            bases = range(max(self._open - 1, received), self._open + 1)
            base = next((b for b in bases if self._can_spare(b + window)), None) if window else self._open
            if base is not None and (assignment := self._supply.take(rank)) is not None:
                del self._free[rank]
                self._tickets[rank] = Ticket(base, *assignment)
                self._deadlines[base + window] += 1
                self.notify(rank, "ticket", self._tickets[rank])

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
        self.notify(None, "update", update)
        self._deadlines = +self._deadlines
        self._open += 1
        self._free |= dict.fromkeys(self._awaiting_update, self._open)
        self._awaiting_update, self._dropped, self.notices = [], 0, 0
        if update.is_last:
            self._end()

    def _is_out_of_data(self) -> bool:
        """An epoch of unknown length does not wait for the data of ranks that it has left behind."""
        holders = self._supply.holders() | self._tickets.keys()
        if self._updates == math.inf and len(holders) <= self._rules.backup_workers:
            holders = {rank for rank in holders if self._submitted[rank] >= _LEFT_BEHIND * self._open}
        return not holders and not any(self._entries.values())

    def _end(self) -> None:
        self._is_over = True
        self.notify(None, "end", None)


class Supply(Protocol):
    """Decides which rank works on which portions of an epoch."""

    def take(self, rank: int) -> Assignment | None: ...

    def put_back(self, portion: int | None) -> None: ...

    def end(self, rank: int) -> None:
        """Note that the rank's loader has ended."""

    def holders(self) -> set[int]:
        """Return the ranks whose data is not used up."""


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
        """Do nothing, since a loader gives a batch only once."""

    def end(self, rank: int) -> None:
        self._left[rank] = 0

    def holders(self) -> set[int]:
        return {rank for rank, left in enumerate(self._left) if left}


class SharedData:
    """A rank works through its own shard, and then takes over half of the longest remainder."""

    def __init__(self, portions: Iterable[int], world_size: int, from_the_start: bool) -> None:
        self._queues: list[deque[int]] = [deque() for _ in range(world_size + 1)]
        """There is one queue for each rank, and a last one for the portions whose gradients were dropped."""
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
        """Do nothing, since the rank goes on with the other ranks' portions."""

    def holders(self) -> set[int]:
        return {rank for rank, queue in enumerate(self._queues) if queue}


class ArrivalEstimator:
    """Estimates on rank 0 when an update will close. Each rank is expected to take as long as last time."""

    def __init__(self) -> None:
        self._last: dict[int, float] = {}
        self._periods: dict[int, float] = {}

    def note_gradient(self, rank: int) -> None:
        now = time.perf_counter()
        if rank in self._last:
            self._periods[rank] = now - self._last[rank]
        self._last[rank] = now

    def seconds_until(self, count: int, ranks: Iterable[int]) -> float:
        """Return the time until `count` of `ranks` have a gradient. Long overdue ranks do not count."""
        now = time.perf_counter()
        times = (
            (self._last[r] + self._periods[r] - now, self._periods[r]) for r in ranks if r in self._periods
        )
        waits = sorted(max(wait, 0.0) for wait, period in times if wait > -period / 2)
        return waits[count - 1] if 0 < count <= len(waits) else math.inf


class WaitBudget:
    """Decides whether a rank waits a moment for the next update, or starts a gradient that is staler by one.

    Ranks of equal speed finish at about the same time, so a short wait saves most of the staleness. A rank
    earns waiting time by computing gradients, and can save up that of two. The bound itself is the ledger's.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self.until_closed = math.inf
        """The estimated seconds until the update closes that was open when this rank last submitted."""
        self._reduction = self._started = 0.0

    def start_gradient(self) -> None:
        self._started = time.perf_counter()

    def end_gradient(self) -> None:
        earned = _WAIT_SHARE * (time.perf_counter() - self._started)
        self.seconds = min(self.seconds + earned, 2 * earned)

    def note_reduction(self, seconds: float) -> None:
        self._reduction += (seconds - self._reduction) / 4

    def covers(self, is_closed: bool) -> bool:
        """Return whether the saved time is likely to last until the update arrives."""
        return self._reduction + (0 if is_closed else self.until_closed) < self.seconds
