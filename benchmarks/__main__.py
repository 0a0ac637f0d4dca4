"""Run the benchmark and print its report."""

import dataclasses
import json

from benchmarks.process import main, prepare
from benchmarks.settings import Settings, parse_settings


def run(settings: Settings) -> None:
    prepare(settings)
    from benchmarks import contenders, machine, measure, report, targets

    results = measure.measure(contenders.load(settings.contenders), settings)
    verdicts = targets.judge(results, settings.slow_link)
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
    main(lambda: run(parse_settings()))
