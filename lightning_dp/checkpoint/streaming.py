"""Describe tensors without reading them, and write them to a safetensors file one at a time."""

import ctypes
import json
import mmap
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import IO

import torch
from torch import Tensor

from lightning_dp.checkpoint.boxes import Box, read_box

_UNMAP_BYTES = 2**18
SAFETENSORS_DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor whose values are read or computed on demand."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[], Tensor]
    """Returns the values, which the caller may overwrite. They may be in a wider dtype than `dtype`."""
    is_dequantised: bool = False

    @classmethod
    def of(cls, stored: Tensor) -> "LazyTensor":
        """`stored` must not have been changed since it was loaded."""
        return cls(stored.shape, stored.dtype, partial(_read_copy, stored))

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


def _read_copy(stored: Tensor) -> Tensor:
    values = read_box(stored, *Box.whole(stored.shape))
    if type(stored) is Tensor and stored.nbytes >= _UNMAP_BYTES:
        _unmap_pages(stored.untyped_storage())
    return values


def _unmap_pages(storage: torch.UntypedStorage) -> None:
    """If the storage maps a file, drop its pages, or the process would grow to the size of the checkpoint.

    The next read maps them again. It does nothing on a system other than Linux.
    """
    start, stop = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for addresses, _, _, _, inode, *_ in map(bytes.split, maps):
            low, high = (int(address, 16) for address in addresses.split(b"-"))
            if low <= start < stop <= high and inode != b"0":
                start += -start % mmap.PAGESIZE
                length = (stop - start) // mmap.PAGESIZE * mmap.PAGESIZE
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def derive(compute: Callable[[], dict[str, Tensor]], like: Mapping[str, Tensor]) -> dict[str, LazyTensor]:
    """Lazy tensors for the results of `compute`. Each stays in memory only until it has been read."""
    unread: dict[str, Tensor] = {}

    def read(key: str) -> Tensor:
        if key not in unread:
            unread.update(compute())
        return unread.pop(key)

    return {key: LazyTensor(each.shape, each.dtype, partial(read, key)) for key, each in like.items()}


def write_safetensors(
    file: IO[bytes], tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str]
) -> None:
    """Write one tensor at a time, where the `safetensors` package would need them all in memory."""
    keys = sorted(tensors, key=lambda key: -tensors[key].dtype.itemsize)  # keeps each aligned
    header: dict[str, object] = {"__metadata__": {**metadata, "format": "pt"}}
    end = 0
    for key in keys:
        tensor = tensors[key]
        start, end = end, end + tensor.nbytes
        dtype = SAFETENSORS_DTYPES[tensor.dtype]
        header[key] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for key in keys:
        if tensors[key].nbytes:
            file.write(_bytes_of(key, tensors[key]))


def _bytes_of(key: str, tensor: LazyTensor) -> memoryview:
    values = tensor.read()
    cast = values.to(tensor.dtype).contiguous().view(tensor.shape)
    if cast.dtype != values.dtype and _has_infinity(cast) and not _has_infinity(values):
        raise ValueError(f"'{key}' has values that are too large for {tensor.dtype}. Choose another --dtype.")
    return cast.view(-1).view(torch.uint8).numpy().data


def _has_infinity(values: Tensor) -> bool:
    return any(bound.isinf() for bound in values.aminmax())
