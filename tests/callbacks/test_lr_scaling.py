import copy
import pickle
import warnings

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import BatchSampler, DataLoader

from lightning_dp import AsyncDPStrategy, DiLoCoStrategy, LRScaling
from lightning_dp.loop.diloco import inner_state
from tests.support.ranks import run_ranks
from tests.support.stock import TENSOR_PARALLEL, ShardsItself, any_strategy
from tests.support.training import Case, make_trainer


class Probe(pl.LightningModule):
    """Each weight's gradient is 1, so its movement in a step is the rate that was really used."""

    def __init__(self, schedule=None, interval="step", lr=0.1, batch_size=8, batches=4):
        super().__init__()
        self.first, self.second = (nn.Linear(1, 1, bias=False, dtype=torch.float64) for _ in range(2))
        self.schedule, self.interval, self.lr = schedule, interval, lr
        self.batch_size, self.batches = batch_size, batches
        self.shown, self.used = [], []

    def train_dataloader(self):
        return DataLoader(torch.zeros(self.batch_size * self.batches), batch_size=self.batch_size)

    def training_step(self, batch):
        self.log("stuck", 1.0, batch_size=1)
        return self.first.weight.sum() + self.second.weight.sum()

    def on_train_batch_start(self, *_):
        self.before = self.first.weight.item()
        self.shown.append([float(g["lr"]) for o in self.trainer.optimizers for g in o.param_groups])

    def on_train_batch_end(self, *_):
        if not self.trainer.fit_loop._should_accumulate():
            self.used.append(self.before - self.first.weight.item())

    def configure_optimizers(self):
        groups = [{"params": [self.first.weight]}, {"params": [self.second.weight], "lr": 0.05}]
        optimizer = SGD(groups, lr=self.lr)
        if self.schedule is None:
            return optimizer
        config = {"scheduler": self.schedule(optimizer), "interval": self.interval}
        if isinstance(config["scheduler"], lr_scheduler.ReduceLROnPlateau):
            config["monitor"] = "stuck"
        return {"optimizer": optimizer, "lr_scheduler": config}


def fit(model, *plugged, ckpt_path=None, strategy="auto", **settings):
    make_trainer(strategy, callbacks=list(plugged), **settings).fit(model, ckpt_path=ckpt_path)
    return model


def ramp(factor, warmup, steps):
    return [1 + (factor - 1) * min(1, step / warmup) for step in range(steps)]


def times(rates, factors):
    return pytest.approx([rate * factor for rate, factor in zip(rates, factors, strict=True)], rel=1e-6)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("batch", "rule", "rate"),
    [
        (32, "linear", 1e-4),
        (256, "linear", 8e-4),
        (2048, "linear", 6.4e-3),
        (8192, "linear", 2.56e-2),
        (2048, "sqrt", 8e-4),
        (16, "linear", 5e-5),
    ],
)
def test_the_rate_table(batch, rule, rate, capsys):
    model = Probe(lr=1e-4, batch_size=batch // 4, batches=12)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "LRScaling|Your code")
        fit(model, LRScaling(32, rule, warmup_steps=2), accumulate_grad_batches=4)
    assert model.used == pytest.approx([1e-4, (1e-4 + rate) / 2, rate] if rate > 1e-4 else [rate] * 3)
    printed = capsys.readouterr().out
    assert f"global batch {batch} " in printed and f"0.0001 -> {rate:g}" in printed


def test_a_large_factor_with_no_warmup_warns_unless_the_schedule_has_one():
    with pytest.warns(UserWarning, match="by 1024 with no warm-up"):
        assert fit(Probe(lr=1e-4, batch_size=32768, batches=1), LRScaling(32)).used == pytest.approx([0.1024])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "LRScaling")
        fit(Probe(batch_size=8), LRScaling(1))
        fit(Probe(lambda o: lr_scheduler.LinearLR(o, 0.01), batch_size=64), LRScaling(1))


def sequential(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.CosineAnnealingLR(optimizer, 6, 0.01)]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


def hugging_face(optimizer):
    return pytest.importorskip("transformers.optimization").get_cosine_schedule_with_warmup(optimizer, 2, 12)


SCHEDULES = {
    "none": (None, "step"),
    "step": (lambda o: lr_scheduler.StepLR(o, 1, 0.5), "epoch"),
    "cosine": (lambda o: lr_scheduler.CosineAnnealingLR(o, 9, eta_min=0.02), "step"),
    "restarts": (lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3, eta_min=0.01), "step"),
    "one_cycle": (lambda o: lr_scheduler.OneCycleLR(o, 0.5, 13, cycle_momentum=False), "step"),
    "cyclic": (lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.2, 3, cycle_momentum=False), "step"),
    "lambda": (lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 5), "step"),
    "plateau": (lambda o: lr_scheduler.ReduceLROnPlateau(o, factor=0.5, patience=1, min_lr=0.02), "step"),
    "sequential": (sequential, "step"),
    "hugging_face": (hugging_face, "step"),
}


@pytest.mark.quick
@pytest.mark.filterwarnings("error:Your code")
@pytest.mark.parametrize("name", SCHEDULES)
def test_the_rate_is_the_schedules_times_the_factor_also_after_a_resume(name, tmp_path):
    def run(*plugged, **settings):
        return fit(Probe(*SCHEDULES[name]), *plugged, **settings)

    plain, factors = run(max_epochs=3), ramp(4, 6, 12)
    saving = callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    scaled = run(LRScaling(2, warmup_steps=6), saving, max_epochs=3, enable_checkpointing=True)
    assert scaled.used == times(plain.used, factors)
    assert [rates[1] for rates in scaled.shown] == times([rates[1] for rates in plain.shown], factors)
    path = tmp_path / "epoch=0.ckpt"  # in the middle of the warm-up
    torch.load(path, weights_only=True)
    assert run(LRScaling(2, warmup_steps=6), max_epochs=3, ckpt_path=path).used == pytest.approx(
        scaled.used[4:]
    )
    if name == "cosine":
        assert run(max_epochs=3, ckpt_path=path).used == pytest.approx(plain.used[4:])


def test_first_given_on_a_resume_it_warms_up_from_there(tmp_path):
    fit(Probe()).trainer.save_checkpoint(tmp_path / "plain.ckpt")
    model = fit(Probe(), LRScaling(2, warmup_steps=3), max_epochs=2, ckpt_path=tmp_path / "plain.ckpt")
    assert model.used == times([0.1] * 4, ramp(4, 3, 4))


@pytest.mark.parametrize("rate_type", [float, torch.tensor])
def test_a_second_fit_does_not_scale_again(rate_type):
    class KeepsItsOptimizer(Probe):
        def configure_optimizers(self):
            self.kept = vars(self).get("kept") or SGD(self.parameters(), lr=self.lr)
            return [self.kept], [lr_scheduler.LambdaLR(self.kept, lambda _: 1)]

    for model in (Probe(lr=rate_type(0.1)), KeepsItsOptimizer(lr=rate_type(0.1))):
        scaling = LRScaling(2, warmup_steps=6)
        trainer = fit(model, scaling).trainer
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model)
        fit(model, scaling)
        assert model.used == times([0.1] * 12, ramp(4, 6, 8) + ramp(4, 6, 4))
    assert fit(model, LRScaling(4)).used[-1] == pytest.approx(0.2)


def test_monitors_see_the_rate_in_force_in_any_order(tmp_path):
    class Asks(Probe):
        def on_train_batch_start(self, *_):
            super().on_train_batch_start()
            assert self.lr_schedulers().get_last_lr() == self.shown[-1]

    monitor = callbacks.LearningRateMonitor("step")
    schedule = callbacks.GradientAccumulationScheduler({1: 2})
    model = Asks(lambda o: lr_scheduler.ExponentialLR(o, 0.5))
    fit(model, monitor, LRScaling(4), schedule, max_epochs=2, logger=CSVLogger(tmp_path), log_every_n_steps=1)
    assert model.used == times([0.1 / 2**step for step in range(6)], [2] * 4 + [4] * 2)
    assert monitor.lrs["lr-SGD/pg1"] == [rates[0] for rates in model.shown]


def test_manual_optimizers_warm_up_by_their_own_steps():
    class Two(Probe):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers()[: 1 + batch_idx % 2]:
                optimizer.zero_grad()
                self.manual_backward(super().training_step(batch))
                optimizer.step()
            self.own_schedule.step()
            self.listed[0].step()

        def configure_optimizers(self):
            optimizers = [SGD(layer.parameters(), lr=0.1) for layer in (self.first, self.second)]
            self.own_schedule = lr_scheduler.ExponentialLR(optimizers[0], 0.25)
            self.listed = [lr_scheduler.ExponentialLR(optimizers[0], 2)]
            return optimizers

    model = fit(Two(batches=6), LRScaling(2, warmup_steps=3))
    assert model.used == times([0.1 / 2**step for step in range(6)], ramp(4, 3, 6))
    assert [rates[1] for rates in model.shown] == pytest.approx([0.1, 0.1, 0.2, 0.2, 0.3, 0.3])


@pytest.mark.parametrize("rate_type", [float, torch.tensor])
def test_new_groups_are_scaled_once(rate_type):
    class Grows(Probe):
        def configure_optimizers(self):
            return SGD(self.first.parameters(), lr=self.lr)

        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                self.optimizers().add_param_group({"params": [nn.Parameter(torch.ones(1))]})
                self.optimizers().add_param_group({"params": [nn.Parameter(torch.ones(1))], "lr": 0.03})

    class Thaws(callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.second)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 0:  # at a tenth of the first group's rate
                self.unfreeze_and_add_param_group(module.second, optimizer)

    model = fit(Grows(lr=rate_type(0.1)), LRScaling(2), Thaws(), max_epochs=2)
    assert model.shown[-1] == pytest.approx([0.4, 0.04, 0.4, 0.12])


@pytest.mark.filterwarnings("error:Your code")
def test_a_replica_that_joins_takes_a_peers_scaled_rates_for_what_they_are():
    class HandsOver(Probe):
        def on_train_batch_end(self, *_):
            super().on_train_batch_end()
            if self.global_step == 2 and captured:
                inner_state.restore_from_peer(self.trainer, captured[0], SGD.load_state_dict)
            elif self.global_step == 2:
                captured.append(copy.deepcopy(inner_state.capture_for_joiner(self.trainer, SGD.state_dict)))

    captured = []
    peer, joiner = (
        fit(HandsOver(lambda o: lr_scheduler.ExponentialLR(o, 0.5), lr=lr), LRScaling(2, warmup_steps=5))
        for lr in (0.1, 0.7)
    )
    assert joiner.used[2:] == pytest.approx(peer.used[2:])


def test_a_schedule_written_by_hand_is_scaled():
    class ByHand(Probe):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            optimizer.param_groups[0]["lr"] = (
                1 + self.global_step
            ) / 64  # the second equals the first, scaled
            optimizer.step(closure=closure)

    with pytest.warns(UserWarning, match="Your code has set a learning rate"):
        assert fit(ByHand(), LRScaling(4)).used == pytest.approx([step / 32 for step in (1, 2, 3, 4)])


def test_the_rate_finder_runs_unscaled_and_says_so(tmp_path):
    model, trainer = Probe(), make_trainer(callbacks=[LRScaling(2)], default_root_dir=tmp_path)
    with pytest.warns(UserWarning, match="suggestion is for this run's global batch"):
        found = Tuner(trainer).lr_find(model, min_lr=1e-3, num_training=4, update_attr=False)
    assert found.results["lr"][0] == pytest.approx(1e-3)
    trainer.fit(model)
    assert model.used[-1] == pytest.approx(0.4)


DATA = torch.zeros(48)


@pytest.mark.parametrize(
    ("loader", "size"),
    [
        (DataLoader(DATA, batch_sampler=BatchSampler(range(48), 6, False)), 6),
        (DataLoader(DATA, batch_size=None, sampler=BatchSampler(range(48), 6, False)), 6),
        (DataLoader(DATA, batch_sampler=[[0, 1, 2], [3, 4, 5], [6]]), 3),
        (CombinedLoader({"a": DataLoader(DATA, 4), "b": DataLoader(DATA, 2)}), 6),
        (DataLoader(DATA, batch_sampler=[[0, 1, 2], [3], [6]]), None),
        (DataLoader(DATA.view(8, 6), batch_size=None), None),
        (list(DATA.view(8, 6)), None),
    ],
)
def test_the_batch_size_is_read_from_the_loader_or_asked_for(loader, size):
    model = Probe()
    model.train_dataloader = lambda: loader
    if size is None:
        with pytest.raises(ValueError, match=r"LRScaling\(batch_size=\.\.\.\)"):
            fit(model, LRScaling(1))
    fit(model, LRScaling(1, batch_size=None if size else 5), max_steps=1)
    assert model.used == pytest.approx([0.1 * (size or 5)])


def test_accumulation_is_derived_before_the_schedule_is_made_and_follows_a_new_loader():
    class Counts(Probe):
        def configure_optimizers(self):
            self.planned = self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

        def on_train_epoch_end(self):
            self.batch_size = 16

    scaling = LRScaling(16, global_batch_size=32)
    model = fit(Counts(batches=8), scaling, max_epochs=2, reload_dataloaders_every_n_epochs=1)
    assert (model.planned, model.trainer.accumulate_grad_batches) == (4, 2)
    assert model.used == pytest.approx([0.2] * (2 + 4))
    assert fit(Probe(), LRScaling(global_batch_size=16)).used == pytest.approx([0.1] * 2)


def test_a_module_without_an_optimizer_runs():
    model = Probe()
    model.configure_optimizers = lambda: None
    assert fit(model, LRScaling(2)).used == [0] * 4


def test_refusals():
    for arguments in ({}, {"base_batch_size": 0}, {"base_batch_size": True}, {"base_batch_size": 2.5}):
        with pytest.raises(ValueError, match="base_batch_size"):
            LRScaling(**arguments)
    for arguments in ({"rule": "cubic"}, {"warmup_steps": -1}, {"global_batch_size": 0}, {"batch_size": "8"}):
        with pytest.raises(ValueError, match=next(iter(arguments))):
            LRScaling(32, **arguments)
    with pytest.raises(ValueError, match=r"not a multiple of 8.* Use 96 or 104"):
        fit(Probe(), LRScaling(global_batch_size=100))
    with pytest.raises(ValueError, match=r"needs 4 accumulated.*`accumulate_grad_batches=2`"):
        fit(Probe(), LRScaling(global_batch_size=32), accumulate_grad_batches=2)
    with pytest.raises(ValueError, match="both set the accumulation"):
        fit(Probe(), LRScaling(global_batch_size=32), callbacks.GradientAccumulationScheduler({0: 2}))
    manual = Probe()
    manual.automatic_optimization = False
    with pytest.raises(ValueError, match="manual optimization"):
        fit(manual, LRScaling(global_batch_size=32))


class Ranked(ShardsItself, Case):
    """Its loader tells of batches of 4."""

    batches, sizes = 4, (4, 4, 4, 4)

    def build(self):
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(12, 4), nn.Tanh(), nn.Linear(4, 12))])

    def train_dataloader(self):
        size = self.sizes[self.global_rank]
        return DataLoader(range(size * self.batches), batch_size=size, collate_fn=min)

    def training_step(self, batch):
        self.seen.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        return super().training_step(batch)

    def configure_optimizers(self):
        optimizer = SGD(self.parameters(), lr=0.01, momentum=0.9)
        return [optimizer], [{"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}]


def halving(factors, first=0):
    return times([0.01 / 2 ** (first + step) for step in range(len(factors))], factors)


@pytest.mark.filterwarnings("error:Your code")
def test_strategies_count_their_data_parallel_ranks_and_a_resume_rescales(tmp_path):
    def runs():
        seen = {}
        for name in ("ddp", "flat_fsdp", "model_parallel", 0, 3, "fsdp2"):
            scaling = pickle.loads(pickle.dumps(LRScaling(4, warmup_steps=6)))
            model = fit(Ranked(2), scaling, strategy=any_strategy(name))
            model.trainer.save_checkpoint(tmp_path / f"{name}.ckpt") if name != "flat_fsdp" else None
            seen[name] = model.seen
        resumed = fit(
            Ranked(2),
            LRScaling(4, warmup_steps=6),
            strategy=any_strategy("model_parallel"),
            ckpt_path=tmp_path / "model_parallel.ckpt",
            max_epochs=2,
        )
        alone = {
            "ours": any_strategy("fsdp2", **TENSOR_PARALLEL),
            "stock": any_strategy("model_parallel", data_parallel_size=1, tensor_parallel_size=2),
            "diloco": DiLoCoStrategy(2),
        }
        ones = [fit(Ranked(2), LRScaling(4), strategy=strategy).seen for strategy in alone.values()]
        replica = fit(Ranked(2), LRScaling(4), strategy=DiLoCoStrategy(2, replica_size=2)).seen
        for backups in (0, 1):
            model = fit(Probe(batches=8), LRScaling(4), strategy=AsyncDPStrategy(backup_workers=backups))
            assert model.shown[-1][0] == pytest.approx(0.2 * (2 - backups))
        unequal = Ranked(2)
        unequal.sizes, unequal.batches = (2, 6), 4 - 2 * torch.distributed.get_rank()
        fit(unequal, LRScaling(4, global_batch_size=16), strategy=any_strategy(1))
        return seen, resumed.seen, ones, replica, unequal.seen[::2]

    for rank, (seen, resumed, ones, replica, unequal) in enumerate(run_ranks(2, runs, deadline=240)):
        assert seen == dict.fromkeys(seen, halving(ramp(2, 6, 4)))
        assert resumed == halving(ramp(2, 6, 8)[4:], first=4)
        assert ones == [halving([1] * 4)] * 3
        assert replica == halving([2] * 4)
        assert unequal == halving([4] * (2 - rank))
    for name in ("ddp", 3, "fsdp2"):
        model = fit(Ranked(), LRScaling(1, warmup_steps=5), ckpt_path=tmp_path / f"{name}.ckpt", max_epochs=2)
        assert model.seen == halving(ramp(4, 5, 8)[4:], first=4)


@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1, dtype=torch.float64)])
def test_a_rate_that_user_code_multiplies_is_scaled_once(lr):
    class Decaying(Probe):
        def on_train_batch_end(self, *args):
            super().on_train_batch_end(*args)
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5

    model = fit(Decaying(lr=lr), LRScaling(2, "linear", warmup_steps=2))
    assert model.used == times([0.1 / 2**step for step in range(4)], ramp(4, 2, 4))
