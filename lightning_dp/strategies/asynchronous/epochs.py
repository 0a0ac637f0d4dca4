"""What an epoch is: its length, the portions of data that it has left, and the threads that serve it."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from lightning_dp.comm.control import Intent
from lightning_dp.replicas.versions.ledger import Ledger, Rules, Update
from lightning_dp.replicas.versions.member import Member
from lightning_dp.replicas.versions.plane import VersionPlane
from lightning_dp.replicas.versions.supply import OwnData, SharedData
from lightning_dp.strategies._lightning import Trainer
from lightning_dp.strategies.asynchronous import limits
from lightning_dp.strategies.asynchronous.portions import Portions
from lightning_dp.strategies.lockstep.lengths import adopt_length
from lightning_dp.strategies.patches import override_on

_SECONDS_TO_JOIN = 5.0


class Epochs:
    """Make it before the module's `setup`, which may already ask for `estimated_stepping_batches`."""

    def __init__(self, trainer: Trainer, plane: VersionPlane, rules: Rules, undo: ExitStack) -> None:
        self.portions = Portions(trainer)
        self.saved: Mapping[str, Any] = {}
        """From `state_dict`, for the first epoch after a resume."""
        self._trainer, self._plane, self._rules, self._undo = trainer, plane, rules, undo
        self._is_shared = False
        self._used = bytearray()
        """For shared data, whether each portion has entered the model."""
        self._member: Member | None = None
        self._loop = loop = trainer.fit_loop
        set_up = loop.setup_data

        def set_up_data() -> None:
            fetcher = loop._data_fetcher
            set_up()
            if loop._data_fetcher is not fetcher:
                limits.require_batches(loop._data_fetcher)
                self._survey()

        override_on(loop, "setup_data", set_up_data, undo)
        undo.callback(self._join, _SECONDS_TO_JOIN)

    def serve(self, new_member: Callable[[Ledger | None], Member]) -> None:
        """Call it last: other overrides of the epoch's start must see this rank's own place in its data."""
        loop = self._loop.epoch_loop
        run, start = loop.run, loop.on_run_start

        def on_start(fetcher: Any) -> None:
            self._survey()
            place = loop.batch_progress.current
            saved, self.saved = self.saved if self.saved.get("of") == self._identity() else {}, {}
            taken = saved["taken"][self._plane.rank] if saved and place.ready else place.ready
            with ExitStack() as meanwhile:
                override_on(place, "ready", taken, meanwhile)
                start(fetcher)
            self.portions.start_epoch(taken)
            self._join()
            ledger = self._new_ledger(fetcher, saved)
            self._plane.member = self._member = new_member(ledger)

        def run_epoch(fetcher: Any) -> None:
            try:
                run(fetcher)
                self._plane.meet(Intent.END_OF_EPOCH)
            finally:
                member, self._plane.member = self._plane.member, None
                self.portions.end_epoch()
                if member is not None:
                    member.leave()
            if member is not None:
                member.join()
                member.check()

        override_on(loop, "on_run_start", on_start, self._undo)
        override_on(loop, "run", run_epoch, self._undo)

    def note(self, update: Update) -> None:
        for portion in update.portions if self._used else ():
            self._used[portion] = 1

    def state_dict(self) -> dict[str, Any]:
        """Call it on all ranks, after a meeting."""
        if self._rules.is_synchronous:
            return {}
        place = {"of": self._identity(), "taken": self._plane.share_all(self.portions.taken)}
        used = self._used.translate(bytes.maketrans(b"\0\1", b"01")).decode()
        return place | {"used": used} if self._plane.rank == 0 else place

    def _join(self, seconds: float | None = None) -> None:
        if self._member is not None:
            self._member.join(seconds)

    def _identity(self) -> str:
        trainer = self._trainer
        sizes = (trainer.accumulate_grad_batches, trainer.num_training_batches, trainer.global_step)
        return repr((self._rules.world_size, self._rules.quorum, self._is_shared, *sizes))

    def _survey(self) -> None:
        """Find out whether the data is shared. Then backup workers, whose steps are smaller, take more."""
        trainer, rules = self._trainer, self._rules
        self._plane.meet(Intent.SET_UP)
        first, *others = self._plane.share_all(self.portions.describe_shards())
        self._is_shared = not rules.is_synchronous and first is not None and all(o == first for o in others)
        if self._is_shared and rules.backup_workers:
            size, limit = trainer.accumulate_grad_batches, trainer.limit_train_batches
            length = math.ceil(self._portions_in_all() / rules.quorum) * size
            length = min(length, limit) if isinstance(limit, int) else length
            if length != self._loop.max_batches:
                adopt_length(trainer, length)

    def _portions_in_all(self) -> int:
        fetcher: Any = self._loop._data_fetcher
        return self._rules.world_size * math.ceil(fetcher.length / self._trainer.accumulate_grad_batches)

    def _new_ledger(self, fetcher: Any, saved: Mapping[str, Any]) -> Ledger | None:
        """Rank 0 has it, and the record of the portions that have been used."""
        trainer, rules = self._trainer, self._rules
        size, ready = trainer.accumulate_grad_batches, self._loop.epoch_loop.batch_progress.current.ready
        length = self._loop.max_batches
        updates = length if length == math.inf else max(0, math.ceil(length / size) - ready // size)
        limit = math.inf if trainer.max_steps < 0 else trainer.max_steps - trainer.global_step
        if self._is_shared and not trainer.is_global_zero:
            return None
        if self._is_shared:
            total = self._portions_in_all()
            self._used = bytearray(portion < ready // size * rules.quorum for portion in range(total))
            if saved and ready and len(saved["used"]) == total:
                self._used = bytearray(flag == "1" for flag in saved["used"])
            left = [portion for portion, is_used in enumerate(self._used) if not is_used]
            return Ledger(rules, SharedData(left, rules.world_size, not ready), updates, len(left), limit)
        own = (
            None
            if fetcher.length is None
            else max(0, math.ceil((fetcher.length - self.portions.taken) / size))
        )
        self._plane.meet(Intent.SET_UP)
        counts = [math.inf if count is None else count for count in self._plane.share_all(own)]
        if not trainer.is_global_zero:
            return None
        if rules.window and updates <= limit and updates < math.inf:
            limits.warn_of_private_data()
        return Ledger(rules, OwnData(counts), updates, sum(counts) if rules.window else math.inf, limit)
