"""TCP connections between ranks that do not go through Gloo.

Gloo passes each message through a thread of its own, and sends only to a peer that has announced its buffer.
For the few integers of a negotiation that takes many times as long as a write and a read by the caller.
"""

import os
import select
import socket
import struct
import sys
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_dp.comm.errors import PeersLostError
from lightning_dp.comm.streams import yield_to_workers
from lightning_dp.comm.user_collectives import severed

LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = 10.0
_POLL_MILLISECONDS = 200
_SPIN_SECONDS = 0.002  # Most waits are shorter, and a core that has gone idle is slow to wake.
_GET_INTERFACE_ADDRESS = 0x8915  # Linux's SIOCGIFADDR
_connections: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def dial(address_and_token: tuple[str, int, str], number: int) -> socket.socket:
    """Connect to a rank that calls `accept`, which will know this connection by its `number`."""
    host, port, token = address_and_token
    connection = _own(socket.create_connection((host, port), _CONNECT_SECONDS))
    connection.sendall(token.encode() + number.to_bytes(4, "big"))
    return connection


def accept(listener: socket.socket, token: str, count: int) -> dict[int, socket.socket]:
    """Wait for `count` connections that know the token, and return them by their numbers."""
    connections: dict[int, socket.socket] = {}
    deadline = time.monotonic() + 2 * _CONNECT_SECONDS
    while len(connections) < count:
        listener.settimeout(max(deadline - time.monotonic(), 1e-3))
        connection = _own(listener.accept()[0])
        connection.settimeout(_CONNECT_SECONDS)
        with suppress(OSError), connection.makefile("rb", buffering=len(token) + 4) as stream:
            if (greeting := stream.read(len(token) + 4)).startswith(token.encode()):
                connections[int.from_bytes(greeting[len(token) :], "big")] = connection
    return connections


def listen_like_gloo(host: str | None) -> socket.socket:
    """Listen on a free port of `host`. None stands for the address that Gloo uses, by the same rule."""
    if host is None and (interface := os.environ.get("GLOO_SOCKET_IFNAME")):
        host = _address_of(interface.split(",")[0])
    family, *_, address = socket.getaddrinfo(host or socket.gethostname(), 0, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family)


def _address_of(interface: str) -> str:
    if sys.platform != "linux":
        raise OSError("an interface's address is known only on Linux")
    import fcntl

    with socket.socket() as probe:
        reply = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, struct.pack("40s", interface.encode()))
    return socket.inet_ntoa(reply[20:24])


class NeighbourSockets:
    """Carries lists of integers to the ranks that are a power of two behind. See Note [Neighbours].

    It fails as the process group does: when a peer has gone, after the group's timeout, or once the group is
    severed.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        outgoing: Mapping[int, socket.socket],
        incoming: Mapping[int, socket.socket],
    ) -> None:
        """The keys are the distances to the neighbours."""
        self._group = weakref.ref(group)
        self._outgoing, self._incoming = outgoing, incoming
        backend: Any = group._get_backend(torch.device("cpu"))
        self._timeout: timedelta = backend.options._timeout
        self._count = 0
        connections = [*outgoing.values(), *incoming.values()]
        for connection in connections:
            connection.setblocking(False)
        self._close = weakref.finalize(self, _close_all, connections)
        self._close.atexit = False

    def shift(self, values: Sequence[int], distance: int, patience: timedelta | None) -> list[int]:
        """Send `values` to the rank that is `distance` behind, and return those of the one as far ahead."""
        self._count += 1
        # The header reveals a message that an interrupt has left unread, which must not pass for the next.
        header, form = [self._count, len(values)], f"<{2 + len(values)}q"
        try:
            reply = self._swap(struct.pack(form, *header, *values), distance, patience or self._timeout)
            received = list(struct.unpack(form, reply))
            if received[:2] != header:
                raise OSError("an earlier exchange was interrupted")
        except OSError as error:
            self._close()  # which ends the neighbours' waits too
            raise PeersLostError(f"This rank lost its peers in a collective: {error}.") from error
        return received[2:]

    def _swap(self, message: bytes, distance: int, patience: timedelta) -> bytes:
        outgoing, incoming = self._outgoing[distance], self._incoming[distance]
        start = time.monotonic()
        with suppress(BlockingIOError):  # Otherwise a rank that has given up would seem to be waiting.
            outgoing.recv(1)
            raise OSError("another rank has gone")
        unsent, reply = message, b""
        while self._group() not in severed:
            with suppress(BlockingIOError):
                unsent = unsent and unsent[outgoing.send(unsent) :]
            with suppress(BlockingIOError):
                if missing := len(message) - len(reply):
                    if not (part := incoming.recv(missing)):
                        raise OSError("another rank has gone")
                    reply += part
            if not unsent and len(reply) == len(message):
                return reply
            if time.monotonic() - start < _SPIN_SECONDS:
                yield_to_workers()
                continue
            poller = select.poll()
            if unsent:
                poller.register(outgoing, select.POLLOUT)
            if len(reply) < len(message):
                poller.register(incoming, select.POLLIN)
            if not poller.poll(_POLL_MILLISECONDS) and time.monotonic() - start > patience.total_seconds():
                raise TimeoutError("another rank did not come within the timeout")
        raise OSError("another rank has failed")


def _own(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _connections.add(connection)
    return connection


def _close_all(connections: Sequence[socket.socket]) -> None:
    for connection in connections:
        connection.close()


if hasattr(os, "register_at_fork"):
    # A forked loader worker would keep its rank's connections open, and so hide the rank's death.
    os.register_at_fork(after_in_child=lambda: _close_all(list(_connections)))
