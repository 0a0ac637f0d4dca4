"""Make autograd save a reference in place of a gathered weight, and gather it again in backward.

So backward gathers exactly what it uses, however a block returns or keeps its results.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.autograd import graph

from lightning_dp.engine.guard import LentParameter, is_guarded, keeper_of
from lightning_dp.engine.paged_weights import PagedWeights


class WeightSource(Protocol):
    def gathered(self, tensor: Tensor) -> PagedWeights | None: ...

    def values_of(self, param: Tensor) -> Tensor: ...

    def pin_units_in_use(self) -> None: ...

    def note_stream(self) -> None: ...


class _Reference(NamedTuple):
    param: Tensor
    version: int
    dtype: torch.dtype
    view: tuple[torch.Size, tuple[int, ...], int] | None
    """Shape, stride and offset within the parameter."""


def saving_references(source: WeightSource) -> AbstractContextManager[object]:
    outer = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if not torch.is_grad_enabled() or (outer and isinstance(getattr(outer[0], "__self__", None), _Hooks)):
        return nullcontext()
    return _Hooks(source, outer).installed()


class _Hooks:
    def __init__(
        self, source: WeightSource, outer: tuple[Callable[..., Any], Callable[..., Any]] | None
    ) -> None:
        self._source = source
        self._outer = outer

    @contextmanager
    def installed(self) -> Iterator[None]:
        """`torch.func.grad` refuses to run under saved-tensor hooks, so these step aside for it."""
        usual = graph.disable_saved_tensors_hooks

        @contextmanager
        def disable(message: str) -> Iterator[None]:
            top = torch._C._autograd._top_saved_tensors_default_hooks(False)
            if ours := bool(top) and top[0] == self.pack:
                self._source.pin_units_in_use()
                hooks.__exit__()
            try:
                with usual(message):
                    yield
            finally:
                if ours:
                    hooks.__enter__()

        hooks = graph.saved_tensors_hooks(self.pack, self.unpack)
        graph.disable_saved_tensors_hooks = disable  # type: ignore[assignment]
        try:
            with hooks:
                yield
        finally:
            graph.disable_saved_tensors_hooks = usual

    @torch.compiler.disable
    def pack(self, tensor: Tensor) -> Any:
        self._source.note_stream()
        if self._outer is not None:
            # Activation checkpointing must see every tensor. A view of a weight keeps it gathered.
            return self._outer[0](tensor.detach() if isinstance(tensor, nn.Parameter) else tensor)
        return self._reference(tensor) or (tensor.detach(), tensor._version)

    @torch.compiler.disable
    def unpack(self, packed: Any) -> Tensor:
        if self._outer is not None:
            return self._outer[1](packed)
        tensor, version = packed[:2]
        if tensor._version != version:  # autograd checks that only when there are no hooks
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a tensor of shape {list(tensor.shape)}"
            )
        if not isinstance(packed, _Reference):
            return tensor
        if (values := self._source.values_of(packed.param)).dtype != packed.dtype:
            values = values.to(packed.dtype)
        if packed.view is None:
            return values.detach()
        shape, stride, offset = packed.view
        return values.as_strided(shape, stride, int(values.storage_offset()) + offset)

    def _reference(self, tensor: Tensor) -> _Reference | None:
        if is_guarded(tensor):  # saved by a custom autograd function
            return _Reference(tensor, tensor._version, tensor.dtype, None)
        if (
            type(tensor) not in (Tensor, nn.Parameter, LentParameter)
            or tensor.layout != torch.strided
            or tensor.is_conj()
        ):
            return None
        if not torch._C._has_storage(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return None
        offset = int(tensor.storage_offset())
        if (weights := self._source.gathered(tensor)) is not None and tensor.dtype == weights.dtype:
            slot = weights.slots[bisect_right(weights.slots, offset, key=lambda slot: slot.offset) - 1]
            param, offset = slot.param, offset - slot.offset
        elif (original := _cast_from(tensor if tensor._base is None else tensor._base)) is not None:
            param = original
        else:
            return None
        return _Reference(param, param._version, tensor.dtype, (tensor.shape, tensor.stride(), offset))


def _cast_from(tensor: Tensor) -> Tensor | None:
    """The paged parameter that `tensor` is autocast's copy of. Such copies would add up to the model."""
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0" or tensor._version:
        return None
    param = getattr(node.next_functions[0][0], "variable", None)
    if param is None or keeper_of(param) is None or is_guarded(param):
        return None
    return param if (param.device, param.stride()) == (tensor.device, tensor.stride()) else None
