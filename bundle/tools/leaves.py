"""The leaves of a tree: how each is stored, and how stored values become one of its kind again.

No conversion here changes a value. An array may be widened, and a scalar takes any type that
holds it exactly.
"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bundle import dtypes
from bundle.dtypes import DataType
from bundle.tensor import frameworks
from bundle.tensor.records import Record, decode_name
from bundle.writing.values import as_stream

_WIDE_INTEGER = re.compile(rb"-?0x[0-9a-f]+")


def storable(leaf: Any) -> Any:
    """A leaf as a value that `save` takes."""
    # numpy's generators have 128 bits of state in one integer.
    if isinstance(leaf, int) and not -(2**63) <= leaf < 2**64:
        return hex(leaf)
    return frameworks.key_data(leaf) if frameworks.is_jax_key(leaf) else leaf


class Leaf:
    """What a template's leaf asks of a tensor."""

    def __init__(self, name: str, value: Any) -> None:
        self.value = value
        self.type, self.shape = describe(name, value)
        self._is_python = isinstance(value, int | float | complex) and not hasattr(value, "dtype")

    def misfit(self, record: Record) -> str | None:
        """Why a tensor cannot become this leaf, as far as that shows without reading it."""
        if record.shape == self.shape and self._may_take(record.type):
            return None
        stored = f"{record.type.name} {list(record.shape)}"
        return f"is {stored} in the checkpoint, and {self._kind} in the template"

    @property
    def _kind(self) -> str:
        if self._is_python:
            return f"a Python {type(self.value).__name__}"
        return f"{self.type.name} {list(self.shape)}"

    def _may_take(self, stored: DataType) -> bool:
        if self._is_python and isinstance(self.value, int) and stored is dtypes.STRING:
            return True
        if not (stored.width and self.type.width):
            return stored is self.type
        return not self.shape or _widens(stored, self.type)

    def takes_as_it_is(self, record: Record) -> bool:
        """Whether a tensor's values need no conversion, so they can be read to where they stay."""
        return record.type is self.type and bool(self.type.width) and not self._is_python

    def convert(self, array: NDArray[Any]) -> Any:
        """Stored values in this leaf's type. ValueError says that this would change them."""
        if self._is_python:
            return self._exactly(array, type(self.value))
        if not self.type.width:
            return _as_text(array, self.value)
        if array.shape or array.dtype == self.type.dtype:
            return array.astype(self.type.dtype, copy=False)
        return self._exactly(array, lambda number: np.array(number).astype(self.type.dtype))

    def _exactly(self, array: NDArray[Any], make: Any) -> Any:
        stored = array.item()
        if isinstance(stored, bytes) and _WIDE_INTEGER.fullmatch(stored):
            stored = int(stored, 16)
        try:
            with np.errstate(all="ignore"):
                fits = not isinstance(stored, complex) or self.type.kind == "complex"
                result = make(stored) if fits else None
        except (ValueError, OverflowError):
            result = None
        held = result.item() if isinstance(result, np.ndarray) else result
        if held != stored and (held == held or stored == stored):  # NaN stays NaN.
            raise ValueError(
                f"is {stored!r:.60} in the checkpoint, which {self._kind} cannot hold exactly"
            )
        return result

    def wrap(self, name: str, values: Any) -> Any:
        """What `convert` gave, as this leaf's kind of object, and on its device."""
        if frameworks.is_torch(self.value):
            return frameworks.like_torch(name, values, self.value)
        if frameworks.is_jax(self.value) or frameworks.is_jax_shape(self.value):
            return frameworks.like_jax(values, self.value)
        if isinstance(self.value, np.ndarray | np.generic) and self.type.width:
            # The template's type may have the other byte order, or be a quantised record.
            values = values.astype(self.value.dtype, copy=False)
            return values[()] if isinstance(self.value, np.generic) else values
        return values


def describe(name: str, value: Any) -> tuple[DataType, tuple[int, ...]]:
    """The type and the shape of a leaf, without fetching its values from a device."""
    if frameworks.is_jax_key(value):
        value = frameworks.key_data(value)
    if frameworks.is_torch(value):
        return frameworks.torch_type(value), tuple(value.shape)
    if isinstance(value, int) and not isinstance(value, bool):
        return dtypes.BY_NAME["int64"], ()
    dtype = getattr(value, "dtype", None)
    if isinstance(dtype, np.dtype) and (type := dtypes.from_numpy(dtype)):
        return type, tuple(value.shape)
    stream = as_stream(name, value)
    return stream.type, stream.shape


def _widens(stored: DataType, wanted: DataType) -> bool:
    """Whether one type holds every value of another of its kind."""
    if stored.dtype == wanted.dtype:
        return True
    if stored.kind != wanted.kind or wanted.extended:
        return False
    # numpy's idea of a safe cast is not to be trusted with the types of ml_dtypes.
    if stored.extended:
        return stored.kind == "float" and wanted.width >= 4
    return bool(np.can_cast(stored.dtype, wanted.dtype))


def _as_text(array: NDArray[Any], template: Any) -> Any:
    """Strings as `str` or as `bytes`, whichever the template has."""
    is_array = isinstance(template, np.ndarray)
    first = next(iter(template.flat), None) if is_array else template
    if isinstance(first, str) or (is_array and template.dtype.kind in "UT"):
        texts = map(decode_name, array.ravel().tolist())
        array = np.fromiter(texts, object, array.size).reshape(array.shape)
    if isinstance(template, str | bytes):
        return type(template)(array.item())
    if is_array:
        # The template's own width would cut longer strings short.
        return array.astype(template.dtype.kind if template.dtype.kind in "SU" else template.dtype)
    return array if hasattr(template, "shape") else array.item()
