"""The engine's settings."""

import os
from dataclasses import dataclass

from lightning_dp.comm.codecs import Codec


@dataclass(frozen=True)
class EngineConfig:
    stage: int = 0
    """What is sharded: nothing (DDP), from 1 on optimizer state, from 2 on gradients, at 3 parameters."""
    bucket_cap_bytes: int = 25 * 2**20
    overlap: bool = True
    codec: Codec | None = None
    fp32_gradients: bool = False
    optimizer_sharding: str = "auto"
    sync_buffers: bool = True
    persistence_threshold: int = 4096
    """At stage 3, parameters with fewer elements stay whole."""
    offload_optimizer: str | None = None
    offload_parameters: str | None = None
    offload_dir: str | os.PathLike[str] = ""
