"""The two formats as a writer sees them: something to put pieces into, and then to commit."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from bundle.dtypes import DataType
from bundle.format import records, v1, v1_values
from bundle.format.boxes import Box, Shape
from bundle.format.span import Span
from bundle.format.stream import Stream
from bundle.format.table import LongValue, TableWriter
from bundle.work import Meter
from bundle.writing.commit import commit_v1, commit_v2
from bundle.writing.contents import Contents
from bundle.writing.shards import Index, Shards
from bundle.writing.staging import Staging

# A V1 record is one protobuf message, which must stay below 2 GiB. A varint takes up to 10 bytes.
_V1_RECORD_LIMIT = 2**31 - 2**20


class Output(ABC):
    """A checkpoint under construction."""

    contents: Contents[Any]

    @abstractmethod
    def longest(self, name: str, type: DataType) -> int | None:
        """The most elements that one piece should have, if pieces of this type are to be cut."""

    @abstractmethod
    def put(
        self, key: bytes, shape: Shape, extent: Box | None, piece: Stream, meter: Meter
    ) -> None:
        """Write a whole tensor, or the slice at `extent` of a tensor of this shape."""

    @abstractmethod
    def commit(self) -> None:
        """Replace what is at the prefix."""

    @abstractmethod
    def close(self) -> None:
        """Let go of unfinished files."""


class V2Output(Output):
    """Values go straight to their shards."""

    contents: Index

    def __init__(
        self, staging: Staging, max_size: int | None, alignment: int, threads: int
    ) -> None:
        self._staging, self._max_size = staging, max_size
        self.contents = Index()
        self._shards = Shards(
            staging.folder,
            "data",
            durable=staging.durable,
            max_size=max_size,
            alignment=alignment,
            threads=threads,
        )

    def longest(self, name: str, type: DataType) -> int | None:
        return max(self._max_size // type.width, 1) if self._max_size and type.joinable else None

    def put(
        self, key: bytes, shape: Shape, extent: Box | None, piece: Stream, meter: Meter
    ) -> None:
        self.contents.put(key, piece.type, shape, extent, self._shards.add(piece, meter))

    def commit(self) -> None:
        commit_v2(self._staging, self._shards.finish(), self.contents.write)

    def close(self) -> None:
        self._shards.close()


class _Spooled(NamedTuple):
    type: DataType
    shape: Shape
    offset: int
    size: int


class V1Output(Output):
    """The table needs its list first and its records sorted, so values wait in a staged file."""

    contents: Contents[_Spooled]

    def __init__(self, staging: Staging) -> None:
        self._staging = staging
        self.contents = Contents()
        self._spool = staging.folder.create("values")
        self._position = 0

    def longest(self, name: str, type: DataType) -> int | None:
        if type.name not in v1.VALUE_FIELDS:
            raise TypeError(f"tensor {name!r} is {type.name}, which V1 checkpoints cannot hold")
        return _V1_RECORD_LIMIT // (type.width if v1_values.is_raw(type) else 10)

    def put(
        self, key: bytes, shape: Shape, extent: Box | None, piece: Stream, meter: Meter
    ) -> None:
        offset = self._position
        for chunk in piece.chunks():
            for data in v1_values.encode(piece.type, chunk):
                self._spool.write(data)
                self._position += len(data)
            meter.advance(chunk.nbytes)
        if self._position - offset > _V1_RECORD_LIMIT:
            raise ValueError(f"tensor {records.decode_name(key)!r} is over V1's limit of 2 GiB")
        spooled = _Spooled(piece.type, shape, offset, self._position - offset)
        self.contents.add(key, piece.type, shape, extent, spooled)

    def commit(self) -> None:
        self._spool.finish(durable=False)
        tensors = {key: tensor.slices for key, tensor in self.contents.sliced.items()}
        for key, whole in self.contents.whole.items():
            tensors[key] = {(records.WHOLE_AXIS,) * len(whole.shape): whole}
        listed = []
        pieces: dict[bytes, tuple[bytes, Box, _Spooled]] = {}
        for key, slices in sorted(tensors.items()):
            first = next(iter(slices.values()))
            listed.append((key, first.type, first.shape, list(slices)))
            pieces |= {records.slice_key(key, box): (key, box, at) for box, at in slices.items()}
        work = self._staging.folder
        with work.writing("table", self._staging.durable) as sink:
            read, table = work.open("values").read, TableWriter(sink.write)
            table.add([(b"", v1.encode_meta(listed))])
            for slice_key, (key, box, at) in sorted(pieces.items()):
                head = v1.encode_head(key, box, at.type, at.size)
                table.add([(slice_key, LongValue(head, Span(read, at.offset, at.size)))])
            table.finish()
        del read  # Windows cannot remove a file that is open.
        commit_v1(self._staging, "table")

    def close(self) -> None:
        self._spool.abandon()
