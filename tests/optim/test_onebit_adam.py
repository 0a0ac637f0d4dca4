import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_dp import OneBitAdam
from tests.engine.test_compression import OneBit, distance, run
from tests.support.codec_rules import BlockRule
from tests.support.ranks import RankError, run_ranks
from tests.support.training import Case, assert_matches_one_process, fit, weights_of

SETTINGS = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 0.01, "weight_decay": 0.1}
WARMUP, NUMEL = 3, 1300


def gradient(weight, step, rank):
    return weight - torch.randn(NUMEL, generator=torch.Generator().manual_seed(10 * step + rank))


def rendering(steps, world_size):
    """The paper's rule, in which each rank updates the momentum and the ranks average the results."""
    (beta1, beta2), lr = SETTINGS["betas"], SETTINGS["lr"]
    weight, momentum, variance = torch.ones(NUMEL), torch.zeros(NUMEL), torch.zeros(NUMEL)
    exchange = BlockRule("sign", [(0, NUMEL)], world_size, NUMEL)
    for step in range(1, steps + 1):
        gradients = torch.stack([gradient(weight, step - 1, rank) for rank in range(world_size)])
        momenta = beta1 * momentum + (1 - beta1) * gradients
        momentum = momenta.mean(0) if step <= WARMUP or world_size == 1 else exchange.all_reduce(momenta)
        if step <= WARMUP:
            variance = beta2 * variance + (1 - beta2) * gradients.mean(0) ** 2
        spread = (variance / (1 - beta2 ** min(step, WARMUP))).sqrt() + SETTINGS["eps"]
        update = momentum / (1 - beta1**step) / spread
        weight = weight * (1 - lr * SETTINGS["weight_decay"]) - lr * (
            update if step <= WARMUP else update.clamp(-1, 1)
        )
    return weight


class Quadratic(Case):
    batches = 8

    def build(self):
        del self.blocks, self.head
        self.weight = nn.Parameter(torch.ones(NUMEL))

    def loss(self, batch, rank):
        return gradient(self.weight, batch, rank).square().sum() / 2

    def on_train_batch_end(self, *_):
        self.seen.append(self.trainer.strategy.traffic.bytes_sent)

    def optimizer(self, params):
        return OneBitAdam(params, warmup_steps=WARMUP, **SETTINGS)


class Scaled(Quadratic):
    @classmethod
    def trainer_settings(cls):
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
        return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]}


def test_in_one_process_it_is_adamw_and_then_freezes_the_variance():
    ours, theirs = (nn.Parameter(torch.ones(NUMEL)) for _ in range(2))
    optimizers = OneBitAdam([ours], warmup_steps=WARMUP, **SETTINGS), torch.optim.AdamW([theirs], **SETTINGS)
    for step in range(8):
        for param, optimizer in zip((ours, theirs), optimizers, strict=True):
            param.grad = gradient(param.detach(), step, 0)
            optimizer.step()
        assert torch.equal(ours, theirs) == (step < WARMUP)
    torch.testing.assert_close(ours.detach(), rendering(8, 1))


@pytest.mark.parametrize(("case", "world_size"), [(Quadratic, 2), (Quadratic, 3), (Scaled, 2)])
def test_ddp_follows_the_rule_and_sends_little_after_the_warm_up(case, world_size):
    results = run_ranks(world_size, fit, case, world_size, 0)
    for result in results:
        assert torch.equal(result["weights"]["weight"], results[0]["weights"]["weight"])
        torch.testing.assert_close(result["weights"]["weight"], rendering(8, world_size))
        sent = torch.tensor(result["seen"]).diff()
        assert sent[WARMUP - 2] > 20 * sent[WARMUP - 1 :].max()


def test_a_weight_that_had_no_gradient_in_the_warm_up_moves_at_most_lr():
    param = nn.Parameter(torch.zeros(2))
    optimizer = OneBitAdam([param], lr=0.1, warmup_steps=1)
    for values in ([0.0, 0.0], [5.0, 0.0]):
        param.grad = torch.tensor(values)
        optimizer.step()
    torch.testing.assert_close(param.detach(), torch.tensor([-0.1, 0.0]))


def test_it_takes_over_from_adamw():
    param = nn.Parameter(torch.ones(NUMEL))
    optimizer = torch.optim.AdamW([param], **SETTINGS)
    for step in range(8):
        if step == 2:
            saved, optimizer = optimizer.state_dict(), OneBitAdam([param], warmup_steps=WARMUP)
            optimizer.load_state_dict(saved)
        param.grad = gradient(param.detach(), step, 0)
        optimizer.step()
    torch.testing.assert_close(param.detach(), rendering(8, 1))


def test_clipping_ends_with_the_warm_up_and_says_so():
    class Watched(OneBit):
        def on_train_batch_end(self, *_):
            self.seen.append(self.trainer.strategy.gradient_norm().item())

    def train():
        with pytest.warns(UserWarning, match="no averaged gradient to clip"):
            return run(Watched, 0, {}, gradient_clip_val=0.01).lightning_module.seen

    assert [norm <= 0.01 for norm in run_ranks(2, train)[0]] == [True] * 3 + [False] * 3


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_layers_that_few_ranks_or_none_use_stay_alike(precision):
    class Routed(OneBit):
        batches = 12

        def features(self, x, batch=0, rank=0):
            return x + self.blocks[0](x) + (self.blocks[1](x) if batch % 3 == rank else 0)

    ours, theirs = (r["weights"] for r in run_ranks(2, fit, Routed, 2, 0, trainer={"precision": precision}))
    start = weights_of(Routed(2).to(ours["head.bias"].dtype))
    assert distance(ours, theirs) == 0
    assert all(torch.equal(ours[name], start[name]) == name.startswith("blocks.2") for name in start)


def test_under_fsdp2_it_trains_as_in_one_process():
    class Steady(Case):
        def optimizer(self, params):
            return OneBitAdam(params, warmup_steps=WARMUP, **SETTINGS)

    assert_matches_one_process(Steady, "fsdp2")


def test_stock_ddp_is_told_that_nothing_is_compressed():
    def train():
        model = nn.Linear(3, 3)
        optimizer, wrapped = (
            OneBitAdam(model.parameters(), warmup_steps=1),
            nn.parallel.DistributedDataParallel(model),
        )
        wrapped(torch.randn(3)).sum().backward()
        optimizer.step()
        with pytest.warns(UserWarning, match="only `strategy='ldp_ddp'` compresses"):
            optimizer.step()

    run_ranks(2, train)


@pytest.mark.parametrize(
    ("stage", "settings", "message"),
    [(1, {}, "which ZeRO shards.*'ldp_ddp'"), (0, {"compression": "fp8"}, "does its own compression")],
)
def test_a_pairing_that_makes_no_sense_is_refused(stage, settings, message):
    with pytest.raises(RankError, match=message):
        run_ranks(1, fit, OneBit, 1, stage, settings)


@pytest.mark.parametrize(
    "setting", [{"warmup_steps": 0}, {"warmup_steps": 0.2}, {"betas": (1, 0.9)}, {"lr": -1}]
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=f"`{next(iter(setting))}=.*is not valid"):
        OneBitAdam([nn.Parameter(torch.ones(1))], **setting)
