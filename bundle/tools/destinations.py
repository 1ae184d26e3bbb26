"""Where the whole-checkpoint jobs write: a checkpoint, a safetensors file or a numpy archive."""

import io
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bundle.errors import some
from bundle.format import filenames, safetensors, v1
from bundle.format.records import Record
from bundle.format.stream import Stream
from bundle.reading.location import Location, checkpoints_in
from bundle.storage.base import Folder, Sink
from bundle.storage.paths import PathLike, StorageOptions, resolve
from bundle.work import Meter
from bundle.writing import values
from bundle.writing.staging import replacing
from bundle.writing.writer import Writer, create, write_all

FORMATS = ("v2", "v1", "safetensors", "npz")

Produce = Callable[[Sequence[Record]], Iterable[Stream]]
"""Gives the values of the records to write, in the order that the destination chose."""

_FOREIGN_SUFFIX = re.compile(r"\.(?:h5|hdf5|keras|pt|pth|pb|onnx|npy|pkl|zip|tar|gz|tgz)$")
# In a zip these would be cut short, or be unpacked outside the folder.
_UNSAFE_MEMBER = re.compile(r"^/|^[a-zA-Z]:|(?:^|/)\.\./|[\\\0]")


@dataclass
class Destination:
    """A path and a format, checked before any work is done."""

    path: PathLike
    format: str | None
    overwrite: bool
    max_shard_size: int | str | None
    durable: bool
    update_state: bool
    threads: int | None
    storage_options: StorageOptions

    def __post_init__(self) -> None:
        self._folder, self._name = resolve(self.path, self.storage_options)
        self.shown = self._folder.join(self._name)
        if self.format is None:
            if foreign := _FOREIGN_SUFFIX.search(self._name.lower()):
                raise ValueError(
                    f"{foreign[0]} files cannot be written. Name a prefix, a .safetensors or a"
                    " .npz file, or choose with --format"
                )
            self.format = suffix_format(self._name) or "v2"
        if self.format not in FORMATS:
            raise ValueError(f"the format must be one of {some(FORMATS)}, not {self.format!r}")
        if self.is_checkpoint:
            self._writer()
        elif self.max_shard_size is not None or self.update_state:
            raise ValueError(f"a {self.format} file has neither shards nor a state file")
        elif not self._name or self._folder.kind(self._name) == "folder":
            raise ValueError(f"{self.shown!r} is a folder, and a file's name is needed")
        check_place(self._folder, self._name, self.is_checkpoint, self.overwrite)

    @property
    def is_checkpoint(self) -> bool:
        """Whether it is in one of TensorFlow's formats."""
        return self.format in ("v1", "v2")

    @property
    def is_in_saved_model(self) -> bool:
        """Whether it is the variables of a SavedModel, whose graph fixes what they must be."""
        return (
            self.is_checkpoint
            and Location(self._folder, self._name, "v2", ()).graph_file is not None
        )

    def _writer(self) -> Writer:
        return create(
            self.path,
            format="v1" if self.format == "v1" else "v2",
            max_shard_size=self.max_shard_size,
            durable=self.durable,
            update_state=self.update_state,
            threads=self.threads,
            storage_options=self.storage_options,
        )

    def check(self, records: Sequence[Record], keys: Mapping[str, str] = {}) -> None:
        """Refuse the tensors that the format cannot hold; by their `keys`, if they are renamed."""
        names = {record.name for record in records}
        for record in records:
            values.as_key(record.name)
        if unfit := [record for record in records if not self._holds_type(record)]:
            types = ", ".join(sorted({record.type.name for record in unfit}))
            floats = [record.type.kind == "float" for record in unfit]
            fixes = ["--cast float32"] * any(floats) + ["--exclude"] * (not all(floats))
            shown = [keys.get(record.name, record.name) for record in unfit]
            raise ValueError(
                f"the {self.format} format cannot hold {types}: {some(shown)}."
                f" Use {' and '.join(fixes)}"
            )
        if unfit_names := sorted(name for name in names if not self._holds_name(name, names)):
            raise ValueError(
                f"the {self.format} format cannot hold the names {some(unfit_names)}. Use --rename"
            )

    def _holds_type(self, record: Record) -> bool:
        type = record.type
        if self.format == "npz":
            return bool(type.width) and not type.extended and type.kind != "quantised"
        if self.format == "safetensors":
            return type.name in safetensors.CODES
        return self.format == "v2" or type.name in v1.VALUE_FIELDS

    def _holds_name(self, name: str, names: set[str]) -> bool:
        if self.is_checkpoint:
            return True
        if re.search("[\ud800-\udfff]", name):
            return False
        if self.format == "safetensors":
            return name != safetensors.METADATA
        # numpy would answer for "a.npy" with the member of "a".
        shadowed = name.endswith(".npy") and name.removesuffix(".npy") in names
        return not shadowed and not _UNSAFE_MEMBER.search(name)

    def write(self, records: Sequence[Record], produce: Produce, meter: Meter) -> None:
        """Stream tensors that `check` has passed, and commit them in one step."""
        if self.format == "safetensors":
            # The widest first, so that every tensor is aligned.
            records = sorted(records, key=lambda record: -record.type.width)
        named = zip((record.name for record in records), produce(records), strict=True)
        if self.is_checkpoint:
            write_all(self._writer(), named, meter)
            return
        with replacing(self._folder, self._name, self.durable) as sink:
            if self.format == "safetensors":
                sink.write(safetensors.encode_header(records))
                for _, stream in named:
                    _copy(stream, sink.write, meter)
            else:
                _write_npz(named, sink, meter)
        meter.finish()


def check_place(folder: Folder, name: str, is_checkpoint: bool, overwrite: bool) -> None:
    """Refuse a path that would replace something unasked, or that would not open the result."""
    path, kind = folder.join(name), folder.kind(name) if name else "folder"
    has_index = is_checkpoint and folder.kind(filenames.index(name)) == "file"
    if is_checkpoint and not has_index:
        if filenames.COMPANION.search(name) or (kind == "file" and suffix_format(name)):
            raise ValueError(f"{path!r} is the name of a file, and a prefix is needed")
        inner = folder.child(name) if name else folder
        if kind == "folder" and (
            checkpoints_in(inner) or any(map(inner.kind, filenames.SAVED_MODELS))
        ):
            raise FileExistsError(
                f"{path!r} is a folder that holds a checkpoint. Name a prefix in it, such as"
                f" {inner.join('model')!r}, with --force to replace one"
            )
    if not overwrite and (has_index or kind == "file"):
        raise FileExistsError(f"{path!r} exists already. Use --force to replace it")


def suffix_format(name: str) -> str | None:
    """The format other than TensorFlow's that a name asks for."""
    return next((f for f in ("safetensors", "npz") if name.lower().endswith(f".{f}")), None)


def _copy(stream: Stream, write: Callable[[memoryview], object], meter: Meter) -> None:
    for chunk in stream.chunks():
        write(chunk.view(np.uint8).data)
        meter.advance(chunk.nbytes)


class _SinkObject(io.RawIOBase):
    """A sink as zipfile wants it. It cannot seek, so sizes go after each member."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def write(self, data: Any) -> int:
        self._sink.write(data)
        return len(data)


def _write_npz(named: Iterable[tuple[str, Stream]], sink: Sink, meter: Meter) -> None:
    with zipfile.ZipFile(_SinkObject(sink), "w") as archive:
        for name, stream in named:
            header = {"descr": stream.type.dtype.str, "fortran_order": False, "shape": stream.shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                _copy(stream, member.write, meter)
