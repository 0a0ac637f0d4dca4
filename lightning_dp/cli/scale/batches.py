"""Strong scaling: share the script's batch out among the ranks."""

from typing import Any

from lightning_dp.cli.scale.job import Job


def divide_batch(config: Any, job: Job) -> None:
    """`config` is what LightningCLI has parsed. Options that it links are all called `batch_size`."""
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
    readers = max(1, job.ranks // _tensor_parallel_size(config, job))
    for key in keys:
        whole = job.global_batch or sizes[key]
        if whole % readers:
            raise SystemExit(f"A batch of {whole} does not divide among {readers} ranks. Set --global-batch.")
        config[key] = whole // readers


def _short(key: str) -> str:
    return key.replace(".init_args.", ".")


def _tensor_parallel_size(config: Any, job: Job) -> int:
    strategy = config.get("trainer.strategy") if job.strategy is None else job.strategy
    size = (strategy.get("init_args") or {}).get("tensor_parallel_size") if hasattr(strategy, "get") else 1
    return size if type(size) is int and size > 0 else 1
