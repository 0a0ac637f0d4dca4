"""How a flat buffer is divided among the ranks, in memory and time that do not grow with their number."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

# Rank r's chunk is [bounds[r], bounds[r + 1]). Chunks may be uneven or empty. Even bounds are a `range`.
Bounds = Sequence[int]


@dataclass(frozen=True)
class OwnedBounds(Sequence[int]):
    """Bounds that list only the ranks whose chunks are not empty."""

    world_size: int
    owners: tuple[int, ...]
    starts: tuple[int, ...]
    """Where each owner's chunk starts, followed by the end of the buffer."""

    @classmethod
    def of(cls, sizes: Mapping[int, int], world_size: int) -> "OwnedBounds":
        owners = tuple(sorted(rank for rank, size in sizes.items() if size))
        return cls(world_size, owners, tuple(accumulate((sizes[rank] for rank in owners), initial=0)))

    def __len__(self) -> int:
        return self.world_size + 1

    def __getitem__(self, index: Any) -> Any:
        return self.starts[bisect_left(self.owners, range(len(self))[index])]


def even_bounds(numel: int, world_size: int) -> Bounds:
    """Return bounds of equal chunks. `numel` must be a multiple of `world_size`."""
    return range(0, numel + 1, numel // world_size) if numel else OwnedBounds.of({}, world_size)


def filled_chunks(bounds: Bounds) -> dict[int, slice]:
    """Return the chunks that are not empty, by rank."""
    if isinstance(bounds, OwnedBounds):
        return {rank: slice(*ends) for rank, ends in zip(bounds.owners, pairwise(bounds.starts), strict=True)}
    return {rank: slice(start, stop) for rank, (start, stop) in enumerate(pairwise(bounds)) if stop > start}


def chunk_of(buffer: Tensor, bounds: Bounds, rank: int) -> Tensor:
    return buffer[bounds[rank] : bounds[rank + 1]]


def all_chunks(buffer: Tensor, bounds: Bounds) -> list[Tensor]:
    """Return a view for each rank. Use it only in small groups, since its cost grows with their size."""
    return [buffer[start:stop] for start, stop in pairwise(bounds)]
