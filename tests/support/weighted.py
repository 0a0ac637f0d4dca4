"""Batches with different numbers of tokens, and their oracle: one process on a step's batches, joined."""

import torch
from torch.utils.data import DataLoader

from lightning_dp import WeightedLoss
from tests import simulated_gpu
from tests.support.ranks import run_ranks
from tests.support.training import (
    WIDTH,
    Case,
    assert_same,
    assert_trained,
    make_strategy,
    make_trainer,
    weights_of,
)


class Masked(Case):
    """Its last window is short. Ranks and whole batches have no tokens, which gives NaN gradients."""

    batches, window = 8, 3
    exact_precision = "32-true"
    tokens = ((1, 0, 7), (8, 2, 0), (0, 0, 0), (0, 0, 0), (3, 8, 1), (5, 1, 1), (2, 6, 4), (0, 1, 8))
    """By batch and rank."""

    @property
    def data_rank(self):
        return getattr(self.trainer.strategy, "data_parallel_rank", self.global_rank)

    def data(self, batch, rank):
        generator = torch.Generator().manual_seed(1000 * (batch + 100 * self.current_epoch) + rank)
        x, y = (
            torch.randn(8, size, generator=generator, dtype=torch.float32).to(self.device, self.dtype)
            for size in (WIDTH, 3)
        )
        return x, y, torch.arange(8, device=self.device) < self.tokens[batch][rank]

    def mean_loss(self, x, y, mask):
        return ((self(x) - y).square().mean(1) * mask).sum() / mask.sum()

    def training_step(self, batch):
        data = self.data(batch, self.data_rank)
        count = data[-1].sum()
        return {"loss": self.mean_loss(*data), "weight": count if batch % 2 else count.item()}


class FarApart(Masked):
    """Each token of a batch has a weight, from 1e-3 to 1e6. Light batches come first, and also last."""

    token_weights = (1e-3, 1e6, 1.0, 1.0, 1e5, 1e-3, 1.0, 3e4)

    def data(self, batch, rank):
        x, y, mask = super().data(batch, rank)
        return x, y, mask.float() * self.token_weights[batch]

    def mean_loss(self, x, y, mask):
        return ((self(x).float() - y).square().mean(1) * (mask / mask.sum())).sum()


def joined(case):
    class Joined(case):
        def train_dataloader(self):
            return DataLoader(range(0, self.batches, self.window), batch_size=None)

        def training_step(self, first):
            batches = range(first, min(first + self.window, self.batches))
            parts = [self.data(batch, rank) for batch in batches for rank in range(self.world_size)]
            data = list(map(torch.cat, zip(*parts, strict=True)))
            return self.mean_loss(*data) if data[-1].any() else sum(p.sum() for p in self.parameters()) * 0

    return Joined


def fit_weighted(case, size, stage, settings=None, ckpt_path=None, callbacks=(), **trainer):
    """A `stage` that is None or "ddp" is Lightning's own strategy."""
    model = case(size)
    strategy = (stage or "auto") if stage in (None, "ddp") else make_strategy(stage, **settings or {})
    options = case.trainer_settings() | {"accumulate_grad_batches": case.window} | trainer
    make_trainer(strategy, callbacks=[*callbacks, WeightedLoss()], **options).fit(model, ckpt_path=ckpt_path)
    simulated_gpu.finish()
    return {"weights": {name: w.double() for name, w in weights_of(model).items()}, "seen": model.seen}


def fit_joined(case, size, **trainer):
    model = joined(case)(size)
    make_trainer(**trainer).fit(model)
    return {"weights": {name: w.double() for name, w in weights_of(model).items()}, "seen": model.seen}


def assert_match_joined_batches(case, variants, ranks=2, size=None, tolerance=1e-5, **trainer):
    """`variants` has a stage and its settings by name. `size` is the number of data-parallel ranks."""
    size = size or ranks or 1

    def fit_under_each():
        results = []
        for name, variant in variants.items():
            try:
                results.append(fit_weighted(case, size, *variant, **trainer))
            except Exception as error:
                raise RuntimeError(f"under {name}") from error
        return results

    (expected,) = run_ranks(None, fit_joined, case, size, **{**trainer, "precision": case.exact_precision})
    assert_trained(case, size, expected)
    for name, results in zip(variants, zip(*run_ranks(ranks, fit_under_each), strict=True), strict=True):
        try:
            assert_same(results, expected, tolerance)
        except AssertionError as error:
            raise AssertionError(f"under {name}: {error}") from None
