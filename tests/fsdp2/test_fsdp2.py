"""Each mode of FSDP2Strategy against one stock process."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_dp import FSDP2Strategy
from tests.support.ranks import run_ranks
from tests.support.training import WIDTH, Case, assert_same, make_strategy, make_trainer, one_process


def whole(value):
    if isinstance(value, DTensor):
        local = value.detach()._local_tensor
        local = getattr(local, "_tensor", local).to(value.device_mesh.device_type)
        value = DTensor(local, value._spec, requires_grad=False).full_tensor()
    return value.detach().cpu().clone() if isinstance(value, torch.Tensor) else value


def weights_of(model):
    return {name: whole(tensor).cpu() for name, tensor in model.state_dict().items()}


def make_fsdp2(**settings):
    return make_strategy("fsdp2", **settings)


def fit(case, data_ranks, strategy=None, trainer=None):
    model = case(data_ranks)
    make_trainer(make_fsdp2(**strategy or {}), **{**case.trainer_settings(), **(trainer or {})}).fit(model)
    return {"weights": weights_of(model), "seen": torch.utils._pytree.tree_map(whole, model.seen)}


def assert_matches(case, ranks=2, tolerance=1e-5, trainer=None, **strategy):
    data_ranks = ranks // strategy.get("tensor_parallel_size", 1)
    results = run_ranks(ranks, fit, case, data_ranks, strategy, trainer)
    assert_same(results, one_process(case, data_ranks, trainer=trainer), tolerance)


class Clipped(Case):
    """Accumulates, clips, ties two blocks, and records the norm, which shows an element counted twice."""

    def build(self):
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 22), nn.Tanh(), nn.Linear(22, WIDTH))
            for _ in range(3)
        )
        self.blocks[2][0].weight = self.blocks[0][0].weight

    @classmethod
    def trainer_settings(cls):
        return {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}

    def over_ranks(self, loss, batch):
        if isinstance(strategy := self.trainer.strategy, FSDP2Strategy):
            return loss(batch, strategy.data_parallel_rank)
        return super().over_ranks(loss, batch)

    def on_before_optimizer_step(self, optimizer):
        if isinstance(strategy := self.trainer.strategy, FSDP2Strategy):
            self.seen.append(strategy.gradient_norm().cpu())
        else:
            self.seen.append(nn.utils.get_total_norm([p.grad.float() for p in self.parameters()]).cpu())


PLAN = {"blocks.*.1": "colwise", "blocks.*.3": "rowwise"}
MODES = {
    "full_shard": (3, {}),
    "p2p": (2, {"transport": "p2p"}),
    "native": (2, {"transport": "native"}),
    "one_rank": (1, {}),
    "shard_grad_op": (2, {"sharding_strategy": "SHARD_GRAD_OP"}),
    "no_shard": (2, {"sharding_strategy": "NO_SHARD"}),
    "hybrid_shard": (4, {"sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, 2)}),
    "tensor_parallel": (4, {"tensor_parallel_size": 2, "tensor_parallel_plan": PLAN}),
    "cpu_offload": (2, {"cpu_offload": True}),
    "nested_blocks": (2, {"auto_wrap_policy": {nn.Sequential, nn.Linear}}),
    "recompute": (2, {"activation_checkpointing_policy": {nn.Sequential}}),
    "compile": (2, {"compile": {"backend": "aot_eager"}, "activation_checkpointing": nn.Sequential}),
}


@pytest.mark.parametrize("mode", MODES)
def test_mode_matches_one_process(mode):
    ranks, strategy = MODES[mode]
    assert_matches(Clipped, ranks, **strategy)


class Parted(Clipped):
    """Each rank skips other blocks, and one has nothing to train on in some batches, the first included."""

    def features(self, x, batch=0, rank=0):
        for position in range(2):
            x = x + self.blocks[(batch // 2 - position * (rank + 1)) % 3](x)
        return x

    def training_step(self, batch):
        def loss(batch, rank):
            return torch.zeros((), requires_grad=True) if rank and batch % 3 == 0 else self.loss(batch, rank)

        return self.over_ranks(loss, batch) * 1

    def on_after_backward(self):
        self.seen.append([param.grad is None for param in self.parameters()])

    def on_before_optimizer_step(self, optimizer):
        pass


@pytest.mark.parametrize("mode", ["no_shard", "hybrid_shard", "tensor_parallel", "cpu_offload"])
def test_ranks_whose_graphs_differ(mode):
    ranks, strategy = MODES[mode]
    assert_matches(Parted, ranks, **strategy)


@pytest.mark.quick
def test_ranks_whose_graphs_differ_in_mixed_precision():
    assert_matches(Parted, tolerance=5e-3, trainer={"precision": "bf16-mixed"})
