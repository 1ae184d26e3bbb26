"""The one opener: from a path, or from a place that is already known, to a `View`."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

from bundle.errors import CheckpointReplacedError
from bundle.finding.search import locate
from bundle.formats.location import Location
from bundle.reading.reader import Reader
from bundle.reading.view import EVERYTHING, Choice, View
from bundle.storage.paths import PathLike, StorageOptions

T = TypeVar("T")

_ATTEMPTS = 50


@dataclass(frozen=True)
class Opener:
    """How checkpoints are to be opened."""

    storage_options: StorageOptions = None
    choice: Choice = EVERYTHING
    verify: bool = True
    mmap: bool = False
    threads: int | None = None

    def open(self, source: PathLike | Location) -> View:
        """Open the checkpoint that is there now."""

        def attempt() -> View:
            found = source if isinstance(source, Location) else locate(source, self.storage_options)
            reader = Reader(found, verify=self.verify, mmap=self.mmap, threads=self.threads)
            return View(reader, self.choice)

        return retrying(attempt)

    def held(self, source: PathLike | Location) -> closing[View]:
        """Open a checkpoint with all its files, for a `with` block that reads all of it."""

        def attempt() -> View:
            view = self.open(source)
            view.reader.hold()
            return view

        return closing(retrying(attempt))

    def run(self, source: PathLike | Location, job: Callable[[View], T]) -> T:
        """The result of a job on one whole version, even while the checkpoint is overwritten."""

        def attempt() -> T:
            with closing(self.open(source)) as view:
                return job(view)

        return retrying(attempt)


def retrying(attempt: Callable[[], T]) -> T:
    """Start over whenever the checkpoint is replaced on the way."""
    for number in range(_ATTEMPTS):
        try:
            return attempt()
        except CheckpointReplacedError:
            time.sleep(number / 1000)
    return attempt()
