"""The memory of ZeRO-3 weights: a bucket's permanent shard, and the full buffer that exists during use."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Protocol

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_dp.comm.codecs import Codec
from lightning_dp.comm.codecs.codec import BlockChannel, Wire
from lightning_dp.comm.streams import Queued, host_buffer, numel_at_once
from lightning_dp.comm.transport import Pending, Transport
from lightning_dp.engine.interop.guard import GuardedParameter, is_guarded, set_classes, set_data, unguard
from lightning_dp.engine.interop.param_data import moving_data, note_assignment, placeholders_for
from lightning_dp.engine.layout import BucketPlan, ParamView, overlap, segments_of
from lightning_dp.engine.offload import Copier, OffloadTarget, transfer
from lightning_dp.engine.staging import ViewCache
from lightning_dp.engine.weights import Weights, adopt, changed_error, fits, references_to, with_own_storage

_FINGERPRINT_WORDS = 2**16
_MIXER = 0x5851F42D4C957F2D
_offset_of = attrgetter("offset")


class ShardedWeights(Weights):
    """One bucket at stage 3. Its parameters point into `full` while unsharded, and else at placeholders."""

    def __init__(
        self, plan: BucketPlan, param_views: list[ParamView], transport: Transport, target: OffloadTarget
    ) -> None:
        self.plan = plan
        self.keep_only(param_views)
        self.everything = range(plan.numel)
        self.dtype = plan.bucket_key.dtype
        self.shard_range = plan.shard_range(transport.rank)
        self.shard = target.allocate(len(self.shard_range), self.dtype)
        self.full: Tensor | None = None
        self.storage_key = 0
        """While `full` exists, it identifies the storage of `full` and of its views."""
        self.assigned_data: dict[ParamView, Tensor] = {}
        """Values that user code has assigned to `.data` while it still holds a view of the old ones."""
        self.may_be_written = False
        self.is_rounded = False
        """Whether its last all-gather was given a codec; see Note [Rounded weights]."""
        self.write_check: ShardWriteCheck | None = None
        """With offloading, it is set from `allow_writes` until `update_offloaded_shard`."""
        self._removed: ParamView | None = None
        self._transport = transport
        self._segments = segments_of(param_views)
        self._channel: BlockChannel | None = None
        self._tensors: dict[ParamView, Tensor] = {}
        self._buffer_views = ViewCache[tuple[Tensor, dict[ParamView, Tensor]]]()
        self._pending: list[Pending] = []
        self._params_view_full = False
        self._own_references = 0
        self._target = target

    @property
    def nbytes(self) -> int:
        return self.plan.numel * self.dtype.itemsize

    def keep_only(self, param_views: list[ParamView]) -> None:
        """Set `param_views`. A parameter that user code casts or resizes leaves them, and stays unsharded."""
        self.param_views = param_views
        self._params = [view.param for view in param_views]

    def view_at(self, offset: int) -> ParamView:
        return self.param_views[bisect_right(self.param_views, offset, key=_offset_of) - 1]

    def spans_of(self, param_views: Iterable[ParamView]) -> list[range]:
        """Return the ranges of the bucket that these parameters and their padding fill."""
        spans: list[range] = []
        offsets = self.plan.offsets
        for view in param_views:
            start = spans.pop().start if spans and spans[-1].stop == view.offset else view.offset
            following = view.position + 1
            spans.append(range(start, offsets[following] if following < len(offsets) else self.plan.numel))
        return spans

    def shard_parameters(self, device: torch.device) -> None:
        """Replace the parameters' own memory with placeholders."""
        placeholders = placeholders_for(self.param_views, self.dtype, device)
        self._placeholders = dict(zip(self.param_views, placeholders, strict=True))
        self._set_data(self._placeholders)
        self._buffer_views.clear()

    def gather_into(self, buffer: Tensor, codec: Codec | None) -> Pending:
        """Start the all-gather into `buffer`, which holds bytes. Every rank must call it."""
        full = buffer[: self.nbytes].view(self.dtype)
        read = partial(self._read, self.shard if self.write_check is None else self.write_check.values)
        if codec is not None and codec.applies_to(self.dtype):
            if self._channel is None:
                wire = Wire(codec)
                self._channel = BlockChannel(wire, self._transport, self.plan.numel, self._segments, False)
            return self._channel.all_gather(full, self.plan.bounds, read)
        return self._transport.all_gather(full, self.plan.bounds, first=partial(read, self._own_range(full)))

    def gather_for_good(self, device: torch.device) -> dict[ParamView, Tensor]:
        """Return each parameter's values in memory of its own. Every rank must call it."""
        buffer = self._transport.allocate(self.nbytes, torch.uint8)
        self.gather_into(buffer, None).wait()
        wholes = {view: view.whole_in(buffer.view(self.dtype)) for view in self.param_views}
        return {view: whole.to(device, copy=whole.nbytes < self.nbytes) for view, whole in wholes.items()}

    def start_gather(self, buffer: Tensor, codec: Codec | None, earlier: Pending | None) -> None:
        """`earlier` is a collective that may still be using `buffer`; see Note [Two buffers]."""
        if self.full is None:
            self.full, self._tensors = self._buffer_views.get(buffer, self._make_views)
            self.storage_key = self.full.untyped_storage()._cdata
            self._own_references = references_to(self.full) + len(self.param_views)
        self.is_rounded = codec is not None
        self._pending += filter(None, (earlier, self.gather_into(buffer, codec)))

    def _make_views(self, buffer: Tensor) -> tuple[Tensor, dict[ParamView, Tensor]]:
        """They get a storage object of their own, whose use count shows whether anyone else has a view."""
        full = with_own_storage(buffer[: self.nbytes].view(self.dtype))
        return full, {view: view.whole_in(full) for view in self.param_views}

    def finish_gather(self) -> None:
        self._wait()
        if not self._params_view_full:
            self._params_view_full = True
            self._set_data(self._tensors)

    def values_of(self, view: ParamView) -> Tensor:
        return self.assigned_data[view] if view in self.assigned_data else self._tensors[view]

    def allow_writes(self) -> None:
        self.may_be_written = True
        if self._target.needs_transfer and self.write_check is None and self.full is not None:
            self.write_check = ShardWriteCheck(self._own_range(self.full), self._target.copier)

    def reshard(self) -> None:
        self._wait()
        if self._params_view_full:
            self._set_data(self._placeholders)
        self.full, self._tensors, self._params_view_full = None, {}, False
        self.assigned_data = {}
        self.may_be_written = False

    @override
    def is_aliased(self) -> bool:
        if self.full is None or not self._params_view_full:
            return False
        return references_to(self.full) + len(self.assigned_data) > self._own_references

    def current(self, span: range) -> Tensor:
        """Return a span of the unsharded bucket, including the values that were assigned to `.data`."""
        assert self.full is not None
        values = self.full if span == self.everything else self.full[span.start : span.stop]
        if assigned := [view for view in self.assigned_data if view.offset in span]:
            values = values.clone()
        for view in assigned:
            place = view.geometry.view(values, view.offset - span.start, view.geometry.everything)
            place.copy_(self.assigned_data[view])
        return values

    def forget_data_assignments(self) -> None:
        if self.assigned_data:
            self.assigned_data = {}
            self._set_data(self._tensors)

    def has_data_assignments(self, param_views: list[ParamView]) -> bool:
        return bool(self.assigned_data or self._rebound(param_views))

    def absorb_data_assignments(
        self, param_views: list[ParamView], builder: "Builder | None"
    ) -> list[ParamView]:
        """Copy into the bucket the values that user code has assigned to these parameters' `.data`.

        Return those that have become ordinary parameters, since their new values cannot live there.
        """
        for view in param_views:
            self.assigned_data.pop(view, None)
        if not (rebound := self._rebound(param_views)):
            return []
        # Code that swaps in averaged weights keeps a view of the old ones, which we must not overwrite.
        assert self.full is not None
        references = references_to(self.full) + len(self._rebound(self.param_views))
        defer = builder is None and references > self._own_references
        removed = []
        for view in rebound:
            values, assigned = self._tensors[view], view.param.data
            if defer and fits(view.param, values):
                self.assigned_data[view] = assigned
            elif not (builder is not None and builder.is_tie(view.param)) and adopt(view, values):
                note_assignment(view.param, view.name, assigned)
            else:
                self._removed = view
                self.keep_only([other for other in self.param_views if other is not view])
                self._own_references -= 1
                unguard(view.param)
                removed.append(view)
        return removed

    def _rebound(self, param_views: list[ParamView]) -> list[ParamView]:
        tensors = self._tensors
        with torch._C.DisableTorchFunctionSubclass():
            return [view for view in param_views if view.param.data_ptr() != tensors[view].data_ptr()]

    def write_back(self, span: range, values: Tensor) -> None:
        """Keep this rank's part of a span's `values`, which user code may have changed."""
        if self.write_check is None:
            self.overwrite_shard(span, values)
        else:
            self.write_check.update(*self._own_part(span, values))

    def overwrite_shard(self, span: range, values: Tensor) -> None:
        self.update_offloaded_shard()
        place, own = self._own_part(span, values)
        transfer(self.shard[place], own)

    def _own_part(self, span: range, values: Tensor) -> tuple[slice, Tensor]:
        """Return where this rank's part of a span lies in the shard, and its values."""
        own, first = overlap(span, self.shard_range), self.shard_range.start
        if not own:
            return slice(0), values[:0]
        return slice(own.start - first, own.stop - first), values[
            own.start - span.start : own.stop - span.start
        ]

    def update_offloaded_shard(self) -> None:
        """Write to the offloaded shard if the weights have changed. The host waits to find that out."""
        write_check, self.write_check = self.write_check, None
        if write_check is not None and write_check.has_changed():
            transfer(self.shard, write_check.values)

    @override
    def update_shard(self) -> None:
        if self._removed is not None:  # The unsharder has already written back all other changes.
            raise changed_error(self._removed)

    @override
    @contextmanager
    def unguarded(self) -> Iterator[None]:
        guarded = list(filter(is_guarded, self._params))
        set_classes(self._params, nn.Parameter)
        try:
            yield
        finally:
            set_classes(guarded, GuardedParameter)

    @contextmanager
    def emptied(self) -> Iterator[None]:
        """Show `module.to` empty parameters, and adopt their new dtype. The shard keeps its precision."""
        set_classes(self._params, nn.Parameter)
        with moving_data():
            for view in self.param_views:
                view.param.data = view.param.new_empty(0)
        yield
        for view in self.param_views[:1]:
            self.dtype = view.param.dtype
            self.shard_parameters(view.param.device)
        set_classes(self._params, GuardedParameter)

    @contextmanager
    def with_own_storages(self) -> Iterator[None]:
        """Give each unsharded parameter a storage of its own size, over the same memory."""
        self._set_data({view: with_own_storage(self.values_of(view)) for view in self.param_views})
        try:
            yield
        finally:
            with torch._C.DisableTorchFunctionSubclass():
                for view in self.param_views:
                    if self._params_view_full and view.param.data_ptr() == self.values_of(view).data_ptr():
                        set_data(view.param, self.values_of(view))

    def _wait(self) -> None:
        while self._pending:
            self._pending[0].wait()
            del self._pending[0]

    def _own_range(self, full: Tensor) -> Tensor:
        return full[self.shard_range.start : self.shard_range.stop]

    def _read(self, source: Tensor, own: Tensor) -> None:
        if self._target.copier is None:
            transfer(own, source)
        else:
            self._target.copier.upload(own, source)

    def _set_data(self, tensors: dict[ParamView, Tensor]) -> None:
        with torch._C.DisableTorchFunctionSubclass(), moving_data():
            for view in self.param_views:
                set_data(view.param, tensors[view])


class ShardWriteCheck:
    """Finds out whether a forward has changed offloaded weights, without making the host wait.

    No version counter shows a write through `.data`, so the device compares this rank's range with an earlier
    copy. Until the host has the result, that copy holds the newest values, and all-gathers read it, not the
    shard.
    """

    def __init__(self, own: Tensor, copier: Copier | None) -> None:
        self.values = own.clone()
        self._copier = copier
        self._changed = own.new_zeros((), dtype=torch.bool)
        self._result: tuple[Queued, Tensor] | None = None

    def update(self, place: slice, own: Tensor) -> None:
        earlier = self.values[place]
        self._changed = self._changed | (earlier.view(torch.int64) != own.view(torch.int64)).any()
        earlier.copy_(own)
        if self._copier is not None:
            changed, flag = self._changed, host_buffer(1, torch.bool, own.device)
            comm_stream = self._copier.comm_stream
            changed.record_stream(comm_stream.stream)  # It may be freed before the download ends.
            self._result = comm_stream.submit(lambda: flag.copy_(changed, non_blocking=True)), flag

    def has_changed(self) -> bool:
        if self._result is None:
            return self._copier is None and bool(self._changed)
        downloaded, flag = self._result
        downloaded.finish()
        return bool(flag)


class Builder(Protocol):
    """What a unit needs of the `Sharder` while the model is being built."""

    def is_tie(self, param: Tensor) -> bool: ...

    def offer(self, param: Tensor) -> None: ...


def checksum(values: Tensor, mixer: int = _MIXER) -> int:
    """Hash the shape and the bits of any dense tensor. DiLoCo saves these; release 0.1.0's `mixer` was 1."""
    words = torch.zeros(values.nbytes // 8 * 8 + 8, dtype=torch.uint8, device=values.device)
    words[: values.nbytes].view(values.dtype).view(values.shape).copy_(values.detach())
    return fingerprint(words, mixer) ^ hash(tuple(values.shape))


def fingerprint(flat: Tensor, mixer: int = _MIXER) -> int:
    """Hash a buffer whose size is a multiple of 8 bytes. The order of the values matters too."""
    words = flat.view(torch.int64)
    size = numel_at_once(flat.device, _FINGERPRINT_WORDS, 4 * words.itemsize)  # 4 counts temporaries.
    odd = torch.arange(1, 2 * min(len(words), size), 2, device=flat.device) if len(words) else words
    total = words.new_zeros(())
    for part in words.split(size):
        mixed = part * mixer  # Otherwise the equal halves of a constant tensor would cancel below.
        # The high half is folded in, or multiplying would carry a flipped sign bit out of the word.
        total = total * 1_000_003 + (mixed.bitwise_xor_(mixed >> 32) * odd[: len(part)]).sum()
    return int(total)
