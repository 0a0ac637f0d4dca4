"""ZeRO's gradients, of which each rank keeps the average of its shard. See Note [What `.grad` holds]."""

import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress, repeat
from operator import attrgetter, not_, or_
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
from lightning_dp.engine.gradients import (
    Gradients,
    ResidentGradients,
    copy_gradients,
    gradients_of,
    set_gradients,
)
from lightning_dp.engine.interop.guard import METADATA_FUNCTIONS
from lightning_dp.engine.layout import BucketPlan, ParamView
from lightning_dp.engine.offload import OffloadTarget, is_swapped, transfer, trim
from lightning_dp.engine.staging import StagingBuffers, ViewCache
from lightning_dp.engine.weights import set_all

_aten = torch.ops.aten
_FREED_BYTES = 2**20  # A smaller shard is not worth the calls to the allocator.
_incoming, _zeroed = attrgetter("incoming"), attrgetter("zeroed")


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
        self._own_references = max(map(sys.getrefcount, self.results))

    def _new_result(self, view: ParamView) -> ShardedGrad:
        geometry, whole = view.geometry, partial(self._whole_gradient, view)
        return ShardedGrad(geometry.shape, geometry.stride, self.shard, self.transport.device, whole)

    def _results_held_by_user(self) -> list[ParamView]:
        if max(references := list(map(sys.getrefcount, self.results))) <= self._own_references:
            return []
        states = zip(self.param_views, references, self.which_are_in_grad(), strict=True)
        return [view for view, count, is_in_grad in states if count > self._own_references and not is_in_grad]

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
        if zeroed := list(compress(self.param_views, map(_zeroed, self.results))):
            shard, whole = self.shard, self.whole
            torch._foreach_zero_([v.shard_in(shard) if whole is None else v.whole_in(whole) for v in zeroed])
        for view in zeroed:
            self.results[view.position].zeroed = False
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
            self._reopen(self.which_are_in_grad())
            self.whole = None
            set_all(self.results, "incoming", repeat(None))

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
    def _reopen(self, kept: list[bool]) -> None:
        """Carry the results that are still in `.grad`, which `kept` marks, into the next reduction."""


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
    def _reopen(self, kept: list[bool]) -> None:
        self._detach_retained_views()
        # N times this rank's shard, with zeros elsewhere, averages to the old result again.
        for view in compress(self.param_views, kept):
            flat = self.buffer[view.offset : view.offset + len(view.geometry.everything)]
            flat[: view.local_range.start].zero_()
            flat[view.local_range.start : view.local_range.stop].mul_(self.transport.world_size)
            flat[view.local_range.stop :].zero_()
            if (incoming := self.results[view.position].incoming) is not None:
                self.buffer_views[view.position].add_(incoming)
            self.grad_views.put_in(view.position)


class StagedShards(ShardedGradients):
    """Stages 2 and 3: gradients pass through a staging buffer, and only the shard is kept.

    Each micro-batch is therefore reduced at once, and accumulates in the shard.
    """

    _is_freed = False

    def __init__(
        self,
        plan: BucketPlan,
        param_views: list[ParamView],
        transport: Transport,
        dtype: torch.dtype,
        request_gather: Callable[[ShardedGradients], None],
        staging: StagingBuffers,
        offload: OffloadTarget,
        reshard: Job | None,
    ) -> None:
        """At stage 3, `reshard` frees the buffer of the bucket's weights. See Note [Two buffers]."""
        super().__init__(plan, param_views, transport)
        self.shard = self._own_shard = offload.allocate(len(self.shard_range), dtype)
        self._create_proxies(request_gather)
        self._staging = staging
        self._offload = offload
        self._reshard = reshard
        self._buffer: Tensor | None = None  # It is lent from the first `take` until the launch.
        self._buffer_views = ViewCache[list[Tensor]]()
        self._still_in_grad = [False] * len(param_views)
        self._copied_to_staging = [False] * len(param_views)

    @property
    def shard(self) -> Tensor:
        if self._is_freed:
            self._allocate_shard_again()
            self._shard.zero_()
        return self._shard

    @shard.setter
    def shard(self, values: Tensor) -> None:
        self._shard = values

    @override
    def take(self, param_views: Sequence[ParamView]) -> None:
        if self._reshard is None:  # Otherwise the gradients wait in `.grad` for the weights' buffer.
            self._copy_in([view.position for view in param_views])

    @override
    def launch(self) -> Pending:
        if self._reshard is not None:
            self._reshard()
        buffer, targets = self._copy_in(range(len(self.params)))
        copied, self._copied_to_staging, self._buffer = self._copied_to_staging, [False] * len(targets), None
        if missing := list(compress(targets, map(not_, copied))):
            torch._foreach_zero_(missing)
        self.contributed = list(map(or_, copied, self._still_in_grad))
        self._allocate_shard_again()
        pending = self._reduce(self._flat(buffer), add=any(self._still_in_grad))
        self._staging.release_after(buffer, pending, is_on_transport=not self._offload.needs_transfer)
        return pending

    @override
    def close(self, present: Sequence[int]) -> None:
        self._staging.wait()
        super().close(present)

    def _copy_in(self, positions: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
        """Move these gradients from `.grad` into a staging buffer. Return it, and each parameter's view."""
        if self._buffer is None:
            self._buffer = self._staging.for_gradients(self.plan.numel * self._own_shard.itemsize)
        targets, copied = self._buffer_views.get(self._buffer, self._make_views), self._copied_to_staging
        params = [self.params[position] for position in positions]
        first, gradients = [], []
        for position, gradient in zip(positions, gradients_of(params), strict=True):
            if gradient is not None and copied[position]:
                targets[position].add_(gradient)
            elif gradient is not None:
                copied[position] = True
                first.append(targets[position])
                gradients.append(gradient)
        copy_gradients(first, gradients)
        set_gradients(params, repeat(None))
        return self._buffer, targets

    def _flat(self, buffer: Tensor) -> Tensor:
        return buffer[: self.plan.numel * self._own_shard.itemsize].view(self._own_shard.dtype)

    def _make_views(self, buffer: Tensor) -> list[Tensor]:
        flat = self._flat(buffer)
        return [view.whole_in(flat) for view in self.param_views]

    def _reduce(self, flat: Tensor, add: bool) -> Pending:
        if add:
            self._zero_dropped(self.shard)
        return self.route.reduce_scatter(flat, self.plan.bounds, self.shard, self.contributed, add)

    def _free_shard(self) -> None:
        """Free the memory until the launch, by when backward has freed activations. Views stay valid."""
        if self._own_shard.nbytes >= _FREED_BYTES and not self._offload.needs_transfer:
            storage = self._own_shard.untyped_storage()
            if storage.resizable():  # An optimizer that calls `.numpy()` prevents it.
                storage.resize_(0)
                self._is_freed = True

    def _allocate_shard_again(self) -> None:
        if self._is_freed:
            self._own_shard.untyped_storage().resize_(self._own_shard.nbytes)
            self._is_freed = False

    def _zero_dropped(self, shard: Tensor) -> Tensor:
        """Zero the earlier results that user code has dropped, so that the reduction can add to the rest."""
        for view in compress(self.param_views, map(not_, self._still_in_grad)):
            view.shard_in(shard).zero_()
        return shard

    @override
    def _buffer_for_whole(self) -> Tensor:
        whole = self.transport.allocate(self.plan.numel, self.shard.dtype)
        whole[self.shard_range.start : self.shard_range.stop].copy_(self.shard)
        return whole

    @override
    def _reopen(self, kept: list[bool]) -> None:
        if self.whole is not None:
            gathered, self.shard = self.shard, self._own_shard
            self.shard.copy_(gathered)
        self._still_in_grad = kept
        if any(kept):
            set_gradients(compress(self.params, kept), map(_incoming, compress(self.results, kept)))
        else:
            self._free_shard()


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
    def _reduce(self, flat: Tensor, add: bool) -> Pending:
        own = flat[self.shard_range.start : self.shard_range.stop]
        if add and (own.is_cpu or is_swapped(self._shard)):
            self._zero_dropped(self._shard if all(self._still_in_grad) else self.shard)
        reduced = self.route.reduce_scatter(flat, self.plan.bounds, own, self.contributed)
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
