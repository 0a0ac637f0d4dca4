"""The strategy: it shards the model once, and tells the sharded model where Lightning's loop is."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dp import _values
from lightning_dp._values import Count, NoneWord
from lightning_dp.comm.broadcast import broadcast_tensors
from lightning_dp.comm.control import Intent
from lightning_dp.comm.groups import open_transport
from lightning_dp.engine.assigned import forget_assignments
from lightning_dp.engine.buffers import BufferSync
from lightning_dp.engine.failed_backward import watch_backwards
from lightning_dp.engine.local_gradients import LocalGradients
from lightning_dp.engine.registry import describe, ignored_ids, parameters_of, require_same, shared_tensors
from lightning_dp.strategies import hand_back, meta
from lightning_dp.strategies._lightning import Trainer, TrainerFn, is_overridden
from lightning_dp.strategies.blocks import find_blocks
from lightning_dp.strategies.fsdp2 import limits, meta_start, options, shards, tensor_parallel
from lightning_dp.strategies.fsdp2.checkpointing import DTensorCheckpointing
from lightning_dp.strategies.fsdp2.compiled import Compiled
from lightning_dp.strategies.fsdp2.float8 import require_torchao
from lightning_dp.strategies.fsdp2.mesh import open_mesh
from lightning_dp.strategies.fsdp2.scalars import reduce_scalars_on_read
from lightning_dp.strategies.fsdp2.settings import Settings, choose_mesh
from lightning_dp.strategies.fsdp2.sharded_model import ShardedModel
from lightning_dp.strategies.fsdp2.sharding import shard_model
from lightning_dp.strategies.fsdp2.stepping import Stepping
from lightning_dp.strategies.fsdp2.whole import make_state_whole
from lightning_dp.strategies.patches import override_on
from lightning_dp.strategies.policies import Policy, check_policy
from lightning_dp.strategies.precision import adapt_precision, unwrap


class FSDP2Strategy(DTensorCheckpointing):
    """Shards parameters, gradients and optimizer state as DTensors, with torch's `fully_shard`.

    Args:
        sharding_strategy: "FULL_SHARD" gathers a block for its forward and again for its backward.
            "SHARD_GRAD_OP" keeps it in between. "NO_SHARD" replicates. "HYBRID_SHARD" shards within a
            node and replicates across nodes.
        auto_wrap_policy: The blocks: module classes, their names, or one of torch's FSDP wrap policies.
            By default, the model's repeated layers.
        cpu_offload: Whether to keep the shards, and to step the optimizer, on the CPU.
        compile: Whether to run each block through `torch.compile`, or the keyword arguments for it.
        float8: Whether the blocks' linear layers compute and are gathered in FP8. Needs torchao.
        tensor_parallel_size: How many neighbouring ranks split each planned layer. They get the same data.
        tensor_parallel_plan: Module paths, with `*` for any one name, and for each "colwise", "rowwise",
            "colwise_gather_output", "rowwise_split_input" or a `ParallelStyle`.
        device_mesh: (replicas, shards), to divide the data-parallel ranks in another way than by node.
        unshard_after_run: Whether a run leaves an ordinary model, whole on every rank, in place of DTensors.
            With None it does if that fits in the hosts' memory.
        activation_checkpointing: The older name of `activation_checkpointing_policy`.
    """

    strategy_name = "ldp_fsdp2"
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
        # These only tune torch's first FSDP.
        use_orig_params: bool = True,
        limit_all_gathers: bool = True,
        sync_module_states: bool = False,
        forward_prefetch: bool = False,
        backward_prefetch: Any = None,
        # These must stay at their defaults.
        ignored_modules: Any = None,
        ignored_states: Any = None,
        param_init_fn: Any = None,
        device_id: Any = None,
        **kwargs: Any,
    ) -> None:
        options.refuse_unless_none(
            ignored_modules=ignored_modules,
            ignored_states=ignored_states,
            param_init_fn=param_init_fn,
            device_id=device_id,
        )
        if _values.optional(kwargs.pop("compression", None)) is not None:
            raise ValueError("FSDP2Strategy has no codecs. Use `ZeROStrategy(stage=3, compression=...)`.")
        if _values.optional(activation_checkpointing) is not None:
            if _values.optional(kwargs.get("activation_checkpointing_policy")) is not None:
                raise ValueError("Give `activation_checkpointing_policy` alone, without its older name.")
            kwargs["activation_checkpointing_policy"] = activation_checkpointing
        super().__init__(**kwargs)
        auto_wrap_policy = _values.optional(auto_wrap_policy)
        check_policy("auto_wrap_policy", auto_wrap_policy)
        self.tensor_parallel_size = _values.count("tensor_parallel_size", tensor_parallel_size, 1)
        self._plan = tensor_parallel.check_plan(
            self.tensor_parallel_size, _values.optional(tensor_parallel_plan)
        )
        if _values.flag("float8", float8):
            require_torchao()
        self.sharding_strategy = options.sharding_strategy_name(sharding_strategy)
        self._mesh_shape = options.mesh_shape(device_mesh, self.sharding_strategy)
        self._cpu_offload = options.offloads(cpu_offload)
        self._compile = options.compile_options(compile)
        self._wrap_policy = auto_wrap_policy
        self._float8 = float8
        self._unshard_after_run = _values.optional_flag("unshard_after_run", unshard_after_run)
        self._buffers: BufferSync | None = None
        self._stepping: Stepping | None = None
        """Set while fitting."""

    @property
    def data_parallel_rank(self) -> int:
        """Which part of the data this rank reads, for loaders that divide it themselves."""
        return self.global_rank // self.tensor_parallel_size

    @property
    def data_parallel_size(self) -> int:
        return self.num_nodes * self.num_processes // self.tensor_parallel_size

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.data_parallel_size, "rank": self.data_parallel_rank}

    @torch.compiler.disable
    def gradient_norm(self, optimizer: Optimizer | None = None, norm_type: float = 2.0) -> Tensor:
        """The norm of the averaged gradients of an optimizer's parameters, or of all, without a gather.

        Call it on every rank, for example in `on_before_optimizer_step`.
        """
        if self._stepping is None:
            raise RuntimeError("`gradient_norm` is available only during `fit`.")
        return self._local_gradients(optimizer).norm(float(norm_type)).float()

    @override
    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Layers start on the CPU, or on the meta device: the whole model may not fit on the GPU."""
        with (
            torch.device("meta") if empty_init else nullcontext(),
            self.precision_plugin.tensor_init_context(),
        ):
            yield

    @override
    def setup(self, trainer: Trainer) -> None:
        assert self.model is not None
        # SyncBatchNorm replaces modules, which must happen before sharding, whichever call comes first.
        if self._layer_sync is not None and ShardedModel.of(self.model) is None:
            for sharded in hand_back.sharded_models_in(self.model):
                sharded.make_whole()
            self.model = self._layer_sync.apply(self.model)
        with ExitStack() as undo:
            override_on(self, "_layer_sync", None, undo)
            super().setup(trainer)

    @override
    def _goes_on_with(self, sharded: hand_back.ShardedInPlace) -> bool:
        return sharded is ShardedModel.of(self._module)

    @override
    def _set_up_model(self, trainer: Trainer, model: nn.Module) -> None:
        assert self._control is not None and self._transport is not None
        settings, fitting = self._settings(), trainer.state.fn == TrainerFn.FITTING
        limits.check_settings(settings)
        sharded = ShardedModel.of(model) or self._shard(model, settings)
        limits.check_unchanged(sharded.settings, settings)
        transport = self._transport
        if settings.mesh.shard < self.world_size:
            group = sharded.team.mesh.get_group("shard")
            transport = open_transport(self._transport_name, group, self.root_device, self.traffic)
        sharded.connect(self._control, transport, self._transport)
        if settings.mesh.tensor > 1:
            reduce_scalars_on_read(partial(self._meet, Intent.REDUCE), self._undo)
            tensor_parallel.share_random_state(sharded.team.mesh.get_group("tensor"), self.root_device)
        for block in sharded.blocks if self._compile is not None else ():
            # Not the call, which holds `fully_shard`'s hooks. So equal blocks share one graph.
            override_on(block, "forward", Compiled(block.forward, self._compile or {}), self._undo)
        if fitting:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        buffers = BufferSync(model, self._control, self.root_device, True)
        override_on(self, "_buffers", buffers, self._undo)
        if fitting:
            adapt_precision(self.precision_plugin, self._local_gradients, self._undo)
            override_on(self, "_stepping", Stepping(sharded, buffers, self._undo), self._undo)
            override_on(sharded.team, "is_fitting", True, self._undo)
            if not self._module.automatic_optimization or is_overridden("backward", self._module):
                watch_backwards(self._control, sharded.note_failed_backward, self._undo)
            self._watch_optimizers()

    def _settings(self) -> Settings:
        mesh = choose_mesh(
            self.sharding_strategy,
            self._mesh_shape,
            self.tensor_parallel_size,
            self.num_nodes,
            self.num_processes,
        )
        return Settings(
            mesh=mesh,
            device=self.root_device,
            precision=self.precision_plugin.precision,
            reshard_after_forward=self.sharding_strategy in ("FULL_SHARD", "HYBRID_SHARD"),
            cpu_offload=self._cpu_offload,
            float8=self._float8,
        )

    def _shard(self, model: nn.Module, settings: Settings) -> ShardedModel:
        assert self._control is not None and dist.group.WORLD is not None
        self._control.meet(Intent.SET_UP)
        require_same(self._control, "models", [describe(*named) for named in shared_tensors(model)])
        limits.check_model(model)
        limits.refuse_shards_as_data()
        blocks = find_blocks(model, self._wrap_policy)
        styles = tensor_parallel.resolve_plan(model, self._plan, self.tensor_parallel_size)
        if settings.precision == "64-true":
            self.precision_plugin.convert_module(model)
        if meta.has_meta_tensors(model):
            group = self._control.group if self._cpu_offload else dist.group.WORLD
            device = torch.device("cpu") if self._cpu_offload else self.root_device
            self._uninitialised = meta_start.materialise(model, blocks, group, device)
        mesh = open_mesh(dist.group.WORLD, self.root_device.type, settings.mesh, self._timeout)
        sharded = shard_model(model, blocks, styles, settings, mesh)
        per_rank = ignored_ids(model)
        broadcast_tensors(
            (b for b in model.buffers() if id(b) not in per_rank), dist.group.WORLD, self.root_device
        )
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
        self._sharded.backward(partial(plugin.backward, closure_loss, module, optimizer, *args, **kwargs))
        closure_loss = plugin.post_backward(closure_loss, module)
        self.post_backward(closure_loss)
        return closure_loss

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._sharded.evaluation_step(partial(super().validation_step, *args, **kwargs))

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._sharded.evaluation_step(partial(super().test_step, *args, **kwargs))

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._sharded.evaluation_step(partial(super().predict_step, *args, **kwargs))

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
    def _before_saving(self) -> None:
        super()._before_saving()
        if self._buffers is not None:
            self._buffers.sync_for_saving()

    @override
    def on_exception(self, exception: BaseException) -> None:
        limits.explain(exception)
        super().on_exception(exception)

    @override
    def teardown(self) -> None:
        model = self.lightning_module
        if model is None or (sharded := ShardedModel.of(model)) is None:
            return super().teardown()
        control, unshards = self._control, self._unshard_after_run and not self._failed
        sharded.forget_failure()
        forget_assignments()
        if not self._failed and control is not None:
            self._check_writes()  # also since ranks that have more batches still need this one's shards
            sharded.release()
            if self._unshard_after_run is None:
                unshards = hand_back.weights_fit(model, self.num_processes, control)
            if unshards and hand_back.optimizers_should_be_whole(
                model, self.optimizers, self.num_processes, control
            ):
                for optimizer in self.optimizers:
                    make_state_whole(unwrap(optimizer))
        if control is not None:
            control.routine.forget()
        sharded.free_buffers()
        with ExitStack() as undo:
            if unshards:
                self._undo.close()  # first, since the modules are about to get new attribute dicts
                sharded.make_whole()
            else:  # Lightning would move the shards off their device, and replace SyncBatchNorm modules
                override_on(model, "cpu", lambda: model, undo)
                override_on(self, "_layer_sync", None, undo)
            undo.callback(setattr, self, "optimizers", self.optimizers)
            self.optimizers = []
            super().teardown()
        if not unshards:
            self._keep_serving()

    def _check_writes(self) -> None:
        assert self._control is not None
        self.barrier()
        self._control.consistency.check(self._control)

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
        optimized = [] if optimizer is None else parameters_of(unwrap(optimizer))
        sharded.settle_gradients(optimized)
        self._meet(Intent.USE_GRADIENTS)
        sharded.team.changes += 1
        assert self._buffers is not None
        self._buffers.note_step()  # which an overflow may yet prevent
        params = sharded.parameters() if optimizer is None else optimized
        return shards.local_gradients(params, sharded.team, sharded.per_rank)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_stepping": None, "_buffers": None}
