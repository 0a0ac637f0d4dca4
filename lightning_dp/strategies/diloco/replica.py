"""How one replica trains: under the engine, or, if it is a single rank, as plain Lightning does."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dp import _values
from lightning_dp._values import Count
from lightning_dp.engine.local_gradients import LocalGradients
from lightning_dp.engine.registry import parameters_of, shared_tensors
from lightning_dp.engine.step import Stepper
from lightning_dp.engine.weights import needs_master
from lightning_dp.strategies._lightning import Trainer, TrainerFn, optimizers_to_device
from lightning_dp.strategies.checkpointing import CheckpointingStrategy
from lightning_dp.strategies.precision import adapt_precision, unwrap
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
            Stepper.release_previous(unwrap(optimizer))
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
