"""Whether a full checkpoint fits in this host's memory."""

import re
import warnings
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path

from torch import nn
from torch.nn.parameter import is_lazy

_MOMENTS_BYTES, _MASTER_BYTES = 8, 4  # for each trained element, assuming Adam


def warn_if_too_large(module: nn.Module, trainable_only: bool) -> None:
    needed, free = full_state_bytes(module, trainable_only), available_bytes()
    if needed > free:
        warnings.warn(
            f"A full checkpoint gathers about {needed / 2**30:.1f} GiB on rank 0, whose host has "
            f'{free / 2**30:.1f} GiB free. Use `state_dict_type="sharded"`.',
            stacklevel=1,
        )


def full_state_bytes(module: nn.Module, trainable_only: bool) -> int:
    total = sum(buffer.numel() * buffer.element_size() for buffer in filterfalse(is_lazy, module.buffers()))
    for param in filterfalse(is_lazy, module.parameters()):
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
