"""Spare CPU ranks the page faults of activations and gradients that are freed and made again each step."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_USERS_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")


def keep_freed_memory() -> None:
    """Have glibc keep up to 256 MiB, where it would hand back anything over 64 MiB at best."""
    if platform.libc_ver()[0] == "glibc" and os.environ.keys().isdisjoint(_USERS_SETTINGS):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # as far as glibc would raise it by itself
        libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
