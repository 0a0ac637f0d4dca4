"""Estimate every strategy, and recommend one or say what it would take for one to fit."""

import math
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import yaml  # type: ignore[import-untyped]
from torch import nn

from lightning_dp._compat.namespaces import OUR_PACKAGE, lightning_base, namespace_of
from lightning_dp._values import show_bytes
from lightning_dp.cli.plan import costs, workload
from lightning_dp.cli.plan.arguments import one_of, read_cluster, read_input_shape, read_job, read_precision
from lightning_dp.cli.plan.costs import DryTransport, EngineCosts, Estimate, FSDP2Costs
from lightning_dp.cli.plan.quantities import USABLE_MEMORY, Cluster, show_seconds
from lightning_dp.cli.plan.sources import AssumedTransformer, ModelSource, has_own_hook
from lightning_dp.cli.plan.workload import CONVOLUTIONS, EMBEDDINGS, Workload
from lightning_dp.comm.codecs import CODECS
from lightning_dp.diloco.outer import balance
from lightning_dp.engine.footprint import ModelState, pinned_bytes

_TIE_RATIO = 1.1
"""Step times within this ratio count as equal, and then the simpler strategy wins."""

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
_SPEED_UP = 1.5  # the gain from which a lossy algorithm is worth its risk
_SLOW_LINK = 25e9 / 8  # above it, ordinary batches can hide the traffic
_DEFAULT_TIMEOUT = 1800
_MAX_RANKS = 2**15
_HEADROOM = 1.005 / USABLE_MEMORY  # keeps a suggested size large enough after rounding to three digits


def make_plan(given: Namespace) -> dict[str, Any]:
    """Make the plan, as the plain data that `--json` prints."""
    cluster = read_cluster(given)
    source = ModelSource.of(given.model, given.config, given.model_arg)
    precision, input_shape = read_precision(given, source), read_input_shape(given)
    model, description = source.build(precision)
    job = read_job(given, source, cluster, precision, model)
    notes: list[str] = []
    optimizers = workload.choose_optimizers(model, given.optimizer, source, notes)
    work = Workload(
        model, optimizers, job, workload.trace_positions(model, input_shape) if input_shape else {}
    )

    estimates = estimate_all(work, cluster)
    by_name = {estimate.name: estimate for estimate in estimates}
    ways_out: list[str] = []
    best: Estimate | None = None
    if recommendation := recommend(estimates, cluster):
        best, reason = recommendation
    else:
        reason, ways_out = explain_no_fit(estimates, work, cluster)
    shown = by_name[one_of("--strategy", given.strategy, by_name)] if given.strategy else best
    rows = {name: _row(estimate, work, cluster) for name, estimate in by_name.items()}
    return {
        "model": {
            "description": description,
            "parameters": sum(param.numel() for param in model.parameters()),
            "trainable": sum(param.numel() for param in model.parameters() if param.requires_grad),
            "blocks": len(work.blocks),
        },
        "cluster": asdict(cluster),
        "job": asdict(job) | {"optimizer": optimizers.description, "input_shape": input_shape},
        "compute_seconds": work.compute_seconds,
        "strategies": rows,
        "recommended": best and best.name,
        "reason": reason,
        "ways_out": ways_out,
        "notes": [*notes, *_notes(given, work, cluster, estimates, shown)],
        "yaml": shown and rows[shown.name]["yaml"],
    }


def fits_device(estimate: Estimate, cluster: Cluster) -> bool:
    shared = estimate.host_bytes if cluster.accelerator == "cpu" else 0
    return estimate.device_bytes + shared <= USABLE_MEMORY * cluster.device_memory


def fits(estimate: Estimate, cluster: Cluster) -> bool:
    on_hosts = estimate.host_bytes * cluster.ranks_per_node <= USABLE_MEMORY * cluster.host_memory
    return on_hosts and fits_device(estimate, cluster)


def simplest_of_the_fastest(estimates: list[Estimate]) -> Estimate:
    fastest = min(estimate.step_seconds for estimate in estimates)
    return next(estimate for estimate in estimates if estimate.step_seconds <= _TIE_RATIO * fastest)


def estimate_all(work: Workload, cluster: Cluster) -> list[Estimate]:
    """Estimate every strategy that applies, the simplest first."""
    return [*_exact(work, cluster), *(_lossy(work, cluster) if cluster.ranks > 1 else ())]


def most_sharded(work: Workload, cluster: Cluster) -> Estimate:
    """The strategy that needs least memory without offload."""
    name = "ldp_zero3" if work.optimizers.sharding else "ldp_ddp"
    estimates = list(_engine_estimates({name: _ENGINE[name]}, work, cluster))
    if work.optimizers.sharding:
        estimates.append(_estimate("ldp_fsdp2", FSDP2Costs(work, cluster, "FULL_SHARD"), work, cluster))
    return min(estimates, key=lambda estimate: estimate.device_bytes)


def _estimate(name: str, model: EngineCosts | FSDP2Costs, work: Workload, cluster: Cluster) -> Estimate:
    """Estimate one strategy. It recomputes activations if that is asked for, or if memory is short."""
    setting = work.job.activation_checkpointing if work.blocks else "off"
    estimate = model.estimate(name, recompute=setting == "on")
    is_short = setting == "auto" and not fits_device(estimate, cluster)
    return model.estimate(name, recompute=True) if is_short else estimate


def _engine_estimates(
    rows: dict[str, dict[str, Any]], work: Workload, cluster: Cluster
) -> Iterator[Estimate]:
    for name, arguments in rows.items():
        if work.optimizers.sharding or "stage" not in arguments:
            yield _estimate(name, EngineCosts(work, cluster, cluster.ranks, arguments), work, cluster)


def _exact(work: Workload, cluster: Cluster) -> Iterator[Estimate]:
    yield from _engine_estimates(_ENGINE, work, cluster)
    if work.optimizers.sharding:
        yield _estimate("ldp_fsdp2", FSDP2Costs(work, cluster, "FULL_SHARD"), work, cluster)
        if cluster.has_two_links:
            yield _estimate("ldp_fsdp2+hybrid", FSDP2Costs(work, cluster, "HYBRID_SHARD"), work, cluster)
    if cluster.accelerator != "cpu":
        yield from _engine_estimates(_OFFLOADS, work, cluster)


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
    yield from _engine_estimates(rows, work, cluster)

    size = cluster.replica_size
    stages = list(_ENGINE.values()) if size > 1 and work.optimizers.sharding else [{}]
    replicas = [_estimate("", EngineCosts(work, cluster, size, stage), work, cluster) for stage in stages]
    fitting = [replica for replica in replicas if fits_device(replica, cluster)]
    replica = simplest_of_the_fastest(fitting or replicas[-1:])
    yield _diloco(replica, None, work, cluster)
    yield _diloco(replica, "int4", work, cluster)


def _diloco(replica: Estimate, codec: str | None, work: Workload, cluster: Cluster) -> Estimate:
    """Add DiLoCo's exchange, spread over a round's steps, to the costs of one replica's own training."""
    size, period = cluster.replica_size, work.job.sync_every
    trained = {name: param for name, param in work.model.named_parameters() if param.requires_grad}
    shares = balance({name: param.numel() for name, param in trained.items()}, size)
    largest = max(shares, key=lambda share: sum(trained[name].numel() for name in share))
    owned = [trained[name] for name in largest]
    nbytes = sum(param.numel() * max(param.itemsize, 4) for param in owned)
    encoded = nbytes if codec is None else sum(costs.encoded_bytes(codec, param.shape) for param in owned)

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


def _row(estimate: Estimate, work: Workload, cluster: Cluster) -> dict[str, Any]:
    assumed = isinstance(work.model, AssumedTransformer)
    text = yaml.safe_dump(trainer_config(estimate, work, cluster, assumed), sort_keys=False)
    if assumed:
        text = text.replace("TransformerBlock\n", "TransformerBlock  # the class of your model's blocks\n")
    return {
        "exact": estimate.exact,
        "fits": fits(estimate, cluster),
        "activation_checkpointing": estimate.recompute,
        "model_state": _state_as_dict(estimate.device),
        "working_buffers": estimate.working,
        "activations": estimate.activations,
        "device_memory": estimate.device_bytes,
        "host_state": _state_as_dict(estimate.host),
        "host_memory": estimate.host_bytes,
        "bytes_sent": round(estimate.sent),
        "bytes_sent_between_replicas": round(estimate.sent_between),
        "step_seconds": estimate.step_seconds,
        "waiting_seconds": estimate.waiting_seconds,
        "efficiency": work.compute_seconds / estimate.step_seconds,
        "yaml": f"# {estimate.name}\n{text}",
    }


def _state_as_dict(state: ModelState) -> dict[str, int]:
    return {name: round(nbytes) for name, nbytes in asdict(state).items()} | {"total": state.total}


def _notes(
    given: Namespace, work: Workload, cluster: Cluster, rows: list[Estimate], shown: Estimate | None
) -> Iterator[str]:
    modules = list(work.model.modules())
    if given.input_shape is None and not (given.step_time and given.activation_memory):
        if any(isinstance(module, CONVOLUTIONS) for module in modules):
            yield (
                "The model has convolutions, whose compute and activations are probably far above these. "
                "Give --input-shape, or --step-time and --activation-memory."
            )
        elif given.sequence_length is None and not any(isinstance(module, EMBEDDINGS) for module in modules):
            yield "A sample is taken to be one vector. If it is a sequence, give --sequence-length."
    if lightning_base(type(work.model)) and has_own_hook(work.model, "setup"):
        yield "`setup` is run only if the model is empty without it. Make any layers in `configure_model`."
    if any(isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse for module in modules):
        yield "Sparse embeddings are counted as if every row had a gradient, so their traffic is overstated."
    if work.optimizers.sharding is None:
        yield f"{work.optimizers.description} cannot be sharded, so ZeRO and FSDP2 are left out."
    if work.optimizers.compresses:
        yield "The traffic is that of OneBitAdam's warm-up, after which it sends 1.125 bits a value."
    if not work.blocks:
        yield "No repeated blocks were found, to gather or recompute one at a time. See --auto-wrap-policy."
    too_large = any(row.name == "ldp_diloco" and not fits(row, cluster) for row in rows)
    if too_large and cluster.node_link_speed is None and cluster.nodes > 1:
        yield "If a node's ranks share a faster link, give --ranks-per-node: DiLoCo then shards within nodes."
    if shown is None:
        return
    if not fits(shown, cluster):
        yield f"{shown.name}, whose YAML is printed, does not fit."
    built = sum(param.numel() * work.built_dtypes[id(param)].itemsize for param in work.model.parameters())
    if built > cluster.device_memory or built * cluster.ranks_per_node > cluster.host_memory:
        yield f"Build the model in configure_model, on the meta device: whole, it takes {show_bytes(built)}."


def recommend(estimates: list[Estimate], cluster: Cluster) -> tuple[Estimate, str] | None:
    fitting = [estimate for estimate in estimates if fits(estimate, cluster)]
    exact = [estimate for estimate in fitting if estimate.exact]
    if not exact:
        return None
    best = simplest_of_the_fastest(_drop_dominated(exact))
    # Codecs that send only part of the gradient worsen the loss, so they are shown but never recommended.
    lossy = [estimate for estimate in fitting if not (estimate.exact or _sends_a_part(estimate))]
    other = best
    for is_diloco in (False, True):
        kind = _drop_dominated([e for e in lossy if (e.strategy == "DiLoCoStrategy") == is_diloco])
        if faster := [e for e in kind if _SPEED_UP * e.step_seconds < other.step_seconds]:
            other = simplest_of_the_fastest(faster)
    waiting = min(best.waiting_seconds / best.step_seconds, 0.99)
    waits = f"waits for the link during {waiting:.0%} of a {show_seconds(best.step_seconds)} step"
    alternative = f"{other.name} takes {show_seconds(other.step_seconds)}, but trains to other weights"
    if other is not best and cluster.link_speed <= _SLOW_LINK:
        return other, (
            f"The link is the limit: {best.name}, the best strategy that gives one process's weights, "
            f"{waits}. {alternative}, so compare its loss first. --strategy {best.name} prints the exact "
            "one's YAML."
        )
    reason = (
        f"It needs {show_bytes(best.device_bytes)} of {show_bytes(cluster.device_memory)}"
        f"{' with activations recomputed' if best.recompute else ''}, and is the simplest exact strategy "
        "that fits and is about as fast as any."
    )
    simpler = estimates[: estimates.index(best)]
    if too_large := [estimate.name for estimate in simpler if not fits(estimate, cluster)]:
        reason += f" Too large: {', '.join(too_large)}."
    if waiting > 0.2:
        reason += f" It {waits}; a larger --batch-size would hide more of that."
    return best, reason if other is best else f"{reason} {alternative}."


def _drop_dominated(estimates: list[Estimate]) -> list[Estimate]:
    """Drop strategies that send more than a simpler one and save no work. They lead only by overlap."""

    def is_dominated(estimate: Estimate, simpler: Estimate) -> bool:
        sends_more = (estimate.sent_between or estimate.sent) > _TIE_RATIO * simpler.sent
        return sends_more and estimate.recompute >= simpler.recompute

    return [e for n, e in enumerate(estimates) if not any(is_dominated(e, s) for s in estimates[:n])]


def _sends_a_part(estimate: Estimate) -> bool:
    return "compression" in estimate.arguments and CODECS[estimate.arguments["compression"]].sends_a_part


def explain_no_fit(estimates: list[Estimate], work: Workload, cluster: Cluster) -> tuple[str, list[str]]:
    """Why nothing fits, and what would."""
    least = most_sharded(work, cluster)
    reason = (
        f"Data parallelism alone cannot fit this model on {cluster.ranks} x "
        f"{show_bytes(cluster.device_memory)}. Under {least.name} a rank needs "
        f"{show_bytes(least.device.total)} of model state, {show_bytes(least.working)} of working buffers "
        f"and {show_bytes(least.activations)} of activations, and "
        f"{show_bytes(USABLE_MEMORY * cluster.device_memory)} are usable."
    )
    return reason, list(_ways_out(least, estimates, work, cluster))


def _ways_out(least: Estimate, estimates: list[Estimate], work: Workload, cluster: Cluster) -> Iterator[str]:
    job, usable = work.job, USABLE_MEMORY * cluster.device_memory
    unshardable = least.working + least.activations
    larger = cluster
    while unshardable < usable and (larger := replace(larger, ranks=2 * larger.ranks)).ranks <= _MAX_RANKS:
        may_fit = least.device.total * cluster.ranks / larger.ranks + unshardable < usable
        if may_fit and fits(most_sharded(work, larger), larger):
            yield f"{larger.ranks} ranks, under {least.name}."
            break
    yield f"Devices of {show_bytes(least.device_bytes * _HEADROOM)}, under {least.name}."
    for offload in (e for e in estimates if "offload_parameters" in e.arguments and fits_device(e, cluster)):
        yield (
            f"{offload.name}, with {show_bytes(offload.host_bytes * cluster.ranks_per_node * _HEADROOM)} "
            'of host memory a node (--host-memory), or as much local disk with offload to "nvme".'
        )
    left = usable - least.device.total - least.working
    if left > 0 and job.activation_memory is None:
        if samples := int(left * job.batch_size / least.activations):
            yield f"--batch-size {samples}, with more accumulation."
        else:
            excess = least.activations / job.batch_size / left
            yield f"--batch-size 1, with samples that are {math.ceil(10 * excess) / 10} times smaller."
    if work.blocks and not least.recompute and left > work.activation_bytes(True):
        yield "--activation-checkpointing on."
    has_wide_weights = next(work.model.parameters()).itemsize > 2 and least.name != "ldp_fsdp2"
    if has_wide_weights and least.device_bytes - least.working / 2 < usable:
        yield "--precision bf16-true, which halves the working buffers."
    if unshardable >= usable:
        yield (
            "No number of ranks is enough, since buffers and activations are not sharded. They shrink with "
            "smaller blocks (--auto-wrap-policy), tensor parallelism (FSDP2Strategy's "
            "`tensor_parallel_size`) or pipeline parallelism, which lightning_dp does not offer."
        )


def trainer_config(estimate: Estimate, work: Workload, cluster: Cluster, assumed: bool) -> dict[str, Any]:
    """The config for LightningCLI. An `assumed` model's classes are not the user's, so it omits them."""
    job, arguments = work.job, dict(estimate.arguments)
    stage, is_fsdp2 = arguments.get("stage", 0), estimate.strategy == "FSDP2Strategy"
    if job.auto_wrap_policy and (stage == 3 or is_fsdp2) and not assumed:
        arguments["auto_wrap_policy"] = job.auto_wrap_policy
    if job.bucket_cap_mb is not None and not is_fsdp2:
        arguments["bucket_cap_mb"] = job.bucket_cap_mb
    if estimate.recompute:
        classes = dict.fromkeys(type(block).__name__ for block in work.blocks)
        arguments["activation_checkpointing_policy"] = list(classes)
    checkpoint = sum(p.nbytes + work.state_bytes(p, p.numel()) for p in work.model.parameters())
    if (stage or is_fsdp2) and checkpoint > cluster.host_memory / 4:  # it must fit on rank 0
        arguments["state_dict_type"] = "sharded"
    round_seconds = arguments.get("sync_every", 0) * estimate.step_seconds
    if 2 * round_seconds > _DEFAULT_TIMEOUT:  # a replica may have to wait for a whole round
        arguments["timeout"] = math.ceil(2 * round_seconds)
    strategy = {"class_path": f"{OUR_PACKAGE[namespace_of(type(work.model))]}.{estimate.strategy}"}
    trainer = {
        **({"accelerator": "cpu"} if cluster.accelerator == "cpu" else {}),
        "devices": cluster.ranks_per_node,
        "num_nodes": cluster.nodes,
        "precision": job.precision,
        "accumulate_grad_batches": job.accumulate_grad_batches,
        "strategy": {**strategy, "init_args": arguments} if arguments else strategy,
    }
    return {"trainer": trainer}
