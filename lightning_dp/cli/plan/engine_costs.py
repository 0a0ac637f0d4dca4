"""The costs of DDP and ZeRO, read off the buckets that the engine would lay out."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from lightning_dp.cli.plan.costs import Estimate, State, Timeline, Transfer, pinned_bytes
from lightning_dp.cli.plan.settings import HOST_BANDWIDTH, HOST_LINK, Cluster
from lightning_dp.cli.plan.wire import META, DryTransport, codec_speed, encoded_bytes
from lightning_dp.cli.plan.workload import Layer, Workload
from lightning_dp.comm.bounds import filled_chunks
from lightning_dp.comm.codecs import resolve_codec
from lightning_dp.engine.bucket import STAGING_BUFFERS
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.families import FamilyRules
from lightning_dp.engine.layout import BucketPlan, Split, TensorSpec, plan_buckets
from lightning_dp.engine.trace import Trace
from lightning_dp.engine.weights import needs_master


@dataclass(frozen=True, eq=False)
class _Bucket:
    plan: BucketPlan
    params: list[Tensor]

    @property
    def nbytes(self) -> int:
        return self.plan.numel * self.plan.family.dtype.itemsize


class EngineCosts:
    def __init__(self, work: Workload, cluster: Cluster, ranks: int, arguments: dict[str, Any]) -> None:
        """`arguments` are the strategy's, and `ranks` those that train one copy of the model."""
        self._work, self._cluster, self._ranks, self._arguments = work, cluster, ranks, arguments
        self._stage = arguments.get("stage", 0)
        config = EngineConfig(stage=self._stage, optimizer_sharding=work.optimizers.sharding or "auto")
        if work.job.bucket_cap_mb is not None:
            config = replace(config, bucket_cap_bytes=int(work.job.bucket_cap_mb * 2**20))
        self._cap = config.bucket_cap_bytes
        units = work.units if self._stage == 3 else {}
        families = FamilyRules(work.model, config, META).assign(work.entries, work.optimizers.members, units)
        specs = [TensorSpec(e.index, e.param.numel(), family) for e, family in reversed(families.items())]
        self._buckets = [
            _Bucket(plan, [work.entries[tensor.index].param for tensor in plan.tensors])
            for plan in plan_buckets(specs, ranks, self._cap)
        ]
        self._trained = [bucket for bucket in self._buckets if bucket.plan.family.trainable]
        self._bucket_of = {id(param): bucket for bucket in self._buckets for param in bucket.params}
        self._units: dict[int, list[_Bucket]] = {}
        for bucket in self._buckets:
            if (unit := bucket.plan.family.unit) is not None:
                self._units.setdefault(unit, []).append(bucket)
        self._transport = DryTransport(ranks, self._busiest_rank())

    def estimate(self, name: str, recompute: bool) -> Estimate:
        strategy = "ZeROStrategy" if self._stage else "BucketedDDPStrategy"
        estimate = Estimate(name, strategy, dict(self._arguments), recompute)
        estimate.exact = "compression" not in self._arguments
        estimate.device, estimate.host, estimate.host_working = self._state()
        estimate.working = self._working_bytes() + self._work.autocast_copies(recompute, self._stage == 3)
        estimate.activations = self._work.activation_bytes(recompute)
        batches = self._work.job.accumulate_grad_batches
        estimate.add(self._play(recompute, first=True, last=batches == 1))
        if batches > 1:
            estimate.add(self._play(recompute, first=False, last=False), batches - 2)
            estimate.add(self._play(recompute, first=False, last=True))
        if host := estimate.host:
            shards = host.gradients * (batches + (not host.weights)) + host.weights * 2 * batches
            estimate.step_seconds += shards / HOST_LINK + 2 * host.total / HOST_BANDWIDTH
        return estimate

    # Memory

    def _busiest_rank(self) -> int:
        loads = [0] * self._ranks
        for plan in (b.plan for b in self._buckets if b.plan.family.split is Split.WHOLE_TENSORS):
            for rank, chunk in filled_chunks(plan.bounds).items():
                loads[rank] += chunk.stop - chunk.start
        return loads.index(max(loads))

    def _state(self) -> tuple[State, State, int]:
        """On the device and on the host, and the bytes by which the host's pinned blocks are rounded up."""
        work, rank = self._work, self._transport.rank
        loose = sum(param.nbytes for param in work.model.parameters() if id(param) not in self._bucket_of)
        device, host = State(weights=loose + work.buffer_bytes), State()
        pinned: list[int] = []
        for bucket in self._buckets:
            plan, family = bucket.plan, bucket.plan.family
            span = len(plan.span(rank))
            shard = span * family.dtype.itemsize
            if family.unit is None:
                device.weights += bucket.nbytes
            elif "offload_parameters" in self._arguments:
                host.weights += shard
                pinned.append(shard)
            else:
                device.weights += shard
            if not family.trainable:
                continue
            home = host if plan.sharded and "offload_optimizer" in self._arguments else device
            if plan.sharded and self._stage >= 2:
                home.gradients += shard
                pinned += [shard] * (home is host)
            else:
                device.gradients += bucket.nbytes
            if needs_master(family.dtype) and family.movable and family.optimizers:
                home.masters += 4 * span
                pinned += [4 * span] * (home is host)
            for position, param in enumerate(bucket.params):
                home.optimizer += work.state_bytes(param, len(plan.piece(position, rank)))
        return device, host, sum(map(pinned_bytes, pinned)) - sum(pinned)

    def _working_bytes(self) -> int:
        """Two gathered units, the staging buckets, a fresh gradient, a round's fp32 gradients, residuals."""
        gathered = sorted(sum(bucket.nbytes for bucket in unit) for unit in self._units.values())[-2:]
        staged = [bucket.nbytes for bucket in self._trained if bucket.plan.sharded and self._stage >= 2]
        staging = [max(staged[turn::STAGING_BUFFERS], default=0) for turn in range(STAGING_BUFFERS)]
        fresh = max(param.nbytes for bucket in self._trained for param in bucket.params)
        spans = [len(b.plan.span(self._transport.rank)) for b in self._trained if b.params[0].itemsize == 2]
        upcast = 4 * max(*spans, min(sum(spans), self._cap // 2)) if spans else 0
        codec = resolve_codec(self._arguments.get("compression"))
        keeps_residual = codec is not None and codec.error_feedback is not False and self._stage < 2
        residual = 4 * sum(bucket.plan.numel for bucket in self._trained) if keeps_residual else 0
        on_host = "offload_optimizer" in self._arguments
        return sum(gathered) + sum(staging) + fresh + (0 if on_host else upcast) + residual

    # Traffic

    @cached_property
    def _reductions(self) -> dict[_Bucket, Transfer]:
        def sent(bucket: _Bucket) -> int:
            if bucket.plan.sharded:
                return self._transport.reduce_scatter_bytes(bucket.plan.bounds, bucket.plan.family.dtype)
            return self._transport.all_reduce_bytes(bucket.nbytes)

        return {b: self._transfer(b, sent(b), self._arguments.get("compression")) for b in self._trained}

    @cached_property
    def _gathers(self) -> dict[_Bucket, Transfer]:
        codec, count = self._arguments.get("weight_compression"), self._transport.all_gather_bytes
        return {
            b: self._transfer(
                b, count(b.plan.bounds, b.plan.family.dtype), codec if self._is_paged(b) else None
            )
            for b in self._buckets
            if b.plan.sharded
        }

    def _transfer(self, bucket: _Bucket, sent: int, codec_name: str | None) -> Transfer:
        plan, on_the_link = bucket.plan, sent
        if plan.family.split is Split.WHOLE_TENSORS:  # the largest chunk sets the pace, whoever owns it
            sizes = [chunk.stop - chunk.start for chunk in filled_chunks(plan.bounds).values()]
            # NCCL pads the chunks, or else sums the whole buffer. See `NativeTransport`.
            most = plan.numel * (2 if self._cluster.accelerator != "cpu" and len(sizes) > 1 else 1)
            on_the_link = min(max(sizes, default=0) * (self._ranks - 1), most) * plan.family.dtype.itemsize
        seconds = on_the_link / self._cluster.speed_among(self._ranks)
        codec = resolve_codec(codec_name)
        if codec_name is None or codec is None or not codec.applies_to(plan.family.dtype):
            return Transfer(sent, seconds)
        ratio = sum(encoded_bytes(codec_name, param.shape) for param in bucket.params) / bucket.nbytes
        values = plan.numel / 2 if plan.sharded else plan.numel  # one of an all-reduce's two legs
        coding = values / codec_speed(codec_name, self._cluster.accelerator)
        return Transfer(round(sent * ratio), seconds * ratio, coding)

    # Time

    def _play(self, recompute: bool, first: bool, last: bool) -> Timeline:
        """One batch. The first of a step follows the optimizer, and the last leads to it."""
        work, line = self._work, Timeline(self._cluster.accelerator)
        stepped = [b for b in reversed(self._trained) if first and b.plan.sharded and not self._is_paged(b)]
        arrivals = {bucket: line.start(self._gathers[bucket]) for bucket in stepped}
        forward = [self._units_of(layer.params) for layer in work.layers]
        backward = [self._units_in_backward(layer, recompute) for layer in reversed(work.layers)]
        cache = _UnitCache(line, [unit for units in forward + backward for unit in units], self._unit_gathers)
        for layer, units in zip(work.layers, forward, strict=True):
            cache.need(units)
            for param in layer.params:
                line.wait(arrivals.get(self._bucket_of.get(id(param)), 0))  # type: ignore[arg-type]
            line.compute(work.seconds(layer.forward))

        queue = self._trained if last or self._stage >= 2 else []
        uses = Counter(self._bucket_of.get(id(param)) for layer in work.layers for param in layer.params)
        launched: list[float] = []
        for layer, units in zip(reversed(work.layers), backward, strict=True):
            cache.need(units)
            line.compute(work.backward_seconds(layer, recompute))
            uses.subtract(self._bucket_of.get(id(param)) for param in layer.params)
            while len(launched) < len(queue):
                if self._stage >= 2 and len(launched) >= STAGING_BUFFERS:  # the next bucket needs room
                    line.wait(launched[-STAGING_BUFFERS])
                if uses[bucket := queue[len(launched)]]:
                    break
                launched.append(line.start(self._reductions[bucket]))
        line.wait(line.link_free)
        return line

    @cached_property
    def _unit_gathers(self) -> dict[int, list[Transfer]]:
        return {unit: [self._gathers[bucket] for bucket in buckets] for unit, buckets in self._units.items()}

    @staticmethod
    def _is_paged(bucket: _Bucket) -> bool:
        return bucket.plan.family.unit is not None

    def _units_of(self, params: Iterable[Tensor]) -> list[int]:
        buckets = (self._bucket_of.get(id(param)) for param in params)
        return [
            bucket.plan.family.unit for bucket in buckets if bucket and bucket.plan.family.unit is not None
        ]

    def _units_in_backward(self, layer: Layer, recompute: bool) -> list[int]:
        if recompute and layer.block is not None and layer.has_backward:
            return self._units_of(layer.params)
        if not layer.reads_weights_in_backward:
            return []
        # Under autocast backward has its own copies of frozen matrices.
        copied = self._work.job.autocasts
        kept = {id(m) for m in layer.matrices if copied and m.itemsize > 2 and not m.requires_grad}
        return self._units_of(param for param in layer.matrices or layer.params if id(param) not in kept)


class _UnitCache:
    """Like the pager, it holds the unit in use and the one that the engine's `Trace` expects next."""

    def __init__(self, line: Timeline, order: list[int], gathers: dict[int, list[Transfer]]) -> None:
        self._line, self._gathers = line, gathers
        self._present: dict[int, float] = {}
        self._trace = Trace()
        self._trace.begin("train")
        for unit in order:
            self._trace.record(unit)
        self._trace.begin("train")

    def need(self, units: list[int]) -> None:
        for unit in units:
            wanted = [number for number in (unit, self._trace.record(unit)) if number in self._gathers]
            self._present = {
                number: self._present[number]
                if number in self._present
                else max(map(self._line.start, self._gathers[number]))
                for number in wanted
            }
            self._line.wait(self._present[unit])
