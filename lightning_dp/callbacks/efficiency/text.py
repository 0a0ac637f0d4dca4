"""The report as a table for the terminal."""

from collections.abc import Callable
from typing import Any

from lightning_dp.callbacks.efficiency.stopwatch import PHASES

PHASE_TITLES = dict(
    zip(PHASES, ("data", "compute", "exposed communication", "optimizer", "other"), strict=True)
)


def amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.1f} ms"


def size(nbytes: float) -> str:
    power = next((power for power in (3, 2, 1) if nbytes >= 1024**power), 0)
    return f"{amount(nbytes / 1024**power)} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def table(report: dict[str, Any]) -> str:
    title = f"Scaling efficiency of {report['strategy']} on {count(report['ranks'], 'rank')}"
    if not report["steps"]:
        return "\n".join([f"{title}: not measured", *report["findings"]])
    rows: list[tuple[str, str, str]] = []

    def add(label: str, name: str, spell: Callable[[Any], str], remark: str = "") -> None:
        if report[name] is not None:
            remarks = [remark] * bool(remark) + ["estimate"] * (name in report["estimates"])
            rows.append((label, spell(report[name]), ", ".join(remarks)))

    add("Global batch", "global_batch", "{:,}".format)
    add("Samples a second", "samples_per_second", amount)
    add("Tokens a second", "tokens_per_second", amount)
    baseline = f"{amount(report['baseline_samples_per_second'])} samples a second"
    against = f"against {baseline} on {count(report['baseline_ranks'], 'rank')}"
    add(f"Efficiency ({report['scaling']})", "efficiency", "{:.1%}".format, against)
    add("Step", "step_seconds", milliseconds)
    for phase, label in PHASE_TITLES.items():
        share = report[f"{phase}_seconds"] / report["step_seconds"]
        add(f"  {label}", f"{phase}_seconds", milliseconds, f"{share:.0%}")
    add("Sent a step, by a rank", "bytes_sent_per_step", size)
    add("Peak memory of a rank", "peak_memory_bytes", size)
    add("Bottleneck", "bottleneck", str)
    if len(report["per_rank"]) > 1:
        straggler = report["straggler_rank"]
        rows.append(("Straggler", "none" if straggler is None else f"rank {straggler}", ""))
    labels, values = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = [f"  {label:<{labels}}  {value:>{values}}  {remark}".rstrip() for label, value, remark in rows]
    heading = f"{title}, over {count(report['steps'], 'step')} after {report['warmup_steps']} of warm-up"
    return "\n".join([heading, *lines, *report["findings"]])
