"""The results of a sweep: read, merge and compare its runs, and render them as text, CSV and HTML."""

import csv
import io
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from html import escape
from pathlib import Path
from typing import Any

from lightning_dp.callbacks import efficiency_report
from lightning_dp.callbacks.efficiency_report import format_amount, format_milliseconds, format_size
from lightning_dp.callbacks.step_timing import PHASES

FORMAT = "lightning-dp scale"
FILE_NAME, CSV_NAME = "results.json", "results.csv"
Row = dict[str, Any]
ESTIMATE_NOTE = "~ marks an estimate."
Points = Sequence[tuple[int, float]]
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "strategy": ("Strategy", str),
    "ranks": ("Ranks", str),
    "global_batch": ("Global batch", "{:,}".format),
    "learning_rate": ("Learning rate", "{:.3g}".format),
    "samples_per_second": ("Samples/s", format_amount),
    "tokens_per_second": ("Tokens/s", format_amount),
    "speedup": ("Speed-up", "{:.2f}".format),
    "efficiency": ("Efficiency", "{:.0%}".format),
    "scaling": ("Scaling", str),
    "step_seconds": ("Step", format_milliseconds),
    "communication_seconds": ("Exposed comm.", format_milliseconds),
    "bytes_sent_per_step": ("Sent a step", format_size),
    "peak_memory_bytes": ("Peak memory", format_size),
}
_CSV_COLUMNS = (
    *("strategy", "ranks", "nodes", "status", "global_batch", "batch_per_rank", "learning_rate"),
    *("samples_per_second", "tokens_per_second", "speedup", "efficiency", "scaling", "baseline"),
    *("step_seconds", *(f"{phase}_seconds" for phase in PHASES), "bytes_sent_per_step", "peak_memory_bytes"),
    *("straggler_rank", "bottleneck", "estimates", "notes", "error"),
)
_STYLE = """
:root { color-scheme: light dark; --rule: #8884; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1180px; margin: 2rem auto; padding: 0 1rem; }
h1 { margin-bottom: 0; } h2 { font-size: 1.15rem; margin-top: 2rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: .35rem .5rem; text-align: right; border-bottom: 1px solid var(--rule); }
th { vertical-align: bottom; } td { vertical-align: top; white-space: nowrap; }
th:first-child, td:first-child, td.failed { text-align: left; }
td.failed { color: #d43c2c; white-space: normal; overflow-wrap: anywhere; }
li { overflow-wrap: anywhere; }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); gap: 1.5rem; }
figure { margin: 0 0 1.2rem; } figcaption { font-weight: 600; margin-bottom: .4rem; }
svg { width: 100%; font-size: 12px; } svg text { fill: currentColor; } svg line { stroke: var(--rule); }
.scroll svg { min-width: 760px; }
.legend span { margin-right: 1.1rem; display: inline-block; }
.legend i { display: inline-block; width: .8em; height: .8em; border-radius: 2px; margin-right: .35em; }
"""
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#555555")
_WIDTH, _HEIGHT = 520, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 24, 12, 44
_WIDE, _BAR, _LONGEST_LABEL = 1080, 26, 44


@dataclass(frozen=True)
class SweepRun:
    """The result of one run: a report of `ScalingEfficiency`, or an error."""

    strategy: str
    ranks: int
    nodes: int
    scaling: str
    """The kind of scaling that was asked for, which the measured batch may contradict."""
    error: str | None = None
    report: dict[str, Any] | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def configuration(self) -> tuple[str, str, int, int]:
        return self.scaling, self.strategy, self.ranks, self.nodes

    @property
    def title(self) -> str:
        return f"{self.strategy} on {efficiency_report.format_count(self.ranks, 'rank')}"


def to_json(runs: list[SweepRun]) -> dict[str, Any]:
    return {"format": FORMAT, "runs": [asdict(run) for run in runs]}


def read_runs(path: Path, scaling: str) -> list[SweepRun]:
    """Read an output folder, either of its results files, or a report of `ScalingEfficiency`."""
    path = path.parent if path.name == CSV_NAME else path
    path = path / FILE_NAME if path.is_dir() else path
    content = efficiency_report.read_json(path)
    kind = content.get("format") if isinstance(content, dict) else None
    try:
        if kind == efficiency_report.REPORT_FORMAT:
            runs = [
                SweepRun(content["strategy"], content["ranks"], content["nodes"], scaling, report=content)
            ]
        elif kind == FORMAT:
            runs = [SweepRun(**run) for run in content["runs"]]
        else:
            raise ValueError(f"'{path}' holds results of neither this command nor ScalingEfficiency.")
        for run in runs:
            _check(run, path)
    except (KeyError, TypeError) as error:
        raise ValueError(f"'{path}' is damaged or incomplete: {error}.") from None
    return runs


def _check(run: SweepRun, path: Path) -> None:
    def require(name: str, value: Any, holds: bool) -> None:
        if not holds:
            raise TypeError(f"it has {name}={value!r}")

    for name in ("ranks", "nodes"):
        require(name, value := getattr(run, name), type(value) is int and value > 0)
    require("strategy", run.strategy, isinstance(run.strategy, str))
    require("scaling", run.scaling, run.scaling in ("weak", "strong"))
    are_strings = type(run.warnings) is list and all(type(w) is str for w in run.warnings)
    require("warnings", run.warnings, are_strings)
    require("error", run.error, isinstance(run.error, str) if run.report is None else run.error is None)
    if run.report is not None:
        report = efficiency_report.check_report(run.report, path)
        for name in (*efficiency_report.FIGURES, "global_batch", "learning_rate", "threads"):
            is_optional = not name.endswith("_seconds") or name == "straggler_seconds"
            value = report[name]
            is_figure = efficiency_report.is_number(value) and value >= 0
            require(name, value, is_figure or (value is None and is_optional))
        require("device", report["device"], isinstance(report["device"], str))


def merge_runs(runs: list[SweepRun]) -> list[SweepRun]:
    """Sort the runs for the table, and drop failed runs that have been repeated with success."""
    measured = {run.configuration for run in runs if run.report is not None}
    kept = {repr(run): run for run in runs if run.report is not None or run.configuration not in measured}
    order = {key: number for number, key in enumerate(dict.fromkeys(run.configuration[:2] for run in runs))}
    return sorted(kept.values(), key=lambda run: (order[run.configuration[:2]], run.ranks, run.nodes))


def compare_runs(runs: list[SweepRun]) -> list[dict[str, Any]]:
    """A flat row for each run, with its efficiency against the smallest run that is comparable."""
    return [_row(run, runs) for run in runs]


def _row(run: SweepRun, runs: list[SweepRun]) -> dict[str, Any]:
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
    reference = efficiency_report.Baseline.of(base.report)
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


def _baseline_of(run: SweepRun, runs: list[SweepRun]) -> SweepRun:
    """Among the comparable runs with the fewest ranks, pick the same strategy's, or else the fastest."""
    assert run.report is not None
    device = run.report["device"]
    comparable = [
        (r, r.report) for r in runs if r.report and (r.scaling, r.report["device"]) == (run.scaling, device)
    ]
    best, _ = min(
        comparable, key=lambda p: (p[0].ranks, p[0].strategy != run.strategy, -p[1]["samples_per_second"])
    )
    return best


def row_cells(rows: list[Row]) -> tuple[list[str], list[list[str]]]:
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


def table_notes(rows: list[Row]) -> list[str]:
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
    headings, body = row_cells(rows)
    sized = [headings, *(line if len(line) == len(headings) else line[:2] for line in body)]
    widths = [max(len(line[n]) for line in sized if n < len(line)) for n in range(len(headings))]
    lines = [
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for first, *rest in (headings, *body)
    ]
    return "\n".join([*lines, "", *table_notes(rows)]).rstrip() + "\n"


def as_csv(rows: list[Row]) -> str:
    file = io.StringIO()
    body = [[_csv_cell(row.get(name)) for name in _CSV_COLUMNS] for row in rows]
    csv.writer(file).writerows([_CSV_COLUMNS, *body])
    return file.getvalue()


def printable(value: str) -> str:
    """Replace line breaks and terminal control codes with spaces."""
    return "".join(char if char.isprintable() else " " for char in value)


def _csv_cell(value: Any) -> Any:
    """Format a CSV cell. Text that starts like a formula is quoted, or a spreadsheet would run it."""
    if value is None or isinstance(value, int | float):
        return float(f"{value:.12g}") if isinstance(value, float) else value
    cell = printable(" ".join(map(str, value)) if isinstance(value, list) else str(value))
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def as_html(rows: list[Row]) -> str:
    """Render one page that needs no other file, no script and no network."""
    measured = [row for row in rows if row["status"] == "ok"]
    groups: dict[str, list[Row]] = {}
    for row in measured:
        groups.setdefault(f"{row['series'].capitalize()} scaling on {row['device'].upper()}", []).append(row)
    notes = "".join(f"<li>{escape(note)}</li>" for note in table_notes(rows))
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Scaling report</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>Scaling report</h1>
<p>{efficiency_report.format_count(len(measured), "run")} measured, {len(rows) - len(measured)} failed.</p>
{_table(rows)}
{"".join(_section(title, group) for title, group in groups.items())}
{f"<h2>Notes</h2><ul>{notes}</ul>" if notes else ""}
</body>
</html>
"""


def _table(rows: list[Row]) -> str:
    headings, body = row_cells(rows)
    lines = ["".join(f"<th>{heading}</th>" for heading in headings)]
    for *cells, last in body:
        span = len(headings) - len(cells)
        failed = f' class="failed" colspan="{span}"' if span > 1 else ""
        lines.append(
            "".join(f"<td>{escape(cell)}</td>" for cell in cells) + f"<td{failed}>{escape(last)}</td>"
        )
    return '<div class="scroll"><table>' + "\n".join(f"<tr>{line}</tr>" for line in lines) + "</table></div>"


def _section(title: str, rows: list[Row]) -> str:
    names, counts = dict.fromkeys(row["strategy"] for row in rows), sorted({row["ranks"] for row in rows})
    fastest = max(row["baseline_samples_per_second"] / row["baseline_ranks"] for row in rows)

    def figure(caption: str, name: str, ideal: Points, fmt: Callable[[float], str]) -> str:
        series = {
            printable(label): [(r["ranks"], r[name]) for r in rows if r["strategy"] == label and r[name]]
            for label in names
        }
        if not any(series.values()):
            return ""
        caption += " (partly estimated)" * any(name in row["estimates"] for row in rows)
        return f"<figure><figcaption>{caption}</figcaption>{line_chart(series, ideal, fmt, caption)}</figure>"

    figures = [
        figure("Samples a second", "samples_per_second", [(n, n * fastest) for n in counts], format_amount),
        figure("Efficiency", "efficiency", [(n, 1.0) for n in counts], "{:.0%}".format),
    ]
    bars = [
        (
            printable(row["title"]),
            {label: row[f"{phase}_seconds"] for phase, label in efficiency_report.PHASE_TITLES.items()},
            format_milliseconds(row["step_seconds"])
            + ", split estimated" * ("communication_seconds" in row["estimates"]),
        )
        for row in rows
    ]
    steps = stacked_bars(bars, lambda seconds: f"{format_amount(seconds * 1000)} ms", "Where a step goes")
    phases = _legend(efficiency_report.PHASE_TITLES.values())
    return f"""
<h2>{escape(printable(title))}</h2>
<p class="legend">{_legend(names)}<span>The dotted line is perfect scaling.</span></p>
<div class="plots">{"".join(figures)}</div>
<figure><figcaption>Where a step goes, as the mean of the ranks</figcaption>
<p class="legend">{phases}</p><div class="scroll">{steps}</div></figure>"""


def _legend(names: Iterable[str]) -> str:
    return "".join(
        f'<span><i style="background:{colour(number)}"></i>{escape(printable(name))}</span>'
        for number, name in enumerate(names)
    )


def line_chart(series: Mapping[str, Points], ideal: Points, fmt: Callable[[float], str], title: str) -> str:
    """Draw an SVG chart with ranks on a logarithmic axis. Values that span a wide range get one too."""
    points = [point for line in (*series.values(), ideal) for point in line]
    counts, values = sorted({ranks for ranks, _ in points}), [value for _, value in points]
    is_wide = min(values) > 0 and max(values) > 20 * min(values)
    ticks = _decades(min(values), max(values)) if is_wide else _ticks(max(values))
    scale: Callable[[float], float] = math.log if is_wide else float

    def x(ranks: int) -> float:
        share = math.log(ranks / counts[0]) / math.log(counts[-1] / counts[0]) if len(counts) > 1 else 0.5
        return _LEFT + 12 + share * (_WIDTH - _LEFT - _RIGHT - 12)

    def y(value: float) -> float:
        share = (scale(value) - scale(ticks[0])) / (scale(ticks[-1]) - scale(ticks[0]))
        return _HEIGHT - _BOTTOM - share * (_HEIGHT - _BOTTOM - _TOP)

    def polyline(line: Points, style: str) -> str:
        corners = " ".join(f"{x(r):.1f},{y(v):.1f}" for r, v in line)
        return f'<polyline points="{corners}" fill="none" {style}/>'

    parts = [_text((_LEFT + _WIDTH - _RIGHT) / 2, _HEIGHT - 6, "Ranks", "middle")]
    for tick in ticks:
        parts.append(_rule(_LEFT, y(tick), _WIDTH - _RIGHT, y(tick)))
        parts.append(_text(_LEFT - 8, y(tick) + 4, fmt(tick), "end"))
    last_label = -math.inf
    for ranks in counts:
        if x(ranks) - last_label > 30:
            parts.append(_text(last_label := x(ranks), _HEIGHT - _BOTTOM + 18, f"{ranks:,}", "middle"))
    parts.append(polyline(ideal, 'stroke="#888" stroke-dasharray="2 4" stroke-width="1.5"'))
    for number, (name, line) in enumerate(series.items()):
        dashes = ' stroke-dasharray="8 4"' * (number >= len(COLOURS))
        parts.append(polyline(line, f'stroke="{colour(number)}" stroke-width="2"{dashes}'))
        parts += [
            f'<circle cx="{x(ranks):.1f}" cy="{y(value):.1f}" r="4" fill="{colour(number)}">'
            f"<title>{escape(f'{name}, {ranks}: {fmt(value)}')}</title></circle>"
            for ranks, value in line
        ]
    return _svg(_WIDTH, _HEIGHT, title, parts)


def stacked_bars(
    bars: Sequence[tuple[str, Mapping[str, float], str]], fmt: Callable[[float], str], title: str
) -> str:
    """Each bar has a label, its parts by name, and a remark for its end."""
    left = 16 + 7 * min(_LONGEST_LABEL, max(len(label) for label, _, _ in bars))
    ticks, bottom = _ticks(max(sum(parts.values()) for _, parts, _ in bars)), _BAR * len(bars) + 4
    unit = (_WIDE - left - 170) / ticks[-1]
    shapes = []
    for tick in ticks:
        shapes.append(_rule(left + tick * unit, 0, left + tick * unit, bottom))
        shapes.append(_text(left + tick * unit, bottom + 16, fmt(tick), "middle"))
    for row, (label, parts, remark) in enumerate(bars):
        start, top = float(left), _BAR * row + 4
        short = label if len(label) <= _LONGEST_LABEL else "…" + label[1 - _LONGEST_LABEL :]
        shapes.append(_text(left - 8, top + 14, short, "end"))
        for number, (name, value) in enumerate(parts.items()):
            shapes.append(
                f'<rect x="{start:.1f}" y="{top}" width="{value * unit:.1f}" height="{_BAR - 7}" '
                f'fill="{colour(number)}"><title>{escape(f"{name}: {fmt(value)}")}</title></rect>'
            )
            start += value * unit
        shapes.append(_text(start + 6, top + 14, remark, "start"))
    return _svg(_WIDE, bottom + 24, title, shapes)


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def _ticks(highest: float) -> list[float]:
    """Round values from zero to at least `highest`."""
    highest = highest or 1
    power = 10 ** math.floor(math.log10(highest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if 6 * power * factor >= highest)
    return [step * number for number in range(math.ceil(highest / step - 1e-9) + 1)]


def _decades(lowest: float, highest: float) -> list[float]:
    return [10.0**n for n in range(math.floor(math.log10(lowest)), math.ceil(math.log10(highest)) + 1)]


def _rule(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def _text(x: float, y: float, content: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(content)}</text>'


def _svg(width: int, height: int, title: str, parts: list[str]) -> str:
    return (
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    )
