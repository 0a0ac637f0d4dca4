"""Gradient reduction: for each unit's sharded parameters, and for the parameters that stay replicated."""

import weakref
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from operator import and_
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_collectives import foreach_reduce
from torch.distributed.fsdp._fully_shard._fsdp_common import DDPMeshInfo
from torch.distributed.tensor import DTensor

from lightning_dp.comm.control import Op, Request
from lightning_dp.comm.messages import broadcast_tensors
from lightning_dp.engine.interop.absent import is_absent
from lightning_dp.engine.interop.guard import can_guard
from lightning_dp.engine.quantised.weights import is_quantised
from lightning_dp.engine.reducer import cleared_differently
from lightning_dp.engine.registry import describe, ignored_ids, require_same, sharing_memory
from lightning_dp.fsdp2.collectives import UnitOp, fingerprint
from lightning_dp.fsdp2.distributed_values import MeshContext
from lightning_dp.fsdp2.shard import RAW_GRAD, Shard, bare, current
from lightning_dp.fsdp2.weight import FSDPWeight

_LAST = 2**32
_MISSING, _SPARSE, _DENSE = range(3)


class UnitReducer:
    """Reduce-scatters one unit's gradients, whichever of them each rank has. A missing one counts as zero."""

    def __init__(self, number: int, group: Any, weights: list[FSDPWeight], context: MeshContext) -> None:
        """`group` is `fully_shard`'s parameter group."""
        self._priority = priority_of(number)
        self._group = group
        self._weights = weights
        self._context = context
        self._post_backward, group.post_backward = group.post_backward, self._after_backward

    def reduce_leftovers(self) -> None:
        """Reduce the gradients that came after the unit's own backward, or without one."""
        for weight in self._weights:
            if weight.stray is not None or weight.own_gradient is not None:
                return self._reduce_now(self._negotiate(self._take()))

    def handle(self, requests: list[Request]) -> None:
        """Add zeros to other ranks' reduction. This rank's gradients may be half done, and come later."""
        used = self._union([False] * len(self._weights), self._held(), requests)
        self._reduce_now(self._completed([None] * len(used), used))

    def hold(self) -> list[Tensor]:
        """Add the newest gradients to those that wait for a reduction, in its dtype. Return them all."""
        for weight, gradient in zip(self._weights, self._take(), strict=True):
            dtype = self._group.mp_policy.reduce_dtype
            weight.stray = gradient if gradient is None or dtype is None else gradient.to(dtype)
        return [weight.stray for weight in self._weights if weight.stray is not None]

    def _after_backward(self, *_: Any) -> None:
        if self._context.holds_back_gradients:
            self.hold()
            return self._post_backward()
        gradients = self._negotiate(self._take())
        # `fully_shard` overlaps the reduction with backward, but takes one dtype, and gathered weights only.
        if len({param.orig_dtype for param in gradients}) == 1 and all(map(_whole_exists, gradients)):
            self._group._orig_dtype = next(iter(gradients)).orig_dtype
            self._group._reduce_dtype = None
            for param in list(gradients):
                param.unsharded_accumulated_grad = _as_gathered(param, gradients.pop(param))
        self._reduce_now(gradients)
        self._post_backward()

    def _take(self) -> list[Tensor | None]:
        """Take each weight's local gradient: that of its gathered copy, plus any stray one."""
        gradients: list[Tensor | None] = []
        for weight in self._weights:
            param, gradient = weight.param, weight.take_own_gradient()
            if gradient is not None:
                # `fully_shard` ignores the hooks of the parameter that user code holds.
                for hook in (param.sharded_param._backward_hooks or {}).values():
                    if (changed := hook(gradient)) is not None:
                        gradient = changed
                gradient = param._get_grad_inner_tensor(gradient)
            stray, weight.stray = weight.stray, None
            if stray is not None:
                gradient = stray if gradient is None else gradient + stray
            if gradient is not None and gradient.requires_grad:
                raise RuntimeError(
                    "`backward(create_graph=True)` leaves a graph on `.grad`, which sharding the gradient "
                    "would lose. Call `torch.autograd.grad(..., create_graph=True)`, or use "
                    "`strategy='ldp_ddp'`."
                )
            gradients.append(gradient)
        return gradients

    def _negotiate(self, gradients: list[Tensor | None]) -> dict[Any, Tensor]:
        """Agree with the other ranks on which gradients to reduce, and return those."""
        used = [gradient is not None for gradient in gradients]
        ordering = self._context.ordering
        if not any(used) or ordering.control.idle:  # An idle rank runs its step only for the others' sake.
            return {}
        requests = ordering.negotiate(UnitOp.REDUCE, self._priority, fingerprint(used + self._held()))
        return self._completed(gradients, self._union(used, self._held(), requests))

    def _held(self) -> list[bool]:
        """Return which shards already have a gradient, to which the new one is added."""
        with bare():
            return [RAW_GRAD.__get__(weight.param.sharded_param) is not None for weight in self._weights]

    def _union(self, used: list[bool], held: list[bool], requests: list[Request]) -> list[bool]:
        count = len(used)
        flags = self._context.ordering.union([*used, *held, *(not flag for flag in held)], requests)
        if any(map(and_, flags[count : 2 * count], flags[2 * count :])):
            raise cleared_differently(self._context.ordering.control)
        return flags[:count]

    def _completed(self, gradients: list[Tensor | None], anywhere: list[bool]) -> dict[Any, Tensor]:
        """Return a gradient in the reduction's dtype for each parameter that has one on any rank."""
        group, completed = self._group, {}
        self._context.changes += 1
        for param, gradient, wanted in zip(group.fsdp_params, gradients, anywhere, strict=True):
            dtype = group.mp_policy.reduce_dtype or param.orig_dtype
            if gradient is not None:
                is_ready = gradient.dtype == dtype and not gradient.is_sparse
                completed[param] = gradient if is_ready else gradient.to_dense().to(dtype)
            elif wanted:
                completed[param] = torch.zeros(param._orig_size, dtype=dtype, device=group.device)
        return completed

    def _reduce_now(self, gradients: dict[Any, Tensor]) -> None:
        """Reduce on the current stream, without touching `fully_shard`'s training state."""
        if not gradients:
            return
        group = self._group
        stream = group.device_handle.current_stream()
        stream.wait_stream(group.comm_ctx.reduce_scatter_stream)
        stream.wait_stream(group.comm_ctx.all_reduce_stream)
        replicas = group._all_reduce_process_group if isinstance(group.mesh_info, DDPMeshInfo) else None
        for dtype in dict.fromkeys(param.orig_dtype for param in gradients):
            params = [param for param in gradients if param.orig_dtype == dtype]
            with torch.inference_mode(False):
                foreach_reduce(
                    params,
                    [gradients.pop(param) for param in params],
                    reduce_scatter_group=group._reduce_scatter_process_group,
                    reduce_scatter_stream=stream,
                    reduce_scatter_comm=group._reduce_scatter_comm,
                    orig_dtype=dtype,
                    reduce_dtype=None,
                    device=group.device,
                    gradient_divide_factor=None,
                    all_reduce_group=replicas,
                    all_reduce_stream=stream,
                    all_reduce_grads=True,
                    partial_reduce_output=None,
                    all_reduce_hook=None,
                )
            for param in params:
                if param.grad_offload_event is not None:
                    param.grad_offload_event.synchronize()


def priority_of(number: int) -> int:
    """Map a unit's number to its priority, or the reverse.

    Later units go first, as in a backward, so that ranks whose graphs differ fall into step again.
    """
    return _LAST - number


def _whole_exists(param: Any) -> bool:
    return hasattr(param, "_unsharded_param")


def _as_gathered(param: Any, gradient: Tensor) -> Tensor:
    """Under tensor parallelism a gathered weight is still a DTensor, and so is its gradient."""
    whole = param._unsharded_param
    return DTensor(gradient, whole._spec, requires_grad=False) if isinstance(whole, DTensor) else gradient


def unshardable(model: nn.Module) -> list[nn.Parameter]:
    """Return the parameters that `fully_shard` cannot take, and that therefore stay whole."""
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
        or is_absent(param)
        or is_subclass(param)
        or not param.is_floating_point()
        or param.ndim == 0
        or param.numel() == 0
        or param.layout != torch.strided
    ]


def is_subclass(param: Tensor) -> bool:
    """Whether the parameter has a class of its own, which it would lose as a DTensor."""
    return not can_guard(param) and issubclass(type(param), nn.Parameter)


class ReplicatedParameters:
    """Averages, as DDP does, the gradients of parameters that `fully_shard` cannot take or never saw.

    `.grad` holds an average plus this rank's newer gradients, so averaging it again is always right.
    """

    def __init__(self, context: MeshContext, on_gradient: Callable[[], None]) -> None:
        self.params: list[Tensor] = []
        self.hooks = ExitStack()
        self._context = context
        self._on_gradient = on_gradient
        self._averaged: dict[int, weakref.ref[Tensor] | None] = {}
        """Maps a parameter's id to its gradient, while that is the same on all ranks."""

    def add(self, params: Iterable[Tensor]) -> None:
        for param in params:
            self.params.append(param)
            self._averaged[id(param)] = None
            if param.is_leaf and (param.is_floating_point() or param.is_complex()):
                required = param.requires_grad  # A frozen parameter needs the hook too, since it may thaw.
                self.hooks.enter_context(
                    param.requires_grad_().register_post_accumulate_grad_hook(self._note_gradient)
                )
                param.requires_grad_(required)

    def discover(self, candidates: Iterable[Tensor], per_rank: Collection[int]) -> None:
        """Add the candidates that are new and not sharded, and give them rank 0's values."""
        candidates = (param for param in candidates if id(param) not in per_rank) if per_rank else candidates
        plain = (
            param for param in candidates if type(param) is not Shard and type(current(param)) is not Shard
        )
        new = list({id(p): p for p in plain if id(p) not in self._averaged and not is_quantised(p)}.values())
        if new:
            control = self._context.ordering.control
            control.negotiate(Op.CHANGE_LAYOUT)
            require_same(control, "new parameters", [describe("a parameter", param) for param in new])
            broadcast_tensors(new, control.device_group, self._context.settings.device)
            self.add(new)

    def average(self) -> None:
        if any(fresh := self._fresh()):
            requests = self._context.ordering.negotiate(UnitOp.AVERAGE_REPLICATED, detail=fingerprint(fresh))
            self.handle(requests)

    @torch.no_grad()
    def handle(self, requests: list[Request]) -> None:
        wanted = self._context.ordering.union(self._fresh(), requests)
        params = [param for param, flag in zip(self.params, wanted, strict=True) if flag]
        if not params:
            return
        kinds = self._context.ordering.control.maximum([_density(param.grad) for param in params])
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
                device = self._context.settings.device
                flat = torch.cat([gradient.reshape(-1).to(device) for gradient in gradients])
                means = self._context.average(flat).split([gradient.numel() for gradient in gradients])
                for gradient, mean in zip(gradients, means, strict=True):
                    gradient.copy_(mean.view(gradient.shape))

    def _sparse_mean(self, param: Tensor) -> Tensor:
        control = self._context.ordering.control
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


def _density(gradient: Tensor | None) -> int:
    return _MISSING if gradient is None else _SPARSE if gradient.is_sparse else _DENSE
