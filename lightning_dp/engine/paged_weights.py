"""A bucket's weights at stage 3: the shard lasts, and the whole exists only while it is needed."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_dp.comm.codecs import Codec
from lightning_dp.comm.codecs.block_channel import BlockChannel
from lightning_dp.comm.codecs.wire import Wire
from lightning_dp.comm.lanes import numel_at_once
from lightning_dp.comm.transport import Pending, Transport
from lightning_dp.engine.assigned import note_assignment
from lightning_dp.engine.guard import Keeper, guard, is_guarded, lift_guard, set_data, unguard
from lightning_dp.engine.homes import Home
from lightning_dp.engine.layout import BucketPlan
from lightning_dp.engine.lent_chunk import LentChunk
from lightning_dp.engine.links import segments_of
from lightning_dp.engine.placeholders import moving_data, placeholders_for
from lightning_dp.engine.slots import Slot
from lightning_dp.engine.swap import transfer
from lightning_dp.engine.weights import Weights, adopt, changed_error, fits, references_to, with_own_storage

_FINGERPRINT_WORDS = 2**16


def checksum(values: Tensor) -> int:
    """For a dense tensor of any shape and size."""
    words = torch.zeros(values.nbytes // 8 * 8 + 8, dtype=torch.uint8, device=values.device)
    words[: values.nbytes].view(values.dtype).view(values.shape).copy_(values.detach())
    return fingerprint(words) ^ hash(tuple(values.shape))


def fingerprint(flat: Tensor) -> int:
    """Changes when an aligned buffer does, also if its values only change places."""
    words = flat.view(torch.int64)
    size = numel_at_once(flat.device, _FINGERPRINT_WORDS, 4 * words.itemsize)  # with its temporaries
    odd = torch.arange(1, 2 * min(len(words), size), 2, device=flat.device) if len(words) else words
    total = words.new_zeros(())
    for part in words.split(size):
        # The high half is folded in, or multiplying would carry a flipped sign bit out of the word.
        total = total * 1_000_003 + (part.bitwise_xor(part >> 32) * odd[: len(part)]).sum()
    return int(total)


class PagedWeights(Weights):
    def __init__(self, plan: BucketPlan, slots: list[Slot], transport: Transport, home: Home) -> None:
        self.plan = plan
        self.slots = slots
        """Of the parameters that are still here: one that is cast or resized leaves, whole."""
        self.dtype = plan.family.dtype
        self.span = plan.span(transport.rank)
        self.shard = home.allocate(len(self.span), self.dtype)
        self.full: Tensor | None = None
        self.rebound: dict[Slot, Tensor] = {}
        """Values that user code has assigned to `.data`, while it still views the ones before."""
        self.may_be_written = False
        self.lent: LentChunk | None = None
        """Set from when offloaded weights may be written until `update_offloaded_shard`."""
        self._departed: Slot | None = None
        self._transport = transport
        self._segments = segments_of(slots)
        self._channel: BlockChannel | None = None
        self._views: dict[Slot, Tensor] = {}
        self._pending: Pending | None = None
        self._shown = False
        self._own_references = 0
        self._home = home

    @property
    def nbytes(self) -> int:
        return self.plan.numel * self.dtype.itemsize

    def take_over(self, keeper: Keeper, device: torch.device) -> None:
        """Drop the parameters' own memory."""
        self._keeper = weakref.ref(keeper)  # with no cycle, a shard goes when its parameters leave
        self._placeholders = dict(
            zip(self.slots, placeholders_for(self.slots, self.dtype, device), strict=True)
        )
        self._point_at(self._placeholders)
        self.guard()

    def gather_into(self, room: Tensor, codec: Codec | None) -> Pending:
        """Start to fill `room`, a buffer of bytes. Every rank must call it."""
        full = room[: self.nbytes].view(self.dtype)
        read = partial(self._read, self.shard if self.lent is None else self.lent.values)
        if codec is not None and codec.applies_to(self.dtype):
            if self._channel is None:
                self._channel = BlockChannel(
                    Wire(codec), self._transport, self.plan.numel, self._segments, False
                )
            return self._channel.all_gather(full, self.plan.bounds, read)
        return self._transport.all_gather(full, self.plan.bounds, first=partial(read, self._own(full)))

    def start_gather(self, room: Tensor, codec: Codec | None) -> None:
        if self.full is None:
            self.full = room[: self.nbytes].view(self.dtype)
            self._views = {slot: slot.whole_in(self.full) for slot in self.slots}
            self._own_references = references_to(self.full) + len(self.slots)
        self._pending = self.gather_into(room, codec)

    def finish_gather(self) -> None:
        if self._pending is not None:
            self._pending.wait()
            self._pending = None
        if not self._shown:
            self._shown = True
            self._point_at(self._views)

    def values_of(self, slot: Slot) -> Tensor:
        return self.rebound[slot] if slot in self.rebound else self._views[slot]

    def allow_writes(self) -> None:
        self.may_be_written = True
        if self._home.is_away and self.lent is None and self.full is not None:
            self.lent = LentChunk(self._own(self.full), self._home.copier)

    def release(self) -> None:
        if self._pending is not None:
            self._pending.wait()
        if self._shown:
            self._point_at(self._placeholders)
        self.full, self._views, self._pending, self._shown = None, {}, None, False
        self.rebound = {}
        self.may_be_written = False

    def guard(self) -> None:
        for slot in self.slots:
            guard(slot.param, self._live_keeper())

    def lift_guards(self, kind: type = nn.Parameter) -> None:
        for slot in self.slots:
            lift_guard(slot.param, kind)

    @override
    def is_aliased(self) -> bool:
        if self.full is None or not self._shown:
            return False
        return references_to(self.full) + len(self.rebound) > self._own_references

    def current(self) -> Tensor:
        """The gathered bucket, with the values that its parameters have now."""
        assert self.full is not None
        full = self.full.clone() if self.rebound else self.full
        for slot, values in self.rebound.items():
            slot.whole_in(full).copy_(values)
        return full

    def forget_rebinding(self) -> None:
        if self.rebound:
            self.rebound = {}
            self._point_at(self._views)

    def follow_rebinding(self, check: Callable[[Tensor], None], at_once: bool) -> None:
        """Take in the values of parameters whose `.data` user code has assigned."""
        with self.unguarded():
            self.rebound = {
                s: s.param.data for s in self.slots if s.param.data_ptr() != self._views[s].data_ptr()
            }
            # As when an average is swapped in: the old values are kept, without a clone, to be put back.
            wait = bool(self.rebound) and not at_once and self.is_aliased()
            for slot in list(self.rebound):
                view = self._views[slot]
                check(slot.param)
                if wait and fits(slot.param, view):
                    continue
                note_assignment(slot.param, slot.name, self.rebound.pop(slot))
                if not adopt(slot, view):
                    self._departed = slot
                    self.slots = [other for other in self.slots if other is not slot]
                    self._own_references -= 1
                    unguard(slot.param)

    def write_back(self, full: Tensor) -> None:
        """Keep this rank's part of `full`, which user code may have changed."""
        if self.lent is None:
            self.overwrite_shard(full)
        else:
            self.lent.follow(self._own(full))

    def overwrite_shard(self, full: Tensor) -> None:
        self.lent = None
        transfer(self.shard, self._own(full))

    def update_offloaded_shard(self) -> None:
        """Write to it only if it has changed. The host waits to learn that."""
        lent, self.lent = self.lent, None
        if lent is not None and lent.has_changed():
            transfer(self.shard, lent.values)

    @override
    def update_shard(self) -> None:
        if self._departed is not None:  # the pager has written back the rest
            raise changed_error(self._departed)

    @override
    @contextmanager
    def unguarded(self) -> Iterator[None]:
        were_guarded = bool(self.slots) and is_guarded(self.slots[0].param)
        self.lift_guards()
        try:
            yield
        finally:
            if were_guarded:
                self.guard()

    @contextmanager
    def emptied(self) -> Iterator[None]:
        """Let `module.to` see empty parameters, and follow its cast. The shard stays unrounded."""
        self.lift_guards()
        with moving_data():
            for slot in self.slots:
                slot.param.data = slot.param.new_empty(0)
        yield
        for slot in self.slots[:1]:
            self.dtype = slot.param.dtype
            self.take_over(self._live_keeper(), slot.param.device)

    @contextmanager
    def with_own_storages(self) -> Iterator[None]:
        """While it is gathered, show each parameter as a tensor that covers its storage."""
        self._point_at({slot: with_own_storage(self.values_of(slot)) for slot in self.slots})
        try:
            yield
        finally:
            with torch._C.DisableTorchFunctionSubclass():
                for slot in self.slots:
                    if self._shown and slot.param.data_ptr() == self.values_of(slot).data_ptr():
                        set_data(slot.param, self.values_of(slot))

    def _live_keeper(self) -> Keeper:
        keeper = self._keeper()
        assert keeper is not None
        return keeper

    def _own(self, full: Tensor) -> Tensor:
        return full[self.span.start : self.span.stop]

    def _read(self, source: Tensor, own: Tensor) -> None:
        if self._home.copier is None:
            transfer(own, source)
        else:
            self._home.copier.upload(own, source)

    def _point_at(self, tensors: dict[Slot, Tensor]) -> None:
        with torch._C.DisableTorchFunctionSubclass(), moving_data():
            for slot in self.slots:
                set_data(slot.param, tensors[slot])
