"""What a rank says about itself, read from an exception or from a live thread's stack."""

import gc
import os
import re
import sys
import threading
import traceback
from collections.abc import Sequence
from importlib.util import find_spec

import torch.distributed as dist

from lightning_dp.comm.errors import PeersLostError
from lightning_dp.comm.verdict import Report

_COMMUNICATING = (os.path.dirname(__file__) + os.sep, dist.distributed_c10d.__file__)
_PACKAGES = ("lightning_dp", "torch", "lightning", "pytorch_lightning", "lightning_fabric")
_ORIGINS = [os.__file__, *(spec.origin for spec in map(find_spec, _PACKAGES) if spec)]
_LIBRARIES = tuple(os.path.dirname(origin) + os.sep for origin in _ORIGINS if origin)
_FROM_GLOO = re.compile(r"gloo[/\\]transport|pair closure")
_LONGEST_TEXT = 12_000  # so that a report fits into a socket's buffer

_collector_switch = threading.Lock()


def is_cut_off(error: BaseException | None) -> bool:
    """Whether it comes from a collective that other ranks did not complete."""
    while error is not None:
        if isinstance(error, PeersLostError | dist.DistBackendError | dist.DistNetworkError) or (
            isinstance(error, RuntimeError) and _FROM_GLOO.search(str(error))
        ):
            return True
        error = error.__cause__
    return False


def report_error(error: BaseException, progress: Sequence[int]) -> Report:
    if is_cut_off(error):
        return Report("cut off", progress, _place(traceback.extract_tb(error.__traceback__)))
    summary = f"{type(error).__name__}: {error}".removesuffix(": ")
    return Report(
        "raised", progress, summary[:1000], "".join(traceback.format_exception(error))[-_LONGEST_TEXT:]
    )


def report_thread(thread: int, progress: Sequence[int]) -> Report:
    frames = _frames_of(thread)
    # A service may run user code during a meeting, so only the frames after the user's last count.
    waiting = any(f.filename.startswith(_COMMUNICATING) for f in frames[_last_of_users(frames) + 1 :])
    stack = "".join(traceback.format_list(frames))[-_LONGEST_TEXT:]
    return Report("waiting" if waiting else "busy", progress, _place(frames), stack)


def _frames_of(thread: int) -> Sequence[traceback.FrameSummary]:
    # On Python 3.11, a garbage collection in mid-walk lets `thread` run on: a deadlock, or freed frames.
    with _collector_switch:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            frames = sys._current_frames()
            stack = list(traceback.extract_stack(frames[thread])) if thread in frames else []
            if stack and stack[-1].name == "_engine_run_backward":
                # A GPU's backward runs on a thread of autograd's, which Python did not start.
                started = {
                    t.ident for t in threading.enumerate() if not isinstance(t, threading._DummyThread)
                }
                for other in frames.keys() - started:
                    stack += traceback.extract_stack(frames[other])
            return stack
        finally:
            if was_enabled:
                gc.enable()


def _place(frames: Sequence[traceback.FrameSummary]) -> str:
    if not frames:
        return "unknown"
    frame = frames[_last_of_users(frames)]
    return f"{frame.filename}:{frame.lineno} in {frame.name}"


def _last_of_users(frames: Sequence[traceback.FrameSummary]) -> int:
    own = [n for n, frame in enumerate(frames) if not frame.filename.startswith((*_LIBRARIES, "<"))]
    return own[-1] if own else -1
