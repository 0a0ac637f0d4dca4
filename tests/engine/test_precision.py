import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from tests.support.ranks import run_ranks
from tests.support.training import STAGES, Case, assert_matches_one_process, assert_same, fit, one_process


class Fused(Case):
    def optimizer(self, params):
        return torch.optim.AdamW(params, lr=0.02, eps=0.05, weight_decay=0.1, fused=True)


@pytest.mark.quick
@pytest.mark.parametrize("stage", STAGES)
def test_bf16_mixed_clips_with_a_fused_optimizer(stage):
    trainer = {"precision": "bf16-mixed", "gradient_clip_val": 0.5}
    expected = one_process(Case, 2, trainer=trainer)  # stock Lightning refuses the fused one
    assert_same(run_ranks(2, fit, Fused, 2, stage, trainer=trainer), expected, tolerance=1e-3)


class TinySteps(Case):
    """Each update is far below bf16's resolution, so only an fp32 master adds them up."""

    batches = 40

    def build(self):
        self.weight = torch.nn.Parameter(torch.full((300,), 1.003))  # which bf16 rounds to 1

    def loss(self, batch, rank):
        return -self.weight.sum() * (rank + 0.5)

    def optimizer(self, params):
        return torch.optim.SGD(params, lr=2.5e-4)


@pytest.mark.parametrize("fp32_gradients", [False, True])
@pytest.mark.parametrize("stage", STAGES)
def test_masters_start_unrounded_and_add_up_small_updates(stage, fp32_gradients):
    settings = {"strategy": {"fp32_gradients": fp32_gradients}, "trainer": {"precision": "bf16-true"}}
    for result in run_ranks(2, fit, TinySteps, 2, stage, **settings):
        # 1.013 rounds to 1 + 2/128; from a rounded start, 1.010 would round to 1 + 1/128.
        assert torch.equal(result["weights"]["weight"], torch.full((300,), 1 + 2 / 128, dtype=torch.bfloat16))


@pytest.mark.parametrize("stage", STAGES)
def test_masters_follow_weights_that_user_code_writes(stage):
    class Rewritten(TinySteps):
        def on_train_batch_end(self, outputs, batch, index):
            if batch == 30:
                self.weight.data[:100] = 5
                self.load_state_dict(
                    {"weight": self.weight.index_fill(0, torch.tensor(299), -3)}, strict=False
                )

    for result in run_ranks(2, fit, Rewritten, 2, stage, trainer={"precision": "bf16-true"}):
        assert result["weights"]["weight"].tolist() == [5] * 100 + [1 + 2 / 128] * 199 + [-3]


@pytest.mark.parametrize("stage", STAGES)
def test_fp32_gradients_keep_what_bf16_accumulation_loses(stage):
    class Accumulating(TinySteps):
        batches = 64

        def loss(self, batch, rank):
            return self.weight.sum() * (1024 if batch == 0 else 1)

        def on_before_optimizer_step(self, optimizer):
            self.seen = self.weight.grad[0].item()

    trainer = {"precision": "bf16-true", "accumulate_grad_batches": 64}
    for fp32_gradients, expected in ((True, (1024 + 63) / 64), (False, 1024 / 64)):
        results = run_ranks(2, fit, Accumulating, 2, stage, {"fp32_gradients": fp32_gradients}, trainer)
        assert results[0]["seen"] == expected


def with_fp16(case):
    class Overflowing(case):
        @classmethod
        def trainer_settings(cls):
            scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=2)
            return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)], "gradient_clip_val": 0.5}

        def loss(self, batch, rank):
            # One element on one rank overflows, so only one shard sees it.
            spike = self.head.bias[0] * 1e38 if (batch, rank) == (2, 1) else 0
            return super().loss(batch, rank) + spike

        def on_train_batch_end(self, *_):
            self.seen.append(self.trainer.precision_plugin.scaler.get_scale())

    return Overflowing


@pytest.mark.parametrize("case", [Case, Fused])
@pytest.mark.parametrize("stage", STAGES)
def test_all_ranks_skip_the_step_that_overflows_on_one(stage, case):
    expected = one_process(with_fp16(Case), 2)
    assert expected["seen"] == [256, 512, 256, 256, 512, 512]
    assert_same(run_ranks(2, fit, with_fp16(case), 2, stage), expected, tolerance=1e-4)


@pytest.mark.parametrize("stage", STAGES)
def test_bf16_true_stays_close_to_one_process(stage):
    assert_matches_one_process(Case, stage, 3, tolerance=0.01, trainer={"precision": "bf16-true"})
