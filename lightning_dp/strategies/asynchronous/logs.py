"""Logging that waits for no rank. What a step logs with `sync_dist=True` travels with its gradient."""

from contextlib import ExitStack
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from typing_extensions import override

from lightning_dp.comm.control import ControlPlane
from lightning_dp.replicas.versions.ledger import Update
from lightning_dp.strategies._lightning import Trainer
from lightning_dp.strategies.lockstep.logs import KeyedLogs, LogCall

_REDUCTIONS: dict[str, Any] = {"mean": lambda x: sum(x) / len(x), "sum": sum, "max": max, "min": min}


class CarriedLogs(KeyedLogs):
    """Evaluation and the values of a whole epoch are reduced as under the synchronous strategies."""

    def __init__(self, trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
        super().__init__(trainer, control, undo)
        self._staleness: list[int] = []
        """Of the gradients since the loggers were last told."""
        self._dropped = 0

    def to_carry(self) -> dict[str, Any]:
        values = self._step_values.items()
        return {
            key: (self._calls[key], float(value)) for key, value in values if key.startswith("training_step.")
        }

    def show(self, update: Update) -> None:
        """Call it before the update's step."""
        device = self._trainer.strategy.root_device
        for key, (how, values) in update.logs.items():
            entry = self._entry(key, call := LogCall(*how))
            entry = self._adopt(key, call, None) if entry is None else entry
            value = _REDUCTIONS[call.reduction](values)
            entry._forward_cache = torch.full((), value, dtype=entry.value.dtype, device=device)
        self._show_staleness(update)

    def _show_staleness(self, update: Update) -> None:
        trainer, connector = self._trainer, self._trainer._logger_connector
        self._staleness += update.staleness
        self._dropped += update.dropped
        latest = self._measure(update.staleness)
        tensors = {name: torch.tensor(value, device="cpu") for name, value in latest.items()}
        connector._callback_metrics.update(tensors)
        connector._logged_metrics.update(tensors)
        logs_at_all = trainer.log_every_n_steps > 0  # type: ignore[attr-defined]
        if connector.should_update_logs or not logs_at_all:
            metrics, self._staleness = self._measure(self._staleness), []
            for logger in trainer.loggers if logs_at_all else ():
                logger.log_metrics(metrics, trainer.fit_loop.epoch_loop._batches_that_stepped)

    def _measure(self, staleness: list[int]) -> dict[str, float]:
        return {
            "async/staleness": fmean(staleness or [0]),
            "async/max_staleness": float(max(staleness, default=0)),
            "async/dropped_gradients": float(self._dropped),
        }

    @override
    @torch.compiler.disable
    def _log(self, collection: int, fx: str, name: str, value: Tensor | Metric, **options: Any) -> None:
        super()._log(collection, fx, name, value, **options)
        if self._trainer.training:
            self._due.clear()
            entry = self._collections[collection].get(f"{fx}.{name}")
            if self._control.idle and options["on_step"] and isinstance(value, Tensor) and entry is not None:
                entry._forward_cache = value.detach().to(entry.value.dtype)  # instead of a neutral value

    @override
    def _start_batch(self, start: Any, *args: Any, **kwargs: Any) -> None:
        super()._start_batch(start, *args, **kwargs)
        if self._trainer.training:
            self._batch = 0  # the ranks start different numbers of these

    @override
    def _is_waiting_for_news(self) -> bool:
        return False
