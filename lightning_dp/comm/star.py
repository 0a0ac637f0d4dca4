"""Connections from each rank of a group to its first, the hub, that carry lines of JSON.

They work when the process groups do not, and tell at once that a process has ended. The rendezvous store
would do neither: it lives in rank 0, and a call to a stopped one blocks.
"""

import json
import os
import secrets
import selectors
import socket
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.segments import require_descriptors
from lightning_dp.comm.topology import is_large

HUB = 0
_LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = 10.0
_SEND_SECONDS = 1.0

_stars: "weakref.WeakSet[Star]" = weakref.WeakSet()


class Star:
    def __init__(self, links: dict[int, socket.socket]) -> None:
        self._links = links
        self._unread = dict.fromkeys(links, b"")
        self._selector = selectors.DefaultSelector()
        for rank, link in links.items():
            link.settimeout(_SEND_SECONDS)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._selector.register(link, selectors.EVENT_READ, rank)
        self._waker, self._woken = socket.socketpair()
        self._selector.register(self._woken, selectors.EVENT_READ)
        _stars.add(self)

    @classmethod
    def connect(cls, control: ControlPlane, main_address: str | None) -> "Star | None":
        """Call it after a meeting. `main_address` is None on one host. Gives all ranks None if one fails."""
        links: dict[int, socket.socket] = {}
        listener = invitation = None
        if control.rank == HUB:
            with suppress(OSError):
                if is_large(control.world_size) and sys.platform == "linux":
                    require_descriptors(control.world_size)  # or training would run out of them later
                listener, host = _listen(main_address, control.world_size)
                invitation = (host, listener.getsockname()[1], secrets.token_hex(16))
        if (invitation := control.share(invitation, HUB)) is None:
            return None
        host, port, token = invitation
        with suppress(OSError):
            if listener is None:
                link = socket.create_connection((host, port), _CONNECT_SECONDS)
                link.sendall(token.encode() + control.rank.to_bytes(4, "big"))
                links[HUB] = link
            else:
                with listener:
                    links = _accept(listener, token.encode(), control.world_size - 1)
        return cls(links) if control.first_rank(not links) is None else None

    def send(self, rank: int, message: Any) -> None:
        with suppress(OSError):  # `receive` tells of the loss
            self._links[rank].sendall(json.dumps(message).encode() + b"\n")

    def wake(self) -> None:
        """End another thread's wait in `receive`."""
        self._waker.send(b"!")

    def receive(self, seconds: float | None) -> Iterator[tuple[int, Any]]:
        """Wait for messages and give each with its sender. None says that the sender's process has ended."""
        for key, _ in self._selector.select(seconds):
            if key.fileobj is self._woken:
                self._woken.recv(2**10)
                continue
            rank, data = key.data, b""
            with suppress(OSError):
                data = self._links[rank].recv(2**16)
            *lines, self._unread[rank] = (self._unread[rank] + data).split(b"\n")
            yield from ((rank, json.loads(line)) for line in lines)
            if not data:
                self._selector.unregister(key.fileobj)
                yield rank, None


def _listen(main_address: str | None, backlog: int) -> tuple[socket.socket, str]:
    """A listener, and the name by which the other ranks reach it."""
    if main_address is None:
        return socket.create_server((_LOOPBACK, 0), backlog=backlog), _LOOPBACK
    family, kind, _, _, address = socket.getaddrinfo(main_address, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # sends nothing, but chooses the interface
        own = probe.getsockname()[0]
    if not ip_address(own).is_loopback or own == main_address:
        return socket.create_server((own, 0), family=family, backlog=backlog), own
    # This is the main host, which knows its name as a loopback address. The others know better.
    return socket.create_server(("", 0), family=family, backlog=backlog), main_address


def _accept(listener: socket.socket, token: bytes, count: int) -> dict[int, socket.socket]:
    links: dict[int, socket.socket] = {}
    deadline = time.monotonic() + 2 * _CONNECT_SECONDS
    while len(links) < count:
        listener.settimeout(max(deadline - time.monotonic(), 1e-3))
        link, _ = listener.accept()
        link.settimeout(_CONNECT_SECONDS)
        with suppress(OSError), link.makefile("rb") as stream:
            if (greeting := stream.read(len(token) + 4)).startswith(token):
                links[int.from_bytes(greeting[len(token) :], "big")] = link
    return links


def _close_in_child() -> None:
    """A loader's worker would keep its rank's connections open, and so hide the rank's death."""
    for star in _stars:
        for link in star._links.values():
            link.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
