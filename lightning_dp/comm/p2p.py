"""Collectives from sends and receives, which put on the wire only what must go there."""

from collections.abc import Iterable
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_dp.comm.transport import Transport

# Peers' contributions arrive in pieces of this size, so they are summed while still in cache.
_PIECE_BYTES = 2 * 2**20


class P2PTransport(Transport):
    @override
    def _all_reduce(self, buffer: Tensor) -> None:
        chunks = list(buffer.tensor_split(self.world_size))
        self._reduce_scatter(chunks, buffer, chunks[self.rank], add=False)
        self._all_gather(chunks, buffer)

    @override
    def _reduce_scatter(self, chunks: list[Tensor], buffer: Tensor, out: Tensor, add: bool) -> None:
        inboxes = self._inboxes.view(buffer.dtype)  # (2, peers, piece): one fills while one is summed
        size, own = inboxes.shape[-1], chunks[self.rank]

        def post(start: int) -> tuple[Tensor, list[dist.Work]]:
            inbox = inboxes[start // size % 2, :, : len(own[start : start + size])]
            sends = ((peer, chunks[peer][start : start + size]) for peer in self._peers)
            return inbox, self._post(sends, zip(self._peers, inbox, strict=True))

        posted = post(0)
        for start in range(0, max(map(len, chunks)), size):
            (inbox, works), posted = posted, post(start + size)
            _wait(works)
            self._average(own[start : start + size], inbox, out[start : start + size], add)

    def _average(self, own: Tensor, others: Tensor, out: Tensor, add: bool) -> None:
        total = own.to(torch.promote_types(own.dtype, torch.float32))  # `own` itself, unless it is 16-bit
        for other in others:
            total.add_(other)
        if add:
            out.add_(total, alpha=1 / self.world_size)
        else:
            torch.div(total, self.world_size, out=out)

    @override
    def _all_gather(self, chunks: list[Tensor], buffer: Tensor) -> None:
        self._swap([chunks[self.rank]] * self.world_size, chunks)

    @override
    def _all_to_all(self, buffer: Tensor, out: Tensor) -> None:
        outgoing, incoming = buffer.tensor_split(self.world_size), out.tensor_split(self.world_size)
        incoming[self.rank].copy_(outgoing[self.rank])
        self._swap(list(outgoing), list(incoming))

    def _swap(self, outgoing: list[Tensor], incoming: list[Tensor]) -> None:
        peers = self._peers
        _wait(self._post(((p, outgoing[p]) for p in peers), ((p, incoming[p]) for p in peers)))

    def _post(
        self, sends: Iterable[tuple[int, Tensor]], receives: Iterable[tuple[int, Tensor]]
    ) -> list[dist.Work]:
        # Receives go first: Gloo sends only to a peer that has announced its buffer.
        ops = [
            dist.P2POp(op, tensor.view(torch.uint8), group=self.group, group_peer=peer)
            for op, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in transfers
            if tensor.numel()
        ]
        return dist.batch_isend_irecv(ops) if ops else []

    @cached_property
    def _peers(self) -> list[int]:
        # Each rank starts with a different peer, so that no link is crowded.
        return [(self.rank + step) % self.world_size for step in range(1, self.world_size)]

    @cached_property
    def _inboxes(self) -> Tensor:
        peers = len(self._peers)
        piece = max(_PIECE_BYTES // max(peers, 1) // 64 * 64, 2**16)
        return self.allocate(2 * peers * piece, torch.uint8).view(2, peers, piece)


def _wait(works: list[dist.Work]) -> None:
    for work in works:
        work.wait()
