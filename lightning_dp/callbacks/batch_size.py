"""The factors of the global batch: a loader's batch, and the ranks that read different data."""

from typing import Any

from torch.utils.data import BatchSampler

from lightning_dp.strategies._lightning import GradientAccumulationScheduler, Trainer


def data_parallel_ranks(trainer: Trainer) -> int:
    """How many ranks read different data. Those of one tensor-parallel group count as one.

    Call it from `setup` on: Lightning's `ModelParallelStrategy` has no mesh before.
    """
    sampler = trainer.distributed_sampler_kwargs
    return 1 if sampler is None else int(sampler["num_replicas"])


def ranks_per_step(trainer: Trainer) -> int:
    """How many ranks' gradients one optimizer step averages."""
    for name in ("gradients_per_step", "replica_size"):
        if (ranks := getattr(trainer.strategy, name, None)) is not None:
            return int(ranks)
    return data_parallel_ranks(trainer)


def loader_batch_size(trainer: Trainer) -> int | None:
    """The samples in a full training batch on this rank, summed over combined loaders.

    None if a loader does not say, or before the Trainer has loaded it (`on_train_start` is late enough).
    """
    combined = trainer.fit_loop._combined_loader
    sizes = [] if combined is None else [_batch_size(loader) for loader in combined.flattened]
    return sum(size for size in sizes if size) if sizes and all(sizes) else None


def has_accumulation_schedule(trainer: Trainer) -> bool:
    return any(isinstance(c, GradientAccumulationScheduler) for c in trainer.callbacks)  # type: ignore[attr-defined]


def _batch_size(loader: Any) -> int | None:
    batches = getattr(loader, "batch_sampler", None)
    if batches is None and isinstance(getattr(loader, "sampler", None), BatchSampler):
        batches = loader.sampler  # with `batch_size=None`, for a dataset that takes a list of indices
    if isinstance(batches, list | tuple):
        lengths = {len(batch) for batch in batches[:-1] or batches}
        return lengths.pop() if len(lengths) == 1 else None
    size = getattr(loader if batches is None else batches, "batch_size", None)
    return size if type(size) is int and size > 0 else None
