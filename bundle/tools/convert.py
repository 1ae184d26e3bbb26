"""Copying tensors into another format, choosing, renaming and casting them on the way."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from bundle import dtypes
from bundle.dtypes import DataType
from bundle.errors import BundleError, some
from bundle.format.records import Record
from bundle.format.stream import Stream
from bundle.globs import Globs
from bundle.graph import editing
from bundle.graph.paths import GRAPH_KEY
from bundle.storage.paths import PathLike, StorageOptions
from bundle.tools.destinations import Destination
from bundle.tools.planning import Naming, Renames
from bundle.tools.sources import Source, open_source
from bundle.tools.verify import Problem
from bundle.work import Meter, Progress
from bundle.writing.values import as_stream


@dataclass
class Conversion:
    """What `convert` did, or would do."""

    format: str
    names: dict[str, str] = field(default_factory=dict)
    """The new name of each tensor that is written, by its old one."""
    casts: dict[str, str] = field(default_factory=dict)
    """The new type of each tensor that is cast, by its old name."""
    dropped: list[str] = field(default_factory=list)
    """The tensors that were left out on purpose."""
    lost: list[Problem] = field(default_factory=list)
    """The damage that `skip_damaged` went around."""
    overflows: dict[str, int] = field(default_factory=dict)
    """How many values the new type cannot hold, by the tensor's old name."""
    notes: list[str] = field(default_factory=list)
    nbytes: int = 0


def convert(
    source: PathLike,
    destination: PathLike,
    *,
    format: Literal["v2", "v1", "safetensors", "npz"] | None = None,
    include: Globs = (),
    exclude: Globs = (),
    strip_optimizer: bool = False,
    rename: Renames = (),
    names: Literal["key", "path", "variable"] = "key",
    cast: DTypeLike | None = None,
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
    """Stream a checkpoint, a `.safetensors` or a `.npz` file into any of these.

    `include` and `exclude` are globs. `names` chooses what tensors are called, and then `rename`
    applies its pairs of regular expression and replacement in turn. `cast` changes the type of
    floating-point tensors. `skip_damaged` keeps what is intact. Overflow and loss also warn.
    """
    naming, cast_to = Naming(include, exclude, strip_optimizer, rename, names), _float_type(cast)
    output = Destination(
        destination,
        format,
        overwrite,
        max_shard_size,
        durable,
        update_state,
        threads,
        storage_options,
    )
    result = Conversion(output.format or "")
    with open_source(source, storage_options, threads) as opened:
        errors: list[BundleError] = []
        stored = {r.name: r for r in opened.records(errors.append)}
        for error in () if skip_damaged else errors:
            if not error.tensors or any(map(naming.wants, error.tensors)):
                raise error
        passes = skip_damaged + (not dry_run)
        meter = Meter(progress, lambda: passes * sum(record.nbytes for record in stored.values()))
        if skip_damaged:
            errors += opened.findings(list(stored.values()), meter)
            result.lost = [Problem._of(error) for error in errors]
        graph = _plan(result, opened, stored, naming, output, errors)
        originals = {new: stored[old] for old, new in result.names.items()}
        records = [
            old._replace(
                name=new, type=cast_to if cast_to and old.type.kind == "float" else old.type
            )
            for new, old in originals.items()
        ]
        output.check(records, {new: old for old, new in result.names.items()})
        result.nbytes = sum(record.nbytes for record in records)
        for record in records:
            if record.type is not originals[record.name].type:
                result.casts[originals[record.name].name] = record.type.name
        renamed = any(old != new for old, new in result.names.items())
        if (result.dropped or result.lost or result.casts or renamed) and output.is_in_saved_model:
            raise ValueError(
                f"{output.shown!r} are a SavedModel's variables, which TensorFlow loads only with"
                " all their names and types: write the result elsewhere"
            )

        def produce(ordered: Sequence[Record]) -> Iterator[Stream]:
            streams = opened.streams(originals[record.name] for record in ordered)
            for record, stream in zip(ordered, streams, strict=True):
                if graph is not None and record.name == GRAPH_KEY:
                    stream = as_stream(GRAPH_KEY, graph)
                elif stream.type is not record.type:
                    stream = _cast(stream, record, originals[record.name].name, result.overflows)
                yield stream

        if not dry_run:
            output.write(records, produce, meter)
        meter.finish()
    _warn(result, cast_to)
    return result


def _float_type(cast: DTypeLike | None) -> DataType | None:
    if cast is None:
        return None
    type = dtypes.BY_NAME.get(cast) if isinstance(cast, str) else dtypes.from_numpy(np.dtype(cast))
    if type is None or type.kind != "float":
        floats = ", ".join(type.name for type in dtypes.TYPES if type.kind == "float")
        raise ValueError(f"cannot cast to {cast!r}; the floating-point types are {floats}")
    return type


def _plan(
    result: Conversion,
    source: Source,
    stored: dict[str, Record],
    naming: Naming,
    output: Destination,
    errors: list[BundleError],
) -> bytes | None:
    """Fill in the names. Returns the new object graph, if the stored one has to change."""
    lost = {name for error in errors for name in error.tensors}
    intact = dict.fromkeys(name for name in stored if name not in lost)
    if errors and not intact:
        raise errors[0]
    has_graph = GRAPH_KEY in intact
    intact.pop(GRAPH_KEY, None)
    result.names = naming.targets(intact, source.reader if has_graph else None, result.notes)
    graph = None
    if has_graph and not output.is_checkpoint:
        result.notes.append(
            f"the object graph is left out, since {output.format} has no use for it"
        )
    elif has_graph and not naming.exclude.matches(GRAPH_KEY):
        unchanged = not errors and result.names == {name: name for name in intact}
        objects = source.reader.object_graph if source.reader and not unchanged else None
        if objects:
            graph, named = editing.rewrite(objects, sorted(stored), result.names)
            known = source.reader.roles if source.reader else {}
            unnamed = [
                new for old, new in result.names.items() if old in known and new not in named
            ]
            if graph is None:
                result.notes.append("the object graph is left out, since it would name no tensor")
            elif unnamed:
                result.notes.append(
                    f"{some(unnamed)} left the object graph: TensorFlow restores objects only"
                    " from keys that keep their /.ATTRIBUTES/ ending"
                )
        if graph is not None or not objects:
            result.names[GRAPH_KEY] = GRAPH_KEY
    result.dropped = [name for name in stored if name not in result.names and name not in lost]
    return graph


def _cast(stream: Stream, record: Record, name: str, overflows: dict[str, int]) -> Stream:
    dtype = record.type.dtype
    with np.errstate(all="ignore"):
        # A type without infinity and NaN keeps its largest value instead.
        largest = float(np.array(np.inf).astype(dtype))

    def chunks() -> Iterator[NDArray[Any]]:
        count = 0
        for chunk in stream.chunks():
            with np.errstate(all="ignore"):
                # ml_dtypes cannot cast between all of its own types.
                wide = chunk.astype(np.float32) if stream.type.extended else chunk
                cast = wide.astype(dtype)
                odd = ~(np.abs(wide) <= largest) if np.isfinite(largest) else ~np.isfinite(cast)
                before, after = wide[odd], cast[odd].astype(np.float64)
                kept = (before == after) | (np.isnan(before) & np.isnan(after))
                count += int(np.count_nonzero(~kept))
            yield cast
        if count:
            overflows[name] = count

    return Stream(record.type, record.shape, record.nbytes, chunks)


def _warn(result: Conversion, cast_to: DataType | None) -> None:
    if result.overflows and cast_to:
        count, where = sum(result.overflows.values()), some(list(result.overflows))
        warnings.warn(f"{count:,} values overflow {cast_to.name}, in {where}", stacklevel=3)
    for problem in result.lost:
        warnings.warn(f"skipped as damaged: {problem}", stacklevel=3)
