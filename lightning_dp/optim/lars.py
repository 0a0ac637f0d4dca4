"""Layer-wise adaptive rate scaling (You et al., arXiv 1708.03888)."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lightning_dp.optim import layerwise
from lightning_dp.optim.layerwise import NOT_NEGATIVE, POSITIVE, LayerBatch, LayerwiseOptimizer, Rule


class LARS(LayerwiseOptimizer):
    """Layer-wise adaptive rate scaling (LARS), a variant of SGD with momentum for large batches.

    With weights w and gradient g, it steps on (g + λw)·`trust_coefficient`·‖w‖ / (‖g‖ + λ‖w‖ + `eps`). The
    ratio is 1 where a norm is zero. Norms are over the whole tensor, however it is sharded.

    Args:
        params: The parameters to optimize, or dicts that define parameter groups.
        lr: The learning rate. It may be a tensor.
        momentum: The momentum factor, from 0 up to but not including 1.
        weight_decay: The weight decay λ.
        trust_coefficient: How far a tensor moves in a step, relative to its norm, in units of `lr`.
        eps: Added to the ratio's denominator.
        nesterov: Whether to use Nesterov momentum.
        exclude: Which tensors get plain SGD, with no ratio and no weight decay. None means those of fewer
            than two dimensions: biases and norms. True means all, and False none. A group may set its own.
    """

    _rules: ClassVar[Mapping[str, Rule]] = {
        **LayerwiseOptimizer._rules,
        "momentum": (lambda momentum: 0 <= momentum < 1, "a number in [0, 1)"),
        "trust_coefficient": POSITIVE,
        "eps": NOT_NEGATIVE,
        "nesterov": (lambda flag: isinstance(flag, bool), "True or False"),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        trust_coefficient: float = 0.001,
        eps: float = 0.0,
        nesterov: bool = False,
        exclude: bool | None = None,
    ) -> None:
        sgd = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "nesterov": nesterov}
        trust = {"trust_coefficient": trust_coefficient, "eps": eps, "exclude": exclude}
        super().__init__(params, {**sgd, **trust})

    def _step_layers(self, layers: LayerBatch, group: dict[str, Any]) -> None:
        updates, momentum, decay = layers.gradients, group["momentum"], group["weight_decay"]
        if not layers.excluded:
            weight, gradient = layers.norms(layers.weights, layers.gradients)
            updates = list(torch._foreach_add(layers.gradients, layers.weights, alpha=decay))
            denominator = gradient + decay * weight + group["eps"]
            layerwise.scale_by_trust(updates, group["trust_coefficient"] * weight, denominator)
        if momentum:
            buffers = self._moments(layers, "momentum_buffer")
            torch._foreach_mul_(buffers, momentum)
            torch._foreach_add_(buffers, updates)
            nesterov = group["nesterov"]
            updates = list(torch._foreach_add(updates, buffers, alpha=momentum)) if nesterov else buffers
        layers.descend(updates, group["lr"])
