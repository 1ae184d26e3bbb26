"""The public way to read: `open` and `load`, `Checkpoint` and `Tensor`."""

from __future__ import annotations

from collections.abc import ItemsView, Iterable, Iterator, Mapping, ValuesView
from math import prod
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from bundle.format.records import Record
from bundle.format.stream import StoredTensor, StoredTensors, Stream, chunk_length
from bundle.reading.location import checkpoints_in
from bundle.reading.reader import Reader, open_reader, with_one_version
from bundle.storage.paths import PathLike, StorageOptions
from bundle.work import Meter, Progress

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import DTypeLike, NDArray

    from bundle.graph.objects import ObjectGraph
    from bundle.graph.saved_model import SavedModel


class Piece(NamedTuple):
    """One stored part of a tensor: all of it, or a slice.

    `extent` is a start and a length for each axis. `crc32c` is masked, as stored. In a V1
    checkpoint `offset` and `size` are those of the table block, and `crc32c` is None.
    """

    extent: tuple[tuple[int, int], ...]
    shard_id: int
    offset: int
    size: int
    crc32c: int | None

    @property
    def start(self) -> tuple[int, ...]:
        """The index of its first element in the tensor."""
        return tuple(start for start, _ in self.extent)

    @property
    def shape(self) -> tuple[int, ...]:
        """Its own shape."""
        return tuple(length for _, length in self.extent)


class Tensor(StoredTensor):
    """A stored tensor. Its attributes are free; indexing, `read` and `np.asarray` read values."""

    __slots__ = ("_reader", "_record")

    def __init__(self, reader: Reader, record: Record) -> None:
        self._reader, self._record = reader, record

    @property
    def name(self) -> str:
        """Its key in the checkpoint."""
        return self._record.name

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole tensor, however it is sliced."""
        return self._record.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The numpy type of its values: `object` for strings and variants."""
        return self._record.type.dtype

    @property
    def dtype_name(self) -> str:
        """TensorFlow's name for its type, such as `"float32"`, `"qint8"` or `"string"`."""
        return self._record.type.name

    @property
    def nbytes(self) -> int:
        """The size of its values; for strings and variants, of their stored form."""
        return self._record.nbytes

    @property
    def pieces(self) -> tuple[Piece, ...]:
        """Its stored parts: one, or one for each slice."""
        return tuple(Piece(piece.extent, *piece[:4]) for piece in self._record.pieces)

    @property
    def object_path(self) -> str | None:
        """The unescaped path of its object, such as `model/dense/kernel`, if a graph has it."""
        role = self._reader.roles.get(self.name)
        return "/".join(role.path) if role else None

    @property
    def variable_name(self) -> str | None:
        """The name that its variable had, such as `dense_1/kernel`, if a graph has it."""
        role = self._reader.roles.get(self.name)
        return role.variable_name if role else None

    @property
    def is_optimizer_state(self) -> bool:
        """Whether only training needs it: by the object graph, or else by TF1's naming."""
        return self._reader.is_optimizer_state(self.name)

    def read(self) -> NDArray[Any]:
        """All of its values."""
        array: NDArray[Any] = self[...]
        return array

    def __getitem__(self, index: Any) -> Any:
        return self._reader.arrays.index(self._record, index)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.read()
        # Only a mapped view is not a copy already.
        return array.astype(dtype or array.dtype, copy=bool(copy) and not array.flags.writeable)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a scalar tensor")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        rows = max(chunk_length(self._record.type) // max(prod(self.shape[1:]), 1), 1)
        return (row for start in range(0, len(self), rows) for row in self[start : start + rows])

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r} {self.dtype_name} {list(self.shape)}>"

    def _stream(self) -> Stream:
        return self._reader.arrays.stream(self._record)


class Checkpoint(Mapping[str, Tensor], StoredTensors):
    """An open checkpoint: a read-only mapping from names to tensors, which threads may share."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    @property
    def prefix(self) -> str:
        """The path that TensorFlow would restore from."""
        return self._reader.location.prefix

    @property
    def format(self) -> Literal["v1", "v2"]:
        """`"v2"` for an index with data files, and `"v1"` for the format before it."""
        return self._reader.location.format

    @property
    def num_shards(self) -> int:
        """The number of files with values."""
        return self._reader.catalog.num_shards

    @property
    def object_graph(self) -> ObjectGraph | None:
        """The objects of a TF2 checkpoint."""
        return self._reader.object_graph

    @property
    def saved_model(self) -> SavedModel | None:
        """The SavedModel whose variables these are."""
        return self._reader.saved_model

    def __getitem__(self, name: str) -> Tensor:
        return Tensor(self._reader, self._reader.record(name))

    def get(self, name: str, default: Any = None) -> Any:
        """The tensor of a name, or `default`."""
        record = self._reader.find(name)
        return Tensor(self._reader, record) if record else default

    def __contains__(self, name: object) -> bool:
        return self._reader.find(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._reader.names)

    def __len__(self) -> int:
        return len(self._reader.names)

    def values(self) -> ValuesView[Tensor]:
        """The tensors, in the order of their names."""
        return _Values(self)

    def items(self) -> ItemsView[str, Tensor]:
        """The names and their tensors."""
        return _Items(self)

    def close(self) -> None:
        """Let go of the files. Arrays that were read stay valid, mapped ones too."""
        self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # A mapping would compare its tensors. Values are compared by `diff`.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __repr__(self) -> str:
        return f"<Checkpoint {self.prefix!r} ({self.format})>"

    def _tensors(self) -> Iterator[Tensor]:
        return (Tensor(self._reader, record) for record in self._reader.catalog.scan())

    def _streams(self) -> Iterator[tuple[str, Stream]]:
        streams = self._reader.arrays.streams(self._reader.catalog.scan())
        return ((record.name, stream) for record, stream in streams)


# One pass over the index is faster, and takes less memory, than looking each name up.
class _Values(ValuesView[Tensor]):
    _mapping: Checkpoint

    def __iter__(self) -> Iterator[Tensor]:
        return self._mapping._tensors()


class _Items(ItemsView[str, Tensor]):
    _mapping: Checkpoint

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return ((tensor.name, tensor) for tensor in self._mapping._tensors())


def open(
    path: PathLike,
    *,
    verify: bool = True,
    mmap: bool = False,
    threads: int | None = None,
    storage_options: StorageOptions = None,
) -> Checkpoint:
    """Open a checkpoint, without reading any values.

    `path` is a prefix, any file of a checkpoint, a training folder, a SavedModel, an archive or
    a URL. `verify=False` skips the tensors' checksums. `mmap=True` makes reads give read-only
    views of the files.
    """
    return Checkpoint(open_reader(path, storage_options, verify=verify, mmap=mmap, threads=threads))


def load(
    path: PathLike,
    names: Iterable[str] | None = None,
    *,
    verify: bool = True,
    threads: int | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
) -> dict[str, NDArray[Any]]:
    """Read every tensor of a checkpoint, or those named, into writable arrays.

    Scalars are 0-d arrays. Strings are object arrays of `bytes`, and variants of `Variant`.
    """
    wanted = None if names is None else [names] if isinstance(names, str | bytes) else list(names)

    def job(reader: Reader) -> dict[str, NDArray[Any]]:
        return load_from(reader, wanted, progress)

    return with_one_version(path, storage_options, job, verify=verify, threads=threads)


def load_from(
    reader: Reader, names: Iterable[str] | None, progress: Progress | None
) -> dict[str, NDArray[Any]]:
    """What `load` does, once the checkpoint is open."""
    records = None if names is None else [reader.record(name) for name in dict.fromkeys(names)]
    reader.hold(records)

    def chosen() -> Iterable[Record]:
        return reader.catalog.scan() if records is None else records

    meter = Meter(progress, lambda: sum(record.nbytes for record in chosen()))
    arrays = reader.arrays.load(chosen(), meter)
    meter.finish()
    return arrays


def others_beside(checkpoint: Checkpoint) -> list[str]:
    """The names of the other checkpoints in the same folder, as far as it can be listed."""
    location = checkpoint._reader.location
    try:
        return [
            found.stem for found in checkpoints_in(location.folder) if found.stem != location.stem
        ]
    except PermissionError:
        return []
