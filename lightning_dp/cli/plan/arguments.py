"""The command line of `plan`. Values are parsed here and not by argparse, so that an error takes one line."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Collection
from functools import partial
from typing import TypeVar

from torch import nn

from lightning_dp.cli.plan import quantities
from lightning_dp.cli.plan.finetuning import QUANTISATIONS, add_lora, linear_layers, quantise
from lightning_dp.cli.plan.layers import EMBEDDINGS
from lightning_dp.cli.plan.quantities import (
    PRECISIONS,
    Cluster,
    PlanError,
    TrainingJob,
    Wanted,
    whole_number,
)
from lightning_dp.cli.plan.sources import ModelSource
from lightning_dp.cli.plan.workload import OPTIMIZERS
from lightning_dp.comm.codecs import CODECS
from lightning_dp.pipeline.placement import STAGES_PER_RANK

T = TypeVar("T")

# A bare "16" or "bf16" means mixed precision, as in Lightning.
_SHORT_PRECISIONS = {
    "32": "32-true",
    "fp32": "32-true",
    "64": "64-true",
    "16": "16-mixed",
    "bf16": "bf16-mixed",
}
_MAX_DEVICES_PER_NODE = 8
_NVLINK_SPEED = 200e9
_GPU_TFLOPS = {2: 400.0, 4: 50.0, 8: 30.0}  # by bytes per element; about what an H100 sustains
_CPU_TFLOPS = 0.05


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Example: lightning-dp plan 7B --ranks 8 --device-memory 80GB --link-speed 100Gbit/s"
    add = parser.add_argument_group("model").add_argument
    add(
        "model",
        help="the model: a parameter count (7B), an import path (package.module.Class, file.py:function), a "
        "LightningCLI config, or a Hugging Face config (a file, a folder or a name on the Hub)",
    )
    add(
        "--model-arg",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="set an init argument of the model, or a field of its Hugging Face config; may be repeated",
    )
    add("--config", metavar="FILE", help="a LightningCLI config with the init arguments of the model's class")
    add(
        "--attention", metavar="fused|eager", help="attention's kernel (default: the model's own, else fused)"
    )
    add("--lora-rank", metavar="N", help="freeze the model, and train LoRA adapters of this rank")
    add(
        "--lora-target",
        action="append",
        default=[],
        metavar="NAME",
        help="a linear layer to adapt, such as q_proj; may be repeated (default: all in the blocks)",
    )
    add(
        "--quantise",
        "--quantize",
        metavar="|".join(QUANTISATIONS),
        help="store the blocks' frozen linear layers in 4 or 8 bits",
    )
    add = parser.add_argument_group("hardware").add_argument
    add("--ranks", required=True, metavar="N", help="the total number of devices, on all nodes")
    add("--device-memory", default="80GB", metavar="SIZE", help="each device's memory (default: 80GB)")
    add(
        "--link-speed",
        metavar="SPEED",
        help="the network's speed out of each rank or, with --ranks-per-node, each node (default: 400Gbit/s)",
    )
    add("--link-latency", metavar="TIME", help="the time of one hop over the network (default: 4us)")
    add("--ranks-per-node", metavar="N", help="the number of devices in a node, which share a faster link")
    add("--node-link-speed", metavar="SPEED", help="the link's speed inside a node (default: 200GB/s)")
    add("--host-memory", metavar="SIZE", help="each node's CPU memory (default: twice that of its devices)")
    add("--accelerator", default="gpu", metavar="gpu|cpu", help="what the ranks run on (default: gpu)")
    add = parser.add_argument_group("training").add_argument
    add(
        "--precision",
        help=f"the Trainer's precision: {', '.join(PRECISIONS)} "
        "(default: 32-true for your own code, else bf16-true)",
    )
    add(
        "--optimizer",
        help=f"the optimizer: {', '.join(OPTIMIZERS)} or an import path "
        "(default: the module's own, else adamw)",
    )
    add("--batch-size", default="1", metavar="N", help="samples in a rank's batch (default: 1)")
    add(
        "--sequence-length",
        metavar="N",
        help="tokens in a sample (default: 2048 if the model has embeddings)",
    )
    add(
        "--input-shape",
        metavar="SHAPE",
        help="the shape of one sample, such as 3x224x224, for models of images or sound",
    )
    add("--accumulate-grad-batches", metavar="N", help="batches in an optimizer step (default: 1)")
    add(
        "--global-batch-size",
        metavar="N",
        help="samples in an optimizer step on all ranks together, in place of --accumulate-grad-batches",
    )
    add("--activation-checkpointing", nargs="?", const="on", default="auto", metavar="auto|on|off",
        help="recompute the blocks in backward (default: auto, where memory is short)")  # fmt: skip
    add("--activation-memory", metavar="SIZE", help="a batch's measured activations, without recomputation")
    add("--step-time", metavar="TIME", help="one device's measured optimizer step, with all its batches")
    add(
        "--tflops",
        metavar="N",
        help="the TFLOPS that a device sustains, if there is no --step-time (default: 400 in 16 bits)",
    )
    add = parser.add_argument_group("strategies").add_argument
    add(
        "--auto-wrap-policy",
        action="append",
        metavar="CLASS",
        help="a module class to gather and recompute as one block (default: the repeated layers)",
    )
    add("--bucket-cap-mb", metavar="N", help="the size of a gradient bucket in MiB (default: 25)")
    add(
        "--compression",
        action="append",
        metavar="CODEC",
        help="a compression codec to compare; may be repeated (default: fp8 and powersgd)",
    )
    add("--sync-every", default="500", metavar="N", help="steps in a DiLoCo round (default: 500)")
    add = parser.add_argument_group("layout", "Sizes that are not given are searched.").add_argument
    add("--shards", metavar="N", help="data-parallel ranks that shard one replica")
    add("--tensor-parallel-size", metavar="N", help="ranks that split each layer")
    add(
        "--tensor-parallel-plan",
        action="append",
        default=[],
        metavar="PATTERN=STYLE",
        help="modules to split, such as 'blocks.*.up=colwise'; may be repeated (default: Hugging Face's)",
    )
    add("--pipeline-parallel-size", metavar="N", help="ranks in a pipeline")
    add("--schedule", metavar="NAME", help=f"the pipeline's schedule: {', '.join(STAGES_PER_RANK)}")
    output = parser.add_argument_group("output")
    output.add_argument(
        "--strategy", metavar="NAME", help="print YAML for this strategy, not the recommended"
    )
    add = output.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print the plan as JSON, in bytes and seconds")
    add("--yaml", action="store_true", help="print only the Trainer's YAML config")


def _read(given: Namespace, name: str, parse: Callable[[str, str], T]) -> T | None:
    text = getattr(given, name)
    return None if text is None else parse("--" + name.replace("_", "-"), text)


def one_of(flag: str, text: str, choices: Collection[str]) -> str:
    if (choice := text.strip().lower()) not in choices:
        raise PlanError(f"{flag} {text!r} is not valid. Choose from: {', '.join(choices)}.")
    return choice


def read_cluster(given: Namespace) -> Cluster:
    ranks = whole_number("--ranks", given.ranks)
    if ranks > 2**20:
        raise PlanError(f"--ranks {given.ranks!r} is more than the {2**20:,} that can be planned.")
    device_memory = quantities.memory_bytes("--device-memory", given.device_memory)
    link = _read(given, "link_speed", quantities.bytes_a_second)
    node_link = _read(given, "node_link_speed", quantities.bytes_a_second)
    per_node = _read(given, "ranks_per_node", whole_number)
    if per_node is None:
        per_node = max(count for count in range(1, _MAX_DEVICES_PER_NODE + 1) if ranks % count == 0)
        node_link = node_link or (_NVLINK_SPEED if link is None and per_node > 1 else None)
    elif ranks % (per_node := min(per_node, ranks)):
        raise PlanError(f"--ranks-per-node {per_node} does not divide --ranks {ranks}.")
    elif node_link is None and per_node > 1:  # with one node, --link-speed means its inner link
        node_link = link if per_node == ranks and link is not None else _NVLINK_SPEED
    return Cluster(
        ranks=ranks,
        ranks_per_node=per_node,
        device_memory=device_memory,
        host_memory=_read(given, "host_memory", quantities.memory_bytes) or 2 * per_node * device_memory,
        link_speed=link or 400e9 / 8,
        node_link_speed=node_link,
        accelerator=one_of("--accelerator", given.accelerator.replace("cuda", "gpu"), ("gpu", "cpu")),
        link_latency=_read(given, "link_latency", quantities.seconds) or quantities.LINK_LATENCY,
    )


def read_wanted(given: Namespace) -> Wanted:
    sizes = (_read(given, name, whole_number) for name in ("tensor_parallel_size", "pipeline_parallel_size"))
    schedule = _read(given, "schedule", partial(one_of, choices=STAGES_PER_RANK))
    return Wanted(_read(given, "shards", whole_number), next(sizes), next(sizes), schedule)


def read_precision(given: Namespace, source: ModelSource) -> str:
    text = given.precision or source.trainer_setting("precision")
    if text is None:
        return "32-true" if source.is_users_code else "bf16-true"
    return one_of("--precision", _SHORT_PRECISIONS.get(text.lower(), text), PRECISIONS)


def read_input_shape(given: Namespace) -> list[int] | None:
    if given.input_shape is None:
        return None
    if given.sequence_length is not None:
        raise PlanError("--input-shape and --sequence-length both give the size of a sample. Drop one.")
    sides = re.split("[x, ]+", given.input_shape.strip("()[] "))
    return [whole_number("--input-shape", side) for side in sides]


def read_job(
    given: Namespace, source: ModelSource, cluster: Cluster, precision: str, model: nn.Module
) -> TrainingJob:
    if given.step_time is not None and given.tflops is not None:
        raise PlanError("--step-time and --tflops both give the compute time. Drop one.")
    batches = given.accumulate_grad_batches or source.trainer_setting("accumulate_grad_batches") or "1"
    batch_size = whole_number("--batch-size", given.batch_size)
    if (samples := _read(given, "global_batch_size", whole_number)) is not None:
        if given.accumulate_grad_batches is not None:
            raise PlanError("--global-batch-size and --accumulate-grad-batches both size a step. Drop one.")
        batches = str(max(samples // (cluster.ranks * batch_size), 1))
    context = getattr(getattr(model, "config", None), "max_position_embeddings", None) or 2048
    has_tokens = any(isinstance(module, EMBEDDINGS) for module in model.modules())
    tflops = (
        _CPU_TFLOPS
        if cluster.accelerator == "cpu"
        else _GPU_TFLOPS[quantities.compute_dtype(precision).itemsize]
    )
    codecs = [name for names in given.compression or ["fp8,powersgd"] for name in names.split(",")]
    return TrainingJob(
        precision=precision,
        batch_size=batch_size,
        sequence_length=_read(given, "sequence_length", whole_number)
        or (min(context if context > 0 else 2048, 2048) if has_tokens else 1),
        accumulate_grad_batches=whole_number("--accumulate-grad-batches", batches),
        activation_checkpointing=one_of(
            "--activation-checkpointing", given.activation_checkpointing, ("auto", "on", "off")
        ),
        activation_memory=_read(given, "activation_memory", quantities.memory_bytes),
        step_time=_read(given, "step_time", quantities.seconds),
        tflops=_read(given, "tflops", quantities.number) or tflops,
        auto_wrap_policy=given.auto_wrap_policy,
        bucket_cap_mb=_read(given, "bucket_cap_mb", quantities.number),
        compression=[one_of("--compression", name, CODECS) for name in codecs],
        sync_every=whole_number("--sync-every", given.sync_every),
        global_batch_size=samples,
        attention=_read(given, "attention", partial(one_of, choices=("fused", "eager"))),
    )


def apply_finetuning(given: Namespace, model: nn.Module, blocks: list[nn.Module], job: TrainingJob) -> None:
    layers = linear_layers(blocks)
    if (rank := _read(given, "lora_rank", whole_number)) is not None:
        targets = [name for names in given.lora_target for name in names.split(",")]
        add_lora(model, layers, rank, targets, job.compute_dtype)
    elif given.lora_target:
        raise PlanError("--lora-target needs --lora-rank.")
    if kind := _read(given, "quantise", partial(one_of, choices=QUANTISATIONS)):
        if not (frozen := [layer for layer in layers if not layer.weight.requires_grad]):
            raise PlanError(f"--quantise {kind} needs frozen linear layers in the blocks. Add --lora-rank.")
        quantise(frozen, kind)
