"""The training step of a rank that has no loss, or no batch: it adds zero to the gradients."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dp.comm.control import ControlPlane, Intent
from lightning_dp.comm.groups import count_users_collectives
from lightning_dp.engine.registry import parameters_of
from lightning_dp.strategies._lightning import ClosureResult, Trainer
from lightning_dp.strategies.lockstep.batches import NO_BATCH, EvenBatches
from lightning_dp.strategies.lockstep.services import offer
from lightning_dp.strategies.lockstep.side_effects import SideEffects
from lightning_dp.strategies.patches import override_on


class EvenSteps:
    """An idle rank skips `training_step` if all that it does is return a loss.

    A step that does more (optimizes by hand, writes weights or rates, communicates) must happen on every
    rank, so an idle rank *replays* it on its last batch, and throws away gradients, logs and metrics.
    """

    def __init__(
        self, trainer: Trainer, control: ControlPlane, batches: EvenBatches, undo: ExitStack
    ) -> None:
        self._trainer, self._control, self._batches = trainer, control, batches
        self._module = trainer.lightning_module
        self._effects = SideEffects(trainer, control)
        self._has_side_effects = False
        self._communicates: bool | None = None
        """Whether any step has used the default group. Before the first, it may."""
        self._last_outputs: Mapping[str, Any] = {}
        self._nobody_has_a_loss = False
        loop = trainer.fit_loop.epoch_loop.automatic_optimization
        self._step, self._step_for_closure = trainer.strategy.training_step, loop._training_step
        override_on(trainer.strategy, "training_step", self._training_step, undo)
        override_on(loop, "_training_step", self._closure_result, undo)
        offer(control, Intent.CATCH_UP, self._effects.catch_up, undo)

    def _closure_result(self, kwargs: Any) -> ClosureResult:
        result = self._step_for_closure(kwargs)
        if not self._nobody_has_a_loss:
            return result
        trainer: Any = self._trainer
        ends_accumulation = trainer.accumulate_grad_batches > 1 and not trainer.fit_loop._should_accumulate()
        if ends_accumulation and self._control.world_size > 1:
            trainer.strategy.gradient_norm()  # averages what earlier batches left, before a hook reads it
        return ClosureResult(None)

    def _training_step(self, *args: Any, **kwargs: Any) -> Any:
        control, automatic = self._control, self._module.automatic_optimization
        # A rank whose data is ending waits for a meeting, which cannot come once the others are in a call.
        control.unanimous(Intent.STEP_THAT_COMMUNICATES, self._communicates is not False)
        calls = count_users_collectives()
        skips = control.idle and automatic and not self._has_side_effects
        if skips:
            output = None
        elif control.idle:
            output = self._replay(*args, **kwargs)
        elif self._batches.is_own_last and automatic:
            output = self._watch(*args, **kwargs)
        else:
            output = self._step(*args, **kwargs)
        self._communicates = self._communicates or count_users_collectives() != calls
        lacks_loss = automatic and (output is None or control.idle)
        self._nobody_has_a_loss = control.unanimous(Intent.STEP_WITHOUT_LOSS, lacks_loss)
        if skips and not self._trainer.fit_loop._should_accumulate():
            self._effects.catch_up(control.meet(Intent.CATCH_UP))
        if not lacks_loss:
            return output
        if output is None:
            # A loss that reaches no parameter, so that hooks, scaling and the step run as on other ranks.
            zero = torch.zeros((), device=self._trainer.strategy.root_device, requires_grad=True)
            return {**self._last_outputs, "loss": zero} if skips else zero
        return {**output, "loss": output["loss"] * 0} if isinstance(output, Mapping) else output * 0

    def _watch(self, *args: Any, **kwargs: Any) -> Any:
        with self._effects.watching() as seen:
            output = self._step(*args, **kwargs)
        self._has_side_effects |= any(seen)
        self._last_outputs = output if isinstance(output, Mapping) else {}
        return output

    def _replay(self, *args: Any, **kwargs: Any) -> Any:
        if self._batches.latest is NO_BATCH:
            raise RuntimeError(
                f"Rank {self._trainer.global_rank} has no batch at all, and manual optimization needs one to "
                "run its step. Give every rank data, or make batches of tensors, lists and dicts."
            )
        with ExitStack() as undo:
            for module in self._module.modules():
                if isinstance(module, nn.SyncBatchNorm):
                    override_on(module, "training", False, undo)
            if not self._module.automatic_optimization:
                optimized = (p for optimizer in self._trainer.optimizers for p in parameters_of(optimizer))
                for param in {*self._module.parameters(), *optimized}:
                    _silence(param, undo)
            return self._step(*args, **kwargs)


def _silence(param: Tensor, undo: ExitStack) -> None:
    if (param.is_floating_point() or param.is_complex()) and not param.is_inference():
        required = param.requires_grad  # the step may thaw it
        undo.enter_context(param.requires_grad_().register_hook(torch.zeros_like))
        param.requires_grad_(required)
