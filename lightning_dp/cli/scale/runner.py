"""Start one job in a process group of its own, watch it, and leave nothing of it behind."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_dp.cli.scale.causes import RunError, guess_cause
from lightning_dp.cli.scale.job import Job

# With these, Lightning would take it that someone else starts the ranks.
_OF_LAUNCHERS = ("LOCAL_RANK", "RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "SLURM_NTASKS", "SLURM_PROCID")
_OF_NODES = ("NODE_RANK", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT")
_DEFAULT_PORT = 29500


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def node_rank() -> str | None:
    return os.environ.get("NODE_RANK", os.environ.get("SLURM_NODEID"))


def environment(job: Job, number: int, threads: int) -> dict[str, str]:
    """All runs give a rank the same `threads`. Otherwise one CPU rank would have every core to itself."""
    dropped = (*_OF_LAUNCHERS, *(_OF_NODES if job.nodes == 1 else ()))
    variables = {name: value for name, value in os.environ.items() if name not in dropped}
    if job.nodes > 1:  # a port for each run, so that nodes never meet in different ones
        port = int(variables.get("MASTER_PORT", _DEFAULT_PORT)) + number
        variables.update(MASTER_PORT=str(port), NODE_RANK=node_rank() or "0")
    return {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1", **variables}


def run_job(
    job: Job, variables: dict[str, str], log: Path, timeout: float, on_step: Callable[[int], None]
) -> dict[str, Any] | None:
    """The callback's report. Only the first node has one."""
    with tempfile.TemporaryDirectory(prefix="lightning-dp-scale-", ignore_cleanup_errors=True) as scratch:
        job = replace(job, scratch=scratch)
        code = _wait(job, variables, log, timeout, on_step)
        with suppress(OSError, ValueError):  # whatever fails after training does not undo the measurement
            report = json.loads(job.report_file.read_text())
            if not report["steps"]:
                raise RunError("Training ended during the warm-up, so no step was measured.")
            return report
        if job.cause_file.exists():
            raise RunError(job.cause_file.read_text(encoding="utf-8"))
        if code == 0 and variables.get("NODE_RANK", "0") != "0":
            return None
        raise RunError(guess_cause(code, log, timeout))


def _wait(
    job: Job, variables: dict[str, str], log: Path, timeout: float, on_step: Callable[[int], None]
) -> int | None:
    """The exit code, or None if the time ran out."""
    job_file = Path(job.scratch, "job.json")
    job_file.write_text(job.to_json())
    with ExitStack() as stack:
        lifeline, held = os.pipe()
        stack.callback(os.close, held)
        stack.callback(os.close, lifeline)
        process = subprocess.Popen(
            [sys.executable, "-m", "lightning_dp.cli.scale.rank", str(job_file), str(lifeline)],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context(log.open("wb")),
            stderr=subprocess.STDOUT,
            pass_fds=[lifeline],
            start_new_session=True,
        )
        stack.callback(_end, process)
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(0.2)
            with suppress(FileNotFoundError, ValueError):  # not yet written, or just being written
                on_step(int(job.progress_file.read_text()))
        return None


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS raises the latter if only zombies are left
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
