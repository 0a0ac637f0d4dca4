"""Run a command with the simulated GPU in each of its Python processes."""

import os
import sys

from tests.simulated_gpu import environment, library

if len(sys.argv) < 2:
    sys.exit("usage: python -m tests.simulated_gpu COMMAND [ARGUMENT ...]")
library.build()
os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())
