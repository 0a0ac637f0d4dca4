"""DiLoCo's update rules, against identities and a one-process rendering."""

import pytest
import torch
from torch import nn

from lightning_dp import DiLoCoStrategy
from lightning_dp.comm.codecs import Codec
from lightning_dp.diloco.outer import balance
from tests.support.diloco import (
    STREAMING,
    Local,
    assert_close,
    assert_equal,
    assert_matches_rendering,
    fit,
    render,
    train,
    variant,
)
from tests.support.ranks import RankError, run_ranks
from tests.support.training import WIDTH, Case, one_process, weights_of

AVERAGING = {"outer_lr": 1.0, "outer_momentum": 0.0}


def plain_sgd(_, params):
    return torch.optim.SGD(params, lr=0.05)


@pytest.mark.quick
def test_one_sgd_step_a_round_is_ddp():
    expected = one_process(variant(Case, optimizer=plain_sgd, batches=10), 2)
    result = train(variant(Local, optimizer=plain_sgd), {"sync_every": 1, **AVERAGING})
    assert_close(result["weights"], expected["weights"])


def test_a_plain_outer_step_averages_the_parameters():
    def alone(rank):
        model = Local()
        optimizer = model.optimizer(model.parameters())
        for batch in range(4):
            optimizer.zero_grad()
            model.loss(batch, rank).backward()
            optimizer.step()
        return weights_of(model)

    first, second = run_ranks(None, lambda: [alone(0), alone(1)])[0]
    result = train(variant(Local, batches=4), AVERAGING)
    assert_close(result["weights"], {name: (first[name] + second[name]) / 2 for name in first})


@pytest.mark.parametrize(
    ("strategy", "ranks"),
    [
        ({}, 2),
        ({"fragments": 1, "overlap_steps": 0, "local_share": 0.0, "sync_every": 5, "transport": "p2p"}, 3),
        ({"sync_every": 100}, 2),
        ({"fragments": 2, "transport": "auto"}, 2),
        ({**STREAMING, "local_share": 0.25}, 2),
        ({"overlap_steps": 3}, 1),
    ],
    ids=["plain", "three replicas", "shorter than a round", "fragments", "overlapped", "one replica"],
)
def test_rounds_match_the_rendering(strategy, ranks):
    assert_matches_rendering(Local, strategy, ranks)


def test_a_round_counts_optimizer_steps():
    assert_matches_rendering(variant(Local, batches=14), {"sync_every": 3}, accumulate=2)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_replicas_of_two_ranks_match_the_rendering(stage):
    case = variant(Local, lengths=[10, 7, 5, 4], skipped=[(1, 0), (2, 2), (2, 3)])
    assert_matches_rendering(case, {"replica_size": 2, "stage": stage, **STREAMING}, ranks=4)


def test_a_single_rank_can_offload():
    assert_matches_rendering(Local, {"stage": 3, "offload_optimizer": "cpu", "offload_parameters": "cpu"})


def unsized(self):
    return (batch for batch in range(self.length(self.global_rank)))


@pytest.mark.parametrize(
    ("attributes", "strategy"),
    [
        ({"lengths": [3, 10]}, {}),
        ({"lengths": [10, 5], "train_dataloader": unsized}, STREAMING),
        ({"lengths": [0, 10]}, STREAMING),
        ({"skipped": [(0, 0), (1, 0), (5, 1), (6, 0), (6, 1)]}, {}),
    ],
    ids=["sized", "iterable", "no data", "no loss"],
)
def test_replicas_are_weighted_by_their_work(attributes, strategy):
    assert_matches_rendering(variant(Local, **attributes), strategy)


class Grid(Codec):
    """Rounds each value on its own, so that the rendering need not know about blocks."""

    block_size = 1

    def encode(self, blocks):
        return (blocks * 256).round().to(torch.int16)

    def decode(self, codes):
        return codes.float() / 256


@pytest.mark.quick
def test_compressed_rounds_match_the_rendering():
    class Scalar(Local):
        """With one value, the first replica sums, and the second sends."""

        def __init__(self):
            super().__init__()
            self.requires_grad_(False)
            self.gain = nn.Parameter(torch.ones(1))

        def forward(self, *args):
            return super().forward(*args) * self.gain

    def rendering(owner):
        residuals = [0.0, 0.0]

        def average(_, deltas):
            values = [delta + residual for delta, residual in zip(deltas, residuals, strict=True)]
            sent = (values[1 - owner] * 256).round() / 256
            mean = (values[owner] + sent) / 2
            result = (mean * 256).round() / 256
            residuals[1 - owner], residuals[owner] = values[1 - owner] - sent, 2 * (mean - result)
            return result

        return render(Scalar, [["gain"]], sync_every=2, average=average)["gain"]

    result = train(Scalar, {"sync_every": 2, "compression": Grid()})["weights"]["gain"]
    assert min(abs(result - rendering(owner)) for owner in (0, 1)) < 1e-6
    assert abs(result - render(Scalar, [["gain"]], sync_every=2)["gain"]) > 1e-4


@pytest.mark.parametrize(("codec", "tolerance"), [("int4", 0.1), ("fp8", 0.03), ("powersgd", 0.7)])
def test_codecs_stay_near_the_exact_rule(codec, tolerance):
    result = train(Local, {"compression": codec, "transport": "p2p", **STREAMING})
    start, exact = weights_of(Local()), render(Local, result["fragments"], **STREAMING)
    error, progress = (
        torch.cat([(weights[name] - exact[name]).flatten() for name in exact]).norm()
        for weights in (result["weights"], start)
    )
    assert 0 < error < tolerance * progress


def test_fragments_are_balanced_and_strided():
    sizes = {"embedding": 900} | {
        f"{layer}.{kind}": n for layer in range(8) for kind, n in (("w", 400), ("b", 20))
    }
    fragments = balance(sizes, 4)
    assert sorted(name for names in fragments for name in names) == sorted(sizes)
    totals = [sum(sizes[name] for name in names) for names in fragments]
    assert max(totals) - min(totals) <= 400
    assert fragments[1][:2] == ["0.w", "3.w"]


class Tied(Local):
    def build(self):
        self.blocks[2][0].weight = self.blocks[0][0].weight
        self.blocks[1].requires_grad_(False)
        self.scale = nn.Parameter(torch.tensor(1.0, dtype=torch.float64))
        self.phase = nn.Parameter(torch.ones(3, dtype=torch.complex64))

    def forward(self, *args):
        return super().forward(*args) * self.scale.float() * (self.phase * (1 + 1j)).real


def test_tied_frozen_and_unusual_parameters():
    result = train(Tied, STREAMING)
    sent = [name for names in result["fragments"] for name in names]
    assert sorted(sent) == sorted(name for name, p in Tied().named_parameters() if p.requires_grad)
    expected = render(Tied, result["fragments"], **STREAMING)
    expected["blocks.2.0.weight"] = expected["blocks.0.0.weight"]
    assert_close(result["weights"], expected)
    assert_equal(result["weights"]["blocks.1.0.weight"], Tied().blocks[1][0].weight.data)


class Thawing(Local):
    batches = 16

    def build(self):
        self.blocks[0].requires_grad_(False)

    def configure_optimizers(self):
        return self.optimizer(p for p in self.parameters() if p.requires_grad)

    def on_train_batch_start(self, batch, _):
        if batch == 2:
            self.trainer.optimizers[0].add_param_group(
                {"params": self.blocks[0].requires_grad_().parameters()}
            )
        if batch == 5:
            self.head.requires_grad_(False)

    def on_train_batch_end(self, *_):
        self.seen.append(weights_of(self))


@pytest.mark.parametrize(("strategy", "ranks"), [({}, 2), ({"replica_size": 2, "stage": 2}, 4)])
def test_parameters_thaw_and_freeze_in_mid_run(strategy, ranks):
    results = run_ranks(ranks, fit, Thawing, strategy)
    first, last = results[0]["seen"], results[-1]["seen"]
    for step in (4, 8, 12, 16):
        assert_equal(first[step - 1], last[step - 1])
    assert "blocks.0.0.weight" in results[0]["fragments"][0]
    assert not torch.equal(first[3]["blocks.0.0.weight"], first[0]["blocks.0.0.weight"])
    assert_equal(first[15]["head.weight"], first[7]["head.weight"])  # momentum has left it alone


@pytest.mark.parametrize(("strategy", "ranks"), [({}, 2), ({"replica_size": 2, "stage": 3}, 4)])
def test_small_steps_of_16_bit_parameters_add_up(strategy, ranks):
    class Creeping(Local):
        batches = 12

        def build(self):
            self.level = nn.Parameter(torch.ones(40))

        def loss(self, batch, rank):
            return self.level.float().sum() * (1 + rank * 2 // ranks)

        def optimizer(self, params):
            return torch.optim.SGD(params, lr=2**-12)  # a round moves less than half of bf16's resolution

    result = train(Creeping, {**strategy, **AVERAGING}, ranks, precision="bf16-true")
    assert_equal(result["weights"]["level"], torch.full((40,), 1 - 12 * 1.5 * 2**-12).bfloat16())


class Buffered(Local):
    lengths = (6, 8)

    def build(self):
        self.norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("mask", torch.tensor([0.1, -torch.inf]))
        self.register_buffer("level", torch.zeros(()))
        self.register_buffer("scratch", torch.zeros(()), persistent=False)
        self.teacher = nn.Parameter(torch.zeros(2), requires_grad=False)

    def features(self, x, batch=0, rank=0):
        for tensor in (self.level, self.scratch, self.teacher):
            tensor += (1 + 2 * rank) * self.trainer.strategy.has_batch
        return self.norm(super().features(x))

    def on_train_end(self):
        self.seen.append(float(self.scratch))


@pytest.mark.parametrize("sync_batchnorm", [False, True])
def test_buffers_are_averaged_without_momentum(sync_batchnorm):
    result = train(Buffered, sync_batchnorm=sync_batchnorm)
    weights = result["weights"]
    level = (4 + 12) / 2 + (2 * 2 + 4 * 12) / 6  # in the second round the replicas work for 2 and 4 steps
    assert_close(weights["level"], torch.tensor(level))
    assert_close(weights["teacher"], torch.full((2,), level))
    assert weights["norm.num_batches_tracked"] == 8
    assert_equal(weights["mask"], Buffered().mask)
    assert result["seen"] == [6]


def test_a_buffer_that_overflows_in_one_replica_is_left_out():
    class Overflowing(Buffered):
        def on_train_batch_end(self, *_):
            if self.global_rank == 1:
                self.norm.running_var[0] = torch.inf

    assert train(Overflowing)["weights"]["norm.running_var"].isfinite().all()


class Diverging(Local):
    batches = 12

    def loss(self, batch, rank):
        return super().loss(batch, rank) * (torch.nan if (batch, rank) == (1, 0) else 1)

    def on_train_batch_end(self, *_):
        self.seen.append(weights_of(self))


@pytest.mark.parametrize("strategy", [{}, STREAMING])
def test_a_non_finite_delta_is_rejected_and_its_replica_recovers(strategy):
    def run():
        with pytest.warns(RuntimeWarning, match=r"non-finite delta of replicas \[0\]"):
            return fit(Diverging, strategy)

    first, second = run_ranks(2, run)
    assert all(values.isfinite().all() for weights in second["seen"] for values in weights.values())
    assert all(values.isfinite().all() for weights in first["seen"][7:] for values in weights.values())
    assert_equal(first["weights"], second["weights"])
    if not strategy:
        alone = variant(Local, lengths=[0, 4])
        assert_close(first["seen"][3], render(alone, first["fragments"], steps=4))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sync_every": 0}, "sync_every=0"),
        ({"sync_every": 2.5}, "whole number"),
        ({"sync_every": 2, "fragments": 3}, "fewer fragments"),
        ({"sync_every": 2, "overlap_steps": 2}, "less than `sync_every=2`"),
        ({"outer_lr": 0}, "positive"),
        ({"outer_lr": float("nan")}, "positive"),
        ({"outer_momentum": 1}, "outer_momentum=1"),
        ({"local_share": -0.5}, "local_share"),
        ({"compression": "zip"}, "'int4'"),
        ({"replica_size": 0}, "replica_size=0"),
        ({"stage": 4}, "0, 1, 2, 3"),
        ({"offload_optimizer": "cpu"}, "needs `stage=1`"),
        ({"sync_evry": 3}, "Did you mean `sync_every`"),
    ],
)
def test_bad_arguments_are_refused(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        DiLoCoStrategy(**settings)


def test_replicas_must_fill_the_world_and_agree():
    with pytest.raises(RankError, match="`replica_size=3` does not divide the 2 ranks"):
        train(Local, {"replica_size": 3})
    with pytest.raises(RankError, match=r"sync_every=4.*sync_every=5"):
        run_ranks(2, lambda: fit(Local, {"sync_every": 4 + torch.distributed.get_rank()}))
