"""Read the pieces of a folder's shard files, and check each before it is used.

A remote folder is read in parallel requests, and what has arrived is kept in a temporary file. So the search
for damage, which must come before anything is loaded, does not double the traffic.
"""

import errno
import io
import re
import shutil
import tempfile
import weakref
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from lightning_dp.checkpoint.format import naming_damage
from lightning_dp.checkpoint.storage import Location, verify_archive

_REQUEST_BYTES = 2**23
_REQUESTS_AT_ONCE = 16
_SPARE_DISK_BYTES = 2**30


class StoredPiece(NamedTuple):
    """One `torch.save` archive within a shard file."""

    file: str
    offset: int
    length: int
    key: str


class ShardFiles:
    def __init__(self, url: str, pieces: Iterable[StoredPiece], is_stamped: bool) -> None:
        """In a stamped file, its name follows each piece. That names the save and the rank."""
        self._url, self._folder, self._is_stamped = url, Location.of(url), is_stamped
        self._by_file: dict[str, list[StoredPiece]] = {}
        for piece in sorted({piece[:2]: piece for piece in pieces}.values()):  # tied tensors share pieces
            self._by_file.setdefault(piece.file, []).append(piece)
        self._checked: set[tuple[str, int]] = set()
        self._kept: dict[tuple[str, int], int] = {}
        """Where pieces lie in the temporary file."""
        self._read_ahead: dict[str, tuple[int, int]] = {}
        """For each file, the piece that follows the last download, and that download's bytes."""
        self._temporary = None
        if not self._folder.is_local:
            self._temporary = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._temporary.close)

    def share_of(self, rank: int, world_size: int) -> list[StoredPiece]:
        """At the world size of the save, it is the file that this rank wrote and will mostly need."""
        files = sorted(self._by_file, key=lambda name: [*map(int, re.findall(r"\d+", name)[:1])])
        return [
            piece
            for number, pieces in enumerate(map(self._by_file.__getitem__, files))
            for position, piece in enumerate(pieces)
            if (number * len(pieces) + position) * world_size // (len(files) * len(pieces)) == rank
        ]

    def check(self, pieces: Iterable[StoredPiece]) -> None:
        for _ in self._download({piece[:2]: piece for piece in pieces if piece[:2] not in self._checked}):
            pass

    def read(self, pieces: Sequence[StoredPiece]) -> Iterator[io.BytesIO]:
        if self._temporary is not None and self._has_room():
            self.check([each for piece in pieces for each in self._with_following(piece)])
        for piece in pieces:
            if self._temporary is not None and piece[:2] in self._kept:
                self._temporary.seek(self._kept[piece[:2]])
                yield io.BytesIO(self._temporary.read(piece.length))
            else:
                yield from self._download({piece[:2]: piece})

    def _with_following(self, piece: StoredPiece) -> list[StoredPiece]:
        """While a file is read in order, each download is twice as large as the last."""
        if piece[:2] in self._checked:
            return []
        pieces = self._by_file[piece.file]
        start = bisect_left(pieces, piece[:2])
        expected, last_bytes = self._read_ahead.get(piece.file, (-1, 0))
        most = min(2 * last_bytes, _REQUEST_BYTES * _REQUESTS_AT_ONCE) if start == expected else 0
        stop, nbytes, section = start + 1, piece.length, piece.key.partition(".")[0]
        while nbytes < most and stop < len(pieces) and pieces[stop].key.partition(".")[0] == section:
            stop, nbytes = stop + 1, nbytes + pieces[stop].length
        self._read_ahead[piece.file] = stop, nbytes
        return pieces[start:stop]

    def _download(self, pieces: dict[tuple[str, int], StoredPiece]) -> Iterator[io.BytesIO]:
        requests = self._join_neighbours(sorted(pieces.values()))
        at_once = 1 if self._folder.is_local else _REQUESTS_AT_ONCE
        for batch in (requests[start : start + at_once] for start in range(0, len(requests), at_once)):
            answers = self._folder.fs.cat_ranges(
                [(self._folder / run[0].file).path for run in batch],
                [run[0].offset for run in batch],
                [self._end_of(run[-1]) for run in batch],
                on_error="return",
            )
            for run, answer in zip(batch, answers, strict=True):
                for piece in run:
                    with naming_damage(self._url, f"'{piece.key}' in '{piece.file}'"):
                        data = self._cut_out(piece, answer, piece.offset - run[0].offset)
                    self._keep(piece, data)
                    yield io.BytesIO(data)

    def _join_neighbours(self, pieces: list[StoredPiece]) -> list[list[StoredPiece]]:
        most = min(_REQUEST_BYTES, 2 * sum(piece.length for piece in pieces) // _REQUESTS_AT_ONCE)
        runs: list[list[StoredPiece]] = []
        for piece in pieces:
            follows = runs and (runs[-1][-1].file, self._end_of(runs[-1][-1])) == piece[:2]
            if follows and piece.offset - runs[-1][0].offset < most:
                runs[-1].append(piece)
            else:
                runs.append([piece])
        return runs

    def _stamp(self, piece: StoredPiece) -> bytes:
        return piece.file.encode() if self._is_stamped else b""

    def _end_of(self, piece: StoredPiece) -> int:
        return piece.offset + piece.length + len(self._stamp(piece))

    def _cut_out(self, piece: StoredPiece, answer: bytes | Exception, start: int) -> bytes:
        if isinstance(answer, OSError) and answer.errno == errno.EINVAL:  # an object store's "past the end"
            answer = b""
        if isinstance(answer, Exception):
            raise answer
        stamp, end = self._stamp(piece), start + piece.length
        if len(answer) < end + len(stamp):
            raise EOFError("the file is cut short")
        if answer[end : end + len(stamp)] != stamp:
            raise ValueError("the file is from another save or another rank, or has been changed")
        data = answer[start:end]
        if piece[:2] not in self._checked:
            verify_archive(io.BytesIO(data))
            self._checked.add(piece[:2])
        return data

    def _keep(self, piece: StoredPiece, data: bytes) -> None:
        if self._temporary is not None and self._has_room(len(data)):
            with suppress(OSError):  # what is not kept is read again
                position = self._temporary.seek(0, io.SEEK_END)
                if self._temporary.write(data) == len(data):
                    self._kept[piece[:2]] = position

    def _has_room(self, nbytes: int = 0) -> bool:
        return shutil.disk_usage(tempfile.gettempdir()).free > nbytes + _SPARE_DISK_BYTES
