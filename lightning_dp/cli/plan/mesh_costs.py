"""Estimate `FSDP2Strategy` on a mesh of replicas, shards and tensor-parallel ranks."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_dp.cli.plan.costs import META, Estimate, StepSimulation, Transfer
from lightning_dp.cli.plan.parts import ModelPart
from lightning_dp.cli.plan.quantities import Cluster, Layout
from lightning_dp.cli.plan.workload import Workload
from lightning_dp.engine.footprint import ModelState
from lightning_dp.engine.quantised.weights import without_quantised
from lightning_dp.fsdp2.reduction import unshardable
from lightning_dp.fsdp2.settings import MeshShape, ShardingSettings
from lightning_dp.fsdp2.sharding import Places, assign_parameters, precision_policy
from lightning_dp.fsdp2.weight import autocast_rounds


class Weight(NamedTuple):
    """A parameter's shape, and the bytes of an element in each of its forms."""

    rows: int
    columns: int
    split: int | None
    """The dimension that tensor parallelism divides."""
    stored: int
    gathered: int
    """It is 0 for the bytes of quantised weights, which are gathered apart from the unit."""
    reduced: int
    """It is 0 for a frozen parameter."""
    optimizer: float


@dataclass
class UnitCost:
    """The bytes of one rank's shards: as they are kept, and in the dtypes in which they travel."""

    state: ModelState = field(default_factory=ModelState)
    gathered: int = 0
    packed: int = 0
    gradients: int = 0
    reduced: int = 0


class PlannedUnits:
    """A model's parameters in the units that `FSDP2Strategy` would shard."""

    def __init__(self, work: Workload) -> None:
        self.work, model = work, work.model
        self._settings = ShardingSettings(MeshShape(1, 1, 1), META, work.job.precision, True, False, False)
        self.unit_cost = cache(_unit_cost)
        with without_quantised(model):
            plain = unshardable(model)
            members = assign_parameters(model, work.blocks, set(plain))[0]
        self.whole = ModelState(weights=work.buffer_bytes + sum(param.nbytes for param in plain))
        """What every rank holds whole."""
        for param in (param for param in plain if param.requires_grad):
            self.whole.gradients += param.nbytes
            self.whole.optimizer += work.state_bytes(param, param.numel())
        units = {unit: list(map(self._describe, parameters)) for unit, parameters in members.items()}
        for module, nbytes in work.packed.items():
            units[module if module in units else model].append(Weight(nbytes, 1, None, 1, 0, 0, 0))
        self.root, *self.blocks = map(tuple, units.values())

        def used_in(part: ModelPart) -> tuple[Weight, ...]:
            modules = {layer.module for layer in part.layers}
            own = (places for places in members[model] if any(p.owner(model) in modules for p in places))
            return tuple(map(self._describe, own))

        self.ends = used_in(work.parts(1)[0]), used_in(work.parts(1)[-1])
        """The root's weights that run before the blocks, and after them. A tied one is in both."""

    def _describe(self, places: Places) -> Weight:
        work, settings = self.work, self._settings
        param: Tensor = places[0].parameter(work.model)
        owner, stored = places[0].owner(work.model), param.dtype
        if settings.low_dtype is not None:  # the model is not cast, and what trains is kept in fp32
            stored = torch.float32 if param.requires_grad else work.built_dtypes[id(param)]
        is_cast = not settings.autocasts or all(autocast_rounds(p.owner(work.model)) for p in places)
        gathered = settings.low_dtype if settings.low_dtype is not None and is_cast else stored
        reduced = (precision_policy(settings).reduce_dtype or stored).itemsize * param.requires_grad
        split = None
        if style := work.tensor_plan.styles.get(owner):
            split = int(style.startswith("colwise") != isinstance(owner, nn.Linear))
        split = split if split is not None and split < param.ndim else None
        columns = param.numel() // len(param)
        sizes = (stored.itemsize, gathered.itemsize, reduced, work.state_bytes(param, 1))
        return Weight(len(param), columns, split, *sizes)


def _unit_cost(weights: tuple[Weight, ...], shards: int, tensor: int) -> UnitCost:
    unit = UnitCost()
    for weight in weights:
        rows = math.ceil(weight.rows / (tensor if weight.split == 0 else 1) / shards)
        numel = rows * math.ceil(weight.columns / (tensor if weight.split == 1 else 1))
        unit.state.weights += numel * weight.stored
        unit.gathered += numel * weight.gathered
        unit.packed += numel * (not weight.gathered and shards > 1)
        if weight.reduced:
            unit.state.gradients += numel * weight.stored
            unit.state.optimizer += numel * weight.optimizer
            unit.gradients += numel * weight.gathered
            unit.reduced += numel * weight.reduced
    return unit


class MeshCosts:
    """The costs of `FSDP2Strategy` in one layout."""

    strategy = "FSDP2Strategy"

    def __init__(self, weights: PlannedUnits, cluster: Cluster, layout: Layout) -> None:
        self.weights, self.work, self.cluster, self.layout = weights, weights.work, cluster, layout
        self.parts = self.work.parts(layout.tensor)
        self.batches = self.work.job.batches(cluster.ranks, layout.data)
        self._shards = cluster.group(layout.shards, layout.tensor)
        self._replicas = cluster.group(layout.replicas, layout.tensor * layout.shards)
        self._tensor = cluster.group(layout.tensor)

    def estimate(self, name: str, recompute: bool) -> Estimate:
        estimate = self.start(name, recompute)
        root, *blocks = map(self.unit, (self.weights.root, *self.weights.blocks))
        estimate.device = self.state([root, *blocks])
        # A block is gathered into a buffer and copied out of it, while the one before is still in use.
        busiest = max((3 * unit.gathered + unit.gradients + unit.reduced for unit in blocks), default=0)
        estimate.working = self.layout.shards * (root.gathered + root.gradients + max(busiest, root.reduced))
        # Quantised weights are gathered two blocks at a time.
        estimate.working += self.layout.shards * sum(sorted(unit.packed for unit in (root, *blocks))[-2:])
        estimate.activations = self.work.activation_bytes(recompute, [self.parts])
        estimate.add(self._simulate(root, blocks, recompute), self.batches)
        estimate.sent_between = self.batches * sum(self.among_replicas(u).sent for u in (root, *blocks))
        return estimate

    def start(self, name: str, recompute: bool) -> Estimate:
        layout = self.layout
        arguments: dict[str, Any] = {}
        if layout.replicas > 1:
            arguments["sharding_strategy"] = "HYBRID_SHARD"
            if (layout.shards, layout.tensor, layout.pipeline) != (self.cluster.ranks_per_node, 1, 1):
                arguments["device_mesh"] = [layout.replicas, layout.shards]
        if layout.tensor > 1:
            arguments["tensor_parallel_size"] = layout.tensor
            arguments["tensor_parallel_plan"] = dict(self.work.tensor_plan.patterns)
        return Estimate(name, self.strategy, arguments, recompute, layout, self.batches)

    def unit(self, weights: tuple[Weight, ...]) -> UnitCost:
        return self.weights.unit_cost(weights, self.layout.shards, self.layout.tensor)

    def state(self, units: Iterable[UnitCost]) -> ModelState:
        total = replace(self.weights.whole)
        for unit in units:
            total.weights += unit.state.weights
            total.gradients += unit.state.gradients
            total.optimizer += unit.state.optimizer
        return total

    def among_shards(self, shard_bytes: int) -> Transfer:
        """With even shards, a gather and a reduce-scatter send the same."""
        return Transfer.gather(shard_bytes * (self.layout.shards - 1), self._shards)

    def among_replicas(self, unit: UnitCost) -> Transfer:
        return Transfer.all_reduce([unit.reduced] * bool(unit.reduced), self._replicas)

    def run(self, sim: StepSimulation, parts: Sequence[ModelPart], backward: bool, recompute: bool) -> None:
        """Compute the parts in one direction. Tensor-parallel sums overlap with nothing."""
        for part in parts:
            again = recompute and part.repeated > 0
            sim.compute(
                self.work.seconds(part.backward + again * part.repeated if backward else part.forward)
            )
            sums = part.backward_sums + part.forward_sums * again if backward else part.forward_sums
            if sums:
                sim.block(transfer := Transfer.all_reduce(sums, self._tensor))
                sim.summed += transfer.sent

    def _simulate(self, root: UnitCost, blocks: list[UnitCost], recompute: bool) -> StepSimulation:
        """Simulate one batch. A CPU has no streams, so only the gathers of backward overlap there."""
        sim, streams = StepSimulation(self.cluster.accelerator), self.cluster.accelerator != "cpu"
        before, *by_block, after = self.parts
        replicas_done = 0.0

        def gather(position: int, is_cached: bool = False) -> float:
            if not 0 <= position < len(blocks):
                return 0
            sim.start(self.among_shards(0 if is_cached else blocks[position].packed))
            return sim.start(self.among_shards(blocks[position].gathered))

        def reduce(unit: UnitCost) -> float:
            nonlocal replicas_done
            done, between = sim.start(self.among_shards(unit.reduced)), self.among_replicas(unit)
            replicas_done = max(replicas_done, done) + between.seconds
            if self._shards.leaves_node:  # The two collectives then share a link.
                sim.link_free = replicas_done
            sim.wait(0 if streams else replicas_done)
            return done

        sim.wait(sim.start(self.among_shards(root.gathered + root.packed)))
        # The first block's quantised weights are still there from the last backward.
        upcoming = gather(0, is_cached=True) if streams else 0.0
        for position, part in enumerate(by_block):
            sim.wait(upcoming if streams else gather(position, is_cached=position == 0))
            upcoming = gather(position + 1) if streams else 0
            self.run(sim, [part], False, recompute)
        self.run(sim, [before, after], False, recompute)
        self.run(sim, [before, after], True, recompute)
        upcoming = reduced = 0.0  # the last block has stayed gathered
        for position, part in reversed(list(enumerate(by_block))):
            if not part.has_backward:
                break
            sim.wait(upcoming)
            upcoming = gather(position - 1)
            self.run(sim, [part], True, recompute)
            sim.wait(reduced)  # there is one buffer for the gradients in flight
            reduced = reduce(blocks[position])
        reduce(root)
        if plain := self.weights.whole.gradients:
            sim.start(Transfer.all_reduce([plain], self.cluster.group(self.cluster.ranks)))
        sim.wait(max(sim.link_free, replicas_done))
        return sim
