"""The list of formats. A new one is added here, and nowhere else."""

from bundle.formats.base import Format
from bundle.formats.graph import Graph
from bundle.formats.keras.archive import KerasArchive
from bundle.formats.keras.hdf5 import Hdf5
from bundle.formats.npz import Npz
from bundle.formats.safetensors import Safetensors
from bundle.formats.v1.format import V1
from bundle.formats.v2.format import V2

FORMATS: dict[str, type[Format]] = {
    format.name: format for format in (V2, V1, Safetensors, Npz, Hdf5, KerasArchive, Graph)
}

WRITABLE = {name: format.output for name, format in FORMATS.items() if format.output}


def by_content(head: bytes) -> str | None:
    """The format of a file that begins with these bytes."""
    return next((name for name, format in FORMATS.items() if format.recognises(head)), None)


def by_ending(name: str) -> str | None:
    """The format that a file's name promises."""
    name = name.lower()
    return next((f.name for f in FORMATS.values() if name.endswith(f.endings)), None)
