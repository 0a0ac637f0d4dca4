"""A user's LightningCLI script, for `lightning-dp scale` to run."""

import os
import subprocess
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader


class Data(pl.LightningDataModule):
    def __init__(self, batch_size: int = 8):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return DataLoader(torch.ones(32, 4), self.batch_size)

    def val_dataloader(self):
        return self.train_dataloader()


class Model(pl.LightningModule):
    """With two ranks, the last of them has the `fault`."""

    def __init__(self, fault: str = "none", note: str = ""):
        super().__init__()
        self.fault, self.note = fault, note
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        if self.global_rank == 1 and self.fault == "raise":
            raise ValueError(self.note)
        if self.global_rank == 1 and self.fault == "hang":
            child = subprocess.Popen(["sleep", "600"])
            Path("pids.new").write_text(f"{os.getppid()} {os.getpid()} {child.pid}")
            Path("pids.new").rename("pids")
            time.sleep(600)
        return self.layer(batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.layer(batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Witness(pl.Callback):
    def on_train_end(self, trainer, module):
        if trainer.is_global_zero:
            with open("witness", "a") as file:
                print(type(trainer.strategy).__name__, module.note, sys.argv[1:2], file=file)


if __name__ == "__main__":
    LightningCLI(Model, Data, trainer_defaults={"accelerator": "cpu"})
    Path("model.pt").write_text("a model of a few steps")
