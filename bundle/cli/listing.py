"""`ls` and `info`: what a checkpoint holds, without reading its values."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import click

import bundle
from bundle.cli.options import choice_options, json_option, storage_option
from bundle.cli.terminal import complain, counted, say, say_json, say_table, shape_text, size_text
from bundle.errors import DAMAGE, some
from bundle.globs import Matcher
from bundle.graph.paths import GRAPH_KEY
from bundle.reading.checkpoint import Checkpoint, Tensor, others_beside

Row = dict[str, Any]


def _rows(checkpoint: Checkpoint) -> list[tuple[Tensor, Row]]:
    has_roles = True
    try:
        checkpoint.object_graph  # noqa: B018
    except DAMAGE as error:
        complain(f"variable names are not shown. {error}")
        has_roles = False
    return [
        (
            tensor,
            {
                "name": tensor.name,
                "dtype": tensor.dtype_name,
                "shape": tensor.shape,
                "size": tensor.size,
                "nbytes": tensor.nbytes,
                "variable_name": tensor.variable_name if has_roles else None,
                "object_path": tensor.object_path if has_roles else None,
                "is_optimizer_state": has_roles and tensor.is_optimizer_state,
            },
        )
        for tensor in checkpoint.values()
    ]


def _sum(rows: list[Row]) -> dict[str, int]:
    return {
        "tensors": len(rows),
        "values": sum(row["size"] for row in rows),
        "nbytes": sum(row["nbytes"] for row in rows),
    }


def _totals(rows: list[Row]) -> dict[str, dict[str, int]]:
    state = [row for row in rows if row["is_optimizer_state"]]
    weights = [row for row in rows if not row["is_optimizer_state"] and row["name"] != GRAPH_KEY]
    return {"total": _sum(rows), "weights": _sum(weights), "optimizer_state": _sum(state)}


def _sum_text(total: dict[str, int]) -> str:
    tensors, values = counted(total["tensors"], "tensor"), counted(total["values"], "value")
    return f"{tensors}, {values}, {size_text(total['nbytes'])}"


def _total_lines(totals: dict[str, dict[str, int]]) -> list[tuple[str, str]]:
    parts = (
        ["total", "weights", "optimizer_state"]
        if totals["optimizer_state"]["tensors"]
        else ["total"]
    )
    return [(part.replace("_", " "), _sum_text(totals[part])) for part in parts]


@click.command()
@click.argument("path")
@click.argument("globs", nargs=-1)
@click.option("--tree", is_flag=True, help="Group names by their slashes, with a size for each.")
@click.option("--long", "-l", is_flag=True, help="Add shards, offsets, checksums and slices.")
@choice_options
@json_option
@storage_option
def ls(
    path: str, globs: tuple[str, ...], tree: bool, long: bool, as_json: bool, **options: Any
) -> None:
    """List a checkpoint's tensors, or those whose key or variable name matches GLOBS."""
    if tree and long:
        raise click.UsageError("Choose one of --tree and --long.")
    matcher = Matcher(globs)
    with bundle.open(path, **options) as checkpoint:
        listed = [
            (tensor, row)
            for tensor, row in _rows(checkpoint)
            if matcher.admits(row["name"], row["variable_name"], row["object_path"])
        ]
    if globs and not listed:
        raise ValueError(f"no tensor in {checkpoint.prefix} matches {some(globs)}")
    rows = [row for _, row in listed]
    if as_json:
        tensors = [{**row, "pieces": [p._asdict() for p in t.pieces]} for t, row in listed]
        head = {"prefix": checkpoint.prefix, "format": checkpoint.format}
        say_json({**head, "tensors": tensors, **_totals(rows)})
        return
    if tree:
        say_table(_tree(rows), right=[3])
    else:
        say_table(_table(listed, long), right=[3, 4, 5] if long else [3])
    say("", *(f"{part}: {text}" for part, text in _total_lines(_totals(rows))))


def _cells(name: str, row: Row) -> list[str]:
    return [name, row["dtype"], shape_text(row["shape"]), size_text(row["nbytes"])]


def _table(listed: list[tuple[Tensor, Row]], long: bool) -> Iterator[list[str]]:
    named = any(row["variable_name"] for _, row in listed)
    yield [
        "NAME",
        "TYPE",
        "SHAPE",
        "SIZE",
        *["SHARD", "OFFSET", "CRC32C"] * long,
        *["VARIABLE"] * named,
    ]
    for tensor, row in listed:
        cells, variable = _cells(row["name"], row), [row["variable_name"] or ""] * named
        if not long:
            yield cells + variable
            continue
        places = [
            [str(p.shard_id), str(p.offset), "-" if p.crc32c is None else f"{p.crc32c:08x}"]
            for p in tensor.pieces
        ]
        if [piece.shape for piece in tensor.pieces] == [tensor.shape]:
            yield cells + places[0] + variable
            continue
        yield [*cells, "", "", "", *variable]
        for piece, place in zip(tensor.pieces, places, strict=True):
            extent = ", ".join(f"{start}:{start + length}" for start, length in piece.extent)
            size = size_text(piece.size)
            yield [f"  [{extent}]", "", shape_text(piece.shape), size, *place, *[""] * named]


def _tree(rows: list[Row]) -> Iterator[list[str]]:
    def parts(row: Row) -> list[str]:
        name: str = row["name"].removesuffix("/.ATTRIBUTES/VARIABLE_VALUE")
        return name.split("/", 31)

    sizes: dict[tuple[str, ...], int] = defaultdict(int)
    for row in rows:
        path = parts(row)
        for depth in range(1, len(path)):
            sizes[tuple(path[:depth])] += row["nbytes"]
    for row in sorted(rows, key=parts):
        path = parts(row)
        for depth in range(1, len(path)):
            if (size := sizes.pop(tuple(path[:depth]), None)) is not None:
                yield ["  " * (depth - 1) + path[depth - 1] + "/", "", "", size_text(size), ""]
        yield [*_cells("  " * (len(path) - 1) + path[-1], row), row["variable_name"] or ""]


@click.command()
@click.argument("path")
@json_option
@storage_option
def info(path: str, as_json: bool, storage_options: Any) -> int:
    """Summarise a checkpoint or a SavedModel."""
    status = 0
    with bundle.open(path, storage_options=storage_options) as checkpoint:
        rows = [row for _, row in _rows(checkpoint)]
        by_type = defaultdict(list)
        for row in rows:
            by_type[row["dtype"]].append(row)
        try:
            model = checkpoint.saved_model
        except DAMAGE as error:
            complain(str(error))
            model, status = None, 1
        others = others_beside(checkpoint)
    totals, types = _totals(rows), {name: _sum(by_type[name]) for name in sorted(by_type)}
    facts = {
        "prefix": checkpoint.prefix,
        "format": checkpoint.format,
        "shards": checkpoint.num_shards,
    }
    if as_json:
        rest = {"other_checkpoints": others, "saved_model": model and asdict(model)}
        say_json({**facts, **totals, "types": types, **rest})
        return status
    lines = [(name, str(value)) for name, value in facts.items()] + _total_lines(totals)
    lines += [(f"  {name}", _sum_text(total)) for name, total in types.items()]
    lines += [("other checkpoints", some(others, 20))] if others else []
    say_table(lines)
    for graph in model.meta_graphs if model else ():
        say("", *_graph_lines(graph))
    return status


def _graph_lines(graph: Any) -> Iterator[str]:
    version = f" (TensorFlow {graph.tensorflow_version})" if graph.tensorflow_version else ""
    yield f"graph tagged {some(graph.tags) or 'with nothing'}{version}"
    for name, signature in graph.signatures.items():
        yield f"  signature {name}"
        for side, specs in ("input ", signature.inputs), ("output", signature.outputs):
            for key, spec in specs.items():
                what = spec.type_spec or f"{spec.dtype_name} {shape_text(spec.shape)}"
                encoding = "" if spec.encoding == "dense" else f"{spec.encoding} "
                yield f"    {side} {key}: {encoding}{what} ({', '.join(spec.tensor_names)})"
    for asset in graph.assets:
        yield f"  asset {asset.filename}{'' if asset.path else ' (leads out of the folder)'}"
    for saveable in graph.saveables:
        yield f"  saveable {saveable.object_path}: {some(saveable.checkpoint_keys)}"
