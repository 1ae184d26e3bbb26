"""A checkpoint together with the constants of its graph, as one list of tensors."""

from __future__ import annotations

from collections.abc import Iterator
from heapq import merge
from typing import TYPE_CHECKING, Any

from bundle.codec.span import Bytes
from bundle.errors import BundleError
from bundle.formats.base import Format, OnDamage, fail, ignore
from bundle.formats.damage import Damage
from bundle.formats.files import Shard
from bundle.formats.graph import Graph
from bundle.formats.location import Location
from bundle.tensor.records import Entry, Record, encode_name

if TYPE_CHECKING:
    from numpy.typing import NDArray


class WithConstants(Format):
    """The graph file counts as one more shard. Each entry is left to the format that listed it."""

    def __init__(self, variables: Format, graph: Location) -> None:
        super().__init__(variables.location)
        self.files, self.variables = variables.files, variables
        self.graph = Graph(graph, variables.num_shards, taken=set(variables.names(ignore)))

    def _owner(self, shard_id: int) -> Format:
        return self.graph if shard_id == self.variables.num_shards else self.variables

    def get(self, name: str) -> Record | None:
        return self.graph.get(name) or self.variables.get(name)

    def names(self, on_damage: OnDamage = fail) -> Iterator[str]:
        return merge(self.variables.names(on_damage), self.graph.names(on_damage), key=encode_name)

    def scan(self, on_damage: OnDamage = fail) -> Iterator[Record]:
        both = self.variables.scan(on_damage), self.graph.scan(on_damage)
        return merge(*both, key=lambda record: encode_name(record.name))

    @property
    def num_shards(self) -> int:
        return self.variables.num_shards + 1

    def shard(self, shard_id: int) -> Shard:
        return self._owner(shard_id).shard(shard_id)

    def close(self) -> None:
        self.variables.close()
        self.graph.close()

    def admit(self, entries: list[Entry], damage: Damage) -> list[Entry]:
        return [
            entry
            for owner in (self.variables, self.graph)
            for entry in owner.admit(
                [e for e in entries if self._owner(e.shard_id) is owner], damage
            )
        ]

    def is_checksummed(self, entry: Entry) -> bool:
        return self._owner(entry.shard_id).has_checksums

    def is_raw(self, entry: Entry) -> bool:
        return self._owner(entry.shard_id).is_raw(entry)

    def stored(self, entry: Entry) -> Bytes:
        return self._owner(entry.shard_id).stored(entry)

    def decode(
        self, entry: Entry, stored: Bytes, step: int, verify: bool
    ) -> Iterator[NDArray[Any]]:
        return self._owner(entry.shard_id).decode(entry, stored, step, verify)

    def check(self, entry: Entry, stored: Bytes) -> None:
        self._owner(entry.shard_id).check(entry, stored)

    def explain(self, damage: Damage) -> list[BundleError]:
        # A graph that has parsed holds all of its constants, so only variables can be misread.
        return self.variables.explain(damage)
