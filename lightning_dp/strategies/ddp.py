"""`BucketedDDPStrategy`, and its base `EngineStrategy`, which tells the engine where Lightning's loop is."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dp import _values
from lightning_dp._compat.lightning import (
    Accelerator,
    CheckpointIO,
    ClusterEnvironment,
    Precision,
    Trainer,
    TrainerFn,
    is_overridden,
    optimizers_to_device,
)
from lightning_dp._compat.patches import override_on
from lightning_dp._values import NoneWord
from lightning_dp.checkpoint.boxes import read_shard
from lightning_dp.checkpoint.names import plain_name
from lightning_dp.comm.codecs import Codec, resolve_codec
from lightning_dp.comm.control import ControlPlane
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.engine import Engine
from lightning_dp.engine.interop.failed_backward import watch_backwards
from lightning_dp.engine.interop.lazy import shape_lazy_tensors, without_lazy_tensors
from lightning_dp.engine.offload import OffloadTargets
from lightning_dp.engine.optimizer import ManagedOptimizer
from lightning_dp.engine.quantised.module import move_quantised
from lightning_dp.engine.quantised.weights import without_quantised
from lightning_dp.engine.zero3.module import emptied, local_state_dict
from lightning_dp.engine.zero3.units import Unsharder, unit_of
from lightning_dp.loop.checkpointing import TrainingState
from lightning_dp.loop.precision import unwrap, watch_loss_scale
from lightning_dp.model.meta_init import has_meta_tensors, materialise
from lightning_dp.model.policies import Policy, find_blocks
from lightning_dp.strategies.arguments import taken_by
from lightning_dp.strategies.base import BaseStrategy


class EngineState(TrainingState):
    """The state of a run under DDP or ZeRO, as far as this rank holds it."""

    _strategy: "EngineStrategy"

    @override
    def before_saving(self) -> None:
        if self._strategy._engine is not None:
            self._strategy._engine.before_saving()
        ManagedOptimizer.compare_writes(list(map(unwrap, self._strategy.optimizers)))

    @override
    def is_sharded(self, optimizer: Optimizer) -> bool:
        return ManagedOptimizer.is_sharded(optimizer)

    @override
    def local_weights(self) -> dict[str, Any]:
        return local_state_dict(self.module)

    @override
    def local_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return ManagedOptimizer.local_state_dict(optimizer)

    @override
    def local_extras(self) -> dict[str, Any]:
        return {} if self._strategy._last_engine is None else self._strategy._last_engine.local_extras()

    @override
    def load_weights(self, state_dict: Mapping[str, Any], strict: bool) -> None:
        with ExitStack() as undo:
            if self._strategy._unsharder is not None:
                override_on(self._strategy._unsharder.edits, "are_from_a_checkpoint", True, undo)
            super().load_weights(state_dict, strict)
        if self._strategy._engine is not None:  # weights that were saved in fp32 are masters too
            saved = {id(p): state_dict[n] for n, p in self.module.named_parameters() if n in state_dict}
            self._strategy._engine.store.load_masters(saved)

    @override
    def load_optimizer_state(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        ManagedOptimizer.load_state_dict(optimizer, state_dict)

    @override
    def load_extras(self, extras: dict[str, Any]) -> None:
        if self._strategy._engine is not None:
            self._strategy._engine.load_extras(extras)


class EngineStrategy(BaseStrategy):
    """The base of DDP, ZeRO and DiLoCo. It makes an `Engine` for each fit, and calls it from hooks.

    Args:
        bucket_cap_mb: The size of a bucket, in MiB. A larger tensor gets a bucket of its own. At stage 3 each
            block is one bucket. At stage 2 on CPUs without compression, a bucket is also at most an eighth
            of the model or 4 MiB, whichever is more, which saves memory.
        overlap: Whether to reduce gradients during backward, and to gather weights during the next forward.
        compression: How gradients are encoded on the wire: "bf16", "fp16", "fp8", "int8", "int4", "topk",
            "powersgd" or a `lightning_dp.compression.Codec`. None sends them as they are. Stage 3 refuses
            "topk" and "powersgd".
        fp32_gradients: Whether to accumulate and send the gradients of 16-bit parameters in fp32.
        broadcast_buffers: Whether rank 0's buffers replace the others': all at the start, and the persistent
            ones before validation and before the forward that follows a step.
        forward_sync_buffers: If False, buffers are broadcast only at the start, as in torch's DDP.
    """

    _state_class: type[TrainingState] = EngineState

    def __init__(
        self,
        *,
        bucket_cap_mb: float | NoneWord | None = 25,
        overlap: bool = True,
        compression: Codec | str | None = None,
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
        super().__init__(**taken_by(BaseStrategy, locals()), **kwargs)
        cap = 25 if _values.optional(bucket_cap_mb) is None else bucket_cap_mb
        broadcast_buffers = _values.optional_flag("broadcast_buffers", broadcast_buffers)
        forward_sync_buffers = _values.optional_flag("forward_sync_buffers", forward_sync_buffers)
        self._share_buffers_at_start = broadcast_buffers is not False or forward_sync_buffers is not None
        self._config = EngineConfig(
            bucket_cap_bytes=int(_values.positive("bucket_cap_mb", cap, "MiB", most=1e12) * 2**20),
            overlap=_values.flag("overlap", overlap),
            codec=resolve_codec(compression),
            fp32_gradients=_values.flag("fp32_gradients", fp32_gradients),
            sync_buffers=self._share_buffers_at_start and forward_sync_buffers is not False,
        )
        self._wrap_policy: Policy = None
        self._last_optimizers: tuple[list[Optimizer], list[Optimizer]] = ([], [])
        """The Trainer's optimizers in the last batch, with and without Lightning's wrappers."""
        self._engine_control: ControlPlane | None = None
        """Under DiLoCo it spans one replica, while `_control` may span all."""
        self._unsharder: Unsharder | None = None
        self._offload: OffloadTargets | None = None
        self._engine: Engine | None = None
        """Set while fitting."""
        self._last_engine: Engine | None = None
        """The engine of the last fit, from which a later checkpoint takes masters and residuals."""

    @override
    def setup_distributed(self) -> None:
        super().setup_distributed()
        assert self._control is not None and self._transport is not None
        self._engine_control = self._control
        self._offload = OffloadTargets.of(self._config, self.root_device)

    @override
    def _common_settings(self, trainer: Trainer) -> dict[str, Any]:
        return super()._common_settings(trainer) | {"compression": repr(self._config.codec)}

    @override
    def _set_up_model(self, trainer: Trainer, model: nn.Module) -> None:
        with without_lazy_tensors(model):
            self._share_model(model)
        unrounded = self._cast_and_move(model)
        if trainer.state.fn != TrainerFn.FITTING:
            self.setup_precision_plugin()
            if self._is_zero3:
                self._start_engine(model, []).close(peers_are_alive=True)  # the `Unsharder` goes on alone
            return
        self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        optimizers_to_device(self.optimizers, self.root_device)
        if self._shards_state:  # again, since `configure_optimizers` saw the weights on their device
            self._earlier_views.note(model)
        self._engine = self._last_engine = self._start_engine(model, self.optimizers)
        self._engine.is_manual = not self._module.automatic_optimization
        if self._engine.is_manual or is_overridden("backward", self._module):
            assert self._engine_control is not None
            watch_backwards(self._engine_control, self._engine.note_failed_backward, self._undo)
        self._engine.store.load_masters(unrounded)
        self._expose_gradients(self._engine.local_gradients)
        watch_loss_scale(self.precision_plugin, self._engine.compression.follow_loss_scale, self._undo)

    def _share_model(self, model: nn.Module) -> None:
        """Give every rank the values that rank 0 has."""
        if has_meta_tensors(model):
            self._uninitialised = materialise(model, self.root_device)
        self._broadcast_model(model, self._share_buffers_at_start)

    def _cast_and_move(self, model: nn.Module) -> dict[int, Tensor]:
        """Cast the model and move it. Return the values from before the cast, by id, for the fp32 masters."""
        move_quantised(model, self.root_device)
        sharded = {id(param) for param in model.parameters() if unit_of(param) is not None}
        with without_quantised(model), emptied(model):
            before = {id(p): p.data for p in model.parameters() if id(p) not in sharded}
            self.precision_plugin.convert_module(model)
            cast = [id(p) for p in model.parameters() if id(p) in before and before[id(p)].dtype != p.dtype]
            before = {key: before[key] for key in cast}
            self.model_to_device()
        return before

    def _start_engine(self, model: nn.Module, optimizers: list[Optimizer]) -> Engine:
        assert self._engine_control is not None and self._transport is not None and self._offload is not None
        engine = Engine(
            model,
            list(map(unwrap, optimizers)),
            self._config,
            self._engine_control,
            self._transport,
            read_shard=read_shard,
            offload=self._offload,
            unsharder=self._unsharder,
            find_blocks=partial(find_blocks, policy=self._wrap_policy),
        )
        engine.refresh()
        return engine

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._engine is not None:
            if self.optimizers != self._last_optimizers[0]:
                self._last_optimizers = (list(self.optimizers), list(map(unwrap, self.optimizers)))
            self._engine.before_batch(self._last_optimizers[1])

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        config, has_peers = self._config, self._transport is not None and self._transport.world_size > 1
        splits = config.stage == 2 or (config.stage < 2 and config.overlap and has_peers)
        with self._watching_streams(), splitting_graphs(config.bucket_cap_bytes) if splits else nullcontext():
            return super().training_step(*args, **kwargs)

    @override
    def _evaluate(self, kind: str, step: Callable[[], Any]) -> Any:
        with self._watching_streams():
            return step()

    def _watching_streams(self) -> AbstractContextManager[None]:
        return nullcontext() if self._transport is None else self._transport.compute_streams.watching_forks()

    @override
    @torch.compiler.disable
    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        plugin, module = self.precision_plugin, self.lightning_module
        assert module is not None
        self.pre_backward(closure_loss)
        closure_loss = plugin.pre_backward(closure_loss, module)
        with self._engine.backward() if self._engine is not None else nullcontext():
            plugin.backward(closure_loss, module, optimizer, *args, **kwargs)
        closure_loss = plugin.post_backward(closure_loss, module)
        self.post_backward(closure_loss)
        return closure_loss

    @override
    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Accumulate gradients without communication, as far as the stage allows."""
        with self._engine.no_sync() if self._engine is not None else nullcontext():
            yield

    @override
    def _multiply_gradients(self, params: list[Tensor], factor: Tensor) -> None:
        assert self._engine is not None
        self._engine.store.gradients.multiply(params, factor)

    @override
    def on_validation_start(self) -> None:
        if self._engine is not None:
            self._engine.sync_and_verify()

    @override
    def on_train_end(self) -> None:
        if self._engine is not None:
            self._engine.sync_and_verify(all_buffers=True)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        shape_lazy_tensors(self._module, lambda name: checkpoint["state_dict"].get(plain_name(name)))
        super().load_model_state_dict(checkpoint, strict)

    @override
    def _finish_gathers(self) -> None:
        if self._engine is not None:
            self._engine.finish_gathers()

    @override
    def teardown(self) -> None:
        self._last_optimizers = ([], [])
        if self._engine is not None:
            engine, self._engine = self._engine, None
            if self._all_raised_alike or self.world_size == 1:
                engine.finish_gathers()
            engine.close(peers_are_alive=not self._failed)
        with ExitStack() as stack:
            for optimizer in self.optimizers:  # whose state Lightning moves to the CPU
                stack.enter_context(ManagedOptimizer.opened(unwrap(optimizer)))
            self._finalize_weights(stack)
            super().teardown()

    def _finalize_weights(self, during_teardown: ExitStack) -> None:
        """Decide what becomes of the weights, once the engine is closed."""

    def __getstate__(self) -> dict[str, Any]:
        of_a_run = dict.fromkeys(("_engine", "_last_engine", "_engine_control", "_unsharder", "_offload"))
        return {**super().__getstate__(), **of_a_run, "_last_optimizers": ([], [])}


class BucketedDDPStrategy(EngineStrategy):
    """Averages gradients in buckets while backward runs. Any optimizer works, and no flag is needed."""

    strategy_name = "ldp_ddp"


_FIRST_BUCKET_BYTES = 2**20  # Dynamo refuses a size below that of its own first part


@contextmanager
def splitting_graphs(bucket_bytes: int) -> Iterator[None]:
    """Have `torch.compile` split a graph into parts of about one bucket, as it does under torch's DDP.

    An unsplit graph delivers all its gradients at the end of its backward. Nothing would overlap that
    backward, and stage 2 would hold every gradient. Dynamo looks for an active DDP module and reads only its
    bucket size. `torch._dynamo.config.optimize_ddp` switches this off.
    """
    bucket_bytes = max(bucket_bytes, _FIRST_BUCKET_BYTES)
    ddp: Any = DistributedDataParallel  # torch's own DDP sets this variable in the same way
    usual, ddp._active_ddp_module = ddp._active_ddp_module, SimpleNamespace(bucket_bytes_cap=bucket_bytes)
    try:
        yield
    finally:
        ddp._active_ddp_module = usual
