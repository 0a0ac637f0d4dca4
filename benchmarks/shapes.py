"""Time our strategies against stock DDP on other workloads than the reference."""

import argparse
from dataclasses import replace
from statistics import median
from typing import Any

from benchmarks.process import main, prepare
from benchmarks.settings import OURS, Settings, positive

TARGET = 1.05
"""For our DDP's step against stock DDP's."""
_STOCK = "ddp_view"

SHAPES: dict[str, dict[str, Any]] = {
    "bf16": {"precision": "bf16-mixed"},
    "batch": {"batch_size": 8},
    "ranks": {"ranks": 4},
    "large": {"width": 1024, "blocks": 20, "heads": 16, "in_turns": False},
    "convnet": {"model": "convnet", "batch_size": 8},
    "tiny": {"model": "tiny"},
    "tinier": {"model": "tiny", "tensors": 1000},
}


def run() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shapes", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--strategies", nargs="+", choices=OURS, default=list(OURS))
    parser.add_argument("--rounds", type=positive, default=Settings.rounds)
    options = parser.parse_args()
    common = Settings(transport="auto", memory=False, rounds=options.rounds, burst=1)
    prepare(common)
    from benchmarks import contenders, machine, measure, report

    # A row is printed as soon as it is measured, so that a run that is cut short keeps its figures.
    header = ["Shape", "Stock DDP, ms", *options.strategies, f"DDP at most {TARGET}"]
    note = "Step ÷ stock DDP's step, and in brackets the time of set-up and warm-up."
    print(report.machine_line(machine.describe()), note, report.table(header, []), sep="\n\n", flush=True)
    for shape in options.shapes:
        chosen = contenders.load([_STOCK, *options.strategies])
        results = measure.measure(chosen, replace(common, **SHAPES[shape]))
        stock = results[_STOCK]
        ratios = {name: median(results[name].step_ratios(stock)) for name in options.strategies}
        cells = [f"{ratio:.2f} ({results[name].start_seconds:.1f} s)" for name, ratio in ratios.items()]
        outcome = (
            "not run" if "ldp_ddp" not in ratios else "met" if ratios["ldp_ddp"] <= TARGET else "**missed**"
        )
        step = f"{1000 * median(stock.step_seconds):.0f} ({stock.start_seconds:.1f} s)"
        print("| " + " | ".join([shape, step, *cells, outcome]) + " |", flush=True)


if __name__ == "__main__":
    main(run)
