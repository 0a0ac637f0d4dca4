"""Where a report goes: to the loggers, and to a JSON file."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

import fsspec  # type: ignore[import-untyped]
import torch

from lightning_dp.callbacks.efficiency.report import FIGURES, knows_all_ranks
from lightning_dp.strategies._lightning import Trainer

FILE_NAME = "scaling_efficiency.json"


def log(trainer: Trainer, report: dict[str, Any], prefix: str) -> None:
    """Not through `self.log`, which `on_train_end` may not call, and which would repeat old values."""
    if not report["steps"]:
        return
    values = {name: report[name] for name in FIGURES}
    if knows_all_ranks(report) and report["straggler_rank"] is None:
        values["straggler_rank"] = -1
    metrics = {
        f"{prefix}/{name}{'_estimate' * (name in report['estimates'])}": float(value)
        for name, value in values.items()
        if value is not None
    }
    tensors = {name: torch.tensor(v, dtype=torch.float64, device="cpu") for name, v in metrics.items()}
    trainer._logger_connector._callback_metrics.update(tensors)
    trainer._logger_connector._logged_metrics.update(tensors)
    for logger in trainer.loggers if trainer.is_global_zero else ():
        logger.log_metrics(metrics, trainer.fit_loop.epoch_loop._batches_that_stepped)


def write_json(trainer: Trainer, report: dict[str, Any], path: str | Path | None) -> None:
    if path is None:
        if not isinstance(folder := getattr(trainer.logger, "log_dir", None), str | Path):
            return
        path = os.path.join(folder, FILE_NAME)
    try:
        filesystem, name = fsspec.url_to_fs(os.fspath(path))
        filesystem.makedirs(filesystem._parent(name), exist_ok=True)
        filesystem.pipe_file(name, json.dumps(report, indent=2).encode())
    except OSError as error:  # what the run does next, such as saving its model, matters more
        warnings.warn(f"ScalingEfficiency could not write '{path}': {error}", stacklevel=1)
