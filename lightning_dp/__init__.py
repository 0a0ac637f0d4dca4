"""Data-parallel training strategies for PyTorch Lightning. Importing this registers the `ldp_*` names."""

from lightning_dp.strategies.ddp import BucketedDDPStrategy
from lightning_dp.strategies.names import register_names
from lightning_dp.strategies.zero import ZeROStrategy

__all__ = ["BucketedDDPStrategy", "ZeROStrategy"]

register_names()
