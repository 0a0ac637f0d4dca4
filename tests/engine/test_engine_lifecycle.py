"""One model through several runs, checkpoints, and what is done with it in between."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.tuner import Tuner
from torch import nn

from tests.support.cases_breadth_callbacks import LearningRateFound
from tests.support.cases_breadth_hugging_face import LoRA
from tests.support.cases_breadth_layers import LazyLayers, SparseAdamBesideOthers, SparseEmbeddingsWithAdagrad
from tests.support.ranks import RankError, run_ranks
from tests.support.training import STAGES, Case, assert_same, fit, make_strategy, make_trainer, weights_of


def trainer_for(stage, **settings):
    return make_trainer(make_strategy(stage) if dist.is_initialized() else "auto", **settings)


def assert_stages_match_one_process(run, stages=STAGES):
    (expected,) = run_ranks(None, run, None)
    for ranks in zip(*run_ranks(2, lambda: [run(stage) for stage in stages]), strict=True):
        assert_same(ranks, expected)


class Evaluated(Case):
    batches = 2
    val_dataloader = test_dataloader = predict_dataloader = Case.train_dataloader

    def validation_step(self, batch):
        self.seen.append(self.loss(batch, 0).clone())

    test_step = validation_step

    def predict_step(self, batch):
        return self(self.data(batch, 0)[0])

    def on_fit_end(self):
        self.seen.append(self.predict_step(0).detach())


class Writer(BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, *_):
        module.seen.append(prediction)


@pytest.mark.parametrize("inference_mode", [False, True])
def test_runs_in_any_order_with_weights_loaded_and_used_in_between(inference_mode, monkeypatch):
    def run(stage):
        model, trainer = Evaluated(2), trainer_for(stage, callbacks=[Writer()])
        for name in ("predict", "fit", "test", "validate", "fit", "predict"):
            trainer.fit_loop.max_epochs = trainer.current_epoch + 1
            getattr(trainer, name)(model, **{"verbose": False} if name in ("test", "validate") else {})
            model.seen.append(model.predict_step(1).detach())
            model.load_state_dict({key: 0.9 * value for key, value in weights_of(model).items()})
        return {"weights": weights_of(model), "seen": model.seen}

    if inference_mode:  # Lightning uses it on NCCL, but not on Gloo
        monkeypatch.setattr("lightning.pytorch.loops.utilities._distributed_is_initialized", lambda: False)
    assert_stages_match_one_process(run)


@pytest.mark.parametrize("case", [LoRA, LazyLayers, SparseAdamBesideOthers], ids=lambda case: case.__name__)
def test_saved_and_resumed(case):
    def run(stage):
        first = trainer_for(stage, limit_train_batches=2, limit_val_batches=0)  # one layer is still lazy
        first.fit(case(2))
        first.save_checkpoint("saved.ckpt")
        model = case(2)
        for param in model.parameters():  # frozen ones must come back too
            if not nn.parameter.is_lazy(param):
                param.data.zero_()
        trainer_for(stage, max_epochs=2, limit_val_batches=0).fit(
            model, ckpt_path="saved.ckpt", weights_only=False
        )
        return {"weights": weights_of(model)}

    assert_stages_match_one_process(run, stages=(0, 3))


def test_the_tuner_finds_the_same_rate_and_leaves_the_weights_alone():
    def run(stage):
        model, trainer = LearningRateFound(2), trainer_for(stage, limit_train_batches=13)
        Tuner(trainer).lr_find(model, min_lr=1e-4, max_lr=0.05, num_training=13, early_stop_threshold=None)
        assert model.lr != LearningRateFound.lr
        torch.testing.assert_close(weights_of(model), weights_of(Case()), rtol=0, atol=0)
        trainer.fit(model)
        return {"weights": weights_of(model), "seen": model.seen}

    assert_stages_match_one_process(run, stages=(0, 3))


def test_sparse_gradients_are_clipped_like_dense_ones_and_only_their_rows_travel():
    class Large(SparseEmbeddingsWithAdagrad):
        def build(self):
            super().build()
            self.table = nn.Embedding(20_000, 12, **self.settings)

        def on_before_optimizer_step(self, optimizer):
            if self.trainer.world_size > 1:
                assert self.trainer.strategy.traffic.bytes_sent < self.table.weight.nbytes / 4

    class Dense(Large):  # torch cannot take the norm of a sparse gradient
        settings = {}  # noqa: RUF012

    def run(stage):
        return fit(Dense if stage is None else Large, 2, stage, trainer={"gradient_clip_val": 0.1})

    assert_stages_match_one_process(run, stages=(0, 2))


def test_a_lazy_layer_that_gets_another_shape_on_each_rank_is_named():
    class Uneven(Case):
        def build(self):
            self.head = nn.LazyLinear(3)

        def features(self, x, batch=0, rank=0):
            return x[:, rank:]

    with pytest.raises(RankError, match=r"lazy Linear got a tensor of shape \[3, 11\] here, but \[3, 12\]"):
        run_ranks(2, fit, Uneven, 2, 0)
