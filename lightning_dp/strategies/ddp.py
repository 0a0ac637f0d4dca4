"""Data parallelism with a whole model and optimizer on every rank."""

from lightning_dp.strategies.engine_strategy import EngineStrategy


class BucketedDDPStrategy(EngineStrategy):
    """Averages gradients in buckets while backward runs. Any optimizer works, and no flag is needed."""

    strategy_name = "ldp_ddp"
