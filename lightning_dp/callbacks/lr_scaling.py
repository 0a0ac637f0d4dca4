"""The `LRScaling` callback, which derives the rate factor and the accumulation from the global batch."""

import math
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dp import _values
from lightning_dp._compat.lightning import LearningRateFinder, LightningModule, Trainer
from lightning_dp._values import Count, NoneWord
from lightning_dp.callbacks import base, scaled_rates
from lightning_dp.callbacks.base import BaseCallback
from lightning_dp.callbacks.scaled_rates import RateScaler
from lightning_dp.loop import hooks
from lightning_dp.loop.precision import unwrap

_LARGE_FACTOR = 8


class LRScaling(BaseCallback):
    """Multiplies every learning rate by a factor that follows from the global batch.

    The global batch is the loader's batch, times the ranks that a step averages, times accumulation. Leave
    your rates and schedulers as they were tuned. Checkpoints hold the unscaled rates, so a run can resume at
    another world size.

    Args:
        base_batch_size: The global batch that your rates were tuned for. Without it no rate is scaled, and
            the callback only applies `global_batch_size`.
        rule: `"linear"` uses the global batch divided by `base_batch_size` as the factor. `"sqrt"` uses the
            square root of that, which often suits Adam.
        warmup_steps: The steps of each optimizer over which the factor rises linearly from 1 to its value. A
            factor below 1 holds from the start.
        global_batch_size: If given, `accumulate_grad_batches` is set so that a step has this many samples.
            Under DiLoCo that is one replica's step.
        batch_size: The samples in one batch on one rank. By default it is read from the loader.

    Attributes:
        base_batch_size: The global batch at which the factor is 1, or None if no rate is scaled.
        rule: `"linear"` or `"sqrt"`.
        warmup_steps: The length of the warm-up, in optimizer steps.
    """

    def __init__(
        self,
        base_batch_size: Count | NoneWord | None = None,
        rule: str = "linear",
        warmup_steps: Count = 0,
        *,
        global_batch_size: Count | NoneWord | None = None,
        batch_size: Count | NoneWord | None = None,
    ) -> None:
        if _values.optional(base_batch_size) is None and _values.optional(global_batch_size) is None:
            raise ValueError("LRScaling needs `base_batch_size`, the global batch that your rates are for.")
        self.base_batch_size = _values.optional_count("base_batch_size", base_batch_size, 1)
        self.rule = _values.one_of("rule", rule, ("linear", "sqrt"))
        self.warmup_steps = _values.count("warmup_steps", warmup_steps)
        self._batch = GlobalBatch(
            _values.optional_count("batch_size", batch_size, 1),
            _values.optional_count("global_batch_size", global_batch_size, 1),
        )
        self._steps: Counter[int] = Counter()
        """Each optimizer's steps since scaling began. `global_step` only has their sum."""
        self._last_optimizer = 0
        self._counted_until: int | None = None
        self._printed_size: float | None = None
        self._scaler = RateScaler()
        self._schedulers: list[Any] = []
        self._undo = ExitStack()

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        base.require_own_trainer(self, trainer)
        if stage != "fit":
            return
        self._stop()
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if sum(isinstance(callback, LRScaling) for callback in callbacks) > 1:
            raise ValueError("The Trainer has more than one LRScaling. Keep one.")
        # An earlier `fit` leaves its rates scaled, and `configure_optimizers` may reuse its optimizer.
        self._scaler.unscale()
        for value in (*trainer.optimizers, *vars(pl_module).values()):
            if isinstance(value, Optimizer):
                scaled_rates.unscale(unwrap(value))
        if trainer.global_step == 0:  # a checkpoint is loaded later
            self._steps.clear()
        self._printed_size = None
        self._batch.attach(trainer, self._undo)
        if self.base_batch_size and any(isinstance(callback, LearningRateFinder) for callback in callbacks):
            warnings.warn(
                "The learning rate finder runs without LRScaling, so its suggestion is for this run's global "
                "batch. Set `base_batch_size` to that batch, or the suggestion is scaled once more.",
                stacklevel=1,
            )

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._counted_until = trainer.global_step
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        self._wrap_schedulers(scaled_rates.schedulers_in_attributes([pl_module, *callbacks]))
        scaled_rates.wrap_callbacks(callbacks, self._scaler, partial(self._refresh, trainer), self._undo)
        for optimizer in trainer.optimizers:
            scaled_rates.wrap_optimizer(optimizer, self._undo)
        self._refresh(trainer)
        if not base.has_accumulation_schedule(trainer):  # a schedule has not set the accumulation yet
            self._print_factor(trainer)

    @override
    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._refresh(trainer)
        self._print_factor(trainer)

    @override
    def on_before_optimizer_step(self, trainer: Trainer, _: LightningModule, optimizer: Optimizer) -> None:
        self._refresh(trainer)
        plain = unwrap(optimizer)
        self._last_optimizer = next((n for n, o in enumerate(trainer.optimizers) if o is plain), 0)

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._refresh(trainer)

    @override
    def on_train_end(self, *_: Any) -> None:
        self._stop()

    @override
    def on_exception(self, *_: Any) -> None:
        self._stop()

    @override
    def teardown(self, *_: Any, **__: Any) -> None:
        self._stop()

    @override
    def on_save_checkpoint(self, trainer: Trainer, _: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Save the unscaled rates, which are right at any world size, with this callback or without."""
        self._count_steps(trainer)  # another callback may save before this one's turn
        checkpoint["callbacks"][self.state_key] = self.state_dict()
        for key in checkpoint.keys() & {"callbacks", "lr_schedulers", "optimizer_states"}:
            checkpoint[key] = scaled_rates.without_scaled_rates(checkpoint[key])
        states = checkpoint.get("optimizer_states", [])
        for number, (optimizer, state) in enumerate(zip(trainer.optimizers, states, strict=False)):
            # With Lightning's FSDP, only rank 0's state has the groups.
            if scaled_rates.is_scaled(optimizer) and "param_groups" in state:
                pairs = zip(state["param_groups"], scaled_rates.base_rates(optimizer), strict=True)
                states[number] = {**state, "param_groups": [{**group, "lr": lr} for group, lr in pairs]}

    @override
    def state_dict(self) -> dict[str, Any]:
        steps = [self._steps[number] for number in range(max(self._steps, default=0) + 1)]
        return {"steps": steps, "counted_until": self._counted_until, "rates": self._scaler.state()}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._steps = Counter(dict(enumerate(state_dict["steps"])))
        if self._counted_until is not None and state_dict["counted_until"] is not None:  # loaded in mid-run
            self._counted_until = state_dict["counted_until"]
            self._scaler.adopt_peer_rates(state_dict["rates"])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_scaler": RateScaler(), "_schedulers": [], "_undo": ExitStack()}

    def _factor(self, trainer: Trainer) -> float:
        ratio = self._batch.size(trainer) / self.base_batch_size if self.base_batch_size else 1.0
        return ratio if self.rule == "linear" else math.sqrt(ratio)

    def _count_steps(self, trainer: Trainer) -> None:
        if self._counted_until is not None:
            self._steps[self._last_optimizer] += max(0, trainer.global_step - self._counted_until)
            self._counted_until = trainer.global_step

    def _refresh(self, trainer: Trainer) -> None:
        """Bring the scaled rates up to date with the warm-up, the batch and any edits by user code."""
        self._count_steps(trainer)
        if self.base_batch_size is None or trainer.fit_loop._skip_backward:  # SWA's pass for BatchNorm
            return
        self._wrap_schedulers([config.scheduler for config in trainer.lr_scheduler_configs])
        full, warmup = self._factor(trainer), self.warmup_steps
        steps = (self._steps[number] for number in range(len(trainer.optimizers)))
        factors = [full if step >= warmup else min(full, 1 + (full - 1) * step / warmup) for step in steps]
        self._scaler.scale(trainer.optimizers, factors, getattr(trainer.strategy, "has_batch", True))

    def _wrap_schedulers(self, schedulers: list[Any]) -> None:
        for scheduler in schedulers:
            if scheduler not in self._schedulers:
                self._schedulers.append(scheduler)
                scaled_rates.wrap_scheduler(scheduler, self._scaler, self._undo)

    def _stop(self) -> None:
        self._scaler.finish()
        self._undo.close()
        self._schedulers, self._counted_until = [], None

    def _print_factor(self, trainer: Trainer) -> None:
        batch, size, factor = self._batch, self._batch.size(trainer), self._factor(trainer)
        if size == self._printed_size or not trainer.is_global_zero or trainer.fit_loop._skip_backward:
            return
        self._printed_size = size
        text = (
            f"LRScaling: global batch {size:.0f} = {batch.per_rank:g} a rank x {batch.ranks} ranks x "
            f"{trainer.accumulate_grad_batches} accumulated."
        )
        if self.base_batch_size is None:
            return print(text)
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        bases = [float(rate) for each in trainer.optimizers for rate in scaled_rates.base_rates(each)]
        # Print the rate that the user configured, not its current value in a warm-up or decay.
        peaks = [float(g.get("max_lr", g.get("initial_lr", b))) for g, b in zip(groups, bases, strict=True)]
        changes = ", ".join(f"{peak:g} -> {peak * factor:g}" for peak in list(dict.fromkeys(peaks))[:4])
        text += f" That is a factor of {factor:g} ({self.rule}, from {self.base_batch_size}): rate {changes}"
        left = self.warmup_steps - self._steps[0]
        print(f"{text}, after {left} steps of warm-up." if left > 0 and factor > 1 else f"{text}.")
        jumps = any(rate * factor > _LARGE_FACTOR * peak for rate, peak in zip(bases, peaks, strict=True))
        if jumps and not self.warmup_steps:
            warnings.warn(
                f"LRScaling multiplies the learning rate by {factor:g} with no warm-up, which often "
                "diverges. Set `warmup_steps`, for example to five epochs' steps.",
                stacklevel=1,
            )


class GlobalBatch:
    """Tracks the samples in one optimizer step, and sets the accumulation for `global_batch_size`."""

    def __init__(self, batch_size: int | None, target_size: int | None) -> None:
        self.ranks = 1
        self.per_rank = float(batch_size or 0)
        """The batch size, averaged over the ranks."""
        self._given_size, self._target_size = batch_size, target_size
        self._derived_accumulation = 1
        self._loaded_at: float | None = None

    def attach(self, trainer: Trainer, undo: ExitStack) -> None:
        """Hook into the loader's creation, which `estimated_stepping_batches` can trigger very early."""
        self.ranks, self._loaded_at = base.ranks_per_step(trainer), None
        if self._target_size is not None and base.has_accumulation_schedule(trainer):
            raise ValueError(
                "`LRScaling(global_batch_size=...)` and `GradientAccumulationScheduler` both set the "
                "accumulation. Drop `global_batch_size`: the rate then follows the scheduler."
            )
        if self._given_size is not None:
            self._derive_accumulation(trainer)
        elif self._target_size is not None and trainer.strategy.handles_gradient_accumulation:
            raise ValueError(
                f"{type(trainer.strategy).__name__} fixes the accumulation before there is a data loader. "
                "Pass `LRScaling(batch_size=...)`, the samples in one batch on one rank."
            )
        else:
            hooks.wrap(trainer.fit_loop, "setup_data", "lr_scaling", partial(self._setup_data, trainer), undo)

    def size(self, trainer: Trainer) -> float:
        return self.per_rank * self.ranks * trainer.accumulate_grad_batches

    def _setup_data(self, trainer: Trainer, setup_data: Callable[[], None]) -> None:
        loop = trainer.fit_loop
        was_missing = loop._combined_loader is None  # the tuner drops it to try another size
        setup_data()
        is_new = was_missing or self._loaded_at != loop._last_train_dl_reload_epoch
        if loop._combined_loader is not None and is_new:
            self._loaded_at = loop._last_train_dl_reload_epoch
            self.per_rank = self._mean_batch_size(trainer)
            self._derive_accumulation(trainer)

    def _mean_batch_size(self, trainer: Trainer) -> float:
        size = base.loader_batch_size(trainer) or math.nan
        if self.ranks > 1:  # ranks whose loaders differ must still get one rate
            own = torch.tensor([size, 1], dtype=torch.float32, device=trainer.strategy.root_device)
            total, count = trainer.strategy.reduce(own, reduce_op="sum").tolist()
            size = total / count
        if math.isnan(size):
            raise ValueError(
                "LRScaling cannot tell the batch size from the training data loader. Pass "
                "`LRScaling(batch_size=...)`, the samples in one batch on one rank."
            )
        return size

    def _derive_accumulation(self, trainer: Trainer) -> None:
        if self._target_size is None:
            return
        per_pass = round(self.per_rank * self.ranks)
        passes, rest = divmod(self._target_size, per_pass)
        stated, parts = f"`global_batch_size={self._target_size}`", f"{self.per_rank:g} on {self.ranks} ranks"
        if rest:
            nearest = " or ".join(str(count * per_pass) for count in (passes, passes + 1) if count)
            raise ValueError(
                f"{stated} is not a multiple of {per_pass}, which is a batch of {parts}. Use {nearest}, or "
                "another batch size for the loader."
            )
        if passes > 1 and not trainer.lightning_module.automatic_optimization:
            raise ValueError(
                f"{stated} needs {passes} accumulated batches of {parts}, and Lightning does not accumulate "
                "under manual optimization. Accumulate in `training_step`, and pass the samples that one "
                "rank gives to a step as `LRScaling(batch_size=...)`."
            )
        if trainer.accumulate_grad_batches not in (1, passes, self._derived_accumulation):
            raise ValueError(
                f"{stated} needs {passes} accumulated batches of {parts}, but the Trainer has "
                f"`accumulate_grad_batches={trainer.accumulate_grad_batches}`. Drop one of the two."
            )
        trainer.accumulate_grad_batches = self._derived_accumulation = passes
