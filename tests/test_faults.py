"""Mistakes and signals end a run promptly, and say why."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch import nn

from tests.support.ranks import RankError, run_ranks
from tests.support.training import STAGES, Case, assert_same, fit, one_process


def test_ranks_that_build_different_models_are_told_the_first_difference():
    class Differing(Case):
        def build(self):
            self.extra = nn.Linear(2, 2 + (dist.get_rank() == 2))

    with pytest.raises(RankError, match=r"rank 0 has 'extra.weight'.*\[2, 2\].*rank 2 has .*\[3, 2\]"):
        run_ranks(3, fit, Differing, 3, 2)


def test_ranks_that_build_different_optimizers_are_told():
    class Differing(Case):
        def configure_optimizers(self):
            return self.optimizer(list(self.parameters())[self.global_rank :])

    with pytest.raises(
        RankError, match=r"different parameters or optimizers.*'blocks.0.0.weight' in group 0"
    ):
        run_ranks(2, fit, Differing, 2, 1)


def test_a_lazy_module_is_refused():
    class Lazy(Case):
        def build(self):
            self.head = nn.LazyLinear(3)

    with pytest.raises(RankError, match=r"'head.weight' belongs to a lazy module"):
        run_ranks(2, fit, Lazy, 2, 0)


@pytest.mark.parametrize("stage", STAGES)
def test_an_exception_on_one_rank_ends_all(stage):
    class Failing(Case):
        def on_after_backward(self):
            if (self.global_step, self.global_rank) == (2, 1):
                raise KeyError("the first cause")

    trainer = {"callbacks": [OnExceptionCheckpoint(".")], "enable_checkpointing": True}
    with pytest.raises(RankError, match=r"(?s)rank 0: .*rank 1: .*the first cause"):
        run_ranks(2, fit, Failing, 2, stage, trainer=trainer, deadline=30)


@pytest.mark.parametrize("stage", STAGES)
def test_sigterm_on_one_rank_stops_all_at_a_step_boundary_with_a_good_checkpoint(tmp_path, stage):
    class Terminated(Case):
        batches = 10

        def on_train_batch_start(self, batch, index):
            if (batch, self.global_rank) == (2, 1):
                os.kill(os.getpid(), signal.SIGTERM)

    trainer = {"accumulate_grad_batches": 2}
    saving = {**trainer, "callbacks": [OnExceptionCheckpoint(tmp_path)], "enable_checkpointing": True}
    with pytest.raises(RankError, match=r"(?s)rank 0: .*SIGTERMException.*rank 1: .*SIGTERMException"):
        run_ranks(2, fit, Terminated, 2, stage, trainer=saving)
    saved = {"weights": dict(torch.load(tmp_path / "on_exception.ckpt")["state_dict"]), "seen": []}
    assert_same([saved], one_process(Case, 2, trainer={**trainer, "max_steps": 2}))


def test_sigterm_stops_one_device():
    class Terminated(Case):
        def on_train_batch_start(self, batch, index):
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(RankError, match="SIGTERMException"):
        run_ranks(1, fit, Terminated, 1, 2)


def test_the_loop_makes_no_collective_of_its_own_on_the_users_group():
    class Watching(Case):
        def on_train_batch_end(self, *_):
            self.seen.append(dist.group.WORLD._get_sequence_number_for_group())

    assert len(set(run_ranks(2, fit, Watching, 2, 2)[0]["seen"])) == 1
