"""Random access to bytes that arrive only from start to end."""

import tempfile
import threading
import weakref
from collections.abc import Iterator

_IN_MEMORY = 16 << 20


class Spool:
    """Keeps what has arrived so far, in a nameless temporary file once that is a lot."""

    def __init__(self, parts: Iterator[bytes]) -> None:
        self._parts = parts
        self._kept = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._kept.close)
        self._size = 0
        self._failure: BaseException | None = None
        self._lock = threading.RLock()

    def extend(self, end: float) -> int:
        """Take in bytes up to `end`, or all that there are. Returns how many have arrived."""
        with self._lock:
            self._kept.seek(self._size)
            while self._size < end:
                # A generator that has raised would seem to have ended.
                if self._failure:
                    raise self._failure
                try:
                    self._size += self._kept.write(next(self._parts))
                except StopIteration:
                    break
                except BaseException as error:
                    self._failure = error
                    raise
            return self._size

    def read(self, offset: int, size: int) -> bytes:
        """These bytes, or fewer at the end."""
        with self._lock:
            self.extend(offset + size)
            self._kept.seek(offset)
            return self._kept.read(size)
