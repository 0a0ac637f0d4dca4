"""Reduce-scatter and all-gather in log N messages between neighbours. See Note [Neighbours].

After the gather's round with distance d, a rank has the 2d chunks from its own on, wrapping around. A
reduction runs the same rounds backwards. Both send each byte once, as a ring does.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_dp.comm.bounds import Bounds
from lightning_dp.comm.topology import distances

# Starts receives and sends, each a tensor and a peer.
Post = Callable[[Sequence[tuple[Tensor, int]], Sequence[tuple[Tensor, int]]], list[dist.Work]]


def all_gather(buffer: Tensor, bounds: Bounds, rank: int, post: Post) -> None:
    size = len(bounds) - 1
    for distance in distances(size):
        count = min(distance, size - distance)
        ahead, behind = (rank + distance) % size, (rank - distance) % size
        receives = [(part, ahead) for part in _run_of_chunks(buffer, bounds, ahead, count)]
        for work in post(receives, [(part, behind) for part in _run_of_chunks(buffer, bounds, rank, count)]):
            work.wait()


def sum_chunks(buffer: Tensor, bounds: Bounds, rank: int, post: Post) -> None:
    """Leave the sum over the ranks in this rank's chunk."""
    size = len(bounds) - 1
    for distance in reversed(distances(size)):
        count = min(distance, size - distance)
        ahead, behind = (rank + distance) % size, (rank - distance) % size
        kept = _run_of_chunks(buffer, bounds, rank, count)
        receives = [(torch.empty_like(part), behind) for part in kept]
        for work in post(receives, [(part, ahead) for part in _run_of_chunks(buffer, bounds, ahead, count)]):
            work.wait()
        for part, (received, _) in zip(kept, receives, strict=True):
            part.add_(received)


def _run_of_chunks(buffer: Tensor, bounds: Bounds, first: int, count: int) -> list[Tensor]:
    size = len(bounds) - 1
    before_end = buffer[bounds[first] : bounds[min(first + count, size)]]
    return [part for part in (before_end, buffer[: bounds[max(first + count - size, 0)]]) if len(part)]
