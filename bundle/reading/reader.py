"""One open checkpoint as the rest of the library sees it. `Checkpoint` is its public face."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from bundle import work
from bundle.dtypes import STRING
from bundle.errors import (
    DAMAGE,
    CheckpointReplacedError,
    CorruptError,
    UnsupportedError,
    blame,
    some,
)
from bundle.format import filenames
from bundle.format.records import Record, decode_name
from bundle.graph.paths import GRAPH_KEY
from bundle.reading.catalog import Catalog
from bundle.reading.catalog_v1 import V1Catalog
from bundle.reading.catalog_v2 import V2Catalog
from bundle.reading.files import Files
from bundle.reading.locate import locate
from bundle.reading.location import Location
from bundle.storage.paths import PathLike, StorageOptions

if TYPE_CHECKING:
    from bundle.graph.objects import ObjectGraph
    from bundle.graph.roles import Role
    from bundle.graph.saved_model import SavedModel
    from bundle.pb import model_pb2
    from bundle.reading.arrays import Arrays

T = TypeVar("T")

_ATTEMPTS = 50
_LARGEST_MESSAGE = 2**31 - 1


class Reader:
    """The catalog is read at once; values, graphs and their imports wait until they are needed."""

    def __init__(
        self,
        location: Location,
        *,
        verify: bool = True,
        mmap: bool = False,
        threads: int | None = None,
    ) -> None:
        if mmap and not location.folder.local:
            raise ValueError(f"mmap=True needs files on this machine, not {location.prefix!r}")
        self.location, self._verify, self._mmap = location, verify, mmap
        self.threads = work.thread_count(location.folder.threads if threads is None else threads)
        self.files = Files(location)
        self.path = location.folder.join(location.files[0]) if location.files else location.prefix
        self.catalog = self._open_catalog()

    def _open_catalog(self) -> Catalog:
        location = self.location
        if location.format == "v1":
            return V1Catalog(self.files, location.files)
        if location.files:
            return V2Catalog(self.files, location.stem)
        from bundle.graph.needs import needs

        graphs = self.model_message.meta_graphs if self.model_message else ()
        if wanted := [need.variable for graph in graphs for need in needs(graph, None)]:
            reason = f"the index is missing, though the model has variables: {some(wanted)}"
            file = location.folder.join(filenames.index(location.stem))
            raise CorruptError(reason, kind="missing-file", file=file)
        return Catalog(self.files)

    def close(self) -> None:
        """Let go of the files."""
        self.files.close()

    @cached_property
    def arrays(self) -> Arrays:
        """The way to the values."""
        from bundle.reading.arrays import Arrays
        from bundle.reading.pieces_v1 import V1Pieces
        from bundle.reading.pieces_v2 import V2Pieces

        if isinstance(self.catalog, V2Catalog):
            return Arrays(V2Pieces(self.catalog, self._verify, self.threads), self.path, self._mmap)
        return Arrays(V1Pieces(self.catalog, self._verify, self.threads), self.path, self._mmap)

    def hold(self, records: list[Record] | None = None) -> None:
        """Open the shards of some records, or all, so that an overwrite cannot take them away."""
        ids = {p.shard_id for r in records or () for p in r.pieces}
        wanted = range(self.catalog.num_shards) if records is None else sorted(ids)
        self.files.hold(map(self.catalog.shard_name, wanted), self.threads)

    @cached_property
    def names(self) -> list[str]:
        """Every tensor's name, in the order of the index."""
        return list(self.catalog.names())

    def find(self, name: object) -> Record | None:
        """The record of a tensor, if there is one of that name."""
        if isinstance(name, bytes):
            name = decode_name(name)
        try:
            return self.catalog.get(name) if isinstance(name, str) else None
        except UnicodeEncodeError:
            return None

    def record(self, name: object) -> Record:
        """The record of a tensor, or a KeyError that offers near matches."""
        if record := self.find(name):
            return record
        from bundle.reading.suggest import near_matches

        try:
            variables = {role.variable_name or "": key for key, role in self.roles.items()}
        except DAMAGE:
            variables = {}
        near = near_matches(str(name), self.names, variables)
        hint = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
        raise KeyError(f"{self.location.prefix} has no tensor {name!r}.{hint}")

    @cached_property
    def object_graph(self) -> ObjectGraph | None:
        """The object graph, if there is one."""
        record = self.catalog.get(GRAPH_KEY)
        if record is None:
            return None
        from bundle.graph.objects import ObjectGraph

        with blame(self.path, GRAPH_KEY):
            if record.type is not STRING or record.shape:
                raise CorruptError("the object graph is not one string", kind="bad-graph")
            return ObjectGraph(self.catalog.peek_string(record) or self.arrays.index(record, ()))

    @cached_property
    def roles(self) -> dict[str, Role]:
        """What the object graph says of each tensor that it knows."""
        from bundle.graph.roles import roles

        if not self.object_graph:
            return {}
        return roles(self.object_graph, sorted(self.catalog.names(lambda error: None)))

    def is_optimizer_state(self, name: str) -> bool:
        """Whether only an optimizer needs a tensor."""
        from bundle.graph.roles import is_tf1_optimizer_state

        if role := self.roles.get(name):
            return role.is_optimizer_state
        return is_tf1_optimizer_state(name, lambda other: self.find(other) is not None)

    @cached_property
    def model_message(self) -> model_pb2.SavedModel | None:
        """The parsed graph file of the SavedModel that this is part of, if any."""
        if not self.location.graph_file:
            return None
        from bundle.format import signatures
        from bundle.graph import saved_model

        folder, name = self.location.graph_file
        file = folder.open(name)
        with blame(folder.join(name)):
            if name.endswith(".cpb") or file.size > _LARGEST_MESSAGE:
                raise UnsupportedError("graphs over 2 GB, and their chunked form, are beyond us")
            data = file.read(0, file.size)
            if error := signatures.stand_in(data[: signatures.HEAD_SIZE]):
                raise error
            return saved_model.parse(data, is_text=name.endswith(".pbtxt"))

    @cached_property
    def saved_model(self) -> SavedModel | None:
        """That graph file, described."""
        if not self.location.graph_file or not self.model_message:
            return None
        from bundle.graph import saved_model

        folder, name = self.location.graph_file
        asset_path, names = folder.child(filenames.ASSETS).join, sorted(self.names)
        with blame(folder.join(name)):
            graphs = tuple(
                saved_model.describe(graph, self.object_graph, names, asset_path)
                for graph in self.model_message.meta_graphs
            )
        return saved_model.SavedModel(folder.join(name), graphs)


def open_reader(
    path: PathLike,
    options: StorageOptions,
    *,
    verify: bool = True,
    mmap: bool = False,
    threads: int | None = None,
) -> Reader:
    """Open the checkpoint that a path means."""
    return retrying(
        lambda: Reader(locate(path, options), verify=verify, mmap=mmap, threads=threads)
    )


def retrying(attempt: Callable[[], T]) -> T:
    """Start over whenever the checkpoint is replaced on the way."""
    for number in range(_ATTEMPTS):
        try:
            return attempt()
        except CheckpointReplacedError:
            time.sleep(number / 1000)
    return attempt()


def with_one_version(
    path: PathLike,
    options: StorageOptions,
    job: Callable[[Reader], T],
    *,
    verify: bool = True,
    threads: int | None = None,
) -> T:
    """The result of a job on one whole version of a checkpoint, also while it is overwritten."""

    def attempt() -> T:
        with closing(open_reader(path, options, verify=verify, threads=threads)) as reader:
            return job(reader)

    return retrying(attempt)
