import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from tests.support.ranks import RankError, run_ranks
from tests.support.training import (
    STAGES,
    WIDTH,
    Case,
    assert_same,
    fit,
    make_strategy,
    make_trainer,
    one_process,
    weights_of,
)
from tests.test_optimizers import NormalisedSGD


class Saved(Case):
    batches = 4

    def build(self):
        self.spare = nn.Linear(WIDTH, 2)  # never gets optimizer state
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.transposed = nn.Parameter(torch.randn(3, 90).t())
        self.blocks[0][0].requires_grad_(False)

    def forward(self, *args):
        return super().forward(*args) * self.scale + self.transposed.square().mean(0)

    def loss(self, batch, rank):
        # The same six batches, however many ranks share them.
        shares = range(rank, 6, self.world_size)
        return sum(Case.loss(self, batch, share) for share in shares) / len(shares)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5), "interval": "step"}
        ]


class SavedWholeTensors(Saved):
    def optimizer(self, params):
        return NormalisedSGD([param for param in params if param.ndim])


def save_after_one_epoch(case, folder, world_size, stage, **trainer):
    trainer |= {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(folder, "saved")]}
    run_ranks(None if stage is None else world_size, fit, case, world_size, stage, trainer=trainer)
    return folder / "saved.ckpt"


@pytest.mark.parametrize("case", [Saved, SavedWholeTensors])
@pytest.mark.parametrize("stage", STAGES)
def test_the_file_is_what_stock_lightning_writes(tmp_path, stage, case):
    ours = torch.load(save_after_one_epoch(case, tmp_path / "ours", 3, stage), weights_only=True)
    stock = torch.load(save_after_one_epoch(case, tmp_path / "stock", 3, None), weights_only=True)
    assert ours.keys() - stock.keys() == {"lightning_dp"}
    for key in ("state_dict", "optimizer_states"):
        torch.testing.assert_close(ours[key], stock[key], rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(
        weights_of(case.load_from_checkpoint(tmp_path / "ours/saved.ckpt")), dict(ours["state_dict"])
    )


@pytest.mark.parametrize("saver", [(None, 1), (0, 2), (1, 3), (2, 2)], ids=str)
def test_resume_under_any_strategy_and_world_size(tmp_path, saver):
    path = save_after_one_epoch(Saved, tmp_path, saver[1], saver[0])
    expected = one_process(Saved, 1, trainer={"max_epochs": 2})
    for stage, world_size in [(None, None), (0, 3), (1, 2), (2, 3), (2, 1)]:
        resumed = run_ranks(world_size, fit, Saved, world_size or 1, stage, None, {"max_epochs": 2}, path)
        assert_same(resumed, expected)


@pytest.mark.parametrize(
    ("case", "precision"), [(Saved, "32-true"), (Saved, "bf16-true"), (SavedWholeTensors, "bf16-true")]
)
@pytest.mark.parametrize("stage", STAGES)
def test_a_resume_is_bit_exact(tmp_path, stage, case, precision):
    trainer = {"precision": precision, "gradient_clip_val": 0.5}
    path = save_after_one_epoch(case, tmp_path, 3, stage, **trainer)
    trainer["max_epochs"] = 3
    expected = run_ranks(3, fit, case, 3, stage, trainer=trainer)[0]
    assert_same(run_ranks(3, fit, case, 3, stage, None, trainer, path), expected, tolerance=0)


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
        assert all(
            type(p) is nn.Parameter and p.untyped_storage().nbytes() == p.nbytes for p in model.parameters()
        )
        trainer.save_checkpoint("after.ckpt")
        seen.append(torch.load("after.ckpt")["optimizer_states"])
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model)
        make_trainer("auto" if stage is None else make_strategy(2 - stage)).fit(model)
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


def test_a_checkpoint_that_does_not_fit_is_named(tmp_path):
    path = save_after_one_epoch(Saved, tmp_path, 2, 2)
    checkpoint = torch.load(path)
    checkpoint["optimizer_states"][0]["state"][1]["exp_avg"] = torch.zeros(7, 7)
    torch.save(checkpoint, path)
    with pytest.raises(RankError, match=r"'exp_avg' of 'transposed' has shape \[7, 7\]"):
        run_ranks(2, fit, Saved, 2, 2, None, {"max_epochs": 2}, path)
    checkpoint["lightning_dp"]["format_version"] = 99
    torch.save(checkpoint, path)
    with pytest.raises(RankError, match="format version 99"):
        run_ranks(2, fit, Saved, 2, 2, None, {"max_epochs": 2}, path)
