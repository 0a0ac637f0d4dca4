"""Peak memory of this process: resident, above its size after imports, or on its GPU."""

import ctypes
import os
from pathlib import Path

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class PeakMemory:
    """Measures from its creation on. It slows allocation down, so a timed process must not have one."""

    def __init__(self) -> None:
        # What MALLOC_MMAP_THRESHOLD_=65536 does in a fresh interpreter: freed tensors go back to the
        # kernel at once, so resident size follows live memory and not the allocator's history.
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # which our strategies then leave alone
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 65536)
        libc.mallopt(_M_TRIM_THRESHOLD, 131072)  # The default, which imports have raised by now.
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # which forgets the peak so far
        self._baseline = _status("VmRSS")

    def read(self) -> int:
        return peak_resident_bytes() - self._baseline


class PeakDeviceMemory:
    def read(self) -> int:
        return torch.cuda.max_memory_allocated()


def peak_resident_bytes() -> int:
    return _status("VmHWM")


def _status(field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024
