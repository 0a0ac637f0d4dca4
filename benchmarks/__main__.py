"""Run the benchmark and print its report."""

import dataclasses
import json

from benchmarks.process import main, prepare
from benchmarks.settings import BenchmarkError, Settings, parse_settings


def run(settings: Settings) -> None:
    prepare(settings)
    import torch

    from benchmarks import contenders, machine, measure, report, targets

    if settings.device == "cuda" and not torch.cuda.device_count():
        raise BenchmarkError("this suite needs a GPU, and torch finds none")
    chosen = contenders.load(settings.contenders or contenders.reference(settings))
    results = measure.measure(chosen, settings)
    verdicts = targets.judge(results, settings.link)
    description = machine.describe(settings.device)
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
