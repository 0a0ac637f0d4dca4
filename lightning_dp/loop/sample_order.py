"""The order in which all ranks together read an epoch's samples, and a loader that starts anywhere in it.

`DistributedSampler` shuffles the whole dataset and deals it out in turn. So after each step the ranks have
read a prefix of one order, which does not depend on the world size or the batch size.

Lightning wraps any other sampler, also that of `StatefulDataLoader(shuffle=True)`, and deals out the list
that it draws for the epoch. A *draw* has the random state that gives that list again, and a checksum of it.
"""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset

from lightning_dp._compat.lightning import DataLoaderIterDataFetcher, DistributedSamplerWrapper, Trainer
from lightning_dp._compat.patches import override_on
from lightning_dp.checkpoint.rank_states import capture_generators, restore_generators
from lightning_dp.loop.loader_workers import restoring_tasks

# The `__iter__` methods whose order is known. A subclass that keeps its parent's counts too.
_TORCHDATA = "torchdata.stateful_dataloader"
_LOADERS = ("torch.utils.data.dataloader.DataLoader", f"{_TORCHDATA}.stateful_dataloader.StatefulDataLoader")
_BATCH_SAMPLERS = ("torch.utils.data.sampler.BatchSampler", f"{_TORCHDATA}.sampler.BatchSampler")
_SAMPLERS = (
    "torch.utils.data.distributed.DistributedSampler",
    f"{_TORCHDATA}.sampler.StatefulDistributedSampler",
    f"{DistributedSamplerWrapper.__module__}.DistributedSamplerWrapper",
)
_CHECKED_INDICES = 4096
_CPU = torch.device("cpu")


class Order(NamedTuple):
    """What fixes the order of an epoch's samples."""

    length: int
    shuffle: bool
    seed: int
    epoch: int


def why_order_is_unknown(trainer: Trainer) -> str | None:
    """Return what keeps the training loader from being an `OrderedLoader`, or None if nothing does."""
    loop: Any = trainer.fit_loop
    loader, *others = loop._combined_loader.flattened
    if others:
        return "there are several training loaders"
    if isinstance(loop._data_fetcher, DataLoaderIterDataFetcher):
        return "`training_step` takes `dataloader_iter`"
    if not _iterates_as(loader, _LOADERS):
        return f"the loader is a {type(loader).__name__}"
    if isinstance(loader.dataset, IterableDataset):
        return "the dataset is iterable"
    if hasattr(loader, "load_state_dict") and hasattr(loader.dataset, "load_state_dict"):
        return "the dataset has a state of its own"
    if loader.num_workers and not getattr(loader, "in_order", True):
        return "the loader has `in_order=False`"
    if loader.batch_sampler is not None and not _iterates_as(loader.batch_sampler, _BATCH_SAMPLERS):
        return f"the batch sampler is a {type(loader.batch_sampler).__name__}"
    sampler = _sampler_of(loader)
    if not _iterates_as(sampler, _SAMPLERS):
        return f"the sampler is a {type(sampler).__name__}"
    if {"num_replicas": sampler.num_replicas, "rank": sampler.rank} != trainer.distributed_sampler_kwargs:
        return "the sampler does not divide the data among the data-parallel ranks"
    return None


def describe_batching(trainer: Trainer) -> str:
    """Describe what must stay the same for a count of batches to mean the same samples."""
    loop: Any = trainer.fit_loop
    loaders = [] if loop._combined_loader is None else loop._combined_loader.flattened
    seeds = [each.seed for each in map(_sampler_of, loaders) if isinstance(each, DistributedSampler)]
    sizes = [getattr(getattr(loader, "batch_sampler", None), "batch_size", None) for loader in loaders]
    readers = getattr(trainer.strategy, "data_parallel_size", trainer.world_size)
    return repr((readers, sizes, seeds))


class OrderedLoader:
    """The one training loader, once `why_order_is_unknown` has returned None."""

    def __init__(self, trainer: Trainer) -> None:
        loop: Any = trainer.fit_loop
        (self._loader,) = loop._combined_loader.flattened
        self._sampler = sampler = _sampler_of(self._loader)
        self.order = Order(len(sampler.dataset), bool(sampler.shuffle), int(sampler.seed), int(sampler.epoch))
        self.replicas: int = sampler.num_replicas
        self.batch_size: int = getattr(self._loader.batch_sampler, "batch_size", 1)
        is_wrapper = isinstance(sampler, DistributedSamplerWrapper)
        self._wrapped: Any = self._sampler.dataset._sampler if is_wrapper else None

    def sampler_state(self) -> Tensor | None:
        """Return the state of a wrapped sampler's own generator, if it has one."""
        generator = getattr(self._wrapped, "generator", None)
        return generator.get_state() if isinstance(generator, torch.Generator) else None

    def load_sampler_state(self, state: Tensor | None) -> None:
        if state is not None and self.sampler_state() is not None:
            self._wrapped.generator.set_state(state.clone())

    def record_draws(self, note: Callable[[dict[str, Any]], None], undo: ExitStack) -> None:
        if self._wrapped is None:
            return
        drawn, draw = self._sampler.dataset, self._sampler.dataset.reset

        def draw_and_note() -> None:
            before = {"random": capture_generators(_CPU), "sampler": self.sampler_state()}
            draw()
            note({**before, "checksum": _checksum(drawn._sampler_list)})

        override_on(drawn, "reset", draw_and_note, undo)

    def indices(self, order: Order, draw: Mapping[str, Any] | None) -> list[Any] | None:
        """Return all ranks' samples of the saved epoch, or None if this sampler does not give them again."""
        whole: Any = DistributedSampler(range(order.length), 1, 0, order.shuffle, order.seed)  # type: ignore[arg-type]
        whole.set_epoch(order.epoch)
        if draw is None or self._wrapped is None:
            return list(whole) if draw is None and self._wrapped is None else None
        now = capture_generators(_CPU)
        restore_generators(draw["random"], _CPU)
        self.load_sampler_state(draw["sampler"])
        drawn = list(self._wrapped)
        restore_generators(now, _CPU)
        return [drawn[index] for index in whole] if _checksum(drawn) == draw["checksum"] else None

    def batches_after(self, indices: list[Any], seen: int, pads: bool) -> tuple[list[Any], int]:
        """Return this rank's batches after the first `seen` samples, and the most that any rank has.

        Only with `pads` are samples repeated to even out the ranks, as the sampler does.
        """
        sampler, batches = self._sampler, self._loader.batch_sampler
        if pads:
            indices = (indices * math.ceil(sampler.total_size / len(indices)))[: sampler.total_size]
        rest = indices[seen:]
        if sampler.drop_last or getattr(batches, "drop_last", False):
            del rest[len(rest) - len(rest) % self.replicas :]
        own, first = (rest[rank :: self.replicas] for rank in (sampler.rank, 0))
        if batches is None:
            return own, len(first)
        settings = (batches.batch_size, batches.drop_last)
        return list(BatchSampler(own, *settings)), len(BatchSampler(first, *settings))

    def start(
        self, fetcher: Any, batches: list[Any] | None = None, workers: Sequence[Tensor | None] = ()
    ) -> None:
        """Start the loader anew, for one epoch on `batches` if given. `workers` are its workers' states."""
        loader = self._loader
        tasks = restoring_tasks(loader, workers)
        loader._iterator = None
        if hasattr(loader, "load_state_dict"):
            loader.load_state_dict({})
        # The run that was saved has already drawn the workers' seed.
        with ExitStack() as meanwhile, torch.random.fork_rng(devices=[]):
            if batches is not None:
                name = "sampler" if loader.batch_sampler is None else "batch_sampler"
                override_on(loader, name, [*tasks, *batches], meanwhile)
            iter(fetcher)
        if loader._iterator is not None:  # persistent workers keep their iterator for the later epochs
            loader._iterator._index_sampler = loader._index_sampler
        for _ in tasks:
            next(fetcher.combined_loader)

    def without_workers(self, undo: ExitStack) -> None:
        """Keep `iter` from starting workers, which would at once load the epoch's first batches."""
        for name in ("num_workers", "timeout"):
            override_on(self._loader, name, 0, undo)
        undo.callback(setattr, self._loader, "_iterator", None)


def _sampler_of(loader: Any) -> Any:
    batches = getattr(loader, "batch_sampler", None)
    return getattr(loader if batches is None else batches, "sampler", None)


def _checksum(indices: list[Any]) -> int:
    return zlib.crc32(repr(indices[:: 1 + len(indices) // _CHECKED_INDICES]).encode())


def _iterates_as(instance: object, classes: Sequence[str]) -> bool:
    owner = next((cls for cls in type(instance).__mro__ if "__iter__" in vars(cls)), object)
    return f"{owner.__module__}.{owner.__name__}" in classes
