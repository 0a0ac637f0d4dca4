"""The callbacks' base class, and the factors of the global batch: a loader's batch size and the ranks."""

from typing import Any, NoReturn

from torch.utils.data import BatchSampler

from lightning_dp._compat.lightning import Callback, GradientAccumulationScheduler, Trainer
from lightning_dp._compat.namespaces import import_advice

# The communication hooks of torch's DDP that give the mean of the ranks' gradients.
AVERAGING_HOOKS = ("allreduce_hook", "fp16_compress_hook", "bf16_compress_hook")


class BaseCallback(Callback):
    """A callback that raises a clear error in a Trainer from Lightning's other namespace."""

    def __getitem__(self, _index: int) -> NoReturn:
        """A Trainer of the other namespace mistakes a single callback for a list, and indexes it."""
        raise mixed_namespaces_error(self)


def mixed_namespaces_error(instance: object) -> TypeError:
    return TypeError(f"The two namespaces of Lightning are mixed. This is the {import_advice(instance)}.")


def require_own_trainer(instance: object, trainer: object) -> None:
    if not isinstance(trainer, Trainer):
        raise mixed_namespaces_error(instance)


def data_parallel_ranks(trainer: Trainer) -> int:
    """Return how many ranks read different data. A tensor-parallel group counts as one.

    Do not call it before `setup`, since Lightning's `ModelParallelStrategy` has no mesh until then.
    """
    sampler = trainer.distributed_sampler_kwargs
    return 1 if sampler is None else int(sampler["num_replicas"])


def ranks_per_step(trainer: Trainer) -> int:
    """Return the number of ranks whose gradients one optimizer step averages."""
    for name in ("gradients_per_step", "replica_size"):
        if (ranks := getattr(trainer.strategy, name, None)) is not None:
            return int(ranks)
    return data_parallel_ranks(trainer)


def loader_batch_size(trainer: Trainer) -> int | None:
    """Return the samples in a full training batch on this rank, summed over combined loaders.

    It is None if a loader states no size or the Trainer has yet to load it (`on_train_start` is late enough).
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
