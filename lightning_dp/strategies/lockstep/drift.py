"""Training code that acts on a rank's own numbers makes replicas drift. Mend that, or say so."""

import math
import warnings
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from lightning_dp.comm.control import ControlPlane, Intent
from lightning_dp.comm.trees import leaves
from lightning_dp.engine.registry import ignored_ids
from lightning_dp.engine.step import Stepper
from lightning_dp.strategies._lightning import Trainer
from lightning_dp.strategies.lockstep.side_effects import checksum, whole_parameters
from lightning_dp.strategies.patches import override_on
from lightning_dp.strategies.precision import unwrap


def prevent_drift(trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
    loop = trainer.fit_loop
    own_value, end_epoch = loop.epoch_loop._get_monitor_value, loop.on_advance_end

    def mean_value(key: str) -> float | None:
        """For `ReduceLROnPlateau`, whose metric is often logged without `sync_dist`."""
        return mean_over_ranks(control, own_value(key))

    def on_epoch_end() -> None:
        end_epoch()
        control.meet(Intent.END_OF_EPOCH)
        _require_equal_rates(trainer, control)
        checksums = _weights(trainer.lightning_module) | _whole_state(trainer)
        _warn_of_differences(checksums, control, trainer.global_rank)

    override_on(loop.epoch_loop, "_get_monitor_value", mean_value, undo)
    override_on(loop, "on_advance_end", on_epoch_end, undo)


def mean_over_ranks(control: ControlPlane, own: Any) -> float | None:
    """Over those that have a value."""
    control.meet(Intent.REDUCE)
    values = [value for value in control.share_all(None if own is None else float(own)) if value is not None]
    return sum(values) / len(values) if values else None


def _require_equal_rates(trainer: Trainer, control: ControlPlane) -> None:
    groups: list[Any] = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    first, *others = control.share_all([float(group.get("lr") or 0) for group in groups])
    for rank, rates in enumerate(others, 1):
        if not all(map(_is_close, first, rates)):
            raise RuntimeError(
                f"The learning rates are {first} on rank 0 and {rates} on rank {rank}, so they no longer "
                "train one model. Derive rates from values that all ranks share: log them with "
                "`sync_dist=True`, or pass them through `trainer.strategy.reduce`."
            )


def compare_weights(module: nn.Module, control: ControlPlane) -> None:
    """Those of which every rank has a copy. All ranks must call it, after a meeting."""
    if control.world_size > 1:
        _warn_of_differences(_weights(module), control, control.rank)


def _weights(module: nn.Module) -> dict[str, float]:
    return {f"'{name}'": checksum(param) for name, param in whole_parameters(module).items()}


def _warn_of_differences(own: dict[str, float], control: ControlPlane, rank: int) -> None:
    for name, expected in control.share(own).items():
        if not _is_close(own.get(name, expected), expected):
            warnings.warn(
                f"{name} on rank {rank} differs from rank 0's, and a checkpoint has only "
                "one of them. Something writes to it from a rank's own data or random numbers.",
                stacklevel=1,
            )
            return


def _whole_state(trainer: Trainer) -> dict[str, float]:
    """Checksums of the optimizer state of which every rank has a copy."""
    module, sums = trainer.lightning_module, {}
    per_rank = ignored_ids(module)
    for number, optimizer in enumerate(map(unwrap, trainer.optimizers)):
        if not Stepper.is_sharded(optimizer):
            states = (v for key, v in getattr(optimizer, "state", {}).items() if id(key) not in per_rank)
            tensors = (leaf for state in states for _, leaf in leaves(state) if type(leaf) is Tensor)
            sums[f"The state of optimizer {number}"] = sum(map(checksum, tensors))
    return sums


def _is_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-6) or (math.isnan(one) and math.isnan(other))
