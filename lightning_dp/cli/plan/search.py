"""List the ways to divide ranks into replicas, shards, tensor-parallel groups and pipeline stages."""

from collections.abc import Iterator

from lightning_dp.cli.plan.mesh_costs import MeshCosts, PlannedUnits
from lightning_dp.cli.plan.pipeline_costs import PipelineCosts, takes_batches
from lightning_dp.cli.plan.quantities import Cluster, Layout, Wanted, divisors
from lightning_dp.cli.plan.workload import Workload
from lightning_dp.pipeline.placement import STAGES_PER_RANK

ROWS = ("ldp_fsdp2", "ldp_fsdp2+hybrid", "ldp_fsdp2+mesh", "ldp_fsdp2+tp", "ldp_pipeline", "ldp_pipeline+tp")
_SEARCHED_SCHEDULES = ("1f1b", "interleaved")
"""GPipe is 1F1B with more memory, and no published run checks the cost of zero-bubble's split backward."""


def layouts(work: Workload, cluster: Cluster, wanted: Wanted) -> Iterator[Layout]:
    """Yield every layout that the strategies could run with the job's global batch, the simplest first."""
    for pipeline in divisors(cluster.ranks) if work.is_chain and not work.packed else [1]:
        for tensor in (1, *work.tensor_plan.sizes):
            data, left_over = divmod(cluster.ranks // pipeline, tensor)
            if left_over or not (batches := work.job.batches(cluster.ranks, data)):
                continue
            schedules: list[str | None] = [
                schedule
                for schedule in ([wanted.schedule] if wanted.schedule else _SEARCHED_SCHEDULES)
                if pipeline * STAGES_PER_RANK[schedule] <= len(work.blocks)
                and takes_batches(schedule, pipeline, batches)
            ]
            for schedule in schedules if pipeline > 1 else [None]:
                for shards in [wanted.shards] if wanted.shards else _shard_counts(data, tensor, cluster):
                    layout = Layout(data // shards, shards, tensor, pipeline, schedule)
                    if data % shards == 0 and wanted.allows(layout):
                        yield layout


def _shard_counts(data: int, tensor: int, cluster: Cluster) -> Iterator[int]:
    """All data-parallel ranks, and then whole nodes of them, at least halving each time."""
    yield (last := data)
    for shards in reversed(divisors(data)):
        if 2 * shards <= last and shards * tensor % cluster.ranks_per_node == 0 and cluster.has_two_links:
            yield (last := shards)


def row_of(layout: Layout, cluster: Cluster) -> str:
    """The name of the row that a layout competes for."""
    if layout.pipeline > 1:
        return "ldp_pipeline+tp" if layout.tensor > 1 else "ldp_pipeline"
    if layout.tensor > 1:
        return "ldp_fsdp2+tp"
    if layout.replicas == 1:
        return "ldp_fsdp2"
    return "ldp_fsdp2+hybrid" if layout.shards == cluster.ranks_per_node else "ldp_fsdp2+mesh"


def costs_of(weights: PlannedUnits, cluster: Cluster, layout: Layout) -> MeshCosts:
    return (PipelineCosts if layout.pipeline > 1 else MeshCosts)(weights, cluster, layout)
