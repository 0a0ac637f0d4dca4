"""The parameters that `fully_shard` cannot take, or never saw. Each rank has all of them, as under DDP."""

import weakref
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from lightning_dp.comm.broadcast import broadcast_tensors
from lightning_dp.comm.control import Intent, Request
from lightning_dp.engine.registry import describe, ignored_ids, require_same, sharing_memory
from lightning_dp.strategies.fsdp2.agreement import Job, fingerprint
from lightning_dp.strategies.fsdp2.shard import Shard, current
from lightning_dp.strategies.fsdp2.spread import Team


def unshardable(model: nn.Module) -> list[nn.Parameter]:
    params = list(model.parameters())
    shared = sharing_memory(param for param in params if param.layout == torch.strided) | ignored_ids(model)
    for module in model.modules():
        is_sparse_table = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        if is_sparse_table or isinstance(module, torch.jit.ScriptModule):
            shared.update(map(id, module.parameters()))
    return [
        param
        for param in params
        if id(param) in shared
        or is_subclass(param)
        or not param.is_floating_point()
        or param.ndim == 0
        or param.numel() == 0
        or param.layout != torch.strided
    ]


def is_subclass(param: Tensor) -> bool:
    """A DTensor could not keep its class."""
    return type(param) is not nn.Parameter and issubclass(type(param), nn.Parameter)


class Replicated:
    """`.grad` holds an average plus this rank's newer gradients, so averaging it again is always right."""

    def __init__(self, team: Team, on_gradient: Callable[[], None]) -> None:
        self.params: list[Tensor] = []
        self.hooks = ExitStack()
        self._team = team
        self._on_gradient = on_gradient
        self._averaged: dict[int, weakref.ref[Tensor] | None] = {}
        """By a parameter's id, its gradient if that is the same on all ranks."""

    def add(self, params: Iterable[Tensor]) -> None:
        for param in params:
            self.params.append(param)
            self._averaged[id(param)] = None
            if param.is_leaf and (param.is_floating_point() or param.is_complex()):
                required = param.requires_grad  # it may be thawed later
                self.hooks.enter_context(
                    param.requires_grad_().register_post_accumulate_grad_hook(self._note_gradient)
                )
                param.requires_grad_(required)

    def discover(self, candidates: Iterable[Tensor], per_rank: Collection[int]) -> None:
        """Add those that are new, with rank 0's values."""
        candidates = (param for param in candidates if id(param) not in per_rank) if per_rank else candidates
        plain = (
            param for param in candidates if type(param) is not Shard and type(current(param)) is not Shard
        )
        new = list({id(param): param for param in plain if id(param) not in self._averaged}.values())
        if new:
            control = self._team.agreement.control
            control.meet(Intent.CHANGE_LAYOUT)
            require_same(control, "new parameters", [describe("a parameter", param) for param in new])
            broadcast_tensors(new, control.device_group, self._team.settings.device)
            self.add(new)

    def average(self) -> None:
        if any(fresh := self._fresh()):
            self.serve(self._team.agreement.ask(Job.AVERAGE_REPLICATED, detail=fingerprint(fresh)))

    @torch.no_grad()
    def serve(self, requests: list[Request]) -> None:
        wanted = self._team.agreement.union(self._fresh(), requests)
        params = [param for param, flag in zip(self.params, wanted, strict=True) if flag]
        if not params:
            return
        kinds = self._team.agreement.control.maximum([_density(param.grad) for param in params])
        dense: dict[torch.dtype, list[Tensor]] = {}
        with torch.inference_mode(False), torch.no_grad():
            for param, kind in zip(params, kinds, strict=True):
                if kind == _SPARSE:
                    param.grad = self._sparse_mean(param)
                else:
                    param.grad = torch.zeros_like(param) if param.grad is None else param.grad.to_dense()
                    dense.setdefault(param.grad.dtype, []).append(param.grad)
                self._averaged[id(param)] = weakref.ref(param.grad)
            for gradients in dense.values():
                device = self._team.settings.device
                flat = torch.cat([gradient.reshape(-1).to(device) for gradient in gradients])
                means = self._team.average(flat).split([gradient.numel() for gradient in gradients])
                for gradient, mean in zip(gradients, means, strict=True):
                    gradient.copy_(mean.view(gradient.shape))

    def _sparse_mean(self, param: Tensor) -> Tensor:
        control = self._team.agreement.control
        own = None if param.grad is None else param.grad.coalesce()
        parts = filter(None, control.share_all(None if own is None else (own.indices(), own.values())))
        indices, values = zip(*((i.to(param.device), v.to(param.device)) for i, v in parts), strict=True)
        return torch.sparse_coo_tensor(
            torch.cat(indices, 1), torch.cat(values) / control.world_size, param.shape, check_invariants=False
        ).coalesce()

    def _fresh(self) -> list[bool]:
        return [
            param.grad is not None
            and ((known := self._averaged[id(param)]) is None or known() is not param.grad)
            for param in self.params
        ]

    def _note_gradient(self, param: Tensor) -> None:
        self._averaged[id(param)] = None
        self._on_gradient()


_MISSING, _SPARSE, _DENSE = range(3)


def _density(gradient: Tensor | None) -> int:
    return _MISSING if gradient is None else _SPARSE if gradient.is_sparse else _DENSE
