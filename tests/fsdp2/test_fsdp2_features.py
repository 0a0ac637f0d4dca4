"""FSDP2Strategy's precisions, FP8, meta-device start, traffic and arguments."""

import inspect
import weakref

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import yaml
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.distributed.fsdp import CPUOffload, ShardingStrategy
from torch.utils.data import DataLoader

from lightning_dp import FSDP2Strategy
from lightning_dp.model import meta_init
from tests.fsdp2.test_fsdp2 import PLAN, Clipped, assert_matches, fit, make_fsdp2, weights_of
from tests.support.ranks import RankError, run_ranks
from tests.support.training import WIDTH, Case, assert_same, make_trainer, one_process


class Fused(Clipped):
    def optimizer(self, params):
        return torch.optim.AdamW(params, lr=0.02, eps=0.05, fused=True)


class OverflowsOnOneRank(Fused):
    def loss(self, batch, rank):
        return super().loss(batch, rank) * (1e30 if (batch, rank) == (2, 1) else 1)

    def on_before_optimizer_step(self, optimizer):
        self.seen.append(self.trainer.precision_plugin.scaler.get_scale())


class TinySteps(Clipped):
    def optimizer(self, params):
        return torch.optim.SGD(params, lr=1e-4)

    def on_before_optimizer_step(self, optimizer):
        assert self.dtype == self(torch.zeros(1, WIDTH, dtype=self.dtype)).dtype == torch.bfloat16


def test_bf16_mixed_is_close_to_one_process():
    assert_matches(Clipped, tolerance=5e-3, trainer={"precision": "bf16-mixed"})


def test_fp16_skips_a_step_that_overflows_on_one_rank():
    def train():
        scaler = torch.amp.GradScaler("cpu", init_scale=256)
        return fit(OverflowsOnOneRank, 2, trainer={"plugins": MixedPrecision("16-mixed", "cpu", scaler)})

    class SkipsThatStep(Fused):
        def on_before_optimizer_step(self, optimizer):
            if self.global_step == 1:
                self.zero_grad()

    results = run_ranks(2, train)
    assert_same(results, {**one_process(SkipsThatStep, 2), "seen": [256.0, 256.0, 128.0]}, 2e-3)


def test_bf16_true_steps_fp32_weights():
    weight = run_ranks(2, fit, TinySteps, 2, trainer={"precision": "bf16-true"})[0]["weights"][
        "blocks.1.0.weight"
    ]
    assert weight.dtype == torch.float32
    assert 0 < (weight - 1).abs().max() < 1e-3  # far less than bf16 resolves


def test_fp64_matches_one_process():
    assert_matches(Case, tolerance=1e-12, trainer={"precision": "64-true"})


class Wide(Case):
    def build(self):
        self.embed = nn.Linear(WIDTH, 64)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64)) for _ in range(3)
        )
        self.head = nn.Linear(64, 3)

    def features(self, x, batch=0, rank=0):
        return super().features(self.embed(x))

    def on_train_end(self):
        if traffic := getattr(self.trainer.strategy, "traffic", None):
            self.seen.append(
                traffic.bytes_sent / self.batches / sum(4 * p.numel() for p in self.parameters())
            )


@pytest.mark.parametrize(("sharding", "low", "high"), [("FULL_SHARD", 1.3, 1.5), ("SHARD_GRAD_OP", 1, 1.01)])
def test_model_sizes_sent(sharding, low, high):
    (sent,) = run_ranks(2, fit, Wide, 2, {"transport": "p2p", "sharding_strategy": sharding})[0]["seen"]
    assert low <= sent <= high


def assert_float8_trains_and_gathers_bytes(ranks, **trainer):
    pytest.importorskip("torchao.float8")
    result = run_ranks(ranks, fit, Wide, ranks, {"float8": True, "transport": "auto"}, trainer)[0]
    start, exact = weights_of(Wide()), one_process(Wide, ranks, trainer=trainer)["weights"]
    for name in start:
        assert 0 < (result["weights"][name] - exact[name]).norm() < 0.25 * (exact[name] - start[name]).norm()
    assert result["seen"][0] < 0.8


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_float8(precision):
    assert_float8_trains_and_gathers_bytes(2, precision=precision)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(8, 8), nn.Linear(8, 8)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 31), nn.Linear(31, 8)) for _ in range(5))
        self.head.weight = self.embed.weight

    def reset_parameters(self):
        for layer in self.layers:
            nn.init.normal_(layer[1].weight)
            layer[0].weight.data[-1].zero_()


class BuiltOnMeta(pl.LightningModule):
    def configure_model(self):
        with torch.device("meta"):
            self.net = Stack()

    def validation_step(self, batch):
        pass


def test_a_meta_model_is_never_whole_and_gets_the_weights_of_one_process():
    def start():
        model, whole_layers = BuiltOnMeta(), []
        reset = nn.Linear.reset_parameters

        def count_and_reset(linear):
            if not linear.weight.is_meta:
                weights = [layer[0].weight for layer in model.net.layers]
                whole_layers.append(sum(type(w) is nn.Parameter and not w.is_meta for w in weights))
            reset(linear)

        nn.Linear.reset_parameters = count_and_reset
        torch.manual_seed(dist.get_rank())
        make_trainer(make_fsdp2()).validate(model, DataLoader(range(1)), verbose=False)
        assert max(whole_layers) == 1 and model.net.head.weight is model.net.embed.weight
        return weights_of(model)

    expected = BuiltOnMeta()
    expected.configure_model()
    torch.manual_seed(0)
    meta_init.materialise(expected, torch.device("cpu"))
    for weights in run_ranks(2, start):
        torch.testing.assert_close(weights, weights_of(expected), rtol=0, atol=0)


def test_a_meta_weight_without_an_initialiser_is_named():
    class Blank(BuiltOnMeta):
        def configure_model(self):
            super().configure_model()
            self.net.layers[1].gain = nn.Parameter(torch.empty(1, device="meta"))

    def start():
        with pytest.raises(ValueError, match=r"net\.layers\.1\.gain"):
            make_trainer(make_fsdp2()).validate(Blank(), DataLoader(range(1)))

    run_ranks(2, start)


def test_ranks_start_from_rank_zeros_weights_and_drop_the_whole_ones():
    def start():
        model = Case(2)
        model.validation_step = lambda batch: None
        nn.init.constant_(model.blocks[0][0].weight, dist.get_rank() + 1)
        original = weakref.ref(model.blocks[0][0].weight)
        make_trainer(make_fsdp2()).validate(model, DataLoader(range(1)), verbose=False)
        assert original() is None
        return weights_of(model)["blocks.0.0.weight"]

    assert all((weight == 1).all() for weight in run_ranks(2, start))


def test_tensor_parallel_ranks_get_the_same_data_and_dropout():
    class Sampled(Clipped):
        def training_step(self, batch):
            self.seen.append((batch, torch.rand(()).item()))
            return super().training_step(batch)

        def setup(self, stage):
            torch.manual_seed(self.global_rank)

    strategy = {"tensor_parallel_size": 2, "tensor_parallel_plan": PLAN}
    seen = [
        [item for item in result["seen"] if isinstance(item, tuple)]
        for result in run_ranks(4, fit, Sampled, 2, strategy, {"use_distributed_sampler": True})
    ]
    assert seen[0] == seen[1] and seen[2] == seen[3]
    assert sorted(batch for batch, _ in seen[0] + seen[2]) == list(range(6))


def test_a_stock_config_moves_over():
    stock = inspect.signature(FSDPStrategy.__init__).parameters
    defaults = {name: p.default for name, p in stock.items() if p.default is not inspect.Parameter.empty}
    assert FSDP2Strategy(**defaults).sharding_strategy == "FULL_SHARD"
    moved = FSDP2Strategy(
        sharding_strategy=ShardingStrategy.SHARD_GRAD_OP, cpu_offload=CPUOffload(True), use_orig_params=True
    )
    assert moved.sharding_strategy == "SHARD_GRAD_OP"


def test_the_example_config_builds_the_strategy(pytestconfig):
    from jsonargparse import ArgumentParser

    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--strategy", type=pl.strategies.Strategy)
    config = yaml.safe_load((pytestconfig.rootpath / "examples/configs/fsdp2.yaml").read_text())["trainer"]
    config["strategy"]["init_args"].update(
        device_mesh=[2, 2], tensor_parallel_size=2, tensor_parallel_plan=PLAN
    )
    saved = parser.dump(parser.parse_object(config))
    assert parser.instantiate(parser.parse_string(saved)).strategy.tensor_parallel_size == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sharding_strategy": "HALF"}, "Choose from: 'FULL_SHARD'"),
        ({"cpu_offload": "nvme"}, "cpu_offload"),
        ({"compile": "yes"}, "compile"),
        ({"tensor_parallel_size": 0}, "positive integer"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_plan"),
        ({"tensor_parallel_size": 2, "tensor_parallel_plan": {"a": "diagonal"}}, "'colwise'"),
        ({"device_mesh": (2,)}, "replicas, shards"),
        ({"device_mesh": (1, 2), "sharding_strategy": "NO_SHARD"}, "HYBRID_SHARD"),
        ({"mixed_precision": object()}, r"Trainer\(precision"),
        ({"param_init_fn": print}, "reset_parameters"),
        ({"cpu_ofload": True}, "Did you mean `cpu_offload`"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FSDP2Strategy(**arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device_mesh": (2, 2)}, "must multiply to"),
        ({"tensor_parallel_size": 3, "tensor_parallel_plan": PLAN}, "must divide the number of ranks"),
        ({"tensor_parallel_size": 2, "tensor_parallel_plan": {"mlp": "colwise"}}, "matches no module"),
        ({"tensor_parallel_size": 2, "tensor_parallel_plan": {"head": "colwise"}}, "3 features of 'head'"),
        ({"float8": True}, "multiples of 16"),
    ],
)
def test_arguments_that_do_not_fit_the_job(arguments, message):
    with pytest.raises(RankError, match=message):
        run_ranks(2, fit, Clipped, 2, arguments)
