"""Set-up moves weights into buckets or shards, which cuts off the views that user code took before."""

import warnings
import weakref
from itertools import chain

import torch
from torch import Tensor, nn

from lightning_dp.engine.unit import unit_of


class EarlierViews:
    def __init__(self) -> None:
        self._storages: list[tuple[str, weakref.ref[torch.UntypedStorage]]] = []

    def note(self, module: nn.Module) -> None:
        """Call it before the weights move."""
        for name, param in module.named_parameters():
            if (storage := _storage_of(param)) is not None:
                self._storages.append((name, weakref.ref(storage)))

    def warn_if_kept(self, module: nn.Module) -> None:
        """Call it once set-up holds none of the old memory itself."""
        storages, self._storages = self._storages, []
        kept = [(name, storage) for name, reference in storages if (storage := reference()) is not None]
        if not kept:
            return
        in_use = [_storage_of(tensor) for tensor in chain(module.parameters(), module.buffers())]
        addresses = {storage._cdata for storage in in_use if storage is not None}
        if (name := next((name for name, old in kept if old._cdata not in addresses), None)) is not None:
            warn_of_cut_off_views(f"Set-up has moved '{name}' in memory.")


def warn_of_cut_off_views(cause: str) -> None:
    warnings.warn(
        f"{cause} Your code keeps a view from before, such as its `.data` or a `state_dict()`, which no "
        "longer follows training, and writes to which are lost. If it should follow, take it again, in "
        "`on_train_start` or later.",
        stacklevel=1,
    )


def _storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    if type(tensor) not in (Tensor, nn.Parameter) or unit_of(tensor) is not None:
        return None
    return tensor.untyped_storage() if tensor.layout == torch.strided and not tensor.is_meta else None
