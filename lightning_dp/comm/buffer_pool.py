"""A pool of communication buffers, so that a steady step allocates none."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, UntypedStorage

Allocate = Callable[[int, torch.dtype], Tensor]


class BufferPool:
    """Reuses host memory, whose page faults cost more than the copy into it. GPUs have their own cache."""

    def __init__(self) -> None:
        self._storages: list[UntypedStorage] = []

    def take(
        self, size: Sequence[int], dtype: torch.dtype, device: torch.device, allocate: Allocate
    ) -> Tensor:
        if device.type != "cpu":
            return torch.empty(*size, dtype=dtype, device=device)
        numel = math.prod(size)
        nbytes = numel * dtype.itemsize
        # `fully_shard` never hands a buffer back, so one is idle when no tensor refers to it.
        idle = [storage for storage in self._storages if torch._C._storage_Use_Count(storage._cdata) == 1]
        storage = min((s for s in idle if s.nbytes() >= nbytes), key=UntypedStorage.nbytes, default=None)
        if storage is None:
            if idle:  # replacing one bounds the pool by the number of buffers in use at once
                self._storages.remove(idle[0])
            storage = allocate(nbytes, torch.uint8).untyped_storage()
            self._storages.append(storage)
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, (numel,), (1,)).view(*size)

    def clear(self) -> None:
        self._storages.clear()
