"""One rank of the job that the faults strike. Dropout, shuffling and noise show an inexact resume."""

import multiprocessing
import os
import signal
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Dataset

from lightning_dp import AsyncDPStrategy, DiLoCoStrategy
from lightning_dp.checkpoint import opening
from lightning_dp.checkpoint.storage import Location
from tests.campaign.faults import BATCHES
from tests.support.training import WIDTH, Case, make_strategy, make_trainer, weights_of

SHORT_TIMEOUT, HEARTBEAT_TIMEOUT = 5, 2
_OFFLOADS = {
    "cpu": {"offload_optimizer": "cpu"},
    "nvme": {"offload_optimizer": "nvme", "offload_parameters": "nvme", "offload_dir": "."},
}


class Noisy(Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.randn(WIDTH) + index / self.length


class Struck(Case):
    def __init__(self, job, reach):
        super().__init__(job.world_size)
        self.job, self.reach = job, reach

    def setup(self, stage):
        torch.manual_seed(self.global_rank)
        self.reach("set-up")

    def loader(self, batches, **settings):
        workers = self.job.workers
        settings |= {"num_workers": int(workers != "none"), "persistent_workers": workers == "persistent"}
        return DataLoader(Noisy(2 * batches * self.world_size), 2, **settings)

    def train_dataloader(self):
        return self.loader(BATCHES, shuffle=True)

    def val_dataloader(self):
        return self.loader(2)

    def training_step(self, x):
        hidden = self.features(torch.nn.functional.dropout(x, 0.2))
        self.reach("forward")
        hidden.register_hook(lambda _: self.reach("backward"))
        return (self.head(hidden) - x[:, :3]).square().mean()

    def validation_step(self, x):
        self.reach("validation")
        self.log("loss", self(x).square().mean(), sync_dist=True)

    def on_train_start(self):
        self.first_step = self.global_step
        self.reach("training start")

    def on_train_batch_start(self, *_):
        self.reach("batch")

    def on_before_optimizer_step(self, _):
        self.reach("step")

    def on_train_epoch_end(self):
        self.reach("epoch end")

    def on_train_end(self):
        self.reach("training end")


def fit(job, folder, epochs, fault, ckpt_path, report):
    """Fills `report`, also if it raises."""
    visits = Counter()

    def reach(place):
        visits[place] += 1
        if fault and (fault.victim, fault.place, fault.visit) == (rank, place, visits[place]):
            strike = partial(_strike, fault.kind, folder)
            threading.Timer(fault.delay, strike).start() if fault.delay else strike()

    rank = int(os.environ["LOCAL_RANK"])
    _reach_in_storage(reach)
    strategy = _strategy(job, timeout_for(fault))
    saver = ModelCheckpoint(
        folder / "saved", "{epoch}", save_top_k=-1, save_last=job.save_last, enable_version_counter=False
    )
    settings = {"enable_checkpointing": True, "use_distributed_sampler": True, "num_sanity_val_steps": 1}
    trainer = make_trainer(strategy, devices=job.world_size, max_epochs=epochs, callbacks=[saver], **settings)
    _journal_saves(saver, folder)
    model = Struck(job, reach)
    try:
        trainer.fit(model, ckpt_path=ckpt_path)
    finally:
        report.update(step=trainer.global_step, first_step=getattr(model, "first_step", trainer.global_step))
    # Reading FSDP2's weights takes collectives, which a fault at the very end would strike outside the run.
    report["weights"] = weights_of(model) if fault is None or fault.kind == "sigusr1" else None


def timeout_for(fault):
    return SHORT_TIMEOUT if fault is not None and fault.kind in ("freeze", "partition") else 60


def _strategy(job, timeout):
    common = {"state_dict_type": job.state_dict_type, "async_save": job.async_save, "timeout": timeout}
    if job.strategy == "async":
        return AsyncDPStrategy(max_staleness=2, **common)
    if job.strategy == "diloco":
        return DiLoCoStrategy(sync_every=3, transport="p2p", **common)
    if job.strategy == "elastic":
        return DiLoCoStrategy(sync_every=2, min_replicas=1, heartbeat_timeout=HEARTBEAT_TIMEOUT, **common)
    name, _, offload = job.strategy.partition("_")
    stage = {"ddp": 0, "fsdp2": "fsdp2"}.get(name, name[-1:].isdecimal() and int(name[-1]))
    transport = "p2p" if timeout == SHORT_TIMEOUT else "auto"  # a partition does not cut shared memory
    return make_strategy(stage, transport=transport, **_OFFLOADS.get(offload, {}), **common)


def _reach_in_storage(reach):
    writing, move_to, open_ = Location.writing, Location.move_to, opening._open

    @contextmanager
    def reaching(location):
        reach("saving")
        with writing(location) as file:
            yield file
            reach("saving")

    Location.writing = reaching
    Location.move_to = lambda *args: (move_to(*args), reach("saving"))[0]
    opening._open = lambda *args: (reach("loading"), open_(*args))[1]


def _journal_saves(saver, folder):
    """A step is committed once `last.ckpt` has it."""
    save_last = saver._save_last_checkpoint

    def save_and_note(trainer, *args):
        save_last(trainer, *args)
        if trainer.is_global_zero:
            trainer.strategy._checkpointer.store.after_saves(
                (folder / f"committed.{trainer.global_step}").touch
            )

    saver._save_last_checkpoint = save_and_note


def _strike(kind, folder):
    workers = multiprocessing.active_children()
    if kind == "killed worker" and not workers:
        return
    (folder / "struck").write_text(str(time.monotonic()))
    if kind == "exception":
        raise KeyError("the planted error")
    if kind == "partition":
        subprocess.run(["ip", "link", "set", "lo", "down"], check=True)  # in the fault's own namespace
    elif kind == "full disk":
        with suppress(OSError), open(folder / "saved" / "filler", "wb", buffering=0) as filler:
            while filler.write(bytes(2**16)):
                pass
    elif kind == "killed worker":
        for worker in workers:
            worker.kill()
    elif kind in ("sigterm to all", "sigusr1"):
        os.killpg(0, signal.SIGUSR1 if kind == "sigusr1" else signal.SIGTERM)  # the job's own group
    else:
        os.kill(
            os.getpid(), {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "sigterm": signal.SIGTERM}[kind]
        )
