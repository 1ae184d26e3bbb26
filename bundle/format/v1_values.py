"""The values in a V1 record: floats as their bytes, integers as varints, strings as fields."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bundle.dtypes import STRING, DataType
from bundle.errors import CorruptError
from bundle.format import v1, varints, wire
from bundle.format.span import WINDOW, Bytes, fetch, windows

_ENCODE_STEP = 256 << 10


def is_raw(type: DataType) -> bool:
    """Whether packed values of a type are the bytes of its array."""
    return type.kind in ("float", "complex") and type.name != "float16"


def encode(type: DataType, values: NDArray[Any]) -> Iterator[bytes | memoryview]:
    """The stored form of a flat array."""
    if type is STRING:
        field = v1.VALUE_FIELDS[type.name]
        for item in values.tolist():
            yield wire.field_head(field, len(item))
            yield item
    elif is_raw(type):
        yield values.view(np.uint8).data
    else:
        # Half floats go as their bits. Negative numbers extend to 64 bits, as the cast does.
        integers = values.view(np.uint16) if type.kind == "float" else values
        for start in range(0, len(values), _ENCODE_STEP):
            yield varints.encode(integers[start : start + _ENCODE_STEP].astype(np.uint64))


def decode(record: Bytes, type: DataType, count: int, step: int) -> Iterator[NDArray[Any]]:
    """Exactly `count` values of a slice's record, in flat arrays of about `step` or fewer."""
    found = 0
    for values in _arrays(v1.value_fields(record, type), type, step):
        found += len(values)
        if found > count:
            break
        yield values
    if found != count:
        amount = "more" if found > count else f"{found:,}"
        raise CorruptError(f"a slice of {count:,} values holds {amount}")


def _arrays(fields: Iterable[Bytes], type: DataType, step: int) -> Iterator[NDArray[Any]]:
    if type is STRING:
        for group in _groups(fields, step):
            yield np.fromiter(map(bytes, group), object, len(group))
        return
    # Values that were written unpacked are, end to end, a packed run.
    for group in _groups(fields, 1 << 16):
        run = group[0] if len(group) == 1 else b"".join(map(fetch, group))
        if not is_raw(type):
            yield from (_from_integers(v, type) for v, _ in varints.decode(run, step=step))
        elif len(run) % type.width:
            raise CorruptError(f"{len(run):,} bytes are no whole number of {type.name} values")
        else:
            yield from (np.frombuffer(w, type.dtype) for w in windows(run, step * type.width))


def _groups(fields: Iterable[Bytes], most: int) -> Iterator[list[Bytes]]:
    """Lists of at most `most` fields, each list of bounded size unless it is one field."""
    group: list[Bytes] = []
    size = 0
    for field in fields:
        if group and (len(group) >= most or size + len(field) > WINDOW):
            yield group
            group, size = [], 0
        group.append(field)
        size += len(field)
    if group:
        yield group


def _from_integers(integers: NDArray[np.uint64], type: DataType) -> NDArray[Any]:
    if type.kind == "float":
        return integers.astype(np.uint16).view(type.dtype)
    return integers.astype(type.dtype)
