"""The built-in codecs that encode block by block."""

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dp.comm.codecs.codec import Codec, whole_number

_TINY = torch.finfo(torch.float32).tiny


class BF16(Codec):
    """Half the bytes, with fp32's range and 8 bits of precision."""

    block_size = 1
    keeps_nonfinite = True

    def __init__(self, error_feedback: bool = False) -> None:
        super().__init__(error_feedback=error_feedback)

    @override
    def encode(self, blocks: Tensor) -> Tensor:
        return blocks.bfloat16()

    @override
    def decode(self, *parts: Tensor) -> Tensor:
        return parts[0].float()


class _Scaled(Codec):
    """Each block is divided by an fp32 scale that takes its largest magnitude to `_largest`."""

    keeps_nonfinite = True  # in the scale
    error_feedback: bool | None = False
    _largest: float

    @override
    def encode(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        scaled = blocks.abs()
        scales = scaled.amax(1, keepdim=True).div_(self._largest).clamp_(min=_TINY)
        return self._round(torch.div(blocks, scales, out=scaled)), scales

    @override
    def decode(self, *parts: Tensor) -> Tensor:
        codes, scales = parts
        return self._widen(codes).mul_(scales)

    def _round(self, scaled: Tensor) -> Tensor:
        raise NotImplementedError

    def _widen(self, codes: Tensor) -> Tensor:
        return codes.float()


class FP16(_Scaled):
    """Half the bytes, with 11 bits of precision. Blocks are scaled, so fp16's range does not matter."""

    _largest = 2.0**15

    @override
    def _round(self, scaled: Tensor) -> Tensor:
        return scaled.half()


class FP8(_Scaled):
    """A quarter of the bytes: E4M3 floats, which keep 4 bits of precision in small values too."""

    _largest = 448.0

    @override
    def _round(self, scaled: Tensor) -> Tensor:
        return scaled.to(torch.float8_e4m3fn)


class Int8(_Scaled):
    """A quarter of the bytes: 255 even steps across each block's range."""

    _largest = 127.0

    @override
    def _round(self, scaled: Tensor) -> Tensor:
        return scaled.round_().to(torch.int8)


class Int4(_Scaled):
    """A seventh of the bytes: 15 even steps across each block's range."""

    block_size = 64
    error_feedback = None
    _largest = 7.0

    def __init__(self, block_size: int = 64, error_feedback: bool | None = None) -> None:
        super().__init__(block_size, error_feedback)
        if self.block_size % 2:
            raise ValueError(
                f"`block_size={block_size}` is not valid: two values share a byte. Make it even."
            )

    @override
    def _round(self, scaled: Tensor) -> Tensor:
        high, low = scaled.round_().to(torch.int8).chunk(2, dim=1)
        return (high << 4) | (low & 15)

    @override
    def _widen(self, codes: Tensor) -> Tensor:
        return torch.cat([codes >> 4, (codes << 4) >> 4], dim=1).float()


class TopK(Codec):
    """Sends the largest values of each block, as a bf16 and an index. The rest wait in the residual.

    Args:
        density: The share of the values that is sent. Each takes four bytes.
        block_size: How many consecutive values of a tensor compete.
    """

    error_feedback = True
    keeps_nonfinite = True  # `topk` ranks them highest

    def __init__(self, density: float = 1 / 32, block_size: int = 1024) -> None:
        super().__init__(block_size)
        if isinstance(density, bool) or not isinstance(density, int | float) or not 0 < density <= 1:
            raise ValueError(f"`density={density!r}` is not valid. Give a share above 0 and up to 1.")
        if whole_number("block_size", block_size) > 2**15:
            raise ValueError(f"`block_size={block_size}` is too large for 16-bit indices. Give up to 32768.")
        self.density = density

    @override
    def encode(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        count = max(1, round(self.density * self.block_size))
        indices = blocks.abs().topk(count, dim=1, sorted=False).indices
        return blocks.gather(1, indices).bfloat16(), indices.short()

    @override
    def decode(self, *parts: Tensor) -> Tensor:
        values, indices = parts
        blocks = values.new_zeros(len(values), self.block_size, dtype=torch.float32)
        return blocks.scatter_(1, indices.long(), values.float())
