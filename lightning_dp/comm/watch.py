"""A thread in each rank that learns why another has failed, and frees its own from waiting for that one.

Note [Inquiries]
The thread waits until a rank raises, a process ends in mid-run, or a collective fails or hangs on the
device. The hub then asks all ranks how they are until it can name the first cause, and tells them. Unless
all have raised at the same place, each then breaks its process groups, so that its collectives raise
instead of waiting. The threads end when all ranks have left their run, and start again with the next.
"""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from lightning_dp.comm import stacks, verdict
from lightning_dp.comm.groups import sever_groups
from lightning_dp.comm.stall import Stall
from lightning_dp.comm.star import HUB, Star
from lightning_dp.comm.verdict import SILENCE_SECONDS, Report, Verdict

_POLL_SECONDS = 0.05
_LOOK_SECONDS = 1.0
_SECONDS_FOR_ALL_TO_LEAVE = 1.0


class Watch:
    """Outlives runs, as the process groups do. `ranks` are the global ranks of the star's members."""

    def __init__(self, star: Star, position: int, ranks: Sequence[int]) -> None:
        self.verdict: Verdict | None = None
        self._star, self._position, self._ranks = star, position, ranks
        self._others = [n for n in range(len(ranks)) if n != HUB] if position == HUB else [HUB]
        self._changed = threading.Condition()
        self._running = {*self._others, position}
        """Who is in a run, as far as this rank knows."""
        self._gone: set[int] = set()
        self._runs = 0
        self._thread = 0
        self._counts: Callable[[], Sequence[int]] = tuple
        self._on_fatal: Callable[[Verdict], object] | None = None
        self._failure: Report | None = None
        self._stall: Stall | None = None
        self._last_heard = 0.0
        # The hub's inquiry
        self._inquiries = 0
        self._opened: float | None = None
        self._reports: dict[int, Report] = {}
        self._asked: set[int] = set()
        self._last_asked = 0.0
        self._listener: threading.Thread | None = None
        self._resting: set[int] = set()
        """Who has no thread that would answer."""

    @property
    def fatal_verdict(self) -> Verdict | None:
        return self.verdict if self.verdict is not None and self.verdict.is_fatal else None

    def begin_run(
        self, counts: Callable[[], Sequence[int]], on_fatal: Callable[[Verdict], object], stall: Stall
    ) -> None:
        """`counts` measures the calling thread's progress. `on_fatal` is called on any thread."""
        with self._changed:
            self._runs, self._thread = self._runs + 1, threading.get_ident()
            self._counts, self._on_fatal, self._failure, self._stall = counts, on_fatal, None, stall
            self.verdict = self.fatal_verdict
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

    def report(self, error: BaseException) -> Verdict:
        """Tell the others that this rank has failed, and wait for the first cause: seconds at most."""
        with self._changed:
            if (fatal := self.fatal_verdict) is not None:
                return fatal
            self._announce_failure(stacks.report_error(error, self._progress()))
            while self.verdict is None:
                self._seek_verdict()
                if self.verdict is None:
                    self._changed.wait(_POLL_SECONDS)
            return self.verdict

    def _announce_failure(self, own: Report) -> None:
        self.verdict, self._last_heard, self._failure = None, time.monotonic(), own
        if self._position == HUB:
            self._record(HUB, own)
        else:
            self._star.send(HUB, {"report": own})

    def _seek_verdict(self) -> None:
        if self._position == HUB:
            self._inquire()
        elif HUB in self._gone:
            self._conclude(Verdict("finished", self._ranks[:1], f"Rank {self._ranks[0]} has exited."))
        elif HUB in self._resting:
            if time.monotonic() - self._last_heard > SILENCE_SECONDS:
                self._conclude(verdict.finished(self._ranks[:1]))
        elif time.monotonic() - self._last_heard > SILENCE_SECONDS:
            self._conclude(verdict.stopped(self._ranks[:1]))

    def _look_for_a_stall(self) -> None:
        if self._stall is None or self.fatal_verdict is not None:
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

    def _own_report(self) -> Report:
        if self._failure is not None:
            return self._failure
        if self._position not in self._running:
            return Report("finished", self._progress())
        own = stacks.report_thread(self._thread, self._progress())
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
                if self.fatal_verdict is not None or is_alone or self._position in self._resting:
                    self._listener = None
                    return

    def _handle(self, sender: int, message: dict[str, Any] | None) -> None:
        if self.fatal_verdict is not None:
            return
        if message is None:
            self._gone.add(sender)
            if sender in self._running and self._position == HUB:
                self._record(sender, Report("died"))
            elif sender in self._running:
                self._conclude(verdict.died(self._ranks[HUB]))
        elif "running" in message:
            (self._running.add if message["running"] else self._running.discard)(sender)
            self._resting.discard(sender)
        elif "rest" in message:
            has_left = message["rest"] == self._runs and self._position not in self._running
            self._resting = {HUB, self._position} if has_left else {HUB}
        elif "question" in message:
            self._star.send(HUB, {"answer": self._own_report(), "inquiry": message["question"]})
        elif "report" in message:
            self._record(sender, Report(*message["report"]))
        elif "answer" in message and message["inquiry"] == self._inquiries:
            self._asked.discard(sender)
            self._record(sender, Report(*message["answer"]))
        elif "verdict" in message:
            self._conclude(Verdict(*message["verdict"]))

    def _record(self, position: int, report: Report) -> None:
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
                    self._record(other, Report("finished"))
                elif other not in self._asked:
                    self._asked.add(other)
                    self._star.send(other, {"question": self._inquiries})
        if (found := verdict.judge(self._reports, self._ranks, now - self._opened)) is not None:
            self._inquiries += 1
            self._opened, self._reports, self._asked, self._last_asked = None, {}, set(), 0.0
            for other in self._others:
                self._star.send(other, {"verdict": found})
            self._conclude(found)

    def _conclude(self, found: Verdict) -> None:
        self.verdict, self._failure = found, None
        if found.is_fatal:
            if self._on_fatal is not None:
                self._on_fatal(found)
            sever_groups(self._ranks)
        self._changed.notify_all()
