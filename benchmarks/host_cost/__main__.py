"""Print what a step and a save cost the host of rank 0, for Llama-7B's shapes at several world sizes."""

import argparse
from statistics import median

from benchmarks.process import main, prepare
from benchmarks.settings import Settings, positive

MOST_GROWTH = 1.5
"""From the smallest world size to the largest."""
_COLUMNS = ["Contender", "Ranks", "Step, ms", "Collectives", "Control messages", "Set-up, s", "Save, s"]


def world_size(text: str) -> int:
    if (size := positive(text)) < 8 or size & (size - 1):
        raise argparse.ArgumentTypeError(f"expected a power of two from 8 on, got {text!r}")
    return size


def run() -> None:
    prepare(Settings())
    from benchmarks import machine, report
    from benchmarks.host_cost.measure import ENTRANTS, measure

    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_cost", description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=ENTRANTS, default=list(ENTRANTS))
    parser.add_argument("--ranks", nargs="+", type=world_size, default=[8, 64, 1024])
    parser.add_argument("--precision", choices=["32-true", "bf16-true"], default="32-true")
    parser.add_argument("--blocks", type=positive, default=32)
    parser.add_argument("--rounds", type=positive, default=Settings.rounds)
    options = parser.parse_args()
    settings = Settings(ranks=1, precision=options.precision, blocks=options.blocks, rounds=options.rounds)
    names, sizes = list(dict.fromkeys(options.contenders)), sorted(set(options.ranks))
    results = measure(names, sizes, settings)

    rows = [
        [
            *map(str, key),
            f"{1000 * median(result.step_seconds):.0f}",
            str(result.start.collectives),
            str(result.start.messages),
            f"{result.start.set_up_seconds:.2f}",
            f"{median(result.save_seconds):.2f}" if result.save_seconds else "-",
        ]
        for key, result in results.items()
    ]
    targets = []
    for name in (name for name in names if name.startswith("ldp_") and len(sizes) > 1):
        few, many = results[name, sizes[0]], results[name, sizes[-1]]
        what = f"{sizes[-1]} ranks ÷ {sizes[0]}"
        targets.append(_target(name, f"step, {what}", many.step_seconds, few.step_seconds, MOST_GROWTH))
        targets.append(_target(name, f"save, {what}", many.save_seconds, few.save_seconds, MOST_GROWTH))
    for size in sizes if {"ldp_zero3", "fully_shard"} <= set(names) else ():
        ours, theirs = (results[name, size].step_seconds for name in ("ldp_zero3", "fully_shard"))
        targets.append(_target("ldp_zero3", f"step ÷ fully_shard's, {size} ranks", ours, theirs, 1))
    print(
        f"CPU time of rank 0, with {options.blocks} of Llama-7B's blocks on meta tensors, "
        f"{options.precision}. Medians of {settings.rounds} rounds of {settings.burst} steps. "
        "Counts are for one step.",
        report.machine_line(machine.describe()),
        report.table(_COLUMNS, rows),
        report.table(["Contender", "Measure", "At most", "Measured", "Target"], targets),
        sep="\n\n",
    )


def _target(name: str, what: str, ours: list[float], theirs: list[float], at_most: float) -> list[str]:
    ratio = median(own / other for own, other in zip(ours, theirs, strict=True))
    return [name, what, str(at_most), f"{ratio:.2f}", "met" if ratio <= at_most else "**missed**"]


if __name__ == "__main__":
    main(run)
