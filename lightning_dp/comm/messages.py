"""Encodes and frames the variable-length messages between ranks, as JSON and raw bytes and never a pickle.

A message with tensors is framed by its sizes (`exchange`, `to_bytes`). One without may be a line of JSON
(`to_line`), which suits a socket. The module also walks the nested dicts, lists and tuples that messages are.
"""

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

_CONTAINERS = {"list": list, "tuple": tuple}
_ALIGNMENT = 16  # In bytes, for the widest dtype.
_BATCH_BYTES = 8 * 2**20
Path = tuple[Any, ...]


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


def to_bytes(message: Any) -> Tensor:
    sizes, body = _encode(message)
    return torch.cat([sizes.view(torch.uint8), body])


def from_bytes(raw: Tensor) -> Any:
    """Decode the result of `to_bytes`, and ignore whatever follows it. Tensors arrive on the CPU."""
    return _decode(raw[:_ALIGNMENT].view(torch.int64), raw[_ALIGNMENT:], torch.device("cpu"))


def to_text(plain: Any) -> str:
    """Encode plain data. Unlike JSON alone, it keeps tuples, and keys that are not strings."""
    return json.dumps(_describe(plain, _refuse))


def from_text(text: str) -> Any:
    return _build(json.loads(text), _refuse)


def to_line(plain: Any) -> bytes:
    """Encode plain data as one line of JSON, for a `LineReader`. Tuples arrive as lists."""
    return json.dumps(plain).encode() + b"\n"


class LineReader:
    """Reassembles the messages of `to_line` from bytes that arrive in arbitrary parts."""

    def __init__(self) -> None:
        self._unread = b""

    def feed(self, data: bytes | bytearray) -> list[Any]:
        """Return the messages that `data` completes."""
        *lines, self._unread = (self._unread + data).split(b"\n")
        return [json.loads(line) for line in lines]

    def feed_first_line(self, buffer: bytearray) -> list[Any]:
        """Like `feed`, for a reused receive buffer, in which old bytes follow the end of a message."""
        return self.feed(buffer[: buffer.find(b"\n") + 1 or None])


def _encode(message: Any) -> list[Tensor]:
    parts: list[Tensor] = []
    size = 0

    def describe_tensor(value: Tensor) -> list[Any]:
        nonlocal size
        raw = value.detach().cpu().contiguous().view(-1).clone().view(torch.uint8)
        dtype = dtype_name(value.dtype)
        description = [dtype, list(value.shape), value.is_cpu, size, len(raw)]
        padding = -len(raw) % _ALIGNMENT
        parts.extend((raw, raw.new_zeros(padding)))
        size += len(raw) + padding
        return description

    text = json.dumps(_describe(message, describe_tensor))
    header = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    return [torch.tensor([size, len(header)], device="cpu"), torch.cat([*parts, header])]


def _receive(group: dist.ProcessGroup, rank: int, device: torch.device) -> Any:
    sizes = torch.empty(2, dtype=torch.int64, device="cpu")
    group.recv([sizes], rank, 0).wait()
    body = torch.empty(sum(sizes.tolist()), dtype=torch.uint8, device="cpu")
    group.recv([body], rank, 0).wait()
    return _decode(sizes, body, device)


def _decode(sizes: Tensor, body: Tensor, device: torch.device) -> Any:
    def build_tensor(dtype: str, shape: list[int], on_cpu: bool, start: int, length: int) -> Tensor:
        tensor = body[start : start + length].view(getattr(torch, dtype)).view(shape)
        return tensor.to("cpu" if on_cpu else device, copy=True)

    size, header_size = sizes.tolist()
    return _build(json.loads(body[size : size + header_size].numpy().tobytes()), build_tensor)


def _describe(value: Any, for_tensor: Callable[[Tensor], list[Any]]) -> Any:
    if is_plain(value):
        return value
    if isinstance(value, Tensor):
        return ["tensor", *for_tensor(value)]
    if isinstance(value, Mapping):
        return ["dict", *([_describe(x, for_tensor) for x in pair] for pair in value.items())]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", *(_describe(x, for_tensor) for x in value)]
    return _refuse(value)


def _build(description: Any, for_tensor: Callable[..., Tensor]) -> Any:
    if not isinstance(description, list):
        return description
    kind, *items = description
    if kind == "tensor":
        return for_tensor(*items)
    if kind == "dict":
        return {_build(key, for_tensor): _build(item, for_tensor) for key, item in items}
    return _CONTAINERS[kind](_build(item, for_tensor) for item in items)


def _refuse(value: Any, *_: Any) -> NoReturn:
    raise TypeError(f"Only tensors and plain data can be sent between ranks, not {type(value).__name__}.")


def map_leaves(function: Callable[[Path, Any], Any], tree: Any, path: Path = ()) -> Any:
    if isinstance(tree, dict):
        result = copy.copy(tree)  # This keeps the class, and a state dict's `_metadata`.
        for key, value in tree.items():
            result[key] = map_leaves(function, value, (*path, key))
        return result
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(function, value, (*path, index)) for index, value in enumerate(tree))
    return function(path, tree)


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, dict) or type(tree) in (list, tuple):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(value, (*path, key))
    else:
        yield path, tree


def is_plain(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str)


def dtype_name(dtype: torch.dtype) -> str:
    """Return the name from which `getattr(torch, name)` gives the dtype back."""
    return str(dtype).removeprefix("torch.")


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


@torch.no_grad()
def broadcast_tensors(
    tensors: Iterable[Tensor], group: dist.ProcessGroup | None, device: torch.device, source: int = 0
) -> None:
    """Copy the tensors of `source` to all ranks. Wherever they are, they pass through `device` in batches."""
    if dist.get_world_size(group) == 1:
        return
    by_kind: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    for tensor in tensors:
        if tensor.numel() and tensor.layout == torch.strided:
            # Writing through `.data` keeps a graph that saved the tensor usable.
            by_kind.setdefault((tensor.dtype, tensor.device), []).append(tensor.data)
    for same_kind in by_kind.values():
        for batch in _batches(same_kind):
            if len(batch) == 1 and _can_send_in_place(batch[0], device):
                dist.broadcast(batch[0].view(-1).view(torch.uint8), group=group, group_src=source)
                continue
            flat = torch.cat([tensor.reshape(-1) for tensor in batch]).to(device)
            dist.broadcast(flat.view(torch.uint8), group=group, group_src=source)
            if dist.get_rank(group) != source:
                for tensor, values in zip(batch, flat.split([t.numel() for t in batch]), strict=True):
                    # An expanded tensor takes writes only through one copy of its repeated elements.
                    once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
                    tensor[once].copy_(values.view(tensor.shape)[once])


def _can_send_in_place(tensor: Tensor, device: torch.device) -> bool:
    is_plain = type(tensor) is Tensor and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and tensor.numel() > 1 and tensor.is_contiguous() and tensor.device == device


def _batches(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if batch and size + tensor.nbytes > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(tensor)
        size += tensor.nbytes
    yield batch
