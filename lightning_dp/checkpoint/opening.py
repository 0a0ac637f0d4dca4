"""Open a checkpoint of either format, and export it to one file without the model's code."""

import os
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_dp.checkpoint.boxes import StoredTensor, read_box
from lightning_dp.checkpoint.collective import together
from lightning_dp.checkpoint.folder_reader import VerifiedFolder
from lightning_dp.checkpoint.format import PRIVATE_KEY, CheckpointError, require_readable
from lightning_dp.checkpoint.names import plain_name
from lightning_dp.checkpoint.storage import Location, VerifiedFile, write_file
from lightning_dp.checkpoint.streaming import SAFETENSORS_DTYPES, LazyTensor, write_safetensors
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.messages import Path, leaves, map_leaves
from lightning_dp.engine.zero3.weights import checksum

_LARGE = ("state_dict", "current_model_state", "optimizer_states", PRIVATE_KEY)


def open_checkpoint(url: str, weights_only: bool | None) -> dict[str, Any]:
    """Open a checkpoint in one process. Its weights and optimizer state are read on use."""
    return _load(_open(url, slice(None)), url, weights_only)


def open_on_all_ranks(url: str, weights_only: bool | None, control: ControlPlane) -> dict[str, Any]:
    """All ranks must call it, after a negotiation. If they see the same file, each verifies a share of it."""
    doing = f"opening '{url}'"
    is_one_file = _is_equal_on_all_ranks(together(control, doing, lambda: _file_identity(url)), control)
    share = slice(control.rank, None, control.world_size) if is_one_file else slice(None)
    verified = together(control, doing, lambda: _open(url, share))  # before any rank unpickles it
    checkpoint = together(control, doing, lambda: _load(verified, url, weights_only))
    require_same_checkpoint(checkpoint, url, control, verified.digest)
    return checkpoint


def require_same_checkpoint(
    checkpoint: Mapping[str, Any], url: str, control: ControlPlane, digest: int | None = None
) -> None:
    """Raise if the ranks opened different checkpoints. It compares contents, so each host may have a copy."""
    if control.world_size == 1:
        return
    digest = _digest_of(checkpoint) if digest is None else digest
    if not _is_equal_on_all_ranks(digest, control):
        own = f"'{url}' (step {checkpoint.get('global_step')})"
        first, expected = control.share((own, digest))
        rank = control.first_rank(digest != expected) or 0
        raise CheckpointError(
            f"The ranks opened different checkpoints: rank 0 has {first}, and rank {rank} has "
            f"{control.share(own, rank)} with other contents. Nothing was loaded. Give all ranks one "
            "checkpoint, which no other job is writing to."
        )


def _open(url: str, share: slice) -> VerifiedFile | VerifiedFolder:
    location = Location.of(url)
    committed = location.committed_file()
    if committed is None and not location.is_folder:
        raise FileNotFoundError(f"Checkpoint file not found: {url}")
    return VerifiedFile(url, share) if committed == location else VerifiedFolder(url, share)


def _load(verified: VerifiedFile | VerifiedFolder, url: str, weights_only: bool | None) -> dict[str, Any]:
    checkpoint = verified.load(weights_only)
    require_readable(checkpoint, url)
    return map_leaves(_detach_from_file, checkpoint) if isinstance(verified, VerifiedFile) else checkpoint


def _file_identity(url: str) -> int:
    """A number that differs between copies of a checkpoint, since one copy may be damaged and another not."""
    location = Location.of(url)
    if not location.is_local:
        return zlib.crc32(url.encode())
    if (committed := location.committed_file()) is None:
        return 0
    status = os.stat(committed.path)
    return hash((status.st_ino, status.st_mtime_ns, status.st_size))


def _is_equal_on_all_ranks(value: int, control: ControlPlane) -> bool:
    if control.world_size == 1:
        return True
    highest, inverse_of_lowest = control.maximum([value, ~value])
    return highest == ~inverse_of_lowest


def _digest_of(checkpoint: Mapping[str, Any]) -> int:
    """A digest of a checkpoint that is already in memory."""
    checksums = [zlib.crc32(repr(checkpoint.get("global_step")).encode())]
    for _, leaf in leaves({key: checkpoint.get(key) for key in _LARGE}):
        if type(leaf) is Tensor and leaf.layout == torch.strided and not (leaf.is_meta or leaf.is_quantized):
            checksums.append(checksum(leaf))
    return hash(tuple(checksums))


def _detach_from_file(path: Path, value: Any) -> Any:
    """Copy the tensors that callbacks and optimizers keep, since the mapped file may be deleted later."""
    if type(value) is Tensor and (path[0] not in _LARGE or value.ndim == 0):
        return value.clone()
    return value


def export_full(checkpoint: dict[str, Any], url: str) -> None:
    read: dict[int, Tensor] = {}  # keyed by id, so that tied tensors stay tied

    def whole(_: Path, value: Any) -> Any:
        if isinstance(value, StoredTensor) and id(value) not in read:
            read[id(value)] = read_box(value, [0] * value.ndim, value.shape)
        return read.get(id(value), value)

    write_file(map_leaves(whole, checkpoint), url)


def select_weights(checkpoint: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The weights of the submodule that `prefix` names, under that module's own keys."""
    if "state_dict" not in checkpoint:
        raise CheckpointError("It has no 'state_dict', so it is not a Lightning checkpoint.")
    weights = {plain_name(key): value for key, value in checkpoint["state_dict"].items()}
    prefix = f"{prefix.removesuffix('.')}." if prefix else ""
    selected = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
    if not selected:
        starts = ", ".join(sorted({key.partition(".")[0] for key in weights}))
        raise CheckpointError(f"No weight's name starts with '{prefix}'. They start with: {starts}.")
    return selected


def export_safetensors(weights: Mapping[str, Any], url: str) -> None:
    """Write the weights as they are, and a tied weight only under its first key."""
    first_keys: dict[Any, str] = {}
    tied = {}
    for key, value in weights.items():
        if not isinstance(value, Tensor) or value.dtype not in SAFETENSORS_DTYPES:
            kind = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise CheckpointError(f"safetensors cannot hold '{key}' ({kind}). Export a full file instead.")
        if (first := first_keys.setdefault(tensor_identity(value), key)) != key:
            tied[key] = first
    with Location.of(url).replacing() as file:
        write_safetensors(file, {key: LazyTensor.of(weights[key]) for key in first_keys.values()}, tied)


def tensor_identity(value: Tensor) -> Any:
    if isinstance(value, StoredTensor) or not value.numel():
        return id(value)
    return value.data_ptr(), value.dtype, value.shape, value.stride()
