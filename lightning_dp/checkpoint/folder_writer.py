"""Write a `torch.distributed.checkpoint` folder, each rank its own file.

Note [Committing a folder]
Every save names its files anew, and the index, which alone says which files count, is replaced last and
in one step. So a folder is at all times the old checkpoint or the new one, also on an object store. A
new local folder is filled under a hidden name, where `ckpt_path="last"` cannot find it half done.
"""

import io
import uuid
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lightning_dp.checkpoint import format, index
from lightning_dp.checkpoint.full_file import save_to
from lightning_dp.checkpoint.storage import Location
from lightning_dp.checkpoint.survey import Part, take_survey
from lightning_dp.checkpoint.teamwork import on_rank_zero, together
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.routes import fold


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
        self._token, staged, self._most_dims = control.share(plan)
        self._folder = self._target.beside("partial") if staged else self._target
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
        on_rank_zero(control, self._doing, lambda: self._commit(table, control.world_size))

    def _prepare(self, small: dict[str, Any]) -> tuple[str, bool, int]:
        target, survey = self._target, self._survey
        item = {"small": small, "skeleton": survey.skeleton}
        torch.save(item, self._trainer_item)
        target.require_replaceable()
        staged = target.is_local and (target.is_link or not target.is_folder)
        if staged:
            target.beside("partial").remove()
        elif target.fs.isfile(target.path):
            target.remove()
        return uuid.uuid4().hex[:8], staged, max((len(e.shape) for e in survey.entries.values()), default=0)

    def _file_name(self, rank: int) -> str:
        return f"__{rank}_{self._token}{format.SHARD_SUFFIX}"

    def _write_own(self, rank: int) -> Tensor:
        """Returns this rank's rows of the table that `index.py` describes."""
        rows, width = [], index.DIMENSIONS + 2 * self._most_dims
        with (self._folder / self._file_name(rank)).writing() as file:
            for part in self._survey.mine:
                start = file.tell()
                save_to(file, (part if self._is_snapshot else _copied(part)).values)
                row = [part.entry, rank, start, file.tell() - start, *chain(*zip(*part.box, strict=True))]
                rows.append(row + [0] * (width - len(row)))
            if rank == 0:
                self._trainer_span = (file.tell(), file.write(self._trainer_item.getvalue()))
        return torch.tensor(rows, dtype=torch.int64, device="cpu").view(-1, width)

    def _require_visible(self, world_size: int) -> None:
        self._folder.fs.invalidate_cache()
        present = set(self._folder.names())
        if unseen := [rank for rank in range(world_size) if self._file_name(rank) not in present]:
            raise format.CheckpointError(
                f"Rank 0 cannot see what ranks {unseen} wrote to '{self._target.path}'. A sharded checkpoint "
                'needs a file system that all ranks share; without one, use `state_dict_type="full"`.'
            )

    def _commit(self, table: Tensor | None, world_size: int) -> None:
        assert table is not None
        files, entries = list(map(self._file_name, range(world_size))), self._survey.entries
        with (self._folder / format.INDEX_FILE).replacing() as file:
            for piece in index.index_bytes(entries, table.numpy(), files, self._trainer_span, self._token):
                file.write(piece)
        if self._folder != self._target:
            self._folder.move_to(self._target)
        for name in self._target.names():
            is_data = name.endswith(format.SHARD_SUFFIX) or name == format.STOCK_TRAINER_FILE
            if is_data and self._token not in name:
                (self._target / name).remove()


def _copied(part: Part) -> Part:
    """`torch.save` of a view would write all the storage behind it."""
    copy = torch.empty(part.values.shape, dtype=part.values.dtype, device="cpu")
    return part._replace(values=copy.copy_(part.values))
