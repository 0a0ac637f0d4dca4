"""Show an element-wise optimizer this rank's parts as ordinary tensors.

DTensor's own dispatch of a list operation takes time with the square of the list's length.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_dp.engine.layout import Split
from lightning_dp.engine.optimizer_rules import KNOWN_SPLITS
from lightning_dp.strategies.fsdp2.shard import Shard, wrap


def can_step_locally(optimizer: Optimizer, params: list[Tensor]) -> bool:
    is_ours = all(type(param) is Shard or not isinstance(param, DTensor) for param in params)
    return is_ours and KNOWN_SPLITS.get(type(optimizer)) is Split.EVEN


@contextmanager
def local_parts(optimizer: Optimizer) -> Iterator[None]:
    groups, states = optimizer.param_groups, optimizer.state
    lists = [group["params"] for group in groups]
    # Aliases, since two parameters may have one local tensor, as after `weight_norm`.
    parts = {p: p._local_tensor.detach() for params in lists for p in params if type(p) is Shard}
    for shard, part in parts.items():
        part.grad = _local(shard.grad)
        if shard in states:
            states[part] = {key: _local(value) for key, value in states[shard].items()}
    for group in groups:
        group["params"] = [parts.get(param, param) for param in group["params"]]
    try:
        yield
    finally:
        for group, params in zip(groups, lists, strict=True):
            group["params"] = params
        for shard, part in parts.items():
            for key, value in states.pop(part, {}).items():
                if value is not _local(states[shard].get(key)):
                    is_part = isinstance(value, Tensor) and value.ndim > 0
                    states[shard][key] = wrap(value, shard._spread) if is_part else value


def _local(value: Any) -> Any:
    return value._local_tensor if isinstance(value, DTensor) else value
