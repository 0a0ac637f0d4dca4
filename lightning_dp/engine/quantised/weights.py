"""Find a model's quantised weights and their components, without importing the libraries that made them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

DATA = "data"
"""The component of a bitsandbytes weight that is the parameter itself."""

_Slots = dict[str, list[tuple[Any, str]]]
"""For each component, the objects that hold it and the attribute under which they do."""


def is_quantised(tensor: Tensor | None) -> bool:
    """It is also true of a bitsandbytes weight that will be quantised when it is moved to its device."""
    if tensor is None or type(tensor) in (Tensor, nn.Parameter):
        return False
    if _is_bitsandbytes(tensor, "Int8Params"):
        return not vars(tensor)["has_fp16_weights"]
    parts = inner_tensors(tensor).values()
    is_packed = any(part.itemsize == 1 or not part.is_floating_point() for part in parts)
    return is_packed or _is_bitsandbytes(tensor, "Params4bit")


def inner_tensors(tensor: Tensor) -> dict[str, Tensor]:
    """Return the components of a tensor subclass such as torchao's. Any other tensor has none."""
    return {name: getattr(*slots[0]) for name, slots in _inner_slots(tensor).items()}


def is_wrapper(value: Any) -> bool:
    return hasattr(type(value), "__tensor_flatten__") and not isinstance(value, DTensor)


def _inner_slots(tensor: Any, prefix: str = "") -> _Slots:
    slots: _Slots = {}
    for name in tensor.__tensor_flatten__()[0] if is_wrapper(tensor) else ():
        nested = _inner_slots(getattr(tensor, name), f"{prefix}{name}.")
        slots.update(nested or {prefix + name: [(tensor, name)]})
    return slots


def _is_bitsandbytes(tensor: Tensor, name: str) -> bool:
    return any(c.__name__ == name and c.__module__.startswith("bitsandbytes.") for c in type(tensor).__mro__)


@dataclass
class QuantisedWeight:
    """One quantised parameter or buffer, with all the places where it is registered."""

    names: list[str] = field(default_factory=list)
    places: list[tuple[nn.Module, str]] = field(default_factory=list)

    @property
    def tensor(self) -> Any:
        owner, attribute = self.places[0]
        return _table_of(owner, attribute)[attribute]

    @property
    def has_4_bits(self) -> bool:
        """Whether it is a 4-bit weight of bitsandbytes."""
        return _is_bitsandbytes(self.tensor, "Params4bit")

    @property
    def is_pending(self) -> bool:
        """Whether it still holds the floats that bitsandbytes is going to quantise."""
        if is_wrapper(self.tensor):
            return False
        return not self.tensor.bnb_quantized if self.has_4_bits else self.tensor.dtype != torch.int8

    def components(self) -> dict[str, Tensor]:
        return {name: getattr(*slots[0]) for name, slots in self._slots().items()}

    def set_components(self, components: Mapping[str, Tensor]) -> None:
        for name, slots in self._slots().items():
            for holder, attribute in slots:
                setattr(holder, attribute, components[name])

    def register(self, tensor: Tensor) -> None:
        """Put another tensor in its places."""
        for owner, attribute in self.places:
            _table_of(owner, attribute)[attribute] = tensor

    def _slots(self) -> _Slots:
        tensor = self.tensor
        if is_wrapper(tensor):
            return _inner_slots(tensor)
        slots: _Slots = {DATA: [(tensor, "data")]}
        if self.has_4_bits:
            # The names are those of bitsandbytes' state dict.
            if (state := tensor.quant_state) is not None:
                slots.update(absmax=[(state, "absmax")], quant_map=[(state, "code")])
            if state is not None and state.nested:
                slots.update(
                    nested_absmax=[(state.state2, "absmax")],
                    nested_quant_map=[(state.state2, "code")],
                    nested_offset=[(state, "offset")],
                )
            return slots
        # The first forward of an 8-bit layer moves these two from the parameter to the layer's `state`.
        for holder in (tensor, *(getattr(owner, "state", None) for owner, _ in self.places)):
            for name, attribute in ((DATA, "CB"), ("SCB", "SCB")):
                if getattr(holder, attribute, None) is not None:
                    slots.setdefault(name, []).append((holder, attribute))
        return slots


def quantised_weights(root: nn.Module) -> list[QuantisedWeight]:
    found: dict[int, QuantisedWeight] = {}
    for path, module in root.named_modules(remove_duplicate=False):
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
            if is_quantised(tensor):
                weight = found.setdefault(id(tensor), QuantisedWeight())
                weight.names.append(f"{path}.{attribute}".lstrip("."))
                weight.places.append((module, attribute))
    return list(found.values())


@contextmanager
def without_quantised(root: nn.Module) -> Iterator[None]:
    """Take the quantised weights off their modules for a while. A cast would ruin bytes stored as floats."""
    taken: list[tuple[QuantisedWeight, Any]] = [(weight, weight.tensor) for weight in quantised_weights(root)]
    absent: Any = None
    for weight, _ in taken:
        weight.register(absent)
    try:
        yield
    finally:
        for weight, tensor in taken:
            weight.register(tensor)


def _table_of(owner: nn.Module, attribute: str) -> dict[str, Any]:
    return owner._parameters if attribute in owner._parameters else owner._buffers
