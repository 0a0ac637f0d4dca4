"""Data-parallel training strategies for PyTorch Lightning. Importing this registers the `ldp_*` names."""

from lightning_dp.comm.codecs import Codec
from lightning_dp.optim.onebit_adam import OneBitAdam
from lightning_dp.strategies.ddp import BucketedDDPStrategy
from lightning_dp.strategies.diloco import DiLoCoStrategy
from lightning_dp.strategies.fsdp2 import FSDP2Strategy
from lightning_dp.strategies.names import register_names
from lightning_dp.strategies.zero import ZeROStrategy

__all__ = ["BucketedDDPStrategy", "Codec", "DiLoCoStrategy", "FSDP2Strategy", "OneBitAdam", "ZeROStrategy"]

register_names()
