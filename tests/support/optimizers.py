"""Hand-written optimizers, of which the library knows nothing beforehand."""

import torch
from torch import optim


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
