"""The engine's settings."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lightning_dp.comm.codecs import Codec
from lightning_dp.engine.layout import TensorSpec

_FEWEST_STAGED_BUCKETS = 8  # With more, ranks that wait for a staging buffer slow each other down.
_SMALLEST_STAGED_BYTES = 2**22


@dataclass(frozen=True)
class EngineConfig:
    """What the engine needs of a strategy's arguments, which the strategies document."""

    stage: int = 0  # Stage 0 is DDP. The package docstring says what each stage shards.
    bucket_cap_bytes: int = 25 * 2**20
    overlap: bool = True
    codec: Codec | None = None
    fp32_gradients: bool = False
    optimizer_sharding: str = "auto"
    sync_buffers: bool = True
    persistence_threshold: int = 4096  # At stage 3, smaller parameters are never sharded.
    offload_optimizer: str | None = None
    offload_parameters: str | None = None
    offload_dir: str | os.PathLike[str] = ""

    def cap_for(self, tensors: Sequence[TensorSpec], device: torch.device) -> int:
        """Return the bucket size for a model. At stage 2 a small model gets smaller buckets on the CPU.

        Otherwise its two staging buffers would take what sharding the gradients has saved. On a GPU that is
        little memory, and each collective costs the host. A codec's results depend on the buckets.
        """
        if self.stage != 2 or device.type != "cpu" or self.codec is not None:
            return self.bucket_cap_bytes
        total = sum(tensor.numel * tensor.bucket_key.dtype.itemsize for tensor in tensors)
        return min(self.bucket_cap_bytes, max(total // _FEWEST_STAGED_BUCKETS, _SMALLEST_STAGED_BYTES))
