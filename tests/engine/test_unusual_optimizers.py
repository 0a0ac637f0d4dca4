"""Optimizers that cannot be divided step unsharded, and save and resume wherever stock DDP's do."""

import warnings

import bitsandbytes
import pytest
import pytorch_optimizer
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

from tests.optimizer_sweep import catalogue, checking
from tests.support import cases_optimizers, optimizers
from tests.support.optimizers import case_with
from tests.support.ranks import RankError, run_ranks
from tests.support.training import (
    STRATEGIES,
    Case,
    assert_matches_one_process,
    fit,
    make_strategy,
    make_trainer,
)


@pytest.mark.parametrize("stage", [2, 3, "fsdp2"])
def test_a_warning_gives_the_cause_and_the_cost(stage):
    def main():
        warnings.filterwarnings("error", ".*steps unsharded")
        fit(case_with(optimizers.GloballyNormalisedSGD), 2, stage)

    with pytest.raises(RankError, match=r"GloballyNormalisedSGD steps unsharded, since .*MiB"):
        run_ranks(2, main)


@pytest.mark.parametrize("case", [cases_optimizers.ScheduleFree, cases_optimizers.NormOverAllTensors])
def test_a_declaration_does_not_override_what_was_found(case):
    assert_matches_one_process(case, 2, strategy={"optimizer_sharding": "per_tensor"})


def test_an_optimizer_that_couples_tensors_only_later_raises_or_is_kept_whole():
    class Late(case_with(optimizers.CouplesLate)):
        def on_train_batch_start(self, batch, _):
            self.trainer.optimizers[0].param_groups[0]["is_late"] = batch > 3

    with pytest.raises(RankError, match=r"CouplesLate now couples tensors.*optimizer_sharding='none'"):
        run_ranks(2, fit, Late, 2, 2)
    assert_matches_one_process(Late, 2, strategy={"optimizer_sharding": "none"})
    assert_matches_one_process(Late, "fsdp2")


@pytest.mark.parametrize("change", [dict.clear, lambda state: state["exp_avg"].zero_()])
@pytest.mark.parametrize("stage", [1, 3, "fsdp2"])
def test_state_changed_on_one_rank_raises(stage, change):
    class Lone(Case):
        def on_train_batch_end(self, *_):
            for state in self.trainer.optimizers[0].state.values():
                if self.global_rank:
                    change(state)

    with pytest.raises(RankError, match=r"Only some ranks (have changed|are changing)"):
        run_ranks(2, fit, Lone, 2, stage)


@pytest.mark.parametrize("ending", ["step", "save"])
@pytest.mark.parametrize("rank", [0, 1])
def test_one_rank_that_changes_a_whole_tensors_state_raises_whoever_holds_it(rank, ending):
    class Lone(case_with(optimizers.MomentumByNorm)):
        def on_train_batch_end(self, _, batch, __):
            if batch == (1 if ending == "step" else self.batches - 1):
                if self.global_rank == rank:
                    for value in self.trainer.optimizers[0].state.get(self.head.weight, {}).values():
                        value.zero_()
                if ending == "save":
                    self.trainer.save_checkpoint("edited.ckpt")

    with pytest.raises(RankError, match=r"Only some ranks have changed `optimizer\.state`"):
        run_ranks(2, fit, Lone, 2, 2)


def test_whole_state_that_one_rank_changes_brings_a_warning():
    class Lone(Case):
        def on_train_epoch_end(self):
            if self.global_rank:
                self.trainer.optimizers[0].state.pop(self.head.weight)

    def main():
        warnings.filterwarnings("error", ".*differs from rank 0's")
        fit(Lone, 2, 0)

    with pytest.raises(RankError, match="The state of optimizer 0 on rank 1 differs"):
        run_ranks(2, main)


def test_state_that_one_rank_drops_after_the_run_is_not_saved():
    def main():
        (trainer := make_trainer(make_strategy(1))).fit(model := Case(2))
        if trainer.is_global_zero:
            trainer.optimizers[0].state.pop(model.head.weight, None)
        trainer.save_checkpoint("last.ckpt")

    with pytest.raises(RankError, match=r"Only some ranks have changed `optimizer\.state`"):
        run_ranks(2, main)


def test_an_unsharded_step_that_differs_between_ranks_raises_under_fsdp2():
    class Lone(case_with(optimizers.GloballyNormalisedSGD)):
        def on_train_batch_end(self, *_):
            if self.global_rank:
                self.trainer.optimizers[0].state.clear()

    with pytest.raises(RankError, match="different values on different ranks"):
        run_ranks(2, fit, Lone, 2, "fsdp2")


@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_step_that_is_replaced_on_the_object_is_not_trusted(is_replaced):
    def make(params):
        optimizer = torch.optim.SGD(params, lr=0.05, momentum=0.5)
        torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)  # which wraps `step` too
        original = optimizer.step

        def step(closure):
            loss = closure()
            torch.nn.utils.clip_grad_norm_(params, 0.1)
            original()
            return loss

        if is_replaced:
            optimizer.step = step
        return optimizer

    assert checking.outcomes(make, [2]) == {2: "unsharded" if is_replaced else "sharded"}


def test_an_optimizer_that_only_refines_loading_is_sharded():
    assert set(checking.outcomes(pytorch_optimizer.Lion, (2, 3, "fsdp2")).values()) == {"sharded"}


def test_one_whose_loading_needs_all_the_state_is_not():
    class Pooling(optimizers.MomentumByNorm):
        def load_state_dict(self, state_dict):
            super().load_state_dict(state_dict)
            self.param_groups[0]["lr"] /= len(self.state)

    assert checking.outcomes(Pooling, [2]) == {2: "unsharded"}


def test_an_optimizer_that_knows_dtensors_finds_them():
    assert checking.outcomes(catalogue.optimizers()["AdaMuon"], ["fsdp2"]) == {"fsdp2": "sharded"}


def galore(params):
    matrices, rest = ([param for param in params if param.ndim == n] for n in (2, 1))
    low_rank = {"params": matrices, "rank": 2, "update_proj_gap": 50, "scale": 0.5, "projection_type": "std"}
    return pytorch_optimizer.GaLore([low_rank, {"params": rest}], lr=0.01, eps=0.01)


def redundancy_free(params):
    if not torch.distributed.is_initialized():
        return torch.optim.Adam(params, lr=0.02, eps=0.05)
    return ZeroRedundancyOptimizer(params, torch.optim.Adam, lr=0.02, eps=0.05)


@pytest.mark.parametrize("make", [optimizers.TwoBehindOne, galore, redundancy_free, optimizers.Nesterov])
def test_it_trains_saves_and_resumes(make):
    outcomes = checking.outcomes(make, STRATEGIES)
    assert set(outcomes.values()) <= {"sharded", "unsharded"}, outcomes


@pytest.mark.parametrize("stage", [2, "fsdp2"])
def test_an_optimizer_that_writes_through_pointers_trains(stage):
    def make(params):
        return bitsandbytes.optim.AdamW8bit(params, lr=0.02, eps=0.05, min_8bit_size=100)

    assert_matches_one_process(case_with(make), stage, tolerance=2e-3)
