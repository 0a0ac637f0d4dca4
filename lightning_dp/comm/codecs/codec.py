"""The interface that every codec has."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_dp import _values
from lightning_dp._values import Count, NoneWord
from lightning_dp.comm.codecs.block_channel import BlockChannel
from lightning_dp.comm.codecs.channel import Channel, Segment
from lightning_dp.comm.codecs.wire import Wire
from lightning_dp.comm.transport import Transport


class Codec:
    """Settings for compression, without state. For one of your own, write `encode` and `decode`.

    Args:
        block_size: How many consecutive values of a tensor are encoded together.
        error_feedback: Whether what was rounded away is sent later. It takes four bytes a parameter on
            every rank, so None means yes, except where gradients are sharded (ZeRO stages 2 and 3).
    """

    block_size: int = 128
    error_feedback: bool | None = None
    sends_a_part: bool = False
    """Whether most of the values wait in the residual. Such a codec cannot do without one."""
    keeps_nonfinite: bool = False
    """Whether a block with inf or NaN decodes to one. Otherwise a byte a block carries the news."""

    def __init__(
        self, block_size: Count | NoneWord | None = None, error_feedback: bool | NoneWord | None = None
    ) -> None:
        if _values.optional(block_size) is not None:
            self.block_size = _values.count("block_size", block_size, 1, most=2**30)
        if (error_feedback := _values.optional_flag("error_feedback", error_feedback)) is not None:
            self.error_feedback = error_feedback

    def encode(self, blocks: Tensor) -> Tensor | tuple[Tensor, ...]:
        """Turn fp32 `blocks`, of shape (n, block_size), into tensors of n rows. Leave `blocks` as it is.

        A row's dtype and shape must not depend on the values. Zeros fill a tensor's last block.
        """
        raise NotImplementedError(f"{type(self).__name__} needs an `encode` and a `decode` method.")

    def decode(self, *parts: Tensor) -> Tensor:
        """Turn what `encode` returned back into blocks: each row on its own, and with no randomness."""
        raise NotImplementedError(f"{type(self).__name__} needs an `encode` and a `decode` method.")

    def open(self, transport: Transport, numel: int, segments: Sequence[Segment]) -> Channel:
        """A channel for one flat buffer, which holds `segments` with zeros between them."""
        return BlockChannel(Wire(self), transport, numel, segments, self.error_feedback is not False)

    def applies_to(self, dtype: torch.dtype) -> bool:
        """Other dtypes travel as they are."""
        return dtype.is_floating_point

    def check(self) -> None:
        """Raise now what would otherwise go wrong in the first backward."""
        if type(self).open is Codec.open:
            if type(size := _values.count("block_size", self.block_size, 1)) is not type(self.block_size):
                self.block_size = size
            Wire(self)

    def __repr__(self) -> str:
        """Ranks compare it, so it shows only plain, public settings."""
        plain = {k: v for k, v in vars(self).items() if isinstance(v, int | float | str) and k[0] != "_"}
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in plain.items())})"
