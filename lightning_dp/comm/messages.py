"""Nested plain data and tensors between ranks, as JSON and raw bytes: never a pickle."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_CONTAINERS = {"list": list, "tuple": tuple}
_ALIGNMENT = 16  # bytes; the widest dtype


def exchange(
    group: dist.ProcessGroup, outgoing: Mapping[int, Any], sources: Iterable[int], device: torch.device
) -> dict[int, Any]:
    """Send `outgoing[rank]` to each rank and return what `sources` sent, over a Gloo group.

    Tensors that were on the sender's accelerator arrive on `device`, the others on the CPU.
    """
    frames = [(frame, rank) for rank, message in outgoing.items() for frame in _encode(message)]
    sends = [group.send([frame], rank, 0) for frame, rank in frames]
    received = {rank: _receive(group, rank, device) for rank in sources}
    for send in sends:
        send.wait()
    return received


def _encode(message: Any) -> list[Tensor]:
    parts: list[Tensor] = []
    size = 0

    def describe(value: Any) -> Any:
        nonlocal size
        if isinstance(value, Tensor):
            raw = value.detach().cpu().contiguous().view(-1).clone().view(torch.uint8)
            dtype = str(value.dtype).removeprefix("torch.")
            description = ["tensor", dtype, list(value.shape), value.is_cpu, size, len(raw)]
            padding = -len(raw) % _ALIGNMENT
            parts.extend((raw, raw.new_zeros(padding)))
            size += len(raw) + padding
            return description
        if isinstance(value, Mapping):
            return ["dict", *([describe(key), describe(item)] for key, item in value.items())]
        if isinstance(value, list | tuple):
            return ["list" if isinstance(value, list) else "tuple", *map(describe, value)]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise TypeError(f"Only tensors and plain data can be sent between ranks, not {type(value).__name__}.")

    header = torch.frombuffer(bytearray(json.dumps(describe(message)).encode()), dtype=torch.uint8)
    return [torch.tensor([size, len(header)], device="cpu"), torch.cat([*parts, header])]


def _receive(group: dist.ProcessGroup, rank: int, device: torch.device) -> Any:
    sizes = torch.empty(2, dtype=torch.int64, device="cpu")
    group.recv([sizes], rank, 0).wait()
    size, header_size = sizes.tolist()
    body = torch.empty(size + header_size, dtype=torch.uint8, device="cpu")
    group.recv([body], rank, 0).wait()

    def build(description: Any) -> Any:
        if not isinstance(description, list):
            return description
        kind, *items = description
        if kind == "tensor":
            dtype, shape, on_cpu, start, length = items
            tensor = body[start : start + length].view(getattr(torch, dtype)).view(shape)
            return tensor.to("cpu" if on_cpu else device, copy=True)
        if kind == "dict":
            return {build(key): build(item) for key, item in items}
        return _CONTAINERS[kind](map(build, items))

    return build(json.loads(body[size:].numpy().tobytes()))
