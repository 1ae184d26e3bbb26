"""Changing a stream's floating-point type, and counting the values that do not survive."""

from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from bundle import dtypes
from bundle.dtypes import DataType
from bundle.tensor.stream import Computed, Fetch, Scratch, Stream


def float_type(cast: DTypeLike | None) -> DataType | None:
    """The type that a caller's `cast` option means."""
    if cast is None:
        return None
    type = dtypes.BY_NAME.get(cast) if isinstance(cast, str) else dtypes.from_numpy(np.dtype(cast))
    if type is None or type.kind != "float":
        floats = ", ".join(type.name for type in dtypes.TYPES if type.kind == "float")
        raise ValueError(f"cannot cast to {cast!r}; the floating-point types are {floats}")
    return type


@cache
def _limits(type: DataType) -> tuple[float, float, bool]:
    """The least and the greatest size of a number, and whether the type stops at the greatest."""
    import ml_dtypes

    info = ml_dtypes.finfo(type.dtype)
    with np.errstate(all="ignore"):
        saturates = bool(np.isfinite(np.array(np.inf).astype(type.dtype)))
    return float(info.smallest_subnormal), float(info.max), saturates


class Cast:
    """Casts the streams of one tensor, if they are floating-point and a type is given."""

    def __init__(self, type: DataType | None) -> None:
        self._type = type
        # Threads append to these, which needs no lock.
        self.overflows: list[int] = []
        self.underflows: list[int] = []

    def stream(self, source: Stream) -> Stream:
        """The source's values in the new type."""
        if self._type in (None, source.type) or source.type.kind != "float":
            return source
        assert self._type
        start = partial(Computed, [source], partial(self._step, self._type))
        return Stream.of_cursor(self._type, source.shape, start)

    def _step(self, type: DataType, scratch: Scratch, fetches: list[Fetch]) -> NDArray[Any]:
        values = fetches[0](scratch)
        least, greatest, saturates = _limits(type)
        with np.errstate(all="ignore"):
            # ml_dtypes cannot cast between all of its own types, and numpy is slow in float16.
            if values.itemsize < 4:
                values = scratch.cast(values, np.float32)
            cast = scratch.cast(values, type.dtype)
            sizes = np.abs(values, out=scratch.array(values.dtype, len(values)))
            # Most steps have no value outside the range, and need no closer look.
            if not sizes.min() >= least:
                small = (sizes < least) & (sizes > 0)
                self.underflows.append(int(np.count_nonzero(cast[small].astype(np.float64) == 0)))
            if not sizes.max() <= greatest:
                large = ~(sizes <= greatest)
                before, after = values[large], cast[large].astype(np.float64)
                kept = (before == after) | (np.isnan(before) & np.isnan(after))
                # A value just past the greatest is rounded to it, like any other to its neighbour.
                is_rounded = np.isfinite(after) & (not saturates)
                self.overflows.append(int(np.count_nonzero(~kept & ~is_rounded)))
        return cast
