"""The rules by which gradients enter versions, for one epoch. Pure data: it needs no process group.

Note [Tickets]

Update `v` makes version `v + 1` of the model. A gradient that was computed on version `base` and enters
update `v` has the staleness `v - base`. A rank computes only with a *ticket*, which names its data and the
oldest version that it may use, and reserves a place in some update up to `base + max_staleness`. A finished
gradient takes the first place that no other ticket needs. So the bound holds and no gradient is lost: an
update whose last place is reserved waits. With backup workers nothing is reserved, and late gradients are
dropped.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from lightning_dp.replicas.versions.supply import Supply

_LEFT_BEHIND = 0.75  # a rank that has brought fewer gradients an update


@dataclass(frozen=True)
class Rules:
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


class Report(NamedTuple):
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


class _Entry(NamedTuple):
    rank: int
    portion: int | None
    report: Report


class Ledger:
    def __init__(
        self, rules: Rules, supply: Supply, updates: float, portions: float, limit: float = math.inf
    ) -> None:
        """The epoch spreads `portions` over `updates`, and is cut off after `limit`. All may be infinite."""
        self.notices = 0
        """Bits that go out with the next update."""
        self.tell: Callable[[int | None, str, Any], None] = lambda *_: None
        """Gets a rank, or None for all, and what it must learn."""
        self._rules, self._supply = rules, supply
        self._updates, self._portions, self._limit = updates, portions, min(updates, limit)
        self._open = 0
        self._entries: dict[int, list[_Entry]] = defaultdict(list)
        self._tickets: dict[int, Ticket] = {}
        self._deadlines: Counter[int] = Counter()
        self._free = dict.fromkeys(range(rules.world_size), 0)
        """The ranks without a ticket, the longest waiting first, with the updates that each has received."""
        self._resting: list[int] = []
        self._handed_in: Counter[int] = Counter()
        self._dropped = 0
        self._is_over = False

    def hand_in(self, rank: int, report: Report) -> None:
        ticket = self._tickets.pop(rank)
        self._deadlines[ticket.base + self._rules.window] -= 1
        self._handed_in[rank] += 1
        if not report.has_more:
            self._supply.end(rank)
        allowed = range(self._open, report.base + self._rules.window + 1) if report.numel else ()
        update = next(filter(self._has_place, allowed), None)
        if update is not None:
            self._entries[update].append(_Entry(rank, ticket.portion, report))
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
