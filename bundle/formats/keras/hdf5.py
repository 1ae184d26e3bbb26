"""HDF5 files. Every dataset is a tensor, whose key is its path in the file.

h5py finds the datasets. Keras stores each in one run of bytes, which our own reader then fetches,
and only the others go through h5py. Links and storage that lead to other files are never followed.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar

from bundle import dtypes
from bundle.codec.span import Bytes, Read, read_ahead
from bundle.errors import DAMAGE, BundleError, CorruptError, UnsupportedError, require, some
from bundle.formats.base import Format
from bundle.formats.damage import Damage
from bundle.formats.keras import layouts
from bundle.graph import architecture
from bundle.storage.zips import FileObject
from bundle.tensor import boxes
from bundle.tensor.records import Entry, Record, decode_name
from bundle.tensor.stream import Stream

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Deflate, shuffle, Fletcher-32, szip, n-bit, scale-offset and LZF. Others would load a plugin.
_BUILT_IN_FILTERS = {1, 2, 3, 4, 5, 6, 32000}
# Deflate shrinks data by a factor of 1032 at best, so a dataset that claims more is not stored.
_MOST_GROWTH = 1100
_H5PY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)


class Hdf5(Format):
    """Keras 2's `.h5`, Keras 3's `.weights.h5`, or any other HDF5 file."""

    name = "h5"
    endings: ClassVar[tuple[str, ...]] = (".h5", ".hdf5")

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        return head.startswith(b"\x89HDF")

    def _hdf5_bytes(self) -> tuple[Read, int, int | None]:
        """How to read the HDF5 file, its size, and its offset if it lies in the shard as it is."""
        shard = self.open_shard(0)
        return shard.read, shard.file.size, 0

    @contextmanager
    def _using_h5py(self) -> Iterator[None]:
        try:
            yield
        except (BundleError, ConnectionError, PermissionError):
            raise  # These come from our own reads, which h5py has called.
        except _H5PY_ERRORS as error:
            if "truncated file" in str(error):
                reason = f"it is truncated: only {self._size:,} bytes are present"
                raise CorruptError(reason, kind="truncated") from None
            reason = f"its HDF5 structure is damaged ({str(error)[:200]})"
            raise CorruptError(
                reason, kind="bad-header", remedy="Download or copy it again."
            ) from None

    def _open(self) -> Any:
        import h5py

        read = read_ahead(self._read, self._size, self.files.folder.gap)
        return h5py.File(FileObject(read, self._size), "r")

    def list_tensors(self) -> Iterator[Record | BundleError]:
        self._read, self._size, self._base = self._hdf5_bytes()
        require("h5", "reading HDF5 and Keras files", "h5py")
        import h5py

        self._paths: dict[str, str | bytes] = {}
        """The datasets that must be read through h5py, by their keys."""
        self._file, self._lock = None, threading.Lock()
        listed: list[Record | BundleError] = []
        with self._using_h5py(), self._open() as file:
            groups = {"": layouts.attributes_of(file)}

            def visit(path: str | bytes, item: Any) -> None:
                # Keras on Windows once joined the parts of a path with backslashes.
                key = (path if isinstance(path, str) else decode_name(path)).replace("\\", "/")
                if isinstance(item, h5py.Group):
                    groups[key] = layouts.attributes_of(item)
                elif isinstance(item, h5py.Dataset):
                    try:
                        listed.append(self._list_dataset(key, path, item))
                    except DAMAGE as error:
                        listed.append(error.at(self.path, key))

            file.visititems(visit)  # It goes by hard links only, and to each object once.
            links: list[bytes] = []
            file.id.links.visit(links.append)
        tensors: dict[str, Record | None] = {
            str(item.tensor): None for item in listed if isinstance(item, BundleError)
        }
        tensors |= {item.name: item for item in listed if not isinstance(item, BundleError)}
        if len(tensors) < len(listed):
            raise UnsupportedError("two datasets have paths that differ only in their slashes")
        paths = (decode_name(link).replace("\\", "/") for link in links)
        self._links = [path for path in paths if path not in tensors and path not in groups]
        if text := groups[""].get("model_config"):
            version = "".join(groups[""].get("keras_version", []))
            self.architecture = {**architecture.parse(text[0]), "keras_version": version}
        self.roles, missing = layouts.interpret(groups, tensors, self.architecture)
        yield from listed
        if missing:
            yield CorruptError(missing, kind="missing-weights")

    def _list_dataset(self, key: str, path: str | bytes, dataset: Any) -> Entry:
        import h5py

        storage = dataset.id.get_create_plist()
        if storage.get_external_count() or dataset.is_virtual:
            raise UnsupportedError(
                "a dataset keeps its values in other files, which are never read"
            )
        if {storage.get_filter(n)[0] for n in range(storage.get_nfilters())} - _BUILT_IN_FILTERS:
            raise UnsupportedError("a dataset is compressed by a plugin, which is never run")
        type = _type_of(dataset)
        shape, stored = (
            dataset.shape or (() if dataset.size else (0,)),
            dataset.id.get_storage_size(),
        )
        size = prod(shape) * dataset.dtype.itemsize
        if stored > self._size or size > _MOST_GROWTH * stored:
            reason = f"a dataset claims {size:,} bytes, and {stored:,} are stored for it"
            raise CorruptError(reason, kind="missing-weights")
        offset = dataset.id.get_offset() if stored == size else None
        is_plain = dataset.dtype.kind == "V" or dataset.id.get_type() == h5py.h5t.py_create(
            type.dtype
        )
        if type.width and is_plain and offset is not None and self._base is not None:
            if offset + size > self._size:
                raise CorruptError("a dataset reaches past the end of the file", kind="truncated")
            return Entry.whole(key, type, shape, self._base + offset, size)
        self._paths[key] = path
        return Entry.whole(key, type, shape, 0, stored)

    def admit(self, entries: list[Entry], damage: Damage) -> list[Entry]:
        return entries  # Their sizes were checked when they were listed.

    def is_raw(self, entry: Entry) -> bool:
        return entry.name not in self._paths

    def decode(
        self, entry: Entry, stored: Bytes, step: int, verify: bool
    ) -> Iterator[NDArray[Any]]:
        import numpy as np

        if self.is_raw(entry):
            yield from super().decode(entry, stored, step, verify)
            return
        if 0 in entry.shape:
            return
        for box in boxes.cut(boxes.whole(entry.shape), step):
            with self._lock, self._using_h5py():
                self._file = self._file or self._open()
                values = np.asarray(self._file[self._paths[entry.name]][boxes.as_index(box)])
            if values.dtype.kind == "V":
                values = values.view(entry.type.dtype)
            yield from Stream.of_array(entry.type, values).chunks()

    def left_out(self) -> Iterator[BundleError]:
        if self._links:
            reason = f"{some(self._links)} are links to other places, and are not followed"
            yield BundleError(reason, kind="unfollowed-link", file=self.path)
        # Keras 3 numbers the files of weights that it shards, and lists them in a JSON file.
        if re.search(r"_[0-9]{5}\.weights\.h5$", self.location.stem):
            reason = "this is one file of sharded weights: the other layers are in the other files"
            yield BundleError(reason, kind="one-shard", file=self.path)

    def close(self) -> None:
        with self._lock:
            if self._file:
                self._file.close()
        super().close()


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
