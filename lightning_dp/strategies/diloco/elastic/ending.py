"""How an elastic `fit` ends: together with the others, or alone and with the reason."""

import logging
import os
import signal
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NoReturn

from lightning_dp.comm.control import ControlPlane, Intent, Notice
from lightning_dp.comm.errors import PeersLostError
from lightning_dp.replicas.elastic import farewell
from lightning_dp.replicas.elastic.ledger import FINISHED, REQUEUED, SIGNALLED
from lightning_dp.strategies._lightning import SIGTERMException, Trainer
from lightning_dp.strategies.diloco.elastic import office
from lightning_dp.strategies.preemption import preempt, replace_saves_on_exception, save_for_resume

if TYPE_CHECKING:
    from lightning_dp.strategies.diloco.elastic.run import ElasticRun
    from lightning_dp.strategies.diloco.elastic.strategy import ElasticStrategy

_log = logging.getLogger(__name__)


class Ending:
    def __init__(
        self, trainer: Trainer, strategy: "ElasticStrategy", run: "ElasticRun", undo: ExitStack
    ) -> None:
        assert strategy._control is not None
        self._trainer, self._strategy, self._run, self._undo = trainer, strategy, run, undo
        self._control: ControlPlane = strategy._control
        self.saves_alone = False
        """Whether this replica is cut off, and saves though it may not be the writer."""

    def say_farewell(self, stop: BaseException | None = None) -> None:
        """All replicas go on with the writer's files in place, and know their names."""
        keeper, venue = self._run.rounds.keeper, self._strategy._venue
        self._finish_saving()
        if self._from_first_rank(keeper and farewell.await_writer(keeper)):
            self._run.set_writer(True)
            if stop is None:
                office.save_again(self._trainer)
            else:
                save_for_resume(self._trainer, stop)
            self._finish_saving()
        if keeper is not None:
            farewell.await_others(keeper)
        venue.run, venue.saves = self._from_first_rank(keeper and keeper.record.run), 0
        if not self._run.writes:
            self._run.adopt_notes()
        self._strategy._dismiss_lost_children()
        self._strategy._close_keeper()
        self._strategy._venue.fits += 1

    def _finish_saving(self) -> None:
        self._strategy._store.wait()
        self._run.note_saves()

    def _from_first_rank(self, value: Any) -> Any:
        self._control.meet(Intent.SYNC_BUFFERS)
        return self._control.share(value)

    def stop(self) -> None:
        """Act on the run's outcome. It returns only if that is a normal end."""
        trainer, news = self._trainer, self._run.rounds.news
        if news.exit:
            self._exit(*news.exit)
        elif news.outcome not in (FINISHED, SIGNALLED, REQUEUED):
            path = save_for_resume(trainer, stop := PeersLostError(news.outcome))
            saved = f"as '{path}'" if self._run.writes else "by the replica that writes checkpoints"
            self.say_farewell(stop)
            self._raise(
                PeersLostError(f"The run has {news.outcome}. Step {trainer.global_step} is saved {saved}.")
            )
        elif news.outcome != FINISHED and not trainer.fit_loop.done:
            self._control.agreed_notices |= (
                notice := Notice.TERMINATE if news.outcome == SIGNALLED else Notice.REQUEUE
            )
            try:
                preempt(trainer, self._control, notice)
            except SIGTERMException as termination:
                self.say_farewell(termination)
                raise
            self.say_farewell(SIGTERMException())
            self._raise(SIGTERMException())

    def _exit(self, how: str, text: str) -> NoReturn:
        trainer, venue = self._trainer, self._strategy._venue
        name = f"Replica {venue.slot}"
        if how == "cut off" and self._run.rounds.has_joined:
            # It cannot know whether the others go on, so it must not overwrite their files.
            file = f"replica_{venue.slot}_step_{trainer.global_step}.ckpt"
            path, self.saves_alone = os.path.join(trainer.default_root_dir, file), True
            trainer.save_checkpoint(path)
            self._strategy._store.wait()
            self._raise(PeersLostError(f"{name} stops, since {text}. Its model is saved as '{path}'."))
        if how == "cut off":
            self._raise(PeersLostError(f"{name} cannot join the others, since {text}."))
        if how == "left":
            _log.warning("%s leaves after a signal. %s", name, text)
            stop = SIGTERMException()
            stop.code = 128 + signal.SIGTERM  # a status of 0 would say that the run has finished
            self._raise(stop)
        if how == "passed" and not self._run.rounds.has_joined:
            _log.warning("%s skips a call of `fit`. %s", name, text)
            self._strategy._close_keeper()
            venue.fits += 1
            raise Passed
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


class Passed(Exception):
    """The others have finished this call of `fit`, and a later one will bring their weights."""
