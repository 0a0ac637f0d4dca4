"""Open a `torch.distributed.checkpoint` folder, ours or Lightning's, as an ordinary checkpoint."""

import io
import pickle
from collections.abc import Iterator
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.filesystem import _StorageInfo

from lightning_dp.checkpoint import format
from lightning_dp.checkpoint.boxes import Box
from lightning_dp.checkpoint.format import CheckpointError, naming_damage
from lightning_dp.checkpoint.full_file import VerifiedFile
from lightning_dp.checkpoint.names import number_optimizers
from lightning_dp.checkpoint.reading import Chunk, StoredTensor, read_box
from lightning_dp.checkpoint.shard_files import ShardFiles, StoredPiece
from lightning_dp.checkpoint.storage import Location
from lightning_dp.checkpoint.trailer import checksum_of, save_id_in
from lightning_dp.comm.trees import Path, dotted, leaves, map_leaves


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
