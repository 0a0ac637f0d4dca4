"""Unshard ZeRO-3 weights one unit at a time, prefetch the next unit, and reshard the others.

Note [Unsharded units are a cache]
Correctness needs only that a unit is unsharded while it is in use. A sharded parameter is guarded, and is
unsharded when it is touched. Autograd saves references to weights and not their memory
(`saved_tensors.py`). A buffer that someone still views is not reused. Each all-gather is negotiated, so a
wrong prefetch, or ranks with different control flow, only cost time.

Note [Rounded weights]
With a codec, only the forward and backward of training see rounded weights, and only outside the rank's own
shard. So what a rank writes back to its shard has never been rounded. Any other read gathers exact values.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import count

import torch
import torch.distributed as dist
from torch import Tensor, nn
from typing_extensions import override

from lightning_dp.comm.codecs import Codec
from lightning_dp.comm.control import ControlPlane, Op, Request
from lightning_dp.comm.errors import PeersLostError
from lightning_dp.comm.streams import drain, is_accelerator
from lightning_dp.comm.transport import Pending, Transport
from lightning_dp.engine.interop.guard import (
    GuardedParameter,
    UnshardedParameter,
    ValueProvider,
    guard,
    in_transform,
    outside_transforms,
    provider_of,
    set_classes,
)
from lightning_dp.engine.layout import LocalShard, ParamView
from lightning_dp.engine.redistribute import ShardReader
from lightning_dp.engine.staging import StagingBuffers
from lightning_dp.engine.weights import with_own_storage
from lightning_dp.engine.zero3.edits import Edits, WatchedWeights, look_up
from lightning_dp.engine.zero3.saved_tensors import save_weight_references
from lightning_dp.engine.zero3.trace import Trace
from lightning_dp.engine.zero3.weights import Builder, ShardedWeights

# The host waits for a `ShardWriteCheck` only once the pending ones exceed both this and the largest bucket.
_WRITE_CHECK_BYTES = 2**26
_version_of = vars(torch._C.TensorBase)["_version"].__get__


class Unit:
    """Buckets that are unsharded and resharded together: those of one block, or of several small ones."""

    def __init__(self, unsharder: "Unsharder", number: int, buckets: list[ShardedWeights]) -> None:
        self.unsharder = unsharder
        self.number = number
        self.buckets = buckets
        self.places: dict[int, tuple[ShardedWeights, ParamView]] = {
            id(view.param): (weights, view) for weights in buckets for view in weights.param_views
        }
        self.params = [view.param for weights in buckets for view in weights.param_views]
        self.parts: weakref.WeakValueDictionary[int, UnitPart] = weakref.WeakValueDictionary()
        """The parameters own their parts. Without a cycle, the shards are freed as soon as they move."""
        self.watched: dict[UnitPart, None] = {}
        """The parts to which user code may be writing; see Note [Edits]."""
        self.users = 0
        """How many of its parts' `unsharded` contexts are open. It is not resharded while there is one."""

    @property
    def name(self) -> str:
        return next(iter(self.places.values()))[1].name or "a parameter"

    @property
    def is_rounded(self) -> bool:
        return self.buckets[0].is_rounded

    @property
    def edits(self) -> int:
        return sum(part.edits for part in self.parts.values())

    def is_edited(self) -> bool:
        return any(part.is_edited() for part in self.watched)


class UnitPart(WatchedWeights, ValueProvider):
    """The parameters of one block, or of one module outside the blocks.

    Small parts share a `Unit`, but each has its own guards and edits, so sharing changes only what is sent.
    """

    def __init__(self, unit: Unit, number: int, views: dict[ShardedWeights, list[ParamView]]) -> None:
        super().__init__(number, views)
        self.unit, self.unsharder = unit, unit.unsharder
        self.users = 0
        """How many `unsharded` contexts are open."""
        self._views = views
        self._params = [view.param for _, view in self.places]
        self._version = 0
        for param in self._params:
            guard(param, self)

    def stop_watching(self) -> None:
        self.clean_fingerprints, self.is_used_outside = None, False
        self.unit.watched.pop(self, None)

    def forget_parameters(self) -> None:
        """Leave the parameters alone from now on, since they have become ordinary ones."""
        self.stop_watching()
        self._views, self._params = {}, []

    @override
    def note_alias(self) -> None:
        if self.clean_fingerprints is None and not self.unsharder.is_initializing:
            # A part that is already written gets an empty list, which matches no fingerprints.
            self.clean_fingerprints = self.fingerprints() if self._version == self._versions() else []
            self.unit.watched[self] = None

    @override
    def as_alias(self, tensor: Tensor) -> Tensor:
        return tensor if self.unsharder.is_initializing or in_transform() else with_own_storage(tensor)

    @override
    @contextmanager
    def provide(self, read_only: bool = False, for_own_module: bool = False) -> Iterator[None]:
        is_outside = not for_own_module and torch._C._current_graph_task_id() == -1  # Backward may recompute.
        if for_own_module:
            self.unsharder.edits.computed_with.add(self.number)
        unsharded = self.unsharded(watch=is_outside and not read_only, exact=is_outside)
        if in_transform() or not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
            with outside_transforms(unsharded):
                self.unsharder.pin_units_in_use()  # Without our hooks, autograd saves the weights.
                yield
        else:
            with unsharded, save_weight_references(self.unsharder):
                yield

    @override
    def overwrite(self, param: Tensor, values: Tensor) -> bool:
        """Write to the shard directly, so that `load_state_dict` gathers nothing and reads only its part."""
        if self.unsharder.is_initializing or self.users:
            return False
        self.unsharder.flush()
        self.unsharder.edits.overwrite(self, self.places.index(self.unit.places[id(param)]), values)
        return True

    @contextmanager
    def unsharded(self, watch: bool = True, exact: bool = True) -> Iterator[None]:
        """Hold the part unsharded and unguarded. `watch` looks for edits, and `exact` forbids rounding."""
        self.unsharder.unshard(self, exact)
        if not self.users:
            self._version = self._versions()
        if watch:
            self.note_alias()
            self.is_used_outside = not self.unsharder.is_initializing
        self.users += 1
        self.unit.users += 1
        for weights in self._views:
            weights.allow_writes()
        set_classes(self._params, nn.Parameter if exact else UnshardedParameter)
        try:
            yield
        finally:
            self.users -= 1
            self.unit.users -= 1
            if not self.users:
                self._end_use()

    def _end_use(self) -> None:
        if self._version != self._versions():
            self.note_alias()
        builder, removed = self.unsharder.builder, []
        for weights, views in self._views.items():
            if weights.has_data_assignments(views):
                set_classes(self._params, nn.Parameter)
                for view in weights.absorb_data_assignments(views, builder):
                    views.remove(view)
                    removed.append(view.param)
                self._params = [view.param for members in self._views.values() for view in members]
        set_classes(self._params, GuardedParameter)
        while builder is not None and removed:  # so that casting a model does not make it whole
            builder.offer(removed.pop())

    def _versions(self) -> int:
        with torch._C.DisableTorchFunctionSubclass():
            return sum(map(_version_of, self._params))


class Unsharder:
    """The cache of unsharded units; see Note [Unsharded units are a cache].

    Forward hooks, guards and saved-tensor hooks call `unshard`. The engine calls `flush` before an optimizer
    step and `regather` after it. It outlives a run, since the model may stay sharded.
    """

    def __init__(
        self, control: ControlPlane, transport: Transport, read_shard: ShardReader, prefetch: bool
    ) -> None:
        self.patience: timedelta | None = None
        """How long an all-gather waits for the other ranks. During a run it is None: the group's timeout."""
        self.control = control
        self.transport = transport
        self.trace = Trace()
        self.codec: Codec | None = None
        self.is_training = False
        self.builder: Builder | None = None
        self._prefetch = prefetch
        self._copies_to_host = False
        self._numbers = count()
        self._units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
        self._unsharded: dict[Unit, list[Tensor]] = {}  # with the buffer of each bucket
        self._by_storage: dict[int, ShardedWeights] = {}
        self.buffers = StagingBuffers(transport)
        self._has_new_units = False
        self._pinned: set[Unit] = set()
        self._unchecked: dict[ShardedWeights, int] = {}
        """The offloaded buckets with a pending `ShardWriteCheck`, oldest first, and its size in bytes."""
        self._max_unchecked_bytes = _WRITE_CHECK_BYTES if is_accelerator(transport.device) else 0
        self._streams = transport.compute_streams
        self._last_needed: UnitPart | None = None
        control.register(Op.SHARE_WEIGHTS, self._broadcast_from_rank_zero)
        control.register(Op.GATHER_WEIGHTS, self._gather)
        self.edits = Edits(self, control, transport, read_shard)

    @property
    def is_initializing(self) -> bool:
        """Whether the model is being built. Ranks may then write different values; rank 0's are kept."""
        return self.builder is not None

    @property
    def is_running(self) -> bool:
        return self.patience is None

    def add(self, buckets: list[ShardedWeights], device: torch.device) -> Unit:
        """Make a unit of `buckets`, whose shards must be filled. All ranks must add the same units."""
        unit = Unit(self, next(self._numbers), buckets)
        self._units[unit.number], self._has_new_units = unit, True
        self.buffers.keep_idle(2 * len(buckets))
        parts: dict[int | None, dict[ShardedWeights, list[ParamView]]] = {}
        for weights in buckets:
            weights.shard_parameters(device)
            for view, tensor in zip(weights.param_views, weights.plan.tensors, strict=True):
                parts.setdefault(tensor.bucket_key.unit, {}).setdefault(weights, []).append(view)
            self._copies_to_host |= weights.shard.device != device
            if self._max_unchecked_bytes:
                self._max_unchecked_bytes = max(self._max_unchecked_bytes, weights.nbytes)
        for views in parts.values():
            part = UnitPart(unit, next(self._numbers), views)
            self.edits.parts[part.number] = unit.parts[part.number] = part
        return unit

    @contextmanager
    def training(self) -> Iterator[None]:
        """Mark a forward or backward of training, which may use rounded weights."""
        before, self.is_training = self.is_training, True
        try:
            yield
        finally:
            self.is_training = before

    @property
    def _may_round(self) -> bool:
        return self.is_training and self.codec is not None

    def unshard(self, part: UnitPart, exact: bool = False) -> None:
        """Make the part's weights usable, reshard the other units, and prefetch the next one."""
        unit = part.unit
        with self._streams.joined():
            if unit.is_rounded and unit in self._unsharded and (exact or not self._may_round):
                self._unshard_exactly(unit)
            if part is not self._last_needed:
                is_ready = self._last_needed is not None and self._last_needed.unit is unit
                if not is_ready or any(other.watched for other in self._unsharded):
                    self._switch_to(unit, exact)
                if unit.watched:
                    self._commit_other_parts(part, may_postpone=exact and self.is_running)
                self._last_needed = part

    def _commit_other_parts(self, part: UnitPart, may_postpone: bool) -> None:
        """Commit the edits of the parts that would now be resharded if they were units of their own."""
        if not (self.is_initializing or self._is_viewed(part.unit)):
            for other in [other for other in part.unit.watched if other is not part and not other.users]:
                if self.edits.commit(other, may_postpone):
                    other.stop_watching()
                else:
                    may_postpone = False

    @torch.no_grad()
    def _switch_to(self, unit: Unit, exact: bool) -> None:
        next_unit = self._units.get(self.trace.record(unit.number)) if self._prefetch else None
        others = [other for other in self._unsharded if other not in (unit, next_unit)]
        self._reshard(others, may_postpone=exact and self.is_running)
        for wanted in (unit, next_unit):
            if wanted is not None and wanted not in self._unsharded:
                self._request(wanted, rounded=self._may_round and not (exact and wanted is unit))
        for weights in unit.buckets:
            weights.finish_gather()

    def before_reducing(self, weights: ShardedWeights) -> None:
        """Reshard the unit in use if this is its only bucket, whose gradients then get its buffer.

        That must not negotiate, since a negotiation may be what launches the reduction.
        """
        unit = None if self._last_needed is None else self._last_needed.unit
        if unit is not None and unit.buckets == [weights] and not (unit.watched or self.is_initializing):
            self._reshard([unit])

    def note_stream(self) -> None:
        """Record that the current stream may be reading weights, so that resharding waits for it."""
        if self._streams.exist:
            self._streams.note_current()

    def pin_units_in_use(self) -> None:
        """Keep the units that are in use unsharded until the next pass begins."""
        self._pinned.update(unit for unit in self._unsharded if unit.users)

    def begin_pass(self, kind: str | None) -> None:
        self.control.schedule.begin(kind)
        self.edits.computed_with.clear()
        self._pinned.clear()
        self.trace.begin(kind)

    def gathered(self, tensor: Tensor) -> ShardedWeights | None:
        """Return the unsharded bucket that `tensor` is a view of, if any."""
        return self._by_storage.get(tensor.untyped_storage()._cdata)

    def values_of(self, param: Tensor) -> Tensor:
        """Return a parameter's values for reading. To keep them, take a view, which prevents resharding."""
        if not isinstance(part := provider_of(param), UnitPart):
            return param.detach()
        part.unsharder.unshard(part)
        weights, view = part.unit.places[id(param)]
        return weights.values_of(view)

    def commit_edits(self) -> None:
        """Apply users' edits to the shards. It may negotiate, so call it before the op that uses them."""
        for part in [part for unit in self._unsharded for part in unit.watched]:
            if not self.is_initializing:
                self.edits.commit(part)

    def flush_together(self, even_if_viewed: bool = False) -> None:
        """Commit edits and `flush`. All ranks must call it."""
        self.commit_edits()
        self.control.negotiate(Op.SET_UP)
        self.flush(even_if_viewed)

    @torch.no_grad()
    def flush(self, even_if_viewed: bool = False) -> None:
        """Bring the shards up to date, and reshard every unit that is not in use."""
        self.reshard_all(even_if_viewed)
        self._update_offloaded_shards(keep_bytes=-1)
        for weights in (weights for unit in self._unsharded for weights in unit.buckets):
            weights.update_offloaded_shard()
        if self._copies_to_host:
            drain(self.transport.device)

    @torch.no_grad()
    def reshard_all(self, even_if_viewed: bool = False) -> None:
        """Reshard like `flush`, but without blocking the host, so offloaded shards may still be stale."""
        with self._streams.joined():
            self._reshard(list(self._unsharded), even_if_viewed)
            for unit in list(self._unsharded):
                self._write_back(unit)

    @torch.no_grad()
    def regather(self) -> None:
        """After the shards have changed, refresh the units that `flush` could not reshard."""
        self.trace.interrupt()
        outdated = [weights for unit in self._unsharded for weights in unit.buckets if weights.may_be_written]
        for weights in outdated:
            weights.may_be_written = False  # Otherwise the all-gather would write the old values back.
        for unit in list(self._unsharded):
            for weights in unit.buckets:
                weights.forget_data_assignments()
            self._gather_again(unit)
        for weights in outdated:
            weights.allow_writes()

    def drop(self, unit: Unit) -> None:
        """Forget a unit whose parameters have become ordinary ones."""
        for weights in unit.buckets:
            weights.keep_only([])
        users, unit.users = unit.users, 0
        for part in unit.parts.values():
            part.forget_parameters()
        self._reshard([unit] if unit in self._unsharded else [], even_if_viewed=True)
        unit.users = users

    def close(self) -> None:
        """Remove the handlers, once no unit is left. FSDP2 gives these ops another meaning."""
        for op in (Op.SHARE_WEIGHTS, Op.GATHER_WEIGHTS, Op.WRITE_WEIGHTS, Op.WRITE_OUTSIDE_FORWARD):
            self.control.unregister(op)

    def free_buffers(self) -> None:
        self.buffers.clear()

    @torch.no_grad()
    def _unshard_exactly(self, unit: Unit) -> None:
        self._last_needed = None
        for weights in unit.buckets:  # A prefetch may still be running.
            weights.finish_gather()
        for part in list(unit.watched):
            self.edits.commit(part)
        self._gather_again(unit)

    def _gather_again(self, unit: Unit) -> None:
        self._request(unit, rounded=False)
        for weights in unit.buckets:
            weights.finish_gather()
        for part in unit.watched:
            part.clean_fingerprints = part.fingerprints()

    def _request(self, unit: Unit, rounded: bool) -> None:
        """Negotiate the all-gather of a unit, and start it."""
        usual, self.control.patience = self.control.patience, self.patience or self.control.patience
        try:
            key = (unit.number, int(rounded))
            handler = partial(self._gather, [Request((), *key)])
            requests = self.control.negotiate_cached(Op.GATHER_WEIGHTS, *key, handler)
        except PeersLostError as error:
            raise PeersLostError(
                f"'{unit.name}' is sharded, and no other rank came to gather it. "
                "If none has failed, this rank alone is reading weights: do that inside "
                "`with trainer.strategy.full_parameters():`, entered on all ranks."
            ) from error
        finally:
            self.control.patience = usual
        self._gather(requests)

    @torch.no_grad()
    def _gather(self, requests: list[Request]) -> None:
        """Handle an all-gather op: start it for every unit that any rank has asked for."""
        wanted = {request.subject for request in requests if self.control.rank in request.ranks}
        for number in sorted({request.subject for request in requests}):
            unit = look_up(self._units, number, self.control)
            if unit in self._unsharded and not self.is_initializing:
                # A part in use may hold an edit that is yet to be seen, and that other ranks must not get.
                self._write_back_unwatched(unit, even_in_use=number in wanted)
            is_rounded = all(request.detail for request in requests if request.subject == unit.number)
            codec = self.codec if is_rounded else None
            if unit.number in wanted:
                lent: list[tuple[Tensor, Pending | None]]
                if unit in self._unsharded:
                    lent = [(buffer, None) for buffer in self._unsharded[unit]]
                else:
                    lent = [self._buffer_for(weights) for weights in unit.buckets]
                    self._unsharded[unit] = [buffer for buffer, _ in lent]
                for weights, (buffer, earlier) in zip(unit.buckets, lent, strict=True):
                    weights.start_gather(buffer, codec, earlier)
                    self._by_storage[weights.storage_key] = weights
                continue
            for weights in unit.buckets:  # This rank only contributes its shards to the others.
                with self._streams.joined():
                    buffer, earlier = self._buffer_for(weights)
                    if earlier is not None:
                        earlier.wait()
                    weights.gather_into(buffer, codec).wait()
                    self.buffers.release(buffer)

    def _reshard(
        self, units: Iterable[Unit], even_if_viewed: bool = False, may_postpone: bool = False
    ) -> None:
        self._last_needed = None
        for unit in units:
            viewed = self._is_viewed(unit)
            if unit.users or (viewed and not even_if_viewed):
                continue
            if not self._write_back(unit, may_postpone):
                may_postpone = False  # Edits that really differ must not keep the whole model unsharded.
                continue
            for part in list(unit.watched):
                part.stop_watching()
            for weights, buffer in zip(unit.buckets, self._unsharded.pop(unit), strict=True):
                del self._by_storage[weights.storage_key]
                weights.reshard()
                if not viewed:
                    self.buffers.release(buffer)
                if weights.write_check is not None:
                    self._unchecked[weights] = self._unchecked.pop(weights, weights.write_check.values.nbytes)
        in_backward = torch._C._current_graph_task_id() != -1  # It inherits the forward's pending checks.
        self._update_offloaded_shards(keep_bytes=self._max_unchecked_bytes * (3 if in_backward else 1))

    def _is_viewed(self, unit: Unit) -> bool:
        return unit in self._pinned or any(weights.is_aliased() for weights in unit.buckets)

    def _update_offloaded_shards(self, keep_bytes: int) -> None:
        """Finish the oldest write checks, until the pending ones hold at most `keep_bytes`."""
        excess = sum(self._unchecked.values()) - keep_bytes
        for weights in list(self._unchecked) if excess > 0 else ():
            if excess > 0 and not weights.may_be_written:
                weights.update_offloaded_shard()
                excess -= self._unchecked.pop(weights)

    def _write_back(self, unit: Unit, may_postpone: bool = False) -> bool:
        """Copy the unit's changes into its shards. Return False if that was postponed; see Note [Edits]."""
        if not any(weights.may_be_written and weights.param_views for weights in unit.buckets):
            return True
        if self.is_initializing:
            if self.control.rank == 0:
                self._broadcast_from_rank_zero(self.control.negotiate(Op.SHARE_WEIGHTS, unit.number))
            return True
        if not all(self.edits.commit(part, may_postpone) for part in list(unit.watched)):
            return False
        self._write_back_unwatched(unit, even_in_use=True)
        return True

    def _write_back_unwatched(self, unit: Unit, even_in_use: bool) -> None:
        """No edit was seen there, but a custom kernel can write to the weights without leaving a sign."""
        if unit.watched or (unit.users and not even_in_use):
            parts = (p for p in unit.parts.values() if p not in unit.watched and (even_in_use or not p.users))
            spans = [span for part in parts for span in part.spans]
        else:
            spans = [(weights, weights.everything) for weights in unit.buckets]
        for weights, span in spans:
            if weights.may_be_written and weights.param_views:
                weights.write_back(span, weights.current(span))

    @torch.no_grad()
    def _broadcast_from_rank_zero(self, requests: list[Request]) -> None:
        """Fill every rank's shards from rank 0's copy of a unit."""
        for weights in self._units[requests[0].subject].buckets:
            full = weights.full if self.control.rank == 0 else None
            if full is None:
                full = self.transport.allocate(weights.plan.numel, weights.dtype)
            dist.broadcast(full.view(torch.uint8), group=self.control.device_group, group_src=0)
            weights.overwrite_shard(weights.everything, full)

    def _buffer_for(self, weights: ShardedWeights) -> tuple[Tensor, Pending | None]:
        if self._has_new_units and not self.is_initializing:
            self._has_new_units = False
            self.buffers.expect(each.nbytes for unit in self._units.values() for each in unit.buckets)
        return self.buffers.for_gather(weights.nbytes)


def unit_of(param: Tensor) -> Unit | None:
    provider = provider_of(param)
    return provider.unit if isinstance(provider, UnitPart) else None


def local_shard_of(param: Tensor) -> LocalShard | None:
    """Return this rank's shard of a ZeRO-3 parameter, as of its unsharder's last `flush`."""
    if (unit := unit_of(param)) is None:
        return None
    weights, view = unit.places[id(param)]
    return LocalShard(view.geometry, view.local_range, view.shard_in(weights.shard))
