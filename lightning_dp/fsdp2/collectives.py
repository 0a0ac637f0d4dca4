"""`fully_shard`'s collectives: the order in which ranks run them, and an adapter to our transports."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from enum import IntEnum, auto
from functools import partial
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_api import AllGather
from typing_extensions import override

from lightning_dp.comm.bounds import even_bounds
from lightning_dp.comm.buffer_pool import BufferPool
from lightning_dp.comm.control import ControlPlane, Op, Request
from lightning_dp.comm.errors import RanksDisagreeError
from lightning_dp.comm.transport import Pending, Transport

# From its high bits to its low ones, a request's subject holds the `UnitOp`, the serial number of the model's
# `CollectiveOrder`, and the number of the unit or tensor.
_NUMBER_BITS, _SERIAL_BITS = 40, 18
_orderings: "WeakKeyDictionary[ControlPlane, list[ref[CollectiveOrder]]]" = WeakKeyDictionary()


class UnitOp(IntEnum):
    """The ops that a rank may need the others for, the most urgent first. See Note [Negotiation].

    With this order, forwards end and `zero_grad` runs before any gradient arrives, and all gradients have
    arrived before a backward returns or one of them is read.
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
    """Makes all ranks run one sharded model's collectives in the same order.

    `fully_shard` leaves that to chance. Blocks have equal sizes, so ranks that gathered different ones would
    mix their weights without an error.
    """

    def __init__(self, control: ControlPlane) -> None:
        self.control = control
        self.handlers: dict[UnitOp, Callable[[int, list[Request]], object]] = {}
        """How this rank takes part in an op that only other ranks have asked for, given the op's number."""
        known = _orderings.setdefault(control, [])
        self._serial = len(known)
        known.append(ref(self))
        self._run_handler = partial(_run_handler, known)
        for op in (Op.GATHER_WEIGHTS, Op.REDUCE_GRADIENTS):
            control.register(op, self._run_handler)

    def negotiate(
        self, unit_op: UnitOp, number: int = 0, detail: int = 0, instead: Callable[[], object] | None = None
    ) -> list[Request]:
        """Return once all ranks will do this op, after taking part in the more urgent ops of other ranks.

        Only an op that comes with `instead` may be agreed in advance: see Note [Cached schedule].
        """
        # What a rank needs on its way to a SyncBatchNorm layer must go before that layer's own op.
        op = Op.GATHER_WEIGHTS if unit_op <= UnitOp.REDUCE else Op.REDUCE_GRADIENTS
        subject = (unit_op << _SERIAL_BITS | self._serial) << _NUMBER_BITS | number
        # Any other reduction belongs to a backward of the user's, and must not predict the next backward's.
        reduces = unit_op is UnitOp.REDUCE and instead is not None
        requests = self.control.negotiate_cached(op, subject, detail, instead, reduces)
        while (first := _most_urgent(requests))[0].subject != subject:
            self._run_handler(first)
            requests = self.control.negotiate(op, subject, detail)
        return first

    def union(self, flags: list[bool], requests: list[Request]) -> list[bool]:
        """Return which flags are set on any rank. The requests' detail must be `fingerprint(flags)`."""
        if len(requests) == 1 and self.control.is_from_all(requests):
            return flags
        return list(map(bool, self.control.maximum(flags)))


def _run_handler(known: "list[ref[CollectiveOrder]]", requests: list[Request]) -> None:
    first = _most_urgent(requests)
    rest, number = divmod(first[0].subject, 1 << _NUMBER_BITS)
    unit_op, serial = divmod(rest, 1 << _SERIAL_BITS)
    if (ordering := known[serial]()) is None:
        raise RanksDisagreeError(
            f"Rank {first[0].rank} is using a sharded model that this rank no longer has. Keep it on all "
            "ranks for as long as one of them uses it."
        )
    ordering.handlers[UnitOp(unit_op)](number, first)


def fingerprint(flags: list[bool]) -> int:
    return hash(tuple(flags))


def _most_urgent(requests: list[Request]) -> list[Request]:
    subject = min(request.subject for request in requests)
    return [request for request in requests if request.subject == subject]


class TransportAllGather(AllGather):
    """`fully_shard`'s all-gather, on our transport and with pooled buffers."""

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
        # The input is this rank's chunk of the output. It travels as bytes, since Gloo has no fp8.
        raw = output_tensor.view(torch.uint8)
        pending = self._transport.all_gather(raw, even_bounds(len(raw), self._transport.world_size))
        if raw.is_cpu:
            return _Work(pending)
        pending.wait()  # This holds up only `fully_shard`'s side stream, on which it records its event.
        return None


class _Work(dist.Work):
    """Presents a transport's pending collective as torch's `Work`."""

    def __init__(self, pending: Pending) -> None:
        super().__init__()
        self._pending = pending

    @override
    def wait(self, timeout: timedelta | None = None) -> bool:
        self._pending.wait()
        return True
