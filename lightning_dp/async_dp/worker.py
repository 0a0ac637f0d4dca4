"""The connections of asynchronous training: Gloo groups of its own, and lines of JSON on one of them.

A rank's gradients as one flat host buffer, and back.

One rank's part in an epoch. Its threads join each update's all-reduce, whatever its main thread does.

The control plane of ranks that run the same steps, but not at the same time.
"""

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
    Allowance,
    Events,
    GradientReport,
    Ledger,
    Position,
    Sequencer,
    Ticket,
    Update,
)
from lightning_dp.comm.control import ControlPlane, Op, Row, Rows
from lightning_dp.comm.errors import PeersLostError, RanksDisagreeError
from lightning_dp.comm.messages import LineReader, to_line
from lightning_dp.comm.streams import drain, host_buffer
from lightning_dp.comm.topology import connect, open_group
from lightning_dp.comm.transport import Transport
from lightning_dp.comm.user_collectives import check_every_collective

_FRAME_BYTES = 2**14
_FOR_EVER = timedelta(days=365)  # a line is silent during validation, however long that takes


class VersionGroups(NamedTuple):
    messages: dist.ProcessGroup
    gradients: dist.ProcessGroup
    """Apart, so that no message queues behind a gradient."""


@lru_cache(maxsize=1)
def open_version_groups(world: dist.ProcessGroup, timeout: timedelta | None) -> VersionGroups:
    groups = VersionGroups(*(open_group(name, timeout) for name in VersionGroups._fields))
    connect(groups.messages, [0] if world.rank() else range(1, world.size()))
    return groups


class JsonConnection:
    """To one peer. One thread may send while another receives. A short message is one Gloo send."""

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
            self._group.recv([self._frame], self._peer, 0).wait(_FOR_EVER)  # Gloo fills as much as was sent.
            if messages := reader.feed_first_line(self._bytes):
                return messages[0]


_ALIGNMENT = 16  # elements


class Packing:
    """A buffer begins with the loss, and with flags for the gradients that exist and those that are sparse.

    Frozen parameters come last, and a buffer ends after its last gradient, so they cost nothing until thawed.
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
        """Copy the gradients, without the loss `scale`, which may change before they count."""
        grads = [param.grad for param in self.params]
        present = {index: grad for index, grad in enumerate(grads) if grad is not None}
        flat = self.padded(None, self._bounds[max(present, default=-1) + 1])
        for index, grad in present.items():
            self._view(flat, index).copy_(grad.to_dense(), non_blocking=True)
        flags = [
            loss is not None,
            *(g is not None for g in grads),
            *(g is not None and g.is_sparse for g in grads),
        ]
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
        """With the parameter's strides, which fused optimizers count on."""
        param, start = self.params[index], self._bounds[index]
        if param.is_complex():
            flat, start = flat.view(self._dtype.to_complex()), start // 2
        return flat.as_strided(param.shape, self._strides[index], start)


class Arrival(NamedTuple):
    update: Update
    mean: Tensor
    """The sum of the update's packed gradients, over the world size."""


class AsyncWorker:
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
        self._lines = [JsonConnection(group, peer) for peer in (range(1, group.size()) if ledger else [0])]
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
        self._say("gradient", GradientReport(self.applied, received, numel, has_more, logs))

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

    def _relay(self, sequencer: Sequencer, peer: int, line: JsonConnection) -> None:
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


Refusal = Callable[[str], BaseException]


class VersionPlane(ControlPlane):
    """During an epoch no meeting shows who has passed a milestone, so the sequencer does.

    Notices reach it with every message, and come back with an update, after which all ranks act on them.
    """

    def __init__(self, group: dist.ProcessGroup, device_group: dist.ProcessGroup) -> None:
        super().__init__(group, device_group)
        self.member: AsyncWorker | None = None
        """Set during an epoch."""
        self._refusal: Refusal | None = None

    def position(self) -> Position:
        return Position(self.votes, self.negotiations, int(self.notices))

    @contextmanager
    def alone(self, refusal: Refusal) -> Iterator[None]:
        """For code that the other ranks do not run: a call that needs them raises `refusal(its name)`."""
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
        if self.member is None:
            return super().unanimous(vote_op, condition)
        holds = condition and self.member.vote()
        self.votes += 1
        return holds

    @override
    def _exchange_rows(self, own: Row) -> Rows:
        doing = Op(own.op).name.lower().replace("_", " ")
        if self._refusal is not None:
            raise self._refusal(doing)
        if self.member is not None:
            self.member.announce_meeting(doing)
        return super()._exchange_rows(own)
