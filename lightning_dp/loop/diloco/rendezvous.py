"""Replace what Lightning takes from a global process group, which elastic replicas do not have.

`Rendezvous` finds the shared store and makes the replica's own process group. One replica, the *writer*,
writes checkpoints and logs, and leaves its `ModelCheckpoint` state in the store as *notes*, so that another
can take over. The remaining code orders `prepare_data`, and warns if two replicas read the same data.
"""

import errno
import os
import secrets
import socket
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities.core.rank_zero import rank_zero_only as utilities_rank_zero_only
from torch import Tensor
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_leaves

from lightning_dp._compat.lightning import (
    ClusterEnvironment,
    CSVLogger,
    ModelCheckpoint,
    SLURMEnvironment,
    Trainer,
    is_overridden,
    rank_zero_only,
)
from lightning_dp._compat.patches import patch
from lightning_dp.comm.errors import PeersLostError
from lightning_dp.comm.groups import init_in_store, store_outlives_ranks
from lightning_dp.comm.messages import map_leaves
from lightning_dp.diloco.elastic.coordinator import Coordinator
from lightning_dp.diloco.elastic.membership import heartbeat_keys, launched_job, named_job, slot_of
from lightning_dp.diloco.elastic.merge import gloo_options
from lightning_dp.diloco.elastic.store import FolderStore, StoreClient, folder_for
from lightning_dp.diloco.elastic.store_process import hold_store
from lightning_dp.engine.zero3.weights import checksum
from lightning_dp.loop.launchers import launching_process

INCARNATION = "LIGHTNING_DP_INCARNATION"
_STORE, _ADDRESS, _JOB = "LIGHTNING_DP_STORE", "LIGHTNING_DP_ADDRESS", "LIGHTNING_DP_JOB"
_LOOPBACK = "127.0.0.1"
_CONNECT_TIMEOUT = timedelta(seconds=10)
_SECONDS_OF_SILENCE = 60.0
_POLL_SECONDS = 0.02
_CHECKPOINT_CALLBACK_FIELDS = (
    "dirpath",
    "best_model_score",
    "best_model_path",
    "current_score",
    "best_k_models",
    "kth_best_model_path",
    "kth_value",
    "last_model_path",
)
_rendezvous_by_process: dict[tuple[Any, ...], "Rendezvous"] = {}


class Rendezvous:
    """A process's access to the job's store, and its replica's group. Like groups, it outlives Trainers."""

    def __init__(self, environment: ClusterEnvironment, num_nodes: int, replica_size: int) -> None:
        self.replica_size = replica_size
        self.slot, self.position = divmod(environment.global_rank(), replica_size)
        self.fits = 0
        """How many runs this process has seen to their end."""
        self.run, self.saves = "", 0
        """A name for the last run, and how many checkpoints were saved after it."""
        self.is_writer = self.slot == 0
        self.address = os.environ.get(_ADDRESS)
        """The address to listen on. With None, Gloo chooses."""
        self.job = _job_id(environment, num_nodes)
        self._group: dist.ProcessGroup | None = None
        self._store_handle: dist.Store | None = None
        self._path: str | None = None
        self._folder: Path | None = None
        self._host = ("", 0)
        if place := os.environ.get(_STORE):
            self._use_given_store(place)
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
            return self._store_handle.clone()  # type: ignore[union-attr]
        # A plain socket is tried first, since torch's failures are noisy.
        socket.create_connection(self._host, _CONNECT_TIMEOUT.total_seconds()).close()
        return dist.TCPStore(*self._host, timeout=_CONNECT_TIMEOUT)

    def store_client(self, seconds: float) -> StoreClient:
        return StoreClient(self.connect, seconds)

    @contextmanager
    def within_replica(self) -> Iterator[None]:
        """Make the replica's group the default one, so that no collective waits for another replica."""
        usual = dist.group.WORLD
        distributed_c10d._update_default_pg(self._group)
        try:
            with ExitStack() as undo:
                if self.address is not None:
                    patch(distributed_c10d, "ProcessGroupGloo", _gloo_on(self.address), undo)
                yield
        finally:
            distributed_c10d._update_default_pg(usual)

    def open_group(self, backend: str, timeout: timedelta | None, **kwargs: Any) -> None:
        """Create the replica's process group, once. Call it inside `within_replica`."""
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
        """Connect with the long timeout, since hosts may start in any order."""
        store = dist.TCPStore(*self._host, timeout=timeout) if self._host[0] else self.connect()
        if self._folder is not None:
            store = dist.FileStore(str(self._folder / f"replica-{self.slot}"), -1)
        store.set_timeout(timeout)
        return store

    def _use_given_store(self, place: str) -> None:
        self.address = self.address or _LOOPBACK
        host, _, port = place.rpartition(":")
        if place.startswith("file://"):
            self._path = place.removeprefix("file://")
            self._store_handle = self.connect()  # the last to close the file removes it
        elif host and port.isdecimal():
            self._host = (host.removeprefix("tcp://").strip("[]"), int(port))
        else:
            raise ValueError(f"`{_STORE}={place}` is not valid. Give host:port or file:///path.")

    def _use_main_host(self, environment: ClusterEnvironment) -> None:
        if dist.is_initialized():
            self._store_handle = distributed_c10d._get_default_store()
            return
        self._host = (environment.main_address, environment.main_port)
        if environment.global_rank() == 0 and not store_outlives_ranks():
            family, *_, address = socket.getaddrinfo(self.address or self._host[0], self._host[1])[0]
            slots = environment.world_size() // self.replica_size
            try:
                with socket.create_server(address[:2], family=family, backlog=socket.SOMAXCONN) as listener:
                    hold_store(listener, heartbeat_keys(slots), _SECONDS_OF_SILENCE)
            except OSError as error:
                # In use means that the store outlived this rank's restart.
                if error.errno != errno.EADDRINUSE:
                    raise


def rendezvous_of(environment: ClusterEnvironment, num_nodes: int, replica_size: int) -> Rendezvous:
    restarted_together = os.environ.get("LIGHTNING_DP_REPLICA_SIZE", str(replica_size))
    if restarted_together != str(replica_size):
        raise ValueError(
            f"`lightning-dp launch` restarts {restarted_together} ranks together, but the strategy has "
            f"`replica_size={replica_size}`. Give `--replica-size` the same number."
        )
    place = (environment.global_rank(), environment.world_size(), replica_size)
    key = (os.getpid(), *place, os.environ.get(_STORE))
    if key not in _rendezvous_by_process:
        _rendezvous_by_process[key] = Rendezvous(environment, num_nodes, replica_size)
    return _rendezvous_by_process[key]


def _job_id(environment: ClusterEnvironment, num_nodes: int) -> str:
    """Return what tells this job from another at the same store. Ranks started by hand may have nothing."""
    if name := os.environ.get(_JOB):
        return named_job(name)
    if isinstance(environment, SLURMEnvironment):
        return f"SLURM job {os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID', 0)}"
    if num_nodes == 1 and INCARNATION not in os.environ and (parent := launching_process()):
        return launched_job(parent)
    return ""


def _folder_name(environment: ClusterEnvironment) -> str:
    """Name the folder by the port, which a restarted rank knows too, unless the script made its own group."""
    if not dist.is_initialized():
        return str(environment.main_port)
    name = secrets.token_hex(8)
    return distributed_c10d._get_default_store().compare_set("lightning_dp/job", "", name).decode()


@lru_cache
def _gloo_on(address: str) -> type:
    """Return a Gloo group class that listens on `address`, for which `new_group` has no argument."""

    class GlooOnAddress(dist.ProcessGroupGloo):
        """A Gloo group whose constructor takes the arguments that `new_group` passes."""

        def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta, **_: Any) -> None:
            super().__init__(store, rank, size, gloo_options(address, timeout))

    return GlooOnAddress


def update_rank_zero_only(trainer: Trainer) -> None:
    """Make `rank_zero_only`, and so the loggers, follow `is_global_zero`."""
    rank = 0 if trainer.is_global_zero else trainer.global_rank or trainer.world_size
    rank_zero_only.rank = utilities_rank_zero_only.rank = rank  # type: ignore[attr-defined]


def note_saved_config(trainer: Trainer) -> None:
    """Mark `LightningCLI`'s config as saved, or a later writer would fail on the existing file."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if hasattr(callback, "save_config") and hasattr(callback, "already_saved"):
            callback.already_saved = True


def keep_earlier_logs(trainer: Trainer) -> None:
    """Rename the previous writer's metrics file, which a `CSVLogger` deletes when it starts to write."""
    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger) and logger._experiment is None and trainer.is_global_zero:
            earlier = f"{logger.log_dir}/metrics.csv"
            if logger._fs.exists(earlier):
                logger._fs.mv(earlier, f"{logger.log_dir}/metrics_before_step_{trainer.global_step}.csv")


def save_again(trainer: Trainer) -> None:
    """Repeat this step's saves, which the lost writer may not have finished."""
    for saver in savers(trainer):
        if saver._last_global_step_saved == trainer.global_step:
            candidates = saver._monitor_candidates(trainer)
            saver._save_topk_checkpoint(trainer, candidates)
            saver._save_last_checkpoint(trainer, candidates)


def saves_so_far(trainer: Trainer) -> list[Any]:
    """Return a value that changes whenever the notes do, without reading a device tensor."""
    return [(c._last_global_step_saved, c.best_model_path, c.last_model_path) for c in savers(trainer)]


def write_notes(trainer: Trainer) -> list[Any]:
    def plain(_: Any, leaf: Any) -> Any:
        return float(leaf) if isinstance(leaf, Tensor) else leaf

    states = [
        {name: getattr(saver, name) for name in _CHECKPOINT_CALLBACK_FIELDS} for saver in savers(trainer)
    ]
    return map_leaves(plain, states)


def adopt_notes(trainer: Trainer, notes: list[Any] | None) -> None:
    """Give each `ModelCheckpoint` the writer's state, since only the writer knows which files exist."""

    def scored(_: Any, leaf: Any) -> Any:
        return torch.tensor(leaf, device=trainer.strategy.root_device) if isinstance(leaf, float) else leaf

    for saver, state in zip(savers(trainer), notes or [], strict=False):
        for name in _CHECKPOINT_CALLBACK_FIELDS:
            setattr(saver, name, map_leaves(scored, state[name]))


def savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]


def preparers(trainer: Trainer) -> list[Any]:
    holders = (trainer.datamodule, trainer.lightning_module)  # type: ignore[attr-defined]
    return [holder for holder in holders if is_overridden("prepare_data", holder)]


def await_preparation(trainer: Trainer, coordinator: Coordinator, replica_size: int) -> None:
    """Wait for `prepare_data` in other replicas, since Lightning's barrier spans only this one."""
    for holder in preparers(trainer):
        first, count = 0, trainer.world_size
        if holder.prepare_data_per_node:
            first, count = trainer.global_rank - trainer.local_rank, trainer.num_devices
        slots = range(first // replica_size, (first + count - 1) // replica_size + 1)
        if slot_of(coordinator.token) != slots[0] and not _another_prepares(coordinator, slots):
            holder.prepare_data()


def _another_prepares(coordinator: Coordinator, slots: range) -> bool:
    """Wait until one of `slots` has the data. Return False if all slots before this one stay absent."""
    membership, own, last_seen = coordinator.membership, coordinator.heartbeat, time.monotonic()
    deadline = last_seen + coordinator.elastic.timeout
    while coordinator.exit is None:
        heartbeats = [each for each in membership.heartbeats.values() if slot_of(each.token) in slots]
        if any(b.token in membership.pulsing and (b.fit, b.has_data) > (own.fit, False) for b in heartbeats):
            break
        if any(slot_of(b.token) < slot_of(own.token) and membership.is_alive(b.token) for b in heartbeats):
            last_seen = time.monotonic()
        elif time.monotonic() - last_seen > coordinator.elastic.patience:
            return False
        if time.monotonic() > deadline:
            raise PeersLostError(
                f"Replica {slot_of(own.token)} has waited {coordinator.elastic.timeout:.0f} s for "
                "another to finish "
                "`prepare_data`. If that takes longer, raise `timeout`."
            )
        time.sleep(_POLL_SECONDS)
    return True


class DuplicateDataCheck:
    """Warns once if another replica has begun with the same batch, and so seems to read the same data."""

    def __init__(self) -> None:
        self._has_hashed = self._has_warned = False

    def note(self, coordinator: Coordinator, batch: Any) -> None:
        if not self._has_hashed:
            self._has_hashed = True
            parts = tree_leaves(getattr(batch, "data", batch) if hasattr(batch, "keys") else batch)
            sums = tuple(checksum(part.detach()) for part in parts if _is_dense(part))
            coordinator.heartbeat.first_batch = hash(sums) if sums else None

    def compare(self, coordinator: Coordinator) -> None:
        own = coordinator.heartbeat
        if self._has_warned or own.first_batch is None:
            return
        matching = (
            t for t, other in coordinator.membership.living().items() if other.first_batch == own.first_batch
        )
        twins = sorted(slot_of(token) for token in matching if token in coordinator.record.members)
        if len(twins) > 1 and slot_of(own.token) in twins:
            self._has_warned = True
            warnings.warn(
                f"Replicas {twins} have begun with the same batch, so they seem to train on the same data. "
                "With `min_replicas` or `asynchronous=True`, `torch.distributed.get_rank()` and "
                "`get_world_size()` count within one replica. Shard the data by `trainer.global_rank` and "
                "`trainer.world_size`.",
                stacklevel=1,
            )


def _is_dense(part: Any) -> bool:
    return type(part) is Tensor and part.layout == torch.strided and not (part.is_nested or part.is_quantized)
