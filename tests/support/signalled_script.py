"""A job with loader workers for any launcher: `python -m tests.support.signalled_script FOLDER [...]`.

It makes the file `waiting` at one moment, and goes on when that is gone.
"""

import sys
import time
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_dp import ZeROStrategy
from tests.campaign.faults import Job
from tests.campaign.job import Noisy, Struck
from tests.support.training import make_trainer


class Waiting(Struck):
    def __init__(self, folder, place, workers, context):
        super().__init__(Job(workers=workers), self.wait_at)
        self.folder, self.place, self.context = folder, place, context

    def loader(self, batches, **settings):
        persistent = self.job.workers == "persistent"
        settings |= {"persistent_workers": persistent, "multiprocessing_context": self.context}
        kind = StatefulDataLoader if self.job.workers == "stateful" else DataLoader
        return kind(Noisy(4 * batches), batch_size=2, num_workers=1, **settings)

    def wait_at(self, place):
        marker = self.folder / "waiting"
        if place == self.place and self.global_step >= 5 and self.global_rank == 0:
            self.place = None
            marker.touch()
            while marker.exists():
                time.sleep(0.02)

    def on_train_end(self):
        torch.save((self.first_step, self.state_dict()), self.folder / f"{self.global_rank}.result")


def main(folder, place="", workers="plain", start_method="popen", context="fork"):
    saver = ModelCheckpoint(folder, save_last=True, enable_version_counter=False)
    settings = {"callbacks": [saver], "enable_checkpointing": True, "use_distributed_sampler": True}
    strategy = ZeROStrategy(start_method=start_method, timeout=100)
    trainer = make_trainer(strategy, devices=2, max_epochs=3, **settings)
    trainer.fit(Waiting(Path(folder), place, workers, context), ckpt_path="last")


if __name__ == "__main__":
    main(*sys.argv[1:])
