"""Run a LightningCLI script or config over device counts and strategies, and report how it scales."""

import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lightning_dp.callbacks.efficiency_report import format_amount, format_count
from lightning_dp.cli.scale.job import (
    RunError,
    SweepJob,
    guess_cause,
    read_command,
    read_strategies,
    split_commas,
    strategy_names,
)
from lightning_dp.cli.scale.report import (
    CSV_NAME,
    FILE_NAME,
    SweepRun,
    as_csv,
    as_html,
    as_text,
    compare_runs,
    merge_runs,
    printable,
    read_runs,
    to_json,
)

__all__ = ["add_arguments", "run"]


_EXAMPLE = (
    "Example: lightning-dp scale --devices 1,2,4 --strategies ldp_ddp,ldp_zero2 train.py fit -c base.yaml"
)
_OWN_STRATEGY = "as configured"
_SECONDS_BETWEEN_LINES = 15
# If Lightning saw these, it would assume that another launcher starts the ranks.
_LAUNCHER_VARIABLES = (
    "LOCAL_RANK",
    "RANK",
    "WORLD_SIZE",
    "TORCHELASTIC_RUN_ID",
    "SLURM_NTASKS",
    "SLURM_PROCID",
)
_NODE_VARIABLES = ("NODE_RANK", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT")
_DEFAULT_PORT = 29500


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = _EXAMPLE
    parser.usage = "%(prog)s [options] [SCRIPT or CONFIG [its arguments ...]]"
    add = parser.add_argument
    add(
        "command",
        nargs=REMAINDER,
        metavar="SCRIPT",
        help="a LightningCLI script, or a config with class paths; all that follows is passed to it",
    )
    add("-m", "--module", action="store_true", help="SCRIPT is a module's name, as for python -m")
    add("-c", "--config", action="append", default=[], metavar="FILE", help="a config file for the script")
    _add_sweep_options(parser)


def settle_options(arguments: Namespace) -> None:
    """Recover our options from what argparse left for the script: lists with spaces, and later options."""
    while arguments.command and (option := _option_of(arguments.command[0])) and vars(arguments)[option[2:]]:
        _parser(add_arguments).parse_args([option, *arguments.command], arguments)
    words = arguments.command
    end = words.index("--", 1) if "--" in words[1:] else len(words)
    follows = {word.partition("=")[0] for word in words[:end]} & {"--devices", "--strategies"}
    if any(not vars(arguments)[option[2:]] for option in follows):
        spelt_out: list[str] = []
        for word in words[:end]:
            option = _option_of(word)
            spelt_out += [option, word] if option and spelt_out[-2:-1] == [option] else [word]
        _, rest = _parser(_add_sweep_options).parse_known_args(spelt_out, arguments)
        arguments.command = [*rest, *words[end + 1 :]]


def _option_of(word: str) -> str | None:
    return "--devices" if word.isdecimal() else "--strategies" if word in strategy_names() else None


def _parser(add: Callable[[ArgumentParser], None]) -> ArgumentParser:
    parser = ArgumentParser("lightning-dp scale", allow_abbrev=False)
    add(parser)
    return parser


def _add_sweep_options(parser: ArgumentParser) -> None:
    """Add the options that may also follow the script."""
    add = parser.add_argument
    add(
        "--devices",
        type=_counts,
        action="extend",
        metavar="N,N",
        help="device counts per node to try (default: powers of two up to the GPUs, or up to 4 CPU cores)",
    )
    add(
        "--strategies",
        "--strategy",
        action="append",
        metavar="NAME,FILE",
        help="the strategies to try, as names or as YAML files with a strategy (default: the script's own)",
    )
    add(
        "--num-nodes",
        dest="nodes",
        type=_positive,
        default=1,
        metavar="N",
        help="the number of nodes; start the same command on each (default: 1)",
    )
    add(
        "--scaling",
        choices=("weak", "strong"),
        help="weak scaling gives each rank the script's batch (default), strong divides it among the ranks",
    )
    add(
        "--global-batch",
        type=_positive,
        metavar="N",
        help="the batch size that strong scaling divides among the ranks (default: the script's)",
    )
    add(
        "--batch-option",
        metavar="NAME",
        help="the script's option for its batch size, for strong scaling (default: data.batch_size)",
    )
    add("--steps", type=_positive, default=30, metavar="N", help="optimizer steps to measure (default: 30)")
    add("--warmup-steps", type=_count, default=5, metavar="N", help="unmeasured first steps (default: 5)")
    add(
        "--timeout",
        type=_seconds,
        default=600,
        metavar="SECONDS",
        help="each run's time limit (default: 600)",
    )
    add(
        "--merge",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="PATH",
        help="add earlier results to the report: output folders, or JSON files of ScalingEfficiency",
    )
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FOLDER",
        help="where to write the results (default: scaling/<date and time>)",
    )


def _count(word: str) -> int:
    if not word.isdecimal():
        raise ArgumentTypeError(f"'{word}' is not a whole number")
    return int(word)


def _positive(word: str) -> int:
    if not (number := _count(word)):
        raise ArgumentTypeError("it must be at least 1")
    return number


def _counts(words: str) -> list[int]:
    return [_positive(word) for word in list(split_commas([words])) or [words]]


def _seconds(word: str) -> float:
    try:
        seconds = float(word)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ArgumentTypeError(f"'{word}' is not a positive number of seconds")
    return seconds


def run(arguments: Namespace) -> None:
    try:
        code = _sweep(arguments)
    except (ValueError, OSError) as error:
        sys.exit(f"lightning-dp scale: {error}")
    if code:
        sys.exit(code)


def _sweep(arguments: Namespace) -> int:
    settle_options(arguments)
    scaling = _scaling(arguments)
    runs = [run for path in arguments.merge for run in read_runs(path, scaling)]
    only_merges = arguments.merge and not (arguments.command or arguments.config)
    jobs = [] if only_merges else _jobs(arguments, scaling)
    output = arguments.output or Path("scaling", time.strftime("%Y-%m-%d_%H-%M-%S"))
    (output / "logs" if jobs else output).mkdir(parents=True, exist_ok=True)
    is_first_node = not jobs or arguments.nodes == 1 or node_rank() == "0"
    threads = max(1, cores() // max((job.devices for _, job in jobs), default=1))
    for warning in dict.fromkeys(warning for _, job in jobs for warning in _warnings(job)):
        print(f"Warning: {warning}", file=sys.stderr)

    new: list[SweepRun] = []
    is_interrupted = False
    with ExitStack() as undo:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:  # under nohup, a hang-up stays ignored
                undo.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        try:
            for index, (label, job) in enumerate(jobs):
                variables = job_environment(job, index, threads)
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


def _jobs(arguments: Namespace, scaling: str) -> list[tuple[str, SweepJob]]:
    script, own, implies_fit = read_command(arguments.command, arguments.config, arguments.module)
    if arguments.nodes > 1 and (node_rank() is None or "MASTER_ADDR" not in os.environ):
        raise ValueError(
            "--num-nodes needs MASTER_ADDR, the first node's address, and each node's NODE_RANK."
        )
    if any(os.environ.get(name, "0") != "0" for name in ("LOCAL_RANK", "SLURM_LOCALID")):
        raise ValueError("Start the command once on each node. It starts the ranks by itself.")
    strategies = read_strategies(list(split_commas(arguments.strategies)))
    most = torch.cuda.device_count() or min(4, cores())
    counts = sorted(set(arguments.devices or (2**power for power in range(most.bit_length()))))
    settings = ("nodes", "steps", "warmup_steps", "global_batch", "batch_option")
    common: dict[str, Any] = {name: getattr(arguments, name) for name in settings} | {"scaling": scaling}
    return [
        (label, SweepJob(script, arguments.module, own, implies_fit, strategy, devices, **common))
        for label, strategy in strategies.items() or [(_OWN_STRATEGY, None)]
        for devices in counts
    ]


def _warnings(job: SweepJob) -> list[str]:
    if job.devices <= cores():
        return []
    return [
        f"{job.devices} ranks outnumber this machine's {format_count(cores(), 'core')}, so their "
        "efficiency shows the contention for cores, and not how the strategy scales."
    ]


def _run_one(
    label: str, job: SweepJob, variables: dict[str, str], output: Path, timeout: float, counter: str
) -> SweepRun:
    run = SweepRun(label, job.ranks, job.nodes, job.scaling, warnings=_warnings(job))
    node = f"-node{node_rank()}" if job.nodes > 1 else ""
    log = output / "logs" / re.sub(r"[^\w.-]+", "_", f"{label}-{job.ranks}{node}.log")
    start = shown = time.monotonic()
    is_terminal = sys.stderr.isatty()

    def show(status: str, is_last: bool = False) -> None:
        line = printable(f"{counter} {run.title}: {status}")
        end = "" if is_terminal and not is_last else "\n"
        print(f"\r\x1b[K{line}" if is_terminal else line, end=end, file=sys.stderr, flush=True)

    def on_step(step: int) -> None:
        nonlocal shown
        if is_terminal or time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            show(f"step {step} of {job.warmup_steps + job.steps}, {shown - start:.0f} s")

    show("starting")
    try:
        report = run_job(job, variables, log, timeout, on_step)
    except RunError as error:
        show(f"failed: {error} (see {log})", is_last=True)
        return replace(run, error=str(error))
    rate = "" if report is None else f", {format_amount(report['samples_per_second'])} samples a second"
    show(f"done in {time.monotonic() - start:.0f} s{rate}", is_last=True)
    return replace(run, report=report)


def _write(runs: list[SweepRun], output: Path) -> str:
    """Write the result files, and return the table."""
    runs = merge_runs(runs)
    rows = compare_runs(runs)
    files = {
        FILE_NAME: json.dumps(to_json(runs), indent=1),
        "table.txt": as_text(rows),
        CSV_NAME: as_csv(rows),
        "report.html": as_html(rows),
    }
    for name, content in files.items():
        (output / name).write_bytes(content.encode())
    return files["table.txt"]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def node_rank() -> str | None:
    return os.environ.get("NODE_RANK", os.environ.get("SLURM_NODEID"))


def job_environment(job: SweepJob, number: int, threads: int) -> dict[str, str]:
    """Every run gives a rank the same `threads`. Otherwise a lone CPU rank would have all the cores."""
    dropped = (*_LAUNCHER_VARIABLES, *(_NODE_VARIABLES if job.nodes == 1 else ()))
    variables = {name: value for name, value in os.environ.items() if name not in dropped}
    if job.nodes > 1:  # each run has its own port, so nodes in different runs never connect
        port = int(variables.get("MASTER_PORT", _DEFAULT_PORT)) + number
        variables.update(MASTER_PORT=str(port), NODE_RANK=node_rank() or "0")
    return {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1", **variables}


def run_job(
    job: SweepJob, variables: dict[str, str], log: Path, timeout: float, on_step: Callable[[int], None]
) -> dict[str, Any] | None:
    """Run one job and return the callback's report, which only the first node has."""
    with tempfile.TemporaryDirectory(prefix="lightning-dp-scale-", ignore_cleanup_errors=True) as scratch:
        job = replace(job, scratch=scratch)
        code = _start_and_wait(job, variables, log, timeout, on_step)
        with suppress(OSError, ValueError):  # whatever fails after training does not undo the measurement
            report = json.loads(job.report_file.read_text())
            if not report["steps"]:
                raise RunError("Training ended during the warm-up, so no step was measured.")
            return report
        if job.cause_file.exists():
            raise RunError(job.cause_file.read_text(encoding="utf-8"))
        if code == 0 and variables.get("NODE_RANK", "0") != "0":
            return None
        raise RunError(guess_cause(code, log, timeout))


def _start_and_wait(
    job: SweepJob, variables: dict[str, str], log: Path, timeout: float, on_step: Callable[[int], None]
) -> int | None:
    """Return rank 0's exit code, or None if the time ran out."""
    job_file = Path(job.scratch, "job.json")
    job_file.write_text(job.to_json())
    with ExitStack() as stack:
        lifeline, held = os.pipe()
        stack.callback(os.close, held)
        stack.callback(os.close, lifeline)
        process = subprocess.Popen(
            [sys.executable, "-m", "lightning_dp.cli.scale.rank", str(job_file), str(lifeline)],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context(log.open("wb")),
            stderr=subprocess.STDOUT,
            pass_fds=[lifeline],
            start_new_session=True,
        )
        stack.callback(_kill_group, process)
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(0.2)
            with suppress(FileNotFoundError, ValueError):  # not yet written, or just being written
                on_step(int(job.progress_file.read_text()))
        return None


def _kill_group(process: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS raises the latter if only zombies are left
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
