"""How many samples and tokens a batch holds, from shapes alone."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor


def count_samples(batch: Any, full: int | None) -> int | None:
    """`full` is the loader's batch size, if known. A batch can be smaller, but not larger."""
    first = next((part for part in _parts(batch) if _length(part) is not None), None)
    found = _length(first)
    if full is None or found is None:
        return full if found is None else found
    if found < full and any(
        (len(part) if isinstance(part, list | tuple) else _length(part)) == full for part in _below(batch)
    ):
        return full  # samples of unequal shapes in a list, or time first and a label for each sample
    return min(found, full)


def count_tokens(batch: Any) -> int:
    """The positions in `input_ids`, or in a first tensor that looks like it. Padding counts."""
    named = [part["input_ids"] for part in _parts(batch) if isinstance(part, Mapping) and "input_ids" in part]
    if named:
        return sum(ids.numel() for ids in named if isinstance(ids, Tensor))
    first = next((part for part in _parts(batch) if isinstance(part, Tensor)), None)
    is_text = first is not None and first.ndim >= 2 and first.dtype in (torch.int32, torch.int64)
    return first.numel() if first is not None and is_text else 0


def _length(part: Any) -> int | None:
    if getattr(part, "ndim", 0):
        return part.size(0) if isinstance(part, Tensor) else len(part)
    is_column = isinstance(part, list | tuple) and part and all(isinstance(item, str) for item in part)
    return len(part) if is_column else None


def _parts(value: Any) -> Iterator[Any]:
    yield value
    yield from _below(value)


def _below(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        return
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item)
