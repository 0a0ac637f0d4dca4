"""A checkpoint as one ordinary `torch.save` file."""

import os
import pickle
import weakref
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


class VerifiedFile:
    """Open from the search for damage until it is loaded, so that a later save cannot come between."""

    def __init__(self, url: str, share: slice) -> None:
        self._url, self._location = url, Location.of(url)
        self._file = file = self._location.fs.open(self._location.path, "rb")
        weakref.finalize(self, file.close)
        self.digest: int | None = None
        """None if it has no checksums."""
        if is_archive(file):
            with naming_damage(url, "the file"):
                self.digest = verify_archive(file, share)

    def load(self, weights_only: bool | None) -> Any:
        """A local file is mapped, so a rank reads only what it uses."""
        mapped = self.digest is not None and self._location.is_local
        with self._file as file:
            file.seek(0)
            try:
                source = (_path_of(file) or self._location.path) if mapped else file
                return torch.load(source, "cpu", weights_only=weights_only, mmap=mapped)
            except (pickle.UnpicklingError, EOFError, RuntimeError, LookupError) as error:
                if self.digest is not None and "PytorchStreamReader" not in str(error):
                    raise  # intact, but it holds objects that `weights_only` forbids, as torch explains
                raise CheckpointError(
                    f"'{self._url}' is damaged or is not a checkpoint: {error!r}"
                ) from error


def _path_of(file: Any) -> str | None:
    """One that leads to the open file even after another job has replaced it."""
    path = f"/proc/self/fd/{file.fileno()}"
    return path if os.path.exists(path) else None
