"""The one place where methods of Lightning's objects are wrapped, and the table of who wraps which.

Lightning has no hook for much of what a strategy must agree on, such as the end of the data. So named
*participants* wrap methods of the Trainer's loops, connectors and callbacks, on the instance and for the
length of a run. Each method gets one wrapper, which calls its participants in the order of `ORDER`, whatever
order they were set up in. To add a feature, add its name to a row here and call `wrap`.

| Participant | Module | Purpose |
|---|---|---|
| uneven | `uneven` | Ranks without a batch or a loss stay in the loop. |
| evaluation | `lockstep` | Ranks evaluate different numbers of batches. |
| logs, monitors | `metrics` | Logged and monitored values are equal on all ranks. |
| drift | `drift` | Learning rates and weights stay equal on all ranks. |
| stopping, signals, no_save | `stopping` | All ranks stop or save after the same step, or none saves. |
| precision | `precision` | Clipping covers sharded gradients. |
| resume, replay | `resume` | Each rank's generators and loader state are restored. |
| position | `position` | An epoch goes on with the samples that have not been trained on. |
| paths, async_save | `checkpoint_paths`, `checkpointing` | Only complete checkpoints are found and linked. |
| diloco, diloco_stopping | `diloco/fit` | Steps count towards rounds, and validation sees the global model. |
| elastic, fast_forward | `diloco/elastic` | Replicas join, fall behind and leave. |
| async, async_extra | `async_dp/` | A fast rank computes extra batches in a step, and runs their hooks. |
| async_clocks | `async_dp/steps` | Timed saves and stops need no broadcast in every batch. |
| pipeline | `pipeline/window` | A window's batches run together, and then their end hooks. |
| efficiency, lr_scaling | `callbacks/` | Phases are timed, and rates scaled, under any strategy. |
| quantised | `strategies/base` | Sharded quantised weights are prefetched, and freed after backward. |
| weighted | `callbacks/` | Each loss is multiplied by its share of the step's weight. |
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from lightning_dp._compat.patches import require_attribute

# For each method, its participants from the outermost to the innermost. A run has only some of them.
ORDER = {
    "_FitLoop.run": "position diloco",
    "_FitLoop.setup_data": "lr_scaling async uneven position",
    "_FitLoop._load_combined_loader_states": "position replay resume",
    "_FitLoop.reset": "resume",
    "_FitLoop.on_run_start": "resume",
    "_FitLoop.on_advance_end": "elastic fast_forward signals async diloco_stopping stopping drift",
    "_FitLoop.on_run_end": "diloco",
    "_TrainingEpochLoop.run": "position async",
    "_TrainingEpochLoop.reset": "position",
    "_TrainingEpochLoop.on_run_start": "async fast_forward replay resume position",
    "_TrainingEpochLoop.advance": "elastic fast_forward async uneven",
    "_TrainingEpochLoop.on_advance_end": "elastic fast_forward signals diloco_stopping stopping",
    "_TrainingEpochLoop._on_before_fetch": "efficiency",
    "_TrainingEpochLoop._on_after_fetch": "efficiency",
    "_TrainingEpochLoop._broadcast_sigterm_tensor": "efficiency signals",
    "_TrainingEpochLoop._should_accumulate": "async",
    "_TrainingEpochLoop._num_ready_batches_reached": "async",
    "_TrainingEpochLoop._should_check_val_fx": "diloco_stopping stopping",
    "_TrainingEpochLoop._get_monitor_value": "diloco_stopping drift",
    "_AutomaticOptimization.run": "efficiency diloco async weighted pipeline",
    "_AutomaticOptimization._optimizer_step": "weighted",
    "_AutomaticOptimization._training_step": "weighted uneven",
    "_ManualOptimization.run": "efficiency diloco",
    "_EvaluationLoop.run": "signals diloco_stopping diloco",
    "_EvaluationLoop.setup_data": "evaluation",
    "_EvaluationLoop.reset": "resume",
    "_EvaluationLoop.on_run_start": "evaluation",
    "_EvaluationLoop._evaluation_step": "evaluation",
    "_EvaluationLoop._store_dataloader_outputs": "evaluation",
    "_EvaluationLoop.on_run_end": "resume evaluation",
    "_EvaluationLoop.increment_progress_to_evaluation_end": "resume",
    "_PredictionLoop.setup_data": "evaluation",
    "_PredictionLoop.on_run_end": "evaluation",
    "_ResultCollection.log": "logs",
    "_ResultCollection.metrics": "logs",
    "_LoggerConnector.on_batch_start": "logs",
    "_LoggerConnector.epoch_end_reached": "logs",
    "_LoggerConnector.on_epoch_end": "logs",
    "_DataConnector.prepare_data": "elastic",
    "_DataConnector._prepare_dataloader": "evaluation elastic",
    "_CheckpointConnector._parse_ckpt_path": "paths",
    "_SignalConnector._sigterm_notifier_fn": "signals",
    "_SignalConnector._slurm_sigusr_handler_fn": "signals",
    "Trainer.save_checkpoint": "no_save diloco efficiency",
    "Strategy.batch_to_device": "efficiency",
    "Strategy.training_step": "efficiency uneven weighted quantised",
    "Strategy.post_backward": "quantised",
    "Strategy.optimizer_step": "efficiency",
    "Strategy.save_checkpoint": "efficiency",
    "Strategy.broadcast": "async_clocks diloco_stopping",
    "Precision.clip_gradients": "precision",
    "Precision.clip_grad_by_norm": "precision",
    "Precision.clip_grad_by_value": "precision",
    "ModelHooks.on_train_batch_start": "async_extra",
    "ModelHooks.on_train_batch_end": "pipeline async_extra",
    "Callback.on_train_epoch_start": "lr_scaling",
    "Callback.on_train_batch_start": "async_extra lr_scaling",
    "Callback.on_train_batch_end": "pipeline async_extra async_clocks diloco_stopping",
    "Callback.on_train_epoch_end": "diloco_stopping",
    "Callback.on_exception": "no_save",
    "EarlyStopping._run_early_stopping_check": "monitors",
    "EarlyStopping._validate_condition_metric": "monitors",
    "ModelCheckpoint._monitor_candidates": "monitors",
    "ModelCheckpoint._save_topk_checkpoint": "elastic",
    "ModelCheckpoint._save_last_checkpoint": "elastic async_save",
    "ModelCheckpoint.file_exists": "async_save",
    "ModelCheckpoint._find_last_checkpoints": "paths",
    "ModelCheckpoint._link_checkpoint": "paths",
    "ModelCheckpoint._remove_checkpoint": "paths",
}

Method = Callable[..., Any]


def wrap(owner: object, name: str, participant: str, around: Method, undo: ExitStack) -> None:
    """Call `around(proceed, *args, **kwargs)` for the method. `proceed` runs the inner participants."""
    _wrapper_of(owner, name).add(_Participant(participant, around, takes_proceed=True), undo)


def replace(owner: object, name: str, participant: str, function: Method, undo: ExitStack) -> None:
    """Call `function(*args, **kwargs)` in place of the method and its inner participants."""
    _wrapper_of(owner, name).add(_Participant(participant, function, takes_proceed=False), undo)


def unwrapped(owner: object, name: str) -> Method:
    """Return the method without any participant."""
    return _wrapper_of(owner, name).original


class _Participant(NamedTuple):
    name: str
    function: Method
    takes_proceed: bool


class _Wrapper:
    """One method of one object. Its participants are nested `partial`s, so a call runs no code of ours."""

    def __init__(self, owner: object, name: str) -> None:
        require_attribute(owner, name)
        self.original: Method = getattr(owner, name)
        self._fields, self._name, self._was_on_instance = vars(owner), name, name in vars(owner)
        rows = (ORDER.get(f"{cls.__name__}.{name}") for cls in type(owner).__mro__)
        self._order = next(filter(None, rows), "").split()
        self._participants: dict[object, _Participant] = {}

    def add(self, participant: _Participant, undo: ExitStack) -> None:
        if participant.name not in self._order:
            raise LookupError(f"`ORDER` has no place for '{participant.name}' around `{self._name}`.")
        self._participants[key := object()] = participant
        undo.callback(self._remove, key)
        self._install()

    def _remove(self, key: object) -> None:
        del self._participants[key]
        if self._participants:
            self._install()
        elif self._was_on_instance:
            self._fields[self._name] = self.original
        else:
            self._fields.pop(self._name, None)

    def _install(self) -> None:
        call: Any = self.original
        # Innermost first. Of two participants with one name, the later one is outside.
        for each in sorted(self._participants.values(), key=lambda each: -self._order.index(each.name)):
            call = partial(each.function, call) if each.takes_proceed else partial(each.function)
        call.wrapper = self
        self._fields[self._name] = call


def _wrapper_of(owner: object, name: str) -> _Wrapper:
    """If user code has wrapped ours, a new wrapper goes around the user's."""
    wrapper = getattr(vars(owner).get(name), "wrapper", None)
    is_installed = isinstance(wrapper, _Wrapper) and type(vars(owner)[name]) is partial
    return wrapper if is_installed else _Wrapper(owner, name)  # type: ignore[return-value]
