"""Gather units of stage-3 weights when they are needed, one ahead, and release the others.

Note [Paging is a cache]

Nothing here is needed for a right result except that a unit is present while it is in use. A released
parameter is guarded and comes back when touched; autograd holds references to weights, not their
memory (`saved_weights.py`); and a buffer that anyone still views is not released. Each gather is asked
for at a meeting, so a wrong guess, or ranks with different control flow, only cost time.

Note [Rounded weights]

With a codec, only training's forward and backward see rounded weights, and only in other ranks' chunks.
So what a rank writes back to its shard has never been rounded. Any other read gathers the unit exactly.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import count

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_dp.comm.codecs import Codec
from lightning_dp.comm.control import ControlPlane, Intent, Request
from lightning_dp.comm.errors import PeersLostError, RanksDisagreeError
from lightning_dp.comm.lanes import drain, is_accelerator
from lightning_dp.comm.transport import Transport
from lightning_dp.engine.bypasses import close_bypasses
from lightning_dp.engine.edits import Edits
from lightning_dp.engine.movement import PieceReader
from lightning_dp.engine.paged_weights import PagedWeights
from lightning_dp.engine.trace import Trace
from lightning_dp.engine.unit import Unit, unit_of

# The host waits for the oldest answer only beyond this, or beyond a block if that is larger.
_LENT_BYTES = 2**26


class Pager:
    def __init__(
        self, control: ControlPlane, transport: Transport, read_piece: PieceReader, prefetch: bool
    ) -> None:
        self.read_piece = read_piece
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
        self._by_storage: dict[int, PagedWeights] = {}
        self._free: list[Tensor] = []
        self._most_free = 0
        self._pinned: set[Unit] = set()
        self._lent: dict[PagedWeights, int] = {}
        """Offloaded buckets whose shards may be out of date, oldest first, and what their copies take."""
        self._most_lent = _LENT_BYTES if is_accelerator(transport.device) else 0
        self._streams = transport.compute_streams
        self._last_needed: Unit | None = None
        control.services[Intent.SHARE_WEIGHTS] = self._share
        control.services[Intent.GATHER_WEIGHTS] = self._gather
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

    def add(self, buckets: list[PagedWeights], device: torch.device) -> Unit:
        """Release the parameters of `buckets`, whose shards must be filled. All ranks add the same."""
        close_bypasses()
        unit = Unit(self, next(self._numbers), buckets)
        self._units[unit.number] = unit
        self._most_free = max(self._most_free, 2 * len(buckets))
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
        self.control.routine.begin(kind)
        self._pinned.clear()
        self.trace.begin(kind)

    def gathered(self, tensor: Tensor) -> PagedWeights | None:
        """The bucket that `tensor` is a view of."""
        return self._by_storage.get(tensor.untyped_storage()._cdata)

    def values_of(self, param: Tensor) -> Tensor:
        """A parameter's values, for reading. Keep only a view of them, which holds back their release."""
        if (unit := unit_of(param)) is None:
            return param.detach()
        unit.pager.need(unit)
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
        self.control.meet(Intent.SET_UP)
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
            weights.slots = []
        users, unit.users = unit.users, 0
        unit.stop_watching()
        self._release([unit] if unit in self._present else [], even_if_viewed=True)
        unit.users = users

    def free_buffers(self) -> None:
        self._free.clear()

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
            requests = self.control.meet_routinely(Intent.GATHER_WEIGHTS, *wish, serve)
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
                    self._present[unit] = [self._take_room(weights.nbytes) for weights in unit.buckets]
                for weights, room in zip(unit.buckets, self._present[unit], strict=True):
                    self._by_storage[room.untyped_storage()._cdata] = weights
                    weights.start_gather(room, codec)
                continue
            for weights in unit.buckets:  # only for the sake of the ranks that asked
                with self._streams.joined():
                    room = self._take_room(weights.nbytes)
                    weights.gather_into(room, codec).wait()
                    self._free.append(room)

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
                if not viewed and len(self._free) < self._most_free:
                    self._free.append(room)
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
                self._share(self.control.meet(Intent.SHARE_WEIGHTS, unit.number))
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

    def _take_room(self, nbytes: int) -> Tensor:
        self._free.sort(key=len)
        for position, room in enumerate(self._free):
            if len(room) >= nbytes:
                return self._free.pop(position)
        del self._free[-1:]  # a larger one takes its place
        return self.transport.allocate_transient(nbytes, torch.uint8)
