"""The same weights as one process, over transports, world sizes and the Trainer's options."""

from functools import cache

import pytest
import torch
from torch import nn

from lightning_dp.comm.groups import TRANSPORTS
from tests.support.ranks import run_ranks
from tests.support.training import (
    STAGES,
    WIDTH,
    Case,
    assert_matches_one_process,
    assert_same,
    assert_trained,
    fit,
    one_process,
)

expected_of = cache(one_process)


class TwentySteps(Case):
    batches = 60

    def build(self):
        # Large enough for its gradient to take the path of big tensors.
        self.blocks.insert(1, nn.Sequential(nn.Linear(WIDTH, 1500), nn.Tanh(), nn.Linear(1500, WIDTH)))

    @classmethod
    def trainer_settings(cls):
        return {"accumulate_grad_batches": 3, "gradient_clip_val": 2.0}

    def configure_optimizers(self):
        matrices = [p for p in self.parameters() if p.ndim > 1]
        vectors = [p for p in self.parameters() if p.ndim <= 1]
        optimizer = self.optimizer([{"params": matrices}, {"params": vectors, "weight_decay": 0, "lr": 0.01}])
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


# The world sizes take turns: `test_comm.py` has every transport at both, and the scenarios every stage.
@pytest.mark.parametrize(("stage", "world_size"), [(0, 3), (1, 2), (2, 3), (3, 2)])
def test_twenty_steps_with_accumulation_and_clipping(stage, world_size):
    def fit_on_each():
        return {name: fit(TwentySteps, world_size, stage, {"transport": name}) for name in TRANSPORTS}

    expected, results = expected_of(TwentySteps, world_size), run_ranks(world_size, fit_on_each)
    for name in TRANSPORTS:
        assert_same([result[name] for result in results], expected)
    assert_same([results[0]["shared_memory"]], results[0]["p2p"], tolerance=0)
    assert_trained(TwentySteps, world_size, expected)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("world_size", "strategy", "trainer"),
    [
        pytest.param(1, {"transport": "auto"}, {"gradient_clip_val": 0.3}, id="one device"),
        pytest.param(5, {"transport": "p2p"}, {"gradient_clip_val": 0.3}, id="five ranks"),
        pytest.param(2, {"overlap": False}, {}, id="no overlap"),
        pytest.param(2, {"bucket_cap_mb": 25}, {}, id="one bucket"),
        pytest.param(
            2,
            {},
            {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"},
            id="clip by value",
            marks=pytest.mark.quick,
        ),
        pytest.param(
            2,
            {},
            {"accumulate_grad_batches": 4, "max_epochs": 2},
            id="short last accumulation",
            marks=pytest.mark.quick,
        ),
        pytest.param(2, {}, {"precision": "64-true"}, id="fp64"),
        pytest.param(2, {"activation_checkpointing_policy": {nn.Sequential}}, {}, id="recompute"),
    ],
)
def test_options(stage, world_size, strategy, trainer):
    assert_matches_one_process(Case, stage, world_size, strategy=strategy, trainer=trainer)
