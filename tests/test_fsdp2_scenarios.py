"""Ordinary training code under FSDP2Strategy: the result of one process, or an error that says why not."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from tests.support import scenarios
from tests.support.ranks import RankError, run_ranks
from tests.support.training import WIDTH, Case
from tests.test_fsdp2 import assert_matches, fit


@dataclass
class Features:
    values: torch.Tensor


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.gate = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, choice):
        features = Features(x + self.experts[choice](x))
        self.penalty = self.gate(x).square().mean()
        return features


class ExpertsInsideBlocksWithSideLosses(Case):
    def build(self):
        self.blocks = nn.ModuleList(Router() for _ in range(3))

    def features(self, x, batch=0, rank=0):
        for layer in self.blocks:
            x = layer(x, (batch // 2 + rank) % 3).values
        return x

    def loss(self, batch, rank):
        return super().loss(batch, rank) + sum(layer.penalty for layer in self.blocks)


class BlockOutputChangedInPlace(Case):
    def features(self, x, batch=0, rank=0):
        x = x.view(2, 2, WIDTH)  # a linear layer then returns a view
        for layer in self.blocks:
            x = layer(x).relu_()
        return x.flatten(0, 1)


class GradientOfTheInput(Case):
    def loss(self, batch, rank):
        x, y = self.data(batch, rank)
        (slope,) = torch.autograd.grad(self(x.requires_grad_()).sum(), x)
        return nn.functional.mse_loss(self(x.detach() + 0.1 * slope), y)


class WholeWeightsLoadedInMidRun(Case):
    def on_train_batch_end(self, outputs, batch, index):
        if batch == 2:
            self.load_state_dict(Case().state_dict())


class NormsReadAsNumbers(Case):
    def on_before_optimizer_step(self, optimizer):
        self.seen += [self.head.weight.grad.norm().item(), float(self.head.weight.detach().sum())]


class FactoredOptimizer(Case):
    def optimizer(self, params):
        return torch.optim.Adafactor(params)


class WeightReadOutsideItsBlock(Case):
    def features(self, x, batch=0, rank=0):
        return super().features(x) + self.blocks[0][2].bias


RIGHT = [
    ExpertsInsideBlocksWithSideLosses,
    BlockOutputChangedInPlace,
    GradientOfTheInput,
    NormsReadAsNumbers,
    WholeWeightsLoadedInMidRun,
    scenarios.NeverUsedParameter,
    scenarios.UnfrozenWithANewGroup,
    scenarios.FrozenAndThawed,
    scenarios.OptimizerReplacedInMidRun,
    scenarios.RecurrentAndAttentionLayers,
    scenarios.BlockTwiceUnderReentrantCheckpointing,
    scenarios.SeveralBackwardsAStep,
    scenarios.PlainBackwardAndRawOptimizer,
    scenarios.Adversarial,
    scenarios.TensorHooks,
    scenarios.GradientsReadInHooks,
    scenarios.TiedWeights,
    scenarios.OneRankReachesNoParameter,
    scenarios.ExpertsByRankAndStep,
    scenarios.LayersInAnotherOrderOnEachRank,
    scenarios.RanksRunDifferentNumbersOfBackwards,
]
REFUSED = {
    FactoredOptimizer: "Adafactor",
    WeightReadOutsideItsBlock: "DTensor shards",
    scenarios.TensorOutsideTheModule: "not a parameter of the model",
    scenarios.LayerAddedInMidRun: "not a parameter of the model",
    scenarios.TinyAndOddParameters: "0-dimensional parameter 'scale'",
    scenarios.GradientPenalty: "create_graph",
    scenarios.ScriptedLayer: "scripted module 'blocks.0'",
    scenarios.GradientsAssignedByHand: "DTensor shards",
    scenarios.WeightsChangedBetweenSteps: "`.data` of 'blocks.0.0.weight'",
    scenarios.GradientsReadOnOneRank: "read on all ranks",
    scenarios.MovingAverage: "EMAWeightAveraging",
}


@pytest.mark.parametrize("case", RIGHT, ids=lambda case: case.__name__)
def test_matches_one_process(case):
    assert_matches(case)


@pytest.mark.parametrize("case", REFUSED, ids=lambda case: case.__name__)
def test_refused_with_the_cause_and_a_way_out(case):
    with pytest.raises(RankError, match=f"{REFUSED[case]}.*ldp_zero3"):
        run_ranks(2, fit, case, 2)
