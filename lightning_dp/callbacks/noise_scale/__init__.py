"""Estimate the critical batch size from the gradients that training computes anyway."""

from lightning_dp.callbacks.noise_scale.callback import GradientNoiseScale

__all__ = ["GradientNoiseScale"]
