"""The engine's settings."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineConfig:
    stage: int = 0
    """What is sharded: nothing (DDP), from 1 on the optimizer state, from 2 on also the gradients."""
    bucket_cap_bytes: int = 25 * 2**20
    overlap: bool = True
    fp32_gradients: bool = False
    optimizer_sharding: str = "auto"
    sync_buffers: bool = True
