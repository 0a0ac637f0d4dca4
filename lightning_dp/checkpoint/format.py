"""What marks a checkpoint as ours, and the error for one that cannot be used.

The name of one save, which is part of the names of the files that it writes.

It tells which process is saving. So a later save can remove what a killed one has left, and leave alone
what another job is still writing, without locks, which object stores and some cluster file systems lack.

What follows the pickle in a folder's index: the save's id, a CRC-32 of all before it, and a mark.

torch's reader ignores it. Folders of format 1 and Lightning's own have none.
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


SAVE_ID_LENGTH = 24
_PATTERN = re.compile(rf"(?<=[-_])[0-9a-f]{{{SAVE_ID_LENGTH}}}\b")
_SECONDS_UNTIL_ABANDONED = 6 * 3600


class SaveId(str):
    """The save counts as under way for as long as its process holds this object."""


_under_way: WeakValueDictionary[str, SaveId] = WeakValueDictionary()


def new_save_id() -> SaveId:
    text = f"{_host()}{os.getpid():08x}{secrets.token_hex(4)}"
    _under_way[text] = save_id = SaveId(text)
    return save_id


def save_id_in_name(file_name: str) -> str | None:
    return found[0] if (found := _PATTERN.search(file_name)) else None


def save_has_ended(save_id: str, last_write: Callable[[], float]) -> bool:
    """Whether that save will write nothing more. Of another host's, only its age can tell."""
    if save_id.startswith(_host()) and os.name == "posix":
        if (process := int(save_id[8:16], 16)) == os.getpid():
            return save_id not in _under_way
        try:
            os.kill(process, 0)
        except ProcessLookupError:
            return True
        except PermissionError:
            pass
    return time.time() - last_write() > _SECONDS_UNTIL_ABANDONED


def _host() -> str:
    """Equal only in processes that see the same process ids, which two containers do not."""
    facts = socket.gethostname()
    with suppress(OSError):
        facts += Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(facts.encode()).hexdigest()[:8]


_MARK = b"lightning_dp"
TRAILER_BYTES = SAVE_ID_LENGTH + 4 + len(_MARK)


def with_trailer(pieces: Iterable[bytes], save_id: str) -> Iterator[bytes]:
    checksum = 0
    for piece in chain(pieces, [save_id.encode()]):
        checksum = zlib.crc32(piece, checksum)
        yield piece
    yield checksum.to_bytes(4, "little") + _MARK


def save_id_in(ending: bytes) -> str | None:
    """Of an index that ends in these bytes, if it has a trailer."""
    return ending[-TRAILER_BYTES:][:SAVE_ID_LENGTH].decode("latin-1") if ending.endswith(_MARK) else None


def checksum_of(data: bytes) -> int:
    """It raises if the index has a trailer that does not match."""
    if save_id_in(data) is None:
        return zlib.crc32(data)
    end = len(data) - len(_MARK)
    if (checksum := zlib.crc32(memoryview(data)[: end - 4])) != int.from_bytes(data[end - 4 : end], "little"):
        raise ValueError("it fails its checksum")
    return checksum
