"""Say where an estimate goes beyond the runs that `python -m benchmarks.planner.published` compares with."""

from collections.abc import Iterator

from lightning_dp.cli.plan.costs import Estimate
from lightning_dp.cli.plan.quantities import Cluster, show_count
from lightning_dp.cli.plan.sources import AssumedTransformer
from lightning_dp.cli.plan.workload import Workload
from lightning_dp.engine.quantised.weights import quantised_weights

CHECKED = {
    "ranks": (1, 16_384),
    "shards": (1, 128),
    "tensor-parallel ranks": (1, 8),
    "pipeline ranks": (1, 16),
    "tokens in a sample": (1, 32_768),
    "tokens in a batch": (8192, 131_072),
    "tokens in a step": (131_072, 16_777_216),
    "parameters": (8_000_000_000, 406_000_000_000),
}
"""The least and the most of each quantity among those runs."""
_CHECKED_SCHEDULES = (None, "1f1b", "interleaved")
_MOST_RANKS_WITH_MEMORY = 512


def extrapolations(estimate: Estimate, work: Workload, cluster: Cluster) -> Iterator[str]:
    if cluster.accelerator == "cpu":
        yield "CPUs"
        return
    layout, job, params = estimate.layout, work.job, list(work.model.parameters())
    sizes = (cluster.ranks, layout.shards, layout.tensor, layout.pipeline)
    tokens = (job.sequence_length * samples for samples in (1, job.batch_size, job.samples(cluster.ranks)))
    values = (*sizes, *tokens, work.parameter_count)
    for (name, (least, most)), value in zip(CHECKED.items(), values, strict=True):
        if not least <= value <= most:
            show = show_count if name == "parameters" else "{:,}".format
            yield f"{'under' if value < least else 'over'} {show(least if value < least else most)} {name}"
    configs = [getattr(module, "config", None) for module in (work.model, *work.model.children())]
    has_experts = any(getattr(config, "num_experts_per_tok", None) for config in configs)
    unchecked = {
        f"memory on over {_MOST_RANKS_WITH_MEMORY} ranks": cluster.ranks > _MOST_RANKS_WITH_MEMORY,
        f"{estimate.strategy}'s step": estimate.strategy not in ("FSDP2Strategy", "PipelineStrategy"),
        "hybrid sharding": layout.replicas > 1 and "sharding_strategy" in estimate.arguments,
        "tensor parallelism without sequence parallelism": layout.tensor > 1,
        f"the {layout.schedule} schedule": layout.schedule not in _CHECKED_SCHEDULES,
        "offload": "offload_optimizer" in estimate.arguments,
        "links under 400 Gbit/s a GPU": cluster.nodes > 1
        and cluster.group(2, cluster.ranks // 2).speed < 50e9,
        f"{job.precision} precision": job.compute_dtype.itemsize != 2,
        "frozen weights": not all(param.requires_grad for param in params),
        "the time to dequantise weights, which is not counted": bool(quantised_weights(work.model)),
        "a mixture of experts": has_experts,
        "a model without attention": not work.has_attention,
        "an assumed shape of the model": isinstance(work.model, AssumedTransformer),
    }
    yield from (name for name, applies in unchecked.items() if applies)
