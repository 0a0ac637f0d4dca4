"""DiLoCo's outer optimizer. Its gradient is a *delta*: the global weights minus a replica's weights.

`nesterov` is the update rule. `OuterState` applies it in place for fixed replicas, and `GlobalState` applies
it to copies for elastic ones.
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

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class RoundSettings:
    """The strategy's arguments that say when replicas synchronize, and how the outer optimizer steps."""

    sync_every: int
    outer_lr: float
    outer_momentum: float
    fragments: int
    overlap_steps: int
    local_share: float  # How much of its own weights a replica keeps when it applies a result.
    codec: Codec | None


def nesterov(
    weights: Tensor,
    delta: Tensor,
    momentum: Tensor | None,
    mean_delta: Tensor | None,
    settings: RoundSettings,
    *,
    delay: int = 1,
    in_place: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Take one step of SGD with Nesterov momentum, and return the new weights and momentum.

    Ordinarily `mean_delta` is `delta`. In the delayed form, it is the mean of the last `delay` deltas in
    every `delay`-th step, and None in the steps between, which neither use nor change the momentum.
    """
    rate, beta = settings.outer_lr, settings.outer_momentum
    weights = torch.sub(weights, delta, alpha=rate / delay, out=weights if in_place else None)
    if not beta or mean_delta is None:
        return weights, momentum
    if momentum is None:
        momentum = mean_delta.clone()
    else:
        momentum = torch.add(mean_delta, momentum, alpha=beta, out=momentum if in_place else None)
    return weights.sub_(momentum, alpha=rate * beta), momentum


def balance(sizes: Mapping[str, int], count: int) -> list[list[str]]:
    """Split tensors into `count` sets of about equal size. Equal tensors go to the sets in turn."""
    totals, places = [0] * count, {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        places[name] = lightest = totals.index(min(totals))
        totals[lightest] += sizes[name]
    return [[name for name in sizes if places[name] == number] for number in range(count)]


class OuterState:
    """The global weights (`anchor`) and momentum of some parameters, in flat host buffers, for `Rounds`.

    The ranks of a replica divide the parameters between them.
    """

    def __init__(
        self, names: Sequence[str], weights: ReplicaWeights, link: ReplicaLink, settings: RoundSettings
    ) -> None:
        """The tensors must have one dtype. Their present values become the global weights."""
        self._weights, self._settings = weights, settings
        templates = {name: weights.template(name) for name in names}
        owned = balance({name: t.numel() for name, t in templates.items()}, weights.control.world_size)
        owners = {name: rank for rank, share in enumerate(owned) for name in share}
        self.owners = {name: owners[name] for name in names}
        self.segments: dict[str, Segment] = {}  # Only the parameters that this rank owns.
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
        """Copy the replica's present values of the parameters that this rank owns into a new flat buffer."""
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

    def step(self, delta: Tensor, plain: Collection[str], unchanged: Collection[str]) -> None:
        """Step the global weights. `plain` tensors take the replicas' mean, and `unchanged` ones stay."""
        for name, segment in self.segments.items():
            anchor, gradient = segment.within(self.anchor), segment.within(delta)
            if name in unchanged:
                continue
            if name in plain:
                anchor.sub_(gradient)
                continue
            momentum = None if self.momentum is None else segment.within(self.momentum)
            nesterov(anchor, gradient, momentum, gradient, self._settings, in_place=True)

    def write_to_model(self, local_share: float = 0.0, plain: Collection[str] = ()) -> None:
        """Write the global weights to the model, blended with `local_share` of the replica's own."""
        anchors = self.views(self.anchor)
        for name, owner in self.owners.items():
            values = anchors.get(name)
            if local_share and name not in plain and (local := self._weights.read(name, owner)) is not None:
                values = torch.lerp(anchors[name].to(local.device), local, local_share)
            self._weights.write(name, values, owner)


def squared_norm(flat: Tensor) -> float:
    """Sum the squares in chunks, because one long fp32 sum loses digits."""
    norms = (float(torch.linalg.vector_norm(part)) for part in flat.split(2**18))
    return math.fsum(norm * norm for norm in norms)


@dataclass(frozen=True, eq=False)
class GlobalState:
    """The global model and momentum of an elastic run, in host memory. Each coordinator has a full copy.

    Its tensors are never written, so a merge that fails leaves no trace.
    """

    weights: Tensors = field(default_factory=dict)  # The parameters that the outer optimizer steps.
    followers: Tensors = field(default_factory=dict)  # Buffers, and frozen parameters that have changed.
    momentum: Tensors = field(default_factory=dict)
    pending: Tensors = field(default_factory=dict)  # The sum of the deltas that delayed momentum still lacks.
    arrivals: int = 0  # How many deltas `pending` holds.
    rounds: int = 0
    work: int = 0  # How many batches went into the last round.
    drift: float = 0.0

    def moved(self, delta: Mapping[str, Tensor]) -> "GlobalState":
        """Return the state with the whole of `delta` subtracted, without momentum."""
        return replace(self, weights=self.weights | {n: self.weights[n] - g for n, g in delta.items()})

    def stepped(self, delta: Tensors, settings: RoundSettings, delay: int | None = None) -> "GlobalState":
        """Return the state after an outer step. Asynchronous runs give a `delay`: see `nesterov`."""
        weights, momentum, pending = dict(self.weights), dict(self.momentum), dict(self.pending)
        arrivals = self.arrivals if delay is None else self.arrivals + 1
        is_due = delay is not None and arrivals >= delay
        for name, gradient in delta.items():
            mean: Tensor | None = gradient
            if delay is not None and settings.outer_momentum:
                pending[name] = gradient + pending[name] if name in pending else gradient.clone()
                mean = pending.pop(name).div_(arrivals) if is_due else None
            old = momentum.get(name)
            weights[name], new = nesterov(weights[name], gradient, old, mean, settings, delay=delay or 1)
            if new is not None:
                momentum[name] = new
        arrivals = 0 if is_due else arrivals
        return replace(self, weights=weights, momentum=momentum, pending=pending, arrivals=arrivals)

    def with_followers(self, values: Tensors, thawed: Collection[str]) -> "GlobalState":
        """Return the state with new values of followers. The `thawed` ones move to the outer optimizer."""
        followers = self.followers | values
        admitted = {name: followers.pop(name) for name in thawed if name in followers}
        return replace(self, weights=self.weights | admitted, followers=followers)


@dataclass(eq=False)
class Offer:
    """What an elastic replica contributes to a merge: its progress since it last took the global weights."""

    rounds: int  # `GlobalState.rounds` of the state that the replica took.
    work: int = 0
    deltas: Tensors = field(default_factory=dict)  # Empty if the replica has not moved, or has diverged.
    squares: float = 0.0  # The squared norm of the deltas.
    followers: Tensors = field(default_factory=dict)  # Only the followers that have changed.
    checksums: dict[str, int] = field(default_factory=dict)  # Every follower has one.
    thawed: list[str] = field(default_factory=list)  # Parameters that were frozen and are trained now.
    frozen: dict[str, bool] = field(default_factory=dict)
    """The outer optimizer's parameters that are frozen now, and whether each has moved."""
