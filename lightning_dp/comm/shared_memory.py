"""Collectives for CPU ranks on one host, which read and write each other's buffers.

A shared buffer is a *segment*: a Linux memory file. It has no name in any folder, so nothing is left behind
however a process ends, and the size of `/dev/shm` does not limit it. A peer opens it through `/proc`, which
the kernel allows only to the same user. It reads and writes the file without mapping it, so a segment counts
as the memory of one rank alone.

Ranks tell each other through pipes where a buffer is and when they are done with it. Gloo would pass each
such message through a third thread, which spins whenever the ranks have no core to spare.
"""

import ctypes
import mmap
import os
import secrets
import select
import struct
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_dp.comm.bounds import Bounds, all_chunks, chunk_of, even_bounds
from lightning_dp.comm.errors import PeersLostError
from lightning_dp.comm.p2p import P2PTransport
from lightning_dp.comm.user_collectives import severed

# A segment takes two descriptors, and most of a process's allowance must stay with the user.
_DESCRIPTORS_PER_SEGMENT = 8
_POLL_MILLISECONDS = 200
_SMALLEST_BYTES = 2**17  # Below this, telling the peers an address costs as much as sending the values.
_PIECE_BYTES = 2**20  # This much of the peers' buffers is read at a time, and summed while in cache.
_OUTBOX_BYTES = 2**20
_HUGE_PAGE_BYTES = 2**21
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25
_MAX_RANKS = 32  # Each rank has pipes to every other.
_DESCRIPTORS_PER_RANK = 4  # Two are for pipes, and the others for the rank's buffer and its outbox.
_segments: dict[int, "Address"] = {}  # The key is the start of this process's mapping.


class Address(NamedTuple):
    """Where a peer finds a tensor that lies in a segment."""

    pid: int = 0
    """It is 0 for memory that is not shared."""
    descriptor: int = 0
    token: int = 0
    offset: int = 0


class _Connection(NamedTuple):
    outboxes: Sequence[tuple[memoryview, Address]]
    pipes: "Pipes"


class SharedMemoryTransport(P2PTransport):
    """Works in the peers' buffers, and falls back to `P2PTransport` for what is small or cannot be shared.

    In a small group both transports add in the same order, and so give the same bits.
    """

    warns_on_fallback = True
    _has_fallen_back = False

    @override
    def allocate_transient(self, numel: int, dtype: torch.dtype) -> Tensor:
        nbytes = numel * dtype.itemsize
        if nbytes >= _SMALLEST_BYTES and self.world_size > 1 and not self._has_fallen_back:
            try:
                with torch.inference_mode(False):
                    return create_segment(nbytes).view(dtype)
            except OSError as error:
                self._warn(f"a buffer could not be shared: {error}")
        return self.allocate(numel, dtype)

    @override
    def _all_reduce(self, buffer: Tensor) -> None:
        if not self._reduce(buffer, None, None, add=False):
            super()._all_reduce(buffer)

    @override
    def _reduce_scatter(self, buffer: Tensor, bounds: Bounds, out: Tensor, add: bool) -> None:
        if not self._reduce(buffer, bounds, out, add):
            super()._reduce_scatter(buffer, bounds, out, add)

    @override
    def _all_gather(self, buffer: Tensor, bounds: Bounds) -> None:
        """A chunk in private memory passes through two outboxes: one fills while peers read the other."""
        if (connection := self._connection_for(buffer)) is None:
            super()._all_gather(buffer, bounds)
            return
        rest = [_memory_of(chunk) for chunk in all_chunks(buffer, bounds)]
        shared = locate_segment(chunk_of(buffer, bounds, self.rank))
        remotes: dict[tuple[int, ...], Remote] = {}
        index = 0
        with connection.pipes.closing_on_error():
            while any(rest):
                length, address = len(rest[self.rank]), shared
                if not shared.pid:
                    outbox, address = connection.outboxes[index % 2]
                    length = min(length, len(outbox))
                    outbox[:length] = rest[self.rank][:length]
                rows = connection.pipes.tell([length, *address])
                for rank, (length, *place) in enumerate(rows):
                    if rank != self.rank and length:
                        if (key := tuple(place)) not in remotes:
                            remotes[key] = _open(rank, Address(*place))
                        remotes[key].read(0, rest[rank][:length])
                    rest[rank] = rest[rank][length:]
                index += 1
            connection.pipes.tell([0])

    def _reduce(self, buffer: Tensor, bounds: Bounds | None, out: Tensor | None, add: bool) -> bool:
        """Average this rank's chunk of all buffers, into `out` or else back into each of them.

        Returns False if they are not all shared.
        """
        if (connection := self._connection_for(buffer)) is None:
            return False
        chunks = buffer.tensor_split(self.world_size) if bounds is None else all_chunks(buffer, bounds)
        write_back, out = out is None, chunks[self.rank] if out is None else out
        with connection.pipes.closing_on_error():
            addresses = [Address(*row) for row in connection.pipes.tell(locate_segment(buffer))]
            if not all(address.pid for address in addresses):
                return False
            remotes = [_open(rank, address) for rank, address in enumerate(addresses) if rank != self.rank]
            position = sum(chunk.nbytes for chunk in chunks[: self.rank])
            inboxes, memories = self._pieces
            others = [inbox.view(out.dtype) for inbox in inboxes]
            size, results = len(others[0]), _memory_of(out) if write_back else None
            for piece, target in zip(chunks[self.rank].split(size), out.split(size), strict=True):
                nbytes = piece.nbytes
                for remote, memory in zip(remotes, memories, strict=True):
                    remote.read(position, memory[:nbytes])
                if len(piece) < size:
                    others = [other[: len(piece)] for other in others]
                self._average(piece, others, target, add)
                if results is not None:
                    for remote in remotes:
                        remote.write(position, results[:nbytes])
                    results = results[nbytes:]
                position += nbytes
            connection.pipes.tell([0])
        return True

    @cached_property
    def _pieces(self) -> tuple[list[Tensor], list[memoryview]]:
        """For each peer, the memory into which a piece of its buffer is read, in both forms."""
        nbytes = max(_PIECE_BYTES // len(self._peers), _PIECE_BYTES // 8) // 64 * 64
        inboxes = list(self.allocate(len(self._peers) * nbytes, torch.uint8).split(nbytes))
        return inboxes, list(map(_memory_of, inboxes))

    def _connection_for(self, buffer: Tensor) -> _Connection | None:
        return self._connection if buffer.nbytes >= _SMALLEST_BYTES and self.world_size > 1 else None

    @cached_property
    def _connection(self) -> _Connection | None:
        """Connect to all peers on first use. It is None unless each rank can reach all the others."""
        own, reason = None, "the ranks are not on one host, or one has no shared memory"
        if self.world_size > _MAX_RANKS:
            self._fall_back(f"it serves at most {_MAX_RANKS} ranks")
            return None
        row = [0] * (1 + len(Address._fields) + 2 * self.world_size)
        try:
            require_descriptors(_DESCRIPTORS_PER_RANK * self.world_size)
            outboxes = create_segment(2 * _OUTBOX_BYTES).chunk(2)
            own = _Connection([(_memory_of(box), locate_segment(box)) for box in outboxes], Pipes(self.group))
            network = os.stat("/proc/self/ns/net").st_ino
            row = [network, *locate_segment(outboxes[0]), *own.pipes.description]
        except OSError as error:
            own, reason = None, str(error)
        rows = self._all_gather_over_gloo(row)
        peers = [rows[rank] for rank in self._peers]
        all_agree = all(theirs[0] == row[0] for theirs in rows)
        reaches_all = own is not None and all_agree and _connect_to_peers(own, peers)
        if all(flag for (flag,) in self._all_gather_over_gloo([reaches_all])) and own is not None:
            own.pipes.close_spare_ends()
            return own
        self._fall_back(reason)
        return None

    def _fall_back(self, reason: str) -> None:
        self._has_fallen_back = True
        self._warn(reason)

    def _all_gather_over_gloo(self, row: Sequence[int]) -> list[list[int]]:
        rows = torch.tensor([row] * self.world_size, dtype=torch.int64, device="cpu")
        self._all_gather_by_doubling(rows.view(-1), even_bounds(rows.numel(), self.world_size))
        return rows.tolist()

    def _warn(self, reason: str) -> None:
        if self.warns_on_fallback:
            warnings.warn(f"`transport='shared_memory'` gives way to 'p2p': {reason}.", stacklevel=1)


class AutomaticTransport(SharedMemoryTransport):
    """What `transport="auto"` means on the CPU: shared memory that falls back without a warning."""

    warns_on_fallback = False


class Pipes:
    """An all-gather of a few integers between the ranks of a host, with one pipe for each pair.

    It fails as the process group does: when a peer has gone, after the group's timeout, or once it is
    severed.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        if "gloo" not in dist.get_backend_config(group):
            raise OSError("it needs Gloo")
        self._timeout = cast(Any, group._get_backend(torch.device("cpu"))).options._timeout
        self._files, self._spare_ends = ExitStack(), ExitStack()
        self._inboxes: dict[int, int] = {}
        self._outboxes: list[int] = []
        self._pollers = [select.poll() for _ in range(group.size())]
        self._is_unfinished = False
        self.description: list[int] = []
        """For each rank, the descriptor and the inode of the pipe that it writes to."""
        weakref.finalize(self, self._files.close).atexit = False
        self._files.push(self._spare_ends)
        for rank in range(group.size()):
            self._inboxes[rank], spare = os.pipe()
            self._files.callback(os.close, self._inboxes[rank])
            self._spare_ends.callback(os.close, spare)
            self._pollers[rank].register(self._inboxes[rank], select.POLLIN)
            self.description += [spare, os.fstat(spare).st_ino]

    def connect(self, pid: int, description: Sequence[int]) -> None:
        """Open the pipe to a peer, given that peer's `description`."""
        descriptor, inode = description[2 * self._group.rank() :][:2]
        self._outboxes.append(open_peers_file(pid, descriptor, f"pipe:[{inode}]", os.O_WRONLY))
        self._files.callback(os.close, self._outboxes[-1])

    def close_spare_ends(self) -> None:
        """Call it once all ranks have connected. Then a pipe ends when its peer and the peer's forks do."""
        self._spare_ends.close()

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """Wrap several `tell`s. If a rank stops midway, peers must not take its next message for the rest."""
        try:
            yield
        except BaseException:
            self._is_unfinished = True
            self._files.close()
            raise

    def tell(self, row: Sequence[int]) -> list[tuple[int, ...]]:
        """Send `row` to all ranks, wait for theirs, and return them in the order of the ranks."""
        form, own = struct.Struct(f"{len(row)}q"), self._group.rank()
        message = form.pack(*row)
        deadline = time.monotonic() + self._timeout.total_seconds()
        try:
            if self._is_unfinished:
                raise OSError("an earlier collective failed")
            self._is_unfinished = True  # It stays set if an interrupt leaves a message unread.
            for outbox in self._outboxes:
                os.write(outbox, message)
            rows = [
                form.unpack(message if rank == own else self._receive(rank, form.size, deadline))
                for rank in self._inboxes
            ]
            self._is_unfinished = False
            return rows
        except OSError as error:
            self._files.close()
            raise PeersLostError(
                f"Rank {self._group.rank()} lost its peers in a collective: {error}."
            ) from error

    def _receive(self, rank: int, size: int, deadline: float) -> bytes:
        while self._group not in severed:
            if self._pollers[rank].poll(_POLL_MILLISECONDS):
                if message := os.read(self._inboxes[rank], size):
                    return message
                raise OSError(f"rank {rank} has gone")
            if time.monotonic() > deadline:
                raise TimeoutError(f"rank {rank} did not come within the timeout")
        raise OSError("another rank has failed")


class Remote:
    """A peer's buffer, in which positions count bytes."""

    def __init__(self, address: Address) -> None:
        self._offset = address.offset
        name = f"/memfd:{_name(address.token)} "
        self._descriptor = open_peers_file(address.pid, address.descriptor, name, os.O_RDWR)
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def read(self, position: int, target: memoryview) -> None:
        self._copy(os.preadv, position, target)

    def write(self, position: int, source: memoryview) -> None:
        self._copy(os.pwritev, position, source)

    def _copy(self, call: Callable[..., int], position: int, rest: memoryview) -> None:
        while rest:
            if not (done := call(self._descriptor, [rest], self._offset + position)):
                raise OSError("a peer's buffer ended early")
            position, rest = position + done, rest[done:]


def _memory_of(flat: Tensor) -> memoryview:
    return flat.detach().view(torch.uint8).numpy().data


def _connect_to_peers(own: _Connection, rows: Sequence[Sequence[int]]) -> bool:
    try:
        for _, pid, descriptor, token, offset, *description in rows:
            Remote(Address(pid, descriptor, token, offset))
            own.pipes.connect(pid, description)
    except OSError:
        return False
    return True


def _open(rank: int, address: Address) -> Remote:
    try:
        return Remote(address)
    except (FileNotFoundError, PermissionError, ProcessLookupError) as error:
        raise PeersLostError(f"Rank {rank} has gone in the middle of a collective.") from error


def create_segment(nbytes: int) -> Tensor:
    """Return zeroed, shared bytes, or raise `OSError`. They are reserved, so a write cannot lack memory."""
    if not hasattr(os, "memfd_create"):
        raise OSError("it needs Linux")
    if len(_segments) * _DESCRIPTORS_PER_SEGMENT >= os.sysconf("SC_OPEN_MAX"):
        raise OSError("the limit on open files is too low")
    token = secrets.randbits(63)
    descriptor = os.memfd_create(_name(token))
    try:
        os.fchmod(descriptor, 0o600)
        os.posix_fallocate(descriptor, 0, nbytes)
        mapped, start = _map_in_huge_pages(descriptor, nbytes)
    except OSError:
        os.close(descriptor)
        raise
    with torch.inference_mode(False):
        tensor = torch.frombuffer(mapped, dtype=torch.uint8, count=nbytes, offset=start)
    address = _segments[tensor.data_ptr()] = Address(os.getpid(), descriptor, token)
    weakref.finalize(mapped, _forget, tensor.data_ptr(), address).atexit = False
    return tensor


def _map_in_huge_pages(descriptor: int, nbytes: int) -> tuple[mmap.mmap, int]:
    """Map a memory file, and return the mapping with the position at which the file starts in it.

    The kernel copies from a file page by page, which with huge pages is three times as fast. Linux 6.1 gives
    them on request, but only to an aligned mapping, for which Python's `mmap` has no argument.
    """
    if nbytes < _HUGE_PAGE_BYTES:
        return mmap.mmap(descriptor, nbytes), 0
    reserved = mmap.mmap(-1, nbytes + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(reserved))
    start = -address % _HUGE_PAGE_BYTES
    place = ctypes.c_void_p(address + start), ctypes.c_size_t(nbytes)
    access = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if ctypes.CDLL(None, use_errno=True).mmap(*place, *access, descriptor, ctypes.c_long(0)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with suppress(OSError):
        reserved.madvise(_MADV_COLLAPSE, start, nbytes - nbytes % _HUGE_PAGE_BYTES)
    return reserved, start


def require_descriptors(count: int) -> None:
    """Raise `OSError` unless `count` descriptors are free, besides those that segments may take."""
    limit = os.sysconf("SC_OPEN_MAX")
    if len(os.listdir("/proc/self/fd")) + count + 2 * limit // _DESCRIPTORS_PER_SEGMENT > limit:
        raise OSError("the limit on open files is too low")


def locate_segment(tensor: Tensor) -> Address:
    start = tensor.untyped_storage().data_ptr()
    address = _segments.get(start, Address())
    if address.pid != os.getpid():  # A forked process has its parent's table.
        return Address()
    return address._replace(offset=tensor.data_ptr() - start)


def open_peers_file(pid: int, descriptor: int, name: str, flags: int) -> int:
    """Open a peer's descriptor only if its file has that `name`, since the numbers may mean another file."""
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
