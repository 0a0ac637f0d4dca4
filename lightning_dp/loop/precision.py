"""Make whichever precision plugin the Trainer chose clip and unscale over all ranks' gradients."""

from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_dp._compat.lightning import (
    DeepSpeedPrecision,
    FSDPPrecision,
    LightningOptimizer,
    MixedPrecision,
    Precision,
)
from lightning_dp._compat.patches import override_on
from lightning_dp.engine.clipping import LocalGradients
from lightning_dp.loop import hooks


def unwrap(optimizer: Optimizer) -> Optimizer:
    return optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer


def check_plugin(plugin: Precision) -> None:
    if isinstance(plugin, DeepSpeedPrecision | FSDPPrecision):
        raise ValueError(
            f"`{type(plugin).__name__}` works only with Lightning's own strategy of that name. Remove the "
            f"plugin, and use `Trainer(precision={plugin.precision!r})`."
        )


def watch_loss_scale(
    plugin: Precision, listener: Callable[[Callable[[], float]], None], undo: ExitStack
) -> None:
    """Call `listener` with a function that reads the loss scale, now and whenever it may have changed."""
    scaler = getattr(plugin, "scaler", None)
    if not isinstance(scaler, torch.amp.GradScaler):
        return

    def reporting(method: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any, **kwargs: Any) -> None:
            method(*args, **kwargs)
            listener(scaler.get_scale)

        return call

    listener(scaler.get_scale)
    for name in ("update", "load_state_dict"):
        override_on(scaler, name, reporting(getattr(scaler, name)), undo)


def adapt_precision(
    plugin: Precision, gradients_of: Callable[[Optimizer], LocalGradients], undo: ExitStack
) -> None:
    """Replace the plugin's clipping and unscaling with versions that work on sharded gradients."""
    scaler = getattr(plugin, "scaler", None)
    unscaled_by_us = isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled()

    def unscaled(optimizer: Optimizer) -> LocalGradients:
        optimizer = unwrap(optimizer)
        # Lightning leaves the unscaling to a fused optimizer, which is too late for a clip.
        if unscaled_by_us and getattr(optimizer, "_step_supports_amp_scaling", False):
            assert scaler is not None
            if scaler._per_optimizer_states[id(optimizer)]["stage"].name == "READY":
                scaler.unscale_(optimizer)
        return gradients_of(optimizer)

    def unscale(
        optimizer: Optimizer, inverse: Tensor, _: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        gradients = gradients_of(unwrap(optimizer))
        overflow = gradients.unscale(inverse)
        return {overflow.device: overflow}

    replacements = {
        "clip_grad_by_norm": lambda optimizer, clip_val: unscaled(optimizer).clip_by_norm(clip_val),
        "clip_grad_by_value": lambda optimizer, clip_val: unscaled(optimizer).clip_by_value(clip_val),
    }
    for name, replacement in replacements.items():
        # A subclass's own clipping is kept. It sees full gradients, as any user code does.
        if getattr(type(plugin), name) is getattr(Precision, name):
            hooks.replace(plugin, name, "precision", torch.compiler.disable(replacement), undo)
    if type(plugin).clip_gradients is MixedPrecision.clip_gradients:  # which would refuse fused optimizers
        hooks.replace(
            plugin, "clip_gradients", "precision", MethodType(Precision.clip_gradients, plugin), undo
        )
    if unscaled_by_us:
        override_on(scaler, "_unscale_grads_", unscale, undo)
