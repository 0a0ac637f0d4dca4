"""The process groups along which a model is replicated, sharded and split."""

from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lightning_dp.comm.groups import device_timeout
from lightning_dp.comm.topology import open_group
from lightning_dp.strategies.fsdp2.settings import MeshShape


# Shared by a process's models, since nothing ever closes a mesh's groups.
@lru_cache(maxsize=1)
def open_mesh(
    world: dist.ProcessGroup, device_type: str, shape: MeshShape, timeout: timedelta | None
) -> DeviceMesh:
    """torch would make a group for every row of the mesh on every rank, and with its default timeout."""
    ranks = torch.arange(world.size(), dtype=torch.int, device="cpu").view(*shape)
    own: list[Any] = [int(index) for index in (ranks == world.rank()).nonzero()[0]]
    timeout = device_timeout(timeout, dist.get_backend(world))
    groups = [
        open_group(name, timeout, None, ranks[(*own[:dim], slice(None), *own[dim + 1 :])].tolist())
        for dim, name in enumerate(MeshShape._fields)
    ]
    return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=MeshShape._fields)
