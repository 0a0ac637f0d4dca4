"""Results as Markdown."""

from statistics import median

from benchmarks import gpus
from benchmarks.contenders import LIMIT, SYNC_LIMIT
from benchmarks.measure import Result
from benchmarks.settings import Settings
from benchmarks.targets import Verdict
from benchmarks.workload import count_parameters

_RESULT_COLUMNS = [
    "Contender",
    "What it is",
    "Start, s",
    "Step, ms",
    "Step ÷ {} (range)",
    "Mean ÷ {}",
    "Sent ÷ model size",
    "Peak bytes a parameter",
    "Final loss",
]
_TARGET_COLUMNS = ["Contender", "Measure", "Against", "At most", "Measured", "Target"]


def render(
    settings: Settings, machine: dict[str, str], results: dict[str, Result], verdicts: list[Verdict]
) -> str:
    base = next(name for name in (SYNC_LIMIT, LIMIT, "ddp_view", *results) if name in results)
    rows = [_result_row(name, result, results[base], settings) for name, result in results.items()]
    parts = [
        _workload(settings),
        machine_line(machine),
        table([column.format(base) for column in _RESULT_COLUMNS], rows),
        table(_TARGET_COLUMNS, [_target_row(verdict) for verdict in verdicts]),
    ]
    if not settings.is_reference:
        parts.append("The targets were set for the default workload, which this run changed.")
    return "\n\n".join(parts)


def machine_line(machine: dict[str, str]) -> str:
    return "Machine: " + ", ".join(f"{key} {value}" for key, value in machine.items()) + "."


def _workload(settings: Settings) -> str:
    link = "the slow link (1 Gbit/s a rank)" if settings.slow_link else "loopback"
    if settings.device == "cpu":
        ranks = f"ranks of one thread over {link}"
    elif gpus.are_shared(settings):
        ranks = "ranks that share a GPU and talk through sockets, which is far slower than a real link"
    else:
        ranks = "ranks with a GPU"
    compiled = f", {settings.compile} compiled by {settings.compile_backend}" if settings.compile else ""
    model, samples = {
        "gpt": (
            f"A GPT (width {settings.width}, {settings.blocks} blocks, {settings.heads} heads)",
            f"sequences of {settings.sequence_length}",
        ),
        "gpt2": (f"`{settings.pretrained}`, without dropout,", f"sequences of {settings.sequence_length}"),
        "convnet": ("ResNet-18", "images"),
        "tiny": (f"A model of {settings.tensors} tiny tensors", "samples"),
    }[settings.model]
    return (
        f"{model} with {count_parameters(settings) / 1e6:.3g}M parameters, {settings.precision}, "
        f"fused AdamW{compiled}. {settings.ranks} {ranks}, each with {settings.batch_size} {samples}. "
        f"Ours use transport `{settings.transport}` unless they name another. "
        f"Medians of {settings.rounds} rounds of {settings.burst} timed steps"
        + ("." if settings.in_turns else ", one contender after the other.")
    )


def _result_row(name: str, result: Result, base: Result, settings: Settings) -> list[str]:
    ratios = result.step_ratios(base)
    return [
        name,
        result.description,
        _number(result.start_seconds, 1),
        _number(1000 * median(result.step_seconds), 1),
        f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        _number(result.mean_step_ratio(base), 3),
        _number(result.model_sizes_sent if settings.device == "cpu" else None, 4),
        _number(result.peak_bytes_per_parameter, 1),
        _number(result.final_loss, 5),
    ]


def _target_row(verdict: Verdict) -> list[str]:
    target = verdict.target
    outcome = {True: "met", False: "**missed**", None: "not run"}[verdict.met]
    bound, measured = f"{target.at_most:.4g}", "-" if verdict.ratio is None else f"{verdict.ratio:.4g}"
    return [target.contender, target.measure, verdict.against, bound, measured, outcome]


def _number(value: float | None, decimals: int) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
