"""Cut a flat buffer into blocks that never span two tensors, and copy them in and out."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_dp.comm.bounds import Bounds
from lightning_dp.comm.codecs.channel import Segment


class Blocks:
    """Ranges of a buffer as the rows of a matrix. Each range starts a row, and zeros fill its last."""

    def __init__(self, ranges: Iterable[range], block_size: int) -> None:
        self.ranges = list(ranges)
        self._block_size = block_size
        *self._starts, numel = accumulate((_rows(r, block_size) * block_size for r in self.ranges), initial=0)
        self.rows = numel // block_size
        self._is_plain = len(self.ranges) == 1 and len(self.ranges[0]) == numel

    def read(self, buffer: Tensor, plus: Tensor | None = None) -> Tensor:
        """The blocks of `buffer + plus` in fp32, which may be a view of `buffer`."""
        if self._is_plain:
            flat = self._within(buffer)[0].float()
            if plus is not None:
                flat = flat + self._within(plus)[0]
        else:
            flat = buffer.new_zeros(self.rows * self._block_size, dtype=torch.float32)
            if self.ranges:
                torch._foreach_copy_(self._parts(flat), self._within(buffer))
                if plus is not None:
                    torch._foreach_add_(self._parts(flat), self._within(plus))
        return flat.view(self.rows, self._block_size)

    def write(self, blocks: Tensor, buffer: Tensor, start: int = 0, add: bool = False) -> None:
        """`buffer` may be only the chunk that begins at `start`."""
        if self.ranges:
            write = torch._foreach_add_ if add else torch._foreach_copy_
            write(self._within(buffer, start), self._parts(blocks.reshape(-1)))

    def add(self, blocks: Tensor, others: Tensor) -> None:
        """Add `others` to `blocks`, but leave the padding at zero."""
        if self.ranges:
            torch._foreach_add_(self._parts(blocks.view(-1)), self._parts(others.reshape(-1)))

    def clear(self, buffer: Tensor) -> None:
        if self.ranges:
            torch._foreach_zero_(self._within(buffer))

    def _within(self, buffer: Tensor, start: int = 0) -> list[Tensor]:
        return [buffer[r.start - start : r.stop - start] for r in self.ranges]

    def _parts(self, flat: Tensor) -> list[Tensor]:
        return [flat[start : start + len(r)] for start, r in zip(self._starts, self.ranges, strict=True)]


class Turn(NamedTuple):
    """A piece of every rank's chunk."""

    own: Blocks
    others: Blocks
    """In the order of the ranks."""
    rows: list[int]
    """How many of `others` are each rank's."""


def plan_turns(
    segments: Sequence[Segment], bounds: Bounds, rank: int, block_size: int, piece_numel: int
) -> list[Turn]:
    """Ranks get the same number of turns, in each of which they send about `piece_numel` elements."""
    rows = max(1, piece_numel // block_size // max(len(bounds) - 2, 1))
    chunks = (_ranges(segments, start, stop, block_size) for start, stop in pairwise(bounds))
    turns = []
    for pieces in zip_longest(*(_pieces(chunk, rows, block_size) for chunk in chunks), fillvalue=()):
        others = [() if peer == rank else piece for peer, piece in enumerate(pieces)]
        counts = [sum(_rows(r, block_size) for r in piece) for piece in others]
        joined = Blocks((r for piece in others for r in piece), block_size)
        turns.append(Turn(Blocks(pieces[rank], block_size), joined, counts))
    return turns


def even_bounds(segments: Sequence[Segment], numel: int, world_size: int, block_size: int) -> Bounds:
    """Chunks with nearly equal numbers of blocks."""
    starts = [range(segment.offset, segment.stop, block_size) for segment in segments]
    total = sum(map(len, starts))
    bounds, passed = [0], 0
    for blocks in starts:
        while len(bounds) < world_size and (first := total * len(bounds) // world_size - passed) < len(
            blocks
        ):
            bounds.append(blocks[first])
        passed += len(blocks)
    return bounds + [numel] * (world_size + 1 - len(bounds))


def _ranges(segments: Sequence[Segment], start: int, stop: int, block_size: int) -> list[range]:
    """What the segments have in a chunk. Neighbours that meet at the end of a block are joined."""
    ranges: list[range] = []
    for segment in segments:
        if part := range(max(segment.offset, start), min(segment.stop, stop)):
            if ranges and ranges[-1].stop == part.start and len(ranges[-1]) % block_size == 0:
                part = range(ranges.pop().start, part.stop)
            ranges.append(part)
    return ranges


def _pieces(ranges: list[range], rows: int, block_size: int) -> Iterator[Sequence[range]]:
    piece: list[range] = []
    room = rows
    for rest in ranges:
        while rest:
            piece.append(rest[: room * block_size])
            rest, room = rest[room * block_size :], room - _rows(piece[-1], block_size)
            if not room:
                yield piece
                piece, room = [], rows
    if piece:
        yield piece


def _rows(elements: range, block_size: int) -> int:
    return -(-len(elements) // block_size)
