"""The strategies that a plan compares."""

from collections.abc import Iterator
from typing import Any

from lightning_dp.cli.plan.costs import Estimate, pinned_bytes
from lightning_dp.cli.plan.engine_costs import EngineCosts
from lightning_dp.cli.plan.fsdp2_costs import FSDP2Costs
from lightning_dp.cli.plan.settings import USABLE_MEMORY, Cluster
from lightning_dp.cli.plan.wire import DryTransport, encoded_bytes
from lightning_dp.cli.plan.workload import Workload
from lightning_dp.comm.codecs.names import CODECS
from lightning_dp.replicas.outer import balance

AS_FAST = 1.1
"""Projections cannot tell steps apart that are closer than this, so the simpler strategy wins."""

_ENGINE: dict[str, dict[str, Any]] = {
    "ldp_ddp": {},
    "ldp_zero1": {"stage": 1},
    "ldp_zero2": {"stage": 2},
    "ldp_zero3": {"stage": 3},
}
_OFFLOADS: dict[str, dict[str, Any]] = {
    "ldp_zero2_offload": {"stage": 2, "offload_optimizer": "cpu"},
    "ldp_zero3_offload": {"stage": 3, "offload_optimizer": "cpu", "offload_parameters": "cpu"},
}


def fits_device(estimate: Estimate, cluster: Cluster) -> bool:
    shared = estimate.host_bytes if cluster.accelerator == "cpu" else 0
    return estimate.device_bytes + shared <= USABLE_MEMORY * cluster.device_memory


def fits(estimate: Estimate, cluster: Cluster) -> bool:
    on_hosts = estimate.host_bytes * cluster.ranks_per_node <= USABLE_MEMORY * cluster.host_memory
    return on_hosts and fits_device(estimate, cluster)


def simplest_of_the_fastest(estimates: list[Estimate]) -> Estimate:
    fastest = min(estimate.step_seconds for estimate in estimates)
    return next(estimate for estimate in estimates if estimate.step_seconds <= AS_FAST * fastest)


def estimate_all(work: Workload, cluster: Cluster) -> list[Estimate]:
    """From the simplest on."""
    return [*_exact(work, cluster), *(_lossy(work, cluster) if cluster.ranks > 1 else ())]


def most_sharded(work: Workload, cluster: Cluster) -> Estimate:
    """The strategy that needs least memory without offload."""
    name = "ldp_zero3" if work.optimizers.sharding else "ldp_ddp"
    estimates = list(_on_the_engine({name: _ENGINE[name]}, work, cluster))
    if work.optimizers.sharding:
        estimates.append(_settle("ldp_fsdp2", FSDP2Costs(work, cluster, "FULL_SHARD"), work, cluster))
    return min(estimates, key=lambda estimate: estimate.device_bytes)


def _settle(name: str, costs: EngineCosts | FSDP2Costs, work: Workload, cluster: Cluster) -> Estimate:
    """Recompute activations where that is asked for, or where memory is short."""
    wish = work.job.activation_checkpointing if work.blocks else "off"
    estimate = costs.estimate(name, recompute=wish == "on")
    return costs.estimate(name, True) if wish == "auto" and not fits_device(estimate, cluster) else estimate


def _on_the_engine(rows: dict[str, dict[str, Any]], work: Workload, cluster: Cluster) -> Iterator[Estimate]:
    for name, arguments in rows.items():
        if work.optimizers.sharding or "stage" not in arguments:
            yield _settle(name, EngineCosts(work, cluster, cluster.ranks, arguments), work, cluster)


def _exact(work: Workload, cluster: Cluster) -> Iterator[Estimate]:
    yield from _on_the_engine(_ENGINE, work, cluster)
    if work.optimizers.sharding:
        yield _settle("ldp_fsdp2", FSDP2Costs(work, cluster, "FULL_SHARD"), work, cluster)
        if cluster.has_two_links:
            yield _settle("ldp_fsdp2+hybrid", FSDP2Costs(work, cluster, "HYBRID_SHARD"), work, cluster)
    if cluster.accelerator != "cpu":
        yield from _on_the_engine(_OFFLOADS, work, cluster)


def _lossy(work: Workload, cluster: Cluster) -> Iterator[Estimate]:
    dtypes = {param.dtype for param in work.model.parameters() if param.requires_grad}
    rows: dict[str, dict[str, Any]] = {}
    codecs = [] if work.optimizers.compresses else work.job.compression
    for name in (name for name in codecs if any(map(CODECS[name]().applies_to, dtypes))):
        rows[f"ldp_ddp+{name}"] = {"compression": name}
        if not CODECS[name].sends_a_part:
            rows[f"ldp_zero2+{name}"] = {"stage": 2, "compression": name}
            weights = name if name.endswith("16") else "int8"
            rows[f"ldp_zero3+{name}"] = {"stage": 3, "compression": name, "weight_compression": weights}
    yield from _on_the_engine(rows, work, cluster)

    size = cluster.replica_size
    stages = list(_ENGINE.values()) if size > 1 and work.optimizers.sharding else [{}]
    replicas = [_settle("", EngineCosts(work, cluster, size, stage), work, cluster) for stage in stages]
    fitting = [replica for replica in replicas if fits_device(replica, cluster)]
    replica = simplest_of_the_fastest(fitting or replicas[-1:])
    yield _diloco(replica, None, work, cluster)
    yield _diloco(replica, "int4", work, cluster)


def _diloco(replica: Estimate, codec: str | None, work: Workload, cluster: Cluster) -> Estimate:
    """`replica` is what a replica's ranks do between rounds. A round's exchange is spread over its steps."""
    size, period = cluster.replica_size, work.job.sync_every
    trained = {name: param for name, param in work.model.named_parameters() if param.requires_grad}
    shares = balance({name: param.numel() for name, param in trained.items()}, size)
    owned = max(
        ([trained[name] for name in share] for share in shares), key=lambda s: sum(p.numel() for p in s)
    )
    nbytes = sum(param.numel() * max(param.itemsize, 4) for param in owned)
    encoded = nbytes if codec is None else sum(encoded_bytes(codec, param.shape) for param in owned)

    arguments: dict[str, Any] = {"sync_every": period, **({"compression": codec} if codec else {})}
    arguments |= {"replica_size": size, **replica.arguments} if size > 1 else {}
    name = f"ldp_diloco+{codec}" if codec else "ldp_diloco"
    estimate = Estimate(name, "DiLoCoStrategy", arguments, replica.recompute, replica.device, exact=False)
    estimate.working, estimate.activations = replica.working, replica.activations
    estimate.host.weights = estimate.host.optimizer = nbytes  # the global weights and the outer momentum
    delta = nbytes if cluster.accelerator == "cpu" else pinned_bytes(nbytes)
    estimate.host_working = delta + (nbytes if codec else 0)  # a codec keeps a residual
    estimate.sent_within = replica.sent_within
    estimate.sent_between = DryTransport(cluster.ranks // size).all_reduce_bytes(encoded) / period
    exchange = estimate.sent_between / cluster.speed_between_replicas
    estimate.step_seconds = replica.step_seconds + exchange
    estimate.waiting_seconds = replica.waiting_seconds + exchange
    return estimate
