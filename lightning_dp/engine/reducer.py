"""Average gradients over the ranks, a bucket at a time, while backward still runs.

Note [Rounds]

Ranks meet at the start of a backward and fix a *round*: the buckets that each of them launches, in
order, whatever its own graph does. At the end they agree on which parameters had a gradient anywhere,
and on which buckets are dirty because a gradient came late or unannounced. Those get a second round.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import reduce
from itertools import count, islice
from operator import attrgetter, or_

import torch
from torch import Tensor

from lightning_dp.comm.control import ControlPlane, Intent, Request
from lightning_dp.comm.errors import RanksDisagreeError
from lightning_dp.comm.streams import ComputeStreams
from lightning_dp.comm.transport import Pending
from lightning_dp.engine.bucket import Bucket
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.failed_backward import FailedBackward, failed_on_some_ranks
from lightning_dp.engine.gradient_hooks import GradientHooks, untraced
from lightning_dp.engine.launch_order import LaunchOrder
from lightning_dp.engine.slots import Slot

# Larger gradients are moved as they arrive, which frees their memory. The others wait for one bulk copy.
_EAGER_NUMEL = 2**14
_requires_grad = attrgetter("requires_grad")


class Reducer:
    def __init__(
        self,
        control: ControlPlane,
        streams: ComputeStreams,
        config: EngineConfig,
        after_round: Callable[[list[int]], None],
    ) -> None:
        """`after_round` gets the indices of the parameters, in the order of their last gradients."""
        self.in_backward = False
        self.accumulating = False
        """Set while the gradients may stay local."""
        self.hooks = GradientHooks(control)
        self._hooks_are_due = False
        self._witnesses: dict[int, int | None] = {}  # by optimizer bit
        self._control = control
        self._streams = streams
        self._order = LaunchOrder(control, holds_at_first=config.stage < 2)
        self._config = config
        self._after_round = after_round
        self._reducing = False
        self._end_is_queued = self._has_failed = False
        self._failure: FailedBackward | None = None
        self._arrivals: dict[int, int] = {}
        self._usual_arrivals: dict[int, int] = {}  # above one under reentrant checkpointing
        self._queue: deque[Bucket] = deque()
        self._missing: Counter[Bucket] = Counter()
        self._waiting: set[Bucket] = set()
        self._opened: set[Bucket] = set()  # by this backward, if its gradients stay local
        self._launched: dict[Bucket, Pending] = {}
        self.use([])
        control.services[Intent.BACKWARD] = self._join
        control.backlog = self

    def use(self, buckets: list[Bucket]) -> None:
        self._buckets = buckets
        self._places: dict[int, tuple[Bucket, Slot, bool]] = {
            id(slot.param): (bucket, slot, len(slot.geometry.everything) >= _EAGER_NUMEL)
            for bucket in buckets
            for slot in bucket.slots
        }
        self._families = len({replace(bucket.plan.family, unit=None) for bucket in buckets})

    @torch.no_grad()
    def begin(self) -> None:
        hooked = self.hooks.defer()
        if self.accumulating and self._config.stage < 2 and not hooked:
            for bucket in filter(_expects_gradients, self._buckets):
                bucket.gradients.open()
        else:
            expected = 0
            for bucket in filter(_expects_gradients, self._buckets):
                bucket.gradients.fetch_kept()
                expected |= _optimizer_bit(bucket)
            self._start_round(self._requested(self._control.meet(Intent.BACKWARD, detail=expected)))
        self.in_backward = True

    @untraced
    def on_gradient(self, param: Tensor) -> None:
        """It runs for every parameter, so for most it only counts."""
        if not self._end_is_queued:
            self._end_is_queued = True
            self._queue_end()
        if self._streams.exist:
            self._streams.note_current()
        bucket, slot, large = self._places[id(param)]
        bucket.gradients.dirty = True
        if not self._reducing:
            if large or bucket not in self._opened:
                self._keep_local(bucket, slot, large)
            return
        arrivals = self._arrivals[slot.index] = self._arrivals.pop(slot.index, 0) + 1
        if bucket not in self._missing:
            return
        if arrivals == self._usual_arrivals.get(slot.index, 1):
            self._missing[bucket] -= 1
        if large or self._missing[self._queue[0]] <= 0:
            self._advance(bucket, slot, large)

    @torch.compiler.disable
    @torch.no_grad()
    def _keep_local(self, bucket: Bucket, slot: Slot, large: bool) -> None:
        self._opened.add(bucket)
        with self._streams.joined():
            bucket.gradients.open()
            if large:
                bucket.gradients.take([slot])

    @torch.compiler.disable
    @torch.no_grad()
    def _advance(self, bucket: Bucket, slot: Slot, large: bool) -> None:
        if large:
            # At stage 2 only the next bucket has room to take a gradient.
            if self._config.stage < 2 or bucket is self._queue[0]:
                with self._streams.joined():
                    bucket.gradients.take([slot])
            else:
                self._waiting.add(bucket)
        self._launch_ready()

    def note_failure(self) -> None:
        """The backward has raised."""
        if self.in_backward and self._reducing and not self._has_failed:
            self._has_failed = True
            params = [param for bucket in self._buckets for param in bucket.gradients.params]
            self._failure = FailedBackward(params, self.end, self._control)
        self._end_is_queued = False

    def forget_failure(self) -> None:
        if self._failure is not None:
            self._failure.abandon()

    @torch.no_grad()
    def end(self) -> None:
        self._control.finish_what_is_owed()
        if self._end_is_queued and self._reducing:
            raise RuntimeError(
                "Your code has caught an exception from its own call to `backward()`, and gradients of that "
                "batch are still in flight. Catch it in the module's `backward` hook, or optimize manually."
            )
        was_reducing = self.in_backward and self._reducing
        self.in_backward = self._end_is_queued = False
        self._opened.clear()
        if was_reducing:
            self._finish_rounds()

    @torch.no_grad()
    def flush(self) -> None:
        """Reduce whatever has stayed local, or was put into `.grad` by hand."""
        self.end()
        for bucket in self._buckets:
            bucket.gradients.dirty = bucket.gradients.needs_reduction()
        if any(bucket.gradients.dirty for bucket in self._buckets):
            self._join(self._control.meet(Intent.BACKWARD))

    def count_ready(self) -> int:
        return next(position for position in count() if not self._is_ready(position))

    @torch.no_grad()
    def launch_ready(self, count: int) -> None:
        for _ in range(count):
            self._launch_first()

    def witness(self, bucket: Bucket) -> int | None:
        """If some ranks skipped the bucket's last backward, one that ran it and has seen the result since."""
        return self._witnesses.get(_optimizer_bit(bucket))

    @torch.no_grad()
    def _join(self, requests: list[Request]) -> None:
        """Take part in a round without running a backward."""
        self.hooks.defer()
        self._start_round(self._requested(requests))
        self._finish_rounds()

    def _requested(self, requests: list[Request]) -> list[Bucket]:
        bits = reduce(or_, (request.detail for request in requests))
        buckets = [bucket for bucket in self._buckets if bits & _optimizer_bit(bucket)]
        witness = None if self._control.is_from_all(requests) else requests[0].rank
        self._witnesses.update(dict.fromkeys(map(_optimizer_bit, buckets), witness))
        return buckets

    def _start_round(self, buckets: Iterable[Bucket]) -> None:
        self._reducing = True
        self._opened.clear()
        self._order.begin_round()
        with self._streams.joined():
            for bucket in buckets:
                bucket.gradients.open()
                self._queue.append(bucket)
                self._missing[bucket] = sum(map(_requires_grad, bucket.gradients.params))

    def _launch_ready(self) -> None:
        # A rank that waited here would add nothing to the statistics that a rank with another graph asks
        # for first. Those layers' meetings launch what is ready instead.
        if self._syncs_statistics() or (self._config.stage < 3 and self._order.is_holding()):
            return
        while self._is_ready(0):
            self._launch_next()

    def _is_ready(self, position: int) -> bool:
        if position >= len(self._queue) or not (self._config.overlap or self._config.stage >= 2):
            return False
        # A bucket that lacks a gradient is given up on before those behind it pile up.
        return self._missing[self._queue[position]] <= 0 or len(self._waiting) > self._families + position

    def _launch_next(self) -> None:
        if self._takes_turns():
            self._control.meet_routinely(Intent.REDUCE_GRADIENTS, 0, 0, self._launch_first, reduces=True)
        self._launch_first()

    def _launch_first(self) -> None:
        if not self._queue:  # a promise from a longer round
            return
        bucket = self._queue.popleft()
        del self._missing[bucket]
        self._waiting.discard(bucket)
        bucket.gradients.dirty = False
        self._order.note_launch()
        with self._streams.joined():
            self._launched[bucket] = bucket.gradients.launch()
            if not self._config.overlap:
                self._launched[bucket].wait()

    def _finish_rounds(self) -> None:
        while dirty := self._finish_round():
            self._start_round(dirty)
        self._reducing = False
        arrivals, self._arrivals = self._arrivals, {}
        if not self._has_failed:
            self._usual_arrivals.update(arrivals)
            self._after_round(list(arrivals))
        self._has_failed, self._failure = False, None
        if self._hooks_are_due:
            self._hooks_are_due = False
            self.hooks.run()

    def _finish_round(self) -> list[Bucket]:
        """Launch the rest, wait, and return the buckets that need another round."""
        while self._queue:
            self._launch_next()
        if self._takes_turns():
            self._control.meet(Intent.REDUCE_GRADIENTS)
        launched, self._launched = self._launched, {}
        treatment = hash(tuple(bucket.gradients.treatment for bucket in launched))
        flags = [
            *(self._has_failed, not self._has_failed, treatment, ~treatment),
            *self._order.summary(),
            bool(self.hooks.due),
            *(bucket.gradients.dirty for bucket in self._buckets),
        ]
        for bucket in launched:
            flags += bucket.gradients.contributed
        agreed = iter(self._control.maximum(flags))
        if next(agreed) & next(agreed):
            raise failed_on_some_ranks()
        if next(agreed) != ~next(agreed):
            raise treated_differently(self._control)
        self._order.require_agreement(next(agreed), next(agreed))
        self._hooks_are_due = bool(next(agreed))
        dirty = [bucket for bucket in self._buckets if next(agreed)]
        with self._streams.joined():
            for bucket, pending in launched.items():
                pending.wait()
                bucket.gradients.treatment = 0
                bucket.gradients.close(list(islice(agreed, len(bucket.slots))))
        return dirty

    def _takes_turns(self) -> bool:
        """Whether a launch needs a meeting: it must not cross a gather, or SyncBatchNorm's collectives."""
        return self._config.stage == 3 or self._syncs_statistics()

    def _syncs_statistics(self) -> bool:
        return Intent.SYNC_BATCH_NORM in self._control.services

    @torch.compiler.disable
    def _queue_end(self, *_: object) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self._on_graph_done)

    @torch.compiler.disable
    def _on_graph_done(self) -> None:
        # Reentrant checkpointing runs a backward inside a node of ours: wait for the outer one.
        if (outer := torch._C._current_autograd_node()) is not None:
            outer.register_hook(self._queue_end)
        else:
            self._end_is_queued = False
            self.end()


def treated_differently(control: ControlPlane) -> RanksDisagreeError:
    return RanksDisagreeError(
        "Only some ranks have dropped, zeroed or replaced an averaged gradient. Call `zero_grad` and assign "
        f"`.grad` alike on all ranks, and let none skip a step or wait alone: {control.describe_positions()}."
    )


def _expects_gradients(bucket: Bucket) -> bool:
    return any(slot.param.requires_grad for slot in bucket.slots)


def _optimizer_bit(bucket: Bucket) -> int:
    optimizers = bucket.plan.family.optimizers
    return 1 << (optimizers[0] % 62 if optimizers else 62)
