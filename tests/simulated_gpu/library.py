"""Build and load the simulator's C++ part, without importing torch."""

import ctypes
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from filelock import FileLock

_SOURCE = Path(__file__).with_name("device.cpp")
_BUILDS = Path(__file__).parents[2] / "build" / "simulated_gpu"


class UnavailableError(RuntimeError):
    """This machine lacks something that the simulator needs."""


def build():
    """The library's path. It is built once for each version of the source and of torch."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    if list(torch.glob("lib/libtorch_cuda.*")):
        raise UnavailableError(
            "The simulated GPU needs the CPU build of torch, and this is a CUDA build. Install it with "
            "`pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cpu`."
        )
    inputs = _SOURCE.read_bytes() + (torch / "version.py").read_bytes() + bytes(torch)
    path = _BUILDS / f"{hashlib.sha256(inputs).hexdigest()[:16]}.so"
    _BUILDS.mkdir(parents=True, exist_ok=True)
    with FileLock(_BUILDS / "lock"):
        if not path.exists():
            _compile(torch, path.with_suffix(".partial"))
            path.with_suffix(".partial").rename(path)
    return path


def _compile(torch, output):
    compiler = os.environ.get("CXX", "c++")
    if shutil.which(compiler) is None:
        raise UnavailableError(
            f"The simulated GPU needs a C++20 compiler, and `{compiler}` was not found. "
            "Install g++ or clang++, or name the compiler in CXX."
        )
    headers = [f"-isystem{folder}/include" for folder in (torch, sys.prefix)]  # conda uses the second
    linking = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib"]
    subprocess.run(
        [compiler, "-std=c++20", "-shared", "-fPIC", *headers, _SOURCE, "-o", output, *linking], check=True
    )


@cache
def load():
    # PyDLL keeps the GIL during calls, which are all short.
    library = ctypes.PyDLL(str(build()), ctypes.RTLD_GLOBAL)
    for name in ("current_stream", "allocated_bytes", "peak_bytes"):
        getattr(library, name).restype = ctypes.c_int64
    return library


if __name__ == "__main__":
    try:
        build()
    except UnavailableError as error:
        sys.exit(str(error))
