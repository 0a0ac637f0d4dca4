"""Each synchronous strategy gives the weights of one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from tests.engine.test_buffers import Normalised, OneLargeBatch
from tests.engine.test_equivalence import TwentySteps
from tests.fsdp2.test_fsdp2 import MODES, Clipped, assert_matches
from tests.gpu.support import PLAIN, TOLERANCE, assert_match_one_process, on_each, with_loss_scale
from tests.support import hardware, scenarios
from tests.support.ranks import run_ranks
from tests.support.training import WIDTH, Case, assert_same, fit, one_process

pytestmark = pytest.mark.gpu


class Accumulating(TwentySteps):
    batches = 12


@pytest.mark.parametrize(("ranks", "transport"), [(2, "auto"), (3, "native"), (2, "p2p"), (1, "auto")])
def test_accumulation_and_clipping(ranks, transport):
    variants = {name: (stage, {"transport": transport}) for name, (stage, _) in PLAIN.items()}
    assert_match_one_process(Accumulating, variants, ranks)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_precision(precision):
    assert_match_one_process(Case, tolerance=1e-8 if precision == "64-true" else 0.02, precision=precision)


def test_fp16_with_a_loss_scale():
    assert_match_one_process(with_loss_scale(Accumulating), tolerance=0.005)


def test_true_fp16():
    class Descending(Case):  # Adam's moments underflow in the oracle's fp16
        def optimizer(self, params):
            return torch.optim.SGD(params, lr=0.05)

    assert_match_one_process(Descending, tolerance=0.005, precision="16-true")


def test_whole_tensor_optimizers():
    assert_match_one_process(scenarios.FactoredOptimizer, ranks=3)


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode not in ("p2p", "native", "one_rank")])
def test_fsdp2_mode(mode):
    ranks, strategy = MODES[mode]
    assert_matches(Clipped, ranks if ranks == 4 else hardware.ranks(ranks), TOLERANCE, **strategy)


def test_float8():
    if run_ranks(None, torch.cuda.get_device_capability)[0] < (8, 9):
        pytest.skip("needs FP8 hardware")
    from tests.fsdp2.test_fsdp2_features import assert_float8_trains_and_gathers_bytes

    assert_float8_trains_and_gathers_bytes(2, precision="bf16-mixed")


def test_sync_batchnorm_equals_one_large_batch():
    expected = one_process(OneLargeBatch, 3)
    trainer = {"sync_batchnorm": True}
    for results in on_each(3, PLAIN, lambda stage, _: fit(Normalised, 3, stage, trainer=trainer)).values():
        assert_same(results, expected, TOLERANCE)


class Uneven(Case):
    counts = (2, 5, 4)

    def train_dataloader(self):
        count = self.counts[self.global_rank] if self.trainer.world_size > 1 else max(self.counts)
        return DataLoader(range(count), batch_size=None)

    def loss(self, batch, rank):
        return super().loss(batch, rank) if batch < self.counts[rank] or self.trainer.world_size > 1 else None


def test_uneven_data():
    assert_match_one_process(Uneven, ranks=3)


def test_uneven_data_with_sync_batchnorm():
    class UnevenNormalised(Uneven):
        def build(self):
            self.blocks[1].insert(1, nn.BatchNorm1d(WIDTH + 7))

    trainer = {"sync_batchnorm": True}
    outcomes = on_each(2, PLAIN, lambda stage, _: fit(UnevenNormalised, 2, stage, trainer=trainer))
    for results in outcomes.values():
        assert_same(results, outcomes["ddp"][0], TOLERANCE)


def test_a_step_with_a_ring_exchange_is_replayed_by_a_rank_that_has_run_out():
    class Ring(Uneven):
        def training_step(self, batch):
            if (size := self.trainer.world_size) > 1:
                sent, received = torch.ones(2, 4, device=self.device)
                operations = [
                    dist.P2POp(dist.isend, sent, (self.global_rank + 1) % size),
                    dist.P2POp(dist.irecv, received, (self.global_rank - 1) % size),
                ]
                for work in dist.batch_isend_irecv(operations):
                    work.wait()
            return super().training_step(batch)

    assert_match_one_process(Ring, ranks=3)
