"""Run the user's script as one rank of a job: `python -m lightning_dp.cli.scale.rank JOB.json`.

The script gets its own arguments only. The job's settings go straight into the Trainer that it builds.
"""

import json
import os
import runpy
import signal
import sys
import threading
from functools import wraps
from pathlib import Path
from typing import Any

from lightning.pytorch import cli as lightning_cli
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.strategies.launchers import subprocess_script

from lightning_dp.cli.scale.batches import divide_batch
from lightning_dp.cli.scale.causes import note_cause, note_error
from lightning_dp.cli.scale.job import Job
from lightning_dp.cli.scale.probe import Probe
from lightning_dp.strategies._lightning import Trainer

_VALIDATION_BATCHES = 2  # not none, since schedulers and callbacks may monitor what they log


def main(job_file: str, lifeline: str | None = None) -> None:
    job = Job(**json.loads(Path(job_file).read_text()))
    if lifeline is not None:
        threading.Thread(target=_end_with_the_command, args=(int(lifeline),), daemon=True).start()
    other_ranks = [sys.executable, "-m", "lightning_dp.cli.scale.rank", job_file]
    vars(subprocess_script)["_basic_subprocess_cmd"] = lambda: other_ranks
    _take_over_trainer(job)
    _take_over_parsing(job)
    # Its Trainer is another class, which would train in full, and into the user's folders.
    sys.modules["pytorch_lightning"] = None  # type: ignore[assignment]
    try:
        _run_script(job)
    except SystemExit as request:
        if isinstance(request.code, str):
            note_cause(job, request.code)
        raise
    except BaseException as error:
        note_error(job, error)
        raise
    note_cause(job, "The script ended without calling `Trainer.fit`.")


def _run_script(job: Job) -> None:
    sys.argv = [job.script or "lightning-dp", *job.arguments]
    if job.script is None:
        lightning_cli.LightningCLI()
    elif job.is_module:
        runpy.run_module(job.script, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(job.script).resolve().parent)
        runpy.run_path(os.path.abspath(job.script), run_name="__main__")


def _take_over_trainer(job: Job) -> None:
    construct, fit = Trainer.__init__, Trainer.fit

    @wraps(construct)  # LightningCLI reads the signature
    def construct_for_job(trainer: Trainer, **given: Any) -> None:
        construct(trainer, **given | _settings(job, given))

    @wraps(fit)
    def fit_and_exit(trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if any(getattr(c, "_early_exit", False) for c in trainer.callbacks):  # type: ignore[attr-defined]
            return fit(trainer, *args, **kwargs)  # for a `Tuner`; the real one comes later
        Probe(job).join(trainer)
        kwargs.pop("ckpt_path", None)  # its step count would end the run at once
        fit(trainer, *args[:4], **kwargs)
        sys.exit(0)  # before the script tests a model of a few steps, or saves it over a real one

    Trainer.__init__, Trainer.fit = construct_for_job, fit_and_exit  # type: ignore[method-assign, assignment]


def _settings(job: Job, given: dict[str, Any]) -> dict[str, Any]:
    steps, chosen, epochs = job.warmup_steps + job.steps, given.get("devices"), given.get("max_epochs")
    names_enough = isinstance(chosen, list | tuple) and len(chosen) >= job.devices
    settings = {
        "devices": list(chosen[: job.devices]) if names_enough and chosen else job.devices,
        "num_nodes": job.nodes,
        "max_steps": steps,
        "max_epochs": epochs if epochs in (None, -1) else max(epochs, steps),
        "limit_val_batches": 0 if given.get("limit_val_batches") == 0 else _VALIDATION_BATCHES,
        "num_sanity_val_steps": 0,
        "default_root_dir": job.scratch,
        "logger": given.get("logger") is not False and not given.get("barebones"),
        "fast_dev_run": False,
        **dict.fromkeys(("min_steps", "min_epochs", "max_time", "profiler")),
    }
    if job.strategy is not None:
        settings["strategy"] = job.strategy if isinstance(job.strategy, str) else _build(job.strategy)
    return settings


def _build(strategy: dict[str, Any]) -> Strategy:
    parser = lightning_cli.LightningArgumentParser(exit_on_error=False)
    parser.add_argument("--strategy", type=Strategy)
    return parser.instantiate_classes(parser.parse_object({"strategy": strategy})).strategy


def _take_over_parsing(job: Job) -> None:
    parse = lightning_cli.LightningCLI.parse_arguments

    def parse_for_job(cli: Any, parser: Any, args: Any) -> None:
        if job.implies_fit and args is None and hasattr(cli, "_subcommand_method_arguments"):
            sys.argv.insert(1, "fit")
        parse(cli, parser, args)
        if job.scaling == "strong":
            divide_batch(cli.config.get(str(cli.config.get("subcommand")), cli.config), job)

    lightning_cli.LightningCLI.parse_arguments = parse_for_job  # type: ignore[method-assign, assignment]


def _end_with_the_command(lifeline: int) -> None:
    """The pipe closes even if the command is killed outright."""
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
