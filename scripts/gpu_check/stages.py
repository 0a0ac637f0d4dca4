"""What `gpu-check` runs, the most valuable first."""

import os
import re
import sys
from dataclasses import dataclass
from typing import NamedTuple

from scripts.gpu_check.probe import Machine
from scripts.gpu_check.processes import Outcome

_MOST_WORKERS = 4  # ranks that share a GPU take turns on it, so more would not be faster
_MOST_LINES = 25
_OVER_SOCKETS = "--blocks=4 --rounds=5 --burst=3"
# A simulated GPU has no speed, and no Triton.
_TINY = (
    "--width=32 --heads=2 --blocks=2 --sequence-length=16 --rounds=1 --burst=1 --compile-backend=aot_eager"
)


class Tests(NamedTuple):
    arguments: str

    def command(self, machine: Machine, ranks: int) -> list[str]:
        kind = "simulated" if machine.simulated else "real"
        workers = [] if "xdist" in machine.missing else [f"-n{min(_MOST_WORKERS, os.cpu_count() or 1)}"]
        options = ["-q", "-rfEs", "--tb=short", "-pno:cacheprovider", f"--gpu={kind}", *workers]
        return [sys.executable, "-m", "pytest", *options, *self.arguments.split()]

    def summary(self, outcome: Outcome) -> str:
        """The counts, and the names of what failed or was skipped."""
        lines = re.findall(
            r"^(?:FAILED|ERROR|SKIPPED) .*|^\d+ \w+.* in [\d.]+s.*", outcome.output, re.MULTILINE
        )
        return excerpt("\n".join(line[:200] for line in reversed(lines)) or outcome.output + outcome.errors)


class Benchmark(NamedTuple):
    """A few contenders at a time, so that they fit one GPU and a failure costs only their figures."""

    contenders: str
    options: str = ""
    most_ranks: int = 2

    def command(self, machine: Machine, ranks: int) -> list[str]:
        ranks = min(ranks, self.most_ranks)
        size = _TINY if machine.simulated else _OVER_SOCKETS if ranks > machine.gpus else "--rounds=9"
        options = f"--suite=gpu --ranks={ranks} {self.options} {size} --contenders {self.contenders}"
        return [sys.executable, "-m", "benchmarks", *options.split()]

    def summary(self, outcome: Outcome) -> str:
        if outcome.status == 0:
            return outcome.output.strip()
        cause = re.findall(r"^(?:error: |\S*(?:Error|Exception)\b).*", outcome.errors, re.MULTILINE)
        return f"{outcome.output}{self.contenders}:\n\n{excerpt(os.linesep.join(cause) or outcome.errors)}"


@dataclass(frozen=True)
class Stage:
    purpose: str
    parts: tuple[Tests | Benchmark, ...]


def excerpt(text: str) -> str:
    lines = text.strip().splitlines()
    more = [f"... and {len(lines) - _MOST_LINES} more lines in log.txt"] * (len(lines) > _MOST_LINES)
    return "\n".join(["```", *lines[:_MOST_LINES], *more, "```"])


def _files(names: str, prefix: str = "") -> str:
    return " ".join(f"{prefix}tests/gpu/test_{name}.py" for name in names.split())


_TRAINING, _RUNS = "strategies offload", "checkpoints example faults streams launch_order"
_REPLICATED, _SHARDED = "ddp_view ldp_ddp ldp_zero1 ldp_zero2", "fsdp fully_shard ldp_zero3 ldp_fsdp2"

STAGES = {
    "training": Stage(
        "each strategy, precision and offload against one process", (Tests(_files(_TRAINING)),)
    ),
    "speed": Stage(
        "step time and peak memory beside Lightning's strategies",
        (Benchmark(f"limit {_REPLICATED}"), Benchmark(f"limit {_SHARDED}")),
    ),
    "runs": Stage("checkpoints, the example, faults, side streams and launch order", (Tests(_files(_RUNS)),)),
    "features": Stage(
        "the other GPU tests: codecs, DiLoCo, asynchronous training and callbacks",
        (Tests("tests/gpu " + _files(f"{_TRAINING} {_RUNS} table", "--ignore=")),),
    ),
    "offload": Stage(
        "step time and peak memory with offload",
        (Benchmark("fsdp_offload fully_shard_offload ldp_zero3_offload ldp_fsdp2_offload"),),
    ),
    "compiled": Stage(
        "DDP, ZeRO-1 and ZeRO-2 with the whole model compiled", (Benchmark(_REPLICATED, "--compile=model"),)
    ),
    "compiled-blocks": Stage(
        "ZeRO-3 and FSDP2 with each block compiled", (Benchmark(_SHARDED, "--compile=blocks"),)
    ),
    "fp8": Stage(
        "step time and peak memory with FP8 gradients, and with FP8 matrix products",
        (
            Benchmark("ddp_view ldp_fp8"),
            Benchmark("fully_shard fully_shard_float8 ldp_fsdp2_float8", "--compile=blocks"),
        ),
    ),
    "one-rank": Stage(
        "step time on one rank, where no link hides the host's work",
        (Benchmark(f"limit {_REPLICATED}", most_ranks=1), Benchmark(f"limit {_SHARDED}", most_ranks=1)),
    ),
    "table": Stage("a fifth of the compatibility table", (Tests(_files("table")),)),
}
