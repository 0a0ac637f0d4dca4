"""Make `param.grad.norm().item()` the norm of the whole gradient. A DTensor would give this rank's part."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor


def reduce_scalars_on_read(meet: Callable[[], object], undo: ExitStack) -> None:
    """`meet` comes before each reduction, so that a read on one rank alone is an error and not a hang."""

    def reducing(read: Callable[[Tensor], Any]) -> Callable[[DTensor], Any]:
        def method(tensor: DTensor) -> Any:
            if not any(placement.is_partial() for placement in tensor.placements):
                return read(tensor)
            meet()
            return read(tensor.detach().full_tensor())  # type: ignore[attr-defined]

        return method

    for name in ("item", "__float__", "__int__", "__bool__"):
        if name not in vars(DTensor):
            setattr(DTensor, name, reducing(getattr(Tensor, name)))
            undo.callback(delattr, DTensor, name)
