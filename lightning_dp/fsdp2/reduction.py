"""Gradient reduction: for each unit's sharded parameters, and for the parameters that stay replicated.

Note [Agreed reductions]

In a backward that the strategy runs, ranks agree on reductions in advance: see Note [Cached schedule]. A rank
that then has other gradients *stands in* with zeros, and reduces its own afterwards. If all ranks stand in, a
weight that none has used gets a zero gradient where it must have None. So the ranks remove those when
backward ends. No reduction is agreed if user code could use the gradients before that: in a hook that runs
after a reduction, or in its own `backward` method.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import compress
from operator import and_, not_
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dp.comm.control import Op, Request
from lightning_dp.comm.messages import broadcast_tensors
from lightning_dp.engine.interop.absent import is_absent
from lightning_dp.engine.interop.guard import can_guard
from lightning_dp.engine.quantised.weights import is_quantised
from lightning_dp.engine.reducer import cleared_differently
from lightning_dp.engine.registry import describe, ignored_ids, require_same, sharing_memory
from lightning_dp.fsdp2.collectives import UnitOp, fingerprint
from lightning_dp.fsdp2.distributed_values import MeshContext
from lightning_dp.fsdp2.reduce_scatter import GradientScatter
from lightning_dp.fsdp2.shard import RAW_GRAD, Shard, bare, current
from lightning_dp.fsdp2.weight import FSDPWeight

_LAST = 2**32
_MISSING, _SPARSE, _DENSE = range(3)


class UnitReducer:
    """Reduce-scatters one unit's gradients, whichever of them each rank has. A missing one counts as zero."""

    def __init__(
        self,
        number: int,
        group: Any,
        weights: list[FSDPWeight],
        context: MeshContext,
        scatter: GradientScatter,
    ) -> None:
        """`group` is `fully_shard`'s parameter group."""
        self._priority = priority_of(number)
        self._group = group
        # Gradients of one dtype are packed together.
        self._weights = sorted(weights, key=lambda weight: weight.param.param_dtype is None)
        self._dtypes = list(dict.fromkeys(weight.param.orig_dtype for weight in weights))
        self._context = context
        self._scatter = scatter
        self._zeros: dict[FSDPWeight, Tensor] = {}
        """The gradients that standing in has made, and to which this rank knows of no real addition."""
        self.has_stood_in = False

    def after_backward(self) -> None:
        """Reshard the unit and reduce its gradients, which on a GPU overlaps the rest of backward."""
        if self._context.holds_back_gradients:
            self.hold()
            gradients: list[Tensor | None] = []
            wanted = None
        else:
            gradients = self._take()
            wanted = self._negotiate(gradients, self._context.may_agree_on_reductions)
        if self._group.reshard_after_backward:
            self._group.reshard()
        if wanted is not None:
            self._reduce(gradients, wanted)

    def reduce_leftovers(self) -> None:
        """Reduce the gradients that came after the unit's own backward, or without one."""
        for weight in self._weights:
            whole = weight.whole
            if weight.stray is not None or (whole is not None and RAW_GRAD.__get__(whole) is not None):
                if (wanted := self._negotiate(gradients := self._take(), may_agree=False)) is not None:
                    self._reduce(gradients, wanted)
                    self._scatter.finish()
                return

    def handle(self, requests: list[Request]) -> None:
        """Add zeros to other ranks' reduction. This rank's gradients may be half done, and come later."""
        wanted = self._union([False] * len(self._weights), self._held(), requests)
        self._reduce([None] * len(wanted), wanted)
        self._scatter.finish()

    def hold(self) -> list[Tensor]:
        """Add the newest gradients to those that wait for a reduction, in its dtype. Return them all."""
        for weight, gradient in zip(self._weights, self._take(), strict=True):
            dtype = self._group.mp_policy.reduce_dtype
            weight.stray = gradient if gradient is None or dtype is None else gradient.to(dtype)
        return [weight.stray for weight in self._weights if weight.stray is not None]

    def has_hooks(self) -> bool:
        """Whether user code runs after each of this unit's reductions."""
        with bare():
            hooks = [weight.shard._post_accumulate_grad_hooks for weight in self._weights]
        return any(hooks) or self._group._all_reduce_hook is not None

    def real_gradients(self) -> list[bool]:
        """Return which weights this rank knows to need no correction. See Note [Agreed reductions]."""
        return [weight not in self._zeros for weight in self._weights]

    def remove_zeros(self, is_real: Iterator[int]) -> None:
        """Take this unit's flags from the ranks' union of `real_gradients`, and drop the other gradients."""
        for weight in self._weights:
            if not next(is_real) and weight.shard.grad is self._zeros[weight]:
                weight.shard.grad = None
        self._zeros.clear()
        self.has_stood_in = False

    def _stand_in(self, wanted: list[bool]) -> None:
        held, zeros = self._held(), dict(self._zeros)
        self._note(held)
        with torch._C._DisableFuncTorch():
            self._reduce([None] * len(wanted), wanted)
        self._scatter.finish()
        for weight, is_wanted, was_held in zip(self._weights, wanted, held, strict=True):
            if is_wanted and not was_held:
                zeros[weight] = weight.shard.grad
        self._zeros, self.has_stood_in = zeros, True

    def _take(self) -> list[Tensor | None]:
        """Take each weight's local gradient: that of its gathered copy, plus any stray one."""
        gradients: list[Tensor | None] = []
        with bare():
            all_hooks = [weight.shard._backward_hooks for weight in self._weights]
        for weight, hooks in zip(self._weights, all_hooks, strict=True):
            whole = weight.whole
            if (gradient := None if whole is None else RAW_GRAD.__get__(whole)) is not None:
                RAW_GRAD.__set__(whole, None)
                # Autograd knows only the hooks of the gathered copy.
                for hook in hooks.values() if hooks else ():
                    if (changed := hook(gradient)) is not None:
                        gradient = changed
                if weight.param.is_dtensor:
                    gradient = weight.param._get_grad_inner_tensor(gradient)
            if (stray := weight.stray) is not None:
                gradient, weight.stray = stray if gradient is None else gradient + stray, None
            if gradient is not None and gradient.requires_grad:
                raise RuntimeError(
                    "`backward(create_graph=True)` leaves a graph on `.grad`, which sharding the gradient "
                    "would lose. Call `torch.autograd.grad(..., create_graph=True)`, or use "
                    "`strategy='ldp_ddp'`."
                )
            gradients.append(gradient)
        return gradients

    def _negotiate(self, gradients: list[Tensor | None], may_agree: bool) -> list[bool] | None:
        """Agree with the other ranks on which gradients to reduce. None means that there is no reduction."""
        used = [gradient is not None for gradient in gradients]
        ordering = self._context.ordering
        if not any(used) or ordering.control.idle:  # An idle rank runs its step only for the others' sake.
            return None
        detail = fingerprint([*used, *self._held(), may_agree])
        instead = partial(self._stand_in, used) if may_agree else None
        requests = ordering.negotiate(UnitOp.REDUCE, self._priority, detail, instead)
        return self._union(used, self._held(), requests)

    def _held(self) -> list[bool]:
        """Return which shards already have a gradient, to which the new one is added."""
        with bare():
            return [RAW_GRAD.__get__(weight.shard) is not None for weight in self._weights]

    def _note(self, held: list[bool]) -> None:
        self._context.reductions = hash((self._context.reductions, self._priority, *held))

    def _union(self, used: list[bool], held: list[bool], requests: list[Request]) -> list[bool]:
        count = len(used)
        flags = self._context.ordering.union([*used, *held, *map(not_, held)], requests)
        if any(map(and_, flags[count : 2 * count], flags[2 * count :])):
            raise cleared_differently(self._context.ordering.control)
        self._note(held)
        return flags[:count]

    def _reduce(self, gradients: list[Tensor | None], wanted: list[bool]) -> None:
        """Reduce the gradient of each weight that has one on any rank. It empties `gradients`."""
        group, batches = self._group, []
        self._context.changes += 1
        with torch.inference_mode(False):
            for dtype in self._dtypes:
                weights, dense, reduce_dtype = [], [], group.mp_policy.reduce_dtype or dtype
                for weight, gradient in compress(zip(self._weights, gradients, strict=True), wanted):
                    if weight.param.orig_dtype is dtype:
                        if gradient is None:
                            gradient = torch.zeros(
                                weight.param._orig_size, dtype=reduce_dtype, device=group.device
                            )
                        weights.append(weight)
                        dense.append(gradient.to_dense() if gradient.is_sparse else gradient.contiguous())
                batches.append((weights, dense, reduce_dtype))
            gradient = None
            gradients.clear()
            for weights, dense, reduce_dtype in batches:
                for weight in weights if self._zeros else ():
                    self._zeros.pop(weight, None)
                if weights:
                    self._scatter.reduce(group, weights, dense, reduce_dtype)


def priority_of(number: int) -> int:
    """Map a unit's number to its priority, or the reverse.

    Later units go first, as in a backward, so that ranks whose graphs differ fall into step again.
    """
    return _LAST - number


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
