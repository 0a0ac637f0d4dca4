"""Kills at random steps, and one partition."""

import os
import random
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from benchmarks.soak import switch
from benchmarks.soak.journal import Journal
from benchmarks.soak.recipe import MIN_REPLICAS, REPLICAS, REPLICAS_A_HOST, Recipe

_LAST_FAULT, _PARTITION = 0.85, 0.4  # as shares of the run
_CUT_HOST = 0  # with the first replica, and enough replicas for a quorum of its own
_MERGES_WHILE_CUT = 3
_STEPS_OF_SLACK = 40


class Faults:
    def __init__(self, recipe: Recipe, journal: Journal, tell: Callable[[str], None]) -> None:
        self._recipe, self._journal, self._tell = recipe, journal, tell
        self._random = random.Random(recipe.seed)
        kills = [
            (self._random.randint(1, int(_LAST_FAULT * recipe.steps)), "kill") for _ in range(recipe.kills)
        ]
        self._due = sorted([*kills, (int(_PARTITION * recipe.steps), "cut")])
        self._killed: set[int] = set()
        self._phase, self._since = "whole", 0.0
        self._merges = self._cut_step = 0

    @property
    def are_done(self) -> bool:
        return not self._due and self._phase == "whole"

    @property
    def are_behind(self) -> bool:
        """Restarts and timeouts take the same time on any machine, so a fast one must not outrun them."""
        if self._phase != "whole":
            return self._journal.step > self._cut_step + 3 * _STEPS_OF_SLACK
        return bool(self._due) and self._journal.step > self._due[0][0] + _STEPS_OF_SLACK

    def advance(self) -> None:
        journal = self._journal
        living = {rank for rank, pid in journal.pids.items() if pid not in self._killed}
        members = living & journal.members()
        if self._phase == "cut":
            self._heal_when_due()
        elif self._phase == "healing" and len(members) == REPLICAS:
            self._phase = "whole"
            self._tell(f"host {_CUT_HOST} is back in the run")
        elif self._phase == "whole" and self._due and journal.step >= self._due[0][0]:
            if self._due[0][1] == "kill":
                self._kill([rank for rank in sorted(living) if len(members - {rank}) >= MIN_REPLICAS])
            elif len(members) == REPLICAS:
                self._cut()

    def _kill(self, candidates: list[int]) -> None:
        """Also one that is still joining, but never so many that the run would have to stop."""
        if not candidates:
            return
        rank = self._random.choice(candidates)
        time.sleep(self._random.uniform(0, 0.2))  # so that kills do not keep to the ends of steps
        self._killed.add(pid := self._journal.pids[rank])
        with suppress(ProcessLookupError):  # it has ended by itself, and the kill stays due
            os.kill(pid, signal.SIGKILL)
            self._due.pop(0)
            number = self._recipe.kills - sum(kind == "kill" for _, kind in self._due)
            self._tell(f"kill {number} of {self._recipe.kills}: replica {rank}")

    def _cut(self) -> None:
        switch.cut_off(_CUT_HOST)
        self._due.pop(0)
        self._phase, self._since = "cut", time.monotonic()
        self._merges, self._cut_step = len(self._journal.merged), self._journal.step
        self._tell(f"host {_CUT_HOST} is cut off, with {REPLICAS_A_HOST} replicas")

    def _heal_when_due(self) -> None:
        seconds, merges = time.monotonic() - self._since, len(self._journal.merged) - self._merges
        if seconds >= self._recipe.partition_seconds and merges >= _MERGES_WHILE_CUT:
            switch.connect(_CUT_HOST)
            self._phase = "healing"
            self._tell(f"the partition ends after {seconds:.0f} s and {merges} merges")
