"""Draw the step times and the memory in a file that `python -m benchmarks --json` has written."""

import argparse
import json
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.contenders import LIMIT, SYNC_LIMIT
from benchmarks.measure import Result
from benchmarks.settings import SOCKETS, Settings

_SHARED_MEMORY, _OUR_SOCKETS, _PEERS = "Ours, shared memory", "Ours, sockets", "Others, sockets"
_COLOURS = {_SHARED_MEMORY: "tab:blue", _OUR_SOCKETS: "lightskyblue", _PEERS: "darkgray"}


def _kind(name: str, settings: Settings) -> str:
    if not name.startswith("ldp_"):
        return _PEERS
    return _SHARED_MEMORY if settings.link == "one host" and not name.endswith(SOCKETS) else _OUR_SOCKETS


def draw(results: dict[str, Result], settings: Settings, path: Path) -> None:
    steps = {name: median(result.step_ratios(results[SYNC_LIMIT])) for name, result in results.items()}
    memory = {name: result.peak_bytes_per_parameter or 0.0 for name, result in results.items()}

    def place(name: str) -> tuple[float, str]:
        """By step time, but a strategy over sockets comes right after itself over shared memory."""
        return steps.get(name.removesuffix(SOCKETS), steps[name]), name

    names = sorted(results.keys() - {LIMIT, SYNC_LIMIT}, key=place, reverse=True)
    kinds = [_kind(name, settings) for name in names]
    labels = [
        results[name].description.replace("`", "") if kind == _PEERS else name.removesuffix(SOCKETS)
        for name, kind in zip(names, kinds, strict=True)
    ]
    figure = Figure(figsize=(10, 1.3 + 0.28 * len(names)), layout="constrained")
    panels = (("Step ÷ the synchronous limit", steps, "%.2f"), ("Peak bytes a parameter", memory, "%.1f"))
    for axes, (title, values, form) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        bars = axes.barh(names, [values[name] for name in names], color=[_COLOURS[kind] for kind in kinds])
        axes.bar_label(bars, fmt=form, padding=3)
        axes.set_yticks(names, labels)
        axes.set_title(f"{title} (less is better)", fontsize=11)
        axes.margins(x=0.1, y=0.02)
        axes.spines[["top", "right"]].set_visible(False)
    legend = [Patch(color=colour, label=kind) for kind, colour in _COLOURS.items() if kind in kinds]
    figure.legend(handles=legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    record = json.loads(options.json.read_text())
    if SYNC_LIMIT not in record["results"]:
        parser.error(f"the run must include the contender '{SYNC_LIMIT}'")
    measured = {name: Result(**fields) for name, fields in record["results"].items()}
    draw(measured, Settings(**record["settings"]), options.image)
