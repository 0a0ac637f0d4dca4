"""Compare the planner with published runs of Llama 3. Fit five constants on some, and judge on the others.

The runs use techniques that a plan does not offer. They change what a part of the model costs, which
`_as_run` works out. The layers, collectives, schedules and memory are the planner's own.
"""

import argparse
import json
import math
import tempfile
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from statistics import geometric_mean

from benchmarks import report
from benchmarks.planner.published_runs import RUNS, Run, llama_config
from lightning_dp.cli.plan import add_arguments
from lightning_dp.cli.plan.arguments import read_cluster
from lightning_dp.cli.plan.mesh_costs import MeshCosts, PlannedUnits, Weight
from lightning_dp.cli.plan.parts import ModelPart
from lightning_dp.cli.plan.pipeline_costs import PipelineCosts
from lightning_dp.cli.plan.planner import read_workload
from lightning_dp.cli.plan.quantities import Cluster
from lightning_dp.cli.plan.search import costs_of
from lightning_dp.fsdp2.sharding import Places

THROUGHPUT_TARGET, MEMORY_TARGET = 0.25, 0.15
# The sources give 400 Gbit/s for each GPU. They give no speed for NVLink, so this is an H100's nominal one.
HARDWARE = ["--ranks-per-node=8", "--link-speed=3200Gbit/s", "--node-link-speed=450GB/s"]
_COLUMNS = ["Source", "Model", "GPUs", "Layout", "Techniques", "Role", "Tokens/s a GPU", "Memory, GiB"]


@dataclass(frozen=True)
class Constants:
    eager_tflops: float = 400
    compiled_tflops: float = 400
    fp8_speed_up: float = 1
    """Of the blocks' linear layers."""
    async_exposed: float = 1
    """The share of tensor parallelism's traffic that its asynchronous form does not hide."""
    reserved_ratio: float = 1
    """The memory that torch's allocator reserves, which the sources report, over what tensors need."""


class _ReducedInFP32(PlannedUnits):
    """The runs compute wholly in bf16, as "bf16-true" does, but reduce gradients in fp32."""

    def _describe(self, places: Places) -> Weight:
        return super()._describe(places)._replace(reduced=4)


class _OneLayerStages(PipelineCosts):
    """In the Llama 3 paper the embedding, each block and the head are stages of their own."""

    @property
    def stages_per_rank(self) -> int:
        return len(self.parts) // self.layout.pipeline

    @cached_property
    def stages(self) -> list[range]:
        return [range(position, position + 1) for position in range(len(self.parts))]


def parse(*arguments: object) -> argparse.Namespace:
    add_arguments(parser := argparse.ArgumentParser())
    return parser.parse_args(list(map(str, arguments)))


@cache
def _job(model: str, ranks: int, batch_size: int, length: int, samples: int) -> tuple[PlannedUnits, Cluster]:
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "config.json")).write_text(json.dumps(llama_config(model)))
        batch = ["--batch-size", batch_size, "--sequence-length", length, "--global-batch-size", samples]
        given = parse(config, "--ranks", ranks, *HARDWARE, *batch, "--tensor-parallel-size=8", "--tflops=1")
        cluster = read_cluster(given)
        return _ReducedInFP32(read_workload(given, cluster, [])[0]), cluster


def _as_run(part: ModelPart, whole: ModelPart, run: Run, constants: Constants) -> ModelPart:
    """Apply the run's techniques to a part. `whole` is that part without tensor parallelism."""
    part, tensor = replace(part), run.layout.tensor
    tflops = constants.compiled_tflops if run.uses("compile") else constants.eager_tflops
    linear = [layer for layer in part.layers if layer.matrices]
    if tensor > 1:  # Sequence and loss parallelism leave nothing whole but the inputs of the split layers.
        gathered = whole.entering * (1 - 1 / tensor) * (2 if part.block else 1)
        part.kept, part.gradients = whole.kept / tensor + gathered, whole.gradients / tensor
        part.entering = whole.entering / tensor
        part.checkpointed = part.entering if part.block else part.kept
        exposed = constants.async_exposed if run.uses("async") else 1
        sums = [whole.entering * exposed] * 2 if part.block else [whole.entering / 2]
        part.forward_sums = part.backward_sums = sums
    if part.block is not None:
        saved = (1 - 1 / constants.fp8_speed_up) * run.uses("fp8") * run.batch_size / tensor
        part.forward -= saved * sum(layer.forward for layer in linear)
        part.backward -= saved * sum(layer.backward for layer in linear)
        part.repeated = part.forward
        if run.uses("selective"):  # It keeps the outputs of attention and of every other linear layer.
            part.repeated = (run.batch_size / tensor - saved) * sum(layer.forward for layer in linear[1::2])
            outputs = sum(layer.outputs for layer in linear[::2]) + linear[0].outputs
            part.checkpointed += 2 * run.batch_size * outputs / tensor
    return replace(
        part, forward=part.forward / tflops, backward=part.backward / tflops, repeated=part.repeated / tflops
    )


def planned(run: Run, constants: Constants) -> tuple[float, float]:
    """The tokens a second of one GPU, and the GiB that the fullest one reserves."""
    samples = run.layout.data * run.batch_size * run.micro_batches
    weights, cluster = _job(run.model, run.ranks, run.batch_size, run.sequence_length, samples)
    costs: MeshCosts = (_OneLayerStages if run.source == "Llama 3" else costs_of)(
        weights, cluster, run.layout
    )
    parts, whole = costs.parts, weights.work.parts(1)
    before, block, after = (_as_run(parts[n], whole[n], run, constants) for n in (0, 1, -1))
    costs.parts = [before, *[block] * len(weights.blocks), after]  # Llama's blocks are alike.
    estimate = costs.estimate("", recompute=run.uses("full") or run.uses("selective"))
    tokens = samples * run.sequence_length / run.ranks
    return tokens / estimate.step_seconds, estimate.device_bytes * constants.reserved_ratio / 2**30


def fit(runs: list[Run]) -> Constants:
    """Minimise the squares of the throughputs' log errors, by a pattern search."""

    def error(constants: Constants) -> float:
        return sum(math.log(planned(run, constants)[0] / run.tokens_per_second) ** 2 for run in runs)

    best, least, step = Constants(), error(Constants()), 1 / 4
    while step > 0.001:
        before = best
        for name in ("eager_tflops", "compiled_tflops", "fp8_speed_up", "async_exposed"):
            for change in (step, -step):
                tried = replace(
                    best, **{name: max(getattr(best, name) + change * getattr(Constants, name), 0)}
                )
                if (found := error(tried)) < least:
                    best, least = tried, found
        step /= 1 if best != before else 2
    ratios = [run.reserved_gib / planned(run, best)[1] for run in runs if run.reserved_gib]
    return replace(best, reserved_ratio=geometric_mean(ratios))


def _cell(plan: float, published: float | None, target: float, form: str) -> str:
    if published is None:
        return "-"
    error = plan / published - 1
    return f"{plan:{form}} / {published:{form}} ({error:+.0%}){' **missed**' * (abs(error) > target)}"


def _row(run: Run, constants: Constants) -> list[str]:
    layout, (speed, memory) = run.layout, planned(run, constants)
    sizes = {"DP": layout.shards, "TP": layout.tensor, "PP": layout.pipeline}
    names = [*(f"{name} {size}" for name, size in sizes.items() if size > 1), layout.schedule]
    length = [f"{run.sequence_length:,} tokens"] * (run.sequence_length != Run.sequence_length)
    return [
        *(run.source, run.model, f"{run.ranks:,}", ", ".join(filter(None, names))),
        ", ".join([*run.techniques.split(), *length]),
        "fitted" if run.is_fitted else "judged",
        _cell(speed, run.tokens_per_second, THROUGHPUT_TARGET, ",.0f"),
        _cell(memory, run.reserved_gib, MEMORY_TARGET, ".1f"),
    ]


def comparison() -> str:
    constants = fit([run for run in RUNS if run.is_fitted])
    fitted = ", ".join(f"{name} {value:.2f}" for name, value in vars(constants).items())
    targets = f"Planned / published (error). Targets: {THROUGHPUT_TARGET:.0%} and {MEMORY_TARGET:.0%}."
    return f"Fitted: {fitted}\n{targets}\n\n{report.table(_COLUMNS, [_row(run, constants) for run in RUNS])}"


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m benchmarks.planner.published", description=__doc__).parse_args()
    print(comparison())
