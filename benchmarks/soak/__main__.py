"""Train elastic DiLoCo on real text through kills and a partition, then without faults on as many tokens."""

import argparse
import json
import math
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.process import main, prepare
from benchmarks.settings import BenchmarkError, Settings, positive
from benchmarks.soak.recipe import REPLICAS, TOLERANCE, Recipe
from benchmarks.soak.switch import build_switch

_HELP = {
    "steps": "of the run with faults",
    "kills": "of replicas, with SIGKILL",
    "partition_seconds": "for which one host is cut off, at least",
    "heartbeat_timeout": "the strategy's, in seconds",
    "hang_seconds": "without a new step, which count as a hang",
    "seed": "of the weights, the batches and the faults",
}


def run() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.soak",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    for name, default in asdict(Recipe()).items():
        parser.add_argument("--" + name.replace("_", "-"), type=positive, default=default, help=_HELP[name])
    parser.add_argument(
        "--out", type=Path, default=Path("runs/soak"), help="the folder for logs and the JSON"
    )
    options = parser.parse_args()
    recipe = Recipe(**{name: getattr(options, name) for name in _HELP})
    options.out.mkdir(parents=True, exist_ok=True)
    prepare(Settings())
    build_switch()
    import torch._dynamo  # noqa: F401 (or each replica would, for its optimizer)

    from benchmarks.soak.run import run_once
    from benchmarks.soak.training import TOKENS_A_BATCH

    faulty = run_once(recipe, True, options.out)
    # Lost work counts too, so the faults get nothing for free.
    steps = math.ceil(faulty.tokens_computed / (REPLICAS * TOKENS_A_BATCH))
    calm = run_once(replace(recipe, steps=steps), False, options.out)
    gap = faulty.loss / calm.loss - 1
    record = {"recipe": asdict(recipe), "faults": asdict(faulty), "calm": asdict(calm), "gap": gap}
    (options.out / "soak.json").write_text(json.dumps(record) + "\n")

    print(
        "| Run | Steps | Tokens computed | Tokens merged | Merges | Survivors | Loss |\n" + "|---" * 7 + "|"
    )
    for name, result in ((f"{recipe.kills} kills and a partition", faulty), ("No faults", calm)):
        *counts, loss = asdict(result).values()
        print(f"| {name} | {' | '.join(f'{count:,}' for count in counts)} | {loss:.3f} |")
    print(f"\nNo hang. Identical global weights after every merge. Loss with faults: {gap:+.1%}.")
    if not gap <= TOLERANCE:
        raise BenchmarkError(f"the loss is more than {TOLERANCE:.0%} above that of the run without faults")


if __name__ == "__main__":
    main(run)
