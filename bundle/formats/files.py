"""The files of one version of a checkpoint, however often its prefix is overwritten.

The first file that is opened, which is the index, is called the anchor. A save never touches a
file that the current index refers to. So a data file belongs to our version if the anchor is still
in its place after the data file has been opened.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakSet

from bundle.errors import CheckpointReplacedError
from bundle.storage import system
from bundle.storage.base import File, Folder

# A remote file holds no descriptor, so this only bounds memory.
_MOST_REMOTE_FILES = 1024

# The limit on open files is the process's, so all checkpoints share one allowance.
_local_files: WeakSet[File] = WeakSet()
_holders: WeakSet[Files] = WeakSet()
_lock = threading.RLock()


class Files:
    """Opens a checkpoint's files on demand, and keeps a bounded number of them open."""

    def __init__(self, folder: Folder, prefix: str) -> None:
        self.folder, self._prefix = folder, prefix
        self.most_open = system.files_to_keep_open() if folder.local else _MOST_REMOTE_FILES
        self._open: dict[str, File] = {}
        self._versions: dict[str, Hashable] = {}
        self._anchor: str | None = None
        self._closed = False

    @property
    def version(self) -> Hashable:
        """The anchor's version, which stands for the checkpoint's."""
        return self._versions[self._anchor] if self._anchor else None

    def get(self, name: str) -> File:
        """One of this version's files, or FileNotFoundError if it has none of that name."""
        if file := self._open.get(name):
            return file
        self.check_open()
        try:
            file = self.folder.open(name)
        except FileNotFoundError:
            if name in self._versions:
                raise self.replaced() from None
            self.check_current()
            raise
        self.check_current()
        with _lock:
            if self._versions.setdefault(name, file.version) != file.version:
                raise self.replaced()
            self._anchor = self._anchor or name
            self._keep(name, file)
        return file

    def _keep(self, name: str, file: File) -> None:
        self._open[name] = file
        if self.folder.local:
            _local_files.add(file)
            _holders.add(self)
            if len(_local_files) > self.most_open:
                max(_holders, key=lambda holder: len(holder._open))._drop_one()
        elif len(self._open) > self.most_open:
            self._drop_one()

    def _drop_one(self) -> None:
        # The anchor goes last, because no new file can get its inode number while it is open.
        others = (name for name in self._open if name != self._anchor)
        if file := self._open.pop(next(others, self._anchor or ""), None):
            _local_files.discard(file)
        if not self._open:
            _holders.discard(self)

    def is_current(self) -> bool:
        """Whether the prefix still holds this version."""
        return not self._anchor or self.folder.version(self._anchor) == self.version

    def check_current(self) -> None:
        """Raise unless the prefix still holds this version."""
        if not self.is_current():
            raise self.replaced()

    def check_open(self) -> None:
        """Raise once the checkpoint is closed."""
        if self._closed:
            raise ValueError(f"the checkpoint {self._prefix!r} is closed")

    def replaced(self) -> CheckpointReplacedError:
        """The error for a file that is no longer this version's."""
        reason = "the checkpoint was replaced or deleted after it was opened. Open it again"
        return CheckpointReplacedError(reason, file=self._prefix)

    def release(self) -> None:
        """Let go of local files. They are opened again when needed."""
        with _lock:
            while self.folder.local and self._open:
                self._drop_one()

    def close(self) -> None:
        """Let go of all files for good."""
        with _lock:
            self._closed = True
            while self._open:
                self._drop_one()


class Shard(NamedTuple):
    """One of those files. Holding a `Shard` does not keep the file open."""

    files: Files
    name: str

    @property
    def path(self) -> str:
        """Its path, for messages."""
        return self.files.folder.join(self.name)

    @property
    def file(self) -> File:
        """The open file."""
        return self.files.get(self.name)

    @contextmanager
    def reading(self, *, checked: bool = True) -> Iterator[File]:
        """The open file. Unless the caller checks what it reads, it must not change meanwhile."""
        file = self.file
        try:
            yield file
        except EOFError:
            raise self.files.replaced() from None
        if not checked and file.changed():
            raise self.files.replaced()

    def read(self, offset: int, size: int) -> bytes:
        """Exactly these bytes."""
        with self.reading() as file:
            return file.read(offset, size)

    def check_unchanged(self) -> None:
        """Raise if the file has been written to since it was opened."""
        if self.file.changed():
            raise self.files.replaced()
