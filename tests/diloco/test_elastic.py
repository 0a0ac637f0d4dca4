"""`min_replicas` without faults: plain DiLoCo's results, checkpoints, and Lightning's other features."""

import warnings
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from torch.utils.data import DataLoader, DistributedSampler

from lightning_dp import DiLoCoStrategy
from tests.support import diloco
from tests.support.diloco import Local, Noisy, Validated, assert_close, assert_equal, make_diloco, variant
from tests.support.elastic import PATIENT, Scripted, assert_agree, fit, job_of
from tests.support.ranks import run_ranks
from tests.support.training import make_strategy, make_trainer, weights_of

ELASTIC = {**PATIENT, "min_replicas": 2}


class Manual(Noisy):
    def build(self):
        super().build()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


class Thawing(Local):
    def build(self):
        self.blocks[0].requires_grad_(False)
        self.blocks[2].requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        self.blocks[0].requires_grad_(batch >= 2)
        self.blocks[1].requires_grad_(batch < 5)


class Streamed(Validated):
    def train_dataloader(self):
        return (batch for batch in range(self.length(self.global_rank)))


class Unlike(Thawing):
    def setup(self, stage):
        for param in self.parameters():
            param.data += self.global_rank


def averaged():
    return {"callbacks": [EMAWeightAveraging(decay=0.5)]}


def stopping():
    return {"callbacks": [EarlyStopping("val", min_delta=10, patience=1)], "val_check_interval": 3}


LIKE_PLAIN = {
    "validation": (Noisy, {}, lambda: {"max_epochs": 2, "val_check_interval": 5}),
    "codec": (Noisy, {"compression": "int8"}, dict),
    "manual": (Manual, {}, dict),
    "thawing": (Thawing, {}, dict),
    "unlike starts": (Unlike, {}, dict),
    "uneven": (variant(Local, lengths=[3, 10, 10, 10], skipped=[(1, 1)]), {}, dict),
    "stream": (Streamed, {}, dict),
    "accumulation": (Noisy, {}, lambda: {"accumulate_grad_batches": 2, "max_epochs": 3, "max_steps": 9}),
    "bf16": (Local, {}, lambda: {"precision": "bf16-true"}),
    "average": (Validated, {}, averaged),
    "early stopping": (Validated, {}, stopping),
}


@pytest.mark.parametrize(
    ("ranks", "layout", "names"),
    [(2, {}, list(LIKE_PLAIN)), (4, {"replica_size": 2, "stage": 3}, ["thawing"])],
    ids=["single ranks", "zero3"],
)
def test_without_faults_it_gives_plain_dilocos_weights_and_validations(ranks, layout, names):
    def train_both():
        for name in names:
            case, strategy, settings = LIKE_PLAIN[name]
            plain = diloco.fit(case, {**layout, **strategy}, **settings())
            elastic = diloco.fit(case, {**layout, **strategy, **ELASTIC}, **settings())
            try:
                assert elastic.pop("fragments") == plain.pop("fragments")
                assert_close(elastic, plain, 1e-5)
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from None
            everyones = [None] * ranks
            dist.all_gather_object(everyones, elastic)  # the script's own group is back
            assert_agree(everyones)

    run_ranks(ranks, train_both, deadline=150)


@pytest.mark.parametrize("form", ["full", "sharded"])
def test_checkpoints_move_between_elastic_plain_and_other_strategies(form):
    case = variant(Scripted, batches=8)

    def train(strategy, epochs, path=None, save=None):
        model, trainer = case(), make_trainer(strategy, max_epochs=epochs)
        trainer.fit(model, ckpt_path=path)
        if save:
            trainer.save_checkpoint(save)
        return weights_of(model)

    def move_about():
        sgd = {"state_dict_type": form}
        expected = train(make_diloco(**sgd), 2)
        saved = train(make_diloco(**sgd, **ELASTIC), 1, save="elastic")
        train(make_diloco(**sgd), 1, save="plain")
        for path, strategy in (("elastic", ELASTIC), ("elastic", {}), ("plain", ELASTIC)):
            assert_close(train(make_diloco(**strategy), 2, path), expected)
        assert_equal(train(make_strategy(2), 1, "elastic"), saved)

    case.optimizer = lambda self, params: torch.optim.SGD(
        params, lr=0.05
    )  # replicas have no state of their own
    run_ranks(2, move_about)


class Sampled(Local):
    def train_dataloader(self):
        return DataLoader(range(8), batch_size=None, sampler=DistributedSampler(range(8), shuffle=False))

    def training_step(self, batch):
        self.seen.append(batch)
        self.log("rank", float(self.global_rank), sync_dist=True)
        return super().training_step(batch)

    def val_dataloader(self):
        return DataLoader(range(5), batch_size=None)

    test_dataloader = val_dataloader

    def validation_step(self, batch):
        self.log("val", self.loss(batch, 0), sync_dist=True, batch_size=1)
        self.log("count", 1.0, sync_dist=True, reduce_fx="sum", batch_size=1)

    test_step = validation_step

    def on_train_end(self):
        listening = (c for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN)
        self.addresses = {connection.laddr.ip for connection in listening}


@pytest.mark.quick
def test_replicas_share_the_training_data_and_each_evaluates_on_all(tmp_path):
    def train_and_test():
        model, saver = Sampled(), ModelCheckpoint(monitor="val")
        settings = {"callbacks": [saver], "enable_checkpointing": True, "use_distributed_sampler": True}
        trainer = make_trainer(make_diloco(**ELASTIC), devices=2, max_epochs=2, **settings)
        trainer.fit(model)
        (tested,) = trainer.test(model, ckpt_path="best", verbose=False)
        return {
            "batches": model.seen[:4],
            "tested": tested,
            "best": saver.best_model_path,
            "on": model.addresses,
        }

    with job_of(tmp_path, 2, LIGHTNING_DP_ADDRESS="127.0.0.2") as job:
        job.start(range(2), train_and_test)
        first, second = job.results(range(2))
    assert (first.pop("batches"), second.pop("batches")) == ([0, 2, 4, 6], [1, 3, 5, 7])
    assert first == second and first["tested"]["count"] == 5 and first["on"] == {"127.0.0.2"}


def test_forked_ranks_give_their_parent_the_final_model_and_a_warning():
    def train():
        warnings.simplefilter("always")
        warnings.showwarning = lambda text, *_: (
            "This launcher ends all" in str(text) and Path("warned").touch()
        )
        case = variant(
            Local, on_train_end=lambda self: torch.save(weights_of(self), f"{self.global_rank}.pt")
        )
        weights = diloco.fit(case, {**PATIENT, "min_replicas": 1, "start_method": "fork"}, devices=2)[
            "weights"
        ]
        assert_equal([torch.load(Path(f"{rank}.pt")) for rank in range(2)], [weights] * 2)
        assert Path("warned").exists()

    run_ranks(None, train)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"min_replicas": 0}, "`min_replicas=0` is not valid"),
        ({"min_replicas": True}, "`min_replicas=True` is not valid"),
        ({"asynchronous": "yes"}, "`asynchronous='yes'` is not valid"),
        ({"min_replicas": 1, "grace_period": -1}, "`grace_period=-1` is not valid"),
        ({"min_replicas": 1, "heartbeat_timeout": timedelta(0)}, "`heartbeat_timeout=.*` is not valid"),
        ({"min_replicas": 1, "fragments": 2}, "`fragments=2` cannot be combined with `min_replicas`"),
        ({"asynchronous": True, "overlap_steps": 1}, "`overlap_steps=1` cannot be combined"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        DiLoCoStrategy(**arguments)


@pytest.mark.parametrize(
    ("environment", "least", "message"),
    [
        ({}, 3, "`min_replicas=3` is more than the 2 replicas"),
        ({"LIGHTNING_DP_REPLICA_SIZE": "2"}, 1, "restarts 2 ranks together"),
        ({"LIGHTNING_DP_STORE": "nowhere"}, 1, "Give host:port or file:///path"),
    ],
)
def test_a_launch_that_does_not_fit_is_refused(tmp_path, environment, least, message):
    with job_of(tmp_path, 2, **environment) as job:
        job.start([0], fit, Local, {"min_replicas": least})
        assert message in job.outcome(0)["text"]
