"""What marks a checkpoint as ours, and the error for one that cannot be used."""

import errno
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

PRIVATE_KEY = "lightning_dp"
FORMAT_VERSION = 2

INDEX_FILE = ".metadata"
SHARD_SUFFIX = ".distcp"
TRAINER_ITEM = "trainer"
"""The item of our folders that holds all but the large tensors."""
STOCK_TRAINER_FILE = "meta.pt"
"""Where Lightning's own folders hold that."""


class CheckpointError(RuntimeError):
    """A checkpoint is damaged, belongs to another model, or could not be written."""


def require_readable(checkpoint: Any, path: str) -> None:
    if not isinstance(checkpoint, Mapping):
        raise CheckpointError(f"'{path}' holds a {type(checkpoint).__name__}, not a Lightning checkpoint.")
    version = checkpoint.get(PRIVATE_KEY, {}).get("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"'{path}' has format version {version}, but this lightning_dp reads up to {FORMAT_VERSION}. "
            "Upgrade the package."
        )


@contextmanager
def naming_damage(path: str, what: str) -> Iterator[None]:
    try:
        yield
    except (PermissionError, MemoryError, CheckpointError):
        raise
    except Exception as error:
        if _is_a_failed_request(error):
            raise CheckpointError(
                f"The storage failed while {what} of the checkpoint '{path}' was read "
                f"({type(error).__name__}: {error}). The checkpoint may be whole: try again."
            ) from error
        raise CheckpointError(
            f"The checkpoint '{path}' is damaged: {what} cannot be read ({type(error).__name__}: {error}). "
            "Nothing was loaded; use an earlier checkpoint."
        ) from error


def _is_a_failed_request(error: Exception) -> bool:
    if isinstance(error, OSError):  # a damaged archive can ask for a position before its start
        return not isinstance(error, FileNotFoundError) and error.errno != errno.EINVAL
    return "botocore" in type(error).__module__ or "aiohttp" in type(error).__module__
