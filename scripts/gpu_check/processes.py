"""Run commands side by side until a deadline, and leave none of their processes behind."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, NamedTuple

ROOT = Path(__file__).parents[2]
GRACE_SECONDS = 15
"""For an interrupted command to print what it has found so far."""


class Outcome(NamedTuple):
    status: int | None
    """None if the deadline passed."""
    output: str
    errors: str


def run(commands: Sequence[Sequence[str]], seconds: float, environment: Mapping[str, str]) -> list[Outcome]:
    with ExitStack() as stack:
        started = []
        for command in commands:
            output, errors = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                start_new_session=True,
                # A shell's background job ignores SIGINT, and its children would too.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
            stack.callback(_kill, process)
            started.append((process, output, errors))
        end = time.monotonic() + seconds
        statuses = [_wait(process, end) for process, _, _ in started]
        for process, _, _ in started:
            process.send_signal(signal.SIGINT)
        end = time.monotonic() + GRACE_SECONDS
        for process, _, _ in started:
            _wait(process, end)
        return [
            Outcome(status, _text(output), _text(errors))
            for status, (_, output, errors) in zip(statuses, started, strict=True)
        ]


def _wait(process: subprocess.Popen[bytes], end: float) -> int | None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(max(0, end - time.monotonic()))
    return process.returncode


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
