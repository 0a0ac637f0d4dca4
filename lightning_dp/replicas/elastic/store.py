"""The rendezvous store, behind calls that end even if its host does not answer."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch.distributed as dist

_T = TypeVar("_T")


class StoreUnreachableError(RuntimeError):
    pass


class Line:
    """torch's client blocks for as long as TCP does, so a thread makes the calls, and is left if it hangs."""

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
