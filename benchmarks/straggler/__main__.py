"""Train a small GPT on real text with one slow rank of four, under DDP, asynchronously and with a backup."""

import argparse
import sys
from dataclasses import asdict, replace
from statistics import fmean

from benchmarks.process import main, prepare
from benchmarks.settings import positive
from benchmarks.straggler.recipe import BASELINE, METHODS, MODEL, Recipe

_COLUMNS = [
    "Method",
    "Samples/s",
    "÷ DDP",
    "Validation loss",
    "÷ DDP",
    "Steps",
    "Staleness",
    "Batches by rank",
]


def run() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.straggler",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--seeds", type=positive, default=1, help="runs of each method")
    add("--steps", type=positive, default=Recipe.steps, help="DDP's steps; all methods get their samples")
    add("--sleep-ms", type=float, default=Recipe.sleep_ms, help="how long a fast rank sleeps in a batch")
    add("--slowdown", type=float, default=Recipe.slowdown, help="how many times as long the slow rank sleeps")
    add("--lr", type=float, default=Recipe.lr, help="AdamW's peak rate")
    options = parser.parse_args()
    recipe = Recipe(**{name: getattr(options, name) for name in asdict(Recipe())})
    settings = replace(MODEL, deadline=300 + int(recipe.steps * recipe.sleep_ms * recipe.slowdown / 500))
    prepare(settings)
    from benchmarks import machine, report
    from benchmarks.straggler import training

    rows, means = [], {}
    for method in METHODS:
        runs = [training.train(method, seed, recipe, settings) for seed in range(options.seeds)]
        print(method, *(f"{first.loss:.4f}" for first, *_ in runs), file=sys.stderr)
        speed, loss = means[method] = (
            fmean(r[0].samples_a_second for r in runs),
            fmean(r[0].loss for r in runs),
        )
        rows.append(
            [
                method,
                f"{speed:.0f}",
                f"{speed / means[BASELINE][0]:.2f}",
                f"{loss:.4f}",
                f"{loss / means[BASELINE][1]:.3f}",
                str(runs[0][0].steps),
                f"{fmean(age for r in runs for age in r[0].staleness):.2f}",
                ", ".join(f"{fmean(o.batches for o in rank):.0f}" for rank in zip(*runs, strict=True)),
            ]
        )
    print(report.machine_line(machine.describe()), report.table(_COLUMNS, rows), sep="\n\n")


if __name__ == "__main__":
    main(run)
