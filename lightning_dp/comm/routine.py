"""Agree on a run of gathers and reductions at one meeting, instead of meeting before each.

Note [Routine]

Each rank remembers the *errands* of its last two passes of a kind, and brings to a meeting a digest of
those that followed both times. If all ranks bring the same, they have *promised* that run and go through
it without meeting. A rank whose code takes another turn first keeps its promise, as it would serve the
others, and only then meets them. So a wrong forecast costs time, and nothing else.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import takewhile

# A rank that turns away reduces these buckets early, and holds their gradients until a second round.
_MOST_REDUCTIONS = 12


@dataclass(frozen=True)
class Errand:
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


_Pass = list[Errand | _Break]


class Routine:
    def __init__(self, count_collectives: Callable[[], int]) -> None:
        """`count_collectives` tells how many there have been on the group that users have."""
        self._count_collectives = count_collectives
        self._collectives = 0
        self._promised: deque[Errand] = deque()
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

    def note(self, errand: Errand) -> None:
        if self._current is not None:
            if (collectives := self._count_collectives()) != self._collectives:
                self.note_break()
            self._collectives = collectives
            self._record(errand)

    def note_break(self) -> None:
        if self._current and isinstance(self._current[-1], Errand):
            is_users = self._count_collectives() != self._collectives
            self._record(_Break.USERS_COLLECTIVE if is_users else _Break.MEETING)

    def take(self, errand: Errand) -> bool:
        """Whether `errand` was promised. If so, what was promised before it is now done."""
        if errand not in self._promised:
            return False
        while (earlier := self._promised.popleft()) != errand:
            earlier.stand_in()
        return True

    def keep_promises(self) -> None:
        while self._promised:
            self._promised.popleft().stand_in()

    def forecast(self, errand: Errand) -> list[Errand]:
        """What usually follows the errand that was just noted.

        Reductions are promised only from within a backward, since `zero_grad` may come before one.
        """
        reductions = _MOST_REDUCTIONS if errand.is_reduction else 0
        run: list[Errand] = []
        for following in self._usual[len(self._current or ()) :]:
            if not isinstance(following, Errand):
                return run if following is _Break.MEETING else []
            if following.instead is None or (reductions := reductions - following.is_reduction) < 0:
                break
            run.append(following)
        return run

    def promise(self, run: Sequence[Errand]) -> None:
        self._promised.extend(run)

    def _record(self, entry: Errand | _Break) -> None:
        assert self._current is not None
        if self._usual[len(self._current) : len(self._current) + 1] != [entry]:
            self._usual = []
        self._current.append(entry)
