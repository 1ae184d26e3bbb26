"""`show` and `stats`: a look at the values."""

import re
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import click

import bundle
from bundle.cli.options import (
    choice_options,
    globs_argument,
    json_option,
    path_argument,
    storage_option,
    tensor_names,
    threads_option,
)
from bundle.cli.terminal import progress_bar, say, say_json, say_table
from bundle.errors import some
from bundle.formats.filenames import natural
from bundle.graph.objects import Node, ObjectGraph
from bundle.graph.paths import ATTRIBUTES, GRAPH_KEY, VARIABLE
from bundle.reading.checkpoint import Checkpoint, Tensor, view_of
from bundle.reading.display import histogram_text, number_text, printable, shape_text
from bundle.storage import urls

_EDGE = 3
_READ_WHOLE = 64 << 20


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
    weight_names = view_of(checkpoint).model.weight_names

    def names(tensor: Tensor) -> Iterator[str | None]:
        yield from (tensor.name, tensor.name.removesuffix(ATTRIBUTES + VARIABLE))
        yield from (tensor.variable_name, tensor.object_path, weight_names.get(tensor.name))

    return [t for t in checkpoint.values() if name in (printable(n) for n in names(t) if n)]


def _objects(graph: ObjectGraph, everything: bool) -> Iterator[tuple[str, str]]:
    """Each object once, under its first route. Only `everything` has those that saved nothing."""
    shown: set[Node] = set()
    for saver in graph.nodes:
        node: Node | None = saver if everything or saver.attributes or saver.slots else None
        while node and node not in shown:
            shown.add(node)
            node = node._parent and node._parent[0]

    def saved(node: Node) -> str:
        return ", ".join(a.variable_name or a.name for a in node.attributes)

    yield "OBJECT", "SAVED"
    pending: list[tuple[str, Node | None, str, Node]] = [("", None, "(root)", graph.root)]
    while pending:
        indent, parent, name, node = pending.pop()
        if parent and node._parent != (parent, name):
            yield from [(indent + name, f"-> {node.path or '(root)'}")] * everything
        elif node in shown:
            yield indent + name, saved(node)
            for slot in node.slots:
                yield f"{indent}  slot {slot.name} of {slot.variable.path}", saved(slot.node)
            for edge in sorted(node.children, key=natural, reverse=True):
                pending.append((indent + "  ", node, edge, node[edge]))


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
@path_argument("path")
@click.argument("name", shell_complete=tensor_names)
@click.argument("index", required=False)
@click.option("--all", "everything", is_flag=True, help="Print every value, or every object.")
@choice_options
@json_option
@storage_option
def show(
    path: str, name: str, index: str | None, everything: bool, as_json: bool, **options: Any
) -> None:
    """Print a tensor, or a part of it.

    INDEX is as in numpy, such as 0:2,-1. NAME[INDEX] works too.
    """
    import numpy as np

    with bundle.open(path, **options) as checkpoint:
        is_graph = name == GRAPH_KEY and index is None and not as_json
        if is_graph and (graph := checkpoint.object_graph):
            say_table(_objects(graph, everything))
            return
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
@path_argument("path")
@globs_argument
@choice_options
@json_option
@threads_option
@storage_option
def stats(
    path: str, globs: tuple[str, ...], include: tuple[str, ...], as_json: bool, **options: Any
) -> None:
    """Summarise the values of each numeric tensor.

    GLOBS choose the tensors by name.
    """
    globs += include
    with progress_bar(path) as progress:
        found = bundle.stats(path, include=globs, progress=progress, **options)
    if globs and not found:
        raise ValueError(f"no numeric tensor in {urls.scrubbed(path)} matches {some(globs)}")
    if as_json:
        say_json({"tensors": [{"name": name, **asdict(s)} for name, s in found.items()]})
        return
    rows = [["NAME", "MIN", "MAX", "MEAN", "STD", "NAN", "INF", "ZERO", "HISTOGRAM", ""]]
    for name in sorted(found, key=natural):
        s = found[name]
        numbers, bars = map(number_text, (s.min, s.max, s.mean, s.std)), histogram_text(s.histogram)
        counts = (f"{count:,}" for count in (s.nan, s.inf, s.zero))
        rows.append([name, *numbers, *counts, bars, "<- not finite" if s.nan or s.inf else ""])
    say_table(rows, right=range(1, 8))
