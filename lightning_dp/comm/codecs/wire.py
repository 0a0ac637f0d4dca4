"""A codec's `encode` and `decode`, as bytes with a known size for each block."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from lightning_dp.comm.codecs.codec import Codec


class Wire:
    def __init__(self, codec: "Codec") -> None:
        """Learn the format from a trial, so that receivers know what to expect."""
        self.block_size = codec.block_size
        self._codec = codec
        name = type(codec).__name__
        trial = torch.linspace(-1, 1, 3 * self.block_size, dtype=torch.float32, device="cpu")
        trial = trial.view(3, self.block_size)
        with torch.random.fork_rng(devices=[]):
            parts = self._parts(blocks := trial.clone())
        if not all(isinstance(part, Tensor) and part.shape[:1] == (len(trial),) for part in parts):
            raise ValueError(f"`{name}.encode` must return tensors that have one row for each block.")
        if not torch.equal(blocks, trial):
            raise ValueError(f"`{name}.encode` must not change its input.")
        self._formats = [(part.dtype, part.shape[1:]) for part in parts]
        self.row_bytes = [part.nbytes // len(trial) for part in parts]
        decoded = codec.decode(*(parts if codec.keeps_nonfinite else parts[:-1]))
        if not isinstance(decoded, Tensor) or decoded.shape != trial.shape:
            raise ValueError(f"`{name}.decode` must return a tensor of shape (blocks, {self.block_size}).")

    def encode(self, blocks: Tensor) -> list[Tensor]:
        if not len(blocks):
            return [blocks.new_empty(0, dtype=torch.uint8) for _ in self._formats]
        parts = self._parts(blocks)
        found = [(part.dtype, part.shape) for part in parts]
        if found != [(dtype, (len(blocks), *shape)) for dtype, shape in self._formats]:
            raise RuntimeError(
                f"`{type(self._codec).__name__}.encode` returned {found} for {len(blocks)} blocks. Each "
                "tensor needs one row a block, with a dtype and shape that do not depend on the values."
            )
        return [part.contiguous().view(-1).view(torch.uint8) for part in parts]

    def decode(self, message: Sequence[Tensor]) -> Tensor:
        if not len(message[0]):
            return message[0].new_empty(0, self.block_size, dtype=torch.float32)
        parts = [
            raw.view(dtype).view(-1, *shape)
            for raw, (dtype, shape) in zip(message, self._formats, strict=True)
        ]
        if self._codec.keeps_nonfinite:
            return self._codec.decode(*parts).float()
        *parts, finite = parts
        return self._codec.decode(*parts).float() + torch.where(finite, 0.0, torch.nan)

    def _parts(self, blocks: Tensor) -> list[Tensor]:
        encoded = self._codec.encode(blocks)
        parts = list(encoded) if isinstance(encoded, tuple | list) else [encoded]
        if not self._codec.keeps_nonfinite:
            parts.append(blocks.abs().amax(1, keepdim=True).isfinite())
        return parts
