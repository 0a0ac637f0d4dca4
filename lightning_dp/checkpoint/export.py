"""Turn a checkpoint into one file, in one process and without the model's code."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_dp.checkpoint.format import CheckpointError
from lightning_dp.checkpoint.full_file import write_file
from lightning_dp.checkpoint.names import plain_name
from lightning_dp.checkpoint.reading import StoredTensor, read_box
from lightning_dp.checkpoint.storage import Location
from lightning_dp.comm.trees import Path, map_leaves

_SAFETENSORS_DTYPES = {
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


def export_full(checkpoint: dict[str, Any], url: str) -> None:
    read: dict[int, Tensor] = {}  # so that tied tensors stay tied

    def whole(_: Path, value: Any) -> Any:
        if isinstance(value, StoredTensor) and id(value) not in read:
            read[id(value)] = _read(value)
        return read.get(id(value), value)

    write_file(map_leaves(whole, checkpoint), url)


def select_weights(checkpoint: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The weights of the submodule that `prefix` names, under that module's own keys."""
    if "state_dict" not in checkpoint:
        raise CheckpointError("It has no 'state_dict', so it is not a Lightning checkpoint.")
    weights = {plain_name(key): value for key, value in checkpoint["state_dict"].items()}
    prefix = f"{prefix.removesuffix('.')}." if prefix else ""
    selected = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
    if not selected:
        starts = ", ".join(sorted({key.partition(".")[0] for key in weights}))
        raise CheckpointError(f"No weight's name starts with '{prefix}'. They start with: {starts}.")
    return selected


def export_safetensors(weights: Mapping[str, Any], url: str) -> None:
    """Write one tensor at a time, where the `safetensors` package would need them all in memory."""
    first_keys: dict[Any, str] = {}
    tied = {}
    for key, value in weights.items():
        if not isinstance(value, Tensor) or value.dtype not in _SAFETENSORS_DTYPES:
            kind = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise CheckpointError(f"safetensors cannot hold '{key}' ({kind}). Export a full file instead.")
        if (first := first_keys.setdefault(_identity(value), key)) != key:
            tied[key] = first
    keys = sorted(first_keys.values(), key=lambda key: -weights[key].element_size())  # keeps each aligned
    header: dict[str, Any] = {"__metadata__": {**tied, "format": "pt"}}
    end = 0
    for key in keys:
        value = weights[key]
        start, end = end, end + value.numel() * value.element_size()
        dtype = _SAFETENSORS_DTYPES[value.dtype]
        header[key] = {"dtype": dtype, "shape": list(value.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with Location.of(url).replacing() as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key in keys:
            if (value := weights[key]).numel():
                raw = bytearray(value.numel() * value.element_size())
                torch.frombuffer(raw, dtype=value.dtype).view(value.shape).copy_(value)
                file.write(raw)


def _identity(value: Tensor) -> Any:
    if isinstance(value, StoredTensor) or not value.numel():
        return id(value)
    return value.data_ptr(), value.dtype, value.shape, value.stride()


def _read(value: Tensor) -> Tensor:
    return read_box(value, [0] * value.ndim, value.shape)
