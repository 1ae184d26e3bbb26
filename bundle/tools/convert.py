"""Copying tensors into another format, choosing, renaming and casting them on the way."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from numpy.typing import DTypeLike

from bundle.dtypes import DataType
from bundle.errors import BundleError, some, warn
from bundle.formats.base import fail
from bundle.formats.damage import Damage
from bundle.globs import Globs, Matcher
from bundle.graph import editing
from bundle.graph.paths import GRAPH_KEY
from bundle.reading.opening import Opener
from bundle.reading.view import EVERYTHING, Choice, View
from bundle.storage.paths import PathLike, StorageOptions, resolve
from bundle.tensor.records import Record, Spec
from bundle.tensor.stream import Stream
from bundle.tools import slicing
from bundle.tools.casting import Cast, float_type
from bundle.tools.copying import ModelCopy
from bundle.tools.renaming import Renamer, Renames
from bundle.tools.verify import Problem
from bundle.work import Meter, Progress
from bundle.writing.transaction import Options, Transaction
from bundle.writing.values import as_stream
from bundle.writing.writer import FormatName


@dataclass
class Conversion:
    """What `convert` did, or would do."""

    format: str
    names: dict[str, str] = field(default_factory=dict)
    """The new name of each tensor that is written, by its key."""
    casts: dict[str, str] = field(default_factory=dict)
    """The new type of each tensor that is cast, by its key."""
    dropped: list[str] = field(default_factory=list)
    """The tensors that were left out on purpose."""
    lost: list[Problem] = field(default_factory=list)
    """The damage that `skip_damaged` went around."""
    overflows: dict[str, int] = field(default_factory=dict)
    """How many values are too large for the new type, by the tensor's key."""
    notes: list[str] = field(default_factory=list)
    nbytes: int = 0
    underflows: dict[str, int] = field(default_factory=dict)
    """How many values became zero in the new type, by the tensor's key."""


def convert(
    source: PathLike,
    destination: PathLike,
    *,
    format: FormatName | Literal["saved_model"] | None = None,
    constants: bool = False,
    include: Globs = (),
    exclude: Globs = (),
    strip_optimizer: bool = False,
    rename: Renames = (),
    names: Literal["key", "path", "variable"] = "key",
    cast: DTypeLike | None = None,
    partitions: int | None = None,
    max_shard_size: int | str | None = None,
    skip_damaged: bool = False,
    dry_run: bool = False,
    overwrite: bool = True,
    durable: bool = True,
    update_state: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
) -> Conversion:
    """Stream tensors from any format that we read into any that we write.

    `include` and `exclude` are globs. `names` chooses what tensors are called, and then `rename`
    applies its pairs of regular expression and replacement in turn. `cast` changes the type of
    floating-point tensors. `partitions` slices each tensor along its first axis. `skip_damaged`
    keeps what is intact. `format="saved_model"` copies a whole SavedModel.
    Values and tensors that are lost also cause a warning.
    """
    choice = Choice(include, exclude, strip_optimizer, constants, naming=names)
    renamer, cast_to = Renamer(rename), float_type(cast)
    opener = Opener(storage_options, choice, threads=threads, salvage=skip_damaged)
    if format == "saved_model":
        changes = rename, cast, partitions, max_shard_size, skip_damaged, update_state
        if choice != EVERYTHING or any(changes):
            raise ValueError("a SavedModel is copied as it is, so its tensors cannot be changed")
        return _copy_model(opener, source, destination, overwrite, durable, dry_run, progress)
    options = Options(
        format=format,
        max_shard_size=max_shard_size,
        overwrite=overwrite,
        durable=durable,
        update_state=update_state,
        threads=threads,
        storage_options=storage_options,
    )
    transaction = Transaction(destination, options)
    _check_partitions(partitions, transaction)
    with opener.held(source) as view:
        job = _Job(view, transaction, cast_to, partitions)
        job.choose(skip_damaged)
        passes = skip_damaged + (not dry_run)
        transaction.meter = Meter(progress, lambda: passes * job.source_bytes)
        if skip_damaged:
            job.skip_damaged(transaction.meter)
        job.plan(renamer)
        if not dry_run:
            job.write()
        transaction.meter.finish()
    _warn(job.result, cast_to)
    return job.result


def _copy_model(
    opener: Opener,
    source: PathLike,
    destination: PathLike,
    overwrite: bool,
    durable: bool,
    dry_run: bool,
    progress: Progress | None,
) -> Conversion:
    folder, name = resolve(destination, opener.storage_options)
    with opener.held(source) as view:
        copy = ModelCopy(view, folder.child(name) if name else folder, overwrite)
        if not dry_run:
            copy.write(durable, progress)
        names = {key: key for key in view.names}
    return Conversion("saved_model", names, notes=copy.notes, nbytes=copy.nbytes)


def _check_partitions(partitions: int | None, transaction: Transaction) -> None:
    if partitions is not None and partitions < 1:
        raise ValueError(f"partitions must be at least 1, not {partitions}")
    if (partitions or 1) > 1 and not transaction.location.is_tensorflow:
        raise ValueError(f"a {transaction.format} file holds whole tensors, and no partitions")


class _Job:
    """One conversion. Its methods are its steps, in their order."""

    def __init__(
        self, view: View, transaction: Transaction, cast_to: DataType | None, partitions: int | None
    ) -> None:
        self._view, self._reader, self._transaction = view, view.reader, transaction
        self._cast_to, self._partitions = cast_to, partitions
        self.result = Conversion(transaction.format)
        self._damage = Damage()
        self._new_graph: bytes | None = None

    def choose(self, skip_damaged: bool) -> None:
        on_damage = self._damage.add if skip_damaged else fail
        self._records = {record.name: record for record in self._view.scan(on_damage)}
        # The graph goes along with whichever tensors are chosen, unless it is excluded by name.
        is_excluded = Matcher(self._view.choice.exclude).matches(GRAPH_KEY)
        if GRAPH_KEY in self._view.model.keys and not is_excluded:
            try:
                if graph := self._reader.find(GRAPH_KEY):
                    self._records[GRAPH_KEY] = graph
            except BundleError as error:
                on_damage(error)
        self.source_bytes = sum(record.nbytes for record in self._records.values())

    def skip_damaged(self, meter: Meter) -> None:
        self._reader.check(self._records.values(), self._damage, meter)
        errors = self._reader.explain(self._damage)
        if cut := self._reader.location.folder.damage:
            errors.append(cut)
        self.result.lost = [Problem._of(error) for error in errors]
        for error in errors:
            for key in error.tensors:
                self._records.pop(key, None)
        if errors and not self._records:
            raise errors[0]

    def plan(self, renamer: Renamer) -> None:
        result, view = self.result, self._view
        keys = [key for key in self._records if key != GRAPH_KEY]
        lost = {key for problem in result.lost for key in problem.tensors}
        if not keys and set(view.model.keys) - lost - {GRAPH_KEY}:
            raise ValueError("these options leave no tensor to write")
        result.names = renamer.apply({key: view.name_of(key) for key in keys}, result.notes)
        if GRAPH_KEY in self._records:
            self._plan_graph()
        result.dropped = [k for k in view.model.keys if k not in result.names and k not in lost]
        self._keys = {name: key for key, name in result.names.items()}
        specs = [self._spec(name, self._records[key]) for key, name in result.names.items()]
        self._plan = self._transaction.plan(specs, self._keys)
        self._transaction.check_model(specs, self._graph_to_write)
        self._plan_metadata()
        self._note_what_stays_behind()

    def _spec(self, name: str, record: Record) -> Spec:
        type = record.type
        if self._cast_to and type.kind == "float" and type is not self._cast_to:
            type = self._cast_to
            self.result.casts[record.name] = type.name
        self.result.nbytes += record._replace(type=type).nbytes
        return Spec(name, type, record.shape)

    def _plan_graph(self) -> None:
        result, model = self.result, self._view.model
        if not self._transaction.location.is_tensorflow:
            note = f"the object graph is left out, since {result.format} has no use for it"
            result.notes.append(note)
            return
        is_unchanged = result.names == {key: key for key in model.keys if key != GRAPH_KEY}
        if (result.lost or not is_unchanged) and model.object_graph:
            self._new_graph, unnamed = editing.rewrite(model.object_graph, model.keys, result.names)
            if self._new_graph is None:
                result.notes.append("the object graph is left out, since it would name no tensor")
                return
            if unnamed:
                result.notes.append(
                    f"{some(unnamed)} left the object graph: TensorFlow restores an object only"
                    " from keys that keep their /.ATTRIBUTES/ ending, and one with a registered"
                    " saver only from all of its keys, unchanged"
                )
        result.names[GRAPH_KEY] = GRAPH_KEY

    def _graph_to_write(self) -> bytes | None:
        if self._new_graph is None and GRAPH_KEY in self.result.names:
            return self._reader.read_string(self._records[GRAPH_KEY])
        return self._new_graph

    def _plan_metadata(self) -> None:
        metadata = self._reader.metadata
        if self._transaction.format == self._reader.location.format:
            self._transaction.set_metadata(metadata)
        elif metadata:
            self.result.notes.append(
                f"the file's own metadata ({some(list(metadata))}) is left out, since"
                f" {self.result.format} has no place for it"
            )

    def _note_what_stays_behind(self) -> None:
        source, destination = self._reader.location, self._transaction.location
        if source.identity == destination.identity:
            return
        self.result.notes += self._view.model.notes()
        if source.graph_file and not destination.graph_file:
            self.result.notes.append(
                "only tensors are written, and the model's graph and assets stay behind."
                " --format saved_model copies all of it"
            )
        elif self._reader.architecture:
            self.result.notes.append("only tensors are written, and not the model's architecture")

    def write(self) -> None:
        records = [self._records[self._keys[spec.name]] for spec in self._plan]
        units = (slicing.units(record, self._keeps_slices(record)) for record in records)
        streams = self._reader.streams(unit for group in units for unit in group)
        with self._transaction:
            for spec, record in zip(self._plan, records, strict=True):
                self._write_tensor(spec, record, streams)
        self.result.notes += self._transaction.notes

    def _keeps_slices(self, record: Record) -> bool:
        type = self._cast_to if self._cast_to and record.name in self.result.casts else record.type
        return self._partitions is None and slicing.keeps_slices(record, type, self.result.format)

    def _write_tensor(
        self, spec: Spec, record: Record, streams: Iterator[tuple[Record, Stream]]
    ) -> None:
        cast, is_sliced = Cast(spec.type), self._keeps_slices(record)
        for unit in slicing.units(record, is_sliced):
            _, stream = next(streams)
            if spec.name == GRAPH_KEY and self._new_graph is not None:
                stream = as_stream(GRAPH_KEY, self._new_graph)
            elif stream.type is not spec.type:
                stream = cast.stream(stream)
            if is_sliced:
                self._transaction.put(spec.name, stream, spec.shape, unit.entries[0].extent)
            else:
                self._put_whole(spec, stream)
        if count := sum(cast.overflows):
            self.result.overflows[record.name] = count
        if count := sum(cast.underflows):
            self.result.underflows[record.name] = count

    def _put_whole(self, spec: Spec, stream: Stream) -> None:
        can_be_cut = spec.shape and spec.shape[0] > 1 and 0 not in spec.shape
        if self._partitions and self._partitions > 1 and can_be_cut:
            if spec.type.joinable:
                slices = slicing.partition(spec.shape, self._partitions)
                self._transaction.put_cut(spec.name, stream, spec.shape, slices)
                return
            note = f"{spec.type.name} tensors stay whole, since TensorFlow cannot join their slices"
            if note not in self.result.notes:
                self.result.notes.append(note)
        self._transaction.put(spec.name, stream)


def _warn(result: Conversion, cast_to: DataType | None) -> None:
    type_name = cast_to.name if cast_to else ""
    for counts, what in (result.overflows, "overflow"), (result.underflows, "become zero in"):
        if counts:
            message = f"{sum(counts.values()):,} values {what} {type_name}, in {some(list(counts))}"
            warn(message)
    for problem in result.lost:
        warn(f"skipped as damaged: {problem}")
