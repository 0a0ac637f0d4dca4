"""The way to the other replicas: Gloo, from host memory, whatever the training device is."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_dp.comm.broadcast import broadcast_tensors
from lightning_dp.comm.codecs import Channel
from lightning_dp.comm.groups import open_transport
from lightning_dp.comm.transport import Traffic
from lightning_dp.replicas.world import WorldPlane

HOST = torch.device("cpu")


class Link:
    def __init__(self, world: WorldPlane, group: dist.ProcessGroup, transport: str, traffic: Traffic) -> None:
        """`group` has this rank's counterparts."""
        self.world = world
        self.traffic = traffic
        name = "p2p" if transport in ("auto", "shared_memory") else transport
        # With counters of its own: that a background thread waits for it blocks nobody.
        self.transport = open_transport(name, group, HOST, Traffic())

    def by_replica(self, reports: Sequence[Any]) -> list[Sequence[Any]]:
        size = self.world.replica.world_size
        return [reports[start : start + size] for start in range(0, len(reports), size)]

    def scale(self, values: Tensor, shares: Sequence[float]) -> Tensor:
        """Prepare `values` in place, so that their mean over the replicas is weighted by `shares`."""
        own = shares[self.world.replica_number]
        if not own:
            return values.zero_()  # they may not be finite
        return values if len(set(shares)) == 1 else values.mul_(own * len(shares) / sum(shares))

    def average(self, flat: Tensor, channel: Channel | None = None) -> None:
        if self.world.replicas == 1 or not flat.numel():
            return
        before = self.transport.traffic.bytes_sent
        if channel is None:
            self.transport.all_reduce(flat).wait()
        else:
            narrow = flat.float()  # codecs work in fp32
            channel.all_reduce(narrow).wait()
            flat.copy_(narrow)
        self._count(self.transport.traffic.bytes_sent - before)

    def copy_from(self, replica: int, tensors: Sequence[Tensor]) -> None:
        if tensors:
            broadcast_tensors(tensors, self.transport.group, HOST, replica)
            copies = self.world.replicas - 1 if replica == self.world.replica_number else 0
            self._count(copies * sum(tensor.nbytes for tensor in tensors))

    @contextmanager
    def blocking(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.traffic.seconds_blocked += time.perf_counter() - start

    def _count(self, sent: int) -> None:
        self.traffic.bytes_sent += sent
        self.traffic.collectives += 1


def shares_of(work: Sequence[int], sound: Sequence[bool]) -> list[int]:
    """Each replica's weight in a mean. If none of the sound ones has worked, they count alike."""
    shares = [amount * flag for amount, flag in zip(work, sound, strict=True)]
    return shares if any(shares) else list(map(int, sound))
