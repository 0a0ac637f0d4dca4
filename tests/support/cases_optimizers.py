"""Optimizers that cannot be divided between ranks, unusual calls of them, and edits to their state."""

import pytorch_optimizer
import schedulefree
import torch

from tests.support import optimizers
from tests.support.training import Case


class NormOverAllTensors(Case):
    optimizer = optimizers.GloballyNormalisedSGD


class StateOutsideState(Case):
    optimizer = optimizers.HiddenMomentum


class LookAhead(Case):
    optimizer = optimizers.Nesterov


class WrapperOfTwo(Case):
    optimizer = optimizers.TwoBehindOne


class DAdaptation(Case):
    batches = 14

    def optimizer(self, params):
        return pytorch_optimizer.DAdaptAdan(params, eps=1e-2, d0=1e-3)

    @classmethod
    def trainer_settings(cls):
        return {"precision": "64-true"}  # it amplifies rounding


class ScheduleFree(Case):
    def optimizer(self, params):
        return schedulefree.AdamWScheduleFree(params, lr=0.02, eps=0.05)

    def on_train_start(self):
        self.trainer.optimizers[0].train()

    def on_train_end(self):
        self.trainer.optimizers[0].eval()


class ClosureByKeyword(Case):
    class Optimizer(torch.optim.SGD):
        def step(self, *, closure):
            return super().step(closure)

    def optimizer(self, params):
        return self.Optimizer(params, lr=0.05)


class ClosureSecond(ClosureByKeyword):
    class Optimizer(torch.optim.SGD):
        def step(self, metric=None, closure=None):
            assert metric is None
            return super().step(closure)


class StateReplacedAndScaled(Case):
    def on_train_batch_end(self, _, batch, __):
        for param in self.parameters():
            state = self.trainer.optimizers[0].state[param]
            if batch == 2:
                state["exp_avg"] = torch.full_like(param.data, 0.01)
            state["exp_avg_sq"].mul_(0.5)


class StatePrunedByMagnitude(Case):
    def on_train_batch_end(self, _, batch, __):
        for state in self.trainer.optimizers[0].state.values() if batch == 2 else ():
            size = state["exp_avg"].abs()
            state["exp_avg"].mul_(size > size.flatten().quantile(0.52))


CASES = [
    NormOverAllTensors,
    StateOutsideState,
    LookAhead,
    WrapperOfTwo,
    DAdaptation,
    ScheduleFree,
    ClosureByKeyword,
    ClosureSecond,
    StateReplacedAndScaled,
    StatePrunedByMagnitude,
]
