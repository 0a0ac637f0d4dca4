"""The backwards between two optimizer steps, and what they tell of noise and signal.

Note [The estimator]

A step adds up n gradients g_i, one for each rank and micro-batch that had data, of b_i samples each. They
are independent, with mean G and a covariance whose trace is S / b_i. So, without bias,

    |G|² ≈ (|Σ g_i|² - Σ |g_i|²) / (n·(n - 1))        S ≈ (Σ |g_i|² - n·|G|²) / Σ (1 / b_i)

For equal batches these are the usual formulas, with a local batch b and a global one of n·b.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_dp.callbacks.batch_size import loader_batch_size
from lightning_dp.callbacks.noise_scale import limits
from lightning_dp.callbacks.noise_scale.norms import Averaging, OwnGradients
from lightning_dp.strategies._lightning import Trainer


class Window:
    def __init__(self, trainer: Trainer, batch_size: int | None, every_n_steps: int) -> None:
        self.own = OwnGradients(trainer.strategy.root_device)
        self._trainer = trainer
        self._averaging = Averaging(trainer)
        self._is_manual = not trainer.lightning_module.automatic_optimization
        self._given_size, self._every_n_steps = batch_size, every_n_steps
        self._samples = self._full_size()
        self._leads_with_samples: bool | None = None
        self._sums: Tensor | None = None
        """While it is open, this rank's Σ |g_i|², n and Σ (1 / b_i)."""
        self._estimate: Tensor | None = None
        self._backwards = self._backwards_in_batch = 0
        self._is_first_step = True
        limits.check_setup(trainer, self._averaging.ranks)
        if self._is_manual:
            self.open()

    def open(self, steps_ahead: int = 0) -> None:
        """Call it when the gradients start from zero."""
        self._sums, self._backwards = None, 0
        if (self._trainer.global_step + steps_ahead) % self._every_n_steps == 0:
            self._sums = torch.zeros(3, dtype=torch.float32, device=self._trainer.strategy.root_device)

    def start_batch(self, batch: Any) -> None:
        """An epoch's last batch may be short. The first tells whether lengths count samples at all."""
        self._backwards_in_batch, self._samples = 0, self._full_size()
        length = next((len(x) for x in tree_leaves(batch) if isinstance(x, Tensor) and x.ndim), None)
        if self._leads_with_samples is None:
            self._leads_with_samples = length == self._samples
        if self._leads_with_samples and length:
            self._samples = length

    def before_backward(self) -> None:
        averaging = self._averaging
        if averaging.is_asynchronous and all(leaf.grad is None for leaf in averaging.leaves()):
            self.open()  # a fast rank starts several gradients in one step
        self._backwards, self._backwards_in_batch = self._backwards + 1, self._backwards_in_batch + 1
        if self._is_manual and self._backwards_in_batch > 1:
            limits.refuse("a batch has several backwards, whose losses may differ", "Run one a batch")
        if self._sums is not None:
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
        """Estimates of S and |G|², which are not finite if they are of no use."""
        if self._is_manual and self._is_first_step:
            if not self._backwards:
                limits.refuse("it does not see a plain `backward()`", "Call `self.manual_backward(loss)`")
            limits.require_two_gradients(self._backwards * self._averaging.ranks)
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

    def _full_size(self) -> int:
        if (size := self._given_size or loader_batch_size(self._trainer)) is None:
            raise ValueError(
                "GradientNoiseScale cannot tell the batch size from the training data loader. Pass "
                "`GradientNoiseScale(batch_size=...)`, the samples in one batch on one rank."
            )
        return size
