"""Estimate `PipelineStrategy`, whose stages are each sharded as under `FSDP2Strategy`.

A stage gathers its weights at the start of a window of micro-batches, and reduces its gradients at the end.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise

from lightning_dp.cli.plan.costs import Estimate, StepSimulation, Transfer
from lightning_dp.cli.plan.mesh_costs import MeshCosts, UnitCost
from lightning_dp.cli.plan.parts import ModelPart
from lightning_dp.cli.plan.quantities import SCHEDULES


def takes_batches(schedule: str, ranks: int, batches: int) -> bool:
    """Whether torch's schedule runs a window of that many micro-batches."""
    return batches >= ranks and (SCHEDULES[schedule] == 1 or batches % (batches // ranks) == 0)


def batches_in_flight(schedule: str, rank: int, ranks: int, stages_per_rank: int, batches: int) -> int:
    """How many forwards, over all of its stages, a rank has run at most without their backwards."""
    in_a_round = batches // max(batches // ranks, 1)
    ahead = {
        "gpipe": batches,
        "1f1b": ranks - rank,
        "interleaved": (stages_per_rank - 1) * in_a_round + 2 * (ranks - 1 - rank) + 1,
        # A later rank starts with fewer forwards, and puts off its weights' gradients by as many.
        "zero_bubble": (stages_per_rank - 1) * in_a_round + ranks,
    }
    return min(ahead[schedule], stages_per_rank * batches)


def balance(costs: Sequence[float], stages: int) -> list[int]:
    """Return the index of each stage's first block, and the number of blocks."""
    ends, cuts = list(accumulate(costs, initial=0)), [0]
    for stage in range(1, stages):
        allowed = range(cuts[-1] + 1, len(costs) - (stages - stage) + 1)
        cuts.append(min(allowed, key=lambda cut: abs(ends[cut] - ends[-1] * stage / stages)))
    return [*cuts, len(costs)]


class PipelineCosts(MeshCosts):
    """The costs of `PipelineStrategy` in one layout. Memory is that of the rank which needs most."""

    strategy = "PipelineStrategy"

    @property
    def stages_per_rank(self) -> int:
        return SCHEDULES[self.layout.schedule or ""]

    def estimate(self, name: str, recompute: bool) -> Estimate:
        ranks = self.by_rank(name, recompute)
        passes = [self._one_batch(rank, recompute) for rank in range(self.layout.pipeline)]
        slowest = max(passes, key=lambda sim: sim.now)
        estimate = max(ranks, key=lambda rank: rank.device_bytes)
        estimate.add(slowest, self.batches)
        # The slowest rank is idle while the first batch reaches it, and while the last one returns.
        idle = (sum(sim.now for sim in passes) - slowest.now) / self.stages_per_rank
        if self.layout.schedule == "zero_bubble":
            # The weights' gradients leave the critical path, and fill as much again of the wait.
            idle *= 1 / 5 if recompute else 1 / 3
        estimate.idle_seconds = idle
        estimate.step_seconds += idle
        # The first rank is the first to need its weights, and the last to have its gradients.
        sim = StepSimulation(self.cluster.accelerator)
        for unit in self._units_of(0):
            sim.block(self.among_shards(unit.gathered))
            sim.block(self.among_shards(unit.reduced))
            sim.block(between := self.among_replicas(unit))
            sim.sent -= between.sent
            estimate.sent_between += between.sent
        estimate.add(sim)
        return estimate

    def by_rank(self, name: str, recompute: bool) -> list[Estimate]:
        """The memory of each rank of a pipeline."""
        return [self._memory(rank, self.start(name, recompute)) for rank in range(self.layout.pipeline)]

    @cached_property
    def stages(self) -> list[range]:
        """The positions in `parts` of each stage."""
        before, *costs, after = (part.forward + part.backward for part in self.parts)
        costs[0] += before
        costs[-1] += after
        inner = [cut + 1 for cut in balance(costs, self.layout.pipeline * self.stages_per_rank)[1:-1]]
        return [range(*ends) for ends in pairwise([0, *inner, len(self.parts)])]

    @cached_property
    def _units(self) -> list[UnitCost]:
        before, after = self.weights.ends
        return list(map(self.unit, (before, *self.weights.blocks, after)))

    def start(self, name: str, recompute: bool) -> Estimate:
        estimate = super().start(name, recompute)
        own = {"pipeline_parallel_size": self.layout.pipeline, "schedule": self.layout.schedule}
        estimate.arguments = own | estimate.arguments
        return estimate

    def _stages_of(self, rank: int) -> list[list[ModelPart]]:
        return [[self.parts[n] for n in stage] for stage in self.stages[rank :: self.layout.pipeline]]

    def _units_of(self, rank: int) -> list[UnitCost]:
        return [self._units[n] for stage in self.stages[rank :: self.layout.pipeline] for n in stage]

    def _links_of(self, rank: int) -> int:
        """How many tensors the rank receives for a batch, forward and backward. It sends as many."""
        return 2 * self.stages_per_rank - (rank == 0) - (rank == self.layout.pipeline - 1)

    def _memory(self, rank: int, estimate: Estimate) -> Estimate:
        layout, units = self.layout, self._units_of(rank)
        estimate.device = self.state(units)
        # Gradients add up in the dtype of their reduction, which copies those of one unit at a time.
        passing = max(max(unit.gathered + unit.gradients, unit.reduced) for unit in units)
        estimate.working = layout.shards * (sum(unit.gathered + unit.reduced for unit in units) + passing)
        estimate.working += self.packed_buffers(units)
        sizes = (layout.pipeline, self.stages_per_rank, self.batches)
        in_flight = batches_in_flight(layout.schedule or "", rank, *sizes)
        # A stage keeps what it has sent until its backward, for which it receives a gradient.
        estimate.working += round((in_flight + 1) * self.parts[1].entering)
        estimate.activations = self.work.activation_bytes(
            estimate.recompute, self._stages_of(rank), in_flight
        )
        return estimate

    def _one_batch(self, rank: int, recompute: bool) -> StepSimulation:
        sim, layout = StepSimulation(self.cluster.accelerator), self.layout
        parts = [part for stage in self._stages_of(rank) for part in stage]
        sim.start(self.among_shards(2 * sum(unit.packed for unit in self._units_of(rank))))
        self.run(sim, parts, False, recompute)
        self.run(sim, parts, True, recompute)
        sim.wait(sim.link_free)
        if recompute and layout.schedule == "zero_bubble":  # Each half of backward recomputes.
            self.run(sim, [part for part in parts if part.repeated], False, recompute)
        neighbours = self.cluster.group(layout.pipeline, layout.tensor * layout.data)
        for _ in range(self._links_of(rank)):
            sim.block(Transfer.send(round(self.parts[1].entering), neighbours))
        return sim
