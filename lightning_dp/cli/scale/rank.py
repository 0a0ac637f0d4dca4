"""Run the user's script as one rank of a job: `python -m lightning_dp.cli.scale.rank JOB.json`.

The script gets only its own arguments. The job's settings go straight into the Trainer that it builds, by
patching Lightning's classes. The process runs nothing else, so the patches are never undone.
"""

import json
import math
import os
import pydoc
import runpy
import signal
import sys
import threading
from functools import partial, wraps
from importlib import import_module
from pathlib import Path
from typing import Any

from lightning_dp._compat.namespaces import FIRST, OUR_PACKAGE, SECOND, after_import, namespace_of
from lightning_dp.cli.scale.job import SweepJob, model_class_path, record_cause, record_error, split_commas

_VALIDATION_BATCHES = 2  # not zero, since schedulers and callbacks may monitor what validation logs


def main(job_file: str, lifeline: str | None = None) -> None:
    job = SweepJob(**json.loads(Path(job_file).read_text()))
    if lifeline is not None:
        threading.Thread(target=_exit_with_parent, args=(int(lifeline),), daemon=True).start()
    other_ranks = [sys.executable, "-m", "lightning_dp.cli.scale.rank", job_file]
    patch_lightning(FIRST, job, other_ranks)
    # Patch the second namespace only on import: it takes memory, and may be a version that does not load.
    after_import(SECOND, partial(patch_lightning, SECOND, job, other_ranks))
    try:
        _run_script(job)
    except SystemExit as request:
        if isinstance(request.code, str):
            record_cause(job, request.code)
        raise
    except BaseException as error:
        record_error(job, error)
        raise
    record_cause(job, "The script ended without calling `Trainer.fit`.")


def _run_script(job: SweepJob) -> None:
    sys.argv = [job.script or "lightning-dp", *job.arguments]
    if job.script is None:
        model_class = pydoc.locate(str(model_class_path(job.arguments)))
        import_module(f"{namespace_of(model_class)}.cli").LightningCLI()
    elif job.is_module:
        runpy.run_module(job.script, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(job.script).resolve().parent)
        runpy.run_path(os.path.abspath(job.script), run_name="__main__")


def _exit_with_parent(lifeline: int) -> None:
    """Kill this process group when the command's pipe closes, as it does even if the command is killed."""
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def patch_lightning(namespace: str, job: SweepJob, other_ranks: list[str]) -> None:
    """Make a Lightning namespace train as the job says. `other_ranks` is the command that starts them."""
    launcher = import_module(f"{namespace}.strategies.launchers.subprocess_script")
    vars(launcher)["_basic_subprocess_cmd"] = lambda: other_ranks
    _patch_trainer(namespace, job)
    _patch_cli(namespace, job)


def _patch_trainer(namespace: str, job: SweepJob) -> None:
    trainer_class = import_module(namespace).Trainer
    construct, fit = trainer_class.__init__, trainer_class.fit

    @wraps(construct)  # LightningCLI reads the signature
    def construct_for_job(trainer: Any, **given: Any) -> None:
        construct(trainer, **given | _trainer_overrides(namespace, job, given))

    @wraps(fit)
    def fit_and_exit(trainer: Any, *args: Any, **kwargs: Any) -> None:
        if any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks):
            return fit(trainer, *args, **kwargs)  # a `Tuner` calls it; the real fit comes later
        probe = import_module(f"{OUR_PACKAGE[namespace]}.callbacks.efficiency").SweepProbe
        settings = {"scaling": job.scaling, "warmup_steps": job.warmup_steps, "json_path": job.report_file}
        probe(job.steps, job.scratch, job.progress_file, **settings).join(trainer)
        kwargs.pop("ckpt_path", None)  # its step count would end the run at once
        fit(trainer, *args[:4], **kwargs)
        sys.exit(0)  # before the script tests a model of a few steps, or saves it over a real one

    trainer_class.__init__, trainer_class.fit = construct_for_job, fit_and_exit


def _trainer_overrides(namespace: str, job: SweepJob, given: dict[str, Any]) -> dict[str, Any]:
    steps, chosen, epochs = job.warmup_steps + job.steps, given.get("devices"), given.get("max_epochs")
    if isinstance(chosen, str) and "," in chosen:
        chosen = [int(index) for index in split_commas([chosen])]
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
        settings["strategy"] = _build_strategy(namespace, job.strategy)
    return settings


def _build_strategy(namespace: str, strategy: str | dict[str, Any]) -> Any:
    if isinstance(strategy, str):
        return strategy
    parser = import_module(f"{namespace}.cli").LightningArgumentParser(exit_on_error=False)
    parser.add_argument("--strategy", type=import_module(f"{namespace}.strategies").Strategy)
    return parser.instantiate_classes(parser.parse_object({"strategy": strategy})).strategy


def _patch_cli(namespace: str, job: SweepJob) -> None:
    cli_class = import_module(f"{namespace}.cli").LightningCLI
    parse = cli_class.parse_arguments

    def parse_for_job(cli: Any, parser: Any, args: Any) -> None:
        needs_subcommand = args is None and hasattr(cli, "_subcommand_method_arguments")
        if job.implies_fit and needs_subcommand and cli.subcommands().keys().isdisjoint(sys.argv[1:2]):
            sys.argv.insert(1, "fit")
        parse(cli, parser, args)
        if job.scaling == "strong":
            divide_batch(cli.config.get(str(cli.config.get("subcommand")), cli.config), job)

    cli_class.parse_arguments = parse_for_job


def divide_batch(config: Any, job: SweepJob) -> None:
    """Divide the batch among the ranks, in LightningCLI's parsed `config`, for strong scaling.

    By default it changes every option named `batch_size`, since the script may link several.
    """
    sizes = {key: value for key, value in config.items() if type(value) is int}
    if job.batch_option is None:
        keys = [key for key in sizes if key.startswith(("data.", "model.")) and key.endswith(".batch_size")]
    else:
        keys = [key for key in sizes if _short(key) == _short(job.batch_option.lstrip("-"))]
    if not keys:
        similar = ", ".join(_short(key) for key in sizes if "batch" in key and not key.startswith("trainer."))
        raise SystemExit(
            f"The script has no whole-number option `{job.batch_option or 'batch_size'}` to divide among the "
            "ranks. Name the one for its batch with --batch-option"
            + (f", perhaps: {similar}" if similar else ".")
        )
    readers = max(1, job.ranks // _ranks_per_batch(config, job))
    for key in keys:
        whole = job.global_batch or sizes[key]
        if whole % readers:
            raise SystemExit(f"A batch of {whole} does not divide among {readers} ranks. Set --global-batch.")
        config[key] = whole // readers


def _short(key: str) -> str:
    return key.replace(".init_args.", ".")


def _ranks_per_batch(config: Any, job: SweepJob) -> int:
    strategy = config.get("trainer.strategy") if job.strategy is None else job.strategy
    described: Any = strategy if hasattr(strategy, "get") else {"class_path": strategy}
    name, given = described.get("class_path"), described.get("init_args") or {}
    is_pipeline = str(name).endswith(("PipelineStrategy", "ldp_pipeline"))
    sizes = (given.get("tensor_parallel_size"), given.get("pipeline_parallel_size", 2 if is_pipeline else 1))
    return math.prod(size for size in sizes if type(size) is int and size > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
