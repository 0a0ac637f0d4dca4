"""The ranks that start, die and restart together."""

import secrets
import signal
import time
from collections.abc import Callable

from lightning_dp.cli.launch.job import Job, say
from lightning_dp.cli.launch.ranks import Rank

DEFAULT_RESTARTS = 20
RESTARTS_AFTER_ERRORS = 3
_HEALTHY_SECONDS = 600.0
_FIRST_DELAY, _LONGEST_DELAY = 0.5, 10.0


class Replica:
    def __init__(self, number: int, job: Job, start_rank: Callable[[int, str], Rank]) -> None:
        self.number, self._job, self._start_rank = number, job, start_rank
        self.ranks: list[Rank] = []
        self.incarnation = ""
        self.due: float | None = 0.0
        """When it starts next, once that is planned."""
        self.failure: str | None = "it never started"
        """Why its last life ended, unless all its ranks exited with status 0."""
        self._restarts = self._errors_in_a_row = 0
        self._started = 0.0
        self._suspended_since: float | None = None
        self._was_error = self._is_given_up = False

    @property
    def needs_start(self) -> bool:
        return not self.ranks and self.failure is not None and not self._is_given_up

    def start(self) -> None:
        self.incarnation, self.due = secrets.token_hex(8), None
        self._started, self._suspended_since = time.monotonic(), None
        for rank in self._job.ranks_of(self.number):
            self.ranks.append(self._start_rank(rank, self.incarnation))

    def has_ended(self, patience: float, wait_for_mates: bool) -> bool:
        """Whether its life is over, in which case nothing is left of it. Suspension for too long ends it."""
        statuses = [rank.status for rank in self.ranks]
        failed = [rank for rank, status in zip(self.ranks, statuses, strict=True) if status]
        if failed and not (wait_for_mates and None in statuses):
            first = min(failed, key=lambda rank: rank.status or 0)  # a rank that is killed makes others raise
            from_outside = first.status in (-signal.SIGKILL, -signal.SIGTERM)
            self.end(first.describe_end(), is_error=not from_outside)
        elif None not in statuses:
            self.end(None)
        elif suspended := [rank.number for rank in self.ranks if rank.is_suspended]:
            self._suspended_since = self._suspended_since or time.monotonic()
            if time.monotonic() - self._suspended_since >= patience:
                self.end(f"rank {suspended[0]} was suspended")
        else:
            self._suspended_since = None
        return not self.ranks

    def end(self, failure: str | None, is_error: bool = False) -> None:
        ranks, self.ranks = self.ranks, []
        self.failure, self._was_error = failure, is_error
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.reap()

    def plan_restart(self) -> None:
        now, limit = time.monotonic(), self._job.max_restarts
        is_early_error = self._was_error and now - self._started < _HEALTHY_SECONDS
        self._errors_in_a_row = self._errors_in_a_row + 1 if is_early_error else 0
        hopeless = limit is None and self._errors_in_a_row > RESTARTS_AFTER_ERRORS
        if hopeless or self._restarts >= (DEFAULT_RESTARTS if limit is None else limit):
            say(f"replica {self.number} is given up after {self._restarts} restarts: {self.failure}.")
            self._is_given_up = True
            return
        delay = min(_FIRST_DELAY * 2 ** min(max(self._errors_in_a_row - 1, 0), 10), _LONGEST_DELAY)
        self._restarts += 1
        self.due = now + delay
        say(f"replica {self.number} is down: {self.failure}. Restart {self._restarts} in {delay:g} s.")
