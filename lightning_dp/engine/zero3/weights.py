"""A bucket's weights at stage 3: the shard lasts, and the whole exists only while it is needed.

Find out whether a forward has changed an offloaded shard's weights, without making the host wait.

Make autograd save a reference in place of a gathered weight, and gather it again in backward.

So backward gathers exactly what it uses, however a block returns or keeps its results.
"""

import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.autograd import graph
from typing_extensions import override

from lightning_dp._compat.patches import patch
from lightning_dp.comm.codecs import Codec
from lightning_dp.comm.codecs.codec import BlockChannel, Wire
from lightning_dp.comm.streams import Queued, host_buffer, numel_at_once
from lightning_dp.comm.transport import Pending, Transport
from lightning_dp.engine.interop.guard import (
    UnshardedParameter,
    ValueProvider,
    guard,
    is_guarded,
    lift_guard,
    provider_of,
    set_data,
    unguard,
)
from lightning_dp.engine.interop.param_data import moving_data, note_assignment, placeholders_for
from lightning_dp.engine.layout import BucketPlan, ParamView, segments_of
from lightning_dp.engine.offload import Copier, OffloadTarget, transfer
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


class ShardedWeights(Weights):
    def __init__(
        self, plan: BucketPlan, param_views: list[ParamView], transport: Transport, home: OffloadTarget
    ) -> None:
        self.plan = plan
        self.param_views = param_views
        """Of the parameters that are still here: one that is cast or resized leaves, whole."""
        self.dtype = plan.bucket_key.dtype
        self.shard_range = plan.shard_range(transport.rank)
        self.shard = home.allocate(len(self.shard_range), self.dtype)
        self.full: Tensor | None = None
        self.rebound: dict[ParamView, Tensor] = {}
        """Values that user code has assigned to `.data`, while it still views the ones before."""
        self.may_be_written = False
        self.lent: ChunkWriteCheck | None = None
        """Set from when offloaded weights may be written until `update_offloaded_shard`."""
        self._departed: ParamView | None = None
        self._transport = transport
        self._segments = segments_of(param_views)
        self._channel: BlockChannel | None = None
        self._views: dict[ParamView, Tensor] = {}
        self._pending: Pending | None = None
        self._shown = False
        self._own_references = 0
        self._home = home

    @property
    def nbytes(self) -> int:
        return self.plan.numel * self.dtype.itemsize

    def take_over(self, provider: ValueProvider, device: torch.device) -> None:
        """Drop the parameters' own memory."""
        self._provider = weakref.ref(provider)  # with no cycle, a shard goes when its parameters leave
        self._placeholders = dict(
            zip(self.param_views, placeholders_for(self.param_views, self.dtype, device), strict=True)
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
            self._views = {slot: slot.whole_in(self.full) for slot in self.param_views}
            self._own_references = references_to(self.full) + len(self.param_views)
        self._pending = self.gather_into(room, codec)

    def finish_gather(self) -> None:
        if self._pending is not None:
            self._pending.wait()
            self._pending = None
        if not self._shown:
            self._shown = True
            self._point_at(self._views)

    def values_of(self, slot: ParamView) -> Tensor:
        return self.rebound[slot] if slot in self.rebound else self._views[slot]

    def allow_writes(self) -> None:
        self.may_be_written = True
        if self._home.is_away and self.lent is None and self.full is not None:
            self.lent = ChunkWriteCheck(self._own(self.full), self._home.copier)

    def release(self) -> None:
        if self._pending is not None:
            self._pending.wait()
        if self._shown:
            self._point_at(self._placeholders)
        self.full, self._views, self._pending, self._shown = None, {}, None, False
        self.rebound = {}
        self.may_be_written = False

    def guard(self) -> None:
        for slot in self.param_views:
            guard(slot.param, self._live_keeper())

    def lift_guards(self, kind: type = nn.Parameter) -> None:
        for slot in self.param_views:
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
                s: s.param.data for s in self.param_views if s.param.data_ptr() != self._views[s].data_ptr()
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
                    self.param_views = [other for other in self.param_views if other is not slot]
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
        were_guarded = bool(self.param_views) and is_guarded(self.param_views[0].param)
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
            for slot in self.param_views:
                slot.param.data = slot.param.new_empty(0)
        yield
        for slot in self.param_views[:1]:
            self.dtype = slot.param.dtype
            self.take_over(self._live_keeper(), slot.param.device)

    @contextmanager
    def with_own_storages(self) -> Iterator[None]:
        """While it is gathered, show each parameter as a tensor that covers its storage."""
        self._point_at({slot: with_own_storage(self.values_of(slot)) for slot in self.param_views})
        try:
            yield
        finally:
            with torch._C.DisableTorchFunctionSubclass():
                for slot in self.param_views:
                    if self._shown and slot.param.data_ptr() == self.values_of(slot).data_ptr():
                        set_data(slot.param, self.values_of(slot))

    def _live_keeper(self) -> ValueProvider:
        provider = self._provider()
        assert provider is not None
        return provider

    def _own(self, full: Tensor) -> Tensor:
        return full[self.shard_range.start : self.shard_range.stop]

    def _read(self, source: Tensor, own: Tensor) -> None:
        if self._home.copier is None:
            transfer(own, source)
        else:
            self._home.copier.upload(own, source)

    def _point_at(self, tensors: dict[ParamView, Tensor]) -> None:
        with torch._C.DisableTorchFunctionSubclass(), moving_data():
            for slot in self.param_views:
                set_data(slot.param, tensors[slot])


class ChunkWriteCheck:
    """A copy of this rank's chunk on the training device, from before user code got to see it.

    No version counter shows a write through `.data`, so the device compares. Until the host has its answer
    the copy holds the newest values, and gathers read it in place of the shard.
    """

    def __init__(self, own: Tensor, copier: Copier | None) -> None:
        self.values = own.clone()
        self._copier = copier
        self._changed = own.new_zeros((), dtype=torch.bool)
        self._answer: tuple[Queued, Tensor] | None = None

    def follow(self, own: Tensor) -> None:
        self._changed = self._changed | (self.values.view(torch.int64) != own.view(torch.int64)).any()
        self.values.copy_(own)
        if self._copier is not None:
            changed, flag = self._changed, host_buffer(1, torch.bool, own.device)
            changed.record_stream(
                self._copier.comm_stream.stream
            )  # it may be dropped before the download ends
            self._answer = (
                self._copier.comm_stream.submit(lambda: flag.copy_(changed, non_blocking=True)),
                flag,
            )

    def has_changed(self) -> bool:
        if self._answer is None:
            return self._copier is None and bool(self._changed)
        downloaded, flag = self._answer
        downloaded.finish()
        return bool(flag)


class WeightSource(Protocol):
    def gathered(self, tensor: Tensor) -> ShardedWeights | None: ...

    def values_of(self, param: Tensor) -> Tensor: ...

    def pin_units_in_use(self) -> None: ...

    def note_stream(self) -> None: ...


class _Reference(NamedTuple):
    param: Tensor
    version: int
    dtype: torch.dtype
    view: tuple[torch.Size, tuple[int, ...], int] | None
    """Shape, stride and offset within the parameter."""


def saving_references(source: WeightSource) -> AbstractContextManager[object]:
    outer = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if not torch.is_grad_enabled() or (outer and isinstance(getattr(outer[0], "__self__", None), _Hooks)):
        return nullcontext()
    return _Hooks(source, outer).installed()


class _Hooks:
    def __init__(
        self, source: WeightSource, outer: tuple[Callable[..., Any], Callable[..., Any]] | None
    ) -> None:
        self._source = source
        self._outer = outer

    @contextmanager
    def installed(self) -> Iterator[None]:
        """`torch.func.grad` refuses to run under saved-tensor hooks, so these step aside for it."""
        usual = graph.disable_saved_tensors_hooks

        @contextmanager
        def disable(message: str) -> Iterator[None]:
            top = torch._C._autograd._top_saved_tensors_default_hooks(False)
            if ours := bool(top) and top[0] == self.pack:
                self._source.pin_units_in_use()
                hooks.__exit__()
            try:
                with usual(message):
                    yield
            finally:
                if ours:
                    hooks.__enter__()

        hooks = graph.saved_tensors_hooks(self.pack, self.unpack)
        with ExitStack() as undo, hooks:
            patch(graph, "disable_saved_tensors_hooks", disable, undo)
            yield

    @torch.compiler.disable
    def pack(self, tensor: Tensor) -> Any:
        self._source.note_stream()
        if self._outer is not None:
            # Activation checkpointing must see every tensor. A view of a weight keeps it gathered.
            return self._outer[0](tensor.detach() if isinstance(tensor, nn.Parameter) else tensor)
        return self._reference(tensor) or (tensor.detach(), tensor._version)

    @torch.compiler.disable
    def unpack(self, packed: Any) -> Tensor:
        if self._outer is not None:
            return self._outer[1](packed)
        tensor, version = packed[:2]
        if tensor._version != version:  # autograd checks that only when there are no hooks
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a tensor of shape {list(tensor.shape)}"
            )
        if not isinstance(packed, _Reference):
            return tensor
        if (values := self._source.values_of(packed.param)).dtype != packed.dtype:
            values = values.to(packed.dtype)
        if packed.view is None:
            return values.detach()
        shape, stride, offset = packed.view
        return values.as_strided(shape, stride, int(values.storage_offset()) + offset)

    def _reference(self, tensor: Tensor) -> _Reference | None:
        if is_guarded(tensor):  # saved by a custom autograd function
            return _Reference(tensor, tensor._version, tensor.dtype, None)
        if (
            type(tensor) not in (Tensor, nn.Parameter, UnshardedParameter)
            or tensor.layout != torch.strided
            or tensor.is_conj()
        ):
            return None
        if not torch._C._has_storage(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return None
        offset = int(tensor.storage_offset())
        if (weights := self._source.gathered(tensor)) is not None and tensor.dtype == weights.dtype:
            slot = weights.param_views[
                bisect_right(weights.param_views, offset, key=lambda slot: slot.offset) - 1
            ]
            param, offset = slot.param, offset - slot.offset
        elif (original := _cast_from(tensor if tensor._base is None else tensor._base)) is not None:
            param = original
        else:
            return None
        return _Reference(param, param._version, tensor.dtype, (tensor.shape, tensor.stride(), offset))


def _cast_from(tensor: Tensor) -> Tensor | None:
    """The paged parameter that `tensor` is autocast's copy of. Such copies would add up to the model."""
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0" or tensor._version:
        return None
    param = getattr(node.next_functions[0][0], "variable", None)
    if param is None or provider_of(param) is None or is_guarded(param):
        return None
    return param if (param.device, param.stride()) == (tensor.device, tensor.stride()) else None
