"""Layer-wise adaptive moments (You et al., arXiv 1904.00962)."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lightning_dp.optim.layerwise import BETAS, POSITIVE, LayerBatch, LayerwiseOptimizer, Rule, scale_by_trust


class LAMB(LayerwiseOptimizer):
    """Layer-wise adaptive moments (LAMB), a variant of Adam for large batches.

    With weights w and u = Adam's direction + λw, each tensor moves by `lr`·u·‖w‖ / ‖u‖. The ratio is 1 where
    a norm is zero. Norms are over the whole tensor, however it is sharded.

    Args:
        params: The parameters to optimize, or dicts that define parameter groups.
        lr: The learning rate. It may be a tensor.
        betas: The decay rates of the running averages of the gradient and of its square.
        eps: Added to the denominator of Adam's direction.
        weight_decay: The weight decay λ.
        exclude: Which tensors get plain Adam, with no ratio and no weight decay. None means those of fewer
            than two dimensions: biases and norms. True means all, and False none. A group may set its own.
    """

    _rules: ClassVar[Mapping[str, Rule]] = {**LayerwiseOptimizer._rules, "betas": BETAS, "eps": POSITIVE}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        exclude: bool | None = None,
    ) -> None:
        adam = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**adam, "exclude": exclude})

    def _step_layers(self, layers: LayerBatch, group: dict[str, Any]) -> None:
        (beta1, beta2), gradients = group["betas"], layers.gradients
        means, squares = self._moments(layers, "exp_avg"), self._moments(layers, "exp_avg_sq")
        steps = [self._count_step(param) for param in layers.params]
        torch._foreach_lerp_(means, gradients, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)
        # This is the only temporary for each tensor. The rest happens in place.
        updates = list(torch._foreach_sqrt(squares))
        torch._foreach_div_(updates, [math.sqrt(1 - beta2**step) for step in steps])
        torch._foreach_add_(updates, group["eps"])
        torch._foreach_reciprocal_(updates)
        torch._foreach_mul_(updates, means)
        torch._foreach_div_(updates, [1 - beta1**step for step in steps])
        if not layers.excluded:
            if group["weight_decay"]:
                torch._foreach_add_(updates, layers.weights, alpha=group["weight_decay"])
            scale_by_trust(updates, *layers.norms(layers.weights, updates))
        layers.descend(updates, group["lr"])

    def _count_step(self, param: Tensor) -> int:
        """Count in a CPU tensor, as Adam does, so that either optimizer can resume the other's state."""
        state = self.state[param]
        if "step" not in state:
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
        state["step"] = state["step"].cpu().add_(1)
        return int(state["step"])
