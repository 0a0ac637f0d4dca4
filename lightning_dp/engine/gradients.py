"""A bucket's gradients, from backward to the step.

Note [What `.grad` holds]

After a reduction, `.grad` is the bucket's own *result* object for that parameter: a view of the bucket
when gradients are replicated, a `ShardedGrad` when they are not. Any other tensor there is this rank's
own contribution, still to be averaged. So `zero_grad`, and code that assigns `.grad`, need no hook.
While a bucket is in flight `.grad` is None, so that a late gradient cannot land in it.
A result that user code has taken out of `.grad` and kept gets memory of its own before the next backward.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import compress
from operator import is_, not_
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dp.comm.transport import Pending, Transport
from lightning_dp.engine.layout import BucketPlan
from lightning_dp.engine.lent_views import LentViews, gradient_of
from lightning_dp.engine.links import Link
from lightning_dp.engine.slots import Slot


class Gradients(ABC):
    shard: Tensor
    """After a reduction, the averaged gradients of this rank's span."""
    results: Sequence[Tensor]

    def __init__(self, plan: BucketPlan, slots: list[Slot], transport: Transport) -> None:
        self.plan = plan
        self.slots = slots
        self.params = [slot.param for slot in slots]
        self.transport = transport
        self.link = Link(transport)
        self.span = plan.span(transport.rank)
        self.dirty = False
        """Whether a gradient has arrived since the last launch."""
        self.contributed = [False] * len(slots)
        """For each slot, whether the last launch carried a gradient from this rank."""
        self.treatment = 0
        """A digest of which results user code had dropped or zeroed, which must be the same on all ranks."""
        self._shows_results = False
        self._zeroed: set[int] = set()

    def has(self, slot: Slot) -> bool:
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

    def adopt_averages(self, slots: Sequence[Slot]) -> None:
        """`.grad` of these holds results of an earlier layout, which are not to be reduced again."""
        self._shows_results = True

    def needs_reduction(self) -> bool:
        return self.dirty or any(s.param.grad is not None and not self.has(s) for s in self.slots)

    def fetch_kept(self) -> None:  # noqa: B027
        """Get the values of the results that user code has kept, while the other ranks still have them."""

    @abstractmethod
    def open(self) -> None:
        """Let autograd add to the gradients."""

    @abstractmethod
    def take(self, slots: Sequence[Slot]) -> None:
        """Move what is in `.grad` into the bucket."""

    @abstractmethod
    def launch(self) -> Pending:
        """Start the reduction. A missing gradient counts as zero."""

    def close(self, present: Sequence[int]) -> None:
        """After the reduction, show the results of the parameters that any rank had a gradient for."""
        self._shows_results = True
        self.link.settle(present)
        for slot in compress(self.slots, present):
            self.show(slot)

    @abstractmethod
    def show(self, slot: Slot) -> None:
        """Put the result into `.grad`, along with any late gradient that is there."""


class Resident(Gradients):
    """Keeps a full-size buffer, in which micro-batches accumulate without traffic."""

    def _allocate(self, dtype: torch.dtype) -> None:
        self.buffer = self.transport.allocate_transient(self.plan.numel, dtype)
        self.shard = self.buffer[self.span.start : self.span.stop]
        self.views = [slot.whole_in(self.buffer) for slot in self.slots]
        self.lent = LentViews(self.views, self.params)
        self._may_be_kept = False

    def _part_with_kept_views(self) -> None:
        if self._may_be_kept:
            self._may_be_kept = False
            if not self.lent.part_with_kept():
                self._move_to_a_new_buffer()

    def _move_to_a_new_buffer(self) -> None:
        old, lent = self.buffer, list(filter(self.lent.is_in, range(len(self.slots))))
        self._allocate(old.dtype)
        self.buffer.copy_(old)
        for position in lent:
            self.lent.put_in(position)

    @override
    def take(self, slots: Sequence[Slot]) -> None:
        for slot in self._copy_in(slots):
            self.lent.put_in(slot.position)

    def _pack(self) -> None:
        own = list(map(gradient_of, self.params))
        self.contributed = [gradient is not None for gradient in own]
        if all(self.contributed) and not any(map(is_, own, self.lent.tensors)):  # many small tensors
            copy_gradients(self.views, own)
        else:
            self._copy_in(self.slots)
            for view in compress(self.views, map(not_, self.contributed)):
                view.zero_()
        for param in self.params:
            param.grad = None

    def _copy_in(self, slots: Sequence[Slot]) -> list[Slot]:
        moved = [slot for slot in slots if slot.param.grad is not None and not self.lent.is_in(slot.position)]
        copy_gradients([self.views[slot.position] for slot in moved], [slot.param.grad for slot in moved])
        return moved


class ReplicatedGradients(Resident):
    """Stage 0."""

    def __init__(self, plan: BucketPlan, slots: list[Slot], transport: Transport, dtype: torch.dtype) -> None:
        super().__init__(plan, slots, transport)
        self._allocate(dtype)

    @override
    def has(self, slot: Slot) -> bool:
        return self.lent.is_in(slot.position)

    @override
    def which_are_kept(self) -> list[bool]:
        return self.lent.which_are_in()

    @override
    def adopt_averages(self, slots: Sequence[Slot]) -> None:
        super().adopt_averages(slots)
        with self.transport.compute_streams.joined():
            self.take(slots)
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
    def show(self, slot: Slot) -> None:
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
