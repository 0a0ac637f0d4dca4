"""The batches behind a ticket: the next of this rank's loader, or some of another rank's shard."""

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils._pytree import tree_unflatten
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_dp.replicas.versions.ledger import Ticket
from lightning_dp.strategies._lightning import DistributedSamplerWrapper, Trainer


class Portions:
    def __init__(self, trainer: Trainer) -> None:
        self.taken = 0
        """How many batches this rank's own loader has given in this epoch."""
        self.left = 0
        """How many batches the current ticket has still to give, at most."""
        self._trainer = trainer
        self._run: Iterator[Any] | None = None
        self._shards: dict[int, list[Any]] = {}
        self._indices: list[Any] = []
        self._borrower: DataLoader[Any] | None = None

    @property
    def has_more(self) -> bool:
        return not self._fetcher.done

    def describe_shards(self) -> list[Any] | None:
        """Ranks with equal descriptions can load each other's batches. None if the order is unknown."""
        trainer, loaders = self._trainer, self._combined.flattened
        if len(loaders) != 1 or type(loader := loaders[0]).__iter__ is not DataLoader.__iter__:
            return None
        batches = loader.batch_sampler
        sampler = loader.sampler if batches is None else getattr(batches, "sampler", None)
        if (
            not getattr(loader, "in_order", True)
            or (batches is not None and type(batches) is not BatchSampler)
            or type(sampler) not in (DistributedSampler, DistributedSamplerWrapper)
            or (sampler.rank, sampler.num_replicas) != (trainer.global_rank, trainer.world_size)  # type: ignore[union-attr]
        ):
            return None
        order = [getattr(sampler, name) for name in ("total_size", "shuffle", "seed", "epoch")]
        return [len(loader.dataset), self._fetcher.length, batches and batches.batch_size, *order]

    def start_epoch(self, taken: int) -> None:
        self.taken, self.left = taken, 0

    def open(self, ticket: Ticket) -> None:
        if ticket.run is not None:
            self._indices[:] = [batch for portion in ticket.run for batch in self._batches_of(portion)]
            self._run = iter(self._borrowing_loader())
        self.left = self._trainer.accumulate_grad_batches
        if self._run is not None and ticket.portion is not None:
            self.left = len(self._batches_of(ticket.portion))

    def next(self) -> list[Any]:
        """The ticket's next batch, or nothing if the loader has ended."""
        self.left -= 1
        if self._run is not None:
            return [tree_unflatten([next(self._run)], self._combined._spec)]
        fetcher = self._fetcher
        is_over = fetcher.length is not None and fetcher.fetched >= fetcher.length  # as after a resume
        item = None if is_over else next(fetcher, None)
        fetcher.done |= item is None
        if fetcher.done:
            self.left = 0
        self.taken += item is not None
        return [] if item is None else [item[0]]

    def end_epoch(self) -> None:
        self._run, self._borrower, self._shards = None, None, {}

    @property
    def _fetcher(self) -> Any:
        return self._trainer.fit_loop._data_fetcher

    @property
    def _combined(self) -> Any:
        return self._trainer.fit_loop._combined_loader

    def _batches_of(self, portion: int) -> list[Any]:
        place, rank = divmod(portion, self._trainer.world_size)
        if rank not in self._shards:
            self._shards[rank] = list(islice(self._shard(rank), self._fetcher.length))
        size = self._trainer.accumulate_grad_batches
        return self._shards[rank][place * size : (place + 1) * size]

    def _shard(self, rank: int) -> Any:
        (loader,) = self._combined.flattened
        batches = loader.batch_sampler
        sampler = copy.copy(loader.sampler if batches is None else batches.sampler)
        sampler.rank = rank
        indices = list(DistributedSampler.__iter__(sampler))
        if isinstance(sampler, DistributedSamplerWrapper):  # its `iter` would draw the user's sampler anew
            indices = [sampler.dataset[index] for index in indices]
        return indices if batches is None else BatchSampler(indices, batches.batch_size, batches.drop_last)

    def _borrowing_loader(self) -> DataLoader[Any]:
        """Like the user's, over `_indices`. Its workers start once an epoch, if they are needed."""
        (loader,) = self._combined.flattened
        if self._borrower is None:
            kept = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "prefetch_factor")
            settings = {name: getattr(loader, name) for name in (*kept, "multiprocessing_context")}
            if loader.batch_sampler is None:
                settings |= {"sampler": self._indices, "batch_size": None}
            else:
                settings |= {"batch_sampler": self._indices}
            self._borrower = DataLoader(loader.dataset, persistent_workers=loader.num_workers > 0, **settings)
        return self._borrower
