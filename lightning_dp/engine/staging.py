"""The full-size buffers through which gradients pass from stage 2 on, and at stage 3 the weights too.

Note [Two buffers]
At stage 2, one buffer fills while the other is being reduced. Stage 3 needs no more. When a unit's gradients
are complete, backward is done with its weights, so their buffer takes the gradients. The next prefetch then
uses that buffer too. It need not wait, since a transport runs its collectives in order.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_dp.comm.buffer_pool import BufferPool
from lightning_dp.comm.transport import Pending, Transport

STAGING_BUFFERS = 2
_Views = TypeVar("_Views")


class _Reduction(NamedTuple):
    buffer: Tensor
    pending: Pending
    is_on_transport: bool  # Whether nothing but the transport's collectives still uses the buffer.


class StagingBuffers:
    """Lends byte buffers, and takes them back while their reductions still run. See Note [Two buffers]."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._pool = BufferPool(max_idle=0)
        self._reductions: list[_Reduction] = []
        self._largest_kept = 0.0

    @property
    def idle(self) -> list[Tensor]:
        return self._pool.idle

    def keep_idle(self, count: int) -> None:
        self._pool.max_idle = max(self._pool.max_idle, count)

    def expect(self, sizes: Iterable[int], kept_bytes: int = 0) -> None:
        """Keep buffers of the usual size, or up to `kept_bytes`. Far larger ones are freed after each use."""
        self._pool.expect(sizes)
        self._pool.max_bytes = self._largest_kept = max(self._largest_kept, self._pool.max_bytes, kept_bytes)

    def for_gradients(self, nbytes: int) -> Tensor:
        """Return a buffer that the caller may fill at once."""
        self.wait(leaving=STAGING_BUFFERS - 1)
        return self._acquire(nbytes)

    def for_gather(self, nbytes: int) -> tuple[Tensor, Pending | None]:
        """Return a buffer for a collective, and any earlier one that must be waited for along with it."""
        if not any(len(buffer) >= nbytes for buffer in self.idle):
            for position, (buffer, pending, is_on_transport) in enumerate(self._reductions):
                if is_on_transport and nbytes <= len(buffer) <= self._pool.max_bytes:
                    del self._reductions[position]
                    return buffer, pending
        return self._acquire(nbytes), None

    def release(self, buffer: Tensor) -> None:
        self._pool.release(buffer)

    def release_after(self, buffer: Tensor, reduction: Pending, is_on_transport: bool) -> None:
        self._reductions.append(_Reduction(buffer, reduction, is_on_transport))

    def wait(self, leaving: int = 0) -> None:
        """Finish the oldest reductions, and so free their buffers."""
        while len(self._reductions) > leaving:
            self._reductions[0].pending.wait()
            self.release(self._reductions.pop(0).buffer)

    def clear(self) -> None:
        self._pool.clear()
        self._reductions.clear()

    def _acquire(self, nbytes: int) -> Tensor:
        is_kept = nbytes <= self._pool.max_bytes  # Shared memory is slow to make, and so must last.
        transport = self._transport
        return self._pool.acquire(nbytes, transport.allocate_transient if is_kept else transport.allocate)


class ViewCache(Generic[_Views]):
    """Keeps one bucket's views of each buffer that it is lent, for as long as that buffer exists."""

    def __init__(self) -> None:
        self._by_buffer: dict[int, tuple[weakref.ref[Tensor], _Views]] = {}

    def get(self, buffer: Tensor, make: Callable[[Tensor], _Views]) -> _Views:
        if (key := id(buffer)) not in self._by_buffer:
            with torch.inference_mode(False):
                views = make(buffer.detach())  # Views of `buffer` itself would keep it alive.
            self._by_buffer[key] = weakref.ref(buffer, partial(self._by_buffer.pop, key)), views
        return self._by_buffer[key][1]

    def clear(self) -> None:
        self._by_buffer.clear()
