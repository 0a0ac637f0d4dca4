"""The names that `Trainer(strategy=...)` takes."""

from typing import Any

from lightning_dp.strategies._lightning import StrategyRegistry
from lightning_dp.strategies.ddp import BucketedDDPStrategy
from lightning_dp.strategies.fsdp2 import FSDP2Strategy
from lightning_dp.strategies.zero import ZeROStrategy

_NAMES: dict[str, tuple[type, str, dict[str, Any]]] = {
    "ldp_ddp": (BucketedDDPStrategy, "DDP with lightning_dp's bucketing", {}),
    "ldp_zero1": (ZeROStrategy, "ZeRO with sharded optimizer state", {"stage": 1}),
    "ldp_zero2": (ZeROStrategy, "ZeRO with sharded optimizer state and gradients", {"stage": 2}),
    "ldp_fsdp2": (FSDP2Strategy, "torch's `fully_shard`, on DTensors", {}),
}


def register_names() -> None:
    for name, (strategy, description, settings) in _NAMES.items():
        StrategyRegistry.register(name, strategy, description=description, override=True, **settings)
