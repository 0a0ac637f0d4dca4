"""Communication between fixed replicas: their process groups, their control plane and their transport.

Note [Two planes]

Each replica has a control plane of its own, on which its ranks negotiate in every step. They negotiate on
the world's plane only together, after doing so on their own. A rank that waited on the world's plane alone
could not take part in the ops of the other ranks of its replica.

The negotiation that starts an outer step runs on a background thread, so that a replica that is ahead keeps
training. Only one thread at a time uses the world's plane, in the order of the calls.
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

HOST = torch.device("cpu")
# Between replicas only the outer optimizer steps. The op's subject is the count of inner steps.
OUTER_STEP = Op.OPTIMIZER_STEP


class WorldPlane(ControlPlane):
    """The control plane of all ranks of all replicas. See Note [Two planes]."""

    def __init__(self, group: dist.ProcessGroup, replica: ControlPlane) -> None:
        self.replica = replica
        super().__init__(group)
        self.replicas = self.world_size // replica.world_size
        self.replica_number = self.rank // replica.world_size
        self.begin_run()

    def begin_run(self) -> None:
        self.votes = self.replica.votes = self._most_votes = 0
        self.idle = False
        self.catch_up: Callable[[int], object] | None = None
        """If replicas may count steps differently, this advances this one to the count of those ahead."""
        self._scheduled_steps = 0
        self._from_background: queue.SimpleQueue[Callable[[], object] | Future[Any]] = queue.SimpleQueue()
        self._is_in_handler = False
        self._background: int | None = None

    @property
    def idle(self) -> bool:
        return self.replica.idle

    @idle.setter
    def idle(self, value: bool) -> None:
        self.replica.idle = value

    @property
    def is_behind(self) -> bool:
        """Whether another rank is known to have passed the next vote. See Note [Votes]."""
        return self._most_votes > self.votes

    @override
    def negotiate(self, op: Op, subject: int = 0, detail: int = 0) -> list[Request]:
        usual, self.replica.patience = self.replica.patience, self.patience
        try:
            self.replica.negotiate(op, subject, detail)
        finally:
            self.replica.patience = usual
        if op in self._handlers:
            return self._negotiate_handled(op, subject, detail)
        self.finish_background()
        return super().negotiate(op, subject, detail)

    @override
    def unanimous(self, vote_op: Op, condition: bool) -> bool:
        if condition := self.replica.unanimous(vote_op, condition):
            self.finish_background()
        return super().unanimous(vote_op, condition and not self.is_behind)

    def forward_handlers(self, undo: ExitStack) -> None:
        """Let the replica's plane start the world's handlers. Call it once all of them are registered."""
        for op, handler in list(self._handlers.items()):
            self._handlers[op] = partial(self._run_on_main_thread, handler)
            self.replica.register(op, partial(self._join_replica, op), undo)

    def schedule_outer_step(self, clock: int) -> Callable[[Callable[[], Any]], list[Any]]:
        """Schedule an outer step's negotiation, and return the function that a background thread must call.

        That function takes a callable that makes this rank's report, and returns the reports of all ranks.
        """
        self._scheduled_steps += 1

        def share_reports(report: Callable[[], Any]) -> list[Any]:
            self._background = threading.get_ident()
            outcome: Future[list[Any]] = Future()
            try:
                own = report()
                self._negotiation_loop(OUTER_STEP, clock, 0)
                outcome.set_result(self.share_all(own))
            except BaseException as error:
                outcome.set_exception(error)
            self._from_background.put(outcome)
            return outcome.result()

        return share_reports

    def finish_background(self) -> None:
        """Wait for the background thread's negotiations, and run the handlers that it passes over."""
        while self._scheduled_steps and not self._is_in_handler:
            item = self._from_background.get()
            if isinstance(item, Future):
                self._scheduled_steps -= 1
                item.result()
            else:
                item()

    def _run_on_main_thread(self, handler: Handler, requests: list[Request]) -> None:
        """Handlers read the trainer's state, so the background thread passes them to the main thread."""
        if threading.get_ident() != self._background:
            handler(requests)
            return
        done = threading.Event()

        def run() -> None:
            self._is_in_handler = True
            handler(requests)
            self._is_in_handler = False
            done.set()

        self._from_background.put(run)
        done.wait()

    def _join_replica(self, op: Op, requests: list[Request]) -> None:
        """Join a rank of this replica in its op on the world's plane, with a detail that matches no other."""
        self._handlers[op](self._negotiate_handled(op, requests[0].subject, -1 - self.rank))

    def _negotiate_handled(self, op: Op, subject: int, detail: int) -> list[Request]:
        (behind,) = self.replica.maximum([-self.votes])
        self.finish_background()
        own, self.votes = self.votes, -behind  # or the replica's ranks would get their turns one by one
        try:
            return super().negotiate(op, subject, detail)
        finally:
            self.votes = own

    @override
    def _exchange_rows(self, own: Row) -> Rows:
        if own.op == OUTER_STEP:  # Ranks end this negotiation at different steps, so it carries no notices.
            own = own._replace(notices=self.agreed_notices)
        while True:
            rows = super()._exchange_rows(own)
            self._most_votes = max(row.votes for row in rows)
            ahead = [row for row in rows if row.op == OUTER_STEP]
            if self.catch_up is None or len(ahead) in (0, len(rows)) or any(map(self._can_move_on, rows)):
                return rows
            if own.op != OUTER_STEP:
                self.catch_up(ahead[0].subject)
                self.finish_background()

    def _can_move_on(self, row: Row) -> bool:
        return row.op in self._handlers or (row.op >= Op.END_OF_DATA and row.votes < self._most_votes)


class Notifier:
    """Lets any rank call all others to a negotiation, at no cost while no rank does.

    A receive from every connected peer is always posted, and Gloo's own thread fills it, so a check only
    reads memory. In a large group each rank passes a call on, and all have it within log N checks.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._peers = connected_peers(group.rank(), group.size())
        with torch.inference_mode(False):
            self._inbox = torch.zeros(len(self._peers), 1, dtype=torch.int64, device="cpu")
        self._receives = list(map(self._listen, range(len(self._peers))))
        self._sends: list[dist.Work] = []  # a send that is dropped may never arrive
        # Calls are numbered, so that one that arrives after its negotiation is not acknowledged again.
        self._latest = self._acknowledged = 0

    def notify(self) -> None:
        if not self.is_pending():
            self._latest = self._acknowledged + 1
            self._tell_peers()

    def is_pending(self) -> bool:
        known = self._latest
        for position, (arrived,) in enumerate(self._inbox.tolist()):
            if arrived:
                self._receives[position].wait()
                self._latest = max(self._latest, int(self._inbox[position]))
                self._receives[position] = self._listen(position)
        if self._latest > known and is_large(self._group.size()):
            self._tell_peers()
        return self._latest > self._acknowledged

    def acknowledge(self) -> None:
        """Mark the pending call as handled. All ranks must do so after the negotiation."""
        self._acknowledged += 1

    def _tell_peers(self) -> None:
        number = torch.tensor([self._latest], device="cpu")
        self._sends += [self._group.send([number], peer, 0) for peer in self._peers]

    def _listen(self, position: int) -> dist.Work:
        return self._group.recv([self._inbox[position].zero_()], self._peers[position], 0)


class ReplicaGroups(NamedTuple):
    """The process groups within this rank's replica and between replicas. The latter use Gloo."""

    inside: Groups
    world: dist.ProcessGroup
    counterparts: dist.ProcessGroup  # The ranks at this one's position in each replica exchange deltas.
    notifier: Notifier


@lru_cache(maxsize=1)
def open_replica_groups(world: dist.ProcessGroup, size: int, timeout: timedelta | None) -> ReplicaGroups:
    """Make a replica of every `size` consecutive ranks, so that a replica can be one host."""
    position = world.rank() % size
    ranks = range(world.rank() - position, world.rank() - position + size)
    for_devices = device_timeout(timeout, dist.get_backend(world))
    return ReplicaGroups(
        Groups(
            open_group("control", timeout, ranks=ranks),
            open_group("data", for_devices, None, ranks),
            open_group("device", for_devices, None, ranks),
        ),
        open_group("world", timeout),
        open_group("counterparts", timeout, ranks=range(position, world.size(), size)),
        Notifier(open_group("doorbell", timeout)),
    )


class ReplicaLink:
    """Moves tensors between this rank and its counterparts: by Gloo from host memory, on any device."""

    def __init__(self, world: WorldPlane, group: dist.ProcessGroup, transport: str, traffic: Traffic) -> None:
        self.world = world
        self.traffic = traffic
        name = "p2p" if transport in ("auto", "shared_memory") else transport
        # It has its own counters, because a wait of the background thread does not block training.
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


def shares_of(work: Sequence[int], usable: Sequence[bool]) -> list[int]:
    """Return each replica's weight in a mean. If no usable replica has worked, they count equally."""
    shares = [amount * flag for amount, flag in zip(work, usable, strict=True)]
    return shares if any(shares) else list(map(int, usable))
