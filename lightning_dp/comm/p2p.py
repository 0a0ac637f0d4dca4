"""Collectives built from sends and receives, which put on the wire only what must go there.

In a small group each rank sends straight to every other. A large group uses recursive doubling between
neighbours (Note [Neighbours]): after the all-gather's step with distance d, a rank has the 2d chunks from its
own on, wrapping around. A reduction runs the same steps backwards. Like a ring, both send each byte once.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_dp.comm.bounds import Bounds, OwnedBounds, all_chunks, chunk_of, even_bounds
from lightning_dp.comm.streams import Job
from lightning_dp.comm.topology import distances, is_large
from lightning_dp.comm.transport import Traffic, Transport

# Peers' contributions arrive in pieces of this total size, so they are summed while still in cache.
_PIECE_BYTES = 3 * 2**20

ByRank = Sequence[Tensor]


class P2PTransport(Transport):
    """Used on the CPU because Gloo's own reduce-scatter is an all-reduce, and sends twice what it must."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, traffic: Traffic) -> None:
        super().__init__(group, device, traffic)
        self._is_large, self._distances = is_large(self.world_size), distances(self.world_size)

    @override
    def exchange(self, outgoing: ByRank, incoming: Tensor, sizes: Sequence[int]) -> Job:
        return partial(_wait, self._post(outgoing, incoming.split(list(sizes))))

    @override
    def _all_reduce(self, buffer: Tensor) -> None:
        if self._is_large:
            self._all_reduce_by_doubling(buffer)
            return
        chunks = buffer.tensor_split(self.world_size)
        returning = []
        for pieces in self._reduce_pieces(chunks, chunks[self.rank], add=False):
            # Sending the mean back now costs less than a gather at the end, when it has left the cache.
            returning += self._post([pieces[self.rank]] * self.world_size, pieces)
        _wait(returning)

    @override
    def _reduce_scatter(self, buffer: Tensor, bounds: Bounds, out: Tensor, add: bool) -> None:
        if self._is_large:
            mean = self._mean_by_halving(buffer, bounds)
            (out.add_ if add else out.copy_)(mean)
            return
        for _ in self._reduce_pieces(all_chunks(buffer, bounds), out, add):
            pass

    @override
    def _all_gather(self, buffer: Tensor, bounds: Bounds) -> None:
        if self._is_large:
            self._all_gather_by_doubling(buffer, bounds)
            return
        chunks = all_chunks(buffer, bounds)
        _wait(self._post([chunks[self.rank]] * self.world_size, chunks))

    def _all_reduce_by_doubling(self, buffer: Tensor) -> None:
        body = len(buffer) - len(buffer) % self.world_size
        for part, bounds in (
            (buffer[:body], even_bounds(body, self.world_size)),
            (buffer[body:], OwnedBounds.of({0: len(buffer) - body}, self.world_size)),
        ):
            self._mean_by_halving(part, bounds)
            self._all_gather_by_doubling(part, bounds)

    def _all_gather_by_doubling(self, buffer: Tensor, bounds: Bounds) -> None:
        for ahead, behind, count in self._doubling_steps():
            receives = [(part, ahead) for part in _run_of_chunks(buffer, bounds, ahead, count)]
            sends = [(part, behind) for part in _run_of_chunks(buffer, bounds, self.rank, count)]
            _wait(self._start(receives, sends))

    def _mean_by_halving(self, buffer: Tensor, bounds: Bounds) -> Tensor:
        """Leave the mean over the ranks in this rank's chunk, and return that chunk."""
        divisor = self._divisor_after_sum(buffer)
        for ahead, behind, count in reversed(self._doubling_steps()):
            kept = _run_of_chunks(buffer, bounds, self.rank, count)
            receives = [(torch.empty_like(part), behind) for part in kept]
            sends = [(part, ahead) for part in _run_of_chunks(buffer, bounds, ahead, count)]
            _wait(self._start(receives, sends))
            for part, (received, _) in zip(kept, receives, strict=True):
                part.add_(received)
        return chunk_of(buffer, bounds, self.rank).div_(divisor)

    def _doubling_steps(self) -> list[tuple[int, int, int]]:
        """For each step, return the neighbour ahead, the neighbour behind, and how many chunks travel."""
        rank, size = self.rank, self.world_size
        return [((rank + d) % size, (rank - d) % size, min(d, size - d)) for d in self._distances]

    def _reduce_pieces(self, chunks: ByRank, out: Tensor, add: bool) -> Iterator[ByRank]:
        """Average this rank's chunk a piece at a time. After each, yield that piece of every chunk."""
        inboxes = [list(inbox) for inbox in self._inboxes.view(out.dtype)]  # One fills while one is summed.
        size = self._piece_bytes // out.itemsize
        cuts = list(range(size, max(chunk.numel() for chunk in chunks), size))
        stripes = list(zip(*(chunk.tensor_split(cuts) for chunk in chunks), strict=True))

        def post(index: int) -> tuple[list[Tensor], list[dist.Work]]:
            own, others = stripes[index][self.rank], inboxes[index % 2]
            if own.numel() < size:
                others = [other[: own.numel()] for other in others]
            return others, self._post(stripes[index], [*others[: self.rank], own, *others[self.rank :]])

        posted = post(0)
        for index, target in enumerate(out.tensor_split(cuts)):
            others, works = posted
            if index < len(cuts):
                posted = post(index + 1)
            _wait(works)
            self._average(stripes[index][self.rank], others, target, add)
            yield stripes[index]

    def _post(self, outgoing: ByRank, incoming: ByRank) -> list[dist.Work]:
        return self._start(
            [(incoming[peer], peer) for peer in self._peers if incoming[peer].numel()],
            [(outgoing[peer], peer) for peer in self._peers if outgoing[peer].numel()],
        )

    def _start(
        self, receives: Sequence[tuple[Tensor, int]], sends: Sequence[tuple[Tensor, int]]
    ) -> list[dist.Work]:
        # Receives go first: Gloo sends only to a peer that has announced its buffer.
        if self.device.type == "cpu":  # torch's wrappers would take a third of this thread's time.
            works = [self.group.recv([tensor], peer, 0) for tensor, peer in receives]
            return works + [self.group.send([tensor], peer, 0) for tensor, peer in sends]
        ops = [
            dist.P2POp(op, tensor.view(torch.uint8), group=self.group, group_peer=peer)
            for op, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for tensor, peer in transfers
        ]
        return dist.batch_isend_irecv(ops) if ops else []

    @cached_property
    def _peers(self) -> list[int]:
        # Each rank starts with a different peer, so that no link is crowded.
        return [(self.rank + step) % self.world_size for step in range(1, self.world_size)]

    @cached_property
    def _piece_bytes(self) -> int:
        return max(_PIECE_BYTES // max(len(self._peers), 1) // 64 * 64, 2**16)

    @cached_property
    def _inboxes(self) -> Tensor:
        with torch.inference_mode(False):
            return torch.empty(2, len(self._peers), self._piece_bytes, dtype=torch.uint8, device=self.device)


def _wait(works: list[dist.Work]) -> None:
    for work in works:
        work.wait()


def _run_of_chunks(buffer: Tensor, bounds: Bounds, first: int, count: int) -> list[Tensor]:
    size = len(bounds) - 1
    before_end = buffer[bounds[first] : bounds[min(first + count, size)]]
    return [part for part in (before_end, buffer[: bounds[max(first + count - size, 0)]]) if len(part)]
