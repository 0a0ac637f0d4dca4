"""Write a `torch.distributed.checkpoint` folder: one shard file from each rank, and an index from rank 0.

Note [Committing a folder]
Every save gives its files new names. Only the index says which files belong to the checkpoint, and it is
replaced last, atomically. So a folder always holds either the old checkpoint or the new one, even on an
object store. A new local folder is written under a hidden name, so `ckpt_path="last"` cannot find it
unfinished.

Two jobs may save to one folder at once, and the later index wins. So a save removes only files that no index
can list again: those of the index that it has replaced, and those of saves that have ended.
"""

import errno
import io
import logging
import pickle
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo

from lightning_dp.checkpoint import format
from lightning_dp.checkpoint.collective import on_rank_zero, together
from lightning_dp.checkpoint.format import TRAINER_ITEM, new_save_id
from lightning_dp.checkpoint.gathering import Part, TensorEntry, plan_save
from lightning_dp.checkpoint.storage import Location, last_modified, save_to
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.messages import Path, dotted
from lightning_dp.comm.routes import fold

_log = logging.getLogger(__name__)

# The box table has a row for each box: these columns, and then an offset and a size for each dimension.
ENTRY, RANK, START, LENGTH, DIMENSIONS = range(5)
# The memo of the index's pickle holds these classes, then the file names, then the current tensor's key.
_CLASSES = (Size, dcp.ChunkStorageMetadata, dcp.MetadataIndex, _StorageInfo)
_Column = bytes | np.ndarray


class FolderWriter:
    """One save to a folder. All ranks construct it after a negotiation, then call `write` on any thread."""

    def __init__(
        self, large: dict[str, Any], small: dict[str, Any], url: str, control: ControlPlane, snapshot: bool
    ) -> None:
        """`large` holds the tensors, which may be sharded. `small` is saved as rank 0 has it."""
        self._doing = f"saving '{url}'"
        self._target = Location.of(url)
        self._plan = plan_save(large, control)
        self._trainer_item = io.BytesIO()
        self._save_id: str | None = None
        prepared = on_rank_zero(control, self._doing, lambda: self._prepare(small))
        self._token, staging, self._max_dims = control.share(prepared)
        self._folder = self._target.parent / staging if staging else self._target
        self._is_snapshot = snapshot
        if snapshot:
            parts = self._plan.own_parts
            self._plan.own_parts = together(control, self._doing, lambda: list(map(_copied, parts)))

    def write(self, control: ControlPlane) -> None:
        try:
            own = together(control, self._doing, lambda: self._write_shard_file(control.rank))
            table = fold(control, own, lambda lower, higher: torch.cat([lower, higher]))
            on_rank_zero(control, self._doing, lambda: self._require_visible(control.world_size))
        except Exception:
            with suppress(OSError):
                (self._folder / self._file_name(control.rank)).remove()
                if control.rank == 0 and self._folder != self._target:
                    self._folder.remove()  # including the files of any rank that was killed
            raise
        finally:
            self._plan.own_parts = []
        try:
            on_rank_zero(control, self._doing, lambda: self._commit(table, control.world_size))
        finally:
            self._save_id = None  # ends the save, so the next one removes what a failed commit has left

    def _prepare(self, small: dict[str, Any]) -> tuple[str, str, int]:
        target, plan = self._target, self._plan
        item = {"small": small, "skeleton": plan.skeleton}
        torch.save(item, self._trainer_item)
        target.require_replaceable()
        self._save_id, staging = new_save_id(), ""
        self._replaces_a_file = target.is_object_store and target.is_file
        if target.is_local and (target.is_link or not target.is_folder):
            staging = posixpath.basename(target.staging(self._save_id).path)
        elif not target.is_object_store and target.is_file:
            target.remove()
        else:
            self._remove_outdated(set())
        max_dims = max((len(entry.shape) for entry in plan.entries.values()), default=0)
        return str(self._save_id), staging, max_dims

    def _file_name(self, rank: int) -> str:
        return f"__{rank}_{self._token}{format.SHARD_SUFFIX}"

    def _write_shard_file(self, rank: int) -> Tensor:
        """Write this rank's file, and return its rows of the box table."""
        rows, width = [], DIMENSIONS + 2 * self._max_dims
        stamp = self._file_name(rank).encode()
        with (self._folder / self._file_name(rank)).writing() as file:
            for part in self._plan.own_parts:
                start = file.tell()
                save_to(file, (part if self._is_snapshot else _copied(part)).values)
                row = [part.entry, rank, start, file.tell() - start, *chain(*zip(*part.box, strict=True))]
                rows.append(row + [0] * (width - len(row)))
                file.write(stamp)
            if rank == 0:
                self._trainer_span = (file.tell(), file.write(self._trainer_item.getvalue()))
                file.write(stamp)
        return torch.tensor(rows, dtype=torch.int64, device="cpu").view(-1, width)

    def _require_visible(self, world_size: int) -> None:
        present = set(self._folder.names())
        if unseen := [rank for rank in range(world_size) if self._file_name(rank) not in present]:
            raise format.CheckpointError(
                f"Rank 0 cannot see what ranks {unseen} wrote to '{self._target.path}'. A sharded checkpoint "
                'needs a file system that all ranks share; without one, use `state_dict_type="full"`.'
            )

    def _commit(self, table: Tensor | None, world_size: int) -> None:
        assert table is not None
        files, entries = list(map(self._file_name, range(world_size))), self._plan.entries
        blocks = index_bytes(entries, table.numpy(), files, self._trainer_span, self._token)
        with (self._folder / format.INDEX_FILE).replacing() as file:
            for block in format.with_trailer(blocks, self._token):
                file.write(block)
            replaced = self._target.committed_id()
        if self._folder != self._target:
            self._publish(files)
        self._remove_outdated({replaced, self._token, None})

    def _publish(self, files: list[str]) -> None:
        try:
            self._folder.move_to(self._target)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            for name in (*files, format.INDEX_FILE):  # another job has made the folder meanwhile
                (self._folder / name).move_to(self._target / name)
            self._folder.remove()

    def _remove_outdated(self, ended: set[str | None]) -> None:
        """Remove the files of ended saves. In `ended`, None means files of another version or library."""
        try:
            files: dict[str | None, list[Location]] = {}
            for name in self._target.names():
                if name.endswith(format.SHARD_SUFFIX) or name == format.STOCK_TRAINER_FILE:
                    files.setdefault(format.save_id_in_name(name), []).append(self._target / name)
            if None in ended and self._replaces_a_file:
                files.setdefault(None, []).append(self._target)
            others = {save_id: found for save_id, found in files.items() if save_id and save_id not in ended}
            ended = ended | {s for s in others if format.save_has_ended(s, partial(last_modified, others[s]))}
            if committed := self._target.committed_id():  # read last, since a save commits before it ends
                ended.discard(committed)
            for file in chain.from_iterable(files.get(save_id, ()) for save_id in ended):
                file.remove()
        except (OSError, NotImplementedError) as error:
            if not isinstance(error, FileNotFoundError):  # otherwise another job is removing them too
                _log.warning("Outdated files in '%s' could not be removed: %s", self._target.path, error)


def _copied(part: Part) -> Part:
    """Copy a part to the CPU. `torch.save` of a view would write all the storage behind it."""
    copy = torch.empty(part.values.shape, dtype=part.values.dtype, device="cpu")
    return part._replace(values=copy.copy_(part.values))


def index_bytes(
    entries: Mapping[Path, TensorEntry],
    table: np.ndarray,
    files: Sequence[str],
    trainer_span: tuple[int, int],
    token: str,
) -> Iterator[bytes]:
    """Yield the index in blocks. `trainer_span` is the trainer item's start and length in rank 0's file.

    The index is a pickle of torch's `Metadata`, with two objects for each box. A thousand ranks have nearly a
    million boxes, and building and pickling their objects would take half a minute. So the pickle's
    instructions are laid out directly, as the rows of a byte matrix.
    """
    order = np.argsort(table[:, ENTRY], kind="stable")
    edges = np.searchsorted(table[order, ENTRY], np.arange(len(entries) + 1))
    boxes = {path: order[edges[entry.number] : edges[entry.number + 1]] for path, entry in entries.items()}
    key_slot = len(_CLASSES) + len(files)

    yield pickle.PROTO + b"\2"
    yield b"".join(_memo_put(value, slot) for slot, value in enumerate((*_CLASSES, *files)))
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
        yield _join_columns(len(rows), _call(dcp.ChunkStorageMetadata, *offsets, *sizes))
        yield pickle.APPENDS + pickle.TUPLE + pickle.REDUCE + pickle.SETITEM
    yield _pickled({TRAINER_ITEM: (TRAINER_ITEM,), **{dotted(p): tuple(map(str, p)) for p in entries}})
    yield _pickled({dcp.MetadataIndex(TRAINER_ITEM): _StorageInfo(files[0], *trainer_span)})
    for path in entries:
        rows = table[boxes[path]]
        position = _integers(np.arange(len(rows))[:, None])
        file = _instructions(pickle.LONG_BINGET, rows[:, RANK : RANK + 1] + len(_CLASSES), "<u4")
        where = _call(dcp.MetadataIndex, _memo_get(key_slot), *offsets_as_bytes.pop(path), position)
        place = _call(_StorageInfo, file, _integers(rows[:, START : LENGTH + 1]))
        yield _memo_put(dotted(path), key_slot) + pickle.MARK
        yield _join_columns(len(rows), where + place)
        yield pickle.SETITEMS
    yield _pickled(dcp.StorageMeta(save_id=token)) + _pickled(CURRENT_DCP_VERSION)
    yield pickle.TUPLE + pickle.REDUCE + pickle.STOP


def _pickled(value: Any) -> bytes:
    """The pickle instructions that put `value` on the stack without touching the memo."""
    pickler = pickle.Pickler(stream := io.BytesIO(), 2, fix_imports=False)
    pickler.fast = True
    pickler.dump(value)
    return stream.getvalue()[2:-1]


def _memo_put(value: Any, slot: int) -> bytes:
    return _pickled(value) + pickle.LONG_BINPUT + slot.to_bytes(4, "little") + pickle.POP


def _memo_get(slot: int) -> bytes:
    return pickle.LONG_BINGET + slot.to_bytes(4, "little")


def _call(kind: type, *arguments: _Column) -> list[_Column]:
    start = pickle.BINGET + bytes([_CLASSES.index(kind)]) + pickle.MARK
    return [start, *arguments, pickle.TUPLE + pickle.REDUCE]


def _integers(values: np.ndarray) -> np.ndarray:
    if values.max(initial=0) < 2**31:
        return _instructions(pickle.BININT, values, "<i4")
    return _instructions(pickle.LONG1 + b"\x08", values, "<i8")


def _instructions(code: bytes, values: np.ndarray, kind: str) -> np.ndarray:
    """Encode each of `values` as an instruction `code`. The result has a row of bytes for each row."""
    records = np.empty(values.shape, [("code", f"S{len(code)}"), ("value", kind)])
    records["code"], records["value"] = code, values
    return records.view(np.uint8).reshape(len(values), values.shape[1] * records.itemsize)


def _join_columns(count: int, columns: list[_Column]) -> bytes:
    blocks = [np.frombuffer(c, np.uint8)[None] if isinstance(c, bytes) else c for c in columns]
    rows, start = np.empty((count, sum(block.shape[1] for block in blocks)), np.uint8), 0
    for block in blocks:
        rows[:, start : (start := start + block.shape[1])] = block
    return rows.tobytes()
