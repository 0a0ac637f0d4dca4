"""One rank's part in an epoch. Its threads join each update's all-reduce, whatever its main thread does."""

import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from lightning_dp.comm.errors import PeersLostError, RanksDisagreeError
from lightning_dp.comm.transport import Transport
from lightning_dp.replicas.versions.freshness import Allowance
from lightning_dp.replicas.versions.ledger import Ledger, Report, Ticket, Update
from lightning_dp.replicas.versions.lines import Line
from lightning_dp.replicas.versions.packing import Packing
from lightning_dp.replicas.versions.sequencer import Events, Position, Sequencer


class Arrival(NamedTuple):
    update: Update
    mean: Tensor
    """The sum of the update's packed gradients, over the world size."""


class Member:
    def __init__(
        self,
        group: dist.ProcessGroup,
        transport: Transport,
        packing: Packing,
        ledger: Ledger | None,
        position: Callable[[], Position],
        backlog: int,
        timeout: timedelta | None,
    ) -> None:
        """Rank 0 has the `ledger`. A rank that is `backlog` updates behind holds up the others."""
        self.applied = 0
        """The version that this rank's weights have, counted from the epoch's start."""
        self._transport, self.packing, self._position, self._backlog = transport, packing, position, backlog
        self._seconds = None if timeout is None else timeout.total_seconds()
        self._changed = threading.Condition()
        self._told: Position | None = None
        self._ticket: Ticket | None = None
        self._is_started = self._has_left = False
        self._offered: deque[Tensor | None] = deque()
        self._sums: dict[int, Tensor] = {}
        self._closed = 0
        self._to_reduce: queue.SimpleQueue[tuple[Update, Tensor | None] | str] = queue.SimpleQueue()
        self._arrivals: deque[Arrival | None] = deque()
        self._allowance = Allowance()
        self._outcome: bool | None = None
        self._failure: BaseException | None = None
        self._threads: list[threading.Thread] = []
        self._lines = [Line(group, peer) for peer in (range(1, group.size()) if ledger else [0])]
        senders = [self._deliver, *(line.send for line in self._lines)]
        self._sequencer = None if ledger is None else Sequencer(ledger, senders)
        self._spawn(self._reduce)
        if self._sequencer is None:
            self._spawn(self._listen)
            return
        self._sequencer.start()
        for peer, line in enumerate(self._lines, 1):
            self._spawn(partial(self._relay, self._sequencer, peer, line))

    # What the main thread calls

    def take_ticket(self, wait: bool, eager: bool = False) -> Ticket | None:
        """None if an update must be applied first. Without `wait`, also if there is no work just now.

        `eager` takes a ticket though an update has arrived.
        """
        if wait and not self._arrivals and self._position() != self._told:
            self._say("waiting")  # the rank that it waits for may be in a vote that this one has passed
        allowance = self._allowance

        def is_usable() -> bool:
            return self._ticket is not None and self._ticket.base <= self.applied

        def is_decided() -> bool:
            is_answered = not wait and self._is_started and not self._offered
            return bool(self._arrivals) or is_usable() or is_answered

        with self._changed:
            self._wait(is_decided, "an update")
            if is_usable() and allowance.covers(is_closed=self._closed > self.applied):
                allowance.seconds -= self._wait_at_most(allowance.seconds, lambda: bool(self._arrivals))
            allowance.until_closed = math.inf
            if not is_usable() or (self._arrivals and not eager):
                return None
            allowance.start_gradient()
            ticket, self._ticket = self._ticket, None
            return ticket

    def hand_in(self, gradient: Tensor | None, has_more: bool, logs: dict[str, Any]) -> None:
        with self._changed:
            self._offered.append(gradient)
            self._allowance.end_gradient()
            received = self.applied + sum(arrival is not None for arrival in self._arrivals)
        numel = 0 if gradient is None else len(gradient)
        self._say("gradient", Report(self.applied, received, numel, has_more, logs))

    def take_update(self) -> Arrival | None:
        """Call it when `take_ticket` has waited and given None. None says that the epoch has no more."""
        with self._changed:
            self.applied += 1
            self._changed.notify_all()
            return self._arrivals.popleft()

    def vote(self) -> bool:
        """Whether all ranks vote at this milestone."""
        self._outcome = None
        self._say("vote")
        with self._changed:
            self._wait(lambda: self._outcome is not None, "a decision")
        return bool(self._outcome)

    def announce_meeting(self, doing: str) -> None:
        self._say("meeting", doing)

    def leave(self) -> None:
        """It does not wait, since the others may be gone. The threads end once all have left."""
        with self._changed:
            self._has_left = True
            self._changed.notify_all()
        with suppress(RuntimeError):
            self._send("leave", None)

    def join(self, seconds: float | None = None) -> None:
        end = None if seconds is None else time.monotonic() + seconds
        for thread in self._threads:
            thread.join(None if end is None else max(0, end - time.monotonic()))
        if self._failure is None and not any(thread.is_alive() for thread in self._threads):
            with suppress(RuntimeError):
                for line in self._lines:
                    line.flush()  # a send is lost with its buffer

    def check(self) -> None:
        if isinstance(self._failure, RanksDisagreeError):
            raise self._failure
        if self._failure is not None:
            text = f"Rank {self._transport.rank} lost its peers while they were exchanging gradients."
            raise PeersLostError(text) from self._failure

    def _say(self, kind: str, content: Any = None) -> None:
        self.check()
        self._send(kind, content)

    def _send(self, kind: str, content: Any) -> None:
        self._told = self._position()
        if self._sequencer is None:
            self._lines[0].send((kind, self._told, content))
        else:
            self._sequencer.handle(0, kind, self._told, content)

    def _wait(self, condition: Callable[[], bool], what: str) -> None:
        self._wait_at_most(self._seconds, condition)
        if not condition():
            raise PeersLostError(f"Rank {self._transport.rank} has waited {self._seconds} s for {what}.")

    def _wait_at_most(self, seconds: float | None, condition: Callable[[], bool]) -> float:
        """Returns how long it took."""
        start = time.perf_counter()
        self._changed.wait_for(lambda: self._failure is not None or condition(), seconds)
        self._transport.traffic.seconds_blocked += (waited := time.perf_counter() - start)
        self.check()
        return waited

    # The threads

    def _spawn(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self._fail(error)
                self._to_reduce.put("closed")

        self._threads.append(threading.Thread(target=run, name="lightning_dp_versions", daemon=True))
        self._threads[-1].start()

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def _relay(self, sequencer: Sequencer, peer: int, line: Line) -> None:
        kind = ""
        while kind != "leave":
            kind, position, content = line.receive()
            sequencer.handle(peer, kind, position, content)

    def _listen(self) -> None:
        events: Events = []
        while not any(kind == "closed" for kind, _ in events):
            self._deliver(events := self._lines[0].receive())

    def _deliver(self, events: Events) -> None:
        with self._changed:
            for kind, content in events:
                if kind == "placed":
                    gradient = self._offered.popleft()
                    if gradient is not None and content is not None:
                        self._sums[content] = self.packing.add(self._sums.get(content), gradient)
                elif kind == "update":
                    self._to_reduce.put((Update(*content), self._sums.pop(self._closed, None)))
                    self._closed += 1
                elif kind == "ticket":
                    self._ticket = Ticket(*content)
                elif kind == "forecast":
                    self._allowance.until_closed = content
                elif kind == "started":
                    self._is_started = True
                elif kind == "outcome":
                    self._outcome = content
                elif kind == "disagreement":
                    self._fail(RanksDisagreeError(content))
                else:
                    self._to_reduce.put(kind)
            self._changed.notify_all()

    def _reduce(self) -> None:
        while (item := self._to_reduce.get()) != "closed":
            arrival = None
            if not isinstance(item, str):
                with self._changed:
                    self._changed.wait_for(lambda: len(self._arrivals) < self._backlog or self._has_left)
                arrival = Arrival(item[0], self.packing.padded(item[1], item[0].numel))
                self._average(arrival.mean)
            with self._changed:
                self._arrivals.append(arrival)
                self._changed.notify_all()
            del item, arrival  # or this thread would keep a gradient's memory

    def _average(self, flat: Tensor) -> None:
        transport, start = self._transport, time.perf_counter()
        if transport.world_size > 1:
            transport.average(flat)
        self._allowance.note_reduction(time.perf_counter() - start)
        transport.traffic.bytes_sent += 2 * flat.nbytes * (transport.world_size - 1) // transport.world_size
        transport.traffic.collectives += 1
