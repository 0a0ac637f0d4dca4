"""Random models and settings against one process."""

import random

import pytest
import torch
from torch import nn, optim

from tests.support.ranks import run_ranks
from tests.support.training import STAGES, WIDTH, Case, assert_same, fit

DRAWS_PER_WORLD = 8

LAYERS = (
    lambda size: nn.Sequential(nn.Linear(WIDTH, size), nn.Tanh(), nn.Linear(size, WIDTH)),
    lambda size: nn.Sequential(nn.Linear(WIDTH, size, bias=False), nn.GELU(), nn.Linear(size, WIDTH)),
    lambda size: nn.TransformerEncoderLayer(WIDTH, 2, size, dropout=0, activation="gelu"),
    lambda _: nn.LayerNorm(WIDTH),
    lambda _: nn.GRUCell(WIDTH, WIDTH),
    lambda _: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
)
OPTIMIZERS = (
    lambda groups: optim.SGD(groups, 0.02, momentum=0.9, weight_decay=0.1),
    lambda groups: optim.AdamW(groups, 0.01, eps=0.05, fused=True),
    lambda groups: optim.Adam(groups, 0.01, eps=0.05, amsgrad=True, foreach=True),
    lambda groups: optim.RMSprop(groups, 0.002, eps=0.05, momentum=0.5),
    lambda groups: optim.Adagrad(groups, initial_accumulator_value=0.1),
    lambda groups: optim.Adafactor(groups, eps=(0.01, 0.001)),
)


def draw(seed, world_size):
    """The arguments of `fit`."""
    rng = random.Random(seed)
    layers = [(rng.choice(LAYERS), rng.choice([1, 5, 33, 1500])) for _ in range(rng.randint(1, 5))]
    make_optimizer, skip_rate = rng.choice(OPTIMIZERS), rng.choice([0, 0.4])

    class Drawn(Case):
        batches = 5

        def build(self):
            self.blocks = nn.ModuleList(make(size) for make, size in layers)
            self.blocks.append(self.blocks[seed % len(layers)])
            freezing = random.Random(seed)
            for param in self.blocks.parameters():
                param.requires_grad_(freezing.random() > 0.15)

        def features(self, x, batch=0, rank=0):
            path = random.Random(f"{seed} {batch} {rank}")
            for layer in self.blocks:
                x = x if path.random() < skip_rate else x + 0.5 * layer(x)
            return x

        def optimizer(self, params):
            params = list(params)
            return make_optimizer([{"params": params[::2]}, {"params": params[1::2], "lr": 0.005}])

    stage = STAGES[seed % len(STAGES)]
    strategy = {
        "bucket_cap_mb": rng.choice([1e-4, 1e-3, 0.05, 25]),
        "overlap": rng.random() < 0.7,
        "transport": rng.choice(["poison", "p2p", "native"]),
    }
    if stage == 3:
        strategy["persistence_threshold"] = rng.choice([1, 100, 4096])
    trainer = {"accumulate_grad_batches": rng.randint(1, 3), "gradient_clip_val": rng.choice([None, 0.3])}
    return Drawn, world_size, stage, strategy, trainer


@pytest.mark.parametrize("world_size", [1, 2, 3, 4])
def test_drawn_runs_match_one_process(world_size):
    seeds = range(world_size * DRAWS_PER_WORLD, (world_size + 1) * DRAWS_PER_WORLD)
    draws = [draw(seed, world_size) for seed in seeds]
    (expected,) = run_ranks(
        None, lambda: [fit(case, world_size, None, None, trainer) for case, *_, trainer in draws]
    )
    results = run_ranks(world_size, lambda: [fit(*drawn) for drawn in draws], deadline=180)
    for seed, one, *ranks in zip(seeds, expected, *results, strict=True):
        assert all(torch.isfinite(tensor).all() for tensor in one["weights"].values())
        try:
            assert_same(ranks, one)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from None
