import bitsandbytes  # noqa: F401  (peft imports it later, which fails once a simulated GPU is visible)
import pytest

from tests.cli.test_export_hf import Tuned, assert_computes, bases, export, load, lora, train  # noqa: F401
from tests.gpu.support import OFFLOADED, PLAIN, on_each
from tests.support import hardware

pytestmark = pytest.mark.gpu

VARIANTS = {"zero2": PLAIN["zero2"]} | {name: OFFLOADED[name] for name in ("zero3 cpu", "fsdp2 cpu")}


def test_a_merged_export_computes_what_the_gpus_trained(bases, tmp_path):  # noqa: F811
    def run(stage, settings):
        module = Tuned(bases / "llama", lora())
        return train(module, tmp_path / str(stage), stage, state_dict_type="sharded", **settings)

    for name, logits in on_each(hardware.ranks(2), VARIANTS, run).items():
        assert_computes(load(export(tmp_path / str(VARIANTS[name][0]), "--merge")), logits[0], name)
