"""Writes that cannot land raise. Those that do land are in the compatibility table."""

import time
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from lightning_dp.comm.consistency import Consistency
from lightning_dp.comm.errors import RanksDisagreeError
from lightning_dp.engine.zero3.weights import checksum
from tests.support import sequences
from tests.support.cases_writes import OutOfMemoryInBackward, WithBlocks, Wrapped
from tests.support.ranks import RankError, run_ranks
from tests.support.training import (
    STRATEGIES,
    WIDTH,
    Case,
    assert_all_match_one_process,
    assert_matches_one_process,
    fit,
)

SHARDING = (1, 2, 3, "fsdp2")
WRITES = {
    "scale": lambda values: values.mul_(0.5),
    "negate": lambda values: values.neg_(),
    "permute": lambda values: values.copy_(values.flip(0)).add_(0),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("stage", SHARDING)
def test_a_weight_changed_on_one_rank_raises(stage, write):
    class Lone(Case):
        def on_train_batch_end(self, _, batch, __):
            if batch == 3 and self.global_rank == 1:
                WRITES[write](self.blocks[1][0].weight.data[:-1])

    with pytest.raises(RankError, match=r"some ranks.*full_parameters"):
        run_ranks(2, fit, Lone, 2, stage)


@pytest.mark.parametrize("stage", SHARDING)
def test_values_that_differ_between_ranks_raise(stage):
    class Different(Case):
        def on_train_batch_end(self, _, batch, __):
            if batch == 3:
                self.blocks[1][0].weight.data.add_(self.data(0, self.global_rank)[0][0])

    with pytest.raises(RankError, match=r"different (values|ways)"):
        run_ranks(2, fit, Different, 2, stage)


@pytest.mark.parametrize("write", WRITES)
def test_ddp_warns_of_a_weight_changed_on_one_rank(write):
    class Lone(Case):
        def on_train_batch_end(self, _, batch, __):
            if batch == 5 and self.global_rank == 1:
                WRITES[write](self.blocks[1][0].weight.data)

    def main():
        warnings.filterwarnings("error", ".*differs from rank 0's")
        fit(Lone, 2, 0)

    with pytest.raises(RankError, match=r"'blocks\.1\.0\.weight' on rank 1 differs"):
        run_ranks(2, main)


class Echo:
    """Rank 1 of two, of which rank 0 has sent `first`."""

    rank = 1

    def __init__(self, first=None):
        self.first = first

    def share(self, message, source=0):
        self.first = message if self.first is None else self.first
        return message if source else self.first

    def maximum(self, values):
        return values


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("change", [torch.clone, torch.neg, lambda x: x.flip(0), lambda x: x.roll(2048)])
def test_the_digest_of_a_buffer_shows_changed_signs_and_places(dtype, change):
    values, ranks, consistency = (
        torch.randn(4096, dtype=dtype, generator=torch.manual_seed(0)),
        Echo(),
        Consistency(),
    )
    consistency.expect_equal_buffer(values, "they differ")
    consistency.check(ranks)
    consistency.expect_equal_buffer(change(values), "they differ")
    if change is torch.clone:
        consistency.check(ranks)
    else:
        with pytest.raises(RanksDisagreeError, match="they differ"):
            consistency.check(ranks)


def assert_right_or_raises(case, stage, cause):
    try:
        assert_matches_one_process(case, stage)
    except RankError as error:
        assert cause in str(error)


@pytest.mark.parametrize("stage", SHARDING)
def test_copies_that_evade_torch_function_never_see_a_missing_weight(stage):
    class Constructed(Case):
        def on_train_batch_end(self, *_):
            self.seen.append(torch.tensor(self.blocks[2][0].weight))

    class Assigned(Case):
        def on_train_batch_end(self, *_):
            other = torch.zeros(1, device=self.device)
            other.data = self.blocks[2][0].weight
            self.seen.append(other.clone())

    assert_right_or_raises(Constructed, stage, "detach()")
    assert_right_or_raises(Assigned, stage, "`.clone()`" if stage == "fsdp2" else "detach()")


@pytest.mark.parametrize("stage", SHARDING)
def test_a_later_change_to_a_tensor_that_was_assigned_as_data_raises(stage):
    class Sharing(Case):
        def on_train_batch_end(self, _, batch, __):
            if batch == 1:
                self.source = torch.ones(WIDTH + 7, WIDTH, device=self.device) / 10
                self.blocks[1][0].weight.data = self.source
            elif batch == 3:
                self.source.zero_()

    with pytest.raises(RankError, match=r"later change to that tensor.*copy_"):
        run_ranks(2, fit, Sharing, 2, stage)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_gradient_changed_on_one_rank_raises_whatever_the_padding_holds(stage):
    class Lone(Case):
        def on_before_optimizer_step(self, _):
            if self.global_rank == 1:
                self.head.weight.grad.data[:2] = 0.5

    with pytest.raises(RankError, match=r"changed the gradient of 'head\.weight' in different ways"):
        run_ranks(3, fit, Lone, 3, stage)


@pytest.mark.parametrize(
    ("stage", "edit"), [(0, "drop"), (1, "zero"), (1, "scale"), (2, "drop"), (3, "zero"), (3, "scale")]
)
def test_a_gradient_changed_on_one_rank_raises_when_the_layout_changes_before_the_step(stage, edit):
    class Lone(Case):
        def __init__(self, world_size):
            super().__init__(world_size)
            self.blocks[1].requires_grad_(False)

        def on_before_optimizer_step(self, _):
            if self.global_step != 2:
                return
            if self.global_rank == 1 and edit == "scale":
                self.head.weight.grad.mul_(3)
            elif self.global_rank == 1:
                self.head.zero_grad(set_to_none=edit == "drop")
            self.blocks[1].requires_grad_(True)

    with pytest.raises(RankError, match="in different ways" if edit == "scale" else "Only some ranks have"):
        run_ranks(2, fit, Lone, 2, stage)


@pytest.mark.parametrize("stage", [3, "fsdp2"])
def test_a_weight_outside_the_blocks_that_one_ranks_step_changes_raises(stage):
    class Writing(Case):
        def training_step(self, batch):
            if self.global_rank:
                self.head.weight.data[-2:] = 0.25
            return super().training_step(batch)

    with pytest.raises(RankError, match=r"some ranks.*full_parameters"):
        run_ranks(2, fit, Writing, 2, stage)


@pytest.mark.parametrize("change", ["clip", "zero", "drop"])
@pytest.mark.parametrize("stage", [2, 3, "fsdp2"])
def test_gradients_changed_inside_full_parameters_land(stage, change):
    class Changing(Case):
        def on_before_optimizer_step(self, _):
            with self.trainer.strategy.full_parameters() if dist.is_initialized() else nullcontext():
                self.seen.append(self.head.weight.grad.clone())
                if change == "clip":
                    nn.utils.clip_grad_norm_(self.parameters(), 0.1)
                else:
                    self.blocks[1].zero_grad(set_to_none=change == "drop")

    assert_matches_one_process(Changing, stage)


@pytest.mark.parametrize("stage", [1, 3, "fsdp2"])
def test_a_view_that_set_up_cuts_off_brings_a_warning(stage):
    class Keeping(Case):
        def build(self):
            self.kept = self.head.weight.data

    def main(case):
        warnings.filterwarnings("error", ".*keeps a view")
        fit(case, 2, stage)

    run_ranks(2, main, Case)
    with pytest.raises(RankError, match=r"moved 'head\.weight'.*take it again"):
        run_ranks(2, main, Keeping)


def test_a_load_on_one_rank_that_the_others_have_run_past_raises():
    class Loading(Case):
        def on_train_batch_start(self, batch, _):
            if (batch, self.global_rank) == (2, 1):
                self.head.load_state_dict(nn.Linear(WIDTH, 3).state_dict())

    with pytest.raises(RankError, match=r"Only some ranks are changing 'head\.weight'"):
        run_ranks(2, fit, Loading, 2, "fsdp2", strategy={"sharding_strategy": "NO_SHARD"})


def test_a_collective_on_a_gradient_waits_for_a_rank_that_reads_others():
    class Summing(Case):
        def on_before_optimizer_step(self, _):
            if self.global_rank == 0:
                self.seen.extend(param.grad.norm() for param in self.parameters())
                self.seen.clear()
            if dist.is_initialized():
                dist.all_reduce(self.blocks[0][0].weight.grad, dist.ReduceOp.MAX)

    assert_matches_one_process(Summing, 2)


@pytest.mark.parametrize("stage", STRATEGIES)
def test_a_collective_in_a_hook_while_one_rank_runs_out_of_data(stage):
    class Summing(Case):
        def train_dataloader(self):
            return DataLoader(range(2 + 2 * self.global_rank), batch_size=None)

        def on_train_batch_start(self, *_):
            dist.all_reduce(count := torch.ones(()))
            self.seen.append(count.item())

    def main():
        methods = dict(vars(dist.ProcessGroup))
        seen = fit(Summing, 2, stage)["seen"]
        return seen, stage == "fsdp2" or methods == dict(vars(dist.ProcessGroup))

    assert run_ranks(2, main) == [([2.0] * 4, True)] * 2


def test_a_read_on_one_rank_is_served_by_ranks_that_are_about_to_call_torch_distributed():
    class Reading(Case):
        def on_train_batch_end(self, *_):
            if self.global_rank == 0:
                time.sleep(0.02)
                assert self.blocks[1][0].weight.clone().isfinite().all()
            if dist.is_initialized():
                dist.barrier()

    assert_all_match_one_process(Reading, STRATEGIES)


class OneRankRunsOut(Case):
    def train_dataloader(self):
        return DataLoader(range(2 if self.global_rank else self.batches), batch_size=None)

    def loss(self, batch, rank):
        return super().loss(batch, rank) if batch < 2 or rank == 0 else None

    @classmethod
    def trainer_settings(cls):
        return {"max_epochs": 2}


@pytest.mark.parametrize("write", [*WRITES, "freeze"])
@pytest.mark.parametrize("stage", STRATEGIES)
def test_a_write_in_a_step_that_an_idle_rank_skips(stage, write):
    class Writing(OneRankRunsOut):
        def training_step(self, batch):
            weight = self.blocks[1][0].weight
            if (self.current_epoch, batch) == (0, 4):
                weight.requires_grad_(False) if write == "freeze" else WRITES[write](weight.data)
            return super().training_step(batch)

    if stage == "fsdp2" and write != "freeze":
        with pytest.raises(RankError, match=r"Only some ranks are changing 'blocks\.1\.0\.weight'"):
            run_ranks(2, fit, Writing, 2, stage)
    else:
        assert_matches_one_process(Writing, stage)


@pytest.mark.parametrize("stage", STRATEGIES)
def test_a_step_that_an_idle_rank_runs_again_gives_no_gradient(stage):
    class Replayed(OneRankRunsOut):
        def build(self):
            self.own = nn.Linear(WIDTH, WIDTH)

        def features(self, x, batch=0, rank=0):
            return super().features(self.own(x) if rank else x)

        def training_step(self, batch):
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9
            return super().training_step(batch)

    assert_matches_one_process(Replayed, stage)


@pytest.mark.parametrize("stage", STRATEGIES)
def test_a_backward_that_fails_on_one_rank_raises(stage):
    class Lone(OutOfMemoryInBackward):
        def features(self, x, batch=0, rank=0):
            return super().features(x, batch if rank else 0)

    with pytest.raises(RankError, match="Backward raised an exception on some ranks only"):
        run_ranks(2, fit, Lone, 2, stage)


@pytest.mark.parametrize("stage", STRATEGIES)
def test_a_layer_runs_in_fp32_with_autocast_off(stage):
    class Routed(WithBlocks):
        class Block(Wrapped):
            def __init__(self):
                super().__init__()
                self.gate = nn.Linear(WIDTH, WIDTH)

            def forward(self, x):
                with torch.autocast(x.device.type, enabled=False):
                    gate = self.gate(x.float())
                    assert gate.dtype == self.gate.weight.dtype == torch.float32
                return self.inner(x) * gate.softmax(-1) * WIDTH

    assert_matches_one_process(Routed, stage, tolerance=1e-2, trainer={"precision": "bf16-mixed"})


@pytest.mark.parametrize("other", [("all_gather", 8, "float32"), ("all_reduce", 4, "float32")])
def test_ranks_whose_collectives_differ_fail_any_test(other):
    def main():
        sequences.launched["group", 0, 1].append(other if dist.get_rank() else ("all_reduce", 8, "float32"))

    with pytest.raises(AssertionError, match="collective 0 of group"):
        run_ranks(2, main)


@pytest.mark.parametrize("other", ["gradient", "operation"])
def test_different_writes_to_one_fsdp2_weight_do_not_pair_up(other):
    class Parting(Case):
        @torch.no_grad()
        def on_before_optimizer_step(self, _):
            weight = self.head.weight
            if self.global_rank == 0:
                weight.mul_(0.5)
            elif other == "operation":
                weight.add_(0.5)
            else:
                weight.grad = torch.ones(weight.shape, device=self.device)

    with pytest.raises(RankError, match=r"Only some ranks are changing 'head\.weight'"):
        run_ranks(2, fit, Parting, 2, "fsdp2")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_checksum_tells_constant_tensors_apart(dtype):
    for size in (64, 2**16):
        assert len({checksum(torch.full((size,), value, dtype=dtype)) for value in (0, 1, -1, 2, 0.5)}) == 5
