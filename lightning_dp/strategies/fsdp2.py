"""What the shared checkpoint layer needs to know about a model of DTensors.

The strategy: it shards the model once, and tells the sharded model where Lightning's loop is.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dp import _values
from lightning_dp._compat.lightning import Path, Trainer, TrainerFn, is_overridden
from lightning_dp._compat.patches import override_on
from lightning_dp._values import Count, NoneWord
from lightning_dp.checkpoint import names
from lightning_dp.comm.control import Op
from lightning_dp.comm.groups import open_transport
from lightning_dp.comm.messages import broadcast_tensors, map_leaves
from lightning_dp.engine.clipping import LocalGradients
from lightning_dp.engine.interop.failed_backward import watch_backwards
from lightning_dp.engine.interop.param_data import forget_assignments
from lightning_dp.engine.registry import (
    BufferSync,
    describe,
    ignored_ids,
    parameters_of,
    require_same,
    shared_tensors,
)
from lightning_dp.fsdp2 import tensor_parallel
from lightning_dp.fsdp2.model import Compiled, ShardedModel
from lightning_dp.fsdp2.optimizer import Stepping, unsharded
from lightning_dp.fsdp2.settings import (
    ShardingSettings,
    choose_mesh,
    compile_options,
    mesh_shape,
    offloads,
    open_mesh,
    refuse_unless_none,
    require_torchao,
    sharding_strategy_name,
)
from lightning_dp.fsdp2.shard import Former, Shard, View
from lightning_dp.fsdp2.sharding import (
    check_model,
    check_settings,
    check_unchanged,
    explain_failure,
    materialise_by_block,
    refuse_shards_as_data,
    shard_model,
)
from lightning_dp.fsdp2.state import as_plain_dtensor, local_gradients, make_state_whole, optimizer_state_for
from lightning_dp.fsdp2.tensor_parallel import reduce_scalars_on_read
from lightning_dp.loop.precision import adapt_precision, unwrap
from lightning_dp.model.after_run import (
    ShardedInPlace,
    optimizers_should_be_whole,
    sharded_models_in,
    weights_fit,
)
from lightning_dp.model.meta_init import has_meta_tensors
from lightning_dp.model.policies import Policy, check_policy, find_blocks
from lightning_dp.strategies.base import CheckpointingStrategy


class DTensorCheckpointing(CheckpointingStrategy):
    _shards_weights = True

    @override
    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        collect = getattr(self.launcher, "_collect_rank_zero_results", None)
        if collect is not None and trainer.state.fn == TrainerFn.FITTING:
            # For the rest of this spawned process's life, which ends with that call.
            vars(self.launcher)["_collect_rank_zero_results"] = partial(
                self._send_whole_weights_home, collect
            )

    @override
    def _before_saving(self) -> None:
        assert self._control is not None
        self._control.consistency.check(self._control)

    @override
    def _is_sharded(self, optimizer: Optimizer) -> bool:
        return optimizer not in unsharded

    @override
    def _is_sharded_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, Shard | View | Former)

    @override
    def _local_weights(self) -> dict[str, Any]:
        return {name: as_plain_dtensor(value) for name, value in super()._local_weights().items()}

    @override
    def _load_weights(self, state_dict: Mapping[str, Any], strict: bool) -> None:
        with ExitStack() as undo:
            if (sharded := ShardedModel.of(self._module)) is not None:
                override_on(sharded.context, "is_loading", True, undo)  # so each rank reads only its part
            super()._load_weights(state_dict, strict)

    @override
    def _local_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return map_leaves(lambda _, value: as_plain_dtensor(value), optimizer.state_dict())

    @override
    def _load_optimizer_state(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        if optimizer in unsharded:
            optimizer.load_state_dict(
                map_leaves(lambda _, x: x.clone() if isinstance(x, Tensor) else x, state_dict)
            )
            return
        params = dict(zip(names.keys_of(state_dict), parameters_of(optimizer), strict=True))

        def place(key: Any) -> Any:
            return map_leaves(
                lambda _, value: optimizer_state_for(params.get(key), value), state_dict["state"][key]
            )

        optimizer.load_state_dict({**state_dict, "state": {key: place(key) for key in state_dict["state"]}})

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any = None
    ) -> None:
        if (sharded := ShardedModel.of(self._module)) is None:
            return super().save_checkpoint(checkpoint, filepath, storage_options)
        self._copy_strays(checkpoint)  # first, since from here on no rank may read a shard
        with ExitStack() as undo:
            override_on(sharded.context, "is_saving", True, undo)
            super().save_checkpoint(checkpoint, filepath, storage_options)

    @property
    def _sharded(self) -> ShardedModel:
        sharded = ShardedModel.of(self._module)
        assert sharded is not None
        return sharded

    def _send_whole_weights_home(self, collect: Callable[..., Any], *args: Any) -> Any:
        """The spawn launcher hands `state_dict()` to the main process, whose model is not sharded."""
        weights = self._store.gather(self._local_weights(), self._negotiated_control(Op.SAVE_CHECKPOINT))
        with ExitStack() as undo:
            override_on(self._module, "state_dict", lambda: weights, undo)
            return collect(*args)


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
        refuse_unless_none(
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
        self.sharding_strategy = sharding_strategy_name(sharding_strategy)
        self._mesh_shape = mesh_shape(device_mesh, self.sharding_strategy)
        self._cpu_offload = offloads(cpu_offload)
        self._compile = compile_options(compile)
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
            for sharded in sharded_models_in(self.model):
                sharded.make_whole()
            self.model = self._layer_sync.apply(self.model)
        with ExitStack() as undo:
            override_on(self, "_layer_sync", None, undo)
            super().setup(trainer)

    @override
    def _goes_on_with(self, sharded: ShardedInPlace) -> bool:
        return sharded is ShardedModel.of(self._module)

    @override
    def _set_up_model(self, trainer: Trainer, model: nn.Module) -> None:
        assert self._control is not None and self._transport is not None
        settings, fitting = self._settings(), trainer.state.fn == TrainerFn.FITTING
        check_settings(settings)
        sharded = ShardedModel.of(model) or self._shard(model, settings)
        check_unchanged(sharded.settings, settings)
        transport = self._transport
        if settings.mesh.shard < self.world_size:
            group = sharded.context.mesh.get_group("shard")
            transport = open_transport(self._transport_name, group, self.root_device, self.traffic)
        sharded.connect(self._control, transport, self._transport)
        if settings.mesh.tensor > 1:
            reduce_scalars_on_read(partial(self._negotiate, Op.REDUCE), self._undo)
            tensor_parallel.share_random_state(sharded.context.mesh.get_group("tensor"), self.root_device)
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
            override_on(sharded.context, "is_fitting", True, self._undo)
            if not self._module.automatic_optimization or is_overridden("backward", self._module):
                watch_backwards(self._control, sharded.note_failed_backward, self._undo)
            self._watch_optimizers()

    def _settings(self) -> ShardingSettings:
        mesh = choose_mesh(
            self.sharding_strategy,
            self._mesh_shape,
            self.tensor_parallel_size,
            self.num_nodes,
            self.num_processes,
        )
        return ShardingSettings(
            mesh=mesh,
            device=self.root_device,
            precision=self.precision_plugin.precision,
            reshard_after_forward=self.sharding_strategy in ("FULL_SHARD", "HYBRID_SHARD"),
            cpu_offload=self._cpu_offload,
            float8=self._float8,
        )

    def _shard(self, model: nn.Module, settings: ShardingSettings) -> ShardedModel:
        assert self._control is not None and dist.group.WORLD is not None
        self._control.negotiate(Op.SET_UP)
        require_same(self._control, "models", [describe(*named) for named in shared_tensors(model)])
        check_model(model)
        refuse_shards_as_data()
        blocks = find_blocks(model, self._wrap_policy)
        styles = tensor_parallel.resolve_plan(model, self._plan, self.tensor_parallel_size)
        if settings.precision == "64-true":
            self.precision_plugin.convert_module(model)
        if has_meta_tensors(model):
            group = self._control.group if self._cpu_offload else dist.group.WORLD
            device = torch.device("cpu") if self._cpu_offload else self.root_device
            self._uninitialised = materialise_by_block(model, blocks, group, device)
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
        explain_failure(exception)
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
                unshards = weights_fit(model, self.num_processes, control)
            if unshards and optimizers_should_be_whole(
                model, list(map(unwrap, self.optimizers)), self.num_processes, control
            ):
                for optimizer in self.optimizers:
                    make_state_whole(unwrap(optimizer))
        if control is not None:
            control.schedule.forget()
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
        self._negotiate(Op.USE_GRADIENTS)
        sharded.context.changes += 1
        assert self._buffers is not None
        self._buffers.note_step()  # which an overflow may yet prevent
        params = sharded.parameters() if optimizer is None else optimized
        return local_gradients(params, sharded.context, sharded.per_rank)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_stepping": None, "_buffers": None}
