"""Estimate `PipelineStrategy`, whose stages are each sharded as under `FSDP2Strategy`.

A stage gathers its weights at the start of a window of micro-batches, and reduces its gradients at the end.
"""

from dataclasses import replace
from functools import cached_property
from itertools import pairwise

from lightning_dp.cli.plan.costs import Estimate, StepSimulation, Transfer
from lightning_dp.cli.plan.mesh_costs import MeshCosts, UnitCost, Weight
from lightning_dp.cli.plan.parts import ModelPart
from lightning_dp.pipeline.placement import STAGES_PER_RANK


def takes_batches(schedule: str, ranks: int, batches: int) -> bool:
    """Whether torch's schedule runs a window of that many micro-batches."""
    return batches >= ranks and (STAGES_PER_RANK[schedule] == 1 or batches % (batches // ranks) == 0)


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


class PipelineCosts(MeshCosts):
    """The costs of `PipelineStrategy` in one layout. Memory is that of the rank which needs most."""

    strategy = "PipelineStrategy"

    @property
    def stages_per_rank(self) -> int:
        return STAGES_PER_RANK[self.layout.schedule or ""]

    def estimate(self, name: str, recompute: bool) -> Estimate:
        ranks = [self._memory(rank, self.start(name, recompute)) for rank in range(self.layout.pipeline)]
        passes = [self._one_batch(rank, recompute) for rank in range(self.layout.pipeline)]
        slowest = max(passes, key=lambda sim: sim.now)
        estimate = replace(max(ranks, key=lambda rank: rank.device_bytes), pipeline_ranks=ranks)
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

    @cached_property
    def stages(self) -> list[range]:
        """The positions in `parts` of each stage."""
        inner = [
            start + 1 for start in self.work.stage_starts(self.layout.pipeline * self.stages_per_rank)[1:]
        ]
        return [range(*ends) for ends in pairwise([0, *inner, len(self.parts)])]

    @cached_property
    def _units(self) -> list[UnitCost]:
        before, after = self.weights.ends
        units = (before, *self.weights.blocks, after)
        return [self.unit(tuple(map(self._unsharded, unit)) if self._is_plain else unit) for unit in units]

    @property
    def _is_plain(self) -> bool:
        """A stage of one rank keeps ordinary parameters, as one process would."""
        return self.layout.pipeline == self.cluster.ranks

    def _unsharded(self, weight: Weight) -> Weight:
        stored = weight.stored if self.work.job.autocasts else weight.gathered
        return weight._replace(stored=stored, optimizer=weight.optimizer * stored / weight.stored)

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
        if self._is_plain:  # It holds one new gradient, and autocast's copies of the weights.
            copies = sum(unit.gathered for unit in units) * self.work.job.autocasts
            estimate.working = copies + max(unit.reduced for unit in units)
        sizes = (layout.pipeline, self.stages_per_rank, self.batches)
        in_flight = batches_in_flight(layout.schedule or "", rank, *sizes)
        # Until its backward, a stage keeps what it has received and sent. A gradient then comes and goes.
        ends = self._links_of(rank) / self.stages_per_rank
        estimate.working += round((in_flight + 1) * ends * self.parts[1].entering)
        estimate.activations = self.work.activation_bytes(
            estimate.recompute, self._stages_of(rank), in_flight
        )
        return estimate

    def _one_batch(self, rank: int, recompute: bool) -> StepSimulation:
        sim, layout = StepSimulation(self.cluster.accelerator), self.layout
        parts = [part for stage in self._stages_of(rank) for part in stage]
        self.run(sim, parts, False, recompute)
        self.run(sim, parts, True, recompute)
        if recompute and layout.schedule == "zero_bubble":  # Each half of backward recomputes.
            self.run(sim, [part for part in parts if part.repeated], False, recompute)
        neighbours = self.cluster.group(layout.pipeline, layout.tensor * layout.data)
        for _ in range(self._links_of(rank)):
            sim.block(Transfer.send(round(self.parts[1].entering), neighbours))
        return sim
