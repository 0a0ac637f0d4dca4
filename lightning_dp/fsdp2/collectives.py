"""Keep the ranks' collectives in step, which `fully_shard` leaves to chance.

Blocks have equal sizes, so ranks that gather different ones would mix their weights without an error.

`fully_shard`'s all-gather and reduce-scatter, over our transports.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from enum import IntEnum, auto
from functools import partial
from itertools import cycle
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_api import AllGather, ReduceScatter
from typing_extensions import override

from lightning_dp.comm.bounds import even_bounds
from lightning_dp.comm.buffer_pool import BufferPool
from lightning_dp.comm.control import ControlPlane, Op, Request
from lightning_dp.comm.errors import RanksDisagreeError
from lightning_dp.comm.transport import Pending, Transport

# A request's subject has the job, then the serial number of the model's agreement, and then the job's number.
_NUMBER_BITS, _SERIAL_BITS = 40, 18
_agreements: "WeakKeyDictionary[ControlPlane, list[ref[CollectiveOrder]]]" = WeakKeyDictionary()


class UnitOp(IntEnum):
    """The services of Note [Meetings], the most urgent on top.

    Forwards thus end, and `zero_grad` runs, before any gradient arrives; and all gradients have arrived
    before a backward returns or one of them is read.
    """

    READ_WEIGHT = auto()
    KEEP_EDITS = auto()
    GATHER = auto()
    REDUCE = auto()
    AVERAGE_REPLICATED = auto()
    FINISH_BACKWARD = auto()
    READ_GRADIENT = auto()
    OVERWRITE = auto()


class CollectiveOrder:
    def __init__(self, control: ControlPlane) -> None:
        self.control = control
        self.servers: dict[UnitOp, Callable[[int, list[Request]], object]] = {}
        """How this rank helps with a job that only other ranks have asked for, given the job's number."""
        known = _agreements.setdefault(control, [])
        self._serial = len(known)
        known.append(ref(self))
        self._serve = partial(_serve, known)
        for op in (Op.GATHER_WEIGHTS, Op.REDUCE_GRADIENTS):
            control.register(op, self._serve)

    def ask(
        self, job: UnitOp, number: int = 0, detail: int = 0, instead: Callable[[], object] | None = None
    ) -> list[Request]:
        """Return once all ranks will do this job, having helped with what others wanted first.

        A job that comes with `instead` may be promised; see Note [Routine]. A reduction may not: if no rank
        then had the gradient, it would be zero where it must be None.
        """
        # What a rank needs on its way to a SyncBatchNorm layer goes before that layer's turn.
        op = Op.GATHER_WEIGHTS if job <= UnitOp.REDUCE else Op.REDUCE_GRADIENTS
        subject = (job << _SERIAL_BITS | self._serial) << _NUMBER_BITS | number
        requests = self.control.negotiate_cached(op, subject, detail, instead)
        while (first := _most_urgent(requests))[0].subject != subject:
            self._serve(first)
            requests = self.control.negotiate(op, subject, detail)
        return first

    def union(self, flags: list[bool], requests: list[Request]) -> list[bool]:
        """Which flags are set on any rank. Those that asked gave `fingerprint(flags)` as the detail."""
        if len(requests) == 1 and self.control.is_from_all(requests):
            return flags
        return list(map(bool, self.control.maximum(flags)))


def _serve(known: "list[ref[CollectiveOrder]]", requests: list[Request]) -> None:
    first = _most_urgent(requests)
    rest, number = divmod(first[0].subject, 1 << _NUMBER_BITS)
    job, serial = divmod(rest, 1 << _SERIAL_BITS)
    if (agreement := known[serial]()) is None:
        raise RanksDisagreeError(
            f"Rank {first[0].rank} is using a sharded model that this rank no longer has. Keep it on all "
            "ranks for as long as one of them uses it."
        )
    agreement.servers[UnitOp(job)](number, first)


def fingerprint(flags: list[bool]) -> int:
    return hash(tuple(flags))


def _most_urgent(requests: list[Request]) -> list[Request]:
    subject = min(request.subject for request in requests)
    return [request for request in requests if request.subject == subject]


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
