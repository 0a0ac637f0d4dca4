"""Files on any fsspec file system: replaced in one step, and checked before they are trusted."""

import hashlib
import os
import posixpath
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

from fsspec.core import url_to_fs  # type: ignore[import-untyped]
from fsspec.implementations.local import LocalFileSystem  # type: ignore[import-untyped]

from lightning_dp.checkpoint.format import INDEX_FILE, SHARD_SUFFIX

_ZIP_MAGIC = b"PK\x03\x04"


@dataclass(frozen=True)
class Location:
    fs: Any
    path: str

    @classmethod
    def of(cls, url: str) -> "Location":
        fs, path = url_to_fs(url)
        fs.invalidate_cache()  # other ranks write here too
        return cls(fs, path.rstrip("/"))

    def __truediv__(self, name: str) -> "Location":
        return Location(self.fs, f"{self.path}/{name}")

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def is_link(self) -> bool:
        return self.is_local and os.path.islink(self.path)

    @property
    def is_folder(self) -> bool:
        return self.fs.isdir(self.path)

    @property
    def exists(self) -> bool:
        return self.is_link or self.fs.exists(self.path)

    def beside(self, purpose: str) -> "Location":
        """A hidden neighbour. Lightning finds checkpoints by name, so it does not contain ours."""
        parent, name = posixpath.split(self.path)
        return Location(self.fs, f"{parent}/.{purpose}-{hashlib.sha256(name.encode()).hexdigest()[:12]}")

    def names(self) -> list[str]:
        return [posixpath.basename(path.rstrip("/")) for path in self.fs.ls(self.path, detail=False)]

    def remove(self) -> None:
        if self.is_link:
            os.unlink(self.path)
        elif self.exists:
            self.fs.rm(self.path, recursive=True)

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        self.fs.makedirs(posixpath.dirname(self.path), exist_ok=True)
        with self.fs.open(self.path, "wb") as file:
            yield file
            if self.is_local:
                file.flush()
                os.fsync(file.fileno())

    @contextmanager
    def replacing(self) -> Iterator[IO[bytes]]:
        """Write a file that takes this place only once it is complete."""
        self.require_replaceable()
        partial = self.beside("partial")
        partial.remove()
        try:
            with partial.writing() as file:
                yield file
            partial.move_to(self)
        finally:
            with suppress(OSError):
                partial.remove()

    def move_to(self, target: "Location") -> None:
        if not self.is_local:
            if target.is_folder:
                target.remove()
            self.fs.mv(self.path, target.path)
        elif target.exists and (self._is_real_folder or target._is_real_folder):
            # No rename puts a folder in a file's place or the reverse, so a change of format takes two.
            previous = target.beside("previous")
            previous.remove()
            os.replace(target.path, previous.path)
            os.replace(self.path, target.path)
            previous.remove()
        else:
            os.replace(self.path, target.path)

    def link_to(self, target: "Location") -> None:
        partial = self.beside("partial")
        partial.remove()
        try:
            os.symlink(os.path.relpath(target.path, posixpath.dirname(self.path)), partial.path)
        except OSError:  # a file system without links
            self.fs.copy(target.path, partial.path, recursive=True)
        partial.move_to(self)

    def require_replaceable(self) -> None:
        names = self.names() if self._is_real_folder else []
        if names and not any(name == INDEX_FILE or name.endswith(SHARD_SUFFIX) for name in names):
            raise IsADirectoryError(f"'{self.path}' is a folder that holds other files, not a checkpoint.")

    @property
    def _is_real_folder(self) -> bool:
        return self.is_folder and not self.is_link


def is_archive(file: IO[bytes]) -> bool:
    """Whether `torch.save` wrote it in the zip format, its default."""
    magic = file.read(len(_ZIP_MAGIC))
    file.seek(0)
    return magic == _ZIP_MAGIC


def verify_archive(file: IO[bytes], share: slice = slice(None)) -> None:
    """Compare a share of the records with the checksums that `torch.save` writes but never reads."""
    with zipfile.ZipFile(file) as archive:
        for record in archive.infolist()[share]:
            if record.CRC:  # zero if checksums were switched off
                with archive.open(record) as stream:
                    while stream.read(2**22):
                        pass
