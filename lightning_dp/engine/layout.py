"""Which tensors share a bucket, and which rank holds what. Pure data: no tensors and no process group."""

import heapq
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate

import torch

ALIGNMENT_BYTES = 64

# The range of a tensor's elements that each rank holds, or None when every rank holds all of them.
Holders = dict[int, range] | None


class Split(Enum):
    REPLICATED = auto()
    EVEN = auto()
    """Equal slices of a bucket, cutting through tensors."""
    WHOLE_TENSORS = auto()
    """Each tensor on one rank."""


@dataclass(frozen=True)
class Family:
    """What the tensors of a bucket have in common."""

    dtype: torch.dtype
    split: Split
    optimizers: tuple[int, ...] = ()
    movable: bool = True
    """False for parameters that must stay in the memory that they are in."""
    unit: int | None = None
    """At stage 3, the number of the unit with which they are gathered and released."""
    trainable: bool = True
    sparse: bool = False
    """Whether the gradients stay sparse."""


@dataclass(frozen=True)
class TensorSpec:
    index: int
    numel: int
    family: Family


@dataclass(frozen=True)
class BucketPlan:
    family: Family
    tensors: tuple[TensorSpec, ...]
    offsets: tuple[int, ...]
    bounds: Sequence[int]
    """Where each rank's chunk starts, then where the bucket ends."""

    @property
    def numel(self) -> int:
        return self.bounds[-1]

    @property
    def sharded(self) -> bool:
        return self.family.split is not Split.REPLICATED

    def span(self, rank: int) -> range:
        """The part of the bucket that `rank` steps."""
        return range(self.bounds[rank], self.bounds[rank + 1]) if self.sharded else range(self.numel)

    def piece(self, position: int, rank: int) -> range:
        """The elements of one tensor that lie in `rank`'s span."""
        span, offset = self.span(rank), self.offsets[position]
        return overlap(range(span.start - offset, span.stop - offset), range(self.tensors[position].numel))

    def holders(self, position: int) -> Holders:
        if not self.sharded:
            return None
        start = self.offsets[position]
        first = bisect_right(self.bounds, start) - 1
        last = bisect_right(self.bounds, start + self.tensors[position].numel - 1) - 1
        return {rank: piece for rank in range(first, last + 1) if (piece := self.piece(position, rank))}


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop)) or range(0)


def plan_buckets(tensors: Sequence[TensorSpec], world_size: int, cap_bytes: int) -> list[BucketPlan]:
    """Bucket `tensors`, given in the order in which their gradients arrive, in the order that they fill."""
    arrival = {tensor.index: position for position, tensor in enumerate(tensors)}
    families: dict[Family, list[TensorSpec]] = {}
    by_optimizer: dict[tuple[int, ...], list[TensorSpec]] = {}
    for tensor in tensors:
        families.setdefault(tensor.family, []).append(tensor)
        if tensor.family.split is Split.WHOLE_TENSORS:
            by_optimizer.setdefault(tensor.family.optimizers, []).append(tensor)
    # Across families, or at stage 3 the largest tensor of every block would go to rank 0.
    owners = {key: _balance(members, world_size) for key, members in by_optimizer.items()}
    plans = []
    for family, members in families.items():
        cap = cap_bytes
        if family.unit is not None:
            members.sort(key=lambda tensor: -tensor.index)  # so that learning the order moves no shard
            # In thirds, gradients in flight take less room than the gathered block does.
            third = sum(map(_padded, members)) * family.dtype.itemsize // 3
            cap = min(cap, max(third, cap // 8))
        ranks = owners[family.optimizers] if family.split is Split.WHOLE_TENSORS else None
        plans += [_arrange(run, world_size, ranks) for run in _runs(members, cap)]
    return sorted(plans, key=lambda plan: max(arrival[tensor.index] for tensor in plan.tensors))


def _runs(tensors: list[TensorSpec], cap_bytes: int) -> Iterator[list[TensorSpec]]:
    run: list[TensorSpec] = []
    size = 0
    for tensor in tensors:
        nbytes = _padded(tensor) * tensor.family.dtype.itemsize
        if run and size + nbytes > cap_bytes:
            yield run
            run, size = [], 0
        run.append(tensor)
        size += nbytes
    yield run


def _balance(tensors: list[TensorSpec], world_size: int) -> dict[int, int]:
    """Give each tensor, largest first, to the rank that holds least so far."""
    loads = [(0, rank) for rank in range(world_size)]
    ranks = {}
    for tensor in sorted(tensors, key=lambda tensor: (-tensor.numel, tensor.index)):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + tensor.numel, rank))
        ranks[tensor.index] = rank
    return ranks


def _arrange(tensors: list[TensorSpec], world_size: int, ranks: dict[int, int] | None) -> BucketPlan:
    family = tensors[0].family
    if ranks is not None:
        tensors = sorted(tensors, key=lambda tensor: ranks[tensor.index])
    *offsets, end = accumulate(map(_padded, tensors), initial=0)
    bounds: Sequence[int]
    if ranks is None:
        chunk = _round_up(end, world_size * _alignment(family)) // world_size
        bounds = range(0, chunk * world_size + 1, chunk)
    else:
        sizes = [0] * world_size
        for tensor in tensors:
            sizes[ranks[tensor.index]] += _padded(tensor)
        bounds = tuple(accumulate(sizes, initial=0))
    return BucketPlan(family, tuple(tensors), tuple(offsets), bounds)


def _alignment(family: Family) -> int:
    return ALIGNMENT_BYTES // family.dtype.itemsize


def _padded(tensor: TensorSpec) -> int:
    return _round_up(tensor.numel, _alignment(tensor.family))


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
