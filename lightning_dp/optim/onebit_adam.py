"""1-bit Adam (Tang et al., arXiv 2102.02888).

Note [Momentum travels as a gradient]
Once the variance is frozen, the update is linear in the momentum. So ranks may average their momenta b·m + (1
- b)·g instead of their gradients. Divided by 1 - b, that is g + c, where c = b·m / (1 - b) is the same on all
ranks. The engine adds c before it compresses a bucket and subtracts it afterwards. The ordinary momentum
update with the resulting `.grad` then gives the compressed mean, so `step` never communicates.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import Optimizer, ParamsT

from lightning_dp import _values
from lightning_dp._values import Count
from lightning_dp.optim.layerwise import BETAS, NOT_NEGATIVE, POSITIVE, Rule, check_group

_RULES: dict[str, Rule] = {
    "lr": NOT_NEGATIVE,
    "betas": BETAS,
    "eps": POSITIVE,
    "weight_decay": NOT_NEGATIVE,
    "warmup_steps": (lambda steps: type(steps) is int and steps > 0, "a whole number, one or more"),
    "max_update": POSITIVE,
}


class OneBitAdam(Optimizer):
    """AdamW that freezes its variance after a warm-up, so that DDP can send one bit for each parameter.

    After the warm-up, ranks under `ldp_ddp` exchange only the signs of their momentum and a scale for each
    256 values, with error feedback. `.grad` is then no averaged gradient, so do not clip it. ZeRO is refused.

    Args:
        params: The parameters to optimize, or dicts that define parameter groups.
        lr: The learning rate.
        betas: The decay rates of the running averages of the gradient and of its square.
        eps: Added to the square root of the variance, in the update's denominator.
        weight_decay: The weight decay, which is decoupled as in AdamW.
        warmup_steps: How many steps a parameter takes with plain AdamW. Choose 15 to 25% of the run.
        max_update: After the warm-up, the most that a weight moves in a step, in units of `lr`. This guards
            weights whose frozen variance is near zero, such as the embeddings of rare tokens.
    """

    compressed = False
    """A strategy sets this if it compresses the momentum."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        warmup_steps: Count = 1000,
        max_update: float = 1.0,
    ) -> None:
        warmup_steps = _values.count("warmup_steps", warmup_steps, 1)
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**settings, "warmup_steps": warmup_steps, "max_update": max_update})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        check_group(self, param_group, _RULES)
        super().add_param_group(param_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # the state may be Adam's
            for name in ("warmup_steps", "max_update"):
                group.setdefault(name, self.defaults[name])

    def momentum_offsets(self, params: list[Tensor]) -> list[tuple[Tensor, float] | None] | None:
        """For each parameter that has been stepped, return m and the factor that turns it into c.

        See Note [Momentum travels as a gradient]. Returns None if any is warming up, or none was stepped.
        """
        groups = {id(param): group for group in self.param_groups for param in group["params"]}
        offsets: list[tuple[Tensor, float] | None] = []
        for param in params:
            state, group = self.state.get(param), groups.get(id(param))
            if not state or group is None:
                offsets.append(None)
            elif state["step"] < group["warmup_steps"]:
                return None
            else:
                offsets.append((state["exp_avg"], group["betas"][0] / (1 - group["betas"][0])))
        return offsets if any(offsets) else None

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            warming = []
            for param in (param for param in group["params"] if param.grad is not None):
                if self._state_of(param)["step"] < group["warmup_steps"]:
                    warming.append(param)
                else:
                    self._frozen_step(param, group)
            if warming:
                self._adam_step(warming, group)
        return loss

    def _state_of(self, param: Tensor) -> dict[str, Tensor]:
        if param.is_complex() or (param.grad is not None and param.grad.is_sparse):
            raise RuntimeError("OneBitAdam needs real parameters with dense gradients. Use AdamW for others.")
        if not (state := self.state[param]):
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(param), torch.zeros_like(param)
        return state

    def _adam_step(self, params: list[Tensor], group: dict[str, Any]) -> None:
        states = [self.state[param] for param in params]
        means, squares, steps = ([each[key] for each in states] for key in ("exp_avg", "exp_avg_sq", "step"))
        gradients: list[Any] = [param.grad for param in params]
        beta1, beta2 = group["betas"]
        settings = {name: group[name] for name in ("lr", "eps", "weight_decay")}
        options: dict[str, Any] = {"decoupled_weight_decay": True, "amsgrad": False, "maximize": False}
        adam(params, gradients, means, squares, [], steps, beta1=beta1, beta2=beta2, **settings, **options)

    def _frozen_step(self, param: Tensor, group: dict[str, Any]) -> None:
        state, (beta1, beta2), lr = self.state[param], group["betas"], float(group["lr"])
        step = float(state["step"].add_(1))
        if step == group["warmup_steps"] + 1:
            self._warn_if_uncompressed()
        momentum = state["exp_avg"].lerp_(param.grad, 1 - beta1)
        # Both bias corrections go into scalars, which spares passes over the tensors.
        correction = math.sqrt(1 - beta2 ** group["warmup_steps"])
        factor = correction / (1 - beta1**step)
        bound = group["max_update"] / factor
        update = (momentum / state["exp_avg_sq"].sqrt().add_(group["eps"] * correction)).clamp_(-bound, bound)
        if group["weight_decay"]:
            param.mul_(1 - lr * group["weight_decay"])
        param.add_(update, alpha=-lr * factor)

    def _warn_if_uncompressed(self) -> None:
        has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if has_peers and not self.compressed:
            warnings.warn(
                "OneBitAdam has frozen its variance, but only `strategy='ldp_ddp'` compresses its momentum. "
                "Here it sends as much as AdamW, which trains better.",
                stacklevel=1,
            )
