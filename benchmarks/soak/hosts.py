"""Hosts in network namespaces on one switch, each with a launcher, and a store that belongs to neither.

The namespaces have no names, so they and their links end with their processes.
"""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, cast

from benchmarks.soak.recipe import HOSTS, REPLICAS_A_HOST
from benchmarks.soak.switch import SWITCH_ADDRESS, address_of, enter_namespace, plug_in, set_up_host
from lightning_dp.cli.launch.job import LaunchJob
from lightning_dp.cli.launch.supervisor import TcpEndpoint, supervise

_FORK = multiprocessing.get_context("fork")
_PORT = 29400
_PR_SET_PDEATHSIG = 1


@contextmanager
def cluster(script: Callable[[], None], restarts: int, log: Path) -> Iterator[list[BaseProcess]]:
    """The launchers' processes, the store's first."""
    place, spawn = TcpEndpoint(SWITCH_ADDRESS, _PORT), cast(Any, partial(_Fork, script))
    ready = _FORK.Barrier(HOSTS + 1, timeout=60)

    def launch(host: int | None) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with log.open("a") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        if host is None:
            sys.exit(supervise(LaunchJob(replicas=0), spawn, place, is_host=True))
        enter_namespace()
        ready.wait()
        ready.wait()  # for the cable
        set_up_host(host)
        job = LaunchJob(
            REPLICAS_A_HOST, num_nodes=HOSTS, node_rank=host, address=address_of(host), max_restarts=restarts
        )
        sys.exit(supervise(job, spawn, place, is_host=False))

    log.write_text("")
    processes: list[BaseProcess] = []
    try:
        for host in (None, *range(HOSTS)):
            (process := _FORK.Process(target=launch, args=(host,))).start()
            processes.append(process)
        ready.wait()
        for host, launcher in enumerate(processes[1:]):
            plug_in(host, cast(int, launcher.pid))
        ready.wait()
        yield processes
    finally:
        for launcher in processes:
            launcher.kill()  # and its replicas with it
            launcher.join()


class _Fork:
    """Stands in for the launcher's `Popen`, and spares a replica the imports."""

    def __init__(self, script: Callable[[], None], environment: dict[str, str], kept: int) -> None:
        self._status: int | None = None
        self.pid = os.fork()
        if self.pid:
            return
        status = 1
        try:
            os.setsid()
            os.closerange(3, kept)
            os.closerange(kept + 1, 1024)
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
                signal.signal(number, signal.SIG_DFL)
            os.environ.clear()
            os.environ.update(environment)
            script()
            status = 0
        except SystemExit as stop:
            status = stop.code if isinstance(stop.code, int) else int(bool(stop.code))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def poll(self) -> int | None:
        if self._status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status

    def wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("replica", timeout)
            time.sleep(0.01)

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)
