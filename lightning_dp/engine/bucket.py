"""Turn a layout into buckets with memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from lightning_dp.comm.transport import Transport
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.gradients import (
    Gradients,
    ReplicatedGradients,
    ResidentShards,
    ShardedGradients,
    StagedShards,
    Staging,
)
from lightning_dp.engine.layout import BucketPlan
from lightning_dp.engine.registry import Registry
from lightning_dp.engine.slots import Slot
from lightning_dp.engine.weights import Weights, needs_master

_STAGING_BUFFERS = 2  # one fills while the other is in flight


@dataclass(frozen=True, eq=False)
class Bucket:
    plan: BucketPlan
    slots: list[Slot]
    gradients: Gradients
    weights: Weights | None
    """None if the optimizer steps the parameters as they are."""


def build_buckets(
    plans: Sequence[BucketPlan],
    registry: Registry,
    transport: Transport,
    config: EngineConfig,
    request_gather: Callable[[ShardedGradients], None],
) -> list[Bucket]:
    def gradient_dtype(plan: BucketPlan) -> torch.dtype:
        return (
            torch.float32 if config.fp32_gradients and needs_master(plan.family.dtype) else plan.family.dtype
        )

    staged = [plan for plan in plans if plan.sharded and config.stage >= 2]
    staging: dict[int, Staging] = {}
    for turn in range(min(_STAGING_BUFFERS, len(staged))):
        users = staged[turn::_STAGING_BUFFERS]
        room = Staging(max(plan.numel * gradient_dtype(plan).itemsize for plan in users), transport)
        staging.update((id(plan), room) for plan in users)

    buckets = []
    for plan in plans:
        slots, dtype, family = _slots(plan, registry, transport.rank), gradient_dtype(plan), plan.family
        mastered = needs_master(family.dtype) and family.movable and family.optimizers
        weights = Weights(plan, slots, transport) if plan.sharded or mastered else None
        if dtype != family.dtype:
            for slot in slots:
                slot.param.grad_dtype = dtype
        gradients: Gradients
        if not plan.sharded:
            gradients = ReplicatedGradients(plan, slots, transport, dtype)
        elif config.stage == 1:
            gradients = ResidentShards(plan, slots, transport, dtype, request_gather)
        else:
            gradients = StagedShards(plan, slots, transport, dtype, request_gather, staging[id(plan)])
        buckets.append(Bucket(plan, slots, gradients, weights))
    return buckets


def _slots(plan: BucketPlan, registry: Registry, rank: int) -> list[Slot]:
    slots = []
    for position, (tensor, offset) in enumerate(zip(plan.tensors, plan.offsets, strict=True)):
        entry, piece = registry.entries[tensor.index], plan.piece(position, rank)
        start = offset + piece.start - plan.span(rank).start if piece else 0
        slots.append(
            Slot(tensor.index, entry.name, entry.param, entry.geometry, position, offset, piece, start)
        )
    return slots
