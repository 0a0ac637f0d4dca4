"""DiLoCo with `min_replicas` or `asynchronous`: to Lightning, each replica is a job of its own.

Process groups, the control plane and the watch span one replica. Only the keeper talks to the others.
Without `terms`, every method here leaves the work to DiLoCo in lockstep.
"""

import atexit
import os
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch.optim import Optimizer
from typing_extensions import override

from lightning_dp.checkpoint.format import PRIVATE_KEY
from lightning_dp.comm.control import Intent, Notice
from lightning_dp.comm.groups import Groups
from lightning_dp.replicas.elastic.keeper import Keeper
from lightning_dp.replicas.elastic.ledger import REQUEUED, SIGNALLED, Terms, slot_of
from lightning_dp.replicas.elastic.roll import Roll
from lightning_dp.replicas.elastic.rounds import ElasticRounds
from lightning_dp.replicas.elastic.store import StoreUnreachableError
from lightning_dp.strategies import likeness
from lightning_dp.strategies._lightning import (
    BatchSizeFinder,
    LearningRateFinder,
    MultiProcessingLauncher,
    Path,
    TorchElasticEnvironment,
    Trainer,
    TrainerFn,
)
from lightning_dp.strategies.diloco.elastic import office
from lightning_dp.strategies.diloco.elastic.confined import ConfinedStrategy
from lightning_dp.strategies.diloco.elastic.run import ElasticRun
from lightning_dp.strategies.diloco.elastic.venue import INCARNATION, venue_of
from lightning_dp.strategies.diloco.replica import ReplicaStrategy
from lightning_dp.strategies.diloco.steady import KEY
from lightning_dp.strategies.launchers import ScriptLauncher
from lightning_dp.strategies.patches import override_on
from lightning_dp.strategies.resuming import capture_rank
from lightning_dp.strategies.signals import hold_requeue_signal, note_signals


class ElasticStrategy(ConfinedStrategy):
    _keeper: Keeper | None = None
    _elastic_run: ElasticRun | None = None

    @property
    @override
    def fragment_parameters(self) -> list[list[str]]:
        return (
            super().fragment_parameters
            if self._elastic_run is None
            else [self._elastic_run.rounds.model.stepped]
        )

    # Set-up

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
        venue.open_group(self._get_process_group_backend(), self._timeout, device_id=device)
        ReplicaStrategy.setup_distributed(self)
        assert self._control is not None and self._transport is not None
        self._transport.traffic = self.inner_traffic
        if trainer.state.fn == TrainerFn.FITTING:
            undo.callback(self._close_keeper)
            keeper = self._start_keeper()  # from now on the others know that this replica is coming
            self._control.meet(Intent.SET_UP)
            if self._control.share(keeper and keeper.finds_a_run_under_way()):
                venue.is_writer = False
            prepare = partial(self._prepare_loader, trainer._data_connector._prepare_dataloader)
            override_on(trainer._data_connector, "_prepare_dataloader", prepare, undo)
        office.tell_lightning(trainer)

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
            terms = replace(self._terms, address=venue.address)
            if INCARNATION in os.environ:  # a restart is to be expected
                terms = replace(terms, incarnation=os.environ[INCARNATION])
                terms = replace(terms, patience=min(2 * terms.patience, terms.timeout))
            line = venue.line(terms.heartbeat_timeout)
            roll = Roll(line, self.world_size // self.replica_size, terms.heartbeat_timeout)
            self._keeper = Keeper(roll, venue.slot, venue.fits, self.settings, terms, self.traffic)
            self._keeper.signal = lambda: _outcome_of(control.notices | control.agreed_notices)
        return self._keeper

    def _close_keeper(self) -> None:
        keeper, self._keeper = self._keeper, None
        if keeper is not None:
            keeper.close()

    def _dismiss_lost_children(self) -> None:
        """One that is frozen would outlive the job."""
        if self._keeper is not None and isinstance(self._launcher, ScriptLauncher):
            present = {
                slot_of(token) for token in (*self._keeper.record.members, *self._keeper.roll.living())
            }
            for rank, child in enumerate(self._launcher.unobserved, self.global_rank + 1):
                if rank // self.replica_size not in present:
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

    @override
    def _keep_in_step(self, trainer: Trainer) -> None:
        if self._terms is None:
            return super()._keep_in_step(trainer)
        ReplicaStrategy._keep_in_step(self, trainer)
        if trainer.state.fn == TrainerFn.FITTING:
            self._saved_ranks = [{**saved, "validation_is_due": False} for saved in self._saved_ranks]

    @override
    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        if self._terms is not None and trainer.state.fn == TrainerFn.FITTING:
            self._run = self._elastic_run = ElasticRun(trainer, self, self._undo)
            is_exact = len(self._saved_ranks) == self.world_size and self._saved_ranks[0]["loaders"]
            self._elastic_run.skipping.rereads = bool(self._saved_ranks) and not is_exact

    @override
    def _defer_signals(self, trainer: Trainer) -> None:
        if self._terms is None:
            return super()._defer_signals(trainer)
        assert self._control is not None
        note_signals(trainer, self._control, self._undo)

    def _new_elastic_rounds(self, run: ElasticRun) -> ElasticRounds:
        assert self._terms is not None and self._control is not None
        weights = self._replica_weights(self._control)
        return ElasticRounds(weights, self.settings, self._terms, self.traffic, run)

    @override
    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self._terms is None:
            return super().optimizer_step(optimizer, closure, *args, **kwargs)
        return ReplicaStrategy.optimizer_step(self, optimizer, closure, *args, **kwargs)

    # Checkpoints. The writer's replica takes them alone, while its module holds the global model.

    @property
    @override
    def _is_first_replica(self) -> bool:
        return self._terms is not None or super()._is_first_replica

    def _whole_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        control = self._meeting(Intent.SAVE_CHECKPOINT)
        return self._store.gather(self._local_optimizer_state(optimizer), control)

    @override
    def _local_extras(self) -> dict[str, Any]:
        run = self._elastic_run
        if self._terms is None:
            return super()._local_extras()
        extras = ReplicaStrategy._local_extras(self)
        if run is None or not run.rounds.is_started or self._venue.position:
            return extras
        if (
            self.world_size > self.replica_size
        ):  # where the loop is; the other slots' own state is not at hand
            extras = extras | {"ranks": [capture_rank(self._module.trainer, {})]}
        return extras | {KEY: {"ranks": {0: {"clock": run.rounds.clock}}, **run.rounds.outer_state()}}

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any = None
    ) -> None:
        if (
            self._elastic_run.writes
            if self._elastic_run
            else self._known_venue is None or self._venue.is_writer
        ):
            with self._within_replica():
                super().save_checkpoint(checkpoint, filepath, storage_options)
        if self._known_venue is not None and self._terms is not None and self._supervisor is None:
            self._await_writer(self._terms)

    def _await_writer(self, terms: Terms) -> None:
        """After a run, a script may go on to read the file on every rank. The writer may be dead by now."""
        venue = self._venue
        venue.saves += 1
        key, deadline = f"lightning_dp/saved/{venue.run}/{venue.saves}", time.monotonic() + terms.patience
        line = venue.line(terms.heartbeat_timeout)
        with ExitStack() as undo:
            undo.callback(line.close)
            undo.enter_context(suppress(StoreUnreachableError))
            if venue.is_writer:
                line.call(lambda store: store.set(key, "1"))
            while not line.call(lambda store: store.check([key])):
                if time.monotonic() > deadline:
                    warnings.warn(
                        "The replica that writes checkpoints has yet to save this one.", stacklevel=1
                    )
                    break
                time.sleep(0.02)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self._elastic_run is None:
            return super().load_optimizer_state_dict(checkpoint)
        private = dict(checkpoint.get(PRIVATE_KEY, {}))
        saved = private.pop(KEY, {})
        self._elastic_run.forget()
        self._elastic_run.rounds.resume(saved if checkpoint["optimizer_states"] else {})
        ReplicaStrategy.load_optimizer_state_dict(self, {**checkpoint, PRIVATE_KEY: private})

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **dict.fromkeys(("_known_venue", "_keeper", "_elastic_run"))}


def _outcome_of(notices: int) -> str:
    return REQUEUED if notices & Notice.REQUEUE else SIGNALLED if notices & Notice.TERMINATE else ""
