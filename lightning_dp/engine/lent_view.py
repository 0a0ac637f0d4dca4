"""A view of a gradient bucket that user code gets as `.grad`, and may rebind or keep."""

import sys

import torch
from torch import Tensor

from lightning_dp.engine.weights import references_to


class LentView:
    """It has a storage object of its own on the bucket's memory, which all views made from it share."""

    def __init__(self, view: Tensor) -> None:
        self._view = view
        self._address = view.data_ptr()
        self._can_part = not view.is_meta and hasattr(torch.UntypedStorage, "_swap_data_ptr_")
        self._renew()

    def is_in(self, param: Tensor) -> bool:
        return param.grad is self.tensor and self.tensor.data_ptr() == self._address

    def put_in(self, param: Tensor) -> None:
        if self.tensor.data_ptr() != self._address:  # user code has assigned its `.data`
            self._renew()
        param.grad = self.tensor

    def part_if_kept(self) -> None:
        """Leave a copy to whoever still holds the tensor or a view of it, since the bucket is reused."""
        if not self._view.is_meta and self._references() > self._own_references:
            if self.tensor.data_ptr() == self._address and self._can_part:
                storage = self.tensor.untyped_storage()
                storage._swap_data_ptr_(storage.clone())  # type: ignore[attr-defined]
            elif self.tensor.data_ptr() == self._address:  # before torch 2.13 its views cannot follow
                self.tensor.data = self.tensor.clone()
            self._renew()

    def _renew(self) -> None:
        view = self._view
        if self._can_part:
            start = int(view.storage_offset()) * view.itemsize
            storage = view.untyped_storage()[start : start + view.nbytes]
            with torch.inference_mode(False):
                self.tensor = view.new_empty(0).set_(storage, 0, view.shape, view.stride())
        else:
            self.tensor = view.detach()
        self._own_references = self._references()

    def _references(self) -> int:
        return sys.getrefcount(self.tensor) + references_to(self.tensor)
