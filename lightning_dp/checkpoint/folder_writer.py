"""Write a `torch.distributed.checkpoint` folder, each rank its own file.

Note [Committing a folder]
Every save names its files anew, and the index, which alone says which files count, is replaced last and
in one step. So a folder is at all times the old checkpoint or the new one, also on an object store. A
new local folder is filled under a hidden name, where `ckpt_path="last"` cannot find it half done.
"""

import io
import pickle
import uuid
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo

from lightning_dp.checkpoint import format
from lightning_dp.checkpoint.full_file import save_to
from lightning_dp.checkpoint.storage import Location
from lightning_dp.checkpoint.survey import take_survey
from lightning_dp.checkpoint.teamwork import collect, on_rank_zero, together
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.trees import dotted

_Span = tuple[int, int]  # offset and length in a file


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
        plan = on_rank_zero(control, self._doing, lambda: self._prepare(small))
        self._token, staged = control.share(plan)
        self._folder = self._target.beside("partial") if staged else self._target
        self._is_snapshot = snapshot
        if snapshot:
            self._survey.mine = together(control, self._doing, lambda: list(map(_copy, self._survey.mine)))

    def write(self, control: ControlPlane) -> None:
        try:
            spans = collect(control, together(control, self._doing, lambda: self._write_own(control.rank)))
            on_rank_zero(control, self._doing, lambda: self._require_visible(spans))
        except Exception:
            with suppress(OSError):
                (self._folder / self._file_name(control.rank)).remove()
                if control.rank == 0 and self._folder != self._target:
                    self._folder.remove()  # with what a rank that was killed had written
            raise
        finally:
            self._survey.mine = []
        on_rank_zero(control, self._doing, lambda: self._commit(spans))

    def _prepare(self, small: dict[str, Any]) -> tuple[str, bool]:
        target, survey = self._target, self._survey
        item = {"small": small, "skeleton": survey.skeleton}
        torch.save(item, self._trainer_item)
        target.require_replaceable()
        staged = target.is_local and (target.is_link or not target.is_folder)
        if staged:
            target.beside("partial").remove()
        elif target.fs.isfile(target.path):
            target.remove()
        return uuid.uuid4().hex[:8], staged

    def _file_name(self, rank: int) -> str:
        return f"__{rank}_{self._token}{format.SHARD_SUFFIX}"

    def _write_own(self, rank: int) -> list[_Span]:
        spans = []
        with (self._folder / self._file_name(rank)).writing() as file:
            for values in self._survey.mine:
                start = file.tell()
                save_to(file, values if self._is_snapshot else _copy(values))
                spans.append((start, file.tell() - start))
            if rank == 0:
                spans.append((file.tell(), file.write(self._trainer_item.getvalue())))
        return spans

    def _require_visible(self, spans: list[list[_Span]]) -> None:
        self._folder.fs.invalidate_cache()
        present = set(self._folder.names())
        if unseen := [rank for rank in range(len(spans)) if self._file_name(rank) not in present]:
            raise format.CheckpointError(
                f"Rank 0 cannot see what ranks {unseen} wrote to '{self._target.path}'. A sharded checkpoint "
                'needs a file system that all ranks share; without one, use `state_dict_type="full"`.'
            )

    def _commit(self, spans: list[list[_Span]]) -> None:
        with (self._folder / format.INDEX_FILE).replacing() as file:
            pickle.dump(self._index(spans), file)
        if self._folder != self._target:
            self._folder.move_to(self._target)
        for name in self._target.names():
            is_data = name.endswith(format.SHARD_SUFFIX) or name == format.STOCK_TRAINER_FILE
            if is_data and self._token not in name:
                (self._target / name).remove()

    def _index(self, spans: list[list[_Span]]) -> dcp.Metadata:
        places = {
            supplied: _StorageInfo(self._file_name(rank), *span)
            for rank, supply in enumerate(self._survey.supplies)
            for supplied, span in zip(supply, spans[rank], strict=False)
        }
        items: dict[str, Any] = {format.TRAINER_ITEM: dcp.BytesStorageMetadata()}
        paths: dict[str, tuple[str, ...]] = {format.TRAINER_ITEM: (format.TRAINER_ITEM,)}
        storage = {dcp.MetadataIndex(format.TRAINER_ITEM): _StorageInfo(self._file_name(0), *spans[0][-1])}
        for path, entry in self._survey.entries.items():
            key, boxes = dotted(path), sorted(entry.boxes)
            chunks = [dcp.ChunkStorageMetadata(*map(torch.Size, box)) for box in boxes]
            items[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(entry.dtype), entry.shape, chunks)
            paths[key] = tuple(map(str, path))
            for number, box in enumerate(boxes):
                storage[dcp.MetadataIndex(key, box.offsets, number)] = places[entry, box]
        return dcp.Metadata(items, paths, storage, dcp.StorageMeta(save_id=self._token), CURRENT_DCP_VERSION)


def _copy(values: Tensor) -> Tensor:
    """`torch.save` of a view would write all the storage behind it."""
    return torch.empty(values.shape, dtype=values.dtype, device="cpu").copy_(values)
