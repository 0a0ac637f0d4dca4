"""The two ways in which DiLoCo's replicas work together. `DiLoCoStrategy` holds one, and forwards to it.

These classes are parts of that strategy, and so use its private attributes.
"""

import atexit
import os
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import astuple, replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DistributedSampler
from typing_extensions import override

from lightning_dp._compat.lightning import (
    BatchSizeFinder,
    LearningRateFinder,
    MultiProcessingLauncher,
    TorchElasticEnvironment,
    Trainer,
    TrainerFn,
)
from lightning_dp.checkpoint.format import PRIVATE_KEY
from lightning_dp.checkpoint.names import plain_name
from lightning_dp.comm.control import ControlPlane, Notice, Op
from lightning_dp.comm.groups import Groups, device_timeout, open_groups
from lightning_dp.comm.messages import leaves
from lightning_dp.comm.transport import Traffic
from lightning_dp.diloco.elastic.coordinator import Coordinator
from lightning_dp.diloco.elastic.membership import REQUEUED, SIGNALLED, ElasticSettings, Membership, slot_of
from lightning_dp.diloco.elastic.rounds import ElasticRounds
from lightning_dp.diloco.elastic.store import StoreUnreachableError
from lightning_dp.diloco.groups import ReplicaGroups, ReplicaLink, open_replica_groups
from lightning_dp.diloco.outer import RoundSettings
from lightning_dp.diloco.rounds import Rounds, resume_rounds, rounds_state
from lightning_dp.diloco.weights import ReplicaWeights
from lightning_dp.engine.optimizer import ManagedOptimizer
from lightning_dp.loop import hooks
from lightning_dp.loop.diloco import inner_state
from lightning_dp.loop.diloco.elastic import ElasticFit
from lightning_dp.loop.diloco.fit import (
    DiLoCoFit,
    FixedFit,
    LoopPlane,
    ReplicaDecisions,
    keep_replicas_in_step,
)
from lightning_dp.loop.diloco.rendezvous import (
    INCARNATION,
    Rendezvous,
    await_preparation,
    note_saved_config,
    preparers,
    rendezvous_of,
    update_rank_zero_only,
)
from lightning_dp.loop.launchers import ScriptLauncher, reap
from lightning_dp.loop.lockstep import keep_in_step
from lightning_dp.loop.precision import unwrap
from lightning_dp.loop.resume import capture_rank
from lightning_dp.loop.stopping import defer_signals, note_signals
from lightning_dp.strategies.arguments import describe_values
from lightning_dp.strategies.ddp import EngineState
from lightning_dp.strategies.zero import ZeROStrategy

KEY = "diloco"
"""Under a checkpoint's private key: the state of the rounds."""


class Replicas(ABC):
    """What `DiLoCoStrategy` asks of its replicas, with the parts that fixed and elastic ones share."""

    fit: DiLoCoFit[Any, Any] | None = None
    """The current fit or the last one, whose round a later checkpoint must still be able to resume."""
    survives_rank_death = False
    """Whether the other ranks of a host go on when one has died."""

    def __init__(self, strategy: ZeROStrategy, size: int, settings: RoundSettings) -> None:
        self._strategy, self.size, self.settings = strategy, size, settings
        self.inner_traffic = Traffic()

    @property
    def control(self) -> ControlPlane:
        return self._strategy._plane

    @abstractmethod
    def set_up_distributed(self, set_up_replica: Callable[[], None]) -> None:
        """Connect the replicas. `set_up_replica` opens the control plane and the transport within one."""

    @abstractmethod
    def open_groups(self) -> Groups:
        """Open the process groups within this replica."""

    @abstractmethod
    def keep_in_step(self, trainer: Trainer) -> None:
        """Set up the participants in Lightning's loops."""

    @abstractmethod
    def fragment_parameters(self) -> list[list[str]]: ...

    @abstractmethod
    def is_saved_as_the_model(self) -> bool:
        """Whether this replica fills a checkpoint's `state_dict` and `optimizer_states`."""

    @abstractmethod
    def checkpoint_extras(self, engine_state: EngineState) -> dict[str, Any]:
        """Return what else a resume needs. `engine_state` is this replica's own."""

    @abstractmethod
    def resume(self, checkpoint: Mapping[str, Any], load: Callable[[Mapping[str, Any]], None]) -> None:
        """Restore the rounds, and pass what is left of the checkpoint to `load`."""

    # The defaults below are right for replicas that form one job.

    def start_fit(self, trainer: Trainer) -> None:  # noqa: B027
        """It is called at the end of `setup`."""

    def defer_signals(self, trainer: Trainer) -> None:
        defer_signals(trainer, self.control, self._strategy._undo)

    def progress(self, trainer: Trainer) -> Callable[[], Sequence[int]] | None:
        """Between rounds, only the count of batches tells whether ranks have failed at the same place."""
        batches = trainer.fit_loop.epoch_loop.batch_progress
        return lambda: astuple(batches.total)

    def is_global_zero(self) -> bool:
        return self._strategy.global_rank == 0

    def sampler_kwargs(self) -> dict[str, int] | None:
        """Return how the data is divided, if not among all ranks."""
        return None

    def collective_scope(self) -> AbstractContextManager[None]:
        """Return the context in which Lightning's collectives run."""
        return nullcontext()

    def ranks_in_collectives(self) -> int:
        return self._strategy.world_size

    def save(self, save: Callable[[], None]) -> None:
        save()

    def note_batch(self, batch: Any) -> None:  # noqa: B027
        """It is called before each `training_step`."""

    def is_idle(self) -> bool:
        """Whether no rank of this replica has a batch, while other replicas do."""
        return False

    def clean_optimizers(self) -> None:
        """After a divergence, zero the moments that are not finite, or the next step would diverge too."""
        for optimizer in self._strategy.optimizers:
            with ManagedOptimizer.opened(unwrap(optimizer)):
                for _, value in leaves(list(optimizer.state.values())):
                    if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
                        value.nan_to_num_(0.0, 0.0, 0.0)

    def _require_whole_replicas(self) -> None:
        if self._strategy.world_size % self.size:
            raise ValueError(
                f"`replica_size={self.size}` does not divide the {self._strategy.world_size} ranks. "
                "Change it, or `Trainer(devices=..., num_nodes=...)`."
            )

    def _replica_weights(self, control: ControlPlane) -> ReplicaWeights:
        return ReplicaWeights(
            self._strategy._module,
            control,
            self._strategy.root_device,
            optimizers=lambda: list(map(unwrap, self._strategy.optimizers)),
            buckets=lambda: [] if self._strategy._engine is None else self._strategy._engine.store.buckets,
            copies=self._averaged_models,
            plain_name=plain_name,
            with_buffers=self._strategy._config.sync_buffers,
        )

    def _averaged_models(self) -> dict[str, nn.Module]:
        """Return the copies that `WeightAveraging` and SWA keep. The rounds average them over replicas."""
        callbacks = enumerate(self._strategy._module.trainer.callbacks)  # type: ignore[attr-defined]
        models = {f"<callback {n}>": getattr(callback, "_average_model", None) for n, callback in callbacks}
        return {name: model for name, model in models.items() if isinstance(model, nn.Module)}

    def _forget_due_validation(self) -> None:
        """DiLoCo's validation does not advance the training generators, so a resume must not either."""
        saved = self._strategy._checkpointer.saved_ranks
        self._strategy._checkpointer.saved_ranks = [{**rank, "validation_is_due": False} for rank in saved]

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the attributes that have a default on the class. They belong to one run."""
        return {name: value for name, value in vars(self).items() if not hasattr(type(self), name)}


class FixedReplicas(Replicas):
    """All replicas take part in every round. The strategy's control plane spans all of them."""

    fit: FixedFit | None = None
    _groups: ReplicaGroups | None = None
    _link: ReplicaLink | None = None

    @override
    def set_up_distributed(self, set_up_replica: Callable[[], None]) -> None:
        strategy, world = self._strategy, self._strategy._control
        strategy._control = earlier_replica = world.replica if isinstance(world, LoopPlane) else None
        set_up_replica()
        assert self._groups is not None
        if not isinstance(world, LoopPlane) or self.control is not earlier_replica:
            world = LoopPlane(self._groups.world, self.control)
            group = self._groups.counterparts
            self._link = ReplicaLink(world, group, strategy._transport_name, strategy.traffic)
        strategy._control = world
        world.begin_run()

    @override
    def open_groups(self) -> Groups:
        self._require_whole_replicas()
        self._groups = open_replica_groups(dist.group.WORLD, self.size, self._strategy._timeout)
        return self._groups.inside

    @override
    def keep_in_step(self, trainer: Trainer) -> None:
        assert self._groups is not None
        strategy = self._strategy
        keep_replicas_in_step(trainer, self._world, strategy._exact_evaluation, strategy._undo)
        if strategy.stage == 3:  # weights that were sharded as they were built are equal only in a replica
            self._new_rounds().copy_first_replica()
        if trainer.state.fn == TrainerFn.FITTING:
            self.fit = FixedFit(trainer, self._world, self._new_rounds, strategy._undo)
            ReplicaDecisions(trainer, self._world, self._groups.notifier, strategy._undo)
            self._forget_due_validation()

    @override
    def is_idle(self) -> bool:
        return self._world.replica_is_idle

    @override
    def fragment_parameters(self) -> list[list[str]]:
        fragments = [] if self.fit is None else self.fit.rounds.fragments
        return [[name for part in fragment.parts for name in part.owners] for fragment in fragments]

    @override
    def is_saved_as_the_model(self) -> bool:
        return self._strategy.global_rank < self.size

    @override
    def checkpoint_extras(self, engine_state: EngineState) -> dict[str, Any]:
        engine, fit, is_first = engine_state.local_extras(), self.fit, self.is_saved_as_the_model()
        extras = dict(engine) if is_first else {}
        if fit is not None and fit.view is not None and fit.rounds.is_started:
            packed = [engine_state.local_optimizer_state(unwrap(each)) for each in self._strategy.optimizers]
            inner = inner_state.capture(engine_state.module.trainer, packed, is_first)
            inner["engine"] = {key: value for key, value in engine.items() if key != "masters"}
            extras[KEY] = rounds_state(fit.rounds, fit.view) | {"inner": {self._world.replica_number: inner}}
        return extras

    @override
    def resume(self, checkpoint: Mapping[str, Any], load: Callable[[Mapping[str, Any]], None]) -> None:
        assert self.fit is not None and isinstance(checkpoint, dict)
        self.fit.forget()
        private = checkpoint.get(PRIVATE_KEY, {})
        saved = private.get(KEY, {}) if checkpoint["optimizer_states"] else {}  # a hook may start afresh
        own = None if self.is_saved_as_the_model() else saved.get("inner", {}).get(self._world.replica_number)
        if own and len(own["groups"]) == len(checkpoint["optimizer_states"]):
            inner_state.substitute(self._strategy._module.trainer, checkpoint, saved["inner"][0], own)
            private = {**private, **own["engine"]}
        load({**checkpoint, PRIVATE_KEY: {key: value for key, value in private.items() if key != KEY}})
        is_inexact = saved and not resume_rounds(self.fit.rounds, saved) and saved.get("replaced")
        if is_inexact and self.is_global_zero():
            warnings.warn(
                "The checkpoint was saved in the middle of a round, with other replicas, another schedule or "
                "other weights. All replicas go on from its global model.",
                stacklevel=1,
            )

    @property
    def _world(self) -> LoopPlane:
        assert isinstance(self._strategy._control, LoopPlane)
        return self._strategy._control

    def _new_rounds(self) -> Rounds:
        assert self._link is not None
        weights = self._replica_weights(self._world.replica)
        return Rounds(weights, self._link, self.settings, self.clean_optimizers)


class ElasticReplicas(Replicas):
    """Replicas may die, lag and join. To Lightning, each is a job of its own.

    Process groups, the control plane and the watchdog span one replica. Only the coordinator, a thread in
    the replica's first rank, talks to the others. One replica at a time writes checkpoints and logs.
    """

    fit: ElasticFit | None = None
    coordinator: Coordinator | None = None
    survives_rank_death = True
    _known_rendezvous: Rendezvous | None = None

    def __init__(
        self, strategy: ZeROStrategy, size: int, settings: RoundSettings, elastic: ElasticSettings
    ) -> None:
        super().__init__(strategy, size, settings)
        self._elastic = elastic

    @property
    def rendezvous(self) -> Rendezvous:
        assert self._known_rendezvous is not None
        return self._known_rendezvous

    # Set-up

    @override
    def set_up_distributed(self, set_up_replica: Callable[[], None]) -> None:
        strategy = self._strategy
        assert strategy.cluster_environment is not None and strategy._supervisor is not None
        trainer, undo = strategy._module.trainer, strategy._supervisor.undo
        strategy.set_world_ranks()
        self._check_job(trainer)
        rendezvous = rendezvous_of(strategy.cluster_environment, strategy.num_nodes, self.size)
        self._known_rendezvous, strategy._listen_address = rendezvous, rendezvous.address
        undo.enter_context(rendezvous.within_replica())
        device = None if strategy.root_device.type == "cpu" else strategy.root_device
        backend = strategy._get_process_group_backend()
        rendezvous.open_group(backend, device_timeout(strategy._timeout, backend), device_id=device)
        set_up_replica()
        undo.callback(self.close_coordinator)
        hooks.wrap(trainer._data_connector, "prepare_data", "elastic", self._prepare_data, undo)
        if trainer.state.fn == TrainerFn.FITTING:
            coordinator = self._start_coordinator()  # from now on the others know that this replica is coming
            self.control.negotiate(Op.SET_UP)
            if self.control.share(coordinator and coordinator.finds_a_run_under_way()):
                rendezvous.is_writer = False
            hooks.wrap(trainer._data_connector, "_prepare_dataloader", "elastic", self._prepare_loader, undo)
        update_rank_zero_only(trainer)

    @override
    def open_groups(self) -> Groups:
        return open_groups(dist.group.WORLD, self._strategy._timeout)

    @override
    def keep_in_step(self, trainer: Trainer) -> None:
        keep_in_step(trainer, self.control, self._strategy._exact_evaluation, self._strategy._undo)
        self._forget_due_validation()

    @override
    def start_fit(self, trainer: Trainer) -> None:
        note_saved_config(trainer)
        if trainer.state.fn == TrainerFn.FITTING:
            self.fit = ElasticFit(trainer, self, self._strategy._undo)
            saved = self._strategy._checkpointer.saved_ranks
            is_exact = len(saved) == self._strategy.world_size and saved[0]["loaders"]
            self.fit.fast_forward.rereads = bool(saved) and not is_exact

    @override
    def defer_signals(self, trainer: Trainer) -> None:
        """Only record them. The coordinator tells the other replicas, and all stop after a round."""
        note_signals(trainer, self.control, self._strategy._undo)

    @override
    def progress(self, trainer: Trainer) -> None:
        """The ranks of one replica are synchronous, so the usual counters serve."""

    def _check_job(self, trainer: Trainer) -> None:
        strategy, elastic = self._strategy, self._elastic
        self._require_whole_replicas()
        if any(isinstance(c, LearningRateFinder | BatchSizeFinder) for c in trainer.callbacks):  # type: ignore[attr-defined]
            raise ValueError(
                "The tuner cannot be combined with `min_replicas` or `asynchronous=True`, since each replica "
                "would find a value of its own. Tune without them."
            )
        if elastic.min_replicas > (slots := strategy.world_size // self.size):
            raise ValueError(
                f"`min_replicas={elastic.min_replicas}` is more than the {slots} replicas of this run. "
                "Lower it, or raise `Trainer(devices=..., num_nodes=...)`."
            )
        ends_all = isinstance(strategy.launcher, MultiProcessingLauncher) or TorchElasticEnvironment.detect()
        expects_losses = elastic.min_replicas < slots and not elastic.asynchronous
        if ends_all and expects_losses and strategy.global_rank == 0:
            warnings.warn(
                "This launcher ends all ranks when one dies, so `min_replicas` only covers replicas that are "
                "slow or frozen. `lightning-dp launch` lets the others go on, and restarts the dead one.",
                stacklevel=1,
            )

    def _start_coordinator(self) -> Coordinator | None:
        rendezvous, control = self.rendezvous, self.control
        if rendezvous.position == 0:
            elastic = replace(self._elastic, address=rendezvous.address, job=rendezvous.job)
            if INCARNATION in os.environ:  # a restart is to be expected
                elastic = replace(elastic, incarnation=os.environ[INCARNATION])
                elastic = replace(elastic, patience=min(2 * elastic.patience, elastic.timeout))
            store_client = rendezvous.store_client(elastic.heartbeat_timeout)
            slots = self._strategy.world_size // self.size
            membership = Membership(store_client, slots, elastic.heartbeat_timeout)
            self.coordinator = Coordinator(
                membership, rendezvous.slot, rendezvous.fits, self.settings, elastic, self._strategy.traffic
            )
            self.coordinator.signal = lambda: _outcome_of(control.notices | control.agreed_notices)
        return self.coordinator

    def _prepare_data(self, prepare: Callable[[], None]) -> None:
        """Wait for the replica that prepares the data, unless this is an evaluation after a `fit`.

        A late replica would take the heartbeat of such an evaluation for a new run.
        """
        trainer, coordinator = self._strategy._module.trainer, self.coordinator
        if coordinator is None and not self.rendezvous.fits and preparers(trainer):
            coordinator = self._start_coordinator()
        if coordinator is not None:
            await_preparation(trainer, coordinator, self.size)
        prepare()
        if coordinator is not None:
            coordinator.heartbeat.has_data = True

    def _prepare_loader(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Spread a user's sampler over all ranks. `torch.distributed` has told it of one replica only."""
        loader, own = prepare(*args, **kwargs), (self.size, self.rendezvous.position)
        if not self._strategy._module.trainer.training:
            return loader
        for holder in (loader, getattr(loader, "batch_sampler", None)):
            sampler = getattr(holder, "sampler", None)
            if isinstance(sampler, DistributedSampler) and (sampler.num_replicas, sampler.rank) == own:
                world_size, rank = self._strategy.world_size, self._strategy.global_rank
                options = (sampler.shuffle, sampler.seed, sampler.drop_last)
                DistributedSampler.__init__(sampler, sampler.dataset, world_size, rank, *options)
        return loader

    # Lightning's collectives stay within the replica, also between runs.

    @override
    def is_global_zero(self) -> bool:
        """It holds for the first rank of the replica that writes checkpoints and logs at present."""
        if self._known_rendezvous is None:
            return super().is_global_zero()
        return self.rendezvous.is_writer and self.rendezvous.position == 0

    @override
    def sampler_kwargs(self) -> dict[str, int] | None:
        """Metrics are reduced within a replica, so each replica must evaluate on all the data."""
        trainer = self._strategy.lightning_module and self._strategy.lightning_module._trainer
        if self._known_rendezvous is not None and trainer and (trainer.evaluating or trainer.sanity_checking):
            return {"num_replicas": self.size, "rank": self.rendezvous.position}
        return None

    @override
    def collective_scope(self) -> AbstractContextManager[None]:
        is_set_up = self._known_rendezvous is not None and self._strategy._control is not None
        return self.rendezvous.within_replica() if is_set_up else nullcontext()

    @override
    def ranks_in_collectives(self) -> int:
        return self.size

    # Training, and what `ElasticFit` calls

    @override
    def note_batch(self, batch: Any) -> None:
        if self.fit is not None and self.coordinator is not None:
            self.fit.duplicate_check.note(self.coordinator, batch)

    @override
    def fragment_parameters(self) -> list[list[str]]:
        return [] if self.fit is None else [self.fit.rounds.model.stepped]

    def new_rounds(self, fit: ElasticFit) -> ElasticRounds:
        weights = self._replica_weights(self.control)
        return ElasticRounds(weights, self.settings, self._elastic, self._strategy.traffic, fit)

    def whole_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        strategy = self._strategy
        control = strategy._negotiated_control(Op.SAVE_CHECKPOINT)
        return strategy._checkpointer.store.gather(strategy._state.local_optimizer_state(optimizer), control)

    def load_optimizer_state(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        self._strategy._state.load_optimizer_state(optimizer, state_dict)

    def wait_for_saves(self) -> None:
        self._strategy._checkpointer.store.wait()

    def describe(self, trainer: Trainer) -> list[str]:
        """Describe the settings that must be equal in all replicas."""
        own = {"min_replicas": self._elastic.min_replicas, "asynchronous": self._elastic.asynchronous}
        settings = self._strategy._common_settings(trainer) | own | {"replica_size": self.size}
        return describe_values(settings)

    def close_coordinator(self) -> None:
        coordinator, self.coordinator = self.coordinator, None
        if coordinator is not None:
            coordinator.close()

    def end_stuck_children(self) -> None:
        """End, at exit, the child ranks that are suspended or stuck. They would outlive the job."""
        if self.coordinator is not None and isinstance(self._strategy._launcher, ScriptLauncher):
            record = self.coordinator.record
            living = {slot_of(token) for token in (*record.members, *self.coordinator.membership.living())}
            late = set(map(slot_of, record.absent))
            children = enumerate(self._strategy._launcher.unobserved, self._strategy.global_rank + 1)
            slots = {child: rank // self.size for rank, child in children}
            atexit.register(reap, [child for child, slot in slots.items() if slot in late])
            for child in (child for child, slot in slots.items() if slot not in living):
                atexit.register(child.kill)

    # Checkpoints. The writer's replica takes them alone, while its module holds the global model.

    @override
    def is_saved_as_the_model(self) -> bool:
        return True

    @override
    def checkpoint_extras(self, engine_state: EngineState) -> dict[str, Any]:
        fit, extras = self.fit, engine_state.local_extras()
        if fit is None or not fit.rounds.is_started or self.rendezvous.position:
            return extras
        if self._strategy.world_size > self.size:  # the other replicas' positions in their data are not known
            extras = extras | {"ranks": [capture_rank(engine_state.module.trainer, {})]}
        return extras | {KEY: {"ranks": {0: {"clock": fit.rounds.clock}}, **fit.rounds.outer_state()}}

    @override
    def save(self, save: Callable[[], None]) -> None:
        rendezvous = self._known_rendezvous
        if self.fit.writes if self.fit else rendezvous is None or rendezvous.is_writer:
            with self.collective_scope():
                save()
        if rendezvous is not None and self._strategy._supervisor is None:
            self._await_writer(self._elastic)

    @override
    def resume(self, checkpoint: Mapping[str, Any], load: Callable[[Mapping[str, Any]], None]) -> None:
        assert self.fit is not None
        private = dict(checkpoint.get(PRIVATE_KEY, {}))
        saved = private.pop(KEY, {})
        self.fit.forget()
        self.fit.rounds.resume(saved if checkpoint["optimizer_states"] else {})
        load({**checkpoint, PRIVATE_KEY: private})

    def _await_writer(self, elastic: ElasticSettings) -> None:
        """Wait for the file, which a script may read after the run. The writer may have died, though."""
        rendezvous = self.rendezvous
        rendezvous.saves += 1
        key = f"lightning_dp/saved/{rendezvous.run}/{rendezvous.saves}"
        deadline = time.monotonic() + elastic.patience
        store_client = rendezvous.store_client(elastic.heartbeat_timeout)
        with closing(store_client), suppress(StoreUnreachableError):
            if rendezvous.is_writer:
                store_client.call(lambda store: store.set(key, "1"))
            while not store_client.call(lambda store: store.check([key])):
                if time.monotonic() > deadline:
                    warnings.warn(
                        "The replica that writes checkpoints has yet to save this one.", stacklevel=1
                    )
                    break
                time.sleep(0.02)


def _outcome_of(notices: int) -> str:
    return REQUEUED if notices & Notice.REQUEUE else SIGNALLED if notices & Notice.TERMINATE else ""
