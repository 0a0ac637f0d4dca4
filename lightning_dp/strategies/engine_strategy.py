"""The strategy behind DDP and ZeRO: it tells the engine where Lightning's loop is."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.engine import Engine
from lightning_dp.strategies import arguments
from lightning_dp.strategies._lightning import Path, Trainer, TrainerFn, optimizers_to_device
from lightning_dp.strategies.base import BaseStrategy
from lightning_dp.strategies.precision import adapt_precision, unwrap

PRIVATE_KEY = "lightning_dp"
FORMAT_VERSION = 1


class EngineStrategy(BaseStrategy):
    """
    Args:
        bucket_cap_mb: The size of a bucket, in MiB. A larger tensor gets a bucket of its own.
        overlap: Whether to reduce gradients during backward, and to gather weights during the next forward.
        compression: How gradients are encoded on the wire. Only None, uncompressed, exists.
        fp32_gradients: Whether to accumulate and send the gradients of 16-bit parameters in fp32.
        broadcast_buffers: Whether rank 0's buffers replace the others' at the start and at every step.
        forward_sync_buffers: If given, it decides about every step, as in torch's DDP.
    """

    def __init__(
        self,
        *,
        bucket_cap_mb: float | None = 25,
        overlap: bool = True,
        compression: str | None = None,
        fp32_gradients: bool = False,
        broadcast_buffers: bool | None = True,
        forward_sync_buffers: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        arguments.one_of("compression", compression, [None])
        cap = 25 if bucket_cap_mb is None else arguments.positive("bucket_cap_mb", bucket_cap_mb, "MiB")
        arguments.one_of("broadcast_buffers", broadcast_buffers, (True, False, None))
        arguments.one_of("forward_sync_buffers", forward_sync_buffers, (True, False, None))
        self._share_buffers_at_start = broadcast_buffers is not False or forward_sync_buffers is not None
        self._config = EngineConfig(
            bucket_cap_bytes=int(cap * 2**20),
            overlap=arguments.flag("overlap", overlap),
            fp32_gradients=arguments.flag("fp32_gradients", fp32_gradients),
            sync_buffers=self._share_buffers_at_start and forward_sync_buffers is not False,
        )
        self._engine: Engine | None = None
        """Set while fitting."""
        self._last_engine: Engine | None = None
        """Also set afterwards, when it can still write the optimizers' state."""

    @torch.compiler.disable
    def gradient_norm(self, optimizer: Optimizer | None = None, norm_type: float = 2.0) -> Tensor:
        """The norm of the averaged gradients of an optimizer's parameters, or of all, without a gather.

        Call it on every rank, for example in `on_before_optimizer_step`.
        """
        if self._engine is None:
            raise RuntimeError("`gradient_norm` is available only during `fit`.")
        gradients = self._engine.local_gradients(None if optimizer is None else unwrap(optimizer))
        return gradients.norm(float(norm_type)).float()

    @override
    def _set_up_model(self, trainer: Trainer, model: nn.Module) -> None:
        assert self._control is not None and self._transport is not None
        self._broadcast_model(model, self._share_buffers_at_start)
        unrounded = {id(param): param.data for param in model.parameters()}
        dtypes = {id(param): param.dtype for param in model.parameters()}
        self.precision_plugin.convert_module(model)
        unrounded = {
            id(p): unrounded[id(p)] for p in model.parameters() if dtypes.get(id(p), p.dtype) != p.dtype
        }
        self.model_to_device()
        if trainer.state.fn != TrainerFn.FITTING:
            self.setup_precision_plugin()
            return
        self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        optimizers_to_device(self.optimizers, self.root_device)
        engine = Engine(
            model, list(map(unwrap, self.optimizers)), self._config, self._control, self._transport
        )
        self._engine = self._last_engine = engine
        engine.refresh()
        engine.store.load_masters(unrounded)
        adapt_precision(self.precision_plugin, engine.local_gradients, self._undo)

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._engine is not None:
            self._engine.before_batch([unwrap(optimizer) for optimizer in self.optimizers])

    @override
    @torch.compiler.disable
    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        plugin, module = self.precision_plugin, self.lightning_module
        assert module is not None
        closure_loss = plugin.pre_backward(closure_loss, module)
        with self._engine.backward() if self._engine is not None else nullcontext():
            plugin.backward(closure_loss, module, optimizer, *args, **kwargs)
        return plugin.post_backward(closure_loss, module)

    @override
    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self._engine.no_sync() if self._engine is not None else nullcontext():
            yield

    @override
    def on_validation_start(self) -> None:
        if self._engine is not None:
            self._engine.sync_buffers()

    @override
    def on_train_end(self) -> None:
        if self._engine is not None:
            self._engine.sync_buffers()

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self._last_engine is None:
            return super().optimizer_state(optimizer)
        self._shorten_patience_after_an_error()
        return self._last_engine.optimizer_state_dict(unwrap(optimizer))

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any = None
    ) -> None:
        if self._last_engine is not None and "optimizer_states" in checkpoint:
            checkpoint[PRIVATE_KEY] = {"format_version": FORMAT_VERSION, **self._last_engine.state_dict()}
        super().save_checkpoint(checkpoint, filepath, storage_options)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self._engine is not None:
            self._engine.refresh()
            if private := checkpoint.get(PRIVATE_KEY):
                if private["format_version"] > FORMAT_VERSION:
                    raise ValueError(
                        f"The checkpoint has format version {private['format_version']}, but this "
                        f"lightning_dp reads up to {FORMAT_VERSION}. Upgrade the package."
                    )
                self._engine.load_state_dict(private)
        super().load_optimizer_state_dict(checkpoint)

    @override
    def teardown(self) -> None:
        if self._engine is not None:
            engine, self._engine = self._engine, None
            engine.close(peers_are_alive=not self._failed)
        super().teardown()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_engine": None, "_last_engine": None}
