"""The backend's own collectives, one for each call and each on a whole buffer.

Sums are divided by us: `ReduceOp.AVG` is a pre-multiplied sum in NCCL, for which it turns off NVLS and PAT.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_dp.comm.bounds import Bounds, chunk_of, filled_chunks
from lightning_dp.comm.compat import all_gather_single, reduce_scatter_single
from lightning_dp.comm.transport import Transport


class NativeTransport(Transport):
    """Uneven chunks are padded to the largest. If that would more than double them, all ranks sum the whole
    buffer instead, which sends twice its size. A lone chunk is reduced or broadcast."""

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
            dist.all_reduce(buffer.view(torch.uint8), group=self.group)  # a sum of integers keeps every bit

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
