"""How fast a replica trains, and so how many steps its asynchronous round has."""

import math
from collections.abc import Iterable

_STEPS_TO_AVERAGE = 20


class Pace:
    def __init__(self, period: int) -> None:
        self._decay = 1 - 1 / max(period, _STEPS_TO_AVERAGE)
        self._recent: tuple[float, float] | None = None
        """Steps and their seconds. None in the first step, which is slow."""

    def after_step(self, seconds: float) -> float:
        """Steps a second, or 0 while that is not known."""
        if self._recent is None:
            self._recent = (0.0, 0.0)
            return 0.0
        steps, total = self._recent
        self._recent = steps, total = steps * self._decay + 1, total * self._decay + seconds
        return steps / total


def steps_in_round(period: int, speed: float, others: Iterable[float]) -> int:
    """So that all replicas' rounds take as long as the fastest one's. A speed of 0 is not yet known."""
    return max(1, math.floor(period * (speed / max([speed, *others])))) if speed else period
