"""Creates process groups, and decides which ranks of a Gloo group are connected.

Note [Neighbours]

Gloo connects every pair of a group's ranks, which runs out of sockets at a few hundred. In a large group we
connect a rank only to its *neighbours*, the 2 log N ranks that are a power of two ahead or behind, and send
everything by way of those. Gloo's own rings and trees use the same pairs. Any other pair connects on first
use, and the higher rank then blocks until the lower one arrives.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from lightning_dp._compat.patches import patch

_LAZY = "TORCH_GLOO_LAZY_INIT"
_GREETING_TAG = 2**20 - 1
# Up to this size, nearly all ranks are neighbours anyway.
_LARGEST_FULLY_CONNECTED = 8

_subgroup_numbers = count()


def is_large(world_size: int) -> bool:
    return world_size > _LARGEST_FULLY_CONNECTED


def distances(world_size: int) -> list[int]:
    return [2**step for step in range((world_size - 1).bit_length())]


def connected_peers(rank: int, world_size: int) -> list[int]:
    steps = distances(world_size) if is_large(world_size) else range(1, world_size)
    return sorted({(rank + sign * step) % world_size for step in steps for sign in (1, -1)})


def open_group(
    purpose: str, timeout: timedelta | None, backend: str | None = "gloo", ranks: Iterable[int] | None = None
) -> dist.ProcessGroup:
    """Create a group. All ranks call it, each with the `ranks` of its own group, or None for the world.

    That costs one `ncclCommSplit` however many groups there are, where enumerating them costs one each.
    """
    members = None if ranks is None else list(ranks)
    size = dist.get_world_size() if members is None else len(members)
    with connecting_on_demand(size), ExitStack() as undo:
        if members is not None:
            # torch's name counts the groups that a rank is in, and users' subgroups make that differ.
            name = f"lightning_dp_{next(_subgroup_numbers)}_{members[0]}"
            patch(dist.distributed_c10d, "_process_group_name", lambda *_, **__: name, undo)
        group = dist.new_group(
            members,
            timeout,
            backend,
            use_local_synchronization=members is not None,
            group_desc=f"lightning_dp_{purpose}",
        )
    assert isinstance(group, dist.ProcessGroup)
    connect(group, connected_peers(group.rank(), group.size()))
    return group


@contextmanager
def connecting_on_demand(world_size: int) -> Iterator[None]:
    """Have a large Gloo group that is created inside connect lazily, unless the user has set `_LAZY`."""
    if _LAZY in os.environ or not is_large(world_size):
        yield
        return
    os.environ[_LAZY] = "1"
    try:
        yield
    finally:
        del os.environ[_LAZY]


def connect(group: Any, peers: Iterable[int]) -> None:
    """Connect to `peers` now, since a later wait for a failed peer's connection could not be interrupted.

    Each of the `peers` must make the same call, and name this rank.
    """
    if is_large(group.size()) and "cpu:gloo" in dist.get_backend_config(group):
        works = [
            transfer([torch.zeros(1, device="cpu")], peer, _GREETING_TAG)
            for peer in sorted(peers, reverse=True)  # The higher ranks are waiting for this one.
            for transfer in (group.recv, group.send)
        ]
        for work in works:
            work.wait()
