"""The buckets of the current layout, and the move from one layout to the next."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dp.comm.control import ControlPlane, Op
from lightning_dp.comm.heap import return_freed_memory
from lightning_dp.comm.transport import Transport
from lightning_dp.engine.bucket import Bucket, BucketFactory
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.gradient_shards import ShardedGradients
from lightning_dp.engine.interop.gradient_access import GradientAccess
from lightning_dp.engine.interop.guard import unguard
from lightning_dp.engine.interop.param_data import moving_data
from lightning_dp.engine.layout import BucketPlan, Holders, LocalShard, ParamView, make_param_views
from lightning_dp.engine.offload import OffloadTargets, transfer
from lightning_dp.engine.redistribute import Move, ShardReader, move_state
from lightning_dp.engine.registry import ParamEntry, Registry
from lightning_dp.engine.weights import ResidentWeights, needs_master
from lightning_dp.engine.zero3.units import Unsharder, unit_of
from lightning_dp.engine.zero3.weights import ShardedWeights


class _HeldShard(NamedTuple):
    holders: Holders
    shard: LocalShard


class BucketStore:
    """Owns the engine's buckets, and rebuilds them when the engine has planned a new layout."""

    def __init__(
        self,
        registry: Registry,
        control: ControlPlane,
        transport: Transport,
        config: EngineConfig,
        offload: OffloadTargets,
        read_shard: ShardReader,
        unsharder: Unsharder | None,
    ) -> None:
        self.plans: list[BucketPlan] = []
        # Frozen parameters have no bucket. At stage 3 they have a plan and sharded weights.
        self.buckets: list[Bucket] = []
        self.gradients = GradientAccess(control, transport)
        self._registry = registry
        self._control = control
        self._transport = transport
        self._config = config
        self._offload = offload
        self._read_shard = read_shard
        self._unsharder = unsharder
        self._masters: dict[int, _HeldShard] = {}  # It outlives the buckets, for a checkpoint after `fit`.

    def move_to(self, plans: Sequence[BucketPlan], averaged: Collection[int]) -> None:
        """Rebuild the buckets, keeping weights, masters and gradients. All ranks must call it.

        Call `gradients.compare_averages` first, which applies deferred zeroing. `averaged` has the indices of
        the parameters whose `.grad` needs no further reduction.
        """
        holders = {t.index: plan.holders(at) for plan in plans for at, t in enumerate(plan.tensors)}
        if self._unsharder is None:
            self._control.negotiate(Op.SET_UP)
        else:
            self._unsharder.flush_together(even_if_viewed=True)
            self._unsharder.free_buffers()  # A first backward, whose order is unknown, may have taken more.
        self._offload.start_new_files()
        gradients = self._remove_sharded_gradients(holders)
        masters, self._masters = self._masters, {}
        self.plans, self.buckets = list(plans), []  # Free the old memory before allocating the new.
        self.gradients.use([])
        self._offload.start_new_files()

        param_views = [self._make_views(plan) for plan in plans]
        sharded = self._move_weights(plans, param_views, masters)
        trainable = [position for position, plan in enumerate(plans) if plan.bucket_key.trainable]
        trained, gather = [plans[at] for at in trainable], self.gradients.gather
        factory = BucketFactory(
            trained, self._control, self._transport, self._config, self._offload, gather, self._unsharder
        )
        self.buckets = [factory.build(plans[at], param_views[at], sharded.get(at)) for at in trainable]
        self.gradients.use(self.buckets)
        for bucket in self.buckets:
            self._restore_gradients(bucket, gradients)
            if results := [view for view in bucket.param_views if view.index in averaged]:
                bucket.gradients.adopt_averages(results)
            if bucket.weights is not None and (master := bucket.weights.master) is not None:
                for view in bucket.param_views:
                    shard = LocalShard(view.geometry, view.local_range, view.shard_in(master))
                    self._masters[view.index] = _HeldShard(holders[view.index], shard)
        kept = {index: master for index, master in masters.items() if index in self._masters}
        for index, values in self._redistribute(kept, holders):
            transfer(self._masters[index].shard.values, values)

    def is_aliased(self) -> bool:
        return any(bucket.weights is not None and bucket.weights.is_aliased() for bucket in self.buckets)

    def masters(self) -> dict[str, Tensor | LocalShard]:
        """Return this rank's part of the fp32 masters, by name."""
        entries = self._registry.entries
        return {
            entries[i].name: m.shard.values if m.holders is None else m.shard
            for i, m in self._masters.items()
        }

    def load_masters(self, wholes: Mapping[int, Tensor]) -> None:
        """Read this rank's shards of the masters from whole tensors, keyed by their parameters' ids."""
        for index, (_, shard) in self._masters.items():
            whole = wholes.get(id(self._registry.entries[index].param))
            if whole is not None and shard.elements:
                transfer(shard.values, self._read_shard(whole, shard.geometry, shard.elements))

    def close(self) -> None:
        """Free the buckets. Stage 3's weights stay sharded, and the others become ordinary parameters."""
        self.gradients.use([])
        self.plans = []
        while self.buckets:
            bucket = self.buckets.pop()
            for view in bucket.param_views:
                widened = view.param.grad_dtype not in (view.param.dtype, None)
                if bucket.plan.sharded or widened:
                    view.param.grad = None
                if widened:
                    view.param.grad_dtype = None  # A fixed dtype would survive a later cast of the model.
            if isinstance(bucket.weights, ResidentWeights):
                bucket.weights.unflatten()
            if bucket.weights is not None:
                bucket.weights.master = None
            if isinstance(bucket.gradients, ShardedGradients):
                bucket.gradients.discard()
        for index, (holders, shard) in self._masters.items():
            self._masters[index] = _HeldShard(holders, replace(shard, values=shard.values.cpu()))

    def _make_views(self, plan: BucketPlan) -> list[ParamView]:
        entries = [self._registry.entries[tensor.index] for tensor in plan.tensors]
        return make_param_views(plan, self._control.rank, [(e.name, e.param, e.geometry) for e in entries])

    def _move_weights(
        self, plans: Sequence[BucketPlan], param_views: list[list[ParamView]], masters: dict[int, _HeldShard]
    ) -> dict[int, ShardedWeights]:
        """Shard stage 3's weights and unshard all others. Return the former by position in `plans`."""
        units: dict[int, list[int]] = {}
        for position, plan in enumerate(plans):
            if plan.bucket_key.unit is not None:
                units.setdefault(plan.bucket_key.unit, []).append(position)
        sharded: dict[int, ShardedWeights] = {}
        for positions in units.values():  # One unit at a time, so that old shards go as new ones come.
            assert self._unsharder is not None
            target = self._offload.parameters
            buckets = [
                ShardedWeights(plans[at], param_views[at], self._transport, target) for at in positions
            ]
            self._fill_shards(buckets, masters)
            self._unsharder.add(buckets, self._transport.device)
            return_freed_memory(sum(weights.nbytes for weights in buckets))
            sharded.update(zip(positions, buckets, strict=True))
        moved = {view.index for weights in sharded.values() for view in weights.param_views}
        entries = self._registry.entries
        old = {e.index: self._held(e, masters) for e in entries if e.index not in moved and unit_of(e.param)}
        for index, values in self._redistribute(old, dict.fromkeys(old)):
            entry = entries[index]
            unguard(entry.param)
            with moving_data():
                whole = entry.param.new_empty_strided(entry.geometry.shape, entry.geometry.stride)
                entry.param.data = whole.copy_(values)
        return sharded

    def _fill_shards(self, buckets: list[ShardedWeights], masters: dict[int, _HeldShard]) -> None:
        targets = {view.index: (weights, view) for weights in buckets for view in weights.param_views}
        old = {index: self._held(self._registry.entries[index], masters) for index in targets}
        new = {index: weights.plan.holders(view.position) for index, (weights, view) in targets.items()}
        for index, values in self._redistribute(old, new):
            weights, view = targets[index]
            transfer(view.shard_in(weights.shard), values)

    @staticmethod
    def _held(entry: ParamEntry, masters: dict[int, _HeldShard]) -> _HeldShard:
        """Return what this rank has of a parameter. A shard that is still fp32 also becomes the master."""
        if (unit := unit_of(entry.param)) is None:
            return _HeldShard(None, LocalShard(entry.geometry, entry.geometry.everything, entry.param.data))
        weights, view = unit.places[id(entry.param)]
        shard = LocalShard(entry.geometry, view.local_range, view.shard_in(weights.shard))
        held = _HeldShard(weights.plan.holders(view.position), shard)
        if needs_master(entry.param.dtype) and not needs_master(weights.shard.dtype) and entry.trainable:
            masters[entry.index] = held
        return held

    def _redistribute(
        self, old: dict[int, _HeldShard], holders: Mapping[int, Holders]
    ) -> Iterator[tuple[int, Tensor]]:
        moves = [
            Move(index, held.shard.geometry, held.holders, holders[index]) for index, held in old.items()
        ]
        return move_state(moves, lambda i: old.pop(i).shard.values, self._control, self._transport.device)

    def _remove_sharded_gradients(self, holders: Mapping[int, Holders]) -> dict[int, Any]:
        """Take the proxies out of `.grad`. Return each one's new shard and its unreduced local gradient."""
        old, unreduced = {}, {}
        for gradients in self.gradients.sharded:
            present = self._control.maximum([gradients.has(view) for view in gradients.param_views])
            for view in (view for view in gradients.param_views if present[view.position]):
                own, here = view.shard_in(gradients.shard), gradients.has(view)
                shard = LocalShard(view.geometry, view.local_range, own if here else torch.zeros_like(own))
                old[view.index] = _HeldShard(gradients.plan.holders(view.position), shard)
                unreduced[view.index] = gradients.results[view.position].incoming if here else view.param.grad
                view.param.grad = None
            gradients.discard()
        moved = {
            index: self._offload.optimizer.keep(values) for index, values in self._redistribute(old, holders)
        }
        return {index: (moved.get(index), own) for index, own in unreduced.items()}

    @staticmethod
    def _restore_gradients(bucket: Bucket, removed: dict[int, Any]) -> None:
        gradients = bucket.gradients
        for view in (view for view in bucket.param_views if view.index in removed):
            shard, own = removed.pop(view.index)
            if shard is not None:
                transfer(view.shard_in(gradients.shard), shard)
            view.param.grad = own
            gradients.dirty |= own is not None
            gradients.put_in_grad(view)
