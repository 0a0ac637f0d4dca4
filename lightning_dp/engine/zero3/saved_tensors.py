"""Keep autograd from holding unsharded weights.

Saved-tensor hooks store a reference to the parameter, and unshard it again when backward needs it. Backward
therefore gathers exactly what it uses, however a block returns or keeps its results.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch.autograd import graph
from typing_extensions import override

from lightning_dp._compat.patches import patch
from lightning_dp.engine.interop.guard import UnshardedParameter, is_guarded, provider_of
from lightning_dp.engine.zero3.weights import ShardedWeights

_PLAIN_CLASSES = (Tensor, nn.Parameter, UnshardedParameter)
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _never_compiled(function: _Function) -> _Function:
    """Like `torch.compiler.disable` for a function that only C++ calls, but at no cost for each call."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


class WeightSource(Protocol):
    """What the saved-tensor hooks need of the `Unsharder`."""

    def gathered(self, tensor: Tensor) -> ShardedWeights | None: ...

    def values_of(self, param: Tensor) -> Tensor: ...

    def pin_units_in_use(self) -> None: ...

    def note_stream(self) -> None: ...


class _WeightReference(NamedTuple):
    param: Tensor
    version: int
    dtype: torch.dtype
    window: tuple[torch.Size, tuple[int, ...], int] | None  # shape, stride and offset within the parameter


def save_weight_references(source: WeightSource) -> AbstractContextManager[object]:
    """Return a context in which autograd saves references to unsharded weights, and not their memory."""
    outer = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if not torch.is_grad_enabled() or (
        outer and isinstance(getattr(outer[0], "__self__", None), _SavedTensorHooks)
    ):
        return nullcontext()
    return _SavedTensorHooks(source, outer)


class _SavedTensorHooks(ExitStack):
    """Packs a weight as a `_WeightReference`. If other hooks were active before, it defers to them."""

    def __init__(
        self, source: WeightSource, outer: tuple[Callable[..., Any], Callable[..., Any]] | None
    ) -> None:
        super().__init__()
        self._source = source
        self._outer = outer
        self._disable_all = graph.disable_saved_tensors_hooks

    @override
    def __enter__(self) -> "_SavedTensorHooks":
        self.enter_context(graph.saved_tensors_hooks(self.pack, self.unpack))
        patch(graph, "disable_saved_tensors_hooks", self._disable, self)
        return self

    @contextmanager
    def _disable(self, message: str) -> Iterator[None]:
        """Remove the hooks during `torch.func.grad`, which refuses to run under any."""
        top = torch._C._autograd._top_saved_tensors_default_hooks(False)
        hooks = graph.saved_tensors_hooks(self.pack, self.unpack)
        if ours := bool(top) and top[0] == self.pack:
            self._source.pin_units_in_use()
            hooks.__exit__()
        try:
            with self._disable_all(message):
                yield
        finally:
            if ours:
                hooks.__enter__()

    @_never_compiled
    def pack(self, tensor: Tensor) -> Any:
        self._source.note_stream()
        if self._outer is not None:
            # Activation checkpointing must see every tensor. A view of a weight keeps it unsharded.
            return self._outer[0](tensor.detach() if isinstance(tensor, nn.Parameter) else tensor)
        return self._reference(tensor) or (tensor.detach(), tensor._version)

    @_never_compiled
    def unpack(self, packed: Any) -> Tensor:
        if self._outer is not None:
            return self._outer[1](packed)
        tensor, is_reference = packed[0], type(packed) is _WeightReference
        if tensor._version != packed[1]:  # Autograd checks this only when there are no hooks.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a tensor of shape {list(tensor.shape)}"
            )
        if not is_reference:
            return tensor
        if (values := self._source.values_of(tensor)).dtype != packed.dtype:
            values = values.to(packed.dtype)
        if packed.window is None:
            return values.detach()
        shape, stride, offset = packed.window
        return values.as_strided(shape, stride, int(values.storage_offset()) + offset)

    def _reference(self, tensor: Tensor) -> _WeightReference | None:
        if type(tensor) not in _PLAIN_CLASSES:
            # A guarded parameter has been saved by a custom autograd function.
            return (
                _WeightReference(tensor, tensor._version, tensor.dtype, None) if is_guarded(tensor) else None
            )
        if not torch._C._has_storage(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return None
        if (weights := self._source.gathered(tensor)) is not None and tensor.dtype == weights.dtype:
            view = weights.view_at(int(tensor.storage_offset()))
            param, start = view.param, view.offset
        elif (original := _cast_from(tensor if (base := tensor._base) is None else base)) is not None:
            param, start = original, 0
        else:
            return None
        if tensor.layout != torch.strided or tensor.is_conj():
            return None
        window = (tensor.shape, tensor.stride(), int(tensor.storage_offset()) - start)
        return _WeightReference(param, param._version, tensor.dtype, window)


def _cast_from(tensor: Tensor) -> Tensor | None:
    """Return the ZeRO-3 parameter that autocast copied to `tensor`. Such copies add up to the model."""
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0" or tensor._version:
        return None
    param = getattr(node.next_functions[0][0], "variable", None)
    if param is None or provider_of(param) is None or is_guarded(param):
        return None
    return param if (param.device, param.stride()) == (tensor.device, tensor.stride()) else None
