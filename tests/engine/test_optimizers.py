import pytest
import torch
from torch import optim

from tests.support.optimizers import NormalisedSGD, case_with
from tests.support.ranks import run_ranks
from tests.support.scenarios import Manual
from tests.support.training import STAGES, Case, assert_matches_one_process, fit

OPTIMIZERS = {
    "SGD": lambda p: optim.SGD(p, 0.05, momentum=0.9, nesterov=True, weight_decay=0.1),
    "Adam": lambda p: optim.Adam(p, 0.01, eps=0.01, amsgrad=True, foreach=True),
    "fused AdamW": lambda p: optim.AdamW(p, 0.01, eps=0.01, fused=True),
    "Adamax": lambda p: optim.Adamax(p, eps=0.01),
    "NAdam": lambda p: optim.NAdam(p, eps=0.01),
    "RAdam": lambda p: optim.RAdam(p, eps=0.01),
    "Adagrad": lambda p: optim.Adagrad(p, initial_accumulator_value=0.1, lr_decay=0.1),
    "Adadelta": optim.Adadelta,
    "RMSprop": lambda p: optim.RMSprop(p, 0.002, eps=0.01, momentum=0.5, centered=True),
    "Rprop": optim.Rprop,
    "ASGD": optim.ASGD,
    "Adafactor": optim.Adafactor,
    "unknown": NormalisedSGD,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_sharded_optimizer(name):
    assert_matches_one_process(case_with(OPTIMIZERS[name]), stage=2, world_size=3)


@pytest.mark.parametrize("stage", STAGES)
def test_muon_beside_adam(stage):
    class Both(Manual):
        def configure_optimizers(self):
            matrices = [(name, p) for name, p in self.named_parameters() if p.ndim == 2]
            return optim.Muon(matrices, lr=1e-3), self.optimizer(p for p in self.parameters() if p.ndim < 2)

        def training_step(self, batch):
            self.manual_backward(self.over_ranks(self.loss, batch))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

    # Muon orthogonalises in bf16, where a last-bit change of a gradient can flip a rounding.
    assert_matches_one_process(Both, stage, tolerance=1e-4, strategy={"transport": "native"})


def test_a_declared_optimizer_gets_even_slices():
    class Checked(optim.SGD):
        def step(self, closure=None):
            self.saw_a_slice = any(p.shape not in shapes for p in self.param_groups[0]["params"])
            return super().step(closure)

    class Declared(case_with(lambda params: Checked(params, 0.05, momentum=0.9))):
        def on_train_end(self):
            assert self.trainer.optimizers[0].saw_a_slice == (self.trainer.world_size > 1)

    shapes = {param.shape for param in Case().parameters()}
    assert_matches_one_process(Declared, stage=1, strategy={"optimizer_sharding": "elementwise"})


@pytest.mark.parametrize("stage", [1, 2])
def test_each_rank_holds_its_share_of_the_state(stage):
    class Counting(Case):
        def on_train_end(self):
            self.seen = sum(state["exp_avg"].numel() for state in self.trainer.optimizers[0].state.values())

    held = [result["seen"] for result in run_ranks(3, fit, Counting, 3, stage, {"bucket_cap_mb": 25})]
    total = sum(param.numel() for param in Case().parameters())
    assert sum(held) == total
    assert max(held) < 0.36 * total


@pytest.mark.parametrize("stage", STAGES)
def test_gradient_norm(stage):
    class Logging(Case):
        def on_before_optimizer_step(self, optimizer):
            for order in (1, 2, float("inf")):
                if self.trainer.world_size > 1:
                    self.seen.append(self.trainer.strategy.gradient_norm(optimizer, order) / 100)
                else:
                    self.seen.append(
                        torch.nn.utils.get_total_norm([p.grad for p in self.parameters()], order) / 100
                    )

    assert_matches_one_process(Logging, stage, world_size=3)
