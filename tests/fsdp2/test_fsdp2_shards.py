"""What user code can do with FSDP2's shards, in the modes and at the times that the scenarios leave out."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from tests.fsdp2.test_fsdp2 import MODES, Clipped, assert_matches
from tests.support.ranks import RankError, run_ranks
from tests.support.training import WIDTH, Case, fit, make_strategy, make_trainer

INPUT = torch.ones(1, WIDTH)


class Meddled(Clipped):
    """Reads, writes and differentiates weights outside their blocks, and has one that stays whole."""

    batches = 4

    def build(self):
        super().build()
        self.scale = nn.Parameter(torch.tensor(1.5))

    def loss(self, batch, rank):
        return super().loss(batch, rank) * self.scale + self.blocks[rank % 2][3].weight.square().mean()

    def optimizer(self, params):
        return torch.optim.Adafactor(params)

    def on_train_batch_end(self, *_):
        self.blocks[0][1].weight.data[-1].mul_(0.5)
        self.blocks[1][3].weight.data.add_(torch.linspace(0, 0.01, 22))
        self.seen.append(self.blocks[1][1].weight.detach().norm())


@pytest.mark.parametrize("mode", ["no_shard", "hybrid_shard", "tensor_parallel", "cpu_offload", "compile"])
def test_shards_act_as_whole_tensors(mode):
    ranks, strategy = MODES[mode]
    assert_matches(Meddled, ranks, **strategy)


def test_a_weight_read_outside_its_block_has_the_models_precision():
    class Outside(Case):
        batches = 2

        def features(self, x, batch=0, rank=0):
            product = self.blocks[0][2].weight @ self.blocks[1][0].weight
            self.seen.append(product.dtype)
            return super().features(x) @ product

    results = run_ranks(2, fit, Outside, 2, "fsdp2", trainer={"precision": "bf16-true"})
    assert results[0]["seen"] == [torch.bfloat16] * 2


def test_muons_momentum_stays_sharded_and_resumes():
    class WithMuon(Case):
        batches = 2

        def configure_optimizers(self):
            return torch.optim.Muon([param for param in self.parameters() if param.ndim == 2])

        def on_train_end(self):
            state = self.trainer.optimizers[0].state[self.blocks[0][2].weight]
            assert state["momentum_buffer"].to_local().shape == (WIDTH // 2, WIDTH + 7)

    def train(epochs, resume=None):
        trainer = make_trainer(make_strategy("fsdp2"), max_epochs=epochs)
        trainer.fit(model := WithMuon(2), ckpt_path=resume)
        trainer.save_checkpoint(f"{epochs}.ckpt")
        return model.head.weight.detach().clone()

    _, uninterrupted, resumed = run_ranks(2, lambda: (train(1), train(2), train(2, "1.ckpt")))[0]
    assert torch.equal(resumed, uninterrupted)


def test_copies_and_checkpoints_of_a_trained_model_are_ordinary():
    def run():
        model = Case(2)
        model.on_save_checkpoint = lambda checkpoint: checkpoint.update(extra=[model.head.state_dict()])
        strategy = make_strategy("fsdp2", compile={"backend": "eager"})
        trainer = make_trainer(strategy, limit_train_batches=1)
        trainer.fit(model)
        trainer.save_checkpoint("model.ckpt")
        copies = [copy.deepcopy(model)]
        if dist.get_rank() == 0:
            torch.save(model.blocks, file := io.BytesIO())
            copies.append(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
            assert torch.equal(torch.load("model.ckpt")["extra"][0]["weight"], copies[0].head.weight)
        trainer.strategy.barrier()
        assert not any(isinstance(param, DTensor) for other in copies for param in other.parameters())
        assert type(copies[0].blocks[0]) is nn.Sequential
        with torch.no_grad():
            assert torch.equal(copies[0](INPUT), model.to("cpu", torch.float32)(INPUT))
        with torch.inference_mode():
            before, model.head.weight.data = model.head.weight.data, torch.ones(3, WIDTH)
            model.head.weight.data[0].zero_()
            assert model.head.weight.sum() == 2 * WIDTH and torch.equal(before, copies[0].head.weight)
        with pytest.raises(RuntimeError, match=r"'blocks.0.0.weight' is sharded.*deepcopy"):
            model.half()

    run_ranks(2, run)


def test_a_compiled_module_trains():
    def run():
        model = Case(2)
        make_trainer(make_strategy("fsdp2")).fit(torch.compile(model, backend="aot_eager"))
        return model.blocks[0][0].weight.detach().clone()

    expected = run_ranks(None, fit, Case, 2, None)[0]["weights"]["blocks.0.0.weight"]
    torch.testing.assert_close(run_ranks(2, run), [expected] * 2, rtol=0, atol=1e-5)


class ChangedOnOneRank(Case):
    def on_train_batch_end(self, *_):
        if self.trainer.is_global_zero:
            self.head.weight.data.mul_(2)


class SecondParameterOnAShard(Case):
    def on_train_start(self):
        self.twin = nn.Parameter(self.head.weight)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (ChangedOnOneRank, "Only some ranks are changing 'head.weight'.*ldp_ddp"),
        (SecondParameterOnAShard, "shares the memory of 'head.weight'.*ldp_ddp"),
    ],
)
def test_refused(case, message):
    with pytest.raises(RankError, match=message):
        run_ranks(2, fit, case, 2, "fsdp2")
