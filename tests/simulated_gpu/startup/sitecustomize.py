"""Python imports this at start-up when its folder is on PYTHONPATH."""

import atexit
import os
import sys
import traceback
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

from tests import simulated_gpu


def _or_exit(step):
    """Python would print an error in start-up or exit code, and then go on as if nothing had failed."""
    try:
        step()
    except Exception:
        traceback.print_exc()
        sys.stdout.flush()
        os._exit(1)


def _run_the_shadowed_sitecustomize():
    others = [path for path in sys.path if path != os.path.dirname(__file__)]
    if spec := PathFinder.find_spec("sitecustomize", others):
        spec.loader.exec_module(module_from_spec(spec))


_or_exit(_run_the_shadowed_sitecustomize)
atexit.register(_or_exit, simulated_gpu.finish)
_or_exit(simulated_gpu.install)
