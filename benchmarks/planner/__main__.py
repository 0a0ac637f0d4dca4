"""Compare the planner's memory, traffic and step with runs over the slow link."""

import argparse

from benchmarks.process import main, prepare
from benchmarks.settings import Settings, positive


def run() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planner", description=__doc__)
    for name, default in {
        "width": Settings.width,
        "blocks": Settings.blocks,
        "rounds": Settings.rounds,
        "burst": 1,
    }.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default: {default}")
    settings = Settings(slow_link=True, memory=False, **vars(parser.parse_args()))
    prepare(settings)
    from benchmarks.planner.comparison import compare

    print(compare(settings))


if __name__ == "__main__":
    main(run)
