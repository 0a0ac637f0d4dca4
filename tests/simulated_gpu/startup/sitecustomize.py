"""Python imports this at start-up when its folder is on PYTHONPATH."""

import atexit
import os
import sys
import traceback

from tests import simulated_gpu


def _or_exit(step):
    """Python would print an error in start-up or exit code, and then go on as if nothing had failed."""
    try:
        step()
    except Exception:
        traceback.print_exc()
        sys.stdout.flush()
        os._exit(1)


atexit.register(_or_exit, simulated_gpu.finish)
_or_exit(simulated_gpu.install)
