"""numpy's basic indexing, turned into the elements to read."""

import operator
from typing import Any, NamedTuple

from bundle.tensor.boxes import Box, Shape

Ranges = tuple[range, ...]
"""The wanted indices along each axis, ascending."""


class Selection(NamedTuple):
    """The elements that an index picks, and the index that arranges them as numpy would."""

    ranges: Ranges
    arrange: tuple[Any, ...]

    @property
    def shape(self) -> Shape:
        """How many elements are picked along each axis."""
        return tuple(map(len, self.ranges))

    @property
    def bounds(self) -> Box:
        """The smallest box around the elements, if there are any."""
        return tuple((r.start, r[-1] + 1 - r.start) for r in self.ranges)


def select(index: Any, shape: Shape) -> Selection:
    """Interpret integers, slices, `...` and None."""
    items = index if isinstance(index, tuple) else (index,)
    given = sum(item is not None and item is not ... for item in items)
    if sum(item is ... for item in items) > 1:
        raise IndexError("an index can have only one ellipsis ('...')")
    if given > len(shape):
        raise IndexError(f"too many indices: {given} for a tensor of shape {shape}")
    ranges: list[range] = []
    arrange: list[Any] = []
    for item in items:
        if item is None or item is ...:
            arrange.append(item)
            if item is ...:
                skipped = shape[len(ranges) :][: len(shape) - given]
                ranges += map(range, skipped)
            continue
        everything = range(shape[len(ranges)])
        if isinstance(item, slice):
            wanted = everything[item]
            arrange.append(slice(None, None, -1 if wanted.step < 0 else 1))
        else:
            position = _position(item, len(everything), len(ranges))
            wanted = range(position, position + 1)
            arrange.append(0)
        # A lone index gets a step of 1: a huge one would overflow numpy's strides.
        if len(wanted) == 1:
            wanted = range(wanted.start, wanted.start + 1)
        ranges.append(wanted[::-1] if wanted.step < 0 else wanted)
    ranges += map(range, shape[len(ranges) :])
    return Selection(tuple(ranges), tuple(arrange))


def _position(item: Any, size: int, axis: int) -> int:
    try:
        if isinstance(item, bool):
            raise TypeError
        position = operator.index(item)
    except TypeError:
        raise TypeError(
            f"a tensor takes integers, slices, ... and None as indices, not {type(item).__name__};"
            " use read() first for others"
        ) from None
    if not -size <= position < size:
        raise IndexError(f"index {position} is out of bounds for axis {axis} with size {size}")
    return position % size


def clip(ranges: Ranges, box: Box) -> tuple[Ranges, tuple[Any, ...]] | None:
    """The wanted elements in a box: counted from its corner, and as an index into the result."""
    local, place = [], []
    for wanted, (start, length) in zip(ranges, box, strict=True):
        first, last = (
            len(range(wanted.start, end, wanted.step)) for end in (start, start + length)
        )
        if not (part := wanted[first:last]):
            return None
        local.append(range(part.start - start, part.stop - start, part.step))
        place.append(slice(first, first + len(part)))
    return tuple(local), (*place, ...)


def as_index(ranges: Ranges) -> tuple[Any, ...]:
    """The numpy index that gives a view of these elements."""
    return (*(slice(r.start, r.stop, r.step) for r in ranges), ...)
