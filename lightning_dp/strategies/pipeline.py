"""`PipelineStrategy`, which splits the model into stages, and shards each stage as `FSDP2Strategy` does."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dp import _values, fsdp2
from lightning_dp._compat.lightning import (
    Accelerator,
    CheckpointIO,
    ClusterEnvironment,
    Precision,
    Trainer,
    TrainerFn,
    is_overridden,
    is_param_in_hook_signature,
)
from lightning_dp._values import Count, NoneWord
from lightning_dp.checkpoint import names
from lightning_dp.checkpoint.boxes import read_shard
from lightning_dp.checkpoint.rank_states import capture_generators, restore_generators
from lightning_dp.comm.control import ControlPlane, Op
from lightning_dp.comm.groups import open_groups, open_transport
from lightning_dp.comm.transport import Transport
from lightning_dp.diloco.groups import WorldPlane
from lightning_dp.engine import registry
from lightning_dp.engine.clipping import LocalGradients
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.interop import optimizer_rules
from lightning_dp.engine.interop.absent import CannotSplitError, is_absent
from lightning_dp.engine.quantised.weights import quantised_weights
from lightning_dp.engine.zero3.init import Sharder
from lightning_dp.engine.zero3.units import Unsharder
from lightning_dp.fsdp2.settings import ShardingSettings
from lightning_dp.loop.lockstep import agree_on_results
from lightning_dp.loop.metrics import KeyedLogs
from lightning_dp.loop.pipeline.effects import plain_attributes
from lightning_dp.loop.pipeline.steps import MicroBatch, PipelinedSteps, digest_of, once_per_stage
from lightning_dp.loop.pipeline.window import Window
from lightning_dp.loop.precision import unwrap
from lightning_dp.loop.stopping import agree_on_decisions
from lightning_dp.loop.uneven import EvenBatches
from lightning_dp.model.after_run import ShardedInPlace
from lightning_dp.model.policies import Policy, find_blocks
from lightning_dp.pipeline.groups import open_pipeline_groups
from lightning_dp.pipeline.model import StagedModel, keep_own_part
from lightning_dp.pipeline.placement import STAGES_PER_RANK, Placement, place
from lightning_dp.strategies.arguments import taken_by
from lightning_dp.strategies.fsdp2 import DTensorState, FSDP2Strategy

_INSTEAD = "Use `strategy='ldp_fsdp2'`."


class StagedState(DTensorState):
    """The state of a model of which each rank has only its own stages."""

    _strategy: "PipelineStrategy"

    @override
    def local_weights(self) -> dict[str, Any]:
        weights, staged = super().local_weights(), StagedModel.of(self.module)
        return weights if staged is None else staged.as_shards(weights, self._strategy._shard_plane.rank == 0)

    @override
    def load_optimizer_state(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        params = dict(zip(names.keys_of(state_dict), registry.parameters_of(optimizer), strict=True))
        own = {key: state for key, state in state_dict["state"].items() if not is_absent(params.get(key))}
        super().load_optimizer_state(optimizer, {**state_dict, "state": own})


class PipelinePlane(WorldPlane):
    """The control plane of all ranks, whose replicas are the stages. See Note [Two planes]."""

    is_in_step: Callable[[], bool] = bool

    @override
    def negotiate(self, op: Op, subject: int = 0, detail: int = 0) -> Any:
        if self.is_in_step():
            raise CannotSplitError(
                "The step communicates with all ranks, but pipeline stages run different parts of it at "
                f"different times. Do that in a hook; `self.log(sync_dist=True)` works anywhere. {_INSTEAD}"
            )
        return super().negotiate(op, subject, detail)


class PipelineStrategy(FSDP2Strategy):
    """Splits the model's repeated blocks into stages, through which an accumulation window's batches pass.

    The data-parallel size is the number of ranks, divided by the pipeline and tensor sizes. A stage is
    sharded over its ranks, and stays gathered during a window, so "FULL_SHARD" acts as "SHARD_GRAD_OP".

    Args:
        pipeline_parallel_size: How many ranks one copy of the model is split over.
        schedule: "gpipe", "1f1b", "interleaved" or "zero_bubble". The last two have two stages on each rank.
        split_points: The path of the first block of each stage after the first, such as
            `["model.layers.16"]`. By default the stages get equal numbers of parameters.
    """

    strategy_name = "ldp_pipeline"
    _state_class = StagedState

    def __init__(
        self,
        pipeline_parallel_size: Count = 2,
        schedule: str = "1f1b",
        *,
        split_points: list[str] | NoneWord | None = None,
        sharding_strategy: str | Any = "FULL_SHARD",
        auto_wrap_policy: Policy = None,
        cpu_offload: bool | Any = False,
        compile: bool | dict[str, Any] = False,
        float8: bool = False,
        tensor_parallel_size: Count = 1,
        tensor_parallel_plan: dict[str, Any] | NoneWord | None = None,
        device_mesh: tuple[int, int] | Any = None,
        unshard_after_run: bool | NoneWord | None = None,
        activation_checkpointing: Policy = None,
        use_orig_params: bool = True,
        limit_all_gathers: bool = True,
        sync_module_states: bool = False,
        forward_prefetch: bool = False,
        backward_prefetch: Any = None,
        ignored_modules: Any = None,
        ignored_states: Any = None,
        param_init_fn: Any = None,
        device_id: Any = None,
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
        super().__init__(**taken_by(FSDP2Strategy, locals()), **kwargs)
        self.pipeline_parallel_size = _values.count("pipeline_parallel_size", pipeline_parallel_size, 2)
        self.schedule: str = _values.one_of("schedule", schedule, tuple(STAGES_PER_RANK))
        points = _values.optional(split_points)
        self._split_points: Sequence[str] | None = [points] if isinstance(points, str) else points
        self._weight_of: Callable[[Any], float] | None = None
        """`WeightedLoss` sets it."""
        self._stage: tuple[ControlPlane, Transport] | None = None
        self._pipeline: ControlPlane | None = None
        self._steps: PipelinedSteps | None = None
        self._digest = self._seed = self._evaluations = 0

    @property
    @override
    def data_parallel_rank(self) -> int:
        """Which part of the data this rank reads, for loaders that divide it themselves."""
        return super().data_parallel_rank % self.data_parallel_size

    @property
    @override
    def data_parallel_size(self) -> int:
        """Into how many parts the data is divided."""
        return super().data_parallel_size // self.pipeline_parallel_size

    @property
    def pipeline_parallel_rank(self) -> int:
        """This rank's position in its pipeline. The last one computes the loss."""
        return self.global_rank // (self.data_parallel_size * self.tensor_parallel_size)

    # Set-up

    @override
    def _configure_launcher(self) -> None:
        ranks, per_copy = (
            self.num_nodes * self.num_processes,
            self.pipeline_parallel_size * self.tensor_parallel_size,
        )
        if ranks % per_copy:
            raise ValueError(
                f"`pipeline_parallel_size={self.pipeline_parallel_size}` times `tensor_parallel_size="
                f"{self.tensor_parallel_size}` must divide the number of ranks, {ranks}."
            )
        super()._configure_launcher()

    @override
    def setup_distributed(self) -> None:
        before = self._control
        super().setup_distributed()
        own = open_pipeline_groups(dist.group.WORLD, self.pipeline_parallel_size, self._timeout)
        if self._control is not before:
            world = open_groups(dist.group.WORLD, self._timeout)
            self._control = PipelinePlane(world.control, ControlPlane(own.alone))
            self._control.device_group = world.device
            transport = open_transport(self._transport_name, own.stage.data, self.root_device, self.traffic)
            self._stage = ControlPlane(own.stage.control, own.stage.device), transport
            self._pipeline = ControlPlane(own.pipeline.control, own.pipeline.device)
        if StagedModel.of(self._module) is None:  # While the model is built, all ranks share one plane.
            self._world.replica = ControlPlane(own.alone)

    @property
    def _world(self) -> PipelinePlane:
        assert isinstance(self._control, PipelinePlane)
        return self._control

    @property
    @override
    def _shard_plane(self) -> ControlPlane:
        assert self._stage is not None
        return self._stage[0]

    @property
    @override
    def _shard_transport(self) -> Transport:
        assert self._stage is not None
        return self._stage[1]

    @override
    def _progress(self, trainer: Trainer) -> Callable[[], Sequence[int]]:
        control = self._plane
        return lambda: (control.negotiations,)  # The stages' other collectives differ.

    @override
    def _common_settings(self, trainer: Trainer) -> dict[str, Any]:
        own = {"pipeline_parallel_size": self.pipeline_parallel_size, "schedule": self.schedule}
        return super()._common_settings(trainer) | own | {"split_points": self._split_points}

    @override
    def _settings(self) -> ShardingSettings:
        return replace(super()._settings(), reshard_after_forward=False)

    @override
    def _nodes_and_ranks(self) -> tuple[int, int]:
        nodes, shares_a_node = divmod(self.num_nodes, self.pipeline_parallel_size)
        return (1, self._shard_plane.world_size) if shares_a_node else (nodes, self.num_processes)

    def _place(self, model: nn.Module) -> Placement:
        ranks, blocks = self.pipeline_parallel_size, find_blocks(model, self._wrap_policy)
        return place(model, blocks, ranks, ranks * STAGES_PER_RANK[self.schedule], self._split_points)

    @override
    def _reuses(self, sharded: ShardedInPlace) -> bool:
        return sharded is (staged := StagedModel.of(self._module)) and staged.placement == self._place(
            self._module
        )

    @override
    def _set_up_model(self, trainer: Trainer, model: nn.Module) -> None:
        _check_model(trainer, model)
        assert self._pipeline is not None
        super()._set_up_model(trainer, model)
        staged = StagedModel.of(model)
        assert staged is not None
        if trainer.state.fn == TrainerFn.FITTING:
            self._check_optimizers()
        self._negotiate(Op.SET_UP)
        self._world.replica = stage = self._shard_plane
        self._world.begin_run()
        self._connect_directly(stage)
        self._steps = PipelinedSteps(self._module, staged, self.schedule, self.traffic)
        staged.call_in_stages, self._world.is_in_step = self._call_in_stages, lambda: staged.is_in_step
        # The stages must read the same batches, also if the loader draws random numbers.
        self._seed, self._evaluations = self._plane.share(torch.initial_seed() % 2**62), 0
        restore_generators(self._pipeline.share(capture_generators(self.root_device)), self.root_device)
        if len(saved := self._checkpointer.saved_ranks) == self.world_size:  # perhaps by another strategy
            saved[self.global_rank].update(self._pipeline.share(dict(saved[self.global_rank])))

    @override
    def _shard_model(
        self, model: nn.Module, blocks: list[nn.Module], styles: dict[str, Any], settings: ShardingSettings
    ) -> "fsdp2.model.ShardedModel":
        assert self._pipeline is not None
        stage, placement = self._shard_plane, self._place(model)
        is_plain = stage.world_size == 1 and not (settings.cpu_offload or settings.float8)
        unsharder = Unsharder(stage, self._shard_transport, read_shard, prefetch=False)
        self._keep_own_part(model, placement, settings, None if is_plain else unsharder)
        foreign = {
            module
            for position, path in enumerate(placement.blocks)
            if not any(position in placement.blocks_of(s) for s in placement.stages_of(self._pipeline.rank))
            for module in model.get_submodule(path).modules()
        } | {module for module in model.modules() if any(map(is_absent, module._parameters.values()))}
        blocks = [] if is_plain else [block for block in blocks if block not in foreign]
        styles = {path: style for path, style in styles.items() if model.get_submodule(path) not in foreign}
        mesh = fsdp2.settings.open_mesh(
            stage.device_group, self.root_device.type, settings.mesh, self._timeout
        )
        sharded = fsdp2.sharding.shard_model(
            model, blocks, styles, settings, mesh, stage.device_group, is_plain
        )
        unsharder.close()
        StagedModel(model, placement, sharded, self._pipeline)
        return sharded

    def _keep_own_part(
        self, model: nn.Module, placement: Placement, settings: ShardingSettings, unsharder: Unsharder | None
    ) -> None:
        """A whole stage may not fit until tensor parallelism splits it, so `unsharder` holds it in shards."""
        assert self._pipeline is not None
        sharder = None if unsharder is None else Sharder(unsharder, self._offload_target(), EngineConfig())
        unshardable = set(map(id, fsdp2.sharding.unshardable(model)))

        def on_kept(tensor: Tensor) -> None:
            if sharder is not None and id(tensor) not in unshardable:
                sharder.shard(tensor)

        dtype_in_use = partial(_dtype_in_use, settings, sharder is None)
        keep_own_part(model, placement, self._pipeline.rank, self.root_device, dtype_in_use, on_kept)

    @override
    def _blocks_to_compile(self, sharded: "fsdp2.model.ShardedModel") -> list[nn.Module]:
        blocks = find_blocks(self._module, self._wrap_policy)
        return [block for block in blocks if not any(map(is_absent, block.parameters()))]

    def _check_optimizers(self) -> None:
        for optimizer in map(unwrap, self.optimizers):
            if reason := optimizer_rules.choose_sharding_rule(optimizer, "auto").reason:
                raise ValueError(
                    f"{type(optimizer).__name__} cannot step each pipeline stage on its own, since {reason}. "
                    f"{_INSTEAD}"
                )
            own = set(map(id, self._module.parameters()))
            if not all(id(param) in own for param in registry.parameters_of(optimizer)):
                raise ValueError(
                    "The optimizer has a parameter that is not in the LightningModule, or that it took "
                    "before the model was split into stages. Create it in `configure_optimizers`."
                )

    @override
    def _keep_in_step(self, trainer: Trainer) -> None:
        assert self._steps is not None
        world, stage, undo = self._world, self._shard_plane, self._undo
        agree_on_results(trainer, world, stage, self._exact_evaluation, undo)
        KeyedLogs(trainer, world, undo)
        if trainer.state.fn == TrainerFn.FITTING:
            EvenBatches(trainer, world, undo)
            agree_on_decisions(trainer, world, undo)
            Window(trainer, self._steps, world, stage, self._training_batch, self._weight_of, undo)
        world.forward_handlers(undo)

    # Steps

    @override
    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._digest = digest_of(batch)  # On the device it would make the host wait.
        return super().batch_to_device(batch, *args, **kwargs)

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if not self._module.trainer.fit_loop._should_accumulate():  # The window runs at its last batch.
            super().on_train_batch_start(batch, batch_idx)

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return super(FSDP2Strategy, self).training_step(*args, **kwargs)  # The window gathers the weights.

    def _training_batch(self, batch_idx: int, *args: Any) -> MicroBatch:
        trainer = self._module.trainer
        step = once_per_stage(STAGES_PER_RANK[self.schedule], self.training_step, *args)
        return self._micro_batch(step, self._digest, trainer.current_epoch, batch_idx)

    def _micro_batch(self, step: Callable[[], Any], digest: int, *position: int) -> MicroBatch:
        seed = hash((self._seed, self.data_parallel_rank, *position)) % 2**62
        return MicroBatch(step, digest, seed, plain_attributes(self._module))

    @override
    def _evaluate(self, kind: str, step: Callable[[], Any]) -> Any:
        assert isinstance(step, partial)
        call = once_per_stage(STAGES_PER_RANK[self.schedule], step.func, *step.args, **step.keywords)
        return self._run_forward(call, self._digest)

    def _call_in_stages(self, call: Callable[[], Any], arguments: Any) -> Any:
        """Run a call of the model from a hook, or after the run, on which all ranks must agree."""
        self._negotiate(Op.FULL_PARAMETERS)
        with torch.no_grad():
            return self._run_forward(call, digest_of(arguments))

    def _run_forward(self, step: Callable[[], Any], digest: int) -> Any:
        assert self._steps is not None
        self._evaluations += 1
        with self._sharded.gathered():
            return self._steps.evaluate(self._micro_batch(step, digest, self._evaluations))

    @override
    def _local_gradients(self, optimizer: Optimizer | None) -> LocalGradients:
        assert self._steps is not None and self._transport is not None
        gradients = replace(super()._local_gradients(optimizer), transport=self._transport)
        self._steps.staged.count_once(gradients, self._shard_plane.rank == 0)
        return gradients

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_stage": None, "_pipeline": None, "_steps": None}


def _dtype_in_use(settings: ShardingSettings, is_plain: bool, tensor: Tensor) -> torch.dtype:
    """Return the dtype that a stage which has the tensor will compute with, apart from autocast."""
    if not tensor.is_floating_point() or settings.low_dtype is None:
        return tensor.dtype
    if not settings.autocasts:
        return settings.low_dtype
    return torch.float32 if tensor.requires_grad and not is_plain else tensor.dtype


def _check_model(trainer: Trainer, model: nn.Module) -> None:
    module, fits = trainer.lightning_module, trainer.state.fn == TrainerFn.FITTING
    takes_iterator = fits and is_param_in_hook_signature(module.training_step, "dataloader_iter", True)
    for is_found, problem in (
        (fits and not module.automatic_optimization, "manual optimization, in which one stage would step"),
        (fits and is_overridden("backward", module), "a `backward` hook, since the schedule runs backward"),
        (takes_iterator, "`training_step(dataloader_iter)`, since every stage must get the same batch"),
        (any(isinstance(each, nn.SyncBatchNorm) for each in model.modules()), "SyncBatchNorm"),
        (bool(quantised_weights(model)), "quantised weights"),
        (bool(registry.ignored_ids(model)), "`_ddp_params_and_buffers_to_ignore`"),
    ):
        if is_found:
            raise ValueError(f"PipelineStrategy does not support {problem}. {_INSTEAD}")
