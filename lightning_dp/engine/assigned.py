"""After `param.data = tensor`, one process has one memory for both. A sharded parameter takes a copy.

So a later write to that tensor raises, and keeping it brings a warning.
"""

import warnings
import weakref
from typing import NamedTuple

import torch
from torch import Tensor


class _Source(NamedTuple):
    name: str
    storage: "weakref.ref[torch.UntypedStorage]"
    layout: tuple[int, torch.Size, tuple[int, ...]]
    dtype: torch.dtype
    digest: Tensor


_sources: dict[int, _Source] = {}
"""By the parameter's id."""


def note_assignment(param: Tensor, name: str, values: Tensor) -> None:
    if type(values) is Tensor and values.layout == torch.strided and not values.is_meta:
        layout = (int(values.storage_offset()), values.shape, values.stride())
        storage = weakref.ref(values.untyped_storage())
        _sources[id(param)] = _Source(name, storage, layout, values.dtype, _digest(values))


def check_assignments() -> None:
    """Call it once for each step, when all assignments so far are noted."""
    for key, source in list(_sources.items()):
        if (storage := source.storage()) is None:
            del _sources[key]
            continue
        values = torch.empty(0, dtype=source.dtype, device=storage.device).set_(storage, *source.layout)
        problem = (
            f"A tensor was assigned to the `.data` of '{source.name}', which is sharded and took a copy of it"
        )
        advice = "Write `param.data.copy_(tensor)` each time, or use `strategy='ldp_ddp'`."
        if not torch.allclose(_digest(values), source.digest, rtol=0, atol=0, equal_nan=True):
            del _sources[key]
            raise RuntimeError(f"{problem}. A later change to that tensor cannot reach it. {advice}")
        warnings.warn(
            "Your code keeps a tensor that it has assigned to a sharded parameter's `.data`. The parameter "
            f"took a copy, so that tensor does not follow training. {advice}",
            stacklevel=1,
        )


def forget_assignments() -> None:
    _sources.clear()


def _digest(values: Tensor) -> Tensor:
    values = values.detach().to(torch.promote_types(values.dtype, torch.float32))
    return torch.stack([values.sum(), values.abs().sum().to(values.dtype)])
