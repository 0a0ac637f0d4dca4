"""Carries tensors between a replica's model and the global state, which its first rank has on the host."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lightning_dp.engine.registry import describe
from lightning_dp.replicas import followers
from lightning_dp.replicas.elastic.ledger import Ask
from lightning_dp.replicas.elastic.state import GlobalState, Offer, Tensors
from lightning_dp.replicas.link import HOST
from lightning_dp.replicas.outer import squared_norm
from lightning_dp.replicas.weights import ReplicaWeights


class Mirror:
    """All ranks of the replica make the same calls."""

    def __init__(self, weights: ReplicaWeights) -> None:
        self.weights = weights
        self.base = GlobalState()
        """What the replica took last."""
        self.stepped: list[str] = []
        """The names of the outer optimizer's parameters."""
        self._checksums: dict[str, int] = {}
        """Of the followers, as the replica took them."""

    def begin(self, resumed: Mapping[str, Any]) -> list[str]:
        """Make the model the base, with a checkpoint's outer state. Returns the parameters' descriptions."""
        weights = self.weights
        with weights.opened():
            tensors = {n: t for n, t in weights.tensors.items() if n not in weights.derived}
            self.stepped = [name for name in tensors if weights.is_trained(name)]
            buffers = [
                n for n in self._followers() if n in tensors and not isinstance(tensors[n], nn.Parameter)
            ]
            self.base = GlobalState(self.read(self.stepped), self.read(buffers))
            self._checksums = followers.checksums(weights, self._followers())
        momentum, pending = (self._fitting(resumed.get(kind, {})) for kind in ("momentum", "pending"))
        self.base = replace(
            self.base, momentum=momentum, pending=pending, arrivals=resumed.get("arrivals", 0)
        )
        return [describe(name, t) for name, t in tensors.items() if isinstance(t, nn.Parameter)]

    def offer(self, ask: Ask, work: int) -> Offer:
        """`work` is this rank's."""
        weights, control = self.weights, self.weights.control
        with weights.opened():
            offer = Offer(self.base.rounds, sum(control.share_all(work)))
            if ask == Ask.JOIN:
                return replace(offer, checksums=self._checksums)
            offer.checksums = followers.checksums(weights, self._followers())
            offer.thawed = [name for name in self._followers() if weights.is_trained(name)]
            changed = [
                n
                for n, value in offer.checksums.items()
                if value != self._checksums.get(n) or n in offer.thawed
            ]
            changed = control.share([n for n in changed if ask != Ask.ROUND or n not in weights.derived])
            offer.followers = {n: t for n, t in self.read(changed).items() if not t.isnan().any()}
            local = self.read(self.stepped)
        for name, values in local.items():
            if values.shape != self.base.weights[name].shape:
                raise RuntimeError(f"Parameter '{name}' changed its shape during training.")
            offer.deltas[name] = delta = torch.sub(self.base.weights[name], values, out=values)
            offer.squares += squared_norm(delta.view(-1))
            if not weights.is_trained(name):
                offer.frozen[name] = bool(delta.any())
        return offer if offer.work or offer.squares else replace(offer, deltas={})

    def land(self, state: GlobalState | None, handed: Tensors, offer: Offer) -> None:
        """Write `state`, which only the first rank has, and what a peer has `handed` to a joiner."""
        weights, values = self.weights, dict(handed)
        if state is not None:
            for name, tensor in state.followers.items():
                has_changed = offer.checksums.get(name) != self._checksums.get(name)
                if has_changed or tensor is not self.base.followers.get(name):
                    values[name] = tensor
            values |= state.weights
            self.base = state
        with weights.opened():
            names, self.stepped = weights.control.share((list(values), list(self.base.weights)))
            for name in (name for name in names if name in weights.tensors):
                weights.write(name, values.get(name))
            self._checksums |= followers.checksums(
                weights, filter(set(names).__contains__, self._followers())
            )

    def _followers(self) -> list[str]:
        stepped = set(self.stepped)
        return [name for name in self.weights.tensors if name not in stepped]

    def read(self, names: Iterable[str]) -> Tensors:
        read = ((name, self.weights.read(name)) for name in names)
        contiguous = torch.contiguous_format
        return {n: t.to(HOST, copy=True, memory_format=contiguous) for n, t in read if t is not None}

    def _fitting(self, saved: Mapping[str, Any]) -> Tensors:
        alike = ((n, t) for n, t in self.base.weights.items() if n in saved and saved[n].shape == t.shape)
        return {name: saved[name].to(HOST, like.dtype, copy=True) for name, like in alike}
