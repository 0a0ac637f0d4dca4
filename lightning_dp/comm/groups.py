"""The process groups that we keep apart from the one that users' collectives run on."""

import os
import threading
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lightning_dp.comm import pipes
from lightning_dp.comm.errors import PeersLostError
from lightning_dp.comm.native import NativeTransport
from lightning_dp.comm.p2p import P2PTransport
from lightning_dp.comm.shared_memory import AutomaticTransport, SharedMemoryTransport
from lightning_dp.comm.topology import connected_peers, open_group
from lightning_dp.comm.transport import Traffic, Transport
from lightning_dp.comm.users_calls import count_calls

TRANSPORTS: dict[str, type[Transport]] = {
    "native": NativeTransport,
    "p2p": P2PTransport,
    "shared_memory": SharedMemoryTransport,
}

_WATCHDOG_MARGIN = timedelta(seconds=30)
_UNUSED_TAG = 2**20
_SEVERING_SECONDS = 5.0


class Groups(NamedTuple):
    control: dist.ProcessGroup
    data: dist.ProcessGroup
    device: dist.ProcessGroup
    """Used only while the ranks meet, so it may be the one that users have."""


# Shared by a process's Trainers: a checkpoint may be saved after `fit`, so none can close them.
@lru_cache(maxsize=1)
def open_groups(world: dist.ProcessGroup, timeout: timedelta | None) -> Groups:
    data = open_group("data", device_timeout(timeout, dist.get_backend(world)), backend=None)
    return Groups(open_group("control", timeout), data, world)


def device_timeout(timeout: timedelta | None, backend: str) -> timedelta | None:
    """NCCL's watchdog ends the process without a word about the cause, so we must time out first."""
    if backend == "gloo":
        return timeout
    return (timeout or dist.default_pg_timeout) + _WATCHDOG_MARGIN


def open_transport(name: str, group: dist.ProcessGroup, device: torch.device, traffic: Traffic) -> Transport:
    if name == "auto":
        return (AutomaticTransport if device.type == "cpu" else NativeTransport)(group, device, traffic)
    if name == "shared_memory" and device.type != "cpu":
        raise ValueError(
            f"`transport='shared_memory'` is for CPU ranks, and these are on {device.type}. "
            "Use `transport='auto'`."
        )
    if name == "p2p" and device.type != "cpu" and dist.get_backend(group) == "gloo":
        raise ValueError(
            f"`transport='p2p'` needs sends and receives, which Gloo lacks on {device.type}. "
            "Use `transport='native'` or `process_group_backend='nccl'`."
        )
    return TRANSPORTS[name](group, device, traffic)


def count_users_collectives() -> int:
    """How many calls this rank has made on the default group."""
    world: Any = dist.group.WORLD
    count = count_calls(world)
    if world in pipes.severed:  # asked second, since severing, on another thread, adds to the count
        raise PeersLostError(f"Rank {world.rank()} lost its peers: another rank has failed.")
    return count


def sever_groups(ranks: Collection[int]) -> None:
    """Make this process's collectives among `ranks` fail, those that it is waiting in too."""
    members = dist.distributed_c10d._world.pg_group_ranks
    groups = [
        group
        for group, within in list(members.items())
        if isinstance(group, dist.ProcessGroup) and set(within) <= set(ranks)
    ]
    # On threads: NCCL's aborts must be under way together, and may block.
    threads = [threading.Thread(target=_sever, args=(group,), daemon=True) for group in groups]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(_SEVERING_SECONDS / len(threads))


def _sever(group: dist.ProcessGroup) -> None:
    pipes.severed.add(group)
    if "gloo" in dist.get_backend_config(group):
        # Gloo has no abort, but a wait that times out closes all connections on the tag's interface.
        interfaces = len(os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
        for tag in range(_UNUSED_TAG, _UNUSED_TAG + interfaces):
            for peer in connected_peers(group.rank(), group.size()):
                with suppress(RuntimeError):
                    group.recv([torch.empty(1, device="cpu")], peer, tag).wait(timedelta(milliseconds=1))
    with suppress(RuntimeError):
        group.abort()
