"""Recognise the frozen weights that a checkpoint leaves out, by the first element of each."""

import math
from collections.abc import Mapping
from operator import or_
from typing import Any

from lightning_dp.checkpoint.boxes import is_divisible, is_sharded, local_parts
from lightning_dp.checkpoint.format import CheckpointError
from lightning_dp.checkpoint.names import plain_name
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.routes import fold

_ROUNDING = 0.01  # a change to 16 bits is not another model


def sample(weights: Mapping[str, Any], control: ControlPlane) -> dict[str, float | None]:
    """Complete on rank 0. All ranks must call it, after a meeting."""
    return dict.fromkeys(weights) | (fold(control, _first_elements(weights, control.rank), or_) or {})


def require_same(samples: Mapping[str, float | None], live: Mapping[str, Any], rank: int) -> None:
    omitted = {plain_name(key): leaf for key, leaf in live.items() if plain_name(key) in samples}
    for name, value in _first_elements(omitted, rank).items():
        saved = samples[name]
        if saved is not None and not math.isclose(saved, value, rel_tol=_ROUNDING, abs_tol=1e-6):
            raise CheckpointError(
                f"it leaves out the frozen '{name}', which had other values than in this model. Build the "
                "model with the same frozen weights, or set `strict_loading = False` on the module."
            )


def _first_elements(weights: Mapping[str, Any], rank: int) -> dict[str, float]:
    return {
        name: float(values[(0,) * values.ndim])
        for name, leaf in weights.items()
        if is_sharded(leaf) or (rank == 0 and is_divisible(leaf))  # set-up gives all rank 0's
        for box, values in local_parts(leaf)
        if not any(box.offsets) and values.is_floating_point()
    }
