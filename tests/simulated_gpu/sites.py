"""Name the source line that asked for the device's work, for reports and counts."""

import sys
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_PASSING_ON = ("/tests/simulated_gpu/", "/torch/_ops.py", "/contextlib.py", "c10d", "/torch/utils/")


def call_site():
    """The innermost line, and the innermost one of this repository if that is another."""
    frame, foreign = sys._getframe(1), None
    while frame is not None:
        name, is_ours = _describe(frame.f_code.co_filename)
        if is_ours:
            return f"{name}:{frame.f_lineno}" + (f" (in {foreign})" if foreign else "")
        if name and not foreign:
            foreign = f"{name}:{frame.f_lineno}"
        frame = frame.f_back
    return foreign or "autograd"


@cache
def _describe(filename):
    if any(part in filename for part in _PASSING_ON):
        return None, False
    path = Path(filename)
    if path.is_relative_to(_ROOT) and "site-packages" not in path.parts:
        return str(path.relative_to(_ROOT)), True
    return "/".join(path.parts[-2:]), False
