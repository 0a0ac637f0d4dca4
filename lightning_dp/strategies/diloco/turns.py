"""Keep the replicas' loops in step by counting, so that none waits for another between rounds.

As under the synchronous strategies, every rank runs the same number of iterations. A missing loss or
batch concerns only its replica. The world is asked only what no replica can know by itself.
"""

import math
from contextlib import ExitStack
from functools import partial

import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from typing_extensions import override

from lightning_dp.comm.control import ControlPlane, Intent, Request
from lightning_dp.replicas.world import WorldPlane
from lightning_dp.strategies._lightning import Trainer, TrainerFn
from lightning_dp.strategies.lockstep.batches import EvenBatches
from lightning_dp.strategies.lockstep.drift import prevent_drift
from lightning_dp.strategies.lockstep.evaluation import align_evaluation
from lightning_dp.strategies.lockstep.layers import meet_before_metrics_sync, serve_sync_batchnorm
from lightning_dp.strategies.lockstep.logs import KeyedLogs
from lightning_dp.strategies.lockstep.monitors import agree_on_monitors
from lightning_dp.strategies.lockstep.steps import EvenSteps
from lightning_dp.strategies.patches import override_on


class LoopPlane(WorldPlane):
    """Answers without a meeting those of the loop's questions that need none."""

    def __init__(self, group: dist.ProcessGroup, replica: ControlPlane) -> None:
        super().__init__(group, replica)
        self.trainer: Trainer | None = None
        self.replica_is_idle = False
        """Whether no rank of this replica has a batch in the current step."""

    @override
    def unanimous(self, milestone: Intent, condition: bool) -> bool:
        if milestone == Intent.EMPTY_BATCH:  # the other replicas may have one, so this step counts
            self.replica_is_idle = self.replica.unanimous(milestone, condition)
            return False
        if milestone in (Intent.END_OF_DATA, Intent.LAST_BATCH) and self.trainer is not None:
            loop = self.trainer.fit_loop
            if milestone == Intent.LAST_BATCH and loop.epoch_loop.batch_idx + 2 >= loop.max_batches:
                return True
            length = getattr(loop._data_fetcher, "length", None)
            condition = condition and not (length is not None and length < loop.max_batches < math.inf)
        return super().unanimous(milestone, condition)

    @override
    def meet(self, intent: Intent, subject: int = 0, detail: int = 0) -> list[Request]:
        # The logs meet at the end of each training epoch; `detail` says that this rank has one to reduce.
        is_optional = intent == Intent.END_OF_EPOCH and self.trainer is not None and self.trainer.training
        if is_optional and not super().unanimous(Intent.LAST_BATCH, bool(detail)):
            return []
        return super().meet(intent, subject, detail)


class _Logs(KeyedLogs):
    _control: LoopPlane

    @override
    def _is_waiting_for_news(self) -> bool:
        """An idle replica waits for the others' logs only if they are known to be synchronised anyway."""
        world = self._control
        synchronises = any(call.collection == 0 and call.options["on_step"] for call in self._calls.values())
        return (
            synchronises and world.replica_is_idle and not world.is_behind and super()._is_waiting_for_news()
        )


def keep_replicas_in_step(
    trainer: Trainer, world: LoopPlane, exact_evaluation: bool, undo: ExitStack
) -> None:
    replica = world.replica
    world.begin_run()
    undo.callback(setattr, world, "idle", False)
    override_on(world, "trainer", trainer, undo)
    override_on(world, "replica_is_idle", False, undo)
    if world.world_size == 1:
        return
    _Logs(trainer, world, undo)
    agree_on_monitors(trainer, world, undo)
    align_evaluation(trainer, world, exact_evaluation, undo)
    meet_before_metrics_sync(world, undo)
    _confine_batchnorm(trainer, replica, undo)
    if replica.world_size > 1:
        prevent_drift(trainer, replica, undo)
    if trainer.state.fn == TrainerFn.FITTING:
        EvenSteps(trainer, replica, EvenBatches(trainer, world, undo), undo)
    world.open_services(undo)


def _confine_batchnorm(trainer: Trainer, replica: ControlPlane, undo: ExitStack) -> None:
    """`sync_batchnorm=True` shares statistics within a replica."""
    module = trainer.lightning_module
    for norm in module.modules():
        if isinstance(norm, nn.SyncBatchNorm) and norm.process_group is None:
            if replica.world_size == 1:
                override_on(norm, "forward", partial(_BatchNorm.forward, norm), undo)
            else:
                override_on(norm, "process_group", replica.device_group, undo)
    if replica.world_size > 1:
        serve_sync_batchnorm(module, replica, trainer.strategy.root_device, undo)
