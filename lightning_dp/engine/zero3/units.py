"""Unshard ZeRO-3 weights one unit at a time, prefetch the next unit, and reshard the others.

Note [Unsharded units are a cache]
Correctness needs only that a unit is unsharded while it is in use. A sharded parameter is guarded, and is
unsharded when it is touched. Autograd saves references to weights and not their memory (`weights.py`). A
buffer that someone still views is not reused. Each all-gather is negotiated, so a wrong prefetch, or ranks
with different control flow, only cost time.

Note [Rounded weights]
With a codec, only the forward and backward of training see rounded weights, and only outside the rank's own
shard. So what a rank writes back to its shard has never been rounded. Any other read gathers exact values.

Note [Edits]
When user code writes to unsharded weights, each rank keeps only its own shard of the result. So an edit takes
effect only after the ranks have compared their versions. That op has a lower priority than an all-gather, so
a rank that is still reading gets the old weights, and not half of the new ones. Edits that differ are an
error. So is an edit that only some ranks made, unless the others had no batch or did not run that block, or
it replaces a whole parameter during a run, as loading does, before the others have computed with it.

If one rank reads block B in the middle of editing A, it asks to compare A before the others have finished.
So if the edits differ and the rank only wanted to reshard A, it keeps A gathered and compares again later.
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

from lightning_dp.comm.buffer_pool import BufferPool
from lightning_dp.comm.codecs import Codec
from lightning_dp.comm.control import ControlPlane, Op, Request
from lightning_dp.comm.errors import PeersLostError, RanksDisagreeError
from lightning_dp.comm.messages import broadcast_tensors
from lightning_dp.comm.streams import drain, is_accelerator
from lightning_dp.comm.transport import Transport
from lightning_dp.engine.interop.guard import (
    UnshardedParameter,
    ValueProvider,
    in_transform,
    outside_transforms,
    provider_of,
)
from lightning_dp.engine.layout import LocalShard, ParamView
from lightning_dp.engine.offload import transfer
from lightning_dp.engine.redistribute import ShardReader
from lightning_dp.engine.weights import with_own_storage
from lightning_dp.engine.zero3.weights import Builder, ShardedWeights, fingerprint, save_weight_references

# The host waits for a `ShardWriteCheck` only once the pending ones exceed both this and the largest bucket.
_WRITE_CHECK_BYTES = 2**26
_NO_UNIT = -1
_ADVICE = (
    "Change weights alike on all ranks, or on one inside `with trainer.strategy.full_parameters():`, "
    "entered on all ranks."
)
_SUBJECTS_PER_UNIT = 2**24
_NO_DIGEST = -(2**63)
_version_of = vars(torch._C.TensorBase)["_version"].__get__


class Unit(ValueProvider):
    """Buckets that are unsharded and resharded together, usually the parameters of one block."""

    def __init__(self, unsharder: "Unsharder", number: int, buckets: list[ShardedWeights]) -> None:
        self.unsharder = unsharder
        self.number = number
        self.buckets = buckets
        self.places: dict[int, tuple[ShardedWeights, ParamView]] = {
            id(view.param): (weights, view) for weights in buckets for view in weights.param_views
        }
        self.users = 0
        """How many `unsharded` contexts are open. The unit is not resharded while there is one."""
        self.is_rounded = False
        """Whether its last all-gather went through a codec; see Note [Rounded weights]."""
        self.edits = 0
        """How often user code has changed it; see Note [Edits]."""
        self.clean_fingerprints: list[int] | None = None
        """Its fingerprints before any edit. They are set only while user code may write to it."""
        self.is_used_outside = False
        """Whether code outside the unit's own modules may have written to it."""
        self.params = [view.param for weights in buckets for view in weights.param_views]
        self._version = 0

    @property
    def name(self) -> str:
        return next(iter(self.places.values()))[1].name or "a parameter"

    def fingerprints(self) -> list[int]:
        return [fingerprint(weights.current()) for weights in self.buckets if weights.full is not None]

    def is_edited(self) -> bool:
        return self.clean_fingerprints is not None and self.clean_fingerprints != self.fingerprints()

    def stop_watching(self) -> None:
        self.clean_fingerprints, self.is_used_outside = None, False

    @override
    def note_alias(self) -> None:
        if self.clean_fingerprints is None and not self.unsharder.is_initializing:
            # A unit that is already written gets an empty list, which matches no fingerprints.
            self.clean_fingerprints = self.fingerprints() if self._version == self._versions() else []

    @override
    def as_alias(self, tensor: Tensor) -> Tensor:
        return tensor if self.unsharder.is_initializing or in_transform() else with_own_storage(tensor)

    @override
    @contextmanager
    def provide(self, read_only: bool = False, for_own_module: bool = False) -> Iterator[None]:
        recomputing = torch._C._current_graph_task_id() != -1
        is_outside = not (for_own_module or recomputing)
        if for_own_module:
            self.unsharder.computed_with.add(self.number)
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
        self.unsharder.edits.overwrite(self, list(self.places).index(id(param)), values)
        return True

    @contextmanager
    def unsharded(self, watch: bool = True, exact: bool = True) -> Iterator[None]:
        """Hold the unit unsharded and unguarded. `watch` looks for edits, and `exact` forbids rounding."""
        self.unsharder.unshard(self, exact)
        if not self.users:
            self._version = self._versions()
        if watch:
            self.note_alias()
            self.is_used_outside = True
        self.users += 1
        for weights in self.buckets:
            weights.allow_writes()
            weights.lift_guards(nn.Parameter if exact else UnshardedParameter)
        try:
            yield
        finally:
            self.users -= 1
            if not self.users:
                if self._version != self._versions():
                    self.note_alias()
                builder = self.unsharder.builder
                for weights in self.buckets:
                    removed = weights.absorb_data_assignments(builder)
                    weights.guard()
                    while builder is not None and removed:  # so that casting a model does not make it whole
                        builder.offer(removed.pop())

    def _versions(self) -> int:
        with torch._C.DisableTorchFunctionSubclass():
            return sum(map(_version_of, self.params))


class Unsharder:
    """The cache of unsharded units; see Note [Unsharded units are a cache].

    Forward hooks, guards and saved-tensor hooks call `unshard`. The engine calls `flush` before an optimizer
    step and `regather` after it. It outlives a run, since the model may stay sharded.
    """

    def __init__(
        self, control: ControlPlane, transport: Transport, read_shard: ShardReader, prefetch: bool
    ) -> None:
        self.read_shard = read_shard
        self.patience: timedelta | None = None
        """How long an all-gather waits for the other ranks. During a run it is None: the group's timeout."""
        self.control = control
        self.transport = transport
        self.trace = Trace()
        self.codec: Codec | None = None
        self.is_training = False
        self.computed_with: set[int] = set()
        """The numbers of the units whose own modules have run in this pass."""
        self.builder: Builder | None = None
        self._prefetch = prefetch
        self._copies_to_host = False
        self._numbers = count()
        self._units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
        self._unsharded: dict[Unit, list[Tensor]] = {}  # with the buffer of each bucket
        self._by_storage: dict[int, ShardedWeights] = {}
        self._pool = BufferPool(max_idle=0)
        self._has_new_units = False
        self._pinned: set[Unit] = set()
        self._unchecked: dict[ShardedWeights, int] = {}
        """The offloaded buckets with a pending `ShardWriteCheck`, oldest first, and its size in bytes."""
        self._max_unchecked_bytes = _WRITE_CHECK_BYTES if is_accelerator(transport.device) else 0
        self._streams = transport.compute_streams
        self._last_needed: Unit | None = None
        control.register(Op.SHARE_WEIGHTS, self._broadcast_from_rank_zero)
        control.register(Op.GATHER_WEIGHTS, self._gather)
        self.edits = Edits(self)

    @property
    def is_initializing(self) -> bool:
        """Whether the model is being built. Ranks may then write different values; rank 0's are kept."""
        return self.builder is not None

    @property
    def is_running(self) -> bool:
        return self.patience is None

    def unit_by_number(self, number: int) -> Unit:
        if (unit := self._units.get(number)) is None:
            raise RanksDisagreeError(
                f"Another rank is using sharded weights that rank {self.control.rank} no longer has. Keep a "
                "sharded model on all ranks for as long as one of them uses it."
            )
        return unit

    def add(self, buckets: list[ShardedWeights], device: torch.device) -> Unit:
        """Make a unit of `buckets`, whose shards must be filled. All ranks must add the same units."""
        unit = Unit(self, next(self._numbers), buckets)
        self._units[unit.number], self._has_new_units = unit, True
        self._pool.max_idle = max(self._pool.max_idle, 2 * len(buckets))
        for weights in buckets:
            weights.shard_parameters(unit, device)
            self._copies_to_host |= weights.shard.device != device
            if self._max_unchecked_bytes:
                self._max_unchecked_bytes = max(self._max_unchecked_bytes, weights.nbytes)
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

    def unshard(self, unit: Unit, exact: bool = False) -> None:
        """Make the unit's weights usable, reshard the other units, and prefetch the next one."""
        with self._streams.joined():
            if unit.is_rounded and unit in self._unsharded and (exact or not self._may_round):
                self._unshard_exactly(unit)
            if unit is not self._last_needed:
                self._switch_to(unit, exact)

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
        self._last_needed = unit

    def note_stream(self) -> None:
        """Record that the current stream may be reading weights, so that resharding waits for it."""
        if self._streams.exist:
            self._streams.note_current()

    def pin_units_in_use(self) -> None:
        """Keep the units that are in use unsharded until the next pass begins."""
        self._pinned.update(unit for unit in self._unsharded if unit.users)

    def begin_pass(self, kind: str | None) -> None:
        self.control.schedule.begin(kind)
        self.computed_with.clear()
        self._pinned.clear()
        self.trace.begin(kind)

    def gathered(self, tensor: Tensor) -> ShardedWeights | None:
        """Return the unsharded bucket that `tensor` is a view of, if any."""
        return self._by_storage.get(tensor.untyped_storage()._cdata)

    def values_of(self, param: Tensor) -> Tensor:
        """Return a parameter's values for reading. To keep them, take a view, which prevents resharding."""
        if (unit := unit_of(param)) is None:
            return param.detach()
        unit.unsharder.unshard(unit)
        weights, view = unit.places[id(param)]
        return weights.values_of(view)

    def commit_edits(self) -> None:
        """Apply users' edits to the shards. It may negotiate, so call it before the op that uses them."""
        for unit in list(self._unsharded):
            if not self.is_initializing:
                self.edits.commit(unit)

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
            self._request(unit, rounded=False)
            for weights in unit.buckets:
                weights.forget_data_assignments()
                weights.finish_gather()
            if unit.clean_fingerprints is not None:
                unit.clean_fingerprints = unit.fingerprints()
        for weights in outdated:
            weights.allow_writes()

    def drop(self, unit: Unit) -> None:
        """Forget a unit whose parameters have become ordinary ones."""
        for weights in unit.buckets:
            weights.param_views = []
        users, unit.users = unit.users, 0
        unit.stop_watching()
        self._reshard([unit] if unit in self._unsharded else [], even_if_viewed=True)
        unit.users = users

    def close(self) -> None:
        """Remove the handlers, once no unit is left. FSDP2 gives these ops another meaning."""
        for op in (Op.SHARE_WEIGHTS, Op.GATHER_WEIGHTS, Op.WRITE_WEIGHTS, Op.WRITE_OUTSIDE_FORWARD):
            self.control.unregister(op)

    def free_buffers(self) -> None:
        self._pool.clear()

    @torch.no_grad()
    def _unshard_exactly(self, unit: Unit) -> None:
        for weights in unit.buckets:  # A prefetch may still be running.
            weights.finish_gather()
        self._request(unit, rounded=False)
        for weights in unit.buckets:
            weights.finish_gather()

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
        for unit in map(self.unit_by_number, sorted({request.subject for request in requests})):
            if unit in self._unsharded and not self.is_initializing and unit.clean_fingerprints is None:
                self._write_back(unit)
            is_rounded = all(request.detail for request in requests if request.subject == unit.number)
            codec = self.codec if is_rounded else None
            if unit.number in wanted:
                unit.is_rounded = codec is not None
                if unit not in self._unsharded:
                    self._unsharded[unit] = [self._buffer_for(weights) for weights in unit.buckets]
                for weights, buffer in zip(unit.buckets, self._unsharded[unit], strict=True):
                    self._by_storage[buffer.untyped_storage()._cdata] = weights
                    weights.start_gather(buffer, codec)
                continue
            for weights in unit.buckets:  # This rank only contributes its shards to the others.
                with self._streams.joined():
                    buffer = self._buffer_for(weights)
                    weights.gather_into(buffer, codec).wait()
                    self._pool.release(buffer)

    def _reshard(
        self, units: Iterable[Unit], even_if_viewed: bool = False, may_postpone: bool = False
    ) -> None:
        self._last_needed = None
        for unit in units:
            viewed = unit in self._pinned or any(weights.is_aliased() for weights in unit.buckets)
            if unit.users or (viewed and not even_if_viewed):
                continue
            if not self._write_back(unit, may_postpone):
                may_postpone = False  # Edits that really differ must not keep the whole model unsharded.
                continue
            unit.stop_watching()
            for weights, buffer in zip(unit.buckets, self._unsharded.pop(unit), strict=True):
                weights.reshard()
                del self._by_storage[buffer.untyped_storage()._cdata]
                if not viewed:
                    self._pool.release(buffer)
                if weights.write_check is not None:
                    self._unchecked[weights] = self._unchecked.pop(weights, weights.write_check.values.nbytes)
        in_backward = torch._C._current_graph_task_id() != -1  # It inherits the forward's pending checks.
        self._update_offloaded_shards(keep_bytes=self._max_unchecked_bytes * (3 if in_backward else 1))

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
        if unit.clean_fingerprints is not None:
            return self.edits.commit(unit, may_postpone)
        # No edit was seen, but a custom kernel can write to the weights without leaving a sign.
        for weights in unit.buckets:
            weights.write_back(weights.current())
        return True

    @torch.no_grad()
    def _broadcast_from_rank_zero(self, requests: list[Request]) -> None:
        """Fill every rank's shards from rank 0's copy of a unit."""
        for weights in self._units[requests[0].subject].buckets:
            full = weights.full if self.control.rank == 0 else None
            if full is None:
                full = self.transport.allocate(weights.plan.numel, weights.dtype)
            dist.broadcast(full.view(torch.uint8), group=self.control.device_group, group_src=0)
            weights.overwrite_shard(full)

    def _buffer_for(self, weights: ShardedWeights) -> Tensor:
        if self._has_new_units and not self.is_initializing:
            self._has_new_units = False
            self._pool.expect(each.nbytes for unit in self._units.values() for each in unit.buckets)
        is_kept = weights.nbytes <= self._pool.max_bytes  # Shared memory is slow to make, and so must last.
        transport = self.transport
        return self._pool.acquire(
            weights.nbytes, transport.allocate_transient if is_kept else transport.allocate
        )


def unit_of(param: Tensor) -> Unit | None:
    provider = provider_of(param)
    return provider if isinstance(provider, Unit) else None


def local_shard_of(param: Tensor) -> LocalShard | None:
    """Return this rank's shard of a ZeRO-3 parameter, as of its unsharder's last `flush`."""
    if (unit := unit_of(param)) is None:
        return None
    weights, view = unit.places[id(param)]
    return LocalShard(view.geometry, view.local_range, view.shard_in(weights.shard))


class Trace:
    """Predicts the next unit to prefetch, from the order of the units in the last pass of the same kind."""

    def __init__(self) -> None:
        self._passes: dict[str, list[int]] = {}
        self._current: list[int] | None = None
        self._previous: list[int] = []
        self._cursor = 0

    def begin(self, kind: str | None) -> None:
        """Start a pass, such as a training batch. Between passes `kind` is None, and nothing is predicted."""
        self._current, self._cursor = None, 0
        if kind is not None:
            self._current = []
            self._previous, self._passes[kind] = self._passes.get(kind, []), self._current

    def record(self, number: int) -> int:
        """Note that a unit is needed, and return the one that followed it last time."""
        if self._current is None:
            return _NO_UNIT
        if self._current[-1:] != [number]:
            self._current.append(number)
            try:
                self._cursor = self._previous.index(number, self._cursor) + 1
            except ValueError:
                return _NO_UNIT
        return self._previous[self._cursor] if self._cursor < len(self._previous) else _NO_UNIT

    def interrupt(self) -> None:
        """Mark an optimizer step. Nothing is prefetched across it, since the step would make it stale."""
        self.record(_NO_UNIT)


class Edits:
    """Applies what user code writes to unsharded weights to the shards of all ranks; see Note [Edits].

    A request's subject encodes a unit's number and, to overwrite one parameter, its position counted from 1.
    """

    def __init__(self, unsharder: Unsharder) -> None:
        self.are_from_a_checkpoint = False
        """Whether a checkpoint is being loaded. All ranks then have equal values, so none are compared."""
        self._unsharder, self._control = unsharder, unsharder.control
        self._may_postpone: Unit | None = None
        for op in (Op.WRITE_WEIGHTS, Op.WRITE_OUTSIDE_FORWARD):
            self._control.register(op, self._handle)

    def commit(self, unit: Unit, may_postpone: bool = False) -> bool:
        """Apply the unit's edit. Return False if the edits still differ, and it must stay unsharded."""
        # A write inside forward must be handled before `SYNC_BATCH_NORM`, and any other after it.
        op = Op.WRITE_OUTSIDE_FORWARD if unit.is_used_outside else Op.WRITE_WEIGHTS
        self._may_postpone = unit if may_postpone else None
        try:
            while unit.is_edited():
                self._handle(self._control.negotiate(op, unit.number * _SUBJECTS_PER_UNIT))
                if may_postpone and self._may_postpone is None:
                    return False
        finally:
            self._may_postpone = None
        return True

    def overwrite(self, unit: Unit, position: int, values: Tensor) -> None:
        subject = unit.number * _SUBJECTS_PER_UNIT + position + 1
        while True:
            requests = self._control.negotiate(Op.WRITE_OUTSIDE_FORWARD, subject)
            is_ours = min(request.subject for request in requests) == subject
            self._handle(requests, values if is_ours else None)
            if is_ours:
                return

    @torch.no_grad()
    def _handle(self, requests: list[Request], values: Tensor | None = None) -> None:
        request = min(requests, key=lambda request: request.subject)
        number, position = divmod(request.subject, _SUBJECTS_PER_UNIT)
        unit = self._unsharder.unit_by_number(number)
        with self._unsharder.transport.compute_streams.joined():
            for weights in unit.buckets:
                if weights.full is not None:
                    weights.finish_gather()
            if position:
                self._overwrite(unit, position - 1, values, request)
            else:
                self._commit(unit)
        unit.edits += 1

    def _commit(self, unit: Unit) -> None:
        """Compare the ranks' edits, and write them to the shards of all ranks if they are consistent."""
        control, has_edit = self._control, unit.is_edited()
        digest = hash(tuple(unit.fingerprints())) >> 1 if has_edit else 0
        highest, inverse_of_lowest, source_from_end, *flags = control.maximum(
            [
                *((digest, ~digest) if has_edit else (_NO_DIGEST, _NO_DIGEST)),
                has_edit * (control.world_size - control.rank),
                not has_edit,
                not has_edit and not control.idle,
                has_edit and unit.is_used_outside,
                has_edit and unit.is_rounded,  # Rounded weights differ by rank, so cannot be compared.
                self._may_postpone is unit,
            ]
        )
        any_without_edit, any_active_without_edit, is_outside, is_rounded, any_postpones = flags
        if not source_from_end:
            return
        is_partial = (any_active_without_edit and is_outside) or (any_without_edit and is_rounded)
        differs = highest != ~inverse_of_lowest and not is_rounded
        if any_postpones and (is_partial or differs):
            if self._may_postpone is unit:
                self._may_postpone = None
            return
        if is_partial:
            raise RanksDisagreeError(
                f"The weights around '{unit.name}' were changed on some ranks only. {_ADVICE}"
            )
        if differs:
            raise RanksDisagreeError(f"The ranks wrote different values around '{unit.name}'. {_ADVICE}")
        for weights in unit.buckets:
            transport = self._unsharder.transport
            full = weights.current() if has_edit else transport.allocate(weights.plan.numel, weights.dtype)
            if any_without_edit:
                source = control.world_size - source_from_end
                broadcast_tensors([full], control.device_group, transport.device, source)
            if has_edit:
                weights.write_back(full)
                continue
            self._wait_for_readers(weights.shard)
            weights.overwrite_shard(full)
            if weights.full is not None:
                weights.full.copy_(full)
        if unit.clean_fingerprints is not None:
            unit.clean_fingerprints = unit.fingerprints()

    def _overwrite(self, unit: Unit, position: int, values: Tensor | None, request: Request) -> None:
        """Replace one parameter's values. Ranks that were not given any receive them from one that was."""
        control, device = self._control, self._unsharder.transport.device
        weights, view = list(unit.places.values())[position]
        is_from_all = control.is_from_all([request])
        if not (is_from_all or self._unsharder.is_running):
            raise RanksDisagreeError(
                f"'{view.name}' is sharded, and was loaded on some ranks only. {_ADVICE}"
            )
        if not is_from_all:
            has_run, has_asked = unit.number in self._unsharder.computed_with, values is not None
            precedes_forward = has_asked and self._unsharder.is_training and not has_run
            if all(control.maximum([precedes_forward, has_run and not has_asked and not control.idle])):
                raise RanksDisagreeError(
                    f"'{view.name}' was loaded on some ranks only, inside a step in which the others have "
                    f"already computed with its old values. {_ADVICE}"
                )
            full = torch.empty(view.geometry.shape, dtype=weights.shard.dtype, device=device)
            if values is not None:
                full.copy_(values)
            broadcast_tensors([full], control.device_group, device, request.rank)
            values = full if values is None else values
        assert values is not None
        if not self.are_from_a_checkpoint:
            message = f"The ranks wrote different values to '{view.name}'. {_ADVICE}"
            control.consistency.expect_equal(values.to(weights.shard.dtype), message)
            if not self._unsharder.is_running:
                control.consistency.check(control)
        weights.update_offloaded_shard()
        if view.local_range:
            self._wait_for_readers(weights.shard)
            own = self._unsharder.read_shard(values, view.geometry, view.local_range)
            transfer(view.shard_in(weights.shard), own)
        if weights.full is not None:
            is_clean = unit.clean_fingerprints is not None and not unit.is_edited()
            weights.values_of(view).copy_(values)
            if is_clean:
                unit.clean_fingerprints = unit.fingerprints()

    def _wait_for_readers(self, shard: Tensor) -> None:
        if shard.is_cpu:  # An all-gather for another rank may still be uploading it.
            drain(self._unsharder.transport.device)
