"""Hand-written optimizers, of which the library knows nothing beforehand."""

import torch
from torch import optim

from tests.support.training import Case


def case_with(make):
    return type("WithOptimizer", (Case,), {"optimizer": lambda self, params: make(params)})


class NormalisedSGD(optim.Optimizer):
    """Right only on whole tensors. It counts its calls and rebinds `.data`."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05, "calls": 0})

    def step(self, closure=None):
        loss = closure() if closure else None
        for group in self.param_groups:
            group["calls"] += 1
            for param in (param for param in group["params"] if param.grad is not None):
                rows = self.state[param].setdefault("rows", [param.grad.new_zeros(len(param))])
                rows[0] += param.grad.reshape(len(param), -1).square().sum(1)
                param.data = param.data - group["lr"] / group["calls"] * param.grad / self.norm(param)
        return loss

    def norm(self, param):
        return self.state[param]["rows"][0].sum().sqrt()


class HiddenMomentum(NormalisedSGD):
    def __init__(self, params):
        super().__init__(params)
        self.history = {}

    def norm(self, param):
        self.history[param] = self.history.get(param, 0) + param.grad.norm()
        return self.history[param]


class MomentumByNorm(optim.Optimizer):
    """It treats each tensor alone."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    def step(self, closure=None):
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                trained = [param for param in group["params"] if param.grad is not None]
                for param in trained:
                    momentum = self.state[param].setdefault("momentum", torch.zeros_like(param))
                    momentum.mul_(0.5).add_(param.grad / (1 + self.norm(param, trained)))
                    param.sub_(momentum, alpha=group["lr"])
        return loss

    def norm(self, param, _):
        return param.grad.norm()


class GloballyNormalisedSGD(MomentumByNorm):
    """It couples the tensors."""

    def norm(self, _, trained):
        return sum(param.grad.square().sum() for param in trained).sqrt()


class CouplesLate(MomentumByNorm):
    """From a step on that no trial reaches, it couples the tensors."""

    def norm(self, param, trained):
        is_late = self.param_groups[0].get("is_late")
        return GloballyNormalisedSGD.norm(self, param, trained) if is_late else param.grad.norm()


class Nesterov(optim.Optimizer):
    """It takes the gradient ahead of the weights. In the first step they do not move before the closure."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure):
        (group,) = self.param_groups
        for param in group["params"]:
            param += self.state[param].setdefault("velocity", torch.zeros_like(param)).mul_(0.9)
        with torch.enable_grad():
            loss = closure()
        for param in group["params"]:
            self.state[param]["velocity"] -= group["lr"] * param.grad
            param -= group["lr"] * param.grad
        return loss


class TwoBehindOne(optim.Optimizer):
    """One optimizer for the matrices and another for the rest, with a state dict of its own."""

    def __init__(self, params):
        params = list(params)
        self.parts = [
            MomentumByNorm([param for param in params if param.ndim == 2]),
            optim.AdamW([param for param in params if param.ndim != 2], lr=0.02, eps=0.05),
        ]
        super().__init__([group for part in self.parts for group in part.param_groups], {})

    def step(self, closure):
        loss = closure()
        for part in self.parts:
            part.step()
        return loss

    def state_dict(self):
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state_dict):
        for part, saved in zip(self.parts, state_dict["parts"], strict=True):
            part.load_state_dict(saved)
        self.param_groups = [group for part in self.parts for group in part.param_groups]
