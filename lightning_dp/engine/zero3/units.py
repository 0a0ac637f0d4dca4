"""The weights that stage 3 gathers and releases together, as their guards and modules see them.

Gather units of stage-3 weights when they are needed, one ahead, and release the others.

Note [Paging is a cache]

Nothing here is needed for a right result except that a unit is present while it is in use. A released
parameter is guarded and comes back when touched; autograd holds references to weights, not their
memory (`saved_weights.py`); and a buffer that anyone still views is not released. Each gather is asked
for at a meeting, so a wrong guess, or ranks with different control flow, only cost time.

Note [Rounded weights]

With a codec, only training's forward and backward see rounded weights, and only in other ranks' chunks.
So what a rank writes back to its shard has never been rounded. Any other read gathers the unit exactly.

Guess which unit is needed next, from the last pass of the same kind.

Bring what user code has written to gathered weights into the shards, on all ranks at once.

Note [Edits]
A rank keeps only its part of what it wrote, so an edit counts only once the ranks have compared theirs. That
is a service, less urgent than a gather: a rank that is still reading gets the old weights, and not half of
the new ones. Edits that differ are an error. So is one that some ranks lack, unless they could not make it,
having no batch or not running that block, or it replaces a whole parameter during a run, as loading does.

A rank that alone reads another block in between two writes asks to compare before its peers do. So a rank
that only wants to release a unit may keep it gathered when the edits differ, and compare again later.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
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
from lightning_dp.engine.zero3.weights import ShardedWeights, fingerprint, saving_references


class Unit(ValueProvider):
    """Buckets that are gathered and released together."""

    def __init__(self, unsharder: "Unsharder", number: int, buckets: list[ShardedWeights]) -> None:
        self.unsharder = unsharder
        self.number = number
        self.buckets = buckets
        self.places: dict[int, tuple[ShardedWeights, ParamView]] = {
            id(slot.param): (weights, slot) for weights in buckets for slot in weights.param_views
        }
        self.users = 0
        self.is_rounded = False
        """Whether its last gather went through a codec; see Note [Rounded weights] in `unsharder.py`."""
        self.edits = 0
        """How often user code has changed it; see Note [Edits] in `edits.py`."""
        self.unedited: list[int] | None = None
        """Its fingerprints, while it is lent to code that may write it."""
        self.is_lent_outside = False
        """Whether that is code outside its own modules."""
        self._params = [slot.param for weights in buckets for slot in weights.param_views]
        self._version = 0

    @property
    def name(self) -> str:
        return next(iter(self.places.values()))[1].name or "a parameter"

    def fingerprints(self) -> list[int]:
        return [fingerprint(weights.current()) for weights in self.buckets if weights.full is not None]

    def is_edited(self) -> bool:
        return self.unedited is not None and self.unedited != self.fingerprints()

    def stop_watching(self) -> None:
        self.unedited, self.is_lent_outside = None, False

    @override
    def note_alias(self) -> None:
        if self.unedited is None and not self.unsharder.rank_zero_decides:
            self.unedited = self.fingerprints() if self._version == self._versions() else []

    @override
    def as_alias(self, tensor: Tensor) -> Tensor:
        return tensor if self.unsharder.rank_zero_decides or in_transform() else with_own_storage(tensor)

    @override
    @contextmanager
    def lend(self, to_read: bool = False, to_its_module: bool = False) -> Iterator[None]:
        recomputing = torch._C._current_graph_task_id() != -1
        is_outside = not (to_its_module or recomputing)
        present = self.present(watch=is_outside and not to_read, exact=is_outside)
        if in_transform() or not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
            with outside_transforms(present):
                self.unsharder.pin_units_in_use()  # the graph saves the weights themselves
                yield
        else:
            with present, saving_references(self.unsharder):
                yield

    @override
    def overwrite(self, param: Tensor, values: Tensor) -> bool:
        """So `load_state_dict` gathers nothing, and reads only this rank's part of a checkpoint."""
        if self.unsharder.rank_zero_decides or self.users:
            return False
        self.unsharder.flush()
        self.unsharder.edits.overwrite(self, list(self.places).index(id(param)), values)
        return True

    @contextmanager
    def present(self, watch: bool = True, exact: bool = True) -> Iterator[None]:
        self.unsharder.need(self, exact)
        if not self.users:
            self._version = self._versions()
        if watch:
            self.note_alias()
            self.is_lent_outside = True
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
                for weights in self.buckets:
                    weights.follow_rebinding(self.unsharder.check_rebinding, self.unsharder.rank_zero_decides)
                    weights.guard()

    def _versions(self) -> int:
        with torch._C.DisableTorchFunctionSubclass():
            return sum(map(_version_of, self._params))


_version_of = vars(torch._C.TensorBase)["_version"].__get__


def unit_of(param: Tensor) -> Unit | None:
    provider = provider_of(param)
    return provider if isinstance(provider, Unit) else None


def local_shard_of(param: Tensor) -> LocalShard | None:
    """This rank's part of a paged parameter, as of its pager's last `flush`."""
    if (unit := unit_of(param)) is None:
        return None
    weights, slot = unit.places[id(param)]
    return LocalShard(slot.geometry, slot.local_range, slot.shard_in(weights.shard))


# The host waits for the oldest answer only beyond this, or beyond a block if that is larger.
_LENT_BYTES = 2**26


class Unsharder:
    def __init__(
        self, control: ControlPlane, transport: Transport, read_shard: ShardReader, prefetch: bool
    ) -> None:
        self.read_shard = read_shard
        self.patience: timedelta | None = None
        """How long a gather waits for the other ranks, if not for the group's timeout."""
        self.control = control
        self.transport = transport
        self.trace = Trace()
        self.codec: Codec | None = None
        self._may_round = False
        self.rank_zero_decides = False
        """Set while the model is built, when ranks may write different values."""
        self.check_rebinding: Callable[[Tensor], None] = lambda _: None
        self._prefetch = prefetch
        self._copies_to_host = False
        self._numbers = count()
        self._units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
        self._present: dict[Unit, list[Tensor]] = {}
        self._by_storage: dict[int, ShardedWeights] = {}
        self._pool = BufferPool(max_idle=0)
        self._pinned: set[Unit] = set()
        self._lent: dict[ShardedWeights, int] = {}
        """Offloaded buckets whose shards may be out of date, oldest first, and what their copies take."""
        self._most_lent = _LENT_BYTES if is_accelerator(transport.device) else 0
        self._streams = transport.compute_streams
        self._last_needed: Unit | None = None
        control.register(Op.SHARE_WEIGHTS, self._share)
        control.register(Op.GATHER_WEIGHTS, self._gather)
        self.edits = Edits(self)

    @property
    def is_running(self) -> bool:
        return self.patience is None

    def unit_numbered(self, number: int) -> Unit:
        if (unit := self._units.get(number)) is None:
            raise RanksDisagreeError(
                f"Another rank is using sharded weights that rank {self.control.rank} no longer has. Keep a "
                "sharded model on all ranks for as long as one of them uses it."
            )
        return unit

    def add(self, buckets: list[ShardedWeights], device: torch.device) -> Unit:
        """Release the parameters of `buckets`, whose shards must be filled. All ranks add the same."""
        unit = Unit(self, next(self._numbers), buckets)
        self._units[unit.number] = unit
        self._pool.max_idle = max(self._pool.max_idle, 2 * len(buckets))
        for weights in buckets:
            weights.take_over(unit, device)
            self._copies_to_host |= weights.shard.device != device
            self._most_lent = self._most_lent and max(self._most_lent, weights.nbytes)
        return unit

    @contextmanager
    def training(self) -> Iterator[None]:
        """Around a forward or a backward whose weights may be rounded."""
        before, self._may_round = self._may_round, self.codec is not None
        try:
            yield
        finally:
            self._may_round = before

    def need(self, unit: Unit, exact: bool = False) -> None:
        with self._streams.joined():
            if unit.is_rounded and unit in self._present and (exact or not self._may_round):
                self._gather_exactly(unit)
            if unit is not self._last_needed:
                self._turn_to(unit, exact)

    @torch.no_grad()
    def _turn_to(self, unit: Unit, exact: bool) -> None:
        following = self._units.get(self.trace.record(unit.number)) if self._prefetch else None
        others = [other for other in self._present if other not in (unit, following)]
        self._release(others, may_postpone=exact and self.is_running)
        for wanted in (unit, following):
            if wanted is not None and wanted not in self._present:
                self._request(wanted, rounded=self._may_round and not (exact and wanted is unit))
        for weights in unit.buckets:
            weights.finish_gather()
        self._last_needed = unit

    def note_stream(self) -> None:
        """The current one may be reading gathered weights, whose release must then wait for it."""
        if self._streams.exist:
            self._streams.note_current()

    def pin_units_in_use(self) -> None:
        """Keep them gathered until the next pass, as if they were viewed."""
        self._pinned.update(unit for unit in self._present if unit.users)

    def begin_pass(self, kind: str | None) -> None:
        self.control.schedule.begin(kind)
        self._pinned.clear()
        self.trace.begin(kind)

    def gathered(self, tensor: Tensor) -> ShardedWeights | None:
        """The bucket that `tensor` is a view of."""
        return self._by_storage.get(tensor.untyped_storage()._cdata)

    def values_of(self, param: Tensor) -> Tensor:
        """A parameter's values, for reading. Keep only a view of them, which holds back their release."""
        if (unit := unit_of(param)) is None:
            return param.detach()
        unit.unsharder.need(unit)
        weights, slot = unit.places[id(param)]
        return weights.values_of(slot)

    def commit_edits(self) -> None:
        """Call it before a meeting after which the shards are used, since it may meet too."""
        for unit in list(self._present):
            if not self.rank_zero_decides:
                self.edits.commit(unit)

    def flush_together(self, even_if_viewed: bool = False) -> None:
        """`flush`, for all ranks to call."""
        self.commit_edits()
        self.control.negotiate(Op.SET_UP)
        self.flush(even_if_viewed)

    @torch.no_grad()
    def flush(self, even_if_viewed: bool = False) -> None:
        """Update the shards and release all that can be."""
        self.release_all(even_if_viewed)
        self._update_offloaded_shards(leaving=-1)
        for weights in (weights for unit in self._present for weights in unit.buckets):
            weights.update_offloaded_shard()
        if self._copies_to_host:
            drain(self.transport.device)

    @torch.no_grad()
    def release_all(self, even_if_viewed: bool = False) -> None:
        """Like `flush`, but the host does not wait, and so must not use offloaded shards."""
        with self._streams.joined():
            self._release(list(self._present), even_if_viewed)
            for unit in list(self._present):
                self._write_back(unit)

    @torch.no_grad()
    def regather(self) -> None:
        """After the shards have changed, update the units that `flush` could not release."""
        self.trace.interrupt()
        outdated = [weights for unit in self._present for weights in unit.buckets if weights.may_be_written]
        for weights in outdated:
            weights.may_be_written = False  # or a gather would first write the old values back
        for unit in list(self._present):
            self._request(unit, rounded=False)
            for weights in unit.buckets:
                weights.forget_rebinding()
                weights.finish_gather()
            if unit.unedited is not None:
                unit.unedited = unit.fingerprints()
        for weights in outdated:
            weights.allow_writes()

    def drop(self, unit: Unit) -> None:
        """Forget a unit whose parameters have become ordinary ones."""
        for weights in unit.buckets:
            weights.param_views = []
        users, unit.users = unit.users, 0
        unit.stop_watching()
        self._release([unit] if unit in self._present else [], even_if_viewed=True)
        unit.users = users

    def free_buffers(self) -> None:
        self._pool.clear()

    @torch.no_grad()
    def _gather_exactly(self, unit: Unit) -> None:
        for weights in unit.buckets:  # it may have been prefetched
            weights.finish_gather()
        self._request(unit, rounded=False)
        for weights in unit.buckets:
            weights.finish_gather()

    def _request(self, unit: Unit, rounded: bool) -> None:
        usual, self.control.patience = self.control.patience, self.patience or self.control.patience
        try:
            wish = (unit.number, int(rounded))
            serve = partial(self._gather, [Request((), *wish)])
            requests = self.control.negotiate_cached(Op.GATHER_WEIGHTS, *wish, serve)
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
        wanted = {request.subject for request in requests if self.control.rank in request.ranks}
        for unit in map(self.unit_numbered, sorted({request.subject for request in requests})):
            if unit in self._present and not self.rank_zero_decides and unit.unedited is None:
                self._write_back(unit)
            is_rounded = all(request.detail for request in requests if request.subject == unit.number)
            codec = self.codec if is_rounded else None
            if unit.number in wanted:
                unit.is_rounded = codec is not None
                if unit not in self._present:
                    self._present[unit] = [self._buffer_for(weights) for weights in unit.buckets]
                for weights, room in zip(unit.buckets, self._present[unit], strict=True):
                    self._by_storage[room.untyped_storage()._cdata] = weights
                    weights.start_gather(room, codec)
                continue
            for weights in unit.buckets:  # only for the sake of the ranks that asked
                with self._streams.joined():
                    room = self._buffer_for(weights)
                    weights.gather_into(room, codec).wait()
                    self._pool.release(room)

    def _release(
        self, units: Iterable[Unit], even_if_viewed: bool = False, may_postpone: bool = False
    ) -> None:
        self._last_needed = None
        for unit in units:
            viewed = unit in self._pinned or any(weights.is_aliased() for weights in unit.buckets)
            if unit.users or (viewed and not even_if_viewed):
                continue
            if not self._write_back(unit, may_postpone):
                may_postpone = False  # so that edits which really differ do not gather the whole model
                continue
            unit.stop_watching()
            for weights, room in zip(unit.buckets, self._present.pop(unit), strict=True):
                weights.release()
                del self._by_storage[room.untyped_storage()._cdata]
                if not viewed:
                    self._pool.release(room)
                if weights.lent is not None:
                    self._lent[weights] = self._lent.pop(weights, weights.lent.values.nbytes)
        in_backward = torch._C._current_graph_task_id() != -1  # which releases what the forward left
        self._update_offloaded_shards(leaving=self._most_lent * (3 if in_backward else 1))

    def _update_offloaded_shards(self, leaving: int) -> None:
        excess = sum(self._lent.values()) - leaving
        for weights in list(self._lent) if excess > 0 else ():
            if excess > 0 and not weights.may_be_written:
                weights.update_offloaded_shard()
                excess -= self._lent.pop(weights)

    def _write_back(self, unit: Unit, may_postpone: bool = False) -> bool:
        """False if it was postponed; see Note [Edits] in `edits.py`."""
        if not any(weights.may_be_written for weights in unit.buckets):
            return True
        if self.rank_zero_decides:
            if self.control.rank == 0:
                self._share(self.control.negotiate(Op.SHARE_WEIGHTS, unit.number))
            return True
        if unit.unedited is not None:
            return self.edits.commit(unit, may_postpone)
        # For a write that nothing shows, such as a custom kernel's.
        for weights in unit.buckets:
            weights.write_back(weights.current())
        return True

    @torch.no_grad()
    def _share(self, requests: list[Request]) -> None:
        """All ranks take their shards from rank 0's copy of a unit."""
        for weights in self._units[requests[0].subject].buckets:
            full = weights.full if self.control.rank == 0 else None
            if full is None:
                full = self.transport.allocate(weights.plan.numel, weights.dtype)
            dist.broadcast(full.view(torch.uint8), group=self.control.device_group, group_src=0)
            weights.overwrite_shard(full)

    def _buffer_for(self, weights: ShardedWeights) -> Tensor:
        return self._pool.acquire(weights.nbytes, self.transport.allocate_transient)


NOTHING = -1


class Trace:
    def __init__(self) -> None:
        self._passes: dict[str, list[int]] = {}
        self._current: list[int] | None = None
        self._previous: list[int] = []
        self._cursor = 0

    def begin(self, kind: str | None) -> None:
        """Start a pass, such as a training batch. Between passes, with None, nothing is guessed."""
        self._current, self._cursor = None if kind is None else [], 0
        if kind is not None and self._current is not None:
            self._previous, self._passes[kind] = self._passes.get(kind, []), self._current

    def record(self, number: int) -> int:
        """Note that a unit is needed, and return the one that followed it last time."""
        if self._current is None:
            return NOTHING
        if self._current[-1:] != [number]:
            self._current.append(number)
            try:
                self._cursor = self._previous.index(number, self._cursor) + 1
            except ValueError:
                return NOTHING
        return self._previous[self._cursor] if self._cursor < len(self._previous) else NOTHING

    def interrupt(self) -> None:
        """Mark a step, which would outdate whatever was fetched before it."""
        self.record(NOTHING)


WAY_OUT = (
    "Change weights alike on all ranks, or on one inside `with trainer.strategy.full_parameters():`, "
    "entered on all ranks."
)
_PER_UNIT = 2**24
_NOTHING = -(2**63)


class Edits:
    """A request's subject names the unit, and from 1 on the position of a parameter that is overwritten."""

    def __init__(self, unsharder: "Unsharder") -> None:
        self.are_from_a_checkpoint = False
        """If so, all ranks have the same values, and each reads only its part of them."""
        self._unsharder, self._control = unsharder, unsharder.control
        self._may_postpone: Unit | None = None
        for op in (Op.WRITE_WEIGHTS, Op.EDIT_WEIGHTS):
            self._control.register(op, self._serve)

    def commit(self, unit: Unit, may_postpone: bool = False) -> bool:
        """False if the ranks' edits differ so far, and the unit must therefore stay gathered."""
        # A rank in its forward must not be taken for one that has no batch by SyncBatchNorm's meetings.
        op = Op.EDIT_WEIGHTS if unit.is_lent_outside else Op.WRITE_WEIGHTS
        self._may_postpone = unit if may_postpone else None
        try:
            while unit.is_edited():
                self._serve(self._control.negotiate(op, unit.number * _PER_UNIT))
                if may_postpone and self._may_postpone is None:
                    return False
        finally:
            self._may_postpone = None
        return True

    def overwrite(self, unit: Unit, position: int, values: Tensor) -> None:
        subject = unit.number * _PER_UNIT + position + 1
        while True:
            requests = self._control.negotiate(Op.EDIT_WEIGHTS, subject)
            is_ours = min(request.subject for request in requests) == subject
            self._serve(requests, values if is_ours else None)
            if is_ours:
                return

    @torch.no_grad()
    def _serve(self, requests: list[Request], values: Tensor | None = None) -> None:
        request = min(requests, key=lambda request: request.subject)
        number, position = divmod(request.subject, _PER_UNIT)
        unit = self._unsharder.unit_numbered(number)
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
        control, has_edit = self._control, unit.is_edited()
        digest = hash(tuple(unit.fingerprints())) >> 1 if has_edit else 0
        highest, inverse_of_lowest, source_from_end, is_lacked, is_missed, is_outside, is_rounded, waits = (
            control.maximum(
                [
                    *((digest, ~digest) if has_edit else (_NOTHING, _NOTHING)),
                    has_edit * (control.world_size - control.rank),
                    not has_edit,
                    not has_edit and not control.idle,
                    has_edit and unit.is_lent_outside,
                    has_edit and unit.is_rounded,  # in other ranks' chunks, so these cannot be compared
                    self._may_postpone is unit,
                ]
            )
        )
        if not source_from_end:
            return
        is_partial = (is_missed and is_outside) or (is_lacked and is_rounded)
        differs = highest != ~inverse_of_lowest and not is_rounded
        if waits and (is_partial or differs):
            if self._may_postpone is unit:
                self._may_postpone = None
            return
        if is_partial:
            raise RanksDisagreeError(
                f"The weights around '{unit.name}' were changed on some ranks only. {WAY_OUT}"
            )
        if differs:
            raise RanksDisagreeError(f"The ranks wrote different values around '{unit.name}'. {WAY_OUT}")
        for weights in unit.buckets:
            transport = self._unsharder.transport
            full = weights.current() if has_edit else transport.allocate(weights.plan.numel, weights.dtype)
            if is_lacked:
                source = control.world_size - source_from_end
                broadcast_tensors([full], control.device_group, transport.device, source)
            if has_edit:
                weights.write_back(full)
                continue
            self._wait_for_readers(weights.shard)
            weights.overwrite_shard(full)
            if weights.full is not None:
                weights.full.copy_(full)
        if unit.unedited is not None:
            unit.unedited = unit.fingerprints()

    def _overwrite(self, unit: Unit, position: int, values: Tensor | None, request: Request) -> None:
        control, device = self._control, self._unsharder.transport.device
        weights, slot = list(unit.places.values())[position]
        is_from_all = control.is_from_all([request])
        if not (is_from_all or self._unsharder.is_running):
            raise RanksDisagreeError(
                f"'{slot.name}' is sharded, and was loaded on some ranks only. {WAY_OUT}"
            )
        if not is_from_all:
            whole = torch.empty(slot.geometry.shape, dtype=weights.shard.dtype, device=device)
            if values is not None:
                whole.copy_(values)
            broadcast_tensors([whole], control.device_group, device, request.rank)
            values = whole if values is None else values
        assert values is not None
        if not self.are_from_a_checkpoint:
            complaint = f"The ranks wrote different values to '{slot.name}'. {WAY_OUT}"
            control.consistency.expect_equal(values.to(weights.shard.dtype), complaint)
            if not self._unsharder.is_running:
                control.consistency.check(control)
        weights.update_offloaded_shard()
        if slot.local_range:
            self._wait_for_readers(weights.shard)
            transfer(
                slot.shard_in(weights.shard),
                self._unsharder.read_shard(values, slot.geometry, slot.local_range),
            )
        if weights.full is not None:
            is_clean = unit.unedited is not None and not unit.is_edited()
            weights.values_of(slot).copy_(values)
            if is_clean:
                unit.unedited = unit.fingerprints()

    def _wait_for_readers(self, shard: Tensor) -> None:
        if shard.is_cpu:  # a gather for another rank may still be uploading it
            drain(self._unsharder.transport.device)
