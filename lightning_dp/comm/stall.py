"""Notice that a collective hangs on the device, before NCCL's watchdog ends the process without a cause."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from lightning_dp.comm.lanes import is_accelerator


class Stall:
    """Make it on the thread that trains, and `look` from another.

    It asks the device only once the rank has long launched nothing: a query from another thread would
    break the capture of a CUDA graph.
    """

    def __init__(self, device: torch.device, timeout: timedelta, progress: Callable[[], object]) -> None:
        is_watched = is_accelerator(device)
        self._stream = torch.get_device_module(device).current_stream(device) if is_watched else None
        self._seconds = timeout.total_seconds()
        self._progress = progress
        self._seen: object = None
        self._probe: tuple[Any, float] | None = None

    def look(self) -> None:
        if self._stream is None:
            return
        if (progress := self._progress()) != self._seen:
            self._seen, self._probe = progress, None
        elif self._probe is None:
            self._probe = self._stream.record_event(), time.monotonic()

    def has_lasted(self, share_of_timeout: float) -> bool:
        if self._probe is None or time.monotonic() - self._probe[1] < share_of_timeout * self._seconds:
            return False
        if self._probe[0].query():  # so nothing can hang until there is another launch
            self._probe = self._probe[0], float("inf")
            return False
        return True
