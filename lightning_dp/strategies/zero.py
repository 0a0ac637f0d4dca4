"""Data parallelism with sharded optimizer state and gradients."""

from dataclasses import replace
from typing import Any

from lightning_dp.engine.optimizer_rules import DECLARED_SPLITS
from lightning_dp.strategies import arguments
from lightning_dp.strategies.engine_strategy import EngineStrategy


class ZeROStrategy(EngineStrategy):
    """Trains like DDP and sends as much, but each rank keeps only its share of the training state.

    Args:
        stage: 1 shards the optimizer state, 2 also the gradients.
        optimizer_sharding: How an optimizer that is not from `torch.optim` may be divided: "elementwise"
            into even slices, "per_tensor" into whole tensors. "auto" tries it out on a few tensors.
    """

    strategy_name = "ldp_zero"

    def __init__(self, stage: int = 2, *, optimizer_sharding: str = "auto", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stage: int = arguments.one_of("stage", stage, (1, 2))
        arguments.one_of("optimizer_sharding", optimizer_sharding, ("auto", *DECLARED_SPLITS))
        self._config = replace(self._config, stage=stage, optimizer_sharding=optimizer_sharding)
