"""The files of one version of a checkpoint, however often its prefix is overwritten.

A save never touches a file that the current index refers to. So a data file belongs to our index
if that index still has its name once the data file is open.
"""

import threading
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice

from bundle import work
from bundle.errors import CheckpointReplacedError
from bundle.format.span import Read
from bundle.reading.location import Location
from bundle.storage import system
from bundle.storage.base import File


class Files:
    """Opens files on demand and keeps a bounded number of them open."""

    def __init__(self, location: Location) -> None:
        self.folder = location.folder
        self._prefix = location.prefix
        self._keep = system.files_to_keep_open() if self.folder.local else 1024
        self._open: dict[str, File] = {}
        self._versions: dict[str, Hashable] = {}
        self._anchor: str | None = None
        self._lock = threading.Lock()
        self._closed = False

    @property
    def version(self) -> Hashable:
        """The version of the first file that was opened, which stands for the checkpoint's."""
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
                raise self._replaced() from None
            self.check_current()
            raise
        self.check_current()
        with self._lock:
            if self._versions.setdefault(name, file.version) != file.version:
                raise self._replaced()
            self._anchor = self._anchor or name
            self._open[name] = file
            if len(self._open) > self._keep:
                # The anchor goes last: while it is open, no new file can take on its identity.
                del self._open[next((n for n in self._open if n != self._anchor), name)]
        return file

    def hold(self, names: Iterable[str], threads: int) -> None:
        """Open files now, while they are still there. Missing ones are reported when read."""

        def get(name: str) -> None:
            with suppress(FileNotFoundError):
                self.get(name)

        tasks = (partial(get, name) for name in islice(names, self._keep))
        work.run(tasks, 1 if self.folder.local else threads)

    @contextmanager
    def reading(self, name: str, *, checked: bool = True) -> Iterator[File]:
        """A file to read. Unless checksums vouch for the bytes, it must not change meanwhile."""
        file = self.get(name)
        try:
            yield file
        except EOFError:
            raise self._replaced() from None
        if not checked and file.changed():
            raise self._replaced()

    def reader(self, name: str) -> Read:
        """A function that reads a file, and does not keep it open."""

        def read(offset: int, size: int) -> bytes:
            with self.reading(name) as file:
                return file.read(offset, size)

        return read

    def check_unchanged(self, name: str) -> None:
        """Raise if a file has been written to since it was opened."""
        if self.get(name).changed():
            raise self._replaced()

    def is_current(self) -> bool:
        """Whether the prefix still holds this version."""
        return not self._anchor or self.folder.version(self._anchor) == self.version

    def check_current(self) -> None:
        """Raise unless the prefix still holds this version."""
        if not self.is_current():
            raise self._replaced()

    def check_open(self) -> None:
        """Raise once the checkpoint is closed."""
        if self._closed:
            raise ValueError(f"the checkpoint {self._prefix!r} is closed")

    def _replaced(self) -> CheckpointReplacedError:
        reason = "the checkpoint was replaced or deleted after it was opened. Open it again"
        return CheckpointReplacedError(reason, file=self._prefix)

    def release(self) -> None:
        """Let go of local files. They are opened again when needed."""
        if self.folder.local:
            with self._lock:
                self._open.clear()

    def close(self) -> None:
        """Let go of all files for good."""
        with self._lock:
            self._closed = True
            self._open.clear()
