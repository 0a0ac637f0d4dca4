import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from tests.checkpoint.test_checkpoints import Saved
from tests.gpu.support import OFFLOADED, PLAIN, TOLERANCE, on_each
from tests.support import hardware
from tests.support.training import assert_same, fit, one_process

pytestmark = pytest.mark.gpu

VARIANTS = PLAIN | {name: OFFLOADED[name] for name in ("zero2 cpu", "zero3 nvme", "fsdp2 cpu")}


def saving(folder, name):
    callback = ModelCheckpoint(folder, name, enable_version_counter=False)
    return {"enable_checkpointing": True, "callbacks": [callback]}


class WithDropout(Saved):
    batches = 2

    def setup(self, stage):
        torch.manual_seed(self.global_rank)

    def features(self, *args):
        return nn.functional.dropout(super().features(*args), 0.3)


@pytest.mark.parametrize(
    "form", [{}, {"state_dict_type": "sharded", "async_save": True}], ids=["file", "folder"]
)
def test_a_resume_is_exact(form, tmp_path):
    size = hardware.ranks(2)

    def straight_and_resumed(stage, settings):
        settings = settings | form
        fit(WithDropout, size, stage, settings, saving(tmp_path, "first"))
        resumed = fit(WithDropout, size, stage, settings, {"max_epochs": 2}, tmp_path / "first.ckpt")
        return fit(WithDropout, size, stage, settings, {"max_epochs": 2}), resumed

    for results in on_each(size, VARIANTS, straight_and_resumed).values():
        assert_same([resumed for _, resumed in results], results[0][0], tolerance=1e-7)


def test_a_folder_from_three_ranks_resumes_on_two_under_each_strategy(tmp_path):
    first, second = hardware.ranks(3), hardware.ranks(2)
    writer = {"zero3": (3, {"state_dict_type": "sharded"})}
    on_each(first, writer, lambda *variant: fit(Saved, first, *variant, saving(tmp_path, "first")))
    expected = one_process(Saved, 1, trainer={"max_epochs": 2})

    def resume(stage, settings):
        return fit(Saved, second, stage, settings, {"max_epochs": 2}, tmp_path / "first.ckpt")

    for results in on_each(second, PLAIN, resume).values():
        assert_same(results, expected, TOLERANCE)
