"""Lazy modules, whose tensors get their shapes and values in the first forward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from lightning_dp.comm.control import ControlPlane, Op, Request
from lightning_dp.engine.interop.module_copies import hide_from_copies

_UNINITIALIZED = "_lightning_dp_lazy"


@contextmanager
def without_lazy_tensors(root: nn.Module, parameters: bool = True) -> Iterator[None]:
    """Hide uninitialised tensors from code that would look at their shapes or values."""
    tables: list[dict[str, Any]] = [m._buffers for m in root.modules()]
    tables += [m._parameters for m in root.modules() if parameters]
    hidden = [(table, name, tensor) for table in tables for name, tensor in table.items() if is_lazy(tensor)]
    for table, name, _ in hidden:
        table[name] = None
    try:
        yield
    finally:
        for table, name, tensor in hidden:
            table[name] = tensor


def shape_lazy_tensors(root: nn.Module, saved: Callable[[str], Tensor | None]) -> None:
    """Give lazy tensors the shapes of those that are about to be loaded, which `saved` finds by name."""
    for name, tensor in (*root.named_parameters(), *root.named_buffers()):
        if is_lazy(tensor) and (values := saved(name)) is not None and not is_lazy(values):
            tensor.materialize(values.shape)


class _Uninitialized:
    """A lazy module that has not run yet, with the hook that reports its first forward."""

    def __init__(
        self, module: nn.Module, tensors: Sequence[Tensor], on_initialized: Callable[[], None]
    ) -> None:
        self.module = module
        self.tensors = tensors
        self.on_initialized = on_initialized
        hide_from_copies(module)
        vars(module)[_UNINITIALIZED] = self
        self._hook: RemovableHandle = module.register_forward_pre_hook(_after_initialisation)

    def unhook(self) -> None:
        self._hook.remove()
        del vars(self.module)[_UNINITIALIZED]


class LazyModules:
    """Makes the first rank that initialises a lazy module send its values to all others before it uses them.

    That rank negotiates a change of layout, whose subject is the module's number, counted from 1.
    """

    def __init__(self, root: nn.Module, control: ControlPlane, change_layout: Callable[..., None]) -> None:
        self._root = root
        self._control = control
        self._change_layout = change_layout
        self._uninitialized: dict[int, _Uninitialized] = {}
        self._count = 0

    def discover(self) -> None:
        for module in self._root.modules():
            own = (*module._parameters.values(), *module._buffers.values())
            tensors = [tensor for tensor in own if tensor is not None and is_lazy(tensor)]
            if tensors and not vars(module).get(_UNINITIALIZED):
                number = self._count = self._count + 1
                self._uninitialized[number] = _Uninitialized(
                    module, tensors, partial(self._request_layout, number)
                )

    @torch.no_grad()
    def share(self, requests: list[Request]) -> list[Tensor]:
        """Handle the requests that are about lazy modules, and return the tensors that now have values."""
        sources = {request.subject: request.rank for request in reversed(requests) if request.subject}
        shared: list[Tensor] = []
        for number, source in sorted(sources.items()):
            pending = self._uninitialized.pop(number)
            own = pending.tensors if source == self._control.rank else None
            for tensor, values in zip(pending.tensors, self._control.share(own, source), strict=True):
                if is_lazy(tensor):
                    with torch.inference_mode(False):
                        tensor.materialize(values.shape)
                if tensor.shape != values.shape:
                    raise RuntimeError(
                        f"A lazy {type(pending.module).__name__} got a tensor of shape {list(tensor.shape)} "
                        f"here, but {list(values.shape)} on rank {source}. Give it inputs of one size."
                    )
                tensor.copy_(values)
            pending.unhook()
            shared += pending.tensors
        return shared

    def close(self) -> None:
        while self._uninitialized:
            self._uninitialized.popitem()[1].unhook()

    def _request_layout(self, number: int) -> None:
        if not any(map(is_lazy, self._uninitialized[number].tensors)):
            self._change_layout(self._control.negotiate(Op.CHANGE_LAYOUT, number))


@torch.compiler.disable
def _after_initialisation(module: nn.Module, _: object) -> None:
    if pending := vars(module).get(_UNINITIALIZED):
        pending.on_initialized()
