"""Short messages between the ranks of a host.

Gloo would pass each through a third thread, which spins whenever the ranks have no core to spare.
"""

import os
import select
import struct
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from lightning_dp.comm.errors import PeersLostError
from lightning_dp.comm.segments import open_peers_file

_GLANCE_MILLISECONDS = 200

MOST_VALUES = 512
"""In a message. Linux delivers a write of 4 KiB whole."""

severed: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()
"""The groups whose collectives must fail."""


class Pipes:
    """They fail as the group does: when a peer has gone, after its timeout, or once it is severed."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        if "gloo" not in dist.get_backend_config(group):
            raise OSError("it needs Gloo")
        self._timeout = cast(Any, group._get_backend(torch.device("cpu"))).options._timeout
        self._files, self._spare_ends = ExitStack(), ExitStack()
        self._inboxes: dict[int, int] = {}
        self._outboxes: list[int] = []
        self._arrivals = [select.poll() for _ in range(group.size())]
        self._is_unfinished = False
        self.description: list[int] = []
        """For each rank, the descriptor and the inode of the pipe that it writes to."""
        weakref.finalize(self, self._files.close).atexit = False
        self._files.push(self._spare_ends)
        for rank in range(group.size()):
            self._inboxes[rank], spare = os.pipe()
            self._files.callback(os.close, self._inboxes[rank])
            self._spare_ends.callback(os.close, spare)
            self._arrivals[rank].register(self._inboxes[rank], select.POLLIN)
            self.description += [spare, os.fstat(spare).st_ino]

    def connect(self, pid: int, description: Sequence[int]) -> None:
        """To a peer, by its `description`."""
        descriptor, inode = description[2 * self._group.rank() :][:2]
        self._outboxes.append(open_peers_file(pid, descriptor, f"pipe:[{inode}]", os.O_WRONLY))
        self._files.callback(os.close, self._outboxes[-1])

    def seal(self) -> None:
        """Once all have connected. From then on a pipe ends when its peer and the peer's forks do."""
        self._spare_ends.close()

    @contextmanager
    def conversation(self) -> Iterator[None]:
        """Several `tell`s. If one rank breaks off, its peers must not take what it says next for the rest."""
        try:
            yield
        except BaseException:
            self._is_unfinished = True
            self._files.close()
            raise

    def tell(self, row: Sequence[int], patience: timedelta | None = None) -> list[tuple[int, ...]]:
        """Every rank's `row`, once all have come here."""
        form, own = struct.Struct(f"{len(row)}q"), self._group.rank()
        message = form.pack(*row)
        deadline = time.monotonic() + (patience or self._timeout).total_seconds()
        try:
            if self._is_unfinished:
                raise OSError("an earlier collective failed")
            self._is_unfinished = True  # also if an interrupt leaves a message unread
            for outbox in self._outboxes:
                os.write(outbox, message)
            rows = [
                form.unpack(message if rank == own or not row else self._receive(rank, form.size, deadline))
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
            if self._arrivals[rank].poll(_GLANCE_MILLISECONDS):
                if message := os.read(self._inboxes[rank], size):
                    return message
                raise OSError(f"rank {rank} has gone")
            if time.monotonic() > deadline:
                raise TimeoutError(f"rank {rank} did not come within the timeout")
        raise OSError("another rank has failed")
