"""From a checkpoint's records to arrays: whole, in part, or as streams."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bundle.errors import DAMAGE, UnsupportedError, blame
from bundle.format import boxes
from bundle.format.boxes import Box, Shape
from bundle.format.records import Piece, Record
from bundle.format.stream import Cursor, Stream, chunk_length
from bundle.reading import selection
from bundle.reading.damage import Damage, Misread
from bundle.reading.pieces import Job, Part, Pieces, weight
from bundle.reading.tiling import Tiling
from bundle.work import Meter

# Records are handled this many at a time, so that memory does not grow with their number.
_BATCH = 16_384
READ_AHEAD = 16 << 20


class Arrays:
    """Checks what records claim, then allocates, then has the pieces read."""

    def __init__(self, pieces: Pieces, index_path: str, mmap: bool) -> None:
        self.pieces, self._index_path, self._mmap = pieces, index_path, mmap
        self._tilings: dict[str, Tiling] = {}

    def raise_for(self, damage: Damage) -> None:
        """Raise the first finding, if there is any damage."""
        if damage:
            raise self.pieces.explain(damage)[0]

    @contextmanager
    def _raising(self, record: Record) -> Iterator[Damage]:
        self.pieces.files.check_open()
        damage = Damage()
        with damage.catching(record.name, self._index_path):
            yield damage
        self.raise_for(damage)

    def tiling(self, record: Record) -> Tiling:
        """How a sliced tensor's pieces fit together."""
        if record.name not in self._tilings:
            self._tilings[record.name] = Tiling(record)
        return self._tilings[record.name]

    def admit(self, record: Record, damage: Damage, partial: bool = False) -> list[Piece]:
        """The pieces that are in their files. Unless `partial`, they must make up the tensor."""
        admitted = []
        try:
            for piece in record.pieces:
                try:
                    self.pieces.admit(record, piece)
                    admitted.append(piece)
                except Misread:
                    damage.misreads.append((record.name, piece))
            if record.sliced and not partial:
                self.tiling(record).check(boxes.whole(record.shape))
        except DAMAGE as error:
            damage.add(error.at(self._index_path, record.name))
        return admitted

    def check(self, records: Iterable[Record], damage: Damage, meter: Meter) -> None:
        """Compare every checksum, and keep no values."""
        for batch in _batches(records):
            jobs: list[Job] = [(r, piece, None) for r in batch for piece in self.admit(r, damage)]
            self.pieces.fill(jobs, damage, meter)

    def load(
        self, records: Iterable[Record], damage: Damage, meter: Meter
    ) -> dict[str, NDArray[Any]]:
        """Read whole tensors. After any damage, the rest are only admitted, to name all it hits."""
        arrays = {}
        for batch in _batches(records):
            for record in batch:
                self.admit(record, damage)
            if damage:
                continue
            jobs: list[Job] = []
            for record in batch:
                out = arrays[record.name] = self._allocate(record, record.shape)
                if record.sliced:
                    jobs += [(record, p, out[boxes.as_index(p.extent)]) for p in record.pieces]
                else:
                    jobs.append((record, record.pieces[0], out))
            self.pieces.fill(jobs, damage, meter)
        self.raise_for(damage)
        return arrays

    def _allocate(self, record: Record, shape: Shape) -> NDArray[Any]:
        try:
            return np.empty(shape, record.type.dtype)
        except (MemoryError, ValueError) as error:
            reason = f"numpy cannot make an array of shape {list(shape)} here ({error})"
            raise UnsupportedError(reason, file=self._index_path, tensors=[record.name]) from None

    def index(self, record: Record, index: Any) -> Any:
        """What numpy would give for a basic index, read from the pieces that it touches."""
        wanted = selection.select(index, record.shape)
        shape = tuple(map(len, wanted.ranges))
        with self._raising(record) as damage:
            if shape == record.shape and not all(shape):
                out = self.load([record], damage, Meter())[record.name]
            else:
                out = self._read(record, wanted, shape, damage)
        out.flags.writeable = not self._mmap
        return out[wanted.arrange]

    def _read(
        self, record: Record, wanted: selection.Selection, shape: Shape, damage: Damage
    ) -> NDArray[Any]:
        if not all(shape):
            return self._allocate(record, shape)
        pieces: Iterable[Piece] = record.pieces
        if record.sliced:
            self.tiling(record).check(wanted.bounds)
            pieces = self.tiling(record).touching(wanted.bounds)
        touched = [
            (p, *found) for p in pieces if (found := selection.clip(wanted.ranges, p.extent))
        ]
        for piece, _, _ in touched:
            self.pieces.admit(record, piece)
        if self._mmap and len(touched) == 1 and len(shape) <= 32:
            piece, ranges, _ = touched[0]
            if (view := self.pieces.view(record, piece, damage)) is not None:
                return np.asarray(view[selection.as_index(ranges)])
        out = self._allocate(record, shape)
        jobs: list[Job] = []
        parts: list[Part] = []
        for piece, ranges, place in touched:
            if tuple(map(len, ranges)) == piece.shape:
                jobs.append((record, piece, out[place]))
            else:
                parts.append((record, piece, ranges, out[place]))
        self.pieces.fill(jobs, damage, Meter())
        self.pieces.gather(parts, damage)
        if not damage:
            self.pieces.remember(piece for _, piece, _ in jobs)
        return out

    def stream(self, record: Record) -> Stream:
        """A tensor of any size in bounded memory. Each stored byte is read once."""
        if not record.sliced:
            return self.stream_piece(record, record.pieces[0])

        def chunks() -> Iterator[NDArray[Any]]:
            with self._raising(record) as damage:
                self.admit(record, damage)
                if not damage:
                    yield from self._joined(record)

        return Stream(record.type, record.shape, record.nbytes, chunks)

    def stream_piece(self, record: Record, piece: Piece) -> Stream:
        """One piece, as a tensor of its own."""

        def chunks() -> Iterator[NDArray[Any]]:
            with self._raising(record), blame(self.pieces.catalog.shard_path(piece.shard_id)):
                self.pieces.admit(record, piece)
                yield from self.pieces.chunks(record, piece, chunk_length(record.type))

        return Stream(record.type, piece.shape, weight(record, piece), chunks)

    def _joined(self, record: Record) -> Iterator[NDArray[Any]]:
        """Row-major order in the tensor is row-major order in each slice, so all can stream."""
        cursors: dict[Piece, Cursor] = {}
        tiling, whole = self.tiling(record), boxes.whole(record.shape)
        for box in boxes.cut(whole, chunk_length(record.type)) if all(record.shape) else ():
            block = self._allocate(record, boxes.shape_of(box))
            for piece in tiling.touching(box):
                part = boxes.intersect(piece.extent, box) or ()
                count = boxes.volume(part)
                if piece not in cursors:
                    cursors[piece] = Cursor(self.pieces.chunks(record, piece, count))
                values = cursors[piece].take(count).reshape(boxes.shape_of(part))
                block[boxes.as_index(part, box)] = values
                if _far_corner(part) == _far_corner(piece.extent):
                    cursors.pop(piece).finish()
            yield block.reshape(-1)

    def streams(
        self, records: Iterable[Record], budget: int = READ_AHEAD
    ) -> Iterator[tuple[Record, Stream]]:
        """`stream` for each record, with small tensors read ahead together."""
        group: list[Record] = []
        size = 0
        for record in records:
            # As objects, strings can take many times their stored size.
            nbytes = record.nbytes if record.type.width else 32 * record.nbytes
            large = nbytes > budget // 4 or len(record.shape) > 32
            if large or size + nbytes > budget or len(group) == _BATCH:
                yield from self._read_ahead(group)
                group, size = [], 0
            if large:
                yield record, self.stream(record)
            else:
                group.append(record)
                size += nbytes
        yield from self._read_ahead(group)

    def _read_ahead(self, records: list[Record]) -> Iterator[tuple[Record, Stream]]:
        try:
            arrays = self.load(records, Damage(), Meter())
        except DAMAGE:
            # One at a time, so that the error comes with the tensor that it is about.
            yield from ((record, self.stream(record)) for record in records)
            return
        for record in records:
            yield record, Stream.of_array(record.type, arrays[record.name])


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    rest = iter(records)
    while batch := list(islice(rest, _BATCH)):
        yield batch


def _far_corner(box: Box) -> list[int]:
    return [start + length for start, length in box]
