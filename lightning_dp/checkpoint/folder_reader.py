"""Open a `torch.distributed.checkpoint` folder, ours or Lightning's, as an ordinary checkpoint.

Every record of a shard file is verified before it is used. A remote folder is read in parallel requests and
cached in a temporary file, so verifying it before loading does not double the traffic.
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
from lightning_dp.checkpoint.format import CheckpointError, reporting_damage
from lightning_dp.checkpoint.names import number_optimizers
from lightning_dp.checkpoint.quantised import join_components
from lightning_dp.checkpoint.storage import Location, VerifiedFile, verify_archive
from lightning_dp.comm.messages import Path, dotted, leaves, map_leaves

_REQUEST_BYTES = 2**23
_REQUESTS_AT_ONCE = 16
_SPARE_DISK_BYTES = 2**30


class VerifiedFolder:
    """A checkpoint folder whose index, and this rank's share of whose shard files, have been verified."""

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
        with reporting_damage(url, f"'{format.INDEX_FILE}'"):
            data = index_file.fs.cat_file(index_file.path)
            self.digest, self._has_trailer = (
                format.index_checksum(data),
                format.save_id_in_trailer(data) is not None,
            )
            index = _IndexUnpickler(io.BytesIO(data)).load()
            self.items: dict[str, Any] = index.state_dict_metadata
            self._paths: dict[str, Path] = index.planner_data or {}
            self._records = {
                at: ShardRecord(place.relative_path, place.offset, place.length, at.fqn)
                for at, place in index.storage_data.items()
            }
            self._require_consistent()
            self._files = ShardFiles(url, self._records.values(), is_stamped=self._has_trailer)
        self._tensors: dict[Any, Tensor] = {}
        self._last_read: list[StoredTensor] = []
        self._verify(share)

    def load(self, weights_only: bool | None) -> dict[str, Any]:
        """Return the checkpoint. Its large tensors are `StoredTensor`s, which are read on use."""
        if format.TRAINER_ITEM in self.items:
            item = self._load_object(format.TRAINER_ITEM, weights_only)
            checkpoint = item["small"]
            format.require_readable(checkpoint, self.url)
            version = checkpoint[format.PRIVATE_KEY].get("format_version", 1)
            self._require_index_matches(item["skeleton"], version)
            large = join_components(map_leaves(self._resolve_placeholder, item["skeleton"]))
            checkpoint[format.PRIVATE_KEY].update(large.pop(format.PRIVATE_KEY))
        else:
            if not (self.location / format.STOCK_TRAINER_FILE).exists:
                raise CheckpointError(
                    f"'{self.url}' has no '{format.STOCK_TRAINER_FILE}', so it is not a whole Lightning "
                    "checkpoint."
                )
            trainer_file = VerifiedFile(f"{self.url}/{format.STOCK_TRAINER_FILE}", slice(None))
            checkpoint = trainer_file.load(weights_only)
            large = self._stock_state(weights_only)
        checkpoint.update(large)
        number_optimizers(checkpoint)
        return checkpoint

    def _verify(self, share: slice) -> None:
        """Verify this rank's share, and the objects and counters that every rank loads immediately."""
        small = {key for key, item in self.items.items() if getattr(item, "size", torch.Size()).numel() <= 1}
        own = self._files.share_of(share.start or 0, share.step or 1)
        self._files.check([*own, *(record for record in self._records.values() if record.key in small)])

    def _require_index_matches(self, skeleton: Any, version: int) -> None:
        with reporting_damage(self.url, f"'{format.INDEX_FILE}'"):
            if version > 1 and not self._has_trailer:
                raise ValueError("its checksum is missing")
            known = {format.TRAINER_ITEM, *(dotted(path) for path, _ in leaves(skeleton))}
            if unexpected := self.items.keys() - known:
                raise ValueError(f"it lists '{min(unexpected)}', which was not saved")

    def _load_object(self, key: str, weights_only: bool | None) -> Any:
        (data,) = self._files.read([self._records[dcp.MetadataIndex(key)]])
        return torch.load(data, "cpu", weights_only=weights_only)

    def _resolve_placeholder(self, path: Path, value: Any) -> Any:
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
        identity = tuple(record[:2] for _, record in located) or key
        if identity not in self._tensors:  # tied tensors are stored once
            load = partial(_load_chunks, self.url, self._files, item.properties.dtype)
            tensor: Tensor = StoredTensor(item.size, item.properties.dtype, located, load, self._last_read)
            # Optimizers adopt a step count as it is, without any operation that would read it.
            is_large = tensor.numel() > 1
            self._tensors[identity] = tensor if is_large else read_box(tensor, *Box.whole(item.size))
        return self._tensors[identity]

    def _chunks(self, key: str) -> list[Chunk]:
        boxes = (Box(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in self.items[key].chunks)
        return [(box, self._records[dcp.MetadataIndex(key, box.offsets)]) for box in boxes if box.numel]

    def _require_consistent(self) -> None:
        for key, item in self.items.items():
            if isinstance(item, dcp.TensorStorageMetadata):
                whole = Box.whole(item.size)
                if sum(box.overlap(whole).numel for box, _ in self._chunks(key)) != whole.numel:
                    raise ValueError(f"the parts of '{key}' do not add up to it")


class ShardRecord(NamedTuple):
    """One `torch.save` archive within a shard file."""

    file: str
    offset: int
    length: int
    key: str


class ShardFiles:
    """Reads, verifies and caches the records in a folder's shard files."""

    def __init__(self, url: str, records: Iterable[ShardRecord], is_stamped: bool) -> None:
        """In a stamped file, each record is followed by the file's name, which identifies save and rank."""
        self._url, self._folder, self._is_stamped = url, Location.of(url), is_stamped
        self._by_file: dict[str, list[ShardRecord]] = {}
        for record in sorted({record[:2]: record for record in records}.values()):  # tied tensors share one
            self._by_file.setdefault(record.file, []).append(record)
        self._checked: set[tuple[str, int]] = set()
        self._cached_at: dict[tuple[str, int], int] = {}
        """The position of each cached record in the temporary file."""
        self._read_ahead: dict[str, tuple[int, int]] = {}
        """For each file, the index of the record after the last download, and that download's size."""
        self._cache_file = None
        if not self._folder.is_local:
            self._cache_file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._cache_file.close)

    def share_of(self, rank: int, world_size: int) -> list[ShardRecord]:
        """The records that `rank` verifies. At the saved world size, these are the file that it wrote."""
        files = sorted(self._by_file, key=lambda name: [*map(int, re.findall(r"\d+", name)[:1])])
        return [
            record
            for number, records in enumerate(map(self._by_file.__getitem__, files))
            for position, record in enumerate(records)
            if (number * len(records) + position) * world_size // (len(files) * len(records)) == rank
        ]

    def check(self, records: Iterable[ShardRecord]) -> None:
        unchecked = {record[:2]: record for record in records if record[:2] not in self._checked}
        for _ in self._download(unchecked):
            pass

    def read(self, records: Sequence[ShardRecord]) -> Iterator[io.BytesIO]:
        if self._cache_file is not None and self._has_disk_space():
            self.check([each for record in records for each in self._with_read_ahead(record)])
        for record in records:
            if self._cache_file is not None and record[:2] in self._cached_at:
                self._cache_file.seek(self._cached_at[record[:2]])
                yield io.BytesIO(self._cache_file.read(record.length))
            else:
                yield from self._download({record[:2]: record})

    def _with_read_ahead(self, record: ShardRecord) -> list[ShardRecord]:
        """The records to download with this one. While a file is read in order, each download doubles."""
        if record[:2] in self._checked:
            return []
        records = self._by_file[record.file]
        start = bisect_left(records, record[:2])
        expected, last_bytes = self._read_ahead.get(record.file, (-1, 0))
        max_bytes = min(2 * last_bytes, _REQUEST_BYTES * _REQUESTS_AT_ONCE) if start == expected else 0
        stop, nbytes, section = start + 1, record.length, record.key.partition(".")[0]
        while nbytes < max_bytes and stop < len(records) and records[stop].key.partition(".")[0] == section:
            stop, nbytes = stop + 1, nbytes + records[stop].length
        self._read_ahead[record.file] = stop, nbytes
        return records[start:stop]

    def _download(self, records: dict[tuple[str, int], ShardRecord]) -> Iterator[io.BytesIO]:
        requests = self._join_neighbours(sorted(records.values()))
        at_once = 1 if self._folder.is_local else _REQUESTS_AT_ONCE
        for batch in (requests[start : start + at_once] for start in range(0, len(requests), at_once)):
            responses = self._folder.fs.cat_ranges(
                [(self._folder / run[0].file).path for run in batch],
                [run[0].offset for run in batch],
                [self._end_of(run[-1]) for run in batch],
                on_error="return",
            )
            for run, response in zip(batch, responses, strict=True):
                for record in run:
                    with reporting_damage(self._url, f"'{record.key}' in '{record.file}'"):
                        data = self._extract(record, response, record.offset - run[0].offset)
                    self._cache(record, data)
                    yield io.BytesIO(data)

    def _join_neighbours(self, records: list[ShardRecord]) -> list[list[ShardRecord]]:
        max_bytes = min(_REQUEST_BYTES, 2 * sum(record.length for record in records) // _REQUESTS_AT_ONCE)
        runs: list[list[ShardRecord]] = []
        for record in records:
            follows = runs and (runs[-1][-1].file, self._end_of(runs[-1][-1])) == record[:2]
            if follows and record.offset - runs[-1][0].offset < max_bytes:
                runs[-1].append(record)
            else:
                runs.append([record])
        return runs

    def _stamp(self, record: ShardRecord) -> bytes:
        return record.file.encode() if self._is_stamped else b""

    def _end_of(self, record: ShardRecord) -> int:
        return record.offset + record.length + len(self._stamp(record))

    def _extract(self, record: ShardRecord, response: bytes | Exception, start: int) -> bytes:
        if isinstance(response, OSError) and response.errno == errno.EINVAL:  # a read past an object's end
            response = b""
        if isinstance(response, Exception):
            raise response
        stamp, end = self._stamp(record), start + record.length
        if len(response) < end + len(stamp):
            raise EOFError("the file is cut short")
        if response[end : end + len(stamp)] != stamp:
            raise ValueError("the file is from another save or another rank, or has been changed")
        data = response[start:end]
        if record[:2] not in self._checked:
            verify_archive(io.BytesIO(data))
            self._checked.add(record[:2])
        return data

    def _cache(self, record: ShardRecord, data: bytes) -> None:
        if self._cache_file is not None and self._has_disk_space(len(data)):
            with suppress(OSError):  # a record that is not cached is downloaded again
                position = self._cache_file.seek(0, io.SEEK_END)
                if self._cache_file.write(data) == len(data):
                    self._cached_at[record[:2]] = position

    def _has_disk_space(self, nbytes: int = 0) -> bool:
        return shutil.disk_usage(tempfile.gettempdir()).free > nbytes + _SPARE_DISK_BYTES


def _load_chunks(url: str, files: ShardFiles, dtype: torch.dtype, chunks: list[Chunk]) -> Iterator[Tensor]:
    for (box, record), data in zip(chunks, files.read([record for _, record in chunks]), strict=True):
        with reporting_damage(url, f"'{record.key}' in '{record.file}'"):
            values = torch.load(data, "cpu", weights_only=True)
            if (values.dtype, tuple(values.shape)) != (dtype, box.sizes):
                raise ValueError("it is not what the index describes")
        yield values


class _IndexUnpickler(pickle.Unpickler):
    """Unpickles torch's index safely: it builds the index's few classes and refuses all others."""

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
