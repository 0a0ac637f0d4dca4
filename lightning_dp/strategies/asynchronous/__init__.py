"""Asynchronous data parallelism: the glue between Lightning's loops and `lightning_dp.replicas.versions`."""

from lightning_dp.strategies.asynchronous.strategy import AsyncDPStrategy

__all__ = ["AsyncDPStrategy"]
