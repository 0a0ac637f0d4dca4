"""Ask the transport and the codecs what they would send."""

import math
import timeit
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_dp.cli.plan.settings import GPU_CODEC_SPEED
from lightning_dp.comm.codecs import Codec, Segment
from lightning_dp.comm.codecs.names import CODECS
from lightning_dp.comm.codecs.wire import Wire
from lightning_dp.comm.lanes import Job
from lightning_dp.comm.transport import Bounds, Pending, Traffic, Transport

META = torch.device("meta")


class DryTransport(Transport):
    """One rank of many, with no peers. It counts bytes as a real one does, and runs nothing."""

    def __init__(self, world_size: int, rank: int = 0, device: torch.device = META) -> None:
        self.world_size, self.rank, self.device = world_size, rank, device
        self.traffic = Traffic()
        self.last_job: Job = tuple

    def sent_by(self, collective: Callable[..., object], *arguments: Any) -> int:
        before = self.traffic.bytes_sent
        collective(*arguments)
        return self.traffic.bytes_sent - before

    def all_reduce_bytes(self, nbytes: int) -> int:
        return self.sent_by(self.all_reduce, _room(nbytes, torch.uint8))

    def reduce_scatter_bytes(self, bounds: Bounds, dtype: torch.dtype) -> int:
        own = _room(bounds[self.rank + 1] - bounds[self.rank], dtype)
        return self.sent_by(self.reduce_scatter, _room(bounds[-1], dtype), bounds, own)

    def all_gather_bytes(self, bounds: Bounds, dtype: torch.dtype) -> int:
        return self.sent_by(self.all_gather, _room(bounds[-1], dtype), bounds)

    def exchange(self, outgoing: Sequence[Tensor], incoming: Tensor, sizes: Sequence[int]) -> Job:
        incoming.zero_()
        return lambda: None

    def _launch(self, job: Job, sent: int) -> Pending:
        self.traffic.bytes_sent += sent
        self.last_job = job
        return Pending(lambda: None, self.traffic)

    def _nothing(self, *_: Any, **__: Any) -> None:
        pass

    _all_reduce = _reduce_scatter = _all_gather = _nothing


def _room(numel: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(numel, dtype=dtype, device=META)


@cache
def encoded_bytes(name: str, shape: torch.Size) -> int:
    """The size of a tensor on the wire. Blocks never span two tensors, so the sizes add up."""
    codec, numel = CODECS[name](), shape.numel()
    if type(codec).open is Codec.open:
        return math.ceil(numel / codec.block_size) * sum(Wire(codec).row_bytes)
    pair = DryTransport(2)  # each of two ranks sends the whole size once
    return pair.sent_by(
        codec.open(pair, numel, [Segment("", 0, shape)]).all_reduce, _room(numel, torch.float32)
    )


@cache
def codec_speed(name: str, accelerator: str) -> float:
    """The values a second that an all-reduce encodes and decodes. A CPU's is timed here, on one thread."""
    if accelerator != "cpu":
        return GPU_CODEC_SPEED
    values = torch.randn(2048, 2048, generator=torch.Generator().manual_seed(0))
    pair = DryTransport(2, device=values.device)
    CODECS[name]().open(pair, values.numel(), [Segment("", 0, values.shape)]).all_reduce(values.view(-1))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return values.numel() / min(timeit.repeat(pair.last_job, number=1, repeat=3))
    finally:
        torch.set_num_threads(threads)
