"""Charge every moment of training to one phase, by the host's clock or by the device's events."""

import threading
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Protocol

import torch

from lightning_dp.comm.transport import Traffic

PHASES = ("data", "compute", "communication", "optimizer", "other")
DATA, COMPUTE, COMMUNICATION, OPTIMIZER, OTHER = PHASES

# A stamp, the phase that begins there (None is left out), and the seconds blocked and bytes sent so far.
Mark = tuple[Any, str | None, float, int]


class Clock(Protocol):
    def stamp(self) -> Any: ...

    def has_passed(self, stamp: Any) -> bool: ...

    def seconds(self, start: Any, end: Any) -> float:
        """Waits until `end` has passed."""


class HostClock:
    def stamp(self) -> float:
        return time.perf_counter()

    def has_passed(self, stamp: float) -> bool:
        return True

    def seconds(self, start: float, end: float) -> float:
        return end - start


class EventClock:
    """The time of the stream that computes. What the host does while that stream is busy costs nothing."""

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        self.stream = self._module.current_stream(device)

    def stamp(self) -> Any:
        event = self._module.Event(enable_timing=True)
        event.record(self.stream)
        return event

    def has_passed(self, stamp: Any) -> bool:
        return stamp.query()

    def seconds(self, start: Any, end: Any) -> float:
        end.synchronize()
        return start.elapsed_time(end) / 1000


def open_clock(device: torch.device) -> Clock:
    return EventClock(device) if device.type in ("cuda", "xpu") else HostClock()


class Stopwatch:
    def __init__(self, clock: Clock, counters: Sequence[Traffic]) -> None:
        self.clock = clock
        self.phase: str | None = None
        """None while paused."""
        self._counters = counters
        self._thread = threading.get_ident()
        self._marks: list[Mark] = []
        self._gap = 0
        """The mark at which the last batch's work ended."""
        self.start(None)

    def start(self, phase: str | None) -> None:
        blocked, sent = 0.0, 0
        for counter in self._counters:
            blocked += counter.seconds_blocked
            sent += counter.bytes_sent
        self.phase = phase
        self._marks.append((self.clock.stamp(), phase, blocked, sent))

    def switch(self, phase: str | None) -> None:
        """Unlike `start`, it does not end a pause."""
        if self.phase is not None:
            self.start(phase)

    def begin_gap(self) -> None:
        self.switch(OTHER)
        self._gap = len(self._marks) - 1

    def pause(self) -> None:
        """Leave out the whole gap between batches, since hooks come only after their event has begun."""
        stamp, _, blocked, sent = self._marks[self._gap]
        self._marks[self._gap :] = [(stamp, None, blocked, sent)]
        self.phase = None

    def lap(self) -> list[Mark]:
        """The marks since the last lap, to be read once the last has passed."""
        self.start(self.phase)
        marks, self._marks, self._gap = self._marks, self._marks[-1:], 0
        return marks

    def read(self, marks: list[Mark]) -> tuple[dict[str, float], int]:
        """The seconds in each phase, and the bytes sent."""
        seconds, sent = dict.fromkeys(PHASES, 0.0), 0
        for (start, phase, blocked_before, sent_before), (end, _, blocked, sent_now) in pairwise(marks):
            if phase is not None:
                elapsed = self.clock.seconds(start, end)
                waited = min(elapsed, blocked - blocked_before)
                seconds[phase] += elapsed - waited
                seconds[COMMUNICATION] += waited
                sent += sent_now - sent_before
        return seconds, sent

    def is_on_critical_path(self) -> bool:
        """Whether training waits for the calling thread. A GPU's backward has a thread of its own."""
        return threading.get_ident() == self._thread or torch._C._current_graph_task_id() != -1
