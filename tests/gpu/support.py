"""What the GPU tests share. Many runs share one set of ranks, since a real GPU takes seconds to start."""

import torch
from lightning.pytorch.plugins import MixedPrecision

from tests import simulated_gpu
from tests.engine.test_offload import offloading
from tests.support import hardware
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, assert_trained, fit, one_process

TOLERANCE = 1e-4
PLAIN = {"ddp": (0, {}), "zero1": (1, {}), "zero2": (2, {}), "zero3": (3, {}), "fsdp2": ("fsdp2", {})}
OFFLOADED = {
    "zero1 cpu": (1, offloading("cpu")),
    "zero2 cpu": (2, offloading("cpu")),
    "zero2 nvme": (2, offloading("nvme")),
    "zero3 cpu": (3, offloading("cpu", "cpu")),
    "zero3 weights only": (3, offloading(None, "cpu")),
    "zero3 nvme": (3, offloading("nvme", "nvme")),
    "fsdp2 cpu": ("fsdp2", {"cpu_offload": True}),
}


def on_each(world_size, variants, function):
    """By variant, each rank's `function(stage, settings)`."""

    def run_all():
        results = {}
        for name, (stage, settings) in variants.items():
            try:
                results[name] = function(stage, settings)
                simulated_gpu.finish()
            except Exception as error:
                raise RuntimeError(f"under {name}") from error
        return results

    by_rank = run_ranks(world_size, run_all, deadline=240)
    return {name: [results[name] for results in by_rank] for name in variants}


def assert_match_one_process(case, variants=PLAIN, ranks=2, tolerance=TOLERANCE, oracle=None, **trainer):
    size = hardware.ranks(ranks)
    expected = one_process(oracle or case, size, trainer=trainer)
    assert_trained(case, size, expected)
    outcomes = on_each(size, variants, lambda stage, settings: fit(case, size, stage, settings, trainer))
    for name, results in outcomes.items():
        try:
            assert_same(list(map(_widened, results)), _widened(expected), tolerance)
        except AssertionError as error:
            raise AssertionError(f"under {name}: {error}") from None


def _widened(result):
    """FSDP2 keeps fp32 weights in any precision."""
    weights = {name: w.float() if w.itemsize == 2 else w for name, w in result["weights"].items()}
    return result | {"weights": weights}


def with_loss_scale(case):
    """A scale so small that neither a rank nor the oracle overflows, which they would at different steps."""

    class Scaled(case):
        @classmethod
        def trainer_settings(cls):
            scaler = torch.amp.GradScaler("cuda", init_scale=64, growth_interval=3)
            return {**super().trainer_settings(), "plugins": MixedPrecision("16-mixed", "cuda", scaler)}

    return Scaled
