"""Draw the step times and the memory in a file that `python -m benchmarks --json` has written."""

import argparse
import json
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.contenders import LIMIT
from benchmarks.measure import Result

_OURS, _PEERS = "tab:blue", "darkgray"


def draw(results: dict[str, Result], path: Path) -> None:
    limit = results[LIMIT]
    steps = {name: median(result.step_ratios(limit)) for name, result in results.items() if name != LIMIT}
    names = sorted(steps, key=steps.__getitem__, reverse=True)
    labels = [name if name.startswith("ldp_") else results[name].description for name in names]
    colours = [_OURS if name.startswith("ldp_") else _PEERS for name in names]
    memory = {name: result.peak_bytes_per_parameter or 0.0 for name, result in results.items()}
    figure = Figure(figsize=(10, 1 + 0.28 * len(names)), layout="constrained")
    panels = (("Step ÷ training alone", steps, "%.2f"), ("Peak bytes a parameter", memory, "%.1f"))
    for axes, (title, values, form) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        bars = axes.barh(names, [values[name] for name in names], color=colours)
        axes.bar_label(bars, fmt=form, padding=3)
        axes.set_yticks(names, [label.replace("`", "") for label in labels])
        axes.set_title(f"{title} (less is better)", fontsize=11)
        axes.margins(x=0.1, y=0.02)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    measured = json.loads(options.json.read_text())["results"]
    if LIMIT not in measured:
        parser.error(f"the run must include the contender '{LIMIT}'")
    draw({name: Result(**fields) for name, fields in measured.items()}, options.image)
