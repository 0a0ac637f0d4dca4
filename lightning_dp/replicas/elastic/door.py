"""Finds out which replicas can reach each other, since all may reach the store across a partition."""

import socket
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from lightning_dp.replicas.elastic.ledger import Beat


class Door:
    """A port at which a replica only accepts connections and closes them. Without an address it has none."""

    def __init__(self, beat: Beat, address: str | None, seconds: float) -> None:
        self._beat, self._seconds = beat, seconds
        self._listener: socket.socket | None = None
        self._knocking: threading.Thread | None = None
        if address is not None:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            self._listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
            self._listener.setblocking(False)
            beat.door = [*self._listener.getsockname()[:2]]

    def tend(self) -> None:
        with suppress(OSError):
            while self._listener is not None:
                self._listener.accept()[0].close()

    def knock(self, others: Sequence[Beat], occasion: int) -> None:
        """In the background. The beat gets the result."""

        def knock_at_all() -> None:
            with ThreadPoolExecutor() as pool:
                opened = list(pool.map(self._opens, others))
            self._beat.unreachable = [
                b.token for b, is_open in zip(others, opened, strict=True) if not is_open
            ]
            self._beat.knocked = occasion

        if self._knocking is None or not self._knocking.is_alive():
            self._knocking = threading.Thread(target=knock_at_all, daemon=True)
            self._knocking.start()

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()

    def _opens(self, other: Beat) -> bool:
        try:
            if other.door:
                socket.create_connection((other.door[0], other.door[1]), self._seconds).close()
        except OSError:
            return False
        return True
