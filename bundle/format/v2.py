"""The values in a V2 index: a header under the empty key, and an entry for each tensor and slice.

A sliced tensor's own entry has its full shape and lists its slices, but has no bytes. Each slice
is an ordinary entry under a key that is made of the name and the extent.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from google.protobuf.message import DecodeError

from bundle import dtypes
from bundle.dtypes import DataType
from bundle.errors import CorruptError, UnsupportedError
from bundle.format import boxes, records, wire
from bundle.format.boxes import Box, Shape
from bundle.format.records import Piece, Record
from bundle.format.span import Bytes
from bundle.pb import checkpoint_pb2 as pb

_LITTLE_ENDIAN, _BIG_ENDIAN = 0, 1


class Header(NamedTuple):
    """What applies to a whole bundle."""

    num_shards: int
    big_endian: bool = False

    def encode(self) -> bytes:
        """A BundleHeaderProto."""
        return pb.BundleHeaderProto(
            num_shards=self.num_shards,
            endianness=int(self.big_endian),
            version=pb.VersionDef(producer=records.VERSION),
        ).SerializeToString()

    @classmethod
    def decode(cls, data: Bytes | None) -> "Header":
        """The header of a bundle that we can read."""
        if data is None:
            raise CorruptError("the index has no header", kind="bad-index")
        message = wire.parse(pb.BundleHeaderProto(), data, "the header")
        records.check_version(message.version)
        if message.endianness not in (_LITTLE_ENDIAN, _BIG_ENDIAN):
            raise UnsupportedError(f"the header has the unknown byte order {message.endianness}")
        if message.num_shards < 0:
            raise CorruptError(f"the header claims {message.num_shards} shards", kind="bad-index")
        return cls(message.num_shards, message.endianness == _BIG_ENDIAN)


def encode_entry(
    type: DataType, shape: Shape, shard_id: int, offset: int, size: int, crc32c: int | None
) -> bytes:
    """The entry of a whole tensor or of one slice."""
    return pb.BundleEntryProto(
        dtype=type.number,
        shape=records.encode_shape(shape),
        shard_id=shard_id,
        offset=offset,
        size=size,
        crc32c=crc32c,
    ).SerializeToString()


def encode_sliced_entry(type: DataType, shape: Shape, extents: Sequence[Box]) -> bytes:
    """The entry that lists a tensor's slices."""
    return pb.BundleEntryProto(
        dtype=type.number,
        shape=records.encode_shape(shape),
        slices=map(records.encode_slice, extents),
    ).SerializeToString()


@lru_cache(maxsize=4096)
def _layout(dtype: int, encoded_shape: bytes) -> tuple[DataType, Shape, Box, int]:
    shape = records.decode_shape(encoded_shape)
    return dtypes.by_number(dtype), shape, boxes.whole(shape), prod(shape)


class EntryDecoder:
    """Turns entries into checked records. It reuses one message, so threads must not share it."""

    def __init__(self, header: Header, lookup: Callable[[bytes], Bytes | None]) -> None:
        self._num_shards = header.num_shards
        self._lookup = lookup
        self._entry = pb.BundleEntryProto()
        self.slices_seen = 0

    def decode(self, key: bytes, value: Bytes, *, is_slice: bool = False) -> Record:
        """The record of the tensor under a key, with its slices looked up."""
        entry = self._entry
        try:
            entry.ParseFromString(value)  # type: ignore[arg-type]
        except DecodeError:
            raise CorruptError("an entry does not parse") from None
        type, shape, extent, count = _layout(entry.dtype, entry.shape)
        name = records.decode_name(key)
        if entry.slices and not is_slice:
            return Record(name, type, shape, self._slices(key, entry.slices, type, shape), True)
        shard_id, offset, size = entry.shard_id, entry.offset, entry.size
        # A string or a variant takes at least a byte.
        if size != count * type.width if type.width else size < count:
            raise CorruptError(f"{size:,} bytes are no size for {type.name} of shape {list(shape)}")
        if offset < 0:
            raise CorruptError(f"an entry has the negative offset {offset:,}")
        if not 0 <= shard_id < self._num_shards:
            raise CorruptError(f"an entry is in shard {shard_id} of {self._num_shards}")
        return Record(name, type, shape, (Piece(extent, shard_id, offset, size, entry.crc32c),))

    def _slices(
        self, key: bytes, listed: Iterable[pb.TensorSliceProto], type: DataType, shape: Shape
    ) -> tuple[Piece, ...]:
        pieces = []
        for slice_key, extent in records.decode_slices(key, listed, shape):
            self.slices_seen += 1
            value = self._lookup(slice_key)
            if value is None:
                raise CorruptError(f"the slice {list(extent)} is listed but has no entry")
            part = self.decode(slice_key, value, is_slice=True)
            if part.type is not type or part.shape != boxes.shape_of(extent):
                raise CorruptError(f"the slice {list(extent)} has another type or shape")
            pieces.append(Piece(extent, *part.pieces[0][1:]))
        return tuple(pieces)
