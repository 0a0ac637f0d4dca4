"""The order in which a pass uses its units, from which the next one is prefetched."""

_NO_UNIT = -1


class Trace:
    """Predicts the next unit to prefetch, from the order of the units in the last pass of the same kind."""

    def __init__(self) -> None:
        self._passes: dict[str, list[int]] = {}
        self._current: list[int] | None = None
        self._previous: list[int] = []
        self._cursor = 0

    def begin(self, kind: str | None) -> None:
        """Start a pass, such as a training batch. Between passes `kind` is None, and nothing is predicted."""
        self._current, self._cursor = None, 0
        if kind is not None:
            self._current = []
            self._previous, self._passes[kind] = self._passes.get(kind, []), self._current

    def record(self, number: int) -> int:
        """Note that a unit is needed, and return the one that followed it last time."""
        if self._current is None:
            return _NO_UNIT
        if self._current[-1:] != [number]:
            self._current.append(number)
            try:
                self._cursor = self._previous.index(number, self._cursor) + 1
            except ValueError:
                return _NO_UNIT
        return self._previous[self._cursor] if self._cursor < len(self._previous) else _NO_UNIT

    def interrupt(self) -> None:
        """Mark an optimizer step. Nothing is prefetched across it, since the step would make it stale."""
        self.record(_NO_UNIT)
