"""torchao's and bitsandbytes' optimizers give the weights and the state of one process, bit for bit."""

import bitsandbytes
import pytest
import torch
import torchao.optim
import transformers

from lightning_dp.checkpoint.format import CheckpointError
from lightning_dp.checkpoint.opening import export_full, open_checkpoint
from lightning_dp.comm.errors import RanksDisagreeError
from tests.engine.test_offload import offloading
from tests.support.quantised_optimizers import (
    SHAPES,
    ExactGradients,
    assert_equal,
    optimizer_named,
    train,
)
from tests.support.ranks import run_ranks
from tests.support.training import Case, assert_same, fit

LIBRARIES = ("torchao.Adam8bit", "bnb.Adam8bit")
FOLDER = {"state_dict_type": "sharded"}


def alone(function):
    return run_ranks(None, function)[0]


@pytest.mark.parametrize("name", LIBRARIES)
def test_it_resumes_at_another_world_size_and_under_another_strategy(name, tmp_path):
    def run(stage, epochs, settings=None, **paths):
        paths = {key: tmp_path / str(path) for key, path in paths.items()}
        return train(ExactGradients(optimizer_named(name)), stage, epochs, settings, **paths)

    savers = {
        "ddp": (0, FOLDER),
        "zero1": (1, {}),
        "zero2": (2, FOLDER | offloading("nvme")),
        "zero3": (3, {}),
        "fsdp2": ("fsdp2", FOLDER),
    }
    loaders = {"stock": "fsdp2", "ddp": 3, "zero1": 0, "zero2": "fsdp2", "zero3": 1, "fsdp2": 2}
    expected = alone(lambda: (run(None, 1, save="stock"), run(None, 2))[1])
    run_ranks(2, lambda: [run(stage, 1, settings, save=key) for key, (stage, settings) in savers.items()])
    for results in run_ranks(3, lambda: {key: run(stage, 2, resume=key) for key, stage in loaders.items()}):
        for key, result in results.items():
            assert_equal(result, expected, f"from {key}")
            assert result["bytes"] < 0.45 * expected["bytes"] or loaders[key] == 0
    assert expected["bytes"] < 3.5 * sum(torch.Size(shape).numel() for shape in SHAPES)  # fp32 takes 8

    export_full(open_checkpoint(str(tmp_path / "fsdp2"), weights_only=True), str(tmp_path / "exported"))
    for result in alone(lambda: [run(None, 2, resume=key) for key in ("zero3", "exported")]):
        assert_equal(result, expected, "in one process")


KINDS = {
    "torchao.AdamW8bit": {"block_size": 96},
    "torchao.AdamW4bit": {},
    "torchao.AdamWFp8": {},
    "bnb.PagedAdamW8bit": {"min_8bit_size": 256},
    "bnb.Lion8bit": {},
    "bnb.SGD8bit": {"momentum": 0.9},
    "bnb.AdamW32bit": {},
    "bnb.LAMB8bit": {},
    "bnb.AdEMAMix8bit": {},
}


def test_the_other_optimizers_of_both_libraries(tmp_path):
    def run(name, stage, epochs, settings=None, **paths):
        model = ExactGradients(optimizer_named(name, **KINDS[name]), (*SHAPES[:2], SHAPES[-2]))
        return train(model, stage, epochs, settings, **paths)

    def resume_each():
        for name in KINDS:
            held = run(name, 2, 1, FOLDER, save=tmp_path / name)["bytes"]
            assert held < 0.7 * expected[name]["bytes"], name
        return {name: run(name, "fsdp2", 2, resume=tmp_path / name) for name in KINDS}

    expected = alone(lambda: {name: run(name, None, 2) for name in KINDS})
    for results in run_ranks(2, resume_each, deadline=200):
        for name, result in results.items():
            assert_equal(result, expected[name], name)
            is_sharded = result["bytes"] < 0.7 * expected[name]["bytes"]
            assert is_sharded == (name not in ("bnb.LAMB8bit", "bnb.AdEMAMix8bit")), name


class Restless(ExactGradients):
    """It has a `channels_last` weight and a late group, and it reads and reloads the optimizer's state."""

    def __init__(self, make_optimizer):
        super().__init__(make_optimizer, ((64, 68), (2, 2304), (300,), (32, 16, 3, 3)))
        self.blocks[3].to(memory_format=torch.channels_last)

    def configure_optimizers(self):
        return self.make_optimizer(self.blocks[1:].parameters())

    def on_train_epoch_start(self):
        (optimizer,) = self.trainer.optimizers
        if self.current_epoch == 1:
            optimizer.add_param_group({"params": [self.blocks[0].weight]})
            self.zero_grad()
            assert all(values["step"] == 2 for values in optimizer.state.values())
            optimizer.load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("name", LIBRARIES)
def test_changes_in_mid_run(name):
    def run(stage, settings=None):
        return train(Restless(optimizer_named(name)), stage, 2, settings)

    variants = [(0,), (1,), (3, offloading("cpu", "cpu")), ("fsdp2", {"unshard_after_run": True})]
    expected = alone(lambda: run(None))
    for results in run_ranks(2, lambda: [run(*variant) for variant in variants]):
        for variant, result in zip(variants, results, strict=True):
            assert_equal(result, expected, variant)


def test_replicas_of_shards_and_background_saves(tmp_path):
    def run(stage, epochs, settings=None, **paths):
        return train(ExactGradients(optimizer_named(LIBRARIES[0])), stage, epochs, settings, **paths)

    class Saving(ExactGradients):
        def on_train_end(self):
            self.trainer.save_checkpoint(tmp_path / "hybrid")

    def hybrid():
        settings = {"sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, 2), "async_save": True}
        train(Saving(optimizer_named(LIBRARIES[0])), "fsdp2", 1, settings)
        return run("fsdp2", 2, settings, resume=tmp_path / "hybrid")

    expected = alone(lambda: run(None, 2))
    for result in run_ranks(4, hybrid):
        assert_equal(result, expected, "hybrid")


@pytest.mark.parametrize("name", LIBRARIES)
def test_16_bit_weights_step_as_their_masters_would(name, tmp_path):
    def run(stage, epochs, precision="bf16-true", **paths):
        return train(ExactGradients(optimizer_named(name)), stage, epochs, precision=precision, **paths)

    def resume():
        run(0, 1, save=tmp_path / "ddp")
        return run(2, 2, resume=tmp_path / "ddp")

    expected = alone(lambda: run(None, 2, "32-true"))
    expected["weights"] = {key: weight.bfloat16() for key, weight in expected["weights"].items()}
    for result in run_ranks(2, resume):
        assert_equal(result, expected, "bf16")


class Overriding(ExactGradients):
    """Its tensors ask for 32-bit state in each of bitsandbytes' three ways."""

    def __init__(self):
        super().__init__(optimizer_named("bnb.AdamW8bit"))
        manager = bitsandbytes.optim.GlobalOptimManager.get_instance()
        manager.initialize()
        manager.register_module_override(self.blocks[0], "weight", {"optim_bits": 32})
        manager.override_config(self.blocks[1].weight, "optim_bits", 32)
        manager.register_parameters(self.parameters())
        del manager.pid2config[id(self.blocks[1].weight)]  # so that only its position is known
        manager.override_config(self.blocks[3].weight, key_value_dict={"optim_bits": 32, "lr": 0.1})


def test_overrides_of_bitsandbytes():
    expected = alone(lambda: train(Overriding(), None, 1))
    assert sum(tensor.dtype == torch.uint8 for tensor in expected["state"].values()) == 4
    for results in run_ranks(2, lambda: [train(Overriding(), stage, 1) for stage in (1, 3, "fsdp2")]):
        for result in results:
            assert_equal(result, expected, "overrides")


class Llama(Case):
    batches = 3

    def build(self):
        del self.blocks, self.head
        sizes = {"vocab_size": 101, "hidden_size": 64, "intermediate_size": 100, "num_attention_heads": 2}
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True)
        self.model = transformers.LlamaForCausalLM(config)

    @classmethod
    def trainer_settings(cls):
        return {"gradient_clip_val": 0.5}

    def loss(self, batch, rank):
        tokens = torch.randint(101, (2, 8), generator=torch.Generator().manual_seed(10 * batch + rank))
        return self.model(tokens, labels=tokens).loss


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_language_model(name):
    class Quantised(Llama):
        def optimizer(self, params):
            return optimizer_named(name, eps=0.01, weight_decay=0)(params)

    def run(stage):
        with torch.compiler.set_stance("force_eager"):
            return fit(Quantised, 2, stage)

    expected = alone(lambda: run(None))
    for results in zip(*run_ranks(2, lambda: [run(stage) for stage in (3, "fsdp2")]), strict=True):
        assert_same(results, expected, tolerance=1e-4)


class Logging(torchao.optim.Adam8bit):
    def step(self, closure=None):
        return super().step(closure)


def test_what_cannot_be_sharded_says_so(tmp_path):
    def error_of(model, stage, *args, **kwargs):
        with pytest.raises((ValueError, CheckpointError)) as caught:
            train(model, stage, 2, *args, **kwargs)
        return str(caught.value)

    def run():
        with pytest.warns(UserWarning, match="Logging steps unsharded, since your code has changed a method"):
            train(ExactGradients(Logging), 2, 1, save=tmp_path / "subclass")
        resumed = train(ExactGradients(Logging), 2, 2, resume=tmp_path / "subclass")
        assert "overrides a method" in error_of(ExactGradients(Logging), "fsdp2")

        theirs = ExactGradients(bitsandbytes.optim.Adam8bit)
        assert "so it is not bitsandbytes.Adam8bit" in error_of(theirs, 2, resume=tmp_path / "subclass")
        other_blocks = ExactGradients(optimizer_named("torchao.Adam8bit", block_size=128))
        assert "state 'scale' of" in error_of(other_blocks, "fsdp2", resume=tmp_path / "subclass")

        split = Case()
        split.optimizer = torchao.optim.AdamW8bit
        plan = {"tensor_parallel_size": 2, "tensor_parallel_plan": {"blocks.*.2": "colwise_gather_output"}}
        split.compiles = False
        assert "tensor parallelism would cut" in error_of(split, "fsdp2", plan)

        rounding = ExactGradients(optimizer_named("torchao.Adam8bit", bf16_stochastic_round=True)).bfloat16()
        assert "round it differently" in error_of(rounding, "fsdp2", {"sharding_strategy": "NO_SHARD"})
        return resumed

    expected = alone(lambda: train(ExactGradients(Logging), None, 2))
    for result in run_ranks(2, run):
        assert_equal(result, expected, "a subclass")


@pytest.mark.parametrize("stage", [2, "fsdp2"])
def test_user_code_cannot_mistake_a_shard_of_the_state_for_all_of_it(stage):
    class Reading(ExactGradients):
        def on_train_epoch_end(self):
            (optimizer,) = self.trainer.optimizers
            with pytest.raises(RuntimeError, match="only pieces of"):
                optimizer.state[self.blocks[0].weight]["exp_avg"].dequantize()
            if self.global_rank == 0:
                optimizer.state[self.blocks[0].weight]["step"] += 1

    def run():
        with pytest.raises(RanksDisagreeError, match="Only some ranks have changed"):
            train(Reading(optimizer_named(LIBRARIES[0])), stage, 2)

    run_ranks(2, run)
