"""Keep one host's replicas running until the run is over, and leave no process behind.

Launchers and replicas coordinate through the rendezvous store, which one launcher may host.
"""

import errno
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from lightning_dp.cli.launch.job import (
    LaunchedReplica,
    LaunchError,
    LaunchJob,
    RankProcess,
    Spawn,
    listen,
    resolve,
    say,
)

PATIENCE_SECONDS = 300.0
"""How long to wait for a store that is not up yet, and for a silent host while the run goes on."""
_TIMEOUT = timedelta(seconds=10)
_OUTCOME = "lightning_dp/outcome"
_ENDED = "lightning_dp/ended/{}"
_SHAPE = "lightning_dp/launch/shape"
_MASTER = "lightning_dp/launch/master"
_HEARTBEAT = "lightning_dp/launch/pulse/{}"
_LEFT = "left"
_FINISHED = "finished"
_HEARTBEAT_SECONDS = 1.0
_ANSWER_SECONDS = 5.0
_POLL_SECONDS = 0.05
_SUSPENDED_SECONDS_AT_THE_END = 1.0


@dataclass(frozen=True)
class FileEndpoint:
    """A store in a file that all hosts share."""

    path: Path

    def __str__(self) -> str:
        return f"file://{self.path}"

    def connect(self) -> dist.Store:
        self.path.open("ab").close()  # torch would wait for minutes for a folder that is missing
        return dist.FileStore(str(self.path), -1)


@dataclass(frozen=True)
class TcpEndpoint:
    """A store at a TCP address."""

    address: str
    port: int

    def __str__(self) -> str:
        return f"[{self.address}]:{self.port}" if ":" in self.address else f"{self.address}:{self.port}"

    def connect(self) -> dist.Store:
        # Try a plain socket first, since torch prints a stack trace for each attempt that fails.
        socket.create_connection((self.address, self.port), _TIMEOUT.total_seconds()).close()
        return dist.TCPStore(self.address, self.port, timeout=_TIMEOUT)

    def host(self) -> dist.TCPStore:
        """Start the store on our own socket, since torch would listen on all interfaces."""
        try:
            listener = listen(self.address, self.port)
        except OSError as error:
            other = "another port" if error.errno == errno.EADDRINUSE else "an address of this host"
            raise LaunchError(
                f"cannot host the store at {self}: {os.strerror(error.errno or 0)}. Give --store {other}, "
                "or pass --external-store or this host's --node-rank if the store runs already."
            ) from error
        port = listener.getsockname()[1]
        return dist.TCPStore(
            self.address,
            port,
            is_master=True,
            timeout=_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )


Endpoint = FileEndpoint | TcpEndpoint


def parse_endpoint(text: str) -> Endpoint:
    if text.startswith("file://"):
        return FileEndpoint(Path(text.removeprefix("file://")).absolute())
    host, _, port = text.removeprefix("tcp://").rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise LaunchError(f"--store must be HOST:PORT or file:///PATH, not '{text}'.")
    return TcpEndpoint(resolve(host.strip("[]")), int(port))


def wait_for(endpoint: Endpoint) -> dist.Store:
    """Connect to the store, and retry while it is not up, since hosts may start in any order."""
    deadline, has_said = time.monotonic() + PATIENCE_SECONDS, False
    while True:
        try:
            return endpoint.connect()
        except (OSError, RuntimeError) as error:
            if isinstance(endpoint, FileEndpoint) or time.monotonic() > deadline:
                reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
                raise LaunchError(f"cannot reach the store at {endpoint}: {reason}.") from error
        if not has_said:
            say(f"waiting up to {PATIENCE_SECONDS:g} s for the store at {endpoint}.")
            has_said = True
        time.sleep(0.5)


class StoreMonitor:
    """Exchanges heartbeats and the run's outcome with other launchers and the replicas, through the store.

    A call to an unreachable store blocks, so a thread polls it and the supervisor reads the last results.
    """

    def __init__(self, endpoint: Endpoint, job: LaunchJob, is_host: bool) -> None:
        self.endpoint, self._job, self._is_host = endpoint, job, is_host
        self.outcome: str | None = None
        """`finished` or `stopped: <reason>`, once the strategy has ended the run."""
        self.present_at_the_end: set[str] = set()
        self._heartbeats: dict[int, tuple[str | None, float]] = {}
        self._store: dist.Store | None = wait_for(endpoint)
        self._wake, self._answered = threading.Event(), threading.Condition()
        self._last_poll, self._is_closing = 0.0, False
        self.master = self._register() if job.replicas else ("", 0)
        """`MASTER_ADDR` and `MASTER_PORT`, for strategies that are not elastic."""

    def start_polling(self, incarnations: Callable[[], list[str]]) -> None:
        self._thread = threading.Thread(target=self._poll_until_closed, args=(incarnations,), daemon=True)
        self._thread.start()

    def refresh(self) -> None:
        """Wait for a poll that sees everything written before this call, if the store answers."""
        now = time.monotonic()
        with self._answered:
            self._wake.set()
            self._answered.wait_for(lambda: self._last_poll > now, _ANSWER_SECONDS)

    def is_needed_elsewhere(self, is_ending: bool) -> bool:
        """Whether this launcher hosts the store, and another may still use it."""
        if not (heartbeats := list(self._heartbeats.values())):
            return not self._job.replicas and not is_ending  # a store on its own waits for the first host
        patience = self._job.grace_period if is_ending else PATIENCE_SECONDS
        done = (_LEFT, None) if is_ending else (_LEFT,)
        return any(last not in done and time.monotonic() - since < patience for last, since in heartbeats)

    def close(self) -> bool:
        """Stop polling. Return False if the thread is still blocked on the store."""
        self._is_closing = True
        self._wake.set()
        self._thread.join(_ANSWER_SECONDS)
        return not self._thread.is_alive()

    def _read(self, key: str) -> str | None:
        assert self._store is not None
        return self._store.get(key).decode(errors="replace") if self._store.check([key]) else None

    def _register(self) -> tuple[str, int]:
        job, store = self._job, self._store
        assert store is not None
        if (outcome := self._read(_OUTCOME)) is not None:
            raise LaunchError(f"the run at {self.endpoint} is over ({outcome}). A new run needs a new store.")
        shape = f"--replicas {job.replicas} --replica-size {job.replica_size} --num-nodes {job.num_nodes}"
        if (first := store.compare_set(_SHAPE, "", shape).decode()) != shape:
            raise LaunchError(f"the run at {self.endpoint} has {first}, but this host has {shape}.")
        key = _HEARTBEAT.format(job.node_rank)
        if (heartbeat := self._read(key)) not in (None, _LEFT):
            time.sleep(3 * _HEARTBEAT_SECONDS)
            if self._read(key) not in (heartbeat, _LEFT):
                raise LaunchError(f"--node-rank {job.node_rank} is running already. Give each host its own.")
        store.set(key, "starting")
        with listen(job.address, 0) as free:
            master = f"{job.address} {free.getsockname()[1]}"
        if job.node_rank == 0:
            store.set(_MASTER, master)
        deadline = time.monotonic() + _ANSWER_SECONDS  # an elastic run needs no first host
        while not store.check([_MASTER]) and time.monotonic() < deadline:
            time.sleep(0.1)
        address, port = (self._read(_MASTER) or master).split()
        return address, int(port)

    def _poll_until_closed(self, incarnations: Callable[[], list[str]]) -> None:
        while not self._is_closing:
            self._wake.clear()
            began, was_connected = time.monotonic(), self._store is not None
            try:
                self._store = self._store or self.endpoint.connect()
                self._send_heartbeat(str(began))
                self._poll(incarnations())
                if not was_connected:
                    say(f"the store at {self.endpoint} answers again.")
            except (OSError, RuntimeError):
                if was_connected and self.outcome is None:
                    say(f"the store at {self.endpoint} does not answer. No replica can join without it.")
                self._store = None
            with self._answered:
                self._last_poll = began
                self._answered.notify_all()
            if not self._is_closing:
                self._wake.wait(_HEARTBEAT_SECONDS)
        with suppress(OSError, RuntimeError):
            self._send_heartbeat(_LEFT)

    def _send_heartbeat(self, heartbeat: str) -> None:
        if self._job.replicas and self._store is not None:
            self._store.set(_HEARTBEAT.format(self._job.node_rank), heartbeat)

    def _poll(self, incarnations: list[str]) -> None:
        outcome = self._read(_OUTCOME)
        if outcome is not None:
            self.present_at_the_end |= {name for name in incarnations if self._read(_ENDED.format(name))}
        self.outcome = outcome
        if self._is_host and (shape := self._read(_SHAPE)):
            for node in range(int(shape.split()[-1])):
                if self._job.replicas and node == self._job.node_rank:
                    continue
                heartbeat = self._read(_HEARTBEAT.format(node))
                if node not in self._heartbeats or self._heartbeats[node][0] != heartbeat:
                    self._heartbeats[node] = (heartbeat, time.monotonic())


def supervise(job: LaunchJob, spawn: Spawn, endpoint: Endpoint, is_host: bool) -> int:
    """Run this host's replicas until the run is over, and return the launcher's exit status."""
    if is_host:
        assert isinstance(endpoint, TcpEndpoint)
        server = endpoint.host()
        endpoint = TcpEndpoint(endpoint.address, server.port)
    monitor = StoreMonitor(endpoint, job, is_host)
    supervisor = _ReplicaSupervisor(job, spawn, monitor)
    monitor.start_polling(lambda: [replica.incarnation for replica in supervisor.replicas])
    try:
        status = supervisor.run()
    finally:
        is_closed = monitor.close()
    if not is_closed:
        os._exit(status)  # a thread that came back from torch while Python shuts down would abort it
    return status


class _ReplicaSupervisor:
    """The launcher's main loop: it starts, polls and restarts the replicas, and forwards signals to them."""

    def __init__(self, job: LaunchJob, spawn: Spawn, monitor: StoreMonitor) -> None:
        self._job, self._spawn, self._monitor = job, spawn, monitor
        self.replicas = [LaunchedReplica(number, job, self._start_rank) for number in job.replica_numbers]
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
            numbers = ", ".join(map(str, self._job.replica_numbers))
            say(f"the store is at {self._monitor.endpoint}." + (numbers and f" Starting replicas {numbers}."))
            while any(map(self._is_active, self.replicas)) and self._pause():
                for replica in self.replicas:
                    self._advance(replica)
            self._monitor.refresh()
            if self._monitor.is_needed_elsewhere(self._is_ending) and self.replicas and not self._is_ending:
                say("no replica is left here. Hosting the store until the other hosts are done.")
            while self._monitor.is_needed_elsewhere(self._is_ending) and self._pause():
                pass
        return self._report_outcome()

    @property
    def _is_ending(self) -> bool:
        return self._stop_signal is not None or self._monitor.outcome is not None

    def _start_rank(self, rank: int, incarnation: str) -> RankProcess:
        variables = self._job.environment(
            rank, incarnation, str(self._monitor.endpoint), self._monitor.master
        )
        return RankProcess(rank, self._spawn, variables)

    def _pause(self) -> bool:
        """Sleep briefly and handle signals. Return False once a stop signal's grace period is over."""
        time.sleep(_POLL_SECONDS)
        while self._signals:
            self._forward_signal(self._signals.pop(0))
        self._over_since = None if self._monitor.outcome is None else self._over_since or time.monotonic()
        return time.monotonic() < self._deadline

    def _forward_signal(self, number: int) -> None:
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

    def _is_active(self, replica: LaunchedReplica) -> bool:
        """A replica that is down at the run's end may restart later: a second `fit` clears the outcome."""
        return bool(replica.ranks) or (replica.needs_start and not self._is_ending)

    def _advance(self, replica: LaunchedReplica) -> None:
        if replica.ranks:
            self._check(replica)
        elif self._is_active(replica) and replica.due is None:
            replica.plan_restart()
        elif self._is_active(replica) and time.monotonic() >= (replica.due or 0):
            replica.start()

    def _check(self, replica: LaunchedReplica) -> None:
        grace = self._job.grace_period
        patience = min(grace, _SUSPENDED_SECONDS_AT_THE_END) if self._is_ending else grace
        # A rank that has stopped on a signal must not cut short the save of another rank of its replica.
        if replica.has_ended(patience, wait_for_all=self._stop_signal is not None):
            self._monitor.refresh()
        elif (
            self._over_since is not None
            and time.monotonic() - self._over_since > grace
            and replica.incarnation not in self._monitor.present_at_the_end
        ):
            say(f"killing replica {replica.number}, which missed the end of the run {grace:g} s ago.")
            replica.end("it missed the end of the run")

    def _kill_all(self) -> None:
        for replica in self.replicas:
            if replica.ranks:
                say(f"killing replica {replica.number}, which has not stopped in time.")
                replica.end("it did not stop in time")

    def _report_outcome(self) -> int:
        outcome, stop = self._monitor.outcome, self._stop_signal
        failed = [replica for replica in self.replicas if replica.failure]
        if outcome == _FINISHED:  # lost replicas do not matter, but a script that fails after `fit` does
            failed = [each for each in failed if each.incarnation in self._monitor.present_at_the_end]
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
