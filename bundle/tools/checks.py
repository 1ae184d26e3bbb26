"""What `verify` checks besides the tensors: the graphs, and the files that lie around."""

from collections.abc import Iterator
from contextlib import suppress

from bundle.codec import signatures, wire
from bundle.errors import DAMAGE, BundleError, CorruptError, some
from bundle.finding.recognising import head_of
from bundle.finding.training import TrainingFolder
from bundle.formats import filenames
from bundle.formats.damage import Damage
from bundle.formats.graph import bare_graph
from bundle.graph import needs, saved_model
from bundle.graph.objects import ObjectGraph, keys_of
from bundle.pb import model_pb2
from bundle.reading.reader import Reader
from bundle.reading.view import View
from bundle.storage.base import Folder, stays_inside


def graph_problems(view: View, comparable: bool) -> list[BundleError]:
    """Faults in the graphs and, if the tensors are `comparable`, between them and the graphs."""
    damage, reader, model = Damage(), view.reader, view.model
    objects = None
    try:
        objects = model.object_graph if comparable else None
    except DAMAGE as error:
        damage.add(error)
        comparable = False
    if objects:
        attributes = (attribute for node in objects.nodes for attribute in node.attributes)
        if absent := [a.key for a in attributes if not keys_of(a, model.keys)]:
            reason = "the object graph names tensors that the checkpoint lacks"
            damage.add(
                CorruptError(reason, kind="missing-tensor", file=reader.path, tensors=absent)
            )
    if graph_file := reader.location.graph_file:
        folder, name = graph_file
        for problem in _model_problems(view, folder, objects, comparable):
            damage.add(problem.at(folder.join(name)))
    return damage.errors


def _model_problems(
    view: View, folder: Folder, objects: ObjectGraph | None, comparable: bool
) -> Iterator[BundleError]:
    """What is wrong with the files of a SavedModel, apart from its variables."""
    model = view.model
    try:
        if model.graph and model.graph.kind == "graph":
            yield bare_graph(model.graph.path)
        for graph in model.meta_graphs:
            yield from _reference_problems(graph)
            yield from _asset_problems(graph, folder)
            if comparable:
                yield from _unmet(graph, view.reader, objects)
    except DAMAGE as error:
        yield error
    try:
        model.architecture  # noqa: B018
    except DAMAGE as error:
        yield error
    try:
        data = model.model_file(filenames.FINGERPRINT) or b""
        wire.parse(model_pb2.FingerprintDef(), data, "it")
    except CorruptError as error:
        remedy = "TensorFlow loads the model without this file, so it can be removed."
        file = folder.join(filenames.FINGERPRINT)
        yield CorruptError(error.reason, kind="bad-fingerprint", file=file, remedy=remedy)


def _reference_problems(graph: model_pb2.MetaGraphDef) -> Iterator[BundleError]:
    if faults := list(needs.bad_references(graph)):
        more = f", and {len(faults) - 3:,} more" if len(faults) > 3 else ""
        yield CorruptError(f"ids are out of range: {'; '.join(faults[:3])}{more}", kind="bad-graph")


def _asset_problems(graph: model_pb2.MetaGraphDef, model: Folder) -> Iterator[BundleError]:
    for filename in sorted({file.filename for file in saved_model.asset_files(graph)}):
        if not stays_inside(filename):
            reason = f"the asset {filename!r} leads out of the model's folder, and was not followed"
            yield CorruptError(reason, kind="unsafe-asset")
            continue
        folder = model
        *steps, name = [filenames.ASSETS, *(s for s in filename.split("/") if s not in ("", "."))]
        for step in steps:
            folder = folder.child(step)
        if not (kind := folder.kind(name)):
            reason = f"the asset {filename!r} is missing"
            remedy = (
                "It lies beside the graph file: move it into `assets/`."
                if model.kind(name)
                else None
            )
            yield CorruptError(reason, kind="missing-asset", file=folder.join(name), remedy=remedy)
        elif kind == "file":
            error = signatures.stand_in(head_of(folder, name))
            # An asset may well be a web page.
            if error and error.kind == "lfs-pointer":
                yield error.at(folder.join(name))


def _unmet(
    graph: model_pb2.MetaGraphDef, reader: Reader, objects: ObjectGraph | None
) -> Iterator[BundleError]:
    for need in needs.needs(graph, objects):
        with suppress(*DAMAGE):  # A bad entry has its own finding.
            record = reader.find(need.key) if need.key else None
            # So has a key that the object graph names.
            if record is None and not (objects and need.key):
                reason = "the model has variables that the checkpoint lacks"
                yield CorruptError(reason, kind="missing-tensor", tensors=[need.variable])
            elif record and not need.accepts(record.type.name, record.shape):
                wanted = "any shape" if need.shape is None else list(need.shape)
                reason = (
                    f"the variable {need.variable!r} is {need.dtype_name} {wanted}, but its tensor"
                    f" is {record.type.name} {list(record.shape)}"
                )
                yield CorruptError(reason, kind="variable-mismatch", tensors=[record.name])


def harmless_findings(view: View) -> Iterator[BundleError]:
    """What is untidy, but does not keep the checkpoint from being read."""
    reader = view.reader
    folder, stem, graph_file = (
        reader.location.folder,
        reader.location.stem,
        reader.location.graph_file,
    )
    if graph_file and graph_file[0] is folder:
        reason = (
            "TensorFlow needs the files `variables.*` in a folder `variables/` beside the graph"
        )
        yield BundleError(reason, kind="flat-model", file=reader.path)
    elif not graph_file:
        yield from _meta_findings(view)
    # Whoever may read a checkpoint may still be forbidden to list its folder.
    with suppress(PermissionError):
        yield from _file_findings(reader, folder, stem)
        if reader.location.is_tensorflow:
            yield from TrainingFolder(folder).warnings()
    above, name = folder.split() or (folder, "")
    if stem == name == filenames.VARIABLES and not reader.location.graph_file:
        reason = "these are the variables of a SavedModel whose graph file is not here"
        yield BundleError(reason, kind="absent-graph", file=above.join(filenames.SAVED_MODELS[0]))


def _meta_findings(view: View) -> Iterator[BundleError]:
    """A `.meta` file is not needed to read the tensors, so what is wrong with it is no damage."""
    if not (meta := view.reader.location.graph_location):
        return
    try:
        unmet = (
            _unmet(graph, view.reader, view.model.object_graph) for graph in view.model.meta_graphs
        )
        if wrong := sorted(
            {name for errors in unmet for error in errors for name in error.tensors}
        ):
            reason = f"it no longer fits the checkpoint, which lacks or has changed {some(wrong)}"
            yield BundleError(reason, kind="stale-meta", file=meta.prefix)
    except DAMAGE as error:
        if error.file == meta.prefix:
            yield BundleError(error.reason, kind="bad-meta", file=meta.prefix)


def _file_findings(reader: Reader, folder: Folder, stem: str) -> Iterator[BundleError]:
    listing, count = list(folder.list()), reader.num_shards
    shards = filenames.shards_among(listing, stem)
    matches = map(filenames.LEFTOVER.fullmatch, listing)
    leftovers = [match[0] for match in matches if match and match["stem"] == stem]
    for name in sorted(leftovers + [name for name in shards if shards[name] != count]):
        reason = "it is left over from another save, or belongs to one that is under way"
        yield BundleError(reason, kind="leftover", file=folder.join(name))
    present = sum(shards[name] == count for name in shards)
    if reader.location.format == "v2" and 0 < present < count:
        reason = f"only {present:,} of its {count:,} data files are here"
        yield BundleError(reason, kind="absent-shard", file=reader.path)
