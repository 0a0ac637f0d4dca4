"""Keep two learning rates for each parameter group: the schedule's base rate, and the scaled one.

`param_groups` normally hold the scaled rate, for the optimizer and for loggers. The base rate is put back
while a scheduler runs, so the scheduler computes exactly what it would without scaling. A scaled rate also
tracks its base through arithmetic, so that `group["lr"] *= 0.5` is not scaled a second time.
"""

import math
import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_dp._compat.lightning import (
    BaseFinetuning,
    Callback,
    LearningRateMonitor,
    StochasticWeightAveraging,
)
from lightning_dp._compat.patches import override_on
from lightning_dp.comm.messages import map_leaves
from lightning_dp.loop import hooks

Rate = float | Tensor
# The records are an attribute of the optimizer, which may outlive the callback and return in another `fit`.
_RECORDS = "_lightning_dp_rates"
_STEP_METHODS = ("step", "step_update")  # timm's schedulers have both


class RateScaler:
    """Keeps the optimizers' rates scaled. `LRScaling` calls `scale` in every hook around a step."""

    def __init__(self) -> None:
        self._scaled: list[tuple[Optimizer, float]] = []
        self._is_set_by_user = self._has_warned = False

    def scale(self, optimizers: Sequence[Optimizer], factors: Sequence[float], has_batch: bool) -> None:
        """Apply the factors. A rank without a batch has received the others' rates, already scaled."""
        self._scaled = list(zip(optimizers, factors, strict=True))
        for optimizer, factor in self._scaled:
            pairs = list(zip(optimizer.param_groups, _records(optimizer), strict=False))
            # The next rate of a schedule that is written by hand may happen to equal the one in force.
            for group, record in pairs if self._is_set_by_user and has_batch else ():
                record.is_replaced = not record.is_unmodified(group["lr"])
            is_edited = not all(record.matches(group["lr"]) for group, record in pairs)
            self._is_set_by_user |= is_edited
            is_assigned = any(not r.matches(g["lr"]) and type(g["lr"]) is not ScaledRate for g, r in pairs)
            if is_assigned and factor != 1:
                self._warn_of_an_edit()
            if is_edited or [record.factor for _, record in pairs] != [factor] * len(optimizer.param_groups):
                _scale(optimizer, factor)

    def unscale(self) -> None:
        scaled, self._scaled = self._scaled, []
        for optimizer, _ in scaled:
            unscale(optimizer)

    def finish(self) -> None:
        """Leave the scaled rates in the optimizers, as plain numbers and tensors."""
        for optimizer, factor in self._scaled:
            if any(type(group.get("lr")) is ScaledRate for group in optimizer.param_groups):
                _scale(optimizer, factor)  # user code may have derived a new rate from a scaled one
            make_plain(optimizer)

    def call_unscaled(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        scaled = self._scaled
        self.unscale()
        try:
            return function(*args, **kwargs)
        finally:
            self._scaled = scaled
            for optimizer, factor in scaled:
                _scale(optimizer, factor)

    def state(self) -> list[tuple[float, list[float]]]:
        """Return each optimizer's factor and base rates."""
        return [(factor, list(map(float, base_rates(optimizer)))) for optimizer, factor in self._scaled]

    def adopt_peer_rates(self, state: list[tuple[float, list[float]]]) -> None:
        """Mark the rates as already scaled, after a joining DiLoCo replica got them from a peer."""
        for number, ((optimizer, _), (factor, bases)) in enumerate(zip(self._scaled, state, strict=False)):
            rates = [float(group["lr"]) for group in optimizer.param_groups]
            pairs = zip(rates, bases, strict=False)
            if len(rates) == len(bases) and all(math.isclose(r, b * factor, rel_tol=1e-6) for r, b in pairs):
                _write(optimizer, bases)
                vars(optimizer).pop(_RECORDS, None)
                _scale(optimizer, factor)
                self._scaled[number] = optimizer, factor

    def _warn_of_an_edit(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "Your code has set a learning rate in `param_groups`. LRScaling takes it as a rate for "
                "`base_batch_size`, and scales it. To change the rate in force instead, multiply it, as in "
                "`group['lr'] *= 0.5`.",
                stacklevel=1,
            )


@dataclass
class _RateRecord:
    """What was last written to one group's `lr`, so that edits by other code can be detected."""

    base: Rate
    factor: float
    written: Rate
    version: int
    is_replaced: bool = False

    def is_unmodified(self, rate: Rate) -> bool:
        return rate is self.written and getattr(rate, "_version", 0) == self.version

    def matches(self, rate: Rate) -> bool:
        """Return whether `rate` equals what we wrote. A tensor is read only if it was modified."""
        return not self.is_replaced and (self.is_unmodified(rate) or bool(rate == self.base * self.factor))

    def track_in_place(self, change: Callable[[], Tensor]) -> Tensor:
        """Run an in-place product. If the tensor held our rate, update the base rate to match."""
        was_ours = self.is_unmodified(self.written)
        rate = change()
        if was_ours:
            self.base, self.version = rate.detach() / self.factor, rate._version
        return rate


class ScaledRate(float):
    """A scaled rate that carries its `base`. Arithmetic on it is applied to `base` too."""

    __slots__ = ("base",)
    base: float

    def __new__(cls, value: float, base: float) -> "ScaledRate":
        self = super().__new__(cls, value)
        self.base = base
        return self

    def __reduce__(self) -> Any:
        return float, (float(self),)


def _paired_operator(
    operation: Callable[[Any, Any], Any], reflected: bool
) -> Callable[[ScaledRate, Any], Any]:
    def method(rate: ScaledRate, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        pairs = [(float(rate), float(other)), (rate.base, getattr(other, "base", None) or float(other))]
        value, base = (operation(*(reversed(pair) if reflected else pair)) for pair in pairs)
        return ScaledRate(value, base)

    return method


for _name in ("add", "sub", "mul", "truediv"):
    setattr(ScaledRate, f"__{_name}__", _paired_operator(getattr(operator, _name), reflected=False))
    setattr(ScaledRate, f"__r{_name}__", _paired_operator(getattr(operator, _name), reflected=True))


class ScaledTensor(Tensor):
    """A scaled tensor rate, which reports in-place products and quotients to its `_RateRecord`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    on_scaling: Callable[[Callable[[], Tensor]], Tensor]

    def __imul__(self, factor: Any) -> Any:  # type: ignore[misc]
        return self.mul_(factor)

    def __itruediv__(self, divisor: Any) -> Any:  # type: ignore[misc]
        return self.div_(divisor)

    def mul_(self, factor: Any) -> Any:
        return self.on_scaling(lambda: Tensor.mul_(self, factor))

    def div_(self, divisor: Any) -> Any:  # type: ignore[override]
        return self.on_scaling(lambda: Tensor.div_(self, divisor))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def as_plain(rate: Any) -> Any:
    if type(rate) is ScaledTensor:
        rate.__class__ = Tensor  # type: ignore[assignment]
        del vars(rate)["on_scaling"]
    return float(rate) if type(rate) is ScaledRate else rate


def without_scaled_rates(tree: Any) -> Any:
    """Replace each `ScaledRate` with a float, since `torch.load(weights_only=True)` refuses the class."""
    return map_leaves(lambda _, leaf: float(leaf) if type(leaf) is ScaledRate else leaf, tree)


def base_rates(optimizer: Optimizer) -> list[Rate]:
    """Return the unscaled rates. A plain number that other code has written counts as unscaled."""
    records = _records(optimizer)
    rates: list[Any] = [group.get("lr") for group in optimizer.param_groups]
    if any(rate is None for rate in rates):
        raise ValueError(
            f"{type(optimizer).__name__} has a parameter group with no `lr`, so LRScaling has nothing to "
            "scale. Give it a rate, or remove the callback."
        )
    shared = {id(record.written): record for record in records if isinstance(record.written, Tensor)}
    bases = []
    for position, rate in enumerate(rates):
        # A new group that is given no rate gets the optimizer's default, which may be a tensor in use.
        record = records[position] if position < len(records) else shared.get(id(rate))
        if record is not None and record.matches(rate):
            bases.append(record.base)
        elif type(rate) is ScaledRate:
            bases.append(rate.base)
        else:
            bases.append(rate.detach().clone() if isinstance(rate, Tensor) else rate)
    return bases


def is_scaled(optimizer: Optimizer) -> bool:
    return _RECORDS in vars(optimizer)


def unscale(optimizer: Optimizer) -> None:
    if is_scaled(optimizer):
        _write(optimizer, base_rates(optimizer))
        del vars(optimizer)[_RECORDS]
        make_plain(optimizer)


def make_plain(optimizer: Optimizer) -> None:
    """Turn the rates into ordinary numbers and tensors, without changing their values."""
    for group, record in zip_longest(optimizer.param_groups, _records(optimizer)):
        if group is not None and "lr" in group:
            is_ours = record is not None and group["lr"] is record.written
            group["lr"] = as_plain(group["lr"])
            if is_ours:
                record.written = group["lr"]


def _scale(optimizer: Optimizer, factor: float) -> None:
    bases = base_rates(optimizer)
    _write(optimizer, [_scaled(base, factor) for base in bases])
    records = vars(optimizer)[_RECORDS] = [
        _RateRecord(base, factor, group["lr"], getattr(group["lr"], "_version", 0))
        for base, group in zip(bases, optimizer.param_groups, strict=True)
    ]
    for record in records if factor != 1 else ():
        if type(record.written) in (Tensor, ScaledTensor):
            vars(record.written)["on_scaling"] = record.track_in_place
            record.written.__class__ = ScaledTensor


def _scaled(base: Rate, factor: float) -> Rate:
    return base * factor if factor == 1 or isinstance(base, Tensor) else ScaledRate(base * factor, base)


def _write(optimizer: Optimizer, rates: Sequence[Rate]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        if isinstance(group["lr"], Tensor):  # in place, for compiled and captured steps
            group["lr"].detach().copy_(torch.as_tensor(rate, dtype=group["lr"].dtype))
        else:
            group["lr"] = rate


def _records(optimizer: Optimizer) -> list[_RateRecord]:
    return vars(optimizer).get(_RECORDS, [])


def schedulers_in_attributes(owners: Iterable[object]) -> list[LRScheduler]:
    """Find the schedulers that users keep in an attribute, or a container in one, to step by hand."""
    found = []
    for value in (value for owner in owners for value in vars(owner).values()):
        items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        found += [item for item in items if isinstance(item, LRScheduler)]
    return found


def wrap_scheduler(scheduler: Any, scaler: RateScaler, undo: ExitStack) -> None:
    wrappers: dict[str, Callable[..., Any]] = dict.fromkeys(_STEP_METHODS, scaler.call_unscaled)
    wrappers |= {"get_last_lr": partial(_current_rates, scheduler), "state_dict": _without_wrappers}
    for name, around in wrappers.items():
        if hasattr(scheduler, name):
            override_on(scheduler, name, partial(around, getattr(scheduler, name)), undo)


def wrap_optimizer(optimizer: Any, undo: ExitStack) -> None:
    if hasattr(optimizer, "_optimizer_state_dict_post_hooks"):
        handle = optimizer.register_state_dict_post_hook(lambda _, packed: without_scaled_rates(packed))
        undo.enter_context(handle)


def wrap_callbacks(
    callbacks: Iterable[Callback], scaler: RateScaler, refresh: Callable[[], None], undo: ExitStack
) -> None:
    """Show base rates to callbacks that derive rates and scaled ones to loggers, in any callback order."""

    def refreshed(hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        refresh()
        hook(*args, **kwargs)

    for callback in callbacks:
        if isinstance(callback, BaseFinetuning | StochasticWeightAveraging):
            hooks.wrap(callback, "on_train_epoch_start", "lr_scaling", scaler.call_unscaled, undo)
        elif isinstance(callback, LearningRateMonitor):
            for name in ("on_train_epoch_start", "on_train_batch_start"):
                hooks.wrap(callback, name, "lr_scaling", refreshed, undo)


def _current_rates(scheduler: Any, _: object) -> list[Any]:
    return [as_plain(group["lr"] * 1) for group in scheduler.optimizer.param_groups]  # a tensor is copied


def _without_wrappers(state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """A scheduler's state dict is all of its attributes, which would include our wrappers."""
    return {k: v for k, v in state_dict().items() if k not in (*_STEP_METHODS, "get_last_lr", "state_dict")}
