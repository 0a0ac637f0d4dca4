"""Ranks that were built differently are all told at set-up, with the first difference."""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_dp.comm.watchdog import Watchdog
from tests.support.ranks import run_ranks
from tests.support.training import STRATEGIES, Case, fit


def is_odd():
    return dist.get_rank() == dist.get_world_size() - 1


class Shape(Case):
    message = r"different models: where rank 0 has 'extra.weight'.*\[8, 8\].*rank 2 has .*\[9, 8\]"

    def build(self):
        self.extra = nn.Linear(8, 8 + is_odd())


class ConfiguredShape(Case):
    message = Shape.message

    def configure_model(self):
        self.extra = nn.Linear(8, 8 + is_odd())


class ConfiguredLarge(Case):
    message = r"rank 0 has 'extra.2.weight'.*\[40, 40\].*rank 2 has .*\[41, 40\]"

    def configure_model(self):
        self.extra = nn.ModuleList(nn.Linear(40, 40 + (n == 2 and is_odd())) for n in range(6))


class ExtraLayer(Case):
    message = r"different models: where rank 0 has nothing, rank 2 has 'extra.weight'"

    def build(self):
        if is_odd():
            self.extra = nn.Linear(8, 8)


class Membership(Case):
    message = r"different parameters or optimizers: where rank 0 has 'blocks.0.0.weight' in group 0"

    def configure_optimizers(self):
        return self.optimizer(list(self.parameters())[is_odd() :])


class Rate(Case):
    message = r"lr=0.1 in group 0 of optimizer 0 \(SGD\), rank 2 has lr=0.2"

    def optimizer(self, params):
        return torch.optim.SGD(params, lr=0.2 if is_odd() else 0.1)


class Kind(Case):
    message = r"optimizer 0 \(SGD\), rank 2 has optimizer 0 \(Adam\)"

    def optimizer(self, params):
        return (torch.optim.Adam if is_odd() else torch.optim.SGD)(params)


class Count(Case):
    message = r"rank 0 has nothing, rank 2 has optimizer 1 \(AdamW\)"

    def build(self):
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [self.optimizer(part.parameters()) for part in (self.blocks, self.head)[: 1 + is_odd()]]


class Schedule(Case):
    message = r"T_max=5 in scheduler 0 \(CosineAnnealingLR\), rank 2 has T_max=6"

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5 + is_odd())]


@pytest.mark.parametrize("stage", STRATEGIES)
def test_different_models_and_optimizers(stage):
    def try_all():
        for case in (
            Shape,
            ConfiguredShape,
            ConfiguredLarge,
            ExtraLayer,
            Membership,
            Rate,
            Kind,
            Count,
            Schedule,
        ):
            with pytest.raises(RuntimeError, match=case.message):
                fit(case, 3, stage)

    run_ranks(3, try_all)


def test_different_settings(tmp_path):
    def try_all():
        for usual, odd, message in [
            ((1,), (2,), "stage=1, rank 1 has stage=2"),
            ((3,), ("fsdp2",), "strategy='ZeROStrategy', rank 1 has strategy='FSDP2Strategy'"),
            ((0,), (0, {"bucket_cap_mb": 1}), "bucket_cap_bytes=1024, rank 1 has bucket_cap_bytes=1048576"),
            (("fsdp2",), ("fsdp2", {"sharding_strategy": "NO_SHARD"}), "sharding_strategy='NO_SHARD'"),
            ((2,), (2, {"state_dict_type": "sharded"}), "rank 1 has state_dict_type='sharded'"),
            ((2,), (2, {}, {"accumulate_grad_batches": 2}), "rank 1 has accumulate_grad_batches=2"),
            ((2,), (2, {}, {"precision": "bf16-mixed"}), "rank 1 has precision='bf16-mixed'"),
            ((2,), (2, {}, {}, tmp_path / "only here.ckpt"), r"ranks \[1\] are at 'load checkpoint'"),
        ]:
            with pytest.raises(RuntimeError, match=message):
                fit(Case, 2, *(odd if is_odd() else usual))

    run_ranks(2, try_all)


def test_an_error_on_all_ranks_leaves_the_groups_usable_when_the_watchdog_is_slow_to_start(monkeypatch):
    listen = Watchdog._listen
    monkeypatch.setattr(Watchdog, "_listen", lambda watchdog: time.sleep(0.4) or listen(watchdog))

    def run():
        fit(Case, 2, 0)
        with pytest.raises(RuntimeError, match="different settings"):
            fit(Case, 2, 1 + is_odd())
        return fit(Case, 2, 0)["weights"]

    torch.testing.assert_close(*run_ranks(2, run))
