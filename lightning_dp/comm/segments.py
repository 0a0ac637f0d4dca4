"""Memory that the other ranks of a host can read and write.

A segment is a Linux memory file. It has no name in any folder, so nothing is left behind however a
process ends, and the size of `/dev/shm` does not limit it. A peer opens it through `/proc`, which the
kernel allows only to the same user.
"""

import mmap
import os
import secrets
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

# A segment takes two descriptors, and most of a process's allowance must stay with the user.
_DESCRIPTORS_PER_SEGMENT = 8


class Address(NamedTuple):
    pid: int = 0
    """0 for memory that is not shared."""
    descriptor: int = 0
    token: int = 0
    offset: int = 0


_segments: dict[int, Address] = {}  # by the start of this process's mapping


def create(nbytes: int) -> Tensor:
    """Zeroed bytes that are reserved, so that no write can find memory short. Raises `OSError`."""
    if not hasattr(os, "memfd_create"):
        raise OSError("it needs Linux")
    if len(_segments) * _DESCRIPTORS_PER_SEGMENT >= os.sysconf("SC_OPEN_MAX"):
        raise OSError("the limit on open files is too low")
    token = secrets.randbits(63)
    descriptor = os.memfd_create(_name(token))
    try:
        os.fchmod(descriptor, 0o600)
        os.posix_fallocate(descriptor, 0, nbytes)
        mapped = mmap.mmap(descriptor, nbytes)
    except OSError:
        os.close(descriptor)
        raise
    with torch.inference_mode(False):
        tensor = torch.frombuffer(mapped, dtype=torch.uint8)
    address = _segments[tensor.data_ptr()] = Address(os.getpid(), descriptor, token)
    weakref.finalize(mapped, _forget, tensor.data_ptr(), address).atexit = False
    return tensor


def require_descriptors(count: int) -> None:
    """Raise `OSError` unless that many are free, besides those that segments may take."""
    limit = os.sysconf("SC_OPEN_MAX")
    if len(os.listdir("/proc/self/fd")) + count + 2 * limit // _DESCRIPTORS_PER_SEGMENT > limit:
        raise OSError("the limit on open files is too low")


def locate(tensor: Tensor) -> Address:
    start = tensor.untyped_storage().data_ptr()
    address = _segments.get(start, Address())
    if address.pid != os.getpid():  # a forked process has its parent's table
        return Address()
    return address._replace(offset=tensor.data_ptr() - start)


class Remote:
    """A peer's buffer. It is mapped a window at a time, so that it does not count as this rank's memory."""

    def __init__(self, address: Address) -> None:
        self._offset = address.offset
        name = f"/memfd:{_name(address.token)} "
        self._descriptor = open_peers_file(address.pid, address.descriptor, name, os.O_RDWR)
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def window(self, start: int, numel: int, dtype: torch.dtype) -> Tensor:
        position = self._offset + start * dtype.itemsize
        slack = position % mmap.ALLOCATIONGRANULARITY
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        mapped = mmap.mmap(self._descriptor, slack + numel * dtype.itemsize, flags, offset=position - slack)
        return torch.frombuffer(mapped, dtype=dtype, offset=slack)

    def read_into(self, target: Tensor) -> None:
        """For a plain copy of bytes, which takes half as long as through windows."""
        position, rest = self._offset, target.numpy().data
        while rest:
            if not (done := os.preadv(self._descriptor, [rest], position)):
                raise OSError("a peer's buffer ended early")
            position, rest = position + done, rest[done:]


def open_peers_file(pid: int, descriptor: int, name: str, flags: int) -> int:
    """The numbers may mean another file here, so it is opened for use only if it has that name."""
    handle = os.open(f"/proc/{pid}/fd/{descriptor}", os.O_PATH)
    try:
        if not os.readlink(path := f"/proc/self/fd/{handle}").startswith(name):
            raise FileNotFoundError(f"process {pid} does not have {name}")
        return os.open(path, flags)
    finally:
        os.close(handle)


def _name(token: int) -> str:
    return f"lightning_dp_{token:x}"


def _forget(start: int, address: Address) -> None:
    if _segments.get(start) is address:
        del _segments[start]
    os.close(address.descriptor)
