"""Folders inside zip and tar archives, wherever the archive itself is.

Members that are stored plainly are read in place. Compressed ones have no random access, so they
are unpacked into a spool as far as reads need. Member names never become paths on disk.
"""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import math
import posixpath
import re
import tarfile
import threading
import zipfile
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

from bundle.errors import CorruptError
from bundle.storage.base import File, Folder, Kind, absent, archive_kind
from bundle.storage.spool import Spool
from bundle.storage.zips import FileObject, Zip, unpacking

_STEP = 1 << 20
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}


class _Member(File):
    def __init__(self, archive: _Archive, read: Callable[[int, int], bytes], size: int) -> None:
        self._archive, self._read = archive, read
        self.size, self.version = size, archive.file.version

    def read(self, offset: int, size: int) -> bytes:
        data = self._read(offset, size)
        if len(data) != size:
            reason = "a member of the archive is cut short"
            raise CorruptError(reason, kind="bad-archive", file=self._archive.path)
        return data

    def changed(self) -> bool:
        return self._archive.file.changed()


class _Archive:
    """The members of one archive."""

    def __init__(self, folder: Folder, name: str, is_zip: bool) -> None:
        self.place = folder, name, is_zip
        self.path = folder.join(name)
        self.file = folder.open(name)
        self.folders: defaultdict[str, dict[str, Kind]] = defaultdict(dict)
        self.members: dict[str, Callable[[], File]] = {}
        self.damage: CorruptError | None = None
        self._lock = threading.Lock()
        with unpacking(self.path):
            for member, opener in self._zip_members() if is_zip else self._tar_members():
                self._add(member, opener)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Archive, self.place

    def _add(self, member: str, opener: Callable[[], File]) -> None:
        *folders, name = posixpath.normpath("/" + member).lstrip("/").split("/")
        inner = ""
        for folder in folders:
            self.folders[inner][folder] = "folder"
            inner += folder + "/"
        self.folders[inner][name] = "file"
        self.members[inner + name] = opener

    def _in_place(self, file: File, start: int, size: int) -> File:
        def read(offset: int, count: int) -> bytes:
            return file.read(start + offset, count) if start + offset + count <= file.size else b""

        return _Member(self, read, size)

    def _spool(self, open_stream: Callable[[], Any]) -> Spool:
        def parts() -> Iterator[bytes]:
            # Streams share the archive's position.
            with unpacking(self.path):
                with self._lock:
                    stream = open_stream()
                while stream:
                    with self._lock:
                        part = stream.read1(_STEP)
                    if not part:
                        return
                    yield part

        return Spool(parts())

    def _zip_members(self) -> Iterator[tuple[str, Callable[[], File]]]:
        archive = Zip(self.file.read, self.file.size, self.path)

        def open_member(info: zipfile.ZipInfo) -> File:
            if archive.is_plain(info):
                return self._in_place(self.file, archive.start_of(info), info.file_size)
            return _Member(self, Spool(archive.unpack(info)).read, info.file_size)

        return ((name, partial(open_member, info)) for name, info in archive.members.items())

    def _decompressed(self) -> File:
        """The archive itself or, if it is compressed, as much of it as can be unpacked."""
        head = self.file.read(0, min(self.file.size, 8))
        for magic, decompress in _DECOMPRESSORS.items():
            if head.startswith(magic):
                source = io.BufferedReader(FileObject(self.file.read, self.file.size), _STEP)
                spool = self._spool(partial(decompress, source))
                try:
                    spool.extend(math.inf)
                except CorruptError as error:
                    self.damage = error
                return _Member(self, spool.read, spool.extend(0))
        return self.file

    def _tar_members(self) -> Iterator[tuple[str, Callable[[], File]]]:
        file, name = self._decompressed(), self.place[1]
        if file is not self.file and not archive_kind(
            file.read(0, min(file.size, tarfile.BLOCKSIZE))
        ):
            # One file was compressed, with no tar around it.
            return iter([(re.sub(r"\.(?:gz|bz2|xz)$", "", name), lambda: file)])
        archive = tarfile.TarFile(fileobj=io.BufferedReader(FileObject(file.read, file.size), 2048))
        members = []
        try:
            with unpacking(self.path):
                while info := archive.next():
                    members.append(info)
        except CorruptError as error:
            self.damage = self.damage or error

        def opener(info: tarfile.TarInfo) -> Callable[[], File]:
            def open_member() -> File:
                if info.isfile() and not info.issparse():
                    return self._in_place(
                        file, info.offset_data, min(info.size, file.size - info.offset_data)
                    )
                try:  # A link to another member, or a file with holes.
                    spool = self._spool(lambda: archive.extractfile(info))
                    return _Member(self, spool.read, spool.extend(math.inf))
                except (KeyError, RecursionError):
                    raise absent(info.name) from None

            return open_member

        return ((info.name, opener(info)) for info in members if not info.isdir())


class ArchiveFolder(Folder):
    """A folder in an archive."""

    def __init__(self, archive: _Archive, inner: str, spelling: tuple[str, str]) -> None:
        self._archive, self._inner, self._spelling = archive, inner, spelling
        self.path, self.damage = self.join(""), archive.damage
        outer = archive.place[0]
        self.threads, self.request_size, self.gap = outer.threads, outer.request_size, outer.gap

    @classmethod
    def top(cls, folder: Folder, name: str, is_zip: bool, spelling: tuple[str, str]) -> Folder:
        """The top of an archive. `spelling` goes before and after a member's name in its path."""
        return cls(_Archive(folder, name, is_zip), "", spelling)

    def join(self, name: str) -> str:
        return (self._inner + name).join(self._spelling)

    @property
    def identity(self) -> Hashable:
        folder, name, _ = self._archive.place
        return folder.identity, name, self._inner

    def child(self, name: str) -> Folder:
        return ArchiveFolder(self._archive, f"{self._inner}{name}/", self._spelling)

    def split(self) -> tuple[Folder, str] | None:
        above, slash, name = self._inner[:-1].rpartition("/")
        return (ArchiveFolder(self._archive, above + slash, self._spelling), name) if name else None

    def kind(self, name: str) -> Kind | None:
        return self._archive.folders.get(self._inner, {}).get(name)

    def list(self) -> dict[str, Kind]:
        return dict(self._archive.folders.get(self._inner, {}))

    def open(self, name: str) -> File:
        if self.kind(name) != "file":
            raise absent(self.join(name))
        return self._archive.members[self._inner + name]()

    def version(self, name: str) -> Hashable | None:
        return self._archive.file.version if self.kind(name) == "file" else None
