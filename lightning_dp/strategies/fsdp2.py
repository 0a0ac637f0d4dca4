"""`FSDP2Strategy`, which shards the model once and tells the sharded model where Lightning's loop is.

The runtime in `lightning_dp.fsdp2` uses private parts of torch's FSDP2. Its modules load on first use, from
set-up on, so that a change in torch cannot break the import of the other strategies.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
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
    add_worker_seeding,
    is_overridden,
)
from lightning_dp._compat.patches import override_on
from lightning_dp._values import Count, NoneWord
from lightning_dp.checkpoint import names
from lightning_dp.checkpoint.boxes import read_shard
from lightning_dp.checkpoint.quantised import split_components
from lightning_dp.comm.control import ControlPlane, Op
from lightning_dp.comm.groups import open_transport
from lightning_dp.comm.messages import broadcast_tensors, map_leaves
from lightning_dp.comm.transport import Transport
from lightning_dp.engine import registry
from lightning_dp.engine.clipping import LocalGradients, multiply
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.interop import quantised_state
from lightning_dp.engine.interop.failed_backward import watch_backwards
from lightning_dp.engine.interop.param_data import forget_assignments
from lightning_dp.engine.offload import OffloadTarget, OffloadTargets
from lightning_dp.engine.optimizer import ManagedOptimizer
from lightning_dp.engine.quantised.module import (
    following_quantised,
    move_quantised,
    shard_quantised,
    sharding_as_built,
    share_quantised,
    unshard_quantised,
)
from lightning_dp.engine.quantised.weights import quantised_weights, without_quantised
from lightning_dp.engine.registry import BufferSync
from lightning_dp.engine.zero3.init import Sharder
from lightning_dp.engine.zero3.module import emptied, units_in
from lightning_dp.engine.zero3.units import Unsharder
from lightning_dp.fsdp2 import tensor_parallel
from lightning_dp.fsdp2.settings import ShardingSettings
from lightning_dp.fsdp2.tensor_parallel import reduce_scalars_on_read
from lightning_dp.loop.checkpointing import TrainingState
from lightning_dp.loop.precision import unwrap
from lightning_dp.model import after_run
from lightning_dp.model.after_run import ShardedInPlace
from lightning_dp.model.meta_init import has_meta_tensors
from lightning_dp.model.policies import Policy, check_policy, find_blocks
from lightning_dp.model.whole_parameters import warn_of_whole_parameters
from lightning_dp.strategies.arguments import taken_by
from lightning_dp.strategies.base import BaseStrategy


class DTensorState(TrainingState):
    """The state of a model whose parameters are DTensors."""

    _strategy: "FSDP2Strategy"
    shards_weights = True

    @override
    def before_saving(self) -> None:
        self._strategy._shard_plane.consistency.check(self._strategy._shard_plane)
        if self._strategy._buffers is not None:
            self._strategy._buffers.sync_for_saving()
        ManagedOptimizer.compare_writes(list(map(unwrap, self._strategy.optimizers)))

    @override
    def is_sharded(self, optimizer: Optimizer) -> bool:
        return optimizer not in fsdp2.optimizer.unsharded

    @override
    def is_sharded_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, fsdp2.shard.Shard | fsdp2.shard.GatheredView | fsdp2.shard.RetiredParameter)

    @override
    def local_weights(self) -> dict[str, Any]:
        return {name: fsdp2.state.as_plain_dtensor(value) for name, value in super().local_weights().items()}

    @override
    def local_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        packed = ManagedOptimizer.local_state_dict(optimizer)
        return map_leaves(lambda _, value: fsdp2.state.as_plain_dtensor(value), packed)

    @override
    def load_weights(self, state_dict: Mapping[str, Any], strict: bool) -> None:
        with ExitStack() as undo:
            if (sharded := _sharded_model_of(self.module)) is not None:
                override_on(sharded.context, "is_loading", True, undo)  # so each rank reads only its part
            super().load_weights(state_dict, strict)

    @override
    def load_optimizer_state(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        if optimizer in fsdp2.optimizer.unsharded:
            return optimizer.load_state_dict(quantised_state.cloned(state_dict))
        if quantised_state.blocks_of(optimizer) is not None:
            return ManagedOptimizer.load_state_dict(optimizer, state_dict)
        params = dict(zip(names.keys_of(state_dict), registry.parameters_of(optimizer), strict=True))

        def place(param: Tensor | None, state: Any) -> Any:
            return map_leaves(lambda _, value: fsdp2.state.optimizer_state_for(param, value), state)

        placed = {key: place(params.get(key), state) for key, state in state_dict["state"].items()}
        optimizer.load_state_dict({**state_dict, "state": placed})

    @override
    @contextmanager
    def saving(self) -> Iterator[None]:
        with ExitStack() as undo:
            if (sharded := _sharded_model_of(self.module)) is not None:
                override_on(sharded.context, "is_saving", True, undo)  # so no rank may read a shard
            yield


class FSDP2Strategy(BaseStrategy):
    """Shards parameters, gradients and optimizer state as DTensors, with torch's `fully_shard`.

    Args:
        sharding_strategy: "FULL_SHARD" gathers a block for its forward and again for its backward.
            "SHARD_GRAD_OP" keeps it in between. "NO_SHARD" replicates. "HYBRID_SHARD" shards within a node
            and replicates across nodes. "_HYBRID_SHARD_ZERO2" combines that with "SHARD_GRAD_OP".
        auto_wrap_policy: The blocks: module classes, their names, or one of torch's FSDP wrap policies. By
            default, the model's repeated layers. Hugging Face's `_no_split_modules` is honoured.
        cpu_offload: Whether to keep the shards, and to step the optimizer, on the CPU.
        compile: Whether to run each block through `torch.compile`, or the keyword arguments for it.
        float8: Whether the blocks' linear layers compute in FP8, through torchao. A weight is also gathered
            in FP8 if its rows divide evenly over the shards and tensor parallelism does not split it.
        tensor_parallel_size: How many neighbouring ranks split each planned layer. They get the same data.
        tensor_parallel_plan: Module paths, with `*` for any one name, and for each "colwise", "rowwise",
            "colwise_gather_output", "rowwise_split_input" or a `ParallelStyle`.
        device_mesh: (replicas, shards), to divide the data-parallel ranks in another way than by node. The
            product is the number of data-parallel ranks.
        unshard_after_run: Whether a run leaves an ordinary model, whole on every rank, in place of DTensors.
            With None it does if that fits in the hosts' memory. Under true 16-bit precision the weights are
            then rounded to that dtype.
        activation_checkpointing: The older name of `activation_checkpointing_policy`.
        use_orig_params: Accepted from an `FSDPStrategy` config, and without effect.
        limit_all_gathers: Accepted from an `FSDPStrategy` config, and without effect.
        sync_module_states: Accepted from an `FSDPStrategy` config, and without effect.
        forward_prefetch: Accepted from an `FSDPStrategy` config, and without effect.
        backward_prefetch: Accepted from an `FSDPStrategy` config, and without effect.
        ignored_modules: Must be None. Freeze the parameters that should not train.
        ignored_states: Must be None, likewise.
        param_init_fn: Must be None. Give modules on the meta device a `reset_parameters()`.
        device_id: Must be None. Choose devices with `Trainer(devices=...)`.
    """

    strategy_name = "ldp_fsdp2"
    _state_class = DTensorState
    _shards_state = True

    def __init__(
        self,
        *,
        sharding_strategy: str | Any = "FULL_SHARD",
        auto_wrap_policy: Policy = None,
        cpu_offload: bool | Any = False,
        compile: bool | dict[str, Any] = False,
        float8: bool = False,
        tensor_parallel_size: Count = 1,
        tensor_parallel_plan: dict[str, Any] | NoneWord | None = None,
        device_mesh: tuple[int, int] | Any = None,
        unshard_after_run: bool | NoneWord | None = False,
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
        fsdp2.settings.refuse_unless_none(
            ignored_modules=ignored_modules,
            ignored_states=ignored_states,
            param_init_fn=param_init_fn,
            device_id=device_id,
        )
        if _values.optional(kwargs.pop("compression", None)) is not None:
            raise ValueError("FSDP2Strategy has no codecs. Use `ZeROStrategy(stage=3, compression=...)`.")
        if _values.optional(activation_checkpointing) is not None:
            if _values.optional(activation_checkpointing_policy) is not None:
                raise ValueError("Give `activation_checkpointing_policy` alone, without its older name.")
            activation_checkpointing_policy = activation_checkpointing
        super().__init__(**taken_by(BaseStrategy, locals()), **kwargs)
        self._wrap_policy = _values.optional(auto_wrap_policy)
        check_policy("auto_wrap_policy", self._wrap_policy)
        self.tensor_parallel_size = _values.count("tensor_parallel_size", tensor_parallel_size, 1)
        tensor_parallel_plan = _values.optional(tensor_parallel_plan)
        self._plan = tensor_parallel.check_plan(self.tensor_parallel_size, tensor_parallel_plan)
        if _values.flag("float8", float8):
            fsdp2.settings.require_torchao()
        self.sharding_strategy = fsdp2.settings.sharding_strategy_name(sharding_strategy)
        self._mesh_shape = fsdp2.settings.mesh_shape(device_mesh, self.sharding_strategy)
        self._cpu_offload = fsdp2.settings.offloads(cpu_offload)
        self._compile = fsdp2.settings.compile_options(compile)
        self._float8 = float8
        self._unshard_after_run = _values.optional_flag("unshard_after_run", unshard_after_run)
        self._unsharder: Unsharder | None = None
        """Until `fully_shard` takes them, new parameters are sharded as under ZeRO-3."""
        self._buffers: BufferSync | None = None
        self._stepping: fsdp2.optimizer.OptimizerSteps | None = None
        """Set while fitting."""

    @property
    def data_parallel_rank(self) -> int:
        """Which part of the data this rank reads, for loaders that divide it themselves."""
        return self.global_rank // self.tensor_parallel_size

    @property
    def data_parallel_size(self) -> int:
        """Into how many parts the data is divided."""
        return self.num_nodes * self.num_processes // self.tensor_parallel_size

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.data_parallel_size, "rank": self.data_parallel_rank}

    @override
    def process_dataloader(self, dataloader: object) -> object:
        """Lightning would seed workers by the global rank, also on ranks that must read the same batches."""
        add_worker_seeding(dataloader, self.data_parallel_rank)
        return super().process_dataloader(dataloader)

    @override
    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Layers that nothing shards yet start on the CPU or the meta device. They may not fit the GPU."""
        device = torch.device("meta") if empty_init else nullcontext()
        with device, self.precision_plugin.tensor_init_context():
            yield

    @override
    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        model = self._module
        # Parameters that are local to each rank cannot be told apart while they are being built.
        has_local = hasattr(model, "_ddp_params_and_buffers_to_ignore")
        if has_local or after_run.sharded_models_in(model) or units_in(model):
            yield
            return
        sharder = self._sharder(EngineConfig.persistence_threshold)
        assert self._transport is not None
        gatherer = partial(self._quantised_gatherer, self._plane)
        quantised = sharding_as_built(sharder, gatherer, self._transport, self._offload_target())
        with self.root_device, sharder.building(model), quantised:
            yield
        sharder.unshard_outside(model)

    def _sharder(self, persistence_threshold: int) -> Sharder:
        assert self._transport is not None
        if self._unsharder is None:
            self._unsharder = Unsharder(self._plane, self._transport, read_shard, prefetch=False)
            self._undo.callback(self._close_unsharder)
        config = EngineConfig(persistence_threshold=persistence_threshold)
        return Sharder(self._unsharder, self._offload_target(), config)

    def _offload_target(self) -> OffloadTarget:
        config = EngineConfig(offload_parameters="cpu" if self._cpu_offload else None)
        return OffloadTargets.of(config, self.root_device).parameters

    def _close_unsharder(self) -> None:
        if self._unsharder is not None:
            self._unsharder.close()
        self._unsharder = None

    @override
    def _takes_over_units(self) -> bool:
        return all(unit.unsharder is self._unsharder for unit in units_in(self._module))

    @override
    def setup(self, trainer: Trainer) -> None:
        assert self.model is not None
        # SyncBatchNorm replaces modules, which must happen before sharding, whichever call comes first.
        if self._layer_sync is not None and _sharded_model_of(self.model) is None:
            for sharded in after_run.sharded_models_in(self.model):
                sharded.make_whole()
            self.model = self._layer_sync.apply(self.model)
        with ExitStack() as undo:
            override_on(self, "_layer_sync", None, undo)
            super().setup(trainer)

    @override
    def _reuses(self, sharded: ShardedInPlace) -> bool:
        return sharded is _sharded_model_of(self._module)

    @override
    def _set_up_model(self, trainer: Trainer, model: nn.Module) -> None:
        assert self._control is not None and self._transport is not None
        settings, fitting = self._settings(), trainer.state.fn == TrainerFn.FITTING
        fsdp2.sharding.check_settings(settings)
        sharded = _sharded_model_of(model) or self._shard(model, settings)
        fsdp2.sharding.check_unchanged(sharded.settings, settings)
        control, transport = self._shard_plane, self._shard_transport
        if settings.mesh.shard < transport.world_size:
            group = sharded.context.mesh.get_group("shard")
            transport = open_transport(self._transport_name, group, self.root_device, self.traffic)
        sharded.connect(control, transport, self._shard_transport)
        share_quantised(model, self._control, self.root_device, settings.precision)
        if quantised_weights(model) and (settings.mesh.shard > 1 or self._cpu_offload):
            blocks, gatherer = find_blocks(model, self._wrap_policy), self._quantised_gatherer(self._control)
            shard_quantised(model, blocks, gatherer, transport, self._offload_target())
        else:
            unshard_quantised(model)
        move_quantised(model, self.root_device)
        if settings.mesh.shard > 1 and self.is_global_zero:
            warn_of_whole_parameters(model, self._state.is_sharded_weight)
        if settings.mesh.tensor > 1:
            reduce_scalars_on_read(partial(self._negotiate, Op.REDUCE), self._undo)
            tensor_parallel.share_random_state(sharded.context.mesh.get_group("tensor"), self.root_device)
        for block in self._blocks_to_compile(sharded) if self._compile is not None else ():
            # Not the call, which holds `fully_shard`'s hooks. So equal blocks share one graph.
            forward = fsdp2.model.CompiledForward(block.forward, self._compile or {})
            override_on(block, "forward", forward, self._undo)
        if fitting:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        buffers = BufferSync(model, control, self.root_device, True)
        override_on(self, "_buffers", buffers, self._undo)
        if fitting:
            self._expose_gradients(self._local_gradients)
            stepping = fsdp2.optimizer.OptimizerSteps(sharded, buffers, self._undo)
            override_on(self, "_stepping", stepping, self._undo)
            override_on(sharded.context, "is_fitting", True, self._undo)
            if not self._module.automatic_optimization or is_overridden("backward", self._module):
                watch_backwards(self._control, sharded.note_failed_backward, self._undo)
            self._watch_optimizers()

    # `PipelineStrategy` shards each stage on its own, and so overrides the next five.

    @property
    def _shard_plane(self) -> ControlPlane:
        """The control plane of the ranks that the model is sharded over."""
        return self._plane

    @property
    def _shard_transport(self) -> Transport:
        assert self._transport is not None
        return self._transport

    def _nodes_and_ranks(self) -> tuple[int, int]:
        return self.num_nodes, self.num_processes

    def _blocks_to_compile(self, sharded: "fsdp2.model.ShardedModel") -> list[nn.Module]:
        return sharded.blocks

    def _shard_model(
        self, model: nn.Module, blocks: list[nn.Module], styles: dict[str, Any], settings: ShardingSettings
    ) -> "fsdp2.model.ShardedModel":
        world = dist.group.WORLD
        assert world is not None
        mesh = fsdp2.settings.open_mesh(world, self.root_device.type, settings.mesh, self._timeout)
        sharded = fsdp2.sharding.shard_model(model, blocks, styles, settings, mesh, world)
        per_rank = registry.ignored_ids(model)
        broadcast_tensors(
            (each for each in model.buffers() if id(each) not in per_rank), world, self.root_device
        )
        return sharded

    def _settings(self) -> ShardingSettings:
        sizes = (self.tensor_parallel_size, *self._nodes_and_ranks())
        return ShardingSettings(
            mesh=fsdp2.settings.choose_mesh(self.sharding_strategy, self._mesh_shape, *sizes),
            device=self.root_device,
            precision=self.precision_plugin.precision,
            reshard_after_forward=self.sharding_strategy in ("FULL_SHARD", "HYBRID_SHARD"),
            cpu_offload=self._cpu_offload,
            float8=self._float8,
        )

    def _shard(self, model: nn.Module, settings: ShardingSettings) -> "fsdp2.model.ShardedModel":
        assert self._control is not None and dist.group.WORLD is not None
        self._control.negotiate(Op.SET_UP)
        described = registry.describe_model(registry.shared_tensors(model))
        registry.require_same(self._control, "models", described)
        fsdp2.sharding.check_model(model)
        fsdp2.sharding.refuse_shards_as_data()
        fsdp2.sharding.align_serial_numbers(self._control)
        blocks = find_blocks(model, self._wrap_policy)
        styles = tensor_parallel.resolve_plan(model, self._plan, self.tensor_parallel_size)
        for weight in quantised_weights(model):
            if split := [path for path in styles if any(n.startswith(f"{path}.") for n in weight.names)]:
                raise ValueError(
                    f"Tensor parallelism cannot split '{split[0]}', whose weight is quantised. Take it out "
                    "of `tensor_parallel_plan`."
                )
        if settings.precision == "64-true":
            with without_quantised(model), emptied(model):
                self.precision_plugin.convert_module(model)
        if has_meta_tensors(model):
            sharder, device = self._sharder(persistence_threshold=1), self.root_device
            self._uninitialised = fsdp2.sharding.materialise_by_block(model, blocks, sharder, device)
            del sharder  # It holds every shard that it has made.
        with without_quantised(model):
            sharded = self._shard_model(model, blocks, styles, settings)
        self._close_unsharder()
        return sharded

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._watch_optimizers()
        self._sync_buffers()

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        step = partial(super().training_step, *args, **kwargs)
        return self._sharded.training_step(step, self._module.automatic_optimization)

    @override
    @torch.compiler.disable
    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        plugin, module = self.precision_plugin, self._module
        self.pre_backward(closure_loss)
        closure_loss = plugin.pre_backward(closure_loss, module)
        is_users = is_overridden("backward", module) or type(plugin).backward is not Precision.backward
        run = partial(plugin.backward, closure_loss, module, optimizer, *args, **kwargs)
        self._sharded.backward(run, is_users)
        closure_loss = plugin.post_backward(closure_loss, module)
        self.post_backward(closure_loss)
        return closure_loss

    @override
    def _evaluate(self, kind: str, step: Callable[[], Any]) -> Any:
        return self._sharded.evaluation_step(step)

    @override
    def on_validation_start(self) -> None:
        self._check_writes()
        self._sync_buffers()

    @override
    def on_train_end(self) -> None:
        assert self._buffers is not None
        self._check_writes()
        self._buffers.is_due = True
        self._sync_buffers()

    @override
    def on_exception(self, exception: BaseException) -> None:
        fsdp2.sharding.explain_failure(exception)
        super().on_exception(exception)

    @override
    def teardown(self) -> None:
        model = self.lightning_module
        if model is None or (sharded := _sharded_model_of(model)) is None:
            return super().teardown()
        control, unshards = self._control, self._unshard_after_run and not self._failed
        sharded.forget_failure()
        forget_assignments()
        if not self._failed and control is not None:
            self._check_writes()  # also since ranks that have more batches still need this one's shards
            sharded.reshard()
            if self._unshard_after_run is None:
                unshards = after_run.weights_fit(model, self.num_processes, control)
            plain = list(map(unwrap, self.optimizers))
            if unshards and after_run.optimizers_should_be_whole(model, plain, self.num_processes, control):
                for optimizer in plain:
                    fsdp2.state.make_state_whole(optimizer)
        if control is not None:
            self._shard_plane.schedule.forget()
        sharded.free_buffers()
        with ExitStack() as undo:
            if unshards:
                self._undo.close()  # first, since the modules are about to get new attribute dicts
                vars(model)[after_run.PART_OF].make_whole()  # which under a pipeline covers all stages
                with following_quantised(model, self.optimizers):
                    unshard_quantised(model)
            else:  # Lightning would move the shards off their device, and replace SyncBatchNorm modules
                override_on(model, "cpu", lambda: model, undo)
                override_on(self, "_layer_sync", None, undo)
            undo.callback(setattr, self, "optimizers", self.optimizers)
            self.optimizers = []
            super().teardown()
        if not unshards:
            self._keep_negotiating()

    @property
    def _sharded(self) -> "fsdp2.model.ShardedModel":
        sharded = fsdp2.model.ShardedModel.of(self._module)
        assert sharded is not None
        return sharded

    @override
    def _whole_state_dict(self, trainer: Trainer) -> ExitStack:
        undo = ExitStack()
        if trainer.state.fn == TrainerFn.FITTING:
            control = self._negotiated_control(Op.SAVE_CHECKPOINT)
            weights = self._checkpointer.store.gather(split_components(self._state.local_weights()), control)
            override_on(self._module, "state_dict", lambda: weights, undo)
        return undo

    def _check_writes(self) -> None:
        self.barrier()
        self._shard_plane.consistency.check(self._shard_plane)

    def _sync_buffers(self) -> None:
        assert self._buffers is not None
        if self._buffers.is_due:
            self._buffers.discover()
            self._buffers.sync_if_due()

    def _watch_optimizers(self) -> None:
        assert self._stepping is not None
        self._stepping.watch(list(map(unwrap, self.optimizers)))

    def _local_gradients(self, optimizer: Optimizer | None) -> LocalGradients:
        sharded = self._sharded
        optimized = [] if optimizer is None else registry.parameters_of(unwrap(optimizer))
        sharded.settle_gradients(optimized)
        self._negotiate(Op.USE_GRADIENTS)
        sharded.context.changes += 1
        assert self._buffers is not None
        self._buffers.note_step()  # which an overflow may yet prevent
        params = sharded.parameters() if optimizer is None else optimized
        return fsdp2.state.local_gradients(params, sharded.context, sharded.per_rank)

    @override
    def _multiply_gradients(self, params: list[Tensor], factor: Tensor) -> None:
        self._sharded.context.changes += 1
        multiply(fsdp2.state.local_gradients(params, self._sharded.context, ()).all(), factor)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_stepping": None, "_buffers": None, "_unsharder": None}


def _sharded_model_of(module: nn.Module) -> "fsdp2.model.ShardedModel | None":
    return fsdp2.model.ShardedModel.of(module)
