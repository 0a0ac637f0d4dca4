"""Turn an accumulation window into the micro-batches of one run of the pipeline.

Lightning hands over one batch at a time, so the batches wait until the window's last has arrived. Their logs
and `on_train_batch_end` then follow in order, with the last batch's after the optimizer's step as usual.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from lightning_dp._compat.lightning import ClosureResult, Trainer, call_callback_hooks, call_module_hook
from lightning_dp._compat.patches import override_on
from lightning_dp.comm.control import ControlPlane, Op
from lightning_dp.comm.messages import is_plain
from lightning_dp.engine.clipping import multiply
from lightning_dp.engine.interop.absent import CannotSplitError
from lightning_dp.loop import hooks
from lightning_dp.loop.pipeline import effects
from lightning_dp.loop.pipeline.steps import MicroBatch, Outcome, PipelinedSteps


class _Waiting(NamedTuple):
    batch: Any
    micro_batch: MicroBatch | None
    """None if this pipeline has run out of data while others have not."""
    end_hooks: list[Callable[[Any], object]]
    progress: list[Any]
    """Lightning's count of batches when those hooks were due, by which they tell where a window ends."""


class Window:
    """Replaces Lightning's automatic optimization. `world` has all ranks, and `stage` those of this stage."""

    def __init__(
        self,
        trainer: Trainer,
        steps: PipelinedSteps,
        world: ControlPlane,
        stage: ControlPlane,
        to_micro_batch: Callable[..., MicroBatch],
        weight_of: Callable[[Any], float] | None,
        undo: ExitStack,
    ) -> None:
        """`weight_of` reads a batch's weight from its step's output, for `WeightedLoss`."""
        self._trainer, self._steps, self._world, self._stage = trainer, steps, world, stage
        self._module, self._to_micro_batch, self._weight_of = steps.module, to_micro_batch, weight_of
        self._loop: Any = trainer.fit_loop.epoch_loop.automatic_optimization
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._waiting: list[_Waiting] = []
        self._is_held = False
        self._last_outputs: dict[str, Any] = {}
        self._unit, self._largest_weight = 0.0, 0.0
        hooks.replace(self._loop, "run", "pipeline", self._add_batch, undo)
        hooks.wrap(self._module, "on_train_batch_end", "pipeline", partial(self._end_batch, 0), undo)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            hooks.wrap(callback, "on_train_batch_end", "pipeline", partial(self._end_batch, 2), undo)

    def _add_batch(self, optimizer: Optimizer, batch_idx: int, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if batch_idx % self._trainer.accumulate_grad_batches == 0:
            self._waiting = []  # An epoch that a hook has ended early may have left some.
        if batch_idx == 0:
            self._steps.runner.trace_again()
        micro_batch = None if self._world.idle else self._to_micro_batch(batch_idx, *kwargs.values())
        self._waiting.append(_Waiting(kwargs.get("batch"), micro_batch, [], []))
        self._is_held = self._trainer.fit_loop._should_accumulate()
        if self._is_held:
            return {}
        waiting, self._waiting = self._waiting, []
        self._loop._make_zero_grad_fn(0, optimizer)()
        outcomes, has_loss = self._run([each.micro_batch for each in waiting if each.micro_batch is not None])
        outputs = self._report(waiting, outcomes)
        loss = outputs.get("loss", self._zero()) if has_loss else None
        if loss is not None:
            for hook, arguments in (("on_before_backward", [loss]), ("on_after_backward", [])):
                call_callback_hooks(self._trainer, hook, *arguments)
                call_module_hook(self._trainer, hook, *arguments)
        self._loop._optimizer_step(batch_idx, _once(loss))
        return outputs

    def _end_batch(self, position: int, hook: hooks.Method, *args: Any, **kwargs: Any) -> None:
        """`position` is that of the step's outputs among the hook's arguments."""
        if not self._is_held:
            return hook(*args, **kwargs)
        later = lambda outputs: hook(*args[:position], outputs, *args[position + 1 :], **kwargs)  # noqa: E731
        waiting = self._waiting[-1]
        waiting.end_hooks.append(later)
        if not waiting.progress:
            waiting.progress.append(deepcopy(self._trainer.fit_loop.epoch_loop.batch_progress))

    def _run(self, batches: list[MicroBatch]) -> tuple[list[Outcome], bool]:
        """Leave the window's gradients in the shards. Return the outcomes, and if any rank has a loss."""
        staged, sharded = self._steps.staged, self._steps.staged.sharded
        self._world.negotiate(Op.USE_GRADIENTS)  # Ranks that wait for activations can run no handlers.
        if self._scaler is not None:
            self._scaler.scale(self._zero())  # It makes its state in the first call.
        self._unit = 0.0
        with ExitStack() as undo:
            override_on(
                self._stage, "idle", False, undo
            )  # An idle rank may have gradients of earlier batches.
            with sharded.accumulating():
                outcomes = self._steps.train(batches, self._to_loss) if batches else []
                outputs = [outcome.output for outcome in outcomes if outcome.output is not None]
                weights = [1.0 if self._weight_of is None else self._weight_of(each) for each in outputs]
                self._stage.negotiate(Op.WEIGHT_LOSSES)
                totals = torch.tensor([len(outputs), sum(weights)], dtype=torch.float64, device="cpu")
                if self._stage.world_size > 1:
                    dist.all_reduce(totals, group=self._stage.group)
                count, total = totals.tolist()
                if self._weight_of is not None and any(weights):
                    unit = self._unit_for(next(filter(None, weights)))
                    factor = unit * self._trainer.accumulate_grad_batches * self._stage.world_size / total
                    multiply(
                        sharded.unreduced_gradients(), torch.tensor(factor, dtype=torch.float64, device="cpu")
                    )
                self._largest_weight = max([self._largest_weight, *weights])
        if staged.has_tied_weights:
            staged.sum_tied_gradients(staged.pipeline.share_all(staged.tied_gradients()))
        return outcomes, count > 0

    def _to_loss(self, output: Any) -> Tensor | None:
        loss = self._result_of(output).closure_loss
        if loss is not None and self._weight_of is not None:
            weight = self._weight_of(output)
            loss = loss * (weight / self._unit_for(weight)) if weight else None  # It may be NaN.
        return loss if loss is None or self._scaler is None else self._scaler.scale(loss)

    def _unit_for(self, first_weight: float) -> float:
        """Return what weights are divided by until their total is known. A power of two adds no rounding."""
        self._unit = self._unit or 2.0 ** math.ceil(math.log2(max(first_weight, self._largest_weight)))
        return self._unit

    def _report(self, waiting: list[_Waiting], outcomes: list[Outcome]) -> dict[str, Any]:
        """Apply each batch's effects, and call the hooks that have waited. Return the last one's outputs."""
        connector, remaining = self._trainer._logger_connector, iter(outcomes)
        outputs: dict[str, Any] = {}
        for each in waiting:
            self._world.idle = each.micro_batch is None
            connector.on_batch_start(each.batch)
            if each.micro_batch is None:
                outputs = {**self._last_outputs, "loss": self._zero()}
            else:
                output, done = next(remaining)
                self._as_hook("training_step", effects.apply, self._module, done, self._steps.has_last_stage)
                outputs = self._last_outputs = {} if output is None else self._result_of(output).asdict()
            if each is not waiting[-1]:
                before = effects.plain_attributes(self._module)
                with ExitStack() as undo:
                    for progress in each.progress:
                        override_on(self._trainer.fit_loop.epoch_loop, "batch_progress", progress, undo)
                    for hook in each.end_hooks:
                        self._as_hook("on_train_batch_end", hook, outputs)
                self._refuse_late_writes(before)
                connector.on_batch_end()
        return outputs

    def _refuse_late_writes(self, before: dict[str, Any]) -> None:
        written = effects.changes(before, effects.plain_attributes(self._module))
        for name in sorted(written.keys() & self._steps.read_by_step):
            if not is_plain(written[name]) or written[name] != before.get(name):
                raise CannotSplitError(
                    f"`on_train_batch_end` changes `self.{name}`, which `training_step` reads, but a "
                    "pipeline has run the window's later batches by then. Change it in "
                    "`on_train_batch_start`."
                )

    def _as_hook(self, name: str, function: Callable[..., object], *args: Any) -> None:
        with ExitStack() as undo:
            override_on(self._module, "_current_fx_name", name, undo)  # which `self.log` reads
            function(*args)

    def _result_of(self, output: Any) -> ClosureResult:
        return ClosureResult.from_training_step_output(output, self._trainer.accumulate_grad_batches)

    def _zero(self) -> Tensor:
        return torch.zeros((), device=self._trainer.strategy.root_device)


def _once(loss: Tensor | None) -> Callable[[], Tensor | None]:
    """Return a closure for an optimizer, whose gradients are there already."""
    losses = [loss]

    def closure() -> Tensor | None:
        if not losses:
            raise RuntimeError(
                "This optimizer evaluates its closure more than once in a step, which PipelineStrategy "
                "cannot do. Use `strategy='ldp_fsdp2'`."
            )
        return losses.pop()

    return closure
