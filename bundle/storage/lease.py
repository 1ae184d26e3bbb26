"""A lock in a store that has conditional writes, but cannot tell when a process has died.

The lock is a small file that is created only if it is absent. Its holder rewrites it every few
seconds, and whoever sees it stand still for a whole term takes it over. A holder that was merely
slow finds out before its next step, because its own rewrite then fails.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from itertools import count

from bundle.storage.backoff import pause
from bundle.storage.base import Conflict, Folder

_TERM = 30.0
# Clocks differ between machines, so the time in a lease counts only once it is this far back.
_LONG_AGO = 1800.0
_LARGEST = 4096

_held: set[str] = set()
"""The tokens of the leases that this process holds or is about to."""


def _machine() -> str | None:
    """A name for the processes that share our process ids, on systems that can give one."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", encoding="ascii") as boot:
        return f"{socket.gethostname()} {boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return None


def _is_abandoned(content: bytes) -> bool:
    """Whether it is plain, without any waiting, that a lease's holder is gone."""
    try:
        lease = json.loads(content)
        if time.time() - lease["time"] > _LONG_AGO:
            return True
        if lease["machine"] and lease["machine"] == _machine():
            if lease["process"] == os.getpid():
                return lease["token"] not in _held
            os.kill(lease["process"], 0)  # This sends nothing, and only looks the process up.
    except ProcessLookupError:
        return True
    except (OSError, ValueError, TypeError, LookupError, OverflowError):
        pass
    return False


class Lease:
    """One attempt to hold the lock called `name`."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name = folder, name
        self._token, self._owner = os.urandom(8).hex(), os.getpid()
        self._version: Hashable | None = None
        self._renewed = 0.0
        self._writing, self._released = threading.Lock(), threading.Event()

    def acquire(self, wait: bool) -> bool:
        """Take the lock. Gives False if it is taken and `wait` is not set."""
        _held.add(self._token)
        seen, seen_at = None, 0.0
        for attempt in count(1):
            with suppress(Conflict):
                version, content = self._look()
                if version != seen:
                    seen, seen_at = version, time.monotonic()
                if version is None or _is_abandoned(content) or time.monotonic() - seen_at > _TERM:
                    self._write(version)
                    threading.Thread(target=self._keep_alive, daemon=True).start()
                    return True
            if not wait:
                break
            time.sleep(pause(attempt))
        return False

    def is_taken(self) -> bool | None:
        """Whether someone holds the lock. None if it is absent: not every writer takes one."""
        try:
            version, content = self._look()
        except Conflict:
            return True
        return None if version is None else not _is_abandoned(content)

    def _look(self) -> tuple[Hashable | None, bytes]:
        try:
            file = self._folder.open(self._name)
            return file.version, file.read(0, min(file.size, _LARGEST))
        except FileNotFoundError:
            return None, b""
        except EOFError:
            raise Conflict from None

    def _write(self, expected: Hashable | None) -> None:
        began = time.monotonic()
        holder = {"token": self._token, "machine": _machine(), "process": self._owner}
        content = json.dumps({**holder, "time": time.time(), "beat": os.urandom(4).hex()}).encode()
        try:
            self._version = self._folder.swap(self._name, content, expected)
        except Conflict:
            # If the answer to a write was lost, its repetition conflicts with that very write.
            version, found = self._look()
            if self._token.encode() not in found:
                raise
            self._version = version
            if found != content:
                self._write(version)
        self._renewed = began

    def _keep_alive(self) -> None:
        while not self._released.wait(_TERM / 3):
            with suppress(OSError):  # `check` raises it again, where it matters.
                self._renew()

    def _renew(self) -> None:
        with self._writing:
            try:
                if not self._released.is_set():
                    self._write(self._version)
            except Conflict:
                raise ConnectionError(
                    f"{self._folder.join(self._name)}: this writer was out of touch for so long"
                    " that another has taken over. Try again."
                ) from None

    def check(self) -> None:
        """Raise unless the lock is ours, and will be for a while."""
        if time.monotonic() - self._renewed > _TERM / 2 and os.getpid() == self._owner:
            self._renew()

    def release(self) -> None:
        """Give the lock back, if it was taken. Should that fail, it runs out."""
        if os.getpid() != self._owner:
            return  # A forked child must leave it to its parent.
        self._released.set()
        try:
            with self._writing, suppress(OSError, Conflict):
                if self._version is not None:
                    self._folder.swap(self._name, None, self._version)
        finally:
            _held.discard(self._token)
