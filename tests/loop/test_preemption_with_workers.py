"""A signal to all processes of a job, loader workers included, under each launcher."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from tests.checkpoint.test_checkpoint_storage import step_of
from tests.support import signalled_script
from tests.support.launcher import free_port, is_gone, wait_until
from tests.support.ranks import run_ranks
from tests.support.training import Case, make_strategy, make_trainer

SCRIPT = ["-m", "tests.support.signalled_script"]
LAUNCH = [sys.executable, "-m", "lightning_dp.cli", "launch", "--replica-size", "2", *SCRIPT]


@contextmanager
def waiting_job(command, folder):
    """Its first process, and all of them, once it has come to its moment."""
    environment = os.environ | {"MASTER_PORT": str(free_port()), "MASTER_ADDR": "127.0.0.1"}
    root = psutil.Popen(list(map(str, command)), env=environment, cwd=Path(__file__).parents[2])
    processes = [root]
    try:
        wait_until(lambda: (folder / "waiting").exists() or root.poll() is not None, 300)
        processes += root.children(recursive=True)
        yield root, processes
        wait_until(lambda: all(is_gone(process.pid) for process in processes), 30)
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def signal_all(processes, number, folder):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    time.sleep(0.5)
    (folder / "waiting").unlink()


def results(folder, workers, run=True):
    if run:
        folder.mkdir(exist_ok=True)
        run_ranks(2, signalled_script.main, folder, workers=workers)
    return torch.load(folder / "0.result")


@pytest.mark.parametrize(
    ("launcher", "place", "workers", "arguments", "status"),
    [
        ("lightning", "backward", "persistent", [], 0),
        ("lightning", "validation", "plain", ["fork"], 143),
        ("torchrun", "validation", "persistent", [], 1),
        ("launch", "forward", "stateful", [], 143),
    ],
)
@pytest.mark.usefixtures("plain_install")
def test_sigterm_to_every_process_saves_once_and_resumes_exactly(
    tmp_path, launcher, place, workers, arguments, status
):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    command = (
        LAUNCH if launcher == "launch" else [sys.executable, *torchrun * (launcher == "torchrun"), *SCRIPT]
    )
    with waiting_job([*command, tmp_path, place, workers, *arguments], tmp_path) as (root, processes):
        signal_all(processes, signal.SIGTERM, tmp_path)
        assert root.wait(60) == status
    step, weights = results(tmp_path, workers)
    assert step == (8 if place == "validation" else 6)
    if workers != "stateful":  # which does not save its workers' generators
        torch.testing.assert_close(weights, results(tmp_path / "unbroken", workers)[1], rtol=0, atol=0)


@pytest.mark.usefixtures("plain_install")
def test_sigusr1_under_the_launcher_saves_and_the_job_goes_on(tmp_path):
    with waiting_job([*LAUNCH, tmp_path, "forward"], tmp_path) as (root, processes):
        signal_all(processes, signal.SIGUSR1, tmp_path)
        steps = set()
        while root.poll() is None:  # also while the ranks end, when no strategy handles it
            with suppress(FileNotFoundError):
                steps.add(step_of(tmp_path / "last.ckpt"))
            root.send_signal(signal.SIGUSR1)
            time.sleep(0.02)
        assert root.returncode in (0, -signal.SIGUSR1)  # the launcher's own last moments
    step, weights = results(tmp_path, "plain", run=False)
    assert step == 0 and steps - {4, 8, 12}
    torch.testing.assert_close(weights, results(tmp_path / "unbroken", "plain")[1], rtol=0, atol=0)


def signal_itself(batch):
    os.kill(os.getpid(), signal.SIGTERM)
    child = subprocess.Popen(["sleep", "60"])
    child.terminate()
    assert child.wait(20) == -signal.SIGTERM
    return batch


@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_a_worker_ignores_sigterm_but_its_rank_and_its_own_children_do_not_notice(context):
    class Loading(Case):
        def train_dataloader(self):
            settings = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context}
            return DataLoader(range(2), batch_size=None, collate_fn=signal_itself, **settings)

        def on_train_end(self):
            (worker,) = multiprocessing.active_children()
            worker.terminate()
            self.seen.append(worker.exitcode)

    def check():
        make_trainer(make_strategy(0), max_epochs=2).fit(model := Loading())
        assert model.seen == [0] and not signal.pthread_sigmask(signal.SIG_BLOCK, [])

    run_ranks(1, check)


def test_a_worker_that_is_killed_with_half_a_batch_sent_is_named():
    class Loading(Case):
        def train_dataloader(self):
            # A string, since Lightning would take seconds to look for tensors among as many bytes.
            return DataLoader(range(6), batch_size=None, num_workers=1, collate_fn=lambda _: "x" * 2**22)

        def training_step(self, batch):
            time.sleep(0.5)  # until it has filled the pipe
            for worker in multiprocessing.active_children():
                worker.kill()
            time.sleep(0.1)
            return self.loss(0, 0)

    def check():
        with pytest.raises(RuntimeError, match=r"DataLoader worker .* killed by signal"):
            make_trainer(make_strategy(0)).fit(Loading())

    run_ranks(1, check, deadline=30)


def test_persistent_workers_resume_exactly_after_an_epoch_that_was_cut_short(tmp_path):
    class Cut(Case):
        def train_dataloader(self):
            settings = {"num_workers": 1, "persistent_workers": True, "batch_size": None}
            return DataLoader(range(9), collate_fn=lambda _: time.sleep(0.2) or torch.rand(1), **settings)

        def training_step(self, batch):
            self.seen.append(batch.item())
            return self.loss(0, 0)

    def fit(epochs, ckpt_path=None):
        trainer = make_trainer(make_strategy(0), max_epochs=epochs, limit_train_batches=2)
        model = Cut()
        model.on_train_epoch_end = lambda: trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        trainer.fit(model, ckpt_path=ckpt_path)
        return model.seen

    def check():
        assert fit(1) + fit(2, tmp_path / "1.ckpt") == fit(2)

    run_ranks(1, check)


def test_a_worker_does_not_collect_its_ranks_garbage():
    """As an elastic replica leaves it: a Gloo group, whose threads a forked process does not have."""

    class Littering(Case):
        def train_dataloader(self):
            gc.collect()
            gc.set_threshold(10**9)
            cycle = [torch.distributed.ProcessGroupGloo(torch.distributed.HashStore(), 0, 1)]
            cycle.append(cycle)
            return DataLoader(
                range(2), batch_size=None, num_workers=1, collate_fn=lambda n: gc.collect() * 0 + n
            )

    def check():
        make_trainer(make_strategy(0)).fit(Littering())
        assert gc.isenabled()

    run_ranks(1, check, deadline=30)
