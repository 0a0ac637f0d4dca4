"""Decide whether real streams would have put two uses of the same memory in order.

Each stream numbers its kernels. A clock says, for every stream, up to which kernel that stream is known to
have finished. A wait for an event merges the event's clock into that of the stream or the host that waits.
"""

import ctypes
import os
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.simulated_gpu import library
from tests.simulated_gpu.memory import Allocations, Span
from tests.simulated_gpu.sites import call_site


class DeviceFaultError(AssertionError):
    """On a real GPU the program could have computed something else."""


class Launch(NamedTuple):
    stream: int
    number: int
    site: str

    def is_before(self, clock):
        return self.number <= clock[self.stream]


@dataclass
class Block:
    stream: int
    """The stream that allocated it, and to which the caching allocator gives it again once it is freed."""
    recorded: set = field(default_factory=set)
    """The streams that `record_stream` named, for which the allocator waits."""
    latest: dict = field(default_factory=dict)
    """By stream, its last launch that used any of the block."""
    uses: dict = field(default_factory=lambda: defaultdict(dict))
    """By stream, and then by span and whether it was written, the last launch."""


class Timeline:
    def __init__(self):
        self.faults = Counter()
        self.host_syncs = Counter()
        """By source line, as is `launches`."""
        self.launches = Counter()
        self.lock = threading.RLock()
        self.host = Counter()
        self.after_host_wait = []
        self.process = None
        """The id of the one that initialised CUDA."""
        self._clocks = defaultdict(Counter)
        self._events = {}
        self._freed = defaultdict(list)
        self._blocks = Allocations()
        self._pinned = Allocations()
        self._library = library.load()
        self._entry = (ctypes.c_int64 * 4)()
        self._reader = ctypes.CFUNCTYPE(None)(self.read_log)
        self._library.set_log_reader(self._reader)
        # In the order of `Happening` in device.cpp.
        self._handlers = [
            lambda start, size, stream: self._blocks.add(Span(start, start + size), Block(stream)),
            lambda start, *_: self._free(self._blocks.remove(start)),
            lambda start, size, _: self._pinned.add(Span(start, start + size), True),
            lambda start, stream, _: self._blocks.holding(Span(start, start)).recorded.add(stream),
            lambda event, stream, _: self._events.update({event: self._clocks[stream].copy()}),
            lambda event, *_: self._events.pop(event),
            lambda event, stream, _: _merge(self._clocks[stream], self._events[event]),
            lambda event, thread, _: self._host_waits_for_event(thread, self._events[event]),
            lambda stream, thread, _: self._host_waits(thread, self._clocks[stream]),
            lambda _, thread, __: self._host_waits(thread, *self._clocks.values()),
            lambda event, *_: self._host_learns(self._events[event]),
        ]

    def initialise(self):
        self.process = self.process or os.getpid()
        if self.process != os.getpid():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")

    def read_log(self):
        with self.lock:
            while self._library.next_entry(self._entry):
                happening, *details = self._entry
                self._handlers[happening](*details)

    def launch(self, reads, writes):
        """Put a kernel on the current stream."""
        self.initialise()
        with self.lock:
            self.read_log()
            stream = self._library.current_stream()
            clock = self.clock_of(stream)
            self._check_reuse(stream)
            clock[stream] += 1
            launch = Launch(stream, clock[stream], call_site())
            self.launches[launch.site] += 1
            self.use(launch, reads, is_write=False)
            self.use(launch, writes, is_write=True)
            return launch

    def use(self, launch, tensors, is_write):
        with self.lock:
            self.read_log()
            for tensor in tensors:
                if tensor.is_cuda and tensor.numel():
                    self._use(launch, Span.of(tensor), is_write)

    def clock_of(self, stream):
        """What has ended before the next kernel on `stream` starts."""
        _merge(self._clocks[stream], self.host)
        return self._clocks[stream]

    def wait_for_current_stream(self):
        with self.lock:
            self.read_log()
            self._host_waits(threading.get_ident(), self._clocks[self._library.current_stream()])

    def is_pinned(self, tensor):
        with self.lock:
            self.read_log()
            start = tensor.untyped_storage().data_ptr()
            return tensor.is_cpu and bool(self._pinned.holding(Span(start, start + 1)))

    def finish(self):
        with self.lock:
            self.read_log()
            self._host_learns(*self._clocks.values())
            faults, self.faults = self.faults, Counter()
        if faults:
            raise DeviceFaultError("\n".join(f"{fault} ({count} times)" for fault, count in faults.items()))

    def _use(self, launch, span, is_write):
        block = self._blocks.holding(span)
        if block is None:
            raise RuntimeError(f"CUDA error: an illegal memory access at {launch.site}")
        clock = self._clocks[launch.stream]
        for stream, latest in block.latest.items():
            if latest.is_before(clock):
                continue
            for (other, was_write), earlier in block.uses[stream].items():
                if (is_write or was_write) and span.overlaps(other) and not earlier.is_before(clock):
                    now, then = ("write" if writes else "read" for writes in (is_write, was_write))
                    self.faults[f"race: the {now} at {launch.site} and the {then} at {earlier.site}"] += 1
        block.latest[launch.stream] = block.uses[launch.stream][span, is_write] = launch

    def _free(self, block):
        unrecorded = block.latest.keys() - block.recorded - {block.stream}
        self._freed[block.stream] += [block.latest[stream] for stream in unrecorded]

    def _check_reuse(self, stream):
        """Any kernel on a stream may get the memory that was freed there."""
        for use in self._freed.pop(stream, ()):
            if not use.is_before(self._clocks[stream]):
                self.faults[f"early free: another stream may still use the memory at {use.site}"] += 1

    def _host_waits_for_event(self, thread, clock):
        if clock - self.host:  # or it is known to have passed
            self._host_waits(thread, clock)

    def _host_waits(self, thread, *clocks):
        background = [each.ident for each in threading.enumerate() if each.name.startswith("lightning_dp")]
        if thread not in background:  # which holds up no training
            self.host_syncs[call_site()] += 1
        self._host_learns(*clocks)

    def _host_learns(self, *clocks):
        for clock in clocks:
            _merge(self.host, clock)
        for callback in self.after_host_wait:
            callback()


def _merge(clock, other):
    for stream, number in other.items():
        if number > clock[stream]:
            clock[stream] = number


timeline = Timeline()
