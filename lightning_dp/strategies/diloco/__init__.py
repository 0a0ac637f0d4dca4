"""DiLoCo: the glue between Lightning's loops and `lightning_dp.replicas`."""

from lightning_dp.strategies.diloco.strategy import DiLoCoStrategy

__all__ = ["DiLoCoStrategy"]
