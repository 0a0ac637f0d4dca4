"""A parameter's place in a bucket."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lightning_dp.engine.layout import BucketPlan


@dataclass(frozen=True)
class Geometry:
    """How a tensor maps to a flat run of elements. Strides are kept, so `channels_last` survives."""

    shape: torch.Size
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tensor.shape, torch.empty_like(tensor, device="meta").stride())

    @cached_property
    def everything(self) -> range:
        return range(self.shape.numel())

    def shape_of(self, piece: range) -> torch.Size:
        """A piece is flat, unless it is the whole tensor."""
        return self.shape if piece == self.everything else torch.Size([len(piece)])

    def view(self, flat: Tensor, start: int, piece: range) -> Tensor:
        """The elements of `flat` from `start` on, as `piece` of this tensor."""
        if piece == self.everything:
            return flat.as_strided(self.shape, self.stride, int(flat.storage_offset()) + start)
        return flat[start : start + len(piece)]

    def flatten(self, whole: Tensor) -> Tensor:
        if whole.stride() != self.stride:
            whole = whole.new_empty_strided(self.shape, self.stride).copy_(whole)
        return whole.as_strided((whole.numel(),), (1,))


@dataclass(frozen=True, eq=False)
class Slot:
    index: int
    """The parameter's number, which is the same on all ranks and in all layouts."""
    name: str
    param: Tensor
    geometry: Geometry
    position: int
    offset: int
    piece: range
    """The elements that this rank steps."""
    shard_offset: int

    def whole_in(self, bucket: Tensor) -> Tensor:
        return self.geometry.view(bucket, self.offset, self.geometry.everything)

    def piece_in(self, shard: Tensor) -> Tensor:
        return self.geometry.view(shard, self.shard_offset, self.piece)


def make_slots(plan: BucketPlan, rank: int, params: Sequence[tuple[str, Tensor, Geometry]]) -> list[Slot]:
    slots = []
    for position, (name, param, geometry) in enumerate(params):
        offset, piece = plan.offsets[position], plan.piece(position, rank)
        start = offset + piece.start - plan.span(rank).start if piece else 0
        slots.append(
            Slot(plan.tensors[position].index, name, param, geometry, position, offset, piece, start)
        )
    return slots


@dataclass(frozen=True)
class Piece:
    """What one rank holds of a sharded tensor. No two ranks hold the same element."""

    geometry: Geometry
    elements: range
    """In the order of `geometry.flatten`. It may be empty."""
    values: Tensor
    """Shaped as `geometry.shape_of(elements)`. It may be on any device, or mapped from a swap file."""
