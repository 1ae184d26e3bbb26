"""The public way to write: `save`, `create` and `Writer`."""

import operator
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial as bind
from math import prod
from typing import Any, Literal, Self

from bundle import work
from bundle.dtypes import DataType
from bundle.format import boxes, filenames
from bundle.format.boxes import Box, Shape
from bundle.format.stream import Cursor, Stream
from bundle.storage.paths import PathLike, StorageOptions, is_archive_name, resolve
from bundle.work import Meter, Progress
from bundle.writing import state_file, values
from bundle.writing.contents import Slices
from bundle.writing.outputs import Output, V1Output, V2Output
from bundle.writing.staging import Staging

Format = Literal["v1", "v2"]


class Writer:
    """A checkpoint being written. Leaving its `with` block commits it, unless by an exception.

    Values are written when they are given, so the caller may reuse their memory.
    """

    def __init__(
        self,
        prefix: PathLike,
        *,
        max_shard_size: int | str | None,
        alignment: int,
        durable: bool,
        format: Format,
        update_state: bool,
        partial: bool,
        threads: int | None,
        storage_options: StorageOptions,
    ) -> None:
        self._folder, self._stem = resolve(prefix, storage_options)
        self._max_size = None if max_shard_size is None else values.parse_size(max_shard_size)
        self._alignment, self._threads = operator.index(alignment), work.thread_count(threads)
        self._durable, self._format = durable, format
        self._update_state, self._partial = update_state, partial
        self._check_options()
        self._meter = Meter()
        self._output: Output | None = None
        self._failure: BaseException | None = None
        self._warned: set[str] = set()
        self._lock = threading.Lock()

    def _check_options(self) -> None:
        if self._format not in ("v1", "v2"):
            raise ValueError(f"format must be 'v1' or 'v2', not {self._format!r}")
        if self._alignment < 1:
            raise ValueError(f"alignment must be at least 1, not {self._alignment}")
        if self._format == "v1":
            if self._max_size or self._alignment > 1:
                raise ValueError(
                    "a V1 checkpoint is written as one table, since several files could not be"
                    " replaced in one step: max_shard_size and alignment need format 'v2'"
                )
            is_folder = self._folder.kind(self._stem) == "folder"
            if is_folder or not filenames.can_name_v1(self._stem) or is_archive_name(self._stem):
                raise ValueError(
                    f"a V1 checkpoint is one file, and {self._prefix!r} is the name of something"
                    " else: choose another"
                )
        if self._update_state:
            state_file.read_for_update(self._folder)

    @property
    def _prefix(self) -> str:
        return self._folder.join(self._stem)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            staging = stack.enter_context(Staging(self._folder, self._stem, self._durable))
            if self._format == "v1":
                self._output = V1Output(staging)
            else:
                self._output = V2Output(staging, self._max_size, self._alignment, self._threads)
            stack.callback(self._output.close)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._lock, self._cleanup:
            try:
                if error is None:
                    output = self._open_output()
                    output.contents.check_complete(self._partial)
                    output.commit()
            finally:
                self._output = None
        if error is None and self._update_state:
            state_file.record(self._folder, self._stem, self._durable)

    def _open_output(self) -> Output:
        if self._output is None:
            raise ValueError(f"the writer of {self._prefix!r} works only inside its `with` block")
        if self._failure:
            reason = f"nothing is saved to {self._prefix!r}, because a write failed halfway"
            raise ValueError(reason) from self._failure
        return self._output

    def __setitem__(self, name: str, value: Any) -> None:
        """Write a whole tensor."""
        stream = values.as_stream(name, value)
        self._write(name, stream, stream.shape, None)

    def write_slice(
        self, name: str, block: Any, start: Sequence[int], shape: Sequence[int]
    ) -> None:
        """Write part of a tensor of the full `shape`, with its first element at index `start`.

        The slices of a tensor may come in any order, and must cover it exactly once.
        """
        stream = values.as_stream(name, block)
        full, corner = tuple(map(operator.index, shape)), tuple(map(operator.index, start))
        extent = tuple(zip(corner, stream.shape, strict=False))
        if len(corner) != len(stream.shape) or not boxes.fits(extent, full) or prod(full) >> 63:
            raise ValueError(
                f"tensor {name!r}: a block of shape {list(stream.shape)} at {list(corner)}"
                f" does not fit into {list(full)}"
            )
        if stream.shape == full:
            self._write(name, stream, full, None)
            return
        if not all(full):
            # TensorFlow has no empty slices, so an empty tensor is stored whole, and once.
            if values.as_key(name) not in self._open_output().contents.whole:
                self._write(name, stream._replace(shape=full), full, None)
            return
        if self._format == "v2" and not stream.type.joinable and name not in self._warned:
            self._warned.add(name)
            warn_unjoinable(name, stream.type)
        self._write(name, stream, full, extent)

    def _write(self, name: str, stream: Stream, shape: Shape, extent: Box | None) -> None:
        with self._lock:
            self._put(self._open_output(), name, stream, shape, extent)

    def _put(
        self, output: Output, name: str, stream: Stream, shape: Shape, extent: Box | None
    ) -> None:
        key, type = values.as_key(name), stream.type
        output.contents.check_new(key, type, shape, extent)
        longest = output.longest(name, type)
        if extent and not boxes.volume(extent):
            output.contents.sliced.setdefault(key, Slices(type, shape))
            return
        try:
            if longest is None or prod(stream.shape) <= longest:
                output.put(key, shape, extent, stream, self._meter)
                return
            cursor = Cursor(stream.chunks())
            for box in boxes.cut(extent or boxes.whole(shape), longest):
                output.contents.check_new(key, type, shape, box)
                count = boxes.volume(box)
                piece = Stream(
                    type, boxes.shape_of(box), count * type.width, bind(cursor.parts, count)
                )
                output.put(key, shape, box, piece, self._meter)
            cursor.finish()
        except BaseException as error:
            self._failure = error
            raise


def warn_unjoinable(name: str, type: DataType) -> None:
    """Say that TensorFlow will not be able to read a sliced tensor whole."""
    warnings.warn(
        f"TensorFlow cannot join slices of {type.name}, so it will not restore {name!r} whole",
        stacklevel=3,
    )


def create(
    prefix: PathLike,
    *,
    max_shard_size: int | str | None = None,
    alignment: int = 1,
    durable: bool = True,
    format: Format = "v2",
    update_state: bool = False,
    partial: bool = False,
    threads: int | None = None,
    storage_options: StorageOptions = None,
) -> Writer:
    """Write a checkpoint a tensor or a slice at a time, in a `with` block.

    The options are those of `save`. `partial=True` allows gaps between slices, in a checkpoint
    that is one worker's part of a later `merge`.
    """
    return Writer(
        prefix,
        max_shard_size=max_shard_size,
        alignment=alignment,
        durable=durable,
        format=format,
        update_state=update_state,
        partial=partial,
        threads=threads,
        storage_options=storage_options,
    )


def save(
    prefix: PathLike,
    tensors: Mapping[str, Any],
    *,
    max_shard_size: int | str | None = None,
    alignment: int = 1,
    durable: bool = True,
    format: Format = "v2",
    update_state: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Save array-likes, or tensors of an open checkpoint. What was at `prefix` is replaced at once.

    `max_shard_size` (bytes, or text such as `"2GB"`) spreads the values over several files.
    `alignment` starts each at a multiple of that many bytes. `durable=False` does not wait for
    the disk. `update_state=True` records the prefix in the folder's `checkpoint` file.
    """
    items = values.items_of(tensors)
    writer = create(
        prefix,
        max_shard_size=max_shard_size,
        alignment=alignment,
        durable=durable,
        format=format,
        update_state=update_state,
        threads=threads,
        storage_options=storage_options,
    )
    meter = Meter(progress, lambda: sum(values.size_of(*item) for item in tensors.items()))
    write_all(writer, items, meter)


def write_all(writer: Writer, items: Iterable[tuple[str, Any]], meter: Meter) -> None:
    """Write whole tensors and commit them."""
    writer._meter = meter
    with writer:
        output = writer._open_output()
        for name, value in items:
            stream = values.as_stream(name, value)
            writer._put(output, name, stream, stream.shape, None)
    meter.finish()
