"""The outer optimizer: its settings, and its state for a set of parameters."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_dp.comm.codecs import Codec, Segment
from lightning_dp.comm.lanes import drain, host_buffer
from lightning_dp.replicas.link import HOST, Link
from lightning_dp.replicas.weights import ReplicaWeights


@dataclass(frozen=True)
class Settings:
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

    def __init__(self, names: Sequence[str], weights: ReplicaWeights, link: Link, settings: Settings) -> None:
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
