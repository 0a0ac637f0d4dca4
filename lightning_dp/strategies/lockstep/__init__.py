"""Make Lightning's loops take the same turns on all ranks, whatever data, losses and logs each has.

Every rank runs as many training iterations as the one with the most data, so `global_step`, schedulers,
validation and checkpoints line up by themselves. Evaluation loops run each rank's own batches.
"""

from contextlib import ExitStack

from lightning_dp.comm.control import ControlPlane
from lightning_dp.strategies._lightning import Trainer, TrainerFn
from lightning_dp.strategies.lockstep.batches import EvenBatches
from lightning_dp.strategies.lockstep.decisions import agree_on_decisions
from lightning_dp.strategies.lockstep.drift import prevent_drift
from lightning_dp.strategies.lockstep.evaluation import align_evaluation
from lightning_dp.strategies.lockstep.layers import meet_before_metrics_sync, serve_sync_batchnorm
from lightning_dp.strategies.lockstep.lengths import agree_on_epoch_length
from lightning_dp.strategies.lockstep.logs import KeyedLogs
from lightning_dp.strategies.lockstep.monitors import agree_on_monitors
from lightning_dp.strategies.lockstep.steps import EvenSteps

__all__ = ["agree_on_epoch_length", "keep_in_step"]


def keep_in_step(trainer: Trainer, control: ControlPlane, exact_evaluation: bool, undo: ExitStack) -> None:
    control.milestones, control.idle = 0, False
    undo.callback(setattr, control, "idle", False)
    if control.world_size > 1:
        KeyedLogs(trainer, control, undo)
        prevent_drift(trainer, control, undo)
        agree_on_monitors(trainer, control, undo)
        align_evaluation(trainer, control, exact_evaluation, undo)
        meet_before_metrics_sync(control, undo)
        serve_sync_batchnorm(trainer.lightning_module, control, trainer.strategy.root_device, undo)
    if trainer.state.fn == TrainerFn.FITTING and trainer.world_size > 1:
        EvenSteps(trainer, control, EvenBatches(trainer, control, undo), undo)
        agree_on_decisions(trainer, control, undo)
