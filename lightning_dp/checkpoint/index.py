"""Write a folder's index, which is a pickle of torch's `Metadata` with two objects for every box.

A thousand ranks have nearly a million boxes. Making their objects and pickling them would take rank 0 half
a minute, so the pickle's instructions are laid out as rows of a byte matrix instead.
"""

import io
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Size
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo

from lightning_dp.checkpoint.format import TRAINER_ITEM
from lightning_dp.checkpoint.survey import Entry
from lightning_dp.comm.trees import Path, dotted

# A table has a row for each box: these columns, and then an offset and a size for each dimension.
ENTRY, RANK, START, LENGTH, DIMENSIONS = range(5)

# The pickle's memo holds these, then the files' names, and then the key that is being listed.
_CLASSES = (Size, dcp.ChunkStorageMetadata, dcp.MetadataIndex, _StorageInfo)
_Column = bytes | np.ndarray


def index_bytes(
    entries: Mapping[Path, Entry],
    table: np.ndarray,
    files: Sequence[str],
    trainer_span: tuple[int, int],
    token: str,
) -> Iterator[bytes]:
    """The file's contents, in pieces. `trainer_span` is a start and a length in rank 0's file."""
    order = np.argsort(table[:, ENTRY], kind="stable")
    edges = np.searchsorted(table[order, ENTRY], np.arange(len(entries) + 1))
    boxes = {path: order[edges[entry.number] : edges[entry.number + 1]] for path, entry in entries.items()}
    key_slot = len(_CLASSES) + len(files)

    yield pickle.PROTO + b"\2"
    yield b"".join(_remember(value, slot) for slot, value in enumerate((*_CLASSES, *files)))
    yield _pickled(dcp.Metadata) + pickle.MARK
    yield _pickled({TRAINER_ITEM: dcp.BytesStorageMetadata()})
    offsets_as_bytes = {}
    for path, entry in entries.items():
        rows = table[boxes[path]]
        dims = rows[:, DIMENSIONS : DIMENSIONS + 2 * len(entry.shape)]
        offsets, sizes = (_call(Size, pickle.MARK, _integers(dims[:, n::2]), pickle.TUPLE) for n in (0, 1))
        offsets_as_bytes[path] = offsets
        yield _pickled(dotted(path)) + _pickled(dcp.TensorStorageMetadata) + pickle.MARK
        yield _pickled(dcp.TensorProperties(entry.dtype)) + _pickled(entry.shape)
        yield pickle.EMPTY_LIST + pickle.MARK
        yield _lay_out(len(rows), _call(dcp.ChunkStorageMetadata, *offsets, *sizes))
        yield pickle.APPENDS + pickle.TUPLE + pickle.REDUCE + pickle.SETITEM
    yield _pickled({TRAINER_ITEM: (TRAINER_ITEM,), **{dotted(p): tuple(map(str, p)) for p in entries}})
    yield _pickled({dcp.MetadataIndex(TRAINER_ITEM): _StorageInfo(files[0], *trainer_span)})
    for path in entries:
        rows = table[boxes[path]]
        position = _integers(np.arange(len(rows))[:, None])
        file = _instructions(pickle.LONG_BINGET, rows[:, RANK : RANK + 1] + len(_CLASSES), "<u4")
        where = _call(dcp.MetadataIndex, _recall(key_slot), *offsets_as_bytes.pop(path), position)
        place = _call(_StorageInfo, file, _integers(rows[:, START : LENGTH + 1]))
        yield _remember(dotted(path), key_slot) + pickle.MARK
        yield _lay_out(len(rows), where + place)
        yield pickle.SETITEMS
    yield _pickled(dcp.StorageMeta(save_id=token)) + _pickled(CURRENT_DCP_VERSION)
    yield pickle.TUPLE + pickle.REDUCE + pickle.STOP


def _pickled(value: Any) -> bytes:
    """Instructions that put `value` on the stack, and leave the memo alone."""
    pickler = pickle.Pickler(stream := io.BytesIO(), 2, fix_imports=False)
    pickler.fast = True
    pickler.dump(value)
    return stream.getvalue()[2:-1]


def _remember(value: Any, slot: int) -> bytes:
    return _pickled(value) + pickle.LONG_BINPUT + slot.to_bytes(4, "little") + pickle.POP


def _recall(slot: int) -> bytes:
    return pickle.LONG_BINGET + slot.to_bytes(4, "little")


def _call(kind: type, *arguments: _Column) -> list[_Column]:
    start = pickle.BINGET + bytes([_CLASSES.index(kind)]) + pickle.MARK
    return [start, *arguments, pickle.TUPLE + pickle.REDUCE]


def _integers(values: np.ndarray) -> np.ndarray:
    if values.max(initial=0) < 2**31:
        return _instructions(pickle.BININT, values, "<i4")
    return _instructions(pickle.LONG1 + b"\x08", values, "<i8")


def _instructions(code: bytes, values: np.ndarray, kind: str) -> np.ndarray:
    """For each row of `values`, the bytes of an instruction for each of them."""
    records = np.empty(values.shape, [("code", f"S{len(code)}"), ("value", kind)])
    records["code"], records["value"] = code, values
    return records.view(np.uint8).reshape(len(values), values.shape[1] * records.itemsize)


def _lay_out(count: int, columns: list[_Column]) -> bytes:
    blocks = [np.frombuffer(c, np.uint8)[None] if isinstance(c, bytes) else c for c in columns]
    rows, start = np.empty((count, sum(block.shape[1] for block in blocks)), np.uint8), 0
    for block in blocks:
        rows[:, start : (start := start + block.shape[1])] = block
    return rows.tobytes()
