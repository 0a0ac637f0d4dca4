"""The engine's settings."""

import os
from dataclasses import dataclass

from lightning_dp.comm.codecs import Codec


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
