"""`show` and `stats`: a look at the values."""

import re
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import click

import bundle
from bundle.cli.options import choice_options, json_option, storage_option, threads_option
from bundle.cli.terminal import printable, progress_bar, say, say_json, say_table, shape_text
from bundle.errors import some
from bundle.graph.paths import ATTRIBUTES, VARIABLE
from bundle.reading.checkpoint import Checkpoint, Tensor, model_of

_EDGE = 3
_READ_WHOLE = 64 << 20
_BARS = " ▁▂▃▄▅▆▇█"


def _parse_index(text: str) -> tuple[Any, ...]:
    def item(part: str) -> Any:
        if part in ("...", "None"):
            return ... if part == "..." else None
        numbers = [int(number) if number.strip() else None for number in part.split(":", 2)]
        return slice(*numbers) if ":" in part else int(part)

    try:
        inner = text.strip().removeprefix("[").removesuffix("]").rstrip(", ")
        return tuple(item(part.strip()) for part in inner.split(","))
    except ValueError:
        raise ValueError(f"{text!r} is not an index such as 0, 10:20 or '...,::2'") from None


def _edges(tensor: Tensor, index: tuple[slice, ...] = ()) -> Any:
    """The corners that numpy's summary shows, so that a huge tensor need not be in memory."""
    import numpy as np

    axis = len(index)
    if axis == tensor.ndim:
        return tensor[index]
    if tensor.shape[axis] <= 2 * _EDGE:
        return _edges(tensor, (*index, slice(None)))
    ends = slice(_EDGE + 1), slice(-_EDGE, None)
    return np.concatenate([_edges(tensor, (*index, end)) for end in ends], axis)


def _called(checkpoint: Checkpoint, name: str) -> list[Tensor]:
    """The tensors that `ls` prints under a name: a key, a variable, a path or a weight's name."""
    if name in checkpoint:
        return [checkpoint[name]]
    weight_names = model_of(checkpoint).weight_names

    def names(tensor: Tensor) -> Iterator[str | None]:
        yield from (tensor.name, tensor.name.removesuffix(ATTRIBUTES + VARIABLE))
        yield from (tensor.variable_name, tensor.object_path, weight_names.get(tensor.name))

    return [t for t in checkpoint.values() if name in (printable(n) for n in names(t) if n)]


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, complex):
        return [value.real, value.imag]
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    return value if isinstance(value, int | float) else repr(value)


# Unknown options pass, so that an index may start with a minus.
@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("path")
@click.argument("name")
@click.argument("index", required=False)
@click.option("--all", "everything", is_flag=True, help="Print every value, however many.")
@choice_options
@json_option
@storage_option
def show(
    path: str, name: str, index: str | None, everything: bool, as_json: bool, **options: Any
) -> None:
    """Print a tensor, or the part at a numpy INDEX such as 0:2,-1. NAME[INDEX] works too."""
    import numpy as np

    with bundle.open(path, **options) as checkpoint:
        attached = re.fullmatch(r"(.+)(\[.*\])", name)
        if attached and index is None and not _called(checkpoint, name):
            name, index = attached.groups()
        found = _called(checkpoint, name) or [checkpoint[name]]
        if len(found) > 1:
            raise ValueError(f"{name!r} could mean {some([tensor.name for tensor in found])}")
        tensor, threshold = found[0], sys.maxsize if everything else 1000
        if index is not None:
            wanted = _parse_index(index)
            values = tensor[wanted if ... in wanted else (*wanted, ...)]
        elif tensor.nbytes > _READ_WHOLE and not (everything or as_json):
            values, threshold = _edges(tensor), 0
        else:
            values = tensor.read()
    shape = tensor.shape if index is None else values.shape
    if as_json:
        head = {"name": name, "dtype": tensor.dtype_name, "shape": shape}
        say_json({**head, "values": _plain(values.tolist())})
        return
    where = "" if index is None else f"[{index.strip('[]')}]"
    text = np.array2string(values, threshold=threshold, edgeitems=_EDGE, floatmode="unique")
    say(f"{name}{where}  {tensor.dtype_name} {shape_text(shape)}", *text.split("\n"))


@click.command()
@click.argument("path")
@click.argument("globs", nargs=-1)
@choice_options
@json_option
@threads_option
@storage_option
def stats(
    path: str, globs: tuple[str, ...], include: tuple[str, ...], as_json: bool, **options: Any
) -> None:
    """Summarise the values of each numeric tensor, or of those whose key matches GLOBS."""
    globs += include
    with progress_bar(path) as progress:
        found = bundle.stats(path, include=globs, progress=progress, **options)
    if globs and not found:
        raise ValueError(f"no numeric tensor in {path} matches {some(globs)}")
    if as_json:
        say_json({"tensors": [{"name": name, **asdict(s)} for name, s in found.items()]})
        return
    rows = [["NAME", "MIN", "MAX", "MEAN", "STD", "NAN", "INF", "ZERO", "HISTOGRAM", ""]]
    for name, s in found.items():
        numbers = ("-" if x is None else f"{x:.4g}" for x in (s.min, s.max, s.mean, s.std))
        counts = (f"{count:,}" for count in (s.nan, s.inf, s.zero))
        # Rounded up, so that a single outlier shows.
        bars = "".join(_BARS[-(-8 * count // max(s.histogram))] for count in s.histogram)
        rows.append([name, *numbers, *counts, bars, "<- not finite" if s.nan or s.inf else ""])
    say_table(rows, right=range(1, 8))
