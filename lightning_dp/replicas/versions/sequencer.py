"""Rank 0's part: it keeps the ledger, counts votes, and notices ranks that are out of step.

No gradient passes through here. It runs on whichever thread brings a message.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lightning_dp.replicas.versions.freshness import Forecast
from lightning_dp.replicas.versions.ledger import Ledger, Report

Events = list[tuple[str, Any]]


class Position(NamedTuple):
    """Where a rank is in the part of the loop that all ranks run alike, and what it wants them to know."""

    milestones: int
    meetings: int
    notices: int


class _Seen(NamedTuple):
    place: float
    """In milestones. A rank that votes at one is half way past it."""
    meetings: int
    rank: int
    doing: str = ""


class Sequencer:
    def __init__(self, ledger: Ledger, senders: Sequence[Callable[[Events], None]]) -> None:
        self._ledger, self._senders = ledger, senders
        self._lock = threading.Lock()
        self._outboxes: list[Events] = [[] for _ in senders]
        self._front = _Seen(-1, 0, 0)
        self._meeting: _Seen | None = None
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
        seen = _Seen(position.milestones + (kind == "vote") / 2, position.meetings, rank)
        if seen.place > self._front.place:
            self._front = seen
        if kind == "gradient":
            self._ledger.hand_in(rank, Report(*content))
            self._forecast.note_gradient(rank)
            self._tell(rank, "forecast", self._forecast.seconds_until(*self._ledger.awaited()))
        elif kind == "vote":
            self._votes[rank] = seen.place
        elif kind == "meeting":
            self._meeting = seen._replace(doing=content)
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
        meeting, front = self._meeting, self._front
        if meeting is not None and front.place > meeting.place and front.meetings <= meeting.meetings:
            self._meeting = None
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
