"""A thread in each replica's first rank that beats, follows the record and keeps the global state.

It takes part in every merge, also while its replica trains, so all members hold the same bits, and any of
them can admit a joiner. The thread that trains only *asks*, and waits for the answer. An exchange runs on a
third thread, which is left behind if a peer has frozen in it. See Note [Merges].

After the last merge: the record no longer changes, so each replica decides from the beats alone.
"""

import logging
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lightning_dp.comm.transport import Traffic
from lightning_dp.diloco.elastic.membership import (
    REQUEUED,
    Admission,
    Ask,
    Beat,
    ElasticSettings,
    LivenessProbe,
    Membership,
    RunRecord,
    command_checksum,
    describe_change,
    slot_of,
)
from lightning_dp.diloco.elastic.merge import Exchanges, Merge, MergeMember, ReplicasDifferError, Wish
from lightning_dp.diloco.elastic.rules import Exit, MembershipRules, Outsider
from lightning_dp.diloco.elastic.store import StoreUnreachableError
from lightning_dp.diloco.outer import GlobalState, Offer, RoundSettings

_BUSY_SECONDS, _IDLE_SECONDS = 0.002, 0.05
_SECONDS_FOR_SIGNALS = 3.0  # to reach all ranks of a job
_ROUNDS_TO_KEEP_LATE_WORK = 3
_FAILURES_TO_GIVE_UP = 4

_log = logging.getLogger("lightning.pytorch.lightning_dp")  # under Lightning's, which shows INFO by default


@dataclass
class Answer:
    state: GlobalState
    record: RunRecord
    lands: bool = True
    shown: GlobalState | None = None
    handover: dict[str, Any] | None = None
    exit: Exit | None = None


class _Question(NamedTuple):
    ask: Ask
    offer: Offer


class Coordinator:
    def __init__(
        self,
        membership: Membership,
        slot: int,
        fit: int,
        settings: RoundSettings,
        elastic: ElasticSettings,
        traffic: Traffic,
    ) -> None:
        self.token = f"{slot}:{secrets.token_hex(4)}"
        self.membership, self.elastic = membership, elastic
        self.beat = Beat(self.token, fit, elastic.job, command_checksum())
        self.member = MergeMember(self.token, settings, elastic)
        self.record = RunRecord()
        """The last that `member.state` is known to match."""
        self.exit: Exit | None = None
        self.signal: Callable[[], str] = str
        self.replies: queue.SimpleQueue[Answer | tuple[Wish, Future[Any]]] = queue.SimpleQueue()
        self._traffic = traffic
        self._wake, self._closed, self._has_read = threading.Event(), threading.Event(), threading.Event()
        self._rules = MembershipRules(membership, elastic, self.token, fit)
        self._door = LivenessProbe(self.beat, elastic.address, elastic.heartbeat_timeout / 4)
        self._admission = Admission(membership, self._door, self.beat)
        self._outsider = Outsider(membership, self._rules, self._door, self.beat, elastic)
        self._exchanges = Exchanges(membership, self.member, self._fetch, self._wake.set)
        self._question: _Question | None = None
        self._notes: Any = None
        self._told: str | None = None
        self._has_slot = self._has_ended = False
        self._reached = self._active = time.monotonic()
        self._thread = threading.Thread(target=self._keep, name="lightning_dp_keeper", daemon=True)
        self._thread.start()

    # For the thread that trains

    @property
    def is_member(self) -> bool:
        return self.token in self.record.members

    @property
    def reaches_store(self) -> bool:
        return time.monotonic() - self._reached < self.elastic.heartbeat_timeout

    def finds_a_run_under_way(self) -> bool:
        self._has_read.wait(self.elastic.heartbeat_timeout)
        return self.membership.record.fit >= self.beat.fit and bool(self._rules.members())

    def ask(self, ask: Ask, offer: Offer) -> None:
        """`replies` gets the answer, perhaps after wishes."""
        self._question = _Question(ask, offer)
        self._wake.set()

    def leave_notes(self, notes: Any) -> None:
        """For the next writer. It waits a little for the store, so that a death does not overtake them."""
        self._notes, deadline = notes, time.monotonic() + self.elastic.heartbeat_timeout / 4
        self._wake.set()
        while self._notes and self.record.members[:1] == [self.token] and time.monotonic() < deadline:
            time.sleep(_BUSY_SECONDS)

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        self._thread.join()

    # The keeper's own thread

    @property
    def _is_complete(self) -> bool:
        """Whether this replica has the result of the last merge, and so needs nobody."""
        return bool(self.record.outcome) and self.is_member

    def _keep(self) -> None:
        while not self._closed.is_set():
            try:
                if self.exit is None:
                    self._turn()
                    self._reached = time.monotonic()  # only now, since a store may be read and not written
            except StoreUnreachableError as error:
                patience = _SECONDS_FOR_SIGNALS if self.signal() else self.elastic.patience
                if (silence := time.monotonic() - self._reached) > patience:
                    self._end("cut off", f"the store has been unreachable for {silence:.0f} s ({error})")
                self._closed.wait(min(self.elastic.heartbeat_timeout / 10, 1.0))
            except Exception as error:
                _log.exception("The keeper of DiLoCo's global state has failed.")
                self.exit = Exit("cut off", repr(error))
            if self._question is not None and (self.exit is not None or self._is_complete):
                self._reply(lands=self.exit is None, exit=self.exit)
            # Soon after news more is likely, so it looks often at first.
            self._wake.wait(min(max((time.monotonic() - self._active) / 8, _BUSY_SECONDS), _IDLE_SECONDS))
            if self._wake.is_set():
                self._wake.clear()
                self._active = time.monotonic()
        self._leave()

    def _turn(self) -> None:
        membership, beat, before = self.membership, self.beat, self.membership.record
        self._door.tend()
        membership.read()
        self._has_read.set()
        if not self._admission.is_granted():
            if self._admission.refusal:
                self._end("refused", self._admission.refusal)
            return
        beat.signal = self.signal()
        if membership.record is not before:
            self._active = time.monotonic()
        if not self._is_complete:
            self._follow(membership.record)
        self._door.look_after(membership.silent(), membership.dead)
        question, merge = self._question, self._exchanges.merge
        if not self.is_member:
            self.exit = self.exit or self._outsider.check(question is not None, merge is not None)
        elif question is not None and (merge is None or self.token not in merge.plan.askers):
            self._answer_if_possible(question)
        if self.exit is not None:
            return
        is_open = question is not None and question is self._question
        beat.ask = (
            Ask.NOTHING if not is_open or not question else question.ask if self.is_member else Ask.JOIN
        )
        beat.commits = self.record.commits
        self._publish()
        membership.write(beat)
        if not self._is_complete and (record := self._rules.next_record()) is not None:
            membership.amend(record)
            self._wake.set()

    def _follow(self, record: RunRecord) -> None:
        membership, beat, slot = self.membership, self.beat, slot_of(self.token)
        if self._has_slot and any(
            slot_of(token) == slot and token != self.token for token in membership.beats
        ):
            self._end("refused", f"Another process has been started as replica {slot}.")
            return
        self._has_slot |= self.token in membership.beats
        if (committed := self._exchanges.settle(record)) is not None:
            self._commit(committed, record)
        if self.is_member:
            self._note(record)
        if record.plan is not None and self.token in record.plan.members:
            self._exchanges.take_part(record, beat, self._question.offer if self._question else None)
        if isinstance(error := self._exchanges.error, ReplicasDifferError):
            self._end("refused", str(error))
        if self.is_member and record.failures and record.plan is None and beat.knocked != record.plans:
            self._door.knock(
                [membership.beats[t] for t in record.members if t in membership.beats], record.plans
            )
        is_failing = (
            self._rules.waited("failing", self.is_member and record.failures > 0) > self.elastic.patience
        )
        if is_failing and record.failures >= _FAILURES_TO_GIVE_UP:
            cause = str(error or "at another replica").partition("\n")[0]
            self._end("cut off", f"the exchanges between the replicas keep failing ({cause})")

    def _note(self, record: RunRecord) -> None:
        old, self.record = self.record, record
        self._outsider.note_membership()
        self.beat.run = record.run
        if set(old.members) != set(record.members) and record.members[:1] == [self.token]:
            _log.info(describe_change(old.members, record.members, self.membership.slots))
        if not self.is_member:
            _log.warning("The others have gone on without replica %d. It joins anew.", slot_of(self.token))
            self.member.late, self.member.residuals = [], {}

    def _fetch(self, wish: Wish) -> Any:
        granted: Future[Any] = Future()
        self.replies.put((wish, granted))
        return granted.result(self.elastic.timeout)

    def _commit(self, merge: Merge, record: RunRecord) -> None:
        plan, member = merge.plan, self.member
        self._traffic.bytes_sent += merge.bytes_sent
        self._traffic.collectives += 1
        if plan.kind != Ask.LOOK:
            member.state, member.residuals = merge.member.state, merge.member.residuals
            member.late = [offer for offer in member.late if offer not in merge.late]
        self._note(record)
        if self.token in (*plan.askers, *plan.joiners) and self.is_member:
            shown = merge.member.state if plan.kind == Ask.LOOK else None
            self._reply(lands=shown is None, shown=shown, handover=merge.handover)

    def _answer_if_possible(self, question: _Question) -> None:
        """What needs no merge."""
        record, state, offer = self.record, self.member.state, question.offer
        is_late = offer.rounds != state.rounds
        looks_alone = self.elastic.asynchronous or self.beat.step <= max(record.looked, record.step)
        is_announced = bool(
            self.membership.beats.get(self.token, Beat()).signal
        )  # or all might leave, unsaved
        can_leave = is_announced and self.beat.signal != REQUEUED and self._rules.can_spare_signalled()
        signalled = self._rules.waited("signal", bool(self.beat.signal) and can_leave and not record.calling)
        if record.outcome:
            self._reply()
        elif signalled > _SECONDS_FOR_SIGNALS:
            self._end("left", "The others go on.")
        elif is_late and not self.elastic.asynchronous:
            if state.rounds - offer.rounds <= _ROUNDS_TO_KEEP_LATE_WORK and offer.work:
                self.member.late = [*self.member.late, offer]
            self._reply()
        elif question.ask == Ask.LOOK and looks_alone and not record.calling:
            is_in_module = offer.deltas and not is_late
            shown = None if is_in_module else GlobalState(state.moved(offer.deltas).weights)
            self._reply(lands=False, shown=shown)

    def _publish(self) -> None:
        record, notes = self.record, self._notes
        if self._has_ended:
            self.membership.tell_of_ending(self.elastic.incarnation)
            self._has_ended = False
        if self.is_member and record.outcome != self._told and self.membership.record.run == record.run:
            self.membership.tell_launcher(record.outcome)
            self._told = record.outcome
        if notes is not None and record.members[:1] == [self.token]:
            self.membership.post_notes(record.run, notes)
            self._notes = None if self._notes is notes else self._notes

    def _reply(self, **details: Any) -> None:
        self._question = None
        self._has_ended |= self._is_complete  # only now, since training that is stuck never asks
        self.replies.put(Answer(self.member.state, self.record, **details))

    def _end(self, how: str, text: str) -> None:
        if not self._is_complete:
            self.exit = self.exit or Exit(how, text)

    def _leave(self) -> None:
        if self.reaches_store or self.exit is None:
            with suppress(StoreUnreachableError):
                self._publish()
                if self.token in self.membership.beats:
                    self.beat.gone = True
                    self.membership.write(self.beat)
        self._exchanges.close()
        self._door.close()
        self.membership.line.close()


def await_writer(coordinator: Coordinator) -> bool:
    """Until it has saved. True if it is lost before that, and this replica is the next in line."""
    membership, is_lost = coordinator.membership, False
    for _ in _polls(coordinator):
        writer, *others = coordinator.record.members
        if writer == coordinator.token:
            return is_lost
        is_alive = membership.is_alive(writer)  # first, since it leaves once it has saved
        beats = (beat for beat in membership.beats.values() if slot_of(beat.token) == slot_of(writer))
        if any(
            beat.fit > coordinator.beat.fit or (beat.token == writer and beat.has_saved) for beat in beats
        ):
            break
        if not is_alive:
            coordinator.record, is_lost = replace(coordinator.record, members=others), True
    return False


def await_others(coordinator: Coordinator) -> None:
    """Until they know the outcome, since this replica's process may hold the store."""
    coordinator.beat.has_saved, record = True, coordinator.record
    for _ in _polls(coordinator):
        others = (beat for token, beat in coordinator.membership.living().items() if token in record.members)
        if all(beat.commits >= record.commits or beat.token == coordinator.token for beat in others):
            return


def _polls(coordinator: Coordinator) -> Iterator[None]:
    deadline = time.monotonic() + coordinator.elastic.timeout
    while time.monotonic() < deadline and coordinator.reaches_store:
        yield
        time.sleep(0.01)
