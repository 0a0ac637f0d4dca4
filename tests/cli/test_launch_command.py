import os
import signal
import socket
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from lightning_dp import DiLoCoStrategy
from lightning_dp.cli.launch.job import LaunchJob
from lightning_dp.loop.launchers import check_slots
from tests.support.jobs import slurm_task
from tests.support.launcher import Stage, free_port, is_gone, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's loopback and signals")


@pytest.fixture
def stage(tmp_path):
    yield (stage := Stage(tmp_path))
    stage.close()


@pytest.mark.usefixtures("plain_install")
def test_a_killed_replica_rejoins_a_real_run(stage):
    launcher = stage.launch(
        "--replicas 2", str(Path(__file__).parents[1] / "support" / "rejoining_script.py")
    )
    markers = [stage.folder / f"{rank}.pid" for rank in range(2)]
    wait_until(lambda: all(map(Path.exists, markers)) or not launcher.process.is_alive(), 400)
    assert launcher.process.is_alive() and launcher.listeners() == {"127.0.0.1"}, launcher.output
    os.kill(int(markers[0].read_text()), signal.SIGKILL)
    assert launcher.status(400) == 0, launcher.output
    assert launcher.output.count(" is down") == 1, launcher.output
    (rejoined, resumed_at), (survived, _) = (torch.load(stage.folder / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(rejoined, survived, rtol=0, atol=0)
    assert resumed_at > 10


@pytest.mark.quick
def test_a_replica_restarts_whole_and_alone(stage, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    own = ["fit", "--replicas", "9", "--re", "--s=1", "-m", "--", "-h", "a b", ""]
    launcher = stage.launch("--replicas 2 --replica-size 2 puppet.py", *own)
    first = [stage.puppet(rank) for rank in range(4)]
    for rank, puppet in enumerate(first):
        expected = {"RANK": rank, "LOCAL_RANK": rank, "NODE_RANK": 0, "LOCAL_WORLD_SIZE": 4, "WORLD_SIZE": 4}
        expected |= {
            "OMP_NUM_THREADS": 1,
            "LIGHTNING_DP_REPLICA_SIZE": 2,
            "LIGHTNING_DP_ADDRESS": "127.0.0.1",
        }
        assert {name: puppet[name] for name in expected} == {k: str(v) for k, v in expected.items()}
        assert puppet["argv"] == own
    assert launcher.listeners() == {"127.0.0.1"}
    socket.create_server((first[0]["MASTER_ADDR"], int(first[0]["MASTER_PORT"]))).close()

    os.kill(first[1]["pid"], signal.SIGKILL)
    again = [stage.puppet(rank, life=1) for rank in range(2)]
    stage.wait_until_gone(*first[:2])
    tokens = [puppet["LIGHTNING_DP_INCARNATION"] for puppet in first + again]
    assert tokens[::2] == tokens[1::2] and len(set(tokens)) == 3

    launcher.signal(signal.SIGUSR1)
    for puppet in first[2:] + again:
        stage.wait_for_signal(puppet, "SIGUSR1")
        assert not is_gone(puppet["worker"])
    stage.end(*first[2:], *again)
    assert launcher.status() == 0 and len(stage.starts()) == 6
    assert "replica 0 is down: rank 1 was killed by SIGKILL" in launcher.output


@pytest.mark.parametrize("line", ["-- puppet.py -x", "puppet.py -- -x", "-m puppet -x"])
def test_ways_to_name_the_script(stage, line):
    launcher = stage.launch(line, OMP_NUM_THREADS="3")
    puppet = stage.puppet(0)
    assert (puppet["argv"], puppet["OMP_NUM_THREADS"]) == (["-x"], "3")
    stage.end(puppet)
    assert launcher.status() == 0


@pytest.mark.parametrize(("flags", "lives"), [("", 4), ("--max-restarts 1", 2), ("--max-restarts 0", 1)])
def test_a_failing_script_is_given_up(stage, flags, lives):
    (stage.folder / "bad.py").write_text("raise KeyError('the cause')")
    launcher = stage.launch(f"{flags} bad.py")
    assert launcher.status() == 1
    assert launcher.output.count("\nKeyError: 'the cause'") == lives
    assert launcher.output.endswith("did not finish (replica 0: rank 0 exited with status 1).\n")
    assert ("Restart 3 in 2 s" in launcher.output) == (lives == 4)


def test_a_suspended_replica_is_replaced(stage):
    launcher = stage.launch("--grace-period 0.3 puppet.py")
    os.kill(stage.puppet(0)["pid"], signal.SIGSTOP)
    stage.end(stage.puppet(0, life=1))
    assert launcher.status() == 0 and "rank 0 was suspended" in launcher.output


@pytest.mark.parametrize(
    ("outcome", "script_status", "status", "last_words"),
    [
        ("finished", 0, 0, "the run finished."),
        ("finished", 3, 1, "the script then failed (replica 0: rank 0 exited with status 3)."),
        ("stopped: too few replicas", 0, 1, "the run stopped: too few replicas"),
    ],
)
def test_the_end_waits_only_for_replicas_that_were_there(stage, outcome, script_status, status, last_words):
    launcher = stage.launch("--replicas 4 --grace-period 0.5 puppet.py")
    busy, stuck, frozen, dead = (stage.puppet(rank) for rank in range(4))
    stage.declare(outcome, busy)
    os.kill(frozen["pid"], signal.SIGSTOP)
    os.kill(dead["pid"], signal.SIGKILL)
    stage.wait_until_gone(stuck, frozen, dead)
    assert not is_gone(busy["pid"])
    stage.end(busy, status=script_status)
    assert launcher.status() == status and launcher.output.endswith(last_words + "\n")
    assert len(stage.starts()) == 4


@pytest.mark.parametrize(("name", "grace"), [("SIGTERM", 2), ("SIGINT", 600)])
def test_a_signal_stops_all_even_those_that_ignore_it(stage, name, grace):
    launcher = stage.launch(f"--replicas 2 --grace-period {grace} puppet.py")
    obedient, deaf = stage.puppet(0), stage.puppet(1)
    launcher.signal(number := signal.Signals[name])
    for puppet in (obedient, deaf):
        stage.wait_for_signal(puppet, name)
    stage.end(obedient)
    launcher.signal(number)
    assert launcher.status() == 128 + number and len(stage.starts()) == 2


def test_nothing_outlives_a_killed_launcher(stage):
    launcher = stage.launch("--replicas 2 puppet.py")
    puppets = [stage.puppet(0), stage.puppet(1)]
    os.kill(puppets[1]["pid"], signal.SIGSTOP)
    launcher.signal(signal.SIGKILL)
    stage.wait_until_gone(*puppets)


def test_the_first_host_keeps_the_store_until_the_others_are_done(stage):
    common = f"--num-nodes 2 --store 127.0.0.2:{free_port()} --max-restarts 0"
    second = stage.launch(f"{common} --node-rank 1 --address 127.0.0.3 puppet.py")
    wait_until(lambda: "waiting" in second.output)
    first = stage.launch(f"{common} --address 127.0.0.2 puppet.py")
    zero, one = stage.puppet(0), stage.puppet(1)
    assert (first.listeners(), second.listeners()) == ({"127.0.0.2"}, set())
    assert [one[name] for name in ("NODE_RANK", "LOCAL_RANK", "WORLD_SIZE")] == ["1", "0", "2"]
    assert (one["MASTER_ADDR"], one["MASTER_PORT"]) == ("127.0.0.2", zero["MASTER_PORT"])

    wider = stage.launch(f"{common} --node-rank 1 --replicas 2 puppet.py")
    assert wider.status() == 1 and "but this host has --replicas 2" in wider.output
    stage.end(zero, status=1)
    wait_until(lambda: "Hosting the store until" in first.output)
    twin = stage.launch(f"{common} --node-rank 1 puppet.py")
    assert twin.status() == 1 and "--node-rank 1 is running already" in twin.output
    stage.declare("finished", one)
    stage.end(one)
    assert (second.status(), first.status()) == (0, 0)


@pytest.mark.parametrize("kind", ["tcp", "file"])
def test_a_store_apart_survives_the_first_host(stage, kind):
    place = f"127.0.0.1:{free_port()}" if kind == "tcp" else f"file://{stage.folder}/store"
    keepers = [stage.launch(f"--store-only --store {place}")] if kind == "tcp" else []
    line = f"--num-nodes 2 --store {place} --external-store --node-rank {{}} puppet.py"
    lost, second = stage.launch(line.format(0)), stage.launch(line.format(1))
    zero, one = stage.puppet(0), stage.puppet(1)
    lost.signal(signal.SIGKILL)
    stage.wait_until_gone(zero)
    stage.end(one, status=1)
    first = stage.launch(line.format(0))
    survivors = [stage.puppet(rank, life=1) for rank in range(2)]
    stage.declare("finished", *survivors)
    late = stage.launch(line.format(0))
    assert late.status() == 1 and "is over (finished)" in late.output
    stage.end(*survivors)
    assert {launcher.status() for launcher in (first, second, *keepers)} == {0}


def test_a_lost_store_does_not_stop_supervision(stage):
    place = f"127.0.0.1:{free_port()}"
    coordinator = stage.launch(f"--store-only --store {place}")
    launcher = stage.launch(f"--store {place} --external-store puppet.py")
    puppet = stage.puppet(0)
    coordinator.signal(signal.SIGKILL)
    wait_until(lambda: "does not answer" in launcher.output)
    stage.end(puppet, status=1)
    stage.end(stage.puppet(0, life=1))
    assert launcher.status() == 0


def test_bad_input_takes_one_line(stage):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        cases = {
            "": "name the script",
            "missing.py": "no file 'missing.py'",
            "-m missing.train": "no module named",
            "--replicas 0 puppet.py": "--replicas: expected a whole number of at least 1",
            "--replcas 2 puppet.py": "unknown option --replcas",
            "--grace-period nan puppet.py": "positive number of seconds",
            "--node-rank 1 puppet.py": "less than --num-nodes",
            "--num-nodes 2 puppet.py": "name the store",
            "--store 29400 puppet.py": "HOST:PORT",
            "--address 0.0.0.0 puppet.py": "other hosts reach",
            "--store-only": "needs --store",
            f"--store file://{stage.folder}/missing/store puppet.py": "No such file",
            f"--store 127.0.0.1:{busy.getsockname()[1]} puppet.py": "Address already in use",
        }
        for line, cause in cases.items():
            launcher = stage.launch(line)
            assert launcher.status() in (1, 2), launcher.output
            assert cause in launcher.output and launcher.output.count("\n") == 1, launcher.output
    assert not stage.starts()


def test_the_trainer_takes_its_shape_from_the_launcher_even_under_slurm(monkeypatch, tmp_path):
    monkeypatch.setattr(
        os, "environ", {**os.environ, **slurm_task(0, 1, tmp_path), "TORCHELASTIC_RUN_ID": "1"}
    )
    job = LaunchJob(replicas=2, replica_size=2, num_nodes=3)
    monkeypatch.setattr(os, "environ", job.environment(0, "token", "127.0.0.1:1", ("127.0.0.1", 2)))

    def build(replica_size=2, **arguments):
        strategy = DiLoCoStrategy(replica_size=replica_size)
        trainer = Trainer(accelerator="cpu", strategy=strategy, logger=False, **arguments)
        check_slots(strategy)
        return trainer

    trainer = build()
    assert type(trainer.strategy.cluster_environment) is LightningEnvironment
    assert (trainer.num_devices, trainer.world_size) == (4, 12)
    with pytest.raises(ValueError, match=r"use `Trainer\(devices=4, num_nodes=3\)`"):
        build(devices=2)
    with pytest.raises(ValueError, match="--replica-size 4"):
        build(replica_size=4)
