"""Run the benchmark and print its report."""

import dataclasses
import json
import os
import signal
import sys

from benchmarks.network import enter_slow_link
from benchmarks.settings import BenchmarkError, Settings, parse_settings


def run(settings: Settings) -> None:
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    if settings.slow_link:
        enter_slow_link(settings.ranks)

    # Only now may torch load: it reads its thread count once, and a process with threads cannot unshare.
    from benchmarks import contenders, machine, measure, report, targets

    results = measure.measure(contenders.load(settings.contenders), settings)
    verdicts = targets.judge(results)
    description = machine.describe()
    print(report.render(settings, description, results, verdicts))
    if settings.json:
        record = {
            "settings": dataclasses.asdict(settings),
            "machine": description,
            "results": {name: dataclasses.asdict(result) for name, result in results.items()},
            "targets": [dataclasses.asdict(verdict) for verdict in verdicts],
        }
        settings.json.write_text(json.dumps(record, indent=2, default=str) + "\n")


if __name__ == "__main__":
    # Unwind on SIGTERM, so that the ranks and their scratch folders are cleaned up.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        run(parse_settings())
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
