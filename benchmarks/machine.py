"""The hardware and versions that a result belongs to."""

import os
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch


def describe(device: str = "cpu") -> dict[str, str]:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    description = {
        "cpu": model[1] if model else platform.machine(),
        "cores": str(len(os.sched_getaffinity(0))),
        "memory": f"{os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') / 2**30:.0f} GiB",
        "linux": platform.release(),
        "python": platform.python_version(),
    }
    if device == "cuda":
        description["gpus"] = f"{torch.cuda.device_count()} of {torch.cuda.get_device_name()}"
    for package in ("torch", "lightning", "deepspeed", "lightning-dp"):
        with suppress(metadata.PackageNotFoundError):
            description[package] = metadata.version(package)
    return description
