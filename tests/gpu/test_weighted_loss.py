"""`WeightedLoss` with weights that lie on the device, where the host must not read them."""

import pytest
import torch

from lightning_dp import GradientNoiseScale, WeightedLoss
from tests.gpu.support import OFFLOADED, PLAIN, TOLERANCE, with_loss_scale
from tests.gpu.test_costs import Resident, ResidentFused, measure
from tests.support.ranks import run_ranks
from tests.support.training import make_strategy, make_trainer
from tests.support.weighted import FarApart, Masked, assert_match_joined_batches

pytestmark = pytest.mark.gpu

SHARDS_ON_THE_HOST = {name: OFFLOADED[name] for name in ("zero2 cpu", "zero3 nvme")}


def test_every_strategy_matches_the_joined_batch():
    variants = PLAIN | SHARDS_ON_THE_HOST | {"fsdp2 cpu": OFFLOADED["fsdp2 cpu"]}
    assert_match_joined_batches(Masked, variants, tolerance=TOLERANCE, gradient_clip_val=2.0)


def test_fp16_with_weights_far_apart():
    variants = {"zero1": PLAIN["zero1"], "fsdp2": PLAIN["fsdp2"]} | SHARDS_ON_THE_HOST
    assert_match_joined_batches(with_loss_scale(FarApart), variants, tolerance=5e-3)


def weighted(case):
    class Weighted(case):
        batches = 12

        def training_step(self, batch):
            tokens = torch.randint(5, (), device=self.device) if batch % 2 else batch
            return {"loss": super().training_step(batch), "weight": tokens}

    return Weighted


@pytest.mark.simulator
def test_the_host_never_waits():
    def callbacks():
        return [WeightedLoss(), GradientNoiseScale(batch_size=4)]

    costs = measure(weighted(with_loss_scale(ResidentFused)), PLAIN, callbacks, accumulate_grad_batches=3)
    assert {name: cost["syncs"] for name, cost in costs.items()} == {name: {} for name in PLAIN}
    costs = measure(
        weighted(Resident), SHARDS_ON_THE_HOST, lambda: [WeightedLoss()], accumulate_grad_batches=3
    )
    assert not any(cost["passes"]["syncs"] for cost in costs.values())


def test_a_negative_weight_on_one_rank_is_reported_on_all():
    class Negative(Masked):
        def training_step(self, batch):
            output = super().training_step(batch)
            return output | {"weight": -output["weight"]} if (batch, self.global_rank) == (1, 1) else output

    def train():
        with pytest.raises(ValueError, match="negative, infinite or NaN 'weight'"):
            make_trainer(make_strategy(2), callbacks=[WeightedLoss()]).fit(Negative(2))

    run_ranks(2, train)
