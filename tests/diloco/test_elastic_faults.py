"""Replicas that die, freeze, lag and come back, as real processes."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from lightning_dp.diloco.elastic.membership import LivenessProbe, slot_of
from lightning_dp.diloco.elastic.merge import Merge, MergeGroup
from lightning_dp.diloco.elastic.store import FolderStore
from tests.support import diloco
from tests.support.diloco import Local, assert_close, assert_equal, variant
from tests.support.elastic import (
    PATIENT,
    Scripted,
    after,
    assert_agree,
    die,
    fit,
    freeze,
    host_store,
    job_of,
    wait_for_a_joiner,
    wait_until,
)
from tests.support.ranks import run_ranks

QUICK = {"min_replicas": 2, "heartbeat_timeout": 6}


def scripted(script, **attributes):
    return variant(Scripted, script=script, **attributes)


def without_replica(lost, from_batch):
    """The weights of plain DiLoCo in which one of three replicas stops learning."""
    case = variant(Local, batches=12, skipped=[(batch, lost) for batch in range(from_batch, 12)])
    return diloco.render(case, [[name for name, _ in case().named_parameters()]], 3, outer_momentum=0.9)


def in_the_exchange(fail):
    """After this replica's part of the sum has reached the others."""

    def arm():
        send = MergeGroup.send

        def send_and_fail(self, tensors, *args):
            transfer = send(self, tensors, *args)
            if tensors[0].is_floating_point():
                transfer.wait()
                fail()
            return transfer

        MergeGroup.send = send_and_fail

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
    def train():
        saver = ModelCheckpoint(every_n_train_steps=3, save_last=True)
        settings = {
            "callbacks": [saver],
            "enable_checkpointing": True,
            "logger": CSVLogger("logs", version=0),
        }
        settings["logger"]._flush_logs_every_n_steps = 1
        return fit(scripted({(0, 5): die}), QUICK, **settings)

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
    script = {(2, 5): freeze, (0, 9): wait_for_a_joiner}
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
    def miss_the_round():
        wait_until(lambda: Scripted.coordinator().member.state.rounds)

    def wait_for_it_to_catch_up():
        wait_until(Path("2.at7").exists)

    script = {(2, 2): miss_the_round, (0, 4): wait_for_it_to_catch_up}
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
    strategy = {"min_replicas": 1, "heartbeat_timeout": 1}
    with job_of(tmp_path, 2) as job:
        job.start([0], fit, scripted({(0, 2): wait_for_a_joiner}), strategy)
        job.await_file("0.at1")
        job.start([1], fit, Scripted, {**strategy, "outer_lr": 0.5})
        assert "replica 0 has outer_lr=0.7, replica 1 has outer_lr=0.5" in job.outcome(1)["text"]
        assert job.results([0])[0]["steps"] == list(range(12))


def test_a_replica_that_only_reaches_the_store_is_dropped_and_joins_when_the_network_heals(tmp_path):
    """The first replica, so that it is not merely the newest that goes."""

    def cut_links(rank):
        send, knock = MergeGroup.send, LivenessProbe._try

        def is_cut(token):
            return (rank == 0) != (slot_of(token) == 0) and not Path("1.at9").exists()

        def send_unless_cut(team, tensors, peer, tag):
            if is_cut(team.members[peer]):
                raise RuntimeError("no route")
            return send(team, tensors, peer, tag)

        MergeGroup.send = send_unless_cut
        LivenessProbe._try = lambda liveness_probe, other: (
            TimeoutError() if is_cut(other.token) else knock(liveness_probe, other)
        )

    script = {(rank, 5): partial(cut_links, rank) for rank in range(3)} | {(1, 10): wait_for_a_joiner}
    with job_of(tmp_path, 3) as job:
        job.start(range(3), fit, scripted(script, batches=16), {"min_replicas": 2})
        results = job.results(range(3))
    assert_agree(results)
    assert results[1]["replicas"][3::4] == [3, 2, 3, 3] and results[1]["writes"]


def test_a_brief_loss_of_the_store_costs_nothing(tmp_path):
    with job_of(tmp_path, 3) as job:
        host_store(job)
        job.start(range(3), fit, scripted({(0, 5): after("lost")}), QUICK)
        for rank in range(3):
            job.await_file(f"{rank}.at5")
        job.send("store", signal.SIGSTOP)
        (tmp_path / "lost").touch()
        time.sleep(1.1 * QUICK["heartbeat_timeout"])
        job.send("store", signal.SIGCONT)
        results = job.results(range(3))
    assert_agree(results)
    assert_close(results[0]["weights"], without_replica(0, 12))


def test_a_diverged_replica_is_left_out_and_starts_again_from_the_global_weights():
    def diverge():
        Scripted.strategy.lightning_module.head.weight.data.fill_(torch.nan)

    def train():
        with pytest.warns(RuntimeWarning, match="non-finite") if dist.get_rank() else nullcontext():
            return diloco.fit(scripted({(1, 2): diverge}), {**PATIENT, "min_replicas": 2})

    results = run_ranks(2, train)
    assert_agree(results)
    assert_close(results[0]["weights"], diloco.train(scripted({(1, 2): diverge}))["weights"])


def test_the_first_rank_of_a_group_that_the_script_has_made_may_die():
    results = run_ranks(3, diloco.fit, scripted({(0, 6): die}), {**PATIENT, **QUICK}, lost=[0])[1:]
    assert_agree(results)
    assert_close(results[0]["weights"], without_replica(0, 4))


def test_on_several_hosts_the_store_outlives_the_first_replica_and_ends_with_the_job(tmp_path):
    def train(case):
        os.environ.update(NODE_RANK=os.environ["LOCAL_RANK"], LOCAL_RANK="0")
        return fit(case, {"min_replicas": 2}, devices=1, num_nodes=2)

    def is_held():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.2", int(job.environment["MASTER_PORT"])))

    with job_of(tmp_path, 2, MASTER_ADDR="127.0.0.2") as job:
        job.start(range(2), train, scripted({(0, 6): die}))
        job.await_exit(0)
        job.start([0], train, Scripted)
        results = job.results(range(2))
    assert_agree(results)
    assert results[0]["steps"] == [8, 9, 10, 11]
    wait_until(lambda: not is_held())


def test_the_folder_store_loses_no_update(tmp_path):
    def count():
        store, own = FolderStore(tmp_path), dist.get_rank()
        for _ in range(40):
            before = store.get("tally").count(str(own).encode())
            while (tally := store.get("tally").decode()).count(str(own)) == before:
                store.compare_set("tally", tally, tally + str(own))

    run_ranks(3, count)
    assert sorted(FolderStore(tmp_path).get("tally").decode()) == sorted("012" * 40)


class Monitored(Scripted):
    batches = 7

    def val_dataloader(self):
        return DataLoader([50], batch_size=None)

    def validation_step(self, batch):
        self.log("val", self.loss(batch, 0), batch_size=1, sync_dist=True)

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters())
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, factor=0.5, patience=0, threshold=0.9
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "val"}}


def test_a_replica_that_restarts_during_a_second_fit_follows_monitors_and_checkpoints(tmp_path):
    def train(case):
        fit(Scripted, {"min_replicas": 2})
        callbacks = [
            ModelCheckpoint(monitor="val"),
            EarlyStopping("val", patience=9),
            EMAWeightAveraging(decay=0.5),
        ]
        settings = {"callbacks": callbacks, "enable_checkpointing": True, "logger": CSVLogger("logs")}
        return fit(case, {"min_replicas": 2}, max_epochs=5, accumulate_grad_batches=2, **settings)

    with job_of(tmp_path, 2) as job:
        job.start(range(2), train, variant(Monitored, script={(0, 9): die}))
        job.await_exit(0)
        job.start([0], train, Monitored)
        joiner, survivor = job.results(range(2))
    assert_agree([joiner, survivor])
    assert joiner["steps"] == [step for step in survivor["steps"] if step >= 12]
    assert joiner["lr"] == survivor["lr"] < 0.02 and joiner["best"] == survivor["best"]
    assert [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.ckpt")] == [joiner["best"]]


@pytest.mark.usefixtures("plain_install")
def test_lightnings_own_launcher_lets_the_survivors_go_on(tmp_path):
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.elastic"]
    result = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200
    )
    assert (result.returncode, result.stdout.splitlines()[-1:]) == (0, ["1 left"]), result.stderr
    assert "DiLoCo has 1 of 2 replicas: [0]; [1] lost." in result.stderr
