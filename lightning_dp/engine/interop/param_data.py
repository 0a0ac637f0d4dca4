"""Handle the `.data` of sharded parameters: the placeholder that stands there, and users' assignments to it.

A placeholder is a lazily negated NaN. torch resolves the negation with `copy_` before any kernel reads the
tensor. That is a hook below Python, which raises for code that gets past the guard, such as TorchScript.

After `param.data = tensor`, an ordinary parameter shares the tensor's memory, but a sharded one takes a copy.
So keeping the tensor gives a warning, and a later write to it raises.
"""

import warnings
import weakref
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_dp.engine.interop.guard import is_guarded, provider_of
from lightning_dp.engine.layout import ParamView

_NEGATIVE = torch._C.DispatchKeySet(torch._C.DispatchKey.Negative)
_MARK = "_lightning_dp_placeholder"

moving_data = partial(torch._C._ExcludeDispatchKeyGuard, _NEGATIVE)
"""A context for our own assignments to `.data`, in which a placeholder is an ordinary tensor."""


class _AssignedTensor(NamedTuple):
    name: str
    storage: "weakref.ref[torch.UntypedStorage]"
    layout: tuple[int, torch.Size, tuple[int, ...]]
    dtype: torch.dtype
    digest: Tensor


assignments: dict[int, _AssignedTensor] = {}
"""The tensors that user code has assigned to `.data`, by the parameter's id."""


def placeholders_for(
    param_views: Sequence[ParamView], dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """Return, for each parameter, a tensor of its shape that takes no memory and raises when it is read."""
    _register_kernels()
    with torch.inference_mode(False):
        nan = torch.full((), torch.nan, dtype=dtype, device=device)
        placeholders = [nan.expand(view.geometry.shape).data for view in param_views]
    setattr(nan.untyped_storage(), _MARK, True)
    for placeholder in placeholders if device.type != "meta" else ():
        torch._C._set_neg(placeholder, True)
    return placeholders


@cache
def _register_kernels() -> torch.library.Library:
    """Register them permanently, since placeholders may outlive a run. Only negated tensors reach them."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that we replace its fall-through kernels.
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
    """Unshard `source`. `target.data = source` runs this kernel just before it takes the source's memory."""
    if is_guarded(source) and (provider := provider_of(source)) is not None:
        with provider.provide():
            pass
    with torch._C.DisableTorchFunction(), moving_data():
        return torch._has_compatible_shallow_copy_type(target, source)


def note_assignment(param: Tensor, name: str, values: Tensor) -> None:
    if type(values) is Tensor and values.layout == torch.strided and not values.is_meta:
        layout = (int(values.storage_offset()), values.shape, values.stride())
        storage = weakref.ref(values.untyped_storage())
        assignments[id(param)] = _AssignedTensor(name, storage, layout, values.dtype, _digest(values))


def check_assignments() -> None:
    """Warn if user code keeps an assigned tensor, and raise if it has changed one. Call it once a step."""
    for key, source in list(assignments.items()):
        if (storage := source.storage()) is None:
            del assignments[key]
            continue
        values = torch.empty(0, dtype=source.dtype, device=storage.device).set_(storage, *source.layout)
        problem = (
            f"A tensor was assigned to the `.data` of '{source.name}', which is sharded and took a copy of it"
        )
        advice = "Write `param.data.copy_(tensor)` each time, or use `strategy='ldp_ddp'`."
        if not torch.allclose(_digest(values), source.digest, rtol=0, atol=0, equal_nan=True):
            del assignments[key]
            raise RuntimeError(f"{problem}. A later change to that tensor cannot reach it. {advice}")
        warnings.warn(
            "Your code keeps a tensor that it has assigned to a sharded parameter's `.data`. The parameter "
            f"took a copy, so that tensor does not follow training. {advice}",
            stacklevel=1,
        )


def forget_assignments() -> None:
    assignments.clear()


def _digest(values: Tensor) -> Tensor:
    values = values.detach().to(torch.promote_types(values.dtype, torch.float32))
    return torch.stack([values.sum(), values.abs().sum().to(values.dtype)])
