"""Asynchronous training with a rank that lags: the bound, the data, the loop, and one model on all ranks."""

import os
import signal
import time
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler
from torchmetrics import SumMetric

from tests.support.ranks import run_ranks
from tests.support.stragglers import Stream, Tally, assert_one_model, fit_async, lag, run_each, run_of, uses
from tests.support.training import make_strategy, make_trainer

RANKS = 3
BACKUP = {"backup_workers": 1}


class Scheduled(Tally):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.seen.append(steps := self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_train_end(self):
        self.seen.append(self.lr_schedulers().last_epoch)


class Streaming(Tally):
    def train_dataloader(self):
        own = range(32 * self.global_rank, 32 * self.global_rank + (12, 20, 32)[self.global_rank])
        return DataLoader(Stream(own), 2)


class PrivateData(Tally):
    def train_dataloader(self):
        return DataLoader(range(self.global_rank, self.samples, RANKS), 2)


class SampledByWorkers(Tally):
    def train_dataloader(self):
        order = SubsetRandomSampler(range(self.samples), torch.Generator().manual_seed(0))
        return DataLoader(range(self.samples), 4, sampler=order, num_workers=1)


class Validated(Tally):
    def __init__(self):
        super().__init__()
        self.count = SumMetric()

    def training_step(self, batch):
        self.count.update(len(batch))
        self.log("samples", self.count, on_step=False, on_epoch=True)
        self.log("gradients", 1.0, sync_dist=True, reduce_fx="sum", prog_bar=True)
        self.log("mean", batch.float().mean(), sync_dist=True, on_step=False, on_epoch=True)
        return super().training_step(batch)

    def on_before_optimizer_step(self, optimizer):
        assert self.trainer.callback_metrics["gradients"] == RANKS
        norm = torch.cat([self.by_sample.grad, self.by_version.grad]).norm()
        torch.testing.assert_close(self.trainer.strategy.gradient_norm(), norm)

    def val_dataloader(self):
        return DataLoader(range(6), 2)

    def validation_step(self, batch):
        self.seen.append((self.global_step, self.by_sample.tolist(), float(self.norm.running_mean)))
        self.log("flat", 1.0, sync_dist=True, on_step=True, on_epoch=True)


class BusyHooks(Tally):
    """They write weights and communicate, in steps that a fast rank runs several batches of."""

    def __init__(self):
        super().__init__()
        self.ticks = nn.Parameter(torch.zeros(()), requires_grad=False)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        super().on_train_batch_end(outputs, batch, batch_idx)
        self.ticks.data += 1
        assert self.by_sample.grad is not None
        if batch_idx % 2:
            self.by_version.data[-1] += 1
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5
        if batch_idx % 3 == 2:
            dist.all_reduce(steps := torch.tensor(self.global_step))
            assert steps == RANKS * self.global_step
        if batch_idx % 5 == 4:
            self.seen.append(self.all_gather(torch.tensor(self.global_step)).tolist())


class Unpacking(Tally):
    def train_dataloader(self):
        return DataLoader([{"index": index} for index in range(24)], 2)

    def on_before_batch_transfer(self, batch, _):
        return batch.pop("index")


class Thawed(Tally):
    def __init__(self):
        super().__init__()
        self.by_sample.requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        self.by_sample.requires_grad_(batch_idx >= 4)


class Stopping(Tally):
    stoppers = range(RANKS)

    def on_train_batch_end(self, *_):
        if self.global_step == 3 and self.global_rank in self.stoppers:
            self.trainer.should_stop = True


class StoppingWithTheLastData(Stopping):
    """The others have run out of data, so no gradient tells that they have trained on."""

    stoppers, slow_rank = [0], None

    def train_dataloader(self):
        return DataLoader(Stream(range(self.samples if self.global_rank == 0 else 2)), 2)


class Terminated(Tally):
    def on_train_batch_end(self, *_):
        if self.global_step == 3 and self.global_rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)


class Frozen(Tally):
    """The slow rank's first batch ends only once another rank has made ten steps without it."""

    def training_step(self, batch):
        if self.global_rank == 1 and self.global_step >= 10:
            Path("ten").touch()
        while self.global_rank == 0 and not Path("ten").exists():
            time.sleep(0.01)
        self.log("loss", 1.0, sync_dist=True, prog_bar=True)
        return super().training_step(batch)


class FarBehind(Tally):
    def on_after_backward(self):
        if self.global_rank == 0:
            self.seen.append(lag(100))


def with_little_memory():
    with mock.patch("lightning_dp.strategies.async_dp._BACKLOG_BYTES", 0):
        return fit_async(FarBehind(lag_batches=0), BACKUP, max_steps=9)


def saving(folder, **settings):
    return {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(folder, "{step}", **settings)]}


def validated():
    settings = saving("validated", every_n_train_steps=5, save_top_k=-1)
    result = fit_async(
        Validated(), val_check_interval=4, logger=CSVLogger("."), log_every_n_steps=4, **settings
    )
    dist.barrier()
    return result | {"csv": Path("lightning_logs/version_0/metrics.csv").read_text()}


def under_zero():
    trainer = make_trainer(make_strategy(2), max_epochs=2, use_distributed_sampler=True)
    model = Tally(slow_rank=None)
    model.on_before_optimizer_step = lambda _: None
    trainer.fit(model, ckpt_path="validated/step=10.ckpt")
    trainer.save_checkpoint("zero.ckpt")
    return trainer.global_step


def cut_short():
    settings = saving("short", every_n_train_steps=7)
    fit_async(Tally(), {"state_dict_type": "sharded", **BACKUP}, max_steps=9, **settings)
    return fit_async(Tally(), BACKUP, ckpt_path="short/step=7.ckpt")


def on_the_clock():
    settings = saving("clock", train_time_interval=timedelta(milliseconds=100), save_top_k=-1)
    model = Validated()
    result = fit_async(
        model, max_epochs=-1, max_time={"seconds": 1}, val_check_interval={"milliseconds": 300}, **settings
    )
    return result | {"files": os.listdir("clock")}


def overflowing():
    scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=1)
    return fit_async(Tally(), precision=None, plugins=MixedPrecision("16-mixed", "cpu", scaler))


def frozen():
    settings = saving("never", train_time_interval=timedelta(days=1))
    return fit_async(Frozen(), BACKUP, max_time={"days": 1}, enable_progress_bar=True, **settings)


RUNS = {
    "plain": run_of(Tally),
    "tight": run_of(partial(Tally, lag_batches=100, samples=36, slow_rank=2), {"max_staleness": 1}),
    "accumulated": run_of(partial(Tally, lag_batches=4), accumulate_grad_batches=3, max_epochs=2),
    "workers": run_of(SampledByWorkers),
    "private": run_of(partial(PrivateData, samples=36), use_distributed_sampler=False),
    "stream": run_of(Streaming, accumulate_grad_batches=2),
    "scaled": overflowing,
    "backup": run_of(Tally, BACKUP),
    "backup, private": run_of(PrivateData, BACKUP, use_distributed_sampler=False),
    "backup, stream": run_of(Streaming, BACKUP),
    "frozen": frozen,
    "little memory": with_little_memory,
    "scheduled": run_of(Scheduled, accumulate_grad_batches=3, gradient_clip_val=0.1),
    "scheduled, backup": run_of(Scheduled, BACKUP, accumulate_grad_batches=3),
    "validated": validated,
    "resumed": run_of(Tally, ckpt_path="validated/step=10.ckpt"),
    "cut short": cut_short,
    "under zero": under_zero,
    "from zero": run_of(Tally, ckpt_path="zero.ckpt", max_epochs=-1, max_steps=40),
    "hooks": run_of(BusyHooks),
    "unpacking": run_of(Unpacking),
    "thawed": run_of(Thawed),
    "all stop": run_of(Stopping),
    "one stops": run_of(partial(Stopping, stoppers=[1])),
    "the last with data stops": run_of(StoppingWithTheLastData),
    "early stopping": run_of(Validated, val_check_interval=2, callbacks=[EarlyStopping("flat", patience=2)]),
    "clock": on_the_clock,
    "terminated": lambda: fit_async(Terminated(), **saving("terminated", save_last=True)),
    "after the signal": run_of(Tally, ckpt_path="terminated/last.ckpt"),
}


@pytest.fixture(scope="module")
def runs():
    by_rank = run_ranks(RANKS, run_each, RUNS, deadline=400)
    return {name: [results[name] for results in by_rank] for name in RUNS}


@pytest.mark.parametrize("name", [name for name in RUNS if name not in ("under zero", "terminated")])
def test_all_ranks_end_with_one_model(runs, name):
    assert_one_model(runs[name])


@pytest.mark.parametrize(("name", "bound"), [("plain", 4), ("tight", 1), ("accumulated", 4), ("backup", 0)])
def test_staleness_is_bounded_and_logged(runs, name, bound):
    for result in runs[name]:
        staleness = [step["oldest"] for step in result["steps"]]
        assert min(bound, 1) <= max(staleness) <= bound
        assert staleness == result["logged"]


@pytest.mark.parametrize(
    "name", ["plain", "tight", "workers", "private", "scaled", "resumed", "after the signal"]
)
def test_an_epoch_uses_each_sample_once(runs, name):
    assert set(uses(runs[name][0], RANKS)) == {1}
    assert {step["total"] for step in runs[name][0]["steps"]} == {1}


def test_fast_ranks_take_more_of_the_data(runs):
    slow, *fast = (len(result["trained"]) for result in runs["plain"])
    assert slow < min(fast) and slow + sum(fast) == 48
    assert runs["plain"][0]["step"] == 16


def test_accumulation_and_uneven_streams(runs):
    assert set(uses(runs["accumulated"][0], 3 * RANKS)) == {2}
    assert runs["accumulated"][0]["step"] == 12
    assert uses(runs["stream"][0], 2 * RANKS) == [1] * 12 + [0] * 20 + [1] * 20 + [0] * 12 + [1] * 32


def test_backup_workers_drop_late_gradients_and_use_their_batches_later(runs):
    result = runs["backup"][0]
    assert set(uses(result, RANKS - 1)) == {1} and result["step"] == 24
    assert result["metrics"]["async/dropped_gradients"] > 0


def test_backup_workers_lose_the_late_batches_of_private_data(runs):
    result = runs["backup, private"][0]
    assert result["step"] == 16 and sorted(uses(result, RANKS - 1)) == [0] * 32 + [1] * 64
    assert runs["backup, stream"][0]["step"] >= 16


def test_no_step_waits_for_a_backup_worker(runs):
    assert runs["frozen"][0]["step"] == 24


def test_the_updates_that_a_late_rank_keeps_are_bounded(runs):
    assert max(runs["little memory"][0]["seen"]) <= 3 * (RANKS - 1)


@pytest.mark.parametrize(("name", "steps"), [("scheduled", 6), ("scheduled, backup", 9)])
def test_the_estimated_steps_are_the_real_ones(runs, name, steps):
    assert [(result["seen"], result["step"]) for result in runs[name]] == [([steps, steps], steps)] * RANKS


def test_validation_and_logs_are_those_of_one_model(runs):
    first, *others = runs["validated"]
    assert [step for step, *_ in first["seen"]] == [0, 4, 8, 12, 16]
    assert all(other["seen"] == first["seen"] for other in others)
    assert first["metrics"]["samples"] == 96 and first["metrics"]["mean"] == pytest.approx(47.5)
    assert "async/staleness" in first["csv"]


def test_a_folder_from_mid_epoch_resumes_with_the_unused_samples(runs):
    assert set(uses(runs["cut short"][0], RANKS - 1)) == {1}


def test_checkpoints_move_between_strategies(runs):
    assert runs["under zero"] == [32] * RANKS
    assert runs["from zero"][0]["step"] == 40 and len(runs["from zero"][0]["steps"]) == 8


def test_batch_hooks_see_every_batch_and_change_the_model_once_a_step(runs):
    assert max(len(result["trained"]) for result in runs["hooks"]) > 16
    for result in runs["hooks"]:
        assert result["hooked"] == result["trained"]
        assert result["weights"]["ticks"] == 16 and result["weights"]["by_version"][-1] == 8
        assert result["seen"] == [[step] * RANKS for step in (5, 10, 15)]


def test_a_parameter_thawed_in_mid_epoch_is_trained(runs):
    assert set(uses(runs["thawed"][0], RANKS)) == {0, 1}


def test_all_ranks_stop_together(runs):
    assert runs["all stop"][0]["step"] == 3
    assert 3 < runs["one stops"][0]["step"] < 16
    assert 3 < runs["the last with data stops"][0]["step"] < 16
    assert runs["early stopping"][0]["step"] == 6
    assert runs["clock"][0]["files"]
    assert all(result.startswith("SIGTERMException") for result in runs["terminated"])
