"""The outer optimizer: its settings, and its state for a set of parameters.

The global state, what a replica offers to it, and the rules by which it moves.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lightning_dp.comm.codecs import Codec, Segment
from lightning_dp.comm.streams import drain, host_buffer
from lightning_dp.diloco.groups import HOST, ReplicaLink
from lightning_dp.diloco.weights import ReplicaWeights


@dataclass(frozen=True)
class RoundSettings:
    sync_every: int
    outer_lr: float
    outer_momentum: float
    fragments: int
    overlap_steps: int
    local_share: float
    """How much of its own weights a replica keeps when a result lands."""
    codec: Codec | None


def balance(sizes: Mapping[str, int], count: int) -> list[list[str]]:
    """`count` sets of about equal size. Equal tensors are dealt in turn, so each set strides the layers."""
    totals, places = [0] * count, {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        places[name] = lightest = totals.index(min(totals))
        totals[lightest] += sizes[name]
    return [[name for name in sizes if places[name] == number] for number in range(count)]


class OuterState:
    """Global weights and momentum in host memory. A replica's ranks divide the tensors between them."""

    def __init__(
        self, names: Sequence[str], weights: ReplicaWeights, link: ReplicaLink, settings: RoundSettings
    ) -> None:
        """The tensors must have one precision. Their present values become the global ones."""
        self._weights, self._settings = weights, settings
        templates = {name: weights.template(name) for name in names}
        owned = balance({name: t.numel() for name, t in templates.items()}, weights.control.world_size)
        owners = {name: rank for rank, share in enumerate(owned) for name in share}
        self.owners = {name: owners[name] for name in names}
        self.segments: dict[str, Segment] = {}
        """Those that this rank owns."""
        self._numel, self._dtype = 0, templates[names[0]].dtype
        for name in owned[weights.control.rank]:
            self.segments[name] = Segment(name, self._numel, tuple(templates[name].shape))
            self._numel += templates[name].numel()
        self.anchor = self.read_local(pinned=False)
        self.momentum = torch.zeros_like(self.anchor) if settings.outer_momentum else None
        self.channel = None
        if settings.codec is not None and self._numel:
            self.channel = settings.codec.open(link.transport, self._numel, list(self.segments.values()))

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        return {name: segment.within(flat) for name, segment in self.segments.items()}

    def read_local(self, pinned: bool = True) -> Tensor:
        """A copy of the replica's present weights."""
        device = self._weights.device
        flat = host_buffer(self._numel, self._dtype, device if pinned else HOST)
        for name, owner in self.owners.items():
            if (values := self._weights.read(name, owner)) is not None:
                place = self.segments[name].within(flat)
                if values.shape != place.shape:
                    raise RuntimeError(f"Parameter '{name}' changed its shape during training.")
                place.copy_(values, non_blocking=True)
        drain(device)
        return flat

    def step(self, delta: Tensor, plain: Collection[str], still: Collection[str]) -> None:
        """Nesterov's rule, but the `plain` tensors take the replicas' mean and the `still` ones stay."""
        rate, beta = self._settings.outer_lr, self._settings.outer_momentum
        for name, segment in self.segments.items():
            anchor, gradient = segment.within(self.anchor), segment.within(delta)
            if name in still:
                continue
            if name in plain:
                anchor.sub_(gradient)
                continue
            anchor.sub_(gradient, alpha=rate)
            if self.momentum is not None:
                momentum = segment.within(self.momentum)
                anchor.sub_(torch.add(gradient, momentum, alpha=beta, out=momentum), alpha=rate * beta)

    def land(self, local_share: float = 0.0, plain: Collection[str] = ()) -> None:
        """Move the replica to the global weights, keeping `local_share` of its own."""
        anchors = self.views(self.anchor)
        for name, owner in self.owners.items():
            values = anchors.get(name)
            if local_share and name not in plain and (local := self._weights.read(name, owner)) is not None:
                values = torch.lerp(anchors[name].to(local.device), local, local_share)
            self._weights.write(name, values, owner)


def squared_norm(flat: Tensor) -> float:
    """In pieces, since one long fp32 sum loses digits."""
    norms = (float(torch.linalg.vector_norm(part)) for part in flat.split(2**18))
    return math.fsum(norm * norm for norm in norms)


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

    def stepped(self, delta: Mapping[str, Tensor], settings: RoundSettings) -> "GlobalState":
        """Nesterov's rule."""
        rate, beta = settings.outer_lr, settings.outer_momentum
        weights, momentum = dict(self.weights), dict(self.momentum)
        for name, gradient in delta.items():
            weights[name] = torch.sub(weights[name], gradient, alpha=rate)
            if beta:
                momentum[name] = _decayed_sum(gradient, momentum.get(name), beta)
                weights[name].sub_(momentum[name], alpha=rate * beta)
        return replace(self, weights=weights, momentum=momentum)

    def after_arrival(
        self, delta: Mapping[str, Tensor], settings: RoundSettings, replicas: int
    ) -> "GlobalState":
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
