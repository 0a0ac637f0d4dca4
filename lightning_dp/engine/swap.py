"""Tensors that live in swap files.

A swapped tensor is an ordinary CPU tensor mapped from a file, so rare operations need no special code.
The hot paths go through `transfer`, which reads and writes the file and leaves the mapping cold.
The files have no names: jobs cannot collide, and nothing is left behind however a process ends.
"""

import mmap
import os
import re
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from lightning_dp.comm.lanes import host_buffer
from lightning_dp.engine.layout import ALIGNMENT_BYTES

_SMALLEST_FILE = 2**28  # sparse until it is used
_BOUNCE_BYTES = 2**24


class _SwapFile(mmap.mmap):
    """Closed, and so deleted, when its last tensor goes."""

    file: IO[bytes]
    directory: Path
    address: int
    used: int


_open_files: "weakref.WeakSet[_SwapFile]" = weakref.WeakSet()


class SwapSpace:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        """Variables in `directory` are expanded here, so on each rank's own node."""
        expanded = os.path.expanduser(os.path.expandvars(directory))
        if unset := re.search(r"\$\{?(\w+)", expanded):
            raise ValueError(
                f"`offload_dir={str(directory)!r}` names ${unset[1]}, which is not set on this node."
            )
        self._directory = Path(expanded).absolute()
        with _naming_the_disk(self._directory):
            self._directory.mkdir(parents=True, exist_ok=True)
        self._file: _SwapFile | None = self._open(_SMALLEST_FILE)

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        """A zeroed tensor whose disk space is reserved, so that no later write finds the disk full."""
        if not numel:
            return torch.empty(0, dtype=dtype, device="cpu")
        nbytes = -(-numel * dtype.itemsize // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
        if self._file is None or self._file.used + nbytes > len(self._file):
            self._file = self._open(max(nbytes, 2 * len(self._file) if self._file else _SMALLEST_FILE))
        start = self._file.used
        with _naming_the_disk(self._directory):
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._file.file.fileno(), start, nbytes)
            else:  # macOS
                os.pwrite(self._file.file.fileno(), bytes(nbytes), start)
        self._file.used += nbytes
        with torch.inference_mode(False):
            return torch.frombuffer(self._file, dtype=dtype, count=numel, offset=start)

    def start_new_file(self) -> None:
        """Space comes back a file at a time, so what is about to go must not share one with what comes."""
        self._file = None

    def _open(self, size: int) -> _SwapFile:
        with _naming_the_disk(self._directory):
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
    """Copy between any two places, and return when it is done."""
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
    bounce = host_buffer(min(len(in_memory), _BOUNCE_BYTES), torch.uint8, in_memory.device)
    for disk_part, part in zip(on_disk.split(_BOUNCE_BYTES), in_memory.split(_BOUNCE_BYTES), strict=True):
        staged = bounce[: len(part)]
        _read_or_write(disk_part, staged.copy_(part) if writing else staged, writing)
        if not writing:
            part.copy_(staged)


def _read_or_write(on_disk: Tensor, in_memory: Tensor, writing: bool) -> None:
    mapped = _file_of(on_disk)
    assert mapped is not None
    position, rest = on_disk.data_ptr() - mapped.address, in_memory.numpy().data
    with _naming_the_disk(mapped.directory):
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
def _naming_the_disk(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"Cannot use swap files in `offload_dir` '{directory}': {error.strerror or error}. "
            "Choose a writable folder on a disk with more room.",
        ) from error
