"""Sharded training on torch's own `fully_shard` and DTensor."""

from lightning_dp.strategies.fsdp2.strategy import FSDP2Strategy

__all__ = ["FSDP2Strategy"]
