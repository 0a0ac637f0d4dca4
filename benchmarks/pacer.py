"""A rank's side of taking turns: train for a burst, then sleep until the next order."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch
from torch import Tensor

from benchmarks import network
from benchmarks.memory import PeakDeviceMemory, PeakMemory

# The first burst sets up and warms up: reducers rebuild their buckets, optimizers allocate their state.
WARM_UP_STEPS = 5
# An untimed step opens each burst, so that the first timed step inherits deferred work like any other.
LEAD_IN_STEPS = 1

GO, COUNT = "go", "count"


@dataclass(frozen=True)
class Burst:
    step_seconds: float
    loss: float


@dataclass(frozen=True)
class Counters:
    bytes_sent: int
    peak_memory: int | None


class Pacer:
    """Times bursts from the end of one step to the end of a later one, so deferred work counts once."""

    def __init__(
        self, orders: Connection, burst_lengths: list[int], memory: PeakMemory | PeakDeviceMemory | None
    ) -> None:
        self.total_steps = sum(burst_lengths)
        self._orders = orders
        self._lengths = iter(burst_lengths)
        self._memory = memory
        self._length = next(self._lengths, 0)
        self._step_ends: list[float] = []

    def report(self, result: object) -> None:
        """For a run that is not timed in turns: hand over its result, and wait for leave to exit."""
        self._orders.send(result)
        self._orders.recv()

    def end_step(self, loss: Tensor, drain: Callable[[], None] | None = None) -> None:
        """Call after every step. `drain` must wait for all that the step left in flight."""
        if loss.is_cuda and len(self._step_ends) + 1 in (LEAD_IN_STEPS, self._length):
            torch.cuda.current_stream().synchronize()  # only at the two ends that are timed
        self._step_ends.append(time.perf_counter())
        if len(self._step_ends) < self._length:
            return
        if drain:
            drain()
        seconds = self._step_ends[-1] - self._step_ends[LEAD_IN_STEPS - 1]
        self._orders.send(Burst(seconds / (self._length - LEAD_IN_STEPS), loss.item()))
        while self._orders.recv() == COUNT:
            sent = 0 if loss.is_cuda else network.bytes_sent()  # NCCL seldom uses sockets
            self._orders.send(Counters(sent, self._memory.read() if self._memory else None))
        self._length = next(self._lengths, 0)
        self._step_ends.clear()
