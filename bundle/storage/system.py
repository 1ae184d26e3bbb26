"""The system calls that differ between Linux, macOS and Windows."""

import errno
import os
import sys
import time
from contextlib import suppress

_NOT_OFFERED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK}
_MOST_OPEN_FILES = 4096

if sys.platform == "win32":
    import msvcrt

    def files_to_keep_open() -> int:
        """No files, since Windows cannot replace a file that is open."""
        return 0

    def _try_lock(descriptor: int, wait: bool) -> bool:
        while True:
            try:
                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            except PermissionError:
                if not wait:
                    return False
                time.sleep(0.01)
            else:
                return True

    def unlock(descriptor: int, path: str) -> None:
        """Release a lock, close its file and remove it unless another process has it open."""
        os.close(descriptor)
        with suppress(OSError):
            os.unlink(path)

    def sync_existing(path: str) -> None:
        """Make a file durable. Folders cannot be opened, but NTFS journals names in order."""
        with suppress(PermissionError), open(path, "r+b") as file:
            sync(file.fileno())

else:
    import fcntl

    def files_to_keep_open() -> int:
        """A share of the process's limit, for all open checkpoints together."""
        limit = os.sysconf("SC_OPEN_MAX")
        return min(limit // 4, _MOST_OPEN_FILES) if limit > 0 else _MOST_OPEN_FILES

    def _try_lock(descriptor: int, wait: bool) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return False
        return True

    def unlock(descriptor: int, path: str) -> None:
        """Remove a lock's file, release the lock and close it."""
        with suppress(OSError):
            os.unlink(path)
        # Closing is not enough if a forked child shares the descriptor.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)

    def sync_existing(path: str) -> None:
        """Make a file or a folder's names durable, where the file system can."""
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync(descriptor)
        except OSError as error:
            if error.errno not in _NOT_OFFERED:
                raise
        finally:
            os.close(descriptor)


def lock(descriptor: int, wait: bool) -> bool:
    """Lock an open file for as long as it is open. A file system without locks grants it."""
    try:
        return _try_lock(descriptor, wait)
    except OSError as error:
        if error.errno not in _NOT_OFFERED:
            raise
        return True


def is_locked(descriptor: int) -> bool | None:
    """Whether another holds the lock of an open file, which is to be closed right after."""
    try:
        return not _try_lock(descriptor, wait=False)
    except OSError as error:
        if error.errno not in _NOT_OFFERED:
            raise
        return None


def sync(descriptor: int) -> None:
    """Make a file durable."""
    if sys.platform == "darwin":
        # There, fsync stops at the drive's cache.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def preallocate(descriptor: int, offset: int, size: int) -> None:
    """Claim disk space in one go, which makes filling it faster. Writing reports any failure."""
    if hasattr(os, "posix_fallocate"):
        with suppress(OSError):
            os.posix_fallocate(descriptor, offset, size)


def replace(source: str, destination: str) -> None:
    """Rename over an existing file. On Windows that must wait for its readers."""
    for _ in range(500 if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            return os.replace(source, destination)
        time.sleep(0.02)
    return os.replace(source, destination)
