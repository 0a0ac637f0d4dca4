"""What a parameter's `.data` is while its values are elsewhere. Code that gets past the guard finds an error.

A placeholder is a lazily negated NaN. torch resolves that negation by `copy_` before any kernel reads the
tensor, which gives us a hook below Python, where `torch.tensor(param)` and TorchScript pass too.
"""

import warnings
from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from lightning_dp.engine.guard import is_guarded, keeper_of
from lightning_dp.engine.slots import Slot

_NEGATIVE = torch._C.DispatchKeySet(torch._C.DispatchKey.Negative)
_MARK = "_lightning_dp_placeholder"

moving_data = partial(torch._C._ExcludeDispatchKeyGuard, _NEGATIVE)
"""A context for our own assignments to `.data`, in which a placeholder is an ordinary tensor."""


def placeholders_for(slots: Sequence[Slot], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    _register_kernels()
    with torch.inference_mode(False):
        nan = torch.full((), torch.nan, dtype=dtype, device=device)
        placeholders = [nan.expand(slot.geometry.shape).data for slot in slots]
    setattr(nan.untyped_storage(), _MARK, True)
    for placeholder in placeholders if device.type != "meta" else ():
        torch._C._set_neg(placeholder, True)
    return placeholders


@cache
def _register_kernels() -> torch.library.Library:
    """For good, since placeholders may outlive a run. Only lazily negated tensors come here."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing kernels that only pass the call on
        library.impl("copy_", _copy, "Negative")
        library.impl("_has_compatible_shallow_copy_type", _before_assigning_data, "Negative")
    return library


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    with torch._C.DisableTorchFunction(), moving_data():
        if isinstance(source, Tensor) and hasattr(source.untyped_storage(), _MARK):
            raise RuntimeError(
                "This code reads a parameter in a way that ZeRO cannot intercept, such as "
                "`torch.tensor(param)`, while its values are on other ranks. Pass `param.detach()` instead."
            )
        return target.copy_(source, non_blocking)


def _before_assigning_data(target: Tensor, source: Tensor) -> bool:
    """`target.data = param` asks this first, and then takes whatever memory the parameter has."""
    if is_guarded(source) and (keeper := keeper_of(source)) is not None:
        with keeper.lend():
            pass
    with torch._C.DisableTorchFunction(), moving_data():
        return torch._has_compatible_shallow_copy_type(target, source)
