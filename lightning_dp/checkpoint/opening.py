"""Open a checkpoint of either format."""

import os
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_dp.checkpoint.folder_reader import VerifiedFolder
from lightning_dp.checkpoint.format import PRIVATE_KEY, CheckpointError, require_readable
from lightning_dp.checkpoint.full_file import VerifiedFile
from lightning_dp.checkpoint.storage import Location
from lightning_dp.checkpoint.teamwork import together
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.trees import Path, leaves, map_leaves

_LARGE = ("state_dict", "current_model_state", "optimizer_states", PRIVATE_KEY)


def open_checkpoint(url: str, weights_only: bool | None) -> dict[str, Any]:
    """Weights and optimizer state are read on use."""
    return _load(_open(url, slice(None)), url, weights_only)


def open_on_all_ranks(url: str, weights_only: bool | None, control: ControlPlane) -> dict[str, Any]:
    """All ranks must call it, after a meeting. They divide the search for damage if they see one file."""
    doing = f"opening '{url}'"
    is_one_file = _is_equal(together(control, doing, lambda: _file_identity(url)), control)
    share = slice(control.rank, None, control.world_size) if is_one_file else slice(None)
    verified = together(control, doing, lambda: _open(url, share))  # before any rank unpickles it
    checkpoint = together(control, doing, lambda: _load(verified, url, weights_only))
    require_same_checkpoint(checkpoint, url, control, verified.digest)
    return checkpoint


def require_same_checkpoint(
    checkpoint: Mapping[str, Any], url: str, control: ControlPlane, digest: int | None = None
) -> None:
    """By contents, so each host may have a copy of its own."""
    if control.world_size == 1:
        return
    digest = _digest_of(checkpoint) if digest is None else digest
    if not _is_equal(digest, control):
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
    """Differs between copies, of which one may be damaged where the other is whole."""
    location = Location.of(url)
    if not location.is_local:
        return zlib.crc32(url.encode())
    if (committed := location.committed_file()) is None:
        return 0
    status = os.stat(committed.path)
    return hash((status.st_ino, status.st_mtime_ns, status.st_size))


def _is_equal(value: int, control: ControlPlane) -> bool:
    if control.world_size == 1:
        return True
    highest, inverse_of_lowest = control.maximum([value, ~value])
    return highest == ~inverse_of_lowest


def _digest_of(checkpoint: Mapping[str, Any]) -> int:
    """For one that is already in memory."""
    digest = zlib.crc32(repr(checkpoint.get("global_step")).encode())
    for _, leaf in leaves({key: checkpoint.get(key) for key in _LARGE}):
        if type(leaf) is Tensor and leaf.layout == torch.strided and not (leaf.is_meta or leaf.is_quantized):
            values = leaf.detach().cpu().resolve_conj().contiguous().view(-1)
            digest = zlib.crc32(values.view(torch.uint8).numpy().data, digest) if len(values) else digest
    return digest


def _detach_from_file(path: Path, value: Any) -> Any:
    """Callbacks and optimizers keep what they are given, and the mapped file may be deleted under them."""
    if type(value) is Tensor and (path[0] not in _LARGE or value.ndim == 0):
        return value.clone()
    return value
