"""Run each strategy on each device count, and write the outputs anew after every run."""

import json
import os
import re
import signal
import sys
import time
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lightning_dp.callbacks.efficiency import text
from lightning_dp.cli.scale import inputs, options, page, results, runner, tables
from lightning_dp.cli.scale.causes import RunError
from lightning_dp.cli.scale.job import Job
from lightning_dp.cli.scale.results import Run

_OWN_STRATEGY = "as configured"
_SECONDS_BETWEEN_LINES = 15


def run(arguments: Namespace) -> None:
    try:
        code = _sweep(arguments)
    except (ValueError, OSError) as error:
        sys.exit(f"lightning-dp scale: {error}")
    if code:
        sys.exit(code)


def _sweep(arguments: Namespace) -> int:
    options.settle(arguments)
    scaling = _scaling(arguments)
    runs = [run for path in arguments.merge for run in results.read_runs(path, scaling)]
    only_merges = arguments.merge and not (arguments.command or arguments.config)
    jobs = [] if only_merges else _jobs(arguments, scaling)
    output = arguments.output or Path("scaling", time.strftime("%Y-%m-%d_%H-%M-%S"))
    (output / "logs" if jobs else output).mkdir(parents=True, exist_ok=True)
    is_first_node = not jobs or arguments.nodes == 1 or runner.node_rank() == "0"
    threads = max(1, runner.cores() // max((job.devices for _, job in jobs), default=1))
    for warning in dict.fromkeys(warning for _, job in jobs for warning in _warnings(job)):
        print(f"Warning: {warning}", file=sys.stderr)

    new: list[Run] = []
    is_interrupted = False
    with ExitStack() as undo:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:  # under nohup, a hang-up stays ignored
                undo.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        try:
            for index, (label, job) in enumerate(jobs):
                variables = runner.environment(job, index, threads)
                counter = f"[{index + 1}/{len(jobs)}]"
                new.append(_run_one(label, job, variables, output, arguments.timeout, counter))
                if is_first_node:
                    _write(runs + new, output)
        except KeyboardInterrupt:
            is_interrupted = True
            print(f"\nInterrupted after {len(new)} of {len(jobs)} runs.", file=sys.stderr)
    if is_first_node and runs + new:
        encoding = sys.stdout.encoding or "utf-8"
        table = _write(runs + new, output).encode(encoding, "replace").decode(encoding)
        print(f"\n{table}\nWrote table.txt, results.csv, results.json and report.html to {output}")
    return 130 if is_interrupted else int(bool(new) and all(run.error is not None for run in new))


def _scaling(arguments: Namespace) -> str:
    divides = arguments.global_batch is not None or arguments.batch_option is not None
    if divides and arguments.scaling == "weak":
        raise ValueError("--global-batch and --batch-option are for --scaling strong.")
    return arguments.scaling or ("strong" if divides else "weak")


def _jobs(arguments: Namespace, scaling: str) -> list[tuple[str, Job]]:
    script, own, implies_fit = inputs.read_command(arguments.command, arguments.config, arguments.module)
    if arguments.nodes > 1 and (runner.node_rank() is None or "MASTER_ADDR" not in os.environ):
        raise ValueError(
            "--num-nodes needs MASTER_ADDR, the first node's address, and each node's NODE_RANK."
        )
    if any(os.environ.get(name, "0") != "0" for name in ("LOCAL_RANK", "SLURM_LOCALID")):
        raise ValueError("Start the command once on each node. It starts the ranks by itself.")
    strategies = inputs.read_strategies(list(inputs.listed(arguments.strategies)))
    most = torch.cuda.device_count() or min(4, runner.cores())
    counts = sorted(set(arguments.devices or (2**power for power in range(most.bit_length()))))
    settings = ("nodes", "steps", "warmup_steps", "global_batch", "batch_option")
    common: dict[str, Any] = {name: getattr(arguments, name) for name in settings} | {"scaling": scaling}
    return [
        (label, Job(script, arguments.module, own, implies_fit, strategy, devices, **common))
        for label, strategy in strategies.items() or [(_OWN_STRATEGY, None)]
        for devices in counts
    ]


def _warnings(job: Job) -> list[str]:
    if job.devices <= runner.cores():
        return []
    return [
        f"{job.devices} ranks outnumber this machine's {text.count(runner.cores(), 'core')}, so their "
        "efficiency shows the contention for cores, and not how the strategy scales."
    ]


def _run_one(
    label: str, job: Job, variables: dict[str, str], output: Path, timeout: float, counter: str
) -> Run:
    run = Run(label, job.ranks, job.nodes, job.scaling, warnings=_warnings(job))
    node = f"-node{runner.node_rank()}" if job.nodes > 1 else ""
    log = output / "logs" / re.sub(r"[^\w.-]+", "_", f"{label}-{job.ranks}{node}.log")
    start = shown = time.monotonic()
    is_terminal = sys.stderr.isatty()

    def show(news: str, is_last: bool = False) -> None:
        line = tables.printable(f"{counter} {run.title}: {news}")
        end = "" if is_terminal and not is_last else "\n"
        print(f"\r\x1b[K{line}" if is_terminal else line, end=end, file=sys.stderr, flush=True)

    def on_step(step: int) -> None:
        nonlocal shown
        if is_terminal or time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            show(f"step {step} of {job.warmup_steps + job.steps}, {shown - start:.0f} s")

    show("starting")
    try:
        report = runner.run_job(job, variables, log, timeout, on_step)
    except RunError as error:
        show(f"failed: {error} (see {log})", is_last=True)
        return replace(run, error=str(error))
    rate = "" if report is None else f", {text.amount(report['samples_per_second'])} samples a second"
    show(f"done in {time.monotonic() - start:.0f} s{rate}", is_last=True)
    return replace(run, report=report)


def _write(runs: list[Run], output: Path) -> str:
    """Returns the table."""
    runs = results.merge(runs)
    rows = results.compare(runs)
    files = {
        results.FILE_NAME: json.dumps(results.to_json(runs), indent=1),
        "table.txt": tables.as_text(rows),
        results.CSV_NAME: tables.as_csv(rows),
        "report.html": page.as_html(rows),
    }
    for name, content in files.items():
        (output / name).write_bytes(content.encode())
    return files["table.txt"]
