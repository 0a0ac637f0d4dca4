"""The streams on which users' code computes.

Note [Several streams]

A wait for a collective orders only the stream that is current, and a launch waits only for that one. A
model may run a branch on a stream of its own, though, and autograd then runs that branch's backward there.
So whenever we touch a bucket, the current stream first waits for all that are known to compute, and they
wait for it afterwards. With one stream, as is usual, that costs nothing on the device.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from lightning_dp.comm.lanes import is_accelerator, is_lanes_stream

_NOTHING = nullcontext()


class ComputeStreams:
    def __init__(self, device: torch.device) -> None:
        self.exist = is_accelerator(device)
        self._device = device
        self._module: Any = torch.get_device_module(device) if self.exist else None
        self._known: list[Any] = []
        self._last_seen: object = None

    @torch.compiler.disable
    def note_current(self) -> None:
        # This way of asking is several times as fast, but its streams do not mix with the module's events.
        if self.exist and (seen := torch.accelerator.current_stream(self._device.index)) != self._last_seen:
            self._last_seen = seen
            self._note(self._module.current_stream(self._device))

    def joined(self) -> AbstractContextManager[None]:
        """Around work that must follow what all the streams have queued, and precede what they will."""
        self.note_current()
        return _NOTHING if len(self._known) < 2 else self._joined()

    @contextmanager
    def _joined(self) -> Iterator[None]:
        current = self._module.current_stream(self._device)
        others = [stream for stream in self._known if stream != current]
        for other in others:
            current.wait_stream(other)
        yield
        for other in others:
            other.wait_stream(current)

    @contextmanager
    def watching_forks(self) -> Iterator[None]:
        """Around users' steps. A stream must wait for another before it reads weights, and so is seen."""
        if not self.exist:
            yield
            return
        self.note_current()
        kind, thread = self._module.Stream, threading.get_ident()

        def noting(wait: Callable[..., None]) -> Callable[..., None]:
            def note_and_wait(stream: Any, other: Any) -> None:
                if not torch.compiler.is_compiling() and threading.get_ident() == thread:
                    self._note(stream)
                wait(stream, other)

            return note_and_wait

        usual = kind.wait_stream, kind.wait_event
        kind.wait_stream, kind.wait_event = map(noting, usual)
        try:
            yield
        finally:
            kind.wait_stream, kind.wait_event = usual

    def _note(self, stream: Any) -> None:
        if stream not in self._known and not is_lanes_stream(stream):
            self._known.append(stream)
            for earlier in self._known[:-1]:  # which have waited for all the weights that are in use
                stream.wait_stream(earlier)
