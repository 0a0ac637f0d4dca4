"""The rounds of fixed replicas: count inner steps, synchronize each fragment in its turn, save and resume.

Note [Overlapped sync]

At its *launch*, a fragment's weights are copied to the host. A background thread then negotiates with the
other replicas, averages the deltas and steps the outer optimizer. The result is applied to the model a fixed
number of steps later, however long all that took, so training does not depend on timing.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_dp.comm.control import Op
from lightning_dp.comm.streams import Job, WorkerThread
from lightning_dp.diloco.groups import HOST, OUTER_STEP, ReplicaLink, shares_of
from lightning_dp.diloco.outer import OuterState, RoundSettings, balance, squared_norm
from lightning_dp.diloco.weights import (
    ReplicaWeights,
    differing_followers,
    follower_checksums,
    merged_followers,
)
from lightning_dp.engine.zero3.weights import checksum


@dataclass
class PendingSync:
    """A fragment's sync from its launch until it is applied. Its fields are checkpoint keys.

    The background thread fills in the fields that have defaults, so read them only after `Rounds.wait`.
    """

    lands_at: int  # The step at which the result is applied.
    parts: int  # How many parts the fragment had at the launch.
    own_work: int
    work: list[int] = field(default_factory=list)  # The batches of each replica.
    rejected: list[int] = field(default_factory=list)  # The replicas whose deltas are not finite.
    plain: list[str] = field(default_factory=list)  # The parameters that take the mean, without momentum.
    differing: list[str] = field(default_factory=list)  # Followers, which only the last fragment compares.
    thawed: list[str] = field(default_factory=list)  # Parameters that were frozen and are trained now.
    spread: float = 0.0  # This rank's term in the square of the drift.


@dataclass
class Fragment:
    """A share of the parameters that is synchronized together, once a round."""

    phase: int  # It is launched when the count of steps, modulo the length of a round, equals this.
    parts: list[OuterState] = field(default_factory=list)  # One a dtype, and more when parameters thaw.
    work: int = 0  # The batches that this rank has learnt from since the last launch.
    sync: PendingSync | None = None
    wait: Job = tuple
    spread: float = 0.0


class Rounds:
    """Runs the outer loop of fixed replicas. The fit loop calls `start`, and `tick` after each inner step.

    All ranks make the same calls. See Note [Overlapped sync].
    """

    def __init__(
        self, weights: ReplicaWeights, link: ReplicaLink, settings: RoundSettings, on_reset: Job
    ) -> None:
        """`on_reset` is called when this replica has diverged and restarts from the global weights."""
        self.weights, self.link, self.settings = weights, link, settings
        self.clock = 0
        self.is_started = False
        period, count = settings.sync_every, settings.fragments
        self.fragments = [Fragment((number + 1) * period // count % period) for number in range(count)]
        self._world = link.world
        self._on_reset = on_reset
        self._work_queue = WorkerThread()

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
        self._world.negotiate(Op.SET_UP)
        with self.weights.opened():
            reports = self._world.share_all(follower_checksums(self.weights, self.weights.tensors))
            differing = differing_followers([ranks[0] for ranks in self.link.by_replica(reports)])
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
        """Count an inner step, launch and apply what is due, and return whether a result was applied."""
        self.clock += 1
        phase = self.clock % self.settings.sync_every
        for fragment in self.fragments:
            if fragment.phase == phase and (fragment.parts or fragment is self.fragments[-1]):
                with self.weights.opened():
                    self._launch(fragment)
        due = [f for f in self.fragments if f.sync is not None and f.sync.lands_at == self.clock]
        for fragment in due:
            with self.weights.opened():
                self._apply(fragment)
        return bool(due)

    def catch_up(self, clock: int) -> None:
        while self.clock < clock:
            self.tick()

    def wait(self, fragments: Sequence[Fragment] | None = None) -> None:
        """Wait until the outer state has the results of the pending syncs."""
        with self.link.blocking():
            self._world.finish_background()
            for fragment in self.fragments if fragments is None else fragments:
                fragment.wait()
                fragment.wait = tuple

    def _thawed(self) -> list[str]:
        return [name for name in self.follower_names() if self.weights.is_trained(name)]

    def _admit(self, names: Sequence[str]) -> None:
        """Put parameters under the outer optimizer. Their values must be equal in all replicas."""
        templates = {name: self.weights.template(name) for name in names}
        shares = balance({name: t.numel() for name, t in templates.items()}, len(self.fragments))
        # With fewer tensors than fragments, the last one, which ends the round, must not be empty.
        for fragment, share in zip(reversed(self.fragments), shares, strict=True):
            for dtype in dict.fromkeys(templates[name].dtype for name in share):
                same_dtype = [name for name in share if templates[name].dtype == dtype]
                fragment.parts.append(OuterState(same_dtype, self.weights, self.link, self.settings))

    def _merge(self, names: Sequence[str], work: Sequence[int]) -> None:
        for name, values in merged_followers(self.weights, self.link, names, work):
            self.weights.write(name, values)

    def _launch(self, fragment: Fragment) -> None:
        weights = self.weights
        local = {part: part.read_local() for part in fragment.parts}
        frozen = [name for part in local for name in part.owners if not weights.is_trained(name)]
        report: dict[str, Any] = {"work": fragment.work, "frozen": frozen, "checksums": {}, "thawed": []}
        if fragment is self.fragments[-1]:
            names = [name for name in self.follower_names() if name not in weights.derived]
            report.update(checksums=follower_checksums(weights, names), thawed=self._thawed())
        sync = fragment.sync = PendingSync(
            self.clock + self.settings.overlap_steps, len(local), fragment.work
        )
        fragment.work = 0
        share_reports = self._world.schedule_outer_step(self.clock)

        def run() -> None:
            with torch.inference_mode(False), torch.no_grad():  # what a codec keeps must stay writable
                self._average_and_step(sync, local, report, share_reports)
            local.clear()

        fragment.wait = self._work_queue.submit(run)

    def _average_and_step(
        self,
        sync: PendingSync,
        deltas: dict[OuterState, Tensor],
        report: dict[str, Any],
        share_reports: Callable[..., Any],
    ) -> None:
        """Run one sync, on the background thread. On entry `deltas` hold the replica's weights."""

        def complete_report() -> dict[str, Any]:
            squares, moved = 0.0, []
            for part, delta in deltas.items():
                squares += squared_norm(torch.sub(part.anchor, delta, out=delta))
                moved += [
                    n for n in report["frozen"] if n in part.segments and part.segments[n].within(delta).any()
                ]
            return {**report, "squares": squares, "moved": moved}

        reports = share_reports(complete_report)
        replicas = self.link.by_replica(reports)
        usable = [all(math.isfinite(rank["squares"]) for rank in ranks) for ranks in replicas]
        work = [sum(rank["work"] for rank in ranks) for ranks in replicas]
        shares = shares_of(work, usable)
        sync.work = [amount * flag for amount, flag in zip(work, usable, strict=True)]
        sync.rejected = [number for number, flag in enumerate(usable) if not flag]
        sync.differing = differing_followers([ranks[0]["checksums"] for ranks in replicas])
        sync.thawed = _union([rank["thawed"] for rank in reports])
        # Momentum must move neither frozen parameters nor a model that nobody has trained.
        frozen = set.intersection(*(set(rank["frozen"]) for rank in reports))
        sync.plain = [n for part in deltas for n in part.owners if n in frozen or not any(sync.work)]
        if not any(shares):
            return
        unchanged = frozen.difference(*(rank["moved"] for rank in reports))
        position = self._world.replica.rank
        squares = [
            share * ranks[position]["squares"] for share, ranks in zip(shares, replicas, strict=True) if share
        ]
        sync.spread = sum(squares) / sum(shares)
        for part, delta in deltas.items():
            self.link.average(self.link.scale(delta, shares), part.channel)
            sync.spread -= squared_norm(delta)
            part.step(delta, set(sync.plain), unchanged)

    def _apply(self, fragment: Fragment) -> None:
        self.wait([fragment])
        sync, fragment.sync = fragment.sync, None
        assert sync is not None
        fragment.spread = max(0.0, sum(self._world.replica.share_all(sync.spread)))
        if sync.rejected:
            warn_of_rejection(sync.rejected, self.clock, "They restart from the global weights.")
        if self._world.replica_number in sync.rejected:
            self._reset()
        else:
            for part in fragment.parts[: sync.parts]:
                part.write_to_model(self.settings.local_share, set(sync.plain))
        if sync.differing or sync.thawed:
            self.wait()  # Only one thread at a time may use the counterparts' group.
            with self.link.blocking():
                self._world.negotiate(OUTER_STEP, self.clock)
                self._merge(_union([sync.differing, sync.thawed]), sync.work)
            self._admit(sync.thawed)

    def _reset(self) -> None:
        """Restart all fragments from the global weights, or the rest would spoil this one again."""
        self.wait()
        for fragment in self.fragments:
            fragment.work = 0
            for part in fragment.parts:
                part.write_to_model()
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


class TemporaryWeights:
    """Puts other values into a replica's model, and restores the replica's own at `close`."""

    def __init__(self, weights: ReplicaWeights) -> None:
        self.local: dict[str, Tensor] = {}  # The replica's own values of the replaced tensors, on the owners.
        self.shown: dict[str, Tensor] = {}
        self.owners: dict[str, int] = {}
        self._weights = weights

    def replace(self, name: str, owner: int, own: Tensor | None, shown: Tensor | None) -> None:
        self.owners[name] = owner
        self._weights.write(name, shown, owner)
        rounded = self._weights.read(name, owner)  # a 16-bit tensor may have no master
        if own is not None and shown is not None and rounded is not None:
            self.local[name], self.shown[name] = own, shown.copy_(rounded)

    def close(self) -> None:
        """Restore the replica's own values, plus what user code has changed in the meantime."""
        with self._weights.opened():
            for name, owner in self.owners.items():
                if name in self._weights.tensors:
                    values = self._weights.read(name, owner)
                    own = None
                    if values is not None:
                        own = _carry_over(values.to(HOST), self.shown[name], self.local[name])
                    self._weights.write(name, own, owner)


class GlobalView(TemporaryWeights):
    """Shows every replica the global model in mid-round, without changing `rounds`. All ranks construct it.

    The global model is the mean of the replicas, weighted by their work since they last agreed. At the end of
    a plain round that is the outer optimizer's result, and nothing is sent. A round that is cut short gets no
    momentum, which would carry a few steps' progress as far as a whole round's.
    """

    def __init__(self, rounds: Rounds) -> None:
        super().__init__(rounds.weights)
        self._rounds, self._link = rounds, rounds.link
        with self._link.blocking():
            self._link.world.negotiate(Op.SYNC_BUFFERS)
        rounds.wait()
        with self._weights.opened(), self._link.blocking():
            self._show()

    def _show(self) -> None:
        rounds, link = self._rounds, self._link
        local = {part: part.read_local(pinned=False) for part in rounds.parts}
        deltas = {part: part.anchor - values for part, values in local.items()}
        report = {
            "work": [f.work + (f.sync.own_work if f.sync else 0) for f in rounds.fragments],
            "is_finite": all(math.isfinite(squared_norm(delta)) for delta in deltas.values()),
            "has_moved": [bool(delta.any()) for delta in deltas.values()],
            "checksums": follower_checksums(self._weights, rounds.follower_names()),
        }
        reports = link.world.share_all(report)
        replicas = link.by_replica(reports)
        usable = [all(rank["is_finite"] for rank in ranks) for ranks in replicas]
        if not all(usable):
            rejected = [number for number, flag in enumerate(usable) if not flag]
            warn_of_rejection(rejected, rounds.clock, "They are left out of the global model.")
        moved = {part for number, part in enumerate(local) if any(r["has_moved"][number] for r in reports)}
        for number, fragment in enumerate(rounds.fragments):
            shares = shares_of([sum(rank["work"][number] for rank in ranks) for ranks in replicas], usable)
            for part in (part for part in fragment.parts if part in moved):
                link.average(delta := link.scale(deltas[part], shares))
                own, shown = part.views(local[part]), part.views(torch.sub(part.anchor, delta, out=delta))
                for name, owner in part.owners.items():
                    self.replace(name, owner, own.get(name), shown.get(name))
        differing = differing_followers([ranks[0]["checksums"] for ranks in replicas])
        for name, values in merged_followers(self._weights, link, differing, shares):
            before = self._weights.read(name)
            self.replace(name, 0, None if before is None else before.to(HOST, copy=True), values)


def _carry_over(present: Tensor, shown: Tensor, own: Tensor) -> Tensor:
    if present.shape != shown.shape:
        return present
    if torch.equal(present, shown):
        return own
    edited = present + (own - shown).nan_to_num(0, 0, 0) if present.is_floating_point() else present
    return torch.where(present == shown, own, edited)


def rounds_state(rounds: Rounds, view: GlobalView) -> dict[str, Any]:
    """Return this rank's part of the checkpoint, by parameter name. The checkpoint merges the ranks' dicts.

    `view` must be open, which also means that the results of the pending syncs have arrived.
    """
    world, parts = rounds.link.world, list(rounds.parts)
    state: dict[str, Any] = {
        "layout": _layout(rounds),
        "parts": [[list(part.owners) for part in fragment.parts] for fragment in rounds.fragments],
        "replaced": view.owners,
        "local": {world.replica_number: view.local},
        "ranks": {
            world.rank: {
                "clock": rounds.clock,
                "work": [fragment.work for fragment in rounds.fragments],
                "spreads": [fragment.spread for fragment in rounds.fragments],
                "flights": [fragment.sync and asdict(fragment.sync) for fragment in rounds.fragments],
                "codec": {
                    n: s for p in parts if p.channel is not None for n, s in p.channel.state_dict().items()
                },
            }
        },
    }
    if world.replica_number == 0:
        anchors = {name: values for part in parts for name, values in part.views(part.anchor).items()}
        state["anchors"] = anchors
        state["momentum"] = {
            n: m for p in parts if p.momentum is not None for n, m in p.views(p.momentum).items()
        }
        state["checksums"] = {name: checksum(values) for name, values in {**anchors, **view.shown}.items()}
    return state


def resume_rounds(rounds: Rounds, saved: Mapping[str, Any]) -> bool:
    """Continue the saved round, or begin a new one if the schedule, the replicas or the weights differ.

    The model must hold the checkpoint's global weights. Returns whether the round is continued.
    """
    world = rounds.link.world
    world.negotiate(Op.SET_UP)
    with rounds.weights.opened():
        # An exception may have stopped the replicas at different steps.
        same_step = world.catch_up is not None or len({own["clock"] for own in saved["ranks"].values()}) == 1
        continues = same_step and saved.get("layout") == _layout(rounds) and _rebuild_parts(rounds, saved)
        if continues:
            _restore_round(rounds, saved)
    if not continues:
        rounds.start(saved["ranks"][0]["clock"])
    for part in rounds.parts:
        if part.momentum is not None:
            _fill(part.views(part.momentum), saved.get("momentum", {}))
    return continues


def _layout(rounds: Rounds) -> dict[str, int]:
    world, settings = rounds.link.world, rounds.settings
    return {
        "replicas": world.replicas,
        "replica_size": world.replica.world_size,
        "sync_every": settings.sync_every,
        "fragments": settings.fragments,
        "overlap_steps": settings.overlap_steps,
    }


def _rebuild_parts(rounds: Rounds, saved: Mapping[str, Any]) -> bool:
    """Rebuild the saved parts, unless a hook or a script has edited the checkpoint's weights."""
    weights, expected = rounds.weights, saved["checksums"]
    is_edited = False
    for name, saved_sum in expected.items():
        values = weights.read(name) if name in weights.tensors else None
        is_edited |= values is None or saved_sum not in (checksum(values), checksum(values, mixer=1))
    if any(rounds.link.world.maximum([weights.control.rank == 0 and is_edited])):
        return False
    for fragment, parts in zip(rounds.fragments, saved["parts"], strict=True):
        fragment.parts = [OuterState(names, weights, rounds.link, rounds.settings) for names in parts]
    return True


def _restore_round(rounds: Rounds, saved: Mapping[str, Any]) -> None:
    world = rounds.link.world
    own, local = saved["ranks"][world.rank], saved["local"][world.replica_number]
    rounds.clock, rounds.is_started = own["clock"], True
    for number, fragment in enumerate(rounds.fragments):
        sync = own["flights"][number]
        fragment.work, fragment.spread = own["work"][number], own["spreads"][number]
        fragment.sync = sync and PendingSync(**sync)
    for part in rounds.parts:
        _fill(part.views(part.anchor), saved["anchors"])
        if part.channel is not None:
            part.channel.load_state_dict(own["codec"])
    for name, owner in saved["replaced"].items():
        rounds.weights.write(name, local[name].clone() if owner == world.replica.rank else None, owner)


def _fill(views: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    for name, view in views.items():
        if name in saved and saved[name].shape == view.shape:
            view.copy_(saved[name])
