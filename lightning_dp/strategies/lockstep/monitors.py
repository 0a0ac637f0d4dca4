"""Give checkpointing, early stopping and `lr_find` one value on all ranks, however it was logged."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_dp.comm.control import ControlPlane, Intent
from lightning_dp.strategies._lightning import EarlyStopping, LRFinderCallback, ModelCheckpoint, Trainer
from lightning_dp.strategies.patches import override_on


def agree_on_monitors(trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
    agree = partial(_means, control, trainer.strategy.root_device)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, ModelCheckpoint):
            _agree_on_names_and_scores(callback, agree, undo)
        elif isinstance(callback, EarlyStopping):
            _agree_on_progress(callback, agree, undo)
    _agree_on_losses(agree, undo)


def _agree_on_names_and_scores(callback: ModelCheckpoint, agree: Callable[..., Any], undo: ExitStack) -> None:
    """Otherwise each rank has its own `best_model_path`, and only rank 0's exists."""
    own_candidates = callback._monitor_candidates

    def candidates(trainer: Trainer) -> dict[str, Tensor]:
        own, in_name = own_candidates(trainer), re.findall(r"\{(.*?)[:}]", callback.filename or "")
        keys = {callback.monitor, *in_name} - {None, "epoch", "step"}
        return own | agree(own, keys) if keys else own

    override_on(callback, "_monitor_candidates", candidates, undo)


def _agree_on_progress(callback: EarlyStopping, agree: Callable[..., Any], undo: ExitStack) -> None:
    check, validate = callback._run_early_stopping_check, callback._validate_condition_metric

    def check_the_mean(trainer: Trainer) -> None:
        def validate_the_mean(logs: dict[str, Tensor]) -> bool:
            # The callback goes on to read `logs`, which is the trainer's own dictionary.
            for key, mean in agree(logs, [callback.monitor]).items():
                if key in logs:
                    meanwhile.callback(logs.__setitem__, key, logs[key])
                else:
                    meanwhile.callback(logs.pop, key)
                logs[key] = mean
            return validate(logs)

        with ExitStack() as meanwhile:
            override_on(callback, "_validate_condition_metric", validate_the_mean, meanwhile)
            check(trainer)

    override_on(callback, "_run_early_stopping_check", check_the_mean, undo)


def _agree_on_losses(agree: Callable[..., Any], undo: ExitStack) -> None:
    """`lr_find` would follow rank 0's loss, which is noisier, and zero once its data has ended."""
    record = LRFinderCallback.on_train_batch_end

    def record_the_mean(callback: Any, trainer: Trainer, module: Any, outputs: Any, *args: Any) -> None:
        own = {"loss": outputs} if isinstance(outputs, Tensor) else dict(outputs or {})
        record(callback, trainer, module, own | agree(own, ["loss"]), *args)

    # On the class, since the tuner makes its callback in mid-run.
    LRFinderCallback.on_train_batch_end = record_the_mean  # type: ignore[assignment]
    undo.callback(setattr, LRFinderCallback, "on_train_batch_end", record)


def _means(
    control: ControlPlane, device: torch.device, metrics: Mapping[str, Any], keys: Collection[str]
) -> dict[str, Tensor]:
    """For the keys on which the ranks differ, the mean over those that have one."""
    control.meet(Intent.REDUCE)
    own = {key: torch.as_tensor(metrics[key]).detach() for key in keys if key in metrics}
    everyones = control.share_all({key: value.cpu() for key, value in own.items()})
    means = {}
    for key in keys:
        values = [theirs[key] for theirs in everyones if key in theirs]
        if not all(torch.equal(value, values[0]) for value in values):
            means[key] = torch.stack([value.double() for value in values]).mean(0).to(device, torch.float32)
        elif values and key not in own:
            means[key] = values[0].to(device)
    return means
