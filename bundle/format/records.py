"""What an index says of a tensor, and the parts of its coding that V1 and V2 share."""

import re
from collections.abc import Iterable
from functools import lru_cache
from math import prod
from typing import NamedTuple

from bundle.dtypes import DataType
from bundle.errors import CorruptError, UnsupportedError
from bundle.format import boxes, wire
from bundle.format.boxes import Box, Shape
from bundle.pb import checkpoint_pb2 as pb

VERSION = 1
MAX_RANK = 254
"""TensorFlow's own limit."""

WHOLE_AXIS = (0, -1)
"""How a slice says "all of this axis". It has another key than an explicit start and length."""

_SLICE_KEY = re.compile(rb"\x00(?:[^\x00\xff]|\x00\xff|\xff\x00)++\x00\x01")


class Piece(NamedTuple):
    """Values that are stored together: a whole tensor, or one slice of the tensor `name`.

    It is one flat tuple because a checkpoint may have millions, and sorts in the order of storage.
    """

    shard_id: int
    offset: int
    size: int
    crc32c: int | None
    name: str
    type: DataType
    shape: Shape
    extent: Box

    @classmethod
    def whole(cls, name: str, type: DataType, shape: Shape, offset: int, size: int) -> "Piece":
        """A tensor in a file of another format, which has no shards and no checksums."""
        return cls(0, offset, size, None, name, type, shape, boxes.whole(shape))

    @property
    def pieces(self) -> "tuple[Piece, ...]":
        """Itself, as the one piece of a tensor."""
        return (self,)

    @property
    def nbytes(self) -> int:
        """The size of the values, or of their stored form where elements vary in size."""
        return prod(self.shape) * self.type.width if self.type.width else self.size


class Sliced(NamedTuple):
    """A tensor that is stored in slices."""

    name: str
    type: DataType
    shape: Shape
    pieces: tuple[Piece, ...]

    @property
    def nbytes(self) -> int:
        """As for a piece."""
        if self.type.width:
            return prod(self.shape) * self.type.width
        return sum(piece.size for piece in self.pieces)


Record = Piece | Sliced
"""One tensor of a checkpoint."""


def encode_name(name: str) -> bytes:
    """A tensor's key. Bytes that are not UTF-8 survive in a name as they do in a file name."""
    return name.encode("utf-8", "surrogateescape")


def decode_name(key: bytes) -> str:
    """The inverse of `encode_name`."""
    return key.decode("utf-8", "surrogateescape")


def decode_names(keys: Iterable[bytes]) -> list[str]:
    """`decode_name` for many keys."""
    return [key.decode("utf-8", "surrogateescape") for key in keys]


@lru_cache(maxsize=4096)
def encode_shape(shape: Shape) -> bytes:
    """A TensorShapeProto."""
    return pb.TensorShapeProto(dim=[{"size": size} for size in shape]).SerializeToString()


def decode_shape(data: bytes) -> Shape:
    """The shape in a TensorShapeProto, which must be one that a tensor can have."""
    message = wire.parse(pb.TensorShapeProto(), data, "a shape")
    if len(message.dim) > MAX_RANK:
        raise CorruptError(f"a shape has {len(message.dim):,} dimensions")
    shape = tuple(dim.size for dim in message.dim)
    if message.unknown_rank or min(shape, default=0) < 0:
        raise CorruptError(f"the shape {list(shape)} has a negative or unknown dimension")
    if prod(shape) >= 1 << 63:
        raise CorruptError(f"the shape {list(shape)} overflows 64 bits")
    return shape


def encode_slice(stored: Box) -> pb.TensorSliceProto:
    """The message for a slice, whose axes may be `WHOLE_AXIS`."""
    return pb.TensorSliceProto(
        extent=[
            {} if axis == WHOLE_AXIS else {"start": axis[0], "length": axis[1]} for axis in stored
        ]
    )


def decode_slices(
    key: bytes, messages: Iterable[pb.TensorSliceProto], shape: Shape
) -> list[tuple[bytes, Box]]:
    """The key and the extent of each slice of a tensor."""
    slices = []
    for message in messages:
        stored = tuple((e.start, e.length if e.HasField("length") else -1) for e in message.extent)
        extent = tuple(
            (0, size) if axis == WHOLE_AXIS else axis
            for axis, size in zip(stored, shape, strict=False)
        )
        if len(stored) != len(shape) or not boxes.fits(extent, shape):
            raise CorruptError(f"the slice {list(stored[:8])} is outside the shape {list(shape)}")
        slices.append((slice_key(key, stored), extent))
    return slices


def slice_key(key: bytes, stored: Box) -> bytes:
    """The table key of a slice: 00, the escaped name, 00 01, the rank, each start and length."""
    escaped = b"\x00\xff".join(part.replace(b"\xff", b"\xff\x00") for part in key.split(b"\x00"))
    rank = bytes([1, len(stored)]) if stored else b"\x00"
    return b"\x00%b\x00\x01%b%b" % (escaped, rank, b"".join(_signed(n) for a in stored for n in a))


def is_slice_key(key: bytes) -> bool:
    """Whether a key has the form that `slice_key` gives."""
    return _SLICE_KEY.match(key) is not None


def _signed(value: int) -> bytes:
    """Big-endian two's complement whose top bits give its size, so that bytes sort as numbers."""
    size = (~value if value < 0 else value).bit_length() // 7 + 1
    size_bits = ((1 << size) - 1) << 7 * size
    return (value % (1 << 8 * size) ^ size_bits).to_bytes(size)


def check_version(version: pb.VersionDef) -> None:
    """Refuse what TensorFlow's current reader would."""
    if version.min_consumer > VERSION or VERSION in version.bad_consumers:
        raise UnsupportedError(
            f"it is in format version {version.producer} and excludes readers of version {VERSION}"
        )
    if version.producer < 0:
        raise UnsupportedError(f"it claims the format version {version.producer}")
