"""Where a process finds the other replicas, and the process group of its own replica."""

import errno
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from lightning_dp.comm.restarts import init_in_store, store_outlives_ranks
from lightning_dp.replicas.elastic.admission import launched_job, named_job
from lightning_dp.replicas.elastic.folder_store import FolderStore, folder_for
from lightning_dp.replicas.elastic.holder import hold_store
from lightning_dp.replicas.elastic.roll import beat_keys
from lightning_dp.replicas.elastic.store import Line
from lightning_dp.replicas.elastic.team import gloo_options
from lightning_dp.strategies._lightning import ClusterEnvironment, SLURMEnvironment
from lightning_dp.strategies.launchers import launching_process
from lightning_dp.strategies.patches import override_on

INCARNATION = "LIGHTNING_DP_INCARNATION"
_STORE, _ADDRESS, _JOB = "LIGHTNING_DP_STORE", "LIGHTNING_DP_ADDRESS", "LIGHTNING_DP_JOB"
_LOOPBACK = "127.0.0.1"
_CONNECT = timedelta(seconds=10)
_SECONDS_OF_SILENCE = 60.0


class Venue:
    """One for a process. It outlives Trainers, as process groups do."""

    def __init__(self, environment: ClusterEnvironment, num_nodes: int, replica_size: int) -> None:
        self.replica_size = replica_size
        self.slot, self.position = divmod(environment.global_rank(), replica_size)
        self.fits = 0
        """How many runs this process has seen to their end."""
        self.run, self.saves = "", 0
        """A name for the last run, and how many checkpoints were saved after it."""
        self.is_writer = self.slot == 0
        self.address = os.environ.get(_ADDRESS)
        """The one to listen on. With None, Gloo chooses."""
        self.job = _job_id(environment, num_nodes)
        self._group: dist.ProcessGroup | None = None
        self._held: dist.Store | None = None
        self._path: str | None = None
        self._folder: Path | None = None
        self._host = ("", 0)
        if place := os.environ.get(_STORE):
            self._use(place)
        elif num_nodes == 1 or os.environ.get("MASTER_ADDR", "") in (_LOOPBACK, "localhost", "::1"):
            self._folder, self.address = folder_for(_folder_name(environment)), self.address or _LOOPBACK
        else:
            self._use_main_host(environment)

    def connect(self) -> Any:
        if self._folder is not None:
            return FolderStore(self._folder)
        if self._path is not None:
            open(self._path, "ab").close()  # torch would wait for minutes for a folder that is missing
            return dist.FileStore(self._path, -1)
        if not self._host[0]:
            return self._held.clone()  # type: ignore[union-attr]
        socket.create_connection(self._host, _CONNECT.total_seconds()).close()  # torch's failures are noisy
        return dist.TCPStore(*self._host, timeout=_CONNECT)

    def line(self, seconds: float) -> Line:
        return Line(self.connect, seconds)

    @contextmanager
    def within_replica(self) -> Iterator[None]:
        """Make the replica's group the default one, so that no collective waits for another replica."""
        usual = dist.group.WORLD
        distributed_c10d._update_default_pg(self._group)
        try:
            with ExitStack() as undo:
                if self.address is not None:
                    override_on(distributed_c10d, "ProcessGroupGloo", _gloo_on(self.address), undo)
                yield
        finally:
            distributed_c10d._update_default_pg(usual)

    def open_group(self, backend: str, timeout: timedelta | None, **kwargs: Any) -> None:
        """Call it `within_replica`."""
        if self._group is not None:
            return
        size, shared = self.replica_size, self._await_store(timeout or dist.default_pg_timeout)
        if size == 1:
            dist.init_process_group(
                backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout, **kwargs
            )
        else:
            prefix = f"lightning_dp/replica/{self.job}/{self.slot}/{os.environ.get(INCARNATION, '')}"
            own = dist.PrefixStore(prefix, shared)
            init_in_store(own, backend, rank=self.position, world_size=size, timeout=timeout, **kwargs)
        self._group = dist.group.WORLD

    def _await_store(self, timeout: timedelta) -> dist.Store:
        """Hosts may start in any order."""
        store = dist.TCPStore(*self._host, timeout=timeout) if self._host[0] else self.connect()
        if self._folder is not None:
            store = dist.FileStore(str(self._folder / f"replica-{self.slot}"), -1)
        store.set_timeout(timeout)
        return store

    def _use(self, place: str) -> None:
        self.address = self.address or _LOOPBACK
        host, _, port = place.rpartition(":")
        if place.startswith("file://"):
            self._path = place.removeprefix("file://")
            self._held = self.connect()  # the last to close the file removes it
        elif host and port.isdecimal():
            self._host = (host.removeprefix("tcp://").strip("[]"), int(port))
        else:
            raise ValueError(f"`{_STORE}={place}` is not valid. Give host:port or file:///path.")

    def _use_main_host(self, environment: ClusterEnvironment) -> None:
        if dist.is_initialized():
            self._held = distributed_c10d._get_default_store()
            return
        self._host = (environment.main_address, environment.main_port)
        if environment.global_rank() == 0 and not store_outlives_ranks():
            family, *_, address = socket.getaddrinfo(self.address or self._host[0], self._host[1])[0]
            slots = environment.world_size() // self.replica_size
            try:
                with socket.create_server(address[:2], family=family, backlog=socket.SOMAXCONN) as listener:
                    hold_store(listener, beat_keys(slots), _SECONDS_OF_SILENCE)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:  # or this rank has been restarted, and the store is there
                    raise


def venue_of(environment: ClusterEnvironment, num_nodes: int, replica_size: int) -> Venue:
    restarted_together = os.environ.get("LIGHTNING_DP_REPLICA_SIZE", str(replica_size))
    if restarted_together != str(replica_size):
        raise ValueError(
            f"`lightning-dp launch` restarts {restarted_together} ranks together, but the strategy has "
            f"`replica_size={replica_size}`. Give `--replica-size` the same number."
        )
    key = (
        os.getpid(),
        environment.global_rank(),
        environment.world_size(),
        replica_size,
        os.environ.get(_STORE),
    )
    if key not in _venues:
        _venues[key] = Venue(environment, num_nodes, replica_size)
    return _venues[key]


_venues: dict[tuple[Any, ...], Venue] = {}


def _job_id(environment: ClusterEnvironment, num_nodes: int) -> str:
    """What tells this job from another at the same store. Ranks that are started by hand may have none."""
    if name := os.environ.get(_JOB):
        return named_job(name)
    if isinstance(environment, SLURMEnvironment):
        return f"SLURM job {os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID', 0)}"
    if num_nodes == 1 and INCARNATION not in os.environ and (parent := launching_process()):
        return launched_job(parent)
    return ""


def _folder_name(environment: ClusterEnvironment) -> str:
    """The port, by which a restarted rank finds the job too, unless the script has made its own group."""
    if not dist.is_initialized():
        return str(environment.main_port)
    name = secrets.token_hex(8)
    return distributed_c10d._get_default_store().compare_set("lightning_dp/job", "", name).decode()


@lru_cache
def _gloo_on(address: str) -> type:
    """torch gives `new_group` no way to name an address."""

    class GlooOnAddress(dist.ProcessGroupGloo):
        def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta, **_: Any) -> None:
            super().__init__(store, rank, size, gloo_options(address, timeout))

    return GlooOnAddress
