"""Stage 3: small blocks share their collectives, and nothing else."""

import pytest
import torch

from lightning_dp.engine.layout import BucketKey, Split, TensorSpec, plan_buckets
from tests.support.ranks import RankError, run_ranks
from tests.support.training import Case, assert_same, fit, one_process

SHARED = {"bucket_cap_mb": 25, "persistence_threshold": 0}


def units_planned(kibibytes, cap_bytes=25 * 2**20, frozen=()):
    specs = [
        TensorSpec(at, size * 256, BucketKey(torch.float32, Split.EVEN, unit=at, trainable=at not in frozen))
        for at, size in enumerate(kibibytes)
    ]
    return sorted(sorted(t.index for t in plan.tensors) for plan in plan_buckets(specs, 2, cap_bytes))


def test_only_small_neighbours_of_one_kind_share_a_bucket():
    assert units_planned([128] * 10) == [list(range(8)), [8, 9]]
    assert units_planned([1, 1, 129, 129, 1, 1]) == [[0, 1], [2], [3], [4, 5]]
    assert units_planned([1, 1, 1], cap_bytes=2048) == [[0, 1], [2]]
    assert units_planned([1, 1, 1, 1], frozen=[1]) == [[0], [1], [2, 3]]


def test_a_step_gathers_and_reduces_them_once():
    class Counting(Case):
        def on_train_batch_end(self, *_):
            self.counts = [*getattr(self, "counts", []), self.trainer.strategy.traffic.collectives]
            self.seen = self.counts[-1] - self.counts[-2:][0]

    assert [result["seen"] for result in run_ranks(2, fit, Counting, 2, 3, SHARED)] == [2, 2]


class Experts(Case):
    """Each rank runs a block of its own, which clamps its weights first."""

    def build(self):
        for expert in self.blocks:
            expert.register_forward_pre_hook(self.clamp)

    @staticmethod
    def clamp(expert, _):
        expert[0].weight.data.clamp_(-0.1, 0.1)

    def features(self, x, batch=0, rank=0):
        return self.blocks[(batch + rank) % 3](x)

    def on_before_optimizer_step(self, _):
        self.seen.append([expert[0].weight.detach().abs().sum() for expert in self.blocks])


@pytest.mark.parametrize("offload", [None, "cpu"])
def test_ranks_may_write_to_different_blocks_of_a_bucket(offload):
    results = run_ranks(2, fit, Experts, 2, 3, {**SHARED, "offload_parameters": offload})
    assert_same(results, one_process(Experts, 2))


def test_a_write_on_one_rank_names_its_block():
    class Lonely(Case):
        def on_train_batch_end(self, *_):
            self.head.weight.data.mul_(0.5)
            if self.global_rank == 0:
                self.blocks[1][0].weight.data.mul_(2)

    with pytest.raises(RankError, match=r"'blocks\.1\..*' were changed on some ranks only"):
        run_ranks(2, fit, Lonely, 2, 3, SHARED)
