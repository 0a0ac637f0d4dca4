"""Mistakes and signals end a run promptly, and say why."""

import os
import re
import signal
import time
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from lightning_dp.checkpoint.opening import open_checkpoint
from lightning_dp.comm.errors import PeersLostError
from lightning_dp.comm.root_cause import RankStatus, find_root_cause
from lightning_dp.loop import supervision
from tests.support.faults import MOMENTS, die, fit_and_fail, freeze, get_stuck, raise_an_error
from tests.support.ranks import RankError, run_ranks
from tests.support.training import (
    STAGES,
    Case,
    assert_same,
    fit,
    make_strategy,
    make_trainer,
    one_process,
)


@pytest.mark.quick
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


def assert_only_the_last_good_checkpoint_is_left(folder, moment):
    if moment in MOMENTS[:2]:
        assert os.listdir(folder) == []
    else:
        assert os.listdir(folder) == ["good.ckpt"]
        assert open_checkpoint(str(folder / "good.ckpt"), weights_only=True)["global_step"] == 2


# The timeout is longer than the deadline, so these fail if anybody waits for it.
@pytest.mark.parametrize(
    ("moment", "stage", "culprit", "transport"),
    [
        ("setup", 0, 0, "p2p"),
        ("optimizers", "fsdp2", 1, "p2p"),
        ("forward", 3, 2, "shared_memory"),
        ("backward", 2, 0, "native"),
        ("validation", 1, 1, "p2p"),
        ("hook", "fsdp2", 2, "native"),
    ],
)
def test_all_ranks_end_with_the_first_traceback_though_its_process_lives_on(
    tmp_path, moment, stage, culprit, transport
):
    failure = (stage, [culprit], moment, raise_an_error)
    errors = run_ranks(3, fit_and_fail, tmp_path, *failure, transport=transport, timeout=600)
    assert errors.pop(culprit) == "KeyError: 'the first cause'"
    for error in errors:
        assert error.startswith(f"PeersLostError: Rank {culprit} raised KeyError: 'the first cause'")
        assert "in raise_an_error" in error
    assert_only_the_last_good_checkpoint_is_left(tmp_path, moment)


@pytest.mark.parametrize(
    ("moment", "stage", "culprit", "settings"),
    [
        ("loader", 1, 1, {}),
        ("backward", 0, 2, {"transport": "p2p"}),
        ("backward", 2, 1, {"transport": "shared_memory"}),
        ("backward", "fsdp2", 0, {"transport": "native"}),
        ("step", 3, 0, {"offload_optimizer": "nvme", "offload_parameters": "nvme"}),
        ("writing", 2, 1, {}),
    ],
)
def test_all_survivors_name_a_rank_that_was_killed(tmp_path, moment, stage, culprit, settings):
    if "offload_optimizer" in settings:
        settings = {**settings, "offload_dir": tmp_path}
    failure = (stage, [culprit], moment, die)
    errors = run_ranks(3, fit_and_fail, tmp_path, *failure, lost=[culprit], timeout=600, **settings)
    del errors[culprit]
    assert all(error.startswith(f"PeersLostError: Rank {culprit} ended without raising") for error in errors)
    assert_only_the_last_good_checkpoint_is_left(tmp_path, moment)


def test_all_survivors_name_a_rank_0_that_is_suspended(tmp_path):
    _, *errors = run_ranks(3, fit_and_fail, tmp_path, 2, [0], "backward", freeze, lost=[0], timeout=4)
    assert all(error.startswith("PeersLostError: Rank 0 stopped responding") for error in errors)


def test_a_rank_that_is_stuck_in_its_loader_is_named_with_its_stack_and_ends_too(tmp_path):
    for error in run_ranks(3, fit_and_fail, tmp_path, 3, [2], "loader", get_stuck, timeout=4):
        assert re.match(r"(?s)PeersLostError: Rank 2 did not join.*dataloader.py.*in get_stuck", error)


def test_a_rank_that_cannot_be_interrupted_exits(tmp_path, monkeypatch, capfd):
    def fail():
        if dist.get_rank() == 0:
            time.sleep(0.5)
            die()
        while True:
            with suppress(Exception):
                get_stuck()

    monkeypatch.setattr(supervision, "_SECONDS_TO_INTERRUPT", 0.1)
    monkeypatch.setattr(supervision, "_SECONDS_TO_EXIT", 0.1)
    with pytest.raises(RankError, match=r"exit codes \[-9, 1\]"):
        run_ranks(2, fit_and_fail, tmp_path, 0, [0, 1], "setup", fail)
    assert "Rank 1 is stuck, and exits. Rank 0 ended" in capfd.readouterr().err


def test_ranks_that_all_raise_alike_save_and_can_go_on(tmp_path):
    def fail_and_fit():
        error = fit_and_fail(tmp_path, 3, [0, 1], "loader", raise_an_error)
        return error, fit(Case, 2, 3, ckpt_path=tmp_path / "on_exception.ckpt")

    errors, results = zip(*run_ranks(2, fail_and_fit), strict=True)
    assert errors == ("KeyError: 'the first cause'",) * 2
    assert open_checkpoint(str(tmp_path / "on_exception.ckpt"), weights_only=True)["global_step"] == 3
    assert_same(results, results[0])


def test_a_run_after_a_failure_is_refused_at_once(tmp_path):
    def fail_and_fit():
        fit_and_fail(tmp_path, 0, [1], "setup", raise_an_error)
        with pytest.raises(PeersLostError, match=r"start the ranks anew.*Rank 1 raised KeyError"):
            fit(Case, 2, 0)

    run_ranks(2, fail_and_fit)


def test_an_error_after_training_reaches_ranks_that_have_gone_on():
    class FailingLate(Case):
        def on_fit_end(self):
            if self.global_rank == 1:
                raise_an_error()

    def fit_twice():
        with pytest.raises((KeyError, PeersLostError), match="the first cause"):
            for _ in range(2):
                make_trainer(make_strategy(1, timeout=600)).fit(FailingLate(2))

    run_ranks(2, fit_twice)


@pytest.mark.parametrize(
    ("reports", "age", "expected"),
    [
        ({2: ("raised", [1, 5]), 0: ("waiting", [1, 5])}, 1, None),
        ({2: ("raised", [1, 5]), 0: ("busy", [1, 5])}, 6, ("raised", [2])),
        ({2: ("raised", [1, 5]), 0: ("raised", [1, 4]), 1: ("died",)}, 0, ("raised", [2])),
        ({0: ("cut off", [1, 6]), 2: ("died",), 1: ("raised", [1, 6])}, 0, ("died", [2])),
        ({0: ("cut off", [1, 6]), 2: ("cut off", [1, 6])}, 1, None),
        ({0: ("cut off", [1, 6]), 2: ("cut off", [1, 6])}, 4, ("silent", [1])),
        ({0: ("cut off", [1, 6]), 1: ("busy", [1, 6]), 2: ("busy", [1, 5])}, 1, ("stuck", [2])),
        ({0: ("cut off", [1, 6]), 1: ("finished",), 2: ("waiting", [1, 6])}, 1, ("finished", [1])),
        ({0: ("cut off", [1, 6]), 1: ("waiting", [1, 5]), 2: ("cut off", [1, 6])}, 1, ("deadlock", ())),
    ],
)
def test_the_first_cause_is_found(reports, age, expected):
    verdict = find_root_cause({rank: RankStatus(*report) for rank, report in reports.items()}, range(3), age)
    assert (verdict and verdict[:2]) == expected


def test_the_process_that_forked_the_ranks_can_save_their_weights():
    def fit_and_save():
        model, trainer = Case(2), make_trainer(make_strategy(3, start_method="fork"), devices=2)
        trainer.fit(model)
        trainer.save_checkpoint("parent.ckpt")
        return dict(torch.load("parent.ckpt")["state_dict"])

    (saved,) = run_ranks(None, fit_and_save)
    torch.testing.assert_close(saved, one_process(Case, 2)["weights"])
