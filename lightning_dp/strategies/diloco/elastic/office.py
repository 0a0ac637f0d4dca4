"""One replica writes checkpoints and logs, and another takes over if it is lost."""

from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_only as utilities_rank_zero_only
from torch import Tensor

from lightning_dp.comm.trees import map_leaves
from lightning_dp.strategies._lightning import CSVLogger, ModelCheckpoint, Trainer, rank_zero_only

_OF_CHECKPOINTS = (
    "dirpath",
    "best_model_score",
    "best_model_path",
    "current_score",
    "best_k_models",
    "kth_best_model_path",
    "kth_value",
    "last_model_path",
)


def tell_lightning(trainer: Trainer) -> None:
    """Have `rank_zero_only`, and so the loggers, follow `is_global_zero`."""
    rank = 0 if trainer.is_global_zero else trainer.global_rank or trainer.world_size
    rank_zero_only.rank = utilities_rank_zero_only.rank = rank  # type: ignore[attr-defined]


def note_saved_config(trainer: Trainer) -> None:
    """`LightningCLI` tells only the writer's replica, and a later writer would find the file in its way."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if hasattr(callback, "save_config") and hasattr(callback, "already_saved"):
            callback.already_saved = True


def keep_earlier_logs(trainer: Trainer) -> None:
    """A `CSVLogger` that starts to write deletes the file of the replica that wrote before."""
    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger) and logger._experiment is None and trainer.is_global_zero:
            earlier = f"{logger.log_dir}/metrics.csv"
            if logger._fs.exists(earlier):
                logger._fs.mv(earlier, f"{logger.log_dir}/metrics_before_step_{trainer.global_step}.csv")


def save_again(trainer: Trainer) -> None:
    """What the writer may not have lived to save at this step."""
    for saver in savers(trainer):
        if saver._last_global_step_saved == trainer.global_step:
            candidates = saver._monitor_candidates(trainer)
            saver._save_topk_checkpoint(trainer, candidates)
            saver._save_last_checkpoint(trainer, candidates)


def saves_so_far(trainer: Trainer) -> list[Any]:
    """It changes whenever the notes do, and reads no device."""
    return [(c._last_global_step_saved, c.best_model_path, c.last_model_path) for c in savers(trainer)]


def write_notes(trainer: Trainer) -> list[Any]:
    def plain(_: Any, leaf: Any) -> Any:
        return float(leaf) if isinstance(leaf, Tensor) else leaf

    states = [{name: getattr(saver, name) for name in _OF_CHECKPOINTS} for saver in savers(trainer)]
    return map_leaves(plain, states)


def adopt_notes(trainer: Trainer, notes: list[Any] | None) -> None:
    """Only the writer knows which files exist."""

    def scored(_: Any, leaf: Any) -> Any:
        return torch.tensor(leaf, device=trainer.strategy.root_device) if isinstance(leaf, float) else leaf

    for saver, state in zip(savers(trainer), notes or [], strict=False):
        for name in _OF_CHECKPOINTS:
            setattr(saver, name, map_leaves(scored, state[name]))


def savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]
