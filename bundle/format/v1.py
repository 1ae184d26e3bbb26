"""The records of a V1 checkpoint, which keeps its values in the table itself.

    key ""     SavedTensorSlices {1: meta, which lists every tensor and slice in this file}
    slice key  SavedTensorSlices {2: SavedSlice {1: name, 2: slice, 3: TensorProto {n: values}}}

The TensorProto has no type or shape: only the repeated field that goes with the type.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bundle import dtypes
from bundle.dtypes import DataType
from bundle.errors import CorruptError, UnsupportedError
from bundle.format import records, wire
from bundle.format.boxes import Box, Shape
from bundle.format.span import Bytes
from bundle.pb import checkpoint_pb2 as pb

VALUE_FIELDS = {
    "float32": 5,
    "float64": 6,
    **dict.fromkeys(["int32", "uint8", "int16", "int8", "uint16", "qint8", "quint8", "qint32"], 7),
    "string": 8,
    "complex64": 9,
    "int64": 10,
    "bool": 11,
    "complex128": 12,
    "float16": 13,
    "uint32": 16,
    "uint64": 17,
}
"""The TensorProto field of each type that V1 can hold."""

_DATA, _NAME, _SLICE, _TENSOR = 2, 1, 2, 3


class Listed(NamedTuple):
    """A tensor as one file's first record lists it, with the key and the extent of each slice."""

    name: str
    type: DataType
    shape: Shape
    slices: list[tuple[bytes, Box]]


def encode_meta(tensors: Iterable[tuple[bytes, DataType, Shape, list[Box]]]) -> bytes:
    """The first record, from each tensor's key, type, shape and slices as stored."""
    message = pb.SavedTensorSlices()
    for key, type, shape, slices in tensors:
        message.meta.tensor.add(
            name=key,
            shape=records.encode_shape(shape),
            type=type.number,
            slice=map(records.encode_slice, slices),
        )
    message.meta.versions.producer = records.VERSION
    return message.SerializeToString()


def decode_meta(data: Bytes | None) -> Iterable[pb.SavedTensorSlices.SavedSliceMeta]:
    """The tensors in the first record, still to be checked by `decode_listed`."""
    message = wire.parse(pb.SavedTensorSlices(), data or b"", "the list of tensors")
    if not message.HasField("meta"):
        raise CorruptError(
            "it has no list of tensors, so it is not a V1 checkpoint; if it is a V2 index,"
            " its name must end in .index",
            kind="bad-index",
        )
    records.check_version(message.meta.versions)
    return message.meta.tensor


def decode_listed(message: pb.SavedTensorSlices.SavedSliceMeta) -> Listed:
    """Check one tensor of the first record."""
    type, shape = dtypes.by_number(message.type), records.decode_shape(message.shape)
    if type.name not in VALUE_FIELDS:
        raise UnsupportedError(f"V1 checkpoints have no known way to hold {type.name}")
    slices = records.decode_slices(message.name, message.slice, shape)
    return Listed(records.decode_name(message.name), type, shape, slices)


def encode_head(key: bytes, stored: Box, type: DataType, size: int) -> bytes:
    """What comes before `size` bytes of values in a slice's record."""
    # Strings carry a field head each; numbers are packed under one.
    packing = wire.field_head(VALUE_FIELDS[type.name], size) if type.width and size else b""
    extent = records.encode_slice(stored).SerializeToString()
    head = wire.field_head(_NAME, len(key)) + key + wire.field_head(_SLICE, len(extent)) + extent
    head += wire.field_head(_TENSOR, len(packing) + size) + packing
    return wire.field_head(_DATA, len(head) + size) + head


def value_fields(record: Bytes, type: DataType) -> Iterator[Bytes]:
    """Each occurrence of the value field in a slice's record: a packed run, or one value."""
    for data in _field(record, _DATA):
        for tensor in _field(data, _TENSOR):
            yield from _field(tensor, VALUE_FIELDS[type.name])


def _field(message: Bytes, wanted: int) -> Iterator[Bytes]:
    return (value for number, value in wire.fields(message) if number == wanted)
