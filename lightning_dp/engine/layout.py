"""Which tensors share a bucket, and which rank owns which elements.

A bucket is a flat buffer of several tensors, so that one collective serves them all. Under ZeRO it is cut
into one shard for each rank. With `Split.EVEN` and two ranks, each rank steps a part of `b`:

    tensors  |   a   |       b       |  c  | padding |
    shards   |    rank 0 steps    |   rank 1 steps   |

`plan_buckets` is a pure function of sizes, so all ranks compute the same plans without communication. A
`ParamView` then locates one real parameter in a planned bucket. Nothing here allocates a bucket.
"""

import heapq
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from lightning_dp.comm.bounds import Bounds, OwnedBounds, even_bounds
from lightning_dp.comm.codecs import Segment

ALIGNMENT_BYTES = 64
_SMALL_UNIT_BYTES = 2**17  # Up to this size, a collective costs little more than its launch and latency.
_MERGED_UNIT_BYTES = 2**20

# The range of a tensor's elements that each rank holds, or None if every rank holds all of them.
Holders = Mapping[int, range] | None


class Split(Enum):
    """How a bucket is divided among the ranks."""

    REPLICATED = auto()  # Every rank steps the whole bucket.
    EVEN = auto()  # Equal shards that cut through tensors, for element-wise optimizers such as Adam.
    WHOLE_TENSORS = auto()  # Each tensor is on one rank, for optimizers such as LAMB that need all of it.


@dataclass(frozen=True)
class BucketKey:
    """What tensors must have in common to share a bucket."""

    dtype: torch.dtype
    split: Split
    optimizers: tuple[int, ...] = ()  # The positions of the optimizers that step them.
    movable: bool = True  # False if they must stay in their own memory, as overlapping parameters must.
    unit: int | None = None  # At stage 3, the number of the unit with which they are unsharded.
    trainable: bool = True
    sparse: bool = False  # Whether the gradients stay sparse.
    block: int = 1  # A tensor is cut only at multiples of this many elements. See Note [Quantised state].


@dataclass(frozen=True)
class TensorSpec:
    """All that planning needs to know about a parameter."""

    index: int
    numel: int
    bucket_key: BucketKey


@dataclass(frozen=True)
class BucketPlan:
    """The layout of one bucket, which is the same on all ranks. Offsets and bounds count elements."""

    bucket_key: BucketKey
    tensors: tuple[TensorSpec, ...]
    offsets: tuple[int, ...]
    bounds: Bounds  # Where each rank's shard starts, and then where the bucket ends.

    @property
    def numel(self) -> int:
        return self.bounds[-1]

    @cached_property
    def sharded(self) -> bool:
        return self.bucket_key.split is not Split.REPLICATED

    def shard_range(self, rank: int) -> range:
        """The part of the bucket that `rank` steps."""
        return range(self.bounds[rank], self.bounds[rank + 1]) if self.sharded else range(self.numel)

    def local_range(self, position: int, rank: int) -> range:
        """The elements of the tensor at `position` that lie in `rank`'s shard."""
        shard_range, offset = self.shard_range(rank), self.offsets[position]
        in_tensor = range(shard_range.start - offset, shard_range.stop - offset)
        return overlap(in_tensor, range(self.tensors[position].numel))

    def holders(self, position: int) -> Holders:
        if not self.sharded:
            return None
        return Slices(self.bounds, self.offsets[position], self.tensors[position].numel)


@dataclass(frozen=True)
class Slices(Mapping[int, range]):
    """The `Holders` of a tensor in a bucket. It computes ranges on demand, as there may be many ranks."""

    bounds: Bounds
    offset: int
    numel: int

    def ranks_holding(self, elements: range) -> range:
        if not elements:
            return range(0)
        first, last = (bisect_right(self.bounds, self.offset + elements[end]) - 1 for end in (0, -1))
        return range(first, last + 1)

    def __getitem__(self, rank: int) -> range:
        chunk = range(self.bounds[rank] - self.offset, self.bounds[rank + 1] - self.offset)
        if elements := overlap(chunk, range(self.numel)):
            return elements
        raise KeyError(rank)

    def __iter__(self) -> Iterator[int]:
        return iter(self.ranks_holding(range(self.numel)))

    def __len__(self) -> int:
        return len(self.ranks_holding(range(self.numel)))


def holders_of(holders: Mapping[int, range], elements: range) -> dict[int, range]:
    """Return the part of `elements` that each rank holds, for the ranks that hold any."""
    ranks = holders.ranks_holding(elements) if isinstance(holders, Slices) else holders
    return {rank: part for rank in ranks if (part := overlap(holders[rank], elements))}


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop)) or range(0)


def plan_buckets(tensors: Sequence[TensorSpec], world_size: int, cap_bytes: int) -> list[BucketPlan]:
    """Put `tensors`, given in the order in which their gradients arrive, into buckets.

    The plans come in the order in which backward completes them, so reductions can start early.
    """
    arrival = {tensor.index: position for position, tensor in enumerate(tensors)}
    by_key: dict[BucketKey, list[TensorSpec]] = {}
    by_optimizer: dict[tuple[int, ...], list[TensorSpec]] = {}
    merged = _merge_small_units(tensors, min(cap_bytes, _MERGED_UNIT_BYTES))
    for tensor in tensors:
        by_key.setdefault(merged.get(tensor.bucket_key, tensor.bucket_key), []).append(tensor)
        if tensor.bucket_key.split is Split.WHOLE_TENSORS:
            by_optimizer.setdefault(tensor.bucket_key.optimizers, []).append(tensor)
    # Balance across bucket keys, or at stage 3 the largest tensor of every block would go to rank 0.
    owners = {key: _balance(members, world_size) for key, members in by_optimizer.items()}
    plans = []
    for bucket_key, members in by_key.items():
        ranks = owners[bucket_key.optimizers] if bucket_key.split is Split.WHOLE_TENSORS else None
        if bucket_key.unit is None:
            runs = list(_split_by_size(members, cap_bytes))
        else:  # A unit takes one collective, and its order does not depend on the arrivals.
            runs = [sorted(members, key=lambda tensor: -tensor.index)]
        plans += [_arrange(bucket_key, run, world_size, ranks) for run in runs]
    return sorted(plans, key=lambda plan: max(arrival[tensor.index] for tensor in plan.tensors))


def _merge_small_units(tensors: Sequence[TensorSpec], limit: int) -> dict[BucketKey, BucketKey]:
    """Let small neighbours share buckets, up to `limit` bytes. Return the key that replaces each of theirs.

    A tensor keeps its own key, which so tells from which unit it came.
    """
    units: dict[int, Counter[BucketKey]] = {}
    for tensor in tensors:
        if (key := tensor.bucket_key).unit is not None:
            units.setdefault(key.unit, Counter())[key] += _padded(tensor) * key.dtype.itemsize
    merged: dict[BucketKey, BucketKey] = {}
    first, size, in_run = 0, 0, set[BucketKey]()
    for number, sizes in sorted(units.items()):
        if sizes.total() > _SMALL_UNIT_BYTES:
            in_run = set()
            continue
        # Units with no kind of bucket in common would save no collective.
        if size + sizes.total() > limit or in_run.isdisjoint(replace(key, unit=first) for key in sizes):
            first, size, in_run = number, 0, set()
        size += sizes.total()
        for key in sizes:
            in_run.add(merged.setdefault(key, replace(key, unit=first)))
    return merged


def _split_by_size(tensors: list[TensorSpec], cap_bytes: int) -> Iterator[list[TensorSpec]]:
    run: list[TensorSpec] = []
    size = 0
    for tensor in tensors:
        nbytes = _padded(tensor) * tensor.bucket_key.dtype.itemsize
        if run and size + nbytes > cap_bytes:
            yield run
            run, size = [], 0
        run.append(tensor)
        size += nbytes
    yield run


def _balance(tensors: list[TensorSpec], world_size: int) -> dict[int, int]:
    """Give each tensor, largest first, to the rank that holds least so far."""
    loads = [(0, rank) for rank in range(min(world_size, len(tensors)))]
    ranks = {}
    for tensor in sorted(tensors, key=lambda tensor: (-tensor.numel, tensor.index)):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + tensor.numel, rank))
        ranks[tensor.index] = rank
    return ranks


def _arrange(
    bucket_key: BucketKey, tensors: list[TensorSpec], world_size: int, ranks: dict[int, int] | None
) -> BucketPlan:
    """Place `tensors` in one bucket. `ranks` has the owner of each, or is None for equal shards."""
    if ranks is not None:
        tensors = sorted(tensors, key=lambda tensor: ranks[tensor.index])
    *offsets, end = accumulate(map(_padded, tensors), initial=0)
    if ranks is None:
        bounds = even_bounds(_round_up(end, world_size * _alignment(bucket_key)), world_size)
    else:
        sizes: Counter[int] = Counter()
        for tensor in tensors:
            sizes[ranks[tensor.index]] += _padded(tensor)
        bounds = OwnedBounds.of(sizes, world_size)
    return BucketPlan(bucket_key, tuple(tensors), tuple(offsets), bounds)


def _alignment(bucket_key: BucketKey) -> int:
    return math.lcm(ALIGNMENT_BYTES // bucket_key.dtype.itemsize, bucket_key.block)


def _padded(tensor: TensorSpec) -> int:
    return _round_up(tensor.numel, _alignment(tensor.bucket_key))


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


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

    def shape_of(self, elements: range) -> torch.Size:
        """The shape of a shard, which is flat unless it is the whole tensor."""
        return self.shape if elements == self.everything else torch.Size([len(elements)])

    def view(self, flat: Tensor, start: int, elements: range) -> Tensor:
        """View `flat`, from `start` on, as the given `elements` of this tensor."""
        if elements == self.everything:
            return flat.as_strided(self.shape, self.stride, int(flat.storage_offset()) + start)
        return flat[start : start + len(elements)]

    def flatten(self, whole: Tensor) -> Tensor:
        if whole.stride() != self.stride:
            whole = whole.new_empty_strided(self.shape, self.stride).copy_(whole)
        return whole.as_strided((whole.numel(),), (1,))


@dataclass(frozen=True, eq=False)
class ParamView:
    """Where one parameter lies in its bucket, and in this rank's shard of that bucket."""

    index: int  # The parameter's number, which is the same on all ranks and in all layouts.
    name: str
    param: Tensor
    geometry: Geometry
    position: int  # Its place among the tensors of its bucket.
    offset: int  # Where it starts in the full bucket.
    local_range: range  # The elements of the parameter that this rank steps.
    shard_offset: int  # Where those elements start in this rank's shard.

    def whole_in(self, bucket: Tensor) -> Tensor:
        return self.geometry.view(bucket, self.offset, self.geometry.everything)

    def shard_in(self, shard: Tensor) -> Tensor:
        return self.geometry.view(shard, self.shard_offset, self.local_range)


def make_param_views(
    plan: BucketPlan, rank: int, params: Sequence[tuple[str, Tensor, Geometry]]
) -> list[ParamView]:
    param_views = []
    for position, (name, param, geometry) in enumerate(params):
        offset, elements = plan.offsets[position], plan.local_range(position, rank)
        start = offset + elements.start - plan.shard_range(rank).start if elements else 0
        index = plan.tensors[position].index
        param_views.append(ParamView(index, name, param, geometry, position, offset, elements, start))
    return param_views


@dataclass(frozen=True)
class LocalShard:
    """What one rank holds of a sharded tensor. No two ranks hold the same element."""

    geometry: Geometry
    elements: range  # They are counted in the order of `geometry.flatten`, and may be empty.
    values: Tensor  # Its shape is `geometry.shape_of(elements)`. It may be on any device, or on disk.


def segments_of(param_views: Sequence[ParamView]) -> list[Segment]:
    """Describe a bucket's tensors to a codec, with dimensions in the order that they have in memory."""
    segments = []
    for view in param_views:
        shape, stride = view.geometry.shape, view.geometry.stride
        order = sorted(range(len(shape)), key=lambda dim: -stride[dim])
        segments.append(Segment(view.name, view.offset, [shape[dim] for dim in order]))
    return segments
