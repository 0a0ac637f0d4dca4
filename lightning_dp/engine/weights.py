"""A bucket's weights: the shard that this rank steps, and the flat buffer that its parameters view."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from operator import gt

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dp.comm.streams import numel_at_once
from lightning_dp.comm.transport import Transport
from lightning_dp.engine.interop.guard import ValueProvider, guard, unguard
from lightning_dp.engine.interop.param_data import moving_data, note_assignment, placeholders_for
from lightning_dp.engine.layout import BucketPlan, ParamView

_COMPARE_NUMEL = 2**19  # bounds the temporaries of `follow_writes`


def needs_master(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16)


def follow_writes(master: Tensor, shard: Tensor) -> None:
    """Where a weight is no longer its rounded master, user code has written it, and the master follows."""
    size = numel_at_once(master.device, _COMPARE_NUMEL, shard.itemsize)
    for precise, weight in zip(master.split(size), shard.split(size), strict=True):
        torch.where(precise.to(weight.dtype) == weight, precise, weight, out=precise)


def references_to(buffer: Tensor) -> int:
    return torch._C._storage_Use_Count(buffer.untyped_storage()._cdata)


def with_own_storage(view: Tensor) -> Tensor:
    """The same memory under a storage of just its size, so that saving it does not save the whole bucket."""
    if view.is_meta:
        return view
    start = int(view.storage_offset()) * view.itemsize
    storage = view.untyped_storage()[start : start + view.nbytes]
    with torch.inference_mode(False):
        return view.new_empty(0).set_(storage, 0, view.shape, view.stride())


def changed_error(slot: ParamView) -> RuntimeError:
    return RuntimeError(
        f"Parameter '{slot.name}' changed its shape, dtype or device during training. "
        "Cast, move or resize the model before `fit`."
    )


def fits(values: Tensor, view: Tensor) -> bool:
    return (values.shape, values.dtype, values.device) == (view.shape, view.dtype, view.device)


def adopt(slot: ParamView, view: Tensor) -> bool:
    """Move a parameter's values into `view`, if they fit."""
    values = slot.param.data
    if not fits(values, view):
        return False
    slot.param.data = view.copy_(values)
    return True


class Weights(ABC):
    shard: Tensor
    master: Tensor | None = None
    """What the optimizer steps in place of a 16-bit `shard`."""

    @abstractmethod
    def is_aliased(self) -> bool:
        """Whether user code keeps a view, say from `state_dict()`. No guard would see it being used."""

    @abstractmethod
    def update_shard(self) -> None:
        """Take over what user code has done to the parameters."""

    @abstractmethod
    def unguarded(self) -> AbstractContextManager[object]:
        """A context in which the step may point the parameters elsewhere."""


class ResidentWeights(Weights):
    """Below stage 3, where every rank keeps the whole bucket."""

    def __init__(self, plan: BucketPlan, param_views: list[ParamView], transport: Transport) -> None:
        self.complaint = (
            f"The weights near '{param_views[0].name}' were changed on some ranks only, or in different "
            "ways, and "
            "each rank steps a part of them. Change weights alike on all ranks, or on one inside `with "
            "trainer.strategy.full_parameters():`, entered on all ranks."
        )
        self._slots = param_views
        self.full = transport.allocate(plan.numel, plan.bucket_key.dtype)
        shard_range = plan.shard_range(transport.rank)
        self.shard = self.full[shard_range.start : shard_range.stop]
        self._views = [with_own_storage(slot.whole_in(self.full)) for slot in param_views]
        for slot, view in zip(param_views, self._views, strict=True):
            if not adopt(slot, view):
                raise changed_error(slot)
        self._storages = [view.untyped_storage() for view in self._views]
        self._addresses = [storage._cdata for storage in self._storages]
        self._own_references = list(map(torch._C._storage_Use_Count, self._addresses))

    @override
    def is_aliased(self) -> bool:
        return any(map(gt, map(torch._C._storage_Use_Count, self._addresses), self._own_references))

    @override
    def update_shard(self) -> None:
        pairs = zip(self._slots, self._views, strict=True)
        rebound = [(slot, view) for slot, view in pairs if slot.param.data_ptr() != view.data_ptr()]
        for slot, _ in rebound:
            note_assignment(slot.param, slot.name, slot.param.data)
            slot.param.data = slot.param.data.clone()  # it may be another parameter's memory
        for slot, view in rebound:
            if not adopt(slot, view):
                raise changed_error(slot)

    @override
    @contextmanager
    def unguarded(self) -> Iterator[None]:
        yield  # a step begins with all gathers finished

    def hide(self, provider: ValueProvider) -> None:
        with moving_data():
            for slot, placeholder in zip(self._slots, self._placeholders, strict=True):
                slot.param.data = placeholder
                guard(slot.param, provider)

    def show(self) -> None:
        with moving_data():
            for slot, view in zip(self._slots, self._views, strict=True):
                unguard(slot.param)
                slot.param.data = view

    def disband(self) -> None:
        """Give each parameter its own memory again."""
        for slot in self._slots:
            slot.param.data = slot.param.data.clone()

    @cached_property
    def _placeholders(self) -> list[Tensor]:
        return placeholders_for(self._slots, self.full.dtype, self.full.device)
