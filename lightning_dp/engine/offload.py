"""Keep shards in CPU memory or on disk, and copy them to where they are used while other work goes on.

An `OffloadTarget` says where shards live between their uses, and `OffloadStaging` fetches them for a step.

On disk, a *swapped* tensor is an ordinary CPU tensor mapped from a file, so rare operations need no special
code. The hot paths go through `transfer`, which reads and writes the file without touching the mapping. The
files have no names, so jobs cannot collide, and nothing is left behind however a process ends.
"""

import mmap
import os
import re
import tempfile
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from lightning_dp.comm import streams
from lightning_dp.comm.streams import CommStream, Job, WorkerThread
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.layout import ALIGNMENT_BYTES, Geometry

_SMALLEST_FILE = 2**28  # The file is sparse, so unused space costs nothing.
_BOUNCE_BYTES = 2**24
# The host runs ahead of the device, so without a limit everything on disk would end up in pinned memory.
_MOST_BYTES_PASSING = 2**28


class _SwapFile(mmap.mmap):
    """A mapped file, which is closed, and so deleted, when its last tensor is freed."""

    file: IO[bytes]
    directory: Path
    address: int
    used: int


_open_files: "weakref.WeakSet[_SwapFile]" = weakref.WeakSet()


class SwapSpace:
    """Allocates swapped tensors in one directory."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        """Environment variables in `directory` are expanded here, on each rank's own node."""
        expanded = os.path.expanduser(os.path.expandvars(directory))
        if unset := re.search(r"\$\{?(\w+)", expanded):
            raise ValueError(
                f"`offload_dir={str(directory)!r}` names ${unset[1]}, which is not set on this node."
            )
        self._directory = Path(expanded).absolute()
        with _explaining_disk_errors(self._directory):
            self._directory.mkdir(parents=True, exist_ok=True)
        self._file: _SwapFile | None = self._open(_SMALLEST_FILE)

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Return zeros whose disk space is reserved, so that no later write finds the disk full."""
        if not numel:
            return torch.empty(0, dtype=dtype, device="cpu")
        nbytes = -(-numel * dtype.itemsize // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
        if self._file is None or self._file.used + nbytes > len(self._file):
            self._file = self._open(max(nbytes, 2 * len(self._file) if self._file else _SMALLEST_FILE))
        start = self._file.used
        with _explaining_disk_errors(self._directory):
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._file.file.fileno(), start, nbytes)
            else:  # macOS
                os.pwrite(self._file.file.fileno(), bytes(nbytes), start)
        self._file.used += nbytes
        with torch.inference_mode(False):
            return torch.frombuffer(self._file, dtype=dtype, count=numel, offset=start)

    def start_new_file(self) -> None:
        """Keep new tensors apart from those about to be freed, since only whole files give space back."""
        self._file = None

    def _open(self, size: int) -> _SwapFile:
        with _explaining_disk_errors(self._directory):
            file = tempfile.TemporaryFile(dir=self._directory, prefix="lightning_dp_")  # noqa: SIM115
            file.truncate(size)
            mapped = _SwapFile(file.fileno(), size)
        weakref.finalize(mapped, file.close)
        mapped.file, mapped.directory, mapped.used = file, self._directory, 0
        mapped.address = torch.frombuffer(mapped, dtype=torch.uint8).data_ptr()
        _open_files.add(mapped)
        return mapped


def is_swapped(tensor: Tensor) -> bool:
    return _file_of(tensor) is not None


def trim() -> None:
    """Unmap the pages that were touched through swapped tensors. Their contents stay in the files."""
    for mapped in list(_open_files):
        mapped.madvise(mmap.MADV_DONTNEED)


def transfer(target: Tensor, source: Tensor) -> None:
    """Copy between any two of device, CPU memory and disk, and return when it is done."""
    swapped = [is_swapped(target), is_swapped(source)]
    if sum(swapped) != 1 or (target.dtype, target.stride()) != (source.dtype, source.stride()):
        target.copy_(source)
        if any(swapped):
            trim()
        return
    writing = swapped[0]
    on_disk, in_memory = map(_bytes_of, (target, source) if writing else (source, target))
    if in_memory.is_cpu:
        _read_or_write(on_disk, in_memory, writing)
        return
    bounce = streams.host_buffer(min(len(in_memory), _BOUNCE_BYTES), torch.uint8, in_memory.device)
    for disk_part, part in zip(on_disk.split(_BOUNCE_BYTES), in_memory.split(_BOUNCE_BYTES), strict=True):
        staged = bounce[: len(part)]
        _read_or_write(disk_part, staged.copy_(part) if writing else staged, writing)
        if not writing:
            part.copy_(staged)


def _read_or_write(on_disk: Tensor, in_memory: Tensor, writing: bool) -> None:
    mapped = _file_of(on_disk)
    assert mapped is not None
    position, rest = on_disk.data_ptr() - mapped.address, in_memory.numpy().data
    with _explaining_disk_errors(mapped.directory):
        while rest:
            done = (os.pwritev if writing else os.preadv)(mapped.file.fileno(), [rest], position)
            if not done:
                raise OSError("a swap file ended early")
            position, rest = position + done, rest[done:]


def _bytes_of(dense: Tensor) -> Tensor:
    return dense.detach().as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _file_of(tensor: Tensor) -> _SwapFile | None:
    if not _open_files or not tensor.is_cpu or tensor.is_sparse or not tensor.numel():
        return None
    address = tensor.data_ptr()
    return next((f for f in list(_open_files) if f.address <= address < f.address + len(f)), None)


@contextmanager
def _explaining_disk_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"Cannot use swap files in `offload_dir` '{directory}': {error.strerror or error}. "
            "Choose a writable folder on a disk with more room.",
        ) from error


class Copier:
    """Copies between an accelerator and its host, without blocking the host or the compute stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # The size of each pinned buffer in use, and a function that waits until it is free.
        self._passing: deque[tuple[int, Job]] = deque()
        self._bytes_passing = 0

    @cached_property
    def comm_stream(self) -> CommStream:
        return CommStream(self._device)

    def upload(self, target: Tensor, source: Tensor) -> None:
        """Queue a copy of a flat tensor on the current stream."""
        if not is_swapped(source):
            target.copy_(source, non_blocking=True)
            return
        pinned = self._pinned_like(source)
        transfer(pinned, source)
        target.copy_(pinned, non_blocking=True)
        self._passing.append((pinned.nbytes, streams.record_marker(self._device)))

    def download_to_disk(
        self, target: Tensor, source: Tensor, add: bool, factor: Tensor | None, first: Job
    ) -> tuple[Job, Job]:
        """After `first`, copy `source`, or add it to `target` times any `factor`, a scalar on the device.

        Return two waits: a stream's for `source`, and the host's for `target`.
        """
        on_host = None if factor is None else streams.host_buffer(1, factor.dtype, self._device)
        holder = [self._pinned_like(source)]  # `write` empties it, since the waits keep both jobs alive.

        def download() -> None:
            first()
            holder[0].copy_(source, non_blocking=True)
            if on_host is not None and factor is not None:
                on_host.copy_(factor.view(1), non_blocking=True)

        downloaded = self.comm_stream.submit(download)

        def write() -> None:
            downloaded.finish()
            if add:
                (target if on_host is None else target.mul_(on_host.item())).add_(holder.pop())
                trim()
            else:
                transfer(target, holder.pop())

        written = self._thread.submit(write)
        self._passing.append((source.nbytes, written))
        return downloaded, written

    def _pinned_like(self, flat: Tensor) -> Tensor:
        while self._passing and self._bytes_passing + flat.nbytes > _MOST_BYTES_PASSING:
            nbytes, wait = self._passing.popleft()
            wait()
            self._bytes_passing -= nbytes
        self._bytes_passing += flat.nbytes
        return streams.host_buffer(len(flat), flat.dtype, self._device)

    @cached_property
    def _thread(self) -> WorkerThread:
        return WorkerThread()


@dataclass(frozen=True)
class OffloadTarget:
    """Where one kind of shard lives between its uses: on the training device, in CPU memory or on disk."""

    training_device: torch.device
    offloaded: bool = False
    swap: SwapSpace | None = None
    copier: Copier | None = None  # It is set if the training device is an accelerator.

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.offloaded else self.training_device

    @property
    def needs_transfer(self) -> bool:
        """Whether using a shard on the training device takes a transfer."""
        return self.swap is not None or self.device != self.training_device

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        if self.swap is not None:
            return self.swap.allocate(numel, dtype)
        with torch.inference_mode(False):
            if self.offloaded:
                return streams.host_buffer(numel, dtype, self.training_device).zero_()
            return torch.zeros(numel, dtype=dtype, device=self.device)

    def keep(self, tensor: Tensor) -> Tensor:
        """Return `tensor` if it already lives here, or else a copy that does."""
        if self.swap is None or not tensor.ndim:
            return tensor.to(self.device)
        if is_swapped(tensor):
            return tensor
        geometry = Geometry.of(tensor)
        copy = geometry.view(self.allocate(tensor.numel(), tensor.dtype), 0, geometry.everything)
        transfer(copy, tensor)
        return copy


@dataclass(frozen=True)
class OffloadTargets:
    """The two targets that `offload_optimizer` and `offload_parameters` choose."""

    optimizer: OffloadTarget  # It holds state, masters and gradient shards. The step runs on its device.
    parameters: OffloadTarget

    @classmethod
    def of(cls, config: EngineConfig, device: torch.device) -> "OffloadTargets":
        def offload_target(offload: str | None) -> OffloadTarget:
            swap = SwapSpace(config.offload_dir) if offload == "nvme" else None
            copier = Copier(device) if streams.is_accelerator(device) else None
            return OffloadTarget(device, offload is not None, swap, copier)

        return cls(offload_target(config.offload_optimizer), offload_target(config.offload_parameters))

    def start_new_files(self) -> None:
        for offload_target in (self.optimizer, self.parameters):
            if offload_target.swap is not None:
                offload_target.swap.start_new_file()


class StagedTensors:
    """Maps each offloaded tensor to its copy in a staging buffer, and any other tensor to itself."""

    def __init__(self, copies: dict[int, Tensor], arrived: Job) -> None:
        self.copies = copies
        self.wait = arrived

    def __getitem__(self, tensor: Tensor) -> Tensor:
        return self.copies.get(id(tensor), tensor)


class OffloadStaging:
    """Double-buffered staging for the step: one buffer is stepped while the other is saved and refilled.

    Transfers run in order on one thread, so a buffer is never refilled before it is written back.
    """

    def __init__(self, offload_target: OffloadTarget) -> None:
        self._offload_target = offload_target
        self._buffers: list[Tensor | None] = [None, None]

    def fetch(self, tensors: Iterable[Tensor], bounded: bool) -> StagedTensors:
        """Start to copy. If the amount is not `bounded`, swapped tensors are used through their mappings."""
        remote = [
            t for t in tensors if t.device != self._offload_target.device or (bounded and is_swapped(t))
        ]
        if not remote:
            return StagedTensors({}, lambda: None)
        sizes = [-(-tensor.nbytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES for tensor in remote]
        copies = {}
        for tensor, part in zip(remote, self._next_buffer(sum(sizes)).split(sizes), strict=True):
            geometry = Geometry.of(tensor)
            copies[id(tensor)] = geometry.view(part.view(tensor.dtype), 0, geometry.everything)
        return StagedTensors(copies, self._transfer([(copies[id(tensor)], tensor) for tensor in remote]))

    def put_back(self, staged: StagedTensors, changed: Iterable[Tensor]) -> Job | None:
        """Start to copy back. Return a function that waits for the copy, or None if nothing was staged."""
        pairs = [(tensor, staged[tensor]) for tensor in changed if staged[tensor] is not tensor]
        return self._transfer(pairs) if pairs else None

    def _transfer(self, pairs: list[tuple[Tensor, Tensor]]) -> Job:
        def job() -> None:
            for target, source in pairs:
                if is_swapped(target) or is_swapped(source):
                    transfer(target, source)
                else:
                    target.copy_(source, non_blocking=True)

        copier = self._offload_target.copier
        return self._thread.submit(job if copier is None else copier.comm_stream.for_a_thread(job))

    def _next_buffer(self, nbytes: int) -> Tensor:
        buffer = self._buffers.pop(0)
        if buffer is None or len(buffer) < nbytes:
            if self._offload_target.offloaded:
                buffer = streams.host_buffer(nbytes, torch.uint8, self._offload_target.training_device)
            else:
                buffer = self._offload_target.allocate(nbytes, torch.uint8)
        self._buffers.append(buffer)
        return buffer[:nbytes]

    @cached_property
    def _thread(self) -> WorkerThread:
        return WorkerThread()
