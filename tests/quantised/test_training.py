"""Frozen quantised weights of torchao and bitsandbytes train as they do in one process."""

import copy
import warnings
import weakref
from unittest import mock

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.data import DataLoader

from lightning_dp.engine.quantised.blocks import ByteBlock
from lightning_dp.engine.quantised.component import ShardedComponent
from lightning_dp.engine.quantised.module import has_sharded_components
from lightning_dp.engine.quantised.weights import quantised_weights
from tests.gpu.support import PLAIN, on_each
from tests.quantised.cases import Block, QLoRA, assert_match, bnb, nf4, state_of, train
from tests.support.ranks import run_ranks
from tests.support.training import make_strategy, make_trainer

SHARDING = {name: PLAIN[name] for name in ("zero3", "fsdp2")}


def test_every_kind_trains_under_every_strategy():
    assert_match(QLoRA, PLAIN)


class BuiltLate(QLoRA):
    """Each rank draws other weights, of which rank 0's count."""

    kinds = ("nf4", "int8", "bnb nf4 in fp32", "bnb int8")

    def build(self):
        del self.blocks, self.head

    def configure_model(self):
        self.seed = self.global_rank
        super().build()


def test_weights_made_in_configure_model_train_with_recomputation():
    settings = {"activation_checkpointing_policy": {Block}}
    assert_match(BuiltLate, {stage: (stage, settings) for stage in (2, 3, "fsdp2")}, size=3)


class Mixed(QLoRA):
    kinds = ("nf4", "int8", "bnb nf4 in fp32", "bnb nf4 in bf16", "bnb int8")


def test_autocast_reaches_the_kernels():
    assert_match(Mixed, {"zero3": PLAIN["zero3"]}, size=1, precision="bf16-mixed")
    assert_match(Mixed, {"fsdp2": PLAIN["fsdp2"]}, atol=3e-3, precision="bf16-mixed")  # it gathers in bf16


class QuantisedEarly(Mixed):
    """In one process, the cast to bf16 would ruin the bytes that it stores as fp32."""

    def build(self):
        super().build()
        self.to("cpu")


def test_a_true_precision_leaves_packed_bytes_alone():
    expected = {name: part for name, part in state_of(QuantisedEarly()).items() if part.dtype == torch.uint8}

    def run(stage, settings):
        return train(QuantisedEarly, 2, stage, settings, {"precision": "bf16-true"})

    for name, results in on_each(2, {"ddp": (0, {}), **SHARDING}, run).items():
        for result in results:
            assert all(torch.equal(result[key], part) for key, part in expected.items()), name
            assert all(value.isfinite().all() for value in result.values()), name


class Uneven(QLoRA):
    """The ranks run different blocks, and validate between the steps."""

    batches = 4
    kinds = ("nf4", "bnb nf4 in bf16", "bnb int8")

    def features(self, x, batch=0, rank=0):
        x = self.embed(x)
        for number, block in enumerate(self.blocks):
            x = x if batch == 3 and number == rank else x + block(x)
        return x

    def validation_step(self, batch):
        self.loss(batch, self.global_rank)

    def val_dataloader(self):
        return DataLoader(range(1 + self.global_rank), batch_size=None)


class NeverValidated(Uneven):
    """On some CPUs, bitsandbytes loses the gradients of a layer that has once run in eval mode."""

    def val_dataloader(self):
        return []


def test_ranks_may_run_different_blocks_and_validate():
    assert_match(Uneven, {"ddp": (0, {}), **SHARDING}, oracle=NeverValidated, max_epochs=2)


class Measured(QLoRA):
    kinds = ("nf4", "int8", "bnb nf4 in bf16", "bnb int8")

    def build(self):
        super().build()
        self.blocks.extend(self.make_block() for _ in range(3))
        self.to("cpu")
        parts = [part for weight in quantised_weights(self) for part in weight.components().values()]
        self.base = sum(part.nbytes for part in parts)
        self.storages = weakref.WeakSet(part.untyped_storage() for part in parts)
        """Those of the original components, the shards and the gathered blocks."""

    def share_held(self):
        return sum(storage.nbytes() for storage in self.storages) / self.base

    def on_before_backward(self, _):
        self.after_forward = self.share_held()

    def on_train_batch_end(self, *_):
        self.between_steps = self.share_held()


def test_a_rank_holds_its_share_and_at_most_two_blocks():
    def run(stage, settings):
        def start_gather(block, original=ByteBlock.start_gather):
            full, pending = original(block)
            model.storages.update([full.untyped_storage(), block._shard.untyped_storage()])
            return full, pending

        model = Measured(4)
        with mock.patch.object(ByteBlock, "start_gather", start_gather):
            make_trainer(make_strategy(stage, transport="native", **settings), max_steps=2).fit(model)
        return model.between_steps, model.after_forward

    for name, results in on_each(4, SHARDING, run).items():
        for between_steps, after_forward in results:
            assert 0.24 < between_steps < 0.27, name
            assert after_forward < 0.27 + 2 / 5, name


class Copyable(QLoRA):
    """torchao cannot copy an NF4 weight this small."""

    kinds = ("bnb int8", "int8", "bnb nf4 in fp32")


def test_a_sharded_model_can_be_copied_edited_and_used_again():
    def run(stage, settings):
        model = Copyable(2)
        trainer = make_trainer(make_strategy(stage, unshard_after_run=False, **settings))
        trainer.fit(model)
        x, layers = torch.ones(2, 12), [layer.base for layer in model.blocks[0].layers]
        before, copied = model(x).detach(), copy.deepcopy(model)
        assert not any(map(has_sharded_components, copied.parameters()))
        torch.testing.assert_close(copied(x), before)
        with pytest.raises(RuntimeError, match="sharded, and cannot be edited"):
            layers[1].weight.scale.mul_(2)
        with pytest.raises(RuntimeError, match="wrote different values"):
            layers[1].weight.scale.copy_(layers[1].weight.scale + trainer.global_rank)
        with trainer.strategy.full_parameters():
            assert type(layers[2].weight) is bnb.nn.Params4bit
            for each in (copied, model)[: 2 - trainer.global_rank]:
                each.blocks[0].layers[1].base.weight.scale.mul_(2)
                each.blocks[0].layers[2].base.weight.quant_state.state2.absmax.mul_(2)
        assert all(has_sharded_components(layer.weight) for layer in layers)
        torch.testing.assert_close(model(x), copied(x))
        assert not torch.allclose(model(x), before)
        for next_stage in (stage, 2):
            make_trainer(make_strategy(next_stage)).fit(model)
        assert not any(map(has_sharded_components, model.parameters()))
        make_trainer(make_strategy(0)).fit(copied)
        make_trainer(make_strategy(0)).fit(copied)
        torch.testing.assert_close(state_of(model), state_of(copied), rtol=0, atol=1e-5)

    on_each(2, SHARDING, run)


def test_the_process_that_forks_the_ranks_gets_the_trained_model():
    def run(stage):
        model = Mixed(2)
        make_trainer(make_strategy(stage, start_method="fork", unshard_after_run=False), devices=2).fit(model)
        return state_of(model)

    (expected,) = run_ranks(None, train, Mixed, 2, None)
    for stage in (3, "fsdp2"):
        torch.testing.assert_close(run_ranks(None, run, stage), [expected], rtol=0, atol=1e-5)


class Compiled(QLoRA):
    batches = 2
    kinds = ("nf4", "bnb fp4")


def test_no_compiled_graph_is_given_a_sharded_component():
    def run():
        inputs = []

        def compiler(graph, _):
            return make_boxed_func(lambda *args: inputs.extend(args) or graph(*args))

        result = train(Compiled, 2, "fsdp2", {"compile": {"backend": aot_autograd(fw_compiler=compiler)}})
        assert inputs and not any(isinstance(each, ShardedComponent) for each in inputs)
        return result

    expected = run_ranks(None, train, Compiled, 2, None)
    torch.testing.assert_close(run_ranks(2, run), expected * 2, rtol=0, atol=1e-5)


class Trainable(Mixed):
    def build(self):
        super().build()
        self.blocks[1].layers[0].base.weight.requires_grad_(True)


class WithTable(Mixed):
    def build(self):
        super().build()
        self.table = nn.Parameter(torch.zeros(256, 256, dtype=torch.int64), requires_grad=False)
        self.large = nn.Linear(256, 256)
        self.quantised = nf4(nn.Linear(256, 256))


def test_a_trainable_weight_is_refused_and_a_whole_one_is_named():
    def run(stage, settings):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(WithTable, 2, stage, trainer={"max_steps": 1})
        with pytest.raises(
            ValueError, match=r"'blocks\.1\.layers\.0\.base\.weight' is quantised and requires"
        ):
            train(Trainable, 2, stage)
        return [str(each.message) for each in caught if "not sharded" in str(each.message)]

    outcomes = on_each(2, {"ddp": (0, {}), **SHARDING}, run)
    assert outcomes.pop("ddp") == [[], []]
    for (message,), on_second_rank in outcomes.values():
        assert "0.5 MiB of them: 'table'." in message and not on_second_rank
