"""Set up the participants that keep all ranks' loops in step, and align their evaluation loops.

Every rank runs as many training iterations as the one with the most data, so `global_step`, schedulers,
validation and checkpoints line up by themselves. In validation, test and prediction, each rank runs only its
own batches, which may be none.
"""

import warnings
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.utils.data import DistributedSampler

from lightning_dp._compat.lightning import Trainer, TrainerFn
from lightning_dp._compat.patches import override_on
from lightning_dp.comm.control import ControlPlane, Op
from lightning_dp.loop import hooks
from lightning_dp.loop.batchnorm import negotiate_sync_batchnorm
from lightning_dp.loop.drift import prevent_drift
from lightning_dp.loop.metrics import KeyedLogs, agree_on_monitors, negotiate_before_metrics_sync
from lightning_dp.loop.stopping import agree_on_decisions
from lightning_dp.loop.uneven import EvenBatches, EvenSteps


def keep_in_step(trainer: Trainer, control: ControlPlane, exact_evaluation: bool, undo: ExitStack) -> None:
    """Set up the participants of a synchronous run."""
    agree_on_results(trainer, control, control, exact_evaluation, undo)
    if control.world_size > 1:
        KeyedLogs(trainer, control, undo)
    if trainer.state.fn == TrainerFn.FITTING and trainer.world_size > 1:
        EvenSteps(trainer, control, EvenBatches(trainer, control, undo), undo)
        agree_on_decisions(trainer, control, undo)


def agree_on_results(
    trainer: Trainer, world: ControlPlane, replica: ControlPlane, exact_evaluation: bool, undo: ExitStack
) -> None:
    """Set up what every strategy needs. The ranks of `replica` have one model; only DiLoCo has several."""
    world.votes, world.idle = 0, False
    undo.callback(setattr, world, "idle", False)
    if world.world_size > 1:
        agree_on_monitors(trainer, world, undo)
        align_evaluation(trainer, world, exact_evaluation, undo)
        negotiate_before_metrics_sync(world, undo)
    if replica.world_size > 1:
        prevent_drift(trainer, replica, undo)
        negotiate_sync_batchnorm(trainer.lightning_module, replica, trainer.strategy.root_device, undo)


def align_evaluation(trainer: Trainer, control: ControlPlane, exact: bool, undo: ExitStack) -> None:
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        _EvaluationAlignment(loop, control, undo)
    _align_prediction(trainer.predict_loop, control, undo)
    if exact:
        _stop_padding(trainer, undo)


class _EvaluationAlignment:
    """Makes every rank enter an evaluation loop and end each loader, even one that is empty on it."""

    def __init__(self, loop: Any, control: ControlPlane, undo: ExitStack) -> None:
        self._loop, self._control = loop, control
        self._ended = 0
        self._end_loader = hooks.unwrapped(loop, "_store_dataloader_outputs")
        hooks.wrap(
            loop, "setup_data", "evaluation", partial(_set_up_data, loop, "_max_batches", control), undo
        )
        hooks.wrap(loop, "on_run_start", "evaluation", self._on_start, undo)
        hooks.wrap(loop, "_evaluation_step", "evaluation", self._on_step, undo)
        hooks.replace(loop, "_store_dataloader_outputs", "evaluation", lambda: None, undo)
        hooks.wrap(loop, "on_run_end", "evaluation", self._on_end, undo)

    def _on_start(self, start: hooks.Method) -> None:
        self._ended = 0
        start()

    def _on_step(
        self, step: hooks.Method, batch: Any, batch_idx: int, dataloader_idx: int, *rest: Any
    ) -> None:
        self._end_loaders(dataloader_idx)
        step(batch, batch_idx, dataloader_idx, *rest)

    def _on_end(self, end: hooks.Method) -> Any:
        self._end_loaders(self._loop.num_dataloaders if self._loop._is_sequential else 1)
        return end()

    def _end_loaders(self, count: int) -> None:
        loop = self._loop
        while self._ended < count:
            if loop._is_sequential and loop.num_dataloaders > 1:
                loop._results.dataloader_idx = self._ended
            self._end_loader()
            self._ended += 1


def _align_prediction(loop: Any, control: ControlPlane, undo: ExitStack) -> None:
    def wait_and_end(end: hooks.Method) -> Any:
        control.negotiate(Op.END_OF_EPOCH)  # the others may still need this rank's shard of the weights
        return end()

    hooks.wrap(loop, "setup_data", "evaluation", partial(_set_up_data, loop, "max_batches", control), undo)
    hooks.wrap(loop, "on_run_end", "evaluation", wait_and_end, undo)


def _set_up_data(loop: Any, limits_name: str, control: ControlPlane, set_up: hooks.Method) -> None:
    """Keep Lightning from refusing or skipping a loader that has batches only on other ranks."""
    before = getattr(loop, limits_name)
    with ExitStack() as meanwhile:
        module = loop.trainer.lightning_module
        override_on(module, "allow_zero_length_dataloader_with_multiple_devices", True, meanwhile)
        set_up()
    if (limits := getattr(loop, limits_name)) is not before:
        control.negotiate(Op.SET_UP, len(limits))
        anywhere = control.maximum([limit > 0 for limit in limits])
        setattr(loop, limits_name, list(map(max, limits, anywhere)))


def _stop_padding(trainer: Trainer, undo: ExitStack) -> None:
    """Keep `DistributedSampler` from repeating samples in evaluation, where they would bias metrics."""

    def prepare_without_padding(prepare: hooks.Method, *args: Any, **kwargs: Any) -> object:
        with warnings.catch_warnings():  # Lightning warns of the padding that is removed here.
            warnings.filterwarnings("ignore", "Using `DistributedSampler` with the dataloaders")
            loader = prepare(*args, **kwargs)
        holders = (loader, getattr(loader, "batch_sampler", None))
        for sampler in (getattr(holder, "sampler", None) for holder in holders):
            if isinstance(sampler, DistributedSampler) and (trainer.evaluating or trainer.sanity_checking):
                size = min(sampler.total_size, len(sampler.dataset))  # type: ignore[arg-type]
                override_on(sampler, "total_size", size, undo)
                share = len(range(sampler.rank, size, sampler.num_replicas))
                override_on(sampler, "num_samples", share, undo)
        return loader

    hooks.wrap(trainer._data_connector, "_prepare_dataloader", "evaluation", prepare_without_padding, undo)
