"""Go on in mid-epoch with the samples that have not been trained on, at any world size and batch size.

Lightning keeps only its count of batches, and starts the loader from its beginning. A checkpoint of ours also
says how many samples of the epoch's `Order` have entered the model. A resume deals out the rest, and counts
the batches in units of the new size. Where the order is not known, it warns.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from lightning_dp._compat.lightning import Trainer
from lightning_dp._compat.patches import override_on
from lightning_dp.comm.control import ControlPlane
from lightning_dp.loop import hooks
from lightning_dp.loop.loader_workers import capture_workers_in_mid_epoch
from lightning_dp.loop.sample_order import Order, OrderedLoader, describe_batching, why_order_is_unknown

_SKIPPED = (
    "The epoch goes on at batch {first}, but the world size, the batches or the seed have changed. So some "
    "samples that were trained on are repeated, and some others are missed."
)
_CUT_SHORT = "The next epoch begins, so the samples that were still to come are missed."


class _Stretch(NamedTuple):
    """The part of an epoch that one run reads: from sample `first_sample` on, as batch `first_batch` on."""

    order: Order
    replicas: int
    batch_size: int
    epoch: int
    first_sample: int = 0
    first_batch: int = 0
    pads: bool = True


class DataPosition:
    """Tracks the position in the data during a `fit`, and keeps it for a checkpoint that is saved later.

    `reads_in_step` and `skips_batches` are those of `TrainingState`.
    """

    def __init__(
        self,
        trainer: Trainer,
        reads_in_step: Callable[[], bool],
        skips_batches: Callable[[], bool],
        undo: ExitStack,
    ) -> None:
        self._reads_in_step, self._skips_batches = reads_in_step, skips_batches
        self._stretch: _Stretch | None = None
        self._draw: Mapping[str, Any] | None = None
        self._saved: Mapping[str, Any] = {}
        self._saved_ranks = 0
        self._position: Mapping[str, Any] | None = None
        """The checkpoint's position, until the first epoch has begun."""
        self._is_dropped = False
        """Whether `on_load_checkpoint` has removed the loader's state or changed the count of batches."""
        self._first_order: Order | None = None
        """The sampler's order when Lightning first started the loader."""
        self._is_first_epoch = True
        self._start_loader: Callable[[Any], None] | None = None
        self._during_epoch = undo.enter_context(ExitStack())
        self._with_loader = undo.enter_context(ExitStack())
        loop = trainer.fit_loop
        hooks.wrap(loop, "run", "position", partial(self._on_fit, trainer), undo)
        hooks.wrap(loop, "setup_data", "position", partial(self._set_up_data, trainer), undo)
        hooks.wrap(loop.epoch_loop, "run", "position", self._run_epoch, undo)
        hooks.wrap(loop.epoch_loop, "reset", "position", partial(self._on_reset, trainer), undo)
        hooks.wrap(loop.epoch_loop, "on_run_start", "position", partial(self._on_epoch_start, trainer), undo)

    def load(self, ranks: list[Any], rank: int, world_size: int) -> None:
        """Take the states that the checkpoint's ranks have saved."""
        if ranks:
            self._saved, self._saved_ranks = ranks[rank if len(ranks) == world_size else 0], len(ranks)
            self._position = self._saved.get("position")

    def capture(self, trainer: Trainer, own: Mapping[str, Any], control: ControlPlane) -> dict[str, Any]:
        """Return the result of `capture_rank` with the position, which replaces the loader's own state.

        All ranks must call it, after a negotiation.
        """
        checksum = self._draw["checksum"] if self._draw else 0
        stretch, position = self._stretch, self._position
        highest, negated_lowest, is_unknown = control.maximum(
            [checksum, -checksum, not (stretch or position)]
        )
        progress: Any = trainer.fit_loop.epoch_loop.batch_progress.current
        if is_unknown:
            return dict(own)
        if stretch is not None and not own["epoch_is_over"]:
            # A checkpoint has no gradients, so the batches of an unfinished step are yet to be trained on.
            batches = progress.processed - progress.processed % trainer.accumulate_grad_batches
            read = max(0, batches - stretch.first_batch) * stretch.replicas * stretch.batch_size
            loaders = trainer.fit_loop._combined_loader
            position = {
                **{name: getattr(stretch, name) for name in ("replicas", "batch_size", "epoch", "pads")},
                "order": list(stretch.order),
                "draw": self._draw,
                "is_shared": highest == -negated_lowest,
                "seen": stretch.first_sample + read,
                "batches": progress.processed,
                "unstepped": progress.processed - batches,
                "has_loader_state": own["loaders"] != [],
                "workers": capture_workers_in_mid_epoch(loaders) if batches == progress.ready else [],
            }
        state = None if position or why_order_is_unknown(trainer) else OrderedLoader(trainer).sampler_state()
        return {**own, "loaders": [], "position": position, "sampler": state}

    def _on_fit(self, trainer: Trainer, run: hooks.Method) -> None:
        """Go back into an epoch that `max_steps` or `should_stop` cut short, and Lightning has counted."""
        loop, position = trainer.fit_loop, self._position
        epochs: Any = loop.epoch_progress
        if position is None:
            run()
            return
        is_counted = epochs.current.processed == position["epoch"] + 1
        if is_counted and self._reads_in_step() and not 0 <= loop.max_steps <= trainer.global_step:
            for tracker in (epochs.total, epochs.current):
                tracker.ready = tracker.started = position["epoch"] + 1
                tracker.processed = tracker.completed = position["epoch"]
            loop.restarting = True
        progress: Any = loop.epoch_loop.batch_progress.current
        lacks_state = position["has_loader_state"] and not loop._combined_loader_states_to_load
        self._is_dropped = lacks_state or progress.processed != position["batches"]
        run()

    def _set_up_data(self, trainer: Trainer, set_up: hooks.Method) -> None:
        """Lightning starts the loader here, before the position can be given to it."""
        with ExitStack() as meanwhile:

            def on_new_loaders(load_states: hooks.Method) -> None:
                load_states()
                self._with_loader.close()
                self._draw = None
                if self._reads_in_step() and why_order_is_unknown(trainer) is None:
                    loader = OrderedLoader(trainer)
                    self._first_order = loader.order
                    loader.record_draws(partial(setattr, self, "_draw"), self._with_loader)
                    if self._position:
                        loader.without_workers(meanwhile)

            loop = trainer.fit_loop
            hooks.wrap(loop, "_load_combined_loader_states", "position", on_new_loaders, meanwhile)
            set_up()

    def _run_epoch(self, run: hooks.Method, fetcher: Any) -> None:
        with self._during_epoch:
            run(fetcher)

    def _on_reset(self, trainer: Trainer, reset: hooks.Method) -> None:
        is_resuming = self._is_first_epoch and trainer.ckpt_path is not None
        obstacle, self._is_first_epoch = why_order_is_unknown(trainer), False
        loader = None if obstacle else OrderedLoader(trainer)
        self._stretch = None
        if loader is not None and self._reads_in_step():
            self._stretch = _Stretch(loader.order, loader.replicas, loader.batch_size, trainer.current_epoch)
        position, self._position = self._position, None
        if not is_resuming:
            if (
                loader is not None
                and trainer.current_epoch == 0
                and self._first_order not in (None, loader.order)
            ):
                self._start_loader = loader.start  # Lightning has started it before `set_epoch`
            reset()
            return
        obstacle, indices = obstacle or self._why_unusable(trainer, position), None
        if loader is not None and self._saved_ranks == trainer.world_size:
            loader.load_sampler_state(self._saved.get("sampler"))
        if loader is not None and position is not None and obstacle is None:
            indices = loader.indices(Order(*position["order"]), position["draw"])
            obstacle = None if indices else "the sampler does not give the same order again"
        if position is not None and self._reads_in_step() and not _agree(trainer, obstacle):
            obstacle = "the ranks' loaders differ"
        if position is not None and indices and obstacle is None:
            self._go_on(trainer, position, indices, reset)
        else:
            self._go_on_without_position(trainer, loader, str(obstacle), reset)

    def _why_unusable(self, trainer: Trainer, position: Mapping[str, Any] | None) -> str | None:
        if not self._reads_in_step():
            return f"the ranks of {type(trainer.strategy).__name__} do not read their data in step"
        if position is None or self._is_dropped or not trainer.fit_loop.epoch_loop.restarting:
            return "the checkpoint does not record it"
        loader = OrderedLoader(trainer)
        is_same_world = (self._saved_ranks, position["replicas"]) == (trainer.world_size, loader.replicas)
        if not position["is_shared"] and not is_same_world:
            return "each rank's sampler drew another order, which `seed_everything` prevents"
        before, now = Order(*position["order"]).length, loader.order.length
        return None if before == now else f"the dataset had {before} samples and now has {now}"

    def _go_on(
        self, trainer: Trainer, position: Mapping[str, Any], indices: list[Any], reset: hooks.Method
    ) -> None:
        loop, loader, self._draw = trainer.fit_loop, OrderedLoader(trainer), position["draw"]
        order, seen, sizes = Order(*position["order"]), position["seen"], (loader.replicas, loader.batch_size)
        is_same_size = sizes == (position["replicas"], position["batch_size"])
        pads = is_same_size and position["pads"]
        batches, left = loader.batches_after(indices, seen, pads)
        # `limit_train_batches` ends the epoch as far into the order as it would without a resume.
        left = max(0, min(left, int(loop.max_batches) - seen // math.prod(sizes)))
        first = int(loop.max_batches) - left
        if left:  # Lightning derives the accumulation windows from the count
            first -= first % trainer.accumulate_grad_batches
        self._stretch = _Stretch(order, *sizes, position["epoch"], seen, first, pads)
        with ExitStack() as meanwhile:  # or Lightning would compare the old count to the new length, and warn
            override_on(loop, "max_batches", math.inf, meanwhile)
            progress = loop.epoch_loop.batch_progress.current
            is_same_count = is_same_size and progress.ready == first == progress.processed  # type: ignore[attr-defined]
            reset()
        if not is_same_count or not left:
            _count_from(trainer, first, position["unstepped"])
        if first + left != loop.max_batches:
            _shorten_epoch(trainer, first + left, self._during_epoch)
        workers = position["workers"] if is_same_size and self._saved_ranks == trainer.world_size else []

        def start_loader(fetcher: Any) -> None:
            loader.start(fetcher, own := batches[:left], workers)
            fetcher.length, fetcher.done = first + len(own), not own

        self._start_loader = start_loader

    def _go_on_without_position(
        self, trainer: Trainer, loader: OrderedLoader | None, obstacle: str, reset: hooks.Method
    ) -> None:
        """Leave the position to a loader's own state, a `Replay` or the strategy, or else start over."""
        loop: Any = trainer.fit_loop
        progress, saved = loop.epoch_loop.batch_progress, self._saved
        done = 0 if progress.is_last_batch else progress.current.processed
        with ExitStack() as meanwhile:
            if saved.get("epoch_is_over"):  # at another length, Lightning would warn that it is not
                override_on(loop, "max_batches", math.inf, meanwhile)
            reset()
        first = progress.current.ready
        stateful = [hasattr(each, "load_state_dict") for each in loop._combined_loader.flattened]
        is_same_world = self._saved_ranks in (0, trainer.world_size)
        # Without our states, or with one that could not be sent, Lightning gives all ranks that of rank 0.
        has_states = is_same_world and any(stateful) and saved.get("loaders") != []
        is_replayed = is_same_world and bool(saved.get("replay"))
        goes_on = first and ((has_states and all(stateful)) or is_replayed or self._skips_batches())
        if goes_on:
            self._stretch = None
            now = describe_batching(trainer)
            is_same = saved["batching"] == now if "batching" in saved else is_same_world
            is_same = is_same and (saved.get("position") or {}).get("pads", True)  # or it was dealt out anew
            outcome = "" if is_same else _SKIPPED.format(first=first)
        else:
            self._stretch = self._stretch and self._stretch._replace(first_batch=first)
            if loader is not None and (done or not saved or saved.get("position")):
                self._start_loader = loader.start  # it has begun without workers, or in the order of epoch 0
            is_in_epoch = loop.epoch_loop.restarting
            outcome = _describe_restart(first, loop.max_batches, has_states) if is_in_epoch else _CUT_SHORT
        if done and outcome and trainer.is_global_zero:
            by = f" by {self._saved_ranks} ranks" if self._saved_ranks > 1 else ""
            warnings.warn(
                f"The checkpoint was saved in mid-epoch{by}, after {done} batches, and its position in the "
                f"data cannot be restored, because {obstacle}. {outcome} To avoid that, resume from the end "
                "of an epoch.",
                stacklevel=1,
            )

    def _on_epoch_start(self, trainer: Trainer, start: hooks.Method, fetcher: Any) -> None:
        start_loader, self._start_loader = self._start_loader, None
        if start_loader is not None:
            start_loader(fetcher)
        start(fetcher)
        loop = trainer.fit_loop.epoch_loop
        if self._stretch and self._stretch.first_sample and loop.done and loop._num_ready_batches_reached():
            # No batch is left at the new size, so do what Lightning does after an epoch's last.
            loop.batch_progress.is_last_batch = True
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
            loop._batches_that_stepped -= 1
            loop.on_advance_end(fetcher)


def _describe_restart(first: int, length: float, some_go_on: bool) -> str:
    which = "Each loader without `state_dict`" if some_go_on else "The loader"
    repeated = f"{which} starts from its beginning, so the samples of those batches may be repeated."
    if length == math.inf or not first:
        return repeated
    return (
        f"{repeated} The epoch still ends at batch {length}, so the loader's last {min(first, length)} "
        "batches are missed."
    )


def _agree(trainer: Trainer, obstacle: str | None) -> bool:
    """Return whether all ranks have this obstacle, or none and one size of batch and dataset."""
    loader = None if obstacle else OrderedLoader(trainer)
    own = obstacle if loader is None else (loader.order.length, loader.batch_size)
    return trainer.strategy.reduce_boolean_decision(trainer.strategy.broadcast(own) == own, all=True)


def _count_from(trainer: Trainer, first: int, repeated: int) -> None:
    """Make batch `first` the next, with nothing left to finish. The last `repeated` batches do not count."""
    loop = trainer.fit_loop.epoch_loop
    progress: Any = loop.batch_progress
    for tracker, count in ((progress.total, progress.total.processed - repeated), (progress.current, first)):
        tracker.ready = tracker.started = tracker.processed = tracker.completed = count
    progress.is_last_batch = loop.restarting = False
    is_automatic = trainer.lightning_module.automatic_optimization
    loop._batches_that_stepped = trainer.global_step if is_automatic else progress.total.completed


def _shorten_epoch(trainer: Trainer, length: int, undo: ExitStack) -> None:
    """End this epoch after `length` batches, and keep a validation that is due at its end."""
    loop, every = trainer.fit_loop, trainer.val_check_batch
    if trainer.check_val_every_n_epoch is not None and every is not None and every > length:
        override_on(trainer, "val_check_batch", length, undo)
    elif every is not None and isinstance(trainer.val_check_interval, float):
        override_on(trainer, "val_check_batch", max(1, int(length * trainer.val_check_interval)), undo)
    override_on(loop, "max_batches", length, undo)
