"""Gradients of which each rank keeps only its span. See Note [What `.grad` holds]."""

import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dp.comm.transport import Pending, Transport
from lightning_dp.engine.gradients import Gradients, Resident, copy_gradients
from lightning_dp.engine.homes import Home
from lightning_dp.engine.layout import BucketPlan
from lightning_dp.engine.sharded_grad import ShardedGrad
from lightning_dp.engine.slots import Slot


class ShardedGradients(Gradients):
    """What stages 1 and up share: each rank is left with the average of its own span."""

    results: list[ShardedGrad]

    def _stand_in(self, request_gather: Callable[["ShardedGradients"], None]) -> None:
        self._request_gather = request_gather
        self.is_open = False
        self.whole: Tensor | None = None
        """All averaged gradients, once user code has asked for them. `shard` is then a view of it."""
        self.results = [self._new_result(slot) for slot in self.slots]
        self._own_references = self._references(self.slots[0])

    def _new_result(self, slot: Slot) -> ShardedGrad:
        geometry, whole = slot.geometry, partial(self._whole_gradient, slot)
        return ShardedGrad(geometry.shape, geometry.stride, self.shard, self.transport.device, whole)

    def _references(self, slot: Slot) -> int:
        return sys.getrefcount(self.results[slot.position])

    def _kept_results(self) -> list[Slot]:
        return [s for s in self.slots if self._references(s) > self._own_references and not self.has(s)]

    @override
    def fetch_kept(self) -> None:
        if self.whole is None and not self.is_open and self._kept_results():
            self._request_gather(self)

    def _part_with_kept_results(self) -> None:
        for slot in self._kept_results():
            kept, self.results[slot.position] = self.results[slot.position], self._new_result(slot)
            kept.whole = _outdated if self.whole is None else _constant(slot.whole_in(self.whole).clone())

    def gather(self) -> None:
        """Fill `whole`. Every rank must call it."""
        whole = self._room_for_whole()
        self.transport.all_gather(whole, self.plan.bounds).wait()
        self.whole, self.shard = whole, whole[self.span.start : self.span.stop]

    def apply_zeroing(self) -> None:
        for slot, result in zip(self.slots, self.results, strict=True):
            if result.zeroed:
                (slot.piece_in(self.shard) if self.whole is None else slot.whole_in(self.whole)).zero_()
                result.zeroed = False
                self._zeroed.add(slot.position)

    @override
    def close(self, present: Sequence[int]) -> None:
        self.is_open = False
        super().close(present)

    @override
    def show(self, slot: Slot) -> None:
        if (late := slot.param.grad) is not None:
            self.results[slot.position].receive(late)
        slot.param.grad = self.results[slot.position]

    def discard(self) -> None:
        """Cut the stand-ins off, which also frees this bucket's memory without the garbage collector."""
        for result in self.results:
            result.whole = _outdated

    @override
    def open(self) -> None:
        if not self.is_open:
            self.is_open = True
            self.apply_zeroing()
            self.note_treatment()
            self._part_with_kept_results()
            self._reopen([slot for slot in self.slots if self.has(slot)])
            self.whole = None
            for result in self.results:
                result.incoming = None

    def _whole_gradient(self, slot: Slot) -> Tensor:
        if self.whole is None:
            self._request_gather(self)
        assert self.whole is not None
        self.apply_zeroing()
        return slot.whole_in(self.whole)

    @abstractmethod
    def _room_for_whole(self) -> Tensor:
        """A full-size buffer that has this rank's shard in its place."""

    @abstractmethod
    def _reopen(self, kept: list[Slot]) -> None:
        """Carry the results that nobody has cleared into the next reduction."""


class ResidentShards(Resident, ShardedGradients):
    """Stage 1."""

    def __init__(
        self,
        plan: BucketPlan,
        slots: list[Slot],
        transport: Transport,
        dtype: torch.dtype,
        request_gather: Callable[[ShardedGradients], None],
    ) -> None:
        super().__init__(plan, slots, transport)
        self._allocate(dtype)
        self._stand_in(request_gather)

    @override
    def launch(self) -> Pending:
        self._pack()
        return self.link.reduce_scatter(self.buffer, self.plan.bounds, self.shard, self.contributed)

    @override
    def _whole_gradient(self, slot: Slot) -> Tensor:
        super()._whole_gradient(slot)
        self._may_be_kept = True
        return self.lent.tensors[slot.position].detach()

    @override
    def _room_for_whole(self) -> Tensor:
        return self.buffer

    @override
    def _reopen(self, kept: list[Slot]) -> None:
        self._part_with_kept_views()
        # A contribution that averages to the old result: N times this rank's piece, and zero elsewhere.
        for slot in kept:
            flat = self.buffer[slot.offset : slot.offset + len(slot.geometry.everything)]
            flat[: slot.piece.start].zero_()
            flat[slot.piece.start : slot.piece.stop].mul_(self.transport.world_size)
            flat[slot.piece.stop :].zero_()
            if (incoming := self.results[slot.position].incoming) is not None:
                self.views[slot.position].add_(incoming)
            self.lent.put_in(slot.position)


class Staging:
    """Room for one full-size bucket, which many take turns to use."""

    def __init__(self, nbytes: int, transport: Transport) -> None:
        self.bytes = transport.allocate_transient(nbytes, torch.uint8)
        self.in_flight: Pending | None = None


class StagedShards(ShardedGradients):
    """Stage 2 and up: only the shard lasts, and it is where micro-batches accumulate."""

    def __init__(
        self,
        plan: BucketPlan,
        slots: list[Slot],
        transport: Transport,
        dtype: torch.dtype,
        request_gather: Callable[[ShardedGradients], None],
        staging: Staging,
        home: Home,
    ) -> None:
        super().__init__(plan, slots, transport)
        self.shard = self._own_shard = home.allocate(len(self.span), dtype)
        self._stand_in(request_gather)
        self._staging = staging
        self._home = home
        self._buffer = staging.bytes[: plan.numel * dtype.itemsize].view(dtype)
        self._views = [slot.whole_in(self._buffer) for slot in slots]
        self._kept: set[Slot] = set()
        self._taken: set[Slot] = set()

    @override
    def take(self, slots: Sequence[Slot]) -> None:
        if self._staging.in_flight is not None:
            self._staging.in_flight.wait()
        arrived = {slot: gradient for slot in slots if (gradient := slot.param.grad) is not None}
        first = [slot for slot in arrived if slot not in self._taken]
        copy_gradients([self._views[slot.position] for slot in first], [arrived[slot] for slot in first])
        for slot, gradient in arrived.items():
            if slot in self._taken:
                self._views[slot.position].add_(gradient)
            slot.param.grad = None
        self._taken.update(first)

    @override
    def launch(self) -> Pending:
        self.take(self.slots)
        for slot, view in zip(self.slots, self._views, strict=True):
            if slot not in self._taken:
                view.zero_()
        self.contributed = [slot in self._taken or slot in self._kept for slot in self.slots]
        self._taken.clear()
        self._staging.in_flight = self._reduce(add=bool(self._kept))
        return self._staging.in_flight

    def _reduce(self, add: bool) -> Pending:
        if add:
            self._clear_dropped(self.shard)
        return self.link.reduce_scatter(self._buffer, self.plan.bounds, self.shard, self.contributed, add)

    def _clear_dropped(self, shard: Tensor) -> Tensor:
        """Zero the earlier results that are not to be added to."""
        for slot in self.slots:
            if slot not in self._kept:
                slot.piece_in(shard).zero_()
        return shard

    @override
    def _room_for_whole(self) -> Tensor:
        whole = self.transport.allocate(self.plan.numel, self.shard.dtype)
        whole[self.span.start : self.span.stop].copy_(self.shard)
        return whole

    @override
    def _reopen(self, kept: list[Slot]) -> None:
        if self.whole is not None:
            self.shard = self._own_shard.copy_(self.shard)
        self._kept = set(kept)
        for slot in kept:
            slot.param.grad = self.results[slot.position].incoming


def _constant(values: Tensor) -> Callable[[], Tensor]:
    return lambda: values


def _outdated() -> Tensor:
    raise RuntimeError("This sharded gradient is gone. To keep a gradient, store `param.grad.clone()`.")
