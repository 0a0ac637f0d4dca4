"""A bucket's weights: one flat buffer that its parameters view, and the copy that the optimizer steps."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_dp.comm.transport import Transport
from lightning_dp.engine.guard import guard, unguard
from lightning_dp.engine.layout import BucketPlan
from lightning_dp.engine.slots import Slot

_COMPARE_NUMEL = 2**19  # bounds the temporaries of `prepare_step`


def needs_master(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16)


class Weights:
    def __init__(self, plan: BucketPlan, slots: list[Slot], transport: Transport) -> None:
        self._slots = slots
        self.full = transport.allocate(plan.numel, plan.family.dtype)
        span = plan.span(transport.rank)
        self.shard = self.full[span.start : span.stop]
        self._views = [slot.whole_in(self.full) for slot in slots]
        for slot, view in zip(slots, self._views, strict=True):
            _adopt(slot, view)
        self.master = self.shard.float() if needs_master(plan.family.dtype) else None
        stepped = self.shard if self.master is None else self.master
        self.pieces = {slot: slot.piece_in(stepped) for slot in slots if slot.piece}
        """What the optimizer updates."""
        poison = self.full.new_full((), torch.nan)
        self._poison = [poison.expand(slot.geometry.shape) for slot in slots]
        self._own_references = self._references()

    def is_aliased(self) -> bool:
        """Whether user code keeps a view, say from `state_dict()`. No guard would see it being read."""
        return self._references() > self._own_references

    def prepare_step(self) -> None:
        """Take over what user code has done to the parameters since the last step."""
        for slot, view in zip(self._slots, self._views, strict=True):
            if slot.param.data_ptr() != view.data_ptr():
                _adopt(slot, view)
        if self.master is not None:
            for master, weight in zip(
                self.master.split(_COMPARE_NUMEL), self.shard.split(_COMPARE_NUMEL), strict=True
            ):
                torch.where(master.to(weight.dtype) == weight, master, weight, out=master)

    def finish_step(self) -> None:
        if self.master is not None:
            self.shard.copy_(self.master)

    def hide(self, on_use: Callable[[], None]) -> None:
        """Guard the parameters. The rare reader that evades the guard finds NaN, not a stale value."""
        for slot, poison in zip(self._slots, self._poison, strict=True):
            slot.param.data = poison
            guard(slot.param, on_use)

    def show(self) -> None:
        for slot, view in zip(self._slots, self._views, strict=True):
            unguard(slot.param)
            slot.param.data = view

    def disband(self) -> None:
        """Give each parameter its own memory again, on the CPU, where Lightning leaves a model."""
        for slot in self._slots:
            slot.param.data = slot.param.data.to("cpu", copy=True)

    def _references(self) -> int:
        return torch._C._storage_Use_Count(self.full.untyped_storage()._cdata)


def _adopt(slot: Slot, view: Tensor) -> None:
    values = slot.param.data
    if (values.shape, values.dtype) != (view.shape, view.dtype):
        raise RuntimeError(
            f"Parameter '{slot.name}' changed from {view.dtype} {list(view.shape)} to {values.dtype} "
            f"{list(values.shape)} during training. Cast or resize the model before `fit`."
        )
    view.copy_(values)
    slot.param.data = view
