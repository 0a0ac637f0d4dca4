"""Build `ScalingEfficiency`'s report, a plain dict, from the tallies, and print, log, write or read it."""

import json
import math
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median_high, median_low
from typing import Any

import fsspec  # type: ignore[import-untyped]
import torch

from lightning_dp._compat.lightning import Trainer
from lightning_dp.callbacks.step_timing import (
    COMMUNICATION,
    COMPUTE,
    DATA,
    OPTIMIZER,
    OTHER,
    OWN_PHASES,
    PHASES,
    Tally,
)

REPORT_FORMAT = "lightning_dp.ScalingEfficiency"
FILE_NAME = "scaling_efficiency.json"
FIGURES = (
    "samples_per_second",
    "tokens_per_second",
    "efficiency",
    "speedup",
    "step_seconds",
    *(f"{phase}_seconds" for phase in PHASES),
    "bytes_sent_per_step",
    "peak_memory_bytes",
    "straggler_rank",
    "straggler_seconds",
)
_DETAILS = (
    "batch_per_rank",
    "global_batch",
    "scaling",
    "baseline_samples_per_second",
    "baseline_ranks",
    "straggler_cause",
    "bottleneck",
)
_BASELINE_KEYS = ("samples_per_second", "step_seconds", "ranks", "data_parallel_ranks", "batch_per_rank")
PHASE_TITLES = {phase: phase for phase in PHASES} | {COMMUNICATION: "exposed communication"}
_CAUSES = {
    "data": "its data loader",
    "compute": "forward and backward",
    "optimizer": "the optimizer",
    "other": "hooks, callbacks and logging",
}
_SLOW_LOADER_SHARE = 0.2
# A rank is named as a straggler only if its lag passes all of these thresholds.
_MIN_SECONDS = 0.002
_MIN_SHARE_OF_WORK = 0.15
_MIN_SHARE_OF_STEP = 0.05
_MIN_STANDARD_ERRORS = 2.5
_MIN_STEPS = 3


@dataclass(frozen=True)
class Baseline:
    """The throughput that a run is compared with, and the ranks and batches that it was measured at."""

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
        """Return the report's entries on efficiency. The batch sizes decide if it is weak or strong."""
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


def summarise(
    tallies: list[Tally],
    *,
    ranks: int,
    ranks_per_batch: int,
    ranks_per_step: int,
    baseline: Baseline | None,
    scaling: str,
    estimates: set[str],
    knows_bytes: bool,
) -> dict[str, Any]:
    """Build the report. Ranks without a tally count as average, and `ranks_per_batch` share one batch."""
    if len(tallies) < ranks:
        estimates = estimates | set(FIGURES) - {"straggler_rank"}
    report: dict[str, Any] = {
        "ranks": ranks,
        "data_parallel_ranks": ranks // ranks_per_batch,
        "steps": max(tally.steps for tally in tallies),
        **dict.fromkeys((*FIGURES, *_DETAILS)),
        "peak_memory_bytes": max(tally.peak_memory for tally in tallies) or None,
        "estimates": [],
        "findings": [],
        "per_rank": [],
    }
    measured = [tally for tally in tallies if tally.steps]
    if not (busy := [tally for tally in measured if tally.busy_steps]):
        return {**report, "steps": 0}
    rows = report["per_rank"] = [_rank_row(tally, knows_bytes) for tally in measured]
    for name in ("samples_per_second", "tokens_per_second"):
        report[name] = sum(row[name] or 0 for row in rows) * ranks / len(tallies) / ranks_per_batch or None
    for name in ("step_seconds", *(f"{phase}_seconds" for phase in PHASES)):
        report[name] = fmean(row[name] for row in rows)
    if knows_bytes:
        report["bytes_sent_per_step"] = fmean(row["bytes_sent_per_step"] for row in rows)
    batch = fmean(tally.largest_step for tally in busy)
    report.update(diagnose(measured), batch_per_rank=round(batch), global_batch=round(batch * ranks_per_step))

    if baseline is None:
        baseline = _estimate_baseline(busy, report["data_parallel_ranks"], ranks_per_batch, scaling)
    report.update(baseline.compare(report, scaling))
    if baseline.is_estimate:
        estimates = estimates | {"baseline_samples_per_second"}
    if estimates & {"samples_per_second", "baseline_samples_per_second"}:
        estimates = estimates | {"efficiency", "speedup"}
    if "communication_seconds" in estimates:
        estimates = estimates | {"straggler_seconds"}
    report["estimates"] = sorted(name for name in estimates if report[name] is not None)
    if report["scaling"] == "mixed":
        report["findings"].append(
            "Neither the batch of a rank nor that of all ranks is the baseline's, so the efficiency is "
            "neither weak nor strong."
        )
    if idle := [tally.rank for tally in tallies if not tally.busy_steps]:
        report["findings"].append(f"Ranks {idle} trained on no batch in the measured steps.")
    return report


def knows_all_ranks(report: dict[str, Any]) -> bool:
    return len(report["per_rank"]) == report["ranks"]


def _rank_row(tally: Tally, knows_bytes: bool) -> dict[str, Any]:
    return {
        "rank": tally.rank,
        "steps": tally.steps,
        "samples": tally.samples,
        "samples_per_second": tally.samples / tally.total_seconds,
        "tokens_per_second": tally.tokens / tally.total_seconds or None,
        "step_seconds": tally.total_seconds / tally.steps,
        **{f"{phase}_seconds": seconds / tally.steps for phase, seconds in tally.seconds.items()},
        "bytes_sent_per_step": tally.bytes_sent / tally.steps if knows_bytes else None,
        "peak_memory_bytes": tally.peak_memory or None,
    }


def _estimate_baseline(busy: list[Tally], data_ranks: int, ranks_per_batch: int, scaling: str) -> Baseline:
    """Estimate one rank alone from the median rank's own work. In strong scaling it still steps once."""
    batches = data_ranks if scaling == "strong" else 1

    def rate(tally: Tally) -> float:
        seconds = batches * tally.own_work((DATA, COMPUTE)) + tally.own_work((OPTIMIZER, OTHER))
        return batches * tally.samples / tally.busy_steps / seconds / ranks_per_batch

    typical = median_high(map(rate, busy))
    return Baseline(typical, is_estimate=data_ranks * ranks_per_batch > 1)


def diagnose(tallies: list[Tally]) -> dict[str, Any]:
    """Return the report's entries on the straggler and the bottleneck, with findings in words."""
    busy = [tally for tally in tallies if tally.busy_steps]
    slowest = max(busy, key=Tally.own_work)
    entries: dict[str, Any] = {"bottleneck": max(PHASES, key=slowest.seconds.__getitem__), "findings": []}
    others = [tally for tally in busy if tally is not slowest]
    if others and (lag := _straggler_lag(slowest, others)) is not None:
        cause = max(
            OWN_PHASES, key=lambda p: slowest.own_work((p,)) - median_low(t.own_work((p,)) for t in others)
        )
        entries.update(straggler_rank=slowest.rank, straggler_cause=cause, straggler_seconds=lag)
        entries["findings"].append(
            f"Rank {slowest.rank} is a straggler: its step takes {lag * 1000:.1f} ms more work than the "
            f"others', mostly in {_CAUSES[cause]}."
        )
    if starved := [tally for tally in busy if _has_slow_loader(tally)]:
        worst = max(starved, key=lambda tally: _share(tally, DATA))
        entries["findings"].append(
            f"The data loader is slow on {_format_ranks(starved, len(tallies))}: it takes up to "
            f"{_share(worst, DATA):.0%} of a step. Give it more workers, or prepare the data beforehand."
        )
    if entries["bottleneck"] == COMMUNICATION:
        entries["findings"].append(
            f"Communication takes {_share(slowest, COMMUNICATION):.0%} of a step even on the slowest rank. "
            "Try a larger batch, accumulation, compression or DiLoCo."
        )
    return entries


def _straggler_lag(slowest: Tally, others: list[Tally]) -> float | None:
    """Return the seconds a step by which `slowest` trails the median rank, or None if insignificant."""
    typical = sorted(others, key=Tally.own_work)[(len(others) - 1) // 2]
    lag = slowest.own_work() - typical.own_work()
    error = (slowest.own_work_error() ** 2 + typical.own_work_error() ** 2) ** 0.5
    threshold = max(
        _MIN_SECONDS,
        _MIN_SHARE_OF_WORK * typical.own_work(),
        _MIN_SHARE_OF_STEP * slowest.total_seconds / slowest.steps,
        _MIN_STANDARD_ERRORS * error,
    )
    return lag if lag > threshold and slowest.busy_steps >= _MIN_STEPS else None


def _has_slow_loader(tally: Tally) -> bool:
    return _share(tally, DATA) > _SLOW_LOADER_SHARE and tally.own_work((DATA,)) > _MIN_SECONDS


def _share(tally: Tally, phase: str) -> float:
    return tally.seconds[phase] / tally.total_seconds


def _format_ranks(some: list[Tally], total: int) -> str:
    if len(some) == total > 1:
        return "every rank"
    listed = ", ".join(str(tally.rank) for tally in some[:8])
    more = f" and {len(some) - 8} more" if len(some) > 8 else ""
    return f"rank{'s' * (len(some) > 1)} {listed}{more}"


def format_amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.1f} ms"


def format_size(nbytes: float) -> str:
    power = next((power for power in (3, 2, 1) if nbytes >= 1024**power), 0)
    return f"{format_amount(nbytes / 1024**power)} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def format_count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def format_table(report: dict[str, Any]) -> str:
    title = f"Scaling efficiency of {report['strategy']} on {format_count(report['ranks'], 'rank')}"
    if not report["steps"]:
        return "\n".join([f"{title}: not measured", *report["findings"]])
    rows: list[tuple[str, str, str]] = []

    def add(label: str, name: str, formatter: Callable[[Any], str], remark: str = "") -> None:
        if report[name] is not None:
            remarks = [remark] * bool(remark) + ["estimate"] * (name in report["estimates"])
            rows.append((label, formatter(report[name]), ", ".join(remarks)))

    add("Global batch", "global_batch", "{:,}".format)
    add("Samples a second", "samples_per_second", format_amount)
    add("Tokens a second", "tokens_per_second", format_amount)
    baseline = f"{format_amount(report['baseline_samples_per_second'])} samples a second"
    against = f"against {baseline} on {format_count(report['baseline_ranks'], 'rank')}"
    add(f"Efficiency ({report['scaling']})", "efficiency", "{:.1%}".format, against)
    add("Step", "step_seconds", format_milliseconds)
    for phase, label in PHASE_TITLES.items():
        share = report[f"{phase}_seconds"] / report["step_seconds"]
        add(f"  {label}", f"{phase}_seconds", format_milliseconds, f"{share:.0%}")
    add("Sent a step, by a rank", "bytes_sent_per_step", format_size)
    add("Peak memory of a rank", "peak_memory_bytes", format_size)
    add("Bottleneck", "bottleneck", str)
    if len(report["per_rank"]) > 1:
        straggler = report["straggler_rank"]
        rows.append(("Straggler", "none" if straggler is None else f"rank {straggler}", ""))
    labels, values = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = [f"  {label:<{labels}}  {value:>{values}}  {remark}".rstrip() for label, value, remark in rows]
    steps = format_count(report["steps"], "step")
    heading = f"{title}, over {steps} after {report['warmup_steps']} of warm-up"
    return "\n".join([heading, *lines, *report["findings"]])


def log(trainer: Trainer, report: dict[str, Any], prefix: str) -> None:
    """Log directly, since `self.log` is not allowed in `on_train_end` and would repeat old values."""
    if not report["steps"]:
        return
    values = {name: report[name] for name in FIGURES}
    if knows_all_ranks(report) and report["straggler_rank"] is None:
        values["straggler_rank"] = -1
    metrics = {
        f"{prefix}/{name}{'_estimate' * (name in report['estimates'])}": float(value)
        for name, value in values.items()
        if value is not None
    }
    tensors = {name: torch.tensor(v, dtype=torch.float64, device="cpu") for name, v in metrics.items()}
    trainer._logger_connector._callback_metrics.update(tensors)
    trainer._logger_connector._logged_metrics.update(tensors)
    for logger in trainer.loggers if trainer.is_global_zero else ():
        logger.log_metrics(metrics, trainer.fit_loop.epoch_loop._batches_that_stepped)


def write_json(trainer: Trainer, report: dict[str, Any], path: str | Path | None) -> None:
    if path is None:
        if not isinstance(folder := getattr(trainer.logger, "log_dir", None), str | Path):
            return
        path = os.path.join(folder, FILE_NAME)
    try:
        filesystem, name = fsspec.url_to_fs(os.fspath(path))
        filesystem.makedirs(filesystem._parent(name), exist_ok=True)
        filesystem.pipe_file(name, json.dumps(report, indent=2).encode())
    except OSError as error:  # what the run does next, such as saving its model, matters more
        warnings.warn(f"ScalingEfficiency could not write '{path}': {error}", stacklevel=1)


def read_json(path: str | os.PathLike[str]) -> Any:
    try:
        filesystem, name = fsspec.url_to_fs(os.fspath(path))
        return json.loads(filesystem.cat_file(name))
    except OSError as error:
        raise ValueError(f"Cannot read '{path}': {error.strerror or error}.") from None
    except ValueError as error:
        raise ValueError(f"'{path}' is not JSON: {error}.") from None


def check_report(report: Any, source: object) -> dict[str, Any]:
    """Return `report`, or raise if it cannot serve as a baseline."""
    if not isinstance(report, dict) or report.get("format") != REPORT_FORMAT:
        raise ValueError(f"'{source}' is not a report that ScalingEfficiency has written.")
    if report.get("steps") == 0:
        raise ValueError(f"'{source}' is of a run that ended during its warm-up. Repeat it with more steps.")
    for name in _BASELINE_KEYS:
        if not is_number(value := report.get(name)) or report[name] <= 0:
            raise ValueError(f"'{source}' has {name}={value!r}, which is not a positive number.")
    for name in ("estimates", "findings"):
        if not isinstance(value := report.get(name), list) or not all(isinstance(v, str) for v in value):
            raise ValueError(f"'{source}' has {name}={value!r}, which is not a list of strings.")
    return report


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
