"""A unit's all-gather, from a layout that is worked out once. `fully_shard` derives it anew in each gather.

The streams and the buffers' lifetimes are those of `fully_shard`, which has a note on how they overlap.
"""

from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState


class _Run(NamedTuple):
    """Shards that lie side by side in a rank's row of the buffer, and have one dtype there and one here."""

    place: slice  # in bytes
    dtype: torch.dtype
    shards: list[Tensor]
    numels: list[int]


class _Gather(NamedTuple):
    """A gather in flight. `fully_shard` waits for one that nothing used, and looks for these names."""

    buffer: Tensor
    all_gather_event: Any
    all_gather_work: Any


class _CopyOut(NamedTuple):
    """A gather's buffer, and the event after which its memory may be used again."""

    buffer: Tensor
    event: Any


class UnitGatherer:
    """Does the work of a parameter group's `unshard` and `wait_for_unshard`, with a few calls for a unit."""

    def __init__(self, group: Any) -> None:
        self._group = group
        ranks = group.mesh_info.shard_process_group
        self._rank, self._world_size = ranks.rank(), ranks.size()
        # With the widest dtype first, each run is aligned.
        self._params = sorted(group.fsdp_params, key=lambda p: (-_dtypes(p)[0].itemsize, str(_dtypes(p))))
        self._runs: list[_Run] = []
        self._sizes: list[int] = []
        for (dtype, _), params in groupby(self._params, _dtypes):
            shards, start = [param._sharded_param_data for param in params], sum(self._sizes)
            self._sizes += [len(shard) * dtype.itemsize for shard in shards]
            self._runs.append(_Run(slice(start, sum(self._sizes)), dtype, shards, list(map(len, shards))))
        self._padding = -sum(self._sizes) % self._runs[0].dtype.itemsize
        self._width = sum(self._sizes) + self._padding
        self._targets: list[Tensor] = []
        """Each gathered weight as bytes, with a row for each rank."""
        self._storages: list[tuple[torch.UntypedStorage, int]] = []

    @staticmethod
    def suits(group: Any) -> bool:
        """Other units keep `fully_shard`'s code, which copies from the host or casts to FP8 on the way."""
        return group.mesh_info.shard_process_group.size() > 1 and not any(
            param.offload_to_cpu or type(param._sharded_param_data) is not Tensor
            for param in group.fsdp_params
        )

    def unshard(self, async_op: bool = False) -> None:
        group = self._group
        if group._all_gather_result is None and not group.is_unsharded:
            streams = group.comm_ctx.get_all_gather_streams(async_op, group._training_state)
            group._all_gather_result = self.launch(*streams)

    def launch(self, copy_stream: Any, gather_stream: Any) -> _Gather:
        group, width = self._group, self._width
        with group.device_handle.stream(copy_stream):
            size = (self._world_size * width,)
            buffer = group._all_gather_comm.allocate(size, dtype=torch.uint8, device=group.device)
            own = buffer[self._rank * width : (self._rank + 1) * width]
            for place, dtype, shards, numels in self._runs:
                if shards[0].dtype == dtype:
                    torch.cat(shards, out=own[place].view(dtype))
                else:
                    torch._foreach_copy_(own[place].view(dtype).split_with_sizes(numels), shards)
        gather_stream.wait_stream(copy_stream)
        with group.device_handle.stream(gather_stream):
            work = group._all_gather_comm(buffer, own, group.mesh_info.shard_process_group)
            return _Gather(buffer, gather_stream.record_event(), work)

    def wait_for_unshard(self) -> None:
        group = self._group
        if (result := group._all_gather_result) is None:
            return
        is_forward = group._training_state == TrainingState.FORWARD
        if is_forward and (earlier := group.comm_ctx.all_gather_state) is not None:
            group._wait_all_gather_streams_on_event(earlier.event)
            group.comm_ctx.all_gather_state = None
        stream = group.device_handle.current_stream()
        with torch._C._DisableFuncTorch():
            if result.all_gather_work is None:
                stream.wait_event(result.all_gather_event)
            else:
                result.all_gather_work.wait()
            self._copy_out(result.buffer)
            group._to_unsharded()
        if is_forward and result.all_gather_work is None:  # The next gather need not wait for this copy.
            group.comm_ctx.all_gather_state = _CopyOut(result.buffer, stream.record_event())
        else:
            group._wait_all_gather_streams_on_event(stream.record_event())
        group._all_gather_result = None

    def _copy_out(self, buffer: Tensor) -> None:
        if not self._targets:
            self._make_wholes()
        for storage, nbytes in self._storages:
            if not storage.nbytes():
                storage.resize_(nbytes)
        torch.split_with_sizes_copy(buffer.view(self._world_size, -1), self._sizes, 1, out=self._targets)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _make_wholes(self) -> None:
        ranks, device = self._world_size, self._group.device
        for param in self._params:
            param.init_all_gather_outputs([len(param._sharded_param_data)], _dtypes(param)[:1], ranks, device)
            param.init_unsharded_param()
            (whole,) = param.all_gather_outputs
            # Through `.data`, a gather does not raise the version of a weight that autograd has saved.
            self._targets.append(whole.data.view(torch.uint8).view(ranks, -1))
            self._storages.append((whole.untyped_storage(), whole.nbytes))
        if self._padding:
            self._sizes.append(self._padding)
            self._targets.append(torch.empty(ranks, self._padding, dtype=torch.uint8, device=device))


def _dtypes(param: Any) -> tuple[torch.dtype, torch.dtype]:
    """Return the dtype that a weight is gathered in, and that of its shard."""
    return param.param_dtype or param.orig_dtype, param.orig_dtype
