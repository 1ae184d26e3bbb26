"""How the slices of one tensor fit together."""

import numpy as np

from bundle.errors import CorruptError
from bundle.format import boxes
from bundle.format.boxes import Box
from bundle.format.records import Piece, Record


class Tiling:
    """Finds the slices in a region quickly, however many there are."""

    def __init__(self, record: Record) -> None:
        self._pieces = record.pieces
        self._whole = boxes.whole(record.shape)
        extents = [piece.extent for piece in record.pieces]
        self._fault = boxes.find_fault(extents, self._whole)
        corners = np.array(extents, np.int64).reshape(len(extents), len(record.shape), 2)
        self._starts, self._stops = corners[..., 0], corners.sum(axis=2)

    def touching(self, region: Box) -> list[Piece]:
        """The slices that have elements in a region."""
        edges = np.array(region, np.int64).reshape(-1, 2)
        inside = np.maximum(self._starts, edges[:, 0]) < np.minimum(self._stops, edges.sum(axis=1))
        return [self._pieces[i] for i in np.flatnonzero(inside.all(axis=1)).tolist()]

    def check(self, region: Box) -> None:
        """Raise unless a region can be read. As in TensorFlow, a gap spoils only reads of it."""
        fault = self._fault
        if fault and not fault.overlap and region != self._whole:
            fault = boxes.find_fault([piece.extent for piece in self.touching(region)], region)
        if fault:
            kind = "slice-overlap" if fault.overlap else "slice-gap"
            raise CorruptError(f"a tensor's {fault}", kind=kind)
