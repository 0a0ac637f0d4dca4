"""Guess which unit is needed next, from the last pass of the same kind."""

NOTHING = -1


class Trace:
    def __init__(self) -> None:
        self._passes: dict[str, list[int]] = {}
        self._current: list[int] | None = None
        self._previous: list[int] = []
        self._cursor = 0

    def begin(self, kind: str | None) -> None:
        """Start a pass, such as a training batch. Between passes, with None, nothing is guessed."""
        self._current, self._cursor = None if kind is None else [], 0
        if kind is not None and self._current is not None:
            self._previous, self._passes[kind] = self._passes.get(kind, []), self._current

    def record(self, number: int) -> int:
        """Note that a unit is needed, and return the one that followed it last time."""
        if self._current is None:
            return NOTHING
        if self._current[-1:] != [number]:
            self._current.append(number)
            try:
                self._cursor = self._previous.index(number, self._cursor) + 1
            except ValueError:
                return NOTHING
        return self._previous[self._cursor] if self._cursor < len(self._previous) else NOTHING

    def interrupt(self) -> None:
        """Mark a step, which would outdate whatever was fetched before it."""
        self.record(NOTHING)
