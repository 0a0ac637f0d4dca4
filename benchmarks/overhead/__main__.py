"""Time the reference step with and without all that keeps ranks in step, and count waits for the device."""

import argparse
from statistics import fmean, median, stdev

from benchmarks.process import main, prepare
from benchmarks.settings import Settings, positive

TARGETS = {"ldp_ddp": 0.02, "ldp_zero1": 0.02, "ldp_zero2": 0.02, "ldp_zero3": 0.05, "ldp_fsdp2": 0.05}
_COLUMNS = ["Strategy", "Step, ms", "Exchanges", "Their cost", "With ÷ without", "Device reads", "Target"]


def run() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--strategies", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument(
        "--pairs", type=positive, default=40, help="steps of each kind (default: %(default)s)"
    )
    parser.add_argument("--width", type=positive, default=Settings.width)
    options = parser.parse_args()
    if options.pairs < 2 or options.width % Settings.heads:
        parser.error(f"--pairs must be at least 2, and --width a multiple of {Settings.heads}")
    settings = Settings(width=options.width, deadline=300 + 10 * options.pairs)
    prepare(settings)
    from benchmarks import machine, report
    from benchmarks.overhead.alternation import measure

    rows = []
    for name in options.strategies:
        found = measure(name, settings, options.pairs)
        step, ratios = (
            median(found.steps),
            [a / b for a, b in zip(found.steps, found.bare_steps, strict=True)],
        )
        cost = fmean(found.exchange_seconds) / step
        met = cost < TARGETS[name] and not found.device_reads
        rows.append(
            [
                name,
                f"{1000 * step:.0f}",
                str(found.exchanges),
                f"{cost:.2%}",
                f"{fmean(ratios):.3f} ± {2 * stdev(ratios) / len(ratios) ** 0.5:.3f}",
                str(found.device_reads),
                f"under {TARGETS[name]:.0%}: " + ("met" if met else "**missed**"),
            ]
        )
    print(report.machine_line(machine.describe()), report.table(_COLUMNS, rows), sep="\n\n")


if __name__ == "__main__":
    main(run)
