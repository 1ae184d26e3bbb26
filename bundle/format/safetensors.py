"""The header of a safetensors file.

u64 size of the header, the header as JSON, the tensors' bytes end to end
"""

import json
from collections.abc import Iterable
from math import prod
from typing import Any

from bundle import dtypes
from bundle.errors import CorruptError, UnsupportedError
from bundle.format.records import Piece, Record
from bundle.format.span import Read

METADATA = "__metadata__"
CODES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "uint16": "U16",
    "int16": "I16",
    "uint32": "U32",
    "int32": "I32",
    "uint64": "U64",
    "int64": "I64",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
}
_TYPES = {code: dtypes.BY_NAME[name] for name, code in CODES.items()}
_LARGEST_HEADER = 100_000_000  # The limit of the safetensors library.


def encode_header(tensors: Iterable[Record]) -> bytes:
    """All that comes before the bytes of these tensors, in this order."""
    entries, end = {}, 0
    for tensor in tensors:
        offsets = [end, end := end + tensor.nbytes]
        code = CODES[tensor.type.name]
        entries[tensor.name] = {"dtype": code, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LARGEST_HEADER:
        raise ValueError("these are too many tensors for one safetensors file; use --include")
    return len(text).to_bytes(8, "little") + text


def decode_header(read: Read, size: int) -> list[Record]:
    """The tensors in a file of this size. Their bytes may be cut off."""
    length = int.from_bytes(read(0, min(size, 8)), "little")
    if length > min(size - 8, _LARGEST_HEADER):
        raise CorruptError("it is truncated, or not a safetensors file", kind="truncated")
    try:
        entries = json.loads(read(8, length), object_pairs_hook=_unique)
        return [_record(n, entry, 8 + length) for n, entry in entries.items() if n != METADATA]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CorruptError(f"its header is damaged ({error})", kind="bad-header") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("a name is repeated")
    return found


def _record(name: str, entry: Any, base: int) -> Record:
    shape, (start, end) = tuple(entry["shape"]), entry["data_offsets"]
    if entry["dtype"] not in _TYPES:
        raise UnsupportedError(f"TensorFlow has no type {entry['dtype']!r}", tensors=[name])
    stored = _TYPES[entry["dtype"]]
    sound = all(type(n) is int and 0 <= n < 1 << 63 for n in (*shape, start, end))
    if not sound or end - start != prod(shape) * stored.width:
        raise ValueError(f"the size of {name!r} does not fit its shape")
    return Piece.whole(name, stored, shape, base + start, end - start)
