"""A private folder beside the destination, in which a save builds its files.

A save holds a lock inside its staging folder for as long as it lives. So a later save can tell
the leftovers of a dead writer, which it removes, from the work of a live one.
"""

import os
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Self

from bundle.storage.base import Folder

_ALIVE = "alive"
_NAME = re.compile(r"(?P<stem>.*)\.staging-[0-9a-f]{10}", re.DOTALL)


def exclusive(folder: Folder, stem: str) -> AbstractContextManager[bool]:
    """Keep other writers to a prefix waiting."""
    return folder.lock(f"{stem}.staging-lock")


def is_exclusive(folder: Folder, stem: str) -> bool | None:
    """Whether a writer to a prefix keeps the others waiting; None if there is no telling."""
    return folder.is_locked(f"{stem}.staging-lock")


def is_alive(staging: Folder) -> bool | None:
    """Whether a staging folder's writer lives; None if there is no telling."""
    return staging.is_locked(_ALIVE)


class Staging:
    """The files of one save to `stem` in `destination`. Closing it removes what is still here."""

    def __init__(self, destination: Folder, stem: str, durable: bool, replaces: str) -> None:
        """The new files get the permissions of the file called `replaces`, if there is one."""
        self.destination, self.stem, self.durable = destination, stem, durable
        self._name = f"{stem}.staging-{os.urandom(5).hex()}"
        self.folder = destination.child_like(self._name, replaces)
        self._alive = ExitStack()
        destination.make(durable)
        try:
            # Without the prefix's lock, another save could find this folder before it has its
            # own lock, and remove it as a dead writer's. In an object store the folder begins
            # to exist only with that lock.
            with nullcontext() if destination.moves_by_copy else self.exclusive():
                self._clear_leftovers()
                self.folder.make(durable=False)
                self._alive.enter_context(self.folder.lock(_ALIVE))
        except BaseException:
            self.close()
            raise

    def exclusive(self) -> AbstractContextManager[bool]:
        """Keep other writers to this prefix waiting."""
        return exclusive(self.destination, self.stem)

    def _clear_leftovers(self) -> None:
        for name, kind in self.destination.inventory().items():
            match = _NAME.fullmatch(name) if kind == "folder" else None
            if match and match["stem"] == self.stem:
                # Its owner may be removing it just now, or be another user.
                with suppress(OSError):
                    with self.destination.child(name).lock(_ALIVE, wait=False) as is_dead:
                        pass
                    if is_dead:
                        self.destination.remove_folder(name)

    def publish(self, names: Mapping[str, str]) -> None:
        """Move staged files to their names in the destination, and make that durable."""
        self.destination.move_all(self.folder, names)
        if self.durable:
            self.destination.sync()

    def close(self) -> None:
        """Remove the staging folder. If that fails, the next save will."""
        self._alive.close()
        with suppress(OSError):
            self.destination.remove_folder(self._name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
