"""Optimizers with quantised state, on a GPU and with offload."""

import pytest
import torch

from tests import simulated_gpu
from tests.gpu.support import OFFLOADED, PLAIN, on_each
from tests.support import hardware
from tests.support.quantised_optimizers import SHAPES, ExactGradients, optimizer_named, train
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.gpu


@pytest.fixture
def bitsandbytes_kernel():
    """The simulator cannot run bitsandbytes' CUDA kernel, so its CPU kernel steps copies."""
    operator = torch.ops.bitsandbytes.optimizer_update_8bit_blockwise.default

    def on_copies(*args):
        assert all(arg.is_cuda for arg in args if torch.is_tensor(arg))
        copies = [arg.cpu() if torch.is_tensor(arg) else arg for arg in args]
        operator(*copies)
        for arg, result in zip(args, copies, strict=True):
            if torch.is_tensor(arg):
                arg.copy_(result)

    with torch.library._scoped_library("bitsandbytes", "IMPL") as library:
        if simulated_gpu.is_installed():
            library.impl(operator, on_copies, "CUDA")
        yield


@pytest.mark.usefixtures("bitsandbytes_kernel")
@pytest.mark.parametrize("name", ["torchao.AdamW8bit", "bnb.AdamW8bit"])
def test_it_trains_and_resumes(name, tmp_path):
    def run(stage, epochs, settings=None, **paths):
        return train(
            ExactGradients(optimizer_named(name), (SHAPES[1], SHAPES[3])), stage, epochs, settings, **paths
        )

    def resume(stage, settings):
        run(stage, 1, settings, save=tmp_path / "saved")
        return run(stage, 2, settings, resume=tmp_path / "saved")

    chosen = ("ddp", "zero3", "fsdp2", "zero2 cpu", "zero3 nvme", "fsdp2 cpu")
    variants = {key: (PLAIN | OFFLOADED)[key] for key in chosen}
    (expected,) = run_ranks(None, run, None, 2)
    for results in on_each(hardware.ranks(2), variants, resume).values():
        for result in results:  # A GPU and a CPU may round differently, and so choose neighbouring codes.
            torch.testing.assert_close(result["weights"], expected["weights"], rtol=0, atol=1e-3)
