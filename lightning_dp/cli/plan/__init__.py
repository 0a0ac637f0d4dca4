"""Compare the strategies' memory, traffic and efficiency for a model, and recommend one."""

import json
import sys
import textwrap
from argparse import Namespace
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import Any

from lightning_dp._values import show_bytes
from lightning_dp.cli.plan import quantities
from lightning_dp.cli.plan.arguments import add_arguments
from lightning_dp.cli.plan.quantities import show_count, show_seconds, show_speed

__all__ = ["add_arguments", "run"]
_WIDTH = 110
_HEADER = [
    ["", "Model", "Working", "Activations", "Device", "Host", "", "Sent", "Step", "Efficiency"],
    ["Strategy", "state", "buffers", "(estimate)", "total", "memory", "Fits", "a step", "(proj.)", "(proj.)"],
]


def run(arguments: Namespace) -> None:
    from lightning_dp.cli.plan.planner import make_plan  # imports FSDP2's runtime, which only a plan needs

    try:
        with redirect_stdout(sys.stderr):  # what the user's code prints must not land in JSON or YAML
            plan = make_plan(arguments)
    except quantities.PlanError as error:
        sys.exit(f"lightning-dp plan: {error}")
    if arguments.json:
        print(json.dumps(plan, indent=2))
    elif not arguments.yaml:
        print(render(plan))
    elif plan["yaml"] is None:
        sys.exit(f"lightning-dp plan: {plan['reason']} Without --yaml it says what would fit.")
    else:
        print(plan["yaml"], end="")
        for note in (plan["reason"], *plan["notes"]) if not arguments.strategy else plan["notes"]:
            print(note, file=sys.stderr)


def render(plan: dict[str, Any]) -> str:
    parts = ["\n".join(_describe_inputs(plan)), "\n".join(_table(plan["strategies"]))]
    if (name := plan["recommended"]) is None:
        ways = [_wrap(way, "  - ") for way in plan["ways_out"]]
        parts.append("\n".join([_wrap(plan["reason"]), "What would fit:", *ways]))
    else:
        state = plan["strategies"][name]["model_state"]
        terms = ", ".join(f"{part} {show_bytes(n)}" for part, n in state.items() if n and part != "total")
        lines = [f"Recommended: {name}", _wrap(plan["reason"]), f"Its model state: {terms}."]
        if plan["job"]["input_shape"] is None and plan["job"]["sequence_length"] > 1:
            lines.append(f"It trains {plan['strategies'][name]['tokens_per_second']:,.0f} tokens/s a device.")
        parts.append("\n".join(lines))
    parts.append("\n".join(_wrap(note, "Note: ") for note in plan["notes"]))
    parts.append((plan["yaml"] or "").rstrip())
    return "\n\n".join(filter(None, parts))


def _wrap(text: str, label: str = "") -> str:
    indent = " " * len(label)
    return textwrap.fill(text, _WIDTH, initial_indent=label, subsequent_indent=indent, break_on_hyphens=False)


def _describe_inputs(plan: dict[str, Any]) -> Iterator[str]:
    model, cluster, job = plan["model"], plan["cluster"], plan["job"]
    trainable = model["trainable"]
    frozen = "" if trainable == model["parameters"] else f", {show_count(trainable)} trainable"
    yield _wrap(f"{show_count(model['parameters'])} parameters{frozen}: {model['description']}", "Model     ")
    nodes = cluster["ranks"] // cluster["ranks_per_node"]
    yield _wrap(
        f"{cluster['ranks']} x {show_bytes(cluster['device_memory'])} {cluster['accelerator'].upper()} "
        f"({quantities.USABLE_MEMORY:.0%} usable) on {nodes} node{'s' * (nodes > 1)} with "
        f"{show_bytes(cluster['host_memory'])} of host memory{' each' * (nodes > 1)}",
        "Devices   ",
    )
    links = [f"{show_speed(cluster['link_speed'])} out of each rank"]
    if cluster["node_link_speed"] is not None:
        links = [f"{show_speed(cluster['link_speed'])} out of each node"] * (nodes > 1)
        links.append(f"{show_bytes(cluster['node_link_speed'])}/s inside a node")
    yield _wrap(", ".join(links), "Links     ")
    sample = "x".join(map(str, job["input_shape"] or ())) or f"{job['sequence_length']} tokens"
    step = f"a step has {job['global_batch_size']:,} samples, in batches of {job['batch_size']} x {sample}"
    yield _wrap(f"{job['precision']}, {job['optimizer']}; {step}", "Training  ")
    origin = "as given" if job["step_time"] else f"estimated at {job['tflops']:g} TFLOPS; see --step-time"
    seconds = show_seconds(plan["compute_seconds"])
    yield _wrap(f"{seconds} a step without communication ({origin})", "Compute   ")


def _table(strategies: dict[str, dict[str, Any]]) -> Iterator[str]:
    rows = {name: _cells(name, row) for name, row in strategies.items()}
    widths = [max(map(len, column)) for column in zip(*_HEADER, *rows.values(), strict=True)]

    def line(cells: list[str]) -> str:
        return "  ".join([cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])])

    yield "For each rank:"
    yield from map(line, _HEADER)
    yield from (line(cells) for name, cells in rows.items() if strategies[name]["exact"])
    if others := [line(cells) for name, cells in rows.items() if not strategies[name]["exact"]]:
        yield "Other algorithms, for slow links. They do not train to one process's weights:"
        yield from others
    if any(row["activation_checkpointing"] for row in strategies.values()):
        yield "* With activation checkpointing. The second forward counts against efficiency."
    for name, row in strategies.items():
        layout = row["layout"]
        if layout["tensor"] * layout["pipeline"] > 1 or name.endswith("+mesh"):
            yield f"{name}: {describe_layout(layout)}"


def describe_layout(layout: dict[str, Any]) -> str:
    sizes = [
        f"{name} {layout[name]}" for name in ("pipeline", "replicas", "shards", "tensor") if layout[name] > 1
    ]
    schedule = f", {layout['schedule']}" if layout["schedule"] else ""
    return f"{' x '.join(sizes)}{schedule}, accumulating {layout['accumulate_grad_batches']}"


def _cells(name: str, row: dict[str, Any]) -> list[str]:
    return [
        name,
        show_bytes(row["model_state"]["total"]),
        show_bytes(row["working_buffers"]),
        "*" * row["activation_checkpointing"] + show_bytes(row["activations"]),
        show_bytes(row["device_memory"]),
        show_bytes(row["host_memory"]),
        "yes" if row["fits"] else "no",
        show_bytes(row["bytes_sent"]),
        show_seconds(row["step_seconds"]),
        f"{row['efficiency']:.0%}" if row["efficiency"] >= 0.01 else "<1%",
    ]
