"""With no staleness it is DDP. What cannot be asynchronous is refused, and a fault ends the job."""

import math
import pickle
import re
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from lightning_dp import AsyncDPStrategy, BucketedDDPStrategy
from lightning_dp.comm import root_cause, watchdog
from lightning_dp.comm.errors import PeersLostError
from lightning_dp.comm.groups import sever_groups
from tests.support import scenarios
from tests.support.faults import die, get_stuck, raise_an_error
from tests.support.ranks import run_ranks
from tests.support.stragglers import Stream, Tally, assert_one_model, fit_async, run_each, run_of
from tests.support.training import WIDTH, Case, assert_same, assert_trained, fit, make_trainer, weights_of


class Scheduled(Case):
    batches = 7

    @classmethod
    def trainer_settings(cls):
        return {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3, "max_epochs": 2}

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.1, self.trainer.estimated_stepping_batches
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append([self.global_step, batch, batch_idx, self.trainer.is_last_batch])


class WithoutLosses(Case):
    def loss(self, batch, rank):
        return None if batch == 2 or batch % 3 == rank else super().loss(batch, rank)


class Uneven(Case):
    """Rank 0 has three batches fewer."""

    @classmethod
    def trainer_settings(cls):
        return {"accumulate_grad_batches": 2}

    def loss(self, batch, rank):
        return None if rank == 0 and batch >= 3 else super().loss(batch, rank)

    def train_dataloader(self):
        is_short = self.trainer.world_size > 1 and self.global_rank == 0
        return DataLoader(self.source(range(3 if is_short else 6)), batch_size=None)

    source = list


class UnevenStreams(Uneven):
    source = Stream


class Overflowing(Case):
    @classmethod
    def trainer_settings(cls):
        scaler = torch.amp.GradScaler("cpu", init_scale=8, growth_interval=2)
        return {"plugins": MixedPrecision("16-mixed", "cpu", scaler), "gradient_clip_val": 0.5}

    def loss(self, batch, rank):
        with torch.autocast("cpu", enabled=False):
            return super().loss(batch, rank) * (torch.inf if (batch, rank) == (2, 1) else 1)


class Normalised(Case):
    def build(self):
        self.blocks[0].append(nn.BatchNorm1d(WIDTH))


NAMES = (
    "NeverUsedParameter ExpertsInsideBlocksWithSideLosses OneRankReachesNoParameter UnfrozenWithANewGroup "
    "FrozenAndThawed ParameterOutsideTheOptimizer TensorOutsideTheModule OptimizerReplacedInMidRun "
    "HandWrittenOptimizer TiedWeights TinyAndOddParameters ChannelsLast WeightsChangedBetweenSteps"
)
CASES = [Scheduled, WithoutLosses, Uneven, UnevenStreams, Overflowing]
CASES += [getattr(scenarios, name) for name in NAMES.split()]


def fit_under(strategy, case):
    model = case(2)
    make_trainer(strategy, **case.trainer_settings()).fit(model)
    return {"weights": weights_of(model), "seen": model.seen, "bytes": strategy.traffic.bytes_sent}


def without_staleness(case):
    return fit_under(AsyncDPStrategy(max_staleness=0, timeout=60), case)


class Evaluated(Tally):
    def validation_step(self, batch):
        self.log("mean", batch.float().mean(), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return batch.tolist()


def evaluate():
    strategy = pickle.loads(pickle.dumps(AsyncDPStrategy(timeout=60)))
    trainer, model = (
        make_trainer(strategy, use_distributed_sampler=True),
        Evaluated(samples=8, slow_rank=None),
    )
    before = trainer.validate(model, DataLoader(range(4), 2), verbose=False)
    trainer.fit(model)
    trainer.save_checkpoint("after.ckpt")
    after = trainer.test(model, DataLoader(range(4), 2), "after.ckpt", verbose=False)
    return before, after, trainer.predict(model, DataLoader(range(3), 2)), strategy.gradients_per_step


def changed(**methods):
    return type("Changed", (Tally,), {"slow_rank": None, **methods})


def step_that(act):
    return changed(training_step=lambda self, batch: (act(self), Tally.training_step(self, batch))[1])


def add_a_parameter(model, batch, batch_idx):
    model.trainer.optimizers[0].add_param_group({"params": [nn.Parameter(torch.ones(1))]})


REFUSALS = {
    "leaves no gradient": run_of(Tally, {"backup_workers": 2}),
    "manual optimization.*ldp_ddp": run_of(partial(Tally, _automatic_optimization=False)),
    "SyncBatchNorm.*ldp_ddp": run_of(
        changed(setup=lambda self, stage: self.add_module("n", nn.SyncBatchNorm(1)))
    ),
    "master weights.*bf16-mixed": run_of(Tally, precision="bf16-true"),
    "LBFGS.*ldp_ddp": run_of(changed(configure_optimizers=lambda self: torch.optim.LBFGS(self.parameters()))),
    "dataloader_iter.*ldp_ddp": run_of(changed(training_step=lambda self, dataloader_iter: None)),
    "needs all ranks .'all gather'": run_of(step_that(lambda self: self.all_gather(torch.ones(1)))),
    "needs all ranks .'torch.distributed'": run_of(step_that(lambda self: dist.all_reduce(torch.ones(1)))),
    "changes weights.*on_train_batch_start": run_of(step_that(lambda self: self.by_sample.detach().mul_(2))),
    "did not exist when the epoch began": run_of(changed(on_train_batch_start=add_a_parameter)),
    "different settings.*max_staleness": lambda: fit_async(Tally(), {"max_staleness": dist.get_rank()}),
}


@pytest.fixture(scope="module")
def runs():
    runs = REFUSALS | {case: partial(without_staleness, case) for case in (*CASES, Normalised)}
    runs |= {"ddp": lambda: fit_under(BucketedDDPStrategy(timeout=60), Normalised), "evaluated": evaluate}
    own = AsyncDPStrategy(max_staleness=0, forward_sync_buffers=False, timeout=60)
    runs["own buffers"] = partial(fit_under, own, Normalised)
    by_rank = run_ranks(2, lambda: list(run_each(runs).values()), deadline=300)
    return dict(zip(runs, zip(*by_rank, strict=True), strict=True))


@pytest.fixture(scope="module")
def in_one_process():
    return dict(zip(CASES, run_ranks(None, lambda: [fit(case, 2, None) for case in CASES])[0], strict=True))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_without_staleness_it_trains_as_one_process(runs, in_one_process, case):
    assert not any(isinstance(result, str) for result in runs[case]), runs[case]
    assert_same([{key: r[key] for key in ("weights", "seen")} for r in runs[case]], in_one_process[case])
    assert_trained(case, 2, in_one_process[case])


@pytest.mark.quick
def test_buffers_and_traffic_are_those_of_ddp(runs):
    params = list(Normalised().parameters())
    # An asynchronous step also sends its loss and two flags for each parameter, padded to 16 floats.
    headers = Case.batches * 64 * math.ceil((2 + 2 * len(params)) / 16)
    for ours, ddp in zip(runs[Normalised], runs["ddp"], strict=True):
        torch.testing.assert_close(ours["weights"], ddp["weights"])
        assert Case.batches * sum(p.nbytes for p in params) <= ours["bytes"] - headers <= ddp["bytes"]
        assert ddp["bytes"] <= ours["bytes"]  # so DDP reduces no step twice when it reorders its buckets


def test_buffers_can_be_left_to_each_rank(runs):
    first, second = (run["weights"] for run in runs["own buffers"])
    differing = {name.rpartition(".")[2] for name in first if not torch.equal(first[name], second[name])}
    assert differing == {"running_mean", "running_var"}


@pytest.mark.quick
def test_validate_test_and_predict(runs):
    assert runs["evaluated"] == tuple(([{"mean": 1.5}], [{"mean": 1.5}], [own], 2) for own in ([0, 2], [1]))


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_the_cause_and_the_way_out(runs, message):
    assert all(re.search(message, str(result)) for result in runs[message]), runs[message]


@pytest.mark.parametrize("settings", [{"max_staleness": -1}, {"backup_workers": 0.5}, {"max_stalenes": 1}])
def test_bad_arguments_raise(settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        AsyncDPStrategy(**settings)


def test_one_rank_trains_without_staleness():
    results = run_ranks(1, fit_async, Tally(samples=8, slow_rank=None))
    assert_one_model(results)
    assert results[0]["steps"] == [{"oldest": 0, "total": 1}] * 4


def fit_with_a_fault(culprit, fault, **strategy):
    class Failing(Tally):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_rank == culprit and self.global_step >= 2:
                fault(self)
            if self.global_step and fault is stall:
                self.trainer.strategy._control.worker._seconds = 2  # the timeout, once start-up is over

    try:
        fit_async(Failing(slow_rank=None), strategy)
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}"
    Path(f"{dist.get_rank()}.ended").touch()
    while not all(Path(f"{rank}.ended").exists() for rank in range(3) if rank != culprit):
        time.sleep(0.02)
    return outcome


def stall(model):
    get_stuck()


@pytest.mark.parametrize(
    ("culprit", "fault", "backups", "message"),
    [
        (1, lambda _: raise_an_error(), 1, "the first cause"),
        (0, lambda _: die(), 0, "Rank 0 ended without raising"),
        (2, lambda _: die(), 1, "Rank 2 ended without raising"),
        (2, stall, 0, "Rank 2 did not join the others"),
        (
            1,
            lambda model: model.trainer.save_checkpoint("alone.ckpt"),
            0,
            "out of step: rank 1 waits at 'save",
        ),
    ],
)
def test_a_fault_on_one_rank_ends_all_with_its_cause(culprit, fault, backups, message):
    results = run_ranks(
        3, fit_with_a_fault, culprit, fault, backup_workers=backups, lost=[culprit], deadline=50
    )
    assert all(message in result for rank, result in enumerate(results) if rank != culprit), results


def wait_for_file(name):
    while not Path(name).exists():
        time.sleep(0.01)


@pytest.mark.parametrize("moment", ["forward", "backward"])
def test_a_rank_that_is_in_mid_step_when_another_fails_does_not_blame_its_own_code(monkeypatch, moment):
    def sever_on_rank_0(ranks):  # Gloo counts the severing only while the peer is still connected
        if dist.get_rank() == 0:
            sever_groups(ranks)
            Path("severed").touch()

    def outlast_rank_1(*_):
        Path("in mid-step").touch()
        wait_for_file("severed")

    class Outlasting(Tally):
        def training_step(self, batch):
            if self.global_rank == 1:
                wait_for_file("in mid-step")
                raise_an_error()
            loss = super().training_step(batch)
            if moment == "forward":
                outlast_rank_1()
            else:
                loss.register_hook(outlast_rank_1)
            return loss

    def fail():
        with pytest.raises((PeersLostError, KeyError)[dist.get_rank()], match="the first cause"):
            fit_async(Outlasting(slow_rank=None))
        wait_for_file("severed")

    monkeypatch.setattr(watchdog, "sever_groups", sever_on_rank_0)
    monkeypatch.setattr(root_cause, "_GRACE_SECONDS", 0)
    run_ranks(2, fail)
