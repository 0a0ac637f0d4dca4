"""Checkpoint files on any fsspec file system: replace them atomically, and verify them before loading.

It also estimates whether a full checkpoint fits in this host's memory.
"""

import os
import pickle
import posixpath
import re
import warnings
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from typing import IO, Any

import torch
from fsspec.core import url_to_fs  # type: ignore[import-untyped]
from fsspec.implementations.local import LocalFileSystem  # type: ignore[import-untyped]
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_dp.checkpoint import format
from lightning_dp.checkpoint.format import INDEX_FILE, CheckpointError

_ZIP_MAGIC = b"PK\x03\x04"
_PARTIAL = ".partial-"
# On these, an upload becomes visible atomically when it is committed, and a rename is a copy.
_OBJECT_STORES = frozenset({"s3", "gs"})
_MOMENTS_BYTES, _MASTER_BYTES = 8, 4  # for each trained element, assuming Adam


@dataclass(frozen=True)
class Location:
    """A path on an fsspec file system, with the operations that a safe save needs."""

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
    def parent(self) -> "Location":
        return Location(self.fs, posixpath.dirname(self.path))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def is_object_store(self) -> bool:
        protocols = self.fs.protocol
        return not _OBJECT_STORES.isdisjoint([protocols] if isinstance(protocols, str) else protocols)

    @property
    def is_link(self) -> bool:
        return self.is_local and os.path.islink(self.path)

    @property
    def is_file(self) -> bool:
        """Unlike fsspec's `isfile`, it does not mistake a failed request for a missing file."""
        self.fs.invalidate_cache()
        try:
            path = os.path.realpath(self.path) if self.is_local else self.path
            return self.fs.info(path)["type"] == "file"
        except (FileNotFoundError, NotADirectoryError):
            return False

    @property
    def is_folder(self) -> bool:
        return self.fs.isdir(self.path)

    @property
    def exists(self) -> bool:
        return self.is_link or self.fs.exists(self.path)

    @property
    def modified(self) -> float:
        return self.fs.modified(self.path).timestamp()

    def committed_file(self) -> "Location | None":
        """The file whose presence makes this a complete checkpoint: a folder's index, or the file itself.

        While the format is being changed, an object store can have both under one name.
        """
        try:
            if (self / INDEX_FILE).is_file:
                return self / INDEX_FILE
        except PermissionError:  # S3 reports a missing key this way to a user who may not list the bucket
            if not self.is_file:
                raise
        return self if self.is_file else None

    def committed_id(self) -> str | None:
        """The id of the save that wrote this folder's index, if the index records one."""
        self.fs.invalidate_cache()
        try:
            return format.save_id_in_trailer(
                self.fs.cat_file((self / INDEX_FILE).path, start=-format.TRAILER_BYTES)
            )
        except (FileNotFoundError, NotADirectoryError):
            return None

    def names(self) -> list[str]:
        """The names in this folder, or an empty list if it does not exist."""
        self.fs.invalidate_cache()
        try:
            paths = [path.rstrip("/") for path in self.fs.ls(self.path or "/", detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [posixpath.basename(path) for path in paths if path != self.path]

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            if self.is_link:
                os.unlink(self.path)
            elif self.is_object_store:
                self.fs.rm_file(self.path)  # spares a folder that has the same name
            else:
                self.fs.rm(self.path, recursive=True)

    def staging(self, save_id: str) -> "Location":
        """Return a hidden sibling path to write to, and remove those that killed saves have left."""
        for name in self.parent.names():
            if name.startswith(_PARTIAL) and (other := format.save_id_in_name(name)):
                with suppress(OSError, NotImplementedError):
                    if format.save_has_ended(other, (self.parent / name)._last_write):
                        (self.parent / name).remove()
        return self.parent / f"{_PARTIAL}{save_id}"

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        if self.is_object_store:
            with self._uploading() as file:
                yield file
            return
        self.fs.makedirs(posixpath.dirname(self.path), exist_ok=True)
        with self.fs.open(self.path, "wb") as file:
            yield file
            if self.is_local:
                file.flush()
                os.fsync(file.fileno())

    @contextmanager
    def _uploading(self) -> Iterator[IO[bytes]]:
        file = self.fs.open(self.path, "wb", autocommit=False)
        self.fs.transaction.files.remove(file)  # or fsspec would keep it for a transaction
        try:
            yield file
            file.close()
            file.commit()
        except BaseException:
            file.closed = True  # or its finalizer would upload the rest
            with suppress(Exception):
                file.discard()
            raise

    @contextmanager
    def replacing(self) -> Iterator[IO[bytes]]:
        """Write a file that replaces this path only once it is complete."""
        self.require_replaceable()
        if self.is_object_store:
            # Remove only the folder that is here now, and not what another job writes in the meantime.
            ids = (None, self.committed_id()) if (names := self.names()) else ()
            with self.writing() as file:
                yield file
            outdated = (name for name in names if format.save_id_in_name(name) in ids)
            for name in sorted(outdated, key=lambda name: name != INDEX_FILE):
                (self / name).remove()
            return
        save_id = format.new_save_id()
        partial = self.staging(save_id)
        try:
            with partial.writing() as file:
                yield file
            partial.move_to(self)
        finally:
            with suppress(OSError):
                partial.remove()

    def move_to(self, target: "Location") -> None:
        """It raises `OSError` if both are folders."""
        if not self.is_local:
            if target.is_folder:
                target.remove()
            self.fs.mv(self.path, target.path)
            return
        try:
            os.replace(self.path, target.path)
        except (IsADirectoryError, NotADirectoryError):
            # A rename cannot replace a file by a folder or the reverse, so a change of format takes two.
            previous = target.parent / f".previous-{format.new_save_id()}"
            with suppress(FileNotFoundError):
                os.replace(target.path, previous.path)
            try:
                self.move_to(target)
            finally:
                if target.exists:
                    previous.remove()

    def link_to(self, target: "Location") -> None:
        save_id = format.new_save_id()
        partial = self.staging(save_id)
        try:
            os.symlink(os.path.relpath(target.path, posixpath.dirname(self.path)), partial.path)
        except OSError:  # a file system without links
            self.fs.copy(target.path, partial.path, recursive=True)
            if partial.is_folder:
                self.remove()
        partial.move_to(self)

    def require_replaceable(self) -> None:
        names = [] if self.is_link else self.names()
        if names and not any(name == INDEX_FILE or name.endswith(format.SHARD_SUFFIX) for name in names):
            raise IsADirectoryError(f"'{self.path}' is a folder that holds other files, not a checkpoint.")

    def _last_write(self) -> float:
        return last_modified([self, *(self / name for name in self.names())])


def last_modified(locations: list[Location]) -> float:
    return max(location.modified for location in locations)


def is_archive(file: IO[bytes]) -> bool:
    """Whether `torch.save` wrote it in the zip format, its default."""
    magic = file.read(len(_ZIP_MAGIC))
    file.seek(0)
    return magic == _ZIP_MAGIC


def verify_archive(file: IO[bytes], share: slice = slice(None)) -> int:
    """Compare a share of the records with the checksums that `torch.save` writes but never reads.

    Returns a digest of all the checksums, which identifies the contents.
    """
    with zipfile.ZipFile(file) as archive:
        for record in archive.infolist()[share]:
            if record.CRC:  # zero if checksums were switched off
                with archive.open(record) as stream:
                    while stream.read(2**22):
                        pass
        return hash(tuple((record.CRC, record.file_size) for record in archive.infolist()))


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
    """A verified `torch.save` file. It stays open until it is loaded, so a later save cannot replace it."""

    def __init__(self, url: str, share: slice) -> None:
        self._url, self._location = url, Location.of(url)
        self._file = file = self._location.fs.open(self._location.path, "rb")
        weakref.finalize(self, file.close)
        self.digest: int | None = None
        """Identifies the contents. It is None if the file has no checksums."""
        if is_archive(file):
            with format.reporting_damage(url, "the file"):
                self.digest = verify_archive(file, share)

    def load(self, weights_only: bool | None) -> Any:
        """Load the file. A local file is memory-mapped, so a rank reads only what it uses."""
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
    """A path that leads to the open file even after another job has replaced it."""
    path = f"/proc/self/fd/{file.fileno()}"
    return path if os.path.exists(path) else None


def warn_if_too_large(module: nn.Module, trainable_only: bool) -> None:
    needed, free = full_state_bytes(module, trainable_only), available_bytes()
    if needed > free:
        warnings.warn(
            f"A full checkpoint gathers about {needed / 2**30:.1f} GiB on rank 0, whose host has "
            f'{free / 2**30:.1f} GiB free. Use `state_dict_type="sharded"`.',
            stacklevel=1,
        )


def full_state_bytes(module: nn.Module, trainable_only: bool) -> int:
    total = sum(buffer.numel() * buffer.element_size() for buffer in filterfalse(is_lazy, module.buffers()))
    for param in filterfalse(is_lazy, module.parameters()):
        size = param.dtype.itemsize
        if param.requires_grad:
            total += param.numel() * (size + _MOMENTS_BYTES + (_MASTER_BYTES if size < 4 else 0))
        elif not trainable_only:
            total += param.numel() * size
    return total


def available_bytes() -> float:
    """This host's free memory, or infinity if the system does not report it."""
    available = float("inf")
    with suppress(OSError):
        if match := re.search(r"MemAvailable:\s+(\d+) kB", Path("/proc/meminfo").read_text()):
            available = int(match[1]) * 1024
    return min([available, *_left_in_cgroups(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def _left_in_cgroups(membership: Path, mount: Path) -> Iterator[int]:
    """Yield what is left of each limit on this process, such as a container's or a SLURM job's."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers:
            root, limit, counters = mount, "memory.max", "anon|shmem"
        elif "memory" in controllers.split(","):  # version 1
            root, limit, counters = mount / "memory", "memory.limit_in_bytes", "total_rss|total_shmem"
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):  # A container may see its own group as the root.
            with suppress(OSError, ValueError):  # The limit is "max" if there is none.
                stat = (root / group / "memory.stat").read_text()
                used = re.findall(rf"^(?:{counters}) (\d+)", stat, re.MULTILINE)  # The page cache gives way.
                yield max(0, int((root / group / limit).read_text()) - sum(map(int, used)))
