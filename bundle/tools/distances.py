"""How far apart two arrays of numbers are. The results are those of arithmetic in float64."""

from math import isfinite
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bundle.dtypes import DataType
from bundle.tensor.stream import Scratch

# A subtraction and a division in float32 are together off by less than this share.
_FLOAT32_ERROR = 1e-6
_FLOAT32_MAX = float(np.finfo(np.float32).max)
# A difference below half of one of its two numbers is never rounded (Sterbenz's lemma). Sorting
# those out pays when many values have moved equally far, as after an optimizer's first step.
_EXACT_SHARE, _FEW_TIES = 0.49, 256
# Values that have changed nearly always differ within this many, so looking there first saves
# comparing all their bytes.
_GLANCE = 64


class Distance(NamedTuple):
    """How many values are further apart than the tolerance, and the largest differences."""

    differing: int
    max_abs: float
    max_rel: float


NONE = Distance(0, 0.0, 0.0)


def between(
    a: DataType,
    b: DataType,
    rtol: float,
    atol: float,
    scratch: Scratch,
    x: NDArray[Any],
    y: NDArray[Any],
) -> Distance:
    """The distance between flat values of the types `a` and `b`. It is relative to `y`."""
    may_be_same = a is b and x[:_GLANCE].tobytes() == y[:_GLANCE].tobytes()
    if may_be_same and np.array_equal(x.view(np.uint8), y.view(np.uint8)):
        return NONE
    kinds = {a.kind, b.kind}
    with np.errstate(all="ignore"):
        if "complex" in kinds:
            return _careful(x.astype(np.complex128), y.astype(np.complex128), rtol, atol)
        if "float" not in kinds:
            return _measure(scratch, *_integer_gaps(scratch, x, y), rtol, atol)
        is_narrow = kinds == {"float"} and max(a.width, b.width) <= 4
        if is_narrow and not rtol and not atol and (found := _in_float32(scratch, x, y)):
            return found
        x, y = scratch.cast(x, np.float64), scratch.cast(y, np.float64)
        gaps = np.subtract(x, y, out=scratch.array(np.float64, len(x)))
        found = _measure(scratch, np.abs(gaps, out=gaps), y, rtol, atol)
        return found if np.isfinite(found.max_abs) else _careful(x, y, rtol, atol)


def _in_float32(scratch: Scratch, x: NDArray[Any], y: NDArray[Any]) -> Distance | None:
    """Find the largest differences in float32, and compute only those again in float64.

    Gives None if any difference is not finite.
    """
    x, y = scratch.cast(x, np.float32), scratch.cast(y, np.float32)
    gaps = scratch.array(np.float32, len(x))
    is_widest, flags = scratch.array(bool, len(x)), scratch.array(bool, len(x))

    def exactly(chosen: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        at = chosen.nonzero()
        theirs = y[at].astype(np.float64)
        return np.abs(x[at] - theirs), np.abs(theirs)

    largest = float(np.abs(np.subtract(x, y, out=gaps), out=gaps).max())
    if not isfinite(largest):
        return None
    if not largest:
        return NONE
    # Rounding keeps the order, so the largest difference is among those that round to the largest.
    ties = np.count_nonzero(np.equal(gaps, largest, out=is_widest))
    differing = len(x) if gaps.min() else int(np.count_nonzero(np.not_equal(gaps, 0, out=flags)))
    shares = np.abs(np.divide(gaps, y, out=gaps), out=gaps)
    if ties > _FEW_TIES:
        is_widest &= np.greater_equal(shares, _EXACT_SHARE, out=flags)
    rounded = exactly(is_widest)[0]
    max_abs = float(rounded.max(initial=largest if len(rounded) < ties else 0))
    # Two equal zeros give NaN here, which `fmax` passes over.
    share = min(float(np.fmax.reduce(shares)), _FLOAT32_MAX)
    gap, scale = exactly(np.greater_equal(shares, share * (1 - _FLOAT32_ERROR), out=flags))
    return Distance(differing, max_abs, float((gap / scale).max()))


def _integer_gaps(
    scratch: Scratch, x: NDArray[Any], y: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """`|x - y|` and `y` as floats. Floats cannot tell large integers apart, so they come last."""
    scale = scratch.cast(y, np.float64)
    if x.dtype != y.dtype and np.uint64 in (x.dtype, y.dtype):
        return np.abs(x.astype(object) - y.astype(object)).astype(np.float64), scale
    common = np.uint64 if x.dtype == np.uint64 else np.int64
    x, y = scratch.cast(x, common), scratch.cast(y, common)
    # The larger minus the smaller always fits into 64 bits without a sign.
    gaps = np.maximum(x, y, out=scratch.array(common, len(x))).view(np.uint64)
    gaps -= np.minimum(x, y, out=scratch.array(common, len(x))).view(np.uint64)
    return scratch.cast(gaps, np.float64), scale


def _measure(
    scratch: Scratch, gaps: NDArray[Any], y: NDArray[Any], rtol: float, atol: float
) -> Distance:
    """The distance from finite `|x - y|`."""
    scale = np.abs(y, out=scratch.array(np.float64, len(y)))
    differing = int(np.count_nonzero(gaps > (atol + rtol * scale if rtol else atol)))
    relative = np.divide(gaps, scale, out=scale)
    return Distance(differing, float(gaps.max()), float(np.fmax.reduce(relative, initial=0)))


def _careful(x: NDArray[Any], y: NDArray[Any], rtol: float, atol: float) -> Distance:
    """For any values. NaN equals NaN, and is infinitely far from everything else."""

    def gap(p: NDArray[Any], q: NDArray[Any]) -> NDArray[Any]:
        is_same = (p == q) | (np.isnan(p) & np.isnan(q))
        return np.where(is_same, 0, np.nan_to_num(np.abs(p - q), nan=np.inf, posinf=np.inf))

    gaps = np.hypot(gap(x.real, y.real), gap(x.imag, y.imag))
    scale = np.nan_to_num(np.abs(y), nan=0, posinf=np.inf)[gaps > 0]
    gaps = gaps[gaps > 0]
    is_close = np.isfinite(gaps) & (gaps <= atol + rtol * scale)
    relative = np.where(np.isfinite(gaps), gaps / scale, gaps)
    differing = int(np.count_nonzero(~is_close))
    return Distance(differing, float(gaps.max(initial=0)), float(relative.max(initial=0)))
