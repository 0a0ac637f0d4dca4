"""The same weights as DeepSpeed's engine and as torch's DDP."""

import pytest
import torch
import torch._inductor.compile_fx  # or each forked rank would take seconds to import it
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy

from benchmarks import deepspeed_engine
from tests.support.ranks import run_ranks
from tests.support.training import STAGES, Case, assert_same, fit, make_trainer, weights_of

ACCUMULATE, CLIP = 2, 1.0


class TwentySteps(Case):
    batches = 20 * ACCUMULATE

    @classmethod
    def trainer_settings(cls):
        return {"accumulate_grad_batches": ACCUMULATE, "gradient_clip_val": CLIP}


def train_with_deepspeed(stage, precision, **settings):
    model = TwentySteps(dist.get_world_size())
    config = deepspeed_engine.build_config(
        stage, batch_size=4, precision=precision, accumulate=ACCUMULATE, clip_norm=CLIP, **settings
    )
    engine = deepspeed_engine.initialize(model, model.configure_optimizers(), config)
    for batch in range(model.batches):
        x, y = (tensor.to(model.head.weight.dtype) for tensor in model.data(batch, dist.get_rank()))
        engine.backward(torch.nn.functional.mse_loss(engine(x), y))
        engine.step()
    with deepspeed_engine.deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=stage == 3):
        return {"weights": weights_of(model), "seen": []}


# Each stage is compared on two ranks in one precision, and on three in the other.
@pytest.mark.parametrize(("stage", "world_size"), [(1, 3), (2, 2), (3, 3)])
def test_fp32_matches_deepspeed(stage, world_size):
    expected = run_ranks(world_size, train_with_deepspeed, stage, "32-true")[0]
    assert_same(run_ranks(world_size, fit, TwentySteps, world_size, stage, {"transport": "auto"}), expected)


@pytest.mark.parametrize(("stage", "world_size"), [(1, 2), (2, 3), (3, 2)])
def test_bf16_matches_deepspeed(stage, world_size):
    """Within 2^-7, two bf16 steps at the largest weights, while weights move by over ten times that."""
    expected = run_ranks(world_size, train_with_deepspeed, stage, "bf16-true")[0]
    results = run_ranks(world_size, fit, TwentySteps, world_size, stage, trainer={"precision": "bf16-true"})
    assert_same(results, expected, tolerance=2**-7)
    start = weights_of(TwentySteps())
    assert max((expected["weights"][name] - start[name]).abs().max() for name in start) > 10 * 2**-7


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_optimizer_offload_matches_deepspeed(stage):
    expected = run_ranks(2, train_with_deepspeed, stage, "32-true", offload_optimizer=True)[0]
    for where in ("cpu", "nvme"):
        assert_same(
            run_ranks(2, fit, TwentySteps, 2, stage, {"offload_optimizer": where, "offload_dir": "."}),
            expected,
        )


@pytest.mark.parametrize("world_size", [2, 3])
def test_matches_torch_ddp_with_batchnorm(world_size):
    class WithBatchNorm(TwentySteps):
        def build(self):
            self.blocks[1].insert(1, torch.nn.BatchNorm1d(19))

    def train_with_torch_ddp():
        model = WithBatchNorm(world_size)
        make_trainer(DDPStrategy(), **model.trainer_settings()).fit(model)
        return {"weights": weights_of(model), "seen": []}

    expected = run_ranks(world_size, train_with_torch_ddp)[0]
    for stage in STAGES:
        assert_same(run_ranks(world_size, fit, WithBatchNorm, world_size, stage), expected)
