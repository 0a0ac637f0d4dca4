"""`fully_shard`'s all-gather and reduce-scatter, over our transports."""

import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import cycle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch.distributed.fsdp._fully_shard._fsdp_api import AllGather, ReduceScatter
from typing_extensions import override

from lightning_dp.comm.bounds import even_bounds
from lightning_dp.comm.transport import Pending, Transport

Allocate = Callable[[int, torch.dtype], Tensor]


class BufferPool:
    """Reuses host memory, whose page faults cost more than the copy into it. GPUs have their own cache."""

    def __init__(self) -> None:
        self._storages: list[UntypedStorage] = []

    def take(
        self, size: Sequence[int], dtype: torch.dtype, device: torch.device, allocate: Allocate
    ) -> Tensor:
        if device.type != "cpu":
            return torch.empty(*size, dtype=dtype, device=device)
        numel = math.prod(size)
        nbytes = numel * dtype.itemsize
        # `fully_shard` never hands a buffer back, so one is idle when no tensor refers to it.
        idle = [storage for storage in self._storages if torch._C._storage_Use_Count(storage._cdata) == 1]
        storage = min((s for s in idle if s.nbytes() >= nbytes), key=UntypedStorage.nbytes, default=None)
        if storage is None:
            if idle:  # replacing one bounds the pool by the number of buffers in use at once
                self._storages.remove(idle[0])
            storage = allocate(nbytes, torch.uint8).untyped_storage()
            self._storages.append(storage)
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, (numel,), (1,)).view(*size)

    def clear(self) -> None:
        self._storages.clear()


class TransportAllGather(AllGather):
    def __init__(self, transport: Transport, scratch: BufferPool) -> None:
        self._transport = transport
        self._scratch = scratch

    @override
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:  # type: ignore[override]
        return self._scratch.take(size, dtype, device, self._transport.allocate_transient)

    @override
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> dist.Work | None:
        # The input is this rank's chunk of the output. As bytes, since Gloo has no fp8.
        raw = output_tensor.view(torch.uint8)
        pending = self._transport.all_gather(raw, even_bounds(len(raw), self._transport.world_size))
        if raw.is_cpu:
            return _Work(pending)
        pending.wait()  # holds up only `fully_shard`'s side stream, on which it records its event
        return None


class TransportReduceScatter(ReduceScatter):
    def __init__(self, transport: Transport, scratch: BufferPool, gradients: BufferPool) -> None:
        self._transport = transport
        self._scratch = scratch
        self._gradients = gradients
        self._wants_input = cycle((True, False))  # an input and an output are asked for in turn

    @override
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:  # type: ignore[override]
        if not next(self._wants_input):  # it lives on as the gradients, and would tie up a scratch buffer
            return self._gradients.take(size, dtype, device, self._transport.allocate)
        buffer = self._scratch.take(size, dtype, device, self._transport.allocate_transient)
        return buffer.as_subclass(_PackedInPlace) if buffer.is_cpu else buffer

    @override
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: "dist.ReduceOp | dist.ReduceOp.RedOpType",
        async_op: bool = False,
    ) -> None:
        buffer = input_tensor.as_subclass(Tensor)
        bounds = even_bounds(len(buffer), self._transport.world_size)
        self._transport.reduce_scatter(buffer, bounds, output_tensor).wait()
        if op != dist.ReduceOp.AVG:  # for some dtypes `fully_shard` divides by itself, and wants a sum
            output_tensor.mul_(self._transport.world_size)


class _PackedInPlace(Tensor):
    """A buffer that gradients are copied into once. On the CPU, torch's `chunk_cat` copies them twice."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.fsdp.chunk_cat:
            return _pack(args[0], kwargs["out"].as_subclass(Tensor))
        if func is Tensor.view:
            return super().__torch_function__(func, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


def _pack(gradients: list[Tensor], rows: Tensor) -> None:
    """Row r gets rank r's chunk of each gradient's first dimension, padded with zeros."""
    ranks, start = len(rows), 0
    for gradient in gradients:
        padding = -len(gradient) % ranks
        if padding:
            gradient = torch.cat([gradient, gradient.new_zeros(padding, *gradient.shape[1:])])
        width = gradient.numel() // ranks
        rows[:, start : start + width].copy_(gradient.reshape(ranks, width))
        start += width


class _Work(dist.Work):
    def __init__(self, pending: Pending) -> None:
        super().__init__()
        self._pending = pending

    @override
    def wait(self, timeout: timedelta | None = None) -> bool:
        self._pending.wait()
        return True
