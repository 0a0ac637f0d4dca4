"""The backwards between two optimizer steps, and what they tell of noise and signal.

Note [The estimator]

A step adds up n gradients g_i, one for each rank and micro-batch that had data, of b_i samples each. They
are independent, with mean G and a covariance whose trace is S / b_i. So, without bias,

    |G|² ≈ (|Σ g_i|² - Σ |g_i|²) / (n·(n - 1))        S ≈ (Σ |g_i|² - n·|G|²) / Σ (1 / b_i)

For equal batches these are the usual formulas, with a local batch b and a global one of n·b.
"""

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_dp.callbacks.batch_size import loader_batch_size
from lightning_dp.callbacks.noise_scale.limits import check_setup
from lightning_dp.callbacks.noise_scale.norms import Averaging, OwnGradients
from lightning_dp.strategies._lightning import Trainer

_NO_SIZE = (
    "cannot tell the batch size from the training data loader. Pass `GradientNoiseScale(batch_size=...)`, "
    "the samples in one batch on one rank"
)


class Window:
    def __init__(self, trainer: Trainer, batch_size: int | None, every_n_steps: int) -> None:
        self.own = OwnGradients(trainer.strategy.root_device)
        self._trainer = trainer
        self._averaging = Averaging(trainer)
        self._is_manual = not trainer.lightning_module.automatic_optimization
        self._given_size, self._every_n_steps = batch_size, every_n_steps
        if (size := batch_size or loader_batch_size(trainer)) is None:
            raise ValueError(f"GradientNoiseScale {_NO_SIZE}.")
        self._full_size = self._samples = float(size)
        self._leads_with_samples: bool | None = None
        self._sums: Tensor | None = None
        """While it is open, this rank's Σ |g_i|², n and Σ (1 / b_i)."""
        self._estimate: Tensor | None = None
        self._backwards = self._backwards_in_batch = self._optimizers_stepped = 0
        self._is_first_step = True
        self._warned: set[str] = set()
        check_setup(trainer, self._averaging.ranks)
        if self._is_manual:
            self.open()

    def open(self, steps_ahead: int = 0) -> None:
        """Call it when the gradients start from zero."""
        self._sums, self._backwards = None, 0
        step = (self._trainer.global_step + steps_ahead) // len(self._trainer.optimizers)
        if step % self._every_n_steps == 0:
            self._sums = torch.zeros(3, dtype=torch.float32, device=self._trainer.strategy.root_device)

    def start_epoch(self) -> None:
        """The loader may be a new one."""
        self._full_size = self._given_size or loader_batch_size(self._trainer) or math.nan
        if math.isnan(self._full_size):
            self._warn(f"it {_NO_SIZE}")

    def start_batch(self, batch: Any) -> None:
        """An epoch's last batch may be short. The first tells whether lengths count samples at all."""
        self._backwards_in_batch, self._samples = 0, self._full_size
        length = next((len(x) for x in tree_leaves(batch) if isinstance(x, Tensor) and x.ndim), None)
        if self._leads_with_samples is None:
            self._leads_with_samples = length == self._samples
        if self._leads_with_samples and length and not math.isnan(self._full_size):
            self._samples = length

    def before_backward(self) -> None:
        averaging = self._averaging
        if averaging.is_asynchronous and all(leaf.grad is None for leaf in averaging.leaves()):
            self.open()  # a fast rank starts several gradients in one step
        self._backwards, self._backwards_in_batch = self._backwards + 1, self._backwards_in_batch + 1
        if self._optimizers_stepped:
            self._warn("only some of the optimizers have stepped, so the losses may differ")
            self._sums, self._estimate, self._optimizers_stepped = None, None, 0
        if self._sums is None:
            return
        if self._is_manual and self._backwards_in_batch > 1:
            self._warn("a batch has several backwards, whose losses may differ")
            self._sums.fill_(math.nan)  # still sent, since another rank may have had only one
        self.own.watch(averaging.leaves())

    @torch.no_grad()
    def after_backward(self) -> None:
        if (sums := self._sums) is None:
            return
        trainer, averaging, square = self._trainer, self._averaging, self.own.collect()
        if square is not None and getattr(trainer.strategy, "has_batch", True):
            sums[0] += square
            sums[1] += 1
            sums[2] += 1 / self._samples
        self._estimate = None
        if not self._may_be_complete():
            return
        totals, square_of_sum = averaging.totals(sums)
        squares, count, inverse_sizes = totals / averaging.tensor_parallel_ranks
        count = count.round()
        signal = (square_of_sum - squares) / (count * (count - 1))
        noise = (squares - count * signal) / inverse_sizes
        self._estimate = torch.stack([noise, signal]) / self._loss_factor(sums).square()

    def close(self) -> Tensor | None:
        """At the last optimizer's step, estimates of S and |G|². They are not finite if of no use."""
        self._optimizers_stepped = (self._optimizers_stepped + 1) % len(self._trainer.optimizers)
        if self._optimizers_stepped:
            return None
        if self._is_manual and self._is_first_step and self._backwards * self._averaging.ranks < 2:
            self._warn("it needs two or more gradients from `manual_backward`, over ranks or batches")
        estimate, self._estimate, self._sums, self._is_first_step = self._estimate, None, None, False
        if self._is_manual:
            self.open(steps_ahead=1)
        return estimate

    def _may_be_complete(self) -> bool:
        if self._averaging.is_asynchronous:
            return self._backwards == self._trainer.accumulate_grad_batches
        if self._is_manual:
            return not self._averaging.is_deferred()
        return not self._trainer.fit_loop._should_accumulate()

    def _loss_factor(self, like: Tensor) -> Tensor:
        """What Lightning has multiplied the loss by, which may change from step to step."""
        factor = like.new_full((), 1 / self._trainer.accumulate_grad_batches)
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        return factor if scaler is None else scaler.scale(factor)

    def _warn(self, cause: str) -> None:
        """What shows only in mid-run costs estimates, and must not cost the run."""
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(f"GradientNoiseScale leaves out this step and any like it: {cause}.", stacklevel=1)
