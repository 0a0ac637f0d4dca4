"""Each rank's part of asynchronous training: it submits gradients, and reduces and receives updates."""

import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_dp.async_dp.sequencer import (
    Events,
    GradientReport,
    Ledger,
    Position,
    Sequencer,
    Ticket,
    Update,
    WaitBudget,
)
from lightning_dp.comm.control import ControlPlane, Op, Row, Rows
from lightning_dp.comm.errors import PeersLostError, RanksDisagreeError
from lightning_dp.comm.messages import LineReader, to_line
from lightning_dp.comm.streams import drain, host_buffer
from lightning_dp.comm.topology import connect, open_group
from lightning_dp.comm.transport import Transport
from lightning_dp.comm.user_collectives import check_every_collective

_FRAME_BYTES = 2**14
_NO_TIMEOUT = timedelta(days=365)  # A connection is silent during validation, however long that takes.
_ALIGNMENT = 16  # In elements.
Refusal = Callable[[str], BaseException]


class VersionGroups(NamedTuple):
    """Two Gloo groups, which are separate so that no message queues behind a gradient."""

    messages: dist.ProcessGroup
    gradients: dist.ProcessGroup


@lru_cache(maxsize=1)
def open_version_groups(world: dist.ProcessGroup, timeout: timedelta | None) -> VersionGroups:
    groups = VersionGroups(*(open_group(name, timeout) for name in VersionGroups._fields))
    connect(groups.messages, [0] if world.rank() else range(1, world.size()))
    return groups


class Arrival(NamedTuple):
    """An update whose all-reduce has finished, and that is ready to be applied."""

    update: Update
    mean: Tensor
    """The sum of the update's packed gradients, divided by the world size."""


class AsyncWorker:
    """One rank's part in an epoch. Its threads join each update's all-reduce, whatever the main thread does.

    In each step the loop calls `take_ticket`. With a ticket it computes a gradient and calls `submit`, and
    without one it calls `take_update`. Only rank 0 has a `ledger`. A rank that is `backlog` updates behind
    holds up the others.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        transport: Transport,
        packing: "Packing",
        ledger: Ledger | None,
        position: Callable[[], Position],
        backlog: int,
        timeout: timedelta | None,
    ) -> None:
        self.applied = 0
        """The version that this rank's weights have, counted from the epoch's start."""
        self._transport, self.packing, self._position, self._backlog = transport, packing, position, backlog
        self._seconds = None if timeout is None else timeout.total_seconds()
        self._changed = threading.Condition()
        self._last_sent_position: Position | None = None
        self._ticket: Ticket | None = None
        self._is_started = self._has_left = False
        self._submitted: deque[Tensor | None] = deque()
        self._sums: dict[int, Tensor] = {}
        self._closed = 0
        self._to_reduce: queue.SimpleQueue[tuple[Update, Tensor | None] | str] = queue.SimpleQueue()
        self._arrivals: deque[Arrival | None] = deque()
        self._wait_budget = WaitBudget()
        self._outcome: bool | None = None
        self._failure: BaseException | None = None
        self._threads: list[threading.Thread] = []
        peers = range(1, group.size()) if ledger else [0]
        self._connections = [JsonConnection(group, peer) for peer in peers]
        senders = [self._deliver, *(connection.send for connection in self._connections)]
        self._sequencer = None if ledger is None else Sequencer(ledger, senders)
        self._spawn(self._reduce)
        if self._sequencer is None:
            self._spawn(self._listen)
            return
        self._sequencer.start()
        for peer, connection in enumerate(self._connections, 1):
            self._spawn(partial(self._relay, self._sequencer, peer, connection))

    # The main thread calls these methods.

    def take_ticket(self, wait: bool, eager: bool = False) -> Ticket | None:
        """Return None if an update must be applied first or, without `wait`, if there is no work just now.

        With `eager`, it takes a ticket even though an update has arrived.
        """
        if wait and not self._arrivals and self._position() != self._last_sent_position:
            self._send_checked("waiting")  # The awaited rank may be at a vote that this one has passed.
        budget = self._wait_budget

        def is_usable() -> bool:
            return self._ticket is not None and self._ticket.base <= self.applied

        def is_decided() -> bool:
            is_answered = not wait and self._is_started and not self._submitted
            return bool(self._arrivals) or is_usable() or is_answered

        with self._changed:
            self._wait(is_decided, "an update")
            if is_usable() and budget.covers(is_closed=self._closed > self.applied):
                budget.seconds -= self._wait_at_most(budget.seconds, lambda: bool(self._arrivals))
            budget.until_closed = math.inf
            if not is_usable() or (self._arrivals and not eager):
                return None
            budget.start_gradient()
            ticket, self._ticket = self._ticket, None
            return ticket

    def submit(self, gradient: Tensor | None, has_more: bool, logs: dict[str, Any]) -> None:
        with self._changed:
            self._submitted.append(gradient)
            self._wait_budget.end_gradient()
            received = self.applied + sum(arrival is not None for arrival in self._arrivals)
        numel = 0 if gradient is None else len(gradient)
        self._send_checked("gradient", GradientReport(self.applied, received, numel, has_more, logs))

    def take_update(self) -> Arrival | None:
        """Call it when `take_ticket` has waited and returned None. None means that the epoch has ended."""
        with self._changed:
            self.applied += 1
            self._changed.notify_all()
            return self._arrivals.popleft()

    def vote(self) -> bool:
        """Return whether all ranks stop at this vote. See Note [Votes]."""
        self._outcome = None
        self._send_checked("vote")
        with self._changed:
            self._wait(lambda: self._outcome is not None, "a decision")
        return bool(self._outcome)

    def announce_negotiation(self, doing: str) -> None:
        self._send_checked("negotiation", doing)

    def leave(self) -> None:
        """Leave without waiting, since the others may be gone. The threads end once all ranks have left."""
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
                for connection in self._connections:
                    connection.flush()  # A send is lost if its buffer is freed.

    def check(self) -> None:
        if isinstance(self._failure, RanksDisagreeError):
            raise self._failure
        if self._failure is not None:
            text = f"Rank {self._transport.rank} lost its peers while they were exchanging gradients."
            raise PeersLostError(text) from self._failure

    def _send_checked(self, kind: str, content: Any = None) -> None:
        self.check()
        self._send(kind, content)

    def _send(self, kind: str, content: Any) -> None:
        self._last_sent_position = self._position()
        if self._sequencer is None:
            self._connections[0].send((kind, self._last_sent_position, content))
        else:
            self._sequencer.handle(0, kind, self._last_sent_position, content)

    def _wait(self, condition: Callable[[], bool], what: str) -> None:
        self._wait_at_most(self._seconds, condition)
        if not condition():
            raise PeersLostError(f"Rank {self._transport.rank} has waited {self._seconds} s for {what}.")

    def _wait_at_most(self, seconds: float | None, condition: Callable[[], bool]) -> float:
        """Wait until `condition` holds or `seconds` have passed, and return how long that took."""
        start = time.perf_counter()
        self._changed.wait_for(lambda: self._failure is not None or condition(), seconds)
        self._transport.traffic.seconds_blocked += (waited := time.perf_counter() - start)
        self.check()
        return waited

    # The background threads run these methods.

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

    def _relay(self, sequencer: Sequencer, peer: int, connection: "JsonConnection") -> None:
        kind = ""
        while kind != "leave":
            kind, position, content = connection.receive()
            sequencer.handle(peer, kind, position, content)

    def _listen(self) -> None:
        events: Events = []
        while not any(kind == "closed" for kind, _ in events):
            self._deliver(events := self._connections[0].receive())

    def _deliver(self, events: Events) -> None:
        with self._changed:
            for kind, content in events:
                if kind == "placed":
                    gradient = self._submitted.popleft()
                    if gradient is not None and content is not None:
                        self._sums[content] = self.packing.add(self._sums.get(content), gradient)
                elif kind == "update":
                    self._to_reduce.put((Update(*content), self._sums.pop(self._closed, None)))
                    self._closed += 1
                elif kind == "ticket":
                    self._ticket = Ticket(*content)
                elif kind == "estimate":
                    self._wait_budget.until_closed = content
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
            del item, arrival  # Otherwise this thread would keep a gradient's memory.

    def _average(self, flat: Tensor) -> None:
        transport, start = self._transport, time.perf_counter()
        if transport.world_size > 1:
            transport.average(flat)
        self._wait_budget.note_reduction(time.perf_counter() - start)
        transport.traffic.bytes_sent += 2 * flat.nbytes * (transport.world_size - 1) // transport.world_size
        transport.traffic.collectives += 1


class VersionPlane(ControlPlane):
    """The control plane of ranks that run the same steps, but not at the same time.

    During an epoch no negotiation shows who has passed a vote, so the sequencer counts votes. Notices reach
    it with every message, and come back with an update, after which all ranks act on them.
    """

    def __init__(self, group: dist.ProcessGroup, device_group: dist.ProcessGroup) -> None:
        super().__init__(group, device_group)
        self.worker: AsyncWorker | None = None
        """The worker of the current epoch, or None between epochs."""
        self._refusal: Refusal | None = None

    def position(self) -> Position:
        return Position(self.votes, self.negotiations, int(self.notices))

    @contextmanager
    def alone(self, refusal: Refusal) -> Iterator[None]:
        """Wrap code that other ranks do not run. A call that needs them raises `refusal(its name)`."""
        self._refusal = refusal
        try:
            yield
        finally:
            self._refusal = None

    def watch_default_group(self, undo: ExitStack) -> None:
        """Have `alone` also refuse direct calls to `torch.distributed`, which would wait for ever."""

        def check(group: dist.ProcessGroup) -> None:
            if self._refusal is not None and group is dist.group.WORLD:
                raise self._refusal("torch.distributed")

        check_every_collective(check, undo)

    @override
    def unanimous(self, vote_op: Op, condition: bool) -> bool:
        if self.worker is None:
            return super().unanimous(vote_op, condition)
        holds = condition and self.worker.vote()
        self.votes += 1
        return holds

    @override
    def _exchange_rows(self, own: Row) -> Rows:
        doing = Op(own.op).name.lower().replace("_", " ")
        if self._refusal is not None:
            raise self._refusal(doing)
        if self.worker is not None:
            self.worker.announce_negotiation(doing)
        return super()._exchange_rows(own)


class JsonConnection:
    """Lines of JSON to and from one peer, over Gloo. One thread may send while another receives."""

    def __init__(self, group: dist.ProcessGroup, peer: int) -> None:
        self._group, self._peer = group, peer
        self._bytes = bytearray(_FRAME_BYTES)
        self._frame = torch.frombuffer(self._bytes, dtype=torch.uint8)
        self._sending: dist.Work | None = None

    def send(self, message: Any) -> None:
        text = bytearray(to_line(message))
        for start in range(0, len(text), _FRAME_BYTES):
            self.flush()
            frame = torch.frombuffer(text[start : start + _FRAME_BYTES], dtype=torch.uint8)
            self._sending = self._group.send([frame], self._peer, 0)

    def flush(self) -> None:
        sending, self._sending = self._sending, None
        if sending is not None:
            sending.wait()

    def receive(self) -> Any:
        reader = LineReader()
        while True:
            # Gloo fills as much as was sent.
            self._group.recv([self._frame], self._peer, 0).wait(_NO_TIMEOUT)
            if messages := reader.feed_first_line(self._bytes):
                return messages[0]


class Packing:
    """Packs a rank's gradients into one flat host buffer, and unpacks an update from one.

    A buffer begins with the loss, and with flags for the gradients that exist and those that are sparse.
    Frozen parameters come last, and a buffer ends after its last gradient, so they cost nothing until
    unfrozen.
    """

    def __init__(
        self, params: Sequence[Tensor], trainable: Sequence[int], known: set[Tensor], device: torch.device
    ) -> None:
        self.known = known
        """`params`, and the parameters that are left out on purpose."""
        order = sorted(range(len(params)), key=lambda index: not trainable[index])
        self.params = [params[index] for index in order]
        self._device = device
        is_double = any(param.dtype.to_real() == torch.float64 for param in params)
        self._dtype = torch.float64 if is_double else torch.float32
        self._head = 2 + 2 * len(params)
        sizes = [self._head, *(param.numel() * (1 + param.is_complex()) for param in self.params)]
        self._bounds = list(accumulate(size + -size % _ALIGNMENT for size in sizes))
        self._strides = [torch.empty_like(param, device="meta").stride() for param in self.params]
        self.usual_bytes = self._bounds[sum(trainable)] * self._dtype.itemsize

    def clear(self) -> None:
        for param in self.params:
            param.grad = None

    @torch.no_grad()
    def pack(self, loss: Tensor | None, scale: float) -> Tensor:
        """Copy the gradients and divide out the loss `scale`, which may change before they are applied."""
        grads = [param.grad for param in self.params]
        present = {index: grad for index, grad in enumerate(grads) if grad is not None}
        flat = self.padded(None, self._bounds[max(present, default=-1) + 1])
        for index, grad in present.items():
            self._view(flat, index).copy_(grad.to_dense(), non_blocking=True)
        is_sparse = [g is not None and g.is_sparse for g in grads]
        flags = [loss is not None, *(g is not None for g in grads), *is_sparse]
        flat[1 : self._head] = torch.tensor(flags, device="cpu")
        if loss is not None:
            flat[0].copy_(loss.sum(), non_blocking=True)
        drain(self._device)
        if scale != 1:
            flat[self._head :].div_(scale)
        return flat

    @torch.no_grad()
    def unpack(self, flat: Tensor, factor: float, scale: float) -> Tensor | None:
        """Put `flat` times `factor` and the loss `scale` into `.grad`. Return the loss, if there was one."""
        has_loss, *flags = flat[1 : self._head].tolist()
        flat = flat.to(self._device, non_blocking=True)
        if factor * scale != 1:
            flat[self._head :].mul_(factor * scale)
        for index, param in enumerate(self.params):
            grad = self._view(flat, index).to(param.device, param.dtype) if flags[index] else None
            param.grad = grad.to_sparse(1) if grad is not None and flags[len(self.params) + index] else grad
        return flat[0] * factor if has_loss else None

    def padded(self, flat: Tensor | None, numel: int) -> Tensor:
        numel = max(numel, self._bounds[0])
        if flat is not None and len(flat) == numel:
            return flat
        longer = host_buffer(numel, self._dtype, self._device).zero_()
        if flat is not None:
            longer[: len(flat)] = flat
        return longer

    def add(self, total: Tensor | None, flat: Tensor) -> Tensor:
        if total is None:
            return flat
        shorter, longer = sorted((total, flat), key=len)
        longer[: len(shorter)].add_(shorter)
        return longer

    def _view(self, flat: Tensor, index: int) -> Tensor:
        """Return a gradient's view with its parameter's strides, which fused optimizers count on."""
        param, start = self.params[index], self._bounds[index]
        if param.is_complex():
            flat, start = flat.view(self._dtype.to_complex()), start // 2
        return flat.as_strided(param.shape, self._strides[index], start)
