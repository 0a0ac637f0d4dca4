"""Decide whether a run ends by unsharding its model, or an optimizer, on every rank."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_dp.checkpoint.storage import available_bytes
from lightning_dp.comm.control import ControlPlane

_SHARE_OF_FREE_MEMORY = 0.5
_STATE_BYTES = 8  # for each element, assuming Adam
PART_OF = "_lightning_dp_part_of"
"""The attribute by which a module refers to the `fully_shard` model that it belongs to."""


class ShardedInPlace(Protocol):
    """A `fully_shard` model, as other strategies see it. They unshard it for good, or within a context."""

    def make_whole(self) -> None: ...

    def held_whole(self, module: nn.Module) -> Any: ...


def sharded_models_in(root: nn.Module) -> list[ShardedInPlace]:
    return list(dict.fromkeys(vars(module)[PART_OF] for module in root.modules() if PART_OF in vars(module)))


def weights_fit(module: nn.Module, ranks_per_host: int, control: ControlPlane) -> bool:
    """Whether every host has memory for unsharded weights. All ranks must call it, after a negotiation."""
    params = (param for param in module.parameters() if not is_lazy(param))
    return _fits(sum(param.numel() * param.dtype.itemsize for param in params) * ranks_per_host, control)


def optimizers_should_be_whole(
    module: nn.Module, optimizers: Sequence[Optimizer], ranks_per_host: int, control: ControlPlane
) -> bool:
    """Whether the module holds one of `optimizers`, and their unsharded state fits in memory.

    One rank alone may copy the module, and that optimizer with it. All ranks must call it, after a
    negotiation.
    """
    items = (item for each in module.modules() for item in _optimizers_and_schedulers(each))
    kept = (getattr(item, "optimizer", item) for item in items)
    ours = set(map(id, optimizers))
    if not any(control.maximum([any(id(item) in ours for item in kept)])):
        return False
    numel = sum(param.numel() for param in module.parameters() if param.requires_grad and not is_lazy(param))
    return _fits(numel * _STATE_BYTES * ranks_per_host, control)


def _fits(nbytes: int, control: ControlPlane) -> bool:
    return not any(control.maximum([nbytes > _SHARE_OF_FREE_MEMORY * available_bytes()]))


def _optimizers_and_schedulers(module: nn.Module) -> Iterable[Any]:
    for name, value in vars(module).items():
        items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        if name not in ("_modules", "_parameters", "_buffers"):
            yield from (item for item in items if isinstance(item, Optimizer | LRScheduler))
