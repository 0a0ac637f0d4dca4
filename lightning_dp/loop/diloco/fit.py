"""Drive DiLoCo's rounds from Lightning's loop, without making replicas wait for each other between rounds.

As under the synchronous strategies, every rank runs the same number of iterations, so replicas stay in step
by counting. A missing loss or batch concerns only its replica. All ranks negotiate only about what no replica
can know by itself.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dp._compat.lightning import ModelCheckpoint, Timer, Trainer, TrainerFn
from lightning_dp._compat.patches import override_on
from lightning_dp.checkpoint.rank_states import capture_generators, restore_generators
from lightning_dp.comm.control import ControlPlane, Op, Request
from lightning_dp.comm.transport import Traffic
from lightning_dp.diloco.groups import Notifier, WorldPlane
from lightning_dp.diloco.rounds import GlobalView, Rounds, TemporaryWeights
from lightning_dp.loop import hooks
from lightning_dp.loop.lockstep import agree_on_results
from lightning_dp.loop.metrics import KeyedLogs, mean_over_ranks
from lightning_dp.loop.precision import unwrap
from lightning_dp.loop.uneven import EvenBatches, EvenSteps

_STOP, _VALIDATE = "stop", "validate"
_R = TypeVar("_R")
_V = TypeVar("_V", bound=TemporaryWeights)


class DiLoCoFit(ABC, Generic[_R, _V]):
    """One `fit`: reports each step to the rounds, and swaps in the global model to validate and save.

    `view` is open while the module holds the global model in place of the replica's.
    """

    def __init__(self, trainer: Trainer, new_rounds: Callable[[], _R], undo: ExitStack) -> None:
        self.rounds = new_rounds()
        self.view: _V | None = None
        self.has_loss = False
        """The strategy sets this when the rank's `training_step` returns a loss."""
        self._trainer, self._new_rounds, self._undo = trainer, new_rounds, undo
        self._has_stepped = False
        self._hooked: set[Optimizer] = set()
        self._generators: dict[str, Any] | None = None
        fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        for optimization in (loop.automatic_optimization, loop.manual_optimization):
            hooks.wrap(optimization, "run", "diloco", self._train_batch, undo)
        hooks.wrap(loop.val_loop, "run", "diloco", self._validate, undo)
        hooks.wrap(trainer, "save_checkpoint", "diloco", self._save, undo)
        hooks.wrap(fit_loop, "on_run_end", "diloco", self._end_training, undo)
        hooks.wrap(fit_loop, "run", "diloco", self._fit, undo)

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
        """Start the clock at `global_step`, so that rounds end where `every_n_train_steps` does."""
        return self._trainer.global_step if self._trainer.lightning_module.automatic_optimization else 0

    @contextmanager
    def global_model(self) -> Iterator[None]:
        """Swap in the global model. After an exception it stays, since swapping back needs all ranks."""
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
            self._hook_optimizers()
        step, self.has_loss, self._has_stepped = trainer.global_step, False, False
        outputs = run(*args)
        has_stepped = self._has_stepped or trainer.global_step != step
        self._after_batch(self.has_loss if is_automatic else has_stepped, has_stepped)
        return outputs

    def _hook_optimizers(self) -> None:
        """`global_step` misses the steps of an optimizer that is used without Lightning's wrapper."""
        for optimizer in map(unwrap, self._trainer.optimizers):
            if optimizer not in self._hooked and hasattr(optimizer, "_optimizer_step_post_hooks"):
                self._hooked.add(optimizer)
                self._undo.enter_context(optimizer.register_step_post_hook(self._on_optimizer_step))

    def _on_optimizer_step(self, *_: Any) -> None:
        self._has_stepped = True

    def _log(self, traffic: Traffic, others: dict[str, float]) -> None:
        trainer = self._trainer
        values = {"bytes_sent": float(traffic.bytes_sent), "seconds_blocked": traffic.seconds_blocked}
        values |= others
        metrics = {f"diloco/{name}": value for name, value in values.items()}
        tensors = {name: torch.tensor(v, dtype=torch.float64, device="cpu") for name, v in metrics.items()}
        trainer._logger_connector._callback_metrics.update(tensors)
        trainer._logger_connector._logged_metrics.update(tensors)
        for logger in trainer.loggers:
            logger.log_metrics(metrics, trainer.fit_loop.epoch_loop._batches_that_stepped)

    def _validate(self, run: Callable[[], Any]) -> Any:
        """Validate the global model. Training then continues with the random state that it had before."""
        device = self._trainer.strategy.root_device
        self._generators = generators = capture_generators(device)
        try:
            with self.global_model():
                return run()
        finally:
            self._generators = None
            restore_generators(generators, device)

    def _save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with ExitStack() as undo:
            if self._generators is not None:
                device = self._trainer.strategy.root_device
                undo.callback(restore_generators, capture_generators(device), device)
                restore_generators(self._generators, device)
            with self.global_model():
                save(*args, **kwargs)


class FixedFit(DiLoCoFit[Rounds, GlobalView]):
    """A `fit` with fixed replicas. It is kept afterwards, view open, so a later checkpoint has the round."""

    def __init__(
        self, trainer: Trainer, world: "LoopPlane", new_rounds: Callable[[], Rounds], undo: ExitStack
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
        """Drop the rounds' state, since the model has been loaded from a checkpoint."""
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
        """End on the global model, also if a resumed run has nothing left to do and skips `on_train_end`."""
        run()
        self.view = self.view or GlobalView(self.rounds)


class LoopPlane(WorldPlane):
    """The control plane of all replicas. It answers the loop's votes without negotiating where it can."""

    def __init__(self, group: dist.ProcessGroup, replica: ControlPlane) -> None:
        super().__init__(group, replica)
        self.trainer: Trainer | None = None
        self.replica_is_idle = False
        """Whether no rank of this replica has a batch in the current step."""

    @override
    def unanimous(self, vote_op: Op, condition: bool) -> bool:
        if vote_op == Op.EMPTY_BATCH:  # the other replicas may have one, so this step counts
            self.replica_is_idle = self.replica.unanimous(vote_op, condition)
            return False
        if vote_op in (Op.END_OF_DATA, Op.LAST_BATCH) and self.trainer is not None:
            loop = self.trainer.fit_loop
            if vote_op == Op.LAST_BATCH and loop.epoch_loop.batch_idx + 2 >= loop.max_batches:
                return True
            length = getattr(loop._data_fetcher, "length", None)
            condition = condition and not (length is not None and length < loop.max_batches < math.inf)
        return super().unanimous(vote_op, condition)

    @override
    def negotiate(self, op: Op, subject: int = 0, detail: int = 0) -> list[Request]:
        # `KeyedLogs` negotiates after each epoch. That is skipped if no rank has a value to reduce.
        is_optional = op == Op.END_OF_EPOCH and self.trainer is not None and self.trainer.training
        if is_optional and not super().unanimous(Op.LAST_BATCH, bool(detail)):
            return []
        return super().negotiate(op, subject, detail)


class _ReplicaLogs(KeyedLogs):
    """`KeyedLogs` that make replicas wait for each other only if their steps log with `sync_dist`."""

    _control: LoopPlane

    @override
    def _needs_others_logs(self) -> bool:
        """An idle replica waits for the others' logs only if steps are known to synchronise them anyway."""
        world = self._control
        synchronises = any(call.collection == 0 and call.options["on_step"] for call in self._calls.values())
        return synchronises and world.replica_is_idle and not world.is_behind and super()._needs_others_logs()


def keep_replicas_in_step(
    trainer: Trainer, world: LoopPlane, exact_evaluation: bool, undo: ExitStack
) -> None:
    replica = world.replica
    world.begin_run()
    override_on(world, "trainer", trainer, undo)
    override_on(world, "replica_is_idle", False, undo)
    if world.world_size == 1:
        return
    _ReplicaLogs(trainer, world, undo)
    _sync_batchnorm_in_replica(trainer, replica, undo)
    agree_on_results(trainer, world, replica, exact_evaluation, undo)
    if trainer.state.fn == TrainerFn.FITTING:
        EvenSteps(trainer, replica, EvenBatches(trainer, world, undo), undo)
    world.forward_handlers(undo)


def _sync_batchnorm_in_replica(trainer: Trainer, replica: ControlPlane, undo: ExitStack) -> None:
    """Make `sync_batchnorm=True` share statistics only within a replica."""
    module = trainer.lightning_module
    for norm in module.modules():
        if isinstance(norm, nn.SyncBatchNorm) and norm.process_group is None:
            if replica.world_size == 1:
                override_on(norm, "forward", partial(_BatchNorm.forward, norm), undo)
            else:
                override_on(norm, "process_group", replica.device_group, undo)


class ReplicaDecisions:
    """Makes all ranks act on what one learns between rounds: a signal, a time limit or `should_stop`.

    Lightning broadcasts such things on every batch. Here the rank notifies the others. Those that get the
    notification pause after their step, those that are behind continue to the same step, and all negotiate.
    """

    def __init__(self, trainer: Trainer, world: WorldPlane, notifier: Notifier, undo: ExitStack) -> None:
        self._trainer, self._world, self._notifier = trainer, world, notifier
        self._requested: set[str | int] = set()
        self._granted: set[str | int] = set()
        """What all ranks have agreed to do. A number stands for a callback's timed save."""
        self._validated_batch = -1
        savers = [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
        self._timed_saves = [saver for saver in savers if saver._train_time_interval is not None]
        fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        hooks.wrap(loop, "on_advance_end", "diloco_stopping", self._on_batch_end, undo)
        hooks.wrap(fit_loop, "on_advance_end", "diloco_stopping", self._on_epoch_end, undo)
        hooks.wrap(loop, "_get_monitor_value", "diloco_stopping", self._monitor_value, undo)
        hooks.wrap(loop.val_loop, "run", "diloco_stopping", self._validate, undo)
        for number, callback in enumerate(self._timed_saves):
            save = partial(self._save_if_granted, number)
            hooks.wrap(callback, "on_train_batch_end", "diloco_stopping", save, undo)
        for timer in (c for c in trainer.callbacks if isinstance(c, Timer)):  # type: ignore[attr-defined]
            for hook in ("on_train_batch_end", "on_train_epoch_end"):
                hooks.wrap(timer, hook, "diloco_stopping", self._without_broadcast, undo)

    def _on_batch_end(self, end_batch: hooks.Method, fetcher: Any) -> None:
        trainer = self._trainer
        by_clock = getattr(trainer, "_val_check_time_interval", None) is not None
        decides = by_clock and trainer.is_global_zero and not trainer.should_stop
        if decides and trainer.fit_loop.epoch_loop._should_check_val_fx(fetcher):
            self._requested.add(_VALIDATE)
        self._agree()
        with ExitStack() as meanwhile:
            if by_clock:
                loop = trainer.fit_loop.epoch_loop
                hooks.wrap(loop, "_should_check_val_fx", "diloco_stopping", self._by_agreed_clock, meanwhile)
            end_batch(fetcher)
        self._agree()

    def _by_agreed_clock(self, is_due: hooks.Method, fetcher: Any) -> bool:
        with ExitStack() as meanwhile:  # Lightning's other reasons to validate stay
            last = -math.inf if _VALIDATE in self._granted else math.inf
            override_on(self._trainer, "_last_val_time", last, meanwhile)
            return is_due(fetcher)

    def _on_epoch_end(self, end_epoch: hooks.Method) -> None:
        end_epoch()
        self._agree()

    def _agree(self) -> None:
        trainer, world = self._trainer, self._world
        if not trainer.should_stop:
            self._granted.discard(_STOP)
        elif _STOP not in self._granted:
            self._requested.add(_STOP)
        saves = enumerate(self._timed_saves)
        self._requested.update(n for n, c in saves if n not in self._granted and self._is_save_due(c))
        if self._requested or world.notices & ~world.agreed_notices:
            self._notifier.notify()
        if world.unanimous(Op.EARLY_STOP, self._notifier.is_pending()):
            self._notifier.acknowledge()
            self._granted.update(*world.share_all(list(self._requested)))
            self._requested.clear()
        trainer.should_stop = _STOP in self._granted

    def _is_save_due(self, callback: Any) -> bool:
        since = callback._last_time_checked
        if since is None or not (
            self._trainer.is_global_zero and self._trainer.lightning_module.automatic_optimization
        ):
            return False
        return time.monotonic() - since >= callback._train_time_interval.total_seconds()

    def _save_if_granted(self, number: int, hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if number in self._granted:
            self._granted.remove(number)
            hook(*args, **kwargs)

    def _without_broadcast(self, hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with ExitStack() as meanwhile:
            hooks.replace(
                self._trainer.strategy, "broadcast", "diloco_stopping", lambda value, src=0: value, meanwhile
            )
            hook(*args, **kwargs)

    def _validate(self, run: Callable[[], Any]) -> Any:
        self._validated_batch = self._trainer.fit_loop.epoch_loop.total_batch_idx
        self._granted.discard(_VALIDATE)
        self._requested.discard(_VALIDATE)
        return run()

    def _monitor_value(self, own_value: hooks.Method, key: str) -> Any:
        """Give all replicas' `ReduceLROnPlateau` one value, unless they would negotiate in every step."""
        trainer, own = self._trainer, own_value(key)
        is_frequent = any(c.monitor == key and c.interval == "step" for c in trainer.lr_scheduler_configs)
        if is_frequent and self._validated_batch != trainer.fit_loop.epoch_loop.total_batch_idx:
            return own
        return mean_over_ranks(self._world, own)
