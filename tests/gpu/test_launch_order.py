"""Reductions keep one order with the collectives of SyncBatchNorm and of users, whatever each graph is."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_dp.comm.control import ControlPlane, Op
from lightning_dp.comm.errors import RanksDisagreeError
from lightning_dp.comm.topology import open_group
from lightning_dp.engine.reducer import LaunchOrder
from tests.gpu.support import PLAIN, TOLERANCE, assert_match_one_process, on_each
from tests.support.ranks import run_ranks
from tests.support.training import WIDTH, Case, assert_same, fit

pytestmark = pytest.mark.gpu


class TalksInBackward(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        if dist.is_initialized():
            dist.all_reduce(torch.ones(1, device=gradient.device))
        return gradient


class SkipsTheLastBlock(Case):
    """So one rank's first buckets are ready before the collective, and the other's only at the end."""

    first_batch = 0

    def features(self, x, batch=0, rank=0):
        x = self.middle(x + self.blocks[0](x))
        x = x + self.blocks[1](x)
        return x if rank and batch >= self.first_batch else x + self.blocks[2](x)

    middle = TalksInBackward.apply


def test_a_collective_of_the_users_in_backward():
    assert_match_one_process(SkipsTheLastBlock, {name: PLAIN[name] for name in ("ddp", "zero1")})


def test_stage_2_learns_of_such_a_collective_in_its_first_backward():
    class Later(SkipsTheLastBlock):
        first_batch = 1

    assert_match_one_process(Later, {"zero2": PLAIN["zero2"]})


def test_reductions_on_different_sides_of_such_a_collective_are_refused_after_the_backward():
    def reduce_in_another_place():
        control = ControlPlane(open_group("control", None), dist.group.WORLD)
        order = LaunchOrder(control, holds_at_first=False)
        order.begin_pass()
        for turn in range(2):
            if turn == control.rank:
                order.note_launch()
            else:
                dist.all_reduce(torch.ones(1, device="cuda"))
        with pytest.raises(RanksDisagreeError, match="NCCL got the reductions in different places"):
            order.require_agreement(*control.maximum(order.summary()))

    run_ranks(2, reduce_in_another_place)


def test_a_gather_for_a_rank_that_has_launched_more_than_the_others_is_refused():
    def cross():
        control = ControlPlane(open_group("control", None), dist.group.WORLD)
        control.register(Op.GATHER_WEIGHTS, pytest.fail)
        control.count_launches = lambda: control.rank  # as if rank 1 had launched a collective
        with pytest.raises(RanksDisagreeError, match=r"Ranks \[1\] have launched a collective of your own"):
            control.negotiate(Op.GATHER_WEIGHTS if control.rank == 0 else Op.BARRIER)

    run_ranks(2, cross)


class Normalised(SkipsTheLastBlock):
    def build(self):
        self.norm = nn.SyncBatchNorm(WIDTH)

    def middle(self, x):
        return self.norm(x)


def test_sync_batchnorm():
    outcomes = on_each(2, PLAIN, lambda stage, _: fit(Normalised, 2, stage))
    for results in outcomes.values():
        assert_same(results, outcomes["ddp"][0], TOLERANCE)


def test_reductions_still_overlap_a_backward_with_sync_batchnorm():
    class Counting(Normalised):
        first_batch = 99

        def on_before_backward(self, loss):
            self.before = self.trainer.strategy.traffic.collectives

        def on_train_start(self):
            traffic = self.trainer.strategy.traffic
            self.blocks[0][2].bias.register_hook(
                lambda _: self.seen.append(traffic.collectives - self.before)
            )

    variants = {name: PLAIN[name] for name in ("ddp", "zero2")}
    for results in on_each(2, variants, lambda stage, _: fit(Counting, 2, stage)).values():
        assert results[0]["seen"][-1] >= 4
