"""The control plane of all replicas together.

Note [Two planes]

A replica has a control plane of its own, on which its ranks meet in every step. They come to the world's
only together, after meeting on their own: a rank that waited there alone could not serve its mates.

The meeting that starts an exchange is attended by a background thread, so that a replica that is ahead
trains on. The plane serves one thread at a time, in the order of the calls.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch.distributed as dist
from typing_extensions import override

from lightning_dp.comm.control import ControlPlane, Intent, Request, Row, Rows

OUTER_STEP = Intent.OPTIMIZER_STEP
"""Between replicas only the outer optimizer steps. The meeting's subject is the count of inner steps."""

Service = Callable[[list[Request]], object]


class WorldPlane(ControlPlane):
    def __init__(self, group: dist.ProcessGroup, replica: ControlPlane) -> None:
        self.replica = replica
        super().__init__(group)
        self.replicas = self.world_size // replica.world_size
        self.replica_number = self.rank // replica.world_size
        self.begin_run()

    def begin_run(self) -> None:
        self.milestones = self.replica.milestones = self._front = 0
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
        return self._front > self.milestones

    @override
    def meet(self, intent: Intent, subject: int = 0, detail: int = 0) -> list[Request]:
        usual, self.replica.patience = self.replica.patience, self.patience
        try:
            self.replica.meet(intent, subject, detail)
        finally:
            self.replica.patience = usual
        if intent in self.services:
            return self._ask(intent, subject, detail)
        self.finish_errands()
        return super().meet(intent, subject, detail)

    @override
    def unanimous(self, milestone: Intent, condition: bool) -> bool:
        if condition := self.replica.unanimous(milestone, condition):
            self.finish_errands()
        return super().unanimous(milestone, condition and not self.is_behind)

    def open_services(self, undo: ExitStack) -> None:
        """Call it once all services are offered."""
        for intent, service in list(self.services.items()):
            self.services[intent] = partial(self._serve, service)
            self.replica.services[intent] = partial(self._accompany, intent)
            undo.callback(self.replica.services.pop, intent, None)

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

    def _serve(self, service: Service, requests: list[Request]) -> None:
        """Services read the trainer's state, so the background hands them over."""
        if threading.get_ident() != self._background:
            service(requests)
            return
        served = threading.Event()

        def serve() -> None:
            self._is_serving = True
            service(requests)
            self._is_serving = False
            served.set()

        self._from_errands.put(serve)
        served.wait()

    def _accompany(self, intent: Intent, requests: list[Request]) -> None:
        """Go along with a mate that needs a service of the world's, with no request like any other's."""
        self.services[intent](self._ask(intent, requests[0].subject, -1 - self.rank))

    def _ask(self, intent: Intent, subject: int, detail: int) -> list[Request]:
        (behind,) = self.replica.maximum([-self.milestones])
        self.finish_errands()
        own, self.milestones = self.milestones, -behind  # or the mates would be served one by one
        try:
            return super().meet(intent, subject, detail)
        finally:
            self.milestones = own

    @override
    def _roll_call(self, own: Row) -> Rows:
        if own.intent == OUTER_STEP:  # ranks end this meeting at different steps, so it must bring no news
            own = own._replace(notices=self.agreed_notices)
        while True:
            rows = super()._roll_call(own)
            self._front = max(row.milestones for row in rows)
            ahead = [row for row in rows if row.intent == OUTER_STEP]
            if self.catch_up is None or len(ahead) in (0, len(rows)) or any(map(self._can_move_on, rows)):
                return rows
            if own.intent != OUTER_STEP:
                self.catch_up(ahead[0].subject)
                self.finish_errands()

    def _can_move_on(self, row: Row) -> bool:
        return row.intent in self.services or (
            row.intent >= Intent.END_OF_DATA and row.milestones < self._front
        )
