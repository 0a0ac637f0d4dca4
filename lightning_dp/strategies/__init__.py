"""The strategies that `Trainer(strategy=...)` takes, and their names.

A strategy only connects Lightning's hooks to a runtime that knows no Lightning: `engine` for DDP and ZeRO,
and `fsdp2`, `pipeline`, `diloco` and `async_dp`. What they add to Lightning's loops is in `loop`.
"""

from typing import Any

from lightning_dp._compat.lightning import StrategyRegistry
from lightning_dp.strategies.async_dp import AsyncDPStrategy
from lightning_dp.strategies.ddp import BucketedDDPStrategy
from lightning_dp.strategies.diloco import DiLoCoStrategy
from lightning_dp.strategies.fsdp2 import FSDP2Strategy
from lightning_dp.strategies.pipeline import PipelineStrategy
from lightning_dp.strategies.zero import ZeROStrategy

_NAMES: dict[str, tuple[type, str, dict[str, Any]]] = {
    "ldp_ddp": (BucketedDDPStrategy, "DDP with lightning_dp's bucketing", {}),
    "ldp_auto": (ZeROStrategy, "The lowest ZeRO stage that fits in the free memory", {"stage": "auto"}),
    "ldp_zero1": (ZeROStrategy, "ZeRO with sharded optimizer state", {"stage": 1}),
    "ldp_zero2": (ZeROStrategy, "ZeRO with sharded optimizer state and gradients", {"stage": 2}),
    "ldp_fsdp2": (FSDP2Strategy, "torch's `fully_shard`, on DTensors", {}),
    "ldp_zero3": (ZeROStrategy, "ZeRO with sharded optimizer state, gradients and parameters", {"stage": 3}),
    "ldp_pipeline": (PipelineStrategy, "Pipeline stages, each sharded by `fully_shard`", {}),
    "ldp_diloco": (DiLoCoStrategy, "Replicas that merge their progress once a round, for slow links", {}),
    "ldp_async": (AsyncDPStrategy, "Updates from whichever ranks bring gradients, for stragglers", {}),
    "ldp_zero2_offload": (
        ZeROStrategy,
        "ZeRO-2 with the optimizer on the CPU",
        {"stage": 2, "offload_optimizer": "cpu"},
    ),
    "ldp_zero3_offload": (
        ZeROStrategy,
        "ZeRO-3 with the optimizer and the parameters on the CPU",
        {"stage": 3, "offload_optimizer": "cpu", "offload_parameters": "cpu"},
    ),
}


def register_names() -> None:
    for name, (strategy, description, settings) in _NAMES.items():
        StrategyRegistry.register(name, strategy, description=description, override=True, **settings)
