"""Ordinary training code that must come out the same as in one process."""

import copy
from dataclasses import dataclass

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_dp import FSDP2Strategy
from tests.support.training import WIDTH, Case, block

SCENARIOS = []


def scenario(case):
    SCENARIOS.append(case)
    return case


class Manual(Case):
    def build(self):
        self.automatic_optimization = False


# Which parameters take part


@scenario
class NeverUsedParameter(Case):
    def build(self):
        self.spare = nn.Linear(WIDTH, WIDTH)

    def on_before_optimizer_step(self, optimizer):
        assert self.spare.weight.grad is None


@scenario
class ExpertsByRankAndStep(Case):
    def build(self):
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 1400), nn.Tanh(), nn.Linear(1400, WIDTH)) for _ in range(4)
        )

    @classmethod
    def trainer_settings(cls):
        return {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}

    def features(self, x, batch=0, rank=0):
        return self.experts[(batch // 3 + 2 * rank) % 4](super().features(x))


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


@scenario
class ExpertsInsideBlocksWithSideLosses(Case):
    def build(self):
        self.blocks = nn.ModuleList(Router() for _ in range(3))

    def features(self, x, batch=0, rank=0):
        for layer in self.blocks:
            x = layer(x, (batch // 2 + rank) % 3).values
        return x

    def loss(self, batch, rank):
        return super().loss(batch, rank) + sum(layer.penalty for layer in self.blocks)


@scenario
class LayersInAnotherOrderOnEachRank(Case):
    def features(self, x, batch=0, rank=0):
        for position in range(3):
            x = x + self.blocks[(position + rank + batch) % 3](x)
        return x


@scenario
class OneRankReachesNoParameter(Case):
    def loss(self, batch, rank):
        return torch.zeros((), requires_grad=True) * 1 if rank == batch % 3 else super().loss(batch, rank)


@scenario
class UnfrozenWithANewGroup(Case):
    def build(self):
        self.blocks.requires_grad_(False)

    @classmethod
    def trainer_settings(cls):
        return {"accumulate_grad_batches": 2}

    def configure_optimizers(self):
        return self.optimizer(self.head.parameters())

    def on_train_batch_start(self, batch, index):
        if batch in (2, 3):  # at a step boundary, and between two micro-batches
            layer = self.blocks[batch - 2].requires_grad_(True)
            self.trainer.optimizers[0].add_param_group({"params": layer.parameters(), "lr": 0.01})


@scenario
class FrozenAndThawed(Case):
    def on_train_batch_start(self, batch, index):
        self.blocks[0].requires_grad_(batch >= 2)
        self.blocks[2].requires_grad_(batch != 3)

    def build(self):
        self.blocks[0].requires_grad_(False)


@scenario
class FrozenInsideTheStep(Case):
    def training_step(self, batch):
        if batch == 2:
            self.head.requires_grad_(False)
            self.blocks[1].requires_grad_(False)
        return super().training_step(batch)


@scenario
class ParameterOutsideTheOptimizer(Case):
    def configure_optimizers(self):
        return self.optimizer(self.blocks.parameters())

    def on_train_batch_end(self, *_):
        with torch.no_grad():
            self.head.weight -= 0.1 * self.head.weight.grad
        self.head.zero_grad()


@scenario
class TensorOutsideTheModule(Case):
    def configure_optimizers(self):
        self.extra = [torch.ones(3, requires_grad=True, device=self.device)]
        return self.optimizer([*self.parameters(), *self.extra])

    def forward(self, *args):
        return super().forward(*args) * self.extra[0]


@scenario
class OptimizerReplacedInMidRun(Case):
    def on_train_batch_start(self, batch, index):
        if batch == 3:
            self.trainer.optimizers = [torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)]


@scenario
class ReferencesFromTheConstructor(Case):
    def build(self):
        self.made_early = self.optimizer(self.parameters())
        self.decayed = [self.head.weight, self.blocks[0][0].weight]

    def configure_optimizers(self):
        return self.made_early

    def loss(self, batch, rank):
        return super().loss(batch, rank) + 0.1 * sum(weight.square().sum() for weight in self.decayed)


# Optimizers that need more than one element at a time


@scenario
class FactoredOptimizer(Case):
    def optimizer(self, params):
        return torch.optim.Adafactor(params)


@scenario
class MuonForMatrices(Manual):
    """All ranks get the same data: in Muon's bf16, a gradient's last bit can flip a rounding."""

    world_sizes = (2,)

    def data(self, batch, rank):
        return super().data(batch, 0)

    def configure_optimizers(self):
        matrices, others = ([p for p in self.parameters() if p.ndim == ndim] for ndim in (2, 1))
        return torch.optim.Muon(matrices, lr=0.01), self.optimizer(others)

    def training_step(self, batch):
        self.manual_backward(self.loss(batch, 0))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()


@scenario
class HandWrittenOptimizer(Case):
    class TrustRatio(torch.optim.Optimizer):
        def step(self, closure):
            loss = closure()
            for param in self.param_groups[0]["params"]:
                momentum = self.state[param].setdefault("momentum", torch.zeros_like(param.data))
                momentum.mul_(0.9).add_(param.grad - param.grad.mean(0))
                param.data = param.data - 0.02 * param.data.norm() / (momentum.norm() + 0.1) * momentum
            return loss

    def optimizer(self, params):
        return self.TrustRatio(params, {})


@scenario
class LineSearch(Case):
    batches = 2

    @classmethod
    def trainer_settings(cls):
        return {"precision": "64-true"}

    def optimizer(self, params):
        return torch.optim.LBFGS(params, max_iter=2, line_search_fn="strong_wolfe")


# Shapes of parameters


@scenario
class TiedWeights(Case):
    def build(self):
        self.blocks[2][0].weight = self.blocks[0][0].weight


@scenario
class ParametersThatShareMemory(Case):
    def build(self):
        self.blocks[2][0].weight.data = self.blocks[0][0].weight.data


@scenario
class TinyAndOddParameters(Case):
    def build(self):
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.single = nn.Parameter(torch.ones(1))
        self.empty = nn.Parameter(torch.ones(0))
        self.wide = nn.Parameter(torch.ones(3, dtype=torch.float64))
        self.complex = nn.Parameter(torch.randn(40, 3, dtype=torch.complex64))
        self.transposed = nn.Parameter(torch.randn(3, 50).t())
        self.counter = nn.Parameter(torch.arange(3), requires_grad=False)

    def forward(self, *args):
        odd = self.complex.abs().mean(0) + self.transposed.square().mean(0) + self.empty.sum()
        return super().forward(*args) * self.scale * self.single * self.wide.float() + odd


@scenario
class ChannelsLast(Case):
    def build(self):
        self.conv = nn.Conv2d(3, 3, 5, padding=2).to(memory_format=torch.channels_last)

    def features(self, x, batch=0, rank=0):
        if not isinstance(self.trainer.strategy, FSDP2Strategy):  # its documented difference
            assert self.conv.weight.is_contiguous(memory_format=torch.channels_last)
        return super().features(self.conv(x.view(-1, 3, 2, 2)).flatten(1))


@scenario
class RecurrentAndAttentionLayers(Case):
    def build(self):
        self.lstm = nn.LSTM(WIDTH, WIDTH)
        self.attention = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0)
        nn.utils.parametrizations.weight_norm(self.head)

    def features(self, x, batch=0, rank=0):
        return self.attention(self.lstm(super().features(x))[0])


# What autograd allows


@scenario
class BlockTwiceUnderReentrantCheckpointing(Case):
    def features(self, x, batch=0, rank=0):
        x = self.blocks[0](x)
        for _ in range(2 + (batch + rank) % 2):
            x = checkpoint(self.blocks[1], x, use_reentrant=True)
        return self.blocks[2](x)


@scenario
class GradientPenalty(Case):
    def loss(self, batch, rank):
        x, y = self.data(batch, rank)
        loss = nn.functional.mse_loss(self(x), y)
        gradients = torch.autograd.grad(loss, list(self.parameters()), create_graph=True)
        return loss + 0.1 * sum(gradient.square().sum() for gradient in gradients)


@scenario
class BlockOutputChangedInPlace(Case):
    def features(self, x, batch=0, rank=0):
        x = x.view(2, 2, WIDTH)  # a linear layer then returns a view
        for layer in self.blocks:
            x = layer(x).relu_()
        return x.flatten(0, 1)


@scenario
class GradientOfTheInput(Case):
    def loss(self, batch, rank):
        x, y = self.data(batch, rank)
        (slope,) = torch.autograd.grad(self(x.requires_grad_()).sum(), x)
        return nn.functional.mse_loss(self(x.detach() + 0.1 * slope), y)


@scenario
class ScriptedLayer(Case):
    def build(self):
        self.blocks[0] = torch.jit.script(self.blocks[0])


# Weights used outside their blocks


@scenario
class WeightReadOutsideItsBlock(Case):
    def forward(self, x, batch=0, rank=0):
        transposed = self.blocks[0][0].weight.t()
        hidden = nn.functional.linear(self.features(x), self.blocks[2][0].weight) @ transposed.t()
        return self.head(hidden) + 0.01 * sum(param.square().sum() for param in self.parameters())


@scenario
class BlockReturnsADataclassAndLeavesALossOnItself(Case):
    @dataclass
    class Output:
        hidden: torch.Tensor

    class Block(nn.Sequential):
        def forward(self, x):
            self.penalty = self[0](x.detach()).square().mean()
            return BlockReturnsADataclassAndLeavesALossOnItself.Output(super().forward(x))

    def build(self):
        self.blocks = nn.ModuleList(self.Block(*layer) for layer in self.blocks)

    def forward(self, x, batch=0, rank=0):
        for layer in self.blocks:
            x = x + layer(x).hidden
        return self.head(x) + sum(layer.penalty for layer in self.blocks)


@scenario
class CustomAutogradFunction(Case):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(x, weight)
            return x @ weight.t()

        @staticmethod
        def backward(context, gradient):
            x, weight = context.saved_tensors
            return gradient @ weight, gradient.t() @ x

    def build(self):
        self.blocks[1].register_forward_hook(self.mix_in_the_head)

    def mix_in_the_head(self, layer, inputs, output):
        return output + self.Product.apply(output, self.head.weight).sum(1, keepdim=True)

    def forward(self, x, batch=0, rank=0):
        return self.Product.apply(self.features(x), self.head.weight)


@scenario
class ForwardWritesItsWeights(Case):
    def build(self):
        self.blocks[1].register_forward_pre_hook(self.clamp)

    @staticmethod
    def clamp(layer, inputs):
        layer[0].weight.data.clamp_(-0.2, 0.2)


@scenario
class SavedTensorHooksAndCheckpointing(Case):
    def features(self, x, batch=0, rank=0):
        with torch.autograd.graph.save_on_cpu():
            x = self.blocks[0](x)
        return checkpoint(lambda x: self.blocks[2](self.blocks[1](x)), x, use_reentrant=False)


@scenario
class GenerationOfDifferentLengths(Case):
    def val_dataloader(self):
        return DataLoader(range(2), batch_size=None)

    def validation_step(self, batch):
        x = self.data(batch, 0)[0]
        for length in range(2 + 2 * self.global_rank):
            x = self.features(x).tanh()
            if length == 1:
                self.seen.append(x)


# Manual optimization


@scenario
class SeveralBackwardsAStep(Manual):
    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad(set_to_none=batch % 2 == 0)
        self.manual_backward(self.over_ranks(self.loss, batch))
        self.manual_backward(self.over_ranks(self.loss, batch + 50))
        self.clip_gradients(optimizer, 1.0)
        optimizer.step()


@scenario
class ModuleZeroedAfterItsForward(Manual):
    def training_step(self, batch):
        loss = self.over_ranks(self.loss, batch)
        self.zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()


@scenario
class PlainBackwardAndRawOptimizer(Manual):
    def forward(self, x, batch=0, rank=0):
        # The first gradient then arrives inside a nested backward.
        return checkpoint(self.head, self.features(x), use_reentrant=True)

    def training_step(self, batch):
        self.over_ranks(self.loss, batch).backward()
        if batch % 2:
            self.over_ranks(self.loss, batch + 50).backward()
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)
            self.optimizers(use_pl_optimizer=False).step()
            self.zero_grad()


@scenario
class RanksRunDifferentNumbersOfBackwards(Manual):
    def training_step(self, batch):
        def loss(batch, rank):
            return self.loss(batch, rank) if batch < 50 or rank == 1 else None

        for number in (batch, batch + 50):
            if (value := self.over_ranks(loss, number)) is not None:
                self.manual_backward(value)
        self.optimizers().step()
        self.optimizers().zero_grad()


@scenario
class GradientsAssignedByHand(Manual):
    def training_step(self, batch):
        params = list(self.parameters())
        gradients = torch.autograd.grad(self.over_ranks(self.loss, batch), params)
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = gradient
        self.optimizers().step()


@scenario
class StepWithoutASynchronisedBackward(Manual):
    def training_step(self, batch):
        optimizer = self.optimizers()
        self.manual_backward(self.over_ranks(self.loss, batch))
        with optimizer.toggle_model(sync_grad=False):
            self.manual_backward(self.over_ranks(self.loss, batch + 50))
        optimizer.step()
        optimizer.zero_grad()


@scenario
class Adversarial(Manual):
    toggles = True

    def configure_optimizers(self):
        return self.optimizer(self.blocks.parameters()), torch.optim.SGD(self.head.parameters(), 0.05, 0.9)

    def training_step(self, batch):
        for sign, optimizer in zip((1, -0.1), self.optimizers(), strict=True):
            if self.toggles:
                self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(sign * self.over_ranks(self.loss, batch))
            optimizer.step()
            self.untoggle_optimizer(optimizer)


@scenario
class AdversarialWithoutToggling(Adversarial):
    toggles = False


@scenario
class ParametersInTwoOptimizers(Adversarial):
    def configure_optimizers(self):
        return self.optimizer(self.parameters()), torch.optim.SGD(self.blocks[1].parameters(), 0.05, 0.9)


# What hooks and callbacks do to gradients and weights


@scenario
class GradientsReadInHooks(Case):
    def on_after_backward(self):
        self.seen.append(self.head.weight.grad.clone())

    def on_before_optimizer_step(self, optimizer):
        self.seen.append(pl.utilities.grad_norm(self, 2))

    def on_train_batch_end(self, *_):
        self.seen.append(torch.stack([param.grad.abs().max() for param in self.parameters()]))


@scenario
class GradientsReadOnOneRank(Case):
    def on_before_optimizer_step(self, optimizer):
        if self.trainer.is_global_zero:
            assert all(param.grad.isfinite().all() for param in self.parameters())

    @classmethod
    def trainer_settings(cls):
        return {"gradient_clip_val": 0.5}


@scenario
class GradientsChangedInHooks(Case):
    @classmethod
    def trainer_settings(cls):
        return {"gradient_clip_val": 0.5}

    def on_before_optimizer_step(self, optimizer):
        first, second, third = (layer[0] for layer in self.blocks)
        first.weight.grad[3:] = 0
        first.bias.grad = None
        second.weight.grad += 0.01
        second.bias.grad = second.bias.grad * 2
        third.weight.grad.data = third.weight.grad.data.sign() * 0.01
        third.bias.grad.zero_()
        self.head.weight.grad.view(-1).mul_(3)


@scenario
class TensorHooks(Case):
    def on_fit_start(self):
        self.head.weight.register_hook(lambda gradient: gradient * 0.5)


@scenario
class WeightsChangedBetweenSteps(Case):
    def on_train_batch_end(self, outputs, batch, index):
        self.head.weight.data.clamp_(-0.2, 0.2)
        self.blocks[0][0].weight.data = self.blocks[0][0].weight.data * 0.9
        if batch == 2:
            self.load_state_dict({name: value * 0.5 for name, value in self.state_dict().items()})


@scenario
class WholeWeightsLoadedInMidRun(Case):
    def on_train_batch_end(self, outputs, batch, index):
        if batch == 2:
            self.load_state_dict(Case().state_dict())


@scenario
class NormsReadAsNumbers(Case):
    def on_before_optimizer_step(self, optimizer):
        self.seen += [self.head.weight.grad.norm().item(), float(self.head.weight.detach().sum())]


@scenario
class WeightsChangedThroughViews(Case):
    def on_train_start(self):
        self.row = self.blocks[1][0].weight.data[-1]

    def on_train_batch_end(self, outputs, batch, index):
        self.seen.append(self.row.clone())
        self.row += 0.01
        self.head.weight.data[batch % 3].zero_()
        self.blocks[2][2].weight.detach().t()[0] = 0.1
        torch.manual_seed(batch)
        nn.init.normal_(self.blocks[0][0].bias, std=0.1)


@scenario
class WeightsReadBetweenSteps(Case):
    def on_train_batch_end(self, outputs, batch, index):
        readers = [
            lambda: copy.deepcopy(self.head).weight.detach(),
            lambda: self.state_dict()["blocks.1.0.weight"].clone(),
            lambda: nn.utils.parameters_to_vector(self.parameters()).detach(),
        ]
        self.seen.append(readers[batch % 3]())


@scenario
class OneRankReadsWeightsAndThenAllChangeThem(Case):
    @torch.no_grad()
    def on_train_batch_end(self, *_):
        if self.trainer.is_global_zero:
            assert all(param.isfinite().all() for param in self.parameters())
        for layer in self.blocks:
            layer[0].weight.div_(layer[0].weight.norm() / 2)
            layer[2].weight[[0, 1]] = layer[2].weight[[1, 0]]


@scenario
class ViewsOfWeightsKeptFromTheStart(Case):
    def on_train_start(self):
        self.views = list(self.state_dict().values())

    def on_train_batch_end(self, *_):
        self.seen.append([view.clone() for view in self.views])


@scenario
class OptimizerStepHooks(Case):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.register_step_pre_hook(lambda *_: self.seen.append(self.head.weight.detach().clone()))
        optimizer.register_step_post_hook(lambda *_: self.head.weight.data.renorm_(2, 0, 0.5))
        return optimizer


@scenario
class MovingAverage(Case):
    @classmethod
    def trainer_settings(cls):
        return {"callbacks": [pl.callbacks.EMAWeightAveraging(decay=0.7)], "val_check_interval": 2}

    def val_dataloader(self):
        return DataLoader(range(2), batch_size=None)

    def validation_step(self, batch):
        self.seen.append(self.loss(batch, 0))


@scenario
class Finetuning(Case):
    class Thaw(pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.blocks)

        def finetune_function(self, module, epoch, optimizer):
            if epoch:
                self.unfreeze_and_add_param_group(module.blocks[-epoch], optimizer)

    batches = 3

    @classmethod
    def trainer_settings(cls):
        return {"callbacks": [cls.Thaw()], "max_epochs": 3}

    def configure_optimizers(self):
        return self.optimizer(param for param in self.parameters() if param.requires_grad)


@scenario
class LayerAddedInMidRun(Case):
    def on_train_batch_start(self, batch, index):
        if batch == 2:
            torch.manual_seed(5 + self.global_rank)  # rank 0's values must win
            self.blocks.append(block().to(self.device))
            self.trainer.optimizers[0].add_param_group({"params": self.blocks[-1].parameters()})


@scenario
class ForwardKeepsAViewOfItsWeight(Case):
    def build(self):
        self.blocks[1].register_forward_pre_hook(self.keep)

    def keep(self, layer, inputs):
        self.kept = [layer[0].weight.detach()]
