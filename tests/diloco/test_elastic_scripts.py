"""What whole scripts need of elastic DiLoCo: their data, their launcher, and more than one call of `fit`."""

import os
import signal
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import SaveConfigCallback
from torch.utils.data import DataLoader, IterableDataset

from tests.support.diloco import Validated, make_diloco, variant
from tests.support.elastic import (
    PATIENT,
    Scripted,
    after,
    assert_agree,
    die,
    fit,
    host_store,
    job_of,
    wait_until,
)
from tests.support.training import make_trainer, weights_of


class Downloading(Validated):
    dies = False

    def prepare_data(self):
        wait_until(Path("1.waits").exists)
        time.sleep(0.5)
        if self.dies and self.global_rank == 0:
            die()
        with open("data", "a") as file:
            file.write(str(self.global_rank))

    def setup(self, stage):
        self.prepared_by = Path("data").read_text()


@pytest.mark.parametrize(("entry", "dies"), [("fit", False), ("validate", False), ("fit", True)])
def test_replicas_wait_for_prepare_data_and_the_next_takes_over_from_a_dead_one(tmp_path, entry, dies):
    def run():
        model = variant(Downloading, dies=dies)()
        trainer = make_trainer(make_diloco(min_replicas=1, heartbeat_timeout=2 if dies else 40), devices=2)
        Path(f"{trainer.global_rank}.waits").touch()
        trainer.fit(model) if entry == "fit" else trainer.validate(model, verbose=False)
        return {"by": model.prepared_by}

    with job_of(tmp_path, 2) as job:
        job.start(range(2), run)
        assert job.results([1]) == [{"by": "1" if dies else "0"}]


class Shard(IterableDataset):
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        return ({"x": torch.tensor([self.rank(), step])} for step in range(4))


class Streaming(Scripted):
    def training_step(self, batch):
        return super().training_step(int(batch["x"][1]))


def test_replicas_that_read_the_same_data_warn(tmp_path):
    def warnings_with(rank):
        trainer = make_trainer(make_diloco(**PATIENT, min_replicas=2), devices=2)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.fit(Streaming(), DataLoader(Shard(rank or (lambda: trainer.global_rank)), None))
        return sum("Replicas [0, 1] have begun with the same batch" in str(w.message) for w in caught)

    with job_of(tmp_path, 2) as job:
        job.start(range(2), lambda: {"counts": [warnings_with(dist.get_rank), warnings_with(None)]})
        assert job.results(range(2)) == [{"counts": [1, 0]}] * 2


def test_a_restart_in_a_second_fit_joins_it_though_the_first_has_nothing_left_to_do(tmp_path):
    def train(case):
        saver, model = ModelCheckpoint("saved", save_last=True), case()
        strategy = make_diloco(**PATIENT, min_replicas=2)
        trainer = make_trainer(strategy, devices=2, callbacks=[saver], enable_checkpointing=True)
        trainer.fit(model, ckpt_path="last")
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model)
        return {"weights": weights_of(model), "step": trainer.global_step}

    with job_of(tmp_path, 2) as job:
        job.start(range(2), train, variant(Scripted, script={(0, 14): die}))
        job.await_exit(0)
        job.start([0], train, Scripted)
        results = job.results(range(2))
    assert_agree(results)
    assert [result["step"] for result in results] == [24, 24]


def test_a_later_writer_does_not_save_the_clis_config_again(tmp_path):
    class Parser:
        def save(self, config, path, **_):
            Path(path).write_text(config)

    def train_and_validate():
        model = Validated()
        killer = Callback()
        killer.on_train_batch_end = lambda trainer, *_: trainer.global_rank or die()
        callbacks = [SaveConfigCallback(Parser(), "seed: 1"), killer]
        trainer = make_trainer(make_diloco(**PATIENT, min_replicas=1), devices=2, callbacks=callbacks)
        trainer.fit(model)
        trainer.validate(model, verbose=False)
        return {"writes": trainer.is_global_zero}

    with job_of(tmp_path, 2) as job:
        job.start(range(2), train_and_validate)
        assert job.results([1]) == [{"writes": True}]
    assert (tmp_path / "config.yaml").read_text() == "seed: 1"


def launched(case, strategy):
    os.environ["LIGHTNING_DP_INCARNATION"] = os.environ["LOCAL_RANK"]
    return fit(case, strategy)


def test_the_launcher_is_not_told_to_wait_for_a_replica_that_is_stuck(tmp_path):
    case = variant(Scripted, script={(0, 5): after("woken")})
    with job_of(tmp_path, 2) as job:
        store = host_store(job)
        job.start(range(2), launched, case, {"min_replicas": 1, "grace_period": 1})
        (survivor,) = job.results([1])
        assert [store().check([f"lightning_dp/ended/{rank}"]) for rank in range(2)] == [False, True]
        (tmp_path / "woken").touch()
        assert_agree([survivor, *job.results([0])])
        assert store().check(["lightning_dp/ended/0"])


def test_sigusr1_under_the_launcher_saves_and_stops_the_run(tmp_path):
    case = variant(Scripted, script={(1, 5): lambda: signal.raise_signal(signal.SIGUSR1)})
    with job_of(tmp_path, 2) as job:
        store = host_store(job)
        job.start(range(2), launched, case, {"min_replicas": 1})
        assert [job.outcome(rank)["error"] for rank in range(2)] == ["SIGTERMException"] * 2
        assert store().get("lightning_dp/outcome") == b"stopped: requeue signal"
    assert 5 <= torch.load(tmp_path / "hpc_ckpt_1.ckpt")["global_step"] <= 8


def test_a_trainer_of_another_shape_than_the_launchers_is_refused(monkeypatch):
    for name in ("LOCAL_WORLD_SIZE", "LIGHTNING_DP_NUM_NODES", "LIGHTNING_DP_REPLICA_SIZE"):
        monkeypatch.setenv(name, "1")
    with pytest.raises(ValueError, match="The Trainer has `devices=3"):
        make_trainer(make_diloco(min_replicas=1), devices=3)


def test_the_last_checkpoint_is_written_though_the_writer_dies_after_the_last_merge(tmp_path):
    def train():
        case = variant(Validated, on_validation_start=lambda self: self.global_rank or die())
        model, saver = case(), ModelCheckpoint("saved", monitor="val", save_last=True)
        settings = {"callbacks": [saver], "enable_checkpointing": True, "num_sanity_val_steps": 0}
        trainer = make_trainer(make_diloco(**PATIENT, min_replicas=2), devices=3, **settings)
        trainer.fit(model)
        trainer.save_checkpoint("final.ckpt")
        return {"weights": weights_of(model), "best": saver.best_model_path, "writes": trainer.is_global_zero}

    with job_of(tmp_path, 3) as job:
        job.start(range(3), train)
        results = job.results([1, 2])
    assert sorted(result["writes"] for result in results) == [False, True]
    for name in ("saved/last.ckpt", "final.ckpt", *(result["best"] for result in results)):
        assert_agree([*results, {"weights": torch.load(tmp_path / name)["state_dict"]}])
