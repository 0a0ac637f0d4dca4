"""Train a small GPT on real text under DDP, DiLoCo and each codec, on equal tokens over the slow link."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks.convergence.recipe import METHODS, MODEL, Recipe
from benchmarks.process import main, prepare
from benchmarks.settings import positive


def run() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.convergence",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--methods", nargs="+", choices=METHODS, default=METHODS, metavar="NAME", help="what to train")
    add("--seeds", type=positive, default=3, help="runs of each method")
    for name, default in asdict(Recipe()).items():
        kind = positive if isinstance(default, int) else float
        add("--" + name.replace("_", "-"), type=kind, default=default, help="of every run it applies to")
    add("--fast-link", action="store_true", help="plain loopback, which needs no network namespace")
    add("--out", type=Path, default=Path("runs/convergence"), help="the folder for the plot and the JSON")
    options = parser.parse_args()
    recipe = Recipe(**{name: getattr(options, name) for name in asdict(Recipe())})
    options.out.mkdir(parents=True, exist_ok=True)
    settings = MODEL(slow_link=not options.fast_link, deadline=300 + recipe.steps)
    prepare(settings)
    from benchmarks import machine, report
    from benchmarks.convergence import summary, training

    curves: dict[str, list[training.Curve]] = {method: [] for method in options.methods}
    for seed in range(options.seeds):
        for method, runs in curves.items():
            runs.append(curve := training.train(method, seed, recipe, settings))
            print(
                f"seed {seed}, {method}: {curve.losses[-1]:.4f} in {curve.seconds[-1]:.1f} s", file=sys.stderr
            )
            record = {
                "recipe": asdict(recipe),
                "curves": {m: list(map(asdict, c)) for m, c in curves.items()},
            }
            (options.out / "curves.json").write_text(json.dumps(record) + "\n")
    summary.plot(curves, recipe, options.out / "convergence.png")
    print(report.machine_line(machine.describe()), summary.tabulate(curves), sep="\n\n")


if __name__ == "__main__":
    main(run)
