"""Fail when two ranks launch the collectives that they share in different orders.

Real NCCL then mixes up their data if the collectives are on one communicator, and may hang if they are on
two. Each pair of ranks numbers its shared launches, and the second to reach a number compares.
"""

from collections import Counter

import torch.distributed as dist

from tests.simulated_gpu.sites import call_site


class LaunchOrderError(AssertionError):
    pass


class LaunchOrder:
    def __init__(self, store, rank):
        self._store = store
        self._rank = rank
        self._launched_with = Counter()

    def launch(self, description, peers):
        own = f"{description} at {call_site()}"
        for peer in peers:
            if peer == self._rank:
                continue
            self._launched_with[peer] += 1
            key = f"{min(peer, self._rank)}-{max(peer, self._rank)}/{self._launched_with[peer]}"
            first = self._store.compare_set(key, "", own).decode()
            if first.rpartition(" at ")[0] != description:
                raise LaunchOrderError(
                    f"NCCL launches in different orders: rank {self._rank} launched {own}, "
                    f"where rank {peer} launched {first}."
                )


def open_launch_order(store, rank, generation):
    """`generation` tells apart the default groups that a process opens in turn on one store."""
    return LaunchOrder(dist.PrefixStore(f"launch_order/{generation}", store), rank)
