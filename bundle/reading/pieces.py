"""Reading stored pieces. A format need only stream a piece; it may do the rest faster."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bundle import work
from bundle.errors import BundleError
from bundle.format import boxes
from bundle.format.records import Piece
from bundle.format.stream import Cursor, chunk_length
from bundle.reading import selection
from bundle.reading.catalog import Catalog
from bundle.reading.damage import Damage
from bundle.reading.selection import Ranges
from bundle.work import Meter

# Each may hold a whole block of a table.
_MOST_DECODERS = 8

SAFE_RANK = 32
"""Every version of numpy has arrays of this many axes."""

Part = tuple[Piece, Ranges, NDArray[Any]]
"""Some elements of a piece, counted from its corner, and the array for them."""


class Target:
    """Where whole pieces go: into arrays that are given for them, or else into new ones."""

    def __init__(self, allocate: Callable[[Piece], NDArray[Any]]) -> None:
        self._allocate = allocate
        self.given: dict[Piece, NDArray[Any]] = {}
        self.made: dict[str, NDArray[Any]] = {}

    def array_for(self, piece: Piece) -> NDArray[Any]:
        """The array to read a piece into."""
        if piece in self.given:
            return self.given[piece]
        self.made[piece.name] = self._allocate(piece)
        return self.made[piece.name]

    def put(self, pieces: list[Piece], parts: list[bytearray]) -> None:
        """Take over the bytes of small pieces."""
        given, made = self.given, self.made
        for piece, part in zip(pieces, parts, strict=True):
            shape = piece.shape
            if (given and piece in given) or len(shape) > SAFE_RANK:
                out = self.array_for(piece)
                out[...] = np.ndarray(shape, out.dtype, part)
            else:  # Half the time of allocating and then filling.
                made[piece.name] = np.ndarray(shape, piece.type.dtype, part)


class Pieces(ABC):
    """The stored values of one open checkpoint."""

    def __init__(self, catalog: Catalog, verify: bool, threads: int) -> None:
        self.catalog, self.files = catalog, catalog.files
        self.verify, self.threads = verify, threads

    @abstractmethod
    def admit(self, pieces: list[Piece], damage: Damage) -> list[Piece]:
        """The pieces whose files have room for what they claim, so that it is safe to allocate."""

    @abstractmethod
    def chunks(self, piece: Piece, step: int) -> Iterator[NDArray[Any]]:
        """The values of an admitted piece as a `Stream` has them, about `step` at a time."""

    def fill(
        self, pieces: list[Piece], target: Target | None, damage: Damage, meter: Meter
    ) -> None:
        """Read admitted pieces; without a target, only check them."""

        def pour(piece: Piece) -> None:
            self._pour(piece, self.chunks(piece, step_for(piece)), target, damage, meter)

        work.run((partial(pour, piece) for piece in pieces), min(self.threads, _MOST_DECODERS))

    def _catching(self, piece: Piece, damage: Damage) -> AbstractContextManager[None]:
        return damage.catching(piece.name, self.catalog.shard_path(piece.shard_id))

    def _pour(
        self,
        piece: Piece,
        chunks: Iterable[NDArray[Any]],
        target: Target | None,
        damage: Damage,
        meter: Meter,
    ) -> None:
        with self._catching(piece, damage):
            out = target.array_for(piece) if target else None
            if out is None:
                Cursor(chunks).finish()
            elif out.flags.c_contiguous:
                flat, position = out.reshape(-1), 0
                for chunk in chunks:
                    flat[position : position + len(chunk)] = chunk
                    position += len(chunk)
            else:
                _pick(chunks, piece, tuple(map(range, out.shape)), out)
        meter.advance(piece.nbytes)

    def gather(self, parts: list[Part], damage: Damage) -> None:
        """Read some of the elements of admitted pieces."""
        for piece, ranges, out in parts:
            with self._catching(piece, damage):
                _pick(self.chunks(piece, step_for(piece)), piece, ranges, out)

    def view(self, piece: Piece, damage: Damage) -> NDArray[Any] | None:
        """An admitted piece mapped into memory, if it is stored as an array is."""
        return None

    def remember(self, pieces: Iterable[Piece]) -> None:  # noqa: B027
        """Note pieces that have just been read whole and without damage."""

    def explain(self, damage: Damage) -> list[BundleError]:
        """The findings behind some damage."""
        return damage.errors


def step_for(piece: Piece) -> int:
    """The elements to decode at a time: fewer than a stream has, since every thread holds some."""
    return max(chunk_length(piece.type) // 8, 1)


def _pick(chunks: Iterable[NDArray[Any]], piece: Piece, ranges: Ranges, out: NDArray[Any]) -> None:
    """Go through all of a piece, and keep the wanted elements."""
    cursor = Cursor(chunks)
    for box in boxes.cut(boxes.whole(piece.shape), step_for(piece)):
        block = cursor.take(boxes.volume(box)).reshape(boxes.shape_of(box))
        if wanted := selection.clip(ranges, box):
            out[wanted[1]] = block[selection.as_index(wanted[0])]
    cursor.finish()
