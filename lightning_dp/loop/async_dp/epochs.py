"""An asynchronous epoch: its length, its worker, and the loading of the batches that each ticket names.

A *portion* is the batches of one gradient. The checks at the end of the file refuse training code that needs
all ranks in every step.
"""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_unflatten
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_dp._compat.lightning import DataLoaderIterDataFetcher, DistributedSamplerWrapper, Trainer
from lightning_dp._compat.patches import override_on
from lightning_dp.async_dp.sequencer import Ledger, OwnData, SharedData, StalenessRules, Ticket, Update
from lightning_dp.async_dp.worker import AsyncWorker, VersionPlane
from lightning_dp.comm.control import Op
from lightning_dp.comm.user_collectives import count_users_collectives
from lightning_dp.loop import hooks
from lightning_dp.loop.uneven import adopt_length

_SECONDS_TO_JOIN = 5.0
_INSTEAD = "`strategy='ldp_ddp'`"


class AsyncEpochs:
    """Starts a worker and a ledger for each epoch, and tracks the portions that have been used.

    Create it before the module's `setup`, which may already ask for `estimated_stepping_batches`.
    """

    def __init__(self, trainer: Trainer, plane: VersionPlane, rules: StalenessRules, undo: ExitStack) -> None:
        self.portions = PortionLoader(trainer)
        self.saved: Mapping[str, Any] = {}
        """A loaded `state_dict`, which the first epoch after a resume uses."""
        self._trainer, self._plane, self._rules, self._undo = trainer, plane, rules, undo
        self.is_shared = False
        """Whether the ranks can load each other's batches."""
        self._used = bytearray()
        """For shared data, whether each portion has entered the model."""
        self._worker: AsyncWorker | None = None
        self._loop = loop = trainer.fit_loop

        def set_up_data(set_up: hooks.Method) -> None:
            fetcher = loop._data_fetcher
            set_up()
            if loop._data_fetcher is not fetcher:
                require_batches(loop._data_fetcher)
                self._detect_shared_data()

        hooks.wrap(loop, "setup_data", "async", set_up_data, undo)
        undo.callback(self._join, _SECONDS_TO_JOIN)

    def start_workers(self, new_worker: Callable[[Ledger | None], AsyncWorker]) -> None:
        """Start a worker for each epoch. Inner participants see this rank's own place in its data."""
        loop = self._loop.epoch_loop

        def on_start(start: hooks.Method, fetcher: Any) -> None:
            self._detect_shared_data()
            place = loop.batch_progress.current
            saved, self.saved = self.saved if self.saved.get("of") == self._identity() else {}, {}
            taken = saved["taken"][self._plane.rank] if saved and place.ready else place.ready
            with ExitStack() as meanwhile:
                override_on(place, "ready", taken, meanwhile)
                start(fetcher)
            self.portions.start_epoch(taken)
            self._join()
            ledger = self._new_ledger(fetcher, saved)
            self._plane.worker = self._worker = new_worker(ledger)

        def run_epoch(run: hooks.Method, fetcher: Any) -> None:
            try:
                run(fetcher)
                self._plane.negotiate(Op.END_OF_EPOCH)
            finally:
                worker, self._plane.worker = self._plane.worker, None
                self.portions.end_epoch()
                if worker is not None:
                    worker.leave()
            if worker is not None:
                worker.join()
                worker.check()

        hooks.wrap(loop, "on_run_start", "async", on_start, self._undo)
        hooks.wrap(loop, "run", "async", run_epoch, self._undo)

    def note(self, update: Update) -> None:
        for portion in update.portions if self._used else ():
            self._used[portion] = 1

    def state_dict(self) -> dict[str, Any]:
        """Return the ranks' positions in the data. All ranks must call it, after a negotiation."""
        if self._rules.is_synchronous:
            return {}
        place = {"of": self._identity(), "taken": self._plane.share_all(self.portions.taken)}
        used = self._used.translate(bytes.maketrans(b"\0\1", b"01")).decode()
        return place | {"used": used} if self._plane.rank == 0 else place

    def _join(self, seconds: float | None = None) -> None:
        if self._worker is not None:
            self._worker.join(seconds)

    def _identity(self) -> str:
        trainer = self._trainer
        sizes = (trainer.accumulate_grad_batches, trainer.num_training_batches, trainer.global_step)
        return repr((self._rules.world_size, self._rules.quorum, self.is_shared, *sizes))

    def _detect_shared_data(self) -> None:
        """Find out if ranks can load each other's batches. With backup workers the epoch then lengthens."""
        trainer, rules = self._trainer, self._rules
        self._plane.negotiate(Op.SET_UP)
        first, *others = self._plane.share_all(self.portions.describe_shards())
        self.is_shared = not rules.is_synchronous and first is not None and all(o == first for o in others)
        if self.is_shared and rules.backup_workers:
            size, limit = trainer.accumulate_grad_batches, trainer.limit_train_batches
            length = math.ceil(self._total_portions() / rules.quorum) * size
            length = min(length, limit) if isinstance(limit, int) else length
            if length != self._loop.max_batches:
                adopt_length(trainer, length)

    def _total_portions(self) -> int:
        fetcher: Any = self._loop._data_fetcher
        return self._rules.world_size * math.ceil(fetcher.length / self._trainer.accumulate_grad_batches)

    def _new_ledger(self, fetcher: Any, saved: Mapping[str, Any]) -> Ledger | None:
        """Return the epoch's ledger on rank 0, which also records the used portions, and None elsewhere."""
        trainer, rules = self._trainer, self._rules
        size, ready = trainer.accumulate_grad_batches, self._loop.epoch_loop.batch_progress.current.ready
        length = self._loop.max_batches
        updates = length if length == math.inf else max(0, math.ceil(length / size) - ready // size)
        limit = math.inf if trainer.max_steps < 0 else trainer.max_steps - trainer.global_step
        if self.is_shared and not trainer.is_global_zero:
            return None
        if self.is_shared:
            total = self._total_portions()
            self._used = bytearray(portion < ready // size * rules.quorum for portion in range(total))
            if saved and ready and len(saved["used"]) == total:
                self._used = bytearray(flag == "1" for flag in saved["used"])
            left = [portion for portion, is_used in enumerate(self._used) if not is_used]
            return Ledger(rules, SharedData(left, rules.world_size, not ready), updates, len(left), limit)
        taken = self.portions.taken
        own = None if fetcher.length is None else max(0, math.ceil((fetcher.length - taken) / size))
        self._plane.negotiate(Op.SET_UP)
        counts = [math.inf if count is None else count for count in self._plane.share_all(own)]
        if not trainer.is_global_zero:
            return None
        if rules.window and updates <= limit and updates < math.inf:
            warn_of_private_data()
        return Ledger(rules, OwnData(counts), updates, sum(counts) if rules.window else math.inf, limit)


class PortionLoader:
    """Loads a ticket's batches: the next of this rank's loader, or some of another rank's shard."""

    def __init__(self, trainer: Trainer) -> None:
        self.taken = 0
        """How many batches this rank's own loader has given in this epoch."""
        self.left = 0
        """How many batches the current ticket has still to give, at most."""
        self._trainer = trainer
        self._run: Iterator[Any] | None = None
        self._shards: dict[int, list[Any]] = {}
        self._indices: list[Any] = []
        self._other_shards_loader: DataLoader[Any] | None = None

    @property
    def has_more(self) -> bool:
        return not self._fetcher.done

    def describe_shards(self) -> list[Any] | None:
        """Return a value that is equal on ranks that can load each other's batches, or None if unknown."""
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
            self._run = iter(self._loader_for_other_shards())
        self.left = self._trainer.accumulate_grad_batches
        if self._run is not None and ticket.portion is not None:
            self.left = len(self._batches_of(ticket.portion))

    def next(self) -> list[Any]:
        """Return a list with the ticket's next batch, which is empty if the loader has ended."""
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
        self._run, self._other_shards_loader, self._shards = None, None, {}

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

    def _loader_for_other_shards(self) -> DataLoader[Any]:
        """Return a copy of the user's loader over `_indices`. Its workers start at most once an epoch."""
        (loader,) = self._combined.flattened
        if self._other_shards_loader is None:
            kept = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "prefetch_factor")
            settings = {name: getattr(loader, name) for name in (*kept, "multiprocessing_context")}
            if loader.batch_sampler is None:
                settings |= {"sampler": self._indices, "batch_size": None}
            else:
                settings |= {"batch_sampler": self._indices}
            settings["persistent_workers"] = loader.num_workers > 0
            self._other_shards_loader = DataLoader(loader.dataset, **settings)
        return self._other_shards_loader


def check_fit(trainer: Trainer, rules: StalenessRules) -> None:
    module = trainer.lightning_module
    if rules.quorum < 1:
        raise ValueError(
            f"`backup_workers={rules.backup_workers}` leaves no gradient for a step of {rules.world_size} "
            "ranks. Lower it, or raise `Trainer(devices=..., num_nodes=...)`."
        )
    if not module.automatic_optimization:
        raise ValueError(
            "`AsyncDPStrategy` cannot serve manual optimization: a rank steps on other ranks' gradients, "
            f"also when it runs no `training_step`. Use {_INSTEAD}, or `'ldp_diloco'` to wait less often."
        )
    if any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules()):
        raise ValueError(
            "`AsyncDPStrategy` cannot serve SyncBatchNorm, which waits for every rank in every forward. Use "
            f"plain BatchNorm with `Trainer(sync_batchnorm=False)`, or {_INSTEAD}."
        )


def check_optimizer(trainer: Trainer) -> None:
    for optimizer in trainer.optimizers:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise second_evaluation(optimizer)
        params = (param for group in optimizer.param_groups for param in group["params"])
        if any(param.requires_grad and param.itemsize < 4 for param in params):
            raise ValueError(
                "`AsyncDPStrategy` keeps no fp32 master weights, so small updates to 16-bit parameters "
                f"would be lost. Use fp32 parameters with `Trainer(precision='bf16-mixed')`, or {_INSTEAD}."
            )


def require_batches(fetcher: Any) -> None:
    if isinstance(fetcher, DataLoaderIterDataFetcher):
        raise ValueError(
            "`AsyncDPStrategy` decides which rank gets which batch, so it cannot serve "
            f"`training_step(dataloader_iter)`. Take a `batch`, or use {_INSTEAD}."
        )


def second_evaluation(optimizer: object) -> Exception:
    return ValueError(
        f"{type(optimizer).__name__} evaluates the loss several times a step, and `AsyncDPStrategy` has one "
        f"gradient for it. Use another optimizer, or {_INSTEAD}."
    )


def new_parameters() -> Exception:
    return RuntimeError(
        "The optimizer has parameters that did not exist when the epoch began, which `AsyncDPStrategy` "
        f"cannot serve. Create them by `on_train_epoch_start`, frozen if need be, or use {_INSTEAD}."
    )


def unrepeatable_write(hook: str) -> Exception:
    return RuntimeError(
        f"`{hook}` has changed frozen weights for a batch that only this rank had, so the models would "
        "differ. Under `AsyncDPStrategy`, make such a change in `on_before_optimizer_step` or "
        "`optimizer_step`, which all ranks run once a step."
    )


def warn_of_private_data() -> None:
    warnings.warn(
        "Each rank can load only its own batches, so an epoch lasts until the slowest has finished them. "
        "Fast ranks can take those over if there is one plain `DataLoader` with Lightning's sampler or a "
        "`DistributedSampler`. Or else train to `max_steps`, on more data than that needs.",
        stacklevel=1,
    )


@contextmanager
def on_one_rank(trainer: Trainer, plane: VersionPlane, rules: StalenessRules) -> Iterator[None]:
    """Refuse collectives and writes in forward and backward, which not all ranks run equally often."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]

    def settings() -> list[Any]:
        rates = [group["lr"] for group in groups if isinstance(group.get("lr"), float)]
        return [*rates, sum(param._version for group in groups for param in group["params"])]

    collectives, before = count_users_collectives(), settings()
    with plane.alone(_collective_in_a_step):
        yield
    if count_users_collectives() != collectives:  # a collective that C++ code has issued
        raise _collective_in_a_step("torch.distributed")
    if not rules.is_synchronous and settings() != before:
        raise RuntimeError(
            "`training_step` changes weights or learning rates, and under `AsyncDPStrategy` a slow rank "
            f"skips it in some steps. Make the change in `on_train_batch_start`, or use {_INSTEAD}."
        )


def _collective_in_a_step(doing: str) -> Exception:
    return RuntimeError(
        f"`training_step` or a backward hook makes a call that needs all ranks ('{doing}'), and under "
        "`AsyncDPStrategy` they run different numbers of batches. Use `self.log(..., sync_dist=True)`, make "
        f"the call in `on_before_optimizer_step` or at the epoch's end, or use {_INSTEAD}."
    )
