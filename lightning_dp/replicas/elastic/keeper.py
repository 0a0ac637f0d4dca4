"""A thread in each replica's first rank that beats, follows the record and keeps the global state.

It takes part in every merge, also while its replica trains, so all members hold the same bits, and any of
them can admit a joiner. The thread that trains only *asks*, and waits for the answer. An exchange runs on a
third thread, which is left behind if a peer has frozen in it. See Note [Merges].
"""

import json
import logging
import queue
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lightning_dp.comm.transport import Traffic
from lightning_dp.replicas.elastic.ledger import FINISHED, REQUEUED, Ask, Beat, Plan, Record, Terms, slot_of
from lightning_dp.replicas.elastic.merge import Member, Merge, ReplicasDifferError, Wish
from lightning_dp.replicas.elastic.roll import Roll
from lightning_dp.replicas.elastic.rules import Rules
from lightning_dp.replicas.elastic.state import GlobalState, Offer
from lightning_dp.replicas.elastic.store import StoreUnreachableError
from lightning_dp.replicas.elastic.team import Team
from lightning_dp.replicas.outer import Settings

_BUSY_SECONDS, _IDLE_SECONDS = 0.002, 0.05
_SECONDS_FOR_SIGNALS = 3.0  # to reach all ranks of a job
_ROUNDS_TO_KEEP_LATE_WORK = 3

_log = logging.getLogger(__name__)


class Exit(NamedTuple):
    """Why a replica's run has ended without a last merge."""

    how: str
    """ "cut off", "left" after a signal, "missed" the run, "passed" by the next run, or "refused"."""
    text: str


@dataclass
class Answer:
    state: GlobalState
    record: Record
    lands: bool = True
    shown: GlobalState | None = None
    handover: dict[str, Any] | None = None
    exit: Exit | None = None


@dataclass
class _Question:
    ask: Ask
    offer: Offer
    since: float = field(default_factory=time.monotonic)


class Keeper:
    def __init__(
        self,
        roll: Roll,
        slot: int,
        fit: int,
        settings: Settings,
        terms: Terms,
        address: str | None,
        traffic: Traffic,
    ) -> None:
        self.token = f"{slot}:{secrets.token_hex(4)}"
        self.roll, self.terms = roll, terms
        self.beat = Beat(self.token, fit)
        self.member = Member(self.token, settings, terms)
        self.record = Record()
        """The last that `member.state` is known to match."""
        self.exit: Exit | None = None
        self.notes: str | None = None
        """What the writer wants its successor to know."""
        self.signal: Callable[[], str] = str
        self.replies: queue.SimpleQueue[Answer | tuple[Wish, Future[Any]]] = queue.SimpleQueue()
        self._address, self._traffic = address, traffic
        self._rules = Rules(roll, terms, self.token, fit)
        self._question: _Question | None = None
        self._merge: Merge | None = None
        self._team: Team | None = None
        self._threads: list[threading.Thread] = []
        self._wake, self._closed = threading.Event(), threading.Event()
        self._has_read = threading.Event()
        self._has_slot = False
        self._is_stale: bool | None = None
        self._failure = ""
        self._reached = self._active = time.monotonic()
        self._thread = threading.Thread(target=self._keep, name="lightning_dp_keeper", daemon=True)
        self._thread.start()

    # For the thread that trains

    @property
    def is_member(self) -> bool:
        return self.token in self.record.members

    def finds_a_run_under_way(self) -> bool:
        self._has_read.wait(self.terms.heartbeat_timeout)
        return self.roll.record.fit >= self.beat.fit and bool(self._rules.members())

    def ask(self, ask: Ask, offer: Offer) -> None:
        """`replies` gets the answer, perhaps after wishes."""
        self._question = _Question(ask, offer)
        self._wake.set()

    def await_farewell(self) -> None:
        """Until the others know the outcome, and the writer has saved. One of them may hold the store."""
        roll, record, deadline = self.roll, self.record, time.monotonic() + self.terms.timeout

        def is_awaited(token: str) -> bool:
            beat = roll.living().get(token)
            return beat is not None and (token == record.members[0] or beat.commits < record.commits)

        others = [token for token in record.members if token != self.token] if record.is_merged else []
        while any(map(is_awaited, others)) and time.monotonic() < deadline:
            if time.monotonic() - self._reached > self.terms.heartbeat_timeout:
                return
            self._active = time.monotonic()
            time.sleep(0.01)

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        self._thread.join()

    # The keeper's own thread

    def _keep(self) -> None:
        while not self._closed.is_set():
            try:
                self._turn()
            except StoreUnreachableError as error:
                if (silence := time.monotonic() - self._reached) > self.terms.patience:
                    self._end("cut off", f"the store has been unreachable for {silence:.0f} s ({error})")
                self._closed.wait(min(self.terms.heartbeat_timeout / 10, 1.0))
            except Exception as error:
                _log.exception("The keeper of DiLoCo's global state has failed.")
                self._end("cut off", repr(error))
            if self.exit is not None and self._question is not None:
                self._reply(lands=False, exit=self.exit)
            # Soon after news more is likely, so it looks often at first.
            self._wake.wait(min(max((time.monotonic() - self._active) / 8, _BUSY_SECONDS), _IDLE_SECONDS))
            if self._wake.is_set():
                self._wake.clear()
                self._active = time.monotonic()
        self._leave()

    def _turn(self) -> None:
        if self.exit is not None:
            return
        roll, before = self.roll, self.roll.record
        roll.read()
        self._has_read.set()
        self._reached = time.monotonic()
        if roll.record is not before:
            self._active = self._reached
        self._follow(roll.record)
        question = self._question
        if self.exit is None and not self.is_member:
            self._check_as_outsider(roll.record, question)
        elif question is not None and (self._merge is None or self.token not in self._merge.plan.askers):
            self._answer_if_possible(question)
        if self.exit is not None:
            return
        question = question if question is self._question else None
        self.beat.ask = Ask.NOTHING if question is None else question.ask if self.is_member else Ask.JOIN
        self.beat.commits, self.beat.signal = self.record.commits, self.signal()
        self._post_notes()
        roll.write(self.beat)
        if not self.record.outcome and (record := self._rules.next_record()) is not None:
            roll.amend(record)
            self._wake.set()

    def _follow(self, record: Record) -> None:
        roll, merge = self.roll, self._merge
        if self.record.outcome:
            return
        rivals = [
            token for token in roll.beats if slot_of(token) == slot_of(self.token) and token != self.token
        ]
        if rivals and self._has_slot:
            self._end("refused", f"Another process has been started as replica {slot_of(self.token)}.")
            return
        self._has_slot |= self.token in roll.beats
        if merge is not None and (record.plan is None or record.plan.number != merge.plan.number):
            self._merge = None
            if record.committed == merge.plan.number:
                self._commit(merge, record)
            else:
                merge.team.sever()
        if self.is_member:
            self._note(record)
        if record.plan is not None and self.token in record.plan.members:
            self._take_part(record.plan)
        if self._rules.waited("failing", self.is_member and record.failures > 0) > self.terms.patience:
            self._end("cut off", f"the exchanges with the other replicas keep failing ({self._failure})")

    def _note(self, record: Record) -> None:
        old, self.record = self.record, record
        if set(old.members) != set(record.members) and record.members[:1] == [self.token]:
            now, before = (sorted(map(slot_of, tokens)) for tokens in (record.members, old.members))
            lost = sorted(slot_of(token) for token in old.members if token not in record.members)
            joined = sorted(slot_of(token) for token in record.members if token not in old.members and before)
            news = f"; lost {lost}" * bool(lost) + f"; joined by {joined}" * bool(joined)
            _log.info("DiLoCo has %d of %d replicas: %s%s.", len(now), self.roll.slots, now, news)
        if not self.is_member:
            _log.warning("Replica %d was silent for too long, and joins anew.", slot_of(self.token))
            self.member.late, self.member.residuals = [], {}
        elif record.outcome or record.began != old.began:
            self.roll.tell_launcher(record.outcome, self.terms.incarnation)

    def _take_part(self, plan: Plan) -> None:
        if (merge := self._merge) is None:
            team = self._team
            if (
                team is None
                or team.is_broken
                or set(team.members) != set(plan.members)
                or plan.joiners
                or self.roll.record.committed != plan.number - 1
            ):
                team = None
            self._team = team or Team(plan.members, self.token, 3 * self.terms.heartbeat_timeout)
            offer = None if self._question is None else self._question.offer
            self._merge = Merge(plan, self.member, offer, self._team, self._fetch)
            thread = threading.Thread(target=self._exchange, args=(self._merge,), daemon=True)
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            thread.start()
        elif merge.is_over.is_set() and merge.error is None:
            self.beat.holds = plan.number
        elif isinstance(merge.error, ReplicasDifferError):
            self._end("refused", str(merge.error))
        elif merge.is_over.is_set():
            self.beat.failed, self._failure = plan.number, str(merge.error).partition("\n")[0]

    def _exchange(self, merge: Merge) -> None:
        try:
            with torch.no_grad():
                merge.team.connect(self.roll.line, merge.plan.number, self._address)
                merge.run(self.beat.step)
        except ReplicasDifferError as error:  # the others have yet to read the same reports
            merge.error = error
        except Exception as error:
            _log.debug("An exchange between replicas has failed.", exc_info=True)
            merge.team.sever()
            merge.error = error
        merge.is_over.set()
        self._wake.set()

    def _fetch(self, wish: Wish) -> Any:
        granted: Future[Any] = Future()
        self.replies.put((wish, granted))
        return granted.result(self.terms.timeout)

    def _commit(self, merge: Merge, record: Record) -> None:
        plan, member = merge.plan, self.member
        self._traffic.bytes_sent += merge.bytes_sent
        self._traffic.collectives += 1
        if plan.kind != Ask.LOOK:
            member.state, member.residuals = merge.member.state, merge.member.residuals
            member.late = [offer for offer in member.late if offer not in merge.late]
        try:
            self._note(record)
        finally:
            if self.token in (*plan.askers, *plan.joiners):
                shown = merge.member.state if plan.kind == Ask.LOOK else None
                self._reply(lands=shown is None, shown=shown, handover=merge.handover)

    def _answer_if_possible(self, question: _Question) -> None:
        """What needs no merge."""
        record, state, offer = self.record, self.member.state, question.offer
        is_late = offer.rounds != state.rounds and not self.terms.asynchronous
        if record.outcome or is_late:
            if state.rounds - offer.rounds <= _ROUNDS_TO_KEEP_LATE_WORK and offer.work:
                self.member.late = [*self.member.late, offer]
            self._reply()
        elif question.ask == Ask.LOOK and not record.calling:
            if self.terms.asynchronous and offer.rounds != state.rounds:
                self._reply(lands=False, shown=GlobalState(state.moved(offer.deltas).weights))
            elif self.terms.asynchronous or self.beat.step <= max(record.looked, record.step):
                self._reply(lands=False)
        elif question.ask == Ask.LEAVE and not record.calling and self._rules.can_spare_signalled():
            if time.monotonic() - question.since > _SECONDS_FOR_SIGNALS and self.signal() != REQUEUED:
                self._end("left", "The others go on.")

    def _check_as_outsider(self, record: Record, question: _Question | None) -> None:
        roll, fit, terms = self.roll, self.beat.fit, self.terms
        is_over = bool(record.outcome) and record.fit >= fit
        waited = self._rules.waited("outside", question is not None and not self._rules.members())
        if self._is_stale is None and not terms.incarnation:  # it may be that of an earlier job
            self._is_stale = is_over
        if not is_over:
            self._is_stale = False
        if any(beat.fit > fit and token in roll.pulsing for token, beat in roll.living().items()):
            self._end("passed", "The other replicas have finished this run, and are in the next.")
        elif is_over and (not self._is_stale or (waited > terms.patience and self._merge is None)):
            self._end("missed", record.outcome if record.outcome != FINISHED else "")
        elif question is not None and self.signal():
            self._end("left", "It had not yet joined the others.")
        elif waited > terms.timeout and self._merge is None:
            self._end(
                "refused",
                f"Fewer than `min_replicas={terms.min_replicas}` replicas have started within the timeout of "
                f"{terms.timeout:.0f} s. Check that all use the same store.",
            )

    def _post_notes(self) -> None:
        notes = self.notes
        if notes is not None and notes != self.roll.notes and self.record.members[:1] == [self.token]:
            self.roll.post_notes(notes)

    def _reply(self, **details: Any) -> None:
        self._question = None
        self.replies.put(Answer(self.member.state, self.record, **details))

    def _end(self, how: str, text: str) -> None:
        if not self.record.outcome:
            self.exit = self.exit or Exit(how, text)

    def _leave(self) -> None:
        if time.monotonic() - self._reached < self.terms.heartbeat_timeout or self.exit is None:
            with suppress(StoreUnreachableError):
                self._post_notes()
                if self.token in self.roll.beats:
                    self.beat.gone = True
                    self.roll.write(self.beat)
        if self._merge is not None and not isinstance(self._merge.error, ReplicasDifferError):
            self._merge.team.sever()
        for thread in self._threads:  # one that woke up while Python exits would abort the process
            thread.join(1.0)
        self.roll.line.close()
        self._merge = self._team = None

    def read_notes(self) -> Any:
        return json.loads(self.roll.notes)
