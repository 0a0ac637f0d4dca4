"""A checkpoint as one ordinary `torch.save` file."""

import os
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


def read_file(url: str, weights_only: bool | None, share: slice) -> tuple[Any, int | None]:
    """Verify a share of the file. Returns its contents, and a digest if it has checksums.

    A local file is mapped, so a rank reads only what it uses.
    """
    location, digest = Location.of(url), None
    with location.fs.open(location.path, "rb") as file:
        if zipped := is_archive(file):
            with naming_damage(url, "the file"):
                digest = verify_archive(file, share)
            file.seek(0)
        mapped = zipped and location.is_local
        try:
            source = _path_of(file) or location.path if mapped else file
            return torch.load(source, "cpu", weights_only=weights_only, mmap=mapped), digest
        except (pickle.UnpicklingError, EOFError, RuntimeError, LookupError) as error:
            if zipped:
                raise  # intact, but it holds objects that `weights_only` forbids, as torch explains
            raise CheckpointError(f"'{url}' is damaged or is not a checkpoint: {error!r}") from error


def _path_of(file: Any) -> str | None:
    """One that leads to the open file even after another job has replaced it."""
    path = f"/proc/self/fd/{file.fileno()}"
    return path if os.path.exists(path) else None
