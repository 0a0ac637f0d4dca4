"""Training code that writes, copies or marks weights, gradients and buffers in ways that are easy to miss."""

import io

import safetensors.torch
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn
from torch.optim.swa_utils import get_ema_avg_fn

from tests.support.cases_breadth_layers import Validated
from tests.support.scenarios import Manual
from tests.support.training import WIDTH, Case, block


class RankZeroLoadsAndBroadcasts(Case):
    def on_train_start(self):
        layer = self.blocks[1]
        if self.global_rank == 0:
            layer.load_state_dict({name: torch.full(p.shape, 0.05) for name, p in layer.named_parameters()})
        for param in layer.parameters() if dist.is_initialized() else ():
            dist.broadcast(param.data, 0)


class GradientsAllReducedAgain(Case):
    def on_before_optimizer_step(self, _):
        for param in self.parameters() if dist.is_initialized() else ():
            dist.all_reduce(param.grad)
            param.grad /= self.world_size


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = block()


class WithBlocks(Case):
    def build(self):
        self.blocks = nn.ModuleList(self.Block() for _ in range(3))


class ExpertLoadSummedAfterTheStep(WithBlocks):
    class Block(Wrapped):
        def __init__(self):
            super().__init__()
            self.register_buffer("load", torch.zeros(WIDTH))
            self.register_buffer("balance", torch.zeros(WIDTH))

        def forward(self, x):
            self.load += (x.detach() + self.balance).softmax(1).sum(0)
            return self.inner(x + self.balance)

    def on_train_batch_end(self, *_):
        for layer in self.blocks:
            if dist.is_initialized():
                dist.all_reduce(layer.load)
            layer.balance += 0.05 * (layer.load.mean() - layer.load)
            layer.load.zero_()


class AttributeReadInForward(WithBlocks):
    class Block(Wrapped):
        def __init__(self):
            super().__init__()
            self.inner[2].weight.multiplier = 0.25

        def forward(self, x):
            return self.inner(x) * getattr(self.inner[2].weight, "multiplier", 1.0)

    def on_train_batch_end(self, *_):
        self.blocks[1].inner[2].weight.multiplier += 0.1


class OnSphere(nn.Parameter):
    pass


class ParameterSubclass(WithBlocks):
    class Block(Wrapped):
        def __init__(self):
            super().__init__()
            self.inner[0].weight = OnSphere(self.inner[0].weight.data)

        def forward(self, x):
            return self.inner(x) * (0.5 if isinstance(self.inner[0].weight, OnSphere) else 1)

    def on_train_batch_end(self, *_):
        for param in self.parameters():
            if isinstance(param, OnSphere):
                param.data.copy_(nn.functional.normalize(param.data, dim=1))


class ParameterKeptPerRank(Case):
    """Each rank trains a matrix of its own. One process has them all, and they are left out at the end."""

    def build(self):
        self.own = nn.ParameterList(torch.eye(WIDTH) for _ in range(self.world_size))
        self._ddp_params_and_buffers_to_ignore = [f"own.{rank}" for rank in range(self.world_size)]

    def features(self, x, batch=0, rank=0):
        return super().features(x) @ self.own[0 if dist.is_initialized() else rank]

    def optimizer(self, _):
        rate = 0.05 if dist.is_initialized() else 0.05 * self.world_size  # its gradient is not averaged
        shared = [*self.blocks.parameters(), *self.head.parameters()]
        return torch.optim.SGD([{"params": self.own.parameters(), "lr": rate}, {"params": shared}], lr=0.05)

    def on_train_end(self):
        self.own = None


class FailsInOneBackward:
    def features(self, x, batch=0, rank=0):
        def fail(_):
            raise torch.OutOfMemoryError

        x = x + self.blocks[0](x)
        if batch == 3:
            x.register_hook(fail)
        return x + self.blocks[2](x + self.blocks[1](x))


class OutOfMemoryInBackward(FailsInOneBackward, Case):
    def backward(self, loss):
        try:
            loss.backward()
        except torch.OutOfMemoryError:
            self.zero_grad()


class OutOfMemoryInManualBackward(FailsInOneBackward, Manual):
    def training_step(self, batch):
        optimizer = self.optimizers()
        try:
            self.manual_backward(self.over_ranks(self.loss, batch))
        except torch.OutOfMemoryError:
            optimizer.zero_grad(set_to_none=False)
        if batch % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()


class RowsResetInALateStep(Case):
    def on_train_batch_end(self, _, batch, __):
        if batch == 3:
            self.blocks[1][0].weight.data[-4:] = self.data(70, 0)[0]


class OneLayerSavedInMidRun(Case):
    def on_train_batch_end(self, *_):
        torch.save(self.head.state_dict(), file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        self.seen.append({name: value.untyped_storage().nbytes() for name, value in saved.items()})
        self.seen.append(safetensors.torch.load(safetensors.torch.save(self.state_dict())))


class WeightAssignedToAnotherTensor(Case):
    def on_train_batch_end(self, *_):
        other = torch.zeros(1, device=self.device)
        other.data = self.blocks[1][0].weight.detach().clone()
        self.seen += [other, torch.tensor(self.blocks[2][0].weight.detach())]


class AveragingWithAFrozenStem(Validated):
    batches = 3

    def build(self):
        self.blocks[0].requires_grad_(False)

    @classmethod
    def trainer_settings(cls):
        return {"callbacks": [WeightAveraging(avg_fn=get_ema_avg_fn(0.5))], "max_epochs": 2}


class SliceOfAWeightKeptOnItsBlock(WithBlocks):
    class Block(Wrapped):
        def forward(self, x):
            self.row = self.inner[0].weight.detach()[1]
            return self.inner(x)

    def on_before_optimizer_step(self, _):
        self.seen.append(self.blocks[0].row.clone())


class GradientReadInsideABlock(WithBlocks, Manual):
    class Block(Wrapped):
        def forward(self, x):
            gradient = self.inner[0].weight.grad
            return self.inner(x) * (1 if gradient is None else 1 + gradient.norm())

    def build(self):
        WithBlocks.build(self)
        Manual.build(self)

    def training_step(self, batch):
        self.manual_backward(self.over_ranks(self.loss, batch))
        if batch % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


CASES = [
    RankZeroLoadsAndBroadcasts,
    GradientsAllReducedAgain,
    ExpertLoadSummedAfterTheStep,
    AttributeReadInForward,
    ParameterSubclass,
    ParameterKeptPerRank,
    OutOfMemoryInBackward,
    OutOfMemoryInManualBackward,
    RowsResetInALateStep,
    OneLayerSavedInMidRun,
    WeightAssignedToAnotherTensor,
    AveragingWithAFrozenStem,
    SliceOfAWeightKeptOnItsBlock,
    GradientReadInsideABlock,
]
