"""DiLoCo's checkpoints: exact in the middle of a round, and ordinary for everyone else."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import MixedPrecision

from tests.support import training
from tests.support.diloco import (
    STREAMING,
    Local,
    Noisy,
    assert_close,
    assert_equal,
    fit,
    make_diloco,
    train,
    variant,
)
from tests.support.ranks import run_ranks
from tests.support.training import make_trainer, weights_of

Short = variant(Noisy, lengths=[5, 3, 4, 5])


def saving(folder):
    saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    return {"callbacks": [saver], "enable_checkpointing": True}


@pytest.mark.parametrize(
    ("strategy", "ranks", "precision"),
    [
        ({}, 2, "32-true"),
        ({"compression": "int4", **STREAMING}, 3, "32-true"),
        (
            {"compression": "powersgd", "state_dict_type": "sharded", "async_save": True, **STREAMING},
            2,
            "bf16-true",
        ),
        ({"replica_size": 2, "stage": 2, "compression": "topk", **STREAMING}, 4, "bf16-true"),
        ({"replica_size": 2, "stage": 3, "state_dict_type": "sharded", **STREAMING}, 4, "32-true"),
    ],
)
def test_a_resume_in_the_middle_of_a_round_is_exact(tmp_path, strategy, ranks, precision):
    settings = {"max_epochs": 2, "precision": precision, "num_sanity_val_steps": 0}
    whole = train(Short, strategy, ranks, **settings, **saving(tmp_path))
    resumed = train(Short, strategy, ranks, ckpt_path=tmp_path / "epoch=0.ckpt", **settings)
    assert_equal(resumed["weights"], whole["weights"])


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_end"])
def test_a_resume_around_a_validation_in_mid_epoch_is_exact(tmp_path, hook):
    def training_step(self, _, batch_idx):  # a resumed loader starts again, but the index goes on
        return self.loss(batch_idx, self.global_rank)

    def save(self, *_):
        if self.global_step == 3:
            self.trainer.save_checkpoint(tmp_path / "step.ckpt")

    case = variant(Noisy, training_step=training_step)
    whole = train(variant(case, **{hook: save}), STREAMING, val_check_interval=3)
    resumed = train(case, STREAMING, val_check_interval=3, ckpt_path=tmp_path / "step.ckpt")
    assert_equal(resumed["weights"], whole["weights"])


def test_an_error_on_all_ranks_saves_the_global_model(tmp_path):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            raise ValueError("no more data")

    def failing():
        saver = OnExceptionCheckpoint(tmp_path)
        with pytest.raises(ValueError, match="no more data"):
            case = variant(Short, on_train_epoch_start=on_train_epoch_start)
            fit(
                case,
                STREAMING,
                callbacks=[saver],
                enable_checkpointing=True,
                max_epochs=2,
                limit_val_batches=0,
            )

    run_ranks(2, failing)
    saved = torch.load(tmp_path / "on_exception.ckpt", weights_only=True)
    assert_equal(dict(saved["state_dict"]), train(Short, STREAMING)["weights"])


def test_each_replica_resumes_with_its_own_loss_scale(tmp_path):
    class Overflowing(Local):
        batches = 3

        def loss(self, batch, rank):
            return super().loss(batch, rank) * (torch.inf if (batch, rank) == (1, 1) else 1)

    def run(**settings):
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        result = fit(Overflowing, plugins=MixedPrecision("16-mixed", "cpu", scaler), max_epochs=2, **settings)
        return result["weights"], scaler.get_scale()

    whole = run_ranks(2, run, **saving(tmp_path))
    assert_equal(run_ranks(2, run, ckpt_path=tmp_path / "epoch=0.ckpt"), whole)
    assert [scale for _, scale in whole] == [64, 16]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A checkpoint taken after `fit`, in the middle of a round, and the weights that the module then had."""
    path = tmp_path_factory.mktemp("diloco") / "after.ckpt"

    def run():
        model, trainer = Short(), make_trainer(make_diloco(**STREAMING))
        trainer.fit(model)
        trainer.save_checkpoint(path)
        return weights_of(model)

    return path, run_ranks(2, run)[0]


def test_a_checkpoint_taken_after_fit_continues_the_round(saved):
    path, weights = saved
    assert_equal(dict(torch.load(path, weights_only=True)["state_dict"]), weights)
    resumed = train(Short, STREAMING, max_epochs=2, ckpt_path=path)
    assert_equal(resumed["weights"], train(Short, STREAMING, max_epochs=2)["weights"])
    assert_equal(train(Short, STREAMING, ckpt_path=path)["weights"], weights)  # nothing is left to train


class Starting(Short):
    def on_train_start(self):
        self.seen = [weights_of(self), self.global_step]

    def on_validation_epoch_end(self):
        pass

    def validation_step(self, batch):
        pass


@pytest.mark.parametrize(
    ("strategy", "ranks"), [(STREAMING, 3), ({"replica_size": 2, "stage": 1}, 4), ({}, 1)]
)
def test_other_replicas_go_on_from_the_global_model(saved, strategy, ranks):
    path, weights = saved

    def run():
        if torch.distributed.get_rank():
            return fit(Starting, strategy, path, max_epochs=2)
        with pytest.warns(UserWarning, match="go on from its global model"):
            return fit(Starting, strategy, path, max_epochs=2)

    results = run_ranks(ranks, run)
    for result in results:
        assert_equal((result["seen"], result["weights"]), ([weights, 5], results[0]["weights"]))


def test_other_replicas_keep_the_outer_momentum(tmp_path):
    class Falling(Local):
        """Every round's delta is 1, so a step is 0.7 * (1 + 0.9 * momentum)."""

        batches = 4

        def loss(self, batch, rank):
            return self.head.bias.sum()

        def optimizer(self, params):
            return torch.optim.SGD(params, lr=0.25)

    train(Falling, **saving(tmp_path))
    result = train(Falling, ranks=3, max_epochs=2, ckpt_path=tmp_path / "epoch=0.ckpt")
    assert_close(result["weights"]["head.bias"], Falling().head.bias.data - 0.7 * (1.9 + 1 + 0.9 * 1.9))


@pytest.mark.parametrize(("stage", "ranks"), [(None, None), (2, 2)], ids=["stock", "zero2"])
def test_other_strategies_resume_from_the_global_model(saved, stage, ranks):
    path, weights = saved
    settings = {"trainer": {"max_epochs": 2}, "ckpt_path": path}
    for result in run_ranks(ranks, training.fit, Starting, ranks or 1, stage, **settings):
        assert_equal(result["seen"], [weights, 5])


def test_a_ddp_checkpoint_resumes_as_ddp_would_with_one_step_a_round(tmp_path):
    case = variant(Local, batches=3, optimizer=lambda _, params: torch.optim.SGD(params, 0.05, momentum=0.9))
    whole = run_ranks(2, training.fit, case, 2, 0, trainer={"max_epochs": 2, **saving(tmp_path)})[0]
    strategy = {"sync_every": 1, "outer_lr": 1.0, "outer_momentum": 0.0}
    resumed = train(case, strategy, max_epochs=2, ckpt_path=tmp_path / "epoch=0.ckpt")
    assert_close(resumed["weights"], whole["weights"])


def test_a_hooks_edits_of_the_checkpoint_reach_every_replica(saved):
    class Editing(Short):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["head.bias"] = torch.full((3,), 7.0)
            checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.125

        def on_train_start(self):
            self.start = self.head.bias.tolist(), self.trainer.optimizers[0].param_groups[0]["lr"]

        def on_train_end(self):
            self.seen = [self.start]

    for result in run_ranks(2, fit, Editing, STREAMING, saved[0], max_epochs=2):
        assert result["seen"] == [([7.0] * 3, 0.125)]
