"""The real ways to start ranks. Each costs an interpreter's start-up, so each runs one stage."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import MethodType

import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from tests.support import faults
from tests.support.jobs import run_job
from tests.support.training import Case, assert_same, make_strategy, make_trainer, one_process

ROOT = Path(__file__).parents[2]
SCRIPT = str(ROOT / "tests/support/launched.py")

pytestmark = pytest.mark.usefixtures("plain_install")


def run_and_compare(folder, commands):
    """`commands` are pairs of arguments for Python and environment variables."""
    output = folder / "result.pt"
    processes = [
        subprocess.Popen(
            [sys.executable, *arguments, output], cwd=folder, env=os.environ | env, start_new_session=True
        )
        for arguments, env in commands
    ]
    try:
        assert [process.wait(180) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert_same([torch.load(output)], one_process(Case, 2))


@pytest.mark.parametrize(("start_method", "stage"), [("popen", "2"), ("spawn", "3"), ("fork", "1")])
def test_lightnings_launchers(tmp_path, start_method, stage):
    run_and_compare(tmp_path, [([SCRIPT, start_method, stage], {})])


def test_torchrun(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    run_and_compare(
        tmp_path, [([*torchrun, f"--master-port={find_free_network_port()}", SCRIPT, "popen", "0"], {})]
    )


def test_slurm(tmp_path):
    job = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_JOB_NAME": "test", "SLURM_JOB_ID": "7"}
    job |= {"SLURM_NODEID": "0", "SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())}
    tasks = [job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    run_and_compare(tmp_path, [([SCRIPT, "popen", "3"], task) for task in tasks])


@pytest.mark.parametrize(
    ("failures", "status", "message"),
    [
        (["none", "freeze"], 1, "Rank 1 stopped responding"),
        (["die", "get_stuck"], -9, "Rank 0 ended without"),
    ],
)
def test_lightnings_launcher_leaves_no_process(tmp_path, capfd, failures, status, message):
    def rank_0():
        os.chdir(tmp_path)
        sys.modules["__main__"].__spec__, sys.argv[1:] = faults.__spec__, failures  # what the child will run
        faults.main(*failures)

    assert run_job(rank_0) == [status]
    assert f"PeersLostError: {message}" in capfd.readouterr().err


def test_spawn_refuses_to_lose_the_optimizer_of_lightning_cli():
    model = Case(2)
    model.configure_optimizers = MethodType(Case.configure_optimizers, model)  # as LightningCLI sets it
    with pytest.raises(ValueError, match="would lose LightningCLI's `optimizer`"):
        make_trainer(make_strategy(0, start_method="spawn"), devices=2).fit(model)
