"""Measure one rank's steps for `ScalingEfficiency`, by charging every moment of training to one phase.

`PhaseTracker` tells a `Stopwatch` when the phase changes, and `StepRecorder` adds each finished step to a
`Tally`. During a step, nothing here communicates or waits for the device.
"""

import math
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn.parallel import DistributedDataParallel

from lightning_dp._compat.lightning import DataLoaderIterDataFetcher, Trainer
from lightning_dp._compat.patches import override_on, patch
from lightning_dp.callbacks.base import data_parallel_ranks, loader_batch_size
from lightning_dp.comm.messages import leaves, map_leaves
from lightning_dp.comm.sockets import NeighbourSockets
from lightning_dp.comm.transport import Traffic
from lightning_dp.loop import hooks

PHASES = ("data", "compute", "communication", "optimizer", "other")
DATA, COMPUTE, COMMUNICATION, OPTIMIZER, OTHER = PHASES
OWN_PHASES = tuple(phase for phase in PHASES if phase != COMMUNICATION)
BatchCounter = Callable[[Any], Any]
_after_backward = torch.autograd.Variable._execution_engine.queue_callback


class StepRecorder:
    """Records one rank's steps, samples and tokens during one `fit`. The callback's hooks drive it."""

    def __init__(
        self,
        trainer: Trainer,
        warmup_steps: int,
        batch_size: int | BatchCounter | None,
        tokens_per_sample: int | None,
        count_tokens: BatchCounter | None,
    ) -> None:
        self.undo = ExitStack()
        self.tracker = PhaseTracker(trainer, self.undo)
        self.steps = 0
        """The steps of this run, including the warm-up. A step is all the batches of one accumulation."""
        self.has_unknown_batch_size = False
        """Whether a batch's size was unknown, so that it counted as one sample."""
        self.total, self._window = Tally(trainer.global_rank), Tally(trainer.global_rank)
        self._trainer, self._warmup_steps = trainer, warmup_steps
        self._batch_size, self._tokens_per_sample = batch_size, tokens_per_sample
        self._count_tokens = count_tokens or tokens_in
        self._batches = self._samples = 0
        self._tokens: Any = 0
        self._unread: deque[tuple[list[Mark], int, Any, int]] = deque()
        self._peak_rate: Any = None
        self.begin_epoch()

    @property
    def learning_rate(self) -> float | None:
        """The highest rate that the first parameter group has had, or the latest if it is a tensor."""
        return None if self._peak_rate is None else float(self._peak_rate)

    def begin_epoch(self) -> None:
        loaders = self._trainer.fit_loop._combined_loader
        self._full_batch = loader_batch_size(self._trainer)
        self._is_combined = loaders is not None and len(loaders.flattened) > 1
        if self._batches:  # `on_train_batch_start` ended the last epoch, skipping a batch already counted
            self._batches = self._samples = self._tokens = 0
            self.tracker.is_step_excluded = self._trainer.accumulate_grad_batches > 1

    def begin_batch(self, batch: Any) -> None:
        self.tracker.begin_batch()
        module_fetches = isinstance(self._trainer.fit_loop._data_fetcher, DataLoaderIterDataFetcher)
        if batch is not None and not module_fetches:
            self._count(batch, 1)  # before `training_step` can take it apart

    def record_learning_rate(self) -> None:
        groups = self._trainer.optimizers[0].param_groups if self._trainer.optimizers else []
        if (rate := groups[0].get("lr") if groups else None) is not None:
            keeps_last = isinstance(rate, Tensor) or not isinstance(self._peak_rate, int | float)
            self._peak_rate = rate if keeps_last else max(rate, self._peak_rate)

    def end_batch(self, batch: Any) -> bool:
        """Return whether this batch has ended a step."""
        trainer, tracker = self._trainer, self.tracker
        if tracker.fetches and batch is not None:
            self._count(batch, tracker.fetches)
        if trainer.fit_loop._should_accumulate():
            return False
        marks = tracker.stopwatch.lap()
        if self.steps >= self._warmup_steps and not tracker.is_step_excluded:
            gradients = math.ceil(self._batches / trainer.accumulate_grad_batches)
            self._unread.append((marks, self._samples, self._tokens, gradients))
        self._batches = self._samples = self._tokens = 0
        tracker.is_step_excluded = False
        self.steps += 1
        self.read(wait=False)
        return True

    def read(self, wait: bool) -> None:
        """Add the steps that the device has finished to the tallies. With `wait`, wait for all of them."""
        stopwatch = self.tracker.stopwatch
        while self._unread and (wait or stopwatch.clock.has_passed(self._unread[0][0][-1].stamp)):
            marks, *counts = self._unread.popleft()
            seconds, sent = stopwatch.read(marks)
            if any(seconds.values()):
                self.total.add(seconds, sent, *counts)
                self._window.add(seconds, sent, *counts)

    def take_window(self) -> "Tally":
        """Return the tally of the steps since the last call."""
        self.read(wait=True)
        window, self._window = self._window, Tally(self._window.rank)
        return window

    def _count(self, batch: Any, times: int) -> None:
        if not getattr(self._trainer.strategy, "has_batch", True):
            return
        if self._batch_size is not None:
            samples = int(self._batch_size(batch)) if callable(self._batch_size) else self._batch_size
        elif self._is_combined and self._full_batch is not None:
            samples = self._full_batch
        elif (found := samples_in(batch, self._full_batch)) is not None:
            samples = found
        else:
            samples, self.has_unknown_batch_size = 1, True
        tokens = samples * self._tokens_per_sample if self._tokens_per_sample else self._count_tokens(batch)
        if isinstance(tokens, Tensor):
            tokens = tokens.sum(dtype=torch.int64)  # a total in half precision would soon stop growing
        self._batches += 1
        self._samples += times * samples
        self._tokens = self._tokens + times * tokens


class PhaseTracker:
    """Wraps Lightning's loop and torch's waits, to switch the stopwatch between phases.

    Note [Waits]

    A rank that waits for a straggler must not look busy, wherever it waits: in a negotiation, in
    `self.log(sync_dist=True)`, in a user's collective or in Lightning's own broadcast. On the host all of
    these end in `Work.wait` or a pipe, and on a GPU most in `Stream.wait_event`, so those are timed. Our
    transports wait for a worker thread, and count that time in `traffic`. torch's DDP waits in C++, in a
    callback that runs once backward has computed its last gradient.
    """

    def __init__(self, trainer: Trainer, undo: ExitStack) -> None:
        strategy, loop = trainer.strategy, trainer.fit_loop.epoch_loop
        counters = [getattr(strategy, name, None) for name in ("traffic", "inner_traffic")]
        own = [counter for counter in counters if isinstance(counter, Traffic)]
        self._lacks_traffic_counters = trainer.world_size > 1 and not own
        self._ddp = strategy.model if isinstance(strategy.model, DistributedDataParallel) else None
        self._ddp_traffic, self._ddp_bytes = Traffic(), _all_reduce_bytes(self._ddp)
        self.knows_bytes = not self._lacks_traffic_counters or self._ddp_bytes is not None
        is_tensor_parallel = data_parallel_ranks(trainer) < trainer.world_size
        is_traffic_incomplete = self._lacks_traffic_counters or is_tensor_parallel
        self.estimates = {"bytes_sent_per_step"} if is_traffic_incomplete else set()
        if is_traffic_incomplete or (trainer.world_size > 1 and strategy.root_device.type != "cpu"):
            self.estimates |= {"compute_seconds", "communication_seconds"}
        self.stopwatch = Stopwatch(open_clock(strategy.root_device), own or [self._ddp_traffic])
        if strategy.root_device.type != "cpu" and not isinstance(self.stopwatch.clock, EventClock):
            self.estimates |= {f"{phase}_seconds" for phase in PHASES}  # the host runs ahead of the device
        self.fetches = 0
        """How many batches `training_step(dataloader_iter)` has fetched in this call."""
        self.is_step_excluded = False
        """Whether the current step is left out, as when a checkpoint was saved in the middle of it."""
        self._in_batch = False

        def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
            hooks.wrap(owner, name, "efficiency", wrapper, undo)

        around(loop, "_on_before_fetch", self._before_fetch)
        around(loop, "_on_after_fetch", self._after_fetch)
        around(strategy, "batch_to_device", self._move_batch)
        around(strategy, "training_step", self._compute)
        around(strategy, "save_checkpoint", self._save)  # callbacks do not hear of `weights_only` saves
        around(loop.automatic_optimization, "run", self._run_batch)
        around(loop.manual_optimization, "run", self._run_batch)
        if not trainer.lightning_module.automatic_optimization:
            around(strategy, "optimizer_step", self._manual_step)
        if self._ddp is not None:
            override_on(self._ddp, "_sync_buffers", partial(self._wait, self._ddp._sync_buffers), undo)
        if self._lacks_traffic_counters:  # NCCL runs it on the compute stream, without a `Work.wait`
            around(loop, "_broadcast_sigterm_tensor", self._wait)
        if trainer.world_size > 1:
            _patch_method(dist.Work, "wait", self._wait, undo)
            _patch_method(NeighbourSockets, "shift", self._wait, undo)
            for name in ("wait", "trigger_wait"):  # DTensor's collectives
                _patch_method(AsyncCollectiveTensor, name, self._wait, undo)
            if isinstance(clock := self.stopwatch.clock, EventClock):
                _patch_method(type(clock.stream), "wait_event", self._wait_on_stream, undo)

    def begin_batch(self) -> None:
        self._in_batch, self.fetches = True, 0
        self.stopwatch.start(OTHER)

    def pause(self) -> None:
        self._in_batch = False
        self.stopwatch.pause()

    @torch.compiler.disable
    def begin_backward(self, loss: Tensor) -> None:
        if not self._lacks_traffic_counters or not isinstance(loss, Tensor) or not loss.requires_grad:
            return
        if self._ddp is not None and self._ddp.require_backward_grad_sync:
            self._ddp_traffic.bytes_sent += self._ddp_bytes or 0
        loss.register_hook(self._at_first_gradient)

    @torch.compiler.disable
    def _at_first_gradient(self, _: Tensor) -> None:
        _after_backward(self._at_last_gradient)  # queued first, so it runs before DDP's callback

    @torch.compiler.disable
    def _at_last_gradient(self) -> None:
        _after_backward(self._resume_computing)
        self.stopwatch.switch(COMMUNICATION)

    def _before_fetch(self, hook: Callable[[], None]) -> None:
        self.stopwatch.start(DATA)
        hook()

    def _after_fetch(self, hook: Callable[[], None]) -> None:
        hook()
        if self._in_batch:
            self.fetches += 1
            self.stopwatch.switch(COMPUTE)

    def _move_batch(self, move: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batch = move(*args, **kwargs)
        if self.stopwatch.phase == DATA:
            self.stopwatch.switch(OTHER)
        return batch

    def _compute(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.stopwatch.switch(COMPUTE)
        return step(*args, **kwargs)

    def _manual_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        self._resume_computing()
        return result

    @torch.compiler.disable
    def _resume_computing(self) -> None:
        self.stopwatch.switch(COMPUTE)

    def _run_batch(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = run(*args, **kwargs)
        self._in_batch = False
        self.stopwatch.begin_gap()
        return outputs

    def _save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.is_step_excluded |= self._in_batch
        self.stopwatch.pause()
        return save(*args, **kwargs)

    @torch.compiler.disable
    def _wait(self, wait: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        stopwatch, phase = self.stopwatch, self.stopwatch.phase
        if phase in (None, COMMUNICATION) or not stopwatch.is_on_critical_path():
            return wait(*args, **kwargs)
        stopwatch.start(COMMUNICATION)
        try:
            return wait(*args, **kwargs)
        finally:
            stopwatch.start(phase)

    def _wait_on_stream(self, wait: Callable[..., Any], stream: Any, *args: Any, **kwargs: Any) -> Any:
        assert isinstance(self.stopwatch.clock, EventClock)
        if stream == self.stopwatch.clock.stream:
            return self._wait(wait, stream, *args, **kwargs)
        return wait(stream, *args, **kwargs)


def _patch_method(cls: type, name: str, wrapper: Callable[..., Any], undo: ExitStack) -> None:
    method = getattr(cls, name)
    patch(cls, name, lambda *args, **kwargs: wrapper(method, *args, **kwargs), undo)


def _all_reduce_bytes(ddp: DistributedDataParallel | None) -> int | None:
    """Return what a ring all-reduce sends for one backward. It is unknown with a communication hook."""
    if ddp is None or ddp._comm_hooks:
        return None
    ranks = ddp.process_group.size()
    return 2 * sum(p.nbytes for p in ddp._module_parameters if p.requires_grad) * (ranks - 1) // ranks


class HostClock:
    """Measures wall time on the host."""

    def stamp(self) -> float:
        return time.perf_counter()

    def has_passed(self, stamp: float) -> bool:
        return True

    def seconds(self, start: float, end: float) -> float:
        return end - start


class EventClock:
    """Measures the compute stream with events. Host work is free as long as that stream is busy."""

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


def open_clock(device: torch.device) -> HostClock | EventClock:
    return EventClock(device) if device.type in ("cuda", "xpu") else HostClock()


class Mark(NamedTuple):
    """The start of a phase, or of a pause if `phase` is None, with the traffic counters at that moment."""

    stamp: Any
    phase: str | None
    seconds_blocked: float
    bytes_sent: int


class Stopwatch:
    """Records a `Mark` at each change of phase. Marks are read later, so the host need not synchronize."""

    def __init__(self, clock: HostClock | EventClock, counters: Sequence[Traffic]) -> None:
        self.clock = clock
        self.phase: str | None = None
        """The current phase, or None while paused."""
        self._counters = counters
        self._thread = threading.get_ident()
        self._marks: list[Mark] = []
        self._gap = 0
        """The index of the mark at which the last batch's work ended."""
        self.start(None)

    def start(self, phase: str | None) -> None:
        blocked, sent = 0.0, 0
        for counter in self._counters:
            blocked += counter.seconds_blocked
            sent += counter.bytes_sent
        self.phase = phase
        self._marks.append(Mark(self.clock.stamp(), phase, blocked, sent))

    def switch(self, phase: str | None) -> None:
        """Change the phase, unless paused. Only `start` ends a pause."""
        if self.phase is not None:
            self.start(phase)

    def begin_gap(self) -> None:
        self.switch(OTHER)
        self._gap = len(self._marks) - 1

    def pause(self) -> None:
        """Drop all time since the last batch, since hooks fire only after validation or saving has begun."""
        self._marks[self._gap :] = [self._marks[self._gap]._replace(phase=None)]
        self.phase = None

    def lap(self) -> list[Mark]:
        """Return the marks since the last lap. Reading them blocks until the device has passed the last."""
        self.start(self.phase)
        marks, self._marks, self._gap = self._marks, self._marks[-1:], 0
        return marks

    def read(self, marks: list[Mark]) -> tuple[dict[str, float], int]:
        """Return the seconds in each phase, and the bytes sent."""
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
        """Return whether training waits for the calling thread. A GPU's backward has its own thread."""
        return threading.get_ident() == self._thread or torch._C._current_graph_task_id() != -1


@dataclass
class Tally:
    """One rank's totals over some steps. A rank's "own" time is all that it does not spend waiting."""

    rank: int
    steps: int = 0
    busy_steps: int = 0
    """The steps in which the rank had data, which alone show its speed. `ldp_async` counts gradients."""
    samples: int = 0
    largest_step: int = 0
    tokens: Any = 0
    """The count stays on the device if the user's counter returns a tensor."""
    bytes_sent: int = 0
    peak_memory: int = 0
    own_squares: float = 0.0
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    own_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(OWN_PHASES, 0.0))

    def add(
        self, seconds: dict[str, float], sent: int, samples: int, tokens: Any, gradients: int = 1
    ) -> None:
        self.steps += 1
        self.bytes_sent += sent
        for phase in PHASES:
            self.seconds[phase] += seconds[phase]
        if samples:
            self.busy_steps += gradients
            self.samples += samples
            self.tokens = self.tokens + tokens
            self.largest_step = max(self.largest_step, samples // gradients)
            self.own_squares += (sum(seconds.values()) - seconds[COMMUNICATION]) ** 2 / gradients
            for phase in OWN_PHASES:
                self.own_seconds[phase] += seconds[phase]

    @property
    def total_seconds(self) -> float:
        return sum(self.seconds.values())

    def own_work(self, phases: tuple[str, ...] = OWN_PHASES) -> float:
        """Return the mean seconds that a step takes without its waits."""
        return sum(self.own_seconds[phase] for phase in phases) / self.busy_steps

    def own_work_error(self) -> float:
        """Return the standard error of `own_work`."""
        variance = max(0.0, self.own_squares / self.busy_steps - self.own_work() ** 2)
        return math.sqrt(variance / (self.busy_steps - 1)) if self.busy_steps > 1 else math.inf

    def finished(self, device: torch.device) -> "Tally":
        return replace(self, tokens=float(self.tokens), peak_memory=_peak_memory(device))


def gather(trainer: Trainer, own: Tally) -> list[Tally]:
    """Return the tallies of the ranks that the strategy's collectives span. All of them must call it."""
    if trainer.world_size == 1:
        return [own]
    row = [1, *(value for _, value in leaves(vars(own)))]
    table = torch.zeros(trainer.world_size, len(row), dtype=torch.float64, device="cpu")
    table[trainer.global_rank] = torch.tensor(row, dtype=torch.float64, device="cpu")
    # The strategy's `all_gather` would make torch warn of a deprecation.
    table = trainer.strategy.reduce(table.to(trainer.strategy.root_device), reduce_op="sum")
    return [_unpack(iter(values)) for is_present, *values in table.tolist() if is_present]


def _unpack(values: Iterator[float]) -> Tally:
    """Rebuild a tally from its flattened fields, giving each the type of its default."""
    return Tally(**map_leaves(lambda _, default: type(default)(next(values)), vars(Tally(0, tokens=0.0))))


def _peak_memory(device: torch.device) -> int:
    """Return the peak since the process began. Resetting a device's peak would disturb other readers."""
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).max_memory_allocated(device)
    if sys.platform == "linux":  # on Linux, `ru_maxrss` starts at the parent process's peak
        return 1024 * sum(map(int, re.findall(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())))
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 0


def samples_in(batch: Any, full: int | None) -> int | None:
    """Count a batch's samples from shapes alone. `full`, the loader's batch size, is an upper bound."""
    first = next((part for part in _walk(batch) if _length(part) is not None), None)
    found = _length(first)
    if full is None or found is None:
        return full if found is None else found
    lengths = (len(part) if isinstance(part, list | tuple) else _length(part) for part in _descendants(batch))
    if found < full and full in lengths:
        return full  # the batch is a list of ragged samples, or is time-first with one label a sample
    return min(found, full)


def tokens_in(batch: Any) -> int:
    """Count the positions in `input_ids`, or in a first tensor that looks like it. Padding counts."""
    named = [part["input_ids"] for part in _walk(batch) if isinstance(part, Mapping) and "input_ids" in part]
    if named:
        return sum(ids.numel() for ids in named if isinstance(ids, Tensor))
    first = next((part for part in _walk(batch) if isinstance(part, Tensor)), None)
    is_text = first is not None and first.ndim >= 2 and first.dtype in (torch.int32, torch.int64)
    return first.numel() if first is not None and is_text else 0


def _length(part: Any) -> int | None:
    if getattr(part, "ndim", 0):
        return part.size(0) if isinstance(part, Tensor) else len(part)
    is_column = isinstance(part, list | tuple) and part and all(isinstance(item, str) for item in part)
    return len(part) if is_column else None


def _walk(value: Any) -> Iterator[Any]:
    yield value
    yield from _descendants(value)


def _descendants(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        return
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _walk(item)
