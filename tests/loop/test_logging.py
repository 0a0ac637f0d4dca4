"""Logged values are reduced by key, and evaluation can count each sample once."""

import warnings
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader
from torchmetrics import AUROC, CatMetric, MeanMetric, MetricCollection, SumMetric
from torchmetrics.retrieval import RetrievalMAP

from tests.support.ranks import RankError, run_ranks
from tests.support.training import STRATEGIES, Case, make_strategy, make_trainer


class Recorder(Callback):
    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, trainer, *_):
        self.steps.append(numbers(trainer.callback_metrics))


def numbers(metrics):
    return {name: pytest.approx(float(value)) for name, value in metrics.items()}


def train(case, strategy, **settings):
    recorder = Recorder()
    trainer = make_trainer(make_strategy(strategy), callbacks=[recorder], **settings)
    trainer.fit(case(trainer.world_size))
    return recorder.steps, numbers(trainer.callback_metrics)


def under_each(function, *args, **settings):
    return [function(*args, strategy, **settings) for strategy in STRATEGIES]


class DifferentKeys(Case):
    batches = 2

    def training_step(self, batch):
        rank = self.global_rank
        logs = [("all", rank + batch, "mean"), ("most", 10.0 * rank, "max"), (f"only{rank}", 7 + rank, "sum")]
        for name, value, reduction in logs[::-1] if rank else logs:
            if name != "most" or rank < 2:
                options = {"reduce_fx": reduction, "batch_size": 1 + rank, "sync_dist": True}
                self.log(name, float(value), on_step=True, on_epoch=True, **options)
        if rank == 0:
            assert self.trainer.callback_metrics["all"] == 1 + batch  # one rank alone may read
        return super().training_step(batch)

    def on_train_epoch_end(self):
        if self.global_rank:
            self.log("late", float(self.global_rank), sync_dist=True)


@pytest.mark.quick
def test_each_key_is_reduced_over_the_ranks_that_log_it():
    for results in run_ranks(3, under_each, train, DifferentKeys):
        for steps, final in results:
            assert [step["all_step"] for step in steps] == [1, 2]
            assert final["all_epoch"] == (0 * 1 + 1 * 2 + 2 * 3) / 6 + 0.5
            assert (final["most_epoch"], final["late"]) == (10, 1.5)
            assert [final[f"only{rank}_epoch"] for rank in range(3)] == [14, 16, 18]


@pytest.mark.parametrize("automatic", [True, False])
def test_a_rank_without_data_logs_nothing_and_gets_the_others_values(automatic):
    class Uneven(Case):
        def build(self):
            self.automatic_optimization = automatic
            self.mean = MeanMetric()

        def train_dataloader(self):
            return DataLoader(range(1 + 2 * self.global_rank), batch_size=None)

        def training_step(self, batch):
            value = 10.0 * batch + self.global_rank
            self.log("value", value, on_step=True, on_epoch=True, sync_dist=True, batch_size=1)
            self.mean.update(value)
            self.log("metric", self.mean, on_step=False, on_epoch=True)
            return super().training_step(batch)

    for steps, final in run_ranks(2, train, Uneven, 2):
        assert [step["value_step"] for step in steps] == [0.5, 11, 21]
        assert final["value_epoch"] == final["metric"] == (0 + 1 + 11 + 21) / 4


class Evaluated(Case):
    batches = 1
    sizes = (7, 1, 4)

    def build(self):
        self.means = torch.nn.ModuleList(MeanMetric() for _ in self.sizes)
        self.samples = CatMetric()

    def val_dataloader(self):
        return [DataLoader(torch.arange(size) + 1.0, batch_size=2) for size in self.sizes]

    test_dataloader = val_dataloader

    def validation_step(self, batch, index, dataloader_idx):
        self(self.data(0, 0)[0])
        self.log("mean", batch.mean(), on_step=True, on_epoch=True, sync_dist=True, batch_size=len(batch))
        self.means[dataloader_idx].update(batch)
        self.log("metric", self.means[dataloader_idx])
        self.samples.update(batch)

    test_step = validation_step

    def on_validation_epoch_end(self):
        self.log("count", float(len(self.samples.compute())))
        self.samples.reset()

    on_test_epoch_end = on_validation_epoch_end


def evaluate(strategy, exact=True):
    monitor = "metric/dataloader_idx_1"
    trainer = make_trainer(
        make_strategy(strategy, exact_evaluation=exact),
        use_distributed_sampler=True,
        max_epochs=2,
        enable_checkpointing=True,
        callbacks=[ModelCheckpoint(str(strategy), monitor=monitor), EarlyStopping(monitor)],
    )
    trainer.fit(model := Evaluated(3))
    in_fit = numbers(trainer.callback_metrics)
    return in_fit, {k: v for part in trainer.test(model, verbose=False) for k, v in numbers(part).items()}


def test_only_padded_evaluation_warns_of_repeated_samples():
    def warns(exact):
        trainer = make_trainer(make_strategy(0, exact_evaluation=exact), use_distributed_sampler=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.test(Evaluated(3), verbose=False)
        return any("replicates some samples" in str(each.message) for each in caught)

    assert run_ranks(2, lambda: [warns(False), warns(True)])[0] == [True, False]


def test_exact_evaluation_counts_each_sample_once():
    for results in run_ranks(3, under_each, evaluate):
        for metrics in (metrics for pair in results for metrics in pair):
            assert metrics["count"] == sum(Evaluated.sizes)
            for number, size in enumerate(Evaluated.sizes):
                for name in ("mean_epoch", "metric"):
                    assert metrics[f"{name}/dataloader_idx_{number}"] == (size + 1) / 2


def test_by_default_lightnings_sampler_pads():
    assert run_ranks(3, evaluate, 0, exact=False)[0][1]["count"] == 9 + 3 + 6


def test_a_gather_of_different_shapes_is_refused():
    class Ragged(Case):
        def on_train_epoch_end(self):
            self.all_gather(torch.ones(1 + self.global_rank))

    with pytest.raises(RankError, match=r"equal shapes.*shape \[1\].*shape \[2\]"):
        run_ranks(2, train, Ragged, 0)


def test_a_metric_that_one_rank_alone_computes_is_named():
    class Lonely(Case):
        def on_train_epoch_end(self):
            if self.global_rank:
                MeanMetric().compute()

    with pytest.raises(RankError, match=r"ranks \[1\] are at 'compute metric'"):
        run_ranks(2, train, Lonely, 0)


class UnevenlyValidated(Case):
    """One process validates on all ranks' batches."""

    batches = 2
    shares = (3, 0, 1)

    def val_dataloader(self):
        ranks = range(len(self.shares)) if self.trainer.world_size == 1 else [self.global_rank]
        return DataLoader([(b, rank) for rank in ranks for b in range(self.shares[rank])], batch_size=None)


def test_list_states_of_different_lengths_are_gathered():
    class Listed(UnevenlyValidated):
        def build(self):
            self.joined, self.itemised = AUROC("multiclass", num_classes=3), RetrievalMAP()

        def validation_step(self, batch):
            x, y = self.data(*batch)
            self.joined.update(x[:, :3], y.argmax(1))
            self.itemised.update(x[:, 0], y[:, 0] > 0, torch.arange(4) % 2)
            self.log_dict({"joined": self.joined, "itemised": self.itemised})

    def validate(strategy):
        return make_trainer(strategy).validate(Listed(), verbose=False)[0]

    expected = numbers(run_ranks(None, validate, "auto")[0])
    assert run_ranks(3, lambda: validate(make_strategy(0))) == [expected] * 3


def test_callbacks_monitor_the_mean_of_a_metric_that_was_not_synced():
    class Unsynced(UnevenlyValidated):
        def validation_step(self, batch):
            self.log("score", 1.0 + self.global_rank + self.current_epoch, batch_size=1)

    def run():
        saver, stopper = ModelCheckpoint(".", "{score:.1f}", "score"), EarlyStopping("score", patience=1)
        settings = {"callbacks": [saver, stopper], "enable_checkpointing": True, "max_epochs": 5}
        trainer, model = make_trainer(make_strategy(0), **settings), Unsynced(3)
        trainer.fit(model)
        own = {key: float(value) for key, value in trainer.callback_metrics.items()}
        trainer.validate(model, ckpt_path="best", verbose=False)
        return Path(saver.best_model_path).name, float(stopper.best_score), own

    assert run_ranks(3, run) == [("score=2.0.ckpt", 2, own) for own in ({"score": 2}, {}, {"score": 4})]


@pytest.mark.parametrize("automatic", [True, False])
def test_a_batch_that_an_idle_rank_sees_again_is_counted_once(automatic):
    class Counting(Case):
        def build(self):
            self.automatic_optimization = automatic
            self.in_hook, self.since_reset = MetricCollection({"total": SumMetric()}), SumMetric()

        def train_dataloader(self):
            return DataLoader(range(1, 3 + 2 * self.global_rank), batch_size=None)

        def training_step(self, batch, index):
            if index == 2 and not automatic:
                self.since_reset.reset()
            self.since_reset(batch)
            return super().training_step(batch) if automatic else None

        def on_train_batch_end(self, outputs, batch, index):
            self.in_hook.update(batch)
            self.log("mean", float(batch), sync_dist=True, on_epoch=True, batch_size=1)

        def on_train_epoch_end(self):
            self.log_dict({**self.in_hook.compute(), "since_reset": self.since_reset.compute()})

    for _, final in run_ranks(2, train, Counting, 0):
        assert (final["total"], final["mean_epoch"], final["mean_step"]) == (13, 13 / 6, 4)
        assert final["since_reset"] == (13 if automatic else 7)


def test_a_rank_can_log_a_key_that_it_first_got_from_others():
    class TakingTurns(Case):
        batches = 1

        def training_step(self, batch):
            if self.global_rank == self.current_epoch:
                for reduction in ("mean", "sum", torch.max):
                    name = getattr(reduction, "__name__", reduction)
                    options = {"reduce_fx": reduction, "on_epoch": True, "sync_dist": True, "batch_size": 1}
                    self.log(name, 1.0 + self.global_rank, **options)
            return super().training_step(batch)

    for _, final in run_ranks(2, train, TakingTurns, 0, max_epochs=2):
        assert [final[f"{name}_epoch"] for name in ("mean", "sum", "max")] == [2, 2, 2]
