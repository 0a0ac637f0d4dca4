"""A bucket's gradients from backward to the step: the interface for all stages, and DDP's version of it.

Note [What `.grad` holds]

After a reduction, `.grad` is the bucket's own *result* object for that parameter: a view of the bucket when
gradients are replicated, a `ShardedGrad` when they are not. Any other tensor there is this rank's own
contribution, still to be averaged. So `zero_grad`, and code that assigns `.grad`, need no hook. While a
bucket is in flight `.grad` is None, so that a late gradient cannot land in it. A result is *retained* if user
code has taken it out of `.grad` and still holds it. It gets its own memory before the next backward.
"""

import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import compress, count, repeat
from operator import add, attrgetter, gt, is_, is_not, ne, not_
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dp.comm.bounds import Bounds
from lightning_dp.comm.transport import Pending, Transport
from lightning_dp.engine.layout import BucketPlan, ParamView
from lightning_dp.engine.weights import with_own_storage

# For each parameter of a bucket, whether it has a gradient.
Flags = Sequence[int]

_GRAD = vars(torch._C.TensorBase)["grad"]
_is_sparse = attrgetter("is_sparse")
_use_count = torch._C._storage_Use_Count


class GradientRoute:
    """Sends a bucket's gradients as they are. The subclasses in `compression.py` compress them."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def all_reduce(self, buffer: Tensor, contributed: Flags) -> Pending:
        return self._transport.all_reduce(buffer)

    def reduce_scatter(
        self, buffer: Tensor, bounds: Bounds, out: Tensor, contributed: Flags, add: bool = False
    ) -> Pending:
        return self._transport.reduce_scatter(buffer, bounds, out, add)

    def after_reduction(self, present: Flags) -> None:
        """Learn which parameters had a gradient on any rank."""


class Gradients(ABC):
    """The gradients of one bucket. In each pass the `Reducer` calls `open`, `take`, `launch` and `close`."""

    shard: Tensor  # After a reduction, it holds the averaged gradients of this rank's shard range.
    results: Sequence[Tensor]

    def __init__(self, plan: BucketPlan, param_views: list[ParamView], transport: Transport) -> None:
        self.plan = plan
        self.param_views = param_views
        self.params = [view.param for view in param_views]
        self.transport = transport
        self.route = GradientRoute(transport)
        self.shard_range = plan.shard_range(transport.rank)
        self.dirty = False  # Whether a gradient has arrived since the last launch.
        self.contributed = [False] * len(param_views)  # Which gradients this rank had at the last launch.
        self.cleared_digest = 0  # Which results user code had dropped or zeroed. All ranks must agree.
        self._holds_results = False
        self._zeroed: set[int] = set()

    def has(self, view: ParamView) -> bool:
        """Whether the parameter's `.grad` holds its result."""
        return view.param.grad is self.results[view.position]

    def which_are_in_grad(self) -> list[bool]:
        return list(map(is_, gradients_of(self.params), self.results))

    def which_have_results(self) -> list[bool]:
        """`has` for all parameters. Unlike `which_are_in_grad`, it notices a result that was rebound."""
        return [True] * len(self.params) if self._are_all_in_grad() else list(map(self.has, self.param_views))

    def digest_cleared(self) -> int:
        return hash((*self.which_are_in_grad(), frozenset(self._zeroed))) if self._holds_results else 0

    def record_cleared(self) -> None:
        """Record which results user code has dropped or zeroed, before new gradients are added to them."""
        if self._holds_results:
            self.cleared_digest, self._holds_results = self.digest_cleared(), False
        self._zeroed = set()

    def is_averaged(self) -> bool:
        """Whether this rank has added nothing since the last reduction."""
        return self._holds_results and not self.dirty

    def adopt_averages(self, param_views: Sequence[ParamView]) -> None:
        """Accept that these parameters' `.grad` was averaged in an earlier layout, and needs no reduction."""
        self._holds_results = True

    def needs_reduction(self) -> bool:
        if self.dirty or self._are_all_in_grad():
            return self.dirty
        return any(view.param.grad is not None and not self.has(view) for view in self.param_views)

    def _are_all_in_grad(self) -> bool:
        return all(self.which_are_in_grad())

    def _are_all_none(self) -> bool:
        return not any(map(is_not, gradients_of(self.params), repeat(None)))

    def gather_retained(self) -> None:  # noqa: B027
        """Gather the values of retained results, while the other ranks still have their shards."""

    @abstractmethod
    def open(self) -> None:
        """Prepare for autograd to add to the gradients."""

    @abstractmethod
    def take(self, param_views: Sequence[ParamView]) -> None:
        """Move what is in `.grad` into the bucket."""

    @abstractmethod
    def launch(self) -> Pending:
        """Start the reduction. A missing gradient counts as zero."""

    def close(self, present: Sequence[int]) -> None:
        """After the reduction, set `.grad` of the parameters that had a gradient on any rank."""
        self._holds_results = True
        self.route.after_reduction(present)
        if all(present) and self._are_all_none():
            self._put_all_in_grad()
            return
        for view in compress(self.param_views, present):
            self.put_in_grad(view)

    def _put_all_in_grad(self) -> None:
        set_gradients(self.params, self.results)

    @abstractmethod
    def put_in_grad(self, view: ParamView) -> None:
        """Put the result into `.grad`, along with any late gradient that is there."""


class ResidentGradients(Gradients):
    """Keeps a full-size buffer, in which micro-batches accumulate without communication."""

    def _allocate(self, dtype: torch.dtype) -> None:
        self.buffer = self.transport.allocate_transient(self.plan.numel, dtype)
        self.shard = self.buffer[self.shard_range.start : self.shard_range.stop]
        self.buffer_views = [view.whole_in(self.buffer) for view in self.param_views]
        self.grad_views = GradViews(self.buffer_views, self.params)
        self._may_be_retained = False

    def _detach_retained_views(self) -> None:
        if self._may_be_retained:
            self._may_be_retained = False
            if not self.grad_views.detach_retained():
                self._move_to_a_new_buffer()

    def _move_to_a_new_buffer(self) -> None:
        old, positions = self.buffer, list(filter(self.grad_views.is_in, range(len(self.param_views))))
        self._allocate(old.dtype)
        self.buffer.copy_(old)
        for position in positions:
            self.grad_views.put_in(position)

    @override
    def take(self, param_views: Sequence[ParamView]) -> None:
        for view in self._copy_in(param_views):
            self.grad_views.put_in(view.position)

    def _pack(self) -> None:
        own = gradients_of(self.params)
        self.contributed = list(map(is_not, own, repeat(None)))
        if all(self.contributed) and not any(map(is_, own, self.grad_views.tensors)):  # One bulk copy.
            copy_gradients(self.buffer_views, own)
        else:
            self._copy_in(self.param_views)
            for buffer_view in compress(self.buffer_views, map(not_, self.contributed)):
                buffer_view.zero_()
        set_gradients(self.params, repeat(None))

    def _copy_in(self, param_views: Sequence[ParamView]) -> list[ParamView]:
        moved = [v for v in param_views if v.param.grad is not None and not self.grad_views.is_in(v.position)]
        copy_gradients(
            [self.buffer_views[view.position] for view in moved], [view.param.grad for view in moved]
        )
        return moved


class ReplicatedGradients(ResidentGradients):
    """DDP's gradients: the buffer is all-reduced in place, and `.grad` is a view of it."""

    def __init__(
        self, plan: BucketPlan, param_views: list[ParamView], transport: Transport, dtype: torch.dtype
    ) -> None:
        super().__init__(plan, param_views, transport)
        self._allocate(dtype)

    @override
    def has(self, view: ParamView) -> bool:
        return self.grad_views.is_in(view.position)

    @override
    def which_are_in_grad(self) -> list[bool]:
        return self.grad_views.which_are_in()

    @override
    def adopt_averages(self, param_views: Sequence[ParamView]) -> None:
        super().adopt_averages(param_views)
        with self.transport.compute_streams.joined():
            self.take(param_views)
        self._may_be_retained = True

    @override
    def _are_all_in_grad(self) -> bool:
        return self.grad_views.are_all_in()

    @override
    def open(self) -> None:
        self.record_cleared()
        self._detach_retained_views()  # Old results can stay, since averaging an average changes nothing.

    @override
    def launch(self) -> Pending:
        self._pack()
        return self.route.all_reduce(self.buffer, self.contributed)

    @override
    def put_in_grad(self, view: ParamView) -> None:
        if (late := view.param.grad) is not None:
            self.buffer_views[view.position].add_(late)
        self.grad_views.put_in(view.position)
        self._may_be_retained = True

    @override
    def _put_all_in_grad(self) -> None:
        self.grad_views.put_all_in()
        self._may_be_retained = True


class GradViews:
    """The views of a gradient bucket that user code gets as `.grad`, and may rebind or retain.

    Each has its own storage object on the bucket's memory, whose use count reveals views made from it. These
    checks run for every parameter in every step, so they loop in `map` and not in Python.
    """

    def __init__(self, buffer_views: Sequence[Tensor], params: Sequence[Tensor]) -> None:
        self._buffer_views, self._params = buffer_views, params
        self._addresses = [buffer_view.data_ptr() for buffer_view in buffer_views]
        self._is_meta = any(buffer_view.is_meta for buffer_view in buffer_views)
        self._can_detach = not self._is_meta and hasattr(torch.UntypedStorage, "_swap_data_ptr_")
        self.tensors = list(map(self._alias, buffer_views))
        self._storages = [tensor.untyped_storage() for tensor in self.tensors]
        self._storage_addresses = [storage._cdata for storage in self._storages]
        self._own_references = list(self._references())

    def is_in(self, position: int) -> bool:
        tensor = self.tensors[position]
        return self._params[position].grad is tensor and tensor.data_ptr() == self._addresses[position]

    def which_are_in(self) -> list[bool]:
        return list(map(is_, gradients_of(self._params), self.tensors))

    def are_all_in(self) -> bool:
        return all(self.which_are_in()) and not any(self._rebound())

    def put_in(self, position: int) -> None:
        if self.tensors[position].data_ptr() != self._addresses[position]:
            self._renew(position)
        self._params[position].grad = self.tensors[position]

    def put_all_in(self) -> None:
        for position in list(compress(count(), self._rebound())):
            self._renew(position)
        set_gradients(self._params, self.tensors)

    def detach_retained(self) -> bool:
        """Give each retained tensor, and its views, a copy of the values, since the bucket is reused.

        Before torch 2.13 that is impossible. Then this returns False, and the caller allocates a new buffer.
        """
        if self._is_meta:
            return True
        for position in list(compress(count(), map(gt, self._references(), self._own_references))):
            if not self.is_in(position):
                if not self._can_detach:
                    return False
                storage = self._storages[position]
                storage._swap_data_ptr_(storage.clone())  # type: ignore[attr-defined]
                self._renew(position)
        return True

    def _rebound(self) -> Iterable[bool]:
        """For each tensor, whether user code has assigned its `.data`."""
        return map(ne, map(Tensor.data_ptr, self.tensors), self._addresses)

    def _renew(self, position: int) -> None:
        self.tensors[position] = self._alias(self._buffer_views[position])
        self._storages[position] = self.tensors[position].untyped_storage()
        self._storage_addresses[position] = self._storages[position]._cdata
        storage_uses = _use_count(self._storage_addresses[position])
        self._own_references[position] = sys.getrefcount(self.tensors[position]) + storage_uses

    def _alias(self, buffer_view: Tensor) -> Tensor:
        return with_own_storage(buffer_view) if self._can_detach else buffer_view.detach()

    def _references(self) -> Iterable[int]:
        return map(add, map(sys.getrefcount, self.tensors), map(_use_count, self._storage_addresses))


def gradients_of(params: Iterable[Tensor]) -> list[Tensor | None]:
    """Read each `.grad` without a Python call, which a guarded parameter's property would take."""
    with torch._C.DisableTorchFunctionSubclass():
        return list(map(_GRAD.__get__, params))


def set_gradients(params: Iterable[Tensor], gradients: Iterable[Tensor | None]) -> None:
    with torch._C.DisableTorchFunctionSubclass():
        deque(map(_GRAD.__set__, params, gradients), maxlen=0)


def copy_gradients(targets: list[Tensor], sources: Sequence[Any]) -> None:
    if targets:
        if any(map(_is_sparse, sources)):
            sources = [source.to_dense() for source in sources]
        torch._foreach_copy_(targets, list(sources))
