"""The tensor that stands in for a sharded component of a quantised weight.

Note [Components hold no memory]
The libraries keep components for backward in ways that no saved-tensor hook sees: bitsandbytes puts a view of
the weight, and the object with its scales, on the autograd context. So a `ShardedComponent` only names a
place in a block, and so does every view of it. An operation that needs its values gathers the block and reads
them there. Backward thus gathers what it uses, and no module needs a hook.
"""

import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import UnsupportedFakeTensorException
from torch.overrides import enable_reentrant_dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_dp.engine.layout import LocalShard
from lightning_dp.engine.quantised.blocks import ByteBlock

_OWN_FIELDS = ("_lightning_dp_block", "_lightning_dp_layout")


class ShardedComponent(Tensor):
    """A read-only tensor whose values are spread over the ranks; see Note [Components hold no memory]."""

    _lightning_dp_block: ByteBlock
    _lightning_dp_layout: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type, block: ByteBlock, layout: Tensor) -> Any:
        with torch.inference_mode(False):  # An inference tensor could not be a view of an ordinary one.
            tensor: Any = Tensor._make_wrapper_subclass(
                cls,
                layout.shape,
                layout.stride(),
                layout.storage_offset(),
                dtype=layout.dtype,
                device=block.transport.device,
                storage_size=0,
            )
        tensor._lightning_dp_block, tensor._lightning_dp_layout = block, layout
        return tensor

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view and isinstance(args[0], ShardedComponent):
            # In inference mode, operations that may or may not copy, such as `to`, arrive undecomposed.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            block, views = block_of(args[0]), func(args[0]._lightning_dp_layout, *args[1:], **kwargs)
            if isinstance(views, Tensor):
                return ShardedComponent(block, views)
            return [ShardedComponent(block, view) for view in views]
        if func._schema.is_mutable:
            _refuse_writes(func, args, kwargs)
        args, kwargs = tree_map_only(ShardedComponent, _gathered, (args, kwargs))
        if func.namespace == "aten":
            return func(*args, **kwargs)
        with enable_reentrant_dispatch(), torch.no_grad():  # A kernel written in Python must see autocast.
            return func(*args, **kwargs)

    @torch.no_grad()
    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        """Write to this rank's shard, as `load_state_dict` needs."""
        block, layout = block_of(self), self._lightning_dp_layout
        if not _is_same_place(self, other):
            span = 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride(), strict=True))
            if span != self.numel():  # It is a view with gaps.
                raise _read_only_error(self)
            values = _gathered(other) if isinstance(other, ShardedComponent) else other
            block.gatherer.overwrite(
                block, layout, values if values.shape == self.shape else values.expand_as(layout)
            )
        return self

    @property
    def data(self) -> Tensor:
        return ShardedComponent(block_of(self), self._lightning_dp_layout)

    @data.setter
    def data(self, values: Tensor) -> None:
        if not _is_same_place(self, values):
            raise _read_only_error(self)

    # These reach a tensor's memory without an operation that we would see.

    def untyped_storage(self) -> torch.UntypedStorage:
        """Break the graph where `torch.compile` takes in a weight. Its kernels would find no memory here."""
        if torch.compiler.is_compiling():
            raise UnsupportedFakeTensorException("a sharded quantised weight")
        return super().untyped_storage()

    def data_ptr(self) -> int:
        return _gathered(self).data_ptr()

    def tolist(self) -> Any:
        return _gathered(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(sharded, shape={list(self.shape)}, dtype={self.dtype})"


class ShardedParameter(ShardedComponent):
    """Mixed into the class of a bitsandbytes parameter, which is its own largest component."""

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """Packed values have no other dtype to go to."""
        if torch.empty(0, device=self.device).to(*args, **kwargs).device != self.device:
            raise _read_only_error(self)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(with_data(self, self.clone()), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return with_data(self, self.clone()).__reduce_ex__(protocol)


def with_data(param: Tensor, data: Tensor) -> Tensor:
    """Return a bitsandbytes parameter like `param` with other data. Either of the two may be sharded."""
    kind: Any = type(param).__bases__[1] if isinstance(param, ShardedParameter) else type(param)
    if isinstance(data, ShardedComponent):
        result = ShardedComponent.__new__(_sharded_class(kind), block_of(data), data._lightning_dp_layout)
    else:
        result = Tensor._make_subclass(kind, data, False)
    vars(result).update((name, value) for name, value in vars(param).items() if name not in _OWN_FIELDS)
    return result


def block_of(component: ShardedComponent) -> ByteBlock:
    return component._lightning_dp_block


def local_shard(component: ShardedComponent) -> LocalShard:
    return block_of(component).local_shard(component._lightning_dp_layout)


@cache
def _sharded_class(kind: type) -> type:
    return type(kind.__name__, (ShardedParameter, kind), {})  # peft recognises the class by its name.


def _gathered(component: ShardedComponent) -> Tensor:
    block, layout = block_of(component), component._lightning_dp_layout
    full = block.gatherer.bytes_of(block)
    return full.view(layout.dtype).as_strided(layout.shape, layout.stride(), layout.storage_offset())


def _is_same_place(component: ShardedComponent, other: Tensor) -> bool:
    if not isinstance(other, ShardedComponent) or block_of(other) is not block_of(component):
        return False
    first, second = ((t.dtype, t.shape, t.stride(), t.storage_offset()) for t in (component, other))
    return first == second


def _refuse_writes(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    for position, argument in enumerate(func._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            for target in tree_leaves(args[position] if position < len(args) else kwargs.get(argument.name)):
                if isinstance(target, ShardedComponent):
                    raise _read_only_error(target)


def _read_only_error(component: ShardedComponent) -> RuntimeError:
    return RuntimeError(
        f"The quantised weights around '{block_of(component).name}' are sharded, and cannot be edited or "
        "moved. Do that inside `with trainer.strategy.full_parameters():`, entered on all ranks."
    )
