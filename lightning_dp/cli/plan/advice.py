"""Choose a strategy and say why, or say what it would take for one to fit."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lightning_dp._namespaces import OUR_PACKAGE, namespace_of
from lightning_dp.cli.plan.candidates import AS_FAST, fits, fits_device, most_sharded, simplest_of_the_fastest
from lightning_dp.cli.plan.costs import Estimate
from lightning_dp.cli.plan.quantities import show_bytes, show_seconds
from lightning_dp.cli.plan.settings import USABLE_MEMORY, Cluster
from lightning_dp.cli.plan.workload import Workload
from lightning_dp.comm.codecs.names import CODECS

_SPEED_UP = 1.5  # from which a riskier algorithm is worth it
_SLOW_LINK = 25e9 / 8  # above it, ordinary batches can hide the traffic
_DEFAULT_TIMEOUT = 1800
_MOST_RANKS = 2**15
_ROOM = 1.005 / USABLE_MEMORY  # so that a size is enough when it is rounded to three digits


def recommend(estimates: list[Estimate], cluster: Cluster) -> tuple[Estimate, str] | None:
    fitting = [estimate for estimate in estimates if fits(estimate, cluster)]
    exact = [estimate for estimate in fitting if estimate.exact]
    if not exact:
        return None
    best = simplest_of_the_fastest(_frugal(exact))
    # Codecs that hold most of the gradient back cost loss, so they are shown but never recommended.
    lossy = [estimate for estimate in fitting if not (estimate.exact or _holds_back(estimate))]
    other = best
    for is_diloco in (False, True):
        kind = _frugal([e for e in lossy if (e.strategy == "DiLoCoStrategy") == is_diloco])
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


def _frugal(estimates: list[Estimate]) -> list[Estimate]:
    """Drop those that send more than a simpler one and save no work. Any lead of theirs is finer overlap."""
    return [
        estimate
        for position, estimate in enumerate(estimates)
        if not any(
            (estimate.sent_between or estimate.sent) > AS_FAST * simpler.sent
            and estimate.recompute >= simpler.recompute
            for simpler in estimates[:position]
        )
    ]


def _holds_back(estimate: Estimate) -> bool:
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
    while unshardable < usable and (larger := replace(larger, ranks=2 * larger.ranks)).ranks <= _MOST_RANKS:
        if least.device.total * cluster.ranks / larger.ranks + unshardable < usable and fits(
            most_sharded(work, larger), larger
        ):
            yield f"{larger.ranks} ranks, under {least.name}."
            break
    yield f"Devices of {show_bytes(least.device_bytes * _ROOM)}, under {least.name}."
    for offload in (e for e in estimates if "offload_parameters" in e.arguments and fits_device(e, cluster)):
        yield (
            f"{offload.name}, with {show_bytes(offload.host_bytes * cluster.ranks_per_node * _ROOM)} "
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
    """For LightningCLI. The classes of an `assumed` model are not the user's, so they are not named."""
    job, arguments = work.job, dict(estimate.arguments)
    stage, is_fsdp2 = arguments.get("stage", 0), estimate.strategy == "FSDP2Strategy"
    if job.auto_wrap_policy and (stage == 3 or is_fsdp2) and not assumed:
        arguments["auto_wrap_policy"] = job.auto_wrap_policy
    if job.bucket_cap_mb is not None and not is_fsdp2:
        arguments["bucket_cap_mb"] = job.bucket_cap_mb
    if estimate.recompute:
        classes = dict.fromkeys(type(block).__name__ for block in work.blocks)
        arguments["activation_checkpointing_policy"] = list(classes)
    checkpoint = sum(
        param.nbytes + work.state_bytes(param, param.numel()) for param in work.model.parameters()
    )
    if (stage or is_fsdp2) and checkpoint > cluster.host_memory / 4:  # a full one passes through one host
        arguments["state_dict_type"] = "sharded"
    a_round = arguments.get("sync_every", 0) * estimate.step_seconds
    if 2 * a_round > _DEFAULT_TIMEOUT:  # a replica may have to wait for a whole round
        arguments["timeout"] = math.ceil(2 * a_round)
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
