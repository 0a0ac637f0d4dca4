"""What a replica that is no member makes of the record: whether there is still a run for it to join."""

from typing import NamedTuple

from lightning_dp.replicas.elastic.door import Door
from lightning_dp.replicas.elastic.ledger import FINISHED, Beat, Terms
from lightning_dp.replicas.elastic.roll import Roll
from lightning_dp.replicas.elastic.rules import Rules


class Exit(NamedTuple):
    """Why a replica's run has ended without a last merge."""

    how: str
    """One of "cut off", "left" after a signal, "missed" the end, "passed" by the next run, and "refused"."""
    text: str


class Outsider:
    def __init__(self, roll: Roll, rules: Rules, door: Door, beat: Beat, terms: Terms) -> None:
        self._roll, self._rules, self._door, self._beat, self._terms = roll, rules, door, beat, terms
        self._may_be_stale = not terms.incarnation
        """An outcome that was there from the start may be that of an earlier job at the same store."""
        self._knocked_at = -terms.heartbeat_timeout

    def check(self, is_asking: bool, is_in_plan: bool) -> Exit | None:
        roll, beat, terms, members = self._roll, self._beat, self._terms, self._rules.members()
        is_over = bool(roll.record.outcome) and roll.record.fit >= beat.fit
        waited = self._rules.waited("outside", is_asking and not members)
        self._may_be_stale &= is_over or not any(token in roll.pulsing for token in members)
        if members and roll.now - self._knocked_at > terms.heartbeat_timeout / 10:
            self._knocked_at = roll.now
            self._door.knock([roll.beats[token] for token in members], roll.record.plans)
        if any(other.fit > beat.fit and token in roll.pulsing for token, other in roll.living().items()):
            return Exit("passed", "The other replicas have finished this run, and are in the next.")
        if is_in_plan:
            return None
        are_coming = sum(other.fit == beat.fit for other in roll.living().values()) >= terms.min_replicas
        if is_over and (not self._may_be_stale or (waited > terms.patience and not are_coming)):
            return Exit("missed", "" if roll.record.outcome == FINISHED else roll.record.outcome)
        if is_asking and beat.signal:
            return Exit("left", "It had not yet joined the others.")
        if waited > max(terms.timeout, terms.patience + terms.heartbeat_timeout):
            if roll.record.failures:
                return Exit("cut off", "the exchanges between the replicas keep failing")
            return Exit(
                "refused",
                f"Fewer than `min_replicas={terms.min_replicas}` replicas have started within the timeout of "
                f"{terms.timeout:.0f} s. Check that all use the same store.",
            )
        return None

    def note_membership(self) -> None:
        self._may_be_stale = False
