"""Put ranks on GPUs, which they share when there are too few."""

import os
from typing import Any

import torch

from benchmarks.settings import Settings


def are_shared(settings: Settings) -> bool:
    return settings.device == "cuda" and settings.ranks > torch.cuda.device_count()


def device_of(rank: int) -> torch.device:
    return torch.device("cuda", rank % torch.cuda.device_count())


def claim(settings: Settings, rank: int) -> dict[str, Any]:
    """Make this process use the rank's GPU. Returns what Lightning would pass to `init_process_group`."""
    if are_shared(settings):  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    torch.cuda.set_device(device_of(rank))
    return {"backend": "nccl", "device_id": device_of(rank)}
