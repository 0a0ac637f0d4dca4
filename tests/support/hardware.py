"""Which devices the current test's ranks use."""

import os

import torch
import torch.distributed as dist

accelerator = "cpu"
"""A fixture sets it to "cuda" for tests on a GPU."""


def gpu_count():
    return torch.cuda.device_count()


def ranks(wanted):
    """GPU_TEST_RANKS caps it where NCCL cannot run several ranks on one GPU."""
    return min(wanted, int(os.environ.get("GPU_TEST_RANKS", wanted))) if accelerator == "cuda" else wanted


def common_settings():
    """For any of our strategies. On a GPU the poisoning transport's copies would hide races."""
    return {"transport": "poison" if accelerator == "cpu" else "auto", "timeout": 60, **placement()}


def device_of(rank):
    """Ranks share GPUs when there are too few."""
    return torch.device("cuda", rank % gpu_count()) if accelerator == "cuda" else torch.device("cpu")


def own_device():
    return device_of(dist.get_rank() if dist.is_initialized() else 0)


def claim_device(rank, world_size):
    """Make this process use the rank's device. Returns what Lightning would pass to `init_process_group`."""
    if accelerator == "cpu":
        return {"backend": "gloo"}
    if world_size > gpu_count():  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    torch.cuda.set_device(device_of(rank))
    return {"backend": "nccl", "device_id": device_of(rank)}


def placement():
    """A strategy's arguments that put its ranks on their devices."""
    if accelerator == "cpu" or not dist.is_initialized() or dist.get_world_size() <= gpu_count():
        return {}
    return {"parallel_devices": [device_of(rank) for rank in range(dist.get_world_size())]}


def trainer_devices():
    """The Trainer's `devices`. Where ranks share GPUs, the strategy's `parallel_devices` override it."""
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    return min(world_size, gpu_count()) if accelerator == "cuda" else world_size
