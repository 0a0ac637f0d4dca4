"""Connections from each rank of a group to its first, the hub, that carry lines of JSON.

They work when the process groups do not, and tell at once that a process has ended. The rendezvous store
would do neither: it lives in rank 0, and a call to a stopped one blocks.

Notice that a collective hangs on the device, before NCCL's watchdog ends the process without a cause.

A thread in each rank that learns why another has failed, and frees its own from waiting for that one.

Note [Inquiries]
The thread waits until a rank raises, a process ends in mid-run, or a collective fails or hangs on the
device. The hub then asks all ranks how they are until it can name the first cause, and tells them. Unless
all have raised at the same place, each then breaks its process groups, so that its collectives raise
instead of waiting. The threads end when all ranks have left their run, and start again with the next.
"""

import os
import secrets
import selectors
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

import torch

from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.groups import sever_groups
from lightning_dp.comm.messages import LineReader, to_line
from lightning_dp.comm.root_cause import (
    SILENCE_SECONDS,
    RankStatus,
    RootCause,
    cause_of_death,
    cause_of_early_finish,
    cause_of_silence,
    find_root_cause,
    report_error,
    report_thread,
)
from lightning_dp.comm.shared_memory import require_descriptors
from lightning_dp.comm.streams import is_accelerator
from lightning_dp.comm.topology import is_large

HUB = 0
_LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = 10.0
_SEND_SECONDS = 1.0

_stars: "weakref.WeakSet[HubConnections]" = weakref.WeakSet()


class HubConnections:
    def __init__(self, links: dict[int, socket.socket]) -> None:
        self._links = links
        self._readers = {rank: LineReader() for rank in links}
        self._selector = selectors.DefaultSelector()
        for rank, link in links.items():
            link.settimeout(_SEND_SECONDS)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._selector.register(link, selectors.EVENT_READ, rank)
        self._waker, self._woken = socket.socketpair()
        self._selector.register(self._woken, selectors.EVENT_READ)
        _stars.add(self)

    @classmethod
    def connect(cls, control: ControlPlane, main_address: str | None) -> "HubConnections | None":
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
            self._links[rank].sendall(to_line(message))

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
            yield from ((rank, message) for message in self._readers[rank].feed(data))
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
    for hub in _stars:
        for link in hub._links.values():
            link.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)


class StallDetector:
    """Make it on the thread that trains, and `look` from another.

    It asks the device only once the rank has long launched nothing: a query from another thread would
    break the capture of a CUDA graph.
    """

    def __init__(self, device: torch.device, timeout: timedelta, progress: Callable[[], object]) -> None:
        is_watched = is_accelerator(device)
        self._stream = torch.get_device_module(device).current_stream(device) if is_watched else None
        self._seconds = timeout.total_seconds()
        self._progress = progress
        self._seen: object = None
        self._probe: tuple[Any, float] | None = None

    def look(self) -> None:
        if self._stream is None:
            return
        if (progress := self._progress()) != self._seen:
            self._seen, self._probe = progress, None
        elif self._probe is None:
            self._probe = self._stream.record_event(), time.monotonic()

    def has_lasted(self, share_of_timeout: float) -> bool:
        if self._probe is None or time.monotonic() - self._probe[1] < share_of_timeout * self._seconds:
            return False
        if self._probe[0].query():  # so nothing can hang until there is another launch
            self._probe = self._probe[0], float("inf")
            return False
        return True


_POLL_SECONDS = 0.05
_LOOK_SECONDS = 1.0
_SECONDS_FOR_ALL_TO_LEAVE = 1.0


class Watchdog:
    """Outlives runs, as the process groups do. `ranks` are the global ranks of the star's members."""

    def __init__(self, hub: HubConnections, position: int, ranks: Sequence[int]) -> None:
        self.root_cause: RootCause | None = None
        self._star, self._position, self._ranks = hub, position, ranks
        self._others = [n for n in range(len(ranks)) if n != HUB] if position == HUB else [HUB]
        self._changed = threading.Condition()
        self._running = {*self._others, position}
        """Who is in a run, as far as this rank knows."""
        self._gone: set[int] = set()
        self._runs = 0
        self._thread = 0
        self._counts: Callable[[], Sequence[int]] = tuple
        self._on_fatal: Callable[[RootCause], object] | None = None
        self._failure: RankStatus | None = None
        self._stall: StallDetector | None = None
        self._last_heard = 0.0
        # The hub's inquiry
        self._inquiries = 0
        self._opened: float | None = None
        self._reports: dict[int, RankStatus] = {}
        self._asked: set[int] = set()
        self._last_asked = 0.0
        self._listener: threading.Thread | None = None
        self._resting: set[int] = set()
        """Who has no thread that would answer."""

    @property
    def fatal_cause(self) -> RootCause | None:
        return self.root_cause if self.root_cause is not None and self.root_cause.is_fatal else None

    def begin_run(
        self,
        counts: Callable[[], Sequence[int]],
        on_fatal: Callable[[RootCause], object],
        stall: StallDetector,
    ) -> None:
        """`counts` measures the calling thread's progress. `on_fatal` is called on any thread."""
        with self._changed:
            self._runs, self._thread = self._runs + 1, threading.get_ident()
            self._counts, self._on_fatal, self._failure, self._stall = counts, on_fatal, None, stall
            self.root_cause = self.fatal_cause
            self._announce(True)
            self._resting.discard(self._position)
            if self._listener is None:
                self._listener = threading.Thread(target=self._listen, name="lightning_dp_watch", daemon=True)
                self._listener.start()

    def end_run(self) -> None:
        with self._changed:
            final = list(self._counts())  # the function holds on to the run's model
            self._counts, self._on_fatal, self._stall = final.copy, None, None
            self._announce(False)
            listener = self._listener
        if listener is not None:
            self._star.wake()
            listener.join(_SECONDS_FOR_ALL_TO_LEAVE)

    def report(self, error: BaseException) -> RootCause:
        """Tell the others that this rank has failed, and wait for the first cause: seconds at most."""
        with self._changed:
            if (fatal := self.fatal_cause) is not None:
                return fatal
            self._announce_failure(report_error(error, self._progress()))
            while self.root_cause is None:
                self._seek_verdict()
                if self.root_cause is None:
                    self._changed.wait(_POLL_SECONDS)
            return self.root_cause

    def _announce_failure(self, own: RankStatus) -> None:
        self.root_cause, self._last_heard, self._failure = None, time.monotonic(), own
        if self._position == HUB:
            self._record(HUB, own)
        else:
            self._star.send(HUB, {"report": own})

    def _seek_verdict(self) -> None:
        if self._position == HUB:
            self._inquire()
        elif HUB in self._gone:
            self._conclude(RootCause("finished", self._ranks[:1], f"Rank {self._ranks[0]} has exited."))
        elif HUB in self._resting:
            if time.monotonic() - self._last_heard > SILENCE_SECONDS:
                self._conclude(cause_of_early_finish(self._ranks[:1]))
        elif time.monotonic() - self._last_heard > SILENCE_SECONDS:
            self._conclude(cause_of_silence(self._ranks[:1]))

    def _look_for_a_stall(self) -> None:
        if self._stall is None or self.fatal_cause is not None:
            return
        if self._failure is not None:  # the thread that trains may be blocked, and unable to ask
            self._seek_verdict()
            return
        self._stall.look()
        if self._stall.has_lasted(1):
            self._announce_failure(self._own_report()._replace(state="cut off"))

    def _progress(self) -> list[int]:
        return [self._runs, *self._counts()]

    def _announce(self, running: bool) -> None:
        (self._running.add if running else self._running.discard)(self._position)
        for other in self._others:
            self._star.send(other, {"running": running})

    def _own_report(self) -> RankStatus:
        if self._failure is not None:
            return self._failure
        if self._position not in self._running:
            return RankStatus("finished", self._progress())
        own = report_thread(self._thread, self._progress())
        if self._stall is not None and self._stall.has_lasted(0.5):  # whatever its thread seems to be doing
            return own._replace(
                state="waiting", summary=f"the GPU has not finished its work, at {own.summary}"
            )
        return own

    def _listen(self) -> None:
        while True:
            received = list(self._star.receive(_LOOK_SECONDS if self._opened is None else _POLL_SECONDS))
            with self._changed:
                for sender, message in received:
                    self._last_heard = time.monotonic()
                    self._handle(sender, message)
                self._look_for_a_stall()
                self._inquire()
                if self._position == HUB and self._running <= self._gone and self._opened is None:
                    self._resting = {HUB, *self._others}
                    for other in self._others:
                        self._star.send(other, {"rest": self._runs})
                is_alone = len(self._gone) == len(self._others)
                if self.fatal_cause is not None or is_alone or self._position in self._resting:
                    self._listener = None
                    return

    def _handle(self, sender: int, message: dict[str, Any] | None) -> None:
        if self.fatal_cause is not None:
            return
        if message is None:
            self._gone.add(sender)
            if sender in self._running and self._position == HUB:
                self._record(sender, RankStatus("died"))
            elif sender in self._running:
                self._conclude(cause_of_death(self._ranks[HUB]))
        elif "running" in message:
            (self._running.add if message["running"] else self._running.discard)(sender)
            self._resting.discard(sender)
        elif "rest" in message:
            has_left = message["rest"] == self._runs and self._position not in self._running
            self._resting = {HUB, self._position} if has_left else {HUB}
        elif "question" in message:
            self._star.send(HUB, {"answer": self._own_report(), "inquiry": message["question"]})
        elif "report" in message:
            self._record(sender, RankStatus(*message["report"]))
        elif "answer" in message and message["inquiry"] == self._inquiries:
            self._asked.discard(sender)
            self._record(sender, RankStatus(*message["answer"]))
        elif "verdict" in message:
            self._conclude(RootCause(*message["verdict"]))

    def _record(self, position: int, report: RankStatus) -> None:
        if self._opened is None:
            self._opened = time.monotonic()
        rank = self._ranks[position]
        if rank not in self._reports or self._reports[rank].state not in ("raised", "died", "cut off"):
            self._reports.pop(rank, None)  # so that failures are in the order of their arrival
            self._reports[rank] = report

    def _inquire(self) -> None:
        if self._opened is None:
            return
        now = time.monotonic()
        if now - self._last_asked >= _POLL_SECONDS:
            self._last_asked = now
            self._record(HUB, self._own_report())
            for other in self._others:
                if other in self._gone or other in self._resting:
                    self._record(other, RankStatus("finished"))
                elif other not in self._asked:
                    self._asked.add(other)
                    self._star.send(other, {"question": self._inquiries})
        if (found := find_root_cause(self._reports, self._ranks, now - self._opened)) is not None:
            self._inquiries += 1
            self._opened, self._reports, self._asked, self._last_asked = None, {}, set(), 0.0
            for other in self._others:
                self._star.send(other, {"verdict": found})
            self._conclude(found)

    def _conclude(self, found: RootCause) -> None:
        self.root_cause, self._failure = found, None
        if found.is_fatal:
            if self._on_fatal is not None:
                self._on_fatal(found)
            sever_groups(self._ranks)
        self._changed.notify_all()
