"""A signal, whenever and wherever it arrives, leads to one checkpoint that resumes exactly."""

import os
import signal
from signal import SIGTERM, SIGUSR1, SIGUSR2

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support.jobs import slurm_task, stand_in
from tests.support.ranks import run_ranks
from tests.support.training import Case, make_strategy, make_trainer, weights_of


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(torch.randperm(self.length).tolist())


LOADERS = {
    "plain": lambda _: DataLoader(range(6), batch_size=None, shuffle=True),
    "stateful": lambda _: StatefulDataLoader(range(6), batch_size=None, shuffle=True),
    "uneven stream": lambda rank: DataLoader(Stream(6 - 4 * rank), batch_size=None),
}


class Signalled(Case):
    """Two epochs of three steps of two batches. A moment is (rank, hook, batches begun), with its signal."""

    def __init__(self, moments, loader):
        super().__init__(dist.get_world_size())
        self.moments, self.loader = moments, loader

    def reach(self, hook):
        if number := self.moments.get((self.global_rank, hook, self.trainer.fit_loop.total_batch_idx + 1)):
            os.kill(os.getpid(), number)

    def setup(self, stage):
        self.reach("setup")

    def train_dataloader(self):
        return LOADERS[self.loader](self.global_rank)

    def features(self, x, batch=0, rank=0):
        return super().features(nn.functional.dropout(x, 0.2, self.training))

    def on_before_backward(self, loss):
        self.reach("backward")

    def val_dataloader(self):
        return DataLoader(range(2), batch_size=None)

    def validation_step(self, batch):
        self.reach("validation")
        self.log("loss", self.loss(batch, self.global_rank), sync_dist=True, batch_size=1)

    def on_train_epoch_end(self):
        self.reach("epoch end")

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def run(folder, stage, moments, loader="plain", slurm=None, callback=None, ckpt_path=None, **strategy):
    """The step at which the run was stopped, or else its weights."""
    settings = {}
    if slurm is not None:
        os.environ.update(slurm_task(dist.get_rank(), dist.get_world_size(), folder.parent / "bin"))
        del os.environ["LOCAL_RANK"]
        settings["plugins"] = [SLURMEnvironment(**slurm)]
    if callback is not None:
        settings |= {"callbacks": [callback(folder)], "enable_checkpointing": True}
    trainer = make_trainer(
        make_strategy(stage, **strategy),
        max_epochs=2,
        accumulate_grad_batches=2,
        val_check_interval=2,
        default_root_dir=folder,
        **settings,
    )
    model = Signalled(moments, loader)
    try:
        trainer.fit(model, ckpt_path=ckpt_path)
    except SIGTERMException:
        return trainer.global_step
    assert signal.getsignal(SIGUSR1) == signal.SIG_DFL
    return weights_of(model)


@pytest.fixture
def scontrol(tmp_path):
    stand_in(tmp_path / "bin", "squeue", "echo RUNNING")
    return stand_in(tmp_path / "bin", "scontrol", "")


def assert_resumes_exactly(folder, stage, world_size=2, **settings):
    resumed = run_ranks(world_size, run, folder, stage, {}, **settings)
    settings["ckpt_path"] = None
    uninterrupted = run_ranks(world_size, run, folder.with_name("other"), stage, {}, **settings)
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)


SHARDED = {"state_dict_type": "sharded"}


@pytest.mark.parametrize(
    ("stage", "moments", "step", "settings"),
    [
        (0, {(1, "backward", 3): SIGUSR1}, 2, {}),
        (1, {(0, "backward", 7): SIGTERM, (1, "backward", 8): SIGTERM}, 4, {"loader": "stateful"}),
        (2, {(0, "validation", 4): SIGUSR1}, 2, {"async_save": True, **SHARDED}),
        (3, {(1, "backward", 5): SIGUSR1, (0, "backward", 6): SIGTERM}, 3, SHARDED),
        ("fsdp2", {(1, "epoch end", 6): SIGUSR1}, 3, SHARDED),
        ("fsdp2", {(0, "setup", 0): SIGUSR2}, 1, {"slurm": {"requeue_signal": SIGUSR2}}),
        (2, {(0, "backward", 9): SIGUSR1}, 5, {"loader": "uneven stream", "callback": OnExceptionCheckpoint}),
    ],
    ids=["accumulating", "apart", "validating", "last batch", "epoch end", "set-up", "out of data"],
)
def test_slurm_saves_once_requeues_once_and_resumes(tmp_path, scontrol, stage, moments, step, settings):
    folder, settings = tmp_path / "job", {"slurm": {}, **settings}
    assert run_ranks(2, run, folder, stage, moments, **settings) == [step, step]
    assert list(folder.glob("hpc*")) == [folder / "hpc_ckpt_1.ckpt"]
    assert not (folder / "on_exception.ckpt").exists()
    assert scontrol.read_text() == "requeue 7\n"
    assert_resumes_exactly(folder, stage, **settings)


def test_one_device_waits_for_the_step_boundary_too(tmp_path, scontrol):
    assert run_ranks(1, run, tmp_path / "job", 2, {(0, "backward", 3): SIGUSR1}, slurm={}) == [2]
    assert_resumes_exactly(tmp_path / "job", 2, world_size=1, slurm={})


def linking(folder):
    return ModelCheckpoint(folder, save_last="link", save_on_train_epoch_end=True)


def test_a_job_that_is_preempted_twice_resumes_from_its_newest_checkpoint(tmp_path, scontrol):
    folder, settings = tmp_path / "job", {"slurm": {}, "callback": linking, "ckpt_path": "last"}
    assert run_ranks(2, run, folder, 1, {(0, "backward", 7): SIGUSR1}, **settings) == [4, 4]
    moments = {(0, "backward", 7): SIGUSR1, (1, "backward", 9): SIGUSR1}  # the first is not reached again
    assert run_ranks(2, run, folder, 1, moments, **settings) == [5, 5]
    assert_resumes_exactly(folder, 1, **settings)


def test_the_sigterm_that_follows_a_requeue_saves_nothing_more(tmp_path):
    stand_in(tmp_path / "bin", "scontrol", "kill -TERM $PPID")
    assert run_ranks(2, run, tmp_path / "job", 2, {(1, "backward", 1): SIGUSR1}, slurm={}) == [1, 1]
    assert os.listdir(tmp_path / "job") == ["hpc_ckpt_1.ckpt"]


@pytest.mark.quick
def test_a_cancelled_job_is_saved_but_not_requeued(tmp_path, scontrol):
    stand_in(tmp_path / "bin", "squeue", "echo COMPLETING")
    assert run_ranks(2, run, tmp_path / "job", 0, {(1, "backward", 1): SIGTERM}, slurm={}) == [1, 1]
    assert (os.listdir(tmp_path / "job"), scontrol.read_text()) == (["hpc_ckpt_1.ckpt"], "")


def test_a_job_that_cannot_be_requeued_trains_on(tmp_path):
    scontrol = stand_in(tmp_path / "bin", "scontrol", "exit 1")
    results = run_ranks(2, run, tmp_path / "job", 0, {(1, "backward", 1): SIGUSR1}, slurm={})
    assert (os.listdir(tmp_path / "job"), scontrol.read_text()) == (["hpc_ckpt_1.ckpt"], "requeue 7\n")
    torch.testing.assert_close(results, run_ranks(2, run, tmp_path / "other", 0, {}), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("stage", "callback", "name", "ckpt_path"),
    [
        (3, None, "hpc_ckpt_1", "hpc"),
        ("fsdp2", OnExceptionCheckpoint, "on_exception", None),
        (0, linking, "last", "last"),
    ],
)
def test_sigterm_without_slurm_saves_where_the_next_run_looks(tmp_path, stage, callback, name, ckpt_path):
    folder, settings = tmp_path / "job", {"callback": callback, **SHARDED}
    assert run_ranks(2, run, folder, stage, {(1, "backward", 7): SIGTERM}, **settings) == [4, 4]
    assert [path.stem for path in folder.glob("*.ckpt") if "epoch" not in path.stem] == [name]
    passed = {(1, "backward", 7): SIGTERM, (0, "backward", 11): SIGTERM}  # the second is in the last step
    resumed = run_ranks(2, run, folder, stage, passed, ckpt_path=ckpt_path, **settings)
    torch.testing.assert_close(resumed, run_ranks(2, run, tmp_path / "other", stage, {}), rtol=0, atol=0)
