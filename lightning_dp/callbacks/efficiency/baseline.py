"""The throughput that a run is compared with."""

import json
import math
import os
from dataclasses import dataclass
from typing import Any

import fsspec  # type: ignore[import-untyped]

FORMAT = "lightning_dp.ScalingEfficiency"


@dataclass(frozen=True)
class Baseline:
    samples_per_second: float
    ranks: int = 1
    batch_per_rank: int | None = None
    batch_of_all_ranks: int | None = None
    is_estimate: bool = False

    @classmethod
    def of(cls, report: dict[str, Any]) -> "Baseline":
        return cls(
            report["samples_per_second"],
            report["ranks"],
            report["batch_per_rank"],
            report["batch_per_rank"] * report["data_parallel_ranks"],
            "samples_per_second" in report["estimates"],
        )

    def compare(self, report: dict[str, Any], scaling: str) -> dict[str, Any]:
        """Weak and strong efficiency are one ratio of throughputs. The batches tell which of them it is."""
        own = Baseline.of(report)
        if self.batch_per_rank is not None:
            fits = {
                "weak": own.batch_per_rank == self.batch_per_rank,
                "strong": own.batch_of_all_ranks == self.batch_of_all_ranks,
            }
            scaling = next((kind for kind in (scaling, *fits) if fits[kind]), "mixed")
        speedup = own.samples_per_second / self.samples_per_second
        return {
            "scaling": scaling,
            "baseline_samples_per_second": self.samples_per_second,
            "baseline_ranks": self.ranks,
            "speedup": speedup,
            "efficiency": speedup * self.ranks / own.ranks,
        }


def read_json(path: str | os.PathLike[str]) -> Any:
    try:
        filesystem, name = fsspec.url_to_fs(os.fspath(path))
        return json.loads(filesystem.cat_file(name))
    except OSError as error:
        raise ValueError(f"Cannot read '{path}': {error.strerror or error}.") from None
    except ValueError as error:
        raise ValueError(f"'{path}' is not JSON: {error}.") from None


_NEEDED = ("samples_per_second", "step_seconds", "ranks", "data_parallel_ranks", "batch_per_rank")


def check_report(report: Any, source: object) -> dict[str, Any]:
    """`report`, if a run can be compared with it."""
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        raise ValueError(f"'{source}' is not a report that ScalingEfficiency has written.")
    if report.get("steps") == 0:
        raise ValueError(f"'{source}' is of a run that ended during its warm-up. Repeat it with more steps.")
    for name in _NEEDED:
        if not is_number(value := report.get(name)) or report[name] <= 0:
            raise ValueError(f"'{source}' has {name}={value!r}, which is not a positive number.")
    for name in ("estimates", "findings"):
        if not isinstance(value := report.get(name), list) or not all(isinstance(v, str) for v in value):
            raise ValueError(f"'{source}' has {name}={value!r}, which is not a list of strings.")
    return report


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
