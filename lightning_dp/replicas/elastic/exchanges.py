"""Runs a member's part in each plan on a thread of its own, and keeps the team while it works."""

import logging
import threading
from collections.abc import Callable
from typing import Any

import torch

from lightning_dp.replicas.elastic.ledger import Ask, Beat, Record
from lightning_dp.replicas.elastic.merge import Member, Merge, ReplicasDifferError, Wish
from lightning_dp.replicas.elastic.roll import Roll
from lightning_dp.replicas.elastic.state import Offer
from lightning_dp.replicas.elastic.team import Team

_log = logging.getLogger(__name__)


class Exchanges:
    def __init__(
        self, roll: Roll, member: Member, fetch: Callable[[Wish], Any], on_over: Callable[[], object]
    ) -> None:
        self.merge: Merge | None = None
        """The one that is under way, or waits to be committed."""
        self.error: Exception | None = None
        """Since the last commit."""
        self._roll, self._member, self._fetch, self._on_over = roll, member, fetch, on_over
        self._team: Team | None = None
        self._threads: list[threading.Thread] = []

    def settle(self, record: Record) -> Merge | None:
        """The merge that `record` commits. One that it withdraws is broken off."""
        merge = self.merge
        if merge is None or (record.plan is not None and record.plan.number == merge.plan.number):
            return None
        self.merge = None
        if record.committed == merge.plan.number:
            self.error = None
            return merge
        merge.team.sever()
        return None

    def take_part(self, record: Record, beat: Beat, offer: Offer | None) -> None:
        plan, team, terms = record.plan, self._team, self._member.terms
        assert plan is not None
        if self.merge is not None:
            if self.merge.team.is_overdue:  # Gloo itself tries to connect for five times its timeout
                self.merge.team.sever()
                self.error, beat.failed = RuntimeError("the replicas cannot connect"), plan.number
            return
        if (
            plan.kind == Ask.JOIN
            and beat.token in plan.askers
            and not record.outcome
            and record.step > plan.step
        ):
            _log.warning(
                "No replica is left of the run that had reached step %d. It begins again at step %d.",
                *(record.step, plan.step),
            )
        # All members come to the same choice. After a plan that was withdrawn, any may have broken the team.
        if (
            team is None
            or plan.joiners
            or {*team.members} != {*plan.members}
            or record.committed != plan.number - 1
        ):
            team = self._team = Team(plan.members, beat.token, 3 * terms.heartbeat_timeout)
        self.merge = Merge(plan, self._member, offer, team, self._fetch)
        thread = threading.Thread(target=self._run, args=(self.merge, beat), daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def close(self) -> None:
        if self.merge is not None and not isinstance(self.error, ReplicasDifferError):
            self.merge.team.sever()
        for thread in self._threads:  # one that woke up while Python exits would abort the process
            thread.join(1.0)
        self.merge = self._team = None

    def _run(self, merge: Merge, beat: Beat) -> None:
        try:
            with torch.no_grad():
                merge.team.connect(self._roll.line, merge.plan.number, self._member.terms.address)
                merge.run(beat.step)
        except ReplicasDifferError as error:  # the others may have yet to read the same reports
            self.error = error
        except Exception as error:
            _log.debug("An exchange between replicas has failed.", exc_info=True)
            merge.team.sever()
            if merge is self.merge:
                self.error, beat.failed = RuntimeError(str(error)), merge.plan.number
        else:
            if merge is self.merge:
                beat.holds = merge.plan.number
        self._on_over()
