"""Keep a rank whose data has ended in the training loop, until every rank's has."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor

from lightning_dp.comm.control import ControlPlane, Intent, Request
from lightning_dp.comm.trees import is_plain, leaves, map_leaves
from lightning_dp.strategies._lightning import DataLoaderIterDataFetcher, Trainer
from lightning_dp.strategies.lockstep.repeats import discard_metric_updates
from lightning_dp.strategies.lockstep.services import offer
from lightning_dp.strategies.patches import override_on

NO_BATCH = ()


class EvenBatches:
    """Stands in for Lightning's data fetcher. An idle rank gets its last batch again, for the hooks' sake."""

    def __init__(self, trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
        self.done = False
        self.is_own_last = False
        """Whether the current batch is this rank's last, while others have more."""
        self.latest: Any = NO_BATCH
        self._control, self._module = control, trainer.lightning_module
        self._during_batch = ExitStack()
        self._advance_loop = trainer.fit_loop.epoch_loop.advance
        override_on(trainer.fit_loop.epoch_loop, "advance", self._advance, undo)
        offer(control, Intent.BORROW_BATCH, self._lend, undo)

    def _advance(self, fetcher: Any) -> None:
        self._fetcher = fetcher
        # With `training_step(dataloader_iter)`, the module decides what a batch is.
        with self._during_batch:
            self._advance_loop(fetcher if isinstance(fetcher, DataLoaderIterDataFetcher) else self)  # type: ignore[arg-type]

    def __next__(self) -> tuple[Any, int, int]:
        control, fetcher = self._control, self._fetcher
        # After a resume, `fetched` has counted this rank's idle steps too.
        item = (
            None if fetcher.length is not None and fetcher.fetched >= fetcher.length else next(fetcher, None)
        )
        if control.unanimous(Intent.END_OF_DATA, item is None):
            raise StopIteration
        batch = None if item is None else item[0]
        if batch is not None:
            self.latest = _in_fresh_containers(batch)
        all_skip = control.unanimous(Intent.EMPTY_BATCH, batch is None)
        control.idle = batch is None and not all_skip
        self.done = control.unanimous(Intent.LAST_BATCH, item is None or fetcher.done)
        self.is_own_last = batch is not None and fetcher.done and not self.done
        if control.idle:
            discard_metric_updates(self._module, self._during_batch)
        if control.idle and self.latest is NO_BATCH:
            self._lend(control.meet(Intent.BORROW_BATCH))
        return (_in_fresh_containers(self.latest) if control.idle else batch), 0, 0

    def _lend(self, _: list[Request]) -> None:
        sendable = all(is_plain(leaf) or isinstance(leaf, Tensor) for _, leaf in leaves(self.latest))
        lender = self._control.first_rank(self.latest is not NO_BATCH and sendable)
        if lender is not None:
            batch = self._control.share(self.latest, lender)
            if self.latest is NO_BATCH:
                self.latest = batch


def _in_fresh_containers(batch: Any) -> Any:
    """A hook may take a batch apart, as in `batch.pop("labels")`."""
    return map_leaves(lambda _, leaf: leaf, batch)
