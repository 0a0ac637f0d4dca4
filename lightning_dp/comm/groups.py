"""Sets up, and breaks, the process groups that we keep apart from the one that users' collectives run on."""

import os
import secrets
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lightning_dp.comm.p2p import P2PTransport
from lightning_dp.comm.shared_memory import AutomaticTransport, SharedMemoryTransport
from lightning_dp.comm.topology import connected_peers, open_group
from lightning_dp.comm.transport import NativeTransport, Traffic, Transport
from lightning_dp.comm.user_collectives import severed

TRANSPORTS: dict[str, type[Transport]] = {
    "native": NativeTransport,
    "p2p": P2PTransport,
    "shared_memory": SharedMemoryTransport,
}

_WATCHDOG_MARGIN = timedelta(seconds=30)
_UNUSED_TAG = 2**20
_SEVERING_SECONDS = 5.0
_NONCE_LENGTH = 16
_POLL_SECONDS = 0.01


class Groups(NamedTuple):
    """The process groups of a strategy: one for negotiations, and one for gradients and weights."""

    control: dist.ProcessGroup
    data: dist.ProcessGroup
    device: dist.ProcessGroup
    """It is used only right after a negotiation, so it may be the users' own group."""


# A process's Trainers share the groups, and none closes them, since a checkpoint may be saved after `fit`.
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


def sever_groups(ranks: Collection[int]) -> None:
    """Make this process's collectives among `ranks` fail, including those that it is waiting in."""
    members = dist.distributed_c10d._world.pg_group_ranks
    inside = [group for group, within in list(members.items()) if set(within) <= set(ranks)]
    groups = [group for group in inside if isinstance(group, dist.ProcessGroup)]
    # Each group gets a thread, since NCCL's aborts must be under way together, and may block.
    threads = [threading.Thread(target=_sever, args=(group,), daemon=True) for group in groups]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(_SEVERING_SECONDS / len(threads))


def _sever(group: dist.ProcessGroup) -> None:
    severed.add(group)
    if "gloo" in dist.get_backend_config(group):
        # Gloo has no abort, but a wait that times out closes all connections on the tag's interface.
        interfaces = len(os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
        for tag in range(_UNUSED_TAG, _UNUSED_TAG + interfaces):
            for peer in connected_peers(group.rank(), group.size()):
                with suppress(RuntimeError):
                    group.recv([torch.empty(1, device="cpu")], peer, tag).wait(timedelta(milliseconds=1))
    with suppress(RuntimeError):
        group.abort()


def store_outlives_ranks() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def init_on_unused_keys(
    backend: str, *, rank: int, world_size: int, timeout: timedelta | None, **kwargs: Any
) -> None:
    """Call `init_process_group` on a part of the store that no earlier attempt has written to.

    `torchrun`'s store outlives its workers, so a restarted rank that is early would read a dead peer's
    address, and fail or hang. The restart count cannot tell the attempts apart, since each node keeps its
    own.
    """
    patience = timeout or dist.default_pg_timeout
    store, _, _ = next(dist.rendezvous("env://", rank, world_size, timeout=patience))
    own = dist.PrefixStore("lightning_dp", store)
    init_in_store(own, backend, rank=rank, world_size=world_size, timeout=timeout, **kwargs)


def init_in_store(
    store: dist.Store, backend: str, *, rank: int, world_size: int, timeout: timedelta | None, **kwargs: Any
) -> None:
    patience = timeout or dist.default_pg_timeout
    prefix = _announce_prefix(store, world_size, patience) if rank == 0 else _ask_for_prefix(store)
    fresh = dist.PrefixStore(prefix, store)
    dist.distributed_c10d.init_process_group(
        backend, store=fresh, rank=rank, world_size=world_size, timeout=timeout, **kwargs
    )


def _ask_for_prefix(store: dist.Store) -> str:
    nonce = secrets.token_hex(_NONCE_LENGTH // 2)
    store.append("questions", nonce)  # type: ignore[attr-defined]
    prefix = store.get(nonce).decode()
    store.add(f"{prefix}/joined", 1)
    return prefix


def _announce_prefix(store: dist.Store, world_size: int, timeout: timedelta) -> str:
    """Send a new prefix to every rank that has asked, since requests of earlier attempts look the same."""
    prefix, answered = secrets.token_hex(8), 0
    deadline = time.monotonic() + timeout.total_seconds()
    while (missing := world_size - 1 - store.add(f"{prefix}/joined", 0)) > 0:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"{missing} of {world_size} ranks did not start within the timeout.")
        questions = store.get("questions").decode()
        for start in range(answered, len(questions), _NONCE_LENGTH):
            store.set(questions[start : start + _NONCE_LENGTH], prefix)
        answered = len(questions)
        time.sleep(_POLL_SECONDS)
    return prefix
