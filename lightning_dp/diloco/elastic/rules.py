"""The decisions of an elastic run, from the record and the heartbeats. Every replica has the same rules."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from lightning_dp.diloco.elastic.membership import (
    FINISHED,
    REQUEUED,
    Ask,
    ElasticSettings,
    Heartbeat,
    LivenessProbe,
    Membership,
    Plan,
    RunRecord,
    slot_of,
)

_ACROSS_MERGES = ("dip", "outside", "signal")  # A commit does not reset these timers.
_ROUNDS_FOR_THE_WRITER = 4


class MembershipRules:
    """Decides how the record changes next. The coordinator calls `next_record` after each read of the store.

    In its methods, `asks` says what each waiting member has asked for, by token.
    """

    def __init__(self, membership: Membership, elastic: ElasticSettings, token: str, fit: int) -> None:
        self._membership, self._elastic, self._token, self._fit = membership, elastic, token, fit
        self._since: dict[str, float] = {}
        self._commits = 0

    def next_record(self) -> RunRecord | None:
        membership, record = self._membership, self._membership.record
        if record.commits != self._commits:
            self._commits = record.commits
            self._since = {what: since for what, since in self._since.items() if what in _ACROSS_MERGES}
        if record.plan is not None:
            return self._settle(record.plan)
        members = self.members()
        if not members:
            return self._begin()
        if self._token not in members:
            return None
        if members != record.members:
            return replace(record, members=members)
        if record.failures and (connected := self._connected()) != members:
            return None if connected is None else replace(record, members=connected)
        beats = (membership.heartbeats[token] for token in members)
        asks = {beat.token: beat.ask for beat in beats if beat.ask and beat.commits == record.commits}
        if record.calling:
            return self._answer_call(asks)
        if reason := self._reason_to_stop(asks):
            return replace(record, calling=reason)
        if len(members) + len(self._joiners()) < self._elastic.min_replicas:
            return self._view(asks)
        if self._is_ending(asks):
            return self._end(asks)
        return self._view(asks) if Ask.VIEW in asks.values() else self._round(asks)

    def members(self) -> list[str]:
        record = self._membership.record
        return [] if record.outcome else [t for t in record.members if self._membership.is_alive(t)]

    def can_spare_signalled(self) -> bool:
        unsignalled = sum(not self._membership.heartbeats[t].signal for t in self.members())
        return unsignalled >= self._elastic.min_replicas

    def waited(self, what: str, condition: bool) -> float:
        """Return for how long `condition` has held on the timer named `what`, or -1 if it does not hold."""
        if not condition:
            self._since.pop(what, None)
            return -1.0
        return self._membership.now - self._since.setdefault(what, self._membership.now)

    def _joiners(self) -> list[str]:
        members, living = self.members(), self._membership.living().values()
        asking = (b for b in living if b.ask == Ask.JOIN and b.fit == self._fit and not b.signal)
        ready = (b for b in asking if not members or (b.knocked >= 0 and not {*b.unreachable} & {*members}))
        return [beat.token for beat in ready if beat.token not in members]

    def _connected(self) -> list[str] | None:
        """Return the members without the one that lacks the most connections, or None until they report."""
        record, beats = self._membership.record, self._membership.heartbeats
        reported = [token for token in record.members if beats[token].knocked == record.plans]
        pairs = ((token, other) for token in reported for other in beats[token].unreachable if other != token)
        cuts = {frozenset((token, other)) for token, other in pairs if other in record.members}
        lacks = {token: sum(token in cut for cut in cuts) for token in record.members}
        if any(token not in reported and not lacks[token] for token in lacks):
            return None
        worst = max(reversed(record.members), key=lambda token: (lacks[token], token not in reported))
        return [token for token in record.members if token != worst or not cuts]

    def _settle(self, plan: Plan) -> RunRecord | None:
        """Commit the plan if all its members hold the result, or withdraw it if one has failed or died."""
        membership, record = self._membership, self._membership.record
        beats = [membership.heartbeats.get(token) for token in plan.members]
        if all(beat is not None and beat.holds == plan.number for beat in beats):
            return self._commit(plan) if self._token in plan.members else None
        if not all(map(membership.is_alive, plan.members)):
            return replace(record, plan=None)
        if any(beat is not None and beat.failed == plan.number for beat in beats):
            return replace(record, plan=None, failures=record.failures + 1)
        return None

    def _commit(self, plan: Plan) -> RunRecord:
        old, beats = self._membership.record, self._membership.heartbeats
        if plan.kind == Ask.JOIN:
            old = RunRecord(self._fit, plan.askers[0], old.plans, old.commits)
        new = replace(old, plan=None, commits=old.commits + 1, committed=plan.number, failures=0)
        new.members, new.outcome = list(plan.members), plan.outcome
        if plan.kind == Ask.VIEW:
            new.looked = plan.step
        else:
            new.step, new.global_step = max(old.step, plan.step), max(old.global_step, plan.global_step)
        if self._elastic.asynchronous and plan.kind == Ask.ROUND:
            new.overtaken = 0 if plan.askers[0] == new.members[0] else old.overtaken + 1
            if new.overtaken > _ROUNDS_FOR_THE_WRITER * len(new.members):
                new.members.sort(key=lambda token: token != plan.askers[0])
                new.overtaken = 0
            return new
        new.absent = {t: beats[t].step for t in plan.members if not beats[t].ask}
        # A writer that is late or has no more data would miss checkpoints.
        away = (Ask.NOTHING,) if plan.outcome else (Ask.NOTHING, Ask.DONE)
        new.members.sort(key=lambda token: beats[token].ask in away)
        return new

    def _plan(self, kind: Ask, askers: Sequence[str], outcome: str = "") -> RunRecord:
        record, beats = self._membership.record, self._membership.heartbeats
        joiners = [] if kind == Ask.VIEW else [t for t in self._joiners() if t not in askers]
        if record.failures > 1 and kind != Ask.JOIN and len(record.members) >= self._elastic.min_replicas:
            joiners = []  # one of them may be the cause
        members = list(askers) if kind == Ask.JOIN else record.members
        is_arrival = self._elastic.asynchronous and kind == Ask.ROUND
        front = max((beats[t] for t in (members if is_arrival else askers)), key=lambda beat: beat.step)
        number = record.plans + 1
        plan = Plan(
            number, kind, members + joiners, [*askers], joiners, front.step, front.global_step, outcome
        )
        return replace(record, plans=number, plan=plan)

    def _begin(self) -> RunRecord | None:
        """Begin a run from the replica that has resumed the latest step, or else from the first."""
        membership, elastic, joiners = self._membership, self._elastic, self._joiners()
        waited = self.waited("begin", len(joiners) >= elastic.min_replicas)
        limit = min(3 * elastic.heartbeat_timeout, elastic.timeout)
        if self._token not in joiners or (len(joiners) < membership.slots and waited < limit):
            return None
        furthest = min(joiners, key=lambda t: (-membership.heartbeats[t].step, slot_of(t)))
        return self._plan(Ask.JOIN, [furthest])

    def _reason_to_stop(self, asks: dict[str, int]) -> str:
        membership, elastic, members = self._membership, self._elastic, self._membership.record.members
        signals = [
            membership.heartbeats[token].signal for token in members if membership.heartbeats[token].signal
        ]
        if REQUEUED in signals or (signals and not self.can_spare_signalled()):
            return REQUEUED if REQUEUED in signals else signals[0]
        present = len(members) + len(self._joiners())
        restarting = sum(beat.fit <= self._fit for beat in membership.living().values())
        is_restarting = restarting >= elastic.min_replicas
        dip = self.waited("dip", present < elastic.min_replicas)
        if dip > (elastic.timeout if is_restarting else elastic.patience):
            return (
                f"stopped: only {present} of {membership.slots} replicas {'is' if present == 1 else 'are'} "
                f"left, fewer than `min_replicas={elastic.min_replicas}`, and none has joined in {dip:.0f} s"
            )
        is_short = len(asks) + len(self._joiners()) < elastic.min_replicas and not elastic.asynchronous
        if self.waited("quorum", is_short and Ask.ROUND in asks.values() and dip < 0) > elastic.timeout:
            return (
                f"stopped: fewer than `min_replicas={elastic.min_replicas}` replicas have ended their round "
                f"within the timeout of {elastic.timeout:.0f} s"
            )
        return ""

    def _awaited(self, asks: dict[str, int]) -> list[str]:
        """Return the members to wait for. One that has made no step since it missed a merge is left out."""
        record, beats = self._membership.record, self._membership.heartbeats
        return [t for t in record.members if t not in asks and record.absent.get(t) != beats[t].step]

    def _answer_call(self, asks: dict[str, int]) -> RunRecord | None:
        """Plan the last merge, once all members have responded to the call or their time is up."""
        record, elastic = self._membership.record, self._elastic
        is_overdue = self.waited("call", True) > max(elastic.grace_period, elastic.heartbeat_timeout)
        if asks and (is_overdue or not self._awaited(asks)):
            return self._plan(Ask.STOP, list(asks), record.calling)
        return None

    def _is_ending(self, asks: dict[str, int]) -> bool:
        """A run ends on `Ask.STOP`, or on `Ask.DONE` unless a replica with more data is still training."""
        beats = self._membership.heartbeats
        done = [beats[token] for token, ask in asks.items() if ask == Ask.DONE]
        if Ask.STOP in asks.values() or not done:
            return Ask.STOP in asks.values()
        step, batches = max(beat.step for beat in done), max(beat.batches for beat in done)
        others = (beats[token] for token in self._membership.record.members if asks.get(token) != Ask.DONE)
        return not any(beat.step > step or beat.batches > batches for beat in others)

    def _end(self, asks: dict[str, int]) -> RunRecord | None:
        elastic = self._elastic
        has_quorum = Ask.STOP in asks.values() or len(asks) + len(self._joiners()) >= elastic.min_replicas
        is_overdue = self.waited("end", has_quorum) > elastic.grace_period
        is_overdue |= self.waited("quorum at the end", True) > elastic.timeout
        if elastic.asynchronous or is_overdue or not self._awaited(asks):
            return replace(self._membership.record, calling=FINISHED)
        return None

    def _view(self, asks: dict[str, int]) -> RunRecord | None:
        beats = self._membership.heartbeats
        steps = {token: beats[token].step for token, ask in asks.items() if ask == Ask.VIEW}
        if not steps:
            return None
        step = min(steps.values())
        is_complete = not any(beats[token].step <= step for token in self._awaited(asks))
        if is_complete or self.waited("look", True) > self._elastic.grace_period:
            return self._plan(Ask.VIEW, [token for token in steps if steps[token] == step])
        return None

    def _round(self, asks: dict[str, int]) -> RunRecord | None:
        elastic = self._elastic
        askers = [token for token, ask in asks.items() if ask == Ask.ROUND]
        if not askers:
            return None
        others = [token for token, ask in asks.items() if ask == Ask.DONE]
        if elastic.asynchronous:  # Replicas take turns, so that none is passed over for ever.
            return self._plan(Ask.ROUND, [askers[self._commits % len(askers)]])
        has_quorum = len(askers) + len(others) + len(self._joiners()) >= elastic.min_replicas
        is_overdue = self.waited("round", has_quorum) > elastic.grace_period
        if is_overdue or (has_quorum and not self._awaited(asks)):
            return self._plan(Ask.ROUND, askers + others)
        return None


class Exit(NamedTuple):
    """Why a replica's run has ended without a last merge."""

    how: str
    """One of "cut off", "left" after a signal, "missed" the end, "passed" by the next run, and "refused"."""
    text: str


class JoinRules:
    """Decides whether a replica that is not a member goes on waiting to join, or exits."""

    def __init__(
        self,
        membership: Membership,
        rules: MembershipRules,
        probe: LivenessProbe,
        beat: Heartbeat,
        elastic: ElasticSettings,
    ) -> None:
        self._membership, self._rules, self._probe = membership, rules, probe
        self._heartbeat, self._elastic = beat, elastic
        self._may_be_stale = not elastic.incarnation
        """An outcome that was there from the start may be that of an earlier job at the same store."""
        self._probed_at = -elastic.heartbeat_timeout

    def check(self, is_asking: bool, is_in_plan: bool) -> Exit | None:
        membership, beat, elastic = self._membership, self._heartbeat, self._elastic
        members = self._rules.members()
        is_over = bool(membership.record.outcome) and membership.record.fit >= beat.fit
        waited = self._rules.waited("outside", is_asking and not members)
        self._may_be_stale &= is_over or not any(token in membership.pulsing for token in members)
        if members and membership.now - self._probed_at > elastic.heartbeat_timeout / 10:
            self._probed_at = membership.now
            self._probe.check_links(
                [membership.heartbeats[token] for token in members], membership.record.plans
            )
        if any(
            other.fit > beat.fit and token in membership.pulsing
            for token, other in membership.living().items()
        ):
            return Exit("passed", "The other replicas have finished this run, and are in the next.")
        if is_in_plan:
            return None
        coming = sum(other.fit == beat.fit for other in membership.living().values())
        are_coming = coming >= elastic.min_replicas
        if is_over and (not self._may_be_stale or (waited > elastic.patience and not are_coming)):
            return Exit("missed", "" if membership.record.outcome == FINISHED else membership.record.outcome)
        if is_asking and beat.signal:
            return Exit("left", "It had not yet joined the others.")
        if waited > max(elastic.timeout, elastic.patience + elastic.heartbeat_timeout):
            if membership.record.failures:
                return Exit("cut off", "the exchanges between the replicas keep failing")
            return Exit(
                "refused",
                f"Fewer than `min_replicas={elastic.min_replicas}` replicas have started within the "
                f"timeout of {elastic.timeout:.0f} s. Check that all use the same store.",
            )
        return None

    def note_membership(self) -> None:
        self._may_be_stale = False
