"""The views of a gradient bucket that user code gets as `.grad`, and may rebind or keep.

These checks run for every parameter in every step, so they loop in `map` and not in Python.
"""

import sys
from collections.abc import Iterable, Sequence
from itertools import compress, count
from operator import add, attrgetter, gt, is_, ne

import torch
from torch import Tensor

from lightning_dp.engine.weights import with_own_storage

gradient_of = attrgetter("grad")


class LentViews:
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
