"""Checkpoints that are opened over and over, by a loop over names or by a worker's tasks."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from bundle.formats.location import Location
from bundle.reading.opening import Opener
from bundle.reading.view import View

_MOST = 4
_views: dict[Hashable, View] = {}
_lock = threading.Lock()


@contextmanager
def recent_view(location: Location, *, verify: bool = True) -> Iterator[View]:
    """The current version at a location, with whatever of its index was decoded before.

    No file stays open afterwards, so deleting the checkpoint still frees its space.
    """
    key = location.identity, location.prefix, verify
    with _lock:
        view = _views.pop(key, None)
    if view is None or not view.reader.is_current():
        view = Opener(verify=verify).open(location)
    with _lock:
        _views[key] = view
        while len(_views) > _MOST:
            del _views[next(iter(_views))]
    try:
        yield view
    except BaseException:
        # What it remembers, such as a missing shard, may be mended before the next call.
        with _lock:
            _views.pop(key, None)
        raise
    finally:
        view.reader.release()
