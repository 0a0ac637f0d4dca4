"""One elastic `fit`: join, train, and end together with whoever is left."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning_dp.comm.control import ControlPlane, Intent
from lightning_dp.replicas.elastic.ledger import FINISHED, Ask
from lightning_dp.replicas.elastic.rounds import ElasticRounds, News
from lightning_dp.replicas.global_view import Replacements
from lightning_dp.strategies._lightning import Trainer
from lightning_dp.strategies.diloco.elastic import handover, office
from lightning_dp.strategies.diloco.elastic.data import TwinWatch
from lightning_dp.strategies.diloco.elastic.ending import Ending, Passed
from lightning_dp.strategies.diloco.elastic.skipping import Skipping
from lightning_dp.strategies.diloco.run import BaseRun
from lightning_dp.strategies.patches import override_on

if TYPE_CHECKING:
    from lightning_dp.strategies.diloco.elastic.strategy import ElasticStrategy


class ElasticRun(BaseRun[ElasticRounds, Replacements]):
    def __init__(self, trainer: Trainer, strategy: "ElasticStrategy", undo: ExitStack) -> None:
        assert strategy._control is not None
        self._strategy = strategy
        self._control: ControlPlane = strategy._control
        self._saves: list[Any] = []
        self._ending = Ending(trainer, strategy, self, undo)
        self._has_trained = self._is_last_epoch = False
        self._logged_at = -1
        self.twins = TwinWatch()
        self._mark = self._seconds = 0.0
        super().__init__(trainer, partial(strategy._new_elastic_rounds, self), undo)
        self.skipping = Skipping(trainer, self._control, lambda: self.rounds, undo)
        fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        override_on(loop, "advance", partial(self._advance, loop.advance), undo)
        override_on(loop, "on_advance_end", partial(self._end_batch, loop.on_advance_end), undo)
        override_on(fit_loop, "on_advance_end", partial(self._end_epoch, fit_loop.on_advance_end), undo)
        for saver in office.savers(trainer):
            for name, saves in (
                ("_save_topk_checkpoint", saver.save_top_k),
                ("_save_last_checkpoint", saver.save_last),
            ):
                if saves:
                    override_on(saver, name, partial(self._in_view, getattr(saver, name)), undo)

    @property
    def writes(self) -> bool:
        return self._ending.saves_alone or self._strategy._venue.is_writer

    def start(self) -> None:
        trainer = self._trainer
        self.rounds.keeper = keeper = self._strategy._keeper
        if keeper is not None and (batches := trainer.fit_loop.max_batches) < math.inf:
            keeper.beat.batches = int(batches)
        self.rounds.start(
            self.rounds.clock or self._first_clock(), trainer.global_step, self._strategy._describe(trainer)
        )
        if self.rounds.news.exit:
            self._ending.stop()
        self.note_saves()

    def forget(self) -> None:
        self.rounds, self.view = self._new_rounds(), None

    # What the rounds call

    def capture(self) -> Any:
        return handover.capture(self._trainer, self._strategy._whole_optimizer_state)

    def on_joined(self, captured: Any) -> None:
        captured, load = self._control.share(captured), self._strategy._load_optimizer_state
        if captured is not None and self.rounds.is_behind:
            self.skipping.on_arrival = partial(handover.restore, self._trainer, captured, load)

    def on_diverged(self) -> None:
        self._strategy._clean_optimizers()

    def on_news(self, news: News) -> None:
        if self.rounds.keeper is not None:
            self.twins.compare(self.rounds.keeper)
        if news.is_writer != self._strategy._venue.is_writer:
            self.set_writer(news.is_writer)

    def set_writer(self, is_writer: bool) -> None:
        self._strategy._venue.is_writer = is_writer
        office.tell_lightning(self._trainer)
        if is_writer:
            self.adopt_notes()
            office.keep_earlier_logs(self._trainer)

    # Training

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        loop: Any = self._trainer.fit_loop
        self._is_last_epoch = 0 <= loop.max_epochs <= loop.epoch_progress.current.processed + 1
        self._mark, self._has_trained = self._working_time(), False
        advance(fetcher)
        self._seconds += (self._working_time() - self._mark) * self._has_trained

    def _working_time(self) -> float:
        return time.perf_counter() - self.rounds.traffic.seconds_blocked

    def _after_batch(self, has_learnt: bool, has_stepped: bool) -> None:
        rounds, self._has_trained = self.rounds, True
        rounds.note_batch(has_learnt and not self._control.idle)
        if has_stepped:
            now, self.skipping.has_stepped_in_epoch = self._working_time(), True
            seconds, self._seconds, self._mark = self._seconds + now - self._mark, 0.0, now
            if rounds.tick(self._trainer.global_step, seconds):
                self._log_round()

    def _log_round(self) -> None:
        if self._logged_at != self.rounds.clock:
            news, self._logged_at = self.rounds.news, self.rounds.clock
            self._log(self.rounds.traffic, {"replica_drift": news.drift, "replicas": float(news.replicas)})

    def _is_done(self) -> bool:
        """Whether the last batch has been trained, though its hooks may be yet to come."""
        fit_loop: Any = self._trainer.fit_loop
        batches = fit_loop.epoch_loop.batch_progress.current
        is_last_batch = (
            fit_loop.epoch_loop._num_ready_batches_reached() and batches.processed == batches.ready
        )
        return self._has_reached_max_steps() or (self._is_last_epoch and is_last_batch)

    def _has_reached_max_steps(self) -> bool:
        return 0 <= self._trainer.max_steps <= self._trainer.global_step

    def _wants_to_stop(self) -> bool:
        return self._trainer.should_stop and self._trainer.fit_loop._can_stop_early

    def _finish_if_due(self, otherwise: Ask = Ask.NOTHING) -> None:
        """Before the last validation and checkpoint, so that they have the final model."""
        rounds = self.rounds
        ask = Ask(
            rounds.agree(Ask.DONE if self._is_done() else Ask.STOP if self._wants_to_stop() else otherwise)
        )
        if rounds.keeper is not None and self._has_reached_max_steps():
            rounds.keeper.beat.batches = sys.maxsize  # no replica goes on, whatever data it has
        while ask and not rounds.is_over:
            if rounds.attend(ask):
                self._log_round()

    def _open_view(self) -> Replacements:
        self._finish_if_due()
        return self.rounds.view()

    @contextmanager
    def global_model(self) -> Iterator[None]:
        if self._trainer.interrupted or not self.rounds.is_started:  # the keeper has left, or has yet to join
            yield
            return
        with super().global_model():
            yield

    def _save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        super()._save(lambda: save(*args, **kwargs) if self.writes else None)

    def _in_view(self, choose_and_save: Callable[..., None], *args: Any) -> None:
        """A look may make this replica the writer, which a callback must know before it names a file."""
        with self.global_model():
            choose_and_save(*args)

    def note_saves(self) -> None:
        keeper, saves = self.rounds.keeper, [self.writes, *office.saves_so_far(self._trainer)]
        if keeper is not None and saves != self._saves:
            self._saves = saves
            keeper.leave_notes(office.write_notes(self._trainer) if self.writes else None)

    def adopt_notes(self) -> None:
        keeper = self.rounds.keeper
        self._control.meet(Intent.SYNC_BUFFERS)
        office.adopt_notes(
            self._trainer, self._control.share(keeper and keeper.roll.notes_of(keeper.record.run))
        )

    # The end

    def _end_batch(self, end: Callable[[Any], None], fetcher: Any) -> None:
        rounds, loop = self.rounds, self._trainer.fit_loop
        if rounds.news.outcome and self._has_trained:  # the batch's hooks may have moved the final model
            rounds.attend(Ask.ANSWER)
        if self._is_done():
            self._finish_if_due()
        elif rounds.news.outcome == FINISHED and not rounds.is_behind:
            self._trainer.should_stop = True
        end(fetcher)
        self._at_boundary(not loop._should_accumulate() and not loop.epoch_loop.done)

    def _end_epoch(self, end: Callable[[], None]) -> None:
        end()
        self._at_boundary(True)

    def _at_boundary(self, can_resume_from_here: bool) -> None:
        self.note_saves()
        rounds = self.rounds
        if can_resume_from_here and rounds.is_over and (rounds.news.exit or not rounds.is_behind):
            self._ending.stop()

    def _end_training(self, call_hooks: Callable[[], None]) -> None:
        self._close_view()
        self._finish_if_due(otherwise=Ask.DONE)
        self._ending.stop()
        call_hooks()
        self._ending.say_farewell()

    def _fit(self, run: Callable[[], None]) -> None:
        try:
            run()
        except Passed:
            self._trainer.fit_loop._restarting = False
        if not self.rounds.is_started:  # the checkpoint was complete, as it may be for a restarted replica
            self._strategy._venue.fits += 1
