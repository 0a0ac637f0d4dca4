"""`lightning_dp.pl` serves projects that import `pytorch_lightning`."""

import pickle
import sys
from importlib import import_module

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
import yaml
from torch.utils.data import DataLoader

import lightning_dp
import lightning_dp.pl
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, block, weights_of

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
PAIRS = [
    (lightning.pytorch, lightning_dp.pl, "lightning_dp"),
    (pytorch_lightning, lightning_dp, "lightning_dp.pl"),
]


def module_in(namespace):
    class Regression(namespace.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.blocks = torch.nn.Sequential(block(), block())

        def train_dataloader(self):
            return DataLoader(torch.randn(16, 12, generator=torch.Generator().manual_seed(1)), batch_size=2)

        def training_step(self, batch):
            return (self.blocks(batch) - batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    return Regression()


def test_both_have_the_same_names_and_no_class_of_the_other():
    assert lightning_dp.pl.__all__ == lightning_dp.__all__
    assert lightning_dp.pl.LAMB is lightning_dp.LAMB
    assert isinstance(
        pickle.loads(pickle.dumps(lightning_dp.pl.ZeROStrategy(3))), pytorch_lightning.strategies.Strategy
    )
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("lightning_dp.pl.") else ():
            origin = str(getattr(value, "__module__", ""))
            assert not origin.startswith(
                ("lightning.", "lightning_dp.strategies", "lightning_dp.callbacks", "lightning_dp.loop")
            )


@pytest.mark.parametrize("name", ["ldp_ddp", "ldp_zero3", "ldp_fsdp2", "ldp_diloco"])
def test_the_same_weights_and_checkpoints_across_namespaces(tmp_path, name):
    def train(namespace, ours, epochs, ckpt_path=None):
        callbacks = [ours.LRScaling(base_batch_size=2, warmup_steps=2), ours.ScalingEfficiency()]
        trainer = namespace.Trainer(strategy=name, devices=2, max_epochs=epochs, callbacks=callbacks, **QUIET)
        trainer.fit(model := module_in(namespace), ckpt_path=ckpt_path)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return {"weights": weights_of(model)}

    def both():
        train(lightning.pytorch, lightning_dp, 1)
        resumed = train(pytorch_lightning, lightning_dp.pl, 2, tmp_path / "1.ckpt")
        return resumed, train(lightning.pytorch, lightning_dp, 2)

    for resumed, expected in run_ranks(2, both):
        assert_same([resumed], expected)


@pytest.mark.parametrize(("namespace", "wrong", "right"), PAIRS)
def test_a_mix_names_the_import_to_use(namespace, wrong, right):
    with pytest.raises(ValueError, match=f"import it from `{right}`"):
        namespace.Trainer(strategy=wrong.ZeROStrategy(), **QUIET)

    def with_callbacks():
        for callback in (
            wrong.LRScaling(base_batch_size=2),
            wrong.ScalingEfficiency(),
            wrong.GradientNoiseScale(),
            wrong.WeightedLoss(),
        ):
            with pytest.raises(TypeError, match=f"import it from `{right}`"):
                namespace.Trainer(callbacks=[callback], max_epochs=1, **QUIET).fit(module_in(namespace))
            with pytest.raises(TypeError, match=f"import it from `{right}`"):
                namespace.Trainer(callbacks=callback, **QUIET)

    run_ranks(None, with_callbacks)


@pytest.mark.parametrize(("namespace", "wrong", "right"), PAIRS)
@pytest.mark.parametrize(
    ("setting", "name"), [("strategy", "ZeROStrategy"), ("callbacks", "ScalingEfficiency")]
)
def test_a_mix_in_a_config_is_refused(tmp_path, capsys, monkeypatch, namespace, wrong, right, setting, name):
    def parse(package):
        entry = {"class_path": f"{package}.{name}"}
        config = {"trainer": {**QUIET, setting: [entry] if setting == "callbacks" else entry}}
        (path := tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
        cli = import_module(f"{namespace.__name__}.cli")
        cli.LightningCLI(
            namespace.LightningModule, args=["--config", str(path)], run=False, seed_everything_default=False
        )

    monkeypatch.setattr(sys, "argv", ["train.py"])
    with pytest.raises(SystemExit):
        parse(wrong.__name__)
    assert f"{wrong.__name__}.{name} does not correspond to a subclass" in capsys.readouterr().err
    parse(right)


def test_another_version_of_pytorch_lightning_is_named(monkeypatch):
    monkeypatch.setattr(pytorch_lightning, "__version__", "1.9.5")
    monkeypatch.delitem(sys.modules, "lightning_dp.pl")
    with pytest.raises(ImportError, match=r"finds 1\.9\.5\. Run `pip install pytorch-lightning=="):
        import_module("lightning_dp.pl")


def test_only_the_glue_is_loaded_twice():
    with pytest.raises(ModuleNotFoundError):
        import_module("lightning_dp.pl.engine")
