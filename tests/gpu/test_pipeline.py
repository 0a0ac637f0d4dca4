"""Pipelines on GPUs, where activations travel over NCCL."""

import pytest
import torch

from tests.gpu.support import TOLERANCE, with_loss_scale
from tests.gpu.test_costs import Meter
from tests.pipeline.support import PLAN, SCHEDULES, Tied, assert_match_one_process, fit
from tests.support import hardware
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.gpu


def require(ranks):
    if hardware.ranks(ranks) < ranks:
        pytest.skip(f"needs {ranks} GPUs")


def test_every_schedule():
    require(2)
    runs = {name: (Tied, {"schedule": name}, {}) for name in SCHEDULES}
    runs["fp16"] = (with_loss_scale(Tied), {}, {})
    assert_match_one_process(runs, tolerance=TOLERANCE)


def test_two_by_two_by_two():
    require(8)
    settings = {"tensor_parallel_size": 2, "tensor_parallel_plan": PLAN}
    assert_match_one_process({"1f1b": (Tied, settings, {})}, 8, 2, TOLERANCE)


@pytest.mark.simulator
def test_the_host_does_not_wait_in_a_step():
    class Resident(Tied):
        batches = 16

        def tokens(self, batch, replica):
            return torch.ones(2, 3 + batch % 4, dtype=torch.int64, device=self.device)

        def training_step(self, batch):
            loss = super().training_step(batch)
            self.log("loss", loss, batch_size=2)
            return loss

    def syncs(schedule):
        fit(Resident, 1, {"schedule": schedule}, {"callbacks": [meter := Meter()]})
        return dict(meter.result()["syncs"])

    assert run_ranks(2, lambda: [syncs(name) for name in ("1f1b", "zero_bubble")]) == [[{}, {}]] * 2
