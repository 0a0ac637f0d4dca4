"""Drive an elastic DiLoCo replica from Lightning's loop: join, train, catch up, and shut down."""

import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn, Protocol

from torch.optim import Optimizer

from lightning_dp._compat.lightning import (
    DataLoaderIterDataFetcher,
    ModelCheckpoint,
    SIGTERMException,
    Trainer,
)
from lightning_dp.comm.control import ControlPlane, Notice, Op
from lightning_dp.comm.errors import PeersLostError
from lightning_dp.diloco.elastic.coordinator import Coordinator, await_others, await_writer
from lightning_dp.diloco.elastic.membership import FINISHED, REQUEUED, SIGNALLED, Ask
from lightning_dp.diloco.elastic.rounds import ElasticRounds, RunStatus
from lightning_dp.diloco.rounds import TemporaryWeights
from lightning_dp.loop import hooks
from lightning_dp.loop.diloco.fit import DiLoCoFit
from lightning_dp.loop.diloco.inner_state import capture_for_joiner, restore_from_peer
from lightning_dp.loop.diloco.rendezvous import (
    DuplicateDataCheck,
    Rendezvous,
    adopt_notes,
    keep_earlier_logs,
    save_again,
    savers,
    saves_so_far,
    update_rank_zero_only,
    write_notes,
)
from lightning_dp.loop.stopping import preempt, replace_saves_on_exception, save_for_resume, terminated

_log = logging.getLogger(__name__)


class ElasticReplica(Protocol):
    """What an elastic fit needs from its strategy."""

    coordinator: Coordinator | None

    @property
    def control(self) -> ControlPlane: ...
    @property
    def rendezvous(self) -> Rendezvous: ...
    def new_rounds(self, fit: "ElasticFit") -> ElasticRounds: ...
    def describe(self, trainer: Trainer) -> list[str]: ...
    def whole_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]: ...
    def load_optimizer_state(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None: ...
    def clean_optimizers(self) -> None: ...
    def wait_for_saves(self) -> None: ...
    def end_stuck_children(self) -> None: ...
    def close_coordinator(self) -> None: ...


class ElasticFit(DiLoCoFit[ElasticRounds, TemporaryWeights]):
    """One `fit` of an elastic replica. `ElasticRounds` reports joins and the run's status to it."""

    def __init__(self, trainer: Trainer, replica: ElasticReplica, undo: ExitStack) -> None:
        self._replica = replica
        self._control: ControlPlane = replica.control
        self._saves: list[Any] = []
        self._shutdown = _Shutdown(trainer, replica, self, undo)
        self._has_trained = self._is_last_epoch = False
        self._logged_at = -1
        self.duplicate_check = DuplicateDataCheck()
        self._timer_start = self._seconds = 0.0
        super().__init__(trainer, partial(replica.new_rounds, self), undo)
        self.fast_forward = FastForward(trainer, self._control, lambda: self.rounds, undo)
        fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        hooks.wrap(loop, "advance", "elastic", self._advance, undo)
        hooks.wrap(loop, "on_advance_end", "elastic", self._end_batch, undo)
        hooks.wrap(fit_loop, "on_advance_end", "elastic", self._end_epoch, undo)
        for saver in savers(trainer):
            for name, saves in (
                ("_save_topk_checkpoint", saver.save_top_k),
                ("_save_last_checkpoint", saver.save_last),
            ):
                if saves:
                    hooks.wrap(saver, name, "elastic", self._with_global_model, undo)

    @property
    def writes(self) -> bool:
        return self._shutdown.saves_alone or self._replica.rendezvous.is_writer

    def start(self) -> None:
        trainer = self._trainer
        self.rounds.coordinator = coordinator = self._replica.coordinator
        if coordinator is not None and (batches := trainer.fit_loop.max_batches) < math.inf:
            coordinator.heartbeat.batches = int(batches)
        self.rounds.start(
            self.rounds.clock or self._first_clock(), trainer.global_step, self._replica.describe(trainer)
        )
        if self.rounds.status.exit:
            self._shutdown.stop()
        self.note_saves()

    def forget(self) -> None:
        self.rounds, self.view = self._new_rounds(), None

    # What the rounds call

    def capture(self) -> Any:
        return capture_for_joiner(self._trainer, self._replica.whole_optimizer_state)

    def on_joined(self, captured: Any) -> None:
        captured, load = self._control.share(captured), self._replica.load_optimizer_state
        if captured is not None and self.rounds.is_behind:
            self.fast_forward.on_arrival = partial(restore_from_peer, self._trainer, captured, load)

    def on_diverged(self) -> None:
        self._replica.clean_optimizers()

    def on_status(self, status: RunStatus) -> None:
        if self.rounds.coordinator is not None:
            self.duplicate_check.compare(self.rounds.coordinator)
        if status.is_writer != self._replica.rendezvous.is_writer:
            self.set_writer(status.is_writer)

    def set_writer(self, is_writer: bool) -> None:
        self._replica.rendezvous.is_writer = is_writer
        update_rank_zero_only(self._trainer)
        if is_writer:
            self.adopt_notes()
            keep_earlier_logs(self._trainer)

    # Training

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        loop: Any = self._trainer.fit_loop
        self._is_last_epoch = 0 <= loop.max_epochs <= loop.epoch_progress.current.processed + 1
        self._timer_start, self._has_trained = self._working_time(), False
        advance(fetcher)
        self._seconds += (self._working_time() - self._timer_start) * self._has_trained

    def _working_time(self) -> float:
        return time.perf_counter() - self.rounds.traffic.seconds_blocked

    def _after_batch(self, has_learnt: bool, has_stepped: bool) -> None:
        rounds, self._has_trained = self.rounds, True
        rounds.note_batch(has_learnt and not self._control.idle)
        if has_stepped:
            now, self.fast_forward.has_stepped_in_epoch = self._working_time(), True
            seconds, self._seconds, self._timer_start = self._seconds + now - self._timer_start, 0.0, now
            if rounds.tick(self._trainer.global_step, seconds):
                self._log_round()

    def _log_round(self) -> None:
        if self._logged_at != self.rounds.clock:
            status, self._logged_at = self.rounds.status, self.rounds.clock
            self._log(
                self.rounds.traffic, {"replica_drift": status.drift, "replicas": float(status.replicas)}
            )

    def _is_done(self) -> bool:
        """Return whether the last batch has been trained, though its hooks may be yet to come."""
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
        """Run the final round before the last validation and checkpoint, which need the final model."""
        rounds = self.rounds
        ask = Ask(
            rounds.agree(Ask.DONE if self._is_done() else Ask.STOP if self._wants_to_stop() else otherwise)
        )
        if rounds.coordinator is not None and self._has_reached_max_steps():
            rounds.coordinator.heartbeat.batches = sys.maxsize  # no replica goes on, whatever data it has
        while ask and not rounds.is_over:
            if rounds.ask_and_wait(ask):
                self._log_round()

    def _open_view(self) -> TemporaryWeights:
        self._finish_if_due()
        return self.rounds.view()

    @contextmanager
    def global_model(self) -> Iterator[None]:
        # After an interruption the coordinator has left, and before the start it has yet to join.
        if self._trainer.interrupted or not self.rounds.is_started:
            yield
            return
        with super().global_model():
            yield

    def _save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        super()._save(lambda: save(*args, **kwargs) if self.writes else None)

    def _with_global_model(self, choose_and_save: Callable[..., None], *args: Any) -> None:
        """Opening the view may make this replica the writer, so do it before a callback names a file."""
        with self.global_model():
            choose_and_save(*args)

    def note_saves(self) -> None:
        coordinator, saves = self.rounds.coordinator, [self.writes, *saves_so_far(self._trainer)]
        if coordinator is not None and saves != self._saves:
            self._saves = saves
            coordinator.leave_notes(write_notes(self._trainer) if self.writes else None)

    def adopt_notes(self) -> None:
        coordinator = self.rounds.coordinator
        self._control.negotiate(Op.SYNC_BUFFERS)
        notes = coordinator and coordinator.membership.notes_of(coordinator.record.run)
        adopt_notes(self._trainer, self._control.share(notes))

    # The end

    def _end_batch(self, end: Callable[[Any], None], fetcher: Any) -> None:
        rounds, loop = self.rounds, self._trainer.fit_loop
        if rounds.status.outcome and self._has_trained:  # the batch's hooks may have changed the final model
            rounds.ask_and_wait(Ask.ANSWER)
        if self._is_done():
            self._finish_if_due()
        elif rounds.status.outcome == FINISHED and not rounds.is_behind:
            self._trainer.should_stop = True
        end(fetcher)
        self._at_boundary(not loop._should_accumulate() and not loop.epoch_loop.done)

    def _end_epoch(self, end: Callable[[], None]) -> None:
        end()
        self._at_boundary(True)

    def _at_boundary(self, can_resume_from_here: bool) -> None:
        self.note_saves()
        rounds = self.rounds
        if can_resume_from_here and rounds.is_over and (rounds.status.exit or not rounds.is_behind):
            self._shutdown.stop()

    def _end_training(self, call_hooks: Callable[[], None]) -> None:
        self._close_view()
        self._finish_if_due(otherwise=Ask.DONE)
        self._shutdown.stop()
        call_hooks()
        self._shutdown.leave_together()

    def _fit(self, run: Callable[[], None]) -> None:
        try:
            run()
        except _FitAlreadyFinished:
            self._trainer.fit_loop._restarting = False
        if not self.rounds.is_started:  # the checkpoint was complete, as it may be for a restarted replica
            self._replica.rendezvous.fits += 1


class _Shutdown:
    """Ends an elastic `fit`: together with the other replicas, or alone and with the reason."""

    def __init__(self, trainer: Trainer, replica: ElasticReplica, run: "ElasticFit", undo: ExitStack) -> None:
        self._trainer, self._replica, self._run, self._undo = trainer, replica, run, undo
        self._control: ControlPlane = replica.control
        self.saves_alone = False
        """Whether this replica is cut off, and saves though it may not be the writer."""

    def leave_together(self, stop: BaseException | None = None) -> None:
        """Wait until the writer's files exist, saving them here if it was lost, and learn their names."""
        coordinator, rendezvous = self._run.rounds.coordinator, self._replica.rendezvous
        self._finish_saving()
        if self._from_first_rank(coordinator and await_writer(coordinator)):
            self._run.set_writer(True)
            if stop is None:
                save_again(self._trainer)
            else:
                save_for_resume(self._trainer, stop)
            self._finish_saving()
        if coordinator is not None:
            await_others(coordinator)
        rendezvous.run, rendezvous.saves = self._from_first_rank(coordinator and coordinator.record.run), 0
        if not self._run.writes:
            self._run.adopt_notes()
        self._replica.end_stuck_children()
        self._replica.close_coordinator()
        self._replica.rendezvous.fits += 1

    def _finish_saving(self) -> None:
        self._replica.wait_for_saves()
        self._run.note_saves()

    def _from_first_rank(self, value: Any) -> Any:
        self._control.negotiate(Op.SYNC_BUFFERS)
        return self._control.share(value)

    def stop(self) -> None:
        """Act on the run's outcome. It returns only if that is a normal end."""
        trainer, status = self._trainer, self._run.rounds.status
        if status.exit:
            self._exit(*status.exit)
        elif status.outcome not in (FINISHED, SIGNALLED, REQUEUED):
            path = save_for_resume(trainer, stop := PeersLostError(status.outcome))
            saved = f"as '{path}'" if self._run.writes else "by the replica that writes checkpoints"
            self.leave_together(stop)
            self._raise(
                PeersLostError(f"The run has {status.outcome}. Step {trainer.global_step} is saved {saved}.")
            )
        elif status.outcome != FINISHED and not trainer.fit_loop.done:
            notice = Notice.TERMINATE if status.outcome == SIGNALLED else Notice.REQUEUE
            self._control.agreed_notices |= notice
            try:
                preempt(trainer, self._control, notice)
            except SIGTERMException as termination:
                self.leave_together(termination)
                raise
            self.leave_together(SIGTERMException())
            self._raise(SIGTERMException())

    def _exit(self, how: str, text: str) -> NoReturn:
        trainer, rendezvous = self._trainer, self._replica.rendezvous
        name = f"Replica {rendezvous.slot}"
        if how == "cut off" and self._run.rounds.has_joined:
            # It cannot know whether the others go on, so it must not overwrite their files.
            file = f"replica_{rendezvous.slot}_step_{trainer.global_step}.ckpt"
            path, self.saves_alone = os.path.join(trainer.default_root_dir, file), True
            trainer.save_checkpoint(path)
            self._replica.wait_for_saves()
            self._raise(PeersLostError(f"{name} stops, since {text}. Its model is saved as '{path}'."))
        if how == "cut off":
            self._raise(PeersLostError(f"{name} cannot join the others, since {text}."))
        if how == "left":
            _log.warning("%s leaves after a signal. %s", name, text)
            self._raise(terminated())  # an exit status of 0 would say that the run has finished
        if how == "passed" and not self._run.rounds.has_joined:
            _log.warning("%s skips a call of `fit`. %s", name, text)
            self._replica.close_coordinator()
            rendezvous.fits += 1
            raise _FitAlreadyFinished
        if how == "missed" and not text:
            # If `fit` returned, the script would go on with a model that is not the run's.
            _log.warning("%s exits: the run has finished without it.", name)
            self._raise(SystemExit(0))
        self._raise(
            PeersLostError(f"{name} cannot take part: the run has {text}." if how == "missed" else text)
        )

    def _raise(self, error: BaseException) -> NoReturn:
        replace_saves_on_exception(self._trainer, lambda *_: None, self._undo)
        raise error


class _FitAlreadyFinished(Exception):
    """The other replicas have finished this call of `fit`. A later call will fetch their weights."""


class FastForward:
    """Brings a replica that is behind to the run's current step, through iterations without training.

    Counters and schedules advance as they would have. A replica that is merely slow still validates and saves
    on its way, and so trains at least once in each epoch. One that joins runs no hooks, and reads past the
    batches of its slot.
    """

    def __init__(
        self, trainer: Trainer, control: ControlPlane, rounds: Callable[[], ElasticRounds], undo: ExitStack
    ) -> None:
        self.on_arrival: Callable[[], object] | None = None
        """A joining replica calls this when it reaches the step at which its peer's state was taken."""
        self.has_stepped_in_epoch = False
        self.rereads = False
        """Whether a resumed loader is at its beginning, and not where the checkpoint left it."""
        self._trainer, self._control, self._rounds = trainer, control, rounds
        self._is_joining = self._has_just_arrived = False
        fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        hooks.wrap(loop, "advance", "fast_forward", self._advance, undo)
        hooks.wrap(loop, "on_run_start", "fast_forward", self._on_epoch_start, undo)
        hooks.wrap(loop, "on_advance_end", "fast_forward", self._on_batch_end, undo)
        hooks.wrap(fit_loop, "on_advance_end", "fast_forward", self._on_epoch_end, undo)

    def _on_epoch_start(self, start: hooks.Method, fetcher: Any) -> None:
        done = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        if self.rereads and done and not isinstance(fetcher, DataLoaderIterDataFetcher):
            iter(fetcher)
            for _ in range(done):
                fetcher.fetched -= next(fetcher, None) is not None  # Lightning is about to count them
        self.rereads = self.has_stepped_in_epoch = False
        start(fetcher)

    def _advance(self, train: hooks.Method, fetcher: Any) -> None:
        self._is_joining, self._has_just_arrived = self.on_arrival is not None, False
        if self._rounds().is_behind and (self._is_joining or self.has_stepped_in_epoch):
            self._skip(fetcher)
        else:
            train(fetcher)

    def _skip(self, fetcher: Any) -> None:
        trainer = self._trainer
        loop: Any = trainer.fit_loop.epoch_loop
        progress = loop.batch_progress
        progress.is_last_batch = self._skip_batch(fetcher)
        loop.val_loop.restarting = False
        progress.increment_ready()
        progress.increment_started()
        has_stepped = not loop._should_accumulate()
        if has_stepped:
            self._count_step()
        if self.on_arrival is not None and not self._rounds().is_behind:
            arrive, self.on_arrival = self.on_arrival, None
            arrive()
            self._has_just_arrived = True
            trainer.fit_loop._restarting = False  # or a plateau scheduler would miss this epoch
        progress.increment_processed()
        loop.update_lr_schedulers("step", update_plateau_schedulers=False)
        if loop._num_ready_batches_reached():
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        for saver in trainer.checkpoint_callbacks if has_stepped and not self._is_joining else ():
            if isinstance(saver, ModelCheckpoint):
                saver.on_train_batch_end(trainer, trainer.lightning_module, None, None, loop.batch_idx)
        progress.increment_completed()

    def _skip_batch(self, fetcher: Any) -> bool:
        """Skip a batch, and return whether it was the epoch's last."""
        fit_loop, rounds = self._trainer.fit_loop, self._rounds()
        left = fit_loop.max_batches - fit_loop.epoch_loop.batch_progress.current.ready
        if isinstance(fetcher, DataLoaderIterDataFetcher):  # only the module knows what a batch is
            return left <= 1
        if left == math.inf or fetcher.length is None:
            is_empty = next(fetcher, None) is None
            if self._control.unanimous(Op.END_OF_DATA, is_empty):
                raise StopIteration
            return self._control.unanimous(Op.LAST_BATCH, is_empty or fetcher.done)
        steps_left = math.ceil(left / self._trainer.accumulate_grad_batches)
        if self._is_joining and rounds.status.step - rounds.clock < steps_left and not rounds.is_over:
            next(fetcher, None)
        else:
            fetcher.fetched += 1
        return left <= 1

    def _count_step(self) -> None:
        trainer, rounds = self._trainer, self._rounds()
        loop: Any = trainer.fit_loop.epoch_loop
        if trainer.lightning_module.automatic_optimization:
            progress, steps = loop.automatic_optimization.optim_progress.optimizer.step, 1
        else:
            progress = loop.manual_optimization.optim_step_progress
            steps = (rounds.status.global_step - trainer.global_step) // (rounds.status.step - rounds.clock)
        for _ in range(steps):
            progress.increment_ready()
            progress.increment_completed()
        for optimizer in trainer.optimizers:  # or a scheduler would warn that it steps before the optimizer
            optimizer._opt_called = True  # type: ignore[attr-defined]
        rounds.clock += 1
        rounds.report_progress(trainer.global_step)

    def _on_batch_end(self, end_batch: hooks.Method, fetcher: Any) -> None:
        loop = self._trainer.fit_loop.epoch_loop
        if self._is_joining and not self._has_just_arrived:
            loop._batches_that_stepped += not loop._should_accumulate()
        else:
            end_batch(fetcher)

    def _on_epoch_end(self, end_epoch: hooks.Method) -> None:
        """Skip a joining replica's epoch-end hooks, which would lack the epoch's outputs and metrics."""
        if not self._is_joining:
            end_epoch()
            return
        trainer = self._trainer
        monitors = {config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau}
        if self._has_just_arrived and monitors <= trainer.callback_metrics.keys():  # the peer does this next
            trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        trainer._logger_connector.reset_results()
        progress = trainer.fit_loop.epoch_progress
        progress.increment_processed()
        progress.increment_completed()
