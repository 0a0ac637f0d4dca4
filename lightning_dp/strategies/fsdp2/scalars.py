"""Under tensor parallelism, make `.item()` of a sum over a split layer cover all of its parts."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_dp.comm.errors import RanksDisagreeError


def reduce_scalars_on_read(meet: Callable[[], object], undo: ExitStack) -> None:
    """`meet` comes before each reduction, so that a read on one rank alone is an error and not a hang."""

    def reducing(read: Callable[[Tensor], Any]) -> Callable[[DTensor], Any]:
        def method(tensor: DTensor) -> Any:
            if not any(placement.is_partial() for placement in tensor.placements):
                return read(tensor)
            try:
                meet()
            except RanksDisagreeError as error:
                raise RanksDisagreeError(
                    "A number that sums over a DTensor's shards, such as a weight's norm, must be read on "
                    "all ranks. To read it on one, use `strategy='ldp_zero3'`."
                ) from error
            # `torch.tensor([norm, ...])`, as in Lightning's `grad_norm`, has switched subclasses off.
            with (
                _allow(torch._C.DispatchKey.Python),
                _allow(torch._C.DispatchKey.PythonTLSSnapshot),
                torch.no_grad(),
            ):
                return read(tensor.full_tensor().clone())

        return method

    for name in ("item", "__float__", "__int__", "__bool__"):
        if name not in vars(DTensor):
            setattr(DTensor, name, reducing(getattr(Tensor, name)))
            undo.callback(delattr, DTensor, name)


def _allow(key: torch._C.DispatchKey) -> Any:
    return torch._C._SetExcludeDispatchKeyGuard(key, False)
