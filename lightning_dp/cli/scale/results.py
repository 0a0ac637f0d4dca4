"""The rows of a sweep: reading them, merging them and comparing them with a baseline."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lightning_dp.callbacks.efficiency import baseline, text
from lightning_dp.callbacks.efficiency.baseline import Baseline, check_report, is_number, read_json
from lightning_dp.callbacks.efficiency.report import FIGURES

FORMAT = "lightning-dp scale"
FILE_NAME, CSV_NAME = "results.json", "results.csv"


@dataclass(frozen=True)
class Run:
    strategy: str
    ranks: int
    nodes: int
    scaling: str
    """What was asked for."""
    error: str | None = None
    report: dict[str, Any] | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def place(self) -> tuple[str, str, int, int]:
        return self.scaling, self.strategy, self.ranks, self.nodes

    @property
    def title(self) -> str:
        return f"{self.strategy} on {text.count(self.ranks, 'rank')}"


def to_json(runs: list[Run]) -> dict[str, Any]:
    return {"format": FORMAT, "runs": [asdict(run) for run in runs]}


def read_runs(path: Path, scaling: str) -> list[Run]:
    """From an output folder, either of its results files, or a report of `ScalingEfficiency`."""
    path = path.parent if path.name == CSV_NAME else path
    path = path / FILE_NAME if path.is_dir() else path
    content = read_json(path)
    kind = content.get("format") if isinstance(content, dict) else None
    try:
        if kind == baseline.FORMAT:
            runs = [Run(content["strategy"], content["ranks"], content["nodes"], scaling, report=content)]
        elif kind == FORMAT:
            runs = [Run(**run) for run in content["runs"]]
        else:
            raise ValueError(f"'{path}' holds results of neither this command nor ScalingEfficiency.")
        for run in runs:
            _check(run, path)
    except (KeyError, TypeError) as error:
        raise ValueError(f"'{path}' is damaged or incomplete: {error}.") from None
    return runs


def _check(run: Run, path: Path) -> None:
    def require(name: str, value: Any, holds: bool) -> None:
        if not holds:
            raise TypeError(f"it has {name}={value!r}")

    for name in ("ranks", "nodes"):
        require(name, value := getattr(run, name), type(value) is int and value > 0)
    require("strategy", run.strategy, isinstance(run.strategy, str))
    require("scaling", run.scaling, run.scaling in ("weak", "strong"))
    require(
        "warnings", run.warnings, type(run.warnings) is list and all(type(w) is str for w in run.warnings)
    )
    require("error", run.error, isinstance(run.error, str) if run.report is None else run.error is None)
    if run.report is not None:
        report = check_report(run.report, path)
        for name in (*FIGURES, "global_batch", "learning_rate", "threads"):
            is_optional = not name.endswith("_seconds") or name == "straggler_seconds"
            value = report[name]
            require(name, value, (is_number(value) and value >= 0) or (value is None and is_optional))
        require("device", report["device"], isinstance(report["device"], str))


def merge(runs: list[Run]) -> list[Run]:
    """In the order of the table. A run that has been repeated with success no longer counts as failed."""
    measured = {run.place for run in runs if run.report is not None}
    kept = {repr(run): run for run in runs if run.report is not None or run.place not in measured}
    order = {key: number for number, key in enumerate(dict.fromkeys(run.place[:2] for run in runs))}
    return sorted(kept.values(), key=lambda run: (order[run.place[:2]], run.ranks, run.nodes))


def compare(runs: list[Run]) -> list[dict[str, Any]]:
    """A flat row for each run, with its efficiency against the smallest run that is comparable."""
    return [_row(run, runs) for run in runs]


def _row(run: Run, runs: list[Run]) -> dict[str, Any]:
    row: dict[str, Any] = {
        "strategy": run.strategy,
        "ranks": run.ranks,
        "nodes": run.nodes,
        "series": run.scaling,
        "scaling": run.scaling,
        "status": "failed" if run.report is None else "ok",
        "error": run.error,
        "title": run.title,
        "estimates": [],
        "notes": list(run.warnings),
    }
    if (report := run.report) is None:
        return row
    base = _baseline_of(run, runs)
    assert base.report is not None
    reference = Baseline.of(base.report)
    estimates = set(report["estimates"]) - {"efficiency", "speedup", "baseline_samples_per_second"}
    if reference.is_estimate or "samples_per_second" in estimates:
        estimates |= {"efficiency", "speedup"}
    row = report | row | reference.compare(report, run.scaling)
    row.update(baseline=base.title, estimates=sorted(estimates))
    row["notes"] += report["findings"]
    if row["scaling"] != run.scaling:
        row["notes"].append(
            f"Its batch is {report['batch_per_rank']} a rank, and the baseline's {reference.batch_per_rank}: "
            f"that is not {run.scaling} scaling."
        )
    if report["device"] == "cpu" and report["threads"] != base.report["threads"]:
        row["notes"].append(
            f"A rank had {report['threads']} threads, and the baseline's {base.report['threads']}. "
            "Give all jobs the same OMP_NUM_THREADS."
        )
    return row


def _baseline_of(run: Run, runs: list[Run]) -> Run:
    """Of the runs with the fewest ranks, that of the same strategy, or else the fastest."""
    assert run.report is not None
    device = run.report["device"]
    alike = [
        (r, r.report) for r in runs if r.report and (r.scaling, r.report["device"]) == (run.scaling, device)
    ]
    best, _ = min(
        alike, key=lambda p: (p[0].ranks, p[0].strategy != run.strategy, -p[1]["samples_per_second"])
    )
    return best
