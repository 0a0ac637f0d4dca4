"""Read parts of a checkpoint's tensors, whether they are in memory, mapped, or still in a folder."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_dp.checkpoint.boxes import Box, piece_parts
from lightning_dp.engine.slots import Geometry

__all__ = ["read_box", "read_piece"]

Chunk = tuple[Box, Any]
"""A box of a tensor, and where it is stored."""
Loader = Callable[[list[Chunk]], Iterable[Tensor]]
_NEEDS_NO_VALUES = frozenset(
    {"__len__", "dim", "element_size", "is_complex", "is_floating_point", "nelement", "numel", "size"}
)


class StoredTensor(Tensor):
    """A tensor in a folder. Any operation on it reads it, and gives ordinary tensors."""

    _chunks: list[Chunk]
    _load: Loader
    _loaded: Tensor | None
    """What was last read. It is kept if it is edited in place, as `on_load_checkpoint` may do."""
    _version_when_read: int
    _last_read: list["StoredTensor"]
    """Shared by a folder's tensors, so that only one of them keeps values that nobody has edited."""

    @staticmethod
    def __new__(
        cls: type,
        shape: torch.Size,
        dtype: torch.dtype,
        chunks: list[Chunk],
        load: Loader,
        last_read: list["StoredTensor"],
    ) -> Any:
        tensor: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        tensor._chunks, tensor._load, tensor._loaded, tensor._last_read = chunks, load, None, last_read
        return tensor

    def _read(self) -> Tensor:
        if self._loaded is None:
            while self._last_read:
                other = self._last_read.pop()
                if other._loaded is not None and other._loaded._version == other._version_when_read:
                    other._loaded = None
            with torch.inference_mode(False):
                self._loaded = read_box(self, *Box.whole(self.shape))
            self._version_when_read = self._loaded._version
            self._last_read.append(self)
        return self._loaded

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in _NEEDS_NO_VALUES or (func.__name__ == "__get__" and func != Tensor.data.__get__):  # type: ignore[attr-defined]
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls._read, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().__reduce_ex__(protocol)


def read_box(value: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """A fresh CPU copy of the box of `value` that begins at `offsets`."""
    result = torch.empty(tuple(sizes), dtype=value.dtype, device="cpu")
    _fill(value, [(Box(tuple(offsets), tuple(sizes)), result)])
    return result


def read_piece(value: Tensor, geometry: Geometry, elements: range) -> Tensor:
    """A fresh CPU copy of some elements of `value`, shaped as `geometry.shape_of(elements)`."""
    if value.shape != geometry.shape:
        raise ValueError(f"The saved tensor has shape {list(value.shape)}, not {list(geometry.shape)}.")
    result = geometry.view(torch.empty(len(elements), dtype=value.dtype, device="cpu"), 0, elements)
    _fill(value, list(piece_parts(geometry, elements, result)))
    return result


@torch.no_grad()
def _fill(value: Tensor, targets: list[tuple[Box, Tensor]]) -> None:
    targets = [(box, target) for box, target in targets if box.numel]
    shape = value.shape
    if any(box.overlap(Box.whole(shape)) != box for box, _ in targets):
        raise ValueError(f"The part to read lies outside the saved tensor of shape {list(shape)}.")
    if isinstance(value, StoredTensor) and value._loaded is None:
        chunks = [chunk for chunk in value._chunks if any(box.overlap(chunk[0]).numel for box, _ in targets)]
        sources = zip((box for box, _ in chunks), value._load(chunks), strict=True)
    else:
        sources = zip([Box.whole(shape)], [value], strict=True)
    for chunk, stored in sources:
        for box, target in targets:
            if (part := box.overlap(chunk)).numel:
                part.of(target, box.offsets).copy_(part.of(stored, chunk.offsets))
