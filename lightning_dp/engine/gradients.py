"""A bucket's gradients, from backward to the step.

Note [What `.grad` holds]

After a reduction, `.grad` is the bucket's own *result* object for that parameter: a view of the bucket
when gradients are replicated, a `ShardedGrad` when they are not. Any other tensor there is this rank's
own contribution, still to be averaged. So `zero_grad`, and code that assigns `.grad`, need no hook.
While a bucket is in flight `.grad` is None, so that a late gradient cannot land in it.
A result that user code has taken out of `.grad` and kept gets memory of its own before the next backward.

The views of a gradient bucket that user code gets as `.grad`, and may rebind or keep.

These checks run for every parameter in every step, so they loop in `map` and not in Python.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import compress, count
from operator import add, attrgetter, gt, is_, ne, not_
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dp.comm.bounds import Bounds
from lightning_dp.comm.transport import Pending, Transport
from lightning_dp.engine.layout import BucketPlan, ParamView
from lightning_dp.engine.weights import with_own_storage

# For each slot of a bucket, whether there is a gradient.
Flags = Sequence[int]


class GradientRoute:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def all_reduce(self, buffer: Tensor, contributed: Flags) -> Pending:
        return self._transport.all_reduce(buffer)

    def reduce_scatter(
        self, buffer: Tensor, bounds: Bounds, out: Tensor, contributed: Flags, add: bool = False
    ) -> Pending:
        return self._transport.reduce_scatter(buffer, bounds, out, add)

    def settle(self, present: Flags) -> None:
        """After a reduction, learn which gradients any rank had."""


class Gradients(ABC):
    shard: Tensor
    """After a reduction, the averaged gradients of this rank's span."""
    results: Sequence[Tensor]

    def __init__(self, plan: BucketPlan, param_views: list[ParamView], transport: Transport) -> None:
        self.plan = plan
        self.param_views = param_views
        self.params = [slot.param for slot in param_views]
        self.transport = transport
        self.link = GradientRoute(transport)
        self.shard_range = plan.shard_range(transport.rank)
        self.dirty = False
        """Whether a gradient has arrived since the last launch."""
        self.contributed = [False] * len(param_views)
        """For each slot, whether the last launch carried a gradient from this rank."""
        self.treatment = 0
        """A digest of which results user code had dropped or zeroed, which must be the same on all ranks."""
        self._shows_results = False
        self._zeroed: set[int] = set()

    def has(self, slot: ParamView) -> bool:
        return slot.param.grad is self.results[slot.position]

    def which_are_kept(self) -> list[bool]:
        return list(map(is_, map(gradient_of, self.params), self.results))

    def describe_treatment(self) -> int:
        return hash((*self.which_are_kept(), frozenset(self._zeroed))) if self._shows_results else 0

    def note_treatment(self) -> None:
        """Before new gradients are added to the results."""
        if self._shows_results:
            self.treatment, self._shows_results = self.describe_treatment(), False
        self._zeroed = set()

    def is_averaged(self) -> bool:
        """Whether this rank has added nothing since the last reduction."""
        return self._shows_results and not self.dirty

    def adopt_averages(self, param_views: Sequence[ParamView]) -> None:
        """`.grad` of these holds results of an earlier layout, which are not to be reduced again."""
        self._shows_results = True

    def needs_reduction(self) -> bool:
        return self.dirty or any(s.param.grad is not None and not self.has(s) for s in self.param_views)

    def fetch_kept(self) -> None:  # noqa: B027
        """Get the values of the results that user code has kept, while the other ranks still have them."""

    @abstractmethod
    def open(self) -> None:
        """Let autograd add to the gradients."""

    @abstractmethod
    def take(self, param_views: Sequence[ParamView]) -> None:
        """Move what is in `.grad` into the bucket."""

    @abstractmethod
    def launch(self) -> Pending:
        """Start the reduction. A missing gradient counts as zero."""

    def close(self, present: Sequence[int]) -> None:
        """After the reduction, show the results of the parameters that any rank had a gradient for."""
        self._shows_results = True
        self.link.settle(present)
        for slot in compress(self.param_views, present):
            self.show(slot)

    @abstractmethod
    def show(self, slot: ParamView) -> None:
        """Put the result into `.grad`, along with any late gradient that is there."""


class Resident(Gradients):
    """Keeps a full-size buffer, in which micro-batches accumulate without traffic."""

    def _allocate(self, dtype: torch.dtype) -> None:
        self.buffer = self.transport.allocate_transient(self.plan.numel, dtype)
        self.shard = self.buffer[self.shard_range.start : self.shard_range.stop]
        self.views = [slot.whole_in(self.buffer) for slot in self.param_views]
        self.lent = GradViews(self.views, self.params)
        self._may_be_kept = False

    def _part_with_kept_views(self) -> None:
        if self._may_be_kept:
            self._may_be_kept = False
            if not self.lent.part_with_kept():
                self._move_to_a_new_buffer()

    def _move_to_a_new_buffer(self) -> None:
        old, lent = self.buffer, list(filter(self.lent.is_in, range(len(self.param_views))))
        self._allocate(old.dtype)
        self.buffer.copy_(old)
        for position in lent:
            self.lent.put_in(position)

    @override
    def take(self, param_views: Sequence[ParamView]) -> None:
        for slot in self._copy_in(param_views):
            self.lent.put_in(slot.position)

    def _pack(self) -> None:
        own = list(map(gradient_of, self.params))
        self.contributed = [gradient is not None for gradient in own]
        if all(self.contributed) and not any(map(is_, own, self.lent.tensors)):  # many small tensors
            copy_gradients(self.views, own)
        else:
            self._copy_in(self.param_views)
            for view in compress(self.views, map(not_, self.contributed)):
                view.zero_()
        for param in self.params:
            param.grad = None

    def _copy_in(self, param_views: Sequence[ParamView]) -> list[ParamView]:
        moved = [
            slot for slot in param_views if slot.param.grad is not None and not self.lent.is_in(slot.position)
        ]
        copy_gradients([self.views[slot.position] for slot in moved], [slot.param.grad for slot in moved])
        return moved


class ReplicatedGradients(Resident):
    """Stage 0."""

    def __init__(
        self, plan: BucketPlan, param_views: list[ParamView], transport: Transport, dtype: torch.dtype
    ) -> None:
        super().__init__(plan, param_views, transport)
        self._allocate(dtype)

    @override
    def has(self, slot: ParamView) -> bool:
        return self.lent.is_in(slot.position)

    @override
    def which_are_kept(self) -> list[bool]:
        return self.lent.which_are_in()

    @override
    def adopt_averages(self, param_views: Sequence[ParamView]) -> None:
        super().adopt_averages(param_views)
        with self.transport.compute_streams.joined():
            self.take(param_views)
        self._may_be_kept = True

    @override
    def needs_reduction(self) -> bool:
        return self.dirty or (not self.lent.are_all_in() and super().needs_reduction())

    @override
    def open(self) -> None:
        self.note_treatment()
        self._part_with_kept_views()  # the rest stays: averaging an average again changes nothing

    @override
    def launch(self) -> Pending:
        self._pack()
        return self.link.all_reduce(self.buffer, self.contributed)

    @override
    def show(self, slot: ParamView) -> None:
        if (late := slot.param.grad) is not None:
            self.views[slot.position].add_(late)
        self.lent.put_in(slot.position)
        self._may_be_kept = True

    @override
    def close(self, present: Sequence[int]) -> None:
        if not all(present) or any(param.grad is not None for param in self.params):
            super().close(present)
            return
        self._shows_results = True
        self.link.settle(present)
        self.lent.put_all_in()
        self._may_be_kept = True


def copy_gradients(targets: list[Tensor], sources: Sequence[Any]) -> None:
    if targets:
        torch._foreach_copy_(
            targets, [source.to_dense() if source.is_sparse else source for source in sources]
        )


gradient_of = attrgetter("grad")


class GradViews:
    """Each has a storage object of its own on the bucket's memory, which all views made from it share."""

    def __init__(self, views: Sequence[Tensor], params: Sequence[Tensor]) -> None:
        self._views, self._params = views, params
        self._addresses = [view.data_ptr() for view in views]
        self._is_meta = any(view.is_meta for view in views)
        self._can_part = not self._is_meta and hasattr(torch.UntypedStorage, "_swap_data_ptr_")
        self.tensors = list(map(self._lend, views))
        self._storages = [tensor.untyped_storage() for tensor in self.tensors]
        self._storage_addresses = [storage._cdata for storage in self._storages]
        self._own_references = list(self._references())

    def is_in(self, position: int) -> bool:
        tensor = self.tensors[position]
        return self._params[position].grad is tensor and tensor.data_ptr() == self._addresses[position]

    def which_are_in(self) -> list[bool]:
        return list(map(is_, map(gradient_of, self._params), self.tensors))

    def are_all_in(self) -> bool:
        return all(self.which_are_in()) and not any(self._rebound())

    def put_in(self, position: int) -> None:
        if self.tensors[position].data_ptr() != self._addresses[position]:
            self._renew(position)
        self._params[position].grad = self.tensors[position]

    def put_all_in(self) -> None:
        for position in list(compress(count(), self._rebound())):
            self._renew(position)
        for param, tensor in zip(self._params, self.tensors, strict=True):
            param.grad = tensor

    def part_with_kept(self) -> bool:
        """Leave a copy to whoever still holds a tensor or a view of it, since the bucket is reused.

        Returns False if that needs torch 2.13, so that they must be left the whole bucket.
        """
        if self._is_meta:
            return True
        for position in list(compress(count(), map(gt, self._references(), self._own_references))):
            if not self.is_in(position):
                if not self._can_part:
                    return False
                storage = self._storages[position]
                storage._swap_data_ptr_(storage.clone())  # type: ignore[attr-defined]
                self._renew(position)
        return True

    def _rebound(self) -> Iterable[bool]:
        """For each tensor, whether user code has assigned its `.data`."""
        return map(ne, map(Tensor.data_ptr, self.tensors), self._addresses)

    def _renew(self, position: int) -> None:
        self.tensors[position] = self._lend(self._views[position])
        self._storages[position] = self.tensors[position].untyped_storage()
        self._storage_addresses[position] = self._storages[position]._cdata
        self._own_references[position] = sys.getrefcount(self.tensors[position]) + _use_count(
            self._storage_addresses[position]
        )

    def _lend(self, view: Tensor) -> Tensor:
        return with_own_storage(view) if self._can_part else view.detach()

    def _references(self) -> Iterable[int]:
        return map(add, map(sys.getrefcount, self.tensors), map(_use_count, self._storage_addresses))


_use_count = torch._C._storage_Use_Count
