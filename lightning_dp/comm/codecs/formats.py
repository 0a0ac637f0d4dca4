"""The built-in codecs that encode block by block."""

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_dp._values import Count, NoneWord, flag
from lightning_dp.comm.codecs.codec import Codec

_TINY = torch.finfo(torch.float32).tiny


class _Halving(Codec):
    """A codec of 16 bits, which would save nothing on values that have only 16."""

    @override
    def applies_to(self, dtype: torch.dtype) -> bool:
        return dtype.is_floating_point and dtype.itemsize > 2


class BF16(_Halving):
    """Sends bfloat16 values: half the bytes, with fp32's range and 8 bits of precision.

    Args:
        error_feedback: Whether rounding errors are kept and sent later, at four bytes a parameter. See
            `Codec`.
    """

    block_size = 1
    keeps_nonfinite = True

    def __init__(self, error_feedback: bool | NoneWord | None = False) -> None:
        super().__init__(error_feedback=error_feedback)

    @override
    def encode(self, blocks: Tensor) -> Tensor:
        return blocks.bfloat16()

    @override
    def decode(self, *parts: Tensor) -> Tensor:
        return parts[0].float()


class _Scaled(Codec):
    """A codec that divides each block by an fp32 scale, which takes its largest magnitude to `_largest`."""

    keeps_nonfinite = True  # The scale carries them.
    _largest: float

    def __init__(self, block_size: Count = 128, error_feedback: bool | NoneWord | None = False) -> None:
        super().__init__(block_size, error_feedback)

    @override
    def encode(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        scaled = blocks.abs()
        scales = _row_maxima(scaled).div_(self._largest).clamp_(min=_TINY)
        return self._round(torch.div(blocks, scales, out=scaled)), scales

    @override
    def decode(self, *parts: Tensor) -> Tensor:
        codes, scales = parts
        return codes.float().mul_(scales)

    def _round(self, scaled: Tensor) -> Tensor:
        raise NotImplementedError


class FP16(_Scaled, _Halving):
    """Sends float16 values: half the bytes, with 11 bits of precision. Scaling keeps them in fp16's range.

    Args:
        block_size: How many consecutive values of a tensor share one fp32 scale.
        error_feedback: Whether rounding errors are kept and sent later, at four bytes a parameter. See
            `Codec`.
    """

    _largest = 2.0**15

    @override
    def _round(self, scaled: Tensor) -> Tensor:
        return scaled.half()


class FP8(_Scaled):
    """Sends E4M3 floats: a quarter of the bytes, with 4 bits of precision in small values too. Try it first.

    Args:
        block_size: How many consecutive values of a tensor share one fp32 scale.
        error_feedback: Whether rounding errors are kept and sent later, at four bytes a parameter. See
            `Codec`.
    """

    _largest = 448.0

    @override
    def _round(self, scaled: Tensor) -> Tensor:
        return scaled.to(torch.float8_e4m3fn)

    @override
    def decode(self, *parts: Tensor) -> Tensor:
        codes, scales = parts
        if codes.device.type != "cpu":
            return super().decode(codes, scales)
        # The same bits in an fp16 mean 1/256 as much. On a CPU this is ten times as fast as torch's cast.
        halves = codes.view(torch.int8).short().mul_(128).bitwise_and_(~0x4000).view(torch.float16)
        return halves.float().mul_(scales * 256)


class Int8(_Scaled):
    """Sends 255 even steps across each block's range, in a quarter of the bytes. It suits weights.

    Args:
        block_size: How many consecutive values of a tensor share one fp32 scale.
        error_feedback: Whether rounding errors are kept and sent later, at four bytes a parameter. See
            `Codec`.
    """

    _largest = 127.0

    @override
    def _round(self, scaled: Tensor) -> Tensor:
        return scaled.round_().to(torch.int8)


class Int4(_Scaled):
    """Sends 15 even steps across each block's range, in a seventh of the bytes. It suits DiLoCo.

    Args:
        block_size: How many consecutive values of a tensor share one fp32 scale. It must be even.
        error_feedback: Whether rounding errors are kept and sent later, at four bytes a parameter. None means
            yes, except at ZeRO stages 2 and 3.
    """

    _largest = 7.0

    def __init__(self, block_size: Count = 64, error_feedback: bool | NoneWord | None = None) -> None:
        super().__init__(block_size, error_feedback)
        if self.block_size % 2:
            raise ValueError(
                f"`block_size={block_size}` is not valid: two values share a byte. Make it even."
            )

    @override
    def _round(self, scaled: Tensor) -> Tensor:
        pairs = scaled.round_().to(torch.int8).view(torch.int16).bitwise_and_(0x0F0F)
        return pairs.bitwise_or_(pairs >> 4).to(torch.uint8)

    @override
    def decode(self, *parts: Tensor) -> Tensor:
        codes, scales = parts
        pairs = codes.short().mul_(16)
        sixteenfold = pairs.bitwise_or_(pairs * 16).bitwise_and_(~0x0F0F).view(torch.int8)
        return sixteenfold.float().mul_(scales / 16)


class TopK(Codec):
    """Sends the largest of each 1,024 values, and keeps the rest in the residual. ZeRO stage 3 refuses it.

    With Adam, prefer `PowerSGD`, or else `TopK(density=0.25, structured=True, decay=0.6)` to the defaults.

    Args:
        density: The share of the values that is sent, above 0 and up to 1. Each takes 6 bits, and its index
            10.
        structured: Whether to send the two largest of each 8 values instead, which needs `density=0.25`. A
            value and its index then take 6 bits, so three times as many are sent in a fifth more traffic.
        decay: The factor on the residual each time that it is added to new values, from 0 to 1. Below 1, old
            gradients fade instead of arriving late, which optimizers with momentum tolerate better.
    """

    block_size = 1024
    error_feedback = sends_a_part = True
    keeps_nonfinite = True  # The scale carries them.
    structured, decay = False, 1.0  # For a codec that an earlier release pickled.

    def __init__(self, density: float = 0.08, structured: bool = False, decay: float = 1.0) -> None:
        if not _is_share(density) or not density:
            raise ValueError(f"`density={density!r}` is not valid. Give a share above 0 and up to 1.")
        if not _is_share(decay):
            raise ValueError(f"`decay={decay!r}` is not valid. Give a number from 0 to 1.")
        self.density, self.structured, self.decay = density, flag("structured", structured), float(decay)
        if structured and density != 2 / 8:
            raise ValueError(f"`structured=True` sends 2 of 8 values. Give `density=0.25`, not {density!r}.")

    @override
    def encode(self, blocks: Tensor) -> tuple[Tensor, ...]:
        if self.structured:
            return _encode_two_of_eight(blocks)
        magnitudes = blocks.abs()
        indices = _largest(magnitudes, max(1, round(self.density * self.block_size)))
        scales = _row_maxima(magnitudes).div_(31).clamp_(min=_TINY)
        steps = blocks.gather(1, indices).div_(scales).round_().short()
        return (steps << 10) | indices.short(), scales

    @override
    def decode(self, *parts: Tensor) -> Tensor:
        if self.structured:
            return _decode_two_of_eight(*parts)
        codes, scales = parts
        blocks = scales.new_zeros(len(codes), self.block_size)
        return blocks.scatter_(1, (codes & 1023).long(), (codes >> 10) * scales)

    @override
    def _residual_decay(self) -> float:
        return self.decay


class Sign(Codec):
    """Sends one bit for each value, and each block's mean magnitude. `OneBitAdam` uses it for momentum."""

    block_size = 256
    error_feedback = sends_a_part = True
    keeps_nonfinite = True  # The scale carries them.

    @override
    def encode(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        # Trailing zeros do not count, or padding would shrink the scale of a tensor's last block.
        signs = blocks.sign()
        places = torch.arange(1, self.block_size + 1, dtype=torch.float32, device=blocks.device)
        lengths = signs.abs().mul_(places).amax(1, keepdim=True).clamp_(min=1)
        scales = blocks.abs().sum(1, keepdim=True).div_(lengths)
        # Eight bytes of 0 or 1 make a word, and the product gathers their bits in its top byte.
        negative = signs.to(torch.int8).bitwise_and_(2).view(torch.int64) >> 1
        return (negative.mul_(0x0102040810204080) >> 56).to(torch.uint8), scales

    @override
    def decode(self, *parts: Tensor) -> Tensor:
        codes, scales = parts
        bits = torch.arange(256, device=codes.device)[:, None] >> torch.arange(8, device=codes.device)
        words = (1 - 2 * (bits & 1)).to(torch.int8).view(torch.int64).view(-1)
        signs = words.index_select(0, codes.view(-1).int()).view(torch.int8)
        return signs.view(len(codes), -1).float().mul_(scales)


def _row_maxima(magnitudes: Tensor) -> Tensor:
    """Compare the bits as integers, which is twice as fast on a CPU. NaN then counts as the largest."""
    return magnitudes.view(torch.int32).amax(1, keepdim=True).view(torch.float32)


def _largest(magnitudes: Tensor, count: int) -> Tensor:
    """Return where each row's largest values are. On a CPU, numpy's selection is faster than `topk`."""
    if magnitudes.device.type != "cpu":
        return magnitudes.topk(count, dim=1, sorted=False).indices
    # Ties slow it down tenfold, so the zeros of a row become distinct.
    places = torch.arange(magnitudes.shape[1], dtype=torch.int32, device="cpu")
    keys = torch.maximum(magnitudes.view(torch.int32), places)
    return torch.from_numpy(np.argpartition(keys.numpy(), -count, axis=1)[:, -count:].copy())


def _encode_two_of_eight(blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Give each strided group of 8 a code of 12 bits. Return their low bytes, high nibbles and the scales.

    From the top, 7 bits hold two values of 11 levels each, and 3 bits the first one's index. The last 2 say
    how far on the second is, wrapping around: in one of the two orders, that is 1 to 4 places.
    """
    groups = blocks.reshape(len(blocks), 8, -1)
    # With its index in the lowest bits of each magnitude, `amax` does the work of the much slower `argmax`.
    members = torch.arange(8, dtype=torch.int32, device=blocks.device)[:, None]
    keys = groups.view(torch.int32).bitwise_and(0x7FFFFFF8).bitwise_or_(members)
    largest = keys.amax(1, keepdim=True) & 7
    other = keys.scatter_(1, largest.long(), -1).amax(1, keepdim=True)
    distance = (other - largest) & 7
    first = torch.where(distance > 4, other & 7, largest)
    distance = torch.minimum(distance, 8 - distance)
    values = groups.gather(1, _pair(first, distance))
    scales = _row_maxima(values.flatten(1).abs()).div_(5).clamp_(min=_TINY)
    levels = values.div_(scales[:, None]).round_().int().add_(5)
    codes = ((levels[:, :1] * 11 + levels[:, 1:]) << 5 | first << 2 | distance - 1).squeeze(1)
    left, right = (codes >> 8 & 15).chunk(2, dim=1)
    return codes.to(torch.uint8), (left | right << 4).to(torch.uint8), scales


def _decode_two_of_eight(low: Tensor, high: Tensor, scales: Tensor) -> Tensor:
    codes = (torch.cat([high & 15, high >> 4], dim=1).int() << 8 | low)[:, None]
    both = (codes >> 5).float()
    leading = (both + 0.5).div_(11).floor_()  # A division of integers is slower.
    values = torch.cat([leading, both.sub_(leading, alpha=11)], dim=1).sub_(5).mul_(scales[:, None])
    groups = scales.new_zeros(len(codes), 8, codes.shape[2])
    return groups.scatter_(1, _pair(codes >> 2 & 7, (codes & 3) + 1), values).flatten(1)


def _pair(first: Tensor, distance: Tensor) -> Tensor:
    return torch.cat([first, (first + distance) & 7], dim=1).long()


def _is_share(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 1
