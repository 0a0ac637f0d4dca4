"""A resume in mid-epoch trains on exactly the samples that are left, and loads no others."""

import multiprocessing
import random
import warnings
from collections import Counter
from itertools import chain, pairwise
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from lightning_dp import AsyncDPStrategy, DiLoCoStrategy
from tests.support import hardware
from tests.support.ranks import run_ranks
from tests.support.training import STRATEGIES, make_strategy, make_trainer, weights_of

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")

SAMPLES = 37
_loads = multiprocessing.get_context("fork").Array("i", 64)
"""How often any rank or worker has loaded each sample."""


class Numbers(Dataset):
    def __init__(self, length=SAMPLES):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        with _loads.get_lock():
            _loads[index] += 1
        return index, torch.rand(()) + random.random()


class Stream(IterableDataset):
    def __iter__(self):
        return ((index, 0.0) for index in range(8))


def loader(size=2, kind=DataLoader, length=SAMPLES, sampler=None, seed=0, **settings):
    def make():
        data = Numbers(length)
        return kind(data, batch_size=size, sampler=sampler and sampler(data, seed=seed), **settings)

    return make


class Model(pl.LightningModule):
    """The gradient of `uses` is 1 for each sample of the batch, so it tells what has entered the model."""

    def __init__(self, make_loader, noise=0.0, save=None):
        super().__init__()
        torch.manual_seed(0)
        random.seed(0)
        self.uses = nn.Parameter(torch.zeros(64))
        self.net = nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 1))
        self.make_loader, self.noise, self.save = make_loader, noise, save or {}
        self.trained, self.validated, self.scheduled = {}, [], []

    def train_dataloader(self):
        return self.make_loader()

    def val_dataloader(self):
        return DataLoader(range(3))

    def training_step(self, batch):
        index, noise = (torch.as_tensor(part, device=self.device).view(-1) for part in batch)
        self.trained.setdefault(self.current_epoch, []).append(index.tolist())
        x = (index / SAMPLES + self.noise * (noise + torch.rand(()))).float().unsqueeze(1)
        loss = (self.net(x) - x.square()).square().sum() / 50 - self.uses[index].sum()
        # A sum over ranks and batches, so that a step does not depend on how its samples are divided.
        replicas = (self.trainer.distributed_sampler_kwargs or {"num_replicas": 1})["num_replicas"]
        return loss * replicas * self.trainer.accumulate_grad_batches

    def validation_step(self, batch):
        pass

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.save_at(self.trainer.fit_loop.total_batch_idx + 1)

    def on_validation_end(self):
        self.validated.append((self.current_epoch, self.trainer.is_last_batch))
        self.save_at("validation")

    def save_at(self, moment):
        if moment in self.save:
            self.trainer.save_checkpoint(self.save.pop(moment))

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # sets up the data before the loops are restored
        optimizer = torch.optim.SGD(self.parameters(), lr=0.125)
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)]


def fit(make_loader, strategy=0, resume=None, save=None, then_save=None, noise=0.0, **settings):
    model = Model(make_loader, noise, dict(save or {}))
    strategy = make_strategy(strategy) if strategy in STRATEGIES else strategy
    defaults = {"use_distributed_sampler": True, "num_sanity_val_steps": 0}
    trainer = make_trainer(strategy, **defaults | settings)
    before = list(_loads)
    if dist.is_initialized():
        dist.barrier()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model, ckpt_path=resume)
    loads = Counter({index: count - before[index] for index, count in enumerate(_loads)})
    if then_save:
        trainer.save_checkpoint(then_save)
    weights, everyone = weights_of(model), [model.trained]
    if dist.is_initialized():
        dist.all_gather_object(everyone := [None] * dist.get_world_size(), model.trained)
    return {
        "weights": weights,
        "uses": (weights["uses"][:SAMPLES] * 8).round().int().tolist(),
        "trained": [samples(chain(*(own.get(epoch, []) for own in everyone))) for epoch in (0, 1)],
        "batches": model.trained,
        "loaded": sorted(loads.elements()),
        "warned": " ".join(str(w.message) for w in caught if "epoch" in str(w.message).partition(".")[0]),
        "validated": model.validated,
        "scheduled": trainer.lr_scheduler_configs[0].scheduler.last_epoch,
    }


def samples(batches):
    return sorted(index for batch in batches for index in batch)


def order(epoch=0, seed=0):
    return torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(seed + epoch)).tolist()


def fit_each(world_size, runs):
    """Rank 0's result for each run's arguments. A strategy may be a function that makes one."""

    def run(strategy=0, **settings):
        return fit(strategy=strategy() if callable(strategy) else strategy, **settings)

    return run_ranks(world_size, lambda: {name: run(**each) for name, each in runs.items()}, deadline=200)[0]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Checkpoints of two ranks with batches of two, by the count of batches."""
    folder = tmp_path_factory.mktemp("position")
    paths = {moment: folder / f"{moment}.ckpt" for moment in (3, 8, 9, 13, "validation")}
    run_ranks(2, fit, loader(), 2, save=paths, max_epochs=2)
    return paths


def assert_goes_on(result, seen, label=""):
    rest = sorted(order()[seen:])
    assert (result["trained"][0], result["loaded"], result["warned"]) == (rest, rest, ""), label
    assert result["uses"] == [1] * SAMPLES, label
    assert (result["validated"], result["scheduled"]) == ([(0, True)], 1), label


def test_three_ranks_go_on_with_the_samples_that_two_have_left(saved):
    runs = {each: {"make_loader": loader(), "strategy": each} for each in STRATEGIES} | {
        "larger batches": {"make_loader": loader(5)},
        "no batches": {"make_loader": loader(None)},
        "accumulation": {"make_loader": loader(1), "accumulate_grad_batches": 4},
        "workers": {"make_loader": loader(num_workers=2)},
        "stateful": {"make_loader": loader(3, StatefulDataLoader, num_workers=1)},
        "another seed": {"make_loader": loader(sampler=DistributedSampler, seed=5)},
        "synchronous": {
            "make_loader": loader(),
            "strategy": lambda: AsyncDPStrategy(max_staleness=0, **hardware.placement()),
        },
    }
    runs = {name: {**each, "resume": saved[3]} for name, each in runs.items()}
    # One sample is left, so two ranks never have a batch.
    last = {f"last {each}": {**runs[each], "resume": saved[9]} for each in (0, 3, "fsdp2", "synchronous")}
    for name, result in fit_each(3, runs | last).items():
        assert_goes_on(result, 36 if name in last else 12, name)


def test_the_weights_are_those_of_one_process_that_takes_the_same_steps(saved):
    cuts = [0, 4, 8, 12, 18, 24, 30, 36, 37]
    steps = [order()[start:end] for start, end in pairwise(cuts)]
    (expected,) = run_ranks(None, fit, lambda: DataLoader(Numbers(), batch_sampler=steps), "auto")
    runs = {each: {"make_loader": loader(), "strategy": each, "resume": saved[3]} for each in STRATEGIES}
    for result in fit_each(3, runs).values():
        torch.testing.assert_close(result["weights"], expected["weights"], rtol=0, atol=1e-5)


def test_an_epoch_is_resumed_three_times_and_the_next_is_whole(saved, tmp_path):
    second, third = tmp_path / "second.ckpt", tmp_path / "third"
    stateful = loader(1, StatefulDataLoader, sampler=StatefulDistributedSampler, seed=5)
    result = run_ranks(3, fit, stateful, 3, saved[3], max_steps=5, then_save=second)[0]
    assert result["trained"][0] == sorted(order()[12:18])

    def resume():
        # It is saved in the second of a step's three batches, which are therefore still to be trained on.
        strategy = make_strategy("fsdp2", state_dict_type="sharded")
        return fit(loader(), strategy, second, {10: third}, accumulate_grad_batches=3)

    assert_goes_on(run_ranks(1, resume)[0], 18)
    persistent = loader(3, num_workers=1, persistent_workers=True)
    result = run_ranks(2, fit, persistent, 1, third, max_epochs=2)[0]
    assert result["trained"] == [sorted(order()[24:]), sorted(order(1) + order(1)[:1])]
    assert result["uses"] == [2 + (index == order(1)[0]) for index in range(SAMPLES)]


def test_limits_and_ends_of_epochs_at_another_size(saved):
    runs = {
        "second epoch": {"make_loader": loader(3), "resume": saved[13], "max_epochs": 2},
        "drop_last": {"make_loader": loader(4, drop_last=True), "resume": saved[3]},
        "nothing left": {"make_loader": loader(8, drop_last=True), "resume": saved[8]},
        "limit": {"make_loader": loader(3), "resume": saved[3], "limit_train_batches": 6},
        "validating": {"make_loader": loader(), "resume": saved["validation"], "max_epochs": 2},
        "interval": {"make_loader": loader(), "resume": saved[3], "val_check_interval": 5},
    }
    results = fit_each(1, runs)
    assert results["second epoch"]["trained"] == [[], sorted(order(1)[12:])]
    assert results["drop_last"]["trained"][0] == sorted(order()[12:36])
    assert results["nothing left"]["trained"][0] == []
    assert results["limit"]["trained"][0] == sorted(order()[12:18])
    assert results["validating"]["trained"] == [[], list(range(SAMPLES))]
    for name in ("drop_last", "nothing left", "limit"):
        assert (results[name]["validated"], results[name]["scheduled"]) == ([(0, True)], 1), name
    assert results["interval"]["validated"] == [(0, False)] * 2  # after 10 and 15 of 19 batches
    assert {result["warned"] for result in results.values()} == {""}


def test_the_same_size_equals_an_uninterrupted_run_with_random_workers(tmp_path):
    loaders = {
        "plain": loader(),
        "workers": loader(num_workers=2),
        "persistent": loader(num_workers=2, persistent_workers=True),
        "stateful": loader(2, StatefulDataLoader, shuffle=True, num_workers=2, persistent_workers=True),
    }

    def check():
        for (name, make), strategy in zip(loaders.items(), (0, 1, 3, "fsdp2"), strict=True):
            first, second = (tmp_path / f"{name}{number}.ckpt" for number in (1, 2))
            run = {"noise": 1.0, "max_steps": 12, "max_epochs": 2}
            expected = fit(make, strategy, save={1: first}, **run)
            for result in (
                fit(make, strategy, first, {4: second}, **run),
                fit(make, strategy, second, **run),
            ):
                torch.testing.assert_close(result["weights"], expected["weights"], rtol=0, atol=0, msg=name)
            assert result["batches"][0] == expected["batches"][0][4:]

    run_ranks(2, check, deadline=200)


def test_a_save_within_a_step_or_after_a_cut_continues_the_same_run(tmp_path):
    def check():
        run = {"accumulate_grad_batches": 2, "max_epochs": 2, "val_check_interval": 3}
        run["check_val_every_n_epoch"] = None
        paths = {"validation": tmp_path / "within.ckpt", 15: tmp_path / "later.ckpt"}
        expected = fit(loader(), 1, save=paths, **run)
        saver = ModelCheckpoint(tmp_path, "cut", save_on_train_epoch_end=True)
        fit(loader(), 1, max_steps=7, callbacks=[saver], enable_checkpointing=True, **run)
        for path in (*paths.values(), tmp_path / "cut.ckpt"):
            result = fit(loader(), 1, path, **run)
            torch.testing.assert_close(result["weights"], expected["weights"], rtol=0, atol=0, msg=path.name)
            assert len(result["validated"]) == (6 if path.stem == "within" else 2), path.name

    run_ranks(2, check)


def test_a_tensor_parallel_group_shares_its_samples(saved):
    def resume():
        strategy = make_strategy(
            "fsdp2", tensor_parallel_size=2, tensor_parallel_plan={"net.0": "colwise", "net.2": "rowwise"}
        )
        return fit(loader(3), strategy, saved[3])

    for result in run_ranks(2, resume):
        assert samples(result["batches"][0]) == sorted(order()[12:]) and result["uses"] == [1] * SAMPLES


def test_a_sampler_that_lightning_wraps_is_drawn_again(tmp_path):
    """`StatefulDataLoader(shuffle=True)` has one with a generator of its own, seeded by torch's."""

    def shuffled(size, seed):
        def make():
            torch.manual_seed(seed())
            return loader(size, StatefulDataLoader, shuffle=True)()

        return make

    own, shared, end = (tmp_path / f"{name}.ckpt" for name in ("own", "shared", "end"))

    def save():
        fit(shuffled(2, dist.get_rank), save={3: own})
        expected = fit(shuffled(2, lambda: 1), save={3: shared, 10: end}, max_epochs=2)
        assert fit(shuffled(2, lambda: 2), 0, end, max_epochs=2)["batches"][1] == expected["batches"][1]

    run_ranks(2, save)
    make = shuffled(3, lambda: 2)
    results = fit_each(3, {path: {"make_loader": make, "resume": path} for path in (own, shared)})
    assert results[shared]["uses"] == [1] * SAMPLES and len(results[shared]["loaded"]) == SAMPLES - 12
    assert "each rank's sampler drew another order" in results[own]["warned"]


def test_replicas_go_on_at_another_size_and_stock_lightning_opens_the_checkpoint(saved):
    def resume():
        return fit(loader(), DiLoCoStrategy(2, **hardware.placement()), saved[3])

    result = run_ranks(3, resume)[0]
    assert (result["trained"][0], result["warned"]) == (sorted(order()[12:]), "")
    assert run_ranks(None, fit, loader(), "auto", saved[3])[0]["scheduled"] == 1


def test_a_position_that_cannot_be_restored_brings_a_warning(saved, tmp_path):
    def custom_batches():
        class Reversed(BatchSampler):
            def __iter__(self):
                return reversed(list(super().__iter__()))

        return DataLoader(data := Numbers(), batch_sampler=Reversed(DistributedSampler(data), 2, False))

    old = torch.load(saved[3])
    del old["lightning_dp"]
    torch.save(old, stock := Path(tmp_path, "stock.ckpt"))
    reasons = {
        "the dataset is iterable": lambda: DataLoader(Stream()),
        "the dataset had 37 samples and now has 20": loader(length=20),
        "does not give the same order": loader(sampler=lambda *_, seed: SubsetRandomSampler(range(SAMPLES))),
        "the batch sampler is a Reversed": custom_batches,
    }
    runs = {reason: {"make_loader": make, "resume": saved[3]} for reason, make in reasons.items()}
    runs["does not record it"] = {"make_loader": loader(), "resume": stock}
    results = fit_each(1, runs)
    for reason, result in results.items():
        assert reason in result["warned"] and "after 3 batches" in result["warned"]
        assert "may be repeated" in result["warned"]
        assert ("last 3 batches are missed" in result["warned"]) == ("iterable" not in reason)
    assert results["does not record it"]["trained"][0] == sorted(order()[:32])

    def asynchronous():
        return fit(loader(), AsyncDPStrategy(**hardware.placement()), saved[3])["warned"]

    assert "some others are missed" in run_ranks(3, asynchronous)[0]
    assert "cannot be restored" not in run_ranks(2, asynchronous)[0]
