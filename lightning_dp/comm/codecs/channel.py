"""A channel is a codec at work on one flat buffer.

Note [Residuals]

A residual is what this rank has contributed and not yet sent, laid out like the buffer. The mean of all
ranks' residuals is what the results so far have fallen short by, so it keeps its meaning under another
layout or world size.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_dp.comm.bounds import Bounds
from lightning_dp.comm.transport import Pending, Transport

State = dict[str, dict[str, Tensor]]


class Segment(NamedTuple):
    """A tensor that lies in a flat buffer, row by row."""

    name: str
    offset: int
    shape: Sequence[int]

    @property
    def stop(self) -> int:
        return self.offset + math.prod(self.shape)

    def within(self, buffer: Tensor) -> Tensor:
        return buffer[self.offset : self.stop].view(tuple(self.shape))


class Channel(ABC):
    """Like `Transport`'s collectives, but lossy. All ranks end with the same bits."""

    def __init__(
        self, transport: Transport, numel: int, segments: Sequence[Segment], error_feedback: bool
    ) -> None:
        self.transport = transport
        self.numel = numel
        self.segments = sorted((s for s in segments if s.stop > s.offset), key=lambda s: s.offset)
        self._alone = transport.world_size == 1  # nothing travels, so nothing is rounded
        keeps_residual = error_feedback and not self._alone
        self._residual = transport.allocate(numel, torch.float32) if keeps_residual else None

    def all_reduce(self, buffer: Tensor, idle: Collection[str] = ()) -> Pending:
        """Replace `buffer` with its mean over the ranks.

        This rank holds back the residuals of the `idle` segments, whose results may be thrown away.
        """
        if self._alone:
            return self.transport.all_reduce(buffer)
        return self.transport.run(self._holding(idle, self._all_reduce), self._bytes_sent(None), buffer)

    def reduce_scatter(
        self, buffer: Tensor, bounds: Bounds, out: Tensor, add: bool = False, idle: Collection[str] = ()
    ) -> Pending:
        """Write the mean of this rank's chunk to `out`, or add it. `buffer` is left undefined."""
        if self._alone:
            return self.transport.reduce_scatter(buffer, bounds, out, add)

        def job(buffer: Tensor, out: Tensor) -> None:
            self._reduce_scatter(buffer, bounds, out, add)
            if not add:
                self._clear_gaps(out, bounds[self.transport.rank])

        return self.transport.run(self._holding(idle, job), self._bytes_sent(bounds), buffer, out)

    def forget(self, names: Collection[str]) -> None:
        """Drop the residuals of some segments."""
        for segment in self.segments:
            if self._residual is not None and segment.name in names:
                segment.within(self._residual).zero_()

    def state_dict(self) -> State:
        """This rank's state by segment name, as views. Wait for what is in flight first."""
        if self._residual is None:
            return {}
        return {segment.name: {"residual": segment.within(self._residual)} for segment in self.segments}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Take what fits. A segment that `state` lacks, or has in another shape, stays as it is."""
        for name, tensors in self.state_dict().items():
            for key, tensor in tensors.items():
                saved = state.get(name, {}).get(key)
                if saved is not None and saved.shape == tensor.shape:
                    tensor.copy_(saved)

    def _holding(self, idle: Collection[str], job: Callable[..., None]) -> Callable[..., None]:
        if self._residual is None or not idle:
            return job
        residuals = [segment.within(self._residual) for segment in self.segments if segment.name in idle]

        def holding(*buffers: Tensor) -> None:
            held = [residual.clone() for residual in residuals]
            for residual in residuals:
                residual.zero_()
            job(*buffers)
            for residual, values in zip(residuals, held, strict=True):
                residual.add_(values)

        return holding

    def _clear_gaps(self, chunk: Tensor, start: int) -> None:
        ends = [0, *(segment.stop for segment in self.segments)]
        starts = [*(segment.offset for segment in self.segments), self.numel]
        gaps = [
            chunk[max(low - start, 0) : high - start]
            for low, high in zip(ends, starts, strict=True)
            if max(low, start) < min(high, start + len(chunk))
        ]
        if gaps:
            torch._foreach_zero_(gaps)

    @abstractmethod
    def _bytes_sent(self, bounds: Bounds | None) -> int:
        """By this rank in a reduce-scatter with `bounds`, or else in an all-reduce."""

    @abstractmethod
    def _all_reduce(self, buffer: Tensor) -> None: ...

    @abstractmethod
    def _reduce_scatter(self, buffer: Tensor, bounds: Bounds, out: Tensor, add: bool) -> None: ...


def piece_numel(device: torch.device) -> int:
    """How much to work on at a time: what fits a CPU's cache, or is worth a GPU's kernel launches."""
    return 2**18 if device.type == "cpu" else 2**23


def forget_nonfinite(residual: Tensor) -> Tensor:
    """An overflow shows in the result, whose step is skipped. It must not come back in the next."""
    return residual.nan_to_num_(0.0, 0.0, 0.0)
