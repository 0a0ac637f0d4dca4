"""Copies between an accelerator and its host, which hold up neither the host nor the stream that computes."""

from collections import deque
from functools import cached_property

import torch
from torch import Tensor

from lightning_dp.comm.lanes import Job, StreamLane, ThreadLane, host_buffer, mark
from lightning_dp.engine.swap import is_swapped, transfer, trim

# The host runs ahead of the device, so without a limit all that is on disk would end up in pinned memory.
_MOST_BYTES_PASSING = 2**28


class Copier:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._passing: deque[tuple[int, Job]] = deque()
        """The pinned buffers through which swapped tensors pass: their sizes, and waits for their end."""
        self._bytes_passing = 0

    @cached_property
    def lane(self) -> StreamLane:
        return StreamLane(self._device)

    def upload(self, target: Tensor, source: Tensor) -> None:
        """Queue a copy of a flat tensor on the current stream."""
        if not is_swapped(source):
            target.copy_(source, non_blocking=True)
            return
        pinned = self._pinned_like(source)
        transfer(pinned, source)
        target.copy_(pinned, non_blocking=True)
        self._passing.append((pinned.nbytes, mark(self._device)))

    def download_to_disk(self, target: Tensor, source: Tensor, add: bool, first: Job) -> tuple[Job, Job]:
        """Copy or add, after `first`. Returns a stream's wait until `source` is free, and the host's wait."""
        holder = [self._pinned_like(source)]  # emptied by the write, since the waits keep both jobs

        def download() -> None:
            first()
            holder[0].copy_(source, non_blocking=True)

        downloaded = self.lane.submit(download)

        def write() -> None:
            downloaded.finish()
            if add:
                target.add_(holder.pop())
                trim()
            else:
                transfer(target, holder.pop())

        written = self._thread.submit(write)
        self._passing.append((source.nbytes, written))
        return downloaded, written

    def _pinned_like(self, flat: Tensor) -> Tensor:
        while self._passing and self._bytes_passing + flat.nbytes > _MOST_BYTES_PASSING:
            nbytes, wait = self._passing.popleft()
            wait()
            self._bytes_passing -= nbytes
        self._bytes_passing += flat.nbytes
        return host_buffer(len(flat), flat.dtype, self._device)

    @cached_property
    def _thread(self) -> ThreadLane:
        return ThreadLane()
