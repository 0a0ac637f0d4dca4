"""Make one of Lightning's namespaces train as the job says, whatever the script asks of it."""

import sys
from functools import wraps
from importlib import import_module
from typing import Any

from lightning_dp._namespaces import OUR_PACKAGE
from lightning_dp.cli.scale.batches import divide_batch
from lightning_dp.cli.scale.inputs import listed
from lightning_dp.cli.scale.job import Job

_VALIDATION_BATCHES = 2  # not none, since schedulers and callbacks may monitor what they log


def take_over(namespace: str, job: Job, other_ranks: list[str]) -> None:
    """`other_ranks` is the command that starts them."""
    launcher = import_module(f"{namespace}.strategies.launchers.subprocess_script")
    vars(launcher)["_basic_subprocess_cmd"] = lambda: other_ranks
    _take_over_trainer(namespace, job)
    _take_over_parsing(namespace, job)


def _take_over_trainer(namespace: str, job: Job) -> None:
    trainer_class = import_module(namespace).Trainer
    construct, fit = trainer_class.__init__, trainer_class.fit

    @wraps(construct)  # LightningCLI reads the signature
    def construct_for_job(trainer: Any, **given: Any) -> None:
        construct(trainer, **given | _settings(namespace, job, given))

    @wraps(fit)
    def fit_and_exit(trainer: Any, *args: Any, **kwargs: Any) -> None:
        if any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks):
            return fit(trainer, *args, **kwargs)  # for a `Tuner`; the real one comes later
        probe = import_module(f"{OUR_PACKAGE[namespace]}.callbacks.efficiency.probe").Probe
        settings = {"scaling": job.scaling, "warmup_steps": job.warmup_steps, "json_path": job.report_file}
        probe(job.steps, job.scratch, job.progress_file, **settings).join(trainer)
        kwargs.pop("ckpt_path", None)  # its step count would end the run at once
        fit(trainer, *args[:4], **kwargs)
        sys.exit(0)  # before the script tests a model of a few steps, or saves it over a real one

    trainer_class.__init__, trainer_class.fit = construct_for_job, fit_and_exit


def _settings(namespace: str, job: Job, given: dict[str, Any]) -> dict[str, Any]:
    steps, chosen, epochs = job.warmup_steps + job.steps, given.get("devices"), given.get("max_epochs")
    if isinstance(chosen, str) and "," in chosen:
        chosen = [int(index) for index in listed([chosen])]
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
        settings["strategy"] = _build(namespace, job.strategy)
    return settings


def _build(namespace: str, strategy: str | dict[str, Any]) -> Any:
    if isinstance(strategy, str):
        return strategy
    parser = import_module(f"{namespace}.cli").LightningArgumentParser(exit_on_error=False)
    parser.add_argument("--strategy", type=import_module(f"{namespace}.strategies").Strategy)
    return parser.instantiate_classes(parser.parse_object({"strategy": strategy})).strategy


def _take_over_parsing(namespace: str, job: Job) -> None:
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
