"""Quantised weights are saved, and resume at another world size under another strategy."""

import pytest
import torch

from lightning_dp.checkpoint.format import CheckpointError
from lightning_dp.checkpoint.opening import export_full, open_checkpoint
from tests.quantised.cases import KINDS, QLoRA, bnb, bnb_layer, state_of, train
from tests.support.ranks import run_ranks

SAVES = {
    "zero3 file": (3, {}),
    "zero3 folder": (3, {"state_dict_type": "sharded", "unshard_after_run": False}),
    "fsdp2 file": ("fsdp2", {}),
    "fsdp2 folder": ("fsdp2", {"state_dict_type": "sharded"}),
    "ddp folder": (0, {"state_dict_type": "sharded"}),
    "adapters": ("fsdp2", {"save_trainable_only": True}),
}
RESUMES = [
    ("zero3 file", "fsdp2"),
    ("zero3 folder", 1),
    ("zero3 folder", "fsdp2"),
    ("fsdp2 file", 0),
    ("fsdp2 folder", 3),
    ("ddp folder", 3),
]


class SameData(QLoRA):
    """Any number of ranks trains it alike."""

    batches = 1

    def over_ranks(self, loss, batch):
        return loss(batch, 0)


class OtherBase(SameData):
    seed = 1


class OtherScales(SameData):
    def build(self):
        super().build()
        self.blocks[0].layers[4].base.weight.data.mul_(2)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantised")

    def save_all():
        return [train(SameData, 2, *how, save_to=folder / name) for name, how in SAVES.items()][-1]

    return folder, run_ranks(2, save_all)[0]


def test_a_resume_takes_all_components_from_the_checkpoint(saved):
    folder, two_epochs = saved[0], {"max_epochs": 2}

    def resume_all():
        results = [train(OtherBase, 3, stage, None, two_epochs, folder / name) for name, stage in RESUMES]
        return [*results, train(SameData, 3, 3, None, two_epochs, folder / "adapters")]

    (expected,) = run_ranks(None, train, SameData, 1, None, trainer=two_epochs)
    for results in run_ranks(3, resume_all):
        torch.testing.assert_close(results, [expected] * len(results), rtol=0, atol=1e-5)


def test_a_checkpoint_holds_what_the_state_dict_of_one_process_does(saved, tmp_path):
    folder, trained = saved
    export_full(open_checkpoint(str(folder / "fsdp2 folder"), True), str(tmp_path / "exported"))
    for path in (folder / "zero3 file", folder / "fsdp2 file", tmp_path / "exported"):
        weights, model = torch.load(path, weights_only=True)["state_dict"], SameData().to("cpu")
        own = model.state_dict()
        assert [(key, type(value)) for key, value in weights.items()] == [
            (k, type(v)) for k, v in own.items()
        ]
        assert all(torch.equal(weights[key], own[key]) for key in own if "absmax" in key or "SCB" in key)
        model.load_state_dict(weights, strict=False)  # bitsandbytes does not expect its own keys
        torch.testing.assert_close(state_of(model), trained, rtol=0, atol=1e-5)
    assert not any(".base." in key for key in torch.load(folder / "adapters")["state_dict"])


def test_another_base_or_another_quantisation_is_refused(saved, monkeypatch):
    def resume():
        with pytest.raises(
            CheckpointError, match=r"leaves out the frozen 'blocks\.0\.layers\.4\.base\.weight'"
        ):
            train(OtherScales, 1, 3, ckpt_path=saved[0] / "adapters")
        monkeypatch.setitem(KINDS, "bnb fp4", bnb_layer(bnb.nn.LinearNF4, compress_statistics=False))
        with pytest.raises(CheckpointError, match="is not quantised there as it is here"):
            train(SameData, 1, 0, ckpt_path=saved[0] / "zero3 file")

    run_ranks(1, resume)
