"""What people do with a model after a run works as under stock DDP, or raises with the way out."""

import copy
import io
import pickle
from contextlib import nullcontext
from unittest import mock

import lightning.pytorch as pl
import onnx
import pytest
import safetensors.torch
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

from lightning_dp.model import after_run
from tests.support.ranks import RankError, run_ranks
from tests.support.training import (
    STAGES,
    STRATEGIES,
    WIDTH,
    Case,
    block,
    make_strategy,
    make_trainer,
    one_process,
    weights_of,
)

SHARDING = (3, "fsdp2")


class Wrapper(pl.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return self.network(x)

    def train_dataloader(self):
        return DataLoader(torch.linspace(-1, 1, 8 * WIDTH).view(8, WIDTH), batch_size=2)

    def training_step(self, batch):
        return self(batch).square().mean()

    def test_step(self, batch):
        self(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(block(), block())


def trained(model, stage, **settings):
    trainer = make_trainer("auto" if stage is None else make_strategy(stage, **settings))
    trainer.fit(model)
    return model, trainer


def expected_weights(seed=0):
    return run_ranks(None, lambda: weights_of(trained(Wrapper(network(seed)), None)[0]))[0]


def assert_ordinary(model):
    fresh = Wrapper(network())
    for module, twin in zip(model.modules(), fresh.modules(), strict=True):
        assert type(module) is type(twin)
        assert vars(module).keys() == vars(twin).keys() or module is model
        assert not any(value for name, value in vars(module).items() if "hooks" in name)
    for param in model.parameters():
        assert type(param) is nn.Parameter and not vars(param)
        assert not (param._backward_hooks or param._post_accumulate_grad_hooks)
        assert param.untyped_storage().nbytes() == param.nbytes


def exports(model):
    """The weights as each way of saving or exporting gives them back."""
    x = torch.ones(2, WIDTH)
    safetensors.torch.save_model(model, "model.safetensors")
    torch.save(model.network, file := io.BytesIO())
    torch.onnx.export(model.network, (x,), "model.onnx", dynamo=False)
    in_onnx = onnx.load("model.onnx").graph.initializer
    of_the_network = [
        torch.load(io.BytesIO(file.getvalue()), weights_only=False).state_dict(),
        {each.name: torch.tensor(onnx.numpy_helper.to_array(each)) for each in in_onnx},
        torch.jit.trace(model.network, x).state_dict(),
    ]
    results = [
        safetensors.torch.load_file("model.safetensors"),
        model.to_torchscript().state_dict(),
        torch.export.export(model, (x,)).state_dict,
        *({f"network.{name}": value for name, value in each.items()} for each in of_the_network),
    ]
    return [{name: value.detach().clone() for name, value in each.items()} for each in results]


@pytest.mark.parametrize(
    ("stage", "how"),
    [
        *((stage, "by default") for stage in STAGES),
        ("fsdp2", "by argument"),
        *((stage, how) for stage in SHARDING for how in ("inside full_parameters", "as a copy")),
        (2, "inside full_parameters"),
    ],
)
def test_rank_zero_alone_saves_and_exports_an_ordinary_model(stage, how):
    def main():
        settings = {} if how == "by default" else {"unshard_after_run": how == "by argument"}
        model, trainer = trained(Wrapper(network()), stage, **settings)
        model = copy.deepcopy(model) if how == "as a copy" else model
        with trainer.strategy.full_parameters() if how == "inside full_parameters" else nullcontext():
            assert_ordinary(model)
            return exports(model) if trainer.is_global_zero else None

    expected = expected_weights()
    for weights in run_ranks(2, main)[0]:
        torch.testing.assert_close(dict(weights), expected)


@pytest.mark.parametrize("stage", SHARDING)
def test_a_peft_model_keeps_its_class_and_saves(stage):
    class Adapted(Wrapper):
        def training_step(self, batch):
            tokens = (batch.abs() * 9).long()
            return self.network(tokens, labels=tokens).loss

    def main():
        base = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=WIDTH, n_embd=8, n_layer=2, n_head=2))
        adapted = get_peft_model(base, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
        model, trainer = trained(Adapted(adapted), stage, unshard_after_run=False)
        duplicate = copy.deepcopy(model.network)
        assert type(duplicate) is PeftModel
        with trainer.strategy.full_parameters():
            if trainer.is_global_zero:
                model.network.save_pretrained("held")
                duplicate.save_pretrained("copied")
                return [
                    safetensors.torch.load_file(f"{f}/adapter_model.safetensors") for f in ("held", "copied")
                ]

    held, copied = run_ranks(2, main)[0]
    torch.testing.assert_close(held, copied, rtol=0, atol=0)
    assert all(value.any() for value in held.values())


def test_one_rank_that_lacks_memory_keeps_the_model_sharded_on_all():
    def main():
        is_short = torch.distributed.get_rank() == 1
        with mock.patch.object(after_run, "available_bytes", lambda: 100 if is_short else 2**40):
            model, _ = trained(Wrapper(network()), 3)
        return type(model.network[0][0].weight) is nn.Parameter, weights_of(model)

    for is_whole, weights in run_ranks(2, main):
        assert not is_whole
        torch.testing.assert_close(weights, expected_weights())


def load_on_rank_zero(stage, held, **settings):
    model, trainer = trained(Wrapper(network()), stage, **settings)
    with trainer.strategy.full_parameters() if held else nullcontext():
        if trainer.is_global_zero:
            model.load_state_dict(Wrapper(network(5)).state_dict())
    trainer.strategy.barrier()
    return weights_of(model)


EXPORTS = {
    "script": lambda model, _: model.to_torchscript(),
    "script one layer": lambda model, _: torch.jit.script(model.network[0]),
    "trace": lambda model, x: torch.jit.trace(model.network, x),
    "onnx": lambda model, x: torch.onnx.export(model.network, (x,), io.BytesIO(), dynamo=False),
    "export": lambda model, x: torch.export.export(model, (x,)),
    "strict export": lambda model, x: torch.export.export(model.network, (x,), strict=True),
}


@pytest.mark.parametrize("how", EXPORTS)
@pytest.mark.parametrize("stage", SHARDING)
def test_exporting_a_sharded_model_raises_with_the_way_out(stage, how):
    def main():
        model, trainer = trained(Wrapper(network()), stage, unshard_after_run=False)
        x = torch.ones(2, WIDTH)
        with pytest.raises(Exception, match=r"is sharded.*full_parameters"):
            EXPORTS[how](model, x)
        with trainer.strategy.full_parameters():
            EXPORTS[how](model, x)
        return weights_of(model)

    torch.testing.assert_close(run_ranks(2, main)[0], expected_weights())


@pytest.mark.parametrize("use", [nn.Module.state_dict, lambda model: model(torch.ones(WIDTH))])
@pytest.mark.parametrize("stage", SHARDING)
def test_a_rank_that_uses_a_sharded_model_after_the_others_have_left_is_told_the_way_out(stage, use):
    def main():
        model, trainer = trained(Wrapper(network()), stage, unshard_after_run=False)
        if trainer.is_global_zero:
            torch.save(use(model), io.BytesIO())

    with pytest.raises(RankError, match=r"this rank alone.*full_parameters"):
        run_ranks(2, main)


@pytest.mark.parametrize("stage", STAGES)
def test_rank_zero_alone_loads_into_its_own_model(stage):
    first, second = run_ranks(2, load_on_rank_zero, stage, held=False)
    torch.testing.assert_close(first, weights_of(Wrapper(network(5))))
    torch.testing.assert_close(second, expected_weights())


@pytest.mark.parametrize("stage", SHARDING)
def test_rank_zero_loads_into_a_sharded_model_only_inside_full_parameters(stage):
    with pytest.raises(RankError, match=r"some ranks.*full_parameters"):
        run_ranks(2, load_on_rank_zero, stage, held=False, unshard_after_run=False)
    for weights in run_ranks(2, load_on_rank_zero, stage, held=True, unshard_after_run=False):
        torch.testing.assert_close(weights, weights_of(Wrapper(network(5))))


@pytest.mark.parametrize("meanwhile", ["barrier", "test", "fit"])
@pytest.mark.parametrize(("stage", "is_whole"), [(2, True), (3, True), (3, False), ("fsdp2", False)])
def test_rank_zero_reads_one_model_while_the_others_wait_in_another_trainer(stage, is_whole, meanwhile):
    def main():
        first, _ = trained(Wrapper(network(1)), stage, unshard_after_run=is_whole)
        second, trainer = trained(Wrapper(network(2)), stage, unshard_after_run=is_whole)
        read = weights_of(copy.deepcopy(first)) if trainer.is_global_zero else None
        if meanwhile == "barrier":
            trainer.strategy.barrier()
        elif meanwhile == "test":
            trainer.test(second, second.train_dataloader(), verbose=False)
        else:
            trained(Wrapper(network(3)), stage, unshard_after_run=is_whole)
        return read

    torch.testing.assert_close(run_ranks(2, main)[0], expected_weights(1))


def test_rank_zero_alone_copies_a_model_that_keeps_its_optimizer():
    class Keeping(Wrapper):
        def configure_optimizers(self):
            self.kept = super().configure_optimizers()
            return self.kept

    def main(stage):
        model, trainer = trained(Keeping(network()), stage)
        return list(copy.deepcopy(model).kept.state.values()) if trainer.is_global_zero else None

    torch.testing.assert_close(run_ranks(2, main, 2)[0], run_ranks(None, main, None)[0])


@pytest.mark.parametrize(("stage", "is_whole"), [(3, True), (3, False), ("fsdp2", True), ("fsdp2", False)])
def test_a_network_trains_again_in_a_new_wrapper_and_both_trainers_save(stage, is_whole):
    def main(stage):
        shared, saved = network(), []
        for number in range(2):
            _, trainer = trained(Wrapper(shared), stage, unshard_after_run=is_whole)
            trainer.save_checkpoint(f"{number}.ckpt")
            checkpoint = torch.load(f"{number}.ckpt", weights_only=True)
            saved += [checkpoint["state_dict"], checkpoint["optimizer_states"][0]["state"]]
        return saved

    torch.testing.assert_close(run_ranks(2, main, stage)[1], run_ranks(None, main, None)[0])


class WithHyperparameters(Wrapper):
    def __init__(self, network, criterion):
        super().__init__(network)
        self.save_hyperparameters(logger=False)
        self.criterion = criterion

    def on_train_epoch_end(self):
        self.trainer.save_checkpoint("mid-run.ckpt")


@pytest.mark.parametrize("stage", STRATEGIES)
def test_modules_among_the_hyperparameters_save_and_open_without_pickled_code(stage):
    def main():
        _, trainer = trained(WithHyperparameters(network(), nn.MSELoss()), stage)
        trainer.save_checkpoint("after.ckpt")
        with torch.serialization.safe_globals([nn.Sequential, nn.Linear, nn.Tanh, nn.MSELoss, set]):
            return [
                weights_of(WithHyperparameters.load_from_checkpoint(path, weights_only=True))
                for path in ("mid-run.ckpt", "after.ckpt")
            ]

    torch.testing.assert_close(run_ranks(2, main)[0], [expected_weights()] * 2)


@pytest.mark.quick
@pytest.mark.parametrize("stage", STRATEGIES)
def test_a_trained_module_pickles(stage):
    def main():
        return weights_of(pickle.loads(pickle.dumps(trained(Case(2), stage)[0])))

    torch.testing.assert_close(run_ranks(2, main)[0], one_process(Case, 2)["weights"])


@pytest.mark.parametrize("stage", STRATEGIES)
def test_an_exception_on_all_ranks_leaves_the_whole_last_update(stage):
    class Failing(Case):
        def on_train_batch_end(self, _, batch, __):
            if batch == 2:
                raise ValueError

    def main():
        model = Failing(2)
        with pytest.raises(ValueError):
            make_trainer(make_strategy(stage) if torch.distributed.is_initialized() else "auto").fit(model)
        return weights_of(model)

    (expected,) = run_ranks(None, main)
    for weights in run_ranks(2, main):
        torch.testing.assert_close(weights, expected)


@pytest.mark.parametrize("stage", SHARDING)
def test_a_sharded_model_with_tied_weights_saves_with_transformers(stage):
    def main():
        torch.manual_seed(0)
        model = Wrapper(GPT2LMHeadModel(GPT2Config(vocab_size=40, n_embd=16, n_layer=2, n_head=2)))
        model.training_step = lambda _: model.network(torch.arange(5)[None]).logits.square().mean()
        _, trainer = trained(model, stage, unshard_after_run=False)
        model.network.save_pretrained(folder := f"rank{torch.distributed.get_rank()}")
        trainer.strategy.barrier()  # only rank 0 writes
        weights = weights_of(model.network)
        if torch.distributed.get_rank() == 0:
            assert "lm_head.weight" not in safetensors.torch.load_file(f"{folder}/model.safetensors")
            torch.testing.assert_close(weights_of(GPT2LMHeadModel.from_pretrained(folder)), weights)

    run_ranks(2, main)


@pytest.mark.parametrize("stage", SHARDING)
def test_a_call_after_a_run_in_mixed_precision_is_in_fp32(stage):
    def main():
        model, x = Wrapper(network()), torch.ones(2, WIDTH)
        make_trainer(make_strategy(stage, unshard_after_run=False), precision="bf16-mixed").fit(model)
        torch.testing.assert_close(model(x), copy.deepcopy(model)(x))

    run_ranks(2, main)


def test_a_change_of_dtype_inside_full_parameters_is_not_dropped():
    def main():
        model, trainer = trained(Wrapper(network()), "fsdp2")
        with trainer.strategy.full_parameters():
            model.half()

    with pytest.raises(RankError, match=r"cannot keep another dtype.*deepcopy"):
        run_ranks(2, main)


@pytest.mark.parametrize("stage", STRATEGIES)
def test_full_parameters_entered_on_one_rank_is_named(stage):
    def main():
        _, trainer = trained(Wrapper(network()), stage)
        with trainer.strategy.full_parameters() if trainer.is_global_zero else nullcontext():
            trainer.strategy.barrier()

    with pytest.raises(RankError, match=r"ranks \[0\] are at 'full parameters'"):
        run_ranks(2, main)
