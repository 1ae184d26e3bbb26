"""The datasets of one HDF5 file, which h5py finds.

Keras stores each in one run of bytes, which our own reader then fetches, and only the others go
through h5py. Links and storage that lead to other files are never followed.

HDF5 crashes the process if it still holds one of our file objects after Python has shut down.
"""

from __future__ import annotations

import threading
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import TYPE_CHECKING, Any

from bundle import dtypes
from bundle.codec.span import Read, read_ahead
from bundle.errors import DAMAGE, BundleError, CorruptError, UnsupportedError, require
from bundle.formats.files import Shard
from bundle.formats.keras import layouts
from bundle.storage.zips import MOST_GROWTH, FileObject
from bundle.tensor import boxes
from bundle.tensor.records import Entry, decode_name
from bundle.tensor.stream import Stream

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Deflate, shuffle, Fletcher-32, szip, n-bit, scale-offset and LZF. Others would load a plugin.
_BUILT_IN_FILTERS = {1, 2, 3, 4, 5, 6, 32000}
_H5PY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)
# HDF5 goes through groups by recursion in C, where running out of stack ends the process.
_DEEPEST, _LONGEST_PATH = 100, 4096


class Datasets:
    """An HDF5 file of `size` bytes. `base` is its offset, if it lies in its shard as it is."""

    def __init__(
        self, shard: Shard, shard_id: int, read: Read, size: int, base: int | None
    ) -> None:
        require("h5", "reading HDF5 and Keras files", "h5py")
        self._shard, self._shard_id, self._size, self._base = shard, shard_id, size, base
        self._source = FileObject(read_ahead(read, size, shard.files.folder.gap), size)
        self._file, self._lock = None, threading.Lock()
        self._paths: dict[str, str | bytes] = {}
        """The datasets that must be read through h5py, by their keys."""
        self.listed: dict[str, Entry | BundleError] = {}
        with self._using_h5py(), self._open() as file:
            self.groups = {"": layouts.attributes_of(file)}
            file.visititems(self._visit)  # It goes by hard links only, and to each object once.
            links: list[bytes] = []
            file.id.links.visit(links.append)
        keys = map(_key_of, links)
        self.links = [key for key in keys if key not in self.listed and key not in self.groups]

    @contextmanager
    def _using_h5py(self) -> Iterator[None]:
        with self._lock, self._source.keeping_failures():
            try:
                yield
            except _H5PY_ERRORS as error:
                if "truncated file" in str(error):
                    reason = f"it is truncated: only {self._size:,} bytes are present"
                    raise CorruptError(reason, kind="truncated") from None
                reason = f"its HDF5 structure is damaged ({str(error)[:200]})"
                remedy = "Download or copy it again."
                raise CorruptError(reason, kind="bad-header", remedy=remedy) from None

    def _open(self) -> Any:
        import h5py

        try:
            return h5py.File(self._source, "r")
        except BaseException as error:
            # h5py's frames hold our file object inside HDF5, for as long as the error lives.
            traceback.clear_frames(error.__traceback__)
            raise

    def _kept_open(self) -> Any:
        if not self._file:
            self._file = file = self._open()
            weakref.finalize(self, file.close)  # This runs at exit too.
        return self._file

    def _visit(self, path: str | bytes, item: Any) -> None:
        import h5py

        key = _key_of(path)
        if key.count("/") >= _DEEPEST or len(key) > _LONGEST_PATH:
            raise UnsupportedError(
                f"a path in it has over {_DEEPEST} parts or {_LONGEST_PATH:,} characters"
            )
        if isinstance(item, h5py.Group):
            self.groups[key] = layouts.attributes_of(item)
        elif key in self.listed:
            raise UnsupportedError("two datasets have paths that differ only in their slashes")
        elif isinstance(item, h5py.Dataset):
            try:
                self.listed[key] = self._entry(key, path, item)
            except DAMAGE as error:
                self.listed[key] = error.at(self._shard.path, key)

    def _entry(self, key: str, path: str | bytes, dataset: Any) -> Entry:
        import h5py

        storage = dataset.id.get_create_plist()
        if storage.get_external_count() or dataset.is_virtual:
            raise UnsupportedError(
                "a dataset keeps its values in other files, which are never read"
            )
        if {storage.get_filter(n)[0] for n in range(storage.get_nfilters())} - _BUILT_IN_FILTERS:
            raise UnsupportedError("a dataset is compressed by a plugin, which is never run")
        type = _type_of(dataset)
        shape = dataset.shape or (() if dataset.size else (0,))
        size, stored = prod(shape) * dataset.dtype.itemsize, dataset.id.get_storage_size()
        if stored > self._size or size > MOST_GROWTH * stored:
            reason = f"a dataset claims {size:,} bytes, and {stored:,} are stored for it"
            raise CorruptError(reason, kind="missing-weights")
        offset = dataset.id.get_offset() if stored == size else None
        is_plain = dataset.dtype.kind == "V" or dataset.id.get_type() == h5py.h5t.py_create(
            type.dtype
        )
        if type.width and is_plain and offset is not None and self._base is not None:
            if offset + size > self._size:
                raise CorruptError("a dataset reaches past the end of the file", kind="truncated")
            return Entry.whole(key, type, shape, self._base + offset, size, self._shard_id)
        self._paths[key] = path
        return Entry.whole(key, type, shape, 0, stored, self._shard_id)

    def is_raw(self, entry: Entry) -> bool:
        """Whether a dataset lies in the shard as its array does in memory."""
        return entry.name not in self._paths

    def decode(self, entry: Entry, step: int) -> Iterator[NDArray[Any]]:
        """The values of a dataset that does not, in flat arrays of about `step` elements."""
        import numpy as np

        if 0 in entry.shape:
            return
        for box in boxes.cut(boxes.whole(entry.shape), step):
            with self._using_h5py():
                values = np.asarray(self._kept_open()[self._paths[entry.name]][boxes.as_index(box)])
            if values.dtype.kind == "V":
                values = values.view(entry.type.dtype)
            yield from Stream.of_array(entry.type, values).chunks()

    def close(self) -> None:
        """Let go of what h5py holds."""
        with self._lock:
            if self._file:
                self._file.close()


def _key_of(path: str | bytes) -> str:
    # Keras on Windows once joined the parts of a path with backslashes.
    return (path if isinstance(path, str) else decode_name(path)).replace("\\", "/")


def _type_of(dataset: Any) -> dtypes.DataType:
    import h5py

    dtype = dataset.dtype
    if h5py.check_string_dtype(dtype):
        return dtypes.STRING
    # HDF5 lacks bfloat16 and float8, so Keras 3 stores them as bytes and names the type.
    named = dtypes.BY_NAME.get(str(dataset.attrs.get("dtype"))) if dtype.kind == "V" else None
    if named and named.width == dtype.itemsize:
        return named
    if dtype.kind not in "biufc" or not (type := dtypes.from_numpy(dtype)):
        raise UnsupportedError(f"TensorFlow has no type {dtype}")
    return type
