"""Make a plan, as the plain data that `--json` prints."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import yaml  # type: ignore[import-untyped]
from torch import nn

from lightning_dp._namespaces import lightning_base
from lightning_dp.cli.plan import advice, arguments
from lightning_dp.cli.plan.candidates import estimate_all, fits
from lightning_dp.cli.plan.costs import Estimate, State
from lightning_dp.cli.plan.optimizers import choose_optimizers
from lightning_dp.cli.plan.quantities import show_bytes
from lightning_dp.cli.plan.settings import Cluster
from lightning_dp.cli.plan.sources import Source, has_own_hook
from lightning_dp.cli.plan.transformer import AssumedTransformer
from lightning_dp.cli.plan.workload import CONVOLUTIONS, TABLES, Workload, trace_positions


def make_plan(given: Namespace) -> dict[str, Any]:
    cluster = arguments.read_cluster(given)
    source = Source.of(given.model, given.config, given.model_arg)
    precision, input_shape = arguments.read_precision(given, source), arguments.read_input_shape(given)
    model, description = source.build(precision)
    job = arguments.read_job(given, source, cluster, precision, model)
    notes: list[str] = []
    optimizers = choose_optimizers(model, given.optimizer, source, notes)
    work = Workload(model, optimizers, job, trace_positions(model, input_shape) if input_shape else {})

    estimates = estimate_all(work, cluster)
    by_name = {estimate.name: estimate for estimate in estimates}
    ways_out: list[str] = []
    best: Estimate | None = None
    if recommendation := advice.recommend(estimates, cluster):
        best, reason = recommendation
    else:
        reason, ways_out = advice.explain_no_fit(estimates, work, cluster)
    shown = by_name[arguments.one_of("--strategy", given.strategy, by_name)] if given.strategy else best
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


def _row(estimate: Estimate, work: Workload, cluster: Cluster) -> dict[str, Any]:
    assumed = isinstance(work.model, AssumedTransformer)
    text = yaml.safe_dump(advice.trainer_config(estimate, work, cluster, assumed), sort_keys=False)
    if assumed:
        text = text.replace("TransformerBlock\n", "TransformerBlock  # the class of your model's blocks\n")
    return {
        "exact": estimate.exact,
        "fits": fits(estimate, cluster),
        "activation_checkpointing": estimate.recompute,
        "model_state": _parts(estimate.device),
        "working_buffers": estimate.working,
        "activations": estimate.activations,
        "device_memory": estimate.device_bytes,
        "host_state": _parts(estimate.host),
        "host_memory": estimate.host_bytes,
        "bytes_sent": round(estimate.sent),
        "bytes_sent_between_replicas": round(estimate.sent_between),
        "step_seconds": estimate.step_seconds,
        "waiting_seconds": estimate.waiting_seconds,
        "efficiency": work.compute_seconds / estimate.step_seconds,
        "yaml": f"# {estimate.name}\n{text}",
    }


def _parts(state: State) -> dict[str, int]:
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
        elif given.sequence_length is None and not any(isinstance(module, TABLES) for module in modules):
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
