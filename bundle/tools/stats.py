"""Summaries of each tensor's values, to spot a layer that has diverged."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import frexp, ldexp, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bundle.format.stream import Stream
from bundle.globs import Globs, Matcher
from bundle.storage.paths import PathLike, StorageOptions
from bundle.tools.sources import open_source
from bundle.work import Meter, Progress

_BINS = 16
_STEP = 1 << 17


@dataclass
class Stats:
    """One numeric tensor. Complex values count by their magnitude.

    `min`, `max`, `mean`, `std` and `histogram` are of the finite values, and None or empty if
    there are none. The histogram's bins divide the range from `min` to `max` evenly.
    """

    dtype_name: str
    shape: tuple[int, ...]
    nan: int = 0
    inf: int = 0
    zero: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    histogram: tuple[int, ...] = ()


def stats(
    path: PathLike,
    *,
    include: Globs = (),
    threads: int | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
) -> dict[str, Stats]:
    """Summarise each numeric tensor, or those whose names match the globs in `include`."""
    matcher = Matcher(include)
    with open_source(path, storage_options, threads) as source:
        records = [r for r in source.records() if r.type.width and matcher.admits(r.name)]
        meter = Meter(progress, lambda: 2 * sum(record.nbytes for record in records))
        pairs = zip(records, source.streams(records), strict=True)
        result = {record.name: _summarise(stream, meter) for record, stream in pairs}
        meter.finish()
    return result


def _parts(stream: Stream, meter: Meter) -> Iterator[NDArray[Any]]:
    """The values in a real type that numpy computes with; integers stay exact."""
    for chunk in stream.chunks():
        for start in range(0, len(chunk), _STEP):
            part = chunk[start : start + _STEP]
            meter.advance(part.nbytes)
            if stream.type.kind == "complex":
                yield np.abs(part.astype(np.complex128))
            elif stream.type.kind == "float":
                yield part.astype(np.float64)
            else:
                yield part if part.itemsize == 8 else part.astype(np.int64)


def _finite(part: NDArray[Any]) -> NDArray[Any]:
    good = np.isfinite(part)
    return part if good.all() else part[good]


@np.errstate(all="ignore")
def _summarise(stream: Stream, meter: Meter) -> Stats:
    """Two passes, because the bins depend on the range."""
    result = Stats(stream.type.name, stream.shape)
    extremes = []
    for part in _parts(stream, meter):
        finite = _finite(part)
        nan = int(np.count_nonzero(np.isnan(part))) if finite is not part else 0
        result.nan += nan
        result.inf += len(part) - len(finite) - nan
        result.zero += len(part) - int(np.count_nonzero(part))
        extremes += [finite.min().item(), finite.max().item()] if len(finite) else []
    if not extremes:
        return result
    result.min, result.max = min(extremes), max(extremes)
    # Scaling by a power of two is exact, and keeps the squares of huge values finite.
    exponent = frexp(max(abs(result.min), abs(result.max)))[1]
    low, high = ldexp(result.min, -exponent), ldexp(result.max, -exponent)
    histogram = np.zeros(_BINS, np.int64)
    count, mean, squares = 0, 0.0, 0.0
    for part in _parts(stream, meter):
        if len(values := np.ldexp(_finite(part).astype(np.float64, copy=False), -exponent)):
            bins = ((values - low) * (_BINS / (high - low or 1))).astype(np.intp)
            histogram += np.bincount(bins.clip(0, _BINS - 1), minlength=_BINS)
            shift = float(values.mean()) - mean
            before, count = count, count + len(values)
            mean += shift * len(values) / count
            squares += len(values) * (float(values.var()) + shift**2 * before / count)
    result.mean, result.std = ldexp(mean, exponent), ldexp(sqrt(squares / count), exponent)
    result.histogram = tuple(histogram.tolist())
    return result
