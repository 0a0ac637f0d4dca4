"""DiLoCo in Lightning's loop: silence between rounds, and one global model wherever it is looked at."""

import csv
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from tests.support.diloco import (
    STREAMING,
    Local,
    Noisy,
    Validated,
    assert_close,
    assert_equal,
    fit,
    make_diloco,
    render,
    train,
    variant,
)
from tests.support.ranks import RankError, run_ranks
from tests.support.training import make_trainer, weights_of


class Gate(Callback):
    """Holds the last rank before step `held`, until rank 0 has ended step `until`, which it must do alone."""

    def __init__(self, held, until):
        self.held, self.until = held, until

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_rank == trainer.world_size - 1 and trainer.global_step + 1 == self.held:
            deadline = time.monotonic() + 30
            while not Path(f"{self.until}.reached").exists():
                assert time.monotonic() < deadline, "rank 0 waits for the other replica"
                time.sleep(0.01)

    def on_train_batch_end(self, trainer, *_):
        if trainer.is_global_zero:
            Path(f"{trainer.global_step}.reached").touch()


class Logging(Validated):
    def training_step(self, batch):
        if (loss := super().training_step(batch)) is not None:
            self.log("loss", loss, prog_bar=True, on_epoch=True, batch_size=4)
        return loss


def test_lightnings_defaults_bring_no_lockstep():
    def run():
        timed = ModelCheckpoint(train_time_interval=timedelta(hours=1))
        callbacks = [Gate(1, 7), EarlyStopping("val"), ModelCheckpoint(), timed]
        defaults = {"logger": True, "enable_checkpointing": True, "enable_progress_bar": True}
        case = variant(Logging, skipped=[(2, 0)])
        return fit(
            case,
            {"sync_every": 8},
            callbacks=callbacks,
            max_time={"hours": 1},
            log_every_n_steps=1,
            **defaults,
        )

    first, second = run_ranks(2, run)
    assert_equal(first["weights"], second["weights"])


def test_the_end_of_an_epoch_brings_no_lockstep():
    case = variant(Logging, lengths=[2, 3])
    train(case, {"sync_every": 8}, callbacks=[Gate(1, 7)], max_epochs=3, limit_val_batches=0)


@pytest.mark.parametrize(("size", "ranks"), [(1, 2), (2, 4)])
def test_training_goes_on_while_a_fragment_travels(size, ranks):
    strategy = {"overlap_steps": 3, "replica_size": size}
    result = train(Local, strategy, ranks, callbacks=[Gate(1, 6)])
    assert_close(result["weights"], render(Local, result["fragments"], size=size, overlap_steps=3))


def test_a_replica_of_one_rank_steps_its_own_gradients():
    class Watching(Local):
        def on_before_optimizer_step(self, optimizer):
            strategy, gradients = self.trainer.strategy, [param.grad for param in self.parameters()]
            assert all(gradient._base is None for gradient in gradients)
            assert_close(strategy.gradient_norm(), nn.utils.get_total_norm(gradients))
            self.seen.append(strategy.inner_traffic.collectives)

    assert train(Watching, gradient_clip_val=0.1)["seen"] == [0] * 10


def test_traffic_and_drift_are_logged():
    def run():
        fit(variant(Buffer, batches=8), {"transport": "p2p"}, logger=True)
        if dist.get_rank() == 0:
            with next(Path().rglob("metrics.csv")).open() as file:
                return [{key: float(value) for key, value in row.items()} for row in csv.DictReader(file)]

    class Buffer(Local):
        def build(self):
            self.register_buffer("constant", torch.ones(1000))

    rows = run_ranks(2, run)[0]
    size = sum(param.nbytes for param in Local().parameters())
    assert [row["diloco/bytes_sent"] for row in rows] == [size, 2 * size]
    assert 0 < rows[0]["diloco/seconds_blocked"] < rows[1]["diloco/seconds_blocked"]
    names = [[name for name, _ in Local().named_parameters()]]
    one, other = (render(variant(Local, lengths=n), names, steps=4, sync_every=5) for n in ([4, 0], [0, 4]))
    distance = torch.cat([(one[name] - other[name]).flatten() for name in one]).norm()
    assert rows[0]["diloco/replica_drift"] == pytest.approx(float(distance) / 2, rel=1e-4)


def test_validation_sees_the_global_model():
    case = variant(Validated, lengths=[10, 6])
    first, second = run_ranks(2, fit, case, STREAMING, val_check_interval=5, num_sanity_val_steps=0)
    assert_equal(first["seen"], second["seen"])
    assert_close(first["seen"][0], render(case, first["fragments"], steps=5, **STREAMING))
    assert_equal(first["seen"][1], first["weights"])


@pytest.mark.parametrize(
    ("strategy", "ranks", "precision"),
    [
        ({"compression": "int4", **STREAMING}, 2, "32-true"),
        ({"replica_size": 2, "stage": 3, **STREAMING}, 4, "bf16-true"),
    ],
)
def test_validating_and_saving_do_not_change_training(strategy, ranks, precision):
    settings = {"precision": precision, "accumulate_grad_batches": 2}
    case, strategy = variant(Noisy, batches=8), {"sync_every": 3, "bucket_cap_mb": 1, **strategy}
    never = train(case, strategy, ranks, limit_val_batches=0, **settings)
    saving = {"callbacks": [ModelCheckpoint(every_n_train_steps=3)], "enable_checkpointing": True}
    always = train(case, strategy, ranks, val_check_interval=3, **saving, **settings)
    assert_equal(always["weights"], never["weights"])


def test_what_validation_writes_is_kept():
    class Counting(Validated):
        def build(self):
            self.register_buffer("steps", torch.zeros(()))

        def loss(self, batch, rank):
            self.steps += (1 + 2 * rank) * self.training
            return super().loss(batch, rank)

        def on_validation_end(self):
            self.steps += 100

    result = train(Counting, {"sync_every": 100}, val_check_interval=4, num_sanity_val_steps=0)
    assert result["weights"]["steps"] == 220


def test_a_run_shorter_than_a_round_saves_the_model_that_it_validated():
    def run():
        saver = ModelCheckpoint(monitor="val")
        result = fit(Validated, {"sync_every": 500}, callbacks=[saver], enable_checkpointing=True)
        return result, torch.load(saver.best_model_path, weights_only=True)["state_dict"]

    result, saved = run_ranks(2, run)[1]
    assert_equal(dict(saved), result["weights"])
    assert_equal(result["seen"][-1], result["weights"])
    assert_close(result["weights"], render(Local, result["fragments"], sync_every=500))


def test_a_moving_average_is_that_of_the_global_model():
    settings = {"callbacks": [WeightAveraging()], "num_sanity_val_steps": 0}
    first, second = run_ranks(2, fit, variant(Validated, batches=3), **settings)
    assert_equal((first["seen"], first["weights"]), (second["seen"], second["weights"]))
    steps = [render(Local, first["fragments"], steps=count) for count in (1, 2, 3)]
    assert_close(first["weights"], {name: sum(weights[name] for weights in steps) / 3 for name in steps[0]})


@pytest.mark.parametrize(
    "settings", [{}, {"val_check_interval": 2}, {"limit_val_batches": 0}], ids=["end", "middle", "never"]
)
def test_replicas_lower_their_rates_together_on_a_plateau(settings):
    class Plateau(Validated):
        batches = 3

        def on_train_epoch_end(self):
            if not self.trainer.enable_validation:
                self.validation_step(None)

        def validation_step(self, batch):
            self.log("val", self.current_epoch * (3.0 if self.global_rank else -1.0), batch_size=1)

        def configure_optimizers(self):
            optimizer = self.optimizer(self.parameters())
            schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return [optimizer], [{"scheduler": schedule, "monitor": "val"}]

        def on_train_end(self):
            self.seen = self.trainer.optimizers[0].param_groups[0]["lr"]

    results = run_ranks(2, fit, Plateau, max_epochs=3, **settings)
    assert [result["seen"] for result in results] == [0.005, 0.005]


class Synced(Validated):
    def training_step(self, batch):
        if batch != 3 or self.global_rank == 1:
            self.log("rank", float(self.global_rank), sync_dist=True, on_epoch=True, batch_size=1)
        return super().training_step(batch)

    def on_train_end(self):
        self.seen = [float(self.trainer.callback_metrics["rank_epoch"])]


@pytest.mark.parametrize(("size", "lengths"), [(1, [5, 10]), (2, [5, 10, 6, 6])])
def test_synchronised_logs_cover_all_replicas(size, lengths):
    case, strategy = variant(Synced, lengths=lengths), {"replica_size": size, **STREAMING}
    results = run_ranks(2 * size, fit, case, strategy, log_every_n_steps=1, logger=True)
    counts = [length - (rank != 1) for rank, length in enumerate(lengths)]
    mean = sum(rank * count for rank, count in enumerate(counts)) / sum(counts)
    assert [result["seen"] for result in results] == [[pytest.approx(mean)]] * len(lengths)
    assert_close(results[0]["weights"], render(case, results[0]["fragments"], size=size, **STREAMING))


class Endless(Validated):
    """Runs until something stops it, with a round that never ends."""

    batches = 10**6

    def on_train_batch_end(self, _, batch, __):
        if (batch, self.global_rank) == (2, self.trainer.world_size - 1):
            self.act()

    def act(self):
        pass

    def on_train_end(self):
        self.seen = [self.global_step, len(self.seen)]


def stop(self):
    self.trainer.should_stop = True


@pytest.mark.parametrize(
    ("attributes", "settings", "size"),
    [
        ({"act": stop}, {}, 1),
        ({"act": stop}, {}, 2),
        ({}, {"max_time": timedelta(seconds=0.2)}, 1),
        (
            {"on_validation_end": stop},
            {
                "val_check_interval": {"seconds": 0.1},
            },
            1,
        ),
    ],
    ids=["one rank", "one rank of a replica", "max_time", "timed validation"],
)
def test_all_replicas_stop_at_one_step_without_waiting_for_the_round(attributes, settings, size):
    strategy = {"sync_every": 10**7, "replica_size": size}
    results = run_ranks(
        2 * size, fit, variant(Endless, **attributes), strategy, num_sanity_val_steps=0, **settings
    )
    for result in results:
        assert_equal((result["seen"], result["weights"]), (results[0]["seen"], results[0]["weights"]))
    assert results[0]["seen"][1] >= 1  # Lightning validates when it stops


def test_replicas_that_all_want_to_stop_do_so_at_once():
    def on_train_batch_end(self, _, batch, __):
        self.trainer.should_stop |= batch == 2

    assert train(variant(Endless, on_train_batch_end=on_train_batch_end))["seen"][0] == 3


def test_a_timed_checkpoint_is_saved_between_rounds():
    class Saving(Endless):
        def on_save_checkpoint(self, _):
            self.saves = getattr(self, "saves", 0) + 1
            self.trainer.should_stop = self.saves == 2

    saver = ModelCheckpoint(train_time_interval=timedelta(seconds=0.1))
    train(Saving, {"sync_every": 10**7}, callbacks=[saver], enable_checkpointing=True, limit_val_batches=0)


def test_a_signal_on_one_rank_leads_to_one_checkpoint_that_resumes_exactly(tmp_path):
    case = variant(Endless, act=lambda self: os.kill(os.getpid(), signal.SIGTERM))
    strategy = {"sync_every": 10**7}

    def preempted():
        with pytest.raises(SystemExit):
            fit(case, strategy, default_root_dir=tmp_path)

    run_ranks(2, preempted)
    (path,) = tmp_path.glob("*.ckpt")
    steps = torch.load(path, weights_only=True)["global_step"] + 2
    resumed = train(Endless, strategy, ckpt_path=path, max_steps=steps)
    assert_equal(resumed["weights"], train(Endless, strategy, max_steps=steps)["weights"])


def test_an_error_in_one_replica_ends_the_other():
    def act(_):
        raise ValueError("bad sample")

    with pytest.raises(RankError, match=r"(?s)rank 0: .*bad sample.*rank 1: .*bad sample"):
        train(variant(Endless, act=act), {"sync_every": 10**7})


class Manual(Validated):
    """Two optimizers that take turns, and step on every second batch."""

    wrapped = True

    def build(self):
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [self.optimizer(part.parameters()) for part in (self.blocks, self.head)]

    def training_step(self, batch, batch_idx):
        if (loss := self.loss(batch, self.global_rank)) is not None:
            self.manual_backward(loss / 2)
            for optimizer in self.optimizers(use_pl_optimizer=self.wrapped) if batch_idx % 2 else ():
                optimizer.step()
                optimizer.zero_grad()


@pytest.mark.parametrize(
    "attributes", [{"lengths": [14, 8]}, {"wrapped": False}], ids=["uneven", "unwrapped"]
)
def test_manual_optimization_matches_the_rendering(attributes):
    case, strategy = variant(Manual, batches=14, **attributes), {"sync_every": 3}
    result = train(case, strategy)
    assert_close(result["weights"], render(case, result["fragments"], accumulate=2, **strategy))


@pytest.mark.parametrize(
    "strategy", [{"sync_every": 2}, {"sync_every": 2, "fragments": 2, "overlap_steps": 1}]
)
def test_a_replica_that_skips_its_own_steps_still_lines_up(strategy):
    case = variant(Manual, batches=8, skipped=[(3, 1), (5, 1)])
    first, second = run_ranks(2, fit, case, strategy, max_epochs=2, val_check_interval=4)
    assert_equal((first["seen"], first["weights"]), (second["seen"], second["weights"]))
    assert len(first["seen"]) == 5


def test_a_step_that_overflows_counts_towards_the_round():
    class Overflowing(Local):
        batches = 4

        def loss(self, batch, rank):
            return super().loss(batch, rank) * (torch.inf if (batch, rank) == (1, 1) else 1)

        def on_train_batch_end(self, *_):
            self.seen = [weights_of(self), self.trainer.precision_plugin.scaler.get_scale()]

    def run():
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        return fit(Overflowing, plugins=MixedPrecision("16-mixed", "cpu", scaler))["seen"]

    (first, first_scale), (second, second_scale) = run_ranks(2, run)
    assert_equal(first, second)
    assert (first_scale, second_scale) == (64, 32)


def test_replicas_start_from_rank_zeros_weights_and_serve_every_call():
    class Seeded(Validated):
        batches = 3

        def configure_model(self):
            if not hasattr(self, "extra"):
                torch.manual_seed(dist.get_rank())
                self.extra = nn.Linear(8, 8)

        def predict_step(self, batch):
            return self.extra(torch.ones(8))

    def run():
        model, trainer = Seeded(), make_trainer(make_diloco(stage=3))
        before = trainer.predict(model, DataLoader([0], batch_size=None))
        trainer.fit(model)
        trainer.validate(model, verbose=False)
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model)
        return before, model.seen, weights_of(model)

    results = run_ranks(2, run)
    for result in results:
        assert_equal(result, results[0])


def test_replicas_agree_on_the_best_checkpoint_of_a_metric_that_was_not_synced():
    class Unsynced(Validated):
        def on_validation_epoch_end(self):
            self.log("score", float(self.global_rank))

    def best_path():
        saver = ModelCheckpoint("best", "{score}", monitor="score")
        fit(Unsynced, callbacks=[saver], enable_checkpointing=True)
        return Path(saver.best_model_path).name

    assert run_ranks(2, best_path) == ["score=0.5.ckpt"] * 2
