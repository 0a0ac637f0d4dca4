"""A process becomes a replica: its own process group, its keeper, and the checks of the job."""

import atexit
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from typing_extensions import override

from lightning_dp.comm.control import Intent, Notice
from lightning_dp.comm.groups import Groups, device_timeout
from lightning_dp.replicas.elastic.keeper import Keeper
from lightning_dp.replicas.elastic.ledger import REQUEUED, SIGNALLED, Terms, slot_of
from lightning_dp.replicas.elastic.roll import Roll
from lightning_dp.strategies import likeness
from lightning_dp.strategies._lightning import (
    BatchSizeFinder,
    LearningRateFinder,
    MultiProcessingLauncher,
    TorchElasticEnvironment,
    Trainer,
    TrainerFn,
)
from lightning_dp.strategies.diloco.elastic import data, office
from lightning_dp.strategies.diloco.elastic.confined import ConfinedStrategy
from lightning_dp.strategies.diloco.elastic.venue import INCARNATION, venue_of
from lightning_dp.strategies.diloco.replica import ReplicaStrategy
from lightning_dp.strategies.launchers import ScriptLauncher, reap
from lightning_dp.strategies.patches import override_on
from lightning_dp.strategies.signals import hold_requeue_signal


class MemberStrategy(ConfinedStrategy):
    _keeper: Keeper | None = None

    @override
    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        if isinstance(self._launcher, ScriptLauncher):
            self._launcher.spares_survivors = self._terms is not None

    @override
    def setup_distributed(self) -> None:
        if self._terms is None:
            return super().setup_distributed()
        assert self.cluster_environment is not None and self._supervisor is not None
        trainer, undo = self._module.trainer, self._supervisor.undo
        self.set_world_ranks()
        self._check_job(trainer, self._terms)
        venue = self._known_venue = venue_of(self.cluster_environment, self.num_nodes, self.replica_size)
        undo.enter_context(venue.within_replica())
        device = None if self.root_device.type == "cpu" else self.root_device
        backend = self._get_process_group_backend()
        venue.open_group(backend, device_timeout(self._timeout, backend), device_id=device)
        ReplicaStrategy.setup_distributed(self)
        assert self._control is not None and self._transport is not None
        self._transport.traffic = self.inner_traffic
        connector = trainer._data_connector
        undo.callback(self._close_keeper)
        override_on(connector, "prepare_data", partial(self._prepare_data, connector.prepare_data), undo)
        if trainer.state.fn == TrainerFn.FITTING:
            keeper = self._start_keeper()  # from now on the others know that this replica is coming
            self._control.meet(Intent.SET_UP)
            if self._control.share(keeper and keeper.finds_a_run_under_way()):
                venue.is_writer = False
            prepare = partial(self._prepare_loader, connector._prepare_dataloader)
            override_on(connector, "_prepare_dataloader", prepare, undo)
        office.tell_lightning(trainer)

    def _prepare_data(self, prepare: Callable[[], None]) -> None:
        """An evaluation after a `fit` does not wait: to a latecomer, its beat would look like a next run."""
        trainer, keeper = self._module.trainer, self._keeper
        if keeper is None and not self._venue.fits and data.preparers(trainer):
            keeper = self._start_keeper()
        if keeper is not None:
            data.await_preparation(trainer, keeper, self.replica_size)
        prepare()
        if keeper is not None:
            keeper.beat.has_data = True

    def _check_job(self, trainer: Trainer, terms: Terms) -> None:
        self._require_whole_replicas()
        if any(isinstance(c, LearningRateFinder | BatchSizeFinder) for c in trainer.callbacks):  # type: ignore[attr-defined]
            raise ValueError(
                "The tuner cannot be combined with `min_replicas` or `asynchronous=True`, since each replica "
                "would find a value of its own. Tune without them."
            )
        if terms.min_replicas > (slots := self.world_size // self.replica_size):
            raise ValueError(
                f"`min_replicas={terms.min_replicas}` is more than the {slots} replicas of this run. "
                "Lower it, or raise `Trainer(devices=..., num_nodes=...)`."
            )
        ends_all = isinstance(self.launcher, MultiProcessingLauncher) or TorchElasticEnvironment.detect()
        if ends_all and terms.min_replicas < slots and not terms.asynchronous and self.global_rank == 0:
            warnings.warn(
                "This launcher ends all ranks when one dies, so `min_replicas` only covers replicas that are "
                "slow or frozen. `lightning-dp launch` lets the others go on, and restarts the dead one.",
                stacklevel=1,
            )

    def _start_keeper(self) -> Keeper | None:
        assert self._terms is not None and self._control is not None
        venue, control = self._venue, self._control
        if venue.position == 0:
            terms = replace(self._terms, address=venue.address, job=venue.job)
            if INCARNATION in os.environ:  # a restart is to be expected
                terms = replace(terms, incarnation=os.environ[INCARNATION])
                terms = replace(terms, patience=min(2 * terms.patience, terms.timeout))
            line = venue.line(terms.heartbeat_timeout)
            roll = Roll(line, self.world_size // self.replica_size, terms.heartbeat_timeout)
            self._keeper = Keeper(roll, venue.slot, venue.fits, self._round_settings, terms, self.traffic)
            self._keeper.signal = lambda: _outcome_of(control.notices | control.agreed_notices)
        return self._keeper

    def _close_keeper(self) -> None:
        keeper, self._keeper = self._keeper, None
        if keeper is not None:
            keeper.close()

    def _dismiss_lost_children(self) -> None:
        """One that is frozen or stuck would outlive the job."""
        if self._keeper is not None and isinstance(self._launcher, ScriptLauncher):
            record = self._keeper.record
            living = {slot_of(token) for token in (*record.members, *self._keeper.roll.living())}
            late = set(map(slot_of, record.absent))
            children = enumerate(self._launcher.unobserved, self.global_rank + 1)
            slots = {child: rank // self.replica_size for rank, child in children}
            atexit.register(reap, [child for child, slot in slots.items() if slot in late])
            for child in (child for child, slot in slots.items() if slot not in living):
                atexit.register(child.kill)

    def _describe(self, trainer: Trainer) -> list[str]:
        """What must be alike in all replicas."""
        assert self._terms is not None
        own = {"min_replicas": self._terms.min_replicas, "asynchronous": self._terms.asynchronous}
        settings = self._common_settings(trainer) | own | {"replica_size": self.replica_size}
        return likeness.describe_values(settings)

    @override
    def _open_groups(self) -> Groups:
        return super()._open_groups() if self._terms is None else ReplicaStrategy._open_groups(self)

    @override
    def _watch_peers(self, trainer: Trainer) -> None:
        control, traffic = self._control, self.inner_traffic
        if self._terms is None:
            super()._watch_peers(trainer)
        elif self._supervisor is not None and control is not None:
            hold_requeue_signal(trainer, control, self._supervisor.undo)
            self._supervisor.watch(
                control, lambda: (control.meetings, traffic.collectives), self._venue.address
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **dict.fromkeys(("_known_venue", "_keeper"))}


def _outcome_of(notices: int) -> str:
    return REQUEUED if notices & Notice.REQUEUE else SIGNALLED if notices & Notice.TERMINATE else ""
