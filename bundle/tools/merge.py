"""Joining the checkpoints of separate workers into one."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import partial as bind
from typing import Any

from bundle import work
from bundle.format import filenames, records
from bundle.format.boxes import Box
from bundle.format.records import Piece, Record
from bundle.reading.catalog_v2 import V2Catalog
from bundle.reading.damage import Damage
from bundle.reading.reader import Reader, open_reader
from bundle.storage.paths import PathLike, StorageOptions, resolve
from bundle.tools.destinations import check_place, suffix_format
from bundle.tools.sources import several
from bundle.work import Meter, Progress
from bundle.writing import state_file
from bundle.writing.commit import commit_v2, remove_v2
from bundle.writing.contents import Contents
from bundle.writing.shards import Index, Shards
from bundle.writing.staging import Staging

Part = tuple[Reader, list[Record]]


def merge(
    sources: Iterable[PathLike],
    prefix: PathLike,
    *,
    delete_sources: bool = False,
    partial: bool = False,
    overwrite: bool = True,
    durable: bool = True,
    update_state: bool = False,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Make one checkpoint of several, which may each have slices of one tensor.

    Data files are hard-linked, or copied by the store, where that is possible. A name in two
    sources, overlapping slices and, unless `partial`, gaps are refused before anything is written.
    `delete_sources` removes the sources once the result is in place.
    """
    folder, stem = resolve(prefix, storage_options)
    if suffix_format(stem):
        raise ValueError(f"merge writes checkpoints; convert makes {stem!r} from the result")
    check_place(folder, stem, is_checkpoint=True, overwrite=overwrite)
    if update_state:
        state_file.read_for_update(folder)
    with ExitStack() as stack:
        readers = [
            stack.enter_context(closing(open_reader(path, storage_options)))
            for path in several(sources)
        ]
        # The result may take the place of a source, and then must not be deleted as one.
        result = folder.identity, stem
        spent = [r for r in readers if (r.location.folder.identity, r.location.stem) != result]
        for reader in spent if delete_sources else ():
            if not reader.location.folder.writable:
                raise ValueError(f"the source {reader.location.prefix!r} cannot be deleted")
        parts = [(reader, list(reader.catalog.scan())) for reader in readers]
        _check(parts, partial)
        meter = Meter(progress, lambda: sum(r.nbytes for _, listed in parts for r in listed))
        staging = stack.enter_context(Staging(folder, stem, durable))
        index, shards = Index(), list[str]()
        for part in parts:
            catalog = part[0].catalog
            linkable = isinstance(catalog, V2Catalog) and not catalog.header.big_endian
            (_link if linkable else _rewrite)(part, staging, index, shards, meter)
        commit_v2(staging, shards, index.write)
    if update_state:
        state_file.record(folder, stem, durable)
    for reader in spent if delete_sources else ():
        _delete(reader)
    meter.finish()


def _extent(record: Record, piece: Piece) -> Box | None:
    return None if piece.shape == record.shape else piece.extent


def _check(parts: list[Part], partial: bool) -> None:
    contents: Contents[Any] = Contents()
    owners: dict[str, str] = {}
    for reader, listed in parts:
        damage, path = Damage(), reader.location.prefix
        reader.arrays.admit(listed, damage, partial=True)
        for record in listed:
            key, owner = records.encode_name(record.name), owners.setdefault(record.name, path)
            for piece in record.pieces:
                placed = key, record.type, record.shape, _extent(record, piece)
                try:
                    contents.check_new(*placed)
                except ValueError as error:
                    raise ValueError(f"{owner} and {path} conflict: {error}") from None
                contents.add(*placed, None)
        reader.arrays.raise_for(damage)
    contents.check_complete(partial)


def _link(part: Part, staging: Staging, index: Index, shards: list[str], meter: Meter) -> None:
    reader, listed = part
    used = sorted({piece.shard_id for record in listed for piece in record.pieces})
    new_ids = {old: len(shards) + number for number, old in enumerate(used)}
    shards += [f"linked-{new}" for new in new_ids.values()]

    def link(old: int) -> None:
        name = reader.catalog.shard_name(old)
        staging.folder.link(reader.files.folder, name, shards[new_ids[old]], staging.durable)
        meter.advance(reader.files.get(name).size)

    work.run((bind(link, old) for old in used), min(reader.threads, 4))
    # Files were linked by name, and the names must still have been this version's.
    reader.files.check_current()
    for record in listed:
        for piece in record.pieces:
            place = new_ids[piece.shard_id], piece.offset, piece.size, piece.crc32c or 0
            key = records.encode_name(record.name)
            index.put(key, record.type, record.shape, _extent(record, piece), place)


def _rewrite(part: Part, staging: Staging, index: Index, shards: list[str], meter: Meter) -> None:
    """V1 and big-endian values are not stored as the result needs them."""
    reader, listed = part
    with closing(Shards(staging.folder, f"new-{len(shards)}", durable=staging.durable)) as output:
        for record in listed:
            for piece in record.pieces:
                written = output.add(reader.arrays.stream(piece), meter)
                key, place = records.encode_name(record.name), (len(shards), *written[1:])
                index.put(key, record.type, record.shape, _extent(record, piece), place)
        shards += output.finish()


def _delete(reader: Reader) -> None:
    """Remove a source, unless it has been overwritten meanwhile."""
    location = reader.location
    with location.folder.lock(filenames.lock(location.stem)):
        if not reader.files.is_current():
            return
        if location.format == "v2":
            remove_v2(location.folder, location.stem, durable=False)
        for name in location.files:
            location.folder.remove(name)
