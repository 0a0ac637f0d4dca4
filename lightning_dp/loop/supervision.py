"""Report a rank's failure to the others, and end its run when another fails. See Note [Inquiries]."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch.distributed as dist

from lightning_dp._compat.lightning import Trainer, TunerExitException
from lightning_dp.comm.control import ControlPlane, Op
from lightning_dp.comm.errors import PeersLostError
from lightning_dp.comm.root_cause import RootCause, is_cut_off
from lightning_dp.comm.user_collectives import count_calls
from lightning_dp.comm.watchdog import HubConnections, StallDetector, Watchdog
from lightning_dp.loop import hooks
from lightning_dp.loop.stopping import handle, replace_saves_on_exception

_INTERRUPT = getattr(signal, "SIGURG", None)  # ignored by default, so a late one does no harm
_SECONDS_TO_INTERRUPT = 2.0
_SECONDS_TO_EXIT = 10.0

_log = logging.getLogger(__name__)
_watchdogs: dict[tuple[Any, tuple[int, ...]], Watchdog] = {}
"""The watchdog for each world and set of ranks. A process's Trainers share them, as they do the groups."""


class Supervisor:
    """Connects one `fit`, `validate`, `test` or `predict` call to the watchdog. The launcher starts it."""

    def __init__(self, trainer: Trainer) -> None:
        self.undo = ExitStack()
        """This is closed when the run ends: after Lightning's teardown, unless the run has failed."""
        self.fatal_cause: RootCause | None = None
        self.all_raised_alike = False
        self._trainer = trainer
        self._watchdog: Watchdog | None = None
        self._finished = threading.Event()

    def run(self, function: Callable[[], Any]) -> Any:
        with self.undo:
            _require_working_groups()
            try:
                try:
                    return function()
                finally:
                    self._finished.set()
            except TunerExitException:
                raise
            except BaseException as error:
                if self._watchdog is not None and (root_cause := self._watchdog.report(error)).is_fatal:
                    self.fatal_cause = root_cause
                    self._attach_root_cause(root_cause, error)
                self.all_raised_alike = self._watchdog is not None and self.fatal_cause is None
                raise

    def watch(
        self, control: ControlPlane, counts: Callable[[], Sequence[int]], address: str | None = None
    ) -> None:
        """Start watching. All ranks of `control` must call it. `address` overrides the one to listen on."""
        if control.world_size == 1 or self._watchdog is not None:
            return
        trainer = self._trainer
        ranks = tuple(dist.get_process_group_ranks(control.group))
        if (key := (dist.group.WORLD, ranks)) not in _watchdogs:
            control.negotiate(Op.SET_UP)
            environment = trainer._accelerator_connector.cluster_environment
            hub = HubConnections.connect(
                control, address or (environment.main_address if trainer.num_nodes > 1 else None)
            )
            if hub is None:
                _log.warning(
                    "The ranks cannot connect to rank %d, so errors won't name a failed rank. It needs an "
                    "open port, and a file descriptor for each rank (see `ulimit -n`).",
                    ranks[0],
                )
                return
            _watchdogs[key] = Watchdog(hub, control.rank, ranks)
        self._watchdog = _watchdogs[key]
        if _INTERRUPT is not None:
            handle(_INTERRUPT, self._interrupt, self.undo)
        strategy: Any = trainer.strategy
        stall = StallDetector(
            strategy.root_device,
            strategy._timeout or dist.default_pg_timeout,
            lambda: (*counts(), count_calls(control.device_group), strategy.traffic.collectives),
        )
        self._watchdog.begin_run(counts, self._on_fatal, stall)
        self.undo.callback(self._watchdog.end_run)

    def _attach_root_cause(self, root_cause: RootCause, error: BaseException) -> None:
        """Add the root cause to this rank's error, or raise it in place of a mere connection error."""
        rank = self._trainer.global_rank
        if not is_cut_off(error):
            if rank not in root_cause.ranks:
                error.__dict__.setdefault("__notes__", []).append(f"Before that: {root_cause.text}")
        elif str(error) != root_cause.text:
            # If nobody has failed, what this rank was waiting for may explain it.
            is_informative = root_cause.cause in ("finished", "deadlock") and isinstance(
                error, PeersLostError
            )
            raise PeersLostError(root_cause.text + (f"\n{error}" if is_informative else "")) from error

    def _on_fatal(self, root_cause: RootCause) -> None:
        if clean_up := getattr(self._trainer.strategy.launcher, "clean_up_after", None):
            clean_up(root_cause, self._trainer.global_rank)
        threading.Thread(target=self._force_exit, args=(root_cause,), daemon=True).start()

    def _force_exit(self, root_cause: RootCause) -> None:
        """End a run that does not notice the failure, since it is stuck outside a collective."""
        if self._finished.wait(_SECONDS_TO_INTERRUPT):
            return
        if _INTERRUPT is not None and signal.getsignal(_INTERRUPT) == self._interrupt:
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
        if self._finished.wait(_SECONDS_TO_EXIT):
            return
        # Avoid `sys.stderr`, whose lock the stuck thread may hold.
        with suppress(OSError):
            os.write(2, f"Rank {self._trainer.global_rank} is stuck, and exits. {root_cause.text}\n".encode())
        for worker in multiprocessing.active_children():
            worker.kill()
        os._exit(1)

    def _interrupt(self, *_: Any) -> None:
        if (
            self._watchdog is not None
            and self._watchdog.fatal_cause is not None
            and not self._finished.is_set()
        ):
            raise PeersLostError(self._watchdog.fatal_cause.text)


def refuse_to_save(trainer: Trainer, reason: str, undo: ExitStack) -> None:
    """Keep `on_exception` hooks from replacing a good checkpoint, or hiding the error behind another."""

    def skip(*_: Any, **__: Any) -> None:
        _log.warning("No checkpoint is saved on this exception: %s.", reason)

    replace_saves_on_exception(trainer, skip, undo)
    hooks.replace(trainer, "save_checkpoint", "no_save", skip, undo)


def _require_working_groups() -> None:
    for (world, _), watchdog in _watchdogs.items():
        if world is dist.group.WORLD and watchdog.fatal_cause is not None:
            raise PeersLostError(
                "The process groups were closed after a failure: start the ranks anew, and resume from a "
                f"checkpoint. {watchdog.fatal_cause.text}"
            )
