"""Where the rendezvous store is, and how to host it or reach it."""

import errno
import os
import socket
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from lightning_dp.cli.launch.job import LaunchError, listen, resolve, say

PATIENCE_SECONDS = 300.0
"""For a store that is not up yet, and for a silent host while the run is not over."""
_TIMEOUT = timedelta(seconds=10)


@dataclass(frozen=True)
class FilePlace:
    path: Path

    def __str__(self) -> str:
        return f"file://{self.path}"

    def connect(self) -> dist.Store:
        self.path.open("ab").close()  # torch would wait for minutes for a folder that is missing
        return dist.FileStore(str(self.path), -1)


@dataclass(frozen=True)
class TcpPlace:
    address: str
    port: int

    def __str__(self) -> str:
        return f"[{self.address}]:{self.port}" if ":" in self.address else f"{self.address}:{self.port}"

    def connect(self) -> dist.Store:
        # torch prints a stack trace for each attempt that fails.
        socket.create_connection((self.address, self.port), _TIMEOUT.total_seconds()).close()
        return dist.TCPStore(self.address, self.port, timeout=_TIMEOUT)

    def host(self) -> dist.TCPStore:
        """Without a socket of ours, torch would listen on all interfaces."""
        try:
            listener = listen(self.address, self.port)
        except OSError as error:
            other = "another port" if error.errno == errno.EADDRINUSE else "an address of this host"
            raise LaunchError(
                f"cannot host the store at {self}: {os.strerror(error.errno or 0)}. Give --store {other}, "
                "or pass --external-store or this host's --node-rank if the store runs already."
            ) from error
        port = listener.getsockname()[1]
        return dist.TCPStore(
            self.address,
            port,
            is_master=True,
            timeout=_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )


Place = FilePlace | TcpPlace


def parse_place(text: str) -> Place:
    if text.startswith("file://"):
        return FilePlace(Path(text.removeprefix("file://")).absolute())
    host, _, port = text.removeprefix("tcp://").rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise LaunchError(f"--store must be HOST:PORT or file:///PATH, not '{text}'.")
    return TcpPlace(resolve(host.strip("[]")), int(port))


def wait_for(place: Place) -> dist.Store:
    """Hosts may start in any order."""
    deadline, has_said = time.monotonic() + PATIENCE_SECONDS, False
    while True:
        try:
            return place.connect()
        except (OSError, RuntimeError) as error:
            if isinstance(place, FilePlace) or time.monotonic() > deadline:
                reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
                raise LaunchError(f"cannot reach the store at {place}: {reason}.") from error
        if not has_said:
            say(f"waiting up to {PATIENCE_SECONDS:g} s for the store at {place}.")
            has_said = True
        time.sleep(0.5)
