"""The global state, what a replica offers to it, and the rules by which it moves."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lightning_dp.replicas.outer import Settings

Tensors = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class GlobalState:
    """In host memory. Its tensors are never written, so a merge that fails leaves no trace."""

    weights: Tensors = field(default_factory=dict)
    """What the outer optimizer steps."""
    followers: Tensors = field(default_factory=dict)
    """Buffers, and those frozen parameters that have changed."""
    momentum: Tensors = field(default_factory=dict)
    pending: Tensors = field(default_factory=dict)
    arrivals: int = 0
    """When asynchronous: the sum of the deltas that the momentum has yet to take in, and their number."""
    rounds: int = 0
    work: int = 0
    """In the last round."""
    drift: float = 0.0

    def moved(self, delta: Mapping[str, Tensor]) -> "GlobalState":
        """By the whole of `delta`, with no momentum."""
        return replace(self, weights=self.weights | {n: self.weights[n] - g for n, g in delta.items()})

    def stepped(self, delta: Mapping[str, Tensor], settings: Settings) -> "GlobalState":
        """Nesterov's rule."""
        rate, beta = settings.outer_lr, settings.outer_momentum
        weights, momentum = dict(self.weights), dict(self.momentum)
        for name, gradient in delta.items():
            weights[name] = torch.sub(weights[name], gradient, alpha=rate)
            if beta:
                momentum[name] = _decayed_sum(gradient, momentum.get(name), beta)
                weights[name].sub_(momentum[name], alpha=rate * beta)
        return replace(self, weights=weights, momentum=momentum)

    def after_arrival(self, delta: Mapping[str, Tensor], settings: Settings, replicas: int) -> "GlobalState":
        """Delayed Nesterov: each delta moves the weights at once, and the momentum after every `replicas`."""
        rate, beta = settings.outer_lr, settings.outer_momentum
        weights, momentum, pending = dict(self.weights), dict(self.momentum), dict(self.pending)
        is_due = self.arrivals + 1 >= replicas
        for name, gradient in delta.items():
            weights[name] = torch.sub(weights[name], gradient, alpha=rate / replicas)
            if beta:
                pending[name] = _decayed_sum(gradient, pending.get(name), 1.0)
            if beta and is_due:
                mean = pending.pop(name).div_(self.arrivals + 1)
                momentum[name] = _decayed_sum(mean, momentum.get(name), beta)
                weights[name].sub_(momentum[name], alpha=rate * beta)
        arrivals = 0 if is_due else self.arrivals + 1
        return replace(self, weights=weights, momentum=momentum, pending=pending, arrivals=arrivals)

    def with_followers(self, values: Tensors, thawed: Collection[str]) -> "GlobalState":
        """The `thawed` ones are the outer optimizer's from now on."""
        followers = self.followers | values
        admitted = {name: followers.pop(name) for name in thawed if name in followers}
        return replace(self, weights=self.weights | admitted, followers=followers)


@dataclass(eq=False)
class Offer:
    """A replica's progress since it last took the global weights."""

    rounds: int
    """Of the state that it took."""
    work: int = 0
    deltas: Tensors = field(default_factory=dict)
    """Empty if the replica has not moved, or has diverged."""
    squares: float = 0.0
    followers: Tensors = field(default_factory=dict)
    """Those that have changed."""
    checksums: dict[str, int] = field(default_factory=dict)
    """Of all followers."""
    thawed: list[str] = field(default_factory=list)
    frozen: dict[str, bool] = field(default_factory=dict)
    """The outer optimizer's parameters that are frozen now, and whether each has moved."""


def _decayed_sum(new: Tensor, old: Tensor | None, decay: float) -> Tensor:
    return new.clone() if old is None else torch.add(new, old, alpha=decay)
