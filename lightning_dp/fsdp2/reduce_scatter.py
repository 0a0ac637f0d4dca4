"""The way of whole gradients into the shards' `.grad`: packing, reduce-scatter, and the sum over replicas.

As in `fully_shard`, a GPU reduces on one side stream, and sums over the replicas on a second.
"""

from itertools import groupby
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter

from lightning_dp.comm.bounds import even_bounds
from lightning_dp.comm.buffer_pool import BufferPool
from lightning_dp.fsdp2.distributed_values import MeshContext
from lightning_dp.fsdp2.shard import RAW_GRAD, bare, new_gradient
from lightning_dp.fsdp2.weight import FSDPWeight


class GradientScatter:
    """Runs the reductions of all units of a model. Call `finish` before anything uses the gradients."""

    def __init__(self, context: MeshContext, streams: Any, scratch: BufferPool) -> None:
        """`streams` is `fully_shard`'s communication context."""
        self._context = context
        self._streams = streams
        self._scratch = scratch
        self._device = context.settings.device
        self._replicas = context.mesh.get_group("replicate") if context.settings.mesh.replicate > 1 else None
        self._packed: tuple[Tensor, Any] | None = None
        """The last reduction's input, and the event after which its memory may be used again."""
        self._summed: list[tuple[Tensor, Any]] = []
        """Likewise for the last outputs that the second stream reads, and that no `.grad` keeps alive."""
        self._is_running = False
        self._download: Any = None

    @torch.no_grad()
    def reduce(
        self, group: Any, weights: list[FSDPWeight], gradients: list[Tensor], dtype: torch.dtype
    ) -> None:
        """Add the mean of `gradients` to the shards of `weights`, which have one dtype. Reduce in `dtype`.

        `group` is their parameter group in `fully_shard`. It empties `gradients`, so that they are freed
        before the result is allocated.
        """
        if type(group._reduce_scatter_comm) is not DefaultReduceScatter:
            raise RuntimeError(
                "FSDP2Strategy runs its own reduce-scatter, so `set_custom_reduce_scatter` would have no "
                "effect. Remove that call. To change the reduced gradients, use `set_all_reduce_hook`."
            )
        transport, device = self._context.within_replica, self._streams.device_handle
        current, stream = device.current_stream(), self._streams.reduce_scatter_stream
        if self._packed is not None:
            current.wait_event(self._packed[1])
            self._packed = None
        ranks, width = transport.world_size, sum([weight.padded_numel for weight in weights])
        packed = self._scratch.take((ranks * width,), dtype, self._device, transport.allocate_transient)
        _pack(weights, gradients, packed.view(ranks, width))
        gradients.clear()
        stream.wait_stream(current)
        self._is_running = True
        with device.stream(stream):
            while len(self._summed) > 1:
                stream.wait_event(self._summed.pop(0)[1])
            mean = torch.empty(width, dtype=dtype, device=self._device)
            if ranks > 1:
                transport.reduce_scatter(packed, even_bounds(ranks * width, ranks), mean).wait()
            else:
                mean.copy_(packed)
            self._packed = packed, stream.record_event()
            if self._replicas is None:
                return self._deliver(group, weights, mean)
        self._streams.all_reduce_stream.wait_stream(stream)
        with device.stream(self._streams.all_reduce_stream):
            dist.all_reduce(mean.div_(self._replicas.size()), group=self._replicas)
            self._deliver(group, weights, mean)
            self._summed.append((mean, self._streams.all_reduce_stream.record_event()))

    def finish(self) -> None:
        """Make the current stream wait for all reductions, and the host for the gradients that it gets."""
        if self._is_running:
            current = self._streams.device_handle.current_stream()
            current.wait_stream(self._streams.reduce_scatter_stream)
            if self._summed:
                current.wait_stream(self._streams.all_reduce_stream)
            if self._download is not None:
                self._download.synchronize()
            self._is_running, self._packed, self._summed, self._download = False, None, [], None

    def _deliver(self, group: Any, weights: list[FSDPWeight], mean: Tensor) -> None:
        context, start = self._context, 0
        # A block's `set_gradient_divide_factor` and `set_all_reduce_hook` set these two.
        if group.gradient_divide_factor is not None:
            mesh = context.settings.mesh
            mean.mul_(mesh.replicate * mesh.shard / group.gradient_divide_factor)
        if group._all_reduce_hook is not None:
            group._all_reduce_hook(mean)
        mean = mean.to(weights[0].param.orig_dtype)
        parts = []
        for weight in weights:
            parts.append(mean.as_strided(weight.local_shape, weight.local_stride, start))
            start += weight.padded_numel
        with bare():
            earlier = [RAW_GRAD.__get__(weight.shard) for weight in weights]
            hooked = [weight.shard for weight in weights if weight.shard._post_accumulate_grad_hooks]
            sums = [gradient._local_tensor for gradient in earlier if gradient is not None]
            if context.settings.cpu_offload and self._device.type != "cpu":
                is_needed_now = bool(sums or hooked)
                parts = [part.to("cpu", non_blocking=not is_needed_now) for part in parts]
                if not is_needed_now:
                    self._download = self._streams.device_handle.current_stream().record_event()
            if sums:
                torch._foreach_add_(
                    sums, [p for p, old in zip(parts, earlier, strict=True) if old is not None]
                )
            for weight, part, old in zip(weights, parts, earlier, strict=True):
                if old is None:
                    RAW_GRAD.__set__(weight.shard, new_gradient(part, weight.spec, context))
        for shard in hooked:
            for hook in shard._post_accumulate_grad_hooks.values():
                hook(shard)


def _pack(weights: list[FSDPWeight], gradients: list[Tensor], rows: Tensor) -> None:
    """Row r gets rank r's chunk of each gradient's first dimension, padded with zeros."""
    ranks, start = len(rows), 0
    if rows.is_cpu:  # There `_chunk_cat` would copy everything twice.
        chunks = [
            torch._chunk_cat([gradient], 0, ranks) if weight.is_padded else gradient.view(ranks, -1)
            for weight, gradient in zip(weights, gradients, strict=True)
        ]
        torch.cat(chunks, 1, out=rows)
        return
    runs = [list(run) for _, run in groupby(gradients, attrgetter("dtype"))]
    if len(runs) == 1:
        torch._chunk_cat(gradients, 0, ranks, out=rows)
        return
    for run in runs:
        chunk = torch._chunk_cat(run, 0, ranks)
        rows[:, start : start + chunk.shape[1]].copy_(chunk)
        start += chunk.shape[1]
