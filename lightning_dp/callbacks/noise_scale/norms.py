"""Squared norms of a rank's own gradients and of the averaged ones, under each kind of strategy."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.parameter import is_lazy

from lightning_dp.callbacks.batch_size import data_parallel_ranks, ranks_per_step
from lightning_dp.engine.registry import parameters_of
from lightning_dp.strategies._lightning import Trainer
from lightning_dp.strategies.base import BaseStrategy


class Averaging:
    """The ranks that average their gradients in backward. They exchange a few numbers and nothing else."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._strategy: Any = trainer.strategy
        self._is_ours = isinstance(trainer.strategy, BaseStrategy)
        self.is_asynchronous = hasattr(trainer.strategy, "gradients_per_step")
        """If so, the ranks' gradients may be of different weights, and each rank is on its own here."""
        self.ranks = 1 if self.is_asynchronous else ranks_per_step(trainer)
        self.tensor_parallel_ranks = max(1, trainer.world_size // data_parallel_ranks(trainer))
        self._processes = self.ranks * self.tensor_parallel_ranks
        model: Any = trainer.model
        units: list[Any] = FullyShardedDataParallel.fsdp_modules(model)
        self._flat_units = [unit for unit in units if unit._flat_param is not None]

    def leaves(self) -> list[Tensor]:
        """The tensors that autograd hands this rank's own gradients to. Call it after the forward."""
        params = self._parameters()
        if self._flat_units:
            params = [unit._flat_param for unit in self._flat_units]
        elif not self._is_ours:  # `fully_shard` computes with gathered copies, and ignores the shards' hooks
            gathered = _gathered_copies(self._trainer.lightning_module)
            params = [gathered.get(id(param), param) for param in params]
        return [p for p in params if not is_lazy(p) and p.requires_grad]

    def is_deferred(self) -> bool:
        """Whether this backward ran under `no_sync`."""
        if (engine := getattr(self._strategy, "_engine", None)) is not None:
            return bool(engine.is_accumulating)
        return not getattr(self._strategy.model, "require_backward_grad_sync", True)

    def totals(self, own: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of the vector `own` over the ranks, and the squared norm of the sum of their gradients."""
        strategy, optimizers = self._strategy, self._trainer.optimizers
        if self._is_ours and (self._processes > 1 or getattr(strategy, "_engine", None) is not None):
            norms = [strategy.gradient_norm(o) for o in optimizers]  # a meeting, as the transport needs
            if self._processes > 1:
                own = strategy._transport.allocate(len(own), own.dtype).copy_(own)
                strategy._transport.all_reduce(own).wait()
            return own * self._processes, _sum_of_squares(norms, own.device) * self.ranks**2
        square = _sum_of_squares([_norm(*part) for part in self._averaged_gradients()], own.device)
        both = torch.cat([own, square.view(1) / self._processes])
        if self._processes > 1:
            dist.all_reduce(both)
        return both[:-1], both[-1] * self.ranks**2

    def _parameters(self) -> list[Tensor]:
        return list({id(p): p for o in self._trainer.optimizers for p in parameters_of(o)}.values())

    def _averaged_gradients(self) -> Iterable[tuple[Tensor, int]]:
        for unit in self._flat_units:
            if unit._flat_param.grad is not None:
                yield unit._flat_param.grad, unit.world_size if unit._handle.uses_sharded_strategy else 1
        for param in () if self._flat_units else self._parameters():
            if param.grad is not None:
                yield _local_part(param.grad)


class OwnGradients:
    """Takes the norm of each gradient as backward produces it, before anything is added to it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._hooks = ExitStack()
        self._norms: dict[int, Tensor] = {}
        self._in_parts: set[int] = set()
        """The leaves whose gradient comes in parts, as a shared weight's does under reentrant checkpoints."""
        self._sums: dict[int, Tensor] = {}
        self._has_missed_a_part = False

    def watch(self, leaves: list[Tensor]) -> None:
        """Only for one backward: `torch.autograd.grad` in a forward would call the hooks too."""
        self.close()
        for leaf in leaves:
            self._hooks.enter_context(leaf.register_hook(partial(self._on_gradient, id(leaf))))

    def collect(self) -> Tensor | None:
        """The squared norm, as a mean over tensor-parallel ranks. None if there was no gradient."""
        norms = [*self._norms.values(), *(_norm(*_local_part(total)) for total in self._sums.values())]
        flaw = math.nan if self._has_missed_a_part else 0.0
        self.close()
        return _sum_of_squares(norms, self._device) + flaw if norms else None

    def close(self) -> None:
        self._hooks.close()
        self._norms, self._sums, self._has_missed_a_part = {}, {}, False

    @torch.compiler.disable
    @torch.no_grad()
    def _on_gradient(self, key: int, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        if key in self._sums:
            self._sums[key] = _whole(self._sums[key]) + _whole(gradient)
        elif key in self._in_parts:
            self._sums[key] = gradient.clone()
        elif key in self._norms:  # the norm of a sum needs the parts: keep them from the next time on
            self._in_parts.add(key)
            self._has_missed_a_part = True
        else:
            self._norms[key] = _norm(*_local_part(gradient))


def _local_part(gradient: Tensor) -> tuple[Tensor, int]:
    """This rank's values, and into how many different parts the tensor is cut."""
    if not isinstance(gradient, DTensor):
        return gradient.coalesce()._values() if gradient.is_sparse else gradient, 1
    placements = [Replicate() if placement.is_partial() else placement for placement in gradient.placements]
    mesh = gradient.device_mesh
    pieces = math.prod(mesh.size(axis) for axis, p in enumerate(placements) if not p.is_replicate())
    if tuple(placements) != gradient.placements:
        gradient = gradient.redistribute(placements=placements)
    return gradient._local_tensor, pieces


def _norm(part: Tensor, pieces: int) -> Tensor:
    """So weighted that the mean of its square over the ranks is the whole tensor's."""
    norm = torch.linalg.vector_norm(part, dtype=torch.promote_types(part.dtype, torch.float32))
    return norm if pieces == 1 else norm * math.sqrt(pieces)


def _sum_of_squares(norms: list[Tensor], device: torch.device) -> Tensor:
    zero = torch.zeros((), dtype=torch.float32, device=device)
    return torch.stack([zero, *(norm.to(zero) for norm in norms)]).square().sum()


def _whole(gradient: Tensor) -> Tensor:
    return gradient.full_tensor() if isinstance(gradient, DTensor) else gradient.to_dense()


def _gathered_copies(model: nn.Module) -> dict[int, Tensor]:
    states = (module._get_fsdp_state() for module in model.modules() if isinstance(module, FSDPModule))
    groups = (state._fsdp_param_group for state in states if state._fsdp_param_group is not None)
    params = (param for group in groups for param in group.fsdp_params)
    return {id(p.sharded_param): p._unsharded_param for p in params if hasattr(p, "_unsharded_param")}
