"""A rank's process, in a session of its own that holds whatever it starts, such as loader workers."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

_REAP_SECONDS = 10.0

Spawn = Callable[[dict[str, str], int], "subprocess.Popen[bytes]"]
"""Starts the leader of a new session with this environment, and leaves this descriptor open in it."""


def python(arguments: Sequence[str]) -> Spawn:
    command = [sys.executable, "-u", *arguments]
    return lambda variables, kept: subprocess.Popen(
        command, env=variables, pass_fds=[kept], start_new_session=True, preexec_fn=_ignore_sigusr1
    )


def _ignore_sigusr1() -> None:
    """It would kill a rank that is not in `fit`, where the strategy handles it."""
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)


class Rank:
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
        """To the rank alone, which may need its children to finish the step."""
        self._process.send_signal(number)

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def reap(self) -> None:
        with suppress(subprocess.TimeoutExpired):  # stuck in the kernel, in a driver or on a lost mount
            self._process.wait(_REAP_SECONDS)
        os.close(self._lifeline)


def _kill_on_hangup(pipe: int, group: int) -> None:
    """Have the kernel kill the group when the pipe's other end closes, as it does however the launcher ends.

    A parent-death signal would reach only the rank, and not its children.
    """
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
