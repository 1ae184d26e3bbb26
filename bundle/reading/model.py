"""What a checkpoint's tensors mean: its graphs, and the role that they give each tensor.

The graph modules take a while to import, so each waits until it is needed.
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from bundle.codec import signatures
from bundle.dtypes import STRING
from bundle.errors import CorruptError, UnsupportedError, blame, some
from bundle.formats import filenames
from bundle.formats.base import ignore
from bundle.graph.paths import GRAPH_KEY
from bundle.reading.reader import Reader
from bundle.storage.base import stays_inside

if TYPE_CHECKING:
    from bundle.graph.objects import ObjectGraph
    from bundle.graph.roles import Role
    from bundle.graph.saved_model import SavedModel
    from bundle.pb import model_pb2

_LARGEST_MESSAGE = 2**31 - 1


class Model:
    """The graphs that go with one open checkpoint."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._location = reader, reader.location

    @cached_property
    def keys(self) -> list[str]:
        """The sorted keys of the tensors, as far as they can be listed."""
        return sorted(self._reader.list_keys(ignore))

    def check_has_its_variables(self) -> None:
        """Raise if a SavedModel has no checkpoint although its graph needs one."""
        from bundle.graph.needs import needs

        graphs = self.message.meta_graphs if self.message else ()
        if wanted := [need.variable for graph in graphs for need in needs(graph, None)]:
            reason = f"the index is missing, though the model has variables: {some(wanted)}"
            file = self._location.folder.join(filenames.index(self._location.stem))
            raise CorruptError(reason, kind="missing-file", file=file)

    @cached_property
    def object_graph(self) -> ObjectGraph | None:
        """The object graph, if there is one."""
        record = self._reader.find(GRAPH_KEY) if self._location.is_tensorflow else None
        if record is None:
            return None
        from bundle.graph.objects import ObjectGraph

        with blame(self._reader.path, GRAPH_KEY):
            if record.type is not STRING or record.shape:
                raise CorruptError("the object graph is not one string", kind="bad-graph")
            return ObjectGraph(self._reader.read_string(record))

    @cached_property
    def roles(self) -> dict[str, Role]:
        """What the object graph says of each tensor that it knows."""
        from bundle.graph.roles import roles

        return roles(self.object_graph, self.keys) if self.object_graph else {}

    def is_optimizer_state(self, key: str) -> bool:
        """Whether only an optimizer needs a tensor."""
        from bundle.graph.roles import is_tf1_optimizer_state

        if role := self.roles.get(key):
            return role.is_optimizer_state
        return is_tf1_optimizer_state(key, lambda other: self._reader.find(other) is not None)

    @cached_property
    def message(self) -> model_pb2.SavedModel | None:
        """The parsed graph file of the SavedModel that this is part of, if any."""
        if not self._location.graph_file:
            return None
        from bundle.graph import saved_model

        folder, name = self._location.graph_file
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
        if not self._location.graph_file or not self.message:
            return None
        from bundle.graph import saved_model

        folder, name = self._location.graph_file

        def asset_path(filename: str) -> str | None:
            return folder.child(filenames.ASSETS).join(filename) if stays_inside(filename) else None

        with blame(folder.join(name)):
            graphs = tuple(
                saved_model.describe(graph, self.object_graph, self.keys, asset_path)
                for graph in self.message.meta_graphs
            )
        return saved_model.SavedModel(folder.join(name), graphs)
