"""Describe every kind of shard as rectangular boxes of the full tensor, and read boxes from a checkpoint.

Folders store boxes, so a checkpoint does not depend on how the run that wrote it was sharded.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map_only

from lightning_dp.engine.layout import Geometry, LocalShard

Leaf = Tensor | LocalShard
PART_BYTES = 2**24
"""The largest part of a tensor. It limits a message, and how much a reader loads beyond what it needs."""
_METADATA_METHODS = frozenset(
    {"__len__", "dim", "element_size", "is_complex", "is_floating_point", "nelement", "numel", "size"}
)


class Box(NamedTuple):
    """A rectangular region of a tensor, with an offset and a size for each dimension."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    def of(self, tensor: Tensor, origin: Sequence[int] | None = None) -> Tensor:
        """A view of this box in `tensor`, whose first element is at `origin`."""
        for dim, (offset, size) in enumerate(zip(self.offsets, self.sizes, strict=True)):
            tensor = tensor.narrow(dim, offset - (origin[dim] if origin else 0), size)
        return tensor

    def overlap(self, other: "Box") -> "Box":
        starts = tuple(map(max, self.offsets, other.offsets))
        stops = (min(a + m, b + n) for a, m, b, n in zip(*self, *other, strict=True))
        return Box(starts, tuple(max(0, stop - start) for start, stop in zip(starts, stops, strict=True)))


Chunk = tuple[Box, Any]
"""A box of a tensor, with the place where it is stored."""
Loader = Callable[[list[Chunk]], Iterable[Tensor]]


class StoredTensor(Tensor):
    """A tensor that is still in a checkpoint folder. Any operation reads it and returns ordinary tensors."""

    _chunks: list[Chunk]
    _load: Loader
    _loaded: Tensor | None
    """The values, once read. They are kept if they are edited in place, as `on_load_checkpoint` may do."""
    _version_when_read: int
    _last_read: list["StoredTensor"]
    """All tensors of a folder share this list, so that only one of them caches unedited values."""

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
        if func.__name__ in _METADATA_METHODS or (func.__name__ == "__get__" and func != Tensor.data.__get__):  # type: ignore[attr-defined]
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


def read_shard(value: Tensor, geometry: Geometry, elements: range) -> Tensor:
    """A fresh CPU copy of some elements of `value`, shaped as `geometry.shape_of(elements)`."""
    if value.shape != geometry.shape:
        raise ValueError(f"The saved tensor has shape {list(value.shape)}, not {list(geometry.shape)}.")
    result = geometry.view(torch.empty(len(elements), dtype=value.dtype, device="cpu"), 0, elements)
    _fill(value, list(_flat_shard_parts(geometry, elements, result)))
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


def is_sharded(value: Any) -> bool:
    return isinstance(value, DTensor | LocalShard)


def is_copy(leaf: Leaf) -> bool:
    """Whether a lower rank of a DTensor's mesh holds the same shard."""
    if not isinstance(leaf, DTensor):
        return False
    places = zip(leaf.placements, leaf.device_mesh.get_coordinate() or (), strict=False)
    return any(placement.is_replicate() and index for placement, index in places)


def is_divisible(value: Any) -> bool:
    """Whether it can be split into boxes. Sparse, quantised and lazy tensors are saved whole by rank 0."""
    if is_sharded(value) or not isinstance(value, Tensor):
        return is_sharded(value)
    special = value.is_quantized or is_lazy(value) or hasattr(value, "__tensor_flatten__")
    return value.layout == torch.strided and not special


def shape_of(leaf: Leaf) -> torch.Size:
    return leaf.geometry.shape if isinstance(leaf, LocalShard) else leaf.shape


def dtype_of(leaf: Leaf) -> torch.dtype:
    return leaf.values.dtype if isinstance(leaf, LocalShard) else leaf.dtype


def local_parts(leaf: Leaf) -> list[tuple[Box, Tensor]]:
    """This rank's boxes of a leaf, each with a view of its values of at most `PART_BYTES`."""
    if isinstance(leaf, LocalShard):
        parts = _flat_shard_parts(leaf.geometry, leaf.elements, leaf.values.detach())
    elif isinstance(leaf, DTensor):
        parts = _dtensor_parts(leaf)
    else:
        parts = iter([(Box.whole(leaf.shape), leaf.detach())])
    return [small for box, values in parts if box.numel for small in _split_to_limit(box, values)]


def _flat_shard_parts(geometry: Geometry, elements: range, values: Tensor) -> Iterator[tuple[Box, Tensor]]:
    """Split a range of a tensor's elements, counted in memory order, into boxes."""
    if elements == geometry.everything:
        yield Box.whole(geometry.shape), values
        return
    order = sorted(range(len(geometry.shape)), key=lambda dim: -geometry.stride[dim])
    inverse_order = [order.index(dim) for dim in range(len(order))]
    shape = [geometry.shape[dim] for dim in order]
    position = elements.start
    while position < elements.stop:
        box = _largest_box(shape, position, elements.stop)
        flat = values.narrow(0, position - elements.start, box.numel)
        offsets, sizes = (tuple(field[dim] for dim in inverse_order) for field in box)
        yield Box(offsets, sizes), flat.view(box.sizes).permute(inverse_order)
        position += box.numel


def _largest_box(shape: list[int], start: int, stop: int) -> Box:
    """The largest box of a contiguous tensor that begins at element `start` and ends by `stop`."""
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    offsets = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
    dim = next(dim for dim, stride in enumerate(strides) if start % stride == 0 and start + stride <= stop)
    length = min(shape[dim] - offsets[dim], (stop - start) // strides[dim])
    return Box(offsets, (*[1] * dim, length, *shape[dim + 1 :]))


def _dtensor_parts(tensor: DTensor) -> Iterator[tuple[Box, Tensor]]:
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return
    held: dict[int, Tensor] = {}  # for each sharded dimension, the indices that this rank holds
    placement: Any
    for mesh_dim, placement in enumerate(tensor.placements):
        if placement.is_partial():
            raise ValueError("A DTensor with a pending reduction cannot be saved; redistribute it first.")
        if not placement.is_replicate():
            dim = placement.dim % tensor.ndim
            indices = held.get(dim, torch.arange(tensor.shape[dim], device="cpu"))
            groups = int(getattr(placement, "split_factor", 1))  # a strided shard takes from each group
            chunks = (_chunk(indices, groups, group) for group in range(groups))
            held[dim] = torch.cat([_chunk(c, mesh.size(mesh_dim), coordinate[mesh_dim]) for c in chunks])
    local = tensor._local_tensor.detach()
    local = getattr(local, "_tensor", local)  # torchao wraps the shards that it gathers in FP8
    runs = [
        _consecutive_runs(held[dim]) if dim in held else [(0, 0, size)]
        for dim, size in enumerate(tensor.shape)
    ]
    for choice in itertools.product(*runs):
        offsets, positions, sizes = (tuple(run[field] for run in choice) for field in range(3))
        yield Box(offsets, sizes), Box(positions, sizes).of(local)


def _chunk(indices: Tensor, count: int, which: int) -> Tensor:
    size = -(-len(indices) // count)
    return indices[which * size : (which + 1) * size]


def _consecutive_runs(indices: Tensor) -> list[tuple[int, int, int]]:
    """The first index, position and length of each run of consecutive indices."""
    edges = [0, *((indices.diff() != 1).nonzero().flatten() + 1).tolist(), len(indices)]
    return [(int(indices[a]), a, b - a) for a, b in itertools.pairwise(edges) if b > a]


def _split_to_limit(box: Box, values: Tensor) -> Iterator[tuple[Box, Tensor]]:
    size = box.numel * values.element_size()
    if size <= PART_BYTES:
        yield box, values
        return
    dim = next(dim for dim, length in enumerate(box.sizes) if length > 1)
    offsets = list(box.offsets)
    for part in values.split(max(1, PART_BYTES * box.sizes[dim] // size), dim):
        yield from _split_to_limit(Box(tuple(offsets), tuple(part.shape)), part)
        offsets[dim] += part.shape[dim]
