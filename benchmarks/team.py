"""A contender's ranks as processes: fork them, give them orders, and never outwait a deadline."""

import ctypes
import faulthandler
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch._dynamo  # Optimizers import it on first use, which would cost every rank seconds.

from benchmarks import gpus
from benchmarks.contenders import Contender
from benchmarks.memory import PeakDeviceMemory, PeakMemory
from benchmarks.pacer import COUNT, GO, Counters, Pacer
from benchmarks.settings import BenchmarkError, Settings
from lightning_dp.comm.heap import keep_freed_memory

_PR_SET_PDEATHSIG = 1
_DUMP_STACKS = signal.SIGUSR2
_LOG_TAIL = 12_000  # characters


@contextmanager
def running(
    contender: Contender, settings: Settings, burst_lengths: list[int], *, watch_memory: bool = False
) -> Iterator["Team"]:
    """A team that has finished its first burst. No rank outlives the block."""
    with tempfile.TemporaryDirectory(prefix="lightning-dp-benchmark-") as folder:
        team = Team(contender, settings, Path(folder))
        try:
            team.start(burst_lengths, watch_memory)
            yield team
            team.finish()
        finally:
            team.kill()


def run_once(contender: Contender, settings: Settings) -> list[Any]:
    """What each rank gave to `Pacer.report`."""
    with running(contender, settings, []) as team:
        return team.first_answers


class Team:
    def __init__(self, contender: Contender, settings: Settings, folder: Path) -> None:
        self._contender = contender
        self._settings = settings
        self._folder = folder
        self._processes: list[BaseProcess] = []
        self._pipes: list[Connection] = []

    def start(self, burst_lengths: list[int], watch_memory: bool) -> None:
        context = multiprocessing.get_context("fork")
        for rank in range(self._settings.ranks):
            ours, theirs = context.Pipe()
            self._log(rank).touch()
            process = context.Process(target=self._run_rank, args=(rank, theirs, burst_lengths, watch_memory))
            process.start()
            theirs.close()  # Now the rank's death closes the pipe, and so wakes us.
            self._processes.append(process)
            self._pipes.append(ours)
        self.first_answers = self._collect()

    def turn(self) -> list[Any]:
        """Each rank's next `Burst`, or what it next gives to `Pacer.report`."""
        self._order(GO)
        return self._collect()

    def count(self) -> list[Counters]:
        """Exact between bursts: every rank has drained, so nothing is left to send."""
        self._order(COUNT)
        return self._collect()

    def finish(self) -> None:
        """After the last burst, let training end in the ordinary way."""
        self._order(GO)
        deadline = time.monotonic() + self._settings.deadline
        for process in self._processes:
            process.join(max(0.0, deadline - time.monotonic()))
            if process.exitcode != 0:
                self._fail("did not shut down cleanly")

    def kill(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()

    def _run_rank(self, rank: int, orders: Connection, burst_lengths: list[int], watch_memory: bool) -> None:
        # Even a rank stuck in a collective must go if the benchmark is killed outright.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with self._log(rank).open("a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        faulthandler.enable()
        faulthandler.register(_DUMP_STACKS)
        torch.set_num_threads(1)
        on_gpu = self._settings.device == "cuda"
        backend = gpus.claim(self._settings, rank) if on_gpu else {"backend": "gloo"}
        pacer = Pacer(
            orders, burst_lengths, (PeakDeviceMemory if on_gpu else PeakMemory)() if watch_memory else None
        )
        # Our strategies set this on CPU, so every contender gets it. It yields to `PeakMemory`'s settings.
        if not on_gpu:
            keep_freed_memory()

        # Lightning launches nothing when LOCAL_RANK is set, and adopts a group that exists.
        os.environ.update(LOCAL_RANK=str(rank), NODE_RANK="0")
        store = (self._folder / "store").as_uri()
        ranks = self._settings.ranks
        torch.distributed.init_process_group(init_method=store, rank=rank, world_size=ranks, **backend)
        self._contender.train(self._settings, rank, pacer)

    def _order(self, order: str) -> None:
        for pipe in self._pipes:
            with suppress(ConnectionError):  # A dead rank is reported when its answer is missed.
                pipe.send(order)

    def _collect(self) -> list[Any]:
        deadline = time.monotonic() + self._settings.deadline
        answers: dict[Any, Any] = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in answers]:
            ready: list[Any] = wait(waiting, max(0.0, deadline - time.monotonic()))
            if not ready:
                self._fail(f"hung: no answer in {self._settings.deadline} s (see --deadline)")
            for pipe in ready:
                try:
                    answers[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    self._fail("crashed")
        return [answers[pipe] for pipe in self._pipes]

    def _fail(self, what: str) -> NoReturn:
        for process in self._processes:
            if process.pid and process.is_alive():
                os.kill(process.pid, _DUMP_STACKS)
        time.sleep(1)  # For the stacks and tracebacks to reach the logs.
        lines = [f"{self._contender.name} {what}"]
        for rank, process in enumerate(self._processes):
            state = "still running" if process.is_alive() else f"exit code {process.exitcode}"
            lines += [
                f"--- rank {rank}, {state} ---",
                self._log(rank).read_text(errors="replace")[-_LOG_TAIL:],
            ]
        raise BenchmarkError("\n".join(lines))

    def _log(self, rank: int) -> Path:
        return self._folder / f"rank{rank}.log"
