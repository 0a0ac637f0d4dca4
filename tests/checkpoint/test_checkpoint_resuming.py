"""With dropout and shuffling, a resumed run is the uninterrupted one, wherever it was saved."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from tests.checkpoint.test_checkpoints import assert_close, final_weights
from tests.support.ranks import run_ranks
from tests.support.training import Case, make_strategy, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")


class Stream(IterableDataset):
    """Of unknown length, and different on each rank."""

    def __init__(self):
        self.position = 100 * dist.get_rank()

    def __iter__(self):
        while self.position % 5 != 4:
            self.position += 1
            yield self.position
        self.position += 1

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


LOADERS = {
    "plain": lambda: DataLoader(range(4), shuffle=True),
    "plain_workers": lambda: DataLoader(range(8), sampler=DistributedSampler(range(8)), num_workers=1),
    "shuffled": lambda: StatefulDataLoader(range(4), shuffle=True),
    "distributed": lambda: StatefulDataLoader(range(8), sampler=DistributedSampler(range(8))),
    "stateful_sampler": lambda: StatefulDataLoader(range(8), sampler=StatefulDistributedSampler(range(8))),
    "stream": lambda: StatefulDataLoader(Stream()),
}
MOMENTS = {
    "epoch_end": {"save_on_train_epoch_end": True},
    "validation_end": {"save_on_train_epoch_end": False},
    "batch_end": {"every_n_train_steps": 1},
}


def noisy(loader, seed):
    class Noisy(Case):
        def build(self):
            for seed_with in (torch.manual_seed, random.seed, np.random.seed):
                seed_with(seed + dist.get_rank())

        def train_dataloader(self):
            return LOADERS[loader]()

        def val_dataloader(self):
            return DataLoader(range(2))

        def training_step(self, batch):
            x, y = self.data(int(batch), 0)
            x = nn.functional.dropout(x, 0.3) + random.gauss(0, 1) + np.random.randn()
            return nn.functional.mse_loss(self(x), y)

        def validation_step(self, batch):
            pass

    return Noisy


@pytest.mark.parametrize(
    ("loader", "moment", "trainer"),
    [
        ("plain", "epoch_end", {"max_epochs": -1, "max_steps": 12, "limit_val_batches": 0}),
        ("plain", "epoch_end", {"reload_dataloaders_every_n_epochs": 1}),
        ("plain", "validation_end", {}),
        ("plain_workers", "epoch_end", {"limit_val_batches": 0}),
        ("shuffled", "epoch_end", {}),
        ("distributed", "batch_end", {"val_check_interval": 2}),
        ("stateful_sampler", "batch_end", {}),
        ("stream", "batch_end", {"limit_val_batches": 0}),
        ("stream", "epoch_end", {}),
        ("stream", "validation_end", {"max_epochs": -1, "max_steps": 12}),
        ("shuffled", "validation_end", {"max_epochs": -1, "max_steps": 12, "val_check_interval": 2}),
        ("shuffled", "batch_end", {"max_epochs": -1, "max_steps": 12, "accumulate_grad_batches": 2}),
    ],
    ids=str,
)
def test_every_checkpoint_continues_the_same_run(tmp_path, loader, moment, trainer):
    def check():
        settings = {"state_dict_type": "sharded" if moment == "batch_end" else "full"}
        run = {"settings": settings, "max_epochs": 3, **trainer}
        save = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **MOMENTS[moment])
        expected = final_weights(noisy(loader, 0), "ddp", save=save, **run)
        paths = [path for step in (3, 4, 6, 8) if (path := Path(tmp_path, f"step={step}.ckpt")).exists()]
        assert len(paths) >= 2
        for path in paths[:3]:
            assert_close(final_weights(noisy(loader, 50), "ddp", resume=path, **run), expected, 0, path.name)

    run_ranks(2, check)


def test_another_world_size_drops_the_loaders_places_with_a_warning(tmp_path):
    def resume():
        trainer = make_trainer(make_strategy(2))
        with pytest.warns(UserWarning, match="saved in mid-epoch by 2 ranks"):
            trainer.fit(noisy("shuffled", 0)(), ckpt_path=tmp_path / "step=2.ckpt")
        return trainer.global_step

    save = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=2)
    run_ranks(2, final_weights, noisy("shuffled", 0), "ddp", save=save)
    assert run_ranks(1, resume) == [4]
