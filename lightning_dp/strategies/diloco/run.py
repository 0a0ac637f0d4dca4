"""One `fit`: tell the rounds where Lightning's loop is, and show the global model where it is looked at."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch.optim import Optimizer

from lightning_dp.checkpoint import random_state
from lightning_dp.comm.transport import Traffic
from lightning_dp.replicas.global_view import GlobalView, Replacements
from lightning_dp.replicas.rounds import Rounds
from lightning_dp.strategies._lightning import Trainer
from lightning_dp.strategies.diloco.turns import LoopPlane
from lightning_dp.strategies.patches import override_on
from lightning_dp.strategies.precision import unwrap

_R = TypeVar("_R")
_V = TypeVar("_V", bound=Replacements)


class BaseRun(ABC, Generic[_R, _V]):
    def __init__(self, trainer: Trainer, new_rounds: Callable[[], _R], undo: ExitStack) -> None:
        self.rounds = new_rounds()
        self.view: _V | None = None
        self.has_loss = False
        """Set by the strategy when this rank's `training_step` returns one."""
        self._trainer, self._new_rounds, self._undo = trainer, new_rounds, undo
        self._has_stepped = False
        self._watched: set[Optimizer] = set()
        self._generators: dict[str, Any] | None = None
        fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        for optimization in (loop.automatic_optimization, loop.manual_optimization):
            override_on(optimization, "run", partial(self._train_batch, optimization.run), undo)
        override_on(loop.val_loop, "run", partial(self._validate, loop.val_loop.run), undo)
        override_on(trainer, "save_checkpoint", partial(self._save, trainer.save_checkpoint), undo)
        override_on(fit_loop, "on_run_end", partial(self._end_training, fit_loop.on_run_end), undo)
        override_on(fit_loop, "run", partial(self._fit, fit_loop.run), undo)

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def _open_view(self) -> _V: ...

    @abstractmethod
    def _after_batch(self, has_learnt: bool, has_stepped: bool) -> None: ...

    @abstractmethod
    def _end_training(self, call_hooks: Callable[[], None]) -> None: ...

    @abstractmethod
    def _fit(self, run: Callable[[], None]) -> None: ...

    def _first_clock(self) -> int:
        """So that rounds end where `every_n_train_steps` and the like do."""
        return self._trainer.global_step if self._trainer.lightning_module.automatic_optimization else 0

    @contextmanager
    def global_model(self) -> Iterator[None]:
        """After an exception it stays open, since the other ranks may not come to close it."""
        if self.view is not None:
            yield
            return
        self.view = self._open_view()
        yield
        self._close_view()

    def _close_view(self) -> None:
        view, self.view = self.view, None
        if view is not None:
            view.close()

    def _train_batch(self, run: Callable[..., Any], *args: Any) -> Any:
        trainer, is_automatic = self._trainer, self._trainer.lightning_module.automatic_optimization
        self._close_view()
        if not is_automatic:
            self._watch_optimizers()
        step, self.has_loss, self._has_stepped = trainer.global_step, False, False
        outputs = run(*args)
        has_stepped = self._has_stepped or trainer.global_step != step
        self._after_batch(self.has_loss if is_automatic else has_stepped, has_stepped)
        return outputs

    def _watch_optimizers(self) -> None:
        """`global_step` misses the steps of an optimizer that is used without Lightning's wrapper."""
        for optimizer in map(unwrap, self._trainer.optimizers):
            if optimizer not in self._watched and hasattr(optimizer, "_optimizer_step_post_hooks"):
                self._watched.add(optimizer)
                self._undo.enter_context(optimizer.register_step_post_hook(self._note_step))

    def _note_step(self, *_: Any) -> None:
        self._has_stepped = True

    def _log(self, traffic: Traffic, others: dict[str, float]) -> None:
        trainer = self._trainer
        values = {
            "bytes_sent": float(traffic.bytes_sent),
            "seconds_blocked": traffic.seconds_blocked,
        } | others
        metrics = {f"diloco/{name}": value for name, value in values.items()}
        tensors = {name: torch.tensor(v, dtype=torch.float64, device="cpu") for name, v in metrics.items()}
        trainer._logger_connector._callback_metrics.update(tensors)
        trainer._logger_connector._logged_metrics.update(tensors)
        for logger in trainer.loggers:
            logger.log_metrics(metrics, trainer.fit_loop.epoch_loop._batches_that_stepped)

    def _validate(self, run: Callable[[], Any]) -> Any:
        """Training goes on with the random numbers that it would have had without the validation."""
        device = self._trainer.strategy.root_device
        self._generators = generators = random_state.capture(device)
        try:
            with self.global_model():
                return run()
        finally:
            self._generators = None
            random_state.restore(generators, device)

    def _save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with ExitStack() as undo:
            if self._generators is not None:
                device = self._trainer.strategy.root_device
                undo.callback(random_state.restore, random_state.capture(device), device)
                random_state.restore(self._generators, device)
            with self.global_model():
                save(*args, **kwargs)


class Run(BaseRun[Rounds, GlobalView]):
    """It outlives `fit`, with the view left open, so that a later checkpoint can still resume the round."""

    def __init__(
        self, trainer: Trainer, world: LoopPlane, new_rounds: Callable[[], Rounds], undo: ExitStack
    ) -> None:
        super().__init__(trainer, new_rounds, undo)
        self._world = world
        if not trainer.lightning_module.automatic_optimization:
            world.catch_up = lambda clock: self.rounds.catch_up(clock)

    def start(self) -> None:
        self._close_view()
        if not self.rounds.is_started:
            self.rounds.start(self._first_clock())

    def forget(self) -> None:
        """The model has been loaded from a checkpoint."""
        self.rounds.wait()
        self.rounds, self.view = self._new_rounds(), None

    def _open_view(self) -> GlobalView:
        return GlobalView(self.rounds)

    def _after_batch(self, has_learnt: bool, has_stepped: bool) -> None:
        if has_learnt and not self._world.idle:
            self.rounds.add_work()
        if has_stepped and self.rounds.tick():
            self._log(self.rounds.link.traffic, {"replica_drift": self.rounds.drift})

    def _end_training(self, call_hooks: Callable[[], None]) -> None:
        self.view = self.view or GlobalView(self.rounds)
        call_hooks()

    def _fit(self, run: Callable[[], None]) -> None:
        """A resumed run with nothing left to do calls no `on_train_end`."""
        run()
        self.view = self.view or GlobalView(self.rounds)
