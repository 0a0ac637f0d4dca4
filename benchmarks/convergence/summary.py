"""The curves as a table and as a plot, averaged over the seeds."""

from pathlib import Path
from statistics import fmean

from matplotlib import colormaps
from matplotlib.figure import Figure

from benchmarks.convergence.recipe import BASELINE, Recipe
from benchmarks.convergence.training import Curve
from benchmarks.report import table

_COLUMNS = ["Method", "Final loss (range)", "Against DDP", "Seconds", "MB sent a rank"]


def tabulate(curves: dict[str, list[Curve]]) -> str:
    finals = {method: [run.losses[-1] for run in runs] for method, runs in curves.items()}
    rows = [
        [
            method,
            f"{fmean(finals[method]):.3f} ({min(finals[method]):.3f} to {max(finals[method]):.3f})",
            f"{fmean(finals[method]) / fmean(finals[BASELINE]) - 1:+.1%}" if BASELINE in finals else "-",
            f"{fmean(run.seconds[-1] for run in runs):.1f}",
            f"{fmean(run.bytes_sent[-1] for run in runs) / 1e6:.0f}",
        ]
        for method, runs in curves.items()
    ]
    return table(_COLUMNS, rows)


def plot(curves: dict[str, list[Curve]], recipe: Recipe, path: Path) -> None:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    by_steps, by_bytes = figure.subplots(1, 2, sharey=True)
    for number, (method, runs) in enumerate(curves.items()):
        losses, sent = (
            [fmean(values) for values in zip(*(getattr(run, name) for run in runs), strict=True)]
            for name in ("losses", "bytes_sent")
        )
        steps = [(done + 1) * (recipe.steps // recipe.validations) for done in range(len(losses))]
        colour = "black" if method == BASELINE else colormaps["tab10"]((number - 1) % 10)
        dashes = "--" if method.startswith(("diloco", "streaming")) else "-"
        by_steps.plot(steps, losses, dashes, color=colour, marker=".", label=method)
        by_bytes.plot([count / 1e6 for count in sent], losses, dashes, color=colour, marker=".")
    by_steps.set(xlabel="Steps", ylabel="Validation loss, nats a byte")
    by_bytes.set(xlabel="MB sent a rank", xscale="log")
    for axes in (by_steps, by_bytes):
        axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=100)
