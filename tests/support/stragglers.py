"""A model whose gradients tell which samples and which versions they come from, and a rank that lags."""

import multiprocessing
import time

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_dp import AsyncDPStrategy
from tests.support import hardware
from tests.support.training import make_trainer, weights_of

_fast_batches = multiprocessing.get_context("fork").Value("i", 0)


def lag(batches, patience=0.3):
    """Wait until the other ranks have trained on so many more batches, or seem to be waiting. Count them."""
    seen = start = _fast_batches.value
    end = time.monotonic() + patience
    while seen < start + batches and time.monotonic() < end:
        time.sleep(0.002)
        if _fast_batches.value != seen:
            seen, end = _fast_batches.value, time.monotonic() + patience
    return seen - start


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Tally(pl.LightningModule):
    """Each sample and each version has a weight of its own, whose gradient is 1."""

    samples, batch_size, slow_rank, lag_batches = 96, 2, 0, 6

    def __init__(self, **settings):
        super().__init__()
        vars(self).update(settings)
        self.by_sample = nn.Parameter(torch.zeros(self.samples))
        self.by_version = nn.Parameter(torch.zeros(200))
        self.norm = nn.BatchNorm1d(1, affine=False)
        self.trained, self.steps, self.logged, self.hooked, self.seen = [], [], [], [], []

    def train_dataloader(self):
        return DataLoader(range(self.samples), self.batch_size, shuffle=True)

    def training_step(self, batch):
        if self.global_rank == self.slow_rank:
            lag(self.lag_batches)
        else:
            with _fast_batches.get_lock():
                _fast_batches.value += 1
        self.trained.append(batch.tolist())
        self.norm(torch.stack([batch.sum(), batch.max() + 1]).float().view(2, 1))
        return self.by_sample[batch].sum() + self.by_version[self.global_step % 200]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)

    def on_before_optimizer_step(self, optimizer):
        if self.by_version.grad is not None:
            bases = self.by_version.grad.nonzero().flatten()
            self.steps.append({"oldest": self.global_step - int(bases.min()), "total": self.total_weight()})
            self.logged.append(float(self.trainer.callback_metrics["async/max_staleness"]))

    def total_weight(self):
        return round(float(self.by_version.grad.sum()), 4)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.trainer.strategy.has_batch:
            self.hooked.append(batch.tolist())


def fit_async(model, strategy=None, ckpt_path=None, **trainer):
    strategy = AsyncDPStrategy(**{"timeout": 60, **hardware.placement(), **(strategy or {})})
    trainer = make_trainer(strategy, **{"use_distributed_sampler": True, **trainer})
    trainer.fit(model, ckpt_path=ckpt_path)
    lists = {name: getattr(model, name, None) for name in ("trained", "steps", "logged", "hooked", "seen")}
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
    return lists | {"weights": weights_of(model), "step": trainer.global_step, "metrics": metrics}


def run_each(runs):
    """On a rank: each run's result, or its error as text."""

    def attempt(run):
        try:
            return run()
        except (Exception, SystemExit) as error:
            return f"{type(error).__name__}: {error}"
        finally:
            dist.barrier()

    return {name: attempt(run) for name, run in runs.items()}


def run_of(model, strategy=None, **trainer):
    return lambda: fit_async(model(), strategy, **trainer)


def uses(result, divisor):
    """How often each sample has entered the model."""
    return (-result["weights"]["by_sample"] * divisor).round().int().tolist()


def assert_one_model(results):
    for result in results:
        assert not isinstance(result, str), result
        assert result["step"] == results[0]["step"]
        torch.testing.assert_close(result["weights"], results[0]["weights"], rtol=0, atol=0)
