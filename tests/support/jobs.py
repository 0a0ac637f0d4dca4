"""Processes that start with no process group, as a launcher's do, but forked so that they start at once."""

import multiprocessing
import os
import signal
import time
import warnings
from contextlib import suppress
from pathlib import Path

import psutil


def run_job(*mains, deadline=120):
    """Run each function in a process. Return their exit codes, once no descendant of theirs is left."""

    def start(main):
        os.setsid()
        main()

    processes = [multiprocessing.get_context("fork").Process(target=start, args=(main,)) for main in mains]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        for process in processes:
            process.start()
    sessions, end = {process.pid for process in processes}, time.monotonic() + deadline
    try:
        while any(process.is_alive() for process in processes) or _members(sessions):
            assert time.monotonic() < end, f"still running: {_members(sessions)}"
            time.sleep(0.05)
    finally:
        for session in sessions:
            with suppress(ProcessLookupError):
                os.killpg(session, signal.SIGKILL)
    return [process.exitcode for process in processes]


def _members(sessions):
    found = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) in sessions and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def stand_in(folder, name, script):
    """A program for `PATH`. Returns the file that gets a line for each call."""
    folder.mkdir(exist_ok=True)
    calls = Path(folder, f"{name}.calls")
    calls.touch()
    (folder / name).write_text(f'#!/bin/sh\necho "$@" >> "{calls}"\n{script}\n')
    (folder / name).chmod(0o755)
    return calls


def slurm_task(rank, size, programs):
    """The environment that `srun` would give a task."""
    return {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NAME": "test",
        "SLURM_NODELIST": "127.0.0.1",
        "SLURM_NODEID": "0",
        "SLURM_NTASKS": str(size),
        "SLURM_NTASKS_PER_NODE": str(size),
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(rank),
    }
