"""Data loader workers that outlive a signal to the whole job, so that their rank can save.

`torchrun`, SLURM and container runtimes signal all of a job's processes, and torch lets a worker die of that.
Here a worker starts with those signals blocked and then ignores them. Its own rank ends it by another signal.
"""

import _thread
import gc
import inspect
import multiprocessing.forkserver
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar
from weakref import proxy

from torch.utils.data._utils import signal_handling

from lightning_dp.strategies.patches import override_on
from lightning_dp.strategies.worker_generators import WorkerGenerators

_T = TypeVar("_T")
_SECONDS_TO_QUIT = 2.0
_SECONDS_TO_DIE = 0.2
# A fork server would die of the signal too, and one that blocks it must not serve the user's own processes.
_fork_server = multiprocessing.forkserver.ForkServer()


class LoaderWorkers:
    """Protects all that start until `undo` closes, also those of loaders that Lightning does not see."""

    def __init__(self, signals: Collection[int], undo: ExitStack) -> None:
        self._deaths: list[str] = []
        self._is_over = threading.Event()
        undo.callback(self._is_over.set)
        self._raise_for_a_death, start = signal_handling._error_if_any_worker_fails, BaseProcess.start

        def start_process(process: Any) -> None:
            is_worker = getattr(process._target, "__name__", "") == "_worker_loop"  # torch's or torchdata's
            if is_worker and os.name == "posix":
                _start_worker(process, start, signals)
            else:
                start(process)

        override_on(signal_handling, "_error_if_any_worker_fails", self._note_deaths, undo)
        undo.callback(setattr, BaseProcess, "start", start)
        BaseProcess.start = start_process  # type: ignore[method-assign, assignment]

    def naming_deaths(self, run: Callable[[], _T]) -> _T:
        try:
            return run()
        except Exception as error:
            if isinstance(error, ConnectionError | EOFError):  # a worker that died while it passed a batch
                time.sleep(_SECONDS_TO_DIE)
                self._note_deaths()
            for death in self._deaths:
                error.__dict__.setdefault("__notes__", []).append(f"Before that: {death}")
            raise

    def _note_deaths(self) -> None:
        """In place of torch's `SIGCHLD` handler, which would raise at any line, even inside a lock.

        This one raises only in a wait for a batch, which would never end if the worker had sent half of it.
        """
        try:
            self._raise_for_a_death()
        except RuntimeError as error:
            if not self._deaths:
                _thread.start_new_thread(self._repeat_the_signal, ())  # `threading` would take locks
            self._deaths.append(str(error).strip())
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
        if self._deaths and "_try_get_data" in callers:
            raise RuntimeError(self._deaths[0])

    def _repeat_the_signal(self) -> None:
        while not self._is_over.wait(_SECONDS_TO_DIE):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGCHLD)


def _start_worker(process: Any, start: Callable[[Any], None], signals: Collection[int]) -> None:
    arguments = inspect.signature(process._target).bind(*process._args, **process._kwargs).arguments
    generators = WorkerGenerators() if arguments.get("persistent_workers") else None
    process._target = partial(_run_worker, process._target, signals, generators, gc.isenabled())
    with ExitStack() as meanwhile:
        usual_server: Any = multiprocessing.forkserver._forkserver
        _fork_server.set_forkserver_preload(usual_server._preload_modules)
        connect = _fork_server.connect_to_new_process
        override_on(multiprocessing.forkserver, "connect_to_new_process", connect, meanwhile)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        meanwhile.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        meanwhile.callback(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()
        start(process)
    process.generators = generators
    process._popen.terminate = partial(_terminate, proxy(process._popen))  # which an exit calls too


def _run_worker(
    loop: Callable[..., None],
    signals: Collection[int],
    generators: WorkerGenerators | None,
    collects: bool,
    /,
    *args: Any,
) -> None:
    gc.freeze()  # the rank's garbage may hold a Gloo group, whose destructor crashes without its threads
    if collects:
        gc.enable()
    set_torchs_handlers = signal_handling._set_worker_signal_handlers

    def set_handlers() -> None:
        set_torchs_handlers()
        for number in signals:
            signal.signal(number, lambda *_: None)  # unlike `SIG_IGN`, it is not passed on to subprocesses
            signal.siginterrupt(number, False)
        signal.signal(signal.SIGURG, lambda *_: os._exit(0))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)

    signal_handling._set_worker_signal_handlers = set_handlers
    if generators is not None:
        generators.follow_worker()
    loop(*args)


def _terminate(child: Any) -> None:
    child._send_signal(signal.SIGURG)
    if child.wait(_SECONDS_TO_QUIT) is None:
        child.kill()
