"""How the slices of one tensor fit together."""

import numpy as np

from bundle.errors import CorruptError
from bundle.tensor import boxes
from bundle.tensor.boxes import Box
from bundle.tensor.records import Entry, Record


class Tiling:
    """Finds the slices in a region quickly, however many there are."""

    def __init__(self, record: Record) -> None:
        self._entries = record.entries
        self._whole = boxes.whole(record.shape)
        extents = [entry.extent for entry in record.entries]
        self._fault = boxes.find_fault(extents, self._whole)
        corners = np.array(extents, np.int64).reshape(len(extents), len(record.shape), 2)
        self._starts, self._stops = corners[..., 0], corners.sum(axis=2)

    def touching(self, region: Box) -> list[Entry]:
        """The slices that have elements in a region."""
        edges = np.array(region, np.int64).reshape(-1, 2)
        inside = np.maximum(self._starts, edges[:, 0]) < np.minimum(self._stops, edges.sum(axis=1))
        return [self._entries[i] for i in np.flatnonzero(inside.all(axis=1)).tolist()]

    def check(self, region: Box) -> None:
        """Raise unless a region can be read. As in TensorFlow, a gap elsewhere does no harm."""
        fault = self._fault
        if fault and not fault.overlap and region != self._whole:
            fault = boxes.find_fault([entry.extent for entry in self.touching(region)], region)
        if fault:
            kind = "slice-overlap" if fault.overlap else "slice-gap"
            raise CorruptError(f"a tensor's {fault}", kind=kind)
