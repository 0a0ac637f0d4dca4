"""What a torch function needs of its operands, told from its name."""

from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch


class Kind(Enum):
    METADATA = auto()
    ALIAS = auto()
    TEMPLATE = auto()
    """It makes a new tensor after its operand's shape, dtype and device."""
    CONVERT = auto()
    """It returns its operand, if that is as wanted already."""
    NORM = auto()
    DIFFERENTIATE = auto()
    OTHER = auto()


class Operation(NamedTuple):
    name: str
    """An attribute's name for reading it, and with "=" for assigning it."""
    kind: Kind
    in_place: bool
    elementwise: bool
    on_lists: bool


_NAMES = {
    Kind.METADATA: """
        size dim ndimension numel nelement stride storage_offset element_size is_contiguous is_floating_point
        is_complex is_signed is_conj is_neg is_inference is_pinned is_shared is_same_size get_device has_names
        data_ptr untyped_storage _typed_storage result_type _is_view requires_grad_ detach_ retain_grad
        register_hook register_post_accumulate_grad_hook __len__ __dir__ __hash__
    """,
    Kind.ALIAS: "data detach",
    Kind.TEMPLATE: """
        empty_like zeros_like ones_like full_like rand_like randn_like randint_like
        new new_empty new_zeros new_ones new_full new_tensor
    """,
    Kind.CONVERT: "to cpu cuda type type_as float double half bfloat16 contiguous",
    Kind.NORM: "norm linalg_vector_norm",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_ATTRIBUTES_WITH_VALUES = ("data", "data=", "grad=", "T", "mT", "H", "mH", "real", "imag")
_UNTAGGED_ELEMENTWISE = (
    *("copy", "zero", "fill", "masked_fill", "float", "double", "half", "bfloat16"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
    *("_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"),
)


@cache
def classify(func: Any) -> Operation:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(func.__self__, "__name__", "__cuda_array_interface__")
        name = attribute + ("" if name == "__get__" else "=")
        kind = _KINDS.get(name, Kind.OTHER) if name in _ATTRIBUTES_WITH_VALUES else Kind.METADATA
        return Operation(name, kind, in_place=False, elementwise=False, on_lists=False)
    if func in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
        return Operation(name, Kind.DIFFERENTIATE, in_place=False, elementwise=False, on_lists=False)
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    elementwise = _is_elementwise(name.removeprefix("_foreach_").removesuffix("_"))
    on_lists = name.startswith(("_foreach_", "_fused_"))
    return Operation(name, _KINDS.get(name, Kind.OTHER), in_place, elementwise, on_lists)


def norm_order(args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The order of a norm over all elements, given the arguments after the tensor. None for other norms."""
    options = {key: value for key, value in kwargs.items() if value is not None and value is not False}
    if len(args) > 1 or set(options) - {"p", "ord"}:
        return None
    order = next(iter([*args, *options.values()]), 2)
    return 2 if order in ("fro", None) else order


def _is_elementwise(name: str) -> bool:
    if name in _UNTAGGED_ELEMENTWISE:
        return True
    packet = (
        None if name.startswith("_") or name in ("equal", "frexp") else getattr(torch.ops.aten, name, None)
    )
    overloads = [o for o in ("default", "Tensor") if o in packet.overloads()] if callable(packet) else []
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)
