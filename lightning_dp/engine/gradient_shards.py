"""What `.grad` holds when this rank has only a piece of the gradient.

Gradients of which each rank keeps only its span. See Note [What `.grad` holds].

Gradient shards that are kept off the training device, in CPU memory or on disk.
"""

import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._guards import CompileContext
from torch.utils._pytree import tree_map_only
from typing_extensions import override

from lightning_dp.comm.streams import Job
from lightning_dp.comm.transport import Pending, Transport
from lightning_dp.comm.user_collectives import call_collective
from lightning_dp.engine.gradients import Gradients, Resident, copy_gradients
from lightning_dp.engine.interop.guard import METADATA_FUNCTIONS
from lightning_dp.engine.layout import BucketPlan, ParamView
from lightning_dp.engine.offload import OffloadTarget, is_swapped, transfer, trim

_aten = torch.ops.aten


class ShardedGrad(Tensor):
    """Stands for the whole averaged gradient, and gathers it when user code needs its values."""

    whole: Callable[[], Tensor]
    zeroed: bool
    """Zeroing is put off, since it needs no gather and a peer may still want the old values."""
    incoming: Tensor | None
    """A local gradient that autograd has added, and that is not reduced yet."""

    @staticmethod
    def __new__(
        cls: type["ShardedGrad"],
        shape: torch.Size,
        stride: tuple[int, ...],
        like: Tensor,
        device: torch.device,
        whole: Callable[[], Tensor],
    ) -> "ShardedGrad":
        self = Tensor._make_wrapper_subclass(cls, shape, stride, dtype=like.dtype, device=device)
        self.whole, self.zeroed, self.incoming = whole, False, None
        return self

    def receive(self, gradient: Tensor) -> None:
        gradient = gradient.detach()
        self.incoming = gradient.clone() if self.incoming is None else self.incoming + gradient

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # The compiler inspects each parameter's gradient. Were it to use the values, dispatch would see it.
        if func in METADATA_FUNCTIONS or func is Tensor.detach_ or CompileContext.try_get():
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if func in (Tensor.zero_, torch._foreach_zero_):
            for gradient in args[0] if isinstance(args[0], list | tuple) else args:
                if isinstance(gradient, cls):
                    gradient.zeroed = True
                else:
                    gradient.zero_()
            return args[0]
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            func = Tensor.copy_
        return _call_on_wholes(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if type(torch._C._current_autograd_node()).__name__ != "AccumulateGrad":
            return _call_on_wholes(func, args, kwargs)
        if func is not _aten.add_.Tensor:
            raise RuntimeError(
                "`backward(create_graph=True)` cannot add to a sharded gradient. Call it through "
                "`self.manual_backward(loss, create_graph=True)`, or use `strategy='ldp_ddp'`."
            )
        args[0].receive(args[1])
        return args[0]


def _call_on_wholes(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    whole_args, whole_kwargs = tree_map_only(ShardedGrad, lambda g: g.whole(), (args, kwargs or {}))
    result = call_collective(func, whole_args, whole_kwargs)  # so that a collective counts as the user's
    # `p.grad += x` must assign the stand-in back.
    return args[0] if args and result is whole_args[0] else result


class ShardedGradients(Gradients):
    """What stages 1 and up share: each rank is left with the average of its own span."""

    results: list[ShardedGrad]

    def _stand_in(self, request_gather: Callable[["ShardedGradients"], None]) -> None:
        self._request_gather = request_gather
        self.is_open = False
        self.whole: Tensor | None = None
        """All averaged gradients, once user code has asked for them. `shard` is then a view of it."""
        self.results = [self._new_result(slot) for slot in self.param_views]
        self._own_references = self._references(self.param_views[0])

    def _new_result(self, slot: ParamView) -> ShardedGrad:
        geometry, whole = slot.geometry, partial(self._whole_gradient, slot)
        return ShardedGrad(geometry.shape, geometry.stride, self.shard, self.transport.device, whole)

    def _references(self, slot: ParamView) -> int:
        return sys.getrefcount(self.results[slot.position])

    def _kept_results(self) -> list[ParamView]:
        return [s for s in self.param_views if self._references(s) > self._own_references and not self.has(s)]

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
        self.whole, self.shard = whole, whole[self.shard_range.start : self.shard_range.stop]

    def apply_zeroing(self) -> None:
        for slot, result in zip(self.param_views, self.results, strict=True):
            if result.zeroed:
                (slot.shard_in(self.shard) if self.whole is None else slot.whole_in(self.whole)).zero_()
                result.zeroed = False
                self._zeroed.add(slot.position)

    @override
    def close(self, present: Sequence[int]) -> None:
        self.is_open = False
        super().close(present)

    @override
    def show(self, slot: ParamView) -> None:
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
            self._reopen([slot for slot in self.param_views if self.has(slot)])
            self.whole = None
            for result in self.results:
                result.incoming = None

    def _whole_gradient(self, slot: ParamView) -> Tensor:
        if self.whole is None:
            self._request_gather(self)
        assert self.whole is not None
        self.apply_zeroing()
        return slot.whole_in(self.whole)

    @abstractmethod
    def _room_for_whole(self) -> Tensor:
        """A full-size buffer that has this rank's shard in its place."""

    @abstractmethod
    def _reopen(self, kept: list[ParamView]) -> None:
        """Carry the results that nobody has cleared into the next reduction."""


class ResidentShards(Resident, ShardedGradients):
    """Stage 1."""

    def __init__(
        self,
        plan: BucketPlan,
        param_views: list[ParamView],
        transport: Transport,
        dtype: torch.dtype,
        request_gather: Callable[[ShardedGradients], None],
    ) -> None:
        super().__init__(plan, param_views, transport)
        self._allocate(dtype)
        self._stand_in(request_gather)

    @override
    def launch(self) -> Pending:
        self._pack()
        return self.link.reduce_scatter(self.buffer, self.plan.bounds, self.shard, self.contributed)

    @override
    def _whole_gradient(self, slot: ParamView) -> Tensor:
        super()._whole_gradient(slot)
        self._may_be_kept = True
        return self.lent.tensors[slot.position].detach()

    @override
    def _room_for_whole(self) -> Tensor:
        return self.buffer

    @override
    def _reopen(self, kept: list[ParamView]) -> None:
        self._part_with_kept_views()
        # A contribution that averages to the old result: N times this rank's piece, and zero elsewhere.
        for slot in kept:
            flat = self.buffer[slot.offset : slot.offset + len(slot.geometry.everything)]
            flat[: slot.local_range.start].zero_()
            flat[slot.local_range.start : slot.local_range.stop].mul_(self.transport.world_size)
            flat[slot.local_range.stop :].zero_()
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
        param_views: list[ParamView],
        transport: Transport,
        dtype: torch.dtype,
        request_gather: Callable[[ShardedGradients], None],
        staging: Staging,
        home: OffloadTarget,
    ) -> None:
        super().__init__(plan, param_views, transport)
        self.shard = self._own_shard = home.allocate(len(self.shard_range), dtype)
        self._stand_in(request_gather)
        self._staging = staging
        self._home = home
        self._buffer = staging.bytes[: plan.numel * dtype.itemsize].view(dtype)
        self._views = [slot.whole_in(self._buffer) for slot in param_views]
        self._kept: set[ParamView] = set()
        self._taken: set[ParamView] = set()

    @override
    def take(self, param_views: Sequence[ParamView]) -> None:
        if self._staging.in_flight is not None:
            self._staging.in_flight.wait()
        arrived = {slot: gradient for slot in param_views if (gradient := slot.param.grad) is not None}
        first = [slot for slot in arrived if slot not in self._taken]
        copy_gradients([self._views[slot.position] for slot in first], [arrived[slot] for slot in first])
        for slot, gradient in arrived.items():
            if slot in self._taken:
                self._views[slot.position].add_(gradient)
            slot.param.grad = None
        self._taken.update(first)

    @override
    def launch(self) -> Pending:
        self.take(self.param_views)
        for slot, view in zip(self.param_views, self._views, strict=True):
            if slot not in self._taken:
                view.zero_()
        self.contributed = [slot in self._taken or slot in self._kept for slot in self.param_views]
        self._taken.clear()
        self._staging.in_flight = self._reduce(add=bool(self._kept))
        return self._staging.in_flight

    def _reduce(self, add: bool) -> Pending:
        if add:
            self._clear_dropped(self.shard)
        return self.link.reduce_scatter(self._buffer, self.plan.bounds, self.shard, self.contributed, add)

    def _clear_dropped(self, shard: Tensor) -> Tensor:
        """Zero the earlier results that are not to be added to."""
        for slot in self.param_views:
            if slot not in self._kept:
                slot.shard_in(shard).zero_()
        return shard

    @override
    def _room_for_whole(self) -> Tensor:
        whole = self.transport.allocate(self.plan.numel, self.shard.dtype)
        whole[self.shard_range.start : self.shard_range.stop].copy_(self.shard)
        return whole

    @override
    def _reopen(self, kept: list[ParamView]) -> None:
        if self.whole is not None:
            self.shard = self._own_shard.copy_(self.shard)
        self._kept = set(kept)
        for slot in kept:
            slot.param.grad = self.results[slot.position].incoming


def _constant(values: Tensor) -> Callable[[], Tensor]:
    return lambda: values


def _outdated() -> Tensor:
    raise RuntimeError("This sharded gradient is gone. To keep a gradient, store `param.grad.clone()`.")


class OffloadedShards(StagedShards):
    """An accelerator's backward only queues the download. Whoever first uses `shard` waits for it."""

    _finish_download: Job | None = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._copier = self._home.copier

    @property
    def shard(self) -> Tensor:
        if self._finish_download is not None:
            self._finish_download()
            self._finish_download = None
        return self._shard

    @shard.setter
    def shard(self, values: Tensor) -> None:
        self._shard = values

    @override
    def _reduce(self, add: bool) -> Pending:
        own = self._buffer[self.shard_range.start : self.shard_range.stop]
        if add and (own.is_cpu or is_swapped(self._shard)):
            self._clear_dropped(self.shard if len(self._kept) < len(self.param_views) else self._shard)
        reduced = self.link.reduce_scatter(self._buffer, self.plan.bounds, own, self.contributed)
        if self._copier is None:
            return reduced.followed_by(lambda: self._store(own, add))
        if is_swapped(self._shard):
            is_free, self._finish_download = self._copier.download_to_disk(
                self._shard, own, add, reduced.wait
            )
            return Pending(is_free, self.transport.traffic)

        def download() -> None:
            reduced.wait()
            if add:  # on the device, so that the host need not wait for either
                own.add_(self._clear_dropped(self._shard.to(own.device, non_blocking=True)))
            self._shard.copy_(own, non_blocking=True)

        downloaded = self._copier.comm_stream.submit(download)
        self._finish_download = downloaded.finish
        return Pending(downloaded, self.transport.traffic)

    def _store(self, own: Tensor, add: bool) -> None:
        if add:
            self._shard.add_(own)
            trim()
        else:
            transfer(self._shard, own)
