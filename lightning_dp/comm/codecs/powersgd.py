"""PowerSGD (Vogels et al., arXiv 1905.13727): one step of power iteration for each matrix."""

import math
import zlib
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dp import _values
from lightning_dp._values import Count
from lightning_dp.comm.bounds import Bounds, chunk_of
from lightning_dp.comm.codecs.codec import (
    BlockChannel,
    Channel,
    Codec,
    Segment,
    State,
    Wire,
    forget_nonfinite,
    piece_numel,
)
from lightning_dp.comm.codecs.formats import BF16, Int8
from lightning_dp.comm.transport import Transport

# This replaces a zero in Q, which would hide a column that has a gradient only now and then.
_NEAR_ZERO = 1e-8
_FORMATS: dict[str, Codec | None] = {"fp32": None, "bf16": BF16(), "int8": Int8()}


class PowerSGD(Codec):
    """Sends each matrix as two thin factors, and keeps what they miss in the residual.

    Vectors, and matrices whose factors would not halve them, are sent whole. ZeRO stage 3 refuses it.

    Args:
        rank: The number of columns of each factor. An n x m matrix is sent as `rank * (n + m)` values.
        values: How the factors and the whole tensors travel: "fp32", "bf16" or "int8". What that rounds away
            is not fed back. For the same traffic, "int8" allows four times the rank, which costs less loss.
    """

    error_feedback = sends_a_part = True
    values = "fp32"  # For a codec that an earlier release pickled.

    def __init__(self, rank: Count = 8, values: str = "fp32") -> None:
        self.rank = _values.count("rank", rank, 1)
        self.values = _values.one_of("values", values, _FORMATS)

    @override
    def open(self, transport: Transport, numel: int, segments: Sequence[Segment]) -> Channel:
        return _LowRankChannel(self.rank, _FORMATS[self.values], transport, numel, segments)


class _Matrix(NamedTuple):
    """M is approximated by PQᵀ. The factors are stored transposed, which multiplies faster on a CPU."""

    segment: Segment
    residual: Tensor
    p: Tensor
    q: Tensor
    start: Tensor
    """The last Q, with unit columns, from which the next iteration starts."""


class _Packed:
    """Tensors that lie in one buffer and are averaged together, through `codec` if there is one."""

    def __init__(self, sizes: list[int], codec: Codec | None, transport: Transport) -> None:
        self._transport = transport
        self._buffer = transport.allocate(sum(sizes), torch.float32)
        self.tensors = self._buffer.split(sizes)
        self._channel = None
        if codec is not None:
            starts = accumulate(sizes, initial=0)
            segments = [Segment("", start, (size,)) for start, size in zip(starts, sizes, strict=False)]
            self._channel = BlockChannel(Wire(codec), transport, sum(sizes), segments, error_feedback=False)

    def bytes_sent(self) -> int:
        if self._channel is not None:
            return self._channel._bytes_sent(None)
        return 2 * self._buffer.nbytes * (self._transport.world_size - 1) // self._transport.world_size

    def average(self) -> None:
        if self._channel is not None:
            self._channel._all_reduce(self._buffer)
        elif len(self._buffer):
            self._transport.average(self._buffer)


class _LowRankChannel(Channel):
    """Averages twice: first each P, with the tensors that are sent whole, and then each Q."""

    def __init__(
        self, rank: int, codec: Codec | None, transport: Transport, numel: int, segments: Sequence[Segment]
    ) -> None:
        super().__init__(transport, numel, segments, error_feedback=True)
        shapes = {s.name: _as_matrix(s.shape) for s in self.segments if not self._is_single_rank}
        shapes = {name: (n, m) for name, (n, m) in shapes.items() if 2 * rank * (n + m) <= n * m}
        self._whole = [segment for segment in self.segments if segment.name not in shapes]
        first_sizes = [rank * n for n, _ in shapes.values()] + [s.stop - s.offset for s in self._whole]
        second_sizes = [rank * m for _, m in shapes.values()]
        self._first = _Packed([] if self._is_single_rank else first_sizes, codec, transport)
        self._second = _Packed(second_sizes, codec, transport)
        self._matrices: list[_Matrix] = []
        if self._residual is None:
            return
        ps, qs = self._first.tensors, self._second.tensors
        self._whole_values = list(ps[len(shapes) :])
        for segment, p, q in zip((s for s in self.segments if s.name in shapes), ps, qs, strict=False):
            n, m = shapes[segment.name]
            start = transport.allocate(rank * m, torch.float32).view(rank, m)
            generator = torch.Generator().manual_seed(zlib.crc32(segment.name.encode()))  # Same on all ranks.
            start.copy_(torch.randn(rank, m, generator=generator, dtype=torch.float32, device="cpu"))
            residual = segment.within(self._residual).view(n, m)
            self._matrices.append(_Matrix(segment, residual, p.view(rank, n), q.view(rank, m), start))

    @override
    def state_dict(self) -> State:
        residuals = super().state_dict()
        return {m.segment.name: {**residuals[m.segment.name], "q": m.start} for m in self._matrices}

    @override
    def _bytes_sent(self, bounds: Bounds | None) -> int:
        return self._first.bytes_sent() + self._second.bytes_sent()

    @override
    def _all_reduce(self, buffer: Tensor) -> None:
        whole = [buffer[segment.offset : segment.stop] for segment in self._whole]
        if whole:
            torch._foreach_copy_(self._whole_values, whole)
        for matrix in self._matrices:
            for residual, values, p in self._tiles(matrix, buffer):
                p.copy_(matrix.start @ residual.add_(values).T)
        self._first.average()
        if whole:
            torch._foreach_copy_(whole, self._whole_values)
        if not self._matrices:
            return
        for matrix in self._matrices:
            # QR's rounding would reach rows with no gradient, such as a `padding_idx`, and Adam magnifies it.
            torch.mul(torch.linalg.qr(matrix.p.T).Q.T, matrix.p.any(0), out=matrix.p)
            torch.mm(matrix.p, matrix.residual, out=matrix.q)
            # With this rank's Q the residuals have the same mean as with the mean Q, but cannot drift apart.
            for residual, _, p in self._tiles(matrix, buffer):
                residual.addmm_(p.T, matrix.q, alpha=-1)
            if _may_have_overflowed(matrix.q):
                forget_nonfinite(matrix.residual)
        self._second.average()
        for matrix in self._matrices:
            for _, values, p in self._tiles(matrix, buffer):
                if values.dtype == torch.float32:
                    torch.mm(p.T, matrix.q, out=values)
                else:
                    values.copy_(p.T @ matrix.q)
            unit = matrix.q / matrix.q.norm(dim=1, keepdim=True)
            unit.masked_fill_(unit == 0, _NEAR_ZERO)
            # After a zero or an overflow the iteration goes on from where it was.
            torch.where(unit.isfinite().all(1, keepdim=True), unit, matrix.start, out=matrix.start)

    @override
    def _reduce_scatter(self, buffer: Tensor, bounds: Bounds, out: Tensor, add: bool) -> None:
        self._all_reduce(buffer)
        own = chunk_of(buffer, bounds, self.transport.rank)
        if add:
            out.add_(own)
        elif out.data_ptr() != own.data_ptr():
            out.copy_(own)

    def _tiles(self, matrix: _Matrix, buffer: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield a few rows at a time of the residual, of the matrix in `buffer`, and of P."""
        rows = max(1, piece_numel(buffer.device) // matrix.residual.shape[1])
        values = matrix.segment.within(buffer).view_as(matrix.residual)
        return zip(matrix.residual.split(rows), values.split(rows), matrix.p.split(rows, dim=1), strict=True)


def _may_have_overflowed(q: Tensor) -> bool:
    """Check only on a CPU, where that spares a pass over the matrix. On a GPU the host would have to wait."""
    return q.device.type != "cpu" or not math.isfinite(q.sum())


def _as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    rows = next((size for size in shape if size > 1), 1)
    return rows, math.prod(shape) // rows
