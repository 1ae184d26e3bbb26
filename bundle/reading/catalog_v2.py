"""The tensors in a V2 index."""

from collections.abc import Iterator
from contextlib import suppress

from bundle.errors import DAMAGE, BundleError, CorruptError, blame
from bundle.format import filenames, records, strings
from bundle.format.records import Record, Sliced
from bundle.format.span import Bytes, read_ahead
from bundle.format.v2 import EntryDecoder, Header
from bundle.reading.catalog import Catalog, OnDamage, fail, open_table
from bundle.reading.files import Files
from bundle.work import no_collections

# An index of up to this size, some 400,000 tensors, is fetched once and then stays in memory.
_INDEX_BUFFER = 16 << 20


class V2Catalog(Catalog):
    """Decodes the index a block at a time, as far as each question needs."""

    def __init__(self, files: Files, stem: str) -> None:
        super().__init__(files)
        self.stem = stem
        name = filenames.index(stem)
        self.path = files.folder.join(name)
        size = files.get(name).size
        read = read_ahead(files.reader(name), size, _INDEX_BUFFER)
        if size <= _INDEX_BUFFER:
            read(0, 1 if size else 0)
        with blame(self.path):
            self._table = open_table(read, size)
            self.header = Header.decode(self._table.get(b""))
        self.tables = [self._table]
        self.num_shards = self.header.num_shards
        self.byte_order: strings.ByteOrder = "big" if self.header.big_endian else "little"
        self._sliced: dict[str, Record] = {}

    def shard_name(self, shard_id: int) -> str:
        return filenames.shard(self.stem, shard_id, self.num_shards)

    def get(self, name: str) -> Record | None:
        if name in self._sliced:
            return self._sliced[name]
        key = records.encode_name(name)
        with blame(self.path, name):
            value = self._table.get(key) if key and not records.is_slice_key(key) else None
            if value is None:
                return None
            record = EntryDecoder(self.header, self._table.get).decode(key, value)
        if isinstance(record, Sliced):
            self._sliced[name] = record
        return record

    def _blocks(self, on_damage: OnDamage) -> Iterator[tuple[list[bytes], list[Bytes], int]]:
        """The tensors' keys and entries in each block, and how many slices it has besides."""
        for number in range(len(self._table.handles)):
            try:
                keys, values = self._table.block(number)
            except DAMAGE as error:
                error.reason += f", so {self._table.describe(number)} cannot be listed or read"
                on_damage(error.at(self.path))
                continue
            slices = 0
            # The header and the slices sort first.
            if keys and keys[0] < b"\x01":
                kept = [i for i, key in enumerate(keys) if key and not records.is_slice_key(key)]
                slices = len(keys) - len(kept) - (keys[0] == b"")
                keys, values = [keys[i] for i in kept], [values[i] for i in kept]
            yield keys, values, slices

    def names(self, on_damage: OnDamage = fail) -> Iterator[str]:
        for keys, _, _ in self._blocks(on_damage):
            yield from records.decode_names(keys)

    def scan(self, on_damage: OnDamage = fail) -> Iterator[Record]:
        decoder = EntryDecoder(self.header, self._table.get)
        damaged = False

        def note(error: BundleError) -> None:
            nonlocal damaged
            damaged = True
            on_damage(error)

        stored_slices = 0
        for keys, values, slices in self._blocks(note):
            stored_slices += slices
            with no_collections():
                found, errors = decoder.decode_all(keys, values)
            for error in errors:
                note(error.at(self.path))
            yield from found
        if not damaged and (stray := stored_slices - decoder.slices_seen) > 0:
            on_damage(CorruptError(f"{stray:,} slices belong to no tensor", file=self.path))

    def peek_string(self, record: Record) -> bytes | None:
        piece = record.pieces[0]
        name = self.shard_name(piece.shard_id)
        with suppress(FileNotFoundError, CorruptError), self.files.reading(name) as file:
            if piece is record and piece.offset + piece.size <= file.size:
                data = file.read(piece.offset, piece.size)
                value, crc = strings.decode_scalar(data, self.byte_order)
                return value if crc == piece.crc32c else None
        return None
