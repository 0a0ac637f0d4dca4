"""The recipes in `examples/`, under the real `torchrun` and a stand-in for SLURM."""

import os
import re
import runpy
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch import LightningModule
from torch.distributed.run import main as torchrun

from examples import gpt, text_data
from lightning_dp.checkpoint.opening import open_checkpoint
from tests.support.jobs import run_job, slurm_task, stand_in

ROOT = Path(__file__).parents[2]
SCRIPT = str(ROOT / "examples/train_restartable.py")
SHORT = ["--epochs=3", "--batches-per-epoch=2", "--batch-size=6"]


def log_steps(folder, when=None, number=None):
    """Make the ranks forked from here record their steps, and rank 1 signal itself once."""

    def on_before_backward(module, _):
        with open(folder.with_suffix(".steps"), "a") as file:
            if module.global_rank == 0:
                print(module.global_step, file=file)
        if (module.global_rank, module.global_step) == (1, when) and not folder.with_suffix(".sent").exists():
            folder.with_suffix(".sent").touch()
            os.kill(os.getpid(), number)

    def configure_callbacks(_):
        if os.environ.get("RANK") == "1" and folder.with_suffix(".sent").exists():
            time.sleep(0.5)  # so that a restarted rank 0 finds only this rank's old address in the store
        return []

    LightningModule.on_before_backward = on_before_backward
    LightningModule.configure_callbacks = configure_callbacks
    sys.modules.update(gpt=gpt, text_data=text_data)  # as the script names them
    text_data.MAX_VALIDATION_BYTES = 100


def steps_of(folder):
    return list(map(int, folder.with_suffix(".steps").read_text().split()))


def weights_in(folder):
    checkpoint = open_checkpoint(str(folder / "last.ckpt"), weights_only=True)
    assert checkpoint["global_step"] == 6
    return {name: tensor.clone() for name, tensor in checkpoint["state_dict"].items()}


def under_torchrun(folder, ranks, restarts, *fault):
    log_steps(folder, *fault)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))  # as after exec
    options = [
        f"--nproc-per-node={ranks}",
        f"--max-restarts={restarts}",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    torchrun([*options, "--start-method=fork", "--run-path", SCRIPT, str(folder), *SHORT])


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted") / "job"
    assert run_job(partial(under_torchrun, folder, 2, 0)) == [0]
    return weights_in(folder)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_torchrun_restarts_from_the_last_checkpoint(tmp_path, uninterrupted, number):
    folder = tmp_path / "job"
    assert run_job(partial(under_torchrun, folder, 2, 1, 2, number)) == [0]
    assert steps_of(folder).count(1) == 1
    assert number == signal.SIGKILL or steps_of(folder) == list(range(6))
    torch.testing.assert_close(weights_in(folder), uninterrupted, rtol=0, atol=0)


def test_torchrun_resumes_with_fewer_ranks(tmp_path, uninterrupted):
    folder = tmp_path / "job"
    assert run_job(partial(under_torchrun, folder, 3, 0, 3, signal.SIGKILL)) == [1]
    folder.with_suffix(".steps").unlink()
    assert run_job(partial(under_torchrun, folder, 2, 0)) == [0]
    assert steps_of(folder) == [2, 3, 4, 5]
    # Three ranks round differently, which Adam magnifies where a gradient is near zero. A step is 5e-3.
    torch.testing.assert_close(weights_in(folder), uninterrupted, rtol=0, atol=1e-3)


def test_the_sbatch_example_requeues_itself_and_resumes(tmp_path, uninterrupted):
    folder, programs, script = tmp_path / "job", tmp_path / "bin", ROOT / "examples/requeue.sbatch"
    directives = dict(re.findall(r"(?m)^#SBATCH --([\w-]+)=?(.*)", script.read_text()))
    assert "requeue" in directives
    size = int(directives["nodes"]) * int(directives["ntasks-per-node"])
    number = signal.Signals["SIG" + directives["signal"].split("@")[0]]
    srun, scontrol = stand_in(programs, "srun", ""), stand_in(programs, "scontrol", "")
    subprocess.run(["bash", script, folder, *SHORT], env=slurm_task(0, size, programs), check=True)
    program, *command = srun.read_text().split()
    assert program == "python"

    def task(rank, port):
        os.chdir(ROOT)
        os.environ.update(slurm_task(rank, size, programs), MASTER_PORT=str(port))
        log_steps(folder, 2, number)
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")

    for steps in (3, 6):
        port = find_free_network_port()
        assert run_job(*(partial(task, rank, port) for rank in range(size))) == [0] * size
        assert (steps_of(folder), scontrol.read_text()) == (list(range(steps)), "requeue 7\n")
    torch.testing.assert_close(weights_in(folder), uninterrupted, rtol=0, atol=0)
