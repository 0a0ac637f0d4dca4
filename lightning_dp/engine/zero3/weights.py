"""The memory of ZeRO-3 weights: a bucket's permanent shard, and the full buffer that exists during use.

Autograd must not keep full buffers alive, so saved-tensor hooks store a reference to the parameter and
unshard it again. Backward therefore gathers exactly what it uses, however a block returns or keeps its
results.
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
_MIXER = 0x5851F42D4C957F2D


class ShardedWeights(Weights):
    """One bucket at stage 3. Its parameters point into `full` while unsharded, and else at placeholders."""

    def __init__(
        self, plan: BucketPlan, param_views: list[ParamView], transport: Transport, target: OffloadTarget
    ) -> None:
        self.plan = plan
        self.param_views = param_views
        """A parameter that user code casts or resizes is removed from these, and stays unsharded."""
        self.dtype = plan.bucket_key.dtype
        self.shard_range = plan.shard_range(transport.rank)
        self.shard = target.allocate(len(self.shard_range), self.dtype)
        self.full: Tensor | None = None
        self.assigned_data: dict[ParamView, Tensor] = {}
        """Values that user code has assigned to `.data` while it still holds a view of the old ones."""
        self.may_be_written = False
        self.write_check: ShardWriteCheck | None = None
        """With offloading, it is set from `allow_writes` until `update_offloaded_shard`."""
        self._removed: ParamView | None = None
        self._transport = transport
        self._segments = segments_of(param_views)
        self._channel: BlockChannel | None = None
        self._tensors: dict[ParamView, Tensor] = {}
        self._pending: Pending | None = None
        self._params_view_full = False
        self._own_references = 0
        self._target = target

    @property
    def nbytes(self) -> int:
        return self.plan.numel * self.dtype.itemsize

    def shard_parameters(self, provider: ValueProvider, device: torch.device) -> None:
        """Replace the parameters' own memory with placeholders, and guard them."""
        self._provider = weakref.ref(provider)  # Without a cycle, the shard dies with its parameters.
        placeholders = placeholders_for(self.param_views, self.dtype, device)
        self._placeholders = dict(zip(self.param_views, placeholders, strict=True))
        self._set_data(self._placeholders)
        self.guard()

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

    def start_gather(self, buffer: Tensor, codec: Codec | None) -> None:
        if self.full is None:
            self.full = buffer[: self.nbytes].view(self.dtype)
            self._tensors = {view: view.whole_in(self.full) for view in self.param_views}
            self._own_references = references_to(self.full) + len(self.param_views)
        self._pending = self.gather_into(buffer, codec)

    def finish_gather(self) -> None:
        if self._pending is not None:
            self._pending.wait()
            self._pending = None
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
        if self._pending is not None:
            self._pending.wait()
        if self._params_view_full:
            self._set_data(self._placeholders)
        self.full, self._tensors, self._pending, self._params_view_full = None, {}, None, False
        self.assigned_data = {}
        self.may_be_written = False

    def guard(self) -> None:
        for view in self.param_views:
            guard(view.param, self._require_provider())

    def lift_guards(self, kind: type = nn.Parameter) -> None:
        for view in self.param_views:
            lift_guard(view.param, kind)

    @override
    def is_aliased(self) -> bool:
        if self.full is None or not self._params_view_full:
            return False
        return references_to(self.full) + len(self.assigned_data) > self._own_references

    def current(self) -> Tensor:
        """Return the unsharded bucket, including the values that were assigned to `.data`."""
        assert self.full is not None
        full = self.full.clone() if self.assigned_data else self.full
        for view, values in self.assigned_data.items():
            view.whole_in(full).copy_(values)
        return full

    def forget_data_assignments(self) -> None:
        if self.assigned_data:
            self.assigned_data = {}
            self._set_data(self._tensors)

    def absorb_data_assignments(self, builder: "Builder | None") -> list[Tensor]:
        """Copy into the bucket the values that user code has assigned to a parameter's `.data`.

        Return the parameters that have become ordinary ones, since their new values cannot live there.
        """
        removed = []
        with self.unguarded():
            self.assigned_data = {
                v: v.param.data for v in self.param_views if v.param.data_ptr() != self._tensors[v].data_ptr()
            }
            # Code that swaps in averaged weights keeps a view of the old ones, which we must not overwrite.
            defer = bool(self.assigned_data) and builder is None and self.is_aliased()
            for view in list(self.assigned_data):
                values = self._tensors[view]
                if defer and fits(view.param, values):
                    continue
                assigned = self.assigned_data.pop(view)
                if not (builder is not None and builder.is_tie(view.param)) and adopt(view, values):
                    note_assignment(view.param, view.name, assigned)
                    continue
                self._removed = view
                self.param_views = [other for other in self.param_views if other is not view]
                self._own_references -= 1
                unguard(view.param)
                removed.append(view.param)
        return removed

    def write_back(self, full: Tensor) -> None:
        """Keep this rank's part of `full`, which user code may have changed."""
        if self.write_check is None:
            self.overwrite_shard(full)
        else:
            self.write_check.update(self._own_range(full))

    def overwrite_shard(self, full: Tensor) -> None:
        self.write_check = None
        transfer(self.shard, self._own_range(full))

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
        were_guarded = bool(self.param_views) and is_guarded(self.param_views[0].param)
        self.lift_guards()
        try:
            yield
        finally:
            if were_guarded:
                self.guard()

    @contextmanager
    def emptied(self) -> Iterator[None]:
        """Show `module.to` empty parameters, and adopt their new dtype. The shard keeps its precision."""
        self.lift_guards()
        with moving_data():
            for view in self.param_views:
                view.param.data = view.param.new_empty(0)
        yield
        for view in self.param_views[:1]:
            self.dtype = view.param.dtype
            self.shard_parameters(self._require_provider(), view.param.device)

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

    def _require_provider(self) -> ValueProvider:
        provider = self._provider()
        assert provider is not None
        return provider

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

    def update(self, own: Tensor) -> None:
        self._changed = self._changed | (self.values.view(torch.int64) != own.view(torch.int64)).any()
        self.values.copy_(own)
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


class WeightSource(Protocol):
    """What the saved-tensor hooks need of the `Unsharder`."""

    def gathered(self, tensor: Tensor) -> ShardedWeights | None: ...

    def values_of(self, param: Tensor) -> Tensor: ...

    def pin_units_in_use(self) -> None: ...

    def note_stream(self) -> None: ...


class _WeightReference(NamedTuple):
    param: Tensor
    version: int
    dtype: torch.dtype
    window: tuple[torch.Size, tuple[int, ...], int] | None  # shape, stride and offset within the parameter


def save_weight_references(source: WeightSource) -> AbstractContextManager[object]:
    """Return a context in which autograd saves references to unsharded weights, and not their memory."""
    outer = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if not torch.is_grad_enabled() or (
        outer and isinstance(getattr(outer[0], "__self__", None), _SavedTensorHooks)
    ):
        return nullcontext()
    return _SavedTensorHooks(source, outer).installed()


class _SavedTensorHooks:
    """Packs a weight as a `_WeightReference`. If other hooks were active before, it defers to them."""

    def __init__(
        self, source: WeightSource, outer: tuple[Callable[..., Any], Callable[..., Any]] | None
    ) -> None:
        self._source = source
        self._outer = outer

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Install the hooks. They are removed during `torch.func.grad`, which refuses to run under any."""
        original = graph.disable_saved_tensors_hooks

        @contextmanager
        def disable(message: str) -> Iterator[None]:
            top = torch._C._autograd._top_saved_tensors_default_hooks(False)
            if ours := bool(top) and top[0] == self.pack:
                self._source.pin_units_in_use()
                hooks.__exit__()
            try:
                with original(message):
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
            # Activation checkpointing must see every tensor. A view of a weight keeps it unsharded.
            return self._outer[0](tensor.detach() if isinstance(tensor, nn.Parameter) else tensor)
        return self._reference(tensor) or (tensor.detach(), tensor._version)

    @torch.compiler.disable
    def unpack(self, packed: Any) -> Tensor:
        if self._outer is not None:
            return self._outer[1](packed)
        tensor, version = packed[:2]
        if tensor._version != version:  # Autograd checks this only when there are no hooks.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a tensor of shape {list(tensor.shape)}"
            )
        if not isinstance(packed, _WeightReference):
            return tensor
        if (values := self._source.values_of(packed.param)).dtype != packed.dtype:
            values = values.to(packed.dtype)
        if packed.window is None:
            return values.detach()
        shape, stride, offset = packed.window
        return values.as_strided(shape, stride, int(values.storage_offset()) + offset)

    def _reference(self, tensor: Tensor) -> _WeightReference | None:
        if is_guarded(tensor):  # A custom autograd function has saved it.
            return _WeightReference(tensor, tensor._version, tensor.dtype, None)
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
            views = weights.param_views
            view = views[bisect_right(views, offset, key=lambda view: view.offset) - 1]
            param, offset = view.param, offset - view.offset
        elif (original := _cast_from(tensor if tensor._base is None else tensor._base)) is not None:
            param = original
        else:
            return None
        return _WeightReference(param, param._version, tensor.dtype, (tensor.shape, tensor.stride(), offset))


def _cast_from(tensor: Tensor) -> Tensor | None:
    """Return the ZeRO-3 parameter that autocast copied to `tensor`. Such copies add up to the model."""
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0" or tensor._version:
        return None
    param = getattr(node.next_functions[0][0], "variable", None)
    if param is None or provider_of(param) is None or is_guarded(param):
        return None
    return param if (param.device, param.stride()) == (tensor.device, tensor.stride()) else None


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
