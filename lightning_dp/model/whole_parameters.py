"""Warn of the large parameters that a strategy which shards weights has left whole on every rank."""

import warnings
from collections.abc import Callable

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_dp.engine.interop.absent import is_absent
from lightning_dp.engine.quantised.module import has_sharded_components

_LARGE_NUMEL = 2**16


def warn_of_whole_parameters(root: nn.Module, is_sharded: Callable[[Tensor], bool]) -> None:
    whole = {
        name: param.numel() * param.itemsize
        for name, param in root.named_parameters()
        if not (is_lazy(param) or is_absent(param) or is_sharded(param) or has_sharded_components(param))
        and param.numel() >= _LARGE_NUMEL
    }
    if whole:
        names, size = ", ".join(f"'{name}'" for name in whole), sum(whole.values()) / 2**20
        warnings.warn(
            f"These parameters are not sharded, so every rank keeps all {size:.1f} MiB of them: "
            f"{names}. A parameter stays whole if it has an integer dtype or a class of its own, "
            "shares memory with another, is local to each rank, or belongs to a scripted module or a sparse "
            "embedding. Under ZeRO-3 it also does if it is below `persistence_threshold`, or trains without "
            "being in exactly one optimizer that can be sharded.",
            stacklevel=1,
        )
