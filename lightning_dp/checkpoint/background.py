"""A thread that saves while training goes on."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist

from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.topology import open_group

_log = logging.getLogger(__name__)


class Background:
    """Runs jobs in order, and none after one has failed: a removal never outruns the save before it."""

    def __init__(self, timeout: timedelta | None) -> None:
        """All ranks must call it, after a meeting."""
        self.control = ControlPlane(open_group("saving", timeout))
        """The thread's own, so that its messages cannot mix with those of training."""
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._latest: Future[None] | None = None

    def submit(self, job: Callable[[], object]) -> None:
        self._latest = self._executor.submit(self._run, job, self._latest)

    def wait(self) -> None:
        """Raises what a job has raised."""
        latest, self._latest = self._latest, None
        if latest is not None:
            latest.result()

    def close(self) -> None:
        self._executor.shutdown()
        if dist.is_initialized():
            dist.destroy_process_group(self.control.group)

    @staticmethod
    def _run(job: Callable[[], object], previous: Future[None] | None) -> None:
        if previous is not None:
            previous.result()
        try:
            job()
        except Exception as error:
            _log.error("A checkpoint could not be saved in the background: %s", error)
            raise
