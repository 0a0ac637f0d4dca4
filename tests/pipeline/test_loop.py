"""Logs, hooks, evaluation and checkpoints under a pipeline."""

from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

from lightning_dp.cli.scale.rank import divide_batch
from lightning_dp.engine.interop.absent import CannotSplitError, is_absent
from tests.pipeline.support import VOCABULARY, Block, Tied, Tokens, fit, pipeline
from tests.support.ranks import run_ranks
from tests.support.training import make_strategy, make_trainer, weights_of


class Recorder(pl.loggers.Logger):
    name, version = "recorder", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append(metrics)

    def log_hyperparams(self, *_):
        pass


class Logging(Tied):
    def build(self):
        super().build()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=VOCABULARY)
        self.losses, self.started, self.ended = [], 0, 0

    def training_step(self, batch):
        self.started += 1
        loss = super().training_step(batch)
        self.log("loss", loss, on_epoch=True, prog_bar=True, batch_size=batch + 1)
        self.log_dict({"count": 1.0}, on_step=False, on_epoch=True, sync_dist=True, reduce_fx="sum")
        self.ended += 1
        return {"loss": loss, "batch": batch}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append((outputs, batch, self.global_step, self.trainer.callback_metrics["loss_step"]))
        self.seen.append((self.trainer.fit_loop._should_accumulate(), self.trainer.is_last_batch))

    def on_before_optimizer_step(self, optimizer):
        gradients = [param.grad for param in self.parameters()]
        if self.trainer.world_size == 1:
            self.seen.append(nn.utils.get_total_norm(gradients))
        else:
            self.seen.append(self.trainer.strategy.gradient_norm())

    def val_dataloader(self):
        return DataLoader(range(20, 23), batch_size=None)

    test_dataloader = predict_dataloader = val_dataloader

    def validation_step(self, batch):
        tokens = self.tokens(batch, 0)
        logits = self(tokens)
        self.accuracy.update(logits.flatten(0, 1), tokens.flatten())
        self.log("accuracy", self.accuracy)
        self.log("size", logits.square().mean(), batch_size=2)
        self.losses.append(logits.mean())

    test_step = validation_step

    def on_validation_epoch_end(self):
        self.seen.append(torch.stack(self.losses).mean())
        self.losses.clear()

    def predict_step(self, batch):
        return self(self.tokens(batch, 0))

    def on_train_end(self):
        self.seen += [self.started, self.ended, self(self.tokens(30, 0)).detach()]


@pytest.mark.parametrize(("schedule", "stays_split"), [("1f1b", False), ("interleaved", True)])
def test_every_rank_sees_what_one_process_does(schedule, stays_split, tmp_path):
    def run(is_pipeline):
        model, logger = Logging(), Recorder()
        best = pl.callbacks.ModelCheckpoint(tmp_path / str(is_pipeline), monitor="size")
        settings = {
            "logger": logger,
            "log_every_n_steps": 1,
            "callbacks": [best],
            "enable_checkpointing": True,
        }
        strategy = pipeline(schedule=schedule, unshard_after_run=not stays_split) if is_pipeline else "auto"
        trainer = make_trainer(
            strategy, max_epochs=2, enable_progress_bar=True, **settings, **model.trainer_settings()
        )
        trainer.fit(model)
        tested, predicted = trainer.test(model, ckpt_path="best", verbose=False), trainer.predict(model)
        assert any(map(is_absent, model.parameters())) == (is_pipeline and stays_split)
        if is_pipeline:
            with trainer.strategy.full_parameters():
                weights = weights_of(model)
        else:
            weights = weights_of(model)
        return [model.seen, tested, predicted, best.best_model_score, weights], logger.rows

    ((expected, rows),) = run_ranks(None, run, False)
    results = run_ranks(2, run, True)
    for seen, _ in results:
        torch.testing.assert_close(seen, expected, rtol=0, atol=1e-5)
    torch.testing.assert_close(results[0][1], rows, rtol=0, atol=1e-5)


@pytest.mark.parametrize("replicas", [1, 2])
def test_checkpoints_move_between_strategies_and_splits(replicas, tmp_path):
    class WithBuffers(Tied):
        def build(self):
            super().build()
            for number, block in enumerate(self.blocks):
                block.register_buffer("number", torch.tensor([number]))

        def own_replicas(self):
            return [0]  # so that any number of data-parallel ranks gives the same step

    def one_more_epoch(strategy, epoch):
        model = WithBuffers()
        trainer = make_trainer(strategy, max_epochs=epoch + 1, **model.trainer_settings())
        trainer.fit(model, ckpt_path=tmp_path / f"{epoch - 1}.ckpt" if epoch else None)
        trainer.save_checkpoint(tmp_path / f"{epoch}.ckpt")
        return weights_of(model)

    def relay():
        strategies = [
            make_strategy(2),
            pipeline(state_dict_type="sharded", unshard_after_run=False),
            pipeline(schedule="interleaved", state_dict_type="sharded"),
            make_strategy("fsdp2", state_dict_type="sharded"),
            pipeline(split_points=["blocks.1"]),
            pipeline(split_points=["blocks.3"], unshard_after_run=False, async_save=True),
        ]
        for epoch, strategy in enumerate(strategies):
            one_more_epoch(strategy, epoch)

    run_ranks(2 * replicas, relay, deadline=200)
    (resumed,) = run_ranks(None, one_more_epoch, "auto", 6)
    (expected,) = run_ranks(None, fit, WithBuffers, trainer={"max_epochs": 7})
    torch.testing.assert_close(
        {k: w.float() for k, w in resumed.items()}, expected["weights"], rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_rank_has_only_its_own_stage(device):
    class Built(Tokens):
        def build(self):
            pass

        def configure_model(self):
            with torch.device(device):
                super().build()
                self.blocks.extend(Block() for _ in range(4))

        def on_train_end(self):
            own = {name for name, param in self.named_parameters() if not is_absent(param)}
            state = self.trainer.optimizers[0].state
            assert own == {name for name, param in self.named_parameters() if state.get(param)}
            self.seen = sorted({name.rsplit(".", 2)[0] for name in own})
            assert self.trainer.strategy.pipeline_parallel_rank == self.global_rank
            foreign = self.head.weight if self.global_rank == 0 else self.embed.weight
            with pytest.raises(CannotSplitError, match="full_parameters"):
                foreign.norm().item()

    first, last = (result["seen"] for result in run_ranks(2, fit, Built, 1, {}))
    assert first == [*(f"blocks.{n}" for n in range(4)), "embed"]
    assert last == [*(f"blocks.{n}" for n in range(4, 8)), "head"]


def test_noise_is_the_same_on_all_stages_and_differs_between_batches():
    class Noisy(Tokens):
        def forward(self, tokens):
            noise = torch.randn(())
            x = nn.Sequential(*self.blocks)(nn.functional.dropout(self.embed(tokens), 0.5) * 0 + noise)
            self.seen.append(noise)
            return self.head(x)

        def on_fit_start(self):
            self.entered = {}
            self.blocks[0].register_forward_pre_hook(self.note)

        def note(self, _, inputs):
            if not is_absent(inputs[0]):
                self.entered[len(self.entered)] = inputs[0].detach().mean()

    def run():
        model = Noisy()
        torch.manual_seed(torch.distributed.get_rank())
        make_trainer(pipeline(), **model.trainer_settings()).fit(model)
        return list(model.entered.values()), model.seen

    (on_first_stage, on_last_stage), _ = run_ranks(2, run)
    torch.testing.assert_close(on_first_stage, on_last_stage)
    assert len(set(map(float, on_last_stage))) == Noisy.batches


def test_stages_read_the_same_random_batches_with_workers_and_after_another_strategy(tmp_path):
    class Random(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, _):
            return torch.randint(VOCABULARY, (2, 4))

    class Reading(Tokens):
        def training_step(self, batch):
            return self.loss(batch)

        def on_train_batch_start(self, batch, batch_idx):
            self.seen.append(batch)

    def run():
        pl.seed_everything(torch.distributed.get_rank(), workers=True)
        for epoch, strategy in enumerate([make_strategy(0), pipeline()]):
            model, trainer = Reading(), make_trainer(strategy, max_epochs=epoch + 1)
            torch.manual_seed(torch.distributed.get_rank())
            loader = DataLoader(Random(), batch_size=None, num_workers=epoch)
            trainer.fit(model, loader, ckpt_path=tmp_path / "0.ckpt" if epoch else None)
            trainer.save_checkpoint(tmp_path / f"{epoch}.ckpt")
        return model.seen

    first, last = run_ranks(2, run)
    assert len(first) == 4
    torch.testing.assert_close(first, last)


@pytest.mark.parametrize(
    ("strategy", "size"),
    [
        ("ldp_pipeline", 4),
        ({"class_path": "lightning_dp.PipelineStrategy", "init_args": {"tensor_parallel_size": 2}}, 8),
        ({"class_path": "lightning_dp.PipelineStrategy", "init_args": {"pipeline_parallel_size": 8}}, 16),
    ],
)
def test_strong_scaling_divides_the_batch_among_pipelines(strategy, size):
    config = {"data.batch_size": 16}
    divide_batch(config, SimpleNamespace(ranks=8, strategy=strategy, batch_option=None, global_batch=None))
    assert config == {"data.batch_size": size}


def test_a_reference_from_before_does_not_keep_another_stages_weight():
    def run():
        model = Tokens()
        earlier = [model.embed.weight, model.head.weight]
        make_trainer(pipeline(unshard_after_run=False), max_steps=1).fit(model)
        return [param.numel() > 0 for param in earlier]

    assert run_ranks(2, run) == [[True, False], [False, True]]
