"""What `.grad` holds when this rank has only a piece of the gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._guards import CompileContext
from torch.utils._pytree import tree_map_only

from lightning_dp.comm.users_calls import call_collective
from lightning_dp.engine.guard import METADATA_FUNCTIONS

_aten = torch.ops.aten


class ShardedGrad(Tensor):
    """Stands for the whole averaged gradient, and gathers it when user code needs its values."""

    whole: Callable[[], Tensor]
    zeroed: bool
    """Zeroing is put off, since it needs no gather and a peer may still want the old values."""
    incoming: Tensor | None
    """A local gradient that autograd has added, and that is not reduced yet."""

    @staticmethod
    def __new__(
        cls: type["ShardedGrad"],
        shape: torch.Size,
        stride: tuple[int, ...],
        like: Tensor,
        device: torch.device,
        whole: Callable[[], Tensor],
    ) -> "ShardedGrad":
        self = Tensor._make_wrapper_subclass(cls, shape, stride, dtype=like.dtype, device=device)
        self.whole, self.zeroed, self.incoming = whole, False, None
        return self

    def receive(self, gradient: Tensor) -> None:
        gradient = gradient.detach()
        self.incoming = gradient.clone() if self.incoming is None else self.incoming + gradient

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # The compiler inspects each parameter's gradient. Were it to use the values, dispatch would see it.
        if func in METADATA_FUNCTIONS or func is Tensor.detach_ or CompileContext.try_get():
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if func in (Tensor.zero_, torch._foreach_zero_):
            for gradient in args[0] if isinstance(args[0], list | tuple) else args:
                if isinstance(gradient, cls):
                    gradient.zeroed = True
                else:
                    gradient.zero_()
            return args[0]
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            func = Tensor.copy_
        return _call_on_wholes(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if type(torch._C._current_autograd_node()).__name__ != "AccumulateGrad":
            return _call_on_wholes(func, args, kwargs)
        if func is not _aten.add_.Tensor:
            raise RuntimeError(
                "`backward(create_graph=True)` cannot add to a sharded gradient. Call it through "
                "`self.manual_backward(loss, create_graph=True)`, or use `strategy='ldp_ddp'`."
            )
        args[0].receive(args[1])
        return args[0]


def _call_on_wholes(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    whole_args, whole_kwargs = tree_map_only(ShardedGrad, lambda g: g.whole(), (args, kwargs or {}))
    result = call_collective(func, whole_args, whole_kwargs)  # so that a collective counts as the user's
    # `p.grad += x` must assign the stand-in back.
    return args[0] if args and result is whole_args[0] else result
