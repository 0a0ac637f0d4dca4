"""Turn a layout into buckets with memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.transport import Transport
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.gradient_shards import ResidentShards, ShardedGradients, StagedShards, Staging
from lightning_dp.engine.gradients import Gradients, ReplicatedGradients
from lightning_dp.engine.homes import Home, Homes
from lightning_dp.engine.layout import BucketPlan
from lightning_dp.engine.offloaded_gradients import OffloadedShards
from lightning_dp.engine.paged_weights import PagedWeights
from lightning_dp.engine.slots import Slot
from lightning_dp.engine.sparse import SparseGradients
from lightning_dp.engine.swap import transfer
from lightning_dp.engine.weights import ResidentWeights, Weights, needs_master

STAGING_BUFFERS = 2  # one fills while the other is in flight


@dataclass(frozen=True, eq=False)
class Bucket:
    plan: BucketPlan
    slots: list[Slot]
    gradients: Gradients
    weights: Weights | None
    """None if the optimizer steps the parameters as they are."""


class BucketFactory:
    def __init__(
        self,
        plans: Sequence[BucketPlan],
        control: ControlPlane,
        transport: Transport,
        config: EngineConfig,
        homes: Homes,
        request_gather: Callable[[ShardedGradients], None],
    ) -> None:
        self._control = control
        self._transport = transport
        self._config = config
        self._homes = homes
        self._request_gather = request_gather
        staged = [plan for plan in plans if plan.sharded and config.stage >= 2]
        self._staging: dict[int, Staging] = {}
        for turn in range(min(STAGING_BUFFERS, len(staged))):
            users = staged[turn::STAGING_BUFFERS]
            room = Staging(max(plan.numel * self._gradient_dtype(plan).itemsize for plan in users), transport)
            self._staging.update((id(plan), room) for plan in users)

    def build(self, plan: BucketPlan, slots: list[Slot], paged: PagedWeights | None) -> Bucket:
        family, weights = plan.family, None
        mastered = needs_master(family.dtype) and family.movable and family.optimizers
        if plan.sharded or mastered:
            weights = paged or ResidentWeights(plan, slots, self._transport)
            if mastered:
                home = self._homes.optimizer if plan.sharded else Home(self._transport.device)
                weights.master = home.allocate(len(weights.shard), torch.float32)
                transfer(weights.master, weights.shard)
        return Bucket(plan, slots, self._gradients(plan, slots), weights)

    def _gradients(self, plan: BucketPlan, slots: list[Slot]) -> Gradients:
        if plan.family.sparse:
            return SparseGradients(plan, slots, self._transport, self._control)
        dtype = self._gradient_dtype(plan)
        if dtype != plan.family.dtype:
            for slot in slots:
                slot.param.grad_dtype = dtype
        common = (plan, slots, self._transport, dtype)
        if not plan.sharded:
            return ReplicatedGradients(*common)
        if self._config.stage == 1:
            return ResidentShards(*common, self._request_gather)
        kind = OffloadedShards if self._homes.optimizer.is_away else StagedShards
        return kind(*common, self._request_gather, self._staging[id(plan)], self._homes.optimizer)

    def _gradient_dtype(self, plan: BucketPlan) -> torch.dtype:
        widened = self._config.fp32_gradients and needs_master(plan.family.dtype)
        return torch.float32 if widened else plan.family.dtype
