"""The names of `lightning_dp`, for projects that import `pytorch_lightning`. See `_namespaces`."""

# mypy: disable-error-code="import-not-found, import-untyped"

import pytorch_lightning  # noqa: F401 (which registers the `ldp_*` names there)

from lightning_dp._namespaces import renaming as _renaming

if _mismatch := _renaming.version_mismatch():
    raise ImportError(_mismatch)

from lightning_dp import LAMB, LARS, Codec, OneBitAdam, PeersLostError
from lightning_dp.pl.callbacks.efficiency import ScalingEfficiency
from lightning_dp.pl.callbacks.lr_scaling import LRScaling
from lightning_dp.pl.callbacks.noise_scale import GradientNoiseScale
from lightning_dp.pl.strategies.asynchronous import AsyncDPStrategy
from lightning_dp.pl.strategies.ddp import BucketedDDPStrategy
from lightning_dp.pl.strategies.diloco import DiLoCoStrategy
from lightning_dp.pl.strategies.fsdp2 import FSDP2Strategy
from lightning_dp.pl.strategies.zero import ZeROStrategy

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
    "ScalingEfficiency",
    "ZeROStrategy",
]
