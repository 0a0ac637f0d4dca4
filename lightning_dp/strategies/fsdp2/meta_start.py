"""Initialise a model that was built on the meta device, with one block whole at a time.

Finished blocks are parked, spread over all ranks, until `fully_shard` takes them. Initialisers always see
whole tensors and rank 0's values win, so the weights are those that one process would draw.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_dp.comm.broadcast import broadcast_tensors
from lightning_dp.comm.compat import all_gather_single
from lightning_dp.strategies import meta


def materialise(
    model: nn.Module, blocks: list[nn.Module], group: dist.ProcessGroup, device: torch.device
) -> list[str]:
    """Returns the names of the tensors that nothing has initialised."""
    block_of = {id(param): block for block in reversed(blocks) for param in block.parameters()}
    unfinished: list[Tensor] = []
    gathered: list[_Values] = []

    def park_finished_block(created: Tensor) -> None:
        block = block_of.get(id(created))
        if unfinished and block_of[id(unfinished[0])] is not block:
            while unfinished:
                param = unfinished.pop()
                _replace_data(param, _Parked(param, _Values(param.data, group, gathered)))
        if block is not None and type(created) is nn.Parameter:
            unfinished.append(created)

    blank = meta.materialise(model, device, park_finished_block)
    while gathered:
        gathered.pop().spread()
    return blank


def make_whole(param: Tensor) -> None:
    if isinstance(param, _Parked):
        _replace_data(param, param.parked.gather())


class _Values:
    """One tensor's values: either whole, or this rank's share of rank 0's."""

    def __init__(self, whole: Tensor, group: dist.ProcessGroup, gathered: list["_Values"]) -> None:
        self.gathered = gathered
        """Those of the model's parked tensors that the last operation made whole."""
        self._group = group
        self._shape = whole.shape
        self._held = whole
        self.spread()

    def spread(self) -> None:
        broadcast_tensors([self._held], self._group, self._held.device)
        size = -(-self._held.numel() // self._group.size())
        own = self._held.reshape(-1)[self._group.rank() * size :][:size]
        self._held = torch.cat([own, own.new_zeros(size - len(own))])

    def gather(self) -> Tensor:
        flat = self._held.new_empty(len(self._held) * self._group.size())
        all_gather_single(flat, self._held, self._group)
        return flat[: self._shape.numel()].view(self._shape)

    def whole(self) -> Tensor:
        if self not in self.gathered:
            self._held = self.gather()
            self.gathered.append(self)
        return self._held


class _Parked(Tensor):
    """Whole from when an outer module's initialiser touches it until it touches another."""

    parked: _Values
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type, like: Tensor, values: _Values) -> Any:
        tensor: Any = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        tensor.parked = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return _Parked(args[0], args[0].parked)
        needed = [leaf.parked for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Parked)]
        gathered = needed[0].gathered
        for values in [values for values in gathered if values not in needed]:
            gathered.remove(values)
            values.spread()
        args, kwargs = tree_map_only(_Parked, lambda tensor: tensor.parked.whole(), (args, kwargs or {}))
        return func(*args, **kwargs)


def _replace_data(param: Tensor, data: Tensor) -> None:
    """Keep the parameter's identity, and so its ties, and what the user has set on it."""
    replacement = nn.Parameter(data, param.requires_grad)
    vars(replacement).update({k: v for k, v in vars(param).items() if k not in ("_is_param", "parked")})
    torch.utils.swap_tensors(param, replacement)
