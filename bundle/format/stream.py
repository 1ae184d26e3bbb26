"""A tensor in motion: what every reader offers and every writer takes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from bundle.dtypes import DataType
from bundle.format import boxes
from bundle.format.boxes import Shape
from bundle.format.span import WINDOW

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Stream(NamedTuple):
    """A tensor whose values come in row-major order, in flat contiguous arrays of `type.dtype`.

    `chunks` may be called again to start over. Checksums are compared as the values go by, so
    what was made of them can be trusted only once the iteration has ended without an error.
    """

    type: DataType
    shape: Shape
    nbytes: int
    chunks: Callable[[], Iterable[NDArray[Any]]]

    @classmethod
    def of_array(cls, type: DataType, array: NDArray[Any]) -> Stream:
        """Stream an array from where it is. Only odd layouts are copied, a chunk at a time."""
        if type.width and array.dtype is type.dtype and array.flags.c_contiguous:
            return cls(type, array.shape, array.nbytes, [array.ravel()].copy)
        return cls(type, array.shape, array.nbytes, partial(_converted, type, array))


def _converted(type: DataType, array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    for box in boxes.cut(boxes.whole(array.shape), chunk_length(type)):
        yield array[boxes.as_index(box)].astype(type.dtype, "C", copy=False).ravel()


class StoredTensor(ABC):
    """A tensor of an open checkpoint, as a writer sees it."""

    __slots__ = ()

    @abstractmethod
    def _stream(self) -> Stream: ...


class StoredTensors(ABC):
    """An open checkpoint, as a writer sees it: faster to go through than its tensors singly."""

    @abstractmethod
    def _streams(self) -> Iterator[tuple[str, Stream]]: ...


def chunk_length(type: DataType) -> int:
    """The number of elements to move at a time."""
    return WINDOW // type.footprint


class Cursor:
    """Takes values from chunks in amounts of the consumer's choosing."""

    def __init__(self, chunks: Iterable[NDArray[Any]]) -> None:
        self._chunks = iter(chunks)
        self._rest: NDArray[Any] | None = None

    def parts(self, count: int) -> Iterator[NDArray[Any]]:
        """The next `count` values, without copying them."""
        while count:
            chunk = next(self._chunks) if self._rest is None else self._rest
            self._rest = chunk[count:] if len(chunk) > count else None
            part = chunk[:count]
            count -= len(part)
            yield part

    def take(self, count: int) -> NDArray[Any]:
        """The next `count` values, which must be at least one, as one array."""
        import numpy as np

        parts = list(self.parts(count))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def finish(self) -> None:
        """Let the source run to its end, where it compares checksums."""
        for _ in self._chunks:
            pass
