"""The values in V2 shards.

Large pieces are read in segments, on several threads and straight into their arrays, and the
segments' checksums are combined. Small neighbours share one read.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bundle import work
from bundle.dtypes import STRING, VARIANT
from bundle.errors import BundleError, CorruptError, UnsupportedError
from bundle.format import boxes, strings, variants
from bundle.format.checksum import combine, crc32c, mask
from bundle.format.records import Piece, Record
from bundle.format.span import Bytes, fetch, span
from bundle.format.stream import chunk_length
from bundle.reading import strided
from bundle.reading.catalog_v2 import V2Catalog
from bundle.reading.damage import Damage, Misread
from bundle.reading.diagnosis import Diagnosis
from bundle.reading.pieces import Job, Part, Pieces
from bundle.work import Meter, Task

_SEGMENT = 4 << 20
# Below this size, a copy out of a shared read costs less than a read of its own.
_SMALL_LOCAL = 64 << 10


class V2Pieces(Pieces):
    """Reads byte ranges of shards."""

    catalog: V2Catalog

    def __init__(self, catalog: V2Catalog, verify: bool, threads: int) -> None:
        super().__init__(catalog, verify, threads)
        self._swapped = catalog.header.big_endian
        self._sizes: dict[int, int] = {}
        self._passed: set[Piece] = set()

    def admit(self, record: Record, piece: Piece) -> None:
        _, shard_id, offset, size, _ = piece
        if shard_id not in self._sizes:
            try:
                self._sizes[shard_id] = self.files.get(self.catalog.shard_name(shard_id)).size
            except FileNotFoundError:
                self._sizes[shard_id] = -1
        # An empty piece may have any offset, but its file must exist.
        if (offset + size if size else 0) > self._sizes[shard_id]:
            raise Misread(piece)
        if self._swapped and record.type is VARIANT:
            raise UnsupportedError("variants have no big-endian form")

    def _compare(self, piece: Piece, crc: int) -> None:
        if self.verify and crc != piece.crc32c:
            raise Misread(piece)

    def chunks(
        self, record: Record, piece: Piece, step: int, stored: Bytes | None = None
    ) -> Iterator[NDArray[Any]]:
        name, type = self.catalog.shard_name(piece.shard_id), record.type
        if type.width:
            read, crc = self.files.reader(name), 0
            for start in range(0, piece.size, step * type.width):
                size = min(step * type.width, piece.size - start)
                data = (
                    read(piece.offset + start, size)
                    if stored is None
                    else fetch(stored[start:][:size])
                )
                crc = crc32c(data, crc) if self.verify else 0
                yield self._to_native(record, np.frombuffer(data, type.dtype))
            self._compare(piece, mask(crc))
        else:
            yield from self._opaque(record, piece, step, stored)
        if not self.verify and stored is None:
            self.files.check_unchanged(name)

    def _to_native(self, record: Record, values: NDArray[Any]) -> NDArray[Any]:
        if not self._swapped:
            return values
        unit = record.type.width // 2 if record.type.kind == "complex" else record.type.width
        return values.view(f"u{unit}").byteswap().view(values.dtype)

    def _opaque(
        self, record: Record, piece: Piece, step: int | None, stored: Bytes | None
    ) -> Iterator[NDArray[Any]]:
        """Strings or variants. Without a `step` they are checked, and none is made."""
        if stored is None:
            read = self.files.reader(self.catalog.shard_name(piece.shard_id))
            stored = span(read, piece.offset, piece.size)
        count, order = boxes.volume(piece.extent), self.catalog.byte_order
        check = partial(self._compare, piece)
        try:
            if record.type is STRING and step:
                yield from strings.decode(stored, count, order, step, check)
            elif record.type is STRING:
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

    def fill(self, jobs: list[Job], damage: Damage, meter: Meter) -> None:
        segmented: list[tuple[Job, list[int]]] = []
        jobs.sort(key=lambda job: job[1][1:3])
        work.run(self._tasks(jobs, segmented, damage, meter), self.threads)
        for (record, piece, _), crcs in segmented if self.verify else ():
            crc = 0
            for start, part in zip(range(0, piece.size, _SEGMENT), crcs, strict=True):
                crc = combine(crc, part, min(_SEGMENT, piece.size - start))
            if mask(crc) != piece.crc32c:
                damage.misreads.append((record.name, piece))
        for shard_id in () if self.verify else {job[1].shard_id for job in jobs}:
            self.files.check_unchanged(self.catalog.shard_name(shard_id))

    def _tasks(
        self, jobs: list[Job], segmented: list[tuple[Job, list[int]]], damage: Damage, meter: Meter
    ) -> Iterator[Task]:
        folder = self.files.folder
        small = _SMALL_LOCAL if folder.local else folder.request_size // 2
        run: list[Job] = []
        run_shard = run_start = run_end = 0
        for job in jobs:
            record, (_, shard_id, offset, size, _), out = job
            if 0 < size <= small:
                end = offset + size
                if run and (
                    shard_id != run_shard
                    or offset - run_end > folder.gap
                    or end - run_start > folder.request_size
                ):
                    yield partial(self._read_run, run, run_end, damage, meter)
                    run = []
                if not run:
                    run_shard, run_start, run_end = shard_id, offset, end
                elif end > run_end:
                    run_end = end
                run.append(job)
            elif size and record.type.width and (out is None or self._takes_bytes(out)):
                starts = range(0, size, _SEGMENT)
                crcs = [0] * len(starts)
                segmented.append((job, crcs))
                yield from (partial(self._read_segment, job, s, crcs, meter) for s in starts)
            else:
                yield partial(self._decode, job, None if size else b"", damage, meter)
        if run:
            yield partial(self._read_run, run, run_end, damage, meter)

    def _takes_bytes(self, out: NDArray[Any]) -> bool:
        return out.flags.c_contiguous and not self._swapped

    def _read_segment(self, job: Job, start: int, crcs: list[int], meter: Meter) -> None:
        _, piece, out = job
        size, step = min(_SEGMENT, piece.size - start), self.files.folder.request_size
        if out is None:
            target = np.empty(min(step, size), np.uint8).data
        else:
            target = out.reshape(-1).view(np.uint8).data[start:]
        crc = 0
        with self.files.reading(self.catalog.shard_name(piece.shard_id)) as file:
            for position in range(0, size, step):
                # Each step is checksummed while it is still in the cache.
                part = target[0 if out is None else position :][: min(step, size - position)]
                file.read_into(piece.offset + start + position, part)
                crc = crc32c(part, crc) if self.verify else 0
        crcs[start // _SEGMENT] = crc
        meter.advance(size)

    def _read_run(self, run: list[Job], end: int, damage: Damage, meter: Meter) -> None:
        _, shard_id, start, _, _ = run[0][1]
        with self.files.reading(self.catalog.shard_name(shard_id)) as file:
            data = memoryview(file.read(start, end - start))
        done = 0
        for job in run:
            record, piece, out = job
            _, _, offset, size, crc = piece
            stored = data[offset - start : offset - start + size]
            if not record.type.width or self._swapped:
                self._decode(job, stored, damage, meter)
                continue
            done += size
            if self.verify and mask(crc32c(stored)) != crc:
                damage.misreads.append((record.name, piece))
            elif out is not None:
                out[...] = np.ndarray(out.shape, out.dtype, stored)
        meter.advance(done)

    def _decode(self, job: Job, stored: Bytes | None, damage: Damage, meter: Meter) -> None:
        record, piece, out = job
        if out is None and not record.type.width:
            chunks = self._opaque(record, piece, None, stored)
        else:
            chunks = self.chunks(record, piece, chunk_length(record.type), stored)
        self._pour(job, damage, meter, chunks)

    def remember(self, pieces: Iterable[Piece]) -> None:
        self._passed.update(pieces)

    def _vouch(self, wanted: Iterable[tuple[Record, Piece]], damage: Damage) -> None:
        """Checksum the pieces that have not passed yet."""
        jobs: list[Job] = [(r, p, None) for r, p in wanted if self.verify and p not in self._passed]
        self.fill(jobs, damage, Meter())
        if not damage:
            self.remember(piece for _, piece, _ in jobs)

    def gather(self, parts: list[Part], damage: Damage) -> None:
        if not parts or not parts[0][0].type.width:
            super().gather(parts, damage)
            return
        self._vouch(((record, piece) for record, piece, _, _ in parts), damage)
        for record, piece, ranges, out in () if damage else parts:
            name = self.catalog.shard_name(piece.shard_id)
            convert = partial(self._to_native, record) if self._swapped else None
            with self.files.reading(name, checked=False) as file:
                tasks = strided.reads(file, self.files.folder.gap, piece, ranges, out, convert)
                work.run(tasks, self.threads)

    def view(self, record: Record, piece: Piece, damage: Damage) -> NDArray[Any] | None:
        if not record.type.width or not piece.size or self._swapped:
            return None
        self._vouch([(record, piece)], damage)
        with self.files.reading(self.catalog.shard_name(piece.shard_id), checked=False) as file:
            stored = file.map()[piece.offset : piece.offset + piece.size]
        return np.frombuffer(stored, record.type.dtype).reshape(piece.shape)

    def is_intact(self, record: Record, piece: Piece) -> bool:
        """Whether a piece is all there and matches its checksum, whatever `verify` says."""
        damage, strict = Damage(), V2Pieces(self.catalog, True, self.threads)
        with damage.catching(record.name, self.catalog.path):
            strict.admit(record, piece)
            strict.fill([(record, piece, None)], damage, Meter())
        return not damage

    @cached_property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self.catalog, self.is_intact)

    def explain(self, damage: Damage) -> list[BundleError]:
        return [*damage.errors, *self._diagnosis.explain(damage.misreads)]
