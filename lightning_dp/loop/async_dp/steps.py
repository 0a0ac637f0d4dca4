"""Lightning's batch loop on a rank that computes no gradient in some steps, and several in others.

Note [Steps]

All ranks run the same iterations, and apply one update in each optimizer step. So `global_step`, schedulers,
validation and checkpoints see one model, though not at the same time. A rank whose update has already arrived
runs the iteration *idle*. One that has submitted its gradient, and has a ticket but no update, ends the batch
as if it were accumulating, and repeats the iteration with an *extra* batch.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map
from torchmetrics import Metric
from typing_extensions import override

from lightning_dp._compat.lightning import ClosureResult, ModelCheckpoint, Timer, Trainer, call_strategy_hook
from lightning_dp.async_dp.sequencer import StalenessRules, Update
from lightning_dp.async_dp.worker import Arrival, AsyncWorker, VersionPlane
from lightning_dp.comm.control import ControlPlane, Op
from lightning_dp.engine.registry import parameters_of
from lightning_dp.loop import hooks
from lightning_dp.loop.async_dp.epochs import (
    AsyncEpochs,
    new_parameters,
    on_one_rank,
    second_evaluation,
    unrepeatable_write,
)
from lightning_dp.loop.metrics import KeyedLogs, LogCall
from lightning_dp.loop.uneven import NO_BATCH, discard_metric_updates

_LIGHTNING = Trainer.__module__.partition(".")[0]
_REDUCTIONS: dict[str, Any] = {"mean": lambda x: sum(x) / len(x), "sum": sum, "max": max, "min": min}


class AsyncSteps:
    """Replaces Lightning's data fetcher and automatic optimization, to run Note [Steps]."""

    def __init__(
        self,
        trainer: Trainer,
        plane: VersionPlane,
        rules: StalenessRules,
        epochs: AsyncEpochs,
        undo: ExitStack,
    ) -> None:
        self.done = False
        self.computed = 0
        """How many batches this rank has trained on."""
        self._trainer, self._plane, self._rules = trainer, plane, rules
        self._epochs, self._portions = epochs, epochs.portions
        self._loop = loop = trainer.fit_loop.epoch_loop
        self._logs = AsyncLogs(trainer, plane, undo)
        self._extra_start = ExtraHook(trainer, plane, "on_train_batch_start")
        self._extra_end = ExtraHook(trainer, plane, "on_train_batch_end")
        self._during_batch, self._during_start = ExitStack(), ExitStack()
        self._is_repeat = self._repeats = self._is_over = False
        self._latest: Any = NO_BATCH
        self._outputs: dict[str, Any] = {}
        self.start_epoch()
        hooks.wrap(loop, "advance", "async", self._advance, undo)
        hooks.replace(loop.automatic_optimization, "run", "async", self._run, undo)

    def start_epoch(self) -> None:
        self._has_ticket = self._is_over = False
        self._batches = 0
        """How many batches the current ticket has given."""
        self._loss: Tensor | None = None

    @property
    def _worker(self) -> AsyncWorker:
        assert self._plane.worker is not None
        return self._plane.worker

    def _advance(self, advance: hooks.Method, _: Any) -> None:
        self._is_repeat = False
        while True:
            self._repeats = False
            with self._during_batch, self._during_start:
                advance(self)
            self._plane.idle = False
            if not self._repeats:
                return
            self._loop.batch_progress.increment_by(-1)
            if self._is_over:
                raise StopIteration
            self._loop.on_iteration_done()
            self._is_repeat = True

    def __next__(self) -> tuple[Any, int, int]:
        """Return the next batch. It must not wait, since other ranks may be in a later negotiation."""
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
            self._extra_start.restrict(self._during_start)
        self.done = self._loop.batch_progress.current.ready + 1 >= self._trainer.num_training_batches
        return tree_map(lambda leaf: leaf, self._latest), 0, 0  # a hook may empty the containers that it gets

    def _take_ticket(self, wait: bool) -> bool:
        # Even a late rank takes its first, so that its hooks have a batch to see.
        ticket = self._worker.take_ticket(wait, eager=self._latest is NO_BATCH)
        if ticket is not None:
            self._portions.open(ticket)
            self._has_ticket, self._batches, self._loss = True, 0, None
        return ticket is not None

    def _run(self, optimizer: Optimizer, batch_idx: int, kwargs: dict[str, Any]) -> dict[str, Any]:
        self._during_start.close()
        self._plane.votes += not self._is_repeat  # exposes a rank that a hook has left stuck in a negotiation
        outputs = self._compute(optimizer, batch_idx, kwargs)
        if self._has_ticket and not self._portions.left:
            gradient = self._worker.packing.pack(self._loss, self._scale()) if self._batches else None
            self._has_ticket = False
            self._worker.submit(gradient, self._portions.has_more, self._logs.values_to_send())
        if self._loop._should_accumulate():
            return outputs
        if self._has_ticket or self._take_ticket(wait=True):
            self._repeat()
            self._extra_end.restrict(self._during_batch)
        elif (arrival := self._worker.take_update()) is not None:
            self._apply(arrival, optimizer, batch_idx)
        else:  # the data has ended without notice
            self._repeat()
            self._is_over = True
        return outputs

    def _repeat(self) -> None:
        self._repeats, self._loop.batch_progress.is_last_batch = True, False
        hooks.replace(self._loop, "_should_accumulate", "async", lambda: True, self._during_batch)
        hooks.replace(self._loop, "_num_ready_batches_reached", "async", lambda: False, self._during_batch)

    def _compute(self, optimizer: Optimizer, batch_idx: int, kwargs: dict[str, Any]) -> dict[str, Any]:
        trainer, loop, is_idle = self._trainer, self._loop.automatic_optimization, self._plane.idle
        result = ClosureResult(None)
        if not is_idle:
            with on_one_rank(trainer, self._plane, self._rules), torch.enable_grad():
                output = call_strategy_hook(trainer, "training_step", *kwargs.values())
            result = ClosureResult.from_training_step_output(output, trainer.accumulate_grad_batches)
            self.computed += 1
        if not self._is_repeat and (zero_grad := loop._make_zero_grad_fn(batch_idx, optimizer)):
            zero_grad()
        if self._has_ticket and self._loss is None:  # drop the gradients that the last update has left
            self._worker.packing.clear()
        if result.loss is not None:
            if backward := loop._make_backward_fn(optimizer):
                with on_one_rank(trainer, self._plane, self._rules), torch.enable_grad():
                    backward(result.closure_loss)  # type: ignore[arg-type]
            self._loss = result.loss if self._loss is None else self._loss + result.loss
            self._outputs = result.asdict()
            return self._outputs
        zero = {"loss": torch.zeros((), device=trainer.strategy.root_device)}
        return zero | self._outputs if is_idle else zero

    def _apply(self, arrival: Arrival, optimizer: Optimizer, batch_idx: int) -> None:
        update, packing, rules = arrival.update, self._worker.packing, self._rules
        if not packing.known.issuperset(parameters_of(optimizer)):
            raise new_parameters()
        self._plane.agreed_notices |= update.notices
        self._loop.batch_progress.is_last_batch |= update.is_last
        self._epochs.note(update)
        self._logs.apply(update)
        # A missing gradient counts as zero, as under DDP, unless it was dropped on purpose.
        factor = rules.world_size / max(len(update.staleness), 1) if rules.backup_workers else 1
        unused = [arrival.mean]

        def closure() -> Tensor | None:
            if not unused:
                raise second_evaluation(optimizer)
            return packing.unpack(unused.pop(), factor, self._scale())

        self._loop.automatic_optimization._optimizer_step(batch_idx, closure)

    def _scale(self) -> float:
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        if scaler is None:
            return 1.0
        # `scale` also initializes the scaler of a rank that has had no backward.
        return float(scaler.scale(torch.ones((), device=self._trainer.strategy.root_device)))


class _NeedsAllRanks(BaseException):
    """The hook has reached a call that needs all ranks. No `except Exception` may catch it."""


class ExtraHook:
    """Restricts one batch hook during a fast rank's extra batches, which the other ranks do not run.

    The hook may count the batch and change it. Its writes to the model and its collectives are left to the
    call of the same hook that all ranks make in that step.
    """

    def __init__(self, trainer: Trainer, plane: VersionPlane, name: str) -> None:
        self._trainer, self._plane, self._name = trainer, plane, name
        self._written: list[Tensor] | None = None
        """The frozen parameters that the hook writes, such as a moving average."""

    def restrict(self, undo: ExitStack) -> None:
        """Restrict the hook of every callback and of the module, until `undo` is closed."""
        trainer, name = self._trainer, self._name
        has_users_code = False
        for owner in (*trainer.callbacks, trainer.lightning_module):  # type: ignore[attr-defined]
            hook = hooks.unwrapped(owner, name)
            package = str(getattr(hook, "__module__", "")).partition(".")[0]
            if package == _LIGHTNING or isinstance(owner, ModelCheckpoint | Timer):  # these count steps
                hooks.replace(owner, name, "async_extra", lambda *_, **__: None, undo)
            else:
                hooks.wrap(owner, name, "async_extra", self._call, undo)
                has_users_code |= package != "lightning_dp"
        if has_users_code:
            self._undo_writes(undo)

    def _call(self, hook: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        with self._plane.alone(_NeedsAllRanks), suppress(_NeedsAllRanks):
            hook(*args, **kwargs)

    def _undo_writes(self, undo: ExitStack) -> None:
        """Restore weights and rates on exit. Of frozen weights, copy only those that the first call wrote."""
        params: list[Tensor] = list(self._trainer.lightning_module.parameters())
        frozen = {param: param._version for param in params if not param.requires_grad}
        copies = {param: param.detach().clone() for param in params if param.requires_grad}
        if self._written is None:
            copies |= {param: param.detach().to("cpu", copy=True) for param in frozen}
        else:
            copies |= {param: param.detach().clone() for param in self._written}
        groups = (group for optimizer in self._trainer.optimizers for group in optimizer.param_groups)
        rates = [(group, group["lr"]) for group in groups if "lr" in group]

        @torch.no_grad()
        def restore(error: type[BaseException] | None, *_: object) -> None:
            written = {param for param, version in frozen.items() if param._version != version}
            if self._written is None:  # a write through `.data` shows only in the values
                self._written = [p for p in frozen if p in written or not torch.equal(p.cpu(), copies[p])]
            for param, values in copies.items():
                param.copy_(values)
            for group, rate in rates:
                group["lr"] = rate
            if error is None and not written <= copies.keys():
                raise unrepeatable_write(self._name)

        undo.push(restore)


class AsyncLogs(KeyedLogs):
    """Logging that waits for no rank: what a step logs with `sync_dist=True` travels with its gradient.

    Evaluation and the values of a whole epoch are reduced as under the synchronous strategies.
    """

    def __init__(self, trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
        super().__init__(trainer, control, undo)
        self._staleness: list[int] = []
        """The staleness of each gradient since the last write to the loggers."""
        self._dropped = 0

    def values_to_send(self) -> dict[str, Any]:
        keys = (key for key in self._step_values if key.startswith("training_step."))
        return {key: (self._calls[key], float(self._step_values[key])) for key in keys}

    def apply(self, update: Update) -> None:
        """Log the values that came with an update. Call it before the update's optimizer step."""
        device = self._trainer.strategy.root_device
        for key, (how, values) in update.logs.items():
            entry = self._entry(key, call := LogCall(*how))
            entry = self._adopt(key, call, None) if entry is None else entry
            value = _REDUCTIONS[call.reduction](values)
            entry._forward_cache = torch.full((), value, dtype=entry.value.dtype, device=device)
        self._log_staleness(update)

    def _log_staleness(self, update: Update) -> None:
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
            self._batch = 0  # the ranks start different numbers of batches

    @override
    def _needs_others_logs(self) -> bool:
        return False


def agree_on_clocks(trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
    """Replace the callbacks' broadcast of rank 0's clock with a vote, in which only a due rank waits."""

    def vote_first(is_due_if: bool, hook: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        def vote(value: bool) -> bool:
            meanwhile.close()  # a save that follows has broadcasts of its own
            return control.unanimous(Op.TIMED_VALIDATION, value == is_due_if) == is_due_if

        with ExitStack() as meanwhile:
            hooks.replace(trainer.strategy, "broadcast", "async_clocks", vote, meanwhile)
            hook(*args, **kwargs)

    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        is_timer = isinstance(callback, Timer)  # `Timer` broadcasts "stop", and `ModelCheckpoint` "skip"
        if is_timer or (isinstance(callback, ModelCheckpoint) and callback._train_time_interval is not None):
            hook = partial(vote_first, is_timer)
            hooks.wrap(callback, "on_train_batch_end", "async_clocks", hook, undo)
