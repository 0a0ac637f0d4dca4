"""The asynchronous interface through which all gradients and weights travel."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_dp.comm.bounds import Bounds
from lightning_dp.comm.heap import keep_freed_memory
from lightning_dp.comm.lanes import Job, Lane, open_lane
from lightning_dp.comm.pipes import Pipes
from lightning_dp.comm.streams import ComputeStreams

# Two models' transports on one group must keep one order, which two threads would not.
_lanes: "WeakValueDictionary[tuple[int, torch.device], Lane]" = WeakValueDictionary()


@dataclass
class Traffic:
    """Running totals for one rank."""

    bytes_sent: int = 0
    """What the collectives need to send. Gloo's own reduce-scatter puts twice that on the wire."""
    collectives: int = 0
    seconds_blocked: float = 0.0
    """Time that the host spent waiting. A GPU waits on its stream, which is not counted."""


class Pending:
    """A collective in flight. Its buffers must be left alone until `wait` returns."""

    def __init__(self, wait: Job, traffic: Traffic) -> None:
        self._wait: Job | None = wait
        self._traffic = traffic
        self._follow_up: Job | None = None

    def followed_by(self, job: Job) -> "Pending":
        """Have the first `wait` end with `job`."""
        self._follow_up = job
        return self

    def wait(self) -> None:
        if self._wait is not None:
            start = time.perf_counter()
            self._wait()
            self._wait = None
            self._traffic.seconds_blocked += time.perf_counter() - start
            follow_up, self._follow_up = self._follow_up, None
            if follow_up is not None:
                follow_up()


class Transport(ABC):
    """Collectives on flat buffers. They run in the order of the calls, which all ranks must share."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, traffic: Traffic) -> None:
        self.group = group
        self.device = device
        self.traffic = traffic
        self.rank = group.rank()
        self.world_size = group.size()
        self.compute_streams = ComputeStreams(device)
        self._lane = _lanes[id(group), device] = _lanes.get((id(group), device)) or open_lane(device)
        if device.type == "cpu":
            keep_freed_memory()

    def pipes_for_meetings(self) -> Pipes | None:
        """A faster way for the control plane, if there is one. All ranks call it, with nothing in flight."""
        return None

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        """A zeroed buffer that the collectives accept."""
        with torch.inference_mode(False):
            return torch.zeros(numel, dtype=dtype, device=self.device)

    def allocate_transient(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Like `allocate`, for values that are replaced in each step. It may be faster to communicate.

        Lasting values do not belong in it, since a forked process may share it and not get a copy.
        """
        return self.allocate(numel, dtype)

    def all_reduce(self, buffer: Tensor) -> Pending:
        """Replace `buffer` with its mean over the ranks."""
        sent = 2 * buffer.nbytes * (self.world_size - 1) // self.world_size
        return self._launch(lambda: self._all_reduce(buffer), sent)

    def reduce_scatter(self, buffer: Tensor, bounds: Bounds, out: Tensor, add: bool = False) -> Pending:
        """Write the mean of this rank's chunk to `out`, or add it. `buffer` is left undefined.

        Unless `add` is set, `out` may be this rank's chunk itself.
        """
        sent = buffer.nbytes - out.nbytes
        return self._launch(lambda: self._reduce_scatter(buffer, bounds, out, add), sent)

    def all_gather(self, buffer: Tensor, bounds: Bounds, first: Job | None = None) -> Pending:
        """Fill each other rank's chunk of `buffer` from that rank. `first` may fill this rank's."""

        def job() -> None:
            if first is not None:
                first()
            self._all_gather(buffer, bounds)

        own = (bounds[self.rank + 1] - bounds[self.rank]) * buffer.itemsize
        return self._launch(job, own * (self.world_size - 1))

    def collect(self, value: Tensor) -> Tensor:
        """Every rank's scalar `value`, as a vector on the device."""
        values = self.allocate(self.world_size, value.dtype)
        values[self.rank] = value
        self.all_gather(values, range(self.world_size + 1)).wait()
        return values

    def run(self, job: Callable[..., object], sent: int, *buffers: Tensor) -> Pending:
        """A collective of the caller's making: `job(*buffers)` runs on the lane and sends `sent` bytes.

        It leaves its result in the last buffer, and talks through `exchange` and `average`.
        """

        def in_full_precision() -> None:  # a GPU's lane runs in the caller's thread, under its autocast
            with torch._C._DisableAutocast():
                job(*buffers)

        return self._launch(in_full_precision, sent)

    def exchange(self, outgoing: Sequence[Tensor], incoming: Tensor, sizes: Sequence[int]) -> Job:
        """Inside `run`: start to send `outgoing[r]` to rank r, and to receive `sizes[r]` bytes from it.

        All tensors are flat bytes, and `incoming` is filled in the order of the ranks. A rank sends
        itself nothing. Call the returned function before you touch any of them.
        """
        splits = [message.numel() for message in outgoing]
        dist.all_to_all_single(incoming, torch.cat(list(outgoing)), list(sizes), splits, self.group)
        return lambda: None

    def average(self, buffer: Tensor) -> None:
        """Inside `run`: replace `buffer` with its mean over the ranks."""
        self._all_reduce(buffer)

    def _launch(self, job: Job, sent: int) -> Pending:
        self.traffic.bytes_sent += sent
        self.traffic.collectives += 1
        return Pending(self._lane.submit(job), self.traffic)

    def _divisor_after_sum(self, buffer: Tensor) -> int:
        """fp16 is divided here and now, since its sum could overflow."""
        if buffer.dtype != torch.float16:
            return self.world_size
        buffer.div_(self.world_size)
        return 1

    @abstractmethod
    def _all_reduce(self, buffer: Tensor) -> None: ...

    @abstractmethod
    def _reduce_scatter(self, buffer: Tensor, bounds: Bounds, out: Tensor, add: bool) -> None: ...

    @abstractmethod
    def _all_gather(self, buffer: Tensor, bounds: Bounds) -> None: ...
