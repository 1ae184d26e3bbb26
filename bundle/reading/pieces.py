"""Reading stored pieces. A format need only stream a piece; it may do the rest faster."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from numpy.typing import NDArray

from bundle import work
from bundle.errors import BundleError
from bundle.format import boxes
from bundle.format.records import Piece, Record
from bundle.format.stream import Cursor, chunk_length
from bundle.reading import selection
from bundle.reading.catalog import Catalog
from bundle.reading.damage import Damage
from bundle.reading.selection import Ranges
from bundle.work import Meter

Job = tuple[Record, Piece, NDArray[Any] | None]
"""A whole piece to read into an array of its shape, or only to check."""

Part = tuple[Record, Piece, Ranges, NDArray[Any]]
"""Some elements of a piece, counted from its corner, and the array for them."""


def weight(record: Record, piece: Piece) -> int:
    """A piece's share of `Record.nbytes`."""
    return boxes.volume(piece.extent) * record.type.width if record.type.width else piece.size


class Pieces(ABC):
    """The stored values of one open checkpoint."""

    def __init__(self, catalog: Catalog, verify: bool, threads: int) -> None:
        self.catalog, self.files = catalog, catalog.files
        self.verify, self.threads = verify, threads

    @abstractmethod
    def admit(self, record: Record, piece: Piece) -> None:
        """Raise unless the file has room for what a piece claims, before that is allocated."""

    @abstractmethod
    def chunks(self, record: Record, piece: Piece, step: int) -> Iterator[NDArray[Any]]:
        """The values of an admitted piece as a `Stream` has them, about `step` at a time."""

    def fill(self, jobs: list[Job], damage: Damage, meter: Meter) -> None:
        """Read or check admitted pieces."""
        work.run((partial(self._pour, job, damage, meter) for job in jobs), self.threads)

    def _pour(
        self, job: Job, damage: Damage, meter: Meter, chunks: Iterable[NDArray[Any]] | None = None
    ) -> None:
        record, piece, out = job
        with damage.catching(record.name, self.catalog.shard_path(piece.shard_id)):
            if chunks is None:
                chunks = self.chunks(record, piece, chunk_length(record.type))
            if out is None:
                Cursor(chunks).finish()
            elif out.flags.c_contiguous:
                flat, position = out.reshape(-1), 0
                for chunk in chunks:
                    flat[position : position + len(chunk)] = chunk
                    position += len(chunk)
            else:
                _pick(chunks, (record, piece, tuple(map(range, out.shape)), out))
        meter.advance(weight(record, piece))

    def gather(self, parts: list[Part], damage: Damage) -> None:
        """Read some of the elements of admitted pieces."""
        for part in parts:
            record, piece, _, _ = part
            with damage.catching(record.name, self.catalog.shard_path(piece.shard_id)):
                _pick(self.chunks(record, piece, chunk_length(record.type)), part)

    def view(self, record: Record, piece: Piece, damage: Damage) -> NDArray[Any] | None:
        """An admitted piece mapped into memory, if it is stored as an array is."""
        return None

    def remember(self, pieces: Iterable[Piece]) -> None:  # noqa: B027
        """Note pieces that have just been read whole and without damage."""

    def explain(self, damage: Damage) -> list[BundleError]:
        """The findings behind some damage."""
        return damage.errors


def _pick(chunks: Iterable[NDArray[Any]], part: Part) -> None:
    """Go through all of a piece, and keep the wanted elements."""
    record, piece, ranges, out = part
    cursor = Cursor(chunks)
    for box in boxes.cut(boxes.whole(piece.shape), chunk_length(record.type)):
        block = cursor.take(boxes.volume(box)).reshape(boxes.shape_of(box))
        if wanted := selection.clip(ranges, box):
            out[wanted[1]] = block[selection.as_index(wanted[0])]
    cursor.finish()
