"""The rows as a table for people, and as CSV."""

import csv
import io
from collections.abc import Callable
from typing import Any

from lightning_dp.callbacks.efficiency import text
from lightning_dp.callbacks.efficiency.stopwatch import PHASES

Row = dict[str, Any]
ESTIMATE_NOTE = "~ marks an estimate."

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "strategy": ("Strategy", str),
    "ranks": ("Ranks", str),
    "global_batch": ("Global batch", "{:,}".format),
    "learning_rate": ("Learning rate", "{:.3g}".format),
    "samples_per_second": ("Samples/s", text.amount),
    "tokens_per_second": ("Tokens/s", text.amount),
    "speedup": ("Speed-up", "{:.2f}".format),
    "efficiency": ("Efficiency", "{:.0%}".format),
    "scaling": ("Scaling", str),
    "step_seconds": ("Step", text.milliseconds),
    "communication_seconds": ("Exposed comm.", text.milliseconds),
    "bytes_sent_per_step": ("Sent a step", text.size),
    "peak_memory_bytes": ("Peak memory", text.size),
}
_CSV_COLUMNS = (
    *("strategy", "ranks", "nodes", "status", "global_batch", "batch_per_rank", "learning_rate"),
    *("samples_per_second", "tokens_per_second", "speedup", "efficiency", "scaling", "baseline"),
    *("step_seconds", *(f"{phase}_seconds" for phase in PHASES), "bytes_sent_per_step", "peak_memory_bytes"),
    *("straggler_rank", "bottleneck", "estimates", "notes", "error"),
)


def cells(rows: list[Row]) -> tuple[list[str], list[list[str]]]:
    """The headings, and each row's cells. A failed row has three, the last for all remaining columns."""
    needed = list(_COLUMNS)[:5]
    names = [n for n in _COLUMNS if n in needed or any(r.get(n) is not None and not r["error"] for r in rows)]

    def cell(row: Row, name: str) -> str:
        if row.get(name) is None:
            return "-"
        return "~" * (name in row["estimates"]) + printable(_COLUMNS[name][1](row[name]))

    body = [
        [cell(row, name) for name in names]
        if row["status"] == "ok"
        else [cell(row, "strategy"), cell(row, "ranks"), printable(f"failed: {row['error']}")]
        for row in rows
    ]
    return [_COLUMNS[name][0] for name in names], body


def notes(rows: list[Row]) -> list[str]:
    measured = [row for row in rows if row["status"] == "ok"]
    lines = [f"{row['title']}: {note}" for row in rows for note in row["notes"]]
    if baselines := dict.fromkeys(row["baseline"] for row in measured):
        lines.insert(
            0, f"Efficiency is a rank's throughput over that of its baseline: {'; '.join(baselines)}."
        )
    if any(name in _COLUMNS for row in measured for name in row["estimates"]):
        lines.insert(0, ESTIMATE_NOTE)
    return list(map(printable, dict.fromkeys(lines)))


def as_text(rows: list[Row]) -> str:
    headings, body = cells(rows)
    sized = [headings, *(line if len(line) == len(headings) else line[:2] for line in body)]
    widths = [max(len(line[n]) for line in sized if n < len(line)) for n in range(len(headings))]
    lines = [
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for first, *rest in (headings, *body)
    ]
    return "\n".join([*lines, "", *notes(rows)]).rstrip() + "\n"


def as_csv(rows: list[Row]) -> str:
    file = io.StringIO()
    csv.writer(file).writerows(
        [_CSV_COLUMNS, *([_inert(r.get(name)) for name in _CSV_COLUMNS] for r in rows)]
    )
    return file.getvalue()


def printable(value: str) -> str:
    """Without line breaks, or codes that a terminal would obey."""
    return "".join(char if char.isprintable() else " " for char in value)


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if value is None or isinstance(value, int | float):
        return float(f"{value:.12g}") if isinstance(value, float) else value
    cell = printable(" ".join(map(str, value)) if isinstance(value, list) else str(value))
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
