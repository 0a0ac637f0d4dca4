"""A checkpoint as one ordinary `torch.save` file."""

import pickle
from typing import Any

import torch

from lightning_dp.checkpoint.format import CheckpointError, naming_damage
from lightning_dp.checkpoint.storage import Location, is_archive, verify_archive


def write_file(checkpoint: dict[str, Any], url: str) -> None:
    with Location.of(url).replacing() as file:
        save_to(file, checkpoint)


def save_to(file: Any, value: Any) -> None:
    try:
        torch.save(value, file)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # torch hides a full disk behind "unexpected pos"
            raise error.__context__ from None
        raise


def read_file(url: str, weights_only: bool | None, share: slice) -> Any:
    """Verify a share of the file, and load it. A local one is mapped, so a rank reads only what it uses."""
    location = Location.of(url)
    with location.fs.open(location.path, "rb") as file:
        if zipped := is_archive(file):
            with naming_damage(url, "the file"):
                verify_archive(file, share)
            file.seek(0)
        mapped = zipped and location.is_local
        try:
            return torch.load(
                location.path if mapped else file, "cpu", weights_only=weights_only, mmap=mapped
            )
        except (pickle.UnpicklingError, EOFError, RuntimeError, LookupError) as error:
            if zipped:
                raise  # intact, but it holds objects that `weights_only` forbids, as torch explains
            raise CheckpointError(f"'{url}' is damaged or is not a checkpoint: {error!r}") from error
