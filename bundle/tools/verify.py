"""Checking a whole checkpoint, and reporting all that is wrong with it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Self

import numpy as np

from bundle.errors import DAMAGE, BundleError, CheckpointNotFoundError, CorruptError
from bundle.format.records import Record
from bundle.graph.paths import GRAPH_KEY
from bundle.reading.damage import Damage
from bundle.reading.reader import Reader, with_one_version
from bundle.storage.paths import PathLike, StorageOptions
from bundle.tools import checks
from bundle.work import Meter, Progress

CheckValues = Callable[[Reader, Iterator[Record], Damage], None]


@dataclass(frozen=True)
class Problem:
    """One finding. `tensors` are all that it affects, and `tensor` is the first of them."""

    kind: str
    message: str
    file: str | None
    tensor: str | None
    tensors: tuple[str, ...] = field(repr=False)

    @classmethod
    def _of(cls, error: BundleError) -> Self:
        return cls(error.kind, str(error), error.file, error.tensor, tuple(error.tensors))

    def __str__(self) -> str:
        return self.message


@dataclass
class Report:
    """What `verify` found. It is true if the checkpoint is intact; warnings do no harm."""

    prefix: str
    problems: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    num_tensors: int = 0
    nbytes: int = 0

    @property
    def ok(self) -> bool:
        """Whether there is no problem."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(
    path: PathLike,
    *,
    finite: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
) -> Report:
    """Check a checkpoint's index, slices, checksums and graphs, in bounded memory.

    Damage is reported and not raised. With `finite=True`, NaN and infinity are problems too.
    """

    def check_values(reader: Reader, records: Iterator[Record], damage: Damage) -> None:
        def listed() -> Iterator[Record]:
            return reader.catalog.scan(on_damage=lambda error: None)

        def floats() -> Iterator[Record]:
            return (
                (r for r in listed() if r.type.kind in ("float", "complex")) if finite else iter(())
            )

        meter = Meter(progress, lambda: sum(r.nbytes for rs in (listed(), floats()) for r in rs))
        reader.arrays.check(records, damage, meter)
        for record, stream in reader.arrays.streams(floats()):
            with suppress(*DAMAGE):  # It has been noted.
                if count := sum(np.count_nonzero(~np.isfinite(c)) for c in stream.chunks()):
                    size = prod(record.shape)
                    reason = f"{record.name!r} has NaN or infinity in {count:,} of {size:,} values"
                    error = CorruptError(reason, kind="non-finite")
                    damage.add(error.at(reader.location.prefix, record.name))
            meter.advance(record.nbytes)
        meter.finish()

    return examine(path, storage_options, check_values, threads)


def examine(
    path: PathLike, options: StorageOptions, check_values: CheckValues, threads: int | None = None
) -> Report:
    """`verify`, with the reading of the values left to the caller."""
    try:
        return with_one_version(path, options, partial(_examine, check_values), threads=threads)
    except (*DAMAGE, CheckpointNotFoundError) as error:
        # Data files without their index are what is left of a checkpoint.
        if isinstance(error, CheckpointNotFoundError) and error.kind != "missing-file":
            raise
        return Report(str(path), [Problem._of(error)])


def _examine(check_values: CheckValues, reader: Reader) -> Report:
    report, damage = Report(reader.location.prefix), Damage()

    def counted() -> Iterator[Record]:
        for record in reader.catalog.scan(damage.add):
            report.num_tensors += 1
            report.nbytes += record.nbytes
            yield record

    reader.hold()
    check_values(reader, counted(), damage)
    is_listed = all(error.tensors for error in damage.errors)
    errors = reader.arrays.pieces.explain(damage)
    # What could not be read cannot be compared with a graph, and has its finding already.
    comparable = is_listed and not any(GRAPH_KEY in error.tensors for error in errors)
    errors += checks.graph_problems(reader, comparable)
    report.problems = [Problem._of(error) for error in errors]
    report.warnings = [Problem._of(error) for error in checks.harmless_findings(reader)]
    return report
