"""From the ranks' tallies to the report, which is plain data."""

from statistics import fmean, median_high
from typing import Any

from lightning_dp.callbacks.efficiency.baseline import Baseline
from lightning_dp.callbacks.efficiency.diagnosis import diagnose
from lightning_dp.callbacks.efficiency.stopwatch import COMPUTE, DATA, OPTIMIZER, OTHER, PHASES
from lightning_dp.callbacks.efficiency.tally import Tally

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
    """Ranks without a tally are taken to be like the others. `ranks_per_batch` of them read the same data."""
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
    rows = report["per_rank"] = [_of_rank(tally, knows_bytes) for tally in measured]
    for name in ("samples_per_second", "tokens_per_second"):
        report[name] = sum(row[name] or 0 for row in rows) * ranks / len(tallies) / ranks_per_batch or None
    for name in ("step_seconds", *(f"{phase}_seconds" for phase in PHASES)):
        report[name] = fmean(row[name] for row in rows)
    if knows_bytes:
        report["bytes_sent_per_step"] = fmean(row["bytes_sent_per_step"] for row in rows)
    batch = fmean(tally.largest_step for tally in busy)
    report.update(diagnose(measured), batch_per_rank=round(batch), global_batch=round(batch * ranks_per_step))

    if baseline is None:
        baseline = _without_waits(busy, report["data_parallel_ranks"], ranks_per_batch, scaling)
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


def _of_rank(tally: Tally, knows_bytes: bool) -> dict[str, Any]:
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


def _without_waits(busy: list[Tally], readers: int, ranks_per_batch: int, scaling: str) -> Baseline:
    """One rank alone, from a typical rank's own work. With all ranks' batches it would still step once."""
    batches = readers if scaling == "strong" else 1

    def rate(tally: Tally) -> float:
        seconds = batches * tally.own_work((DATA, COMPUTE)) + tally.own_work((OPTIMIZER, OTHER))
        return batches * tally.samples / tally.busy_steps / seconds / ranks_per_batch

    typical = median_high(map(rate, busy))
    return Baseline(typical, is_estimate=readers * ranks_per_batch > 1)
