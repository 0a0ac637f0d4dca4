"""Race two pipeline stages against the same model split by hand on torch's pipelining, and ZeRO-3."""

import argparse

from benchmarks.process import main, prepare
from benchmarks.settings import Settings, positive


def run() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pipeline", description=__doc__)
    parser.add_argument("--slow-link", action="store_true", help="allow 1 Gbit/s a rank, and add ZeRO-3")
    parser.add_argument("--rounds", type=positive, default=Settings.rounds)
    parser.add_argument("--width", type=positive, default=Settings.width)
    options = parser.parse_args()
    if options.width % Settings.heads:
        parser.error(f"--width must be a multiple of {Settings.heads}")
    settings = Settings(slow_link=options.slow_link, rounds=options.rounds, width=options.width, burst=1)
    prepare(settings)
    from benchmarks import machine, report
    from benchmarks.pipeline.race import table

    print(report.machine_line(machine.describe()), table(settings), sep="\n\n")


if __name__ == "__main__":
    main(run)
