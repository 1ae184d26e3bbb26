"""What the whole-checkpoint jobs read: a checkpoint, a safetensors file or a numpy archive."""

import io
import os
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from math import prod
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from bundle import dtypes
from bundle.errors import DAMAGE, BundleError, CorruptError, UnsupportedError, blame
from bundle.format import safetensors, signatures
from bundle.format.records import Piece, Record
from bundle.format.span import WINDOW, read_ahead
from bundle.format.stream import Cursor, Stream
from bundle.reading.arrays import READ_AHEAD
from bundle.reading.catalog import OnDamage, fail
from bundle.reading.damage import Damage
from bundle.reading.files import Files
from bundle.reading.locate import locate_in
from bundle.reading.location import Location, head_of
from bundle.reading.reader import Reader, retrying
from bundle.storage.archive import FileObject, unpacking
from bundle.storage.base import Folder
from bundle.storage.paths import PathLike, StorageOptions, resolve
from bundle.tools.destinations import suffix_format
from bundle.work import Meter
from bundle.writing.values import as_stream


class Source(ABC):
    """Tensors to stream."""

    path: str
    reader: Reader | None = None

    @abstractmethod
    def records(self, on_damage: OnDamage = fail) -> Iterable[Record]:
        """Its tensors."""

    @abstractmethod
    def streams(self, records: Iterable[Record], budget: int = READ_AHEAD) -> Iterator[Stream]:
        """A stream for each of some of its records, reading about `budget` bytes ahead."""

    @abstractmethod
    def close(self) -> None:
        """Let go of the files."""

    def findings(self, records: Sequence[Record], meter: Meter) -> list[BundleError]:
        """Read some tensors, and say what is wrong with them."""
        damage = Damage()
        for record, stream in zip(records, self.streams(records), strict=True):
            with damage.catching(record.name, self.path):
                Cursor(stream.chunks()).finish()
            meter.advance(record.nbytes)
        return damage.errors


class _CheckpointSource(Source):
    reader: Reader

    def __init__(self, folder: Folder, name: str, threads: int | None) -> None:
        self.reader = Reader(locate_in(folder, name), threads=threads)
        self.reader.hold()
        self.path = self.reader.location.prefix

    def records(self, on_damage: OnDamage = fail) -> Iterable[Record]:
        return self.reader.catalog.scan(on_damage)

    def streams(self, records: Iterable[Record], budget: int = READ_AHEAD) -> Iterator[Stream]:
        return (stream for _, stream in self.reader.arrays.streams(records, budget))

    def findings(self, records: Sequence[Record], meter: Meter) -> list[BundleError]:
        damage = Damage()
        self.reader.arrays.check(records, damage, meter)
        return self.reader.arrays.pieces.explain(damage)

    def close(self) -> None:
        self.reader.close()


class _OneFile(Source):
    def __init__(self, folder: Folder, name: str) -> None:
        self.path, self._name = folder.join(name), name
        self._files = Files(Location(folder, name, "v2", (name,)))
        self._size = self._files.get(name).size
        # Neighbouring small tensors share a request.
        self._buffer_size = folder.gap if folder.local else folder.request_size // 4
        self._read = read_ahead(self._files.reader(name), self._size, self._buffer_size)
        if error := signatures.stand_in(self._read(0, min(self._size, signatures.HEAD_SIZE))):
            raise error.at(self.path)

    @abstractmethod
    def _chunks(self, record: Record) -> Iterator[NDArray[Any]]: ...

    def streams(self, records: Iterable[Record], budget: int = READ_AHEAD) -> Iterator[Stream]:
        return (Stream(r.type, r.shape, r.nbytes, partial(self._chunks, r)) for r in records)

    def close(self) -> None:
        self._files.close()


class _SafetensorsSource(_OneFile):
    def records(self, on_damage: OnDamage = fail) -> Iterable[Record]:
        with blame(self.path):
            return sorted(safetensors.decode_header(self._read, self._size), key=lambda r: r.name)

    def _chunks(self, record: Record) -> Iterator[NDArray[Any]]:
        (piece,) = record.pieces
        end = piece.offset + piece.size
        if end > self._size:
            reason = f"it is truncated: only {self._size:,} bytes are present"
            raise CorruptError(reason, kind="truncated", file=self.path, tensors=[record.name])
        for start in range(piece.offset, end, WINDOW):
            yield np.frombuffer(self._read(start, min(WINDOW, end - start)), record.type.dtype)
        # The format has no checksums that would tell.
        if self._files.folder.local or piece.size > WINDOW:
            self._files.check_unchanged(self._name)


class _NpzSource(_OneFile):
    def __init__(self, folder: Folder, name: str) -> None:
        super().__init__(folder, name)
        with unpacking(self.path):
            self._archive = zipfile.ZipFile(
                io.BufferedReader(FileObject(self._files.get(name)), self._buffer_size)
            )
        self._members = {i.filename.removesuffix(".npy"): i for i in self._archive.infolist()}

    @contextmanager
    def _open(self, name: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype[Any]]]:
        """A member at the start of its values, its shape, whether it is transposed, its type."""
        info, npy = self._members[name], np.lib.format
        with blame(self.path, name), unpacking(self.path), self._archive.open(info) as member:
            try:
                old = npy.read_magic(member) == (1, 0)
                header = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(member)
            except (ValueError, SyntaxError, TokenError):
                raise CorruptError("a member is not a numpy array", kind="bad-archive") from None
            shape, _, dtype = header
            if dtype.hasobject:
                raise UnsupportedError("an array of objects needs pickle, which is never run")
            size = prod(shape) * dtype.itemsize
            if min(shape, default=0) < 0 or size != info.file_size - member.tell():
                raise CorruptError("a member's size does not fit its shape", kind="bad-archive")
            yield member, *header

    def records(self, on_damage: OnDamage = fail) -> Iterable[Record]:
        for name in sorted(self._members):
            try:
                with self._open(name) as (_, shape, _, dtype):
                    is_text = dtype.kind in "SU" and dtype.itemsize
                    type = dtypes.STRING if is_text else dtypes.from_numpy(dtype)
                    if type is None:
                        raise UnsupportedError(f"TensorFlow has no type {dtype}")
            except DAMAGE as error:
                on_damage(error)
            else:
                yield Piece.whole(name, type, shape, 0, prod(shape) * dtype.itemsize)

    def _chunks(self, record: Record) -> Iterator[NDArray[Any]]:
        with self._open(record.name) as (member, shape, transposed, dtype):
            # Column-major values cannot be turned a part at a time.
            step = -1 if transposed else max(WINDOW // dtype.itemsize, 1) * dtype.itemsize
            size = 0
            while data := member.read(step):
                size += len(data)
                values = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
                if transposed and values.size == prod(shape):
                    values = values.reshape(shape, order="F")
                yield from as_stream(record.name, values).chunks()
            if size != record.pieces[0].size:
                raise CorruptError("a member is cut short", kind="bad-archive")


def open_source(path: PathLike, options: StorageOptions, threads: int | None) -> closing[Source]:
    """Open whatever a path holds, for a `with` block."""
    folder, name = resolve(path, options)
    if name and folder.kind(name) == "file":
        format = signatures.array_format(head_of(folder, name)) or suffix_format(name)
        if format:
            return closing((_NpzSource if format == "npz" else _SafetensorsSource)(folder, name))
    return closing(retrying(lambda: _CheckpointSource(folder, name, threads)))


def several(sources: Iterable[PathLike]) -> list[PathLike]:
    """A list of at least one path."""
    if isinstance(sources, str | bytes | os.PathLike):
        raise TypeError(f"sources must be a list of paths, not the one path {sources!r}")
    if not (paths := list(sources)):
        raise ValueError("at least one source is needed")
    return paths
