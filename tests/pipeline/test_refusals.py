"""What a pipeline cannot do rightly is refused by the first step, with the cause."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.pipeline.support import WIDTH, Block, Tokens, fit, pipeline
from tests.support.ranks import RankError, run_ranks
from tests.support.training import make_trainer


def with_forward(forward):
    return type(forward.__name__, (Tokens,), {"forward": forward})


@with_forward
def skip_connection(self, tokens):
    x = self.embed(tokens)
    first = x = self.blocks[0](x)
    x = self.blocks[2](self.blocks[1](x))
    return self.head(self.blocks[3](x + first))


@with_forward
def reads_the_embedding(self, tokens):
    embedded = self.embed(tokens)
    return self.head(nn.Sequential(*self.blocks)(embedded) + embedded)


@with_forward
def reentrant(self, tokens):
    x = self.embed(tokens)
    for block in self.blocks:
        x = checkpoint(block, x, use_reentrant=True)
    return self.head(x)


@with_forward
def reversed_blocks(self, tokens):
    return self.head(nn.Sequential(*reversed(self.blocks))(self.embed(tokens)))


@with_forward
def noise_after_dropout(self, tokens):
    x = nn.functional.dropout(self.embed(tokens), 0.5)
    noise = torch.randn(WIDTH)
    return self.head(nn.Sequential(*self.blocks)(x + noise) - noise)


class Penalised(Block):
    penalty = 0

    def forward(self, x):
        self.penalty = x.square().mean()
        return Block.forward(self, x)


class AuxiliaryLoss(Tokens):
    def build(self):
        super().build()
        self.blocks = nn.ModuleList(Penalised() for _ in range(4))

    def loss(self, tokens):
        return super().loss(tokens) + sum(block.penalty for block in self.blocks)


class Hooked(Tokens):
    def loss(self, tokens):
        found = []
        with self.blocks[0].up.register_forward_hook(lambda *call: found.append(call[-1].mean())):
            return super().loss(tokens) + sum(found)


class Decayed(Tokens):
    def loss(self, tokens):
        return super().loss(tokens) + sum(param.square().sum() for param in self.parameters())


class Recurrent(Tokens):
    def build(self):
        super().build()
        self.memory = 0.0

    def forward(self, tokens):
        x = nn.Sequential(*self.blocks)(self.embed(tokens) + self.memory)
        self.memory = x.detach().mean()
        return self.head(x)


class RecurrentBuffer(Recurrent):
    def build(self):
        Tokens.build(self)
        self.register_buffer("memory", torch.zeros(()))


class NormalisedStem(Tokens):
    def build(self):
        super().build()
        self.embed = nn.Sequential(
            self.embed, nn.Flatten(0, 1), nn.BatchNorm1d(WIDTH), nn.Unflatten(0, (2, -1))
        )


class DrawsAtBothEnds(Tokens):
    def build(self):
        super().build()
        self.generator = torch.Generator()

    def forward(self, tokens):
        return torch.rand((), generator=self.generator) * super().forward(tokens) + torch.rand(
            (), generator=self.generator
        )


class Annealed(Tokens):
    scale = 1.0

    def loss(self, tokens):
        return super().loss(tokens) * self.scale

    def on_train_batch_end(self, *_):
        self.scale *= 0.9


class Gathering(Tokens):
    def loss(self, tokens):
        return self.all_gather(super().loss(tokens), sync_grads=True).mean()


class DividedByGlobalRank(Tokens):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.arange(8) + 8 * self.global_rank, batch_size=None)

    def training_step(self, batch):
        return super().training_step(int(batch))


class Manual(Tokens):
    def build(self):
        super().build()
        self.automatic_optimization = False

    @classmethod
    def trainer_settings(cls):
        return {}


class LineSearch(Tokens):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


@pytest.mark.parametrize(
    ("case", "settings", "cause"),
    [
        (skip_connection, {}, r"'blocks.3' .*needs the output of 'blocks.0'"),
        (reads_the_embedding, {}, "the result of the step needs 'embed.weight'"),
        (reentrant, {}, "use_reentrant=False"),
        (reversed_blocks, {}, "called 'blocks.3' when 'blocks.0' was due"),
        (noise_after_dropout, {}, "draws random numbers after a dropout"),
        (AuxiliaryLoss, {}, "the result of the step needs 'embed.weight'"),
        (AuxiliaryLoss, {"schedule": "interleaved"}, "the result of the step needs"),
        (Hooked, {}, "the result of the step needs"),
        (Decayed, {}, "the result of the step needs 'embed.weight'"),
        (Recurrent, {}, r"reads `self.memory` before the last stage"),
        (RecurrentBuffer, {}, r"reads `self.memory` before the last stage"),
        (NormalisedStem, {"schedule": "interleaved"}, "Both stages of a rank run the code that changes"),
        (DrawsAtBothEnds, {}, "draw different numbers from `generator`"),
        (Annealed, {}, "`on_train_batch_end` changes `self.scale`"),
        (Gathering, {}, "The step communicates with all ranks"),
        (DividedByGlobalRank, {}, "have read different batches"),
        (Manual, {}, "does not support manual optimization"),
        (LineSearch, {}, "LBFGS cannot step each pipeline stage on its own"),
        (Tokens, {"split_points": ["blocks.9"]}, "'blocks.9', which is not a block"),
        (Tokens, {"split_points": ["blocks.1", "blocks.2"]}, "each of the 1 stages after the first"),
        (Tokens, {"auto_wrap_policy": {"Embedding"}}, "too few for 2 stages"),
    ],
)
def test_it_is_refused_before_any_update(case, settings, cause):
    class NeverSteps(case):
        def on_before_optimizer_step(self, optimizer):
            raise AssertionError("the weights were about to change")

    with pytest.raises(RankError, match=cause) as raised:
        run_ranks(2, fit, NeverSteps, 1, settings, deadline=30)
    assert "about to change" not in str(raised.value)


def test_a_loss_that_a_block_starts_to_keep_later_is_refused_then():
    class Late(Tokens):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 4:
                self.blocks[0].forward = Penalised.forward.__get__(self.blocks[0])

    with pytest.raises(RankError, match=r"'blocks.0' has started to keep `penalty`"):
        run_ranks(2, fit, Late, 1, {})


def test_the_ranks_must_divide():
    with pytest.raises(ValueError, match="must divide the number of ranks, 3"):
        make_trainer(pipeline(), devices=3)
