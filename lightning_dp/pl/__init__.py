"""The names of `lightning_dp`, for projects that import `pytorch_lightning`.

`_compat/namespaces.py` loads the submodules, and `__init__.pyi` describes the result to type checkers.
"""

import sys

import pytorch_lightning  # noqa: F401

from lightning_dp._compat import namespaces as _namespaces

if _mismatch := _namespaces.version_mismatch():
    raise ImportError(_mismatch)
if _namespaces.SecondCopyFinder not in sys.meta_path:
    sys.meta_path.insert(0, _namespaces.SecondCopyFinder)

from lightning_dp import LAMB, LARS, Codec, OneBitAdam, PeersLostError, __all__  # noqa: F401
from lightning_dp.pl.callbacks.efficiency import ScalingEfficiency  # noqa: F401
from lightning_dp.pl.callbacks.lr_scaling import LRScaling  # noqa: F401
from lightning_dp.pl.callbacks.noise_scale import GradientNoiseScale  # noqa: F401
from lightning_dp.pl.callbacks.weighted_loss import WeightedLoss  # noqa: F401
from lightning_dp.pl.strategies import (  # noqa: F401
    AsyncDPStrategy,
    BucketedDDPStrategy,
    DiLoCoStrategy,
    FSDP2Strategy,
    PipelineStrategy,
    ZeROStrategy,
    register_names,
)

register_names()
del register_names, sys
