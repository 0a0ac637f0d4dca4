"""Whether a full checkpoint fits in this host's memory."""

import re
from contextlib import suppress
from pathlib import Path

from torch import nn

_MOMENTS_BYTES, _MASTER_BYTES = 8, 4  # for each trained element, assuming Adam


def full_state_bytes(module: nn.Module, trainable_only: bool) -> int:
    total = sum(buffer.numel() * buffer.element_size() for buffer in module.buffers())
    for param in module.parameters():
        if nn.parameter.is_lazy(param):
            continue
        size = param.dtype.itemsize
        if param.requires_grad:
            total += param.numel() * (size + _MOMENTS_BYTES + (_MASTER_BYTES if size < 4 else 0))
        elif not trainable_only:
            total += param.numel() * size
    return total


def available_bytes() -> float:
    """Infinite where the system does not say."""
    available = float("inf")
    with suppress(OSError):
        if match := re.search(r"MemAvailable:\s+(\d+) kB", Path("/proc/meminfo").read_text()):
            available = int(match[1]) * 1024
    with suppress(OSError, ValueError):  # a container's limit; "max" if there is none
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        used = re.search(r"^anon (\d+)", Path("/sys/fs/cgroup/memory.stat").read_text(), re.MULTILINE)
        available = min(available, limit - (int(used[1]) if used else 0))
    return available
