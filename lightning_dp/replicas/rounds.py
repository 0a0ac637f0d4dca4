"""DiLoCo's rounds: count the inner steps, send each fragment when its turn comes, and land the result.

Note [Flights]

At its *launch* a fragment's weights are copied to the host. A background thread then meets the other
replicas, averages the deltas and steps the outer optimizer. The result *lands* in the model a fixed
number of steps later, however long all that took, so training does not depend on timing.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_dp.comm.control import Intent
from lightning_dp.comm.lanes import Job, ThreadLane
from lightning_dp.replicas import followers
from lightning_dp.replicas.link import Link, shares_of
from lightning_dp.replicas.outer import OuterState, Settings, balance, squared_norm
from lightning_dp.replicas.weights import ReplicaWeights
from lightning_dp.replicas.world import OUTER_STEP


@dataclass
class Flight:
    """What a landing needs besides the outer state. It is plain data, and complete once waited for."""

    lands_at: int
    parts: int
    """How many of the fragment's parts there were at the launch."""
    own_work: int
    work: list[int] = field(default_factory=list)
    """By replica."""
    rejected: list[int] = field(default_factory=list)
    plain: list[str] = field(default_factory=list)
    differing: list[str] = field(default_factory=list)
    """Followers, which the round's last fragment brings along."""
    thawed: list[str] = field(default_factory=list)
    spread: float = 0.0
    """This rank's term in the square of the drift."""


@dataclass
class Fragment:
    phase: int
    """It is launched when the count of steps, modulo the length of a round, is this."""
    parts: list[OuterState] = field(default_factory=list)
    """One for each precision, and more for parameters that thaw later."""
    work: int = 0
    """The batches that this rank has learnt from since the last launch."""
    flight: Flight | None = None
    wait: Job = tuple
    spread: float = 0.0


class Rounds:
    """All ranks make the same calls."""

    def __init__(self, weights: ReplicaWeights, link: Link, settings: Settings, on_reset: Job) -> None:
        """`on_reset` is called when this replica has diverged and restarts from the global weights."""
        self.weights, self.link, self.settings = weights, link, settings
        self.clock = 0
        self.is_started = False
        period, count = settings.sync_every, settings.fragments
        self.fragments = [Fragment((number + 1) * period // count % period) for number in range(count)]
        self._world = link.world
        self._on_reset = on_reset
        self._lane = ThreadLane()

    @property
    def parts(self) -> Iterator[OuterState]:
        return (part for fragment in self.fragments for part in fragment.parts)

    @property
    def drift(self) -> float:
        """The root-mean-square distance of the replicas from their mean, at each fragment's last launch."""
        return math.sqrt(sum(fragment.spread for fragment in self.fragments))

    def follower_names(self) -> list[str]:
        stepped = {name for part in self.parts for name in part.owners}
        return [name for name in self.weights.tensors if name not in stepped]

    def copy_first_replica(self) -> None:
        self._world.meet(Intent.SET_UP)
        with self.weights.opened():
            reports = self._world.share_all(followers.checksums(self.weights, self.weights.tensors))
            differing = followers.differing([mates[0] for mates in self.link.by_replica(reports)])
            self._merge(differing, [1, *[0] * (self._world.replicas - 1)])

    def start(self, clock: int) -> None:
        self.copy_first_replica()
        with self.weights.opened():
            self._admit(_union(self._world.share_all(self._thawed())))
        self.clock, self.is_started = clock, True

    def add_work(self) -> None:
        for fragment in self.fragments:
            fragment.work += 1

    def tick(self) -> bool:
        """Call it after each inner step. Returns whether a result has landed."""
        self.clock += 1
        phase = self.clock % self.settings.sync_every
        for fragment in self.fragments:
            if fragment.phase == phase and (fragment.parts or fragment is self.fragments[-1]):
                with self.weights.opened():
                    self._launch(fragment)
        landing = [f for f in self.fragments if f.flight is not None and f.flight.lands_at == self.clock]
        for fragment in landing:
            with self.weights.opened():
                self._land(fragment)
        return bool(landing)

    def catch_up(self, clock: int) -> None:
        while self.clock < clock:
            self.tick()

    def wait(self, fragments: Sequence[Fragment] | None = None) -> None:
        """Until the outer state has the results of what is in flight."""
        with self.link.blocking():
            self._world.finish_errands()
            for fragment in self.fragments if fragments is None else fragments:
                fragment.wait()
                fragment.wait = tuple

    def _thawed(self) -> list[str]:
        return [name for name in self.follower_names() if self.weights.is_trained(name)]

    def _admit(self, names: Sequence[str]) -> None:
        """Put parameters on which the replicas agree under the outer optimizer."""
        templates = {name: self.weights.template(name) for name in names}
        shares = balance({name: t.numel() for name, t in templates.items()}, len(self.fragments))
        # With fewer tensors than fragments, the last one, which ends the round, must not be empty.
        for fragment, share in zip(reversed(self.fragments), shares, strict=True):
            for dtype in dict.fromkeys(templates[name].dtype for name in share):
                alike = [name for name in share if templates[name].dtype == dtype]
                fragment.parts.append(OuterState(alike, self.weights, self.link, self.settings))

    def _merge(self, names: Sequence[str], work: Sequence[int]) -> None:
        for name, values in followers.merged(self.weights, self.link, names, work):
            self.weights.write(name, values)

    def _launch(self, fragment: Fragment) -> None:
        weights = self.weights
        local = {part: part.read_local() for part in fragment.parts}
        frozen = [name for part in local for name in part.owners if not weights.is_trained(name)]
        report: dict[str, Any] = {"work": fragment.work, "frozen": frozen, "checksums": {}, "thawed": []}
        if fragment is self.fragments[-1]:
            names = [name for name in self.follower_names() if name not in weights.derived]
            report.update(checksums=followers.checksums(weights, names), thawed=self._thawed())
        flight = fragment.flight = Flight(self.clock + self.settings.overlap_steps, len(local), fragment.work)
        fragment.work = 0
        attend = self._world.errand(self.clock)

        def fly() -> None:
            with torch.inference_mode(False), torch.no_grad():  # what a codec keeps must stay writable
                self._fly(flight, local, report, attend)
            local.clear()

        fragment.wait = self._lane.submit(fly)

    def _fly(
        self,
        flight: Flight,
        deltas: dict[OuterState, Tensor],
        report: dict[str, Any],
        attend: Callable[..., Any],
    ) -> None:
        """In the background. `deltas` start as the replica's weights."""

        def complete_report() -> dict[str, Any]:
            squares, moved = 0.0, []
            for part, delta in deltas.items():
                squares += squared_norm(torch.sub(part.anchor, delta, out=delta))
                moved += [
                    n for n in report["frozen"] if n in part.segments and part.segments[n].within(delta).any()
                ]
            return {**report, "squares": squares, "moved": moved}

        reports = attend(complete_report)
        replicas = self.link.by_replica(reports)
        sound = [all(math.isfinite(mate["squares"]) for mate in mates) for mates in replicas]
        work = [sum(mate["work"] for mate in mates) for mates in replicas]
        shares = shares_of(work, sound)
        flight.work = [amount * flag for amount, flag in zip(work, sound, strict=True)]
        flight.rejected = [number for number, flag in enumerate(sound) if not flag]
        flight.differing = followers.differing([mates[0]["checksums"] for mates in replicas])
        flight.thawed = _union([mate["thawed"] for mate in reports])
        # Momentum must move neither frozen parameters nor a model that nobody has trained.
        frozen = set.intersection(*(set(mate["frozen"]) for mate in reports))
        flight.plain = [n for part in deltas for n in part.owners if n in frozen or not any(flight.work)]
        if not any(shares):
            return
        still = frozen.difference(*(mate["moved"] for mate in reports))
        position = self._world.replica.rank
        squares = [
            share * mates[position]["squares"] for share, mates in zip(shares, replicas, strict=True) if share
        ]
        flight.spread = sum(squares) / sum(shares)
        for part, delta in deltas.items():
            self.link.average(self.link.scale(delta, shares), part.channel)
            flight.spread -= squared_norm(delta)
            part.step(delta, set(flight.plain), still)

    def _land(self, fragment: Fragment) -> None:
        self.wait([fragment])
        flight, fragment.flight = fragment.flight, None
        assert flight is not None
        fragment.spread = max(0.0, sum(self._world.replica.share_all(flight.spread)))
        if flight.rejected:
            warn_of_rejection(flight.rejected, self.clock, "They restart from the global weights.")
        if self._world.replica_number in flight.rejected:
            self._reset()
        else:
            for part in fragment.parts[: flight.parts]:
                part.land(self.settings.local_share, set(flight.plain))
        if flight.differing or flight.thawed:
            self.wait()  # the counterparts' group serves one thread at a time
            with self.link.blocking():
                self._world.meet(OUTER_STEP, self.clock)
                self._merge(_union([flight.differing, flight.thawed]), flight.work)
            self._admit(flight.thawed)

    def _reset(self) -> None:
        """All fragments at once, or the others would spoil this one again in the next step."""
        self.wait()
        for fragment in self.fragments:
            fragment.work = 0
            for part in fragment.parts:
                part.land()
        self._on_reset()


def warn_of_rejection(replicas: Sequence[int], clock: int, consequence: str) -> None:
    warnings.warn(
        f"DiLoCo rejected the non-finite delta of replicas {list(replicas)} at step {clock}. {consequence} "
        "If this repeats, lower the learning rate or clip the gradients.",
        RuntimeWarning,
        stacklevel=1,
    )


def _union(lists: Sequence[Sequence[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in lists for name in names))
