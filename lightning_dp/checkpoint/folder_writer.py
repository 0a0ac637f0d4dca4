"""Write a `torch.distributed.checkpoint` folder, each rank its own file.

Note [Committing a folder]
Every save names its files anew, and the index, which alone says which files count, is replaced last and
in one step. So a folder is at all times the old checkpoint or the new one, also on an object store. A
new local folder is filled under a hidden name, where `ckpt_path="last"` cannot find it half done.

Two jobs may save to one folder at once, and the later index wins. So a save removes only files that can
never count again: those of the index that it has replaced, and those of saves that have ended.

Write a folder's index, which is a pickle of torch's `Metadata` with two objects for every box.

A thousand ranks have nearly a million boxes. Making their objects and pickling them would take rank 0 half
a minute, so the pickle's instructions are laid out as rows of a byte matrix instead.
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
from lightning_dp.checkpoint.format import (
    TRAINER_ITEM,
    new_save_id,
    save_has_ended,
    save_id_in_name,
    with_trailer,
)
from lightning_dp.checkpoint.gathering import Part, TensorEntry, take_survey
from lightning_dp.checkpoint.storage import Location, last_modified, save_to
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.messages import Path, dotted
from lightning_dp.comm.routes import fold

_log = logging.getLogger(__name__)


class FolderWriter:
    """All ranks construct it after a meeting, and then call `write`, which may be on another thread."""

    def __init__(
        self, large: dict[str, Any], small: dict[str, Any], url: str, control: ControlPlane, snapshot: bool
    ) -> None:
        """`large` holds the leaves; `small` is saved as it is on rank 0."""
        self._doing = f"saving '{url}'"
        self._target = Location.of(url)
        self._survey = take_survey(large, control)
        self._trainer_item = io.BytesIO()
        self._save_id: str | None = None
        plan = on_rank_zero(control, self._doing, lambda: self._prepare(small))
        self._token, staging, self._most_dims = control.share(plan)
        self._folder = self._target.parent / staging if staging else self._target
        self._is_snapshot = snapshot
        if snapshot:
            self._survey.mine = together(control, self._doing, lambda: list(map(_copied, self._survey.mine)))

    def write(self, control: ControlPlane) -> None:
        try:
            own = together(control, self._doing, lambda: self._write_own(control.rank))
            table = fold(control, own, lambda lower, higher: torch.cat([lower, higher]))
            on_rank_zero(control, self._doing, lambda: self._require_visible(control.world_size))
        except Exception:
            with suppress(OSError):
                (self._folder / self._file_name(control.rank)).remove()
                if control.rank == 0 and self._folder != self._target:
                    self._folder.remove()  # with what a rank that was killed had written
            raise
        finally:
            self._survey.mine = []
        try:
            on_rank_zero(control, self._doing, lambda: self._commit(table, control.world_size))
        finally:
            self._save_id = None  # so that the next save removes what a failed commit has left

    def _prepare(self, small: dict[str, Any]) -> tuple[str, str, int]:
        target, survey = self._target, self._survey
        item = {"small": small, "skeleton": survey.skeleton}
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
        most_dims = max((len(entry.shape) for entry in survey.entries.values()), default=0)
        return str(self._save_id), staging, most_dims

    def _file_name(self, rank: int) -> str:
        return f"__{rank}_{self._token}{format.SHARD_SUFFIX}"

    def _write_own(self, rank: int) -> Tensor:
        """Returns this rank's rows of the table that `index.py` describes."""
        rows, width = [], DIMENSIONS + 2 * self._most_dims
        stamp = self._file_name(rank).encode()
        with (self._folder / self._file_name(rank)).writing() as file:
            for part in self._survey.mine:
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
        files, entries = list(map(self._file_name, range(world_size))), self._survey.entries
        pieces = index_bytes(entries, table.numpy(), files, self._trainer_span, self._token)
        with (self._folder / format.INDEX_FILE).replacing() as file:
            for piece in with_trailer(pieces, self._token):
                file.write(piece)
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
        """In `ended`, None stands for files without an id, which another version or library wrote."""
        try:
            files: dict[str | None, list[Location]] = {}
            for name in self._target.names():
                if name.endswith(format.SHARD_SUFFIX) or name == format.STOCK_TRAINER_FILE:
                    files.setdefault(save_id_in_name(name), []).append(self._target / name)
            if None in ended and self._replaces_a_file:
                files.setdefault(None, []).append(self._target)
            ended = ended | {
                save_id
                for save_id, those in files.items()
                if save_id and save_id not in ended and save_has_ended(save_id, partial(last_modified, those))
            }
            if committed := self._target.committed_id():  # read last, since a save commits before it ends
                ended.discard(committed)
            for file in chain.from_iterable(files.get(save_id, ()) for save_id in ended):
                file.remove()
        except (OSError, NotImplementedError) as error:
            if not isinstance(error, FileNotFoundError):  # or another job is removing them too
                _log.warning("Outdated files in '%s' could not be removed: %s", self._target.path, error)


def _copied(part: Part) -> Part:
    """`torch.save` of a view would write all the storage behind it."""
    copy = torch.empty(part.values.shape, dtype=part.values.dtype, device="cpu")
    return part._replace(values=copy.copy_(part.values))


# A table has a row for each box: these columns, and then an offset and a size for each dimension.
ENTRY, RANK, START, LENGTH, DIMENSIONS = range(5)

# The pickle's memo holds these, then the files' names, and then the key that is being listed.
_CLASSES = (Size, dcp.ChunkStorageMetadata, dcp.MetadataIndex, _StorageInfo)
_Column = bytes | np.ndarray


def index_bytes(
    entries: Mapping[Path, TensorEntry],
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
