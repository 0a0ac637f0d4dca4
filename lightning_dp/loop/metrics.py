"""Make metrics equal on all ranks: logged values, the values that callbacks monitor, and torchmetrics."""

import math
import re
import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_dp._compat import all_gather_single
from lightning_dp._compat.lightning import EarlyStopping, LRFinderCallback, ModelCheckpoint, Trainer
from lightning_dp._compat.patches import override_on, patch
from lightning_dp.comm.control import ControlPlane, Op, Request
from lightning_dp.comm.messages import dtype_name
from lightning_dp.loop import hooks

_NEUTRAL = {"mean": 0.0, "sum": 0.0, "max": -math.inf, "min": math.inf}
_BATCH_HOOKS = ("on_train_batch_start", "on_before_backward", "on_train_batch_end")
_WHOLE_EPOCH = 2**32 - 1
Gather = Callable[..., list[Tensor]]


class LogCall(NamedTuple):
    """How a key was logged, as plain data from which another rank can log it too."""

    collection: int
    dataloader_idx: int | None
    is_tensor: bool
    reduction: str
    fx: str
    name: str
    options: dict[str, Any]


class KeyedLogs:
    """Reduces `self.log(..., sync_dist=True)` by key, over the ranks that have logged that key.

    Lightning reduces inside each call, so ranks that log different keys average unrelated numbers or hang.
    Here a call only records its value. The first read of the metrics negotiates, and reduces all keys that
    are due in one collective.
    """

    def __init__(self, trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
        self._trainer, self._control = trainer, control
        training = trainer.fit_loop.epoch_loop
        loops = (training, training.val_loop, trainer.validate_loop, trainer.test_loop)
        self._collections: list[Any] = [loop._results for loop in loops]
        self._plain_log = [hooks.unwrapped(results, "log") for results in self._collections]
        self._calls: dict[str, LogCall] = {}
        self._step_values: dict[str, Tensor] = {}
        """The values that this rank has logged in the current batch."""
        self._due: set[str] = set()
        self._epoch = self._batch = 0
        self._has_asked = False
        for number, results in enumerate(self._collections):
            hooks.replace(results, "log", "logs", partial(self._log, number), undo)
            hooks.wrap(results, "metrics", "logs", self._read, undo)
        connector = trainer._logger_connector
        hooks.wrap(connector, "on_batch_start", "logs", self._start_batch, undo)
        hooks.wrap(connector, "epoch_end_reached", "logs", self._end_epoch, undo)
        hooks.wrap(connector, "on_epoch_end", "logs", self._end_epoch, undo)
        control.register(Op.REDUCE_LOGS, self._handle_requests, undo)

    # What Lightning calls

    @torch.compiler.disable
    def _log(self, collection: int, fx: str, name: str, value: Tensor | Metric, **options: Any) -> None:
        if self._control.idle and fx == "training_step":  # a replayed batch
            return
        is_tensor, results = isinstance(value, Tensor), self._collections[collection]
        if isinstance(value, Metric):  # it synchronises itself, so all ranks must compute in one order
            is_ours = value.sync_on_compute and value.process_group is None and options["on_epoch"]
        else:
            is_ours = options["sync_dist"] and options["sync_dist_group"] is None
        if not is_ours or options["rank_zero_only"]:
            self._plain_log[collection](fx, name, value, **options)
            return
        is_repeat = is_tensor and self._control.idle and fx in _BATCH_HOOKS
        if is_repeat:  # log it with zero weight, so that this rank still asks for the others' value
            reduce_fx = options["reduce_fx"]
            neutral = _NEUTRAL.get(getattr(reduce_fx, "__name__", reduce_fx).lower(), 0.0)
            value, options = torch.full((), neutral, device=value.device), options | {"batch_size": 0}
        self._plain_log[collection](fx, name, value, **{**options, "sync_dist_fn": None})
        index = results.dataloader_idx
        key = f"{fx}.{name}" + (f".{index}" if options["add_dataloader_idx"] and index is not None else "")
        if key not in self._calls or self._calls[key].collection != collection:
            plain = {k: v for k, v in options.items() if k not in ("sync_dist_fn", "reduce_fx", "batch_size")}
            reduction = results[key].meta.reduce_fx.__name__
            self._calls[key] = LogCall(collection, index, is_tensor, reduction, fx, name, plain)
        if is_tensor and options["on_step"]:
            if not is_repeat:
                self._step_values[key] = results[key]._forward_cache
            self._due.add(key)

    @torch.compiler.disable
    def _read(self, read: Any, on_step: bool) -> Any:
        while (due := self._due_keys(on_step)) or (on_step and self._needs_others_logs()):
            self._has_asked = True
            digest = zlib.crc32(repr([(key, self._calls[key]) for key in due]).encode())
            self._handle_requests(self._control.negotiate(Op.REDUCE_LOGS, self._timestamp(on_step), digest))
        return read(on_step)

    def _start_batch(self, start: Any, *args: Any, **kwargs: Any) -> None:
        self._batch += 1
        self._step_values, self._due, self._has_asked = {}, set(), False
        start(*args, **kwargs)

    def _end_epoch(self, end: Any) -> None:
        """Give every rank every key of the epoch, before a callback monitors one. All ranks get here."""
        requests = self._control.negotiate(Op.END_OF_EPOCH, detail=bool(self._due_keys(on_step=False)))
        self._epoch, self._batch, self._step_values, self._due = self._epoch + 1, 0, {}, set()
        if any(request.detail for request in requests):
            self._reduce(
                self._agree_on_keys(self._due_keys(on_step=False), []), on_step=False, is_current=True
            )
        end()

    # Reduction

    def _timestamp(self, on_step: bool) -> int:
        return self._epoch << 32 | (self._batch if on_step else _WHOLE_EPOCH)

    def _needs_others_logs(self) -> bool:
        """Return whether this idle rank must ask for the others' values, since it may write the logs."""
        if not self._control.idle or self._has_asked or not self._trainer.training:
            return False
        progress: Any = self._trainer.fit_loop.epoch_loop.batch_progress.current
        return progress.processed == progress.ready

    def _due_keys(self, on_step: bool) -> list[str]:
        results = self._trainer._results
        if on_step or results is None:
            return sorted(self._due)
        entries = ((key, entry) for key, entry in results.valid_items() if key in self._calls)
        return sorted(key for key, entry in entries if entry.meta.on_epoch and entry._computed is None)

    def _handle_requests(self, requests: list[Request]) -> None:
        timestamp = min(request.subject for request in requests)
        asking = [request for request in requests if request.subject == timestamp]
        on_step = timestamp & _WHOLE_EPOCH != _WHOLE_EPOCH
        is_current = timestamp == self._timestamp(on_step)
        due = self._due_keys(on_step) if is_current else []
        if len(asking) == 1 and self._control.is_from_all(asking):
            calls = {key: self._calls[key] for key in due}
        else:
            calls = self._agree_on_keys(due, [rank for request in asking for rank in request.ranks])
        self._reduce(calls, on_step, is_current)

    def _agree_on_keys(self, due: list[str], asking: list[int]) -> dict[str, LogCall]:
        offers = self._control.share_all({key: self._calls[key] for key in due})
        calls: dict[str, LogCall] = {}
        for key, call in ((key, LogCall(*call)) for offer in offers for key, call in offer.items()):
            if calls.setdefault(key, call).reduction != call.reduction:
                raise RuntimeError(f"The ranks log '{call.name}' with different values of `reduce_fx`.")
        # A rank that reads early may log more keys later, so reduce the keys that all readers have first.
        wanted = [set(offers[rank]) for rank in asking if offers[rank]] or [set(calls)]
        return {key: calls[key] for key in sorted(set.intersection(*wanted) or set.union(*wanted))}

    @torch.no_grad()
    def _reduce(self, calls: dict[str, LogCall], on_step: bool, is_current: bool) -> None:
        tensors = {key: call for key, call in calls.items() if call.is_tensor}
        contributions = [self._contribution(key, call, on_step, is_current) for key, call in tensors.items()]
        totals = dict(zip(tensors, self._combine(contributions, list(tensors.values())), strict=True))
        for key, call in calls.items():
            metric = None if call.is_tensor else self._metric(key, call)
            if metric is not None:
                metric._computed = None  # a rank with a cached value would skip the collective
                totals[key] = metric.compute()
            if not is_current:
                continue
            if (entry := self._entry(key, call)) is None:
                entry = self._adopt(key, call, metric)
            value = totals[key] if metric is not None else totals[key].to(entry.value.dtype)
            setattr(entry, "_forward_cache" if on_step else "_computed", value)
            self._due.discard(key)

    def _contribution(self, key: str, call: LogCall, on_step: bool, is_current: bool) -> tuple[Any, Any]:
        """Return this rank's value, and its weight in a mean."""
        if is_current and on_step and key in self._step_values:
            return self._step_values[key], 1
        if is_current and not on_step and (entry := self._entry(key, call)) is not None:
            return entry.value, getattr(entry, "cumulated_batch_size", 1)
        return _NEUTRAL[call.reduction], 0

    def _combine(self, contributions: list[tuple[Any, Any]], calls: list[LogCall]) -> list[Tensor]:
        if not contributions:
            return []
        kind: Any = {"dtype": torch.float64, "device": self._trainer.strategy.root_device}
        numbers = (number for share in contributions for number in share)
        own = torch.stack(
            [x.to(**kind) if isinstance(x, Tensor) else torch.full((), x, **kind) for x in numbers]
        )
        everyone = own.new_empty(self._control.world_size * len(own))
        all_gather_single(everyone, own, self._control.device_group)
        self._control.log_collectives += 1
        values, weights = everyone.view(-1, len(contributions), 2).unbind(2)
        totals = {"sum": values.sum(0), "max": values.amax(0), "min": values.amin(0)}
        totals["mean"] = totals["sum"] / weights.sum(0)
        return [totals[call.reduction][position] for position, call in enumerate(calls)]

    def _entry(self, key: str, call: LogCall) -> Any:
        entry = self._collections[call.collection].get(key)
        return None if entry is None or entry.has_reset else entry

    def _metric(self, key: str, call: LogCall) -> Any:
        if (entry := self._entry(key, call)) is not None:
            return entry.value
        return self._trainer.lightning_module.get_submodule(call.options["metric_attribute"])

    def _adopt(self, key: str, call: LogCall, metric: Metric | None) -> Any:
        """Log a key that only other ranks have logged, with a weight of zero."""
        results = self._collections[call.collection]
        neutral = torch.full((), _NEUTRAL[call.reduction], device=self._trainer.strategy.root_device)
        with ExitStack() as meanwhile:
            override_on(results, "dataloader_idx", call.dataloader_idx, meanwhile)
            self._plain_log[call.collection](
                call.fx,
                call.name,
                neutral if metric is None else metric,
                reduce_fx=call.reduction,
                batch_size=0,
                sync_dist_fn=None,  # as in `_log`, or Lightning would refuse this rank's own call later
                **call.options,
            )
        self._calls[key] = call
        return results[key]


def agree_on_monitors(trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
    """Give checkpointing, early stopping and `lr_find` one value on all ranks, however it was logged."""
    agree = partial(_mean_by_key, control, trainer.strategy.root_device)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, ModelCheckpoint):
            _agree_on_names_and_scores(callback, agree, undo)
        elif isinstance(callback, EarlyStopping):
            _agree_on_early_stopping(callback, agree, undo)
    _agree_on_losses(agree, undo)


def _agree_on_names_and_scores(callback: ModelCheckpoint, agree: Callable[..., Any], undo: ExitStack) -> None:
    """Without this, each rank has its own `best_model_path`, and only rank 0's file exists."""

    def candidates(own_candidates: hooks.Method, trainer: Trainer) -> dict[str, Tensor]:
        own, in_name = own_candidates(trainer), re.findall(r"\{(.*?)[:}]", callback.filename or "")
        keys = {callback.monitor, *in_name} - {None, "epoch", "step"}
        return own | agree(own, keys) if keys else own

    hooks.wrap(callback, "_monitor_candidates", "monitors", candidates, undo)


def _agree_on_early_stopping(callback: EarlyStopping, agree: Callable[..., Any], undo: ExitStack) -> None:
    def check_the_mean(check: hooks.Method, trainer: Trainer) -> None:
        def validate_the_mean(validate: hooks.Method, logs: dict[str, Tensor]) -> bool:
            # The callback goes on to read `logs`, which is the trainer's own dictionary.
            for key, mean in agree(logs, [callback.monitor]).items():
                if key in logs:
                    meanwhile.callback(logs.__setitem__, key, logs[key])
                else:
                    meanwhile.callback(logs.pop, key)
                logs[key] = mean
            return validate(logs)

        with ExitStack() as meanwhile:
            hooks.wrap(callback, "_validate_condition_metric", "monitors", validate_the_mean, meanwhile)
            check(trainer)

    hooks.wrap(callback, "_run_early_stopping_check", "monitors", check_the_mean, undo)


def _agree_on_losses(agree: Callable[..., Any], undo: ExitStack) -> None:
    """Make `lr_find` follow the mean loss. Rank 0's is noisier, and is zero once its data has ended."""
    record = LRFinderCallback.on_train_batch_end

    def record_the_mean(callback: Any, trainer: Trainer, module: Any, outputs: Any, *args: Any) -> None:
        own = {"loss": outputs} if isinstance(outputs, Tensor) else dict(outputs or {})
        record(callback, trainer, module, own | agree(own, ["loss"]), *args)

    # This patches the class, since the tuner makes its callback in mid-run.
    patch(LRFinderCallback, "on_train_batch_end", record_the_mean, undo)


def mean_over_ranks(control: ControlPlane, own: Any) -> float | None:
    """Return the mean of a number over the ranks that have one."""
    values = {} if own is None else {"": torch.tensor(float(own), dtype=torch.float64, device="cpu")}
    mean = (values | _mean_by_key(control, torch.device("cpu"), values, [""], torch.float64)).get("")
    return None if mean is None else float(mean)


def _mean_by_key(
    control: ControlPlane,
    device: torch.device,
    metrics: Mapping[str, Any],
    keys: Collection[str],
    dtype: torch.dtype = torch.float32,
) -> dict[str, Tensor]:
    """For each key on which the ranks differ, return the mean over the ranks that have it."""
    control.negotiate(Op.REDUCE)
    own = {key: torch.as_tensor(metrics[key]).detach() for key in keys if key in metrics}
    per_rank = control.share_all({key: value.cpu() for key, value in own.items()})
    means = {}
    for key in keys:
        values = [theirs[key] for theirs in per_rank if key in theirs]
        if not all(torch.equal(value, values[0]) for value in values):
            means[key] = torch.stack([value.double() for value in values]).mean(0).to(device, dtype)
        elif values and key not in own:
            means[key] = values[0].to(device)
    return means


def negotiate_before_metrics_sync(control: ControlPlane, undo: ExitStack) -> None:
    sync = Metric._sync_dist

    def negotiate_and_sync(
        metric: Metric, dist_sync_fn: Gather = gather_all_tensors, process_group: Any = None
    ) -> None:
        if (process_group or metric.process_group) is None:
            control.negotiate(Op.COMPUTE_METRIC, zlib.crc32(type(metric).__name__.encode()))
            dist_sync_fn = even_out_lists(metric, control, dist_sync_fn)
        sync(metric, dist_sync_fn, process_group)

    # This patches the class, since metrics are also made in mid-run and kept outside the model.
    patch(Metric, "_sync_dist", negotiate_and_sync, undo)


def even_out_lists(metric: Metric, control: ControlPlane, gather: Gather) -> Gather:
    """Pad shorter list states, and return a gather that drops the padding. Negotiate before calling it.

    torchmetrics gathers a list state item by item, and aborts or hangs if the ranks' lists do not match. The
    metric has cached its own lists by now, and restores them after `compute`.
    """
    names = [name for name, default in metric._defaults.items() if isinstance(default, list)]
    if not names:
        return gather
    own = {name: _items(metric, name) for name in names}
    per_rank = control.share_all({name: _describe(items) for name, items in own.items()})
    holders: dict[int, list[int]] = {}
    for name, items in own.items():
        described = [states[name] for states in per_rank]
        if items is None or None in described:
            continue
        for position, (dtype, shape) in enumerate(max(described, key=len)):
            if position == len(items):
                items.append(torch.zeros(shape, dtype=getattr(torch, dtype), device=metric.device))
            holders[id(items[position])] = [r for r, theirs in enumerate(described) if position < len(theirs)]
        setattr(metric, name, items)

    def gather_real_items(item: Tensor, **kwargs: Any) -> list[Tensor]:
        gathered = gather(item, **kwargs)
        return [gathered[rank] for rank in holders[id(item)]] if id(item) in holders else gathered

    return gather_real_items


def _items(metric: Metric, name: str) -> list[Tensor] | None:
    state = getattr(metric, name)
    if not isinstance(state, list) or not all(isinstance(item, Tensor) for item in state):
        return None
    if state and metric._reductions[name] is dim_zero_cat:
        state = [dim_zero_cat(state)]
    return [item.view_as(item) for item in state]  # a tensor that is listed twice gets two identities


def _describe(items: list[Tensor] | None) -> list[tuple[str, list[int]]] | None:
    if items is None:
        return None
    return [(dtype_name(item.dtype), list(item.shape)) for item in items]
