"""When glibc's allocator hands freed memory back to the system. With another C library nothing is done."""

import ctypes
import os
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MALLOC_VARIABLES = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")
_WORTH_RETURNING_BYTES = 2**20


def keep_freed_memory() -> None:
    """Spare CPU ranks the page faults of activations and gradients that are reallocated in each step.

    It has glibc keep up to 256 MiB of freed memory, where glibc would hand back anything over 64 MiB at best.
    """
    if (libc := _glibc()) is not None and os.environ.keys().isdisjoint(_MALLOC_VARIABLES):
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # glibc would raise it this far by itself.
        libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)


def return_freed_memory(nbytes: int) -> None:
    """Call it when set-up has moved `nbytes` of weights, whose old memory would stay between the shards."""
    if nbytes >= _WORTH_RETURNING_BYTES and (libc := _glibc()) is not None:
        libc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
