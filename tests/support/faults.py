"""Make one rank fail in a chosen way at a chosen moment of a `fit`."""

import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DataLoader

from lightning_dp.checkpoint import folder_writer
from lightning_dp.comm import shared_memory
from tests.support.training import Case, make_strategy, make_trainer

MOMENTS = ("setup", "optimizers", "loader", "forward", "backward", "step", "validation", "hook", "writing")


def raise_an_error():
    raise KeyError("the first cause")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def get_stuck():
    time.sleep(600)


class Failing(Case):
    """Saves after every second step, and fails after the first of those saves, unless in set-up."""

    def __init__(self, world_size, culprits, moment, fail):
        super().__init__(world_size)
        self.culprits, self.moment, self.fail = culprits, moment, fail

    def reach(self, moment):
        is_due = moment in MOMENTS[:2] or self.global_step > 2
        if moment == self.moment and self.global_rank in self.culprits and is_due:
            self.fail()

    def setup(self, stage):
        self.reach("setup")
        save_to = folder_writer.save_to
        folder_writer.save_to = lambda *args: (save_to(*args), self.reach("writing"))

    def configure_optimizers(self):
        self.reach("optimizers")
        return super().configure_optimizers()

    def train_dataloader(self):
        return DataLoader(range(6), batch_size=None, collate_fn=lambda batch: self.reach("loader") or batch)

    def features(self, x, batch=0, rank=0):
        for number, layer in enumerate(self.blocks):
            x = x + layer(x)
            if number == 0 and self.training:
                self.reach("forward")
                x.register_hook(lambda _: self.reach("backward"))
        return x

    def on_before_optimizer_step(self, optimizer):
        self.reach("step")

    def val_dataloader(self):
        return DataLoader(range(2), batch_size=None)

    def validation_step(self, batch):
        self.reach("validation")
        self.log("loss", self.loss(batch, self.global_rank), sync_dist=True, batch_size=1)

    def on_save_checkpoint(self, checkpoint):
        self.reach("hook")


def fit_and_fail(folder, stage, culprits, moment, fail, **strategy):
    """The error that this rank ends with. Its process then lives on, until all survivors have theirs."""
    world_size = dist.get_world_size()
    callbacks = [
        ModelCheckpoint(
            folder, "good", every_n_train_steps=2, save_on_exception=True, enable_version_counter=False
        ),
        OnExceptionCheckpoint(folder),
    ]
    strategy = make_strategy(stage, state_dict_type="sharded", **strategy)
    trainer = make_trainer(strategy, callbacks=callbacks, enable_checkpointing=True, val_check_interval=3)
    dist.barrier()
    try:
        trainer.fit(Failing(world_size, culprits, moment, fail))
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}"
    else:
        outcome = "no error"
    Path(f"{trainer.global_rank}.ended").touch()
    while not all(Path(f"{rank}.ended").exists() for rank in range(world_size) if rank not in culprits):
        time.sleep(0.01)
    return outcome


def main(*faults):
    """Two ranks under Lightning's own launcher, each with the name of its fault, or with "none"."""
    shared_memory._SMALLEST_BYTES = 1  # as in rank 0, which is forked from the tests
    culprits = [rank for rank, fault in enumerate(faults) if fault != "none"]
    model = Failing(2, culprits, "loader", lambda: globals()[faults[model.global_rank]]())
    strategy = make_strategy(0, transport="auto", timeout=100)

    def shorten_timeout(*_):  # which at first has to cover the child's imports
        if model.global_step > 2:
            strategy._control.patience = timedelta(seconds=2)

    model.on_train_batch_start = shorten_timeout
    make_trainer(strategy, devices=2).fit(model)


if __name__ == "__main__":
    main(*sys.argv[1:])
