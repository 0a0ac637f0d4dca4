import pytest
import torch

from tests.engine.test_precision import Fused
from tests.gpu.support import OFFLOADED, assert_match_one_process, with_loss_scale
from tests.gpu.test_strategies import Accumulating
from tests.support import scenarios
from tests.support.training import Case

pytestmark = pytest.mark.gpu

OF_WEIGHTS = {name: variant for name, variant in OFFLOADED.items() if name.startswith("zero3")}


def test_accumulation_and_clipping():
    assert_match_one_process(Accumulating, OFFLOADED)


def test_true_bf16():
    assert_match_one_process(Case, OFFLOADED, tolerance=0.02, precision="bf16-true")


def test_a_fused_optimizer_gets_its_loss_scale():
    assert_match_one_process(with_loss_scale(Fused), OFFLOADED, tolerance=0.005)


def test_a_fused_optimizer_gets_a_rate_that_is_on_the_device():
    class RateOnTheDevice(Case):
        def optimizer(self, params):
            rate = torch.tensor(0.02, device=self.trainer.strategy.root_device)
            return torch.optim.AdamW(params, lr=rate, eps=0.05, fused=True)

    assert_match_one_process(RateOnTheDevice, OFFLOADED)


@pytest.mark.parametrize(
    "case",
    [
        scenarios.ForwardWritesItsWeights,
        scenarios.WeightsChangedBetweenSteps,
        scenarios.SeveralBackwardsAStep,
    ],
    ids=lambda case: case.__name__,
)
def test_writes_reach_offloaded_weights(case):
    assert_match_one_process(case, OF_WEIGHTS)


def test_with_no_room_for_copies_in_flight(monkeypatch):
    monkeypatch.setattr("lightning_dp.engine.zero3.units._WRITE_CHECK_BYTES", 1)
    monkeypatch.setattr("lightning_dp.engine.offload._MOST_BYTES_PASSING", 1)
    assert_match_one_process(scenarios.ForwardWritesItsWeights, OF_WEIGHTS, accumulate_grad_batches=2)
