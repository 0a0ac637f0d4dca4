"""The process groups that we keep apart from the one that users' collectives run on."""

from datetime import timedelta
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.distributed as dist

from lightning_dp.comm.native import NativeTransport
from lightning_dp.comm.p2p import P2PTransport
from lightning_dp.comm.transport import Traffic, Transport

TRANSPORTS: dict[str, type[Transport]] = {"native": NativeTransport, "p2p": P2PTransport}


class Groups(NamedTuple):
    control: dist.ProcessGroup
    data: dist.ProcessGroup
    device: dist.ProcessGroup
    """Used only while the ranks meet, so it may be the one that users have."""


# Shared by a process's Trainers: a checkpoint may be saved after `fit`, so none can close them.
@lru_cache(maxsize=1)
def open_groups(world: dist.ProcessGroup, timeout: timedelta | None) -> Groups:
    control = dist.new_group(backend="gloo", timeout=timeout, group_desc="lightning_dp_control")
    data = dist.new_group(timeout=timeout, group_desc="lightning_dp_data")
    return Groups(control, data, world)


def open_transport(name: str, group: dist.ProcessGroup, device: torch.device, traffic: Traffic) -> Transport:
    if name == "auto":
        name = "p2p" if device.type == "cpu" else "native"
    if name == "p2p" and device.type != "cpu" and dist.get_backend(group) == "gloo":
        raise ValueError(
            f"`transport='p2p'` needs sends and receives, which Gloo lacks on {device.type}. "
            "Use `transport='native'` or `process_group_backend='nccl'`."
        )
    return TRANSPORTS[name](group, device, traffic)
