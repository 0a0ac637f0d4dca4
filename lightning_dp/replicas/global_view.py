"""Show every replica the global model in the middle of a round, and give it its own weights back.

The global model is the mean of the replicas, weighted by their work since they last agreed. At the end
of a plain round that is the outer optimizer's result, and nothing is sent. A round that is cut short gets
no momentum, which would carry a few steps' progress as far as a whole round's.
"""

import math

import torch
from torch import Tensor

from lightning_dp.comm.control import Intent
from lightning_dp.replicas import followers
from lightning_dp.replicas.link import HOST, shares_of
from lightning_dp.replicas.outer import squared_norm
from lightning_dp.replicas.rounds import Rounds, warn_of_rejection
from lightning_dp.replicas.weights import ReplicaWeights


class Replacements:
    """Values that stand in for a replica's own until `close`."""

    def __init__(self, weights: ReplicaWeights) -> None:
        self.local: dict[str, Tensor] = {}
        """The replica's own values of the tensors that were replaced, on their owners."""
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
        """What user code has changed meanwhile is added to the replica's own values."""
        with self._weights.opened():
            for name, owner in self.owners.items():
                if name in self._weights.tensors:
                    values = self._weights.read(name, owner)
                    own = (
                        None
                        if values is None
                        else _carry_over(values.to(HOST), self.shown[name], self.local[name])
                    )
                    self._weights.write(name, own, owner)


class GlobalView(Replacements):
    """Opened by its construction, on all ranks. It changes nothing of `rounds`."""

    def __init__(self, rounds: Rounds) -> None:
        super().__init__(rounds.weights)
        self._rounds, self._link = rounds, rounds.link
        with self._link.blocking():
            self._link.world.meet(Intent.SYNC_BUFFERS)
        rounds.wait()
        with self._weights.opened(), self._link.blocking():
            self._show()

    def _show(self) -> None:
        rounds, link = self._rounds, self._link
        local = {part: part.read_local(pinned=False) for part in rounds.parts}
        deltas = {part: part.anchor - values for part, values in local.items()}
        report = {
            "work": [f.work + (f.flight.own_work if f.flight else 0) for f in rounds.fragments],
            "is_sound": all(math.isfinite(squared_norm(delta)) for delta in deltas.values()),
            "has_moved": [bool(delta.any()) for delta in deltas.values()],
            "checksums": followers.checksums(self._weights, rounds.follower_names()),
        }
        reports = link.world.share_all(report)
        replicas = link.by_replica(reports)
        sound = [all(mate["is_sound"] for mate in mates) for mates in replicas]
        if not all(sound):
            rejected = [number for number, flag in enumerate(sound) if not flag]
            warn_of_rejection(rejected, rounds.clock, "They are left out of the global model.")
        moved = {part for number, part in enumerate(local) if any(r["has_moved"][number] for r in reports)}
        for number, fragment in enumerate(rounds.fragments):
            shares = shares_of([sum(mate["work"][number] for mate in mates) for mates in replicas], sound)
            for part in (part for part in fragment.parts if part in moved):
                link.average(delta := link.scale(deltas[part], shares))
                own, shown = part.views(local[part]), part.views(torch.sub(part.anchor, delta, out=delta))
                for name, owner in part.owners.items():
                    self.replace(name, owner, own.get(name), shown.get(name))
        differing = followers.differing([mates[0]["checksums"] for mates in replicas])
        for name, values in followers.merged(self._weights, link, differing, shares):
            before = self._weights.read(name)
            self.replace(name, 0, None if before is None else before.to(HOST, copy=True), values)


def _carry_over(present: Tensor, shown: Tensor, own: Tensor) -> Tensor:
    if present.shape != shown.shape:
        return present
    if torch.equal(present, shown):
        return own
    edited = present + (own - shown).nan_to_num(0, 0, 0) if present.is_floating_point() else present
    return torch.where(present == shown, own, edited)
