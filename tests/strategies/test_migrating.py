"""The page on moving from Lightning's strategies covers their arguments, and its advice works."""

import inspect
import re

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import DeepSpeedPrecision, FSDPPrecision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict

from benchmarks import deepspeed_engine
from lightning_dp import BucketedDDPStrategy, FSDP2Strategy, ZeROStrategy
from lightning_dp.checkpoint.format import CheckpointError
from lightning_dp.checkpoint.opening import open_checkpoint
from tests.support.ranks import run_ranks
from tests.support.training import Case, make_trainer, weights_of


@pytest.mark.parametrize(
    ("stock", "ours"),
    [
        (DDPStrategy, BucketedDDPStrategy),
        (FSDPStrategy, FSDP2Strategy),
        (ModelParallelStrategy, FSDP2Strategy),
        (DeepSpeedStrategy, ZeROStrategy),
    ],
)
def test_each_stock_argument_is_documented_and_taken_or_replaced(pytestconfig, stock, ours):
    page = (pytestconfig.rootpath / "docs/migrating.md").read_text()
    for name, parameter in inspect.signature(stock).parameters.items():
        if name == "kwargs":
            continue
        assert f"`{name}`" in page
        try:
            ours(**{name: 1 if parameter.default == "auto" else parameter.default})
        except TypeError as error:
            assert re.search(f"has no argument `{name}`: \\w", str(error))


def test_advice_names_only_what_the_class_has():
    with pytest.raises(TypeError, match="It takes: ") as caught:
        BucketedDDPStrategy(nvme_path="/scratch")
    assert "offload_dir" not in str(caught.value)
    with pytest.raises(ValueError, match="BucketedDDPStrategy"):
        ZeROStrategy(stage=0)


@pytest.mark.parametrize("plugin", [DeepSpeedPrecision, FSDPPrecision])
@pytest.mark.parametrize("name", ["ldp_zero2", "ldp_fsdp2", "ldp_diloco"])
def test_another_strategys_precision_plugin_is_refused(name, plugin):
    with pytest.raises(ValueError, match=re.escape("use `Trainer(precision='bf16-true')`")):
        Trainer(strategy=name, accelerator="cpu", plugins=plugin("bf16-true"), logger=False)


def test_a_deepspeed_checkpoint_is_named_and_converts(tmp_path):
    folder = tmp_path / "deepspeed.ckpt"

    def save():
        model = Case(2)
        config = deepspeed_engine.build_config(2, batch_size=4)
        engine = deepspeed_engine.initialize(model, model.configure_optimizers(), config)
        engine.backward(model.loss(0, 0))
        engine.step()
        engine.save_checkpoint(folder, "checkpoint", {"pytorch-lightning_version": "2.6.0"})
        return weights_of(model)

    def convert():
        convert_zero_checkpoint_to_fp32_state_dict(folder, "weights.ckpt")
        return weights_of(Case.load_from_checkpoint("weights.ckpt", weights_only=False))

    expected = run_ranks(2, save)[0]
    with pytest.raises(CheckpointError, match="convert_zero_checkpoint_to_fp32_state_dict"):
        open_checkpoint(str(folder), weights_only=True)
    torch.testing.assert_close(run_ranks(None, convert)[0], expected)


@pytest.mark.parametrize("base", [BucketedDDPStrategy, ZeROStrategy, FSDP2Strategy])
def test_a_subclass_keeps_its_hooks_around_backward(base):
    class Mine(base):
        def pre_backward(self, loss):
            self.lightning_module.seen.append("before")

        def post_backward(self, loss):
            self.lightning_module.seen.append("after")

    def main():
        make_trainer(Mine()).fit(model := Case(2))
        return model.seen

    assert run_ranks(2, main) == [["before", "after"] * Case.batches] * 2
