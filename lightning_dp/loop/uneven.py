"""Train on uneven data: a rank whose data has ended stays in the loop, *idle*, until every rank's has.

`agree_on_epoch_length` gives all ranks the longest loader's length. `EvenBatches` gives an idle rank's hooks
an earlier batch, and `EvenSteps` makes its step add zero to the gradients.
"""

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_dp._compat.lightning import ClosureResult, DataLoaderIterDataFetcher, Trainer
from lightning_dp._compat.patches import override_on
from lightning_dp.comm.control import ControlPlane, Op, Request
from lightning_dp.comm.messages import is_plain, leaves, map_leaves
from lightning_dp.comm.user_collectives import count_users_collectives
from lightning_dp.engine.registry import parameters_of
from lightning_dp.loop import hooks
from lightning_dp.loop.drift import SideEffects

NO_BATCH = ()
_UNKNOWN_LENGTH = -1


class EvenBatches:
    """Replaces Lightning's data fetcher. An idle rank gets its last batch again, since hooks need one."""

    def __init__(self, trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
        self.done = False
        self.is_own_last = False
        """Whether the current batch is this rank's last, while others have more."""
        self.latest: Any = NO_BATCH
        self._control, self._module = control, trainer.lightning_module
        self._during_batch = ExitStack()
        hooks.wrap(trainer.fit_loop.epoch_loop, "advance", "uneven", self._advance, undo)
        control.register(Op.BORROW_BATCH, self._share_batch, undo)

    def _advance(self, advance: hooks.Method, fetcher: Any) -> None:
        self._fetcher = fetcher
        # With `training_step(dataloader_iter)`, the module decides what a batch is.
        with self._during_batch:
            advance(fetcher if isinstance(fetcher, DataLoaderIterDataFetcher) else self)

    def __next__(self) -> tuple[Any, int, int]:
        control, fetcher = self._control, self._fetcher
        # After a resume, `fetched` has counted this rank's idle steps too.
        is_over = fetcher.length is not None and fetcher.fetched >= fetcher.length
        item = None if is_over else next(fetcher, None)
        if control.unanimous(Op.END_OF_DATA, item is None):
            raise StopIteration
        batch = None if item is None else item[0]
        if batch is not None:
            self.latest = _in_fresh_containers(batch)
        all_skip = control.unanimous(Op.EMPTY_BATCH, batch is None)
        control.idle = batch is None and not all_skip
        self.done = control.unanimous(Op.LAST_BATCH, item is None or fetcher.done)
        self.is_own_last = batch is not None and fetcher.done and not self.done
        if control.idle:
            discard_metric_updates(self._module, self._during_batch)
        if control.idle and self.latest is NO_BATCH:
            self._share_batch(control.negotiate(Op.BORROW_BATCH))
        return (_in_fresh_containers(self.latest) if control.idle else batch), 0, 0

    def _share_batch(self, _: list[Request]) -> None:
        """Send one rank's latest batch to the ranks that have never had one."""
        sendable = all(is_plain(leaf) or isinstance(leaf, Tensor) for _, leaf in leaves(self.latest))
        source = self._control.first_rank(self.latest is not NO_BATCH and sendable)
        if source is not None:
            batch = self._control.share(self.latest, source)
            if self.latest is NO_BATCH:
                self.latest = batch


def _in_fresh_containers(batch: Any) -> Any:
    """Copy the containers, since a hook may take a batch apart, as in `batch.pop("labels")`."""
    return map_leaves(lambda _, leaf: leaf, batch)


class EvenSteps:
    """Wraps `training_step`, so that a rank without a batch or a loss takes part with zero gradients.

    An idle rank skips the step if all that it does is return a loss. A step that does more (optimizes by
    hand, writes weights or rates, communicates) must happen on every rank, so an idle rank *replays* it on
    its last batch, and throws away gradients, logs and metrics.
    """

    def __init__(
        self, trainer: Trainer, control: ControlPlane, batches: EvenBatches, undo: ExitStack
    ) -> None:
        self._trainer, self._control, self._batches = trainer, control, batches
        self._module = trainer.lightning_module
        self._effects = SideEffects(trainer, control)
        self._has_side_effects = False
        self._communicates: bool | None = None
        """Whether any step has used the default process group, or None before the first step."""
        self._last_outputs: Mapping[str, Any] = {}
        self._nobody_has_a_loss = False
        loop = trainer.fit_loop.epoch_loop.automatic_optimization
        hooks.wrap(trainer.strategy, "training_step", "uneven", self._training_step, undo)
        hooks.wrap(loop, "_training_step", "uneven", self._closure_result, undo)
        control.register(Op.CATCH_UP, self._effects.catch_up, undo)

    def _closure_result(self, step: hooks.Method, kwargs: Any) -> ClosureResult:
        result = step(kwargs)
        if not self._nobody_has_a_loss:
            return result
        trainer: Any = self._trainer
        ends_accumulation = trainer.accumulate_grad_batches > 1 and not trainer.fit_loop._should_accumulate()
        if ends_accumulation and self._control.world_size > 1:
            trainer.strategy.gradient_norm()  # averages what earlier batches left, before a hook reads it
        return ClosureResult(None)

    def _training_step(self, step: hooks.Method, /, *args: Any, **kwargs: Any) -> Any:
        control, automatic = self._control, self._module.automatic_optimization
        # A rank whose data is ending needs a negotiation, which ranks inside a collective could not join.
        control.unanimous(Op.STEP_THAT_COMMUNICATES, self._communicates is not False)
        calls = count_users_collectives()
        skips = control.idle and automatic and not self._has_side_effects
        if skips:
            output = None
        elif control.idle:
            output = self._rerun_last_batch(partial(step, *args, **kwargs))
        elif self._batches.is_own_last and automatic:
            output = self._run_and_detect_effects(partial(step, *args, **kwargs))
        else:
            output = step(*args, **kwargs)
        self._communicates = self._communicates or count_users_collectives() != calls
        lacks_loss = automatic and (output is None or control.idle)
        self._nobody_has_a_loss = control.unanimous(Op.STEP_WITHOUT_LOSS, lacks_loss)
        if skips and not self._trainer.fit_loop._should_accumulate():
            self._effects.catch_up(control.negotiate(Op.CATCH_UP))
        if not lacks_loss:
            return output
        if output is None:
            # This loss reaches no parameter, but lets hooks, scaling and the step run as on other ranks.
            zero = torch.zeros((), device=self._trainer.strategy.root_device, requires_grad=True)
            return {**self._last_outputs, "loss": zero} if skips else zero
        return {**output, "loss": output["loss"] * 0} if isinstance(output, Mapping) else output * 0

    def _run_and_detect_effects(self, step: Callable[[], Any]) -> Any:
        with self._effects.watching() as seen:
            output = step()
        self._has_side_effects |= any(seen)
        self._last_outputs = output if isinstance(output, Mapping) else {}
        return output

    def _rerun_last_batch(self, step: Callable[[], Any]) -> Any:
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
                    _zero_gradients_of(param, undo)
            return step()


def _zero_gradients_of(param: Tensor, undo: ExitStack) -> None:
    if (param.is_floating_point() or param.is_complex()) and not param.is_inference():
        required = param.requires_grad  # hook frozen parameters too, since the step may unfreeze them
        undo.enter_context(param.requires_grad_().register_hook(torch.zeros_like))
        param.requires_grad_(required)


def agree_on_epoch_length(trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
    """Use the longest loader's length. Call it before `setup` can read `estimated_stepping_batches`."""
    if control.world_size == 1:
        return
    loop = trainer.fit_loop

    def set_up_data(set_up: hooks.Method) -> None:
        fetcher = loop._data_fetcher
        with ExitStack() as meanwhile:  # Lightning would check `val_check_interval` against the local length
            override_on(trainer, "check_val_every_n_epoch", None, meanwhile)
            module = trainer.lightning_module
            override_on(module, "allow_zero_length_dataloader_with_multiple_devices", True, meanwhile)
            set_up()
        if loop._data_fetcher is not fetcher:
            own = _UNKNOWN_LENGTH if loop.max_batches == math.inf else int(loop.max_batches)
            lengths = [request.detail for request in control.negotiate(Op.SET_UP, detail=own)]
            adopt_length(trainer, math.inf if _UNKNOWN_LENGTH in lengths else max(lengths))

    hooks.wrap(loop, "setup_data", "uneven", set_up_data, undo)


def adopt_length(trainer: Trainer, length: float) -> None:
    """Set the epoch's length, and recompute the validation schedule that Lightning derives from it."""
    loop = trainer.fit_loop
    was_empty, loop.max_batches = loop.max_batches == 0, length
    if length == 0:
        return
    loop._last_train_dl_reload_epoch = trainer.current_epoch
    if getattr(trainer, "_val_check_time_interval", None) is not None:
        if was_empty:  # this rank then votes for every validation
            vars(trainer).update(val_check_batch=None, _last_val_time=-math.inf)
    elif isinstance(interval := trainer.val_check_interval, int):
        validates = trainer.check_val_every_n_epoch is not None and trainer.limit_val_batches > 0
        if interval > length and validates:
            raise ValueError(
                f"`val_check_interval` ({interval}) must be less than or equal to the number of the training "
                f"batches ({length}). To count batches across epochs, set `check_val_every_n_epoch=None`."
            )
        trainer.val_check_batch = interval
    else:
        trainer.val_check_batch = length if length == math.inf else max(1, int(length * interval))


def discard_metric_updates(root: nn.Module, undo: ExitStack) -> None:
    """Keep torchmetrics from counting a repeated batch twice, until `undo` is closed.

    An update still runs, since `forward` returns its value, and is then undone. A `reset` is not undone.
    """
    is_inside = False

    def call_and_undo(holder: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_inside
        if is_inside:
            return method(*args, **kwargs)
        saved = [(metric, _state(metric)) for metric in holder.modules() if isinstance(metric, Metric)]
        is_inside = True
        try:
            return method(*args, **kwargs)
        finally:
            is_inside = False
            for metric, state in saved:
                for name, value in state.items():
                    setattr(metric, name, value)

    for holder in root.modules():
        if isinstance(holder, Metric | MetricCollection):
            for name in ("update", "forward"):
                override_on(holder, name, partial(call_and_undo, holder, getattr(holder, name)), undo)


def _state(metric: Metric) -> dict[str, Any]:
    values = {name: getattr(metric, name) for name in (*metric._defaults, "_update_count")}
    return {name: list(v) if isinstance(v, list) else copy.deepcopy(v) for name, v in values.items()}
