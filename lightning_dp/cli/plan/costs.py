"""Estimate a strategy's memory, traffic and step time for its busiest rank.

The estimates come from the buckets, units, transport and codecs that a real run would use. The time comes
from simulating one step on a device and a link.
"""

import math
import timeit
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dp.cli.plan import quantities
from lightning_dp.cli.plan.layers import Layer
from lightning_dp.cli.plan.quantities import Cluster, Layout, RankGroup
from lightning_dp.cli.plan.workload import Workload
from lightning_dp.comm.bounds import Bounds, filled_chunks
from lightning_dp.comm.codecs import CODECS, Codec, Segment, resolve_codec
from lightning_dp.comm.codecs.codec import Wire
from lightning_dp.comm.streams import Job
from lightning_dp.comm.transport import Pending, Traffic, Transport
from lightning_dp.engine.bucket import BucketKeyRules
from lightning_dp.engine.compression import codec_for_stage
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.footprint import Footprint, ModelState, PlannedBucket
from lightning_dp.engine.interop.optimizer_rules import is_known
from lightning_dp.engine.layout import Split
from lightning_dp.engine.quantised.weights import is_quantised
from lightning_dp.engine.staging import STAGING_BUFFERS
from lightning_dp.engine.zero3.trace import Trace

META = torch.device("meta")


@dataclass
class Estimate:
    """One strategy's costs, for the busiest rank and for one optimizer step."""

    name: str
    strategy: str
    arguments: dict[str, Any]
    recompute: bool
    layout: Layout
    batches: int
    """The Trainer's `accumulate_grad_batches`."""
    device: ModelState = field(default_factory=ModelState)
    host: ModelState = field(default_factory=ModelState)
    working: int = 0
    host_working: int = 0
    activations: int = 0
    sent_within: float = 0
    sent_between: float = 0
    """The bytes sent to other replicas, under DiLoCo and hybrid sharding."""
    sent_in_tensor_groups: float = 0
    """It is a part of `sent_within`."""
    step_seconds: float = 0
    waiting_seconds: float = 0
    """The time that the device waits for the network."""
    latency_seconds: float = 0
    """The part of the link's time that does not depend on the bytes, whether the device waits or not."""
    idle_seconds: float = 0
    """A pipeline's bubble."""
    pipeline_ranks: list["Estimate"] = field(default_factory=list)
    """The memory of each rank of a pipeline."""
    exact: bool = True

    @property
    def device_bytes(self) -> int:
        return self.device.total + self.working + self.activations

    @property
    def host_bytes(self) -> int:
        return self.host.total + self.host_working

    @property
    def sent(self) -> float:
        return self.sent_within + self.sent_between

    def add(self, sim: "StepSimulation", times: int = 1) -> None:
        self.sent_within += times * sim.sent
        self.sent_in_tensor_groups += times * sim.summed
        self.step_seconds += times * sim.now
        self.waiting_seconds += times * sim.waited
        self.latency_seconds += times * sim.latency


class Transfer(NamedTuple):
    """The cost of one collective."""

    sent: int
    seconds: float
    """The time on the link, with the latency."""
    latency: float
    codec_seconds: float = 0
    """The time on the device, which cannot train meanwhile."""

    @classmethod
    def gather(cls, sent: int, group: RankGroup) -> "Transfer":
        latency = group.gather_latency if sent else 0
        return cls(sent, sent / group.speed + latency, latency)

    @classmethod
    def all_reduce(cls, sizes: Sequence[float], group: RankGroup) -> "Transfer":
        """One all-reduce of each size, in turn."""
        sent = round(2 * sum(sizes) * (group.size - 1) / group.size)
        latency = len(sizes) * group.all_reduce_latency
        return cls(sent, sent / group.speed + latency, latency)

    @classmethod
    def send(cls, nbytes: int, group: RankGroup) -> "Transfer":
        return cls(nbytes, nbytes / group.speed + group.send_latency, group.send_latency)


class StepSimulation:
    """The clocks of a device that computes, and of a link that carries one collective at a time."""

    def __init__(self, accelerator: str) -> None:
        self._seconds_per_byte = 1 / quantities.CPU_SOCKET_SPEED if accelerator == "cpu" else 0
        self.now = self.waited = self.link_free = self.latency = 0.0
        self.sent = self.summed = 0
        """The bytes sent, and those of them that went to tensor-parallel ranks."""

    def compute(self, seconds: float) -> None:
        self.now += seconds

    def start(self, transfer: Transfer) -> float:
        """Start a collective, and return the time at which it ends."""
        self.now += transfer.codec_seconds
        self.sent += transfer.sent
        self.latency += transfer.latency
        self.link_free = max(self.link_free, self.now) + transfer.seconds
        self.now += transfer.sent * self._seconds_per_byte
        return self.link_free

    def block(self, transfer: Transfer) -> None:
        """Run a collective on a link of its own, and wait for it."""
        self.sent += transfer.sent
        self.latency += transfer.latency
        self.wait(self.now + transfer.seconds)

    def wait(self, until: float) -> None:
        self.waited += max(until - self.now, 0)
        self.now = max(self.now, until)


class EngineCosts:
    """The costs of DDP and ZeRO, derived from the buckets that the engine would lay out."""

    def __init__(self, work: Workload, cluster: Cluster, ranks: int, arguments: dict[str, Any]) -> None:
        """`arguments` are the strategy's. `ranks` is the number of ranks that train one copy of the model."""
        self._work, self._cluster, self._ranks, self._arguments = work, cluster, ranks, arguments
        self._stage = arguments.get("stage", 0)
        config = EngineConfig(
            stage=self._stage,
            codec=codec_for_stage(resolve_codec(arguments.get("compression")), self._stage),
            optimizer_sharding=work.optimizers.sharding or "auto",
            offload_optimizer=arguments.get("offload_optimizer"),
            offload_parameters=arguments.get("offload_parameters"),
        )
        if work.job.bucket_cap_mb is not None:
            config = replace(config, bucket_cap_bytes=int(work.job.bucket_cap_mb * 2**20))
        units = work.units if self._stage == 3 else {}
        keys = BucketKeyRules(work.model, config, META).assign(work.entries, work.optimizers.members, units)
        device = torch.device("cpu" if cluster.accelerator == "cpu" else "cuda")
        footprint = Footprint(work.model, keys, config, ranks, device, work.optimizers.state, work.blocks)
        self._footprint = footprint
        self._buckets, self._trained, self._units = footprint.buckets, footprint.trained, footprint.units
        self._bucket_of = {id(param): bucket for bucket in self._buckets for param in bucket.params}
        self._transport = DryTransport(ranks, footprint.rank)

    def estimate(self, name: str, recompute: bool) -> Estimate:
        shards = self._ranks if self._stage else 1
        layout, batches = (
            Layout(self._cluster.ranks // shards, shards),
            self._work.job.accumulate_grad_batches,
        )
        strategy = "ZeROStrategy" if self._stage else "BucketedDDPStrategy"
        estimate = Estimate(name, strategy, dict(self._arguments), recompute, layout, batches)
        estimate.exact = "compression" not in self._arguments
        footprint, in_groups = self._footprint, all(map(is_known, self._work.optimizers.members))
        estimate.device, estimate.host = replace(footprint.device), replace(footprint.host)
        estimate.host_working = footprint.pinned_padding
        copies = self._work.autocast_copies(recompute, self._stage == 3)
        estimate.working = footprint.working_bytes(in_groups) + copies
        estimate.activations = self._work.activation_bytes(recompute)
        estimate.add(self._simulate(recompute, first=True, last=batches == 1))
        if batches > 1:
            estimate.add(self._simulate(recompute, first=False, last=False), batches - 2)
            estimate.add(self._simulate(recompute, first=False, last=True))
        if host := estimate.host:
            moved = host.gradients * (batches + (not host.weights)) + host.weights * 2 * batches
            on_host = 2 * host.total / quantities.HOST_BANDWIDTH
            estimate.step_seconds += moved / quantities.HOST_LINK + on_host
        return estimate

    # Traffic

    @cached_property
    def _reductions(self) -> dict[PlannedBucket, Transfer]:
        def sent(bucket: PlannedBucket) -> int:
            if bucket.plan.sharded:
                return self._transport.reduce_scatter_bytes(bucket.plan.bounds, bucket.plan.bucket_key.dtype)
            return self._transport.all_reduce_bytes(bucket.nbytes)

        return {b: self._transfer(b, sent(b), self._arguments.get("compression")) for b in self._trained}

    @cached_property
    def _gathers(self) -> dict[PlannedBucket, Transfer]:
        def gather(bucket: PlannedBucket) -> Transfer:
            sent = self._transport.all_gather_bytes(bucket.plan.bounds, bucket.plan.bucket_key.dtype)
            codec = None if bucket.unit is None else self._arguments.get("weight_compression")
            return self._transfer(bucket, sent, codec)

        return {bucket: gather(bucket) for bucket in self._buckets if bucket.plan.sharded}

    def _transfer(self, bucket: PlannedBucket, sent: int, codec_name: str | None) -> Transfer:
        plan, link_bytes = bucket.plan, sent
        if plan.bucket_key.split is Split.WHOLE_TENSORS:  # the largest chunk sets the pace, whoever owns it
            sizes = [chunk.stop - chunk.start for chunk in filled_chunks(plan.bounds).values()]
            # NCCL pads the chunks, or else sums the whole buffer. See `NativeTransport`.
            most = plan.numel * (2 if self._cluster.accelerator != "cpu" and len(sizes) > 1 else 1)
            link_bytes = min(max(sizes, default=0) * (self._ranks - 1), most) * plan.bucket_key.dtype.itemsize
        group = self._cluster.group(self._ranks)
        seconds = link_bytes / group.speed
        latency = group.gather_latency if plan.sharded else group.all_reduce_latency
        codec = resolve_codec(codec_name)
        if codec_name is None or codec is None or not codec.applies_to(plan.bucket_key.dtype):
            return Transfer(sent, seconds + latency, latency)
        ratio = sum(encoded_bytes(codec_name, param.shape) for param in bucket.params) / bucket.nbytes
        values = plan.numel / 2 if plan.sharded else plan.numel  # one of an all-reduce's two legs
        coding = values / codec_speed(codec_name, self._cluster.accelerator)
        latency = group.gather_latency * (1 if plan.sharded else 2)  # every rank sends to every other
        return Transfer(round(sent * ratio), seconds * ratio + latency, latency, coding)

    # Time

    def _simulate(self, recompute: bool, first: bool, last: bool) -> StepSimulation:
        """Simulate one batch. `first` and `last` give its position in the optimizer step."""
        work, sim = self._work, StepSimulation(self._cluster.accelerator)
        stepped = [b for b in reversed(self._trained) if first and b.plan.sharded and b.unit is None]
        arrivals = {bucket: sim.start(self._gathers[bucket]) for bucket in stepped}
        forward = [self._units_of(layer.params) for layer in work.layers]
        backward = [self._units_in_backward(layer, recompute) for layer in reversed(work.layers)]
        cache = _UnitCache(sim, [unit for units in forward + backward for unit in units], self._unit_gathers)
        packed_forward = list(map(self._packed_in, work.layers))
        packed_backward = [self._packed_in(layer) * layer.has_backward for layer in reversed(work.layers)]
        order = [block for blocks in packed_forward + packed_backward for block in blocks]
        packed_cache = _UnitCache(sim, order, self._packed_gathers)
        for layer, units, packed in zip(work.layers, forward, packed_forward, strict=True):
            cache.need(units)
            packed_cache.need(packed)
            for param in layer.params:
                sim.wait(arrivals.get(self._bucket_of.get(id(param)), 0))  # type: ignore[arg-type]
            sim.compute(work.seconds(work.job.batch_size * layer.forward))

        queue = self._trained if last or self._stage >= 2 else []
        uses = Counter(self._bucket_of.get(id(param)) for layer in work.layers for param in layer.params)
        launched: list[float] = []
        for layer, units, packed in zip(reversed(work.layers), backward, packed_backward, strict=True):
            cache.need(units)
            packed_cache.need(packed)
            sim.compute(work.backward_seconds(layer, recompute))
            uses.subtract(self._bucket_of.get(id(param)) for param in layer.params)
            while len(launched) < len(queue):
                if self._stage >= 2 and len(launched) >= STAGING_BUFFERS:  # the next one needs a buffer
                    sim.wait(launched[-STAGING_BUFFERS])
                if uses[bucket := queue[len(launched)]]:
                    break
                launched.append(sim.start(self._reductions[bucket]))
        sim.wait(sim.link_free)
        return sim

    @cached_property
    def _unit_gathers(self) -> dict[int, list[Transfer]]:
        return {unit: [self._gathers[bucket] for bucket in buckets] for unit, buckets in self._units.items()}

    @cached_property
    def _packed_gathers(self) -> dict[int, list[Transfer]]:
        """Quantised weights have no buckets, and are gathered by block."""
        group, sizes = self._cluster.group(self._ranks), self._work.packed.items()
        return {id(block): [Transfer.gather(n - n // self._ranks, group)] for block, n in sizes}

    def _packed_in(self, layer: Layer) -> list[int]:
        is_sharded = self._stage == 3 and any(map(is_quantised, layer.params))
        return [id(layer.module if layer.block is None else layer.block)] if is_sharded else []

    def _units_of(self, params: Iterable[Tensor]) -> list[int]:
        buckets = (self._bucket_of.get(id(param)) for param in params)
        return [bucket.unit for bucket in buckets if bucket and bucket.unit is not None]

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
    """Simulates ZeRO-3's unsharder, which holds the unit in use and the one that `Trace` expects next."""

    def __init__(self, sim: StepSimulation, order: list[int], gathers: dict[int, list[Transfer]]) -> None:
        self._sim, self._gathers = sim, gathers
        self._unsharded_at: dict[int, float] = {}
        self._trace = Trace()
        self._trace.begin("train")
        for unit in order:
            self._trace.record(unit)
        self._trace.begin("train")

    def need(self, units: list[int]) -> None:
        for unit in units:
            wanted = [number for number in (unit, self._trace.record(unit)) if number in self._gathers]
            self._unsharded_at = {
                number: self._unsharded_at[number]
                if number in self._unsharded_at
                else max(map(self._sim.start, self._gathers[number]))
                for number in wanted
            }
            self._sim.wait(self._unsharded_at[unit])


class DryTransport(Transport):
    """A transport without peers. It counts bytes as a real one does, and sends nothing."""

    def __init__(self, world_size: int, rank: int = 0, device: torch.device = META) -> None:
        self.world_size, self.rank, self.device = world_size, rank, device
        self.traffic = Traffic()
        self.last_job: Job = tuple

    def sent_by(self, collective: Callable[..., object], *arguments: Any) -> int:
        before = self.traffic.bytes_sent
        collective(*arguments)
        return self.traffic.bytes_sent - before

    def all_reduce_bytes(self, nbytes: int) -> int:
        return self.sent_by(self.all_reduce, _meta_buffer(nbytes, torch.uint8))

    def reduce_scatter_bytes(self, bounds: Bounds, dtype: torch.dtype) -> int:
        own = _meta_buffer(bounds[self.rank + 1] - bounds[self.rank], dtype)
        return self.sent_by(self.reduce_scatter, _meta_buffer(bounds[-1], dtype), bounds, own)

    def all_gather_bytes(self, bounds: Bounds, dtype: torch.dtype) -> int:
        return self.sent_by(self.all_gather, _meta_buffer(bounds[-1], dtype), bounds)

    def exchange(self, outgoing: Sequence[Tensor], incoming: Tensor, sizes: Sequence[int]) -> Job:
        incoming.zero_()
        return lambda: None

    def _launch(self, job: Job, sent: int) -> Pending:
        self.traffic.bytes_sent += sent
        self.last_job = job
        return Pending(lambda: None, self.traffic)

    def _nothing(self, *_: Any, **__: Any) -> None:
        pass

    _all_reduce = _reduce_scatter = _all_gather = _nothing


def _meta_buffer(numel: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(numel, dtype=dtype, device=META)


@cache
def encoded_bytes(name: str, shape: torch.Size) -> int:
    """The size of a tensor on the wire. Blocks never span two tensors, so the sizes add up."""
    codec, numel = CODECS[name](), shape.numel()
    if type(codec).open is Codec.open:
        return math.ceil(numel / codec.block_size) * sum(Wire(codec).row_bytes)
    pair = DryTransport(2)  # each of two ranks sends the whole size once
    channel = codec.open(pair, numel, [Segment("", 0, shape)])
    return pair.sent_by(channel.all_reduce, _meta_buffer(numel, torch.float32))


@cache
def codec_speed(name: str, accelerator: str) -> float:
    """The values per second that an all-reduce encodes and decodes. A CPU is timed here, on one thread."""
    if accelerator != "cpu":
        return quantities.GPU_CODEC_SPEED
    values = torch.randn(2048, 2048, generator=torch.Generator().manual_seed(0))
    pair = DryTransport(2, device=values.device)
    CODECS[name]().open(pair, values.numel(), [Segment("", 0, values.shape)]).all_reduce(values.view(-1))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return values.numel() / min(timeit.repeat(pair.last_job, number=1, repeat=3))
    finally:
        torch.set_num_threads(threads)
