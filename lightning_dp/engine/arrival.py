"""The order in which gradients arrive, as all ranks agree on it."""

from collections.abc import Iterable, Mapping

from lightning_dp.comm.control import ControlPlane
from lightning_dp.engine.layout import Family
from lightning_dp.engine.registry import Entry


class ArrivalOrder:
    """Starts from the reverse of the order of definition, and learns from each optimizer's first backward."""

    def __init__(self, control: ControlPlane) -> None:
        self._control = control
        self._seen: dict[str, int] = {}
        self._settled: set[str] = set()

    def sort(self, entries: Iterable[Entry]) -> list[Entry]:
        return sorted(entries, key=lambda entry: (self._seen.get(entry.name, len(self._seen)), -entry.index))

    def learn(self, arrivals: list[int], entries: list[Entry], families: Mapping[Entry, Family]) -> bool:
        """Learn from one backward, on all ranks at once, and tell whether that taught anything."""
        unsettled = [entry for entry in families if entry.name not in self._settled]
        if not unsettled:
            return False
        positions = [-1] * len(entries)
        for position, index in enumerate(arrivals):
            positions[index] = position
        positions = self._control.maximum(positions)
        # A backward that reaches a family settles all of it: what it missed counts as arriving last.
        reached = {families[entry] for entry in unsettled if positions[entry.index] >= 0}
        if reached:
            self._settled.update(entry.name for entry in unsettled if families[entry] in reached)
            arrived = sorted(
                (e for e in entries if positions[e.index] >= 0), key=lambda e: positions[e.index]
            )
            names = dict.fromkeys(entry.name for entry in arrived)
            self._set_seen([*(name for name in self._seen if name not in names), *names])
        return bool(reached)

    def state_dict(self) -> dict[str, list[str]]:
        return {"seen": list(self._seen), "settled": sorted(self._settled)}

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        self._set_seen(state["seen"])
        self._settled = set(state["settled"])

    def _set_seen(self, names: list[str]) -> None:
        self._seen = {name: position for position, name in enumerate(names)}
