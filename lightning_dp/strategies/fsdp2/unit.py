"""One module under `fully_shard`, with the cases mended that it gets wrong.

Only this file and `reduction.py` reach into `fully_shard`'s private state.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_collectives import foreach_all_gather
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import ShardedState
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_dp.strategies.fsdp2.agreement import Agreement, Job
from lightning_dp.strategies.fsdp2.reduction import Reduction


class Unit:
    _agreement: Agreement

    def __init__(self, number: int, module: Any, full_precision: Collection[int], gathers: bool) -> None:
        """`full_precision` has the ids of the shards that are not to be gathered in 16 bits."""
        self.module = module
        self._number = number
        self._full_precision = full_precision
        self._gathers = gathers
        self._state = module._get_fsdp_state()
        self._group = group = self._state._fsdp_param_group
        module.register_forward_hook(self._after_forward, prepend=True)
        self.reduction = None if group is None else Reduction(number, group)
        if group is not None:
            self._unshard, group.unshard = group.unshard, self._agree_and_unshard
            self._reduce, group.post_backward = group.post_backward, self._after_backward
            group._init_mp_dtypes = self._choose_dtypes

    def start(self) -> None:
        """On the root: do now what its first forward would, since a rank may have to serve before that."""
        self._state._lazy_init()

    def connect(self, agreement: Agreement) -> None:
        self._agreement = agreement
        if self.reduction is not None:
            self.reduction.agreement = agreement

    @property
    def is_gathered(self) -> bool:
        return self._group is None or self._group.is_unsharded

    def release(self) -> None:
        """Put the shards back on the module, so that the next call gathers the latest weights."""
        if self._group is not None:
            self._group.wait_for_unshard()  # a prefetch that nothing used
            self._group._to_sharded()

    def forget_forwards(self) -> None:
        """Only a backward clears this record, so evaluation would make it grow without end."""
        if self._group is not None:
            self._group._post_forward_indices.clear()
            self._group.comm_ctx.post_forward_order.clear()

    def serve_gather(self) -> None:
        """Take part in a gather that only other ranks need."""
        group = self._group
        with torch.inference_mode(False):
            states = [param.sharded_state for param in group.fsdp_params]
            for param in group.fsdp_params:
                param.sharded_state = ShardedState.SHARDED  # the shards are there in any state
            stream = group.device_handle.current_stream()
            ranks = group.mesh_info.shard_process_group
            result = foreach_all_gather(
                group.fsdp_params, ranks, False, stream, stream, group.device, group._all_gather_comm
            )
        for param, state in zip(group.fsdp_params, states, strict=True):
            param.sharded_state = state
        if result is not None and result.all_gather_work is not None:
            result.all_gather_work.wait()

    def _agree_and_unshard(self, async_op: bool = False) -> None:
        if self._gathers and self._group._all_gather_result is None and not self._group.is_unsharded:
            self._agreement.ask(Job.GATHER, self._number)
        self._unshard(async_op)

    def _after_backward(self, *_: Any) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "`fully_shard` frees the weights that a backward with `create_graph=True` would need again. "
                "Use `strategy='ldp_zero3'`."
            )
        self._reduce()

    def _choose_dtypes(self) -> None:
        for param in self._group.fsdp_params:
            param.init_dtype_attrs(self._group.mp_policy)
            if id(param.sharded_param) in self._full_precision:
                param.param_dtype = None

    @torch.compiler.disable
    def _after_forward(self, module: nn.Module, _: Any, output: Any) -> Any:
        """`fully_shard` gathers for backward from hooks on the outputs: give it all of them, for good."""
        if not torch.is_grad_enabled():
            return output
        if self._group is not None and self._state._training_state == TrainingState.PRE_BACKWARD:
            # A recomputation after the block's reduction, whose gradients would otherwise miss the step.
            self._group._training_state = TrainingState.PRE_BACKWARD
            return output
        # Losses left on `self`, and the fields of an object that is returned.
        holders = [*module.modules(), *tree_leaves(output)] if self._number else []
        others = [value for holder in holders for value in getattr(holder, "__dict__", {}).values()]
        for value in others:
            if isinstance(value, Tensor) and value.grad_fn is not None:
                value.register_hook(self._state._pre_backward)
        if any(map(_is_trained_view, tree_leaves(output))):  # an in-place operation would drop its hook
            return tree_map_only(Tensor, lambda t: t.clone() if _is_trained_view(t) else t, output)
        return output


def _is_trained_view(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value._base is not None
