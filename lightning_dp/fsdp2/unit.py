"""One module under `fully_shard`, with fixes for the cases that `fully_shard` gets wrong.

Only this file and those that it imports reach into `fully_shard`'s private state.
"""

from collections.abc import Callable, Collection
from functools import partial
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_collectives import foreach_all_gather
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import ShardedState
from torch.distributed.fsdp._fully_shard._fsdp_param_group import RegisterPostBackwardFunction
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_dp.fsdp2.all_gather import UnitGatherer
from lightning_dp.fsdp2.collectives import UnitOp
from lightning_dp.fsdp2.distributed_values import MeshContext
from lightning_dp.fsdp2.reduce_scatter import GradientScatter
from lightning_dp.fsdp2.reduction import UnitReducer
from lightning_dp.fsdp2.shard import bare
from lightning_dp.fsdp2.weight import FSDPWeight, GatheredParameter

WEIGHTS_PER_UNIT = 2**24
# In torch 2.11, `fully_shard` does not support `torch.func`.
_KNOWS_TRANSFORMS = "setup_context" in vars(RegisterPostBackwardFunction)


class FSDPUnit:
    """A block, or the root (number 0), whose parameters are gathered and reduced together.

    `fully_shard` decides when that happens. `start` replaces the methods of its parameter group that do the
    work, so that each collective is negotiated first and a forward's writes to the weights are kept.
    """

    on_stray_gradient: Callable[[], None]

    def __init__(
        self, number: int, module: Any, full_precision: Collection[int], context: MeshContext
    ) -> None:
        """`full_precision` has the ids of the shards that are not to be gathered in 16 bits."""
        self.module = module
        self.weights: list[FSDPWeight] = []
        self.reduction: UnitReducer | None = None
        self.is_entered = False
        self.is_block = number > 0
        self._has_second_graph = self._needs_clean_up = self._shows_shards = False
        self._number = number
        self._gatherer: UnitGatherer | None = None
        self._own_modules: list[nn.Module] = []
        self._full_precision = full_precision
        self._context = context
        self._state = module._get_fsdp_state()
        self._group = group = self._state._fsdp_param_group
        module.register_forward_hook(self._after_forward, prepend=True)
        if group is not None:
            group._init_mp_dtypes = self._choose_dtypes

    def start_root(self, after_backward: Callable[[], None]) -> None:
        """Do now what the first forward would, since a rank may have to run a handler before any forward."""
        self._state._lazy_init()
        for state in self._state._state_ctx.all_states:
            state._root_post_backward_final_callback = partial(
                _call_all, state._root_post_backward_final_callback, after_backward
            )

    @property
    def streams(self) -> Any:
        return self._state._comm_ctx

    def start(self, names: dict[int, str], scatter: GradientScatter) -> None:
        """Wrap `fully_shard`'s parameter group. `names` has the name of each shard, by its id."""
        if (group := self._group) is not None:
            self.weights = [
                FSDPWeight(p, names[id(p.sharded_param)], self._context, self) for p in group.fsdp_params
            ]
            self._own_modules = list(dict.fromkeys(param._module_info.module for param in group.fsdp_params))
            self.reduction = UnitReducer(self._number, group, self.weights, self._context, scatter)
            if UnitGatherer.suits(group):
                self._gatherer = UnitGatherer(group)
                group.unshard, group.wait_for_unshard = (
                    self._gatherer.unshard,
                    self._gatherer.wait_for_unshard,
                )
            self._unshard, group.unshard = group.unshard, self._negotiate_and_unshard
            group.post_backward = self._after_backward
            self._post_forward, group.post_forward = group.post_forward, self._show_shards_after_forward
            group._register_post_backward_hook = partial(
                _unless_forward_ad, group._register_post_backward_hook
            )
            group._to_sharded, group._to_unsharded = self._keep_edits_and_reshard, self._to_unsharded
            if not _KNOWS_TRANSFORMS:
                for name in ("unshard", "wait_for_unshard", "reshard"):
                    setattr(group, name, partial(self._outside_transforms, getattr(group, name)))

    @property
    def is_pinned(self) -> bool:
        """Whether a graph may use the gathered weights without passing the hook that would gather them."""
        return self.is_entered or self._has_second_graph

    @property
    def is_gathered(self) -> bool:
        return self._group is None or self._group.is_unsharded

    def reshard(self) -> None:
        """Put the shards back on the module, so that the next call gathers the latest weights."""
        if self._group is not None:
            self._group.wait_for_unshard()  # A prefetch that nothing used may be in flight.
            self._group._to_sharded()

    @property
    def is_in_backward(self) -> bool:
        return bool(self._state._state_ctx.post_backward_final_callback_queued)

    def end_backward(self) -> None:
        """Do for all units what a backward that has raised has left undone. Call it on the root."""
        self._state._root_post_backward_final_callback()

    def end_forward(self) -> None:
        """Reset `fully_shard`, which believes that a forward that has raised is still running."""
        if self._state._training_state == TrainingState.FORWARD:
            self._state._training_state = TrainingState.IDLE
            if self._group is not None:
                self._group._training_state = TrainingState.IDLE
            if not self._number:
                self._state._state_ctx.iter_forward_root = None

    def reshard_unless_running(self) -> None:
        if not self._number or self._state._training_state != TrainingState.FORWARD:
            self.reshard()

    def clean_up(self) -> None:
        """Between steps, free pinned weights, and remove the copies that `functional_call` has put back."""
        self.reshard()
        if self._number:
            self.end_forward()
        self._has_second_graph = False
        if self._needs_clean_up:
            self._show_shards(frees=not self.is_pinned)
            self._needs_clean_up = False

    def _keep_edits(self) -> None:
        if self.weights and self.is_gathered:
            for position, weight in enumerate(self.weights):
                if weight.is_edited():
                    with torch._C._DisableFuncTorch():
                        self._context.ordering.negotiate(
                            UnitOp.KEEP_EDITS, self._number * WEIGHTS_PER_UNIT + position
                        )
                        weight.keep_edits(is_gathered=True)

    def forget_forwards(self) -> None:
        """Clear the record of forwards. Only a backward would, so it would grow without end in evaluation."""
        if self._group is not None:
            self._group._post_forward_indices.clear()
            self._group.comm_ctx.post_forward_order.clear()

    def handle_gather(self) -> None:
        """Take part in a gather that only other ranks need."""
        group = self._group
        stream, ranks = group.device_handle.current_stream(), group.mesh_info.shard_process_group
        result: Any
        with torch.inference_mode(False):
            if self._gatherer is not None:
                result = self._gatherer.launch(stream, stream)
            else:
                result = foreach_all_gather(
                    group.fsdp_params, ranks, False, stream, stream, group.device, group._all_gather_comm
                )
        if result is not None and result.all_gather_work is not None:
            result.all_gather_work.wait()

    def _outside_transforms(self, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # The outputs of a `torch.func` transform get no hooks.
        self._has_second_graph |= torch._C._are_functorch_transforms_active()
        with torch._C._DisableFuncTorch():
            method(*args, **kwargs)

    def _negotiate_and_unshard(self, async_op: bool = False) -> None:
        group = self._group
        is_needed = group._all_gather_result is None and not group.is_unsharded
        with torch._C._DisableFuncTorch():
            if is_needed and self._context.settings.mesh.shard > 1:
                self._context.ordering.negotiate(UnitOp.GATHER, self._number, instead=self.handle_gather)
            if self._shows_shards:
                self._shows_shards = False
                self._show_wholes()
            if is_needed and self._context.has_new_writes:  # `fully_shard` waits only before a whole forward.
                self._context.has_new_writes = False
                for stream in (group.comm_ctx.all_gather_copy_in_stream, group.comm_ctx.all_gather_stream):
                    stream.wait_stream(group.device_handle.current_stream())
            self._unshard(async_op)

    def _to_unsharded(self) -> None:
        if not self._group.is_unsharded:
            self._show_wholes()
            self._group._sharded_state = ShardedState.UNSHARDED

    def _show_wholes(self) -> None:
        with bare():
            flags = [weight.shard.requires_grad for weight in self.weights]
        for weight, trains in zip(self.weights, flags, strict=True):
            weight.show_whole(trains)

    def _show_shards(self, frees: bool) -> None:
        for weight in self.weights:
            weight.show_shard()
            if frees:
                weight.free()

    def _show_shards_after_forward(self, *args: Any) -> Any:
        """Put the shards back even if the unit stays gathered, for `zero_grad` and `requires_grad_`."""
        output = self._post_forward(*args)
        if self._group.is_unsharded and torch._C._current_graph_task_id() == -1:
            self._keep_edits()
            self._shows_shards = True
            self._show_shards(frees=False)
        return output

    def _keep_edits_and_reshard(self) -> None:
        if self._group.is_unsharded:
            self._keep_edits()
            self._needs_clean_up |= self.is_pinned
            self._shows_shards = False
            self._show_shards(frees=not self.is_pinned)
            self._group._sharded_state = ShardedState.SHARDED

    @torch.compiler.disable
    def _after_backward(self, *_: Any) -> None:
        assert self.reduction is not None
        self._has_second_graph |= torch.is_grad_enabled()  # Grad mode is on under `create_graph=True`.
        self._group._training_state = TrainingState.POST_BACKWARD
        is_computing, self._context.is_computing = self._context.is_computing, False  # Hooks may read shards.
        try:
            with torch._C._DisableFuncTorch():
                self.reduction.after_backward()
        finally:
            self._context.is_computing = is_computing

    def _note_kept_views(self, attributes: list[Tensor]) -> None:
        for value in attributes:
            has_storage = type(value) is Tensor and torch._C._has_storage(value)
            if has_storage and not torch._C._are_functorch_transforms_active():
                for weight in self.weights:
                    if type(weight.whole) is GatheredParameter and torch._C._is_alias_of(value, weight.whole):  # type: ignore[attr-defined]
                        weight.note_alias(value)

    def _choose_dtypes(self) -> None:
        for param in self._group.fsdp_params:
            param.init_dtype_attrs(self._group.mp_policy)
            if id(param.sharded_param) in self._full_precision:
                param.param_dtype = None

    @torch.compiler.disable
    def _after_forward(self, module: nn.Module, _: Any, output: Any) -> Any:
        """`fully_shard` gathers for backward from hooks on the outputs, so make sure that each has one."""
        if any(map(_is_weight, _leaves(output))):  # A weight's memory is about to be freed.
            output = tree_map_only(Tensor, lambda t: t.clone() if _is_weight(t) else t, output)
        attributes = _tensor_attributes(submodules(module) if self._number else self._own_modules)
        self._note_kept_views(attributes)
        if not torch.is_grad_enabled():
            return output
        if self._group is not None and self._state._training_state == TrainingState.PRE_BACKWARD:
            # This is a recomputation after the block's reduction. Its gradients must not miss the step.
            self._group._training_state = TrainingState.PRE_BACKWARD
            return output
        # Losses that are left on `self`, and the fields of a returned object, are outputs too.
        fields = [value for holder in _leaves(output) for value in getattr(holder, "__dict__", {}).values()]
        for value in (*attributes, *fields) if self._number else ():
            if isinstance(value, Tensor) and value.grad_fn is not None:
                value.register_hook(self._state._pre_backward)
        if any(map(_is_trained_view, _leaves(output))):  # An in-place operation would drop a view's hook.
            return tree_map_only(Tensor, lambda t: t.clone() if _is_trained_view(t) else t, output)
        return output


def submodules(root: nn.Module) -> list[nn.Module]:
    """Return what `root.modules()` does, in another order and several times as fast."""
    found, seen = [root], {id(root), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(cast(nn.Module, child))
    return found


def _tensor_attributes(modules: list[nn.Module]) -> list[Tensor]:
    values = list(chain.from_iterable(map(dict.values, map(vars, modules))))
    kinds = {kind for kind in set(map(type, values)) if issubclass(kind, Tensor)}  # `isinstance` is slow.
    return [value for value in values if type(value) in kinds] if kinds else []


def _leaves(output: Any) -> list[Any]:
    return [output] if type(output) is Tensor else tree_leaves(output)


def _is_trained_view(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value._base is not None


def _is_weight(value: Any) -> bool:
    return isinstance(value, Tensor) and (
        isinstance(value, GatheredParameter) or isinstance(value._base, GatheredParameter)
    )


def _unless_forward_ad(mark_inputs: Callable[..., Any], *inputs: Any) -> Any:
    """Dual tensors cannot pass `fully_shard`'s marker. Without it, the unit is reduced when backward ends."""
    is_foreign = not _KNOWS_TRANSFORMS and torch._C._are_functorch_transforms_active()
    return inputs if is_foreign or torch.autograd.forward_ad._current_level >= 0 else mark_inputs(*inputs)


def _call_all(*functions: Callable[[], None]) -> None:
    for function in functions:
        function()
