"""Data-parallel training strategies for PyTorch Lightning. Importing this registers the `ldp_*` names."""

from lightning_dp._compat.namespaces import register_with_pytorch_lightning
from lightning_dp.callbacks.efficiency import ScalingEfficiency
from lightning_dp.callbacks.lr_scaling import LRScaling
from lightning_dp.callbacks.noise_scale import GradientNoiseScale
from lightning_dp.callbacks.weighted_loss import WeightedLoss
from lightning_dp.comm.codecs import Codec
from lightning_dp.comm.errors import PeersLostError
from lightning_dp.optim.lamb import LAMB
from lightning_dp.optim.lars import LARS
from lightning_dp.optim.onebit_adam import OneBitAdam
from lightning_dp.strategies import register_names
from lightning_dp.strategies.async_dp import AsyncDPStrategy
from lightning_dp.strategies.ddp import BucketedDDPStrategy
from lightning_dp.strategies.diloco import DiLoCoStrategy
from lightning_dp.strategies.fsdp2 import FSDP2Strategy
from lightning_dp.strategies.pipeline import PipelineStrategy
from lightning_dp.strategies.zero import ZeROStrategy

__all__ = [
    "LAMB",
    "LARS",
    "AsyncDPStrategy",
    "BucketedDDPStrategy",
    "Codec",
    "DiLoCoStrategy",
    "FSDP2Strategy",
    "GradientNoiseScale",
    "LRScaling",
    "OneBitAdam",
    "PeersLostError",
    "PipelineStrategy",
    "ScalingEfficiency",
    "WeightedLoss",
    "ZeROStrategy",
]

register_names()
register_with_pytorch_lightning()
del register_names, register_with_pytorch_lightning
