"""Comparing two checkpoints by their values, however each is stored."""

from dataclasses import dataclass, field
from itertools import chain
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bundle.format.stream import Cursor, Stream
from bundle.graph.paths import GRAPH_KEY
from bundle.storage.paths import PathLike, StorageOptions
from bundle.tools.sources import open_source
from bundle.work import Meter, Progress

_STEP = 1 << 18


class Change(NamedTuple):
    """How the values of one tensor differ. Strings and variants have no size of difference."""

    differing: int
    size: int
    max_abs: float | None
    max_rel: float | None


@dataclass
class Diff:
    """What differs from `a` to `b`. Like a list of differences, it is true if there are any."""

    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    reshaped: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = field(default_factory=dict)
    retyped: dict[str, tuple[str, str]] = field(default_factory=dict)
    changed: dict[str, Change] = field(default_factory=dict)
    """A retyped tensor is here too, if its values differ."""
    num_compared: int = 0

    @property
    def equal(self) -> bool:
        """Whether nothing differs."""
        return not (self.added or self.removed or self.reshaped or self.retyped or self.changed)

    def __bool__(self) -> bool:
        return not self.equal


def diff(
    a: PathLike,
    b: PathLike,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    threads: int | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
) -> Diff:
    """Compare two checkpoints. Numbers count as equal if `|a - b| <= atol + rtol * |b|`.

    NaN equals NaN. Sharding, slicing and the file format make no difference.
    """
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"tolerances cannot be negative: rtol is {rtol} and atol is {atol}")
    with (
        open_source(a, storage_options, threads) as first,
        open_source(b, storage_options, threads) as second,
    ):
        old, new = ({r.name: r for r in source.records()} for source in (first, second))
        if not (first.reader and second.reader):  # Only TensorFlow's formats have a use for it.
            old.pop(GRAPH_KEY, None)
            new.pop(GRAPH_KEY, None)
        result = Diff(added=sorted(new.keys() - old), removed=sorted(old.keys() - new))
        names = []
        for name in filter(new.__contains__, old):
            x, y = old[name], new[name]
            if x.type is not y.type:
                result.retyped[name] = x.type.name, y.type.name
            if x.shape != y.shape:
                result.reshaped[name] = x.shape, y.shape
            elif x.type is y.type or (x.type.width and y.type.width):
                names.append(name)
        result.num_compared = len(names)
        meter = Meter(progress, lambda: sum(old[name].nbytes for name in names))
        pairs = first.streams(old[n] for n in names), second.streams(new[n] for n in names)
        for name, before, after in zip(names, *pairs, strict=True):
            if (change := _compare(before, after, rtol, atol, meter)).differing:
                result.changed[name] = change
        meter.finish()
    return result


def _compare_objects(a: Stream, b: Stream, meter: Meter) -> Change:
    """One by one, since any number of strings may be any number of bytes."""
    pairs = zip(*(chain.from_iterable(stream.chunks()) for stream in (a, b)), strict=True)
    differing = sum(x != y for x, y in pairs)
    meter.advance(a.nbytes)
    return Change(differing, prod(a.shape), None, None)


def _compare(a: Stream, b: Stream, rtol: float, atol: float, meter: Meter) -> Change:
    if not a.type.width:
        return _compare_objects(a, b, meter)
    size, cursors = prod(a.shape), (Cursor(a.chunks()), Cursor(b.chunks()))
    differing, largest = 0, np.zeros(2)
    for start in range(0, size, _STEP):
        x, y = (cursor.take(min(_STEP, size - start)) for cursor in cursors)
        meter.advance(x.nbytes)
        if a.type is not b.type or not np.array_equal(x.view(np.uint8), y.view(np.uint8)):
            with np.errstate(all="ignore"):
                distance, scale = _distances(x, y, a, b)
                close = np.isfinite(distance) & (distance <= atol + rtol * scale)
                relative = np.where(np.isfinite(distance), distance / scale, distance)
            differing += int(np.count_nonzero(~close))
            largest = np.maximum(largest, [distance.max(initial=0), relative.max(initial=0)])
    for cursor in cursors:
        cursor.finish()
    return Change(differing, size, float(largest[0]), float(largest[1]))


def _distances(x: NDArray[Any], y: NDArray[Any], a: Stream, b: Stream) -> tuple[Any, Any]:
    """`|x - y|` and `|y|` where the two differ. A NaN is infinitely far from any number."""
    kinds = {a.type.kind, b.type.kind}
    if not kinds & {"float", "complex"}:
        # Floats cannot tell large integers apart; Python's own integers always can.
        exact = object if max(x.itemsize, y.itemsize) == 8 else np.int64
        x, y = x.astype(exact), y.astype(exact)
        differ = x != y
        return np.abs(x[differ] - y[differ]).astype(float), np.abs(y[differ]).astype(float)
    wide = np.complex128 if "complex" in kinds else np.float64
    x, y = x.astype(wide), y.astype(wide)
    differ = (x != y) & ~(np.isnan(x) & np.isnan(y))
    distance = np.abs(x[differ] - y[differ])
    return np.where(np.isnan(distance), np.inf, distance), np.abs(y[differ])
