"""Charge every moment of training to one phase, by the host's clock or by the device's events.

One rank's totals over some steps, and their way to the other ranks.

Tell the stopwatch where Lightning's loop is, and when a rank waits for others.

One rank's measurements during one `fit`. Nothing here communicates or waits for a device in a step.

How many samples and tokens a batch holds, from shapes alone.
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
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn.parallel import DistributedDataParallel

from lightning_dp._compat.lightning import DataLoaderIterDataFetcher, Trainer
from lightning_dp._compat.patches import override_on, patch
from lightning_dp.callbacks.base import data_parallel_ranks, loader_batch_size
from lightning_dp.comm.messages import leaves, map_leaves
from lightning_dp.comm.shared_memory import Pipes
from lightning_dp.comm.transport import Traffic
from lightning_dp.loop import hooks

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


OWN_PHASES = tuple(phase for phase in PHASES if phase != COMMUNICATION)


@dataclass
class Tally:
    rank: int
    steps: int = 0
    busy_steps: int = 0
    """Those in which it had data, which alone say how fast it is. Under `ldp_async`, its gradients."""
    samples: int = 0
    largest_step: int = 0
    tokens: Any = 0
    """It stays on the device if the user's counter returns a tensor."""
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
        """The seconds that a step takes without its waits."""
        return sum(self.own_seconds[phase] for phase in phases) / self.busy_steps

    def own_work_error(self) -> float:
        """The standard error of `own_work`."""
        variance = max(0.0, self.own_squares / self.busy_steps - self.own_work() ** 2)
        return math.sqrt(variance / (self.busy_steps - 1)) if self.busy_steps > 1 else math.inf

    def finished(self, device: torch.device) -> "Tally":
        return replace(self, tokens=float(self.tokens), peak_memory=_peak_memory(device))


def gather(trainer: Trainer, own: Tally) -> list[Tally]:
    """The tallies of the ranks that the strategy's collectives span. All of those must call it."""
    if trainer.world_size == 1:
        return [own]
    row = [1, *(value for _, value in leaves(vars(own)))]
    table = torch.zeros(trainer.world_size, len(row), dtype=torch.float64, device="cpu")
    table[trainer.global_rank] = torch.tensor(row, dtype=torch.float64, device="cpu")
    # Not `all_gather`, with which torch warns of a deprecation.
    table = trainer.strategy.reduce(table.to(trainer.strategy.root_device), reduce_op="sum")
    return [_unpack(iter(values)) for is_present, *values in table.tolist() if is_present]


def _unpack(values: Iterator[float]) -> Tally:
    """Rebuild a tally from its flattened fields, giving each the type of its default."""
    return Tally(**map_leaves(lambda _, default: type(default)(next(values)), vars(Tally(0, tokens=0.0))))


def _peak_memory(device: torch.device) -> int:
    """Of the whole process so far: resetting a device's peak would disturb others who read it."""
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).max_memory_allocated(device)
    if sys.platform == "linux":  # where `ru_maxrss` begins at the peak of the process that started this one
        return 1024 * sum(map(int, re.findall(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())))
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 0


_after_backward = torch.autograd.Variable._execution_engine.queue_callback


class Timeline:
    """Note [Waits]

    A rank that waits for a straggler must not look busy, wherever it waits: at a meeting of the control
    plane, in `self.log(sync_dist=True)`, in a collective of the user's or in Lightning's own broadcast. On
    the host all of these end in `Work.wait` or a pipe, and on a GPU most in `Stream.wait_event`, so those
    are timed. Our transports wait on a thread, and count that in `traffic`. torch's DDP waits in C++, in a
    callback that runs once backward has computed its last gradient.
    """

    def __init__(self, trainer: Trainer, undo: ExitStack) -> None:
        strategy, loop = trainer.strategy, trainer.fit_loop.epoch_loop
        counters = [getattr(strategy, name, None) for name in ("traffic", "inner_traffic")]
        own = [counter for counter in counters if isinstance(counter, Traffic)]
        self._hides_waits = trainer.world_size > 1 and not own
        self._ddp = strategy.model if isinstance(strategy.model, DistributedDataParallel) else None
        self._ddp_traffic, self._ddp_bytes = Traffic(), _all_reduce_bytes(self._ddp)
        self.knows_bytes = not self._hides_waits or self._ddp_bytes is not None
        is_partly_seen = self._hides_waits or data_parallel_ranks(trainer) < trainer.world_size
        self.estimates = {"bytes_sent_per_step"} if is_partly_seen else set()
        if is_partly_seen or (trainer.world_size > 1 and strategy.root_device.type != "cpu"):
            self.estimates |= {"compute_seconds", "communication_seconds"}
        self.watch = Stopwatch(open_clock(strategy.root_device), own or [self._ddp_traffic])
        if strategy.root_device.type != "cpu" and not isinstance(self.watch.clock, EventClock):
            self.estimates |= {f"{phase}_seconds" for phase in PHASES}  # the host runs ahead of the device
        self.fetches = 0
        """Batches that `training_step(dataloader_iter)` has asked for."""
        self.is_spoilt = False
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
            around(strategy, "optimizer_step", self._step_by_hand)
        if self._ddp is not None:
            override_on(self._ddp, "_sync_buffers", partial(self._wait, self._ddp._sync_buffers), undo)
        if self._hides_waits:  # NCCL runs it on the compute stream, without a `Work.wait`
            around(loop, "_broadcast_sigterm_tensor", self._wait)
        if trainer.world_size > 1:
            _around_method(dist.Work, "wait", self._wait, undo)
            _around_method(Pipes, "tell", self._wait, undo)
            for name in ("wait", "trigger_wait"):  # DTensor's collectives
                _around_method(AsyncCollectiveTensor, name, self._wait, undo)
            if isinstance(clock := self.watch.clock, EventClock):
                _around_method(type(clock.stream), "wait_event", self._wait_on_stream, undo)

    def begin_batch(self) -> None:
        self._in_batch, self.fetches = True, 0
        self.watch.start(OTHER)

    def pause(self) -> None:
        self._in_batch = False
        self.watch.pause()

    @torch.compiler.disable
    def begin_backward(self, loss: Tensor) -> None:
        if not self._hides_waits or not isinstance(loss, Tensor) or not loss.requires_grad:
            return
        if self._ddp is not None and self._ddp.require_backward_grad_sync:
            self._ddp_traffic.bytes_sent += self._ddp_bytes or 0
        loss.register_hook(self._at_first_gradient)

    @torch.compiler.disable
    def _at_first_gradient(self, _: Tensor) -> None:
        _after_backward(self._at_last_gradient)  # first in the queue, and so before torch's own

    @torch.compiler.disable
    def _at_last_gradient(self) -> None:
        _after_backward(self._resume_computing)
        self.watch.switch(COMMUNICATION)

    def _before_fetch(self, hook: Callable[[], None]) -> None:
        self.watch.start(DATA)
        hook()

    def _after_fetch(self, hook: Callable[[], None]) -> None:
        hook()
        if self._in_batch:
            self.fetches += 1
            self.watch.switch(COMPUTE)

    def _move_batch(self, move: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batch = move(*args, **kwargs)
        if self.watch.phase == DATA:
            self.watch.switch(OTHER)
        return batch

    def _compute(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.watch.switch(COMPUTE)
        return step(*args, **kwargs)

    def _step_by_hand(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        self._resume_computing()
        return result

    @torch.compiler.disable
    def _resume_computing(self) -> None:
        self.watch.switch(COMPUTE)

    def _run_batch(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = run(*args, **kwargs)
        self._in_batch = False
        self.watch.begin_gap()
        return outputs

    def _save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.is_spoilt |= self._in_batch
        self.watch.pause()
        return save(*args, **kwargs)

    @torch.compiler.disable
    def _wait(self, wait: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        watch, phase = self.watch, self.watch.phase
        if phase in (None, COMMUNICATION) or not watch.is_on_critical_path():
            return wait(*args, **kwargs)
        watch.start(COMMUNICATION)
        try:
            return wait(*args, **kwargs)
        finally:
            watch.start(phase)

    def _wait_on_stream(self, wait: Callable[..., Any], stream: Any, *args: Any, **kwargs: Any) -> Any:
        assert isinstance(self.watch.clock, EventClock)
        if stream == self.watch.clock.stream:
            return self._wait(wait, stream, *args, **kwargs)
        return wait(stream, *args, **kwargs)


def _around_method(cls: type, name: str, wrapper: Callable[..., Any], undo: ExitStack) -> None:
    method = getattr(cls, name)
    patch(cls, name, lambda *args, **kwargs: wrapper(method, *args, **kwargs), undo)


def _all_reduce_bytes(ddp: DistributedDataParallel | None) -> int | None:
    """What a ring sends for one backward. A communication hook may send anything."""
    if ddp is None or ddp._comm_hooks:
        return None
    ranks = ddp.process_group.size()
    return 2 * sum(p.nbytes for p in ddp._module_parameters if p.requires_grad) * (ranks - 1) // ranks


Counter = Callable[[Any], Any]


class Recorder:
    def __init__(
        self,
        trainer: Trainer,
        warmup_steps: int,
        batch_size: int | Counter | None,
        tokens_per_sample: int | None,
        count_tokens: Counter | None,
    ) -> None:
        self.undo = ExitStack()
        self.timeline = Timeline(trainer, self.undo)
        self.steps = 0
        """Those of this run, with the warm-up. A step is all the batches of one accumulation."""
        self.counts_batches = False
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
        """The highest that the first parameter group has had, or the last if it is a tensor."""
        return None if self._peak_rate is None else float(self._peak_rate)

    def begin_epoch(self) -> None:
        loaders = self._trainer.fit_loop._combined_loader
        self._full_batch = loader_batch_size(self._trainer)
        self._is_combined = loaders is not None and len(loaders.flattened) > 1
        if self._batches:  # `on_train_batch_start` has ended the epoch, and refused a batch that was counted
            self._batches = self._samples = self._tokens = 0
            self.timeline.is_spoilt = self._trainer.accumulate_grad_batches > 1

    def begin_batch(self, batch: Any) -> None:
        self.timeline.begin_batch()
        if batch is not None and not self._module_fetches():
            self._count(batch, 1)  # before `training_step` can take it apart

    def note_rate(self) -> None:
        groups = self._trainer.optimizers[0].param_groups if self._trainer.optimizers else []
        if (rate := groups[0].get("lr") if groups else None) is not None:
            keeps_last = isinstance(rate, Tensor) or not isinstance(self._peak_rate, int | float)
            self._peak_rate = rate if keeps_last else max(rate, self._peak_rate)

    def end_batch(self, batch: Any) -> bool:
        """Returns whether it has ended a step."""
        trainer, timeline = self._trainer, self.timeline
        if timeline.fetches and batch is not None:
            self._count(batch, timeline.fetches)
        if trainer.fit_loop._should_accumulate():
            return False
        marks = timeline.watch.lap()
        if self.steps >= self._warmup_steps and not timeline.is_spoilt:
            gradients = math.ceil(self._batches / trainer.accumulate_grad_batches)
            self._unread.append((marks, self._samples, self._tokens, gradients))
        self._batches = self._samples = self._tokens = 0
        timeline.is_spoilt = False
        self.steps += 1
        self.read(wait=False)
        return True

    def read(self, wait: bool) -> None:
        """Tally the steps that the device has finished, or all."""
        watch = self.timeline.watch
        while self._unread and (wait or watch.clock.has_passed(self._unread[0][0][-1][0])):
            marks, *counts = self._unread.popleft()
            seconds, sent = watch.read(marks)
            if any(seconds.values()):
                self.total.add(seconds, sent, *counts)
                self._window.add(seconds, sent, *counts)

    def take_window(self) -> Tally:
        """The steps since the last call."""
        self.read(wait=True)
        window, self._window = self._window, Tally(self._window.rank)
        return window

    def _module_fetches(self) -> bool:
        return isinstance(self._trainer.fit_loop._data_fetcher, DataLoaderIterDataFetcher)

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
            samples, self.counts_batches = 1, True
        tokens = samples * self._tokens_per_sample if self._tokens_per_sample else self._count_tokens(batch)
        if isinstance(tokens, Tensor):
            tokens = tokens.sum(dtype=torch.int64)  # a total in half precision would soon stop growing
        self._batches += 1
        self._samples += times * samples
        self._tokens = self._tokens + times * tokens


def samples_in(batch: Any, full: int | None) -> int | None:
    """`full` is the loader's batch size, if known. A batch can be smaller, but not larger."""
    first = next((part for part in _parts(batch) if _length(part) is not None), None)
    found = _length(first)
    if full is None or found is None:
        return full if found is None else found
    if found < full and any(
        (len(part) if isinstance(part, list | tuple) else _length(part)) == full for part in _below(batch)
    ):
        return full  # samples of unequal shapes in a list, or time first and a label for each sample
    return min(found, full)


def tokens_in(batch: Any) -> int:
    """The positions in `input_ids`, or in a first tensor that looks like it. Padding counts."""
    named = [part["input_ids"] for part in _parts(batch) if isinstance(part, Mapping) and "input_ids" in part]
    if named:
        return sum(ids.numel() for ids in named if isinstance(ids, Tensor))
    first = next((part for part in _parts(batch) if isinstance(part, Tensor)), None)
    is_text = first is not None and first.ndim >= 2 and first.dtype in (torch.int32, torch.int64)
    return first.numel() if first is not None and is_text else 0


def _length(part: Any) -> int | None:
    if getattr(part, "ndim", 0):
        return part.size(0) if isinstance(part, Tensor) else len(part)
    is_column = isinstance(part, list | tuple) and part and all(isinstance(item, str) for item in part)
    return len(part) if is_column else None


def _parts(value: Any) -> Iterator[Any]:
    yield value
    yield from _below(value)


def _below(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        return
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item)
