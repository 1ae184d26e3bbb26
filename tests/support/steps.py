"""Watching, and breaking, each system call with which a save changes the disk."""

import os
import stat
from contextlib import contextmanager, suppress
from itertools import product

import pytest

import bundle
from bundle.storage import system
from bundle.storage.local import LocalSink
from support.checkpoints import layers

CALLS = [(os, name) for name in ("replace", "link", "unlink", "mkdir", "rmdir", "fsync", "open")]
CALLS += [(LocalSink, name) for name in ("__init__", "write", "finish")]

OLD, NEW = layers(3, seed=1), layers(3, seed=2)
ONE, THREE, V1 = {}, {"max_shard_size": 256}, {"format": "v1"}
OVERWRITES = {
    "first save": (None, ONE),
    "one shard": (ONE, ONE),
    "three shards": (THREE, THREE),
    "more shards": (ONE, THREE),
    "fewer shards": (THREE, ONE),
    "v1": (V1, V1),
    "v1 over v2": (ONE, V1),
    "v2 over v1": (V1, ONE),
}
"""The options of the old save, if there is one, and of the new."""


@contextmanager
def intercepted(around, hard_links=True):
    """Route each call through `around(name, call, arguments)`, except the calls that it makes."""
    busy = []

    def wrap(name, original):
        def wrapper(*arguments, **options):
            if name == "link" and not hard_links:
                raise PermissionError("no hard links here")
            if busy:
                return original(*arguments, **options)

            def call():
                busy.pop()
                try:
                    return original(*arguments, **options)
                finally:
                    busy.append(True)

            busy.append(True)
            try:
                return around(name, call, arguments)
            finally:
                busy.pop()

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(system, "_WAIT_FOR_READERS", 0)
        for owner, name in CALLS:
            patch.setattr(owner, name, wrap(name, getattr(owner, name)))
        yield


class Disk:
    """Every state in which a kill or a power cut could leave the files of one folder.

    A file keeps only the bytes that it had when it was synced. Each name that has changed since
    the folder was synced may, independently of the others, have any of the values since then.
    """

    def __init__(self, folder):
        self.folder, self.states = folder, set()
        self._pinned = {}  # Open files, so that no inode number is used twice.
        self._history = [self._names()]
        self._synced = {inode: self._read(inode) for inode in self._history[0].values()}

    def _pin(self, path):
        file = open(path, "rb")  # noqa: SIM115
        inode = os.fstat(file.fileno()).st_ino
        if self._pinned.setdefault(inode, file) is not file:
            file.close()
        return inode

    def _read(self, inode):
        return os.pread(self._pinned[inode].fileno(), 1 << 20, 0)

    def _names(self):
        for staged in self.folder.glob("*/*"):
            self._pin(staged)
        files = (path for path in self.folder.iterdir() if path.is_file())
        return {path.name: self._pin(path) for path in files if "lock" not in path.name}

    def watch(self, name, call, arguments):
        result = call()
        names = self._names()
        self._history.append(names)
        if name == "fsync":
            status = os.fstat(arguments[0])
            if not stat.S_ISDIR(status.st_mode):
                self._synced[status.st_ino] = self._read(status.st_ino)
            elif os.path.samestat(status, self.folder.stat()):
                self._history = [names]
        self.states.add(frozenset((name, self._read(inode)) for name, inode in names.items()))
        self.states |= self.after_power_cut()
        return result

    def after_power_cut(self):
        names = set().union(*self._history)
        choices = [{(name, past.get(name)) for past in self._history} for name in names]
        return {
            frozenset((name, self._synced.get(inode, b"")) for name, inode in chosen if inode)
            for chosen in product(*choices)
        }

    def close(self):
        for file in self._pinned.values():
            file.close()


def lay_out(state, folder):
    folder.mkdir()
    for name, data in state:
        (folder / name).write_bytes(data)
    return folder / "ckpt"


def watch_overwrite(folder, case, hard_links=True, durable=True):
    """The states during a save, and those that a power cut right after it could leave."""
    old, new = OVERWRITES[case]
    folder.mkdir()
    if old is not None:
        bundle.save(folder / "ckpt", OLD, **old)
    disk = Disk(folder)
    with intercepted(disk.watch, hard_links):
        bundle.save(folder / "ckpt", NEW, durable=durable, **new)
    disk.close()
    return disk.states, disk.after_power_cut()


def fail_each_step(action, error, after, hard_links=True):
    """Run `action` again and again, each time with the next step raising; yield after each run.

    With `after`, the step takes effect first, as when a signal arrives on its way back.
    """
    target = 0
    while True:
        steps = []

        def around(name, call, arguments, steps=steps, target=target):
            steps.append(name)
            if len(steps) - 1 != target:
                return call()
            if after and name != "open":
                call()
            raise error

        with suppress(type(error)), intercepted(around, hard_links):
            action()
        # The frames may hold a file that was just opened, which Windows could not remove.
        error.__traceback__ = None
        if len(steps) <= target:
            return
        yield steps[target]
        target += 1
