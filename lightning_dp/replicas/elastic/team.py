"""A Gloo group for one set of members, which any thread can break, and which is then built anew."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_dp.comm import messages
from lightning_dp.comm.p2p import P2PTransport
from lightning_dp.comm.transport import Traffic
from lightning_dp.comm.trees import leaves, map_leaves
from lightning_dp.replicas.elastic.roll import PREFIX
from lightning_dp.replicas.elastic.store import Line
from lightning_dp.replicas.link import HOST

_PIECE_BYTES = 2**22
_POLL_SECONDS = 0.005
_UNUSED_TAG = 2**20


def gloo_options(address: str, timeout: timedelta) -> Any:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
    options._timeout = timeout
    return options


class _Transfer(NamedTuple):
    work: dist.Work
    seconds: float

    def wait(self) -> None:
        self.work.wait(timedelta(seconds=self.seconds))


class Team:
    """Has as much of a process group as the transport and the messages use."""

    def __init__(self, members: Sequence[str], token: str, seconds: float) -> None:
        self.members = sorted(members, key=lambda member: (len(member), member))
        self.seconds = seconds
        """How long a piece may take."""
        self.bytes_sent = 0
        self._rank = self.members.index(token)
        self._broken = threading.Event()
        self._backend: Any = None
        self._created = time.monotonic()
        self.transport = P2PTransport(cast(dist.ProcessGroup, self), HOST, Traffic())

    @property
    def is_broken(self) -> bool:
        return self._broken.is_set()

    @property
    def is_overdue(self) -> bool:
        """Whether it should have connected by now."""
        return self._backend is None and self.size() > 1 and time.monotonic() - self._created > self.seconds

    def connect(self, line: Line, number: int, address: str | None) -> None:
        if self._backend is not None or self.size() == 1:
            return
        self._store = _Addresses(line, f"{PREFIX}team/{number}/", self._broken, self.seconds)
        timeout = timedelta(seconds=self.seconds)
        options = timeout if address is None else gloo_options(address, timeout)
        self._backend = dist.ProcessGroupGloo(self._store, self._rank, self.size(), options)
        if self.is_broken:
            self.sever()

    def sever(self) -> None:
        """Gloo has no abort, but a wait that times out closes all connections."""
        self._broken.set()
        for peer in self.peers if self._backend is not None else ():
            with suppress(RuntimeError):
                work = self._backend.recv([torch.empty(1, device=HOST)], peer, _UNUSED_TAG)
                work.wait(timedelta(milliseconds=1))

    @property
    def peers(self) -> list[int]:
        return [rank for rank in range(self.size()) if rank != self._rank]

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return len(self.members)

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> _Transfer:
        return _Transfer(self._backend.send(tensors, peer, tag), self.seconds)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> _Transfer:
        return _Transfer(self._backend.recv(tensors, peer, tag), self.seconds)

    def share_all(self, message: Any) -> dict[str, Any]:
        received = self._exchange(dict.fromkeys(self.peers, message), self.peers)
        return {member: received.get(rank, message) for rank, member in enumerate(self.members)}

    def send_tree(self, tree: Any, member: str) -> None:
        """Plain data in one message, and then the tensors in pieces, with no second copy of them all."""

        def outline(_: Any, leaf: Any) -> Any:
            return (
                {"tensor of": leaf.new_empty(0), "shape": [*leaf.shape]} if isinstance(leaf, Tensor) else leaf
            )

        peer = self.members.index(member)
        self._exchange({peer: map_leaves(outline, tree)}, [])
        for tensor in (leaf for _, leaf in leaves(tree) if isinstance(leaf, Tensor)):
            for piece in _pieces(tensor.detach().to(HOST).contiguous()):
                self.send([piece], peer, 0).wait()
            self.bytes_sent += tensor.nbytes

    def receive_tree(self, member: str) -> Any:
        peer = self.members.index(member)

        def filled(node: Any) -> Any:
            if isinstance(node, list | tuple):
                return type(node)(map(filled, node))
            if not isinstance(node, dict):
                return node
            if "tensor of" not in node:
                return {key: filled(value) for key, value in node.items()}
            tensor = node["tensor of"].new_empty(node["shape"])
            for piece in _pieces(tensor):
                self.recv([piece], peer, 0).wait()
            return tensor

        return filled(self._exchange({}, [peer])[peer])

    def _exchange(self, outgoing: dict[int, Any], sources: Sequence[int]) -> dict[int, Any]:
        return messages.exchange(cast(dist.ProcessGroup, self), outgoing, sources, HOST)


def _pieces(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.view(-1).view(torch.uint8).split(_PIECE_BYTES) if tensor.numel() else ()


class _Addresses(dist.Store):
    """Where Gloo's ranks find each other. Unlike a store's, its waits end when the team is broken."""

    def __init__(self, line: Line, prefix: str, broken: threading.Event, seconds: float) -> None:
        super().__init__()
        self._line, self._prefix, self._broken, self._seconds = line, prefix, broken, seconds

    def set(self, key: str, value: Any) -> None:
        self._line.call(lambda store: store.set(self._prefix + key, value))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._line.call(lambda store: store.get(self._prefix + key))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        deadline = time.monotonic() + self._seconds
        while not self._line.call(lambda store: store.check([self._prefix + key for key in keys])):
            if self._broken.wait(_POLL_SECONDS) or time.monotonic() > deadline:
                raise RuntimeError("A replica did not come to the exchange.")
