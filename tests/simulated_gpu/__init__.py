"""A CUDA device and NCCL for the CPU build of torch, which report what real ones would get wrong.

Device memory is host memory, and kernels run at once. Vector clocks tell whether real streams would have
put two uses of the same memory in order. docs/gpu.md says what this shows and what it cannot show.

`install` must run before torch is imported. `pytest --gpu simulated` does that for the tests, and
`python -m tests.simulated_gpu COMMAND` for every Python process of a command.
"""

import os
import sys
from pathlib import Path

_HERE = Path(__file__).parent


def install():
    if is_installed():
        return
    if "torch" in sys.modules:
        raise RuntimeError("The simulated GPU must be installed before torch is imported.")
    from tests.simulated_gpu import library

    library.load()
    from tests.simulated_gpu import cuda_module, kernels, nccl

    cuda_module.install()
    kernels.install()
    nccl.install()


def is_installed():
    return f"{__name__}.kernels" in sys.modules


def finish():
    """Wait for the device, and raise if anything went wrong on it. With no simulator, do nothing."""
    if is_installed():
        from tests.simulated_gpu.timeline import timeline

        timeline.finish()


def environment():
    """Variables under which each new Python process has the simulator, and fails if that finds a fault."""
    paths = [str(_HERE / "startup"), str(_HERE.parents[1]), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
