"""The asynchronous collectives through which all gradients and weights travel."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_dp._compat import all_gather_single, reduce_scatter_single
from lightning_dp.comm.bounds import Bounds, chunk_of, filled_chunks
from lightning_dp.comm.heap import keep_freed_memory
from lightning_dp.comm.streams import ComputeStreams, Job, WorkQueue, open_work_queue

# Transports on one group share a queue, since two threads would not keep their collectives in one order.
_work_queues: "WeakValueDictionary[tuple[int, torch.device], WorkQueue]" = WeakValueDictionary()


@dataclass
class Traffic:
    """Running totals of one rank's communication. A strategy has them as `strategy.traffic`."""

    bytes_sent: int = 0
    """The bytes that the collectives need to send. Gloo's own reduce-scatter puts twice that on the wire."""
    collectives: int = 0
    """The number of collectives that were launched."""
    seconds_blocked: float = 0.0
    """The time that the host spent waiting for them. A GPU's waits on its stream are not counted."""


class Pending:
    """A collective in flight. Its buffers must be left alone until `wait` returns."""

    def __init__(self, wait: Job, traffic: Traffic) -> None:
        self._wait: Job | None = wait
        self._traffic = traffic
        self._follow_up: Job | None = None

    def followed_by(self, job: Job) -> "Pending":
        """Have the first `wait` run `job` once the collective has finished."""
        self._follow_up = job
        return self

    def wait(self) -> None:
        if self._wait is not None:
            start = time.perf_counter()
            self._wait()
            self._wait = None
            self._traffic.seconds_blocked += time.perf_counter() - start
            follow_up, self._follow_up = self._follow_up, None
            if follow_up is not None:
                follow_up()


class Transport(ABC):
    """Asynchronous collectives on flat buffers. The engine, DiLoCo and the codecs' channels call them.

    They run on a work queue in the order of the calls, which must be the same on all ranks.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device, traffic: Traffic) -> None:
        self.group = group
        self.device = device
        self.traffic = traffic
        self.rank = group.rank()
        self.world_size = group.size()
        self.compute_streams = ComputeStreams(device)
        key = id(group), device
        self._work_queue = _work_queues[key] = _work_queues.get(key) or open_work_queue(device)
        if device.type == "cpu":
            keep_freed_memory()

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Return a zeroed buffer that the collectives accept."""
        with torch.inference_mode(False):
            return torch.zeros(numel, dtype=dtype, device=self.device)

    def allocate_transient(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Like `allocate`, for values that are replaced in each step. It may be faster to communicate.

        Lasting values do not belong in it, since a forked process may share it and not get a copy.
        """
        return self.allocate(numel, dtype)

    def all_reduce(self, buffer: Tensor) -> Pending:
        """Replace `buffer` with its mean over the ranks."""
        sent = 2 * buffer.nbytes * (self.world_size - 1) // self.world_size
        return self._launch(lambda: self._all_reduce(buffer), sent)

    def reduce_scatter(self, buffer: Tensor, bounds: Bounds, out: Tensor, add: bool = False) -> Pending:
        """Write the mean of this rank's chunk to `out`, or add it. `buffer` is left undefined.

        Unless `add` is set, `out` may be this rank's chunk itself.
        """
        sent = buffer.nbytes - out.nbytes
        return self._launch(lambda: self._reduce_scatter(buffer, bounds, out, add), sent)

    def all_gather(self, buffer: Tensor, bounds: Bounds, first: Job | None = None) -> Pending:
        """Fill each other rank's chunk of `buffer` from that rank. `first` may fill this rank's."""

        def job() -> None:
            if first is not None:
                first()
            self._all_gather(buffer, bounds)

        own = (bounds[self.rank + 1] - bounds[self.rank]) * buffer.itemsize
        return self._launch(job, own * (self.world_size - 1))

    def collect(self, value: Tensor) -> Tensor:
        """Return every rank's scalar `value`, as a vector on the device."""
        values = self.allocate(self.world_size, value.dtype)
        values[self.rank] = value
        self.all_gather(values, range(self.world_size + 1)).wait()
        return values

    def run(self, job: Callable[..., object], sent: int, *buffers: Tensor) -> Pending:
        """Launch a custom collective: `job(*buffers)` runs on the work queue and sends `sent` bytes.

        The job communicates through `exchange` and `average`, and leaves its result in the last buffer.
        """

        def in_full_precision() -> None:  # On a GPU the job runs in the caller's thread, under its autocast.
            with torch._C._DisableAutocast():
                job(*buffers)

        return self._launch(in_full_precision, sent)

    def exchange(self, outgoing: Sequence[Tensor], incoming: Tensor, sizes: Sequence[int]) -> Job:
        """Inside `run`: start to send `outgoing[r]` to rank r, and to receive `sizes[r]` bytes from it.

        All tensors are flat bytes, and `incoming` is filled in the order of the ranks. A rank sends
        itself nothing. Call the returned function before you touch any of them.
        """
        splits = [message.numel() for message in outgoing]
        dist.all_to_all_single(incoming, torch.cat(list(outgoing)), list(sizes), splits, self.group)
        return lambda: None

    def average(self, buffer: Tensor) -> None:
        """Inside `run`: replace `buffer` with its mean over the ranks."""
        self._all_reduce(buffer)

    def _launch(self, job: Job, sent: int) -> Pending:
        self.traffic.bytes_sent += sent
        self.traffic.collectives += 1
        return Pending(self._work_queue.submit(job), self.traffic)

    def _divisor_after_sum(self, buffer: Tensor) -> int:
        """Return what to divide the sum by. An fp16 `buffer` is divided now, since its sum could overflow.

        We do not use `ReduceOp.AVG`: NCCL makes it a pre-multiplied sum, and turns off NVLS and PAT for that.
        """
        if buffer.dtype != torch.float16:
            return self.world_size
        buffer.div_(self.world_size)
        return 1

    def _average(self, own: Tensor, others: list[Tensor], out: Tensor, add: bool) -> None:
        """Write the mean of the ranks' pieces to `out`, or add it. `own` is left undefined."""
        if len(others) == 1 and not add:
            torch.lerp(own, others[0], 0.5, out=out)  # This is one pass, computed in fp32 at least.
            return
        total = own.to(torch.promote_types(own.dtype, torch.float32))  # Only a 16-bit `own` is copied.
        for other in others:
            total.add_(other)
        if add:
            out.add_(total, alpha=1 / self.world_size)
        else:
            torch.div(total, self.world_size, out=out)

    @abstractmethod
    def _all_reduce(self, buffer: Tensor) -> None: ...

    @abstractmethod
    def _reduce_scatter(self, buffer: Tensor, bounds: Bounds, out: Tensor, add: bool) -> None: ...

    @abstractmethod
    def _all_gather(self, buffer: Tensor, bounds: Bounds) -> None: ...


class NativeTransport(Transport):
    """Uses the backend's own collectives: one for each call, on the whole buffer.

    Uneven chunks are padded to the largest. If that would more than double them, all ranks sum the whole
    buffer instead, which sends twice its size. A lone chunk is reduced or broadcast.
    """

    @override
    def _all_reduce(self, buffer: Tensor) -> None:
        divisor = self._divisor_after_sum(buffer)
        dist.all_reduce(buffer, group=self.group)
        if divisor > 1:
            buffer.div_(divisor)

    @override
    def _reduce_scatter(self, buffer: Tensor, bounds: Bounds, out: Tensor, add: bool) -> None:
        divisor = self._divisor_after_sum(buffer)
        total = self._sum_own_chunk(buffer, bounds)
        if add:
            out.add_(total, alpha=1 / divisor)
        else:
            torch.div(total, divisor, out=out)

    @override
    def _all_gather(self, buffer: Tensor, bounds: Bounds) -> None:
        own = chunk_of(buffer, bounds, self.rank)
        if isinstance(bounds, range):
            all_gather_single(_real(buffer), _real(own), self.group)
        elif len(chunks := filled_chunks(bounds)) == 1:
            dist.broadcast(_real(buffer), group=self.group, group_src=next(iter(chunks)))
        elif (rows := self._padded_rows(buffer, chunks)) is not None:
            rows[self.rank, : len(own)] = own
            all_gather_single(_real(rows.view(-1)), _real(rows[self.rank]), self.group)
            torch._foreach_copy_(*_paired(buffer, rows, chunks))
        elif chunks:
            buffer[: bounds[self.rank]].zero_()
            buffer[bounds[self.rank + 1] :].zero_()
            dist.all_reduce(buffer.view(torch.uint8), group=self.group)  # A sum of integers keeps every bit.

    def _sum_own_chunk(self, buffer: Tensor, bounds: Bounds) -> Tensor:
        own = chunk_of(buffer, bounds, self.rank)
        if isinstance(bounds, range):
            reduce_scatter_single(_real(own), _real(buffer), dist.ReduceOp.SUM, self.group)
        elif len(chunks := filled_chunks(bounds)) == 1:
            dist.reduce(_real(buffer), group=self.group, group_dst=next(iter(chunks)))
        elif (rows := self._padded_rows(buffer, chunks)) is not None:
            plain, padded = _paired(buffer, rows, chunks)
            torch._foreach_copy_(padded, plain)
            reduce_scatter_single(_real(rows[self.rank]), _real(rows.view(-1)), dist.ReduceOp.SUM, self.group)
            return rows[self.rank, : len(own)]
        elif chunks:
            dist.all_reduce(buffer, group=self.group)
        return own

    def _padded_rows(self, buffer: Tensor, chunks: dict[int, slice]) -> Tensor | None:
        width = max((chunk.stop - chunk.start for chunk in chunks.values()), default=0)
        fits = 0 < width * self.world_size <= 2 * len(buffer)
        return buffer.new_zeros(self.world_size, width) if fits else None


def _paired(buffer: Tensor, rows: Tensor, chunks: dict[int, slice]) -> tuple[list[Tensor], list[Tensor]]:
    return (
        [buffer[chunk] for chunk in chunks.values()],
        [rows[rank, : chunk.stop - chunk.start] for rank, chunk in chunks.items()],
    )


def _real(flat: Tensor) -> Tensor:
    return flat.view(flat.dtype.to_real()) if flat.is_complex() else flat
