"""The values in a V1 checkpoint. Its only checksums are the blocks', which are always checked."""

from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from bundle.errors import BundleError, CorruptError
from bundle.format import boxes, v1_values
from bundle.format.records import Piece
from bundle.format.span import Span
from bundle.reading.catalog_v1 import V1Catalog
from bundle.reading.damage import Damage
from bundle.reading.pieces import Pieces


class V1Pieces(Pieces):
    """Decodes records."""

    catalog: V1Catalog

    def admit(self, pieces: list[Piece], damage: Damage) -> list[Piece]:
        admitted = []
        for piece in pieces:
            count = boxes.volume(piece.extent)
            least = count * piece.type.width if v1_values.is_raw(piece.type) else count
            with self._catching(piece, damage):
                # Only a compressed block can hold more than its size, and only opening it tells.
                file = self.files.get(self.catalog.shard_name(piece.shard_id))
                if not least <= piece.size <= file.size and least > len(self.catalog.stored(piece)):
                    raise CorruptError(f"a record is too short for its {count:,} values")
                admitted.append(piece)
        return admitted

    def chunks(self, piece: Piece, step: int) -> Iterator[NDArray[Any]]:
        stored = self.catalog.stored(piece)
        yield from v1_values.decode(stored, piece.type, boxes.volume(piece.extent), step)
        # A large record is read once for its checksum and again for its values.
        if isinstance(stored, Span):
            self.files.check_unchanged(self.catalog.shard_name(piece.shard_id))

    def explain(self, damage: Damage) -> list[BundleError]:
        findings = Damage()
        for error in damage.errors:
            if error.kind == "slice-gap" and (lost := self.catalog.lost_file):
                error = type(lost)(
                    lost.reason, kind=lost.kind, file=lost.file, tensors=error.tensors
                )
            findings.add(error)
        return findings.errors
