"""The tensors in the files of a V1 checkpoint, from the first record of each."""

from collections.abc import Iterator

from bundle.errors import DAMAGE, BundleError, CorruptError, blame, some
from bundle.format import boxes, records, v1
from bundle.format.records import Piece, Record, Sliced
from bundle.format.span import Bytes
from bundle.format.table import Table
from bundle.reading.catalog import Catalog, OnDamage, fail, open_table
from bundle.reading.files import Files


class V1Catalog(Catalog):
    """Joins the lists of all files. One that is lost hides some tensors, but not the others."""

    def __init__(self, files: Files, names: tuple[str, ...]) -> None:
        super().__init__(files)
        self._names = names
        self.num_shards = len(names)
        self._tables: dict[int, Table] = {}
        self._keys: dict[Piece, bytes] = {}
        self._lost_files: list[BundleError] = []
        self._found: dict[str, Record | BundleError] = {}
        pieces: dict[str, list[Piece]] = {}
        missing = []
        for shard_id, name in enumerate(names):
            try:
                with blame(self.shard_path(shard_id)):
                    self._add_file(shard_id, pieces)
            except FileNotFoundError:
                missing.append(name)
            except DAMAGE as error:
                self._lost_files.append(error)
        if missing:
            reason = f"{len(missing)} of {len(names)} V1 files are missing: {some(missing)}"
            file = files.folder.join(missing[0])
            self._lost_files.append(CorruptError(reason, kind="missing-shard", file=file))
        if len(names) == 1 and self._lost_files:
            raise self._lost_files[0]
        self.tables = list(self._tables.values())
        for name, found in self._found.items():
            if isinstance(found, Sliced):
                is_whole = [piece.shape for piece in pieces[name]] == [found.shape]
                sliced = found._replace(pieces=tuple(pieces[name]))
                self._found[name] = pieces[name][0] if is_whole else sliced

    def _add_file(self, shard_id: int, pieces: dict[str, list[Piece]]) -> None:
        file = self._names[shard_id]
        table = open_table(self.files.reader(file), self.files.get(file).size, large_values=True)
        for message in v1.decode_meta(table.get(b"")):
            name = records.decode_name(message.name)
            try:
                listed = v1.decode_listed(message)
                known = self._found.setdefault(name, Sliced(name, listed.type, listed.shape, ()))
                if isinstance(known, Sliced) and known[1:3] != (listed.type, listed.shape):
                    raise CorruptError("a tensor is listed with two types or shapes")
                for key, extent in listed.slices:
                    if (number := table.find(key)) is None:
                        raise CorruptError("a slice is listed but has no record")
                    (offset, size), shape = table.handles[number], boxes.shape_of(extent)
                    piece = Piece(shard_id, offset, size, None, name, listed.type, shape, extent)
                    pieces.setdefault(name, []).append(piece)
                    self._keys[piece] = key
                pieces.setdefault(name, [])
            except DAMAGE as error:
                self._found[name] = error.at(self.shard_path(shard_id), name)
        self._tables[shard_id] = table

    def shard_name(self, shard_id: int) -> str:
        return self._names[shard_id]

    def get(self, name: str) -> Record | None:
        found = self._found.get(name)
        if isinstance(found, BundleError):
            raise found
        if found is None and self._lost_files:
            raise self._lost_files[0]
        return found

    def names(self, on_damage: OnDamage = fail) -> Iterator[str]:
        for error in self._lost_files:
            on_damage(error)
        return iter(sorted(self._found, key=records.encode_name))

    def scan(self, on_damage: OnDamage = fail) -> Iterator[Record]:
        for name in self.names(on_damage):
            if isinstance(found := self._found[name], BundleError):
                on_damage(found)
            else:
                yield found

    @property
    def lost_file(self) -> BundleError | None:
        """Why some file's list is missing, if one is."""
        return self._lost_files[0] if self._lost_files else None

    def stored(self, piece: Piece) -> Bytes:
        """The record that holds a piece, from a block whose checksum matched."""
        with blame(self.shard_path(piece.shard_id), piece.name):
            data = self._tables[piece.shard_id].get(self._keys[piece])
            if data is None:
                raise CorruptError("a slice is listed but has no record")
        return data
