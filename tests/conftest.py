"""Nothing here imports torch before `pytest_configure`, since the simulated GPU must be loaded first."""

import gc
import os
from pathlib import Path

import pytest

from tests import simulated_gpu
from tests.simulated_gpu.library import UnavailableError, build

ROOT = Path(__file__).parents[1]
# All tests in these count as `quick`.
QUICK_FILES = ("tests/project/test_structure.py", "tests/test_public_interface.py")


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


def only_starts_workers(config):
    """Whether this is the controller of pytest-xdist, which runs no test itself."""
    return config.getoption("dist", "no") != "no" and not config.getoption("collectonly")


def pytest_configure(config):
    os.environ["OMP_NUM_THREADS"] = "1"  # before numpy starts its threads
    if config.getoption("gpu") == "simulated":
        try:
            build()
        except UnavailableError as error:
            raise pytest.UsageError(str(error)) from None
    if only_starts_workers(config) and config.getoption("gpu") != "real":
        return  # the workers would have to wait for these imports, and then repeat them
    gc.disable()  # until the tests are collected, since it only slows down the imports
    if config.getoption("gpu") == "simulated":
        simulated_gpu.install()
    from tests.support import hardware, process

    process.prepare(config.getoption("transport"))
    if config.getoption("gpu") and not hardware.gpu_count():
        raise pytest.UsageError("`--gpu real` was given, but torch finds no CUDA device.")


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    if only_starts_workers(session.config):
        gc.enable()
        return (yield)
    from tests.support import process

    try:
        with process.cuda_hidden():
            return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(QUICK_FILES):
            item.add_marker("quick")


@pytest.fixture(autouse=True)
def accelerator(request, monkeypatch):
    from tests.support import hardware

    if request.node.get_closest_marker("simulator") and not simulated_gpu.is_installed():
        pytest.skip("needs `--gpu simulated`")
    if request.node.get_closest_marker("gpu") or request.config.getoption("gpu"):
        if not hardware.gpu_count():
            pytest.skip("needs a CUDA device, or `--gpu simulated`")
        monkeypatch.setattr(hardware, "accelerator", "cuda")


@pytest.fixture
def plain_install(monkeypatch):
    """Hide from new interpreters the large packages that only our extras bring.

    Lightning imports them whenever they are installed, which adds a half to the time that a script
    takes to start. Forked ranks keep them.
    """
    paths = (ROOT / "tests/support/plain_install", ROOT)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)), prepend=os.pathsep)
