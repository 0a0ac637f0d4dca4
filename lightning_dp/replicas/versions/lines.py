"""The connections of asynchronous training: Gloo groups of its own, and lines of JSON on one of them."""

import json
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lightning_dp.comm.topology import connect, open_group

_FRAME_BYTES = 2**14
_FOR_EVER = timedelta(days=365)  # a line is silent during validation, however long that takes


class VersionGroups(NamedTuple):
    messages: dist.ProcessGroup
    gradients: dist.ProcessGroup
    """Apart, so that no message queues behind a gradient."""


@lru_cache(maxsize=1)
def open_version_groups(world: dist.ProcessGroup, timeout: timedelta | None) -> VersionGroups:
    groups = VersionGroups(*(open_group(name, timeout) for name in VersionGroups._fields))
    connect(groups.messages, [0] if world.rank() else range(1, world.size()))
    return groups


class Line:
    """To one peer. One thread may send while another receives. A short message is one Gloo send."""

    def __init__(self, group: dist.ProcessGroup, peer: int) -> None:
        self._group, self._peer = group, peer
        self._bytes = bytearray(_FRAME_BYTES)
        self._frame = torch.frombuffer(self._bytes, dtype=torch.uint8)
        self._sending: dist.Work | None = None

    def send(self, message: Any) -> None:
        text = bytearray(json.dumps(message).encode() + b"\n")
        for start in range(0, len(text), _FRAME_BYTES):
            self.flush()
            frame = torch.frombuffer(text[start : start + _FRAME_BYTES], dtype=torch.uint8)
            self._sending = self._group.send([frame], self._peer, 0)

    def flush(self) -> None:
        sending, self._sending = self._sending, None
        if sending is not None:
            sending.wait()

    def receive(self) -> Any:
        text = bytearray()
        while True:
            self._group.recv([self._frame], self._peer, 0).wait(_FOR_EVER)  # Gloo fills as much as was sent
            if (end := self._bytes.find(b"\n")) >= 0:
                return json.loads(text + self._bytes[:end])
            text += self._bytes
