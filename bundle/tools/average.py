"""The mean of several checkpoints of one model."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from math import prod
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from bundle.errors import some
from bundle.format.records import Record
from bundle.format.stream import Cursor, Stream
from bundle.graph.paths import GRAPH_KEY
from bundle.reading.arrays import READ_AHEAD
from bundle.storage.paths import PathLike, StorageOptions
from bundle.tools.destinations import Destination
from bundle.tools.sources import Source, open_source, several
from bundle.work import Meter, Progress

_STEP = 1 << 18
_WIDER = {"float64": np.longdouble, "complex64": np.complex128, "complex128": np.clongdouble}


def average(
    sources: Iterable[PathLike],
    destination: PathLike,
    *,
    format: Literal["v2", "v1", "safetensors", "npz"] | None = None,
    max_shard_size: int | str | None = None,
    overwrite: bool = True,
    durable: bool = True,
    update_state: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Write the mean of each floating-point tensor, in its own type.

    Counters, strings and the object graph come from the last source.
    """
    paths = several(sources)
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
    with ExitStack() as stack:
        opened = [stack.enter_context(open_source(p, storage_options, threads)) for p in paths]
        listings = [{record.name: record for record in source.records()} for source in opened]
        for source, listing in zip(opened, listings, strict=True):
            _check_alike(source, listing, opened[-1], listings[-1])
        records = [r for r in listings[-1].values() if r.name != GRAPH_KEY or output.is_checkpoint]
        output.check(records)

        def produce(ordered: Sequence[Record]) -> Iterator[Stream]:
            names = [record.name for record in ordered if _is_averaged(record)]
            earlier = [
                source.streams([listing[name] for name in names], READ_AHEAD // len(opened))
                for source, listing in zip(opened[:-1], listings, strict=False)
            ]
            for record, last in zip(ordered, opened[-1].streams(ordered), strict=True):
                yield _mean([*map(next, earlier), last]) if _is_averaged(record) else last

        output.write(records, produce, Meter(progress, lambda: sum(r.nbytes for r in records)))


def _is_averaged(record: Record) -> bool:
    return record.type.kind in ("float", "complex")


def _check_alike(a: Source, in_a: dict[str, Record], b: Source, in_b: dict[str, Record]) -> None:
    for source, other, odd in (a, b, in_a.keys() - in_b), (b, a, in_b.keys() - in_a):
        if odd := odd - {GRAPH_KEY}:
            raise ValueError(f"{other.path} lacks {some(sorted(odd))}, which {source.path} has")
    for name in sorted(in_a.keys() - {GRAPH_KEY}):
        x, y = in_a[name], in_b[name]
        # A vocabulary or an iterator's state may grow in training, and is not averaged.
        if x.type is not y.type or (x.shape != y.shape and x.type.width):
            raise ValueError(
                f"tensor {name!r} is {x.type.name} {list(x.shape)} in {a.path}"
                f" but {y.type.name} {list(y.shape)} in {b.path}"
            )


def _mean(streams: list[Stream]) -> Stream:
    type, size = streams[0].type, prod(streams[0].shape)

    def chunks() -> Iterator[NDArray[Any]]:
        first, *others = cursors = [Cursor(stream.chunks()) for stream in streams]
        for start in range(0, size, _STEP):
            count = min(_STEP, size - start)
            with np.errstate(all="ignore"):
                total: NDArray[Any] = first.take(count).astype(_WIDER.get(type.name, np.float64))
                for cursor in others:
                    total += cursor.take(count).astype(total.dtype)
                mean = (total / len(streams)).astype(type.dtype)
            yield mean
        for cursor in cursors:
            cursor.finish()

    return streams[0]._replace(chunks=chunks)
