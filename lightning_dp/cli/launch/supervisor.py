"""Keep one host's replicas running until the run is over, and leave no process behind."""

import os
import signal
import time
from contextlib import ExitStack

from lightning_dp.cli.launch.board import Board
from lightning_dp.cli.launch.job import Job, say
from lightning_dp.cli.launch.ranks import Rank, Spawn
from lightning_dp.cli.launch.replica import Replica
from lightning_dp.cli.launch.store import Place, TcpPlace

_POLL_SECONDS = 0.05
_SUSPENDED_SECONDS_AT_THE_END = 1.0
_FINISHED = "finished"


def supervise(job: Job, spawn: Spawn, place: Place, is_host: bool) -> int:
    """The launcher's exit status."""
    if is_host:
        assert isinstance(place, TcpPlace)
        server = place.host()
        place = TcpPlace(place.address, server.port)
    board = Board(place, job, is_host)
    supervisor = _Supervisor(job, spawn, board)
    board.watch(lambda: [replica.incarnation for replica in supervisor.replicas])
    try:
        status = supervisor.run()
    finally:
        is_closed = board.close()
    if not is_closed:
        os._exit(status)  # a thread that came back from torch while Python shuts down would abort it
    return status


class _Supervisor:
    def __init__(self, job: Job, spawn: Spawn, board: Board) -> None:
        self._job, self._spawn, self._board = job, spawn, board
        self.replicas = [Replica(number, job, self._start_rank) for number in job.numbers]
        self._signals: list[int] = []
        self._stop_signal: int | None = None
        self._deadline = float("inf")
        self._over_since: float | None = None

    def run(self) -> int:
        with ExitStack() as undo:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    previous = signal.signal(number, lambda number, _: self._signals.append(number))
                    undo.callback(signal.signal, number, previous)
            undo.callback(self._kill_all)
            numbers = ", ".join(map(str, self._job.numbers))
            say(f"the store is at {self._board.place}." + (numbers and f" Starting replicas {numbers}."))
            while any(map(self._is_active, self.replicas)) and self._pause():
                for replica in self.replicas:
                    self._tend(replica)
            self._board.refresh()
            if self._board.is_needed_elsewhere(self._is_ending) and self.replicas and not self._is_ending:
                say("no replica is left here. Hosting the store until the other hosts are done.")
            while self._board.is_needed_elsewhere(self._is_ending) and self._pause():
                pass
        return self._conclude()

    @property
    def _is_ending(self) -> bool:
        return self._stop_signal is not None or self._board.outcome is not None

    def _start_rank(self, rank: int, incarnation: str) -> Rank:
        board = self._board
        return Rank(
            rank, self._spawn, self._job.environment(rank, incarnation, str(board.place), board.master)
        )

    def _pause(self) -> bool:
        """Wait a moment, and act on signals. False once the time that one has left us is up."""
        time.sleep(_POLL_SECONDS)
        while self._signals:
            self._forward(self._signals.pop(0))
        self._over_since = None if self._board.outcome is None else self._over_since or time.monotonic()
        return time.monotonic() < self._deadline

    def _forward(self, number: int) -> None:
        if number != signal.SIGUSR1:
            if self._stop_signal is not None:
                self._deadline = 0.0 if number == signal.SIGINT else self._deadline
                return
            self._stop_signal, self._deadline = number, time.monotonic() + self._job.grace_period
            name = signal.Signals(number).name
            say(f"got {name}. Waiting up to {self._job.grace_period:g} s; Ctrl-C ends all at once.")
        for replica in self.replicas:
            for rank in replica.ranks:
                rank.send(signal.SIGTERM if number == signal.SIGHUP else number)

    def _is_active(self, replica: Replica) -> bool:
        """One that is down when the run ends may still be needed: a second `fit` withdraws the outcome."""
        return bool(replica.ranks) or (replica.needs_start and not self._is_ending)

    def _tend(self, replica: Replica) -> None:
        if replica.ranks:
            self._check(replica)
        elif self._is_active(replica) and replica.due is None:
            replica.plan_restart()
        elif self._is_active(replica) and time.monotonic() >= (replica.due or 0):
            replica.start()

    def _check(self, replica: Replica) -> None:
        grace = self._job.grace_period
        patience = min(grace, _SUSPENDED_SECONDS_AT_THE_END) if self._is_ending else grace
        # A rank that has stopped on a signal must not cut short the save of its mate.
        if replica.has_ended(patience, wait_for_mates=self._stop_signal is not None):
            self._board.refresh()
        elif (
            self._over_since is not None
            and time.monotonic() - self._over_since > grace
            and replica.incarnation not in self._board.present_at_the_end
        ):
            say(f"killing replica {replica.number}, which missed the end of the run {grace:g} s ago.")
            replica.end("it missed the end of the run")

    def _kill_all(self) -> None:
        for replica in self.replicas:
            if replica.ranks:
                say(f"killing replica {replica.number}, which has not stopped in time.")
                replica.end("it did not stop in time")

    def _conclude(self) -> int:
        outcome, stop = self._board.outcome, self._stop_signal
        failed = [replica for replica in self.replicas if replica.failure]
        if outcome == _FINISHED:  # without the replicas that were lost, but the script goes on after `fit`
            failed = [replica for replica in failed if replica.incarnation in self._board.present_at_the_end]
        causes = "; ".join(f"replica {replica.number}: {replica.failure}" for replica in failed)
        if outcome == _FINISHED and failed:
            say(f"training finished, but the script then failed ({causes}).")
        elif outcome == _FINISHED or (outcome is None and stop is None and self.replicas and not failed):
            say("the run finished.")
            return 0
        elif outcome is not None:
            say(f"the run {outcome}")
        elif stop is not None:
            say(f"the run was stopped by {signal.Signals(stop).name}.")
        else:
            say(f"the run did not finish ({causes or 'all hosts have left'}).")
        return 1 if stop is None else 128 + stop
