"""The processes that one host runs: the job's settings, each rank's process, and the replicas they form."""

import ipaddress
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

# If Lightning saw variables with these prefixes, it would take its rank from another launcher.
_OTHER_LAUNCHERS = ("SLURM_NTASKS", "TORCHELASTIC_", "JSM_NAMESPACE_", "OMPI_COMM_WORLD_", "PMI_", "PMIX_")
_SRUN_HINT = "ignore:The `srun` command is available"
_REAP_SECONDS = 10.0
DEFAULT_RESTARTS = 20
RESTARTS_AFTER_ERRORS = 3
_HEALTHY_SECONDS = 600.0
_FIRST_DELAY, _LONGEST_DELAY = 0.5, 10.0
Spawn = Callable[[dict[str, str], int], "subprocess.Popen[bytes]"]
"""Starts a process in a new session, given its environment and a file descriptor to leave open in it."""


class LaunchError(Exception):
    """A failure whose message, of one line, tells the user all that is known."""


def say(message: str) -> None:
    """Print to stderr and ignore errors, since a closed terminal or pipe must not end the run."""
    with suppress(OSError):
        sys.stderr.write(f"lightning-dp launch: {message}\n")
        sys.stderr.flush()


def resolve(host: str) -> str:
    """The address behind a name, IPv4 if it has one."""
    try:
        return str(min(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))[4][0])
    except (OSError, UnicodeError) as error:
        raise LaunchError(f"cannot resolve '{host}': {error}") from error


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)


@dataclass(frozen=True)
class LaunchJob:
    """What one host runs, and the environment that its ranks get."""

    replicas: int = 1
    """The number of replicas on this host. With none, the launcher only hosts the store."""
    replica_size: int = 1
    num_nodes: int = 1
    node_rank: int = 0
    address: str = "127.0.0.1"
    max_restarts: int | None = None
    grace_period: float = 30.0

    @property
    def devices(self) -> int:
        return self.replicas * self.replica_size

    @property
    def replica_numbers(self) -> range:
        """The numbers of this host's replicas, counted over all hosts."""
        return range(self.node_rank * self.replicas, (self.node_rank + 1) * self.replicas)

    def ranks_of(self, replica: int) -> range:
        return range(replica * self.replica_size, (replica + 1) * self.replica_size)

    def environment(self, rank: int, incarnation: str, store: str, master: tuple[str, int]) -> dict[str, str]:
        inherited = {name: text for name, text in os.environ.items() if not name.startswith(_OTHER_LAUNCHERS)}
        defaults = {}
        if self.devices > 1:
            defaults["OMP_NUM_THREADS"] = "1"
        if is_loopback(self.address):
            defaults["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        own = {
            "RANK": rank,
            "LOCAL_RANK": rank % self.devices,
            "NODE_RANK": self.node_rank,
            "LOCAL_WORLD_SIZE": self.devices,
            "WORLD_SIZE": self.devices * self.num_nodes,
            "MASTER_ADDR": master[0],
            "MASTER_PORT": master[1],
            "LIGHTNING_DP_STORE": store,
            "LIGHTNING_DP_ADDRESS": self.address,
            "LIGHTNING_DP_NUM_NODES": self.num_nodes,
            "LIGHTNING_DP_REPLICA_SIZE": self.replica_size,
            "LIGHTNING_DP_INCARNATION": incarnation,
            # Lightning's defaults for a Trainer that names neither.
            "PL_TRAINER_DEVICES": self.devices,
            "PL_TRAINER_NUM_NODES": self.num_nodes,
            "PYTHONWARNINGS": ",".join(filter(None, (inherited.get("PYTHONWARNINGS"), _SRUN_HINT))),
        }
        return defaults | inherited | {name: str(value) for name, value in own.items()}


def python_spawner(arguments: Sequence[str]) -> Spawn:
    command = [sys.executable, "-u", *arguments]
    return lambda variables, lifeline: subprocess.Popen(
        command, env=variables, pass_fds=[lifeline], start_new_session=True, preexec_fn=_ignore_sigusr1
    )


def _ignore_sigusr1() -> None:
    """SIGUSR1 would kill a rank outside `fit`. Inside `fit`, the strategy handles it."""
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)


class RankProcess:
    """A rank's process. It has its own session, which also holds its children, such as loader workers."""

    def __init__(self, number: int, spawn: Spawn, environment: dict[str, str]) -> None:
        self.number = number
        their_end, self._lifeline = os.pipe()
        try:
            self._process = spawn(environment, their_end)
            _kill_on_hangup(their_end, self._process.pid)
        finally:
            os.close(their_end)

    @property
    def status(self) -> int | None:
        """None while it runs, and minus the signal's number if one has ended it."""
        return self._process.poll()

    @property
    def is_suspended(self) -> bool:
        if sys.platform == "linux" and self.status is None:
            with suppress(ChildProcessError):
                return bool(os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
        return False

    def describe_end(self) -> str:
        status = self.status or 0
        if status >= 0:
            return f"rank {self.number} exited with status {status}"
        names = {member.value: member.name for member in signal.Signals}
        return f"rank {self.number} was killed by {names.get(-status, f'signal {-status}')}"

    def send(self, number: int) -> None:
        """Signal only the rank, since it may need its children to finish the step."""
        self._process.send_signal(number)

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def reap(self) -> None:
        with suppress(subprocess.TimeoutExpired):  # stuck in the kernel, in a driver or on a lost mount
            self._process.wait(_REAP_SECONDS)
        os.close(self._lifeline)


def _kill_on_hangup(pipe: int, group: int) -> None:
    """Have the kernel kill the group when the pipe's other end closes, which happens on any launcher exit.

    A parent-death signal would reach only the rank, and not its children.
    """
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


class LaunchedReplica:
    """The ranks that start, die and restart together. The supervisor polls it."""

    def __init__(self, number: int, job: LaunchJob, start_rank: Callable[[int, str], RankProcess]) -> None:
        self.number, self._job, self._start_rank = number, job, start_rank
        self.ranks: list[RankProcess] = []
        self.incarnation = ""
        self.due: float | None = 0.0
        """The time of its next start, once that is planned."""
        self.failure: str | None = "it never started"
        """Why it last ended, or None if all its ranks exited with status 0."""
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

    def has_ended(self, patience: float, wait_for_all: bool) -> bool:
        """Poll the ranks. If one has failed, or is suspended for `patience` seconds, kill them all."""
        statuses = [rank.status for rank in self.ranks]
        failed = [rank for rank, status in zip(self.ranks, statuses, strict=True) if status]
        if failed and not (wait_for_all and None in statuses):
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
