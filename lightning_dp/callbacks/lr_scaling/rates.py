"""Keep two rates for each parameter group: the schedule's, and the scaled one that is in force.

`param_groups` hold the scaled rate. Schedulers run while they hold the schedule's, so each computes just
what it would without scaling, whether from the last rate, from its base rates, or against a floor.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_dp.callbacks.lr_scaling.derived import ScaledRate, ScaledTensor, as_plain

Rate = float | Tensor
# On the optimizer, which may outlive the callback and come back in another `fit`.
_RECORDS = "_lightning_dp_rates"


@dataclass
class _Record:
    base: Rate
    factor: float
    written: Rate
    version: int
    is_replaced: bool = False

    def is_untouched(self, rate: Rate) -> bool:
        return rate is self.written and getattr(rate, "_version", 0) == self.version

    def holds(self, rate: Rate) -> bool:
        """Whether `rate` is what we wrote, or a copy. A tensor is read only if it has been written to."""
        return not self.is_replaced and (self.is_untouched(rate) or bool(rate == self.base * self.factor))

    def follow(self, change: Callable[[], Tensor]) -> Tensor:
        """A tensor is multiplied in place. If it held our rate, the schedule's changes by the same factor."""
        was_ours = self.is_untouched(self.written)
        rate = change()
        if was_ours:
            self.base, self.version = rate.detach() / self.factor, rate._version
        return rate


class Rates:
    def __init__(self) -> None:
        self._scaled: list[tuple[Optimizer, float]] = []
        self._is_hand_written = self._has_warned = False

    def scale(self, optimizers: Sequence[Optimizer], factors: Sequence[float], has_batch: bool) -> None:
        """A rank without a batch is sent the others' rates, which are scaled already."""
        self._scaled = list(zip(optimizers, factors, strict=True))
        for optimizer, factor in self._scaled:
            pairs = list(zip(optimizer.param_groups, _records(optimizer), strict=False))
            # The next rate of a schedule that is written by hand may happen to equal the one in force.
            for group, record in pairs if self._is_hand_written and has_batch else ():
                record.is_replaced = not record.is_untouched(group["lr"])
            is_edited = not all(record.holds(group["lr"]) for group, record in pairs)
            self._is_hand_written |= is_edited
            is_set = any(not r.holds(g["lr"]) and type(g["lr"]) is not ScaledRate for g, r in pairs)
            if is_set and factor != 1:
                self._warn_of_an_edit()
            if is_edited or [record.factor for _, record in pairs] != [factor] * len(optimizer.param_groups):
                _scale(optimizer, factor)

    def unscale(self) -> None:
        scaled, self._scaled = self._scaled, []
        for optimizer, _ in scaled:
            unscale(optimizer)

    def leave_in_force(self) -> None:
        for optimizer, factor in self._scaled:
            if any(type(group.get("lr")) is ScaledRate for group in optimizer.param_groups):
                _scale(optimizer, factor)  # one may have been derived since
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
        """Each optimizer's factor and base rates."""
        return [(factor, list(map(float, base_rates(optimizer)))) for optimizer, factor in self._scaled]

    def adopt(self, state: list[tuple[float, list[float]]]) -> None:
        """Recognise the rates that a peer has scaled, which a DiLoCo replica gets when it joins."""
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


def base_rates(optimizer: Optimizer) -> list[Rate]:
    """The schedule's rates. One that we did not write is such a rate itself."""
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
        if record is not None and record.holds(rate):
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
    """Leave the rates in force, as ordinary numbers and tensors."""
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
        _Record(base, factor, group["lr"], getattr(group["lr"], "_version", 0))
        for base, group in zip(bases, optimizer.param_groups, strict=True)
    ]
    for record in records if factor != 1 else ():
        if type(record.written) in (Tensor, ScaledTensor):
            vars(record.written)["on_scaling"] = record.follow
            record.written.__class__ = ScaledTensor


def _scaled(base: Rate, factor: float) -> Rate:
    return base * factor if factor == 1 or isinstance(base, Tensor) else ScaledRate(base * factor, base)


def _write(optimizer: Optimizer, rates: Sequence[Rate]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        if isinstance(group["lr"], Tensor):  # in place, for compiled and captured steps
            group["lr"].detach().copy_(torch.as_tensor(rate, dtype=group["lr"].dtype))
        else:
            group["lr"] = rate


def _records(optimizer: Optimizer) -> list[_Record]:
    return vars(optimizer).get(_RECORDS, [])
