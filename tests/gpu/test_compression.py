import pytest

from lightning_dp.compression import PowerSGD
from tests.engine.test_compression import Linear, OneBit, distance
from tests.gpu.support import on_each
from tests.support import hardware
from tests.support.training import fit, weights_of

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*keeps a residual")]


def assert_like_on_cpus(case, variants, monkeypatch):
    size = hardware.ranks(3)

    def train():
        return on_each(size, variants, lambda stage, settings: fit(case, size, stage, settings))

    on_gpus = train()
    monkeypatch.setattr(hardware, "accelerator", "cpu")
    start = weights_of(case(size))
    for name, (expected, *_) in train().items():
        for result in on_gpus[name]:
            assert distance(result["weights"], on_gpus[name][0]["weights"]) == 0, name
            moved = distance(start, expected["weights"])
            assert distance(result["weights"], expected["weights"]) < 0.02 * moved, name


@pytest.mark.parametrize("stage", [0, 2])
def test_nccl_gives_what_gloo_does(stage, monkeypatch):
    codecs = ["bf16", "fp16", "fp8", "int8", "int4", "topk", *([] if stage else [PowerSGD(2)])]
    assert_like_on_cpus(Linear, {str(c): (stage, {"compression": c}) for c in codecs}, monkeypatch)


def test_rounded_weights(monkeypatch):
    settings = {"compression": "int8", "weight_compression": "int8"}
    variants = {"resident": (3, settings), "offloaded": (3, settings | {"offload_parameters": "cpu"})}
    assert_like_on_cpus(Linear, variants, monkeypatch)


def test_one_bit_adam(monkeypatch):
    assert_like_on_cpus(OneBit, {"ddp": (0, {})}, monkeypatch)
