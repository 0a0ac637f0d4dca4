"""A tensor whose values are on another pipeline stage: it has a shape and a dtype, and no memory.

Whatever is computed from one is absent too, and remembers where it came from. So code that only passes such
a tensor on runs, and code that needs its values gets an error that names the cause.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from lightning_dp.engine.interop.guard import Kind, classify

_READS_ONLY_THE_FORM = ("to", "type_as", "expand_as", "view_as", "reshape_as")
_LEAVES_TORCH = ("tolist", "numpy", "item", "__array__", "__reduce_ex__", "__dlpack__", "backward")


class CannotSplitError(RuntimeError):
    """The model, or code around it, needs something that no one pipeline stage has."""


class AbsentTensor(Tensor):
    """Stands for a weight of another stage, or for a result of one."""

    origin: str
    """What it was computed from, for an error message."""
    received: Tensor | None = None
    """The values that the previous stage has sent for it, if they could not take its place."""
    on_random: Callable[[], None] | None = None
    """Set on the class. It is called where a stage that has the values would draw random numbers."""

    @staticmethod
    def __new__(cls: type, shape: Any, dtype: torch.dtype, device: torch.device, origin: str) -> Any:
        tensor: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor.origin = origin
        return tensor

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation, kwargs = classify(func), kwargs or {}
        if operation.name in _LEAVES_TORCH:
            raise _needs_values(first_absent(args), f"`{operation.name}`")
        is_form = operation.name in _READS_ONLY_THE_FORM and not is_absent(args[0])
        if is_form or operation.kind is Kind.TEMPLATE:
            args, kwargs = tree_map_only(cls, _with_any_values, (args, kwargs))
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if operation.kind is Kind.METADATA:
                return func(*args, **kwargs)
            with torch._C._AutoDispatchBelowADInplaceOrView():  # No graph or view may refer to it.
                return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        source = first_absent((args, kwargs))
        assert source is not None
        names = [argument.name for argument in func._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        written = [
            given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write
        ]
        if any(isinstance(target, Tensor) and not is_absent(target) for target in tree_leaves(written)):
            raise _needs_values(source, f"`{func.__name__}` into an ordinary tensor")
        if torch.Tag.nondeterministic_seeded in func.tags and cls.on_random is not None:
            cls.on_random()
        if written and torch.Tag.inplace_view not in func.tags and len(func._schema.returns) <= 1:
            return written[0] if func._schema.returns else None
        device = given.get("device") or source.device
        try:
            meta_args, meta_kwargs = tree_map(_on_meta, (args, kwargs))
            result = func(*meta_args, **meta_kwargs)
        except (RuntimeError, NotImplementedError) as error:
            raise _needs_values(source, f"`{func.__name__}`") from error
        return tree_map_only(Tensor, lambda t: cls(t.shape, t.dtype, device, source.origin), result)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"AbsentTensor({list(self.shape)}, from {self.origin})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "AbsentTensor":
        raise _needs_values(self, "`deepcopy`")


def is_absent(value: object) -> bool:
    return type(value) is AbsentTensor


def first_absent(tree: Any) -> AbsentTensor | None:
    return next(filter(is_absent, tree_leaves(tree)), None)


def _needs_values(tensor: AbsentTensor | None, use: str) -> CannotSplitError:
    assert tensor is not None
    return CannotSplitError(
        f"{use} needs values that come from {tensor.origin}, which is on another pipeline stage. Outside "
        "the steps, read weights inside `with trainer.strategy.full_parameters():`, entered on all ranks. "
        "If a step needs them, use `strategy='ldp_fsdp2'`."
    )


def _with_any_values(tensor: AbsentTensor) -> Tensor:
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value
