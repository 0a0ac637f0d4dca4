"""Compression under DDP and ZeRO."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_dp import OneBitAdam, ZeROStrategy
from lightning_dp.checkpoint.opening import open_checkpoint
from lightning_dp.compression import Int4, Int8, PowerSGD, TopK
from tests.comm.test_codecs import Rounding
from tests.support.codec_rules import PowerSGDRule
from tests.support.ranks import RankError, run_ranks
from tests.support.training import (
    Case,
    assert_same,
    fit,
    make_strategy,
    make_trainer,
    one_process,
    weights_of,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps a residual")


class Descending(Case):
    def optimizer(self, params):
        return torch.optim.SGD(params, lr=0.05)


def run(case, stage, strategy, save=None, resume=None, **trainer):
    """Fit on this rank, and return the Trainer. `save` is a folder for each epoch's checkpoint."""
    if save:
        checkpoint = ModelCheckpoint(save, "{epoch}", save_top_k=-1, auto_insert_metric_name=False)
        trainer |= {"enable_checkpointing": True, "callbacks": [checkpoint]}
    trainer = make_trainer(make_strategy(stage, **strategy), **case.trainer_settings(), **trainer)
    trainer.fit(case(dist.get_world_size()), ckpt_path=resume, weights_only=True)
    return trainer


def final_weights(*args, **kwargs):
    return weights_of(run(*args, **kwargs).lightning_module)


def distance(one, other):
    return torch.cat([(one[name] - other[name]).flatten().float() for name in one]).norm()


@pytest.mark.parametrize(
    ("stage", "settings", "limits"),
    [
        (0, {}, {"bf16": 0.005, "fp16": 0.001, "fp8": 0.05, "int8": 0.02, "int4": 0.1, Rounding(): 0.3}),
        (1, {"overlap": False}, {"fp8": 0.05, "int4": 0.1}),
        (2, {"offload_optimizer": "cpu"}, {"int8": 0.02}),
        (3, {"transport": "p2p"}, {"fp8": 0.05, "int4": 0.2}),
    ],
)
def test_codecs_train_nearly_like_one_process(stage, settings, limits):
    trainer = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    expected = one_process(Descending, 2, trainer=trainer)["weights"]
    travelled = distance(expected, weights_of(Descending(2)))

    def train():
        return [final_weights(Descending, stage, {"compression": c, **settings}, **trainer) for c in limits]

    for ours, theirs, limit in zip(*run_ranks(2, train), limits.values(), strict=True):
        assert distance(ours, theirs) == 0
        assert 0 < distance(ours, expected) < limit * travelled


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_powersgd_matches_its_rule_in_one_process(stage):
    model, rule = Descending(2), PowerSGDRule(2)
    for batch in range(model.batches):
        gradients = [torch.autograd.grad(model.loss(batch, rank), model.parameters()) for rank in range(2)]
        for (name, param), *by_rank in zip(model.named_parameters(), *gradients, strict=True):
            param.data -= 0.05 * rule(name, by_rank)
    assert len(rule.qs) == 6
    results = run_ranks(2, fit, Descending, 2, stage, {"compression": PowerSGD(2)})
    assert_same(results, {"weights": weights_of(model), "seen": []})


class Linear(Case):
    """The gradients do not depend on the weights, so weights and residuals add up to exact training."""

    batches = 4

    def build(self):
        self.filters = nn.Parameter(torch.ones(20, 3, 2, 4).to(memory_format=torch.channels_last))
        self.head.requires_grad_(False)

    def loss(self, batch, rank):
        generator = torch.manual_seed(1000 * self.current_epoch + batch)
        terms = {
            name: (p * torch.randn(p.shape, generator=generator).to(p)).sum()
            for name, p in self.named_parameters()
        }
        # Nobody uses the first block in odd batches. The mean over the ranks is the same at any world size.
        used = [term for name, term in terms.items() if batch % 2 == 0 or not name.startswith("blocks.0")]
        return sum(used) * (1 + rank - (self.world_size - 1) / 2)

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=1.0)


class Thawing(Linear):
    def on_train_batch_start(self, batch, index):
        if batch == 2:
            self.head.requires_grad_(True)
            self.trainer.optimizers[0].add_param_group({"params": list(self.head.parameters())})


class Scaled(Linear):
    @classmethod
    def trainer_settings(cls):
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=1)
        return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]}


def settled(path):
    """A checkpoint's weights, as they will be when its residuals have been sent."""
    checkpoint = open_checkpoint(str(path), weights_only=True)
    saved, weights = checkpoint["lightning_dp"]["compression"], dict(checkpoint["state_dict"])
    for name, state in saved["parameters"].items():
        owed = state["residual"].mean(0) / saved["loss_scale"]
        weights[name] = weights[name] - (owed.permute(0, 3, 1, 2) if name == "filters" else owed)
    assert distance(weights, checkpoint["state_dict"]) > 0.1
    return {name: weight.clone() for name, weight in weights.items()}


@pytest.mark.parametrize(
    ("case", "stage", "codec"),
    [
        (Thawing, 0, "topk"),
        (Thawing, 1, PowerSGD(2)),
        (Thawing, 3, Int4(error_feedback=True)),
        (Scaled, 0, PowerSGD(2)),
        (Scaled, 2, "topk"),
    ],
)
def test_nothing_is_lost_to_new_layouts_unused_layers_or_loss_scales(case, stage, codec, tmp_path):
    def train():
        run(case, stage, {"compression": codec}).save_checkpoint(tmp_path / "last.ckpt")

    run_ranks(2, train)
    expected = one_process(case, 2)["weights"]
    torch.testing.assert_close(settled(tmp_path / "last.ckpt"), expected, rtol=0, atol=1e-4)


class OneBit(Case):
    def optimizer(self, params):
        return OneBitAdam(params, lr=0.01, warmup_steps=3)


@pytest.mark.parametrize(
    ("case", "stage", "settings"),
    [
        (Case, 0, {"compression": PowerSGD(2)}),
        (Case, 0, {"compression": PowerSGD(2, values="int8")}),
        (Case, 0, {"compression": TopK(0.25, structured=True, decay=0.6)}),
        (Case, 1, {"compression": "topk", "state_dict_type": "sharded"}),
        (Case, 3, {"compression": Int4(error_feedback=True), "weight_compression": "int8"}),
        (Scaled, 0, {"compression": "int4", "state_dict_type": "sharded"}),
        (OneBit, 0, {"state_dict_type": "sharded"}),
    ],
)
def test_a_resume_is_bit_exact(case, stage, settings, tmp_path):
    def train():
        straight = final_weights(case, stage, settings, save=tmp_path, max_epochs=2)
        assert (
            distance(straight, final_weights(case, stage, settings, resume=tmp_path / "0.ckpt", max_epochs=2))
            == 0
        )

    run_ranks(2, train)


def test_residuals_are_still_sent_at_another_world_size_and_stage(tmp_path):
    legs = [(3, 0, PowerSGD(2), "full"), (2, 1, "topk", "sharded"), (3, 0, "int4", "full")]
    for epoch, (world_size, stage, codec, kind) in enumerate(legs):
        resume = tmp_path / f"{epoch - 1}.ckpt" if epoch else None
        settings = {"compression": codec, "state_dict_type": kind}
        run_ranks(world_size, final_weights, Linear, stage, settings, tmp_path, resume, max_epochs=epoch + 1)
    expected = one_process(Linear, 1, trainer={"max_epochs": 3})["weights"]
    torch.testing.assert_close(settled(tmp_path / "2.ckpt"), expected, rtol=0, atol=1e-4)
    resumed = {"trainer": {"max_epochs": 4}, "ckpt_path": tmp_path / "2.ckpt"}
    assert_same(run_ranks(2, fit, Linear, 2, 3, **resumed), one_process(Linear, 2, **resumed))


class Overflowing(Descending):
    @classmethod
    def trainer_settings(cls):
        scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=2)
        return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]}

    def loss(self, batch, rank):
        if (batch, rank) != (2, 1):
            return super().loss(batch, rank)
        return super().loss(batch, rank) * 1e6 + self.blocks[1][0].weight[0, 0] * 1e38  # one value overflows

    def on_train_batch_end(self, *_):
        self.seen.append(self.trainer.precision_plugin.scaler.get_scale())


@pytest.mark.parametrize(("stage", "codec"), [(0, PowerSGD(2)), (1, "int4"), (2, Rounding())])
def test_the_step_that_overflows_on_one_rank_is_skipped_and_leaves_no_trace(stage, codec):
    for result in run_ranks(2, fit, Overflowing, 2, stage, {"compression": codec}):
        assert result["seen"] == [256, 512, 256, 256, 512, 512]
        assert all(weight.abs().max() < 1 for weight in result["weights"].values())


class Wide(Case):
    """Its steps are far below int8's resolution, and it reads its weights in many ways."""

    def build(self):
        self.blocks = nn.ModuleList(nn.Linear(256, 256) for _ in range(3))
        self.start = [layer.weight.detach().clone() for layer in self.blocks]
        self.rounded = []
        self.blocks[1].register_forward_pre_hook(lambda layer, _: self.rounded.append(self.error(1)))

    def error(self, number):
        expected = self.start[number] - 1e-5 * self.global_step
        return (self.blocks[number].weight - expected).abs().max().item()

    def loss(self, batch, rank):
        loss = sum(layer(torch.ones(256)).sum() for layer in self.blocks)
        self.seen.append(self.error(2))  # from outside its module, while it is still there
        return loss

    def validation_step(self, batch):
        self.blocks[1](torch.ones(256))
        self.seen.append(self.rounded.pop())

    def val_dataloader(self):
        return [0]

    def on_before_backward(self, loss):
        self.seen.append(self.error(0))

    def optimizer(self, params):
        return torch.optim.SGD(params, lr=1e-5)


def test_only_training_sees_rounded_weights():
    def train():
        trainer = run(Wide, 3, {"weight_compression": "int8"})
        model = trainer.lightning_module
        return model.seen + [model.error(number) for number in range(3)], model.rounded

    for exact, rounded in run_ranks(2, train):
        assert max(exact) < 1e-7
        assert all(1e-4 < error < 2.5e-4 for error in rounded)  # half a step is 1/16 / 254
        assert len(rounded) == Wide.batches


@pytest.mark.quick
def test_stage_3_sends_a_quarter_with_both_codecs():
    class Plain(Case):
        def build(self):
            self.blocks = nn.ModuleList(
                nn.Sequential(nn.Linear(12, 512, bias=False), nn.Linear(512, 12, bias=False))
                for _ in range(3)
            )

    def train():
        both = {"compression": "fp8", "weight_compression": "int8"}
        sharded = {"unshard_after_run": False}  # or an exact gather would follow the run
        return [run(Plain, 3, sharded | settings).strategy.traffic.bytes_sent for settings in ({}, both)]

    for plain, compressed in run_ranks(2, train):
        assert plain / compressed > 3.5


def test_a_residual_is_kept_at_stages_2_and_3_only_if_it_is_needed_or_asked_for():
    assert [ZeROStrategy(stage, compression="int4")._config.codec.error_feedback for stage in (1, 2, 3)] == [
        None,
        False,
        False,
    ]
    for codec in ("topk", Int8(error_feedback=True)):
        with pytest.warns(UserWarning, match="four bytes a parameter"):
            assert ZeROStrategy(2, compression=codec)._config.codec.error_feedback


def test_ranks_with_different_codecs_are_told_so():
    def train():
        run(Case, 0, {"compression": PowerSGD(1 + dist.get_rank())})

    with pytest.raises(RankError, match=r"compression.*rank=1.*rank=2"):
        run_ranks(2, train)


def test_halving_16_bit_gradients_is_refused():
    with pytest.raises(RankError, match=r"BF16.*cannot make gradients of torch.bfloat16 smaller.*'fp8'"):
        run_ranks(1, fit, Case, 1, 0, {"compression": "bf16"}, {"precision": "bf16-true"})


@pytest.mark.parametrize("stage", [0, 3])
def test_bf16_true_trains_with_8_bits(stage):
    trainer = {"precision": "bf16-true"}
    settings = {"compression": "int8", **({"weight_compression": "int8"} if stage else {})}
    results = run_ranks(2, fit, Case, 2, stage, settings, trainer)
    assert_same(results, one_process(Case, 2, trainer=trainer), tolerance=0.02)


def test_fsdp2_points_to_the_strategy_that_has_codecs():
    with pytest.raises(ValueError, match=r"ZeROStrategy\(stage=3, compression"):
        make_strategy("fsdp2", compression="fp8")
