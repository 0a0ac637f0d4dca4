"""The callback: moving averages of noise and signal (McCandlish et al., arXiv 1812.06162)."""

import math
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dp import _values
from lightning_dp._values import Count, NoneWord
from lightning_dp.callbacks.base import BaseCallback
from lightning_dp.callbacks.noise_scale.window import Window
from lightning_dp.strategies._lightning import LightningModule, Trainer
from lightning_dp.strategies.namespace import require_own_trainer


class GradientNoiseScale(BaseCallback):
    """Logs `gradient_noise_scale`: the global batch, in samples, beyond which a larger one gains little.

    Args:
        decay: That of the moving averages of noise and signal, which span about 1 / (1 - decay) estimates.
        every_n_steps: How many optimizer steps apart the estimates are.
        batch_size: The samples in one batch on one rank, if the loader does not tell or tells wrong.
    """

    def __init__(
        self, decay: float = 0.99, every_n_steps: Count = 1, *, batch_size: Count | NoneWord | None = None
    ) -> None:
        self.decay = _values.fraction("decay", decay)
        self.every_n_steps = _values.count("every_n_steps", every_n_steps, 1)
        self.batch_size = _values.optional_count("batch_size", batch_size, 1)
        self._averages = _nothing()
        """Of S and of |G|². They start at zero, which cancels in their ratio."""
        self._window: Window | None = None

    @property
    def noise_scale(self) -> float | None:
        """The estimate, or None while the noise still hides the gradient."""
        value = float(self._ratio())
        return None if math.isnan(value) else value

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_own_trainer(self, trainer)
        if stage == "fit" and trainer.global_step == 0:  # a checkpoint is loaded later
            self._averages = _nothing()

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._window = Window(trainer, self.batch_size, self.every_n_steps)

    @override
    def on_train_epoch_start(self, *_: Any) -> None:
        if self._window is not None:
            self._window.start_epoch()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any) -> None:
        if self._window is not None:
            self._window.start_batch(batch)

    @override
    def on_before_zero_grad(self, *_: Any) -> None:
        if self._window is not None:
            self._window.open()

    @override
    def on_before_backward(self, *_: Any) -> None:
        if self._window is not None:
            self._window.before_backward()

    @override
    def on_after_backward(self, *_: Any) -> None:
        """Here the gradients are averaged, and nothing has unscaled or clipped them yet."""
        if self._window is not None:
            self._window.after_backward()

    @override
    def on_before_optimizer_step(self, *_: Any) -> None:
        if self._window is not None and (estimate := self._window.close()) is not None:
            averages = self._averages.to(estimate)
            # An overflow, or a step with one gradient, leaves the averages as they are.
            self._averages = averages.lerp(estimate, 1 - self.decay).where(
                estimate.isfinite().all(), averages
            )

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if not trainer.barebones:
            pl_module.log("gradient_noise_scale", self._ratio(), on_step=True, on_epoch=False, batch_size=1)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()
        if trainer.is_global_zero and (value := self.noise_scale) is not None:
            size = f"about {value:.4g} samples" if value > 0 else "too small to measure at this batch size"
            print(f"GradientNoiseScale: the critical batch size is {size}.")
        elif trainer.is_global_zero:
            print("GradientNoiseScale: no estimate. Train longer, with a larger global batch or `decay`.")

    @override
    def on_exception(self, *_: Any) -> None:
        self._stop()

    @override
    def state_dict(self) -> dict[str, Any]:
        return dict(zip(("noise", "signal"), self._averages.tolist(), strict=True))

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._averages = _nothing().new_tensor([state_dict["noise"], state_dict["signal"]])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_window": None, "_averages": self._averages.cpu()}

    def _ratio(self) -> Tensor:
        noise, signal = self._averages
        return (noise.clamp(min=0) / signal).where(signal > 0, math.nan)

    def _stop(self) -> None:
        if self._window is not None:
            self._window.own.close()
        self._window = None


def _nothing() -> Tensor:
    return torch.zeros(2, dtype=torch.float32, device="cpu")
