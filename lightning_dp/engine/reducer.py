"""Average gradients over the ranks, a bucket at a time, while backward still runs.

Note [Reduction passes]

All ranks must launch the same collectives in the same order, although their graphs may differ. So they
negotiate at the start of a backward and fix a *pass*: the buckets that each of them will launch, in order. A
rank launches the next bucket once it has all its gradients, and the rest when backward ends, with zeros for
what is missing. Then the ranks agree on which parameters had a gradient anywhere (the others keep `.grad`
None), and on which buckets are *dirty*: they got a gradient after their launch, or were not in the pass.
Those are reduced in another pass.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import reduce
from itertools import chain, count, islice
from operator import attrgetter, or_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.decorators import skip
from torch.utils.hooks import RemovableHandle

from lightning_dp.comm.control import ControlPlane, Op, Request
from lightning_dp.comm.errors import RanksDisagreeError
from lightning_dp.comm.streams import ComputeStreams
from lightning_dp.comm.transport import Pending
from lightning_dp.comm.user_collectives import is_nccl
from lightning_dp.engine.bucket import Bucket
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.interop.failed_backward import FailedBackward, failed_on_some_ranks
from lightning_dp.engine.layout import BucketKey, ParamView
from lightning_dp.engine.registry import ParamEntry

Hook = Callable[[Tensor], None]

# Larger gradients are copied as they arrive, which frees their memory. The others wait for one bulk copy.
_EAGER_NUMEL = 2**14
_requires_grad = attrgetter("requires_grad")
# Like `torch.compiler.disable` at no cost per call, but Dynamo skips only this frame, not its callees.
untraced = skip


class Reducer:
    """Decides when each bucket is reduced. The bucket's `Gradients` decide how.

    The engine calls `begin` before a backward, `on_gradient` from each parameter's hook, and
    `reduce_pending` before gradients are used. `end` runs once the graph is done. A rank that runs no
    backward takes part in the other ranks' passes through `_join`.
    """

    def __init__(
        self,
        control: ControlPlane,
        streams: ComputeStreams,
        config: EngineConfig,
        after_reduction: Callable[[list[int]], None],
    ) -> None:
        """`after_reduction` gets the parameters' indices, in the order in which their gradients came."""
        self.in_backward = False
        self.accumulating = False  # Whether this is inside `no_sync`.
        self.hooks = GradientHooks(control)
        self._hooks_are_due = False
        self._reference_ranks: dict[int, int | None] = {}  # The keys come from `_optimizer_bit`.
        self._control = control
        self._streams = streams
        self._order = LaunchOrder(control, holds_at_first=config.stage < 2)
        self._config = config
        self._after_reduction = after_reduction
        self._reducing = False  # Whether a pass is under way.
        self._end_is_queued = self._has_failed = False
        self._failure: FailedBackward | None = None
        self._arrivals: dict[int, int] = {}  # How many gradients each parameter got in this backward.
        self._usual_arrivals: dict[int, int] = {}  # Reentrant checkpointing can make it more than one.
        self._queue: deque[Bucket] = deque()  # The buckets that this pass has yet to launch, in order.
        self._missing: dict[Bucket, int] = {}  # How many gradients each of them still lacks.
        self._waiting: set[Bucket] = set()  # Those with large gradients that wait for a staging buffer.
        self._opened: set[Bucket] = set()  # The buckets that a backward without reductions has opened.
        self._launched: dict[Bucket, Pending] = {}
        self.use([])
        control.register(Op.BACKWARD, self._join)
        control.held_reductions = self

    def use(self, buckets: list[Bucket]) -> None:
        self._buckets = buckets
        self._places: dict[int, tuple[Bucket, ParamView, bool]] = {
            id(view.param): (bucket, view, len(view.geometry.everything) >= _EAGER_NUMEL)
            for bucket in buckets
            for view in bucket.param_views
        }
        self._key_count = len({replace(bucket.plan.bucket_key, unit=None) for bucket in buckets})

    @torch.no_grad()
    def begin(self) -> None:
        """Start a pass, unless gradients can accumulate locally, which takes a full buffer (stage < 2)."""
        hooked = self.hooks.defer()
        if self.accumulating and self._config.stage < 2 and not hooked:
            for bucket in filter(_expects_gradients, self._buckets):
                bucket.gradients.open()
        else:
            expected = 0
            for bucket in filter(_expects_gradients, self._buckets):
                bucket.gradients.gather_retained()
                expected |= _optimizer_bit(bucket)
            self._start_pass(self._requested(self._control.negotiate(Op.BACKWARD, detail=expected)))
        self.in_backward = True

    @untraced
    def on_gradient(self, param: Tensor) -> None:
        """Launch the buckets that this gradient completes. It runs for every parameter, so it is lean."""
        if not self._end_is_queued:
            self._end_is_queued = True
            self._queue_end()
        if self._streams.exist:
            self._streams.note_current()
        bucket, view, large = self._places[id(param)]
        bucket.gradients.dirty = True
        if not self._reducing:
            if large or bucket not in self._opened:
                self._keep_local(bucket, view, large)
            return
        arrivals = self._arrivals[view.index] = self._arrivals.pop(view.index, 0) + 1
        if bucket not in (missing := self._missing):  # It is launched, or not in this pass, and stays dirty.
            return
        if arrivals == self._usual_arrivals.get(view.index, 1):
            missing[bucket] -= 1
        if large or missing[self._queue[0]] <= 0:
            self._advance(bucket, view, large)

    @torch.compiler.disable
    @torch.no_grad()
    def _keep_local(self, bucket: Bucket, view: ParamView, large: bool) -> None:
        self._opened.add(bucket)
        with self._streams.joined():
            bucket.gradients.open()
            if large:
                bucket.gradients.take([view])

    @torch.compiler.disable
    @torch.no_grad()
    def _advance(self, bucket: Bucket, view: ParamView, large: bool) -> None:
        if large:
            # From stage 2 on, only the next bucket to launch has a staging buffer to copy into.
            if self._config.stage < 2 or bucket is self._queue[0]:
                with self._streams.joined():
                    bucket.gradients.take([view])
            else:
                self._waiting.add(bucket)
        self._launch_ready()

    def note_failure(self) -> None:
        """Record that backward has raised. User code may catch that and go on: see `FailedBackward`."""
        if self.in_backward and self._reducing and not self._has_failed:
            self._has_failed = True
            params = [param for bucket in self._buckets for param in bucket.gradients.params]
            self._failure = FailedBackward(params, self.end, self._control)
        self._end_is_queued = False

    def forget_failure(self) -> None:
        if self._failure is not None:
            self._failure.abandon()

    def end(self) -> None:
        """Finish the current backward's reductions, if there are any, so that `.grad` holds averages."""
        self._control.finish_deferred()
        if self._end_is_queued and self._reducing:
            raise RuntimeError(
                "Your code has caught an exception from its own call to `backward()`, and gradients of that "
                "batch are still in flight. Catch it in the module's `backward` hook, or optimize manually."
            )
        was_reducing = self.in_backward and self._reducing
        self.in_backward = self._end_is_queued = False
        self._opened.clear()
        if was_reducing:
            self._finish_passes()

    def reduce_pending(self) -> None:
        """Reduce the gradients that have accumulated locally, or that user code has put into `.grad`."""
        self.end()
        for bucket in self._buckets:
            bucket.gradients.dirty = bucket.gradients.needs_reduction()
        if any(bucket.gradients.dirty for bucket in self._buckets):
            self._join(self._control.negotiate(Op.BACKWARD))

    def count_ready(self) -> int:
        """Count the queued buckets that are ready. SyncBatchNorm launches them after it has negotiated."""
        return next(position for position in count() if not self._is_ready(position))

    @torch.no_grad()
    def launch_ready(self, count: int) -> None:
        for _ in range(count):
            self._launch_first()

    def reference_rank(self, bucket: Bucket) -> int | None:
        """Return a rank that ran the bucket's last backward, or None if all ranks did."""
        return self._reference_ranks.get(_optimizer_bit(bucket))

    @torch.no_grad()
    def _join(self, requests: list[Request]) -> None:
        """Take part in a pass without running a backward."""
        self.hooks.defer()
        self._start_pass(self._requested(requests))
        self._finish_passes()

    def _requested(self, requests: list[Request]) -> list[Bucket]:
        """Return the buckets of the optimizers for which any rank expects gradients."""
        bits = reduce(or_, (request.detail for request in requests))
        buckets = [bucket for bucket in self._buckets if bits & _optimizer_bit(bucket)]
        rank = None if self._control.is_from_all(requests) else requests[0].rank
        self._reference_ranks.update(dict.fromkeys(map(_optimizer_bit, buckets), rank))
        return buckets

    def _start_pass(self, buckets: Iterable[Bucket]) -> None:
        self._reducing = True
        self._opened.clear()
        self._order.begin_pass()
        with self._streams.joined():
            for bucket in buckets:
                bucket.gradients.open()
                self._queue.append(bucket)
                self._missing[bucket] = sum(map(_requires_grad, bucket.gradients.params))

    def _launch_ready(self) -> None:
        # A rank that waited here could not join a SyncBatchNorm that a rank with another graph reaches first.
        # So those layers' negotiations launch the ready buckets instead, through `launch_ready`.
        if self._syncs_statistics() or (self._config.stage < 3 and self._order.is_holding()):
            return
        while self._is_ready(0):
            self._launch_next()

    def _is_ready(self, position: int) -> bool:
        if position >= len(self._queue) or not (self._config.overlap or self._config.stage >= 2):
            return False
        # One waiting bucket for each key is normal. With more, an incomplete one goes, to bound memory.
        return self._missing[self._queue[position]] <= 0 or len(self._waiting) > self._key_count + position

    def _launch_next(self) -> None:
        if self._negotiates_launches():
            self._control.negotiate_cached(Op.REDUCE_GRADIENTS, 0, 0, self._launch_first, reduces=True)
        self._launch_first()

    def _launch_first(self) -> None:
        if not self._queue:  # The cached schedule may list more reductions than this backward has.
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

    @torch.no_grad()
    def _finish_passes(self) -> None:
        while dirty := self._finish_pass():
            self._start_pass(dirty)
        self._reducing = False
        arrivals, self._arrivals = self._arrivals, {}
        if not self._has_failed:
            self._usual_arrivals.update(arrivals)
            self._after_reduction(list(arrivals))
        self._has_failed, self._failure = False, None
        if self._hooks_are_due:
            self._hooks_are_due = False
            self.hooks.run()

    def _finish_pass(self) -> list[Bucket]:
        """Launch the remaining buckets, wait for all, and return those that need another pass."""
        while self._queue:
            self._launch_next()
        if self._negotiates_launches():
            self._control.negotiate(Op.REDUCE_GRADIENTS)
        launched, self._launched = self._launched, {}
        cleared = hash(tuple(bucket.gradients.cleared_digest for bucket in launched))
        present = list(chain.from_iterable(bucket.gradients.contributed for bucket in launched))
        contributed = hash(tuple(present))
        # One message carries all of this. The maxima of x and of ~x show whether all ranks have the same x.
        flags = [
            *(self._has_failed, not self._has_failed, cleared, ~cleared, contributed, ~contributed),
            *self._order.summary(),
            bool(self.hooks.due),
            *(bucket.gradients.dirty for bucket in self._buckets),
        ]
        agreed = iter(self._control.maximum(flags))
        if next(agreed) & next(agreed):  # Some rank has failed, and some rank has not.
            raise failed_on_some_ranks()
        if next(agreed) != ~next(agreed):
            raise cleared_differently(self._control)
        is_unequal = next(agreed) != ~next(agreed)
        self._order.require_agreement(next(agreed), next(agreed))
        self._hooks_are_due = bool(next(agreed))
        dirty = [bucket for bucket in self._buckets if next(agreed)]
        anywhere = iter(self._control.maximum(present) if is_unequal else present)
        with self._streams.joined():
            for bucket, pending in launched.items():
                pending.wait()
                bucket.gradients.cleared_digest = 0
                bucket.gradients.close(list(islice(anywhere, len(bucket.param_views))))
        return dirty

    def _negotiates_launches(self) -> bool:
        """Whether each launch is negotiated, so that it cannot cross a gather or SyncBatchNorm's sums."""
        return self._config.stage == 3 or self._syncs_statistics()

    def _syncs_statistics(self) -> bool:
        return self._control.handles(Op.SYNC_BATCH_NORM)

    @torch.compiler.disable
    def _queue_end(self, *_: object) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self._on_graph_done)

    @torch.compiler.disable
    def _on_graph_done(self) -> None:
        # Reentrant checkpointing runs a backward inside a node of the outer one, whose end is what counts.
        if (outer := torch._C._current_autograd_node()) is not None:
            outer.register_hook(self._queue_end)
        else:
            self._end_is_queued = False
            self.end()


def cleared_differently(control: ControlPlane) -> RanksDisagreeError:
    return RanksDisagreeError(
        "Only some ranks have dropped, zeroed or replaced an averaged gradient. Call `zero_grad` and assign "
        f"`.grad` alike on all ranks, and let none skip a step or wait alone: {control.describe_positions()}."
    )


def _expects_gradients(bucket: Bucket) -> bool:
    return any(map(_requires_grad, bucket.gradients.params))


def _optimizer_bit(bucket: Bucket) -> int:
    """The bit that stands for the bucket's optimizer when ranks say which buckets they will reduce."""
    optimizers = bucket.plan.bucket_key.optimizers
    return 1 << (optimizers[0] % 62 if optimizers else 62)


class _WatchedParam(NamedTuple):
    param: Tensor
    hooks: dict[int, Any]
    own: RemovableHandle


class _DeferredHook:
    """Replaces a user's hook, and only records that it is due. The user's handle still removes it."""

    def __init__(self, hook: Hook, due: set[int]) -> None:
        self.hook = hook
        self._due = due

    def __call__(self, param: Tensor) -> None:
        self._due.add(id(param))


class GradientHooks:
    """Installs the engine's post-accumulate hooks, and delays the user's until gradients are averaged."""

    def __init__(self, control: ControlPlane) -> None:
        self.due: set[int] = set()  # The ids of the parameters that got a gradient since the last `run`.
        self._control = control
        self._watched: dict[int, _WatchedParam] = {}
        self._tables: list[dict[int, Any]] = []  # Each watched parameter's hooks.

    def watch(self, param: Tensor, own_hook: Hook) -> None:
        """Hook a parameter, even a frozen one: its gradient may be the first sign that it is unfrozen."""
        if id(param) not in self._watched and not param.is_inference():
            required = param.requires_grad
            own = param.requires_grad_().register_post_accumulate_grad_hook(own_hook)
            param.requires_grad_(required)
            self._watched[id(param)] = _WatchedParam(param, param._post_accumulate_grad_hooks, own)
            self._tables.append(param._post_accumulate_grad_hooks)

    def defer(self) -> bool:
        """Delay the user's hooks, and return whether there are any."""
        if max(map(len, self._tables), default=0) < 2:
            return False
        for _, hooks, own in self._watched.values():
            for key, hook in hooks.items():
                if key != own.id and not isinstance(hook, _DeferredHook):
                    hooks[key] = _DeferredHook(hook, self.due)
        return True

    def run(self) -> None:
        """After a reduction, call on every rank the hooks that are due on any rank."""
        due = self._control.maximum([key in self.due for key in self._watched])
        self.due.clear()
        for watched, is_due in zip(list(self._watched.values()), due, strict=True):
            for hook in list(watched.hooks.values()) if is_due else ():
                if isinstance(hook, _DeferredHook):
                    hook.hook(watched.param)

    def close(self) -> None:
        self._tables.clear()
        while self._watched:
            _, hooks, own = self._watched.popitem()[1]
            own.remove()
            hooks.update({key: hook.hook for key, hook in hooks.items() if isinstance(hook, _DeferredHook)})


class ArrivalOrder:
    """The order in which gradients arrive, which the buckets follow so that they are complete early.

    It starts as the reverse of the order of definition, and is learned from each optimizer's first backward.
    """

    def __init__(self, control: ControlPlane) -> None:
        self._control = control
        self._seen: dict[str, int] = {}
        self._settled: set[str] = set()

    def sort(self, entries: Iterable[ParamEntry]) -> list[ParamEntry]:
        return sorted(entries, key=lambda entry: (self._seen.get(entry.name, len(self._seen)), -entry.index))

    def unsettled(self, bucket_keys: Mapping[ParamEntry, BucketKey]) -> list[ParamEntry]:
        return [e for e, key in bucket_keys.items() if key.trainable and e.name not in self._settled]

    def learn(
        self, arrivals: list[int], entries: list[ParamEntry], bucket_keys: Mapping[ParamEntry, BucketKey]
    ) -> bool:
        """Learn from one backward, and return whether it taught anything. All ranks must call it."""
        unsettled = self.unsettled(bucket_keys)
        positions = [-1] * len(entries)
        for position, index in enumerate(arrivals):
            positions[index] = position
        positions = self._control.maximum(positions)
        # One gradient fixes the order for its whole bucket key. Parameters without one count as last.
        reached = {bucket_keys[entry] for entry in unsettled if positions[entry.index] >= 0}
        if reached:
            self._settled.update(entry.name for entry in unsettled if bucket_keys[entry] in reached)
            arrived = [entry for entry in entries if positions[entry.index] >= 0]
            arrived.sort(key=lambda entry: positions[entry.index])
            names = dict.fromkeys(entry.name for entry in arrived)
            self._set_seen([*(name for name in self._seen if name not in names), *names])
        return bool(reached)

    def state_dict(self) -> dict[str, list[str]]:
        return {"seen": list(self._seen), "settled": sorted(self._settled)}

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        self._set_seen(state["seen"])
        self._settled = set(state["settled"])

    def _set_seen(self, names: list[str]) -> None:
        self._seen = {name: position for position, name in enumerate(names)}


class LaunchOrder:
    """Keeps reductions in one order with users' collectives under NCCL. See Note [Launch order].

    When a bucket is ready depends on a rank's graph, so ranks could launch it on different sides of a user's
    collective. Reductions are therefore held back while more of those collectives are expected.
    """

    def __init__(self, control: ControlPlane, holds_at_first: bool) -> None:
        """Holding back the first backward's reductions is safest, but takes memory for all gradients."""
        self._control = control
        self._matters = control.world_size > 1 and is_nccl(control.device_group)
        # The largest number of users' collectives that any backward has had.
        self._most_collectives: float = math.inf if holds_at_first and self._matters else 0
        self._at_start = 0
        self._positions: list[int] = []

    def begin_pass(self) -> None:
        self._at_start, self._positions = self._control.count_launches(), []

    def is_holding(self) -> bool:
        """Whether more of users' collectives may follow in this backward."""
        return bool(self._most_collectives) and self._position() < self._most_collectives

    def note_launch(self) -> None:
        if self._matters:
            self._positions.append(self._position())

    def summary(self) -> tuple[int, int]:
        """Return a digest of where the launches fell. `require_agreement` takes its maxima over ranks."""
        digest = hash(tuple(self._positions))
        return digest, ~digest

    def require_agreement(self, highest: int, inverse_of_lowest: int) -> None:
        self._most_collectives = max(
            self._position(), 0 if self._most_collectives == math.inf else self._most_collectives
        )
        if highest != ~inverse_of_lowest:
            raise RanksDisagreeError(
                "This backward has collectives of your own, and gradients that came in different orders on "
                "different ranks, so NCCL got the reductions in different places and may hang. Use the same "
                "parameters on all ranks, or `strategy='ldp_ddp'` or ZeRO-1 with `overlap=False`."
            )

    def _position(self) -> int:
        return self._control.count_launches() - self._at_start
