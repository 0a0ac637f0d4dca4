"""Decide which kind of bucket each parameter needs, and give planned buckets their memory.

This is where the stages differ. `BucketFactory` picks the classes that hold a bucket's tensors:

    stage  gradients                                      weights
    0      `ReplicatedGradients`: a full buffer           none, or `ResidentWeights` if 16-bit
    1      `ResidentShards`: a full buffer                `ResidentWeights`: a full buffer
    2      `StagedShards`: a shard, and shared staging    `ResidentWeights`
    3      `StagedShards`                                 `ShardedWeights`: a shard

16-bit weights also get a *master*: an fp32 copy of this rank's shard, which the optimizer steps instead.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.transport import Transport
from lightning_dp.engine import gradient_shards
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.gradients import Gradients, ReplicatedGradients
from lightning_dp.engine.interop import optimizer_rules
from lightning_dp.engine.interop.guard import can_guard
from lightning_dp.engine.interop.optimizer_rules import ShardingRule
from lightning_dp.engine.interop.sparse import SparseGradients, tables_in
from lightning_dp.engine.layout import BucketKey, BucketPlan, ParamView, Split
from lightning_dp.engine.offload import OffloadTarget, OffloadTargets, transfer
from lightning_dp.engine.registry import ParamEntry, parameters_of
from lightning_dp.engine.staging import STAGING_BUFFERS, StagingBuffers
from lightning_dp.engine.weights import ResidentWeights, Weights, needs_master
from lightning_dp.engine.zero3.units import Unsharder
from lightning_dp.engine.zero3.weights import ShardedWeights


@dataclass(frozen=True, eq=False)
class Bucket:
    """Parameters that are reduced, stepped and gathered together, with their memory on this rank."""

    plan: BucketPlan
    param_views: list[ParamView]
    gradients: Gradients
    weights: Weights | None  # None if the optimizer steps the parameters as they are.


class BucketKeyRules:
    """Decides, before each layout, whether and how each parameter is sharded."""

    def __init__(
        self,
        module: nn.Module,
        config: EngineConfig,
        device: torch.device,
        control: ControlPlane | None = None,
    ) -> None:
        self._control = control
        self._module = module
        self._config = config
        self._device = device
        self._sharding_rules: dict[Optimizer, ShardingRule] = {}

    def assign(
        self, entries: Sequence[ParamEntry], optimizers: Sequence[Optimizer], units: Mapping[int, int]
    ) -> dict[ParamEntry, BucketKey]:
        """Return a key for each parameter that needs a bucket. `units` has the stage-3 units, by id."""
        users: dict[int, tuple[int, ...]] = {}  # The optimizers of each parameter, by id.
        tables = tables_in(self._module)
        sparse = {id(table.weight) for table in tables if table.sparse}
        never_sharded = {id(table.weight) for table in tables if table.max_norm is not None}
        # SyncBatchNorm stays whole, or a gather could come between its negotiation and its all-reduce.
        for norm in (m for m in self._module.modules() if isinstance(m, nn.SyncBatchNorm)):
            never_sharded.update(map(id, norm.parameters()))
        for number, optimizer in enumerate(optimizers):
            ids = set(map(id, parameters_of(optimizer)))
            if isinstance(optimizer, torch.optim.SparseAdam):
                sparse |= ids
            users.update((key, (*users.get(key, ()), number)) for key in ids)
        keys = {}
        for entry in entries:
            param, numbers = entry.param, users.get(id(entry.param), ())
            movable = entry.movable and param.device == self._device
            shardable = movable and can_guard(param) and param.numel() >= self._config.persistence_threshold
            unit = units.get(id(param)) if shardable and id(param) not in never_sharded else None
            if not entry.trainable:  # It has no gradient, so it needs a key only if stage 3 shards it.
                if unit is not None:
                    keys[entry] = BucketKey(param.dtype, Split.EVEN, unit=unit, trainable=False)
            elif id(param) in sparse:
                keys[entry] = BucketKey(param.dtype, Split.REPLICATED, numbers, movable=False, sparse=True)
            elif self._config.stage > 0 and len(numbers) == 1 and movable:
                split, block = self._rule(optimizers[numbers[0]]).split_of(entry.geometry)
                unit = None if split is Split.REPLICATED else unit
                keys[entry] = BucketKey(param.dtype, split, numbers, unit=unit, block=block)
            else:  # This is DDP, or a parameter that cannot move, or one with no optimizer or several.
                keys[entry] = BucketKey(param.dtype, Split.REPLICATED, numbers, movable)
        return keys

    def can_repeat_step(self, optimizer: Optimizer) -> bool:
        """Whether a copy of the optimizer can repeat a step, so that each step can be checked."""
        return optimizer in self._sharding_rules and self._sharding_rules[optimizer].is_repeatable

    def _rule(self, optimizer: Optimizer) -> ShardingRule:
        """Return how finely parameters can be divided without changing what the optimizer computes."""
        if optimizer not in self._sharding_rules:
            declared, control = self._config.optimizer_sharding, self._control
            rule = (
                optimizer_rules.agree_on_sharding_rule(optimizer, declared, control)
                if control
                else optimizer_rules.choose_sharding_rule(optimizer, declared)
            )
            self._sharding_rules[optimizer] = rule
        return self._sharding_rules[optimizer]


class BucketFactory:
    """Allocates the buckets of one layout, which from stage 2 on share two staging buffers."""

    def __init__(
        self,
        plans: Sequence[BucketPlan],
        control: ControlPlane,
        transport: Transport,
        config: EngineConfig,
        offload: OffloadTargets,
        request_gather: Callable[[gradient_shards.ShardedGradients], None],
        unsharder: Unsharder | None,
    ) -> None:
        self._control = control
        self._transport = transport
        self._config = config
        self._offload = offload
        self._request_gather = request_gather
        self._unsharder = unsharder
        self._staging = StagingBuffers(transport) if unsharder is None else unsharder.buffers
        if sizes := [plan.numel * self._gradient_dtype(plan).itemsize for plan in plans if plan.sharded]:
            self._staging.expect(sizes, 2 * config.bucket_cap_bytes)  # fp32 gradients double a bucket.
            # Gathers need buffers of their own if gradients are offloaded, or are reduced late.
            self._staging.keep_idle(STAGING_BUFFERS * (1 if unsharder is None else 2))

    def build(self, plan: BucketPlan, param_views: list[ParamView], sharded: ShardedWeights | None) -> Bucket:
        bucket_key, weights = plan.bucket_key, None
        has_master = needs_master(bucket_key.dtype) and bucket_key.movable and bucket_key.optimizers
        # Under DDP in fp32 the weights stay where they are, and only the gradients have a bucket.
        if plan.sharded or has_master:
            weights = sharded or ResidentWeights(plan, param_views, self._transport)
            if has_master:
                offload = self._offload.optimizer if plan.sharded else OffloadTarget(self._transport.device)
                weights.master = offload.allocate(len(weights.shard), torch.float32)
                transfer(weights.master, weights.shard)
        return Bucket(plan, param_views, self._gradients(plan, param_views, sharded), weights)

    def _gradients(
        self, plan: BucketPlan, param_views: list[ParamView], sharded: ShardedWeights | None
    ) -> Gradients:
        if plan.bucket_key.sparse:
            return SparseGradients(plan, param_views, self._transport, self._control)
        dtype = self._gradient_dtype(plan)
        if dtype != plan.bucket_key.dtype:
            for view in param_views:
                view.param.grad_dtype = dtype
        common = (plan, param_views, self._transport, dtype)
        if not plan.sharded:
            return ReplicatedGradients(*common)
        if self._config.stage == 1:
            return gradient_shards.ResidentShards(*common, self._request_gather)
        unsharder, offload = self._unsharder, self._offload.optimizer
        if offload.needs_transfer:
            return gradient_shards.OffloadedShards(
                *common, self._request_gather, self._staging, offload, None
            )
        reshard = partial(unsharder.before_reducing, sharded) if unsharder and sharded else None
        return gradient_shards.StagedShards(*common, self._request_gather, self._staging, offload, reshard)

    def _gradient_dtype(self, plan: BucketPlan) -> torch.dtype:
        widened = self._config.fp32_gradients and needs_master(plan.bucket_key.dtype)
        return torch.float32 if widened else plan.bucket_key.dtype
