"""ZeRO's gradients, of which each rank keeps the average of its shard. See Note [What `.grad` holds]."""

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
from lightning_dp.engine.clipping import multiply
from lightning_dp.engine.gradients import Gradients, ResidentGradients, copy_gradients
from lightning_dp.engine.interop.guard import METADATA_FUNCTIONS
from lightning_dp.engine.layout import BucketPlan, ParamView
from lightning_dp.engine.offload import OffloadTarget, is_swapped, transfer, trim

_aten = torch.ops.aten


class ShardedGrad(Tensor):
    """A proxy tensor in `.grad` for the whole averaged gradient. It gathers the values when they are used."""

    whole: Callable[[], Tensor]
    # Zeroing is deferred, since it needs no gather and another rank may still read the old values.
    zeroed: bool
    incoming: Tensor | None  # A local gradient that autograd has added, and that is not reduced yet.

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
        # The compiler inspects every `.grad`. If it used the values, `__torch_dispatch__` would see that.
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
    result = call_collective(func, whole_args, whole_kwargs)  # A collective counts as the user's.
    # `p.grad += x` must assign the proxy back.
    return args[0] if args and result is whole_args[0] else result


class ShardedGradients(Gradients):
    """The base for stages 1 to 3, where a reduce-scatter leaves each rank the average of its shard."""

    results: list[ShardedGrad]

    def _create_proxies(self, request_gather: Callable[["ShardedGradients"], None]) -> None:
        self._request_gather = request_gather
        self.is_open = False
        # All averaged gradients, once user code has asked for them. `shard` is then a view of it.
        self.whole: Tensor | None = None
        self.results = [self._new_result(view) for view in self.param_views]
        self._own_references = self._references(self.param_views[0])

    def _new_result(self, view: ParamView) -> ShardedGrad:
        geometry, whole = view.geometry, partial(self._whole_gradient, view)
        return ShardedGrad(geometry.shape, geometry.stride, self.shard, self.transport.device, whole)

    def _references(self, view: ParamView) -> int:
        return sys.getrefcount(self.results[view.position])

    def _results_held_by_user(self) -> list[ParamView]:
        return [v for v in self.param_views if self._references(v) > self._own_references and not self.has(v)]

    @override
    def gather_retained(self) -> None:
        if self.whole is None and not self.is_open and self._results_held_by_user():
            self._request_gather(self)

    def _detach_retained_results(self) -> None:
        for view in self._results_held_by_user():
            old, self.results[view.position] = self.results[view.position], self._new_result(view)
            old.whole = _outdated if self.whole is None else _constant(view.whole_in(self.whole).clone())

    def gather(self) -> None:
        """Fill `whole`. Every rank must call it."""
        whole = self._buffer_for_whole()
        self.transport.all_gather(whole, self.plan.bounds).wait()
        self.whole, self.shard = whole, whole[self.shard_range.start : self.shard_range.stop]

    def apply_zeroing(self) -> None:
        for view, result in zip(self.param_views, self.results, strict=True):
            if result.zeroed:
                (view.shard_in(self.shard) if self.whole is None else view.whole_in(self.whole)).zero_()
                result.zeroed = False
                self._zeroed.add(view.position)

    @override
    def close(self, present: Sequence[int]) -> None:
        self.is_open = False
        super().close(present)

    @override
    def put_in_grad(self, view: ParamView) -> None:
        if (late := view.param.grad) is not None:
            self.results[view.position].receive(late)
        view.param.grad = self.results[view.position]

    def discard(self) -> None:
        """Invalidate the proxies, which also frees this bucket's memory without the garbage collector."""
        for result in self.results:
            result.whole = _outdated

    @override
    def open(self) -> None:
        if not self.is_open:
            self.is_open = True
            self.apply_zeroing()
            self.record_cleared()
            self._detach_retained_results()
            self._reopen([view for view in self.param_views if self.has(view)])
            self.whole = None
            for result in self.results:
                result.incoming = None

    def _whole_gradient(self, view: ParamView) -> Tensor:
        if self.whole is None:
            self._request_gather(self)
        assert self.whole is not None
        self.apply_zeroing()
        return view.whole_in(self.whole)

    @abstractmethod
    def _buffer_for_whole(self) -> Tensor:
        """Return a full-size buffer that has this rank's shard in its place."""

    @abstractmethod
    def _reopen(self, kept: list[ParamView]) -> None:
        """Carry the results that are still in `.grad` into the next reduction."""


class ResidentShards(ResidentGradients, ShardedGradients):
    """Stage 1: gradients accumulate in a full buffer, which is reduce-scattered in place."""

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
        self._create_proxies(request_gather)

    @override
    def launch(self) -> Pending:
        self._pack()
        return self.route.reduce_scatter(self.buffer, self.plan.bounds, self.shard, self.contributed)

    @override
    def _whole_gradient(self, view: ParamView) -> Tensor:
        super()._whole_gradient(view)
        self._may_be_retained = True
        return self.grad_views.tensors[view.position].detach()

    @override
    def _buffer_for_whole(self) -> Tensor:
        return self.buffer

    @override
    def _reopen(self, kept: list[ParamView]) -> None:
        self._detach_retained_views()
        # N times this rank's shard, with zeros elsewhere, averages to the old result again.
        for view in kept:
            flat = self.buffer[view.offset : view.offset + len(view.geometry.everything)]
            flat[: view.local_range.start].zero_()
            flat[view.local_range.start : view.local_range.stop].mul_(self.transport.world_size)
            flat[view.local_range.stop :].zero_()
            if (incoming := self.results[view.position].incoming) is not None:
                self.buffer_views[view.position].add_(incoming)
            self.grad_views.put_in(view.position)


class GradientStaging:
    """A full-size buffer that holds a bucket's gradients until they are reduced. Buckets share it."""

    def __init__(self, nbytes: int, transport: Transport) -> None:
        self.bytes = transport.allocate_transient(nbytes, torch.uint8)
        self.in_flight: Pending | None = None


class StagedShards(ShardedGradients):
    """Stages 2 and 3: gradients pass through a staging buffer, and only the shard is kept.

    Each micro-batch is therefore reduced at once, and accumulates in the shard.
    """

    def __init__(
        self,
        plan: BucketPlan,
        param_views: list[ParamView],
        transport: Transport,
        dtype: torch.dtype,
        request_gather: Callable[[ShardedGradients], None],
        staging: GradientStaging,
        offload: OffloadTarget,
    ) -> None:
        super().__init__(plan, param_views, transport)
        self.shard = self._own_shard = offload.allocate(len(self.shard_range), dtype)
        self._create_proxies(request_gather)
        self._staging = staging
        self._offload = offload
        self._buffer = staging.bytes[: plan.numel * dtype.itemsize].view(dtype)
        self._buffer_views = [view.whole_in(self._buffer) for view in param_views]
        self._still_in_grad: set[ParamView] = set()
        self._copied_to_staging: set[ParamView] = set()

    @override
    def take(self, param_views: Sequence[ParamView]) -> None:
        if self._staging.in_flight is not None:
            self._staging.in_flight.wait()
        arrived = {view: gradient for view in param_views if (gradient := view.param.grad) is not None}
        first = [view for view in arrived if view not in self._copied_to_staging]
        copy_gradients(
            [self._buffer_views[view.position] for view in first], [arrived[view] for view in first]
        )
        for view, gradient in arrived.items():
            if view in self._copied_to_staging:
                self._buffer_views[view.position].add_(gradient)
            view.param.grad = None
        self._copied_to_staging.update(first)

    @override
    def launch(self) -> Pending:
        self.take(self.param_views)
        for view, buffer_view in zip(self.param_views, self._buffer_views, strict=True):
            if view not in self._copied_to_staging:
                buffer_view.zero_()
        self.contributed = [
            view in self._copied_to_staging or view in self._still_in_grad for view in self.param_views
        ]
        self._copied_to_staging.clear()
        self._staging.in_flight = self._reduce(add=bool(self._still_in_grad))
        return self._staging.in_flight

    def _reduce(self, add: bool) -> Pending:
        if add:
            self._zero_dropped(self.shard)
        return self.route.reduce_scatter(self._buffer, self.plan.bounds, self.shard, self.contributed, add)

    def _zero_dropped(self, shard: Tensor) -> Tensor:
        """Zero the earlier results that user code has dropped, so that the reduction can add to the rest."""
        for view in self.param_views:
            if view not in self._still_in_grad:
                view.shard_in(shard).zero_()
        return shard

    @override
    def _buffer_for_whole(self) -> Tensor:
        whole = self.transport.allocate(self.plan.numel, self.shard.dtype)
        whole[self.shard_range.start : self.shard_range.stop].copy_(self.shard)
        return whole

    @override
    def _reopen(self, kept: list[ParamView]) -> None:
        if self.whole is not None:
            self.shard = self._own_shard.copy_(self.shard)
        self._still_in_grad = set(kept)
        for view in kept:
            view.param.grad = self.results[view.position].incoming


class OffloadedShards(StagedShards):
    """Keeps the shard in CPU memory or on disk. Backward queues the download, and `shard` waits for it."""

    _finish_download: Job | None = None
    _factor: Tensor | None = None  # What the stored shard has yet to be multiplied by.

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._copier = self._offload.copier

    @property
    def shard(self) -> Tensor:
        if self._finish_download is not None:
            self._finish_download()
            self._finish_download = None
        if self._factor is not None:
            factor, self._factor = self._factor, None
            multiply([self._shard], factor)
        return self._shard

    @shard.setter
    def shard(self, values: Tensor) -> None:
        self._shard = values

    def multiply_later(self, factor: Tensor) -> None:
        """Multiply as part of the next reduction, since the host would have to wait to read `factor` now."""
        self._factor = factor if self._factor is None else self._factor * factor

    @override
    def _reduce(self, add: bool) -> Pending:
        own = self._buffer[self.shard_range.start : self.shard_range.stop]
        if add and (own.is_cpu or is_swapped(self._shard)):
            self._zero_dropped(
                self.shard if len(self._still_in_grad) < len(self.param_views) else self._shard
            )
        reduced = self.route.reduce_scatter(self._buffer, self.plan.bounds, own, self.contributed)
        if self._copier is None:
            return reduced.followed_by(lambda: self._store(own, add))
        factor, self._factor = self._factor, None
        if is_swapped(self._shard):
            is_free, self._finish_download = self._copier.download_to_disk(
                self._shard, own, add, factor, reduced.wait
            )
            return Pending(is_free, self.transport.traffic)

        def download() -> None:
            reduced.wait()
            if add:  # Adding on the device spares the host a wait for the reduction and the copy.
                earlier = self._zero_dropped(self._shard.to(own.device, non_blocking=True))
                own.add_(earlier if factor is None else earlier.mul_(factor))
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


def _constant(values: Tensor) -> Callable[[], Tensor]:
    return lambda: values


def _outdated() -> Tensor:
    raise RuntimeError("This sharded gradient is gone. To keep a gradient, store `param.grad.clone()`.")
