"""A bucket's weights: the shard that this rank steps, and the flat buffer that its parameters view."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from itertools import repeat
from operator import gt

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dp.comm.streams import numel_at_once
from lightning_dp.comm.transport import Transport
from lightning_dp.engine.interop.guard import ValueProvider, guard, unguard
from lightning_dp.engine.interop.param_data import moving_data, note_assignment, placeholders_for
from lightning_dp.engine.layout import BucketPlan, ParamView

_COMPARE_NUMEL = 2**19  # This bounds the temporaries of `follow_writes`.


def needs_master(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16)


def follow_writes(master: Tensor, shard: Tensor) -> None:
    """Copy user code's writes into the master. A weight was written if it is not its rounded master."""
    size = numel_at_once(master.device, _COMPARE_NUMEL, shard.itemsize)
    for precise, weight in zip(master.split(size), shard.split(size), strict=True):
        torch.where(precise.to(weight.dtype) == weight, precise, weight, out=precise)


def set_all(params: Iterable[Tensor], name: str, values: Iterable[object]) -> None:
    """Assign an attribute of each parameter. A step does that often, so the loop is not in Python."""
    deque(map(setattr, params, repeat(name), values), maxlen=0)


def references_to(buffer: Tensor) -> int:
    return torch._C._storage_Use_Count(buffer.untyped_storage()._cdata)


def with_own_storage(buffer_view: Tensor) -> Tensor:
    """Return the same memory under a storage of just its size, so that saving it skips the bucket."""
    if buffer_view.is_meta:
        return buffer_view
    start = int(buffer_view.storage_offset()) * buffer_view.itemsize
    storage = buffer_view.untyped_storage()[start : start + buffer_view.nbytes]
    with torch.inference_mode(False):
        return buffer_view.new_empty(0).set_(storage, 0, buffer_view.shape, buffer_view.stride())


def changed_error(view: ParamView) -> RuntimeError:
    return RuntimeError(
        f"Parameter '{view.name}' changed its shape, dtype or device during training. "
        "Cast, move or resize the model before `fit`."
    )


def fits(values: Tensor, buffer_view: Tensor) -> bool:
    return (values.shape, values.dtype, values.device) == (
        buffer_view.shape,
        buffer_view.dtype,
        buffer_view.device,
    )


def adopt(view: ParamView, buffer_view: Tensor) -> bool:
    """Copy a parameter's values into `buffer_view` and point it there. Return False if they do not fit."""
    values = view.param.data
    if not fits(values, buffer_view):
        return False
    view.param.data = buffer_view.copy_(values)
    return True


class Weights(ABC):
    """The weights of one bucket, as the optimizer step needs them at any stage."""

    shard: Tensor
    master: Tensor | None = None  # The fp32 copy that the optimizer steps in place of a 16-bit `shard`.

    @abstractmethod
    def is_aliased(self) -> bool:
        """Whether user code keeps a view, say from `state_dict()`. No guard would see it being used."""

    @abstractmethod
    def update_shard(self) -> None:
        """Bring `shard` up to date with what user code has done to the parameters."""

    @abstractmethod
    def unguarded(self) -> AbstractContextManager[object]:
        """Return a context in which the step may point the parameters at other memory."""


class ResidentWeights(Weights):
    """Weights of which every rank keeps the full bucket. The parameters and `shard` are views of it."""

    def __init__(self, plan: BucketPlan, param_views: list[ParamView], transport: Transport) -> None:
        self.error_message = (
            f"The weights near '{param_views[0].name}' were changed on some ranks only, or in different "
            "ways, and each rank steps a part of them. Change weights alike on all ranks, or on one inside "
            "`with trainer.strategy.full_parameters():`, entered on all ranks."
        )
        self._param_views = param_views
        self._params = [view.param for view in param_views]
        self.full = transport.allocate(plan.numel, plan.bucket_key.dtype)
        shard_range = plan.shard_range(transport.rank)
        self.shard = self.full[shard_range.start : shard_range.stop]
        # Each view has its own storage object, whose use count shows whether user code has kept an alias.
        self._buffer_views = [with_own_storage(view.whole_in(self.full)) for view in param_views]
        for view, buffer_view in zip(param_views, self._buffer_views, strict=True):
            if not adopt(view, buffer_view):
                raise changed_error(view)
        self._pointers = list(map(Tensor.data_ptr, self._buffer_views))
        self._storages = [buffer_view.untyped_storage() for buffer_view in self._buffer_views]
        self._addresses = [storage._cdata for storage in self._storages]
        self._own_references = list(map(torch._C._storage_Use_Count, self._addresses))

    @override
    def is_aliased(self) -> bool:
        return any(map(gt, map(torch._C._storage_Use_Count, self._addresses), self._own_references))

    @override
    def update_shard(self) -> None:
        if list(map(Tensor.data_ptr, self._params)) == self._pointers:
            return
        pairs = zip(self._param_views, self._buffer_views, strict=True)
        rebound = [
            (view, buffer_view)
            for view, buffer_view in pairs
            if view.param.data_ptr() != buffer_view.data_ptr()
        ]
        for view, _ in rebound:
            note_assignment(view.param, view.name, view.param.data)
            view.param.data = view.param.data.clone()  # It may be another parameter's memory.
        for view, buffer_view in rebound:
            if not adopt(view, buffer_view):
                raise changed_error(view)

    @override
    @contextmanager
    def unguarded(self) -> Iterator[None]:
        yield  # A step begins with all gathers finished, so there are no guards.

    def install_guards(self, provider: ValueProvider) -> None:
        with moving_data():
            set_all(self._params, "data", self._placeholders)
        for param in self._params:
            guard(param, provider)

    def remove_guards(self) -> None:
        for param in self._params:
            unguard(param)
        with moving_data():
            set_all(self._params, "data", self._buffer_views)

    def unflatten(self) -> None:
        """Give each parameter its own memory again."""
        for view in self._param_views:
            view.param.data = view.param.data.clone()

    @cached_property
    def _placeholders(self) -> list[Tensor]:
        return placeholders_for(self._param_views, self.full.dtype, self.full.device)
