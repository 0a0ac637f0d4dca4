"""Count the bytes of the meta tensors that are alive, as a device's allocator would."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveMemory(TorchDispatchMode):
    """It sees every storage that an operator reads or returns. Kernels' own workspaces are not counted."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._sizes: dict[int, int] = {}

    @contextmanager
    def counting(self) -> Iterator[None]:
        resize = UntypedStorage.resize_

        def resize_and_count(
            storage: UntypedStorage, nbytes: int
        ) -> None:  # FSDP2 frees weights in this way.
            resize(storage, nbytes)
            self.count(storage)

        with self, patch.object(UntypedStorage, "resize_", resize_and_count):
            yield

    def count(self, storage: UntypedStorage) -> None:
        if storage.device.type != "meta":
            return
        if (key := id(storage)) not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self.now += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self.now)

    def _forget(self, key: int) -> None:
        self.now -= self._sizes.pop(key)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return op(*args, **kwargs or {})  # DTensor is working out a shape.
        if not {Tensor, torch.nn.Parameter}.issuperset(types):
            return NotImplemented  # A subclass comes back with plain tensors.
        result = op(*args, **kwargs or {})
        for leaf in tree_leaves((args, result)):
            if type(leaf) in (Tensor, torch.nn.Parameter):
                self.count(leaf.untyped_storage())
        return result
