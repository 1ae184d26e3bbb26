"""Reading some elements of a row-major array in a file, and few bytes besides."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bundle.codec.span import WINDOW
from bundle.storage.base import File
from bundle.tensor.records import Entry
from bundle.tensor.selection import Ranges
from bundle.work import Task


def reads(file: File, gap: int, entry: Entry, ranges: Ranges, out: NDArray[Any]) -> Iterator[Task]:
    """The reads that fill `out`. Unwanted bytes are read only in stretches of `gap` or fewer."""
    width = out.itemsize
    pitches = [prod(entry.shape[axis + 1 :]) * width for axis in range(out.ndim)]
    strides = [r.step * pitch for r, pitch in zip(ranges, pitches, strict=True)]

    def read(offset: int, size: int, part: NDArray[Any]) -> None:
        if size == part.nbytes and part.flags.c_contiguous:
            file.read_into(offset, part.reshape(-1).view(np.uint8).data)
        else:
            part[...] = np.ndarray(part.shape, part.dtype, file.read(offset, size), 0, strides)

    first = entry.offset + sum(r.start * pitch for r, pitch in zip(ranges, pitches, strict=True))
    # A part that spans too many bytes, or too wide a gap, is halved until it does not.
    pending = [(first, out)]
    while pending:
        offset, part = pending.pop()
        size, widest_gap, outermost = width, 0, 0
        for axis in reversed(range(part.ndim)):
            if part.shape[axis] > 1:
                widest_gap = max(widest_gap, strides[axis] - size)
                size += (part.shape[axis] - 1) * strides[axis]
                outermost = axis
        if size <= WINDOW and widest_gap <= gap:
            yield partial(read, offset, size, part)
        else:
            half, before = part.shape[outermost] // 2, (slice(None),) * outermost
            pending.append((offset + half * strides[outermost], part[(*before, slice(half, None))]))
            pending.append((offset, part[(*before, slice(half))]))
