"""A pool of communication buffers, which lets a steady step run without allocating any."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

Allocate = Callable[[int, torch.dtype], Tensor]
_ALWAYS_KEPT_BYTES = 2**25


class BufferPool:
    """A best-fit pool of byte buffers. ZeRO-3 pairs `acquire` with `release`, and FSDP2 calls `take`."""

    def __init__(self, max_idle: float = math.inf) -> None:
        self.max_idle = max_idle
        self.max_bytes = math.inf
        self.idle: list[Tensor] = []
        self._taken: dict[Tensor, int] = {}  # each buffer of `take`, with its use count when it is idle

    def expect(self, sizes: Iterable[int]) -> None:
        """Do not keep buffers that are far larger than the usual unit, such as a vocabulary's embedding."""
        counts = Counter(sizes)
        usual = max(counts, key=lambda size: (counts[size] > 1, counts[size] * size), default=0)
        self.max_bytes = max(_ALWAYS_KEPT_BYTES, 2 * usual)

    def acquire(self, nbytes: int, allocate: Allocate) -> Tensor:
        """Return the smallest idle buffer of at least `nbytes`, or else a new one."""
        if nbytes > self.max_bytes:
            return allocate(nbytes, torch.uint8)
        self.idle.sort(key=len)
        for position, buffer in enumerate(self.idle):
            if len(buffer) >= nbytes:
                return self.idle.pop(position)
        del self.idle[-1:]  # Replacing one bounds the pool by the number of buffers in use at once.
        return allocate(nbytes, torch.uint8)

    def release(self, buffer: Tensor) -> None:
        if len(self.idle) < self.max_idle and len(buffer) <= self.max_bytes:
            self.idle.append(buffer)

    def take(
        self, size: Sequence[int], dtype: torch.dtype, device: torch.device, allocate: Allocate
    ) -> Tensor:
        """Return a tensor whose buffer is released once no tensor uses it. `fully_shard` never releases."""
        if device.type != "cpu":  # GPUs cache memory. On the host, page faults cost more than the copy.
            return torch.empty(*size, dtype=dtype, device=device)
        for unused in [buffer for buffer, count in self._taken.items() if _use_count(buffer) <= count]:
            del self._taken[unused]
            self.release(unused)
        numel = math.prod(size)
        buffer = self.acquire(numel * dtype.itemsize, allocate)
        if len(buffer) <= self.max_bytes:
            self._taken[buffer] = _use_count(buffer)
        storage = buffer.untyped_storage()
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, (numel,), (1,)).view(*size)

    def clear(self) -> None:
        self.idle.clear()
        self._taken.clear()


def _use_count(buffer: Tensor) -> int:
    return torch._C._storage_Use_Count(buffer.untyped_storage()._cdata)
