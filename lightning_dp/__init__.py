"""Data-parallel training strategies for PyTorch Lightning. Importing this registers the `ldp_*` names."""

from lightning_dp.strategies.ddp import BucketedDDPStrategy
from lightning_dp.strategies.fsdp2 import FSDP2Strategy
from lightning_dp.strategies.names import register_names
from lightning_dp.strategies.zero import ZeROStrategy

__all__ = ["BucketedDDPStrategy", "FSDP2Strategy", "ZeROStrategy"]

register_names()
