"""The on-disk format: keys, file names, save ids, the index's trailer, and errors for unusable checkpoints.

A save id is part of the name of every file that a save writes, and identifies the saving process. So a later
save can remove what a killed one has left, and spare what another job is still writing. This needs no locks,
which object stores and some cluster file systems lack.
"""

import errno
import hashlib
import os
import re
import secrets
import socket
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

PRIVATE_KEY = "lightning_dp"
FORMAT_VERSION = 2

INDEX_FILE = ".metadata"
SHARD_SUFFIX = ".distcp"
TRAINER_ITEM = "trainer"
"""The item in our folders that holds everything except the large tensors."""
STOCK_TRAINER_FILE = "meta.pt"
"""The file that holds the same in Lightning's own folders."""

SAVE_ID_LENGTH = 24
_SAVE_ID_PATTERN = re.compile(rf"(?<=[-_])[0-9a-f]{{{SAVE_ID_LENGTH}}}\b")
_SECONDS_UNTIL_ABANDONED = 6 * 3600
_MAGIC = b"lightning_dp"
TRAILER_BYTES = SAVE_ID_LENGTH + 4 + len(_MAGIC)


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
def reporting_damage(path: str, what: str) -> Iterator[None]:
    """Turn an error in reading `what` into a `CheckpointError` that blames the storage or the checkpoint."""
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


class SaveId(str):
    """Identifies a save, which counts as in progress for as long as its process holds this object."""


_saves_in_progress: WeakValueDictionary[str, SaveId] = WeakValueDictionary()


def new_save_id() -> SaveId:
    text = f"{_host()}{os.getpid():08x}{secrets.token_hex(4)}"
    _saves_in_progress[text] = save_id = SaveId(text)
    return save_id


def save_id_in_name(file_name: str) -> str | None:
    return found[0] if (found := _SAVE_ID_PATTERN.search(file_name)) else None


def save_has_ended(save_id: str, last_write: Callable[[], float]) -> bool:
    """Whether that save will write nothing more. A save on another host can be judged only by its age."""
    if save_id.startswith(_host()) and os.name == "posix":
        if (process := int(save_id[8:16], 16)) == os.getpid():
            return save_id not in _saves_in_progress
        try:
            os.kill(process, 0)
        except ProcessLookupError:
            return True
        except PermissionError:
            pass
    return time.time() - last_write() > _SECONDS_UNTIL_ABANDONED


def _host() -> str:
    """An id that is equal only in processes that see the same process ids, which two containers do not."""
    facts = socket.gethostname()
    with suppress(OSError):
        facts += Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(facts.encode()).hexdigest()[:8]


def with_trailer(blocks: Iterable[bytes], save_id: str) -> Iterator[bytes]:
    """Yield an index's blocks and then a trailer: the save id, a CRC-32 of all before it, and a magic word.

    torch's reader ignores the trailer. Folders of format 1 and Lightning's own folders have none.
    """
    checksum = 0
    for block in chain(blocks, [save_id.encode()]):
        checksum = zlib.crc32(block, checksum)
        yield block
    yield checksum.to_bytes(4, "little") + _MAGIC


def save_id_in_trailer(ending: bytes) -> str | None:
    """The save id of an index that ends in these bytes, or None if it has no trailer."""
    return ending[-TRAILER_BYTES:][:SAVE_ID_LENGTH].decode("latin-1") if ending.endswith(_MAGIC) else None


def index_checksum(data: bytes) -> int:
    """Return the index's CRC-32, and raise if its trailer records another."""
    if save_id_in_trailer(data) is None:
        return zlib.crc32(data)
    end = len(data) - len(_MAGIC)
    if (checksum := zlib.crc32(memoryview(data)[: end - 4])) != int.from_bytes(data[end - 4 : end], "little"):
        raise ValueError("it fails its checksum")
    return checksum
