"""The rows as one HTML page that needs no other file, no script and no network."""

from collections.abc import Callable, Iterable
from html import escape

from lightning_dp.callbacks.efficiency import text
from lightning_dp.cli.scale import plots, tables
from lightning_dp.cli.scale.tables import Row, printable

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


def as_html(rows: list[Row]) -> str:
    measured = [row for row in rows if row["status"] == "ok"]
    groups: dict[str, list[Row]] = {}
    for row in measured:
        groups.setdefault(f"{row['series'].capitalize()} scaling on {row['device'].upper()}", []).append(row)
    notes = "".join(f"<li>{escape(note)}</li>" for note in tables.notes(rows))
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
<p>{text.count(len(measured), "run")} measured, {len(rows) - len(measured)} failed.</p>
{_table(rows)}
{"".join(_section(title, group) for title, group in groups.items())}
{f"<h2>Notes</h2><ul>{notes}</ul>" if notes else ""}
</body>
</html>
"""


def _table(rows: list[Row]) -> str:
    headings, body = tables.cells(rows)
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

    def figure(caption: str, name: str, ideal: plots.Points, spell: Callable[[float], str]) -> str:
        series = {
            printable(label): [(r["ranks"], r[name]) for r in rows if r["strategy"] == label and r[name]]
            for label in names
        }
        if not any(series.values()):
            return ""
        caption += " (partly estimated)" * any(name in row["estimates"] for row in rows)
        return (
            f"<figure><figcaption>{caption}</figcaption>{plots.lines(series, ideal, spell, caption)}</figure>"
        )

    figures = [
        figure("Samples a second", "samples_per_second", [(n, n * fastest) for n in counts], text.amount),
        figure("Efficiency", "efficiency", [(n, 1.0) for n in counts], "{:.0%}".format),
    ]
    bars = [
        (
            printable(row["title"]),
            {label: row[f"{phase}_seconds"] for phase, label in text.PHASE_TITLES.items()},
            text.milliseconds(row["step_seconds"])
            + ", split estimated" * ("communication_seconds" in row["estimates"]),
        )
        for row in rows
    ]
    steps = plots.stacked_bars(bars, lambda seconds: f"{text.amount(seconds * 1000)} ms", "Where a step goes")
    return f"""
<h2>{escape(printable(title))}</h2>
<p class="legend">{_legend(names)}<span>The dotted line is perfect scaling.</span></p>
<div class="plots">{"".join(figures)}</div>
<figure><figcaption>Where a step goes, as the mean of the ranks</figcaption>
<p class="legend">{_legend(text.PHASE_TITLES.values())}</p><div class="scroll">{steps}</div></figure>"""


def _legend(names: Iterable[str]) -> str:
    return "".join(
        f'<span><i style="background:{plots.colour(number)}"></i>{escape(printable(name))}</span>'
        for number, name in enumerate(names)
    )
