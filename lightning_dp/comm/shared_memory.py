"""Collectives for CPU ranks on one host, which work in each other's buffers.

Ranks tell each other through pipes where a buffer is and when they are done with it. `p2p` carries
whatever is small or could not be shared. In a small group both add in the same order.
"""

import os
import warnings
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dp.comm import doubling, segments
from lightning_dp.comm.bounds import Bounds, all_chunks, even_bounds
from lightning_dp.comm.errors import PeersLostError
from lightning_dp.comm.p2p import P2PTransport
from lightning_dp.comm.pipes import Pipes
from lightning_dp.comm.segments import Address, Remote

_SMALLEST_BYTES = 2**17  # below it, telling the peers costs as much as sending
_WINDOW_BYTES = 2**21
_OUTBOX_BYTES = 2**22
_MOST_RANKS = 32  # each talks to every other, through pipes
_DESCRIPTORS_PER_RANK = 8  # four for pipes, and the rest for its buffer and two windows of it


class _Connection(NamedTuple):
    outboxes: Sequence[Tensor]
    pipes: Pipes
    for_meetings: Pipes


class SharedMemoryTransport(P2PTransport):
    was_asked_for = True
    """Whether to tell the user if it gives way."""
    _has_given_way = False

    @override
    def pipes_for_meetings(self) -> Pipes | None:
        return self._connection.for_meetings if self.world_size > 1 and self._connection else None

    @override
    def allocate_transient(self, numel: int, dtype: torch.dtype) -> Tensor:
        nbytes = numel * dtype.itemsize
        if nbytes >= _SMALLEST_BYTES and self.world_size > 1 and not self._has_given_way:
            try:
                with torch.inference_mode(False):
                    return segments.create(nbytes).view(dtype)
            except OSError as error:
                self._warn(f"a buffer could not be shared: {error}")
        return self.allocate(numel, dtype)

    @override
    def _all_reduce(self, buffer: Tensor) -> None:
        if not self._reduce(buffer, None, None, add=False):
            super()._all_reduce(buffer)

    @override
    def _reduce_scatter(self, buffer: Tensor, bounds: Bounds, out: Tensor, add: bool) -> None:
        if not self._reduce(buffer, bounds, out, add):
            super()._reduce_scatter(buffer, bounds, out, add)

    @override
    def _all_gather(self, buffer: Tensor, bounds: Bounds) -> None:
        """A chunk in private memory passes through two outboxes: one fills while peers read the other."""
        if (connection := self._connection_for(buffer)) is None:
            super()._all_gather(buffer, bounds)
            return
        rest = [chunk.view(torch.uint8) for chunk in all_chunks(buffer, bounds)]
        turn = 0
        with connection.pipes.conversation():
            while any(map(len, rest)):
                offer = rest[self.rank]
                if not segments.locate(offer).pid:
                    outbox = connection.outboxes[turn % 2]
                    offer = outbox[: len(offer)].copy_(offer[: len(outbox)])
                rows = connection.pipes.tell([len(offer), *segments.locate(offer)])
                for rank, (length, *address) in enumerate(rows):
                    if rank != self.rank and length:
                        _open(rank, Address(*address)).read_into(rest[rank][:length])
                    rest[rank] = rest[rank][length:]
                turn += 1
            connection.pipes.tell([0])

    def _reduce(self, buffer: Tensor, bounds: Bounds | None, out: Tensor | None, add: bool) -> bool:
        """Average this rank's chunk of all buffers, into `out` or else back into each of them.

        Returns False if they are not all shared.
        """
        if (connection := self._connection_for(buffer)) is None:
            return False
        chunks = buffer.tensor_split(self.world_size) if bounds is None else all_chunks(buffer, bounds)
        hand_back, out = out is None, chunks[self.rank] if out is None else out
        with connection.pipes.conversation():
            addresses = [Address(*row) for row in connection.pipes.tell(segments.locate(buffer))]
            if not all(address.pid for address in addresses):
                return False
            remotes = [_open(rank, address) for rank, address in enumerate(addresses) if rank != self.rank]
            own, start = chunks[self.rank], [0, *accumulate(map(len, chunks))][self.rank]
            size = max(_WINDOW_BYTES // len(remotes), 2**18) // own.itemsize
            for offset in range(0, len(own), size):
                piece, target = own[offset : offset + size], out[offset : offset + size]
                others = [remote.window(start + offset, len(piece), own.dtype) for remote in remotes]
                self._average(piece, others, target, add)
                for other in others if hand_back else ():
                    other.copy_(target)
            connection.pipes.tell([0])
        return True

    def _connection_for(self, buffer: Tensor) -> _Connection | None:
        return self._connection if buffer.nbytes >= _SMALLEST_BYTES and self.world_size > 1 else None

    @cached_property
    def _connection(self) -> _Connection | None:
        """None unless each rank can reach all the others."""
        own, reason = None, "the ranks are not on one host, or one has no shared memory"
        if self.world_size > _MOST_RANKS:
            self._give_way(f"it serves at most {_MOST_RANKS} ranks")
            return None
        row = [0] * (1 + len(Address._fields) + 4 * self.world_size)
        try:
            segments.require_descriptors(_DESCRIPTORS_PER_RANK * self.world_size)
            own = _Connection(
                segments.create(2 * _OUTBOX_BYTES).chunk(2), Pipes(self.group), Pipes(self.group)
            )
            network = os.stat("/proc/self/ns/net").st_ino
            row = [network, *segments.locate(own.outboxes[0]), *own.pipes.description]
            row += own.for_meetings.description
        except OSError as error:
            own, reason = None, str(error)
        rows = self._tell_over_gloo(row)
        peers = [rows[rank] for rank in self._peers]
        reaches_all = own is not None and all(theirs[0] == row[0] for theirs in rows) and _reach(own, peers)
        if all(flag for (flag,) in self._tell_over_gloo([reaches_all])) and own is not None:
            own.pipes.seal()
            own.for_meetings.seal()
            return own
        self._give_way(reason)
        return None

    def _give_way(self, reason: str) -> None:
        self._has_given_way = True
        self._warn(reason)

    def _tell_over_gloo(self, row: Sequence[int]) -> list[list[int]]:
        rows = torch.tensor([row] * self.world_size, dtype=torch.int64, device="cpu")
        doubling.all_gather(rows.view(-1), even_bounds(rows.numel(), self.world_size), self.rank, self._start)
        return rows.tolist()

    def _warn(self, reason: str) -> None:
        if self.was_asked_for:
            warnings.warn(f"`transport='shared_memory'` gives way to 'p2p': {reason}.", stacklevel=1)


class AutomaticTransport(SharedMemoryTransport):
    was_asked_for = False


def _reach(own: _Connection, rows: Sequence[Sequence[int]]) -> bool:
    try:
        for _, pid, descriptor, token, offset, *description in rows:
            Remote(Address(pid, descriptor, token, offset))
            own.pipes.connect(pid, description)
            own.for_meetings.connect(pid, description[len(description) // 2 :])
    except OSError:
        return False
    return True


def _open(rank: int, address: Address) -> Remote:
    try:
        return Remote(address)
    except (FileNotFoundError, PermissionError, ProcessLookupError) as error:
        raise PeersLostError(f"Rank {rank} has gone in the middle of a collective.") from error
