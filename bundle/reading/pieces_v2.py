"""The values in V2 shards.

Large pieces are read in segments, on several threads and straight into their arrays, and the
segments' checksums are combined. Small neighbours share one read.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import chain, compress
from operator import attrgetter, ne
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bundle import work
from bundle.dtypes import STRING, VARIANT, DataType
from bundle.errors import BundleError, CorruptError, UnsupportedError
from bundle.format import boxes, strings, variants
from bundle.format.checksum import combine, crc32c, mask
from bundle.format.records import Piece
from bundle.format.span import Bytes, Span, span, windows
from bundle.reading import strided
from bundle.reading.catalog_v2 import V2Catalog
from bundle.reading.damage import Damage, Misread
from bundle.reading.diagnosis import Diagnosis
from bundle.reading.pieces import SAFE_RANK, Part, Pieces, Target, step_for
from bundle.storage.base import Folder
from bundle.work import Meter, Task

_SEGMENT = 4 << 20
# Below this size, a copy out of a shared read costs less than a read of its own.
_SMALL_LOCAL = 64 << 10
_TINY = 8 << 10
_SHARD_ID, _CRC = attrgetter("shard_id"), attrgetter("crc32c")


class V2Pieces(Pieces):
    """Reads byte ranges of shards."""

    catalog: V2Catalog

    def __init__(self, catalog: V2Catalog, verify: bool, threads: int) -> None:
        super().__init__(catalog, verify, threads)
        self._swapped = catalog.header.big_endian
        self._sizes: dict[int, int] = {}
        self._passed: set[Piece] = set()

    def admit(self, pieces: list[Piece], damage: Damage) -> list[Piece]:
        sizes = self._sizes
        for shard_id in set(map(_SHARD_ID, pieces)) - sizes.keys():
            try:
                sizes[shard_id] = self.files.get(self.catalog.shard_name(shard_id)).size
            except FileNotFoundError:
                sizes[shard_id] = -1
        # An empty piece may have any offset, but its file must exist.
        absent = {p for p in pieces if (p.size and p.offset + p.size) > sizes[p.shard_id]}
        damage.misreads += absent
        return [piece for piece in pieces if piece not in absent] if absent else pieces

    def _compare(self, piece: Piece, crc: int) -> None:
        if self.verify and crc != piece.crc32c:
            raise Misread(piece)

    def chunks(
        self, piece: Piece, step: int, stored: Bytes | None = None
    ) -> Iterator[NDArray[Any]]:
        name, type = self.catalog.shard_name(piece.shard_id), piece.type
        if type.width:
            data = (
                Span(self.files.reader(name), piece.offset, piece.size)
                if stored is None
                else stored
            )
            crc = 0
            for window in windows(data, step * type.width):
                crc = crc32c(window, crc) if self.verify else 0
                yield self._to_native(type, np.frombuffer(window, type.dtype))
            self._compare(piece, mask(crc))
        else:
            yield from self._opaque(piece, step, stored)
        if not self.verify and stored is None:
            self.files.check_unchanged(name)

    def _to_native(self, type: DataType, values: NDArray[Any]) -> NDArray[Any]:
        if not self._swapped:
            return values
        unit = type.width // 2 if type.kind == "complex" else type.width
        return values.view(f"u{unit}").byteswap().view(values.dtype)

    def _opaque(
        self, piece: Piece, step: int | None, stored: Bytes | None
    ) -> Iterator[NDArray[Any]]:
        """Strings or variants. Without a `step` they are checked, and none is made."""
        if self._swapped and piece.type is VARIANT:
            raise UnsupportedError("variants have no big-endian form")
        if stored is None:
            read = self.files.reader(self.catalog.shard_name(piece.shard_id))
            stored = span(read, piece.offset, piece.size) if piece.size else b""
        count, order = boxes.volume(piece.extent), self.catalog.byte_order
        check = partial(self._compare, piece)
        try:
            if piece.type is STRING and step:
                yield from strings.decode(stored, count, order, step, check)
            elif piece.type is STRING:
                check(strings.checksum(stored, count, order))
            else:
                for message in variants.decode(stored, count, check):
                    if step:
                        yield np.array([variants.Variant(bytes(message))], object)
        except CorruptError as error:
            # Lengths come before their checksum, so nonsense in them is ordinary damage.
            if error.kind == "bad-archive":
                raise
            raise Misread(piece) from error

    def fill(
        self, pieces: list[Piece], target: Target | None, damage: Damage, meter: Meter
    ) -> None:
        folder = self.files.folder
        limit = _SMALL_LOCAL if folder.local else folder.request_size // 2
        small, others = list[Piece](), list[Piece]()
        for piece in sorted(pieces):
            (small if 0 < piece.size <= limit else others).append(piece)
        groups = list(_runs(small, folder))
        runs = [partial(self._read_run, run, end, target, damage, meter) for run, end in groups]
        # Tiny pieces are all work for the interpreter, which threads would only fight over.
        if folder.local and sum(end - run[0].offset for run, end in groups) < _TINY * len(small):
            work.run(runs, 1)
            runs = []
        segmented: dict[Piece, list[int]] = {}
        tasks = (task for p in others for task in self._tasks(p, segmented, target, damage, meter))
        work.run(chain(tasks, runs), self.threads)
        for piece, crcs in segmented.items() if self.verify else ():
            crc = 0
            for start, part in zip(range(0, piece.size, _SEGMENT), crcs, strict=True):
                crc = combine(crc, part, min(_SEGMENT, piece.size - start))
            if mask(crc) != piece.crc32c:
                damage.misreads.append(piece)
        for shard_id in () if self.verify else {piece.shard_id for piece in pieces}:
            self.files.check_unchanged(self.catalog.shard_name(shard_id))

    def _tasks(
        self,
        piece: Piece,
        segmented: dict[Piece, list[int]],
        target: Target | None,
        damage: Damage,
        meter: Meter,
    ) -> Iterator[Task]:
        """The work for a piece that shares no read."""
        as_stored = piece.size and piece.type.width and not self._swapped
        out = target.array_for(piece) if target and as_stored else None
        if as_stored and (out is None or out.flags.c_contiguous):
            starts = range(0, piece.size, _SEGMENT)
            crcs = segmented[piece] = [0] * len(starts)
            yield from (partial(self._read_segment, piece, s, out, crcs, meter) for s in starts)
        else:
            yield partial(self._decode, piece, None, target, damage, meter)

    def _read_segment(
        self, piece: Piece, start: int, out: NDArray[Any] | None, crcs: list[int], meter: Meter
    ) -> None:
        size, step = min(_SEGMENT, piece.size - start), self.files.folder.request_size
        if out is None:
            buffer = np.empty(min(step, size), np.uint8).data
        else:
            buffer = out.reshape(-1).view(np.uint8).data[start:]
        crc = 0
        with self.files.reading(self.catalog.shard_name(piece.shard_id)) as file:
            for position in range(0, size, step):
                # Each step is checksummed while it is still in the cache.
                part = buffer[0 if out is None else position :][: min(step, size - position)]
                file.read_into(piece.offset + start + position, part)
                crc = crc32c(part, crc) if self.verify else 0
        crcs[start // _SEGMENT] = crc
        meter.advance(size)

    def _read_run(
        self, run: list[Piece], end: int, target: Target | None, damage: Damage, meter: Meter
    ) -> None:
        start = run[0].offset
        data = bytearray(end - start)
        with self.files.reading(self.catalog.shard_name(run[0].shard_id)) as file:
            file.read_into(start, memoryview(data))
        plain = [] if self._swapped else [piece for piece in run if piece.type.width]
        for piece in set(run).difference(plain) if len(plain) < len(run) else ():
            stored = memoryview(data)[piece.offset - start :][: piece.size]
            self._decode(piece, stored, target, damage, meter)
        parts = [data[(first := piece.offset - start) : first + piece.size] for piece in plain]
        if self.verify:
            found = mask(np.fromiter(map(crc32c, parts), np.uint64, len(parts))).tolist()
            damage.misreads.extend(list(compress(plain, map(ne, found, map(_CRC, plain)))))
        if target:
            target.put(plain, parts)
        meter.advance(sum(map(len, parts)))

    def _decode(
        self,
        piece: Piece,
        stored: Bytes | None,
        target: Target | None,
        damage: Damage,
        meter: Meter,
    ) -> None:
        if target or piece.type.width:
            chunks = self.chunks(piece, step_for(piece), stored)
        else:
            chunks = self._opaque(piece, None, stored)
        self._pour(piece, chunks, target, damage, meter)

    def remember(self, pieces: Iterable[Piece]) -> None:
        self._passed.update(pieces)

    def _vouch(self, pieces: list[Piece], damage: Damage) -> None:
        """Checksum the pieces that have not passed yet."""
        fresh = [piece for piece in pieces if self.verify and piece not in self._passed]
        self.fill(fresh, None, damage, Meter())
        if not damage:
            self.remember(fresh)

    def gather(self, parts: list[Part], damage: Damage) -> None:
        if not parts or not parts[0][0].type.width:
            super().gather(parts, damage)
            return
        self._vouch([piece for piece, _, _ in parts], damage)
        for piece, ranges, out in () if damage else parts:
            convert = partial(self._to_native, piece.type) if self._swapped else None
            with self.files.reading(self.catalog.shard_name(piece.shard_id), checked=False) as file:
                tasks = strided.reads(file, self.files.folder.gap, piece, ranges, out, convert)
                work.run(tasks, self.threads)

    def view(self, piece: Piece, damage: Damage) -> NDArray[Any] | None:
        if not piece.type.width or self._swapped or len(piece.shape) > SAFE_RANK:
            return None
        self._vouch([piece], damage)
        with self.files.reading(self.catalog.shard_name(piece.shard_id), checked=False) as file:
            stored = file.map()[piece.offset : piece.offset + piece.size]
        return np.frombuffer(stored, piece.type.dtype).reshape(piece.shape)

    def is_intact(self, piece: Piece) -> bool:
        """Whether a piece is all there and matches its checksum, whatever `verify` says."""
        damage, strict = Damage(), V2Pieces(self.catalog, True, self.threads)
        strict.fill(strict.admit([piece], damage), None, damage, Meter())
        return not damage

    @cached_property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self.catalog, self.is_intact)

    def explain(self, damage: Damage) -> list[BundleError]:
        return [*damage.errors, *self._diagnosis.explain(damage.misreads)]


def _runs(pieces: list[Piece], folder: Folder) -> Iterator[tuple[list[Piece], int]]:
    """Sorted pieces in groups that one read can fetch, each with the offset at which it ends."""
    first = shard_id = end = 0
    latest, gap = -1, folder.gap
    for number, (shard, offset, size, _, _, _, _, _) in enumerate(pieces):
        # Pieces may share bytes, but not in one run: each gets a copy, and those would add up.
        if shard != shard_id or not end <= offset <= end + gap or offset + size > latest:
            if number:
                yield pieces[first:number], end
            first, shard_id, latest = number, shard, offset + folder.request_size
        end = offset + size
    if pieces:
        yield pieces[first:], end
