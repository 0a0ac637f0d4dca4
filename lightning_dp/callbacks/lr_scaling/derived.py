"""Scaled rates that know the schedule's rate, so that `group["lr"] *= 0.5` is not scaled a second time."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_dp.comm.trees import map_leaves


class ScaledRate(float):
    """Arithmetic on it is also done on `base`. A rate that is written with a `base` is taken at that."""

    __slots__ = ("base",)
    base: float

    def __new__(cls, value: float, base: float) -> "ScaledRate":
        self = super().__new__(cls, value)
        self.base = base
        return self

    def __reduce__(self) -> Any:
        return float, (float(self),)


def _following(operation: Callable[[Any, Any], Any], reflected: bool) -> Callable[[ScaledRate, Any], Any]:
    def method(rate: ScaledRate, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        pairs = [(float(rate), float(other)), (rate.base, getattr(other, "base", None) or float(other))]
        value, base = (operation(*(reversed(pair) if reflected else pair)) for pair in pairs)
        return ScaledRate(value, base)

    return method


for _name in ("add", "sub", "mul", "truediv"):
    setattr(ScaledRate, f"__{_name}__", _following(getattr(operator, _name), reflected=False))
    setattr(ScaledRate, f"__r{_name}__", _following(getattr(operator, _name), reflected=True))


class ScaledTensor(Tensor):
    """A rate that is a tensor. It notes being multiplied or divided in place."""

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
    """`torch.load(weights_only=True)` would refuse them."""
    return map_leaves(lambda _, leaf: float(leaf) if type(leaf) is ScaledRate else leaf, tree)
