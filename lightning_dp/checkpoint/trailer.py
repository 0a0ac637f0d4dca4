"""What follows the pickle in a folder's index: the save's id, a CRC-32 of all before it, and a mark.

torch's reader ignores it. Folders of format 1 and Lightning's own have none.
"""

import zlib
from collections.abc import Iterable, Iterator
from itertools import chain

from lightning_dp.checkpoint import save_ids

_MARK = b"lightning_dp"
TRAILER_BYTES = save_ids.LENGTH + 4 + len(_MARK)


def with_trailer(pieces: Iterable[bytes], save_id: str) -> Iterator[bytes]:
    checksum = 0
    for piece in chain(pieces, [save_id.encode()]):
        checksum = zlib.crc32(piece, checksum)
        yield piece
    yield checksum.to_bytes(4, "little") + _MARK


def save_id_in(ending: bytes) -> str | None:
    """Of an index that ends in these bytes, if it has a trailer."""
    return ending[-TRAILER_BYTES:][: save_ids.LENGTH].decode("latin-1") if ending.endswith(_MARK) else None


def checksum_of(data: bytes) -> int:
    """It raises if the index has a trailer that does not match."""
    if save_id_in(data) is None:
        return zlib.crc32(data)
    end = len(data) - len(_MARK)
    if (checksum := zlib.crc32(memoryview(data)[: end - 4])) != int.from_bytes(data[end - 4 : end], "little"):
        raise ValueError("it fails its checksum")
    return checksum
