"""Tell the stopwatch where Lightning's loop is, and when a rank waits for others."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn.parallel import DistributedDataParallel

from lightning_dp.callbacks.batch_size import data_parallel_ranks
from lightning_dp.callbacks.efficiency.stopwatch import (
    COMMUNICATION,
    COMPUTE,
    DATA,
    OTHER,
    PHASES,
    EventClock,
    Stopwatch,
    open_clock,
)
from lightning_dp.comm.pipes import Pipes
from lightning_dp.comm.transport import Traffic
from lightning_dp.strategies._lightning import Trainer
from lightning_dp.strategies.patches import override_on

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
            override_on(owner, name, partial(wrapper, getattr(owner, name)), undo)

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
            around(self._ddp, "_sync_buffers", self._wait)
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
    undo.callback(setattr, cls, name, vars(cls)[name])
    method = getattr(cls, name)
    setattr(cls, name, lambda *args, **kwargs: wrapper(method, *args, **kwargs))


def _all_reduce_bytes(ddp: DistributedDataParallel | None) -> int | None:
    """What a ring sends for one backward. A communication hook may send anything."""
    if ddp is None or ddp._comm_hooks:
        return None
    ranks = ddp.process_group.size()
    return 2 * sum(p.nbytes for p in ddp._module_parameters if p.requires_grad) * (ranks - 1) // ranks
