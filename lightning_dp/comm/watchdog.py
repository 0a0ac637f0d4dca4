"""A thread in each rank that learns why another rank has failed, and frees its own from waiting for it.

Note [Inquiries]

The thread waits until a rank raises, a process ends in mid-run, or a collective fails or hangs on the device.
The *hub*, which is the group's first rank, then asks all ranks for their status until it can name the root
cause, and tells them. Unless all have raised at the same place, each then breaks its process groups, so that
its collectives raise instead of waiting. The threads end when all ranks have left their run, and start again
with the next.
"""

import secrets
import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

import torch

from lightning_dp.comm import root_cause, sockets
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.groups import sever_groups
from lightning_dp.comm.messages import LineReader, to_line
from lightning_dp.comm.root_cause import RankStatus, RootCause
from lightning_dp.comm.shared_memory import require_descriptors
from lightning_dp.comm.streams import is_accelerator
from lightning_dp.comm.topology import is_large

HUB = 0
_SEND_SECONDS = 1.0
_POLL_SECONDS = 0.05
_STALL_CHECK_SECONDS = 1.0
_SECONDS_FOR_ALL_TO_LEAVE = 1.0


class Watchdog:
    """Finds the root cause of a failure, together with the other ranks. See Note [Inquiries].

    `loop/supervision.py` calls it around each run, and when a run raises. Like the process groups, it
    outlives runs. `ranks` are the global ranks of the connected processes, and `position` is this one's index
    in them.
    """

    def __init__(self, connections: "HubConnections", position: int, ranks: Sequence[int]) -> None:
        self.root_cause: RootCause | None = None
        self._connections, self._position, self._ranks = connections, position, ranks
        self._others = [n for n in range(len(ranks)) if n != HUB] if position == HUB else [HUB]
        self._changed = threading.Condition()
        self._running = {*self._others, position}
        """The positions that are in a run, as far as this rank knows."""
        self._gone: set[int] = set()
        self._runs = 0
        self._thread = 0
        self._counts: Callable[[], Sequence[int]] = tuple
        self._on_fatal: Callable[[RootCause], object] | None = None
        self._failure: RankStatus | None = None
        self._stall: StallDetector | None = None
        self._last_heard = 0.0
        # The hub keeps the state of the current inquiry here.
        self._inquiries = 0
        self._inquiry_start: float | None = None
        self._reports: dict[int, RankStatus] = {}
        self._asked: set[int] = set()
        self._last_asked = 0.0
        self._listener: threading.Thread | None = None
        self._asleep: set[int] = set()
        """The positions whose watchdog thread has ended, and so would not answer."""

    @property
    def fatal_cause(self) -> RootCause | None:
        return self.root_cause if self.root_cause is not None and self.root_cause.is_fatal else None

    def begin_run(
        self,
        counts: Callable[[], Sequence[int]],
        on_fatal: Callable[[RootCause], object],
        stall: "StallDetector",
    ) -> None:
        """`counts` measures the calling thread's progress. `on_fatal` is called on any thread."""
        with self._changed:
            self._runs, self._thread = self._runs + 1, threading.get_ident()
            self._counts, self._on_fatal, self._failure, self._stall = counts, on_fatal, None, stall
            self.root_cause = self.fatal_cause
            self._announce(True)
            self._asleep.discard(self._position)
            if self._listener is None:
                self._listener = threading.Thread(target=self._listen, name="lightning_dp_watch", daemon=True)
                self._listener.start()

    def end_run(self) -> None:
        with self._changed:
            final = list(self._counts())  # The function itself would keep the run's model alive.
            self._counts, self._on_fatal, self._stall = final.copy, None, None
            self._announce(False)
            listener = self._listener
        if listener is not None:
            self._connections.wake()
            listener.join(_SECONDS_FOR_ALL_TO_LEAVE)

    def report(self, error: BaseException) -> RootCause:
        """Tell the others that this rank has failed, and wait for the root cause, for seconds at most."""
        with self._changed:
            if (fatal := self.fatal_cause) is not None:
                return fatal
            self._announce_failure(root_cause.report_error(error, self._progress()))
            while self.root_cause is None:
                self._seek_root_cause()
                if self.root_cause is None:
                    self._changed.wait(_POLL_SECONDS)
            return self.root_cause

    def _announce_failure(self, own: RankStatus) -> None:
        self.root_cause, self._last_heard, self._failure = None, time.monotonic(), own
        if self._position == HUB:
            self._record(HUB, own)
        else:
            self._connections.send(HUB, {"report": own})

    def _seek_root_cause(self) -> None:
        if self._position == HUB:
            self._inquire()
        elif HUB in self._gone:
            self._conclude(RootCause("finished", self._ranks[:1], f"Rank {self._ranks[0]} has exited."))
        elif HUB in self._asleep:
            if time.monotonic() - self._last_heard > root_cause.SILENCE_SECONDS:
                self._conclude(root_cause.cause_of_early_finish(self._ranks[:1]))
        elif time.monotonic() - self._last_heard > root_cause.SILENCE_SECONDS:
            self._conclude(root_cause.cause_of_silence(self._ranks[:1]))

    def _check_for_stall(self) -> None:
        if self._stall is None or self.fatal_cause is not None:
            return
        if self._failure is not None:  # The training thread may be blocked, and unable to ask.
            self._seek_root_cause()
            return
        self._stall.poll()
        if self._stall.has_lasted(1):
            self._announce_failure(self._own_report()._replace(state="cut off"))

    def _progress(self) -> list[int]:
        return [self._runs, *self._counts()]

    def _announce(self, running: bool) -> None:
        (self._running.add if running else self._running.discard)(self._position)
        for other in self._others:
            self._connections.send(other, {"running": running})

    def _own_report(self) -> RankStatus:
        if self._failure is not None:
            return self._failure
        if self._position not in self._running:
            return RankStatus("finished", self._progress())
        own = root_cause.report_thread(self._thread, self._progress())
        if self._stall is not None and self._stall.has_lasted(0.5):  # This overrides what the stack shows.
            return own._replace(
                state="waiting", summary=f"the GPU has not finished its work, at {own.summary}"
            )
        return own

    def _listen(self) -> None:
        while True:
            seconds = _STALL_CHECK_SECONDS if self._inquiry_start is None else _POLL_SECONDS
            received = list(self._connections.receive(seconds))
            with self._changed:
                for sender, message in received:
                    self._last_heard = time.monotonic()
                    self._handle(sender, message)
                self._check_for_stall()
                self._inquire()
                if self._position == HUB and self._running <= self._gone and self._inquiry_start is None:
                    self._asleep = {HUB, *self._others}
                    for other in self._others:
                        self._connections.send(other, {"sleep": self._runs})
                is_alone = len(self._gone) == len(self._others)
                if self.fatal_cause is not None or is_alone or self._position in self._asleep:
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
                self._conclude(root_cause.cause_of_death(self._ranks[HUB]))
        elif "running" in message:
            (self._running.add if message["running"] else self._running.discard)(sender)
            self._asleep.discard(sender)
        elif "sleep" in message:
            has_left = message["sleep"] == self._runs and self._position not in self._running
            self._asleep = {HUB, self._position} if has_left else {HUB}
        elif "question" in message:
            self._connections.send(HUB, {"answer": self._own_report(), "inquiry": message["question"]})
        elif "report" in message:
            self._record(sender, RankStatus(*message["report"]))
        elif "answer" in message and message["inquiry"] == self._inquiries:
            self._asked.discard(sender)
            self._record(sender, RankStatus(*message["answer"]))
        elif "root cause" in message:
            self._conclude(RootCause(*message["root cause"]))

    def _record(self, position: int, report: RankStatus) -> None:
        if self._inquiry_start is None:
            self._inquiry_start = time.monotonic()
        rank = self._ranks[position]
        if rank not in self._reports or self._reports[rank].state not in ("raised", "died", "cut off"):
            self._reports.pop(rank, None)  # This keeps failures in the order of their arrival.
            self._reports[rank] = report

    def _inquire(self) -> None:
        if self._inquiry_start is None:
            return
        now = time.monotonic()
        if now - self._last_asked >= _POLL_SECONDS:
            self._last_asked = now
            self._record(HUB, self._own_report())
            # Early in a run, a rank may seem asleep only because its announcement is still unread.
            trusts_sleep = now - self._inquiry_start > root_cause.SILENCE_SECONDS / 2
            for other in self._others:
                if other in self._gone or (other in self._asleep and trusts_sleep):
                    self._record(other, RankStatus("finished"))
                elif other not in self._asked and other not in self._asleep:
                    self._asked.add(other)
                    self._connections.send(other, {"question": self._inquiries})
        found = root_cause.find_root_cause(self._reports, self._ranks, now - self._inquiry_start)
        if found is not None:
            self._inquiries += 1
            self._inquiry_start, self._reports, self._asked, self._last_asked = None, {}, set(), 0.0
            for other in self._others:
                self._connections.send(other, {"root cause": found})
            self._conclude(found)

    def _conclude(self, found: RootCause) -> None:
        self.root_cause, self._failure = found, None
        if found.is_fatal:
            if self._on_fatal is not None:
                self._on_fatal(found)
            sever_groups(self._ranks)
        self._changed.notify_all()


class StallDetector:
    """Notices that a collective hangs on the device, before NCCL ends the process without naming a cause.

    Create it on the training thread, and `poll` from another. It queries the device only once the rank has
    launched nothing for long, since a query from another thread would break the capture of a CUDA graph.
    """

    def __init__(self, device: torch.device, timeout: timedelta, progress: Callable[[], object]) -> None:
        is_watched = is_accelerator(device)
        self._stream = torch.get_device_module(device).current_stream(device) if is_watched else None
        self._seconds = timeout.total_seconds()
        self._progress = progress
        self._seen: object = None
        self._probe: tuple[Any, float] | None = None

    def poll(self) -> None:
        if self._stream is None:
            return
        if (progress := self._progress()) != self._seen:
            self._seen, self._probe = progress, None
        elif self._probe is None:
            self._probe = self._stream.record_event(), time.monotonic()

    def has_lasted(self, share_of_timeout: float) -> bool:
        if self._probe is None or time.monotonic() - self._probe[1] < share_of_timeout * self._seconds:
            return False
        if self._probe[0].query():  # The device is idle, so nothing can hang until the next launch.
            self._probe = self._probe[0], float("inf")
            return False
        return True


class HubConnections:
    """Sockets between the hub and each other rank of a group, which carry lines of JSON.

    They work when the process groups do not, and tell at once that a process has ended. The rendezvous store
    would do neither: it lives in rank 0, and a call to a stopped store blocks.
    """

    def __init__(self, links: dict[int, socket.socket]) -> None:
        self._links = links
        self._readers = {rank: LineReader() for rank in links}
        self._selector = selectors.DefaultSelector()
        for rank, link in links.items():
            link.settimeout(_SEND_SECONDS)
            self._selector.register(link, selectors.EVENT_READ, rank)
        self._waker, self._woken = socket.socketpair()
        self._selector.register(self._woken, selectors.EVENT_READ)

    @classmethod
    def connect(cls, control: ControlPlane, main_address: str | None) -> "HubConnections | None":
        """Connect after a negotiation. `main_address` is None on one host. If one fails, all get None."""
        links: dict[int, socket.socket] = {}
        listener = address_and_token = None
        if control.rank == HUB:
            with suppress(OSError):
                if is_large(control.world_size) and sys.platform == "linux":
                    require_descriptors(control.world_size)  # Otherwise training would run out later.
                listener, host = _listen(main_address, control.world_size)
                address_and_token = (host, listener.getsockname()[1], secrets.token_hex(16))
        if (address_and_token := control.share(address_and_token, HUB)) is None:
            return None
        with suppress(OSError):
            if listener is None:
                links[HUB] = sockets.dial(address_and_token, control.rank)
            else:
                with listener:
                    links = sockets.accept(listener, address_and_token[-1], control.world_size - 1)
        return cls(links) if control.first_rank(not links) is None else None

    def send(self, rank: int, message: Any) -> None:
        with suppress(OSError):  # `receive` reports the loss.
            self._links[rank].sendall(to_line(message))

    def wake(self) -> None:
        """End another thread's wait in `receive`."""
        self._waker.send(b"!")

    def receive(self, seconds: float | None) -> Iterator[tuple[int, Any]]:
        """Wait for messages, and yield each with its sender. None means that the sender's process ended."""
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
    """Return a listening socket, and the host name by which the other ranks reach it."""
    if main_address is None:
        return socket.create_server((sockets.LOOPBACK, 0), backlog=backlog), sockets.LOOPBACK
    family, kind, _, _, address = socket.getaddrinfo(main_address, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # This sends nothing, but chooses the interface.
        own = probe.getsockname()[0]
    if not ip_address(own).is_loopback or own == main_address:
        return socket.create_server((own, 0), family=family, backlog=backlog), own
    # This is the main host, where its name resolves to loopback. Other hosts resolve it to a real address.
    return socket.create_server(("", 0), family=family, backlog=backlog), main_address
