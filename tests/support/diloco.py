"""DiLoCo under Lightning, and its rules rendered in one process with nothing but torch."""

import copy

import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_dp import DiLoCoStrategy
from tests.support import hardware
from tests.support.ranks import run_ranks
from tests.support.training import WIDTH, Case, make_trainer, weights_of

STREAMING = {"fragments": 3, "overlap_steps": 2}


class Local(Case):
    """`lengths` has each rank's number of batches, and `skipped` the (batch, rank) pairs without a loss."""

    batches = 10
    lengths = None
    skipped = ()

    def loss(self, batch, rank):
        return None if (batch, rank) in self.skipped else super().loss(batch, rank)

    def training_step(self, batch):
        return self.loss(batch, self.global_rank)

    def train_dataloader(self):
        return DataLoader(range(self.length(self.global_rank)), batch_size=None)

    def length(self, rank):
        return self.lengths[rank] if self.lengths else self.batches


class Validated(Local):
    """Notes the weights that each validation sees."""

    def val_dataloader(self):
        return DataLoader([50], batch_size=None)

    def validation_step(self, batch):
        self.seen.append(weights_of(self))
        self.log("val", self.loss(batch, self.global_rank), batch_size=4)


class Noisy(Validated):
    """Has all that a replica keeps of its own: random numbers, buffers and a schedule."""

    def build(self):
        self.norm = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout(0.2))

    def setup(self, stage):
        torch.manual_seed(self.global_rank)

    def features(self, x, batch=0, rank=0):
        return self.norm(super().features(x))

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters())
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 8], 0.5)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def variant(base, **attributes):
    return type(base.__name__, (base,), attributes)


def make_diloco(**settings):
    defaults = {"sync_every": 4, "bucket_cap_mb": 1 / 256, **hardware.common_settings()}
    return DiLoCoStrategy(**{**defaults, "persistence_threshold": 32, **settings})


def fit(case, strategy=None, ckpt_path=None, **trainer):
    model, chosen = case(), make_diloco(**strategy or {})
    make_trainer(chosen, **{**case.trainer_settings(), **trainer}).fit(model, ckpt_path=ckpt_path)
    return {"weights": weights_of(model), "seen": model.seen, "fragments": chosen.fragment_parameters}


def train(case, strategy=None, ranks=2, **trainer):
    """Rank 0's result, after checking that all ranks end with the same bits."""
    results = run_ranks(ranks, fit, case, strategy, **trainer)
    for result in results:
        assert_equal(result["weights"], results[0]["weights"])
    return results[0]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_close(actual, expected, tolerance=2e-6):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def render(*args, **settings):
    """In a process of its own, since one that has run a backward may not fork."""
    return run_ranks(None, _render, *args, **settings)[0]


def _render(case, fragments, /, replicas=2, size=1, steps=None, accumulate=1, average=None, **settings):
    """The global model after `steps`. `average(name, deltas)` stands for the exchange."""
    period, delay = settings.get("sync_every", 4), settings.get("overlap_steps", 0)
    keep, momentum = settings.get("local_share", 0.5 if delay else 0.0), settings.get("outer_momentum", 0.9)
    server = case()
    models = [copy.deepcopy(server) for _ in range(replicas)]
    inner = [model.optimizer(model.parameters()) for model in models]
    outer = torch.optim.SGD(
        server.parameters(), settings.get("outer_lr", 0.7), momentum, nesterov=momentum > 0
    )
    work, sent_work, arrivals = torch.zeros(len(fragments), replicas), {}, {}

    def mean(tensors, weights):
        weights = weights if weights.any() else torch.ones(replicas)
        return sum(tensor * weight for tensor, weight in zip(tensors, weights, strict=True)) / weights.sum()

    def own(name):
        return [model.get_parameter(name).data for model in models]

    for step in range(1, (steps or case.batches // accumulate) + 1):
        for number, (model, optimizer) in enumerate(zip(models, inner, strict=True)):
            optimizer.zero_grad()
            for batch in range((step - 1) * accumulate, step * accumulate):
                for rank in range(number * size, (number + 1) * size):
                    if batch < model.length(rank) and (loss := model.loss(batch, rank)) is not None:
                        (loss / size / accumulate).backward()
                        work[:, number] += 1
            optimizer.step()
        for number, names in enumerate(fragments):
            if step % period == (number + 1) * period // len(fragments) % period:
                outer.zero_grad()
                for name in names:
                    deltas = [server.get_parameter(name).data - values for values in own(name)]
                    exact = average is None
                    server.get_parameter(name).grad = (
                        mean(deltas, work[number]) if exact else average(name, deltas)
                    )
                outer.step()
                arrivals[number], sent_work[number] = step + delay, work[number].clone()
                work[number] = 0
            if arrivals.get(number) == step:
                del sent_work[number]
                for name in names:
                    for values in own(name):
                        values.copy_(keep * values + (1 - keep) * server.get_parameter(name).data)
    result = weights_of(server)
    for number, names in enumerate(fragments):
        result.update({name: mean(own(name), work[number] + sent_work.get(number, 0)) for name in names})
    return result


def assert_matches_rendering(case, strategy=None, ranks=2, accumulate=1, tolerance=2e-6):
    strategy = strategy or {}
    result = train(case, strategy, ranks, accumulate_grad_batches=accumulate)
    size = strategy.get("replica_size", 1)
    expected = render(case, result["fragments"], ranks // size, size, accumulate=accumulate, **strategy)
    assert_close(result["weights"], expected, tolerance)
    return result
