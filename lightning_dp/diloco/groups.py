"""The control plane of all replicas together.

Note [Two planes]

A replica has a control plane of its own, on which its ranks meet in every step. They come to the world's
only together, after meeting on their own: a rank that waited there alone could not serve its mates.

The meeting that starts an exchange is attended by a background thread, so that a replica that is ahead
trains on. The plane serves one thread at a time, in the order of the calls.

Lets any rank call the others to a meeting, at no cost while nobody does.

How ranks form replicas, and the process groups within and between them.

The way to the other replicas: Gloo, from host memory, whatever the training device is.
"""

import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_dp.comm.codecs import Channel
from lightning_dp.comm.control import ControlPlane, Handler, Op, Request, Row, Rows
from lightning_dp.comm.groups import Groups, device_timeout, open_transport
from lightning_dp.comm.messages import broadcast_tensors
from lightning_dp.comm.topology import connected_peers, is_large, open_group
from lightning_dp.comm.transport import Traffic

OUTER_STEP = Op.OPTIMIZER_STEP
"""Between replicas only the outer optimizer steps. The meeting's subject is the count of inner steps."""


class WorldPlane(ControlPlane):
    def __init__(self, group: dist.ProcessGroup, replica: ControlPlane) -> None:
        self.replica = replica
        super().__init__(group)
        self.replicas = self.world_size // replica.world_size
        self.replica_number = self.rank // replica.world_size
        self.begin_run()

    def begin_run(self) -> None:
        self.votes = self.replica.votes = self._front = 0
        self.idle = False
        self.catch_up: Callable[[int], object] | None = None
        """Set if replicas may count steps differently. It brings this one to the count of those ahead."""
        self._errands = 0
        self._from_errands: queue.SimpleQueue[Callable[[], object] | Future[Any]] = queue.SimpleQueue()
        self._is_serving = False
        self._background: int | None = None

    @property
    def idle(self) -> bool:
        return self.replica.idle

    @idle.setter
    def idle(self, value: bool) -> None:
        self.replica.idle = value

    @property
    def is_behind(self) -> bool:
        """Whether another rank is known to have passed the next milestone."""
        return self._front > self.votes

    @override
    def negotiate(self, op: Op, subject: int = 0, detail: int = 0) -> list[Request]:
        usual, self.replica.patience = self.replica.patience, self.patience
        try:
            self.replica.negotiate(op, subject, detail)
        finally:
            self.replica.patience = usual
        if op in self._handlers:
            return self._ask(op, subject, detail)
        self.finish_errands()
        return super().negotiate(op, subject, detail)

    @override
    def unanimous(self, vote_op: Op, condition: bool) -> bool:
        if condition := self.replica.unanimous(vote_op, condition):
            self.finish_errands()
        return super().unanimous(vote_op, condition and not self.is_behind)

    def forward_handlers(self, undo: ExitStack) -> None:
        """Call it once all services are offered."""
        for op, handler in list(self._handlers.items()):
            self._handlers[op] = partial(self._serve, handler)
            self.replica.register(op, partial(self._accompany, op), undo)

    def errand(self, clock: int) -> Callable[[Callable[[], Any]], list[Any]]:
        """Book an outer step's meeting. A background thread gives the result its report, and gets all."""
        self._errands += 1

        def attend(report: Callable[[], Any]) -> list[Any]:
            self._background = threading.get_ident()
            outcome: Future[list[Any]] = Future()
            try:
                own = report()
                self._attend(OUTER_STEP, clock, 0)
                outcome.set_result(self.share_all(own))
            except BaseException as error:
                outcome.set_exception(error)
            self._from_errands.put(outcome)
            return outcome.result()

        return attend

    def finish_errands(self) -> None:
        """Wait for the background's meetings, and provide the services that are asked of it there."""
        while self._errands and not self._is_serving:
            news = self._from_errands.get()
            if isinstance(news, Future):
                self._errands -= 1
                news.result()
            else:
                news()

    def _serve(self, handler: Handler, requests: list[Request]) -> None:
        """Services read the trainer's state, so the background hands them over."""
        if threading.get_ident() != self._background:
            handler(requests)
            return
        served = threading.Event()

        def serve() -> None:
            self._is_serving = True
            handler(requests)
            self._is_serving = False
            served.set()

        self._from_errands.put(serve)
        served.wait()

    def _accompany(self, op: Op, requests: list[Request]) -> None:
        """Go along with a mate that needs a service of the world's, with no request like any other's."""
        self._handlers[op](self._ask(op, requests[0].subject, -1 - self.rank))

    def _ask(self, op: Op, subject: int, detail: int) -> list[Request]:
        (behind,) = self.replica.maximum([-self.votes])
        self.finish_errands()
        own, self.votes = self.votes, -behind  # or the mates would be served one by one
        try:
            return super().negotiate(op, subject, detail)
        finally:
            self.votes = own

    @override
    def _exchange_rows(self, own: Row) -> Rows:
        if own.op == OUTER_STEP:  # ranks end this meeting at different steps, so it must bring no news
            own = own._replace(notices=self.agreed_notices)
        while True:
            rows = super()._exchange_rows(own)
            self._front = max(row.votes for row in rows)
            ahead = [row for row in rows if row.op == OUTER_STEP]
            if self.catch_up is None or len(ahead) in (0, len(rows)) or any(map(self._can_move_on, rows)):
                return rows
            if own.op != OUTER_STEP:
                self.catch_up(ahead[0].subject)
                self.finish_errands()

    def _can_move_on(self, row: Row) -> bool:
        return row.op in self._handlers or (row.op >= Op.END_OF_DATA and row.votes < self._front)


class Doorbell:
    """A receive from every connected peer is always posted, and Gloo's own thread fills it.

    Listening is a look. In a large group a rank passes on what it hears, so all know within log N looks.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._peers = connected_peers(group.rank(), group.size())
        with torch.inference_mode(False):
            self._inbox = torch.zeros(len(self._peers), 1, dtype=torch.int64, device="cpu")
        self._receives = list(map(self._listen, range(len(self._peers))))
        self._sends: list[dist.Work] = []  # a send that is dropped may never arrive
        # Calls are numbered, so that one that arrives after its meeting is not answered again.
        self._latest = self._answered = 0

    def ring(self) -> None:
        if not self.is_ringing():
            self._latest = self._answered + 1
            self._tell_peers()

    def is_ringing(self) -> bool:
        known = self._latest
        for position, (arrived,) in enumerate(self._inbox.tolist()):
            if arrived:
                self._receives[position].wait()
                self._latest = max(self._latest, int(self._inbox[position]))
                self._receives[position] = self._listen(position)
        if self._latest > known and is_large(self._group.size()):
            self._tell_peers()
        return self._latest > self._answered

    def answer(self) -> None:
        """All ranks must call it, when they have met."""
        self._answered += 1

    def _tell_peers(self) -> None:
        number = torch.tensor([self._latest], device="cpu")
        self._sends += [self._group.send([number], peer, 0) for peer in self._peers]

    def _listen(self, position: int) -> dist.Work:
        return self._group.recv([self._inbox[position].zero_()], self._peers[position], 0)


class ReplicaGroups(NamedTuple):
    inside: Groups
    world: dist.ProcessGroup
    """All ranks, on Gloo."""
    counterparts: dist.ProcessGroup
    """The ranks that have this one's position in each replica, on Gloo. They exchange the deltas."""
    doorbell: Doorbell


@lru_cache(maxsize=1)
def open_replica_groups(world: dist.ProcessGroup, size: int, timeout: timedelta | None) -> ReplicaGroups:
    """Each `size` consecutive ranks are a replica, so that one can be a host."""
    position = world.rank() % size
    mates = range(world.rank() - position, world.rank() - position + size)
    for_devices = device_timeout(timeout, dist.get_backend(world))
    return ReplicaGroups(
        Groups(
            open_group("control", timeout, ranks=mates),
            open_group("data", for_devices, None, mates),
            open_group("device", for_devices, None, mates),
        ),
        open_group("world", timeout),
        open_group("counterparts", timeout, ranks=range(position, world.size(), size)),
        Doorbell(open_group("doorbell", timeout)),
    )


HOST = torch.device("cpu")


class ReplicaLink:
    def __init__(self, world: WorldPlane, group: dist.ProcessGroup, transport: str, traffic: Traffic) -> None:
        """`group` has this rank's counterparts."""
        self.world = world
        self.traffic = traffic
        name = "p2p" if transport in ("auto", "shared_memory") else transport
        # With counters of its own: that a background thread waits for it blocks nobody.
        self.transport = open_transport(name, group, HOST, Traffic())

    def by_replica(self, reports: Sequence[Any]) -> list[Sequence[Any]]:
        size = self.world.replica.world_size
        return [reports[start : start + size] for start in range(0, len(reports), size)]

    def scale(self, values: Tensor, shares: Sequence[float]) -> Tensor:
        """Prepare `values` in place, so that their mean over the replicas is weighted by `shares`."""
        own = shares[self.world.replica_number]
        if not own:
            return values.zero_()  # they may not be finite
        return values if len(set(shares)) == 1 else values.mul_(own * len(shares) / sum(shares))

    def average(self, flat: Tensor, channel: Channel | None = None) -> None:
        if self.world.replicas == 1 or not flat.numel():
            return
        before = self.transport.traffic.bytes_sent
        if channel is None:
            self.transport.all_reduce(flat).wait()
        else:
            narrow = flat.float()  # codecs work in fp32
            channel.all_reduce(narrow).wait()
            flat.copy_(narrow)
        self._count(self.transport.traffic.bytes_sent - before)

    def copy_from(self, replica: int, tensors: Sequence[Tensor]) -> None:
        if tensors:
            broadcast_tensors(tensors, self.transport.group, HOST, replica)
            copies = self.world.replicas - 1 if replica == self.world.replica_number else 0
            self._count(copies * sum(tensor.nbytes for tensor in tensors))

    @contextmanager
    def blocking(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.traffic.seconds_blocked += time.perf_counter() - start

    def _count(self, sent: int) -> None:
        self.traffic.bytes_sent += sent
        self.traffic.collectives += 1


def shares_of(work: Sequence[int], sound: Sequence[bool]) -> list[int]:
    """Each replica's weight in a mean. If none of the sound ones has worked, they count alike."""
    shares = [amount * flag for amount, flag in zip(work, sound, strict=True)]
    return shares if any(shares) else list(map(int, sound))
