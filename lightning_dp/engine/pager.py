"""Gather units of stage-3 weights when they are needed, one ahead, and release the others.

Note [Paging is a cache]

Nothing here is needed for a right result except that a unit is present while it is in use. A released
parameter is guarded and comes back when touched; autograd holds references to weights, not their
memory (`saved_weights.py`); and a buffer that anyone still views is not released. Each gather is asked
for at a meeting, so a wrong guess, or ranks with different control flow, only cost time.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import count

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_dp.comm.control import ControlPlane, Intent, PeersLostError, Request
from lightning_dp.comm.transport import Transport
from lightning_dp.engine.guard import Keeper, keeper_of
from lightning_dp.engine.movement import PieceReader
from lightning_dp.engine.paged_weights import PagedWeights
from lightning_dp.engine.saved_weights import saving_references
from lightning_dp.engine.slots import Piece, Slot
from lightning_dp.engine.swap import transfer
from lightning_dp.engine.trace import Trace


class Unit(Keeper):
    """Buckets that are gathered and released together."""

    def __init__(self, pager: "Pager", number: int, buckets: list[PagedWeights]) -> None:
        self.pager = pager
        self.number = number
        self.buckets = buckets
        self.places: dict[int, tuple[PagedWeights, Slot]] = {
            id(slot.param): (weights, slot) for weights in buckets for slot in weights.slots
        }
        self.users = 0

    @override
    @contextmanager
    def lend(self) -> Iterator[None]:
        with self.present(), saving_references(self.pager):
            yield

    @override
    def overwrite(self, param: Tensor, values: Tensor) -> bool:
        """So `load_state_dict` gathers nothing, and reads only this rank's part of a checkpoint."""
        weights, slot = self.places[id(param)]
        if weights.full is not None or self.pager.rank_zero_decides:
            return False
        if slot.piece:
            transfer(slot.piece_in(weights.shard), self.pager.read_piece(values, slot.geometry, slot.piece))
        return True

    @contextmanager
    def present(self) -> Iterator[None]:
        self.pager.need(self)
        self.users += 1
        for weights in self.buckets:
            weights.may_be_written = True
            weights.lift_guards()
        try:
            yield
        finally:
            self.users -= 1
            if not self.users:
                for weights in self.buckets:
                    weights.follow_rebinding()
                    weights.guard()


def unit_of(param: Tensor) -> Unit | None:
    keeper = keeper_of(param)
    return keeper if isinstance(keeper, Unit) else None


def piece_of(param: Tensor) -> Piece | None:
    """This rank's part of a paged parameter, as of its pager's last `flush`."""
    if (unit := unit_of(param)) is None:
        return None
    weights, slot = unit.places[id(param)]
    return Piece(slot.geometry, slot.piece, slot.piece_in(weights.shard))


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
        self.rank_zero_decides = False
        """Set while the model is built, when ranks may write different values."""
        self._prefetch = prefetch
        self._numbers = count()
        self._units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
        self._present: dict[Unit, list[Tensor]] = {}
        self._by_storage: dict[int, PagedWeights] = {}
        self._free: list[Tensor] = []
        self._most_free = 0
        self._last_needed: Unit | None = None
        control.services[Intent.SHARE_WEIGHTS] = self._share
        control.services[Intent.GATHER_WEIGHTS] = self._gather

    def add(self, buckets: list[PagedWeights], device: torch.device) -> Unit:
        """Release the parameters of `buckets`, whose shards must be filled. All ranks add the same."""
        unit = Unit(self, next(self._numbers), buckets)
        self._units[unit.number] = unit
        self._most_free = max(self._most_free, 2 * len(buckets))
        for weights in buckets:
            weights.take_over(unit, device)
        return unit

    @torch.no_grad()
    def need(self, unit: Unit) -> None:
        if unit is self._last_needed:
            return
        following = self._units.get(self.trace.record(unit.number)) if self._prefetch else None
        self._release(other for other in list(self._present) if other not in (unit, following))
        for wanted in (unit, following):
            if wanted is not None and wanted not in self._present:
                self._request(wanted)
        for weights in unit.buckets:
            weights.finish_gather()
        self._last_needed = unit

    def gathered(self, tensor: Tensor) -> PagedWeights | None:
        """The bucket that `tensor` is a view of."""
        return self._by_storage.get(tensor.untyped_storage()._cdata)

    def values_of(self, param: Tensor) -> Tensor:
        """A parameter's values, for reading."""
        if (unit := unit_of(param)) is None:
            return param.detach()
        unit.pager.need(unit)
        weights, slot = unit.places[id(param)]
        assert weights.full is not None
        return slot.whole_in(weights.full)

    @torch.no_grad()
    def flush(self, even_if_viewed: bool = False) -> None:
        """Bring the shards up to date, and release all that can be."""
        self._release(list(self._present), even_if_viewed)
        for unit in self._present:
            self._write_back(unit)

    @torch.no_grad()
    def regather(self) -> None:
        """After the shards have changed, update the units that `flush` could not release."""
        self.trace.interrupt()
        for unit in list(self._present):
            self._request(unit)
            for weights in unit.buckets:
                weights.finish_gather()

    def free_buffers(self) -> None:
        self._free.clear()

    def _request(self, unit: Unit) -> None:
        usual, self.control.patience = self.control.patience, self.patience or self.control.patience
        try:
            requests = self.control.meet(Intent.GATHER_WEIGHTS, unit.number)
        except PeersLostError as error:
            raise PeersLostError(
                f"'{unit.buckets[0].slots[0].name}' is sharded, and no other rank came to gather it. "
                "If none has failed, this rank alone is reading weights: do that inside "
                "`with trainer.strategy.full_parameters():`, entered on all ranks."
            ) from error
        finally:
            self.control.patience = usual
        self._gather(requests)

    @torch.no_grad()
    def _gather(self, requests: list[Request]) -> None:
        wanted = {request.subject for request in requests if request.rank == self.control.rank}
        for unit in (self._units[number] for number in sorted({request.subject for request in requests})):
            if unit.number in wanted:
                if unit not in self._present:
                    self._present[unit] = [self._take_room(weights.nbytes) for weights in unit.buckets]
                for weights, room in zip(unit.buckets, self._present[unit], strict=True):
                    self._by_storage[room.untyped_storage()._cdata] = weights
                    weights.start_gather(room)
                continue
            if unit in self._present and not self.rank_zero_decides:
                self._write_back(unit)
            for weights in unit.buckets:  # only for the sake of the ranks that asked
                room = self._take_room(weights.nbytes)
                weights.gather_into(room).wait()
                self._free.append(room)

    def _release(self, units: Iterable[Unit], even_if_viewed: bool = False) -> None:
        self._last_needed = None
        for unit in units:
            viewed = any(weights.is_aliased() for weights in unit.buckets)
            if unit.users or (viewed and not even_if_viewed):
                continue
            self._write_back(unit)
            for weights, room in zip(unit.buckets, self._present.pop(unit), strict=True):
                weights.release()
                del self._by_storage[room.untyped_storage()._cdata]
                if not viewed and len(self._free) < self._most_free:
                    self._free.append(room)

    def _write_back(self, unit: Unit) -> None:
        if not any(weights.may_be_written for weights in unit.buckets):
            return
        if not self.rank_zero_decides:
            for weights in unit.buckets:
                assert weights.full is not None
                weights.follow_rebinding()
                weights.write_back(weights.full)
        elif self.control.rank == 0:
            self._share(self.control.meet(Intent.SHARE_WEIGHTS, unit.number))

    @torch.no_grad()
    def _share(self, requests: list[Request]) -> None:
        """All ranks take their shards from rank 0's copy of a unit."""
        for weights in self._units[requests[0].subject].buckets:
            full = weights.full if self.control.rank == 0 else None
            if full is None:
                full = self.transport.allocate(weights.plan.numel, weights.dtype)
            dist.broadcast(full.view(torch.uint8), group=dist.group.WORLD, group_src=0)
            weights.write_back(full)

    def _take_room(self, nbytes: int) -> Tensor:
        self._free.sort(key=len)
        for position, room in enumerate(self._free):
            if len(room) >= nbytes:
                return self._free.pop(position)
        del self._free[-1:]  # a larger one takes its place
        return self.transport.allocate(nbytes, torch.uint8)
