"""Scale the learning rate with the global batch."""

from lightning_dp.callbacks.lr_scaling.callback import LRScaling

__all__ = ["LRScaling"]
