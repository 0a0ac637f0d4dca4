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
from lightning_dp.cli.plan import arguments as flags
from lightning_dp.cli.plan import costs, search, workload
from lightning_dp.cli.plan.costs import DryTransport, EngineCosts, Estimate
from lightning_dp.cli.plan.evidence import CHECKED, extrapolations
from lightning_dp.cli.plan.layers import CONVOLUTIONS, EMBEDDINGS
from lightning_dp.cli.plan.mesh_costs import MeshCosts, PlannedUnits
from lightning_dp.cli.plan.quantities import (
    USABLE_MEMORY,
    Cluster,
    Layout,
    PlanError,
    Wanted,
    divisors,
    show_count,
    show_seconds,
)
from lightning_dp.cli.plan.sources import AssumedTransformer, ModelSource, has_own_hook
from lightning_dp.cli.plan.tensor_plan import find_tensor_plan
from lightning_dp.cli.plan.workload import Workload
from lightning_dp.comm.codecs import CODECS
from lightning_dp.diloco.outer import balance
from lightning_dp.engine.footprint import ModelState, pinned_bytes, stored_bytes
from lightning_dp.engine.quantised.weights import is_quantised
from lightning_dp.model.policies import find_blocks

_TIE_RATIO = 1.1
"""Step times within this ratio count as equal, and then the simpler strategy wins."""
_LAYOUT_TIE_RATIO = 1.03
"""Likewise for the layouts of one strategy, of which none is much simpler."""
_SPLIT_RATIO = 0.75
"""Tensor and pipeline parallelism ask more of the model, so they must win by more than a plan may err."""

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


def read_workload(given: Namespace, cluster: Cluster, notes: list[str]) -> tuple[Workload, str]:
    """Build the model and its optimizers. Return them with a description of the model."""
    source = ModelSource.of(given.model, given.config, given.model_arg)
    precision, input_shape = flags.read_precision(given, source), flags.read_input_shape(given)
    model, description = source.build(precision)
    job = flags.read_job(given, source, cluster, precision, model)
    try:
        blocks = find_blocks(model, job.auto_wrap_policy)
    except ValueError as error:
        raise PlanError(str(error).replace("`auto_wrap_policy`", "--auto-wrap-policy")) from None
    positions = workload.trace_positions(model, input_shape) if input_shape else {}
    flags.apply_finetuning(given, model, blocks, job)
    optimizers = workload.choose_optimizers(model, given.optimizer, source, notes)
    asked = flags.read_wanted(given).tensor or 1
    sizes = [asked] if asked > 1 else divisors(cluster.ranks_per_node)[1:]
    tensor_plan = find_tensor_plan(model, given.tensor_parallel_plan, optimizers.members, sizes)
    return Workload(model, blocks, optimizers, job, positions, tensor_plan), description


def make_plan(given: Namespace) -> dict[str, Any]:
    """Make the plan, as the plain data that `--json` prints."""
    cluster, wanted = flags.read_cluster(given), flags.read_wanted(given)
    notes: list[str] = []
    work, description = read_workload(given, cluster, notes)
    estimates = estimate_all(work, cluster, wanted)
    by_name = {estimate.name: estimate for estimate in estimates}
    if not (candidates := [estimate for estimate in estimates if wanted.allows(estimate.layout)]):
        raise PlanError(_explain_no_layout(work, cluster, wanted))
    ways_out: list[str] = []
    best: Estimate | None = None
    if recommendation := recommend(candidates, cluster):
        best, reason = recommendation
    else:
        reason, ways_out = explain_no_fit(candidates, work, cluster, wanted)
    shown = by_name[flags.one_of("--strategy", given.strategy, by_name)] if given.strategy else best
    rows = {name: _row(estimate, work, cluster) for name, estimate in by_name.items()}
    notes += _notes(given, work, cluster, estimates, shown)
    if shown and (beyond := rows[shown.name]["extrapolations"]):
        notes.append(f"{shown.name} is an extrapolation. No published run checks: {'; '.join(beyond)}.")
    return {
        "model": {
            "description": description,
            "parameters": work.parameter_count,
            "trainable": sum(param.numel() for param in work.model.parameters() if param.requires_grad),
            "blocks": len(work.blocks),
        },
        "cluster": asdict(cluster),
        "job": asdict(work.job)
        | {
            "optimizer": work.optimizers.description,
            "input_shape": flags.read_input_shape(given),
            "global_batch_size": work.job.samples(cluster.ranks),
        },
        "compute_seconds": work.compute_seconds(cluster.ranks),
        "strategies": rows,
        "recommended": best and best.name,
        "reason": reason,
        "ways_out": ways_out,
        "notes": notes,
        "yaml": shown and rows[shown.name]["yaml"],
    }


def _explain_no_layout(work: Workload, cluster: Cluster, wanted: Wanted) -> str:
    if (wanted.tensor or 1) > 1 and work.tensor_plan.obstacle:
        return f"--tensor-parallel-size {wanted.tensor} cannot be planned: {work.tensor_plan.obstacle}."
    if ((wanted.pipeline or 1) > 1 or wanted.schedule) and (work.packed or not work.is_chain):
        return (
            "A pipeline needs one list of equally wide blocks (--auto-wrap-policy), and no quantised weights."
        )
    names = ("--shards", "--tensor-parallel-size", "--pipeline-parallel-size", "--schedule")
    fixed = [f"{name} {value}" for name, value in zip(names, vars(wanted).values(), strict=True) if value]
    fixed.append(f"--global-batch-size {work.job.samples(cluster.ranks)}")
    return (
        f"No layout of {cluster.ranks} ranks has {', '.join(fixed)}. The sizes must divide the ranks, the "
        "data-parallel ranks must get equally many batches, and a pipeline needs a batch for each rank and "
        f"one of the {len(work.blocks)} blocks for each stage."
    )


def fits_device(estimate: Estimate, cluster: Cluster) -> bool:
    shared = estimate.host_bytes if cluster.accelerator == "cpu" else 0
    return estimate.device_bytes + shared <= USABLE_MEMORY * cluster.device_memory


def fits(estimate: Estimate, cluster: Cluster) -> bool:
    on_hosts = estimate.host_bytes * cluster.ranks_per_node <= USABLE_MEMORY * cluster.host_memory
    return on_hosts and fits_device(estimate, cluster)


def simplest_of_the_fastest(estimates: list[Estimate], tie: float = _TIE_RATIO) -> Estimate:
    fastest = min(estimate.step_seconds for estimate in estimates)
    return next(estimate for estimate in estimates if estimate.step_seconds <= tie * fastest)


def estimate_all(work: Workload, cluster: Cluster, wanted: Wanted) -> list[Estimate]:
    """Estimate every strategy that applies, the simplest first."""
    meshes = list(_best_layouts(work, cluster, wanted)) if work.optimizers.sharding else []
    if not work.job.batches(cluster.ranks, cluster.ranks):
        return meshes
    return [
        *_engine_estimates(_ENGINE, work, cluster),
        *(estimate for estimate in meshes if not estimate.layout.splits_model),
        *_engine_estimates(_OFFLOADS if cluster.accelerator != "cpu" else {}, work, cluster),
        *(estimate for estimate in meshes if estimate.layout.splits_model),
        *(_lossy(work, cluster) if cluster.ranks > 1 else ()),
    ]


def _best_layouts(work: Workload, cluster: Cluster, wanted: Wanted) -> Iterator[Estimate]:
    """For each row, the fastest layout that fits, or else the one that needs least memory.

    Among equally fast ones it avoids groups of shards that are larger than any that were checked.
    """
    weights = PlannedUnits(work)
    rows: dict[str, list[Estimate]] = {name: [] for name in search.ROWS}
    for layout in search.layouts(work, cluster, wanted):
        name = search.row_of(layout, cluster)
        rows[name].append(_estimate(name, search.costs_of(weights, cluster, layout), work, cluster))
    for estimates in filter(None, rows.values()):
        if fitting := [estimate for estimate in estimates if fits(estimate, cluster)]:
            fitting.sort(key=lambda estimate: max(estimate.layout.shards, CHECKED["shards"][1]))
            yield simplest_of_the_fastest(fitting, _LAYOUT_TIE_RATIO)
        else:
            yield min(estimates, key=lambda estimate: estimate.device_bytes)


def most_sharded(work: Workload, cluster: Cluster) -> Estimate:
    """The strategy that needs least memory without offload."""
    name = "ldp_zero3" if work.optimizers.sharding else "ldp_ddp"
    estimates = list(_engine_estimates({name: _ENGINE[name]}, work, cluster))
    if work.optimizers.sharding:
        flat = MeshCosts(PlannedUnits(work), cluster, Layout(1, cluster.ranks))
        estimates.append(_estimate("ldp_fsdp2", flat, work, cluster))
    return min(estimates, key=lambda estimate: estimate.device_bytes)


def _estimate(name: str, model: EngineCosts | MeshCosts, work: Workload, cluster: Cluster) -> Estimate:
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
    estimate = Estimate(name, "DiLoCoStrategy", arguments, replica.recompute, replica.layout, replica.batches)
    estimate.device, estimate.exact = replica.device, False
    estimate.working, estimate.activations = replica.working, replica.activations
    estimate.host.weights = estimate.host.optimizer = nbytes  # the global weights and the outer momentum
    delta = nbytes if cluster.accelerator == "cpu" else pinned_bytes(nbytes)
    estimate.host_working = delta + (nbytes if codec else 0)  # a codec keeps a residual
    estimate.sent_within = replica.sent_within
    estimate.sent_between = DryTransport(cluster.ranks // size).all_reduce_bytes(encoded) / period
    exchange = estimate.sent_between / cluster.group(cluster.ranks // size, size).speed
    estimate.step_seconds = replica.step_seconds + exchange
    estimate.waiting_seconds = replica.waiting_seconds + exchange
    return estimate


def _row(estimate: Estimate, work: Workload, cluster: Cluster) -> dict[str, Any]:
    assumed = isinstance(work.model, AssumedTransformer)
    text = yaml.safe_dump(trainer_config(estimate, work, cluster, assumed), sort_keys=False)
    if assumed:
        text = text.replace("TransformerBlock\n", "TransformerBlock  # the class of your model's blocks\n")
        text = text.replace("tensor_parallel_plan:\n", "tensor_parallel_plan:  # your model's paths\n")
    elif not lightning_base(type(work.model)):
        text = text.replace("tensor_parallel_plan:\n", "tensor_parallel_plan:  # for a model in self.model\n")
    tokens = work.job.samples(cluster.ranks) * work.job.sequence_length / cluster.ranks
    return {
        "layout": dict(zip(Layout._fields, estimate.layout, strict=True))
        | {"accumulate_grad_batches": estimate.batches},
        "exact": estimate.exact,
        "fits": fits(estimate, cluster),
        "activation_checkpointing": estimate.recompute,
        "model_state": _state_as_dict(estimate.device),
        "working_buffers": estimate.working,
        "activations": estimate.activations,
        "device_memory": estimate.device_bytes,
        "pipeline_ranks": [
            {"model_state": _state_as_dict(rank.device), "device_memory": rank.device_bytes}
            for rank in estimate.pipeline_ranks
        ],
        "host_state": _state_as_dict(estimate.host),
        "host_memory": estimate.host_bytes,
        "bytes_sent": round(estimate.sent),
        "bytes_sent_between_replicas": round(estimate.sent_between),
        "bytes_sent_in_tensor_groups": round(estimate.sent_in_tensor_groups),
        "step_seconds": estimate.step_seconds,
        "waiting_seconds": estimate.waiting_seconds,
        "bubble_seconds": estimate.idle_seconds,
        "efficiency": work.compute_seconds(cluster.ranks) / estimate.step_seconds,
        "tokens_per_second": tokens / estimate.step_seconds,
        "extrapolations": list(extrapolations(estimate, work, cluster)),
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
    if work.blocks and work.job.sequence_length > 1 and not (work.has_attention or given.step_time):
        yield "No attention was recognised. If the model has some, a step takes longer: give --step-time."
    tokens = work.job.samples(cluster.ranks) * work.job.sequence_length
    if work.job.global_batch_size is None and tokens > CHECKED["tokens in a step"][1]:
        yield f"A step has {show_count(tokens)} tokens, more than is usual. See --global-batch-size."
    if not work.job.batches(cluster.ranks, cluster.ranks):
        yield "The global batch does not divide among all ranks, so data parallelism alone is left out."
    if work.tensor_plan.obstacle and cluster.ranks_per_node > 1 and not _fits_whole(rows, cluster):
        yield f"Tensor parallelism is left out: {work.tensor_plan.obstacle}."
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
    built = sum(
        stored_bytes(param) if is_quantised(param) else param.numel() * work.built_dtypes[id(param)].itemsize
        for param in work.model.parameters()
    )
    if built > cluster.device_memory or built * cluster.ranks_per_node > cluster.host_memory:
        yield f"Build the model in configure_model, on the meta device: whole, it takes {show_bytes(built)}."


def _fits_whole(estimates: list[Estimate], cluster: Cluster) -> bool:
    return any(estimate.name == "ldp_ddp" and fits(estimate, cluster) for estimate in estimates)


def recommend(estimates: list[Estimate], cluster: Cluster) -> tuple[Estimate, str] | None:
    """Prefer data parallelism alone, and always for a model that one device can train."""
    plain = _recommend_data_parallel([e for e in estimates if not e.layout.splits_model], cluster)
    if not (splits := [e for e in estimates if e.layout.splits_model and fits(e, cluster)]):
        return plain
    best = simplest_of_the_fastest(splits)
    step = show_seconds(best.step_seconds)
    if plain and best.step_seconds > _SPLIT_RATIO * plain[0].step_seconds:
        return plain
    if plain and _fits_whole(estimates, cluster):
        return plain[0], f"{plain[1]} {best.name} would take {step}, if the model can be split."
    reason = f"{_needs(best, cluster)}, and a step takes {step}."
    if plain:
        reason += f" Data parallelism alone takes {show_seconds(plain[0].step_seconds)}, as {plain[0].name}."
    if (idle := best.idle_seconds / best.step_seconds) > 0.2:
        reason += f" The pipeline is idle for {idle:.0%} of it; more batches in a step would shrink that."
    return best, reason


def _needs(estimate: Estimate, cluster: Cluster) -> str:
    memory = f"It needs {show_bytes(estimate.device_bytes)} of {show_bytes(cluster.device_memory)}"
    return memory + " with activations recomputed" * estimate.recompute


def _recommend_data_parallel(estimates: list[Estimate], cluster: Cluster) -> tuple[Estimate, str] | None:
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
        f"{_needs(best, cluster)}, and is the simplest exact strategy that fits and is about as fast as any."
    )
    simpler = estimates[: estimates.index(best)]
    if too_large := [estimate.name for estimate in simpler if not fits(estimate, cluster)]:
        reason += f" Too large: {', '.join(too_large)}."
    if waiting > 0.2:
        reason += f" It {waits}; a larger --batch-size would hide more of that."
    return best, reason if other is best else f"{reason} {alternative}."


def _drop_dominated(estimates: list[Estimate]) -> list[Estimate]:
    """Drop strategies that send more than a simpler one, and save neither work nor latency."""

    def is_dominated(estimate: Estimate, simpler: Estimate) -> bool:
        sends_more = (estimate.sent_between or estimate.sent) > _TIE_RATIO * simpler.sent
        saved_latency = simpler.latency_seconds - estimate.latency_seconds
        saves_latency = saved_latency > (_TIE_RATIO - 1) * simpler.step_seconds
        return sends_more and not saves_latency and estimate.recompute >= simpler.recompute

    return [e for n, e in enumerate(estimates) if not any(is_dominated(e, s) for s in estimates[:n])]


def _sends_a_part(estimate: Estimate) -> bool:
    return "compression" in estimate.arguments and CODECS[estimate.arguments["compression"]].sends_a_part


def explain_no_fit(
    estimates: list[Estimate], work: Workload, cluster: Cluster, wanted: Wanted
) -> tuple[str, list[str]]:
    """Why nothing fits, and what would."""
    devices = f"{cluster.ranks} x {show_bytes(cluster.device_memory)}"
    splits = [estimate for estimate in estimates if estimate.layout.splits_model]
    if wanted or len(splits) == len(estimates):
        least = min(estimates, key=lambda estimate: estimate.device_bytes)
        reason = f"No layout with these sizes and this batch fits on {devices}."
        ways = [f"Devices of {show_bytes(least.device_bytes * _HEADROOM)}, under {least.name}."]
    else:
        least = most_sharded(work, cluster)
        reason = f"Data parallelism alone cannot fit this model on {devices}."
        ways = list(_ways_out(least, estimates, work, cluster))
    reason += (
        f" Under {least.name} a rank needs {show_bytes(least.device.total)} of model state, "
        f"{show_bytes(least.working)} of working buffers and {show_bytes(least.activations)} of activations, "
        f"and {show_bytes(USABLE_MEMORY * cluster.device_memory)} are usable."
    )
    if splits and not least.layout.splits_model:
        needed = show_bytes(min(estimate.device_bytes for estimate in splits))
        reason += f" With pipeline or tensor parallelism it needs at least {needed}."
    return reason, ways


def _larger_clusters(cluster: Cluster) -> Iterator[Cluster]:
    while (cluster := replace(cluster, ranks=2 * cluster.ranks)).ranks <= _MAX_RANKS:
        yield cluster


def _ways_out(least: Estimate, estimates: list[Estimate], work: Workload, cluster: Cluster) -> Iterator[str]:
    job, usable = work.job, USABLE_MEMORY * cluster.device_memory
    unshardable = least.working + least.activations
    for larger in _larger_clusters(cluster):
        if unshardable >= usable or not job.batches(larger.ranks, larger.ranks):
            break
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
    if unshardable < usable:
        return
    for larger in _larger_clusters(cluster) if work.optimizers.sharding else ():
        splits = _best_layouts(work, larger, Wanted(schedule="1f1b"))
        if fitting := [estimate for estimate in splits if fits(estimate, larger)]:
            yield f"{larger.ranks} ranks, under {fitting[0].name}."
            return
    yield (
        "No number of ranks is enough, since buffers and activations are not sharded. They shrink with "
        "shorter samples and with smaller blocks (--auto-wrap-policy)."
    )


def trainer_config(estimate: Estimate, work: Workload, cluster: Cluster, assumed: bool) -> dict[str, Any]:
    """The config for LightningCLI. An `assumed` model's classes are not the user's, so it omits them."""
    job, arguments = work.job, dict(estimate.arguments)
    stage, is_fsdp2 = arguments.get("stage", 0), estimate.strategy in ("FSDP2Strategy", "PipelineStrategy")
    if job.auto_wrap_policy and (stage == 3 or is_fsdp2) and not assumed:
        arguments["auto_wrap_policy"] = job.auto_wrap_policy
    if job.bucket_cap_mb is not None and not is_fsdp2:
        arguments["bucket_cap_mb"] = job.bucket_cap_mb
    if estimate.recompute:
        classes = dict.fromkeys(type(block).__name__ for block in work.blocks)
        arguments["activation_checkpointing_policy"] = list(classes)
    checkpoint = sum(stored_bytes(p) + work.state_bytes(p, p.numel()) for p in work.model.parameters())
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
        "accumulate_grad_batches": estimate.batches,
        "strategy": {**strategy, "init_args": arguments} if arguments else strategy,
    }
    return {"trainer": trainer}
