"""Replicas that die, freeze, lag and come back, as real processes."""

import os
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_dp.replicas.elastic.merge import Merge
from lightning_dp.replicas.elastic.team import Team
from tests.support import diloco
from tests.support.diloco import Local, assert_close, assert_equal, variant
from tests.support.elastic import (
    Scripted,
    after,
    assert_agree,
    die,
    fit,
    freeze,
    host_store,
    job_of,
    wait_until,
)

QUICK = {"min_replicas": 2, "heartbeat_timeout": 4}


def scripted(script, **attributes):
    return variant(Scripted, script=script, **attributes)


def without_replica(lost, from_batch):
    """The weights of plain DiLoCo in which one of three replicas stops learning."""
    case = variant(Local, batches=12, skipped=[(batch, lost) for batch in range(from_batch, 12)])
    return diloco.render(case, [[name for name, _ in case().named_parameters()]], 3, outer_momentum=0.9)


def in_the_exchange(fail):
    """After this replica's part of the sum has reached the others."""

    def arm():
        send = Team.send

        def send_and_fail(self, tensors, *args):
            transfer = send(self, tensors, *args)
            if tensors[0].is_floating_point():
                transfer.wait()
                fail()
            return transfer

        Team.send = send_and_fail

    return arm


def with_the_result_in_hand():
    run = Merge.run
    Merge.run = lambda *args: (run(*args), die())


@pytest.mark.parametrize(
    "fault",
    [die, in_the_exchange(die), in_the_exchange(freeze), with_the_result_in_hand],
    ids=[
        "killed in mid-round",
        "killed in mid-exchange",
        "frozen in mid-exchange",
        "killed before the commit",
    ],
)
def test_survivors_lose_no_work(tmp_path, fault):
    with job_of(tmp_path, 3) as job:
        job.start(range(3), fit, scripted({(1, 6): fault}), QUICK)
        results = job.results([0, 2])
    assert_agree(results)
    assert_close(results[0]["weights"], without_replica(1, 4))
    assert all(result["steps"] == list(range(12)) for result in results)
    assert results[0]["replicas"][3::4] == [3, 2, 2]


def test_another_replica_writes_checkpoints_and_logs_when_the_first_is_lost(tmp_path):
    def die_after_telling_of_the_save():
        keeper = Scripted.keeper()
        wait_until(lambda: "step=4" in str(keeper.roll.notes_of(keeper.record.run)))
        die()

    def train():
        saver = ModelCheckpoint(every_n_train_steps=4, save_last=True)
        settings = {
            "callbacks": [saver],
            "enable_checkpointing": True,
            "logger": CSVLogger("logs", version=0),
        }
        settings["logger"]._flush_logs_every_n_steps = 1
        return fit(scripted({(0, 6): die_after_telling_of_the_save}), QUICK, **settings)

    with job_of(tmp_path, 3) as job:
        job.start(range(3), train)
        results = job.results([1, 2])
    assert_agree(results)
    assert_close(results[0]["weights"], without_replica(0, 4))
    assert sorted(result["writes"] for result in results) == [False, True]
    folder = tmp_path / "logs/lightning_logs/version_0"
    assert sorted(os.listdir(folder / "checkpoints")) == ["epoch=0-step=12.ckpt", "last.ckpt"]
    for result in results:
        assert_equal(torch.load(tmp_path / result["best"])["state_dict"], result["weights"])
    assert [len(path.read_text().splitlines()) for path in sorted(folder.glob("metrics*"))] == [3, 2]


class Scheduled(Scripted):
    """Notes its optimizer's count of steps, its rate and its batch at each step."""

    batches = 6

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        super().on_train_batch_end()
        optimizer = self.trainer.optimizers[0]
        count = max(int(state["step"]) for state in optimizer.state.values() if state)
        self.seen.append((count, optimizer.param_groups[0]["lr"], self.current_epoch, batch))


class Untrained(Scheduled):
    def build(self):
        torch.nn.init.constant_(self.head.weight, 100.0)


@pytest.mark.parametrize("size", [1, 2])
def test_a_restarted_replica_takes_up_the_run_where_it_is(tmp_path, size):
    """The first, and with too few left, so that the run waits for it."""
    strategy = {**QUICK, "replica_size": size, "stage": 2 * (size - 1), "heartbeat_timeout": 20}
    first, second = range(size), range(size, 2 * size)
    with job_of(tmp_path, 2 * size) as job:
        job.start(range(2 * size), fit, variant(Scheduled, script={(0, 6): die}), strategy, max_epochs=3)
        for rank in first:
            job.await_exit(rank)
        job.start(first, fit, Untrained, strategy, max_epochs=3)
        results = job.results([*first, *second])
    assert_agree(results)
    joiner, survivor = results[0], results[size]
    assert survivor["steps"] == list(range(18)) and joiner["steps"] == list(range(8, 18))
    assert joiner["seen"] == survivor["seen"][8:]
    assert survivor["writes"] and not joiner["writes"]
    assert joiner["weights"]["head.weight"].abs().max() < 2


def test_a_frozen_replica_is_dropped_and_joins_again_when_it_thaws(tmp_path):
    def wait_for_the_thawed_one():
        wait_until(lambda: Scripted.keeper().roll.beats and len(Scripted.keeper().roll.living()) == 3)
        wait_until(lambda: any(beat.ask for beat in Scripted.keeper().roll.living().values()))

    script = {(2, 5): freeze, (0, 9): wait_for_the_thawed_one}
    with job_of(tmp_path, 3) as job:
        job.start(range(3), fit, scripted(script, batches=16), QUICK)
        job.await_file("1.at9")
        job.send(2, signal.SIGCONT)
        results = job.results(range(3))
    assert_agree(results)
    assert results[0]["replicas"][3::4] == [3, 2, 3, 3]
    assert results[2]["steps"][-4:] == [12, 13, 14, 15] and results[2]["global_step"] == 16


class Sloped(Scripted):
    """Each step of replica n moves one weight by 10ⁿ."""

    def build(self):
        self.position = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def training_step(self, batch):
        return -self.position * 10**self.global_rank

    def configure_optimizers(self):
        return torch.optim.SGD([self.position], lr=1)


def test_a_late_replicas_work_counts_in_the_next_round(tmp_path):
    def wait_for_it_to_catch_up():
        wait_until(Path("2.at7").exists)

    script = {(2, 2): after("0.at4"), (0, 4): wait_for_it_to_catch_up}
    strategy = {"min_replicas": 2, "grace_period": 3, "outer_lr": 1, "outer_momentum": 0}
    with job_of(tmp_path, 3) as job:
        job.start(
            range(3), fit, variant(Sloped, script={**script, (1, 4): script[0, 4]}, batches=8), strategy
        )
        results = job.results(range(3))
    assert_agree(results)
    assert results[2]["steps"] == [0, 1, 2, 4, 5, 6, 7]
    first, second = (4 + 40) / 2, (4 * 4 + 4 * 40 + 4 * 400 + 3 * 300) / 15
    assert results[0]["weights"]["position"].item() == pytest.approx(first + second)


def test_below_the_minimum_it_saves_and_stops_and_the_checkpoint_resumes(tmp_path):
    strategy = {**QUICK, "heartbeat_timeout": 2}
    with job_of(tmp_path, 2) as job:
        job.start(range(2), fit, scripted({(0, 6): die}), strategy)
        outcome = job.outcome(1)
        assert outcome["error"] == "PeersLostError", outcome
        assert "only 1 of 2 replicas is left, fewer than `min_replicas=2`" in outcome["text"]
        assert "Step 8 is saved as" in outcome["text"] and "hpc_ckpt_1.ckpt" in outcome["text"]
        job.start(range(2), fit, Scripted, {"min_replicas": 2}, ckpt_path="hpc_ckpt_1.ckpt")
        results = job.results(range(2))
    assert_agree(results)
    assert results[0]["steps"] == [8, 9, 10, 11]


def test_without_the_store_every_replica_saves_and_stops(tmp_path):
    with job_of(tmp_path, 2) as job:
        host_store(job)
        job.start(range(2), fit, scripted({(0, 5): after("lost")}), {**QUICK, "heartbeat_timeout": 2})
        job.await_file("0.at5")
        job.await_file("1.at5")
        job.send("store", signal.SIGSTOP)  # as in a partition, nothing answers and nothing is refused
        (tmp_path / "lost").touch()
        outcomes = [job.outcome(rank) for rank in range(2)]
    for rank, outcome in enumerate(outcomes):
        assert "the store has been unreachable" in outcome["text"], outcome
        assert torch.load(tmp_path / f"replica_{rank}_step_8.ckpt")["global_step"] == 8


def test_sigterm_to_one_replica_ends_only_that_one_and_to_all_saves_once(tmp_path):
    terminate = partial(signal.raise_signal, signal.SIGTERM)
    script = {(2, 1): terminate, (0, 8): after("2.result"), (0, 9): terminate, (1, 9): terminate}
    script[1, 8] = script[0, 8]
    with job_of(tmp_path, 3) as job:
        job.start(range(3), fit, scripted(script), {"min_replicas": 2})
        outcomes = [job.outcome(rank) for rank in range(3)]
    assert [(o["error"], o["code"]) for o in outcomes] == [
        ("SIGTERMException", code) for code in (None, None, 143)
    ]
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["hpc_ckpt_1.ckpt"]
    assert torch.load(tmp_path / "hpc_ckpt_1.ckpt")["global_step"] in (9, 10)


def test_under_the_launcher_it_tells_the_outcome_and_a_latecomer_exits(tmp_path):
    def fit_twice():
        return [fit(Scripted, {"min_replicas": 2}) for _ in range(2)][1]

    with job_of(tmp_path, 2, LIGHTNING_DP_INCARNATION="one") as job:
        store = host_store(job)
        job.start(range(2), fit_twice)
        assert_agree(job.results(range(2)))
        assert store().get("lightning_dp/outcome") == b"finished"
        job.start([0], fit_twice)
        outcome = job.outcome(0)
    assert (outcome["error"], outcome["code"]) == ("SystemExit", 0)


def test_a_joiner_with_other_settings_is_refused_and_the_run_goes_on(tmp_path):
    def wait_for_the_joiner():
        wait_until(lambda: any(beat.ask for beat in Scripted.keeper().roll.living().values()))

    strategy = {"min_replicas": 1, "heartbeat_timeout": 1}
    with job_of(tmp_path, 2) as job:
        job.start([0], fit, scripted({(0, 2): wait_for_the_joiner}), strategy)
        job.await_file("0.at1")
        job.start([1], fit, Scripted, {**strategy, "outer_lr": 0.5})
        assert "replica 0 has outer_lr=0.7, replica 1 has outer_lr=0.5" in job.outcome(1)["text"]
        assert job.results([0])[0]["steps"] == list(range(12))
