import pickle

import lightning.pytorch as pl
import pytest
import torch
from jsonargparse import ArgumentParser
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_dp import AsyncDPStrategy, DiLoCoStrategy, GradientNoiseScale, LRScaling, OneBitAdam
from tests.support.ranks import run_ranks
from tests.support.stock import TENSOR_PARALLEL, ShardsItself, any_strategy
from tests.support.training import WIDTH, Case, make_trainer


def estimate(model, strategy="auto", callback=None, ckpt_path=None, **settings):
    callback = callback or GradientNoiseScale(decay=0.9, batch_size=4)
    trainer = make_trainer(strategy, callbacks=[callback], **settings)
    trainer.fit(model, ckpt_path=ckpt_path)
    assert trainer.callback_metrics["gradient_noise_scale"] == pytest.approx(callback.noise_scale, rel=0.05)
    return callback.noise_scale


class Known(pl.LightningModule):
    """A sample's gradient is 1 + 10·noise in each of its elements, so the noise scale is 10² samples."""

    def __init__(self, batches, batch_size=16, last=0):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(400))
        self.batch_size, self.samples = batch_size, batches * batch_size + last

    def on_train_start(self):
        torch.manual_seed(self.global_rank)

    def train_dataloader(self):
        return DataLoader(range(self.samples), self.batch_size)

    def training_step(self, batch):
        return ((1 + 10 * torch.randn(len(batch), 400)) @ self.weight).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_a_known_noise_scale_is_found_within_a_tenth(capsys):
    found = [estimate(Known(200), callback=GradientNoiseScale(), accumulate_grad_batches=4)]
    assert f"about {found[0]:.4g} samples" in capsys.readouterr().out
    # Each step has one full batch and one short one.
    short = Known(1, batch_size=64, last=16)
    found.append(estimate(short, callback=GradientNoiseScale(), accumulate_grad_batches=2, max_epochs=60))

    def on_ranks():
        apart = {"accumulate_grad_batches": 2, "use_distributed_sampler": True}
        return [
            estimate(Known(60, 64), any_strategy(2), GradientNoiseScale()),
            estimate(Known(120, 128), AsyncDPStrategy(), GradientNoiseScale(), **apart),
        ]

    first, second = run_ranks(2, on_ranks, deadline=240)
    assert first[0] == second[0]
    assert found + first + second == pytest.approx([100] * 6, rel=0.1)


def test_no_noise_is_not_reported_as_a_batch_size(capsys):
    class Noiseless(Known):
        def training_step(self, batch):
            return self.weight.sum()

    assert estimate(Noiseless(8), callback=GradientNoiseScale(), accumulate_grad_batches=2) == 0
    assert "too small to measure" in capsys.readouterr().out


class Noisy(ShardsItself, Case):
    """With tied weights."""

    def build(self):
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, WIDTH)) for _ in range(2)
        )
        self.head = nn.Sequential(nn.Linear(WIDTH, 3), nn.Linear(3, 3), nn.Linear(3, 3))
        self.head[2].weight = self.head[1].weight

    def data(self, batch, rank):
        x, y = super().data(batch, rank)
        return x, y + 1

    def optimizer(self, params):
        return torch.optim.SGD(params, lr=0.02)


class Uneven(Noisy):
    """Rank 1 has no loss in one batch, and runs out of batches early."""

    def train_dataloader(self):
        return DataLoader(range(self.batches - self.global_rank), batch_size=None)

    def loss(self, batch, rank):
        return None if rank == 1 and batch in (1, 5) else super().loss(batch, rank)


def by_definition(case, accumulate, ranks=(0, 1), skip=0):
    """From gradients that are computed one at a time, in one process."""
    model, noise, signal = case(), 0, 0
    optimizer = model.configure_optimizers()
    for first in range(0, model.batches, accumulate):
        losses = [model.loss(first + batch, rank) for batch in range(accumulate) for rank in ranks]
        each = [torch.autograd.grad(x, list(model.parameters())) for x in losses if x is not None]
        flat = torch.stack([nn.utils.parameters_to_vector(gradients) for gradients in each])
        b, big = 4, 4 * len(flat)
        small_square, big_square = flat.square().sum(1).mean(), flat.mean(0).square().sum()
        if first >= skip:
            signal = 0.9 * signal + (big * big_square - b * small_square) / (big - b)
            noise = 0.9 * noise + (small_square - big_square) / (1 / b - 1 / big)
        for param, gradients in zip(model.parameters(), zip(*each, strict=True), strict=True):
            param.grad = sum(gradients) / len(losses)
        if getattr(case, "clips", False):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return pytest.approx(float(noise / signal), rel=1e-3)


@pytest.mark.quick
def test_every_strategy_gives_the_estimate_of_the_definition():
    names = ("ddp", "flat_fsdp", "model_parallel", 0, 1, 2, 3, "fsdp2")

    def runs():
        found = {name: estimate(Noisy(2), any_strategy(name), accumulate_grad_batches=2) for name in names}
        found["diloco"] = estimate(Noisy(2), DiLoCoStrategy(replica_size=2), accumulate_grad_batches=2)
        uneven = [estimate(Uneven(2), any_strategy(name), accumulate_grad_batches=3) for name in (1, "fsdp2")]
        return found, uneven, estimate(Noisy(2), DiLoCoStrategy(), accumulate_grad_batches=2)

    for rank, (found, uneven, own_replica) in enumerate(run_ranks(2, runs, deadline=240)):
        assert found == dict.fromkeys(found, by_definition(Noisy, 2))
        assert uneven == [by_definition(Uneven, 3)] * 2
        assert own_replica == by_definition(Noisy, 2, [rank])


def test_tensor_parallel_ranks_do_not_count():
    def runs():
        stock = any_strategy("model_parallel", tensor_parallel_size=2)
        return [
            estimate(Noisy(2), strategy) for strategy in (any_strategy("fsdp2", **TENSOR_PARALLEL), stock)
        ]

    assert run_ranks(4, runs, deadline=240) == [[by_definition(Noisy, 1)] * 2] * 4


class Clipped(Noisy):
    clips = True


class Manual(Clipped):
    automatic_optimization = False

    def training_step(self, batch):
        optimizer = self.optimizers()
        with optimizer.toggle_model(sync_grad=batch % 2 == 1):
            self.manual_backward(super().training_step(batch) / 2)
        if batch % 2:
            self.clip_gradients(optimizer, 0.1, "norm")
            optimizer.step()
            optimizer.zero_grad()


def test_clipping_and_loss_scaling_do_not_bias_it_and_it_sends_a_few_numbers():
    class Unrounded(MixedPrecision):
        def autocast_context_manager(self):
            return torch.autocast("cpu", enabled=False)

    def runs():
        found, sent = [], []
        for name in ("ddp", 2):
            scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_factor=8.0, growth_interval=1)
            settings = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}
            plugin = Unrounded("16-mixed", "cpu", scaler)
            found.append(estimate(Clipped(2), any_strategy(name), plugins=plugin, **settings))
        found.append(estimate(Manual(2), any_strategy(1)))
        for plugged in ([], [GradientNoiseScale(every_n_steps=2, batch_size=4)]):
            trainer = make_trainer(any_strategy(2), callbacks=plugged)
            trainer.fit(Noisy(2))
            sent.append(trainer.strategy.traffic.bytes_sent)
        return found, sent[1] - sent[0]

    for found, extra_bytes in run_ranks(2, runs, deadline=240):
        assert found == [by_definition(Clipped, 2)] * 3
        assert 0 < extra_bytes <= 3 * 32


def test_a_gradient_that_comes_in_parts_is_added_up_first():
    class Reentrant(Noisy):
        def features(self, x, *_):
            for layer in (*self.blocks, *self.blocks):
                recompute = self._trainer is not None
                x = x + (checkpoint(layer, x.requires_grad_(), use_reentrant=True) if recompute else layer(x))
            return x

    found = estimate(Reentrant(), accumulate_grad_batches=2)
    assert found == by_definition(Reentrant, 2, [0], skip=2)  # the first step shows which those are


def test_an_overflow_is_left_out_and_the_averages_are_saved(tmp_path):
    class Overflows(Noisy):
        def loss(self, batch, rank):
            return super().loss(batch, rank) * (torch.inf if batch == 3 else 1)

    def run(**settings):
        model, callback = Overflows(), pickle.loads(pickle.dumps(GradientNoiseScale(batch_size=4)))
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4.0))
        return estimate(
            model, callback=callback, accumulate_grad_batches=2, plugins=plugin, **settings
        ), model

    run()[1].trainer.save_checkpoint(tmp_path / "first.ckpt")
    assert run(max_epochs=2, ckpt_path=tmp_path / "first.ckpt")[0] == run(max_epochs=2)[0] > 0


class TwoOptimizers(Noisy):
    automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        if self._trainer is None:
            return super().configure_optimizers()
        return [self.optimizer(part.parameters()) for part in (self.blocks, self.head)]


def test_several_optimizers_count_if_they_step_together():
    class TakeTurns(TwoOptimizers):
        def training_step(self, batch):
            with (optimizer := self.optimizers()[batch % 2]).toggle_model():
                self.manual_backward(Noisy.training_step(self, batch))
                optimizer.step()
                optimizer.zero_grad()

    def runs():
        callback = GradientNoiseScale(batch_size=4)
        with pytest.warns(UserWarning, match="only some of the optimizers"):
            make_trainer(any_strategy(2), callbacks=[callback]).fit(TakeTurns(2))
        assert callback.noise_scale is None
        return [estimate(TwoOptimizers(2), any_strategy(name)) for name in ("ddp", 3, "fsdp2")]

    assert run_ranks(2, runs, deadline=240) == [[by_definition(Noisy, 1)] * 3] * 2


def test_a_step_that_cannot_be_estimated_is_left_out_and_the_run_goes_on():
    class Irregular(Noisy):
        """Its first step has one gradient, and its last two a second loss."""

        automatic_optimization, batches = False, 9

        def training_step(self, batch):
            for _ in range(1 + (batch > 5)):
                self.manual_backward(self.loss(batch, 0))
            if batch % 2 == 0:
                self.optimizers().step()
                self.zero_grad()

    class LosesItsSize(Known):
        def train_dataloader(self):
            return [torch.zeros(3)] * 4 if self.current_epoch else super().train_dataloader()

    with pytest.warns(UserWarning, match="leaves out"):
        expected = estimate(Irregular(), max_steps=3)
    with pytest.warns(UserWarning, match="leaves out") as caught:
        found = estimate(model := Irregular())
        settings = {"accumulate_grad_batches": 4, "reload_dataloaders_every_n_epochs": 1}
        two, one = (
            estimate(LosesItsSize(8), callback=GradientNoiseScale(), max_epochs=n, **settings) for n in (2, 1)
        )
    causes = [str(warning.message) for warning in caught if "leaves out" in str(warning.message)]
    assert len(causes) == 3 and "several backwards" in causes[1] and "batch_size=" in causes[2]
    assert model.global_step == 5 and found == expected and one == two


def refusal(model, strategy="auto", **settings):
    with pytest.raises(ValueError, match="GradientNoiseScale cannot") as error:
        estimate(model, strategy, **settings)
    return str(error.value)


def test_what_cannot_be_estimated_is_refused():
    class Momentum(Noisy):
        def optimizer(self, params):
            return OneBitAdam(params)

    assert "accumulate_grad_batches=2" in refusal(Noisy())
    assert "(batch_size=...)" in refusal(Noisy(), callback=GradientNoiseScale(), accumulate_grad_batches=2)

    def on_ranks():
        hooked = any_strategy("ddp", ddp_comm_hook=powerSGD_hook, ddp_comm_state=PowerSGDState(None))
        estimate(Momentum(2), any_strategy("ddp"))  # which does not compress
        return [
            "adds noise" in refusal(Noisy(2), any_strategy(0, compression="int4")),
            "OneBitAdam" in refusal(Momentum(2), any_strategy(0)),
            "replica_size=2" in refusal(Noisy(2), DiLoCoStrategy()),
            "ddp_comm_hook" in refusal(Noisy(2), hooked),
        ]

    assert run_ranks(2, on_ranks, deadline=240) == [[True] * 4] * 2
    for arguments in ({"decay": 1}, {"decay": "0.9"}, {"every_n_steps": 0}, {"batch_size": 0}):
        with pytest.raises(ValueError, match=next(iter(arguments))):
            GradientNoiseScale(**arguments)


def test_both_callbacks_come_from_yaml():
    parser = ArgumentParser()
    parser.add_argument("--callbacks", type=list[pl.Callback])
    config = parser.parse_string("""
        callbacks:
          - class_path: lightning_dp.GradientNoiseScale
            init_args: {decay: 0.9, batch_size: 4}
          - class_path: lightning_dp.LRScaling
            init_args: {base_batch_size: 8, rule: sqrt, warmup_steps: 2, global_batch_size: 8, batch_size: 4}
    """)
    noise, scaling = parser.instantiate(parser.parse_string(parser.dump(config))).callbacks
    make_trainer(callbacks=[noise, scaling]).fit(Noisy())
    assert isinstance(scaling, LRScaling) and noise.noise_scale == by_definition(Noisy, 2, [0])
