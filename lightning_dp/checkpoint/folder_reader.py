"""Read the pieces of a folder's shard files, and check each before it is used.

A remote folder is read in parallel requests, and what has arrived is kept in a temporary file. So the search
for damage, which must come before anything is loaded, does not double the traffic.

Open a `torch.distributed.checkpoint` folder, ours or Lightning's, as an ordinary checkpoint.
"""

import errno
import io
import pickle
import re
import shutil
import tempfile
import weakref
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.filesystem import _StorageInfo

from lightning_dp.checkpoint import format
from lightning_dp.checkpoint.boxes import Box, Chunk, StoredTensor, read_box
from lightning_dp.checkpoint.format import CheckpointError, checksum_of, naming_damage, save_id_in
from lightning_dp.checkpoint.names import number_optimizers
from lightning_dp.checkpoint.storage import Location, VerifiedFile, verify_archive
from lightning_dp.comm.messages import Path, dotted, leaves, map_leaves

_REQUEST_BYTES = 2**23
_REQUESTS_AT_ONCE = 16
_SPARE_DISK_BYTES = 2**30


class StoredPiece(NamedTuple):
    """One `torch.save` archive within a shard file."""

    file: str
    offset: int
    length: int
    key: str


class ShardFiles:
    def __init__(self, url: str, pieces: Iterable[StoredPiece], is_stamped: bool) -> None:
        """In a stamped file, its name follows each piece. That names the save and the rank."""
        self._url, self._folder, self._is_stamped = url, Location.of(url), is_stamped
        self._by_file: dict[str, list[StoredPiece]] = {}
        for piece in sorted({piece[:2]: piece for piece in pieces}.values()):  # tied tensors share pieces
            self._by_file.setdefault(piece.file, []).append(piece)
        self._checked: set[tuple[str, int]] = set()
        self._kept: dict[tuple[str, int], int] = {}
        """Where pieces lie in the temporary file."""
        self._read_ahead: dict[str, tuple[int, int]] = {}
        """For each file, the piece that follows the last download, and that download's bytes."""
        self._temporary = None
        if not self._folder.is_local:
            self._temporary = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._temporary.close)

    def share_of(self, rank: int, world_size: int) -> list[StoredPiece]:
        """At the world size of the save, it is the file that this rank wrote and will mostly need."""
        files = sorted(self._by_file, key=lambda name: [*map(int, re.findall(r"\d+", name)[:1])])
        return [
            piece
            for number, pieces in enumerate(map(self._by_file.__getitem__, files))
            for position, piece in enumerate(pieces)
            if (number * len(pieces) + position) * world_size // (len(files) * len(pieces)) == rank
        ]

    def check(self, pieces: Iterable[StoredPiece]) -> None:
        for _ in self._download({piece[:2]: piece for piece in pieces if piece[:2] not in self._checked}):
            pass

    def read(self, pieces: Sequence[StoredPiece]) -> Iterator[io.BytesIO]:
        if self._temporary is not None and self._has_room():
            self.check([each for piece in pieces for each in self._with_following(piece)])
        for piece in pieces:
            if self._temporary is not None and piece[:2] in self._kept:
                self._temporary.seek(self._kept[piece[:2]])
                yield io.BytesIO(self._temporary.read(piece.length))
            else:
                yield from self._download({piece[:2]: piece})

    def _with_following(self, piece: StoredPiece) -> list[StoredPiece]:
        """While a file is read in order, each download is twice as large as the last."""
        if piece[:2] in self._checked:
            return []
        pieces = self._by_file[piece.file]
        start = bisect_left(pieces, piece[:2])
        expected, last_bytes = self._read_ahead.get(piece.file, (-1, 0))
        most = min(2 * last_bytes, _REQUEST_BYTES * _REQUESTS_AT_ONCE) if start == expected else 0
        stop, nbytes, section = start + 1, piece.length, piece.key.partition(".")[0]
        while nbytes < most and stop < len(pieces) and pieces[stop].key.partition(".")[0] == section:
            stop, nbytes = stop + 1, nbytes + pieces[stop].length
        self._read_ahead[piece.file] = stop, nbytes
        return pieces[start:stop]

    def _download(self, pieces: dict[tuple[str, int], StoredPiece]) -> Iterator[io.BytesIO]:
        requests = self._join_neighbours(sorted(pieces.values()))
        at_once = 1 if self._folder.is_local else _REQUESTS_AT_ONCE
        for batch in (requests[start : start + at_once] for start in range(0, len(requests), at_once)):
            answers = self._folder.fs.cat_ranges(
                [(self._folder / run[0].file).path for run in batch],
                [run[0].offset for run in batch],
                [self._end_of(run[-1]) for run in batch],
                on_error="return",
            )
            for run, answer in zip(batch, answers, strict=True):
                for piece in run:
                    with naming_damage(self._url, f"'{piece.key}' in '{piece.file}'"):
                        data = self._cut_out(piece, answer, piece.offset - run[0].offset)
                    self._keep(piece, data)
                    yield io.BytesIO(data)

    def _join_neighbours(self, pieces: list[StoredPiece]) -> list[list[StoredPiece]]:
        most = min(_REQUEST_BYTES, 2 * sum(piece.length for piece in pieces) // _REQUESTS_AT_ONCE)
        runs: list[list[StoredPiece]] = []
        for piece in pieces:
            follows = runs and (runs[-1][-1].file, self._end_of(runs[-1][-1])) == piece[:2]
            if follows and piece.offset - runs[-1][0].offset < most:
                runs[-1].append(piece)
            else:
                runs.append([piece])
        return runs

    def _stamp(self, piece: StoredPiece) -> bytes:
        return piece.file.encode() if self._is_stamped else b""

    def _end_of(self, piece: StoredPiece) -> int:
        return piece.offset + piece.length + len(self._stamp(piece))

    def _cut_out(self, piece: StoredPiece, answer: bytes | Exception, start: int) -> bytes:
        if isinstance(answer, OSError) and answer.errno == errno.EINVAL:  # an object store's "past the end"
            answer = b""
        if isinstance(answer, Exception):
            raise answer
        stamp, end = self._stamp(piece), start + piece.length
        if len(answer) < end + len(stamp):
            raise EOFError("the file is cut short")
        if answer[end : end + len(stamp)] != stamp:
            raise ValueError("the file is from another save or another rank, or has been changed")
        data = answer[start:end]
        if piece[:2] not in self._checked:
            verify_archive(io.BytesIO(data))
            self._checked.add(piece[:2])
        return data

    def _keep(self, piece: StoredPiece, data: bytes) -> None:
        if self._temporary is not None and self._has_room(len(data)):
            with suppress(OSError):  # what is not kept is read again
                position = self._temporary.seek(0, io.SEEK_END)
                if self._temporary.write(data) == len(data):
                    self._kept[piece[:2]] = position

    def _has_room(self, nbytes: int = 0) -> bool:
        return shutil.disk_usage(tempfile.gettempdir()).free > nbytes + _SPARE_DISK_BYTES


class VerifiedFolder:
    """Its index is checked, and so is a share of its shards."""

    def __init__(self, url: str, share: slice) -> None:
        self.url, self.location = url, Location.of(url)
        index_file = self.location / format.INDEX_FILE
        has_index = index_file.is_file
        if not has_index and (self.location / "zero_to_fp32.py").exists:
            raise CheckpointError(
                f"'{url}' is a DeepSpeed checkpoint. Convert it with Lightning's "
                "`convert_zero_checkpoint_to_fp32_state_dict`, and start from those weights."
            )
        if not has_index:
            raise CheckpointError(
                f"The folder '{url}' has no '{format.INDEX_FILE}': it is not a checkpoint, or its save "
                "never finished."
            )
        with naming_damage(url, f"'{format.INDEX_FILE}'"):
            data = index_file.fs.cat_file(index_file.path)
            self.digest, self._has_trailer = checksum_of(data), save_id_in(data) is not None
            index = _IndexUnpickler(io.BytesIO(data)).load()
            self.items: dict[str, Any] = index.state_dict_metadata
            self._paths: dict[str, Path] = index.planner_data or {}
            self._places = {
                at: StoredPiece(place.relative_path, place.offset, place.length, at.fqn)
                for at, place in index.storage_data.items()
            }
            self._require_consistent()
            self._files = ShardFiles(url, self._places.values(), is_stamped=self._has_trailer)
        self._tensors: dict[Any, Tensor] = {}
        self._last_read: list[StoredTensor] = []
        self._verify(share)

    def load(self, weights_only: bool | None) -> dict[str, Any]:
        """Its large tensors are read on use."""
        if format.TRAINER_ITEM in self.items:
            item = self._load_object(format.TRAINER_ITEM, weights_only)
            checkpoint = item["small"]
            format.require_readable(checkpoint, self.url)
            self._require_index_of(item["skeleton"], checkpoint[format.PRIVATE_KEY].get("format_version", 1))
            large = map_leaves(self._tensor_or, item["skeleton"])
            checkpoint[format.PRIVATE_KEY].update(large.pop(format.PRIVATE_KEY))
        else:
            if not (self.location / format.STOCK_TRAINER_FILE).exists:
                raise CheckpointError(
                    f"'{self.url}' has no '{format.STOCK_TRAINER_FILE}', so it is not a whole Lightning "
                    "checkpoint."
                )
            checkpoint = VerifiedFile(f"{self.url}/{format.STOCK_TRAINER_FILE}", slice(None)).load(
                weights_only
            )
            large = self._stock_state(weights_only)
        checkpoint.update(large)
        number_optimizers(checkpoint)
        return checkpoint

    def _verify(self, share: slice) -> None:
        """Besides its share, each rank needs the objects and the counters at once."""
        small = {key for key, item in self.items.items() if getattr(item, "size", torch.Size()).numel() <= 1}
        own = self._files.share_of(share.start or 0, share.step or 1)
        self._files.check([*own, *(piece for piece in self._places.values() if piece.key in small)])

    def _require_index_of(self, skeleton: Any, version: int) -> None:
        with naming_damage(self.url, f"'{format.INDEX_FILE}'"):
            if version > 1 and not self._has_trailer:
                raise ValueError("its checksum is missing")
            known = {format.TRAINER_ITEM, *(dotted(path) for path, _ in leaves(skeleton))}
            if strays := self.items.keys() - known:
                raise ValueError(f"it lists '{min(strays)}', which was not saved")

    def _load_object(self, key: str, weights_only: bool | None) -> Any:
        (data,) = self._files.read([self._places[dcp.MetadataIndex(key)]])
        return torch.load(data, "cpu", weights_only=weights_only)

    def _tensor_or(self, path: Path, value: Any) -> Any:
        return self._tensor(dotted(path)) if value is None and dotted(path) in self.items else value

    def _stock_state(self, weights_only: bool | None) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for key, item in self.items.items():
            is_tensor = isinstance(item, dcp.TensorStorageMetadata)
            value = self._tensor(key) if is_tensor else self._load_object(key, weights_only)
            set_element(state, self._paths.get(key, (key,)), value)
        if "model" in state:  # `FSDPStrategy`'s name for it
            state["state_dict"] = state.pop("model")
        return state

    def _tensor(self, key: str) -> Tensor:
        item = self.items[key]
        located = self._chunks(key)
        identity = tuple(piece[:2] for _, piece in located) or key
        if identity not in self._tensors:  # tied tensors are stored once
            load = partial(_load_chunks, self.url, self._files, item.properties.dtype)
            tensor: Tensor = StoredTensor(item.size, item.properties.dtype, located, load, self._last_read)
            # Optimizers adopt a step count as it is, without any operation that would read it.
            self._tensors[identity] = (
                tensor if tensor.numel() > 1 else read_box(tensor, *Box.whole(item.size))
            )
        return self._tensors[identity]

    def _chunks(self, key: str) -> list[Chunk]:
        boxes = (Box(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in self.items[key].chunks)
        return [(box, self._places[dcp.MetadataIndex(key, box.offsets)]) for box in boxes if box.numel]

    def _require_consistent(self) -> None:
        for key, item in self.items.items():
            if isinstance(item, dcp.TensorStorageMetadata):
                whole = Box.whole(item.size)
                if sum(box.overlap(whole).numel for box, _ in self._chunks(key)) != whole.numel:
                    raise ValueError(f"the parts of '{key}' do not add up to it")


def _load_chunks(url: str, files: ShardFiles, dtype: torch.dtype, chunks: list[Chunk]) -> Iterator[Tensor]:
    for (box, piece), data in zip(chunks, files.read([piece for _, piece in chunks]), strict=True):
        with naming_damage(url, f"'{piece.key}' in '{piece.file}'"):
            values = torch.load(data, "cpu", weights_only=True)
            if (values.dtype, tuple(values.shape)) != (dtype, box.sizes):
                raise ValueError("it is not what the index describes")
        yield values


class _IndexUnpickler(pickle.Unpickler):
    """torch's format for the index is a pickle. This builds its few classes, and runs nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib"):
            return PurePosixPath
        allowed = (
            (module == dcp.__name__ and name in (*dcp.__all__, "_MEM_FORMAT_ENCODING"))
            or (module, name)
            in ((_StorageInfo.__module__, "_StorageInfo"), ("torch.serialization", "_get_layout"))
            or (module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)))
        )
        if not allowed:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)
