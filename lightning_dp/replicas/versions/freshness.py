"""Whether a rank should wait a moment for the next update, or start a gradient that is one step staler.

Ranks of equal speed finish at about the same time, so a short wait saves most of the staleness. Timing only
decides about that wait: the bound is the ledger's.
"""

import math
import time
from collections.abc import Iterable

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
