"""Access to the rendezvous store: a client whose calls always end, and a store in a folder."""

import os
import queue
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import torch.distributed as dist

_T = TypeVar("_T")
_VERSIONS_KEPT = 8
_SECONDS_KEPT = 7 * 24 * 3600


class StoreUnreachableError(RuntimeError):
    """A call to the store has failed, or has had no answer in time."""


class StoreClient:
    """Calls the store with a time limit, and reconnects after a failure.

    torch's client blocks for as long as TCP does, so a thread makes the calls, and is abandoned if it hangs.
    """

    def __init__(self, connect: Callable[[], dist.Store], seconds: float) -> None:
        self._connect, self._seconds = connect, seconds
        self._lock = threading.Lock()
        self._calls: queue.SimpleQueue[Any] | None = None
        self._thread: threading.Thread | None = None

    def call(self, action: Callable[[dist.Store], _T]) -> _T:
        with self._lock:
            if self._calls is None:
                self._calls = queue.SimpleQueue()
                self._thread = threading.Thread(target=self._serve, args=(self._calls,), daemon=True)
                self._thread.start()
            result: Future[_T] = Future()
            self._calls.put((action, result))
            try:
                return result.result(self._seconds)
            except Exception as error:
                self._calls.put(None)
                self._calls = None
                raise StoreUnreachableError(str(error).partition("\n")[0] or "it gave no answer") from None

    def close(self) -> None:
        with self._lock:
            if self._calls is not None and self._thread is not None:
                self._calls.put(None)
                self._calls = None
                self._thread.join(self._seconds)

    def _serve(self, calls: "queue.SimpleQueue[Any]") -> None:
        store = None
        for action, result in iter(calls.get, None):
            try:
                store = store or self._connect()
                result.set_result(action(store))
            except Exception as error:
                result.set_exception(error)


class FolderStore:
    """A store for the replicas of one host, which needs no server process and no locks.

    torch's `FileStore` locks its file, so a replica that froze in the middle of a call would stop all others.
    Here a key is a folder of numbered versions. A hard link adds the next one, and fails if that exists.
    Only the methods that the coordinator calls are implemented. An empty value means that the key is unset.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, key: str) -> bytes:
        return self._latest(key)[1]

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return list(map(self.get, keys))

    def check(self, keys: list[str]) -> bool:
        return all(map(self.get, keys))

    def set(self, key: str, value: str | bytes) -> None:
        while not self._put(key, self._latest(key)[0] + 1, value):
            pass

    def delete_key(self, key: str) -> None:
        self.set(key, b"")

    def compare_set(self, key: str, expected: str, value: str) -> bytes:
        version, present = self._latest(key)
        if present == expected.encode():
            self._put(key, version + 1, value)
        return self.get(key)

    def _place(self, key: str) -> Path:
        return self._folder / quote(key, safe="")

    def _latest(self, key: str) -> tuple[int, bytes]:
        place = self._place(key)
        while place.exists():
            version = max((int(name) for name in os.listdir(place) if name.isdecimal()), default=0)
            with suppress(FileNotFoundError):  # A newer version has replaced it in the meantime.
                return version, (place / str(version)).read_bytes() if version else b""
        return 0, b""

    def _put(self, key: str, version: int, value: str | bytes) -> bool:
        """Return whether the version was new. A writer far behind may recreate one, which readers ignore."""
        place = self._place(key)
        place.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=place) as draft:
            draft.write(value.encode() if isinstance(value, str) else value)
            draft.flush()
            try:
                os.link(draft.name, place / str(version))
            except FileExistsError:
                return False
        (place / str(version - _VERSIONS_KEPT)).unlink(missing_ok=True)
        return True


def folder_for(job: str) -> Path:
    """Make the job's folder, where only this user can reach it, and remove the folders of old jobs."""
    root = Path(tempfile.gettempdir(), f"lightning_dp-{os.getuid()}")
    root.mkdir(0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid() or root.is_symlink():
        raise PermissionError(f"'{root}' is not a folder of this user's. Set `TMPDIR` to another place.")
    for other in root.iterdir():
        with suppress(OSError):
            if time.time() - max(path.stat().st_mtime for path in (other, *other.iterdir())) > _SECONDS_KEPT:
                shutil.rmtree(other)
    (root / job).mkdir(exist_ok=True)
    return root / job
