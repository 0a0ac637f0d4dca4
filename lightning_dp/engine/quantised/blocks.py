"""Shard the bytes of quantised weights over the ranks, and gather them one block at a time.

The bytes are frozen, so a gathered block is only a cache, and needs no writing back. At most two blocks are
gathered: the one in use, and the one that came next in the previous pass.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import count

import torch
from torch import Tensor

from lightning_dp.comm.bounds import even_bounds
from lightning_dp.comm.control import ControlPlane, Op, Request
from lightning_dp.comm.errors import PeersLostError, RanksDisagreeError
from lightning_dp.comm.streams import drain
from lightning_dp.comm.transport import Pending, Transport
from lightning_dp.engine.layout import ALIGNMENT_BYTES, Geometry, LocalShard, overlap
from lightning_dp.engine.offload import OffloadTarget, transfer
from lightning_dp.engine.redistribute import ShardReader
from lightning_dp.engine.zero3.trace import Trace
from lightning_dp.engine.zero3.weights import checksum

_ADVICE = "Do that inside `with trainer.strategy.full_parameters():`, entered on all ranks."


class ByteBlock:
    """A flat buffer of components that are gathered together. This rank keeps one shard of it.

    A component's place in it is given by a *layout*: a view of a meta tensor with the size of the buffer.
    """

    def __init__(
        self, name: str, nbytes: int, gatherer: "BlockGatherer", transport: Transport, target: OffloadTarget
    ) -> None:
        self.name, self.gatherer, self.transport, self.target = name, gatherer, transport, target
        step = ALIGNMENT_BYTES * transport.world_size
        self.nbytes = -(-nbytes // step) * step
        self.number = gatherer.add(self)
        self._bounds = even_bounds(self.nbytes, transport.world_size)
        self._own = range(self._bounds[transport.rank], self._bounds[transport.rank + 1])
        self._shard = target.allocate(len(self._own), torch.uint8)

    def local_shard(self, layout: Tensor) -> LocalShard:
        """Return this rank's part of a whole component."""
        geometry, size = Geometry(layout.shape, layout.stride()), layout.itemsize
        start = int(layout.storage_offset()) - self._own.start // size
        elements = overlap(range(-start, len(self._own) // size - start), geometry.everything)
        values = geometry.view(
            self._shard.view(layout.dtype), start + elements.start if elements else 0, elements
        )
        return LocalShard(geometry, elements, values)

    def store(self, layout: Tensor, values: Tensor) -> None:
        """Keep this rank's part of a component's values."""
        shard = self.local_shard(layout)
        if shard.elements:
            transfer(shard.values, self.gatherer.read_shard(values, shard.geometry, shard.elements))

    def start_gather(self) -> tuple[Tensor, Pending]:
        with torch.inference_mode(False):
            full = torch.empty(self.nbytes, dtype=torch.uint8, device=self.transport.device)
        read = transfer if self.target.copier is None else self.target.copier.upload
        first = partial(read, full[self._own.start : self._own.stop], self._shard)
        return full, self.transport.all_gather(full, self._bounds, first=first)


class BlockGatherer:
    """The cache of gathered blocks. It outlives a run, since the model may stay sharded."""

    def __init__(self, control: ControlPlane, read_shard: ShardReader) -> None:
        self.control = control
        self.read_shard = read_shard
        self.is_running = False
        self._patience: timedelta | None = None
        self.is_loading = False
        """Whether a checkpoint is being loaded. All ranks then write equal values, so none are compared."""
        self._trace = Trace()
        self._numbers = count()
        self._blocks: weakref.WeakValueDictionary[int, ByteBlock] = weakref.WeakValueDictionary()
        self._gathered: dict[ByteBlock, tuple[Tensor, Pending]] = {}
        self._in_use: ByteBlock | None = None
        control.register(Op.GATHER_QUANTISED, self._gather)

    def add(self, block: ByteBlock) -> int:
        """Return the number of a new block. All ranks must add the same blocks."""
        self._blocks[number := next(self._numbers)] = block
        return number

    @contextmanager
    def running(self, patience: timedelta) -> Iterator[None]:
        """Mark a run. After it, a rank waits for the others only as long as `patience`."""
        self.is_running, self._patience = True, None
        try:
            yield
        finally:
            self.is_running, self._patience = False, patience
            self.begin_pass(None)

    def begin_pass(self, kind: str | None) -> None:
        """Start a pass, such as a training batch. With None, nothing is prefetched until the next one."""
        self._trace.begin(kind)

    def bytes_of(self, block: ByteBlock) -> Tensor:
        """Gather a block unless it is in the cache, free the others, and prefetch the next one."""
        streams = block.transport.compute_streams
        if block is self._in_use:
            streams.note_current()
            return self._gathered[block][0]
        following = self._blocks.get(self._trace.record(block.number))
        with streams.joined():
            self._free(block, following)
            for wanted in (block, following):
                if wanted is not None and wanted not in self._gathered:
                    handler = partial(self._gather, [Request((), wanted.number, 0)])
                    with self._waiting_for_peers(wanted):
                        requests = self.control.negotiate_cached(
                            Op.GATHER_QUANTISED, wanted.number, 0, handler
                        )
                    self._gather(requests)
            full, pending = self._gathered[block]
            pending.wait()
        self._in_use = block
        return full

    def overwrite(self, block: ByteBlock, layout: Tensor, values: Tensor) -> None:
        """Replace all values of a component. Every rank must do so, with the same values."""
        if not self.is_loading:
            digest = checksum(values.to(layout.dtype))
            with self._waiting_for_peers(block):
                requests = self.control.negotiate(Op.WRITE_QUANTISED, block.number, digest)
            if len(requests) > 1:
                raise RanksDisagreeError(
                    f"The ranks wrote different values to the quantised weights around '{block.name}'. Write "
                    "the same on all ranks, or on one inside `with trainer.strategy.full_parameters():`."
                )
        self.release()
        drain(block.transport.device)  # An all-gather may still be reading the shard.
        block.store(layout, values)

    def release(self) -> None:
        """Free all gathered blocks."""
        if self._gathered:
            with next(iter(self._gathered)).transport.compute_streams.joined():
                self._free()

    def _free(self, *kept: ByteBlock | None) -> None:
        self._in_use = None
        for block in [block for block in self._gathered if block not in kept]:
            self._gathered.pop(block)[1].wait()  # A prefetch may still be running.

    def _gather(self, requests: list[Request]) -> None:
        """Start the all-gather of every block that any rank has asked for."""
        wanted = {request.subject for request in requests if self.control.rank in request.ranks}
        for number in sorted({request.subject for request in requests}):
            if (block := self._blocks.get(number)) is None:
                raise RanksDisagreeError(
                    f"Another rank is using quantised weights that rank {self.control.rank} no longer has. "
                    "Keep a sharded model on all ranks for as long as one of them uses it."
                )
            if number in wanted:
                self._gathered[block] = block.start_gather()
            else:  # This rank only contributes its shard.
                block.start_gather()[1].wait()

    @contextmanager
    def _waiting_for_peers(self, block: ByteBlock) -> Iterator[None]:
        usual, self.control.patience = self.control.patience, self._patience or self.control.patience
        try:
            yield
        except PeersLostError as error:
            raise PeersLostError(
                f"'{block.name}' is sharded, and no other rank came to take part. If none has failed, this "
                f"rank alone is using the weights. {_ADVICE}"
            ) from error
        finally:
            self.control.patience = usual
