"""Open a checkpoint of either format."""

from typing import Any

from torch import Tensor

from lightning_dp.checkpoint.folder_reader import read_folder
from lightning_dp.checkpoint.format import PRIVATE_KEY, require_readable
from lightning_dp.checkpoint.full_file import read_file
from lightning_dp.checkpoint.storage import Location
from lightning_dp.comm.trees import Path, map_leaves

_LARGE = ("state_dict", "current_model_state", "optimizer_states", PRIVATE_KEY)


def open_checkpoint(url: str, weights_only: bool | None, share: slice = slice(None)) -> dict[str, Any]:
    """Weights and optimizer state are read on use. Ranks divide the search for damage by `share`."""
    location = Location.of(url)
    if not location.fs.exists(location.path):
        raise FileNotFoundError(f"Checkpoint file not found: {url}")
    if location.is_folder:
        return read_folder(url, weights_only, share)
    checkpoint = read_file(url, weights_only, share)
    require_readable(checkpoint, url)
    return map_leaves(_detach_from_file, checkpoint)


def _detach_from_file(path: Path, value: Any) -> Any:
    """Callbacks and optimizers keep what they are given, and the mapped file may be deleted under them."""
    if type(value) is Tensor and (path[0] not in _LARGE or value.ndim == 0):
        return value.clone()
    return value
