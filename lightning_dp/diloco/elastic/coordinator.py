"""The thread that speaks for an elastic replica: it sends heartbeats, follows the record and runs merges."""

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
    ElasticSettings,
    Heartbeat,
    LivenessProbe,
    Membership,
    RunRecord,
    command_checksum,
    describe_change,
    slot_of,
)
from lightning_dp.diloco.elastic.merge import (
    HandoverRequest,
    Merge,
    MergeMember,
    MergeRunner,
    ReplicasDifferError,
)
from lightning_dp.diloco.elastic.rules import Exit, JoinRules, MembershipRules
from lightning_dp.diloco.elastic.store import StoreUnreachableError
from lightning_dp.diloco.outer import GlobalState, Offer, RoundSettings

_BUSY_SECONDS, _IDLE_SECONDS = 0.002, 0.05
_SECONDS_FOR_SIGNALS = 3.0  # The time that a signal may take to reach all ranks of a job.
_ROUNDS_TO_KEEP_LATE_WORK = 3
_FAILURES_TO_GIVE_UP = 4

_log = logging.getLogger("lightning.pytorch.lightning_dp")  # under Lightning's, which shows INFO by default


@dataclass
class Answer:
    """The coordinator's reply to `Coordinator.ask`."""

    state: GlobalState
    record: RunRecord
    is_applied: bool = True  # Whether the replica must write `state` to its model.
    shown: GlobalState | None = None  # The global model, in reply to `Ask.VIEW`.
    handover: dict[str, Any] | None = None  # What a member has sent to this replica as it joined.
    exit: Exit | None = None


class _Question(NamedTuple):
    ask: Ask
    offer: Offer


class Coordinator:
    """Holds the global state on a replica's first rank, and keeps it current on a thread of its own.

    It takes part in every merge, also while its replica trains, so all members hold the same bits and any of
    them can admit a joiner. The training thread only calls `ask` and waits for the answer. Each merge runs on
    a third thread, which is abandoned if a peer freezes in it. See Note [Merges].
    """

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
        self.heartbeat = Heartbeat(self.token, fit, elastic.job, command_checksum())
        self.member = MergeMember(self.token, settings, elastic)
        self.record = RunRecord()  # The last record that `member.state` is known to match.
        self.exit: Exit | None = None
        self.signal: Callable[[], str] = str
        self.replies: queue.SimpleQueue[Answer | tuple[HandoverRequest, Future[Any]]] = queue.SimpleQueue()
        self._traffic = traffic
        self._wake, self._closed, self._has_read = threading.Event(), threading.Event(), threading.Event()
        self._rules = MembershipRules(membership, elastic, self.token, fit)
        self._probe = LivenessProbe(self.heartbeat, elastic.address, elastic.heartbeat_timeout / 4)
        self._admission = Admission(membership, self._probe, self.heartbeat)
        self._join_rules = JoinRules(membership, self._rules, self._probe, self.heartbeat, elastic)
        self._merges = MergeRunner(membership, self.member, self._fetch, self._wake.set)
        self._question: _Question | None = None
        self._notes: Any = None
        self._published_outcome: str | None = None
        self._has_slot = self._has_ended = False
        self._reached = self._active = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="lightning_dp_coordinator", daemon=True)
        self._thread.start()

    # The training thread calls these.

    @property
    def is_member(self) -> bool:
        return self.token in self.record.members

    @property
    def reaches_store(self) -> bool:
        return time.monotonic() - self._reached < self.elastic.heartbeat_timeout

    def finds_a_run_under_way(self) -> bool:
        self._has_read.wait(self.elastic.heartbeat_timeout)
        return self.membership.record.fit >= self.heartbeat.fit and bool(self._rules.members())

    def ask(self, ask: Ask, offer: Offer) -> None:
        """Post a request. Its `Answer` arrives in `replies`, perhaps after some `HandoverRequest`s."""
        self._question = _Question(ask, offer)
        self._wake.set()

    def leave_notes(self, notes: Any) -> None:
        """Store notes for the next writer. Wait briefly for that, in case this process dies right after."""
        self._notes, deadline = notes, time.monotonic() + self.elastic.heartbeat_timeout / 4
        self._wake.set()
        while self._notes and self.record.members[:1] == [self.token] and time.monotonic() < deadline:
            time.sleep(_BUSY_SECONDS)

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        self._thread.join()

    # The coordinator's own thread runs these.

    @property
    def _is_complete(self) -> bool:
        """Whether this replica has the result of the last merge, and so needs nobody."""
        return bool(self.record.outcome) and self.is_member

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                if self.exit is None:
                    self._poll()
                    self._reached = time.monotonic()  # Not earlier: a store may allow reads but no writes.
            except StoreUnreachableError as error:
                patience = _SECONDS_FOR_SIGNALS if self.signal() else self.elastic.patience
                if (silence := time.monotonic() - self._reached) > patience:
                    self._end("cut off", f"the store has been unreachable for {silence:.0f} s ({error})")
                self._closed.wait(min(self.elastic.heartbeat_timeout / 10, 1.0))
            except Exception as error:
                _log.exception("The coordinator of DiLoCo's global state has failed.")
                self.exit = Exit("cut off", repr(error))
            if self._question is not None and (self.exit is not None or self._is_complete):
                self._reply(is_applied=self.exit is None, exit=self.exit)
            # One change is often followed by more, so polling is frequent at first and then backs off.
            self._wake.wait(min(max((time.monotonic() - self._active) / 8, _BUSY_SECONDS), _IDLE_SECONDS))
            if self._wake.is_set():
                self._wake.clear()
                self._active = time.monotonic()
        self._leave()

    def _poll(self) -> None:
        """Read the store, act on it, write the heartbeat, and propose the next record."""
        membership, beat, before = self.membership, self.heartbeat, self.membership.record
        self._probe.accept_pending()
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
        self._probe.detect_dead(membership.silent(), membership.dead)
        question, merge = self._question, self._merges.merge
        if not self.is_member:
            self.exit = self.exit or self._join_rules.check(question is not None, merge is not None)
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
        """Commit or abort the last merge, and start the next, as `record` says."""
        membership, beat, slot = self.membership, self.heartbeat, slot_of(self.token)
        if self._has_slot and any(
            slot_of(token) == slot and token != self.token for token in membership.heartbeats
        ):
            self._end("refused", f"Another process has been started as replica {slot}.")
            return
        self._has_slot |= self.token in membership.heartbeats
        if (committed := self._merges.settle(record)) is not None:
            self._commit(committed, record)
        if self.is_member:
            self._adopt(record)
        if record.plan is not None and self.token in record.plan.members:
            self._merges.take_part(record, beat, self._question.offer if self._question else None)
        if isinstance(error := self._merges.error, ReplicasDifferError):
            self._end("refused", str(error))
        if self.is_member and record.failures and record.plan is None and beat.knocked != record.plans:
            beats = [membership.heartbeats[t] for t in record.members if t in membership.heartbeats]
            self._probe.check_links(beats, record.plans)
        failing_for = self._rules.waited("failing", self.is_member and record.failures > 0)
        is_failing = failing_for > self.elastic.patience
        if is_failing and record.failures >= _FAILURES_TO_GIVE_UP:
            cause = str(error or "at another replica").partition("\n")[0]
            self._end("cut off", f"the exchanges between the replicas keep failing ({cause})")

    def _adopt(self, record: RunRecord) -> None:
        old, self.record = self.record, record
        self._join_rules.note_membership()
        self.heartbeat.run = record.run
        if set(old.members) != set(record.members) and record.members[:1] == [self.token]:
            _log.info(describe_change(old.members, record.members, self.membership.slots))
        if not self.is_member:
            _log.warning("The others have gone on without replica %d. It joins anew.", slot_of(self.token))
            self.member.late, self.member.residuals = [], {}

    def _fetch(self, request: HandoverRequest) -> Any:
        """Get from the training thread what joiners need. The merge's thread calls it."""
        handover: Future[Any] = Future()
        self.replies.put((request, handover))
        return handover.result(self.elastic.timeout)

    def _commit(self, merge: Merge, record: RunRecord) -> None:
        plan, member = merge.plan, self.member
        self._traffic.bytes_sent += merge.bytes_sent
        self._traffic.collectives += 1
        if plan.kind != Ask.VIEW:
            member.state, member.residuals = merge.member.state, merge.member.residuals
            member.late = [offer for offer in member.late if offer not in merge.late]
        self._adopt(record)
        if self.token in (*plan.askers, *plan.joiners) and self.is_member:
            shown = merge.member.state if plan.kind == Ask.VIEW else None
            self._reply(is_applied=shown is None, shown=shown, handover=merge.handover)

    def _answer_if_possible(self, question: _Question) -> None:
        """Answer the request at once if it needs no merge."""
        record, state, offer = self.record, self.member.state, question.offer
        is_late = offer.rounds != state.rounds
        views_alone = self.elastic.asynchronous or self.heartbeat.step <= max(record.looked, record.step)
        # The others must know of the signal first, or all replicas might leave without saving.
        is_announced = bool(self.membership.heartbeats.get(self.token, Heartbeat()).signal)
        can_leave = is_announced and self.heartbeat.signal != REQUEUED and self._rules.can_spare_signalled()
        signalled = self._rules.waited(
            "signal", bool(self.heartbeat.signal) and can_leave and not record.calling
        )
        if record.outcome:
            self._reply()
        elif signalled > _SECONDS_FOR_SIGNALS:
            self._end("left", "The others go on.")
        elif is_late and not self.elastic.asynchronous:
            if state.rounds - offer.rounds <= _ROUNDS_TO_KEEP_LATE_WORK and offer.work:
                self.member.late = [*self.member.late, offer]
            self._reply()
        elif question.ask == Ask.VIEW and views_alone and not record.calling:
            is_in_module = offer.deltas and not is_late
            shown = None if is_in_module else GlobalState(state.moved(offer.deltas).weights)
            self._reply(is_applied=False, shown=shown)

    def _publish(self) -> None:
        record, notes = self.record, self._notes
        if self._has_ended:
            self.membership.publish_ending(self.elastic.incarnation)
            self._has_ended = False
        if (
            self.is_member
            and record.outcome != self._published_outcome
            and self.membership.record.run == record.run
        ):
            self.membership.publish_outcome(record.outcome)
            self._published_outcome = record.outcome
        if notes is not None and record.members[:1] == [self.token]:
            self.membership.post_notes(record.run, notes)
            self._notes = None if self._notes is notes else self._notes

    def _reply(self, **details: Any) -> None:
        self._question = None
        self._has_ended |= self._is_complete  # Not earlier, since training that is stuck never asks.
        self.replies.put(Answer(self.member.state, self.record, **details))

    def _end(self, how: str, text: str) -> None:
        if not self._is_complete:
            self.exit = self.exit or Exit(how, text)

    def _leave(self) -> None:
        if self.reaches_store or self.exit is None:
            with suppress(StoreUnreachableError):
                self._publish()
                if self.token in self.membership.heartbeats:
                    self.heartbeat.gone = True
                    self.membership.write(self.heartbeat)
        self._merges.close()
        self._probe.close()
        self.membership.client.close()


def await_writer(coordinator: Coordinator) -> bool:
    """Wait until the writer has saved. Return True if it is lost before that and this replica is the next.

    After the last merge the record no longer changes, so each replica decides from the heartbeats alone.
    """
    membership, is_lost = coordinator.membership, False
    for _ in _polls(coordinator):
        writer, *others = coordinator.record.members
        if writer == coordinator.token:
            return is_lost
        is_alive = membership.is_alive(writer)  # Read this first, since the writer leaves once it has saved.
        beats = (beat for beat in membership.heartbeats.values() if slot_of(beat.token) == slot_of(writer))
        if any(
            beat.fit > coordinator.heartbeat.fit or (beat.token == writer and beat.has_saved)
            for beat in beats
        ):
            break
        if not is_alive:
            coordinator.record, is_lost = replace(coordinator.record, members=others), True
    return False


def await_others(coordinator: Coordinator) -> None:
    """Wait until the other members know the outcome, since this replica's process may hold the store."""
    coordinator.heartbeat.has_saved, record = True, coordinator.record
    for _ in _polls(coordinator):
        others = (beat for token, beat in coordinator.membership.living().items() if token in record.members)
        if all(beat.commits >= record.commits or beat.token == coordinator.token for beat in others):
            return


def _polls(coordinator: Coordinator) -> Iterator[None]:
    deadline = time.monotonic() + coordinator.elastic.timeout
    while time.monotonic() < deadline and coordinator.reaches_store:
        yield
        time.sleep(0.01)
