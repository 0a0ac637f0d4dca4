"""Lightning's batch loop on a rank that computes no gradient in some steps, and several in others.

Note [Steps]

All ranks run the same iterations, and apply one update in each optimizer step. So `global_step`, schedulers,
validation and checkpoints see one model, though not at the same time. A rank whose update has already
arrived runs the iteration *idle*. One that has handed in its gradient, and has a ticket but no update, ends
the batch as if it were accumulating, and repeats the iteration with an *extra* batch.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map

from lightning_dp.engine.registry import parameters_of
from lightning_dp.replicas.versions.ledger import Rules
from lightning_dp.replicas.versions.member import Arrival, Member
from lightning_dp.replicas.versions.plane import VersionPlane
from lightning_dp.strategies._lightning import ClosureResult, Trainer, call_strategy_hook
from lightning_dp.strategies.asynchronous import limits
from lightning_dp.strategies.asynchronous.epochs import Epochs
from lightning_dp.strategies.asynchronous.extra_hooks import ExtraHook
from lightning_dp.strategies.asynchronous.logs import CarriedLogs
from lightning_dp.strategies.lockstep.batches import NO_BATCH
from lightning_dp.strategies.lockstep.repeats import discard_metric_updates
from lightning_dp.strategies.patches import override_on


class Steps:
    """Also stands in for Lightning's data fetcher."""

    def __init__(
        self, trainer: Trainer, plane: VersionPlane, rules: Rules, epochs: Epochs, undo: ExitStack
    ) -> None:
        self.done = False
        self.computed = 0
        """How many batches this rank has trained on."""
        self._trainer, self._plane, self._rules = trainer, plane, rules
        self._epochs, self._portions = epochs, epochs.portions
        self._loop = loop = trainer.fit_loop.epoch_loop
        self._logs = CarriedLogs(trainer, plane, undo)
        self._extra_start = ExtraHook(trainer, plane, "on_train_batch_start")
        self._extra_end = ExtraHook(trainer, plane, "on_train_batch_end")
        self._during_batch, self._during_start = ExitStack(), ExitStack()
        self._is_repeat = self._repeats = self._is_over = False
        self._latest: Any = NO_BATCH
        self._outputs: dict[str, Any] = {}
        self.start_epoch()
        self._advance_loop = loop.advance
        override_on(loop, "advance", self._advance, undo)
        override_on(loop.automatic_optimization, "run", self._run, undo)

    def start_epoch(self) -> None:
        self._has_ticket = self._is_over = False
        self._batches = 0
        """Of the current ticket."""
        self._loss: Tensor | None = None

    @property
    def _member(self) -> Member:
        assert self._plane.member is not None
        return self._plane.member

    def _advance(self, _: Any) -> None:
        self._is_repeat = False
        while True:
            self._repeats = False
            with self._during_batch, self._during_start:
                self._advance_loop(self)  # type: ignore[arg-type]
            self._plane.idle = False
            if not self._repeats:
                return
            self._loop.batch_progress.increment_by(-1)
            if self._is_over:
                raise StopIteration
            self._loop.on_iteration_done()
            self._is_repeat = True

    def __next__(self) -> tuple[Any, int, int]:
        """It waits for no other rank, which may be in a meeting that this one has yet to reach."""
        if not self._has_ticket:
            self._take_ticket(wait=False)
        batches = self._portions.next() if self._has_ticket else []
        self._batches += len(batches)
        self._plane.idle = not batches or batches[0] is None
        if self._plane.idle:
            discard_metric_updates(self._trainer.lightning_module, self._during_batch)
        else:
            self._latest = batches[0]
        if self._is_repeat:
            self._extra_start.confine(self._during_start)
        self.done = self._loop.batch_progress.current.ready + 1 >= self._trainer.num_training_batches
        return tree_map(lambda leaf: leaf, self._latest), 0, 0  # a hook may empty the containers that it gets

    def _take_ticket(self, wait: bool) -> bool:
        # Even a late rank takes its first, so that its hooks have a batch to see.
        ticket = self._member.take_ticket(wait, eager=self._latest is NO_BATCH)
        if ticket is not None:
            self._portions.open(ticket)
            self._has_ticket, self._batches, self._loss = True, 0, None
        return ticket is not None

    def _run(self, optimizer: Optimizer, batch_idx: int, kwargs: dict[str, Any]) -> dict[str, Any]:
        self._during_start.close()
        self._plane.milestones += not self._is_repeat  # tells of a rank that a hook has left in a meeting
        outputs = self._compute(optimizer, batch_idx, kwargs)
        if self._has_ticket and not self._portions.left:
            gradient = self._member.packing.pack(self._loss, self._scale()) if self._batches else None
            self._has_ticket = False
            self._member.hand_in(gradient, self._portions.has_more, self._logs.to_carry())
        if self._loop._should_accumulate():
            return outputs
        if self._has_ticket or self._take_ticket(wait=True):
            self._repeat()
            self._extra_end.confine(self._during_batch)
        elif (arrival := self._member.take_update()) is not None:
            self._apply(arrival, optimizer, batch_idx)
        else:  # the data has ended without notice
            self._repeat()
            self._is_over = True
        return outputs

    def _repeat(self) -> None:
        self._repeats, self._loop.batch_progress.is_last_batch = True, False
        override_on(self._loop, "_should_accumulate", lambda: True, self._during_batch)
        override_on(self._loop, "_num_ready_batches_reached", lambda: False, self._during_batch)

    def _compute(self, optimizer: Optimizer, batch_idx: int, kwargs: dict[str, Any]) -> dict[str, Any]:
        trainer, loop, is_idle = self._trainer, self._loop.automatic_optimization, self._plane.idle
        result = ClosureResult(None)
        if not is_idle:
            with limits.on_one_rank(trainer, self._plane, self._rules), torch.enable_grad():
                output = call_strategy_hook(trainer, "training_step", *kwargs.values())
            result = ClosureResult.from_training_step_output(output, trainer.accumulate_grad_batches)
            self.computed += 1
        if not self._is_repeat and (zero_grad := loop._make_zero_grad_fn(batch_idx, optimizer)):
            zero_grad()
        if self._has_ticket and self._loss is None:  # of what the last update has left
            self._member.packing.clear()
        if result.loss is not None:
            if backward := loop._make_backward_fn(optimizer):
                with limits.on_one_rank(trainer, self._plane, self._rules), torch.enable_grad():
                    backward(result.closure_loss)  # type: ignore[arg-type]
            self._loss = result.loss if self._loss is None else self._loss + result.loss
            self._outputs = result.asdict()
            return self._outputs
        zero = {"loss": torch.zeros((), device=trainer.strategy.root_device)}
        return zero | self._outputs if is_idle else zero

    def _apply(self, arrival: Arrival, optimizer: Optimizer, batch_idx: int) -> None:
        update, packing, rules = arrival.update, self._member.packing, self._rules
        if not packing.known.issuperset(parameters_of(optimizer)):
            raise limits.new_parameters()
        self._plane.agreed_notices |= update.notices
        self._loop.batch_progress.is_last_batch |= update.is_last
        self._epochs.note(update)
        self._logs.show(update)
        # A missing gradient counts as zero, as under DDP, unless it was dropped on purpose.
        factor = rules.world_size / max(len(update.staleness), 1) if rules.backup_workers else 1
        unused = [arrival.mean]

        def closure() -> Tensor | None:
            if not unused:
                raise limits.second_evaluation(optimizer)
            return packing.unpack(unused.pop(), factor, self._scale())

        self._loop.automatic_optimization._optimizer_step(batch_idx, closure)

    def _scale(self) -> float:
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        if scaler is None:
            return 1.0
        # Through `scale`, which also starts the scaler of a rank that has had no backward.
        return float(scaler.scale(torch.ones((), device=self._trainer.strategy.root_device)))
