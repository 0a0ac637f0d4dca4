"""How ranks form replicas, and the process groups within and between them."""

from datetime import timedelta
from functools import lru_cache
from typing import NamedTuple

import torch.distributed as dist

from lightning_dp.comm.groups import Groups, device_timeout
from lightning_dp.comm.topology import open_group
from lightning_dp.replicas.doorbell import Doorbell


class ReplicaGroups(NamedTuple):
    inside: Groups
    world: dist.ProcessGroup
    """All ranks, on Gloo."""
    counterparts: dist.ProcessGroup
    """The ranks that have this one's position in each replica, on Gloo. They exchange the deltas."""
    doorbell: Doorbell


@lru_cache(maxsize=1)
def open_replica_groups(world: dist.ProcessGroup, size: int, timeout: timedelta | None) -> ReplicaGroups:
    """Each `size` consecutive ranks are a replica, so that one can be a host."""
    position = world.rank() % size
    mates = range(world.rank() - position, world.rank() - position + size)
    for_devices = device_timeout(timeout, dist.get_backend(world))
    return ReplicaGroups(
        Groups(
            open_group("control", timeout, ranks=mates),
            open_group("data", for_devices, None, mates),
            open_group("device", for_devices, None, mates),
        ),
        open_group("world", timeout),
        open_group("counterparts", timeout, ranks=range(position, world.size(), size)),
        Doorbell(open_group("doorbell", timeout)),
    )
