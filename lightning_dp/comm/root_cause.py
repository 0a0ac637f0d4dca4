"""Describes a rank's status from its exception or its stack, and finds a failure's root cause from those."""

import gc
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import Literal, NamedTuple

import torch.distributed as dist

from lightning_dp.comm.errors import PeersLostError

SILENCE_SECONDS = 3.0
"""A process that has not answered after this long is taken to be stopped."""
_GRACE_SECONDS = 5.0  # The others get this long to raise the same error, which leaves the groups usable.
_SETTLING_SECONDS = 0.5  # Ranks that are unwinding from an error get this long to report it.
_COMMUNICATING = (os.path.dirname(__file__) + os.sep, dist.distributed_c10d.__file__)
_PACKAGES = ("lightning_dp", "torch", "lightning", "pytorch_lightning", "lightning_fabric")
_ORIGINS = [os.__file__, *(spec.origin for spec in map(find_spec, _PACKAGES) if spec)]
_LIBRARIES = tuple(os.path.dirname(origin) + os.sep for origin in _ORIGINS if origin)
_FROM_GLOO = re.compile(r"gloo[/\\]transport|pair closure")
_LONGEST_TEXT = 12_000  # A report must fit into a socket's buffer.
_gc_lock = threading.Lock()
State = Literal["raised", "died", "cut off", "waiting", "busy", "finished"]


class RankStatus(NamedTuple):
    """What one rank reports about itself in an inquiry. See Note [Inquiries]."""

    state: State
    """A rank is "cut off" after a collective's error, "waiting" in one, and "finished" after its run."""
    progress: Sequence[int] = ()
    """Counts of runs, negotiations and collectives, which are equal on ranks that are at the same place."""
    summary: str = ""
    stack: str = ""


class RootCause(NamedTuple):
    """The result of an inquiry: what happened first, on which ranks, and the text for the error."""

    cause: Literal["all raised", "raised", "died", "silent", "stuck", "finished", "deadlock"]
    ranks: Sequence[int] = ()
    text: str = ""

    @property
    def is_fatal(self) -> bool:
        """Ranks that all raise at the same place are still in step."""
        return self.cause != "all raised"


def find_root_cause(reports: Mapping[int, RankStatus], ranks: Sequence[int], age: float) -> RootCause | None:
    """Return None if it is too early to say. `reports` lists failures in the order of their arrival."""

    def in_state(*states: State) -> list[int]:
        return [rank for rank, report in reports.items() if report.state in states]

    if failed := in_state("raised", "died"):
        return _judge_failure(failed[0], reports, len(ranks), age)
    if silent := [rank for rank in ranks if rank not in reports]:
        return cause_of_silence(silent) if age > SILENCE_SECONDS else None
    if finished := in_state("finished"):
        return cause_of_early_finish(finished)
    if age < _SETTLING_SECONDS:
        return None
    if busy := sorted(in_state("busy")):
        least_progress = min(list(reports[rank].progress) for rank in busy)
        stuck = [rank for rank in busy if list(reports[rank].progress) == least_progress]
        text = f"{_spell(stuck)} did not join the others within the timeout. Rank {stuck[0]} was here:"
        return RootCause("stuck", stuck, f"{text}\n{reports[stuck[0]].stack}")
    places: dict[str, list[int]] = {}
    for rank in ranks:
        places.setdefault(reports[rank].summary, []).append(rank)
    lines = "".join(f"\n  {_spell(there)}: {place}" for place, there in places.items())
    return RootCause("deadlock", (), f"The ranks are in different collectives, or the network failed.{lines}")


def cause_of_silence(ranks: Sequence[int]) -> RootCause:
    text = f"{_spell(ranks)} stopped responding: the process is suspended, or its host is unreachable."
    return RootCause("silent", ranks, text)


def cause_of_early_finish(ranks: Sequence[int]) -> RootCause:
    text = f"{_spell(ranks)} had left the run, while the others were waiting in a collective."
    return RootCause("finished", ranks, text)


def cause_of_death(rank: int) -> RootCause:
    text = f"Rank {rank} ended without raising an error: it was killed (out of memory?) or it crashed."
    return RootCause("died", [rank], text)


def _judge_failure(rank: int, reports: Mapping[int, RankStatus], size: int, age: float) -> RootCause | None:
    first = reports[rank]
    if first.state == "died":
        return cause_of_death(rank)
    same_place = [
        r for r in reports.values() if r.state == "raised" and list(r.progress) == list(first.progress)
    ]
    if len(same_place) == size:
        return RootCause("all raised")
    if age < _GRACE_SECONDS and all(_may_follow(report, first) for report in reports.values()):
        return None
    return RootCause("raised", [rank], f"Rank {rank} raised {first.summary}\nIts traceback:\n{first.stack}")


def _may_follow(report: RankStatus, first: RankStatus) -> bool:
    if report.state == "raised":
        return list(report.progress) == list(first.progress)
    return report.state in ("busy", "waiting") and list(report.progress) <= list(first.progress)


def _spell(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    return f"Rank {ordered[0]}" if len(ordered) == 1 else f"Ranks {ordered}"


def is_cut_off(error: BaseException | None) -> bool:
    """Return whether `error` comes from a collective that other ranks did not complete."""
    while error is not None:
        if isinstance(error, PeersLostError | dist.DistBackendError | dist.DistNetworkError) or (
            isinstance(error, RuntimeError) and _FROM_GLOO.search(str(error))
        ):
            return True
        error = error.__cause__
    return False


def report_error(error: BaseException, progress: Sequence[int]) -> RankStatus:
    if is_cut_off(error):
        return RankStatus("cut off", progress, _place(traceback.extract_tb(error.__traceback__)))
    summary = f"{type(error).__name__}: {error}".removesuffix(": ")
    stack = "".join(traceback.format_exception(error))[-_LONGEST_TEXT:]
    return RankStatus("raised", progress, summary[:1000], stack)


def report_thread(thread: int, progress: Sequence[int]) -> RankStatus:
    frames = _frames_of(thread)
    # A handler may run user code during a negotiation, so only frames after the user's last one count.
    waiting = any(f.filename.startswith(_COMMUNICATING) for f in frames[_last_user_frame(frames) + 1 :])
    stack = "".join(traceback.format_list(frames))[-_LONGEST_TEXT:]
    return RankStatus("waiting" if waiting else "busy", progress, _place(frames), stack)


def _frames_of(thread: int) -> Sequence[traceback.FrameSummary]:
    # On Python 3.11, a garbage collection in mid-walk lets `thread` run on: a deadlock, or freed frames.
    with _gc_lock:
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
    frame = frames[_last_user_frame(frames)]
    return f"{frame.filename}:{frame.lineno} in {frame.name}"


def _last_user_frame(frames: Sequence[traceback.FrameSummary]) -> int:
    own = [n for n, frame in enumerate(frames) if not frame.filename.startswith((*_LIBRARIES, "<"))]
    return own[-1] if own else -1
