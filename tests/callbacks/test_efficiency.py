"""`ScalingEfficiency`. Delays are injected sleeps, far longer than the model's own work."""

import csv
import json
import pickle
import resource
import sys
import time
from collections import UserDict
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.utils.data import DataLoader, Dataset

from lightning_dp import AsyncDPStrategy, DiLoCoStrategy, FSDP2Strategy, ScalingEfficiency
from lightning_dp.callbacks import step_timing
from lightning_dp.callbacks.efficiency_report import diagnose
from lightning_dp.callbacks.step_timing import PHASES, Tally
from tests.support.ranks import run_ranks
from tests.support.training import make_strategy, make_trainer, weights_of

BATCH, LENGTH, DELAY = 4, 6, 0.15


class Tokens(Dataset):
    def __init__(self, batches, sleep=lambda: None):
        self.size, self.sleep = int(batches * BATCH), sleep

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index % BATCH == 0:
            self.sleep()
        return {"input_ids": (torch.arange(LENGTH) + index) % 10, "label": index % 10}


class Model(pl.LightningModule):
    """`delays` maps a place to the seconds that this rank spends there."""

    def __init__(self, batches=8, sync_dist=False, sleep=time.sleep, **delays):
        super().__init__()
        torch.manual_seed(0)
        self.batches, self.sync_dist, self.sleep, self.delays = batches, sync_dist, sleep, delays
        self.embedding = nn.Embedding(10, 8)
        self.blocks = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Dropout(0.1))
        self.head = nn.Linear(8, 10)
        self.register_buffer("scale", torch.ones(()))

    def spend(self, place):
        if place in self.delays:
            self.sleep(self.delays[place])

    def loss(self, batch):
        logits = self.head(self.blocks(self.embedding(batch["input_ids"]).mean(1)))
        return nn.functional.cross_entropy(logits * self.scale, batch["label"])

    def training_step(self, batch):
        self.spend("compute")
        loss = self.loss(batch)
        self.log("loss", loss, sync_dist=self.sync_dist, prog_bar=self.sync_dist)
        return loss

    def on_train_batch_start(self, *_):
        self.spend("other")

    def on_before_optimizer_step(self, _):
        self.spend("optimizer")

    def train_dataloader(self):
        return DataLoader(Tokens(self.batches, lambda: self.spend("data")), BATCH)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def measure(model, strategy="auto", trainer=None, ckpt_path=None, **settings):
    callback = ScalingEfficiency(**{"warmup_steps": 2, "verbose": False, **settings})
    trainer = dict(trainer or {})
    callbacks = [callback, *trainer.pop("callbacks", [])]
    make_trainer(strategy, callbacks=callbacks, **trainer).fit(model, ckpt_path=ckpt_path)
    return callback.report


def strategy_of(name):
    if name == "tensor parallel":
        plan = {"blocks.0": ColwiseParallel(), "blocks.1": RowwiseParallel()}
        return FSDP2Strategy(tensor_parallel_size=2, tensor_parallel_plan=plan, timeout=60)
    if name == "diloco":
        return DiLoCoStrategy(sync_every=2, timeout=60)
    return DDPStrategy() if name == "stock" else make_strategy(name, transport="auto")


# On a clock that only the test moves, every figure is known exactly.


class Time:
    def __init__(self):
        self.now = 0.0
        patch.object(step_timing, "time", SimpleNamespace(perf_counter=lambda: self.now)).start()

    def sleep(self, seconds):
        self.now += seconds


def split(report):
    return pytest.approx([report[f"{phase}_seconds"] for phase in PHASES])


def test_the_step_is_split_and_leaves_out_warm_up_validation_and_saving(tmp_path):
    def check():
        clock = Time()

        class SlowDisk(TorchCheckpointIO):
            def save_checkpoint(self, *args, **kwargs):
                clock.sleep(1000)
                super().save_checkpoint(*args, **kwargs)

        class Interrupted(Model):
            def training_step(self, batch):
                clock.sleep(1000 * (self.global_step in (0, 1, 8, 9)))
                return super().training_step(batch)

            def validation_step(self, batch):
                clock.sleep(1000)

            def val_dataloader(self):
                return self.train_dataloader()

            def on_train_epoch_end(self):
                clock.sleep(1000)

        def fit(epochs, ckpt_path=None):
            saving = [
                ModelCheckpoint("weights", every_n_train_steps=3, save_weights_only=True),
                ModelCheckpoint("whole", "end", enable_version_counter=False, save_on_train_epoch_end=True),
            ]
            trainer = {
                "max_epochs": epochs,
                "accumulate_grad_batches": 2,
                "val_check_interval": 3,
                "limit_val_batches": 1,
                "enable_checkpointing": True,
                "callbacks": saving,
                "plugins": [SlowDisk()],
                "logger": CSVLogger(tmp_path, version=epochs),
            }
            model = Interrupted(sleep=clock.sleep, data=1, compute=2, optimizer=3, other=0.5)
            return measure(model, trainer=trainer, ckpt_path=ckpt_path, baseline=1.6, log_every_n_steps=4)

        return fit(2), fit(3, "whole/end.ckpt")

    ((report, resumed),) = run_ranks(None, check)
    assert split(report) == [2, 4, 0, 3, 1] == split(resumed)
    assert (report["steps"], resumed["steps"], report["global_batch"]) == (6, 2, 2 * BATCH)
    assert report["samples_per_second"] == pytest.approx(0.8)
    assert report["tokens_per_second"] == pytest.approx(0.8 * LENGTH)
    assert report["efficiency"] == pytest.approx(0.5)
    assert (report["learning_rate"], report["bytes_sent_per_step"], report["estimates"]) == (0.1, 0, [])
    assert report["peak_memory_bytes"] > 2**20

    folder = tmp_path / "lightning_logs" / "version_2"
    assert json.loads((folder / "scaling_efficiency.json").read_text()) == report
    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    for prefix, times in {"scaling": 2, "scaling_summary": 1}.items():
        logged = [float(value) for row in rows if (value := row[f"{prefix}/samples_per_second"])]
        assert logged == pytest.approx([0.8] * times)


def test_manual_optimization_short_runs_and_baselines(tmp_path, capfd):
    def check():
        clock = Time()

        class Manual(Model):
            def __init__(self, **kwargs):
                super().__init__(**kwargs)
                self.automatic_optimization = False

            def training_step(self, batch):
                for _ in range(2):
                    self.spend("compute")
                    self.manual_backward(self.loss(batch))
                    self.optimizers().step()

        class Fetching(Model):
            def training_step(self, dataloader_iter):
                self.spend("compute")
                return sum(self.loss(next(dataloader_iter)[0]) for _ in range(2))

        manual = measure(Manual(sleep=clock.sleep, data=1, compute=2, optimizer=3), verbose=True)
        assert split(manual) == [1, 4, 0, 6, 0] and manual["steps"] == 6
        fetching = measure(Fetching(sleep=clock.sleep, data=1, compute=2))
        assert split(fetching) == [2, 2, 0, 0, 0] and fetching["global_batch"] == 2 * BATCH

        def fit(batches=4, accumulate=1, **settings):
            model = Model(batches, sleep=clock.sleep, compute=2)
            return measure(model, trainer={"accumulate_grad_batches": accumulate}, **settings)

        partial_batch = fit(3.5, count_tokens=lambda batch: (batch["label"] >= 0).sum())
        assert partial_batch["samples_per_second"] == partial_batch["tokens_per_second"] == 6 / 4
        assert fit(batch_size=10, tokens_per_sample=3)["tokens_per_second"] == 15

        halves = fit(40, count_tokens=lambda _: torch.full((2,), 129, dtype=torch.bfloat16))
        assert halves["tokens_per_second"] == 129

        class Refusing(Model):
            def on_train_batch_start(self, _, index):
                return -1 if index == 3 else None

        refusing = measure(Refusing(sleep=clock.sleep, compute=2), trainer={"max_epochs": 2})
        assert refusing["samples_per_second"] == BATCH / 2

        short = fit(2, verbose=True, json_path="short.json")
        assert short["steps"] == 0 and short["samples_per_second"] is None
        with pytest.raises(ValueError, match="ended during its warm-up"):
            ScalingEfficiency("short.json")

        fit(json_path=tmp_path / "new" / "one.json")
        earlier = json.loads((tmp_path / "new" / "one.json").read_text())
        for ranks, batch, kind in [(4, BATCH, "weak"), (4, BATCH // 4, "strong"), (4, 3, "mixed")]:
            changes = {"ranks": ranks, "data_parallel_ranks": ranks, "batch_per_rank": batch}
            saved = json.dumps(earlier | changes | {"samples_per_second": 4}, indent=1)
            Path("saved.json").write_bytes(saved.replace("\n", "\r\n").encode("utf-8-sig"))
            report = fit(baseline="saved.json")
            assert (report["scaling"], report["speedup"], report["efficiency"]) == (kind, 0.5, 2)
        assert sorted(path.name for path in Path().glob("*.json")) == ["saved.json", "short.json"]

    run_ranks(None, check)
    printed = capfd.readouterr().out
    assert "exposed communication" in printed and "11,000.0 ms" in printed and "estimate" not in printed
    assert "No step was measured: the run had 2 steps" in printed


def test_device_events_are_read_later_and_never_waited_for_in_a_step():
    def check():
        clock, waited_at = Time(), []

        class Event:
            """Of a device that is ten seconds behind the host."""

            def __init__(self, enable_timing):
                assert enable_timing

            def record(self, stream):
                self.time = clock.now

            def query(self):
                return self.time + 10 <= clock.now

            def synchronize(self):
                if not self.query():
                    waited_at.append(clock.now)

            def elapsed_time(self, end):
                return 1000 * (end.time - self.time)

        with patch.object(torch, "get_device_module") as module:
            module().Event = Event
            events = step_timing.EventClock(torch.device("cuda"))
        patch.object(step_timing, "open_clock", lambda _: events).start()
        report = measure(Model(8, sleep=clock.sleep, data=1, compute=2))
        assert split(report) == [1, 2, 0, 0, 0] and report["steps"] == 6
        assert set(waited_at) == {clock.now}

    run_ranks(None, check)


# Real ranks


@pytest.mark.parametrize(
    ("name", "place", "slow", "sync_dist"),
    [
        (0, "compute", 1, False),
        (2, "data", 0, True),
        (3, "other", 1, False),
        ("fsdp2", "compute", 0, False),
        ("tensor parallel", "compute", 1, False),
        ("diloco", "compute", 1, False),
        ("stock", "compute", 1, False),
        ("stock", "compute", 0, True),
        ("stock", "data", 0, False),
        ("stock", "optimizer", 0, False),
    ],
)
def test_names_the_straggler_and_not_those_who_wait(name, place, slow, sync_dist):
    def fit():
        model = Model(sync_dist=sync_dist, **{place: DELAY} if dist.get_rank() == slow else {})
        return measure(model, strategy_of(name))

    report, other = run_ranks(2, fit)
    assert report == other
    assert (report["straggler_rank"], report["straggler_cause"]) == (slow, place)
    assert report["bottleneck"] == max(PHASES, key=lambda phase: report["per_rank"][slow][f"{phase}_seconds"])
    assert f"Rank {slow} is a straggler" in report["findings"][0]
    assert (f"data loader is slow on rank {slow}" in str(report["findings"])) == (place == "data")
    assert report["per_rank"][slow][f"{place}_seconds"] >= DELAY
    assert report["per_rank"][1 - slow]["communication_seconds"] > DELAY / 2
    assert report["efficiency"] < 0.6 and "efficiency" in report["estimates"]
    assert ("communication_seconds" in report["estimates"]) == (name in ("stock", "tensor parallel"))
    assert report["global_batch"] == (BATCH if name in ("diloco", "tensor parallel") else 2 * BATCH)


def test_a_loader_that_is_slow_everywhere_is_named_and_no_rank_is(capfd):
    def fit():
        callback = ScalingEfficiency(warmup_steps=2, log_every_n_steps=5)
        trainer = make_trainer(DDPStrategy(), callbacks=[callback])
        trainer.fit(Model(6, data=2 * DELAY))
        return callback.report, trainer.callback_metrics

    (report, metrics), _ = run_ranks(2, fit)
    assert (report["straggler_rank"], report["bottleneck"]) == (None, "data")
    assert metrics["scaling/straggler_rank"] == metrics["scaling_summary/straggler_rank"] == -1
    assert {"scaling/communication_seconds_estimate", "scaling/efficiency_estimate"} < metrics.keys()
    assert "scaling/samples_per_second" in metrics
    printed = capfd.readouterr().out
    assert printed.count("The data loader is slow on every rank") == 1
    assert "estimate" in next(line for line in printed.splitlines() if "exposed communication" in line)


@pytest.mark.quick
def test_results_stay_the_same_and_bytes_and_samples_add_up():
    def fit():
        reports, wait = {}, dist.Work.wait
        for name in ("stock", 0, 3, "fsdp2", "diloco"):
            batches = 8 if name == "stock" or dist.get_rank() else 6
            plain, watched = (Model(batches) for _ in range(2))
            settings = {"accumulate_grad_batches": 2}
            torch.manual_seed(1)
            make_trainer(strategy_of(name), **settings).fit(plain)
            torch.manual_seed(1)
            reports[name] = measure(watched, strategy_of(name), settings, log_every_n_steps=1)
            torch.testing.assert_close(weights_of(watched), weights_of(plain), rtol=0, atol=0)
            assert dist.Work.wait == wait
        return reports

    reports, _ = run_ranks(2, fit)
    model_bytes = sum(param.nbytes for param in Model().parameters())
    assert reports["stock"]["bytes_sent_per_step"] == model_bytes
    assert "bytes_sent_per_step" in reports["stock"]["estimates"]
    assert model_bytes <= reports[0]["bytes_sent_per_step"] < 2 * model_bytes  # buckets are padded
    assert reports["diloco"]["bytes_sent_per_step"] < 0.7 * model_bytes
    for name, report in reports.items():
        samples = [rank["samples"] for rank in report["per_rank"]]
        assert samples == [4 * BATCH if name == "stock" else 2 * BATCH, 4 * BATCH], name
        assert report["global_batch"] == (2 if name == "diloco" else 4) * BATCH


def test_logging_makes_no_diloco_replica_wait(tmp_path):
    class Late(Model):
        """Rank 1 does not take a step until rank 0 has taken seven."""

        def on_train_batch_start(self, _, index):
            if self.global_rank == 0 and index == 7:
                (tmp_path / "ahead").touch()
            while self.global_rank == 1 and index == 1 and not (tmp_path / "ahead").exists():
                time.sleep(0.01)

    def fit():
        callback = ScalingEfficiency(warmup_steps=1, log_every_n_steps=2, verbose=False)
        trainer = make_trainer(DiLoCoStrategy(sync_every=50), callbacks=[callback])
        trainer.fit(Late(10))
        return callback.report, trainer.callback_metrics

    (report, metrics), _ = run_ranks(2, fit)
    assert "less than DiLoCo's round of 50" in report["findings"][-1]
    assert all(name.endswith("_estimate") for name in metrics if name.startswith("scaling/"))
    assert {"scaling/samples_per_second_estimate", "scaling_summary/samples_per_second"} < metrics.keys()


def test_async_ranks_are_compared_batch_by_batch():
    def fit():
        model = Model(24, compute=DELAY if dist.get_rank() else DELAY / 3)
        return measure(model, AsyncDPStrategy(max_staleness=8, timeout=60), log_every_n_steps=2)

    report, _ = run_ranks(2, fit)
    assert (report["straggler_rank"], report["global_batch"]) == (1, 2 * BATCH)


def test_an_elastic_replica_estimates_the_whole():
    def fit():
        strategy = DiLoCoStrategy(sync_every=2, asynchronous=True, start_method="fork", timeout=60)
        measure(Model(24, compute=0.01), strategy, {"devices": 2}, json_path="run.json", log_every_n_steps=2)
        return json.loads(Path("run.json").read_text())

    (report,) = run_ranks(None, fit)
    (own,) = report["per_rank"]
    assert report["ranks"] == 2 and report["samples_per_second"] == 2 * own["samples_per_second"]
    assert "samples_per_second" in report["estimates"] and "Only this replica" in str(report["findings"])


def test_an_exception_on_one_rank_ends_the_run_and_leaves_no_patch():
    class Failing(Model):
        def training_step(self, batch):
            if self.global_step == 4 and self.global_rank == 1:
                raise KeyError("broken")
            return super().training_step(batch)

    def fit():
        wait, callback = dist.Work.wait, ScalingEfficiency(warmup_steps=1, log_every_n_steps=1)
        trainer = make_trainer(strategy_of(2), callbacks=[callback])
        with pytest.raises(Exception, match="broken"):
            trainer.fit(Failing())
        assert dist.Work.wait == wait and "training_step" not in vars(trainer.strategy)
        assert callback.report is None

    run_ranks(2, fit)


def test_from_yaml_with_ranks_that_the_trainer_starts(tmp_path):
    from lightning.pytorch.cli import LightningCLI

    (tmp_path / "config.yaml").write_text(f"""
trainer:
  {{accelerator: cpu, devices: 2, strategy: ddp_fork, max_epochs: 1, logger: false,
  callbacks: [{{class_path: lightning_dp.ScalingEfficiency, init_args: {{baseline: 100, scaling: strong,
    warmup_steps: 1, json_path: "{tmp_path / "run.json"}", batch_size: 5, count_tokens: builtins.len}}}}]}}
""")

    class Plain(Model):
        def __init__(self):
            super().__init__()

    def fit():
        with patch("sys.argv", ["train.py", "fit", "--config", str(tmp_path / "config.yaml")]):
            trainer = LightningCLI(Plain, save_config_callback=None).trainer
        assert pickle.loads(pickle.dumps(trainer.callbacks[0])).report is None  # as spawning does
        return trainer.callback_metrics

    (metrics,) = run_ranks(None, fit)
    report = json.loads((tmp_path / "run.json").read_text())
    assert (report["scaling"], report["global_batch"]) == ("strong", 10)
    assert report["efficiency"] == pytest.approx(report["samples_per_second"] / 200)
    assert metrics["scaling_summary/efficiency"] == report["efficiency"]


# Parts


@dataclass
class Pair:
    x: torch.Tensor
    name: str


IDS = torch.zeros(4, 7, dtype=torch.int64)


@pytest.mark.parametrize(
    ("batch", "loader_size", "samples", "tokens"),
    [
        ((torch.zeros(4, 3), IDS[:, 0]), None, 4, 0),
        ((IDS, IDS), 8, 4, 28),
        (UserDict(attention_mask=torch.ones(4, 7), input_ids=IDS), None, 4, 28),
        ({"text": ["a", "b", "c"], "weight": torch.tensor(1.0)}, None, 3, 0),
        (Pair(IDS, "name"), None, 4, 28),
        (IDS.T, 4, 4, 28),
        ((IDS, IDS[0]), 7, 7, 28),
        (([torch.zeros(3, n, n) for n in range(5)], [{}] * 5), 5, 5, 0),
        (object(), 9, 9, 0),
        (3, None, None, 0),
    ],
)
def test_counts_what_a_batch_holds(batch, loader_size, samples, tokens):
    assert (step_timing.samples_in(batch, loader_size), step_timing.tokens_in(batch)) == (samples, tokens)


@pytest.mark.skipif(sys.platform != "linux", reason="only there does a process inherit `ru_maxrss`")
def test_peak_memory_is_not_that_of_the_parent_process():
    with patch.object(resource, "getrusage", return_value=SimpleNamespace(ru_maxrss=2**40)):
        assert 2**20 < Tally(0).finished(torch.device("cpu")).peak_memory < 2**40


@pytest.mark.parametrize(
    ("third_rank", "straggler"),
    [
        ([0.13] * 20, 2),
        ([0.1, 0.1, 0.1, 0.5] * 10, 2),
        ([0.105] * 20, None),
        ([0.1] * 19 + [5], None),
        ([0.2] * 2, None),
        ([0.01] * 20, None),
    ],
    ids=["steady", "every fourth step", "slight", "one hiccup", "too few steps", "fast"],
)
def test_a_straggler_is_more_than_noise(third_rank, straggler):
    tallies = [Tally(rank) for rank in range(4)]
    for tally in tallies:
        for seconds in third_rank if tally.rank == 2 else [0.1] * 20:
            tally.add(dict.fromkeys(PHASES, 0.0) | {"compute": seconds}, sent=0, samples=1, tokens=0)
    assert diagnose(tallies).get("straggler_rank") == straggler


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"baseline": 0}, "positive number of samples a second"),
        ({"baseline": "missing.json"}, "Cannot read 'missing.json'"),
        ({"baseline": __file__}, "is not JSON"),
        ({"scaling": "linear"}, "'weak', 'strong'"),
        ({"warmup_steps": -1}, "warmup_steps"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"count_tokens": len, "tokens_per_sample": 3}, "in place of `tokens_per_sample`"),
        ({"json_path": "."}, "Name a file"),
    ],
)
def test_bad_arguments_name_their_cause(settings, message):
    with pytest.raises(ValueError, match=message):
        ScalingEfficiency(**settings)
