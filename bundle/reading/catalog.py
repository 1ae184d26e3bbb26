"""The list of a checkpoint's tensors, whatever its format. Listing needs no numpy."""

from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from bundle.errors import BundleError, CorruptError
from bundle.format import signatures
from bundle.format.records import Record
from bundle.format.span import Read
from bundle.format.table import FOOTER_SIZE, Table
from bundle.reading.files import Files

OnDamage = Callable[[BundleError], object]


def fail(error: BundleError) -> NoReturn:
    """The usual way to deal with damage."""
    raise error


class Catalog:
    """The tensors of a checkpoint. This base has none, like a SavedModel without variables."""

    num_shards = 0
    tables: Sequence[Table] = ()

    def __init__(self, files: Files) -> None:
        self.files = files

    def get(self, name: str) -> Record | None:
        """One tensor, or None if it is certain that there is none of that name."""
        return None

    def scan(self, on_damage: OnDamage = fail) -> Iterator[Record]:
        """Every tensor in the order of its key. Whatever hides one goes to `on_damage`."""
        return iter(())

    def names(self, on_damage: OnDamage = fail) -> Iterator[str]:
        """Every name in that order, also of tensors whose entry is at fault."""
        return iter(())

    def shard_name(self, shard_id: int) -> str:
        """The name of a file with values."""
        raise IndexError(shard_id)

    def shard_path(self, shard_id: int) -> str:
        """The path of a file with values."""
        return self.files.folder.join(self.shard_name(shard_id))

    def peek_string(self, record: Record) -> bytes | None:
        """An intact scalar string, if it can be had without numpy."""
        return None


def open_table(read: Read, size: int, *, large_values: bool = False) -> Table:
    """Open a table, or say what the file is instead."""
    try:
        return Table(read, size, large_values=large_values)
    except CorruptError:
        if stand_in := signatures.stand_in(read(0, min(size, signatures.HEAD_SIZE))):
            raise stand_in from None
        if size >= FOOTER_SIZE and not any(read(size - FOOTER_SIZE, FOOTER_SIZE)):
            reason = "its end is filled with zeros, as after an interrupted download or copy"
            raise CorruptError(reason, kind="zero-filled") from None
        raise
