"""Throughput, scaling efficiency, the split of a step, and stragglers."""

from lightning_dp.callbacks.efficiency.callback import ScalingEfficiency

__all__ = ["ScalingEfficiency"]
