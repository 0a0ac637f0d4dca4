"""How a bucket's gradients travel: as they are, through a codec, or as `OneBitAdam`'s momentum."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dp.comm.bounds import Bounds
from lightning_dp.comm.codecs import Channel, Segment
from lightning_dp.comm.transport import Pending, Transport
from lightning_dp.engine.slots import Slot
from lightning_dp.optim.onebit_adam import OneBitAdam

# For each slot of a bucket, whether there is a gradient.
Flags = Sequence[int]


class Link:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def all_reduce(self, buffer: Tensor, contributed: Flags) -> Pending:
        return self._transport.all_reduce(buffer)

    def reduce_scatter(
        self, buffer: Tensor, bounds: Bounds, out: Tensor, contributed: Flags, add: bool = False
    ) -> Pending:
        return self._transport.reduce_scatter(buffer, bounds, out, add)

    def settle(self, present: Flags) -> None:
        """After a reduction, learn which gradients any rank had."""


class CodecLink(Link):
    """A gradient that no rank has stays None, so what is sent for it is lost. Its residual must wait."""

    def __init__(self, channel: Channel, slots: list[Slot]) -> None:
        super().__init__(channel.transport)
        self._channel = channel
        self._slots = slots

    @override
    def all_reduce(self, buffer: Tensor, contributed: Flags) -> Pending:
        return self._channel.all_reduce(buffer, self._without(contributed))

    @override
    def reduce_scatter(
        self, buffer: Tensor, bounds: Bounds, out: Tensor, contributed: Flags, add: bool = False
    ) -> Pending:
        return self._channel.reduce_scatter(buffer, bounds, out, add, self._without(contributed))

    def _without(self, flags: Flags) -> set[str]:
        return {slot.name for slot, flag in zip(self._slots, flags, strict=True) if not flag}


class MomentumLink(CodecLink):
    """See Note [Momentum travels as a gradient] in `optim/onebit_adam.py`."""

    def __init__(
        self, channel: Channel, slots: list[Slot], optimizer: OneBitAdam, loss_scale: Callable[[], float]
    ) -> None:
        super().__init__(channel, slots)
        self.optimizer = optimizer
        self.sent_momentum = False
        """Whether the last reduction was past the warm-up."""
        self._loss_scale = loss_scale

    @override
    def all_reduce(self, buffer: Tensor, contributed: Flags) -> Pending:
        offsets = self.optimizer.momentum_offsets([slot.param for slot in self._slots])
        self.sent_momentum = offsets is not None
        if offsets is None:
            return self._transport.all_reduce(buffer)
        by_factor: dict[float, list[tuple[Tensor, Tensor]]] = {}
        for slot, offset in zip(self._slots, offsets, strict=True):
            if offset is not None:
                momentum, factor = offset
                by_factor.setdefault(factor * self._loss_scale(), []).append(
                    (slot.whole_in(buffer), momentum)
                )

        def shift(sign: int) -> None:
            for factor, pairs in by_factor.items():
                gradients, momenta = zip(*pairs, strict=True)
                torch._foreach_add_(gradients, momenta, alpha=sign * factor)

        shift(1)
        return super().all_reduce(buffer, contributed).followed_by(partial(shift, -1))

    @override
    def settle(self, present: Flags) -> None:
        if self.sent_momentum:  # or the errors of momenta that nobody takes would pile up
            self._channel.forget(self._without(present))


def segments_of(slots: Sequence[Slot]) -> list[Segment]:
    """With the dimensions in the order that they have in memory."""
    segments = []
    for slot in slots:
        shape, stride = slot.geometry.shape, slot.geometry.stride
        order = sorted(range(len(shape)), key=lambda dim: -stride[dim])
        segments.append(Segment(slot.name, slot.offset, [shape[dim] for dim in order]))
    return segments
