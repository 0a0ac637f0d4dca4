"""Open a `torch.distributed.checkpoint` folder, ours or Lightning's, as an ordinary checkpoint."""

import io
import pickle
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
from lightning_dp.checkpoint.full_file import read_file
from lightning_dp.checkpoint.names import number_optimizers
from lightning_dp.checkpoint.reading import StoredTensor, read_box
from lightning_dp.checkpoint.storage import Location, verify_archive
from lightning_dp.comm.trees import Path, dotted, map_leaves


def read_folder(url: str, weights_only: bool | None, share: slice) -> dict[str, Any]:
    """Verify a share of the folder, and return a checkpoint whose large tensors are read on use."""
    folder = _Folder(url)
    folder.verify(share)
    if format.TRAINER_ITEM in folder.items:
        item = folder.load_object(format.TRAINER_ITEM, weights_only)
        checkpoint = item["small"]
        format.require_readable(checkpoint, url)
        large = map_leaves(folder.tensor_or, item["skeleton"])
        checkpoint[format.PRIVATE_KEY].update(large.pop(format.PRIVATE_KEY))
    else:
        if not (folder.location / format.STOCK_TRAINER_FILE).exists:
            raise CheckpointError(
                f"'{url}' has no '{format.STOCK_TRAINER_FILE}', so it is not a whole Lightning checkpoint."
            )
        checkpoint = read_file(f"{url}/{format.STOCK_TRAINER_FILE}", weights_only, share)
        large = folder.stock_state(weights_only)
    checkpoint.update(large)
    number_optimizers(checkpoint)
    return checkpoint


class _Folder:
    def __init__(self, url: str) -> None:
        self.url, self.location = url, Location.of(url)
        index_file = self.location / format.INDEX_FILE
        if not index_file.exists and (self.location / "zero_to_fp32.py").exists:
            raise CheckpointError(
                f"'{url}' is a DeepSpeed checkpoint. Convert it with Lightning's "
                "`convert_zero_checkpoint_to_fp32_state_dict`, and start from those weights."
            )
        if not index_file.exists:
            raise CheckpointError(
                f"The folder '{url}' has no '{format.INDEX_FILE}': it is not a checkpoint, or its save "
                "never finished."
            )
        with naming_damage(url, f"'{format.INDEX_FILE}'"):
            index = _IndexUnpickler(io.BytesIO(index_file.fs.cat_file(index_file.path))).load()
            self.items: dict[str, Any] = index.state_dict_metadata
            self._paths: dict[str, Path] = index.planner_data or {}
            self._places: dict[dcp.MetadataIndex, _StorageInfo] = index.storage_data
            self._require_consistent()
        self._tensors: dict[Any, Tensor] = {}
        self._last_read: list[StoredTensor] = []

    def verify(self, share: slice) -> None:
        distinct = {(place.relative_path, place.offset): (at, place) for at, place in self._places.items()}
        for _, (at, place) in sorted(distinct.items())[share]:
            with naming_damage(self.url, f"'{at.fqn}' in '{place.relative_path}'"):
                verify_archive(self._fetch(place))

    def load_object(self, key: str, weights_only: bool | None) -> Any:
        return torch.load(self._fetch(self._places[dcp.MetadataIndex(key)]), "cpu", weights_only=weights_only)

    def tensor_or(self, path: Path, value: Any) -> Any:
        return self._tensor(dotted(path)) if value is None and dotted(path) in self.items else value

    def stock_state(self, weights_only: bool | None) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for key, item in self.items.items():
            is_tensor = isinstance(item, dcp.TensorStorageMetadata)
            value = self._tensor(key) if is_tensor else self.load_object(key, weights_only)
            set_element(state, self._paths.get(key, (key,)), value)
        if "model" in state:  # `FSDPStrategy`'s name for it
            state["state_dict"] = state.pop("model")
        return state

    def _tensor(self, key: str) -> Tensor:
        item = self.items[key]
        located = self._chunks(key)
        identity = tuple((place.relative_path, place.offset) for _, place in located) or key
        if identity not in self._tensors:  # tied tensors are stored once
            chunks: Any = [(box, partial(self._load_chunk, place)) for box, place in located]
            tensor: Tensor = StoredTensor(item.size, item.properties.dtype, chunks, self._last_read)
            # Optimizers adopt a step count as it is, without any operation that would read it.
            self._tensors[identity] = (
                tensor if tensor.numel() > 1 else read_box(tensor, *Box.whole(item.size))
            )
        return self._tensors[identity]

    def _chunks(self, key: str) -> list[tuple[Box, _StorageInfo]]:
        boxes = (Box(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in self.items[key].chunks)
        return [(box, self._places[dcp.MetadataIndex(key, box.offsets)]) for box in boxes if box.numel]

    def _load_chunk(self, place: _StorageInfo) -> Tensor:
        return torch.load(self._fetch(place), "cpu", weights_only=True)

    def _fetch(self, place: _StorageInfo) -> io.BytesIO:
        file = self.location / place.relative_path
        data = file.fs.cat_file(file.path, start=place.offset, end=place.offset + place.length)
        if len(data) != place.length:
            raise EOFError("the file is cut short")
        return io.BytesIO(data)

    def _require_consistent(self) -> None:
        for key, item in self.items.items():
            if isinstance(item, dcp.TensorStorageMetadata):
                whole = Box.whole(item.size)
                if sum(box.overlap(whole).numel for box, _ in self._chunks(key)) != whole.numel:
                    raise ValueError(f"the parts of '{key}' do not add up to it")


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
