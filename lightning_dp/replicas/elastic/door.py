"""What the store cannot tell: which replicas reach each other, and that a silent one has ended."""

import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from lightning_dp.replicas.elastic.ledger import Beat

_SECONDS_BETWEEN_LOOKS = 0.5


class Door:
    """A port at which a replica only accepts connections and closes them. Without an address it has none."""

    def __init__(self, beat: Beat, address: str | None, seconds: float) -> None:
        self._beat, self._seconds = beat, seconds
        self._listener: socket.socket | None = None
        self._knocking: threading.Thread | None = None
        self._looked_at = 0.0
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
        """The beat gets the result."""

        def report(errors: dict[str, OSError]) -> None:
            self._beat.unreachable = list(errors)
            self._beat.knocked = occasion

        self._in_background(others, report)

    def look_after(self, silent: Sequence[Beat], dead: set[str]) -> None:
        """A refusal shows that a process has ended, long before its silence would."""

        def report(errors: dict[str, OSError]) -> None:
            dead.update(token for token, error in errors.items() if isinstance(error, ConnectionRefusedError))

        if silent and time.monotonic() - self._looked_at > _SECONDS_BETWEEN_LOOKS:
            self._looked_at = time.monotonic()
            self._in_background(silent, report)

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()

    def _in_background(self, others: Sequence[Beat], report: Callable[[dict[str, OSError]], None]) -> None:
        def try_all() -> None:
            with ThreadPoolExecutor() as pool:
                errors = zip(others, pool.map(self._try, others), strict=True)
                report({other.token: error for other, error in errors if error is not None})

        if self._knocking is None or not self._knocking.is_alive():
            self._knocking = threading.Thread(target=try_all, daemon=True)
            self._knocking.start()

    def _try(self, other: Beat) -> OSError | None:
        try:
            if other.door:
                socket.create_connection((other.door[0], other.door[1]), self._seconds).close()
        except OSError as error:
            return error
        return None
