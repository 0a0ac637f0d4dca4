"""How one replica trains: under the engine, or, if it is a single rank, as plain Lightning does.

DiLoCo with a fixed set of replicas, all of which take part in every round.

Lightning's collectives, samplers and rank zero, for replicas that must never wait for each other.

A process becomes a replica: its own process group, its keeper, and the checks of the job.

Checkpoints without lockstep. The writer's replica takes them alone, while it holds the global model.

DiLoCo with `min_replicas` or `asynchronous`: to Lightning, each replica is a job of its own.

Process groups, the control plane and the watch span one replica. Only the keeper talks to the others.
Without `elastic`, every method here leaves the work to DiLoCo in lockstep.

Replicas that train on their own, and merge their progress once a round.

Checks of DiLoCo's arguments.
"""

import atexit
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import astuple, replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DistributedSampler
from typing_extensions import override

from lightning_dp import _values
from lightning_dp._compat.lightning import (
    BatchSizeFinder,
    LearningRateFinder,
    MultiProcessingLauncher,
    Path,
    TorchElasticEnvironment,
    Trainer,
    TrainerFn,
    optimizers_to_device,
)
from lightning_dp._compat.patches import override_on
from lightning_dp._values import Count, NoneWord
from lightning_dp.checkpoint.format import PRIVATE_KEY
from lightning_dp.checkpoint.names import plain_name
from lightning_dp.comm.codecs import Codec, resolve_codec
from lightning_dp.comm.control import ControlPlane, Notice, Op
from lightning_dp.comm.groups import Groups, device_timeout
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
from lightning_dp.engine.clipping import LocalGradients
from lightning_dp.engine.optimizer import ManagedOptimizer
from lightning_dp.engine.registry import parameters_of, shared_tensors
from lightning_dp.engine.weights import needs_master
from lightning_dp.loop.diloco import inner_state
from lightning_dp.loop.diloco.elastic import ElasticFit
from lightning_dp.loop.diloco.fit import Decisions, DiLoCoFit, FixedFit, LoopPlane, keep_replicas_in_step
from lightning_dp.loop.diloco.rendezvous import (
    INCARNATION,
    Rendezvous,
    await_preparation,
    note_saved_config,
    preparers,
    rendezvous_of,
    tell_lightning,
)
from lightning_dp.loop.launchers import ScriptLauncher, reap
from lightning_dp.loop.precision import adapt_precision, unwrap
from lightning_dp.loop.resume import capture_rank
from lightning_dp.loop.stopping import hold_requeue_signal, note_signals
from lightning_dp.strategies.arguments import describe_values
from lightning_dp.strategies.base import CheckpointingStrategy
from lightning_dp.strategies.zero import ZeROStrategy


class ReplicaStrategy(ZeROStrategy):
    _ranks_have_one_model = False

    def __init__(self, *, replica_size: Count = 1, stage: int = 0, **kwargs: Any) -> None:
        _values.one_of("stage", stage, (0, 1, 2, 3))
        super().__init__(stage=max(stage, 1), **kwargs)
        self.replica_size = _values.count("replica_size", replica_size, 1)
        self.stage, self._config = stage, replace(self._config, stage=stage)
        if stage == 0 and self._config.offload_optimizer:
            raise ValueError(
                "`offload_optimizer` needs `stage=1` or above, which a replica of one rank takes too."
            )
        self._trains_alone = False

    @override
    def _ranks_have_equal_weights(self) -> bool:
        return False

    @override
    @torch.compiler.disable
    def gradient_norm(self, optimizer: Optimizer | None = None, norm_type: float = 2.0) -> Tensor:
        """The norm of this replica's gradients."""
        if not self._trains_alone:
            return super().gradient_norm(optimizer, norm_type)
        return self._own_gradients(optimizer).norm(float(norm_type)).float()

    @override
    def _set_up_model(self, trainer: Trainer, model: nn.Module) -> None:
        shared_tensors(model)  # refuses lazy modules, which each replica would initialise differently
        if trainer.state.fn != TrainerFn.FITTING or self._needs_engine(model):
            super()._set_up_model(trainer, model)
            return
        self._share_model(model)
        self._cast_and_move(model)
        self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        for optimizer in self.optimizers:
            ManagedOptimizer.release_previous(unwrap(optimizer))
        optimizers_to_device(self.optimizers, self.root_device)
        self._last_engine, self._trains_alone = None, True
        self._undo.callback(setattr, self, "_trains_alone", False)
        adapt_precision(self.precision_plugin, self._own_gradients, self._undo)

    @override
    def _is_opaque(self, optimizer: Optimizer) -> bool:
        return False  # each replica's state is saved by parameter

    def _needs_engine(self, model: nn.Module) -> bool:
        """A single rank needs it only to offload, and for the fp32 masters of 16-bit parameters."""
        is_cast = self.precision_plugin.precision in ("bf16-true", "16-true")
        is_narrow = any(needs_master(param.dtype) for param in model.parameters() if param.requires_grad)
        return self.replica_size > 1 or self.stage > 0 or is_cast or is_narrow

    def _own_gradients(self, optimizer: Optimizer | None) -> LocalGradients:
        assert self._transport is not None
        gradients = []
        for param in self._module.parameters() if optimizer is None else parameters_of(optimizer):
            if param.grad is not None and param.grad.is_sparse:
                param.grad = param.grad.coalesce()
                gradients.append(param.grad._values())
            elif param.grad is not None:
                gradients.append(param.grad)
        return LocalGradients(self._transport, replicated=gradients)

    @override
    def _load_optimizer_state(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        if self._trains_alone:
            CheckpointingStrategy._load_optimizer_state(self, optimizer, state_dict)
        else:
            super()._load_optimizer_state(optimizer, state_dict)


KEY = "diloco"


class SteadyStrategy(ReplicaStrategy):
    _round_settings: RoundSettings

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.inner_traffic = Traffic()
        """What this rank has sent within its replica. `traffic` is what it has sent to the others."""
        self._groups: ReplicaGroups | None = None
        self._link: ReplicaLink | None = None
        self._run: DiLoCoFit[Any, Any] | None = None

    @property
    def fragment_parameters(self) -> list[list[str]]:
        """The parameters of each fragment by name, in the order of their turns, once training has begun."""
        fragments = self._run.rounds.fragments if isinstance(self._run, FixedFit) else []
        return [[name for part in fragment.parts for name in part.owners] for fragment in fragments]

    @contextmanager
    def global_model(self) -> Iterator[None]:
        """Hold the global model in the module, as validation does. Enter it on every rank, between steps."""
        with nullcontext() if self._run is None else self._run.global_model():
            yield

    # Set-up. `_control` is the world's plane; the engine has the replica's, from the pager.

    def _require_whole_replicas(self) -> None:
        if self.world_size % self.replica_size:
            raise ValueError(
                f"`replica_size={self.replica_size}` does not divide the {self.world_size} ranks. "
                "Change it, or `Trainer(devices=..., num_nodes=...)`."
            )

    @override
    def _open_groups(self) -> Groups:
        self._require_whole_replicas()
        self._groups = open_replica_groups(dist.group.WORLD, self.replica_size, self._timeout)
        return self._groups.inside

    @override
    def setup_distributed(self) -> None:
        world = self._control
        self._control = replica = world.replica if isinstance(world, LoopPlane) else None
        super().setup_distributed()
        assert self._control is not None and self._transport is not None and self._groups is not None
        self._transport.traffic = self.inner_traffic
        if not isinstance(world, LoopPlane) or self._control is not replica:
            world = LoopPlane(self._groups.world, self._control)
            self._link = ReplicaLink(world, self._groups.counterparts, self._transport_name, self.traffic)
        self._control = world
        world.begin_run()

    @override
    def _watch_peers(self, trainer: Trainer) -> None:
        """Between rounds only the count of batches tells whether ranks have failed at the same place."""
        world, batches = self._world, trainer.fit_loop.epoch_loop.batch_progress
        if self._supervisor is not None:
            hold_requeue_signal(trainer, world, self._supervisor.undo)
            self._supervisor.watch(world, lambda: astuple(batches.total))

    @override
    def _common_settings(self, trainer: Trainer) -> dict[str, Any]:
        own = vars(replace(self._round_settings, codec=None)) | {
            "compression": repr(self._round_settings.codec)
        }
        return super()._common_settings(trainer) | own

    @override
    def _keep_in_step(self, trainer: Trainer) -> None:
        assert self._groups is not None
        keep_replicas_in_step(trainer, self._world, self._exact_evaluation, self._undo)
        if self._pages_weights:  # what is sharded as it is built has been shared within the replica only
            self._new_rounds().copy_first_replica()
        if trainer.state.fn == TrainerFn.FITTING:
            self._run = FixedFit(trainer, self._world, self._new_rounds, self._undo)
            Decisions(trainer, self._world, self._groups.doorbell, self._undo)
            # A validation draws none of training's random numbers here, so a resume must not make up for one.
            self._saved_ranks = [{**saved, "validation_is_due": False} for saved in self._saved_ranks]

    @property
    def _world(self) -> LoopPlane:
        assert isinstance(self._control, LoopPlane)
        return self._control

    def _new_rounds(self) -> Rounds:
        assert self._link is not None
        weights = self._replica_weights(self._world.replica)
        return Rounds(weights, self._link, self._round_settings, self._clean_optimizers)

    def _replica_weights(self, control: ControlPlane) -> ReplicaWeights:
        return ReplicaWeights(
            self._module,
            control,
            self.root_device,
            optimizers=lambda: list(map(unwrap, self.optimizers)),
            buckets=lambda: [] if self._engine is None else self._engine.store.buckets,
            copies=self._averaged_models,
            plain_name=plain_name,
            with_buffers=self._config.sync_buffers,
        )

    def _averaged_models(self) -> dict[str, nn.Module]:
        """Those of `WeightAveraging` and SWA. The mean of the replicas' averages is the global model's."""
        callbacks = enumerate(self._module.trainer.callbacks)  # type: ignore[attr-defined]
        models = {f"<callback {n}>": getattr(callback, "_average_model", None) for n, callback in callbacks}
        return {name: model for name, model in models.items() if isinstance(model, nn.Module)}

    def _clean_optimizers(self) -> None:
        """Moments that are not finite would spoil the replica again in its next step."""
        for optimizer in self.optimizers:
            with ManagedOptimizer.opened(unwrap(optimizer)):
                for _, value in leaves(list(optimizer.state.values())):
                    if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
                        value.nan_to_num_(0.0, 0.0, 0.0)

    # Training

    @override
    def on_train_start(self) -> None:
        super().on_train_start()
        assert self._run is not None
        self._run.start()

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        output = super().training_step(*args, **kwargs)
        if self._run is not None and output is not None:
            self._run.has_loss = True
        return output

    @override
    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self._world.replica_is_idle and not self._module.automatic_optimization:
            return closure()  # a replayed batch, whose zero gradients would still move the weights
        return super().optimizer_step(optimizer, closure, *args, **kwargs)

    # Checkpoints. They are taken while the module holds the global model.

    @property
    def _is_first_replica(self) -> bool:
        return self.global_rank < self.replica_size

    @override
    def _local_weights(self) -> dict[str, Any]:
        weights = super()._local_weights()
        return weights if self._is_first_replica else inner_state.without_local_shards(weights)

    @override
    def _local_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        packed = super()._local_optimizer_state(optimizer)
        return packed if self._is_first_replica else {**packed, "state": {}}

    @override
    def _local_extras(self) -> dict[str, Any]:
        engine, run = super()._local_extras(), self._run
        extras = dict(engine) if self._is_first_replica else {}
        if run is not None and run.view is not None and run.rounds.is_started:
            packed = [super(SteadyStrategy, self)._local_optimizer_state(unwrap(o)) for o in self.optimizers]
            inner = inner_state.capture(self._module.trainer, packed, self._is_first_replica)
            inner["engine"] = {key: value for key, value in engine.items() if key != "masters"}
            extras[KEY] = rounds_state(run.rounds, run.view) | {"inner": {self._world.replica_number: inner}}
        return extras

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert isinstance(self._run, FixedFit) and isinstance(checkpoint, dict)
        self._run.forget()
        private = checkpoint.get(PRIVATE_KEY, {})
        saved = private.get(KEY, {}) if checkpoint["optimizer_states"] else {}  # a hook may start afresh
        own = saved and not self._is_first_replica and saved.get("inner", {}).get(self._world.replica_number)
        if own and len(own["groups"]) == len(checkpoint["optimizer_states"]):
            inner_state.substitute(self._module.trainer, checkpoint, saved["inner"][0], own)
            private = {**private, **own["engine"]}
        others = {key: value for key, value in private.items() if key != KEY}
        super().load_optimizer_state_dict({**checkpoint, PRIVATE_KEY: others})
        if (
            saved
            and not resume_rounds(self._run.rounds, saved)
            and saved.get("replaced")
            and self.is_global_zero
        ):
            warnings.warn(
                "The checkpoint was saved in the middle of a round, with other replicas, another schedule or "
                "other weights. All replicas go on from its global model.",
                stacklevel=1,
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **dict.fromkeys(("_groups", "_link", "_run"))}


_T = TypeVar("_T")


class ConfinedStrategy(SteadyStrategy):
    _elastic: ElasticSettings | None = None
    """None in lockstep."""
    _known_rendezvous: Rendezvous | None = None

    @property
    def _rendezvous(self) -> Rendezvous:
        assert self._known_rendezvous is not None
        return self._known_rendezvous

    @property
    @override
    def is_global_zero(self) -> bool:
        """Without lockstep: the first rank of the replica that writes checkpoints and logs at present."""
        if self._known_rendezvous is None:
            return super().is_global_zero
        return self._rendezvous.is_writer and self._rendezvous.position == 0

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """Metrics are reduced within a replica, so each must evaluate on all the data."""
        trainer = self.lightning_module and self.lightning_module._trainer
        if self._known_rendezvous is not None and trainer and (trainer.evaluating or trainer.sanity_checking):
            return {"num_replicas": self.replica_size, "rank": self._rendezvous.position}
        return super().distributed_sampler_kwargs

    def _prepare_loader(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A sampler that has asked `torch.distributed` would give all replicas the same training data."""
        loader, own = prepare(*args, **kwargs), (self.replica_size, self._rendezvous.position)
        for holder in (
            (loader, getattr(loader, "batch_sampler", None)) if self._module.trainer.training else ()
        ):
            sampler = getattr(holder, "sampler", None)
            if isinstance(sampler, DistributedSampler) and (sampler.num_replicas, sampler.rank) == own:
                options = (
                    self.world_size,
                    self.global_rank,
                    sampler.shuffle,
                    sampler.seed,
                    sampler.drop_last,
                )
                DistributedSampler.__init__(sampler, sampler.dataset, *options)
        return loader

    # Lightning's collectives stay within the replica, also between runs.

    def _within_replica(self) -> AbstractContextManager[None]:
        return (
            nullcontext()
            if self._known_rendezvous is None or self._control is None
            else self._rendezvous.within_replica()
        )

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        with self._within_replica():
            super().barrier(*args, **kwargs)

    @override
    def broadcast(self, obj: _T, src: int = 0) -> _T:
        if self._elastic is not None and self.replica_size == 1:
            return obj
        with self._within_replica():
            return super().broadcast(obj, src)

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        with self._within_replica():
            return super().reduce(tensor, group, reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        with self._within_replica():
            return super().all_gather(tensor, group, sync_grads)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._elastic is None:
            return super().reduce_boolean_decision(decision, all)
        votes = int(self.reduce(torch.tensor(int(decision), device=self.root_device), reduce_op="sum"))
        return votes == self.replica_size if all else votes > 0

    @override
    def _negotiated_control(self, op: Op) -> ControlPlane:
        with self._within_replica():
            return super()._negotiated_control(op)


class MemberStrategy(ConfinedStrategy):
    _coordinator: Coordinator | None = None

    @override
    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        if isinstance(self._launcher, ScriptLauncher):
            self._launcher.spares_survivors = self._elastic is not None

    @override
    def setup_distributed(self) -> None:
        if self._elastic is None:
            return super().setup_distributed()
        assert self.cluster_environment is not None and self._supervisor is not None
        trainer, undo = self._module.trainer, self._supervisor.undo
        self.set_world_ranks()
        self._check_job(trainer, self._elastic)
        rendezvous = self._known_rendezvous = rendezvous_of(
            self.cluster_environment, self.num_nodes, self.replica_size
        )
        undo.enter_context(rendezvous.within_replica())
        device = None if self.root_device.type == "cpu" else self.root_device
        backend = self._get_process_group_backend()
        rendezvous.open_group(backend, device_timeout(self._timeout, backend), device_id=device)
        ReplicaStrategy.setup_distributed(self)
        assert self._control is not None and self._transport is not None
        self._transport.traffic = self.inner_traffic
        connector = trainer._data_connector
        undo.callback(self._close_coordinator)
        override_on(connector, "prepare_data", partial(self._prepare_data, connector.prepare_data), undo)
        if trainer.state.fn == TrainerFn.FITTING:
            coordinator = self._start_coordinator()  # from now on the others know that this replica is coming
            self._control.negotiate(Op.SET_UP)
            if self._control.share(coordinator and coordinator.finds_a_run_under_way()):
                rendezvous.is_writer = False
            prepare = partial(self._prepare_loader, connector._prepare_dataloader)
            override_on(connector, "_prepare_dataloader", prepare, undo)
        tell_lightning(trainer)

    def _prepare_data(self, prepare: Callable[[], None]) -> None:
        """An evaluation after a `fit` does not wait: to a latecomer, its beat would look like a next run."""
        trainer, coordinator = self._module.trainer, self._coordinator
        if coordinator is None and not self._rendezvous.fits and preparers(trainer):
            coordinator = self._start_coordinator()
        if coordinator is not None:
            await_preparation(trainer, coordinator, self.replica_size)
        prepare()
        if coordinator is not None:
            coordinator.beat.has_data = True

    def _check_job(self, trainer: Trainer, elastic: ElasticSettings) -> None:
        self._require_whole_replicas()
        if any(isinstance(c, LearningRateFinder | BatchSizeFinder) for c in trainer.callbacks):  # type: ignore[attr-defined]
            raise ValueError(
                "The tuner cannot be combined with `min_replicas` or `asynchronous=True`, since each replica "
                "would find a value of its own. Tune without them."
            )
        if elastic.min_replicas > (slots := self.world_size // self.replica_size):
            raise ValueError(
                f"`min_replicas={elastic.min_replicas}` is more than the {slots} replicas of this run. "
                "Lower it, or raise `Trainer(devices=..., num_nodes=...)`."
            )
        ends_all = isinstance(self.launcher, MultiProcessingLauncher) or TorchElasticEnvironment.detect()
        if ends_all and elastic.min_replicas < slots and not elastic.asynchronous and self.global_rank == 0:
            warnings.warn(
                "This launcher ends all ranks when one dies, so `min_replicas` only covers replicas that are "
                "slow or frozen. `lightning-dp launch` lets the others go on, and restarts the dead one.",
                stacklevel=1,
            )

    def _start_coordinator(self) -> Coordinator | None:
        assert self._elastic is not None and self._control is not None
        rendezvous, control = self._rendezvous, self._control
        if rendezvous.position == 0:
            elastic = replace(self._elastic, address=rendezvous.address, job=rendezvous.job)
            if INCARNATION in os.environ:  # a restart is to be expected
                elastic = replace(elastic, incarnation=os.environ[INCARNATION])
                elastic = replace(elastic, patience=min(2 * elastic.patience, elastic.timeout))
            line = rendezvous.line(elastic.heartbeat_timeout)
            membership = Membership(line, self.world_size // self.replica_size, elastic.heartbeat_timeout)
            self._coordinator = Coordinator(
                membership, rendezvous.slot, rendezvous.fits, self._round_settings, elastic, self.traffic
            )
            self._coordinator.signal = lambda: _outcome_of(control.notices | control.agreed_notices)
        return self._coordinator

    def _close_coordinator(self) -> None:
        coordinator, self._coordinator = self._coordinator, None
        if coordinator is not None:
            coordinator.close()

    def _dismiss_lost_children(self) -> None:
        """One that is frozen or stuck would outlive the job."""
        if self._coordinator is not None and isinstance(self._launcher, ScriptLauncher):
            record = self._coordinator.record
            living = {slot_of(token) for token in (*record.members, *self._coordinator.membership.living())}
            late = set(map(slot_of, record.absent))
            children = enumerate(self._launcher.unobserved, self.global_rank + 1)
            slots = {child: rank // self.replica_size for rank, child in children}
            atexit.register(reap, [child for child, slot in slots.items() if slot in late])
            for child in (child for child, slot in slots.items() if slot not in living):
                atexit.register(child.kill)

    def _describe(self, trainer: Trainer) -> list[str]:
        """What must be alike in all replicas."""
        assert self._elastic is not None
        own = {"min_replicas": self._elastic.min_replicas, "asynchronous": self._elastic.asynchronous}
        settings = self._common_settings(trainer) | own | {"replica_size": self.replica_size}
        return describe_values(settings)

    @override
    def _open_groups(self) -> Groups:
        return super()._open_groups() if self._elastic is None else ReplicaStrategy._open_groups(self)

    @override
    def _watch_peers(self, trainer: Trainer) -> None:
        control, traffic = self._control, self.inner_traffic
        if self._elastic is None:
            super()._watch_peers(trainer)
        elif self._supervisor is not None and control is not None:
            hold_requeue_signal(trainer, control, self._supervisor.undo)
            self._supervisor.watch(
                control, lambda: (control.negotiations, traffic.collectives), self._rendezvous.address
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **dict.fromkeys(("_known_rendezvous", "_coordinator"))}


def _outcome_of(notices: int) -> str:
    return REQUEUED if notices & Notice.REQUEUE else SIGNALLED if notices & Notice.TERMINATE else ""


class SavingStrategy(MemberStrategy):
    _elastic_run: ElasticFit | None = None

    @property
    @override
    def _is_first_replica(self) -> bool:
        return self._elastic is not None or super()._is_first_replica

    def _whole_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        control = self._negotiated_control(Op.SAVE_CHECKPOINT)
        return self._store.gather(self._local_optimizer_state(optimizer), control)

    @override
    def _local_extras(self) -> dict[str, Any]:
        run = self._elastic_run
        if self._elastic is None:
            return super()._local_extras()
        extras = ReplicaStrategy._local_extras(self)
        if run is None or not run.rounds.is_started or self._rendezvous.position:
            return extras
        if self.world_size > self.replica_size:  # where the loop is, since other slots' state is not at hand
            extras = extras | {"ranks": [capture_rank(self._module.trainer, {})]}
        return extras | {KEY: {"ranks": {0: {"clock": run.rounds.clock}}, **run.rounds.outer_state()}}

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any = None
    ) -> None:
        run, rendezvous = self._elastic_run, self._known_rendezvous
        if run.writes if run else rendezvous is None or rendezvous.is_writer:
            with self._within_replica():
                super().save_checkpoint(checkpoint, filepath, storage_options)
        if self._known_rendezvous is not None and self._elastic is not None and self._supervisor is None:
            self._await_writer(self._elastic)

    def _await_writer(self, elastic: ElasticSettings) -> None:
        """After a run, a script may go on to read the file on every rank. The writer may be dead by now."""
        rendezvous = self._rendezvous
        rendezvous.saves += 1
        key, deadline = (
            f"lightning_dp/saved/{rendezvous.run}/{rendezvous.saves}",
            time.monotonic() + elastic.patience,
        )
        line = rendezvous.line(elastic.heartbeat_timeout)
        with ExitStack() as undo:
            undo.callback(line.close)
            undo.enter_context(suppress(StoreUnreachableError))
            if rendezvous.is_writer:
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
        return {**super().__getstate__(), "_elastic_run": None}


class ElasticStrategy(SavingStrategy):
    @property
    @override
    def fragment_parameters(self) -> list[list[str]]:
        return (
            super().fragment_parameters
            if self._elastic_run is None
            else [self._elastic_run.rounds.model.stepped]
        )

    @override
    def _keep_in_step(self, trainer: Trainer) -> None:
        if self._elastic is None:
            return super()._keep_in_step(trainer)
        ReplicaStrategy._keep_in_step(self, trainer)
        if trainer.state.fn == TrainerFn.FITTING:
            self._saved_ranks = [{**saved, "validation_is_due": False} for saved in self._saved_ranks]

    @override
    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        if self._elastic is not None:
            note_saved_config(trainer)
        if self._elastic is not None and trainer.state.fn == TrainerFn.FITTING:
            self._run = self._elastic_run = ElasticFit(trainer, self, self._undo)
            is_exact = len(self._saved_ranks) == self.world_size and self._saved_ranks[0]["loaders"]
            self._elastic_run.skipping.rereads = bool(self._saved_ranks) and not is_exact

    @override
    def _defer_signals(self, trainer: Trainer) -> None:
        if self._elastic is None:
            return super()._defer_signals(trainer)
        assert self._control is not None
        note_signals(trainer, self._control, self._undo)

    def _new_elastic_rounds(self, run: ElasticFit) -> ElasticRounds:
        assert self._elastic is not None and self._control is not None
        weights = self._replica_weights(self._control)
        return ElasticRounds(weights, self._round_settings, self._elastic, self.traffic, run)

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._elastic_run is not None and self._coordinator is not None and args:
            self._elastic_run.twins.note(self._coordinator, args[0])
        return super().training_step(*args, **kwargs)

    @override
    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self._elastic is None:
            return super().optimizer_step(optimizer, closure, *args, **kwargs)
        return ReplicaStrategy.optimizer_step(self, optimizer, closure, *args, **kwargs)


class DiLoCoStrategy(ElasticStrategy):
    """For slow links. Each replica takes many steps, and an outer optimizer steps on their mean progress.

    Args:
        sync_every: The length of a round, in optimizer steps.
        outer_lr: The learning rate of the outer optimizer, which is SGD with Nesterov momentum.
        outer_momentum: Its momentum. With 0 and `outer_lr=1`, a round averages the replicas.
        fragments: Into how many parts of equal size the model is cut. They are sent in turn over a round.
        overlap_steps: For how many steps training goes on while a fragment travels.
        local_share: How much of its own weights a replica keeps when a fragment arrives. By default it
            is 0.5 with `overlap_steps`, and 0 without.
        compression: How the deltas between replicas are encoded: a codec or its name, such as "int4".
        replica_size: How many consecutive ranks form a replica. They average gradients in every step.
        stage: What the ranks of a replica shard: 0 is DDP, and 1 to 3 are ZeRO's stages.
        min_replicas: If given, rounds go on without replicas that are dead or late, and restarted ones
            join. With fewer than this many, the run saves and stops.
        asynchronous: Whether each replica merges on its own, under delayed Nesterov momentum, after a
            number of steps that fits its speed. It survives faults as `min_replicas=1` does.
        grace_period: Without lockstep, how long a round waits for the other replicas once `min_replicas`
            have ended it, as a `timedelta` or in seconds.
        heartbeat_timeout: Without lockstep, after how long a silence a replica counts as dead, as a
            `timedelta` or in seconds. A run waits three times as long for a missing replica or store, and
            six times under `lightning-dp launch`.
    """

    strategy_name = "ldp_diloco"

    def __init__(
        self,
        sync_every: Count = 500,
        *,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        fragments: Count = 1,
        overlap_steps: Count = 0,
        local_share: float | NoneWord | None = None,
        compression: Codec | str | None = None,
        replica_size: Count = 1,
        stage: int = 0,
        min_replicas: Count | NoneWord | None = None,
        asynchronous: bool = False,
        grace_period: float | timedelta = 5,
        heartbeat_timeout: float | timedelta = 10,
        **kwargs: Any,
    ) -> None:
        super().__init__(replica_size=replica_size, stage=stage, **kwargs)
        self._round_settings = check_round_settings(
            sync_every, outer_lr, outer_momentum, fragments, overlap_steps, local_share, compression
        )
        self._elastic = check_terms(
            self._round_settings, min_replicas, asynchronous, grace_period, heartbeat_timeout, self._timeout
        )


def check_round_settings(
    sync_every: Count,
    outer_lr: float,
    outer_momentum: float,
    fragments: Count,
    overlap_steps: Count,
    local_share: float | NoneWord | None,
    compression: Codec | str | None,
) -> RoundSettings:
    sync_every = _values.count("sync_every", sync_every, 1)
    if (fragments := _values.count("fragments", fragments, 1)) > sync_every:
        raise ValueError(
            f"`fragments={fragments}` is more than `sync_every={sync_every}`, and each fragment needs a step "
            "of its own in a round. Use fewer fragments or a longer round."
        )
    if (overlap_steps := _values.count("overlap_steps", overlap_steps)) >= sync_every:
        raise ValueError(
            f"`overlap_steps={overlap_steps}` must be less than `sync_every={sync_every}`: a fragment has to "
            "arrive before it is sent again."
        )
    outer_lr = _values.positive("outer_lr", outer_lr, "", most=1e6)
    outer_momentum = _values.fraction("outer_momentum", outer_momentum)
    if _values.optional(local_share) is None:
        local_share = 0.5 if overlap_steps else 0.0
    local_share = _values.fraction("local_share", local_share)
    codec = resolve_codec(compression)
    return RoundSettings(sync_every, outer_lr, outer_momentum, fragments, overlap_steps, local_share, codec)


def check_terms(
    settings: RoundSettings,
    min_replicas: Count | NoneWord | None,
    asynchronous: bool,
    grace_period: float | timedelta,
    heartbeat_timeout: float | timedelta,
    timeout: timedelta | None,
) -> ElasticSettings | None:
    """None for DiLoCo in lockstep."""
    grace = _values.duration("grace_period", grace_period).total_seconds()
    heartbeat = _values.duration("heartbeat_timeout", heartbeat_timeout).total_seconds()
    least = _values.optional_count("min_replicas", min_replicas, 1)
    if not _values.flag("asynchronous", asynchronous) and least is None:
        return None
    for name, default in (("fragments", 1), ("overlap_steps", 0), ("local_share", 0)):
        if (value := getattr(settings, name)) != default:
            raise ValueError(
                f"`{name}={value}` cannot be combined with `min_replicas` or `asynchronous=True`, under "
                "which the whole model is merged at the end of a round. Use `compression` to send less."
            )
    seconds = 1800.0 if timeout is None else timeout.total_seconds()
    grace, heartbeat = min(grace, seconds), min(heartbeat, seconds)
    return ElasticSettings(
        least or 1, asynchronous, grace, heartbeat, seconds, patience=min(3 * heartbeat, seconds)
    )
