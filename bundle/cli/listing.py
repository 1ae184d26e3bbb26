"""`ls` and `info`: what a checkpoint holds, without reading its values."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from math import prod
from typing import Any

import click

import bundle
from bundle.cli.options import (
    choice_options,
    globs_argument,
    json_option,
    path_argument,
    storage_option,
)
from bundle.cli.terminal import complain, say, say_json, say_table
from bundle.errors import some
from bundle.formats.filenames import natural
from bundle.globs import Matcher
from bundle.reading.checkpoint import pieces_of, view_of
from bundle.reading.display import counted, shape_text, size_text, spec_text
from bundle.reading.groups import Group, Line
from bundle.reading.summary import Item, Summary, Total, scope_of

_OUTLINE_DEPTH, _OUTLINE_LINES = 4, 24


def _as_json(totals: dict[str, Total]) -> dict[str, dict[str, int]]:
    return {name: total._asdict() for name, total in totals.items()}


def _item_json(item: Item) -> dict[str, Any]:
    record = item.record
    return {
        "name": item.name,
        "dtype": record.type.name,
        "shape": record.shape,
        "size": prod(record.shape),
        "nbytes": record.nbytes,
        "variable_name": item.variable_name,
        "object_path": item.object_path,
        "is_optimizer_state": item.is_optimizer_state,
        "kind": item.kind,
        "pieces": [piece._asdict() for piece in pieces_of(record)],
    }


def _summarise(checkpoint: "bundle.Checkpoint") -> Summary:
    summary = Summary.of(view_of(checkpoint))
    while summary.problems:
        complain(f"variable names are not shown. {summary.problems.pop()}")
    for note in summary.notes:
        complain(f"note: {note}")
    return summary


@click.command()
@path_argument("path")
@globs_argument
@click.option("--tree", is_flag=True, help="Group names by their parts, with a size for each.")
@click.option("--depth", type=click.IntRange(min=1), help="Show only this many levels of the tree.")
@click.option("--fold", is_flag=True, help="Show layers that are alike once, with their count.")
@click.option("--long", "-l", is_flag=True, help="Add shards, offsets, checksums and slices.")
@choice_options
@json_option
@storage_option
def ls(
    path: str,
    globs: tuple[str, ...],
    tree: bool,
    depth: int | None,
    fold: bool,
    long: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """List a checkpoint's tensors.

    GLOBS choose them by key, variable name or object path.
    """
    tree = tree or fold or depth is not None
    if tree and long:
        raise click.UsageError("Choose one of --tree and --long.")
    with bundle.open(path, **options) as checkpoint:
        summary = _summarise(checkpoint)
    admits = Matcher(globs).admits
    summary.items = [i for i in summary.items if admits(i.name, i.variable_name, i.object_path)]
    if globs and not summary.items:
        raise ValueError(f"no tensor in {summary.prefix} matches {some(globs)}")
    if as_json:
        head = {"prefix": summary.prefix, "format": summary.format}
        tensors = list(map(_item_json, summary.items))
        say_json({**head, "tensors": tensors, **_as_json(summary.totals)})
        return
    if tree:
        say_table(_tree(summary.tree.lines(depth, fold)), right=[3])
    else:
        say_table(_table(summary.in_natural_order, long), right=[3, 4, 5] if long else [3])
    say("", *(f"{part}: {total}" for part, total in summary.telling_totals.items()))


def _table(items: list[Item], long: bool) -> Iterator[list[str]]:
    named = any(item.variable_name for item in items)
    more = ["SHARD", "OFFSET", "CRC32C"] * long + ["VARIABLE"] * named
    yield ["NAME", "TYPE", "SHAPE", "SIZE", *more]
    for item in items:
        cells, variable = [item.name, *item.cells], [item.variable_name or ""] * named
        if not long:
            yield cells + variable
            continue
        pieces = pieces_of(item.record)
        places = [
            [str(p.shard_id), str(p.offset), "-" if p.crc32c is None else f"{p.crc32c:08x}"]
            for p in pieces
        ]
        if [piece.shape for piece in pieces] == [item.record.shape]:
            yield cells + places[0] + variable
            continue
        yield [*cells, "", "", "", *variable]
        for piece, place in zip(pieces, places, strict=True):
            extent = ", ".join(f"{start}:{start + length}" for start, length in piece.extent)
            size = size_text(piece.size)
            yield [f"  [{extent}]", "", shape_text(piece.shape), size, *place, *[""] * named]


def _tree(lines: Iterable[Line[Item]], indent: int = 0) -> Iterator[list[str]]:
    for level, label, repeats, group, is_example in lines:
        name, item = "  " * (indent + level) + label, group.leaf
        size = f"{repeats:,} x " * (repeats > 1) + size_text(group.nbytes)
        variable = (item.variable_name or "") if item else scope_of(group)
        if variable and is_example:
            variable = f"e.g. {variable}"
        if item:
            yield [name, *item.cells[:2], size, variable]
        else:
            yield [f"{name}/", "", counted(group.tensors, "tensor"), size, variable]


@click.command()
@path_argument("path")
@choice_options
@json_option
@storage_option
def info(path: str, as_json: bool, **options: Any) -> int:
    """Summarise a checkpoint or a model."""
    try:
        checkpoint = bundle.open(path, **options)
    except bundle.CheckpointNotFoundError as error:
        if error.kind != "no-values":
            raise
        complain(f"note: {error}")
        checkpoint = bundle.open(path, **{**options, "constants": True})
    with checkpoint:
        summary = _summarise(checkpoint)
        facts = {"prefix": summary.prefix, "format": summary.format, "shards": summary.shards}
        if as_json:
            say_json({**facts, **_as_json(summary.totals), **_model_json(summary)})
        else:
            _say_info(summary, facts)
    for problem in summary.problems:
        complain(str(problem))
    return int(bool(summary.problems))


def _model_json(summary: Summary) -> dict[str, Any]:
    return {
        "types": _as_json(summary.types),
        "other_checkpoints": summary.others,
        "saved_model": summary.saved_model and asdict(summary.saved_model),
        "graphs": [asdict(outline) for outline, _ in summary.graphs],
        "layers": [layer._asdict() for layer in summary.layers],
    }


def _say_info(summary: Summary, facts: dict[str, Any]) -> None:
    rows = facts | summary.telling_totals
    rows |= {f"  {name}": total for name, total in summary.types.items()}
    if summary.others:
        rows["other checkpoints"] = some(sorted(summary.others, key=natural), 20)
    say_table((name, str(value)) for name, value in rows.items())
    if lines := _outline_of(summary.objects):
        say("", "objects")
        say_table(_tree(lines[:_OUTLINE_LINES], indent=1), right=[3])
        if len(lines) > _OUTLINE_LINES:
            say(f"  and {len(lines) - _OUTLINE_LINES:,} more, which `ls --fold` shows")
    for outline, graph in summary.graphs:
        say("", *(_graph_lines(graph) if graph else ["graph"]))
        say(*_outline_lines(outline, with_ends=not (graph and graph.signatures)))
    if summary.layers:
        say("", "layers")
        say_table(["  " * (x.depth + 1) + x.name, x.class_name] for x in summary.layers)


def _outline_of(objects: Group[Item]) -> list[Line[Item]]:
    """As many levels as fit on a screen."""
    lines = list(objects.lines(_OUTLINE_DEPTH, fold=True))
    for depth in range(_OUTLINE_DEPTH - 1, 0, -1):
        if len(lines) > _OUTLINE_LINES:
            lines = [line for line in lines if line.level < depth]
    return lines


def _graph_lines(graph: Any) -> Iterator[str]:
    version = f" (TensorFlow {graph.tensorflow_version})" if graph.tensorflow_version else ""
    yield f"graph tagged {some(graph.tags) or 'with nothing'}{version}"
    for name, signature in graph.signatures.items():
        yield f"  signature {name}"
        for side, specs in ("input ", signature.inputs), ("output", signature.outputs):
            for key, spec in specs.items():
                yield f"    {side} {key}: {spec_text(spec)} ({', '.join(spec.tensor_names)})"
    for asset in graph.assets:
        yield f"  asset {asset.filename}{'' if asset.path else ' (leads out of the folder)'}"
    for saveable in graph.saveables:
        yield f"  saveable {saveable.object_path}: {some(saveable.checkpoint_keys)}"


def _outline_lines(outline: Any, with_ends: bool) -> Iterator[str]:
    if with_ends:
        yield from (f"  input  {name}: {spec_text(s)}" for name, s in outline.inputs.items())
        yield from (f"  output {name} ({op})" for name, op in outline.outputs.items())
    yield "  ops: " + ", ".join(f"{op} {count:,}" for op, count in outline.ops.items())
    if outline.ops_that_touch_files:
        yield "  ops that touch files: " + ", ".join(outline.ops_that_touch_files)
    if outline.ops_that_run_python:
        yield "  ops that run Python: " + ", ".join(outline.ops_that_run_python)
