import pytest
import torch
from torch import nn

from tests.support.ranks import RankError, run_ranks
from tests.support.training import STAGES, WIDTH, Case, assert_same, fit, one_process


class Normalised(Case):
    def build(self):
        self.blocks[0].insert(1, nn.BatchNorm1d(WIDTH + 7))
        self.blocks[1].insert(1, nn.BatchNorm1d(WIDTH + 7, momentum=None, affine=False))


class OneLargeBatch(Normalised):
    def training_step(self, batch):
        x, y = map(torch.cat, zip(*(self.data(batch, rank) for rank in range(self.world_size)), strict=True))
        return nn.functional.mse_loss(self(x), y)


@pytest.mark.parametrize("recompute", [None, ["Sequential"]])
@pytest.mark.parametrize("stage", STAGES)
def test_sync_batchnorm_equals_one_large_batch(stage, recompute):
    strategy = {"activation_checkpointing_policy": recompute}
    results = run_ranks(3, fit, Normalised, 3, stage, strategy, {"sync_batchnorm": True})
    assert_same(results, one_process(OneLargeBatch, 3))


class RunTwice(Normalised):
    def loss(self, batch, rank):
        return super().loss(batch, rank) + super().loss(batch + 50, rank)

    def training_step(self, batch):
        self.seen.append(self.blocks[0][1].running_mean.clone())
        return super().training_step(batch)


@pytest.mark.parametrize("stage", STAGES)
def test_buffers_follow_rank_zero_before_every_forward(stage):
    first, second = run_ranks(2, fit, RunTwice, 2, stage)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    local = run_ranks(2, fit, RunTwice, 2, stage, {"broadcast_buffers": False})
    torch.testing.assert_close(local[0], first, rtol=0, atol=0)
    assert not torch.allclose(local[1]["seen"][-1], first["seen"][-1])


def test_only_caches_may_differ_in_size_between_ranks():
    class Growing(Case):
        persistent = False

        def build(self):
            self.register_buffer("table", torch.zeros(1), persistent=self.persistent)

        def on_train_batch_start(self, batch, index):
            self.table = torch.zeros(2 + self.global_rank)

    run_ranks(2, fit, Growing, 2, 2)
    Growing.persistent = True
    with pytest.raises(RankError, match=r"different buffers.*'table'"):
        run_ranks(2, fit, Growing, 2, 2)
