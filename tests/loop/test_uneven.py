"""Ranks with no loss, or with different numbers of batches, train like one process that skips those."""

import time
import warnings

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support.ranks import RankError, run_ranks
from tests.support.training import (
    STRATEGIES,
    WIDTH,
    Case,
    assert_same,
    fit,
    make_strategy,
    make_trainer,
    one_process,
)


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


class Uneven(Case):
    counts = (2, 7, 4)

    @classmethod
    def trainer_settings(cls):
        return {"accumulate_grad_batches": 2, "max_epochs": 2, "gradient_clip_val": 0.5}

    @property
    def own_count(self):
        return self.counts[self.global_rank] if self.trainer.world_size > 1 else max(self.counts)

    def train_dataloader(self):
        return DataLoader(range(self.own_count), batch_size=None)

    def loss(self, batch, rank):
        return super().loss(batch, rank) if batch < self.counts[rank] or self.trainer.world_size > 1 else None

    def on_train_epoch_end(self):
        self.seen.append(self.global_step)


class SizedWithScheduleAndValidation(Uneven):
    @classmethod
    def trainer_settings(cls):
        return {**super().trainer_settings(), "val_check_interval": 3}

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_train_epoch_start(self):
        self.used = []

    def training_step(self, batch):
        self.used.append(batch)
        return {"loss": super().training_step(batch), "extra": 1}

    def on_train_batch_end(self, outputs, batch, index):
        assert outputs["extra"]
        assert getattr(self.trainer.strategy, "has_batch", True) == (index < self.own_count)

    def on_train_epoch_end(self):
        assert self.used == list(range(self.own_count))

    def val_dataloader(self):
        return DataLoader(range(1), batch_size=None)

    def validation_step(self, batch):
        self.seen.append(self(self.data(0, 0)[0]))


class IterableWithAnEmptyRank(Uneven):
    counts = (0, 3, 5)

    def train_dataloader(self):
        return DataLoader(Stream(self.own_count), batch_size=None)


class LengthsThatPromiseTooMuch(Uneven):
    counts = (3, 4)

    class Boastful(Stream):
        def __len__(self):
            return 9

    def train_dataloader(self):
        return DataLoader(self.Boastful(self.own_count), batch_size=None)


class HookThatEmptiesTheBatch(Uneven):
    counts = (0, 2, 4)

    def train_dataloader(self):
        return DataLoader([{"index": index} for index in range(self.own_count)], batch_size=None)

    def on_before_batch_transfer(self, batch, _):
        return batch.pop("index")


class ManualWithTwoOptimizersAndAnEmptyRank(Uneven):
    counts = (0, 4, 2)

    @classmethod
    def trainer_settings(cls):
        return {}

    def build(self):
        self.automatic_optimization = False

    def configure_optimizers(self):
        optimizers = [self.optimizer(self.blocks.parameters()), torch.optim.SGD(self.head.parameters(), 0.1)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.7)]

    def training_step(self, batch):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(self.over_ranks(self.loss, batch))
                self.clip_gradients(optimizer, 0.5)
                optimizer.step()
        self.lr_schedulers().step()


class StepThatWritesWeights(Uneven):
    counts = (2, 5)

    def build(self):
        self.teacher = nn.Linear(WIDTH, 3).requires_grad_(False)

    def training_step(self, batch):
        self.teacher.weight.data.lerp_(self.head.weight.data, 0.3)
        self.head.bias.data.mul_(0.9)
        return super().training_step(batch)


class StepThatCommunicates(Uneven):
    counts = (2, 5)

    def training_step(self, batch):
        if dist.is_initialized():
            dist.all_reduce(self.all_gather(torch.ones(1)))
        return super().training_step(batch)


class StepThatCallsTorchDistributedAtOnce(Uneven):
    counts = (2, 5)

    def training_step(self, batch):
        if dist.is_initialized():
            dist.all_reduce(torch.ones(1))
        return super().training_step(batch)


class RateChangedInALateStep(Uneven):
    counts = (1, 6)

    def training_step(self, batch):
        if batch == 2:
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5
        return super().training_step(batch)


class NoLossOnSomeRanksOrAll(Case):
    batches = 8

    @classmethod
    def trainer_settings(cls):
        return {"accumulate_grad_batches": 2}

    counts = (8, 8, 8)

    def loss(self, batch, rank):
        loss = super().loss(batch, rank)
        return None if batch in (2, 3, 5) or rank == batch % 3 else loss

    def on_before_optimizer_step(self, optimizer):
        self.seen.append(self.head.weight.grad is None)


class NoLossUnderGradientScaling(NoLossOnSomeRanksOrAll):
    @classmethod
    def trainer_settings(cls):
        scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2)
        return {"plugins": MixedPrecision("16-mixed", "cpu", scaler)}

    def loss(self, batch, rank):
        with torch.autocast("cpu", enabled=False):
            return super().loss(batch, rank)

    def on_train_end(self):
        self.seen.append(self.trainer.precision_plugin.scaler.get_scale())


class LoaderThatYieldsNone(Case):
    counts = (6, 6)

    def train_dataloader(self):
        missing = {3, self.global_rank} if self.trainer.world_size > 1 else {3}
        return [None if batch in missing else batch for batch in range(6)].__iter__()

    def loss(self, batch, rank):
        return None if batch == rank else super().loss(batch, rank)


def fit_under_each(case, strategies, **settings):
    return [fit(case, len(case.counts), strategy, **settings) for strategy in strategies]


def assert_each_matches(case, strategies=STRATEGIES, oracle=None, **settings):
    expected = one_process(oracle or case, len(case.counts))
    by_rank = run_ranks(len(case.counts), fit_under_each, case, strategies, **settings)
    for results in zip(*by_rank, strict=True):
        assert_same(results, expected)


@pytest.mark.parametrize(
    "case",
    [
        SizedWithScheduleAndValidation,
        IterableWithAnEmptyRank,
        LengthsThatPromiseTooMuch,
        HookThatEmptiesTheBatch,
        ManualWithTwoOptimizersAndAnEmptyRank,
        StepThatWritesWeights,
        StepThatCommunicates,
        StepThatCallsTorchDistributedAtOnce,
        RateChangedInALateStep,
        NoLossOnSomeRanksOrAll,
        LoaderThatYieldsNone,
    ],
    ids=lambda case: case.__name__,
)
def test_matches_one_process(case):
    assert_each_matches(case)


def test_the_loss_scale_follows_one_process():
    assert_each_matches(NoLossUnderGradientScaling, (0, 2))


def test_an_idle_rank_follows_a_write_that_only_a_late_step_makes():
    class Late(Uneven):
        counts = (1, 6)

        def training_step(self, batch):
            if batch == 3:
                self.blocks[1][0].weight.data.mul_(0.5)
            return super().training_step(batch)

    assert_each_matches(Late, (0, 2))


class Normalised(Uneven):
    counts = (2, 5, 3)

    def build(self):
        self.blocks[0].insert(1, nn.BatchNorm1d(WIDTH + 7))
        self.blocks[1].insert(1, nn.BatchNorm1d(WIDTH + 7))


class OneLargeBatch(Normalised):
    def training_step(self, batch):
        shares = [self.data(batch, rank) for rank, count in enumerate(self.counts) if batch < count]
        x, y = map(torch.cat, zip(*shares, strict=True))
        return nn.functional.mse_loss(self(x), y) * len(shares) / self.world_size


def test_sync_batchnorm_covers_the_ranks_that_have_a_batch():
    assert_each_matches(Normalised, oracle=OneLargeBatch, trainer={"sync_batchnorm": True})


@pytest.mark.parametrize("data", [range, Stream])
def test_a_resume_after_one_rank_has_run_out_is_exact(tmp_path, data):
    class Resumable(Uneven):
        counts = (2, 7)

        def train_dataloader(self):
            return StatefulDataLoader(data(self.own_count), batch_size=None)

        def on_train_epoch_end(self):
            pass

    def interrupt_and_resume():
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
        straight = fit(Resumable, 2, 2, trainer={"callbacks": [saver], "enable_checkpointing": True})
        return straight, fit(Resumable, 2, 2, ckpt_path=tmp_path / "step=2.ckpt")

    for straight, resumed in run_ranks(2, interrupt_and_resume):
        assert_same([resumed], straight, tolerance=0)


@pytest.mark.quick
def test_one_rank_stops_all_after_the_next_step():
    class Impatient(Case):
        def on_train_batch_end(self, outputs, batch, index):
            self.trainer.should_stop |= (batch, self.global_rank) == (1, 1)

    assert_same(run_ranks(2, fit, Impatient, 2, 1), one_process(Case, 2, trainer={"max_steps": 3}))


def test_validation_by_the_clock_happens_on_all_ranks_at_once():
    class Timed(Case):
        def on_train_batch_end(self, outputs, batch, index):
            if batch == 1 + 2 * self.global_rank:  # as if this rank's hour were over
                self.trainer._last_val_time = time.monotonic() - 3601

        def val_dataloader(self):
            return DataLoader(range(1), batch_size=None)

        def validation_step(self, batch):
            self.seen.append(self.global_step)

    trainer = {"val_check_interval": "00:01:00:00", "num_sanity_val_steps": 0}
    assert [result["seen"] for result in run_ranks(2, fit, Timed, 2, 2, trainer=trainer)] == [[4], [4]]


class Plateau(Case):
    batches = 2

    @classmethod
    def trainer_settings(cls):
        return {"max_epochs": 3}

    def on_train_epoch_end(self):
        self.log("score", self.over_ranks(lambda epoch, rank: epoch * (3.0 * rank - 1), self.current_epoch))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "score"}


def test_a_plateau_scheduler_sees_the_mean_of_a_metric_that_was_not_synced():
    assert_same(run_ranks(2, fit, Plateau, 2, 1), one_process(Plateau, 2))


def test_rates_that_differ_between_ranks_are_an_error():
    class Wayward(Case):
        def on_train_start(self):
            self.trainer.optimizers[0].param_groups[0]["lr"] /= 1 + self.global_rank

    with pytest.raises(RankError, match=r"\[0.02\] on rank 0 and \[0.01\] on rank 1"):
        run_ranks(2, fit, Wayward, 2, 2)


def test_replicas_that_drift_are_reported():
    class Wayward(Case):
        def on_train_start(self):
            self.head.bias.data += self.global_rank
            warnings.filterwarnings("error", ".*differs from")

    with pytest.raises(RankError, match=r"'head.bias' on rank 1 differs"):
        run_ranks(2, fit, Wayward, 2, 0)


def test_a_rank_that_alone_leaves_the_epoch_is_named():
    class Leaving(Case):
        def on_train_batch_start(self, batch, index):
            return -1 if (batch, self.global_rank) == (2, 1) else None

    with pytest.raises(RankError, match=r"ranks \[1\] are at 'end of epoch'"):
        run_ranks(2, fit, Leaving, 2, 2)


@pytest.mark.parametrize(("strategy", "counts"), [(3, (3, 1)), ("fsdp2", (0, 2))], ids=["short", "empty"])
def test_a_rank_that_has_predicted_its_share_waits_for_the_others(strategy, counts):
    class Predicting(Case):
        def predict_step(self, batch):
            return self(self.data(batch, 0)[0])

    def predict():
        loader = DataLoader(range(counts[dist.get_rank()]), batch_size=None)
        return make_trainer(make_strategy(strategy)).predict(Predicting(), loader)

    def expected():
        return make_trainer().predict(Predicting(), DataLoader(range(3), batch_size=None))

    (everything,) = run_ranks(None, expected)
    torch.testing.assert_close(run_ranks(2, predict), [everything[:count] for count in counts])


def test_the_tuner_follows_the_mean_loss():
    class Tuned(Uneven):
        counts = (2, 5)

    def losses(strategy):
        tuner = Tuner(make_trainer(strategy))
        return tuner.lr_find(Tuned(2), num_training=5, early_stop_threshold=None, update_attr=False).results

    (expected,) = run_ranks(None, losses, "auto")
    for results in run_ranks(2, lambda: losses(make_strategy(0))):
        assert results["loss"] == pytest.approx(expected["loss"], rel=1e-4)


def test_an_idle_rank_follows_buffers_under_fsdp2():
    class Annealed(Uneven):
        counts = (2, 5)

        def build(self):
            self.register_buffer("weight", torch.ones(()))

        def training_step(self, batch):
            return super().training_step(batch) * self.weight.mul_(0.9).clone()

    assert_same(run_ranks(2, fit, Annealed, 2, "fsdp2"), one_process(Annealed, 2))


def test_a_step_that_broadcasts_is_replayed():
    class Broadcasting(Uneven):
        counts = (2, 3)

        def training_step(self, batch):
            return super().training_step(batch) * self.trainer.strategy.broadcast(0.5)

    assert_same(run_ranks(2, fit, Broadcasting, 2, 0), one_process(Broadcasting, 2))


def test_an_attribute_that_an_idle_rank_stops_changing_is_reported():
    class Annealed(Uneven):
        counts = (2, 3)

        def build(self):
            self.temperature = 1.0

        def training_step(self, batch):
            self.temperature *= 0.9
            return super().training_step(batch)

    def warned():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit(Annealed, 2, 0)
        return any("changes ['temperature']" in str(warning.message) for warning in caught)

    assert run_ranks(2, warned) == [True, False]


def test_a_step_that_reads_a_synced_log_is_not_replayed():
    class Reading(Uneven):
        counts = (2, 4)

        def training_step(self, batch):
            self.log("batch", float(batch), sync_dist=True)
            assert self.trainer.callback_metrics["batch"] == batch
            return super().training_step(batch)

        def features(self, x, batch=0, rank=0):
            return self.blocks[batch % 3](x)

    assert_same(run_ranks(2, fit, Reading, 2, 0), one_process(Reading, 2))
