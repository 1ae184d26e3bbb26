"""Checkpoints that are opened over and over, by a loop over names or by a worker's tasks."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from bundle.reading.location import Location
from bundle.reading.reader import Reader, retrying

_MOST = 4
_readers: dict[Hashable, Reader] = {}
_lock = threading.Lock()


@contextmanager
def recent_reader(location: Location, *, verify: bool = True) -> Iterator[Reader]:
    """The current version at a location, with whatever of its index was decoded before.

    No file stays open afterwards, so deleting the checkpoint still frees its space.
    """
    key = location.folder.identity, location.prefix, verify
    with _lock:
        reader = _readers.pop(key, None)
    if reader is None or not reader.files.is_current():
        reader = retrying(lambda: Reader(location, verify=verify))
    with _lock:
        _readers[key] = reader
        while len(_readers) > _MOST:
            del _readers[next(iter(_readers))]
    try:
        yield reader
    except BaseException:
        # What it remembers, such as a missing shard, may be mended before the next call.
        with _lock:
            _readers.pop(key, None)
        raise
    finally:
        reader.files.release()
