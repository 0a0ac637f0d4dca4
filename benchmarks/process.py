"""What a benchmark's own process does first and last. Imports nothing heavy."""

import os
import signal
import sys
from collections.abc import Callable

from benchmarks.network import enter_slow_link
from benchmarks.settings import BenchmarkError, Settings


def prepare(settings: Settings) -> None:
    """Call it before torch loads: it reads its thread count once, and threads prevent an unshare."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", PYTORCH_NVML_BASED_CUDA_CHECK="1")  # so that forks stay safe
    if settings.device == "cpu":  # A pool of compilers for each rank would start up during others' turns.
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    if settings.slow_link:
        enter_slow_link(settings.ranks)


def main(run: Callable[[], None]) -> None:
    # Unwind on SIGTERM, so that the ranks and their scratch folders are cleaned up.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        run()
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
