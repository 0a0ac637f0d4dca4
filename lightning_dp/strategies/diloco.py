"""`DiLoCoStrategy`: replicas that train on their own, and merge their progress once a round."""

import pathlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dp import _values
from lightning_dp._compat.lightning import (
    Accelerator,
    CheckpointIO,
    ClusterEnvironment,
    Path,
    Precision,
    Trainer,
    TrainerFn,
    optimizers_to_device,
)
from lightning_dp._values import Count, NoneWord
from lightning_dp.comm.codecs import Codec, resolve_codec
from lightning_dp.comm.control import ControlPlane, Op
from lightning_dp.comm.groups import Groups
from lightning_dp.diloco.elastic.membership import ElasticSettings
from lightning_dp.diloco.outer import RoundSettings
from lightning_dp.engine.optimizer import ManagedOptimizer
from lightning_dp.engine.registry import shared_tensors
from lightning_dp.engine.weights import needs_master
from lightning_dp.loop.checkpointing import TrainingState
from lightning_dp.loop.diloco import inner_state
from lightning_dp.loop.launchers import ScriptLauncher
from lightning_dp.loop.precision import unwrap
from lightning_dp.model.policies import Policy
from lightning_dp.strategies.arguments import taken_by
from lightning_dp.strategies.ddp import EngineState
from lightning_dp.strategies.diloco_replicas import ElasticReplicas, FixedReplicas
from lightning_dp.strategies.zero import ZeROStrategy

_T = TypeVar("_T")


class ReplicaState(EngineState):
    """The state of one replica. Only one replica's weights and optimizers go into the usual places."""

    _strategy: "DiLoCoStrategy"
    ranks_share_one_model = False

    @override
    def reads_in_step(self) -> bool:
        return not self._strategy._replicas.survives_rank_death

    @override
    def skips_batches(self) -> bool:
        return self._strategy._replicas.survives_rank_death and bool(self._strategy._checkpointer.saved_ranks)

    @override
    def is_opaque(self, optimizer: Optimizer) -> bool:
        return False  # each replica's state is saved by parameter

    @override
    def local_weights(self) -> dict[str, Any]:
        weights, is_saved = super().local_weights(), self._strategy._replicas.is_saved_as_the_model()
        return weights if is_saved else inner_state.without_local_shards(weights)

    @override
    def local_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        packed = super().local_optimizer_state(optimizer)
        return packed if self._strategy._replicas.is_saved_as_the_model() else {**packed, "state": {}}

    @override
    def local_extras(self) -> dict[str, Any]:
        return self._strategy._replicas.checkpoint_extras(EngineState(self._strategy))

    @override
    def load_optimizer_state(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        kind = TrainingState if self._strategy._engine is None else EngineState
        kind(self._strategy).load_optimizer_state(optimizer, state_dict)


class DiLoCoStrategy(ZeROStrategy):
    """For slow links. Each replica takes many steps, and an outer optimizer steps on their mean progress.

    Args:
        sync_every: The length of a round, in optimizer steps. Steps that fp16 skips count. Under manual
            optimization, a step is a batch in which any optimizer steps.
        outer_lr: The learning rate of the outer optimizer, which is SGD with Nesterov momentum.
        outer_momentum: Its momentum. With 0 and `outer_lr=1`, a round averages the replicas.
        fragments: Into how many parts of equal size the model is cut. They are sent in turn over a round.
        overlap_steps: For how many steps training goes on while a fragment travels. It must be below
            `sync_every`.
        local_share: How much of its own weights a replica keeps when a fragment arrives. By default it
            is 0.5 with `overlap_steps`, and 0 without.
        compression: How the deltas between replicas are encoded: a codec or its name, such as "int4".
        replica_size: How many consecutive ranks form a replica. They average gradients in every step.
        stage: What the ranks of a replica shard: 0 is DDP, and 1 to 3 are ZeRO's stages. ZeRO's other
            arguments also apply within a replica.
        min_replicas: If given, rounds go on without replicas that are dead or late, and restarted ones join.
            With fewer than this many, the run saves and stops. Such an elastic run takes no `fragments`,
            `overlap_steps` or `local_share`.
        asynchronous: Whether each replica merges on its own, under delayed Nesterov momentum, after a
            number of steps that fits its speed. It survives faults as `min_replicas=1` does.
        grace_period: With `min_replicas`, how long a round waits for the other replicas once that many
            have ended it, as a `timedelta` or in seconds.
        heartbeat_timeout: In an elastic run, after how long a silence a replica counts as dead, as a
            `timedelta` or in seconds. A run waits three times as long for a missing replica or store, and
            six times under `lightning-dp launch`.
    """

    strategy_name = "ldp_diloco"
    stage: int
    _state_class = ReplicaState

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
        offload_optimizer: bool | str | None = None,
        offload_parameters: bool | str | None = None,
        offload_dir: str | pathlib.Path | None = None,
        auto_wrap_policy: Policy = None,
        persistence_threshold: Count = 4096,
        weight_compression: Codec | str | None = None,
        optimizer_sharding: str = "auto",
        unshard_after_run: bool | NoneWord | None = None,
        bucket_cap_mb: float | NoneWord | None = 25,
        overlap: bool = True,
        fp32_gradients: bool = False,
        broadcast_buffers: bool | NoneWord | None = True,
        forward_sync_buffers: bool | NoneWord | None = None,
        transport: str = "auto",
        activation_checkpointing_policy: Policy = None,
        exact_evaluation: bool = False,
        state_dict_type: str = "full",
        save_trainable_only: bool = False,
        async_save: bool = False,
        timeout: float | timedelta | NoneWord | None = 1800,
        process_group_backend: str | None = None,
        start_method: str = "popen",
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        **kwargs: Any,
    ) -> None:
        _values.one_of("stage", stage, (0, 1, 2, 3))
        # Here `compression` is for the deltas between replicas, and the stage may be 0.
        given = {**locals(), "stage": max(stage, 1), "compression": None, "activation_share": 0}
        within_replica = taken_by(ZeROStrategy, given)
        if "activation_share" in kwargs:
            raise TypeError('`activation_share` is for `stage="auto"`, which DiLoCoStrategy does not take.')
        super().__init__(activation_share=within_replica.pop("activation_share"), **within_replica, **kwargs)
        self.replica_size = _values.count("replica_size", replica_size, 1)
        self.stage, self._config = stage, replace(self._config, stage=stage)
        if stage == 0 and self._config.offload_optimizer:
            raise ValueError(
                "`offload_optimizer` needs `stage=1` or above, which a replica of one rank takes too."
            )
        self._round_settings = check_round_settings(
            sync_every, outer_lr, outer_momentum, fragments, overlap_steps, local_share, compression
        )
        elastic = check_terms(
            self._round_settings, min_replicas, asynchronous, grace_period, heartbeat_timeout, self._timeout
        )
        common = (self, self.replica_size, self._round_settings)
        self._replicas = FixedReplicas(*common) if elastic is None else ElasticReplicas(*common, elastic)
        self.inner_traffic = self._replicas.inner_traffic
        """Counters of what this rank has sent within its replica. `traffic` is for that between replicas."""

    @property
    def fragment_parameters(self) -> list[list[str]]:
        """The parameters of each fragment by name, in the order of their turns, once training has begun."""
        return self._replicas.fragment_parameters()

    @contextmanager
    def global_model(self) -> Iterator[None]:
        """Hold the global model in the module, as validation does. Enter it on every rank, between steps."""
        with nullcontext() if self._replicas.fit is None else self._replicas.fit.global_model():
            yield

    # Set-up

    @override
    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        if isinstance(self._launcher, ScriptLauncher):
            self._launcher.survives_rank_death = self._replicas.survives_rank_death

    @override
    def setup_distributed(self) -> None:
        self._replicas.set_up_distributed(super().setup_distributed)
        assert self._transport is not None
        self._transport.traffic = self.inner_traffic

    @override
    def _open_groups(self) -> Groups:
        return self._replicas.open_groups()

    @override
    def _progress(self, trainer: Trainer) -> Callable[[], Sequence[int]]:
        return self._replicas.progress(trainer) or super()._progress(trainer)

    @override
    def _common_settings(self, trainer: Trainer) -> dict[str, Any]:
        settings = self._round_settings
        own = vars(replace(settings, codec=None)) | {"compression": repr(settings.codec)}
        return super()._common_settings(trainer) | own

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
        self._last_engine = None
        self._expose_gradients(self._whole_gradients)

    def _needs_engine(self, model: nn.Module) -> bool:
        """A replica of one rank trains as plain Lightning does, unless it offloads or needs fp32 masters."""
        is_cast = self.precision_plugin.precision in ("bf16-true", "16-true")
        is_narrow = any(needs_master(param.dtype) for param in model.parameters() if param.requires_grad)
        return self.replica_size > 1 or self.stage > 0 or is_cast or is_narrow

    @override
    def _keep_in_step(self, trainer: Trainer) -> None:
        self._replicas.keep_in_step(trainer)

    @override
    def _defer_signals(self, trainer: Trainer) -> None:
        self._replicas.defer_signals(trainer)

    @override
    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        self._replicas.start_fit(trainer)

    # Training

    @override
    def on_train_start(self) -> None:
        super().on_train_start()
        assert self._replicas.fit is not None
        self._replicas.fit.start()

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if args:
            self._replicas.note_batch(args[0])
        output = super().training_step(*args, **kwargs)
        if self._replicas.fit is not None and output is not None:
            self._replicas.fit.has_loss = True
        return output

    @override
    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self._replicas.is_idle() and not self._module.automatic_optimization:
            return closure()  # a replayed batch, whose zero gradients would still move the weights
        return super().optimizer_step(optimizer, closure, *args, **kwargs)

    # Collectives and checkpoints, which in an elastic run span one replica

    @property
    @override
    def is_global_zero(self) -> bool:
        return self._replicas.is_global_zero()

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return self._replicas.sampler_kwargs() or super().distributed_sampler_kwargs

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        with self._replicas.collective_scope():
            super().barrier(*args, **kwargs)

    @override
    def broadcast(self, obj: _T, src: int = 0) -> _T:
        if self._replicas.survives_rank_death and self.replica_size == 1:  # an elastic replica of one rank
            return obj
        with self._replicas.collective_scope():
            return super().broadcast(obj, src)

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        with self._replicas.collective_scope():
            return super().reduce(tensor, group, reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        with self._replicas.collective_scope():
            return super().all_gather(tensor, group, sync_grads)

    @override
    def _negotiated_control(self, op: Op) -> ControlPlane:
        with self._replicas.collective_scope():
            return super()._negotiated_control(op)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = int(self.reduce(torch.tensor(int(decision), device=self.root_device), reduce_op="sum"))
        return votes == self._replicas.ranks_in_collectives() if all else votes > 0

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any = None
    ) -> None:
        self._replicas.save(partial(super().save_checkpoint, checkpoint, filepath, storage_options))

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._replicas.resume(checkpoint, super().load_optimizer_state_dict)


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
    """Check the settings of an elastic run. Return None if the replicas are fixed."""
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
    patience = min(3 * heartbeat, seconds)
    return ElasticSettings(least or 1, asynchronous, grace, heartbeat, seconds, patience=patience)
