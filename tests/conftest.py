"""Nothing here imports torch before `pytest_configure`, since the simulated GPU must be loaded first."""

import gc

import pytest

from tests import simulated_gpu
from tests.simulated_gpu.library import UnavailableError


def pytest_addoption(parser):
    parser.addoption(
        "--transport",
        choices=["native", "p2p", "shared_memory"],
        help="run on it in place of the poisoning one",
    )
    parser.addoption(
        "--gpu",
        choices=["real", "simulated"],
        help="run the chosen tests on this kind of GPU, and fail if there is none",
    )


def pytest_configure(config):
    gc.disable()  # until the imports are done, which it would slow down by a fifth
    if config.getoption("gpu") == "simulated":
        try:
            simulated_gpu.install()
        except UnavailableError as error:
            raise pytest.UsageError(str(error)) from None
    from tests.support import hardware, process

    process.prepare(config.getoption("transport"))
    if config.getoption("gpu") and not hardware.gpu_count():
        raise pytest.UsageError("`--gpu real` was given, but torch finds no CUDA device.")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    from tests.support import process

    try:
        with process.cuda_hidden():
            return (yield)
    finally:
        process.freeze_heap()
        gc.enable()


@pytest.fixture(autouse=True)
def accelerator(request, monkeypatch):
    from tests.support import hardware

    if request.node.get_closest_marker("simulator") and not simulated_gpu.is_installed():
        pytest.skip("needs `--gpu simulated`")
    if request.node.get_closest_marker("gpu") or request.config.getoption("gpu"):
        if not hardware.gpu_count():
            pytest.skip("needs a CUDA device, or `--gpu simulated`")
        monkeypatch.setattr(hardware, "accelerator", "cuda")
