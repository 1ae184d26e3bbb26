"""From a checkpoint's records to arrays: whole, in part, or as streams."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice, repeat
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bundle.errors import DAMAGE, UnsupportedError, blame
from bundle.format import boxes
from bundle.format.boxes import Box, Shape
from bundle.format.records import Piece, Record, Sliced
from bundle.format.stream import Cursor, Stream, chunk_length
from bundle.reading import selection
from bundle.reading.damage import Damage
from bundle.reading.pieces import SAFE_RANK, Pieces, Target
from bundle.reading.tiling import Tiling
from bundle.work import Meter

READ_AHEAD = 16 << 20
_NAME = attrgetter("name")
_PENDING = np.empty(0)
"""Stands for an array that will be made later, or never, because of damage."""


class Arrays:
    """Checks what records claim, then allocates, then has the pieces read."""

    def __init__(self, pieces: Pieces, index_path: str, mmap: bool) -> None:
        self.pieces, self._index_path, self._mmap = pieces, index_path, mmap
        self._tilings: dict[str, Tiling] = {}
        # Memory must not grow with the number of records. Small batches stay in the cache, and
        # large ones have more neighbours that can share a request.
        self._batch_size = 1024 if pieces.files.folder.local else 16_384

    def _batches(self, records: Iterable[Record]) -> Iterator[list[Record]]:
        rest = iter(records)
        while batch := list(islice(rest, self._batch_size)):
            yield batch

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

    def admit(self, records: list[Record], damage: Damage, partial: bool = False) -> list[Piece]:
        """The pieces that are in their files. Unless `partial`, slices must make up a tensor."""
        pieces = [record for record in records if type(record) is Piece]
        for record in _sliced_among(records) if len(pieces) < len(records) else ():
            pieces += record.pieces
            with damage.catching(record.name, self._index_path):
                if not partial:
                    self.tiling(record).check(boxes.whole(record.shape))
        return self.pieces.admit(pieces, damage)

    def check(self, records: Iterable[Record], damage: Damage, meter: Meter) -> None:
        """Compare every checksum, and keep no values."""
        for batch in self._batches(records):
            self.pieces.fill(self.admit(batch, damage), None, damage, meter)

    def load(self, records: Iterable[Record], meter: Meter) -> dict[str, NDArray[Any]]:
        """Read whole tensors. After any damage, the rest are only admitted, to name all it hits."""
        self.pieces.files.check_open()
        damage, target = Damage(), self._target()
        for batch in self._batches(records):
            pieces = self.admit(batch, damage)
            if damage:
                continue
            # Arrays are made in the order of storage, and the result is to have this one.
            target.made |= zip(map(_NAME, batch), repeat(_PENDING))
            for record in _sliced_among(batch):
                out = target.made[record.name] = self._allocate(record, record.shape)
                target.given |= {p: out[boxes.as_index(p.extent)] for p in record.pieces}
            self.pieces.fill(pieces, target, damage, meter)
            target.given.clear()
        self.raise_for(damage)
        return target.made

    def _target(self) -> Target:
        return Target(lambda piece: self._allocate(piece, piece.shape))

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
                out = self.load([record], Meter())[record.name]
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
        if isinstance(record, Sliced):
            self.tiling(record).check(wanted.bounds)
            pieces = self.tiling(record).touching(wanted.bounds)
        touched = {p: found for p in pieces if (found := selection.clip(wanted.ranges, p.extent))}
        self.pieces.admit(list(touched), damage)
        if damage:
            return _PENDING
        if self._mmap and len(touched) == 1:
            ((piece, (ranges, _)),) = touched.items()
            if (view := self.pieces.view(piece, damage)) is not None:
                return np.asarray(view[selection.as_index(ranges)])
        out = self._allocate(record, shape)
        target, parts = self._target(), []
        for piece, (ranges, place) in touched.items():
            if tuple(map(len, ranges)) == piece.shape:
                target.given[piece] = out[place]
            else:
                parts.append((piece, ranges, out[place]))
        self.pieces.fill(list(target.given), target, damage, Meter())
        self.pieces.gather(parts, damage)
        if not damage:
            self.pieces.remember(target.given)
        return out

    def stream(self, record: Record) -> Stream:
        """A tensor, or one piece, in bounded memory. Each stored byte is read once."""

        def chunks() -> Iterator[NDArray[Any]]:
            with self._raising(record) as damage:
                self.admit([record], damage)
                if not damage and isinstance(record, Sliced):
                    yield from self._joined(record)
                elif not damage and isinstance(record, Piece):
                    with blame(self.pieces.catalog.shard_path(record.shard_id)):
                        yield from self.pieces.chunks(record, chunk_length(record.type))

        return Stream(record.type, record.shape, record.nbytes, chunks)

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
                    cursors[piece] = Cursor(self.pieces.chunks(piece, count))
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
            large = nbytes > budget // 4 or len(record.shape) > SAFE_RANK
            if large or size + nbytes > budget or len(group) == self._batch_size:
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
            arrays = self.load(records, Meter())
        except DAMAGE:
            # One at a time, so that the error comes with the tensor that it is about.
            yield from ((record, self.stream(record)) for record in records)
            return
        for record in records:
            yield record, Stream.of_array(record.type, arrays[record.name])


def _sliced_among(records: list[Record]) -> list[Sliced]:
    return [record for record in records if type(record) is Sliced]


def _far_corner(box: Box) -> list[int]:
    return [start + length for start, length in box]
