"""Checkpoints with hooks, callbacks, frozen weights, and from Lightning's own sharding."""

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

from lightning_dp.checkpoint.format import CheckpointError
from lightning_dp.checkpoint.opening import open_checkpoint
from tests.checkpoint.test_checkpoints import FORMATS, Saved, assert_close, final_weights, train
from tests.support.ranks import run_ranks
from tests.support.training import (
    STAGES,
    Case,
    assert_same,
    fit,
    make_strategy,
    make_trainer,
    one_process,
    weights_of,
)


@pytest.mark.parametrize("kind", FORMATS)
def test_state_that_is_not_a_dense_tensor_is_saved_as_it_is(tmp_path, kind):
    class Odd(Saved):
        def get_extra_state(self):
            return {"mask": torch.eye(3).to_sparse(), "tag": b"bytes"}

        def set_extra_state(self, state):
            self.seen = [state["mask"].to_dense().sum().item(), state["tag"]]

    def check():
        train(Odd, "zero1", {"state_dict_type": kind}, save=tmp_path / "odd.ckpt")
        assert train(Odd, "ddp", resume=tmp_path / "odd.ckpt").lightning_module.seen == [3, b"bytes"]

    run_ranks(2, check)


class Adapted(Saved):
    """Only the head and a scalar train, and one block for the first two batches."""

    def build(self):
        super().build()
        self.requires_grad_(False)
        self.head.requires_grad_(True)
        self.scale = nn.Parameter(torch.tensor(1.0))

    def on_train_batch_start(self, batch, index):
        self.blocks[1][0].requires_grad_(self.global_step < 2)


class OnAnotherBase(Adapted):
    def build(self):
        super().build()
        self.blocks[2][0].reset_parameters()


@pytest.mark.parametrize("kind", FORMATS)
def test_saving_only_what_was_trained(tmp_path, kind):
    def check():
        path, settings = tmp_path / "adapter.ckpt", {"state_dict_type": kind, "save_trainable_only": True}
        train(Adapted, "zero2", settings, save=path)
        saved = open_checkpoint(str(path), True)["state_dict"]
        assert set(saved) == {"scale", "head.weight", "head.bias", "blocks.1.0.weight", "blocks.1.0.bias"}
        expected = final_weights(Adapted, "ddp", max_epochs=2)
        for name in ("ddp", "zero3"):
            assert_close(final_weights(Adapted, name, resume=path, max_epochs=2), expected)
            with pytest.raises(CheckpointError, match=r"frozen 'blocks.2.0.weight', which had other values"):
                train(OnAnotherBase, name, resume=path, max_epochs=2)

    run_ranks(2, check)


@pytest.mark.parametrize("kind", FORMATS)
def test_hooks_edit_checkpoints_on_the_way_out_and_in(tmp_path, kind):
    class Editing(Saved):
        strict_loading = False

        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["spare.weight"]
            checkpoint["state_dict"]["old_name"] = checkpoint["state_dict"].pop("head.weight")
            checkpoint["note"] = (1, torch.ones(2))

        def on_load_checkpoint(self, checkpoint):
            assert checkpoint["note"][0] == 1
            weights = checkpoint["state_dict"]
            weights["head.weight"] = weights.pop("old_name")
            weights["spare.bias"][1:].fill_(7)
            assert weights["head.bias"].isfinite().all()

    def check():
        train(Editing, "zero3", {"state_dict_type": kind}, save=tmp_path / "edited.ckpt")
        expected = final_weights(Saved, "ddp", max_epochs=2)
        expected["spare.bias"][1:] = 7
        assert_close(final_weights(Editing, "zero3", resume=tmp_path / "edited.ckpt", max_epochs=2), expected)

    run_ranks(2, check)


@pytest.mark.parametrize("kind", FORMATS)
def test_weight_averaging_resumes_from_the_weights_in_training(tmp_path, kind):
    def check():
        def run(**settings):
            return final_weights(
                Saved,
                "zero2",
                {"state_dict_type": kind},
                callbacks=[EMAWeightAveraging(decay=0.7)],
                **settings,
            )

        run(save=tmp_path / "averaged.ckpt")
        assert_close(run(resume=tmp_path / "averaged.ckpt", max_epochs=2), run(max_epochs=2), 0)

    run_ranks(2, check)


def test_lightnings_own_sharded_folder_loads(tmp_path):
    class Sharded(Case):
        def configure_model(self):
            for module in (*self.blocks, self.head):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def check():
        model = Sharded(2)
        trainer = make_trainer(ModelParallelStrategy(2, 1), max_epochs=1)
        trainer.fit(model)
        trainer.save_checkpoint(tmp_path / "stock.ckpt")
        expected = final_weights(Case, "ddp", max_epochs=2)
        assert_close(final_weights(Case, "zero2", resume=tmp_path / "stock.ckpt", max_epochs=2), expected)

    run_ranks(2, check)


class KeepsItsOptimizer(Saved):
    def configure_optimizers(self):
        if not hasattr(self, "kept"):
            self.kept = self.optimizer(self.parameters())
        return self.kept

    def validation_step(self, batch):
        self.log("loss", self.loss(batch, self.global_rank), sync_dist=True, batch_size=1)

    test_step = validation_step

    def predict_step(self, batch):
        return self(self.data(batch, 0)[0])

    val_dataloader = test_dataloader = predict_dataloader = Saved.train_dataloader


@pytest.mark.parametrize("stage", STAGES)
def test_the_model_and_its_optimizer_stay_usable_after_fit(stage):
    def everything(stage):
        model = KeepsItsOptimizer(2 if stage is not None else 1)
        trainer = make_trainer("auto" if stage is None else make_strategy(stage))
        seen = [trainer.validate(model, verbose=False)]
        trainer.fit(model)
        seen += [trainer.test(model, verbose=False), trainer.predict(model)]
        assert stage == 3 or all(
            type(p) is nn.Parameter and p.untyped_storage().nbytes() == p.nbytes for p in model.parameters()
        )
        trainer.save_checkpoint("after.ckpt")
        seen.append(torch.load("after.ckpt")["optimizer_states"])
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model)
        make_trainer("auto" if stage is None else make_strategy(3 - stage)).fit(model)
        model.zero_grad()
        Case.loss(model, 0, 0).backward()
        model.kept.step()
        return {"weights": weights_of(model), "seen": seen}

    assert_same(run_ranks(2, everything, stage), run_ranks(None, everything, None)[0])


def test_the_optimizers_own_state_dict_is_whole_even_if_one_rank_asks():
    class Rewinding(Saved):
        def on_train_batch_end(self, outputs, batch, index):
            optimizer = self.trainer.optimizers[0]
            if batch == 1:
                self.saved = torch.utils._pytree.tree_map_only(
                    torch.Tensor, torch.clone, optimizer.state_dict()
                )
            if batch == 2:
                if self.global_rank == 0:
                    assert optimizer.state_dict()["state"][1]["exp_avg"].shape == (90, 3)
                optimizer.load_state_dict(self.saved)

    assert_same(run_ranks(2, fit, Rewinding, 2, 2), one_process(Rewinding, 1))
