"""How ranks form replicas, and the process groups within and between them."""

from datetime import timedelta
from functools import lru_cache
from typing import NamedTuple

import torch.distributed as dist

from lightning_dp.comm.groups import Groups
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
    everyone = list(range(world.size()))
    replicas = [everyone[start : start + size] for start in everyone[::size]]
    columns = [everyone[position::size] for position in range(size)]

    def own_group(teams: list[list[int]], purpose: str, backend: str | None = "gloo") -> dist.ProcessGroup:
        group, _ = dist.new_subgroups_by_enumeration(teams, timeout, backend, None, f"lightning_dp_{purpose}")
        return group

    return ReplicaGroups(
        Groups(
            own_group(replicas, "control"),
            own_group(replicas, "data", None),
            own_group(replicas, "device", None),
        ),
        own_group([everyone], "world"),
        own_group(columns, "counterparts"),
        Doorbell(own_group([everyone], "doorbell")),
    )
