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
from bundle.graph import architecture
from bundle.reading.checkpoint import Checkpoint, Tensor, kind_of, model_of, others_beside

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
                "kind": kind_of(tensor) if has_roles else None,
            },
        )
        for tensor in checkpoint.values()
    ]


def _say_notes(checkpoint: Checkpoint) -> None:
    for note in model_of(checkpoint).notes():
        complain(f"note: {note}")


def _sum(rows: list[Row]) -> dict[str, int]:
    return {
        "tensors": len(rows),
        "values": sum(row["size"] for row in rows),
        "nbytes": sum(row["nbytes"] for row in rows),
    }


def _totals(rows: list[Row]) -> dict[str, dict[str, int]]:
    kinds = {"weights": "weight", "optimizer_state": "optimizer", "moving_averages": "average"}
    by_kind = {
        part: _sum([row for row in rows if row["kind"] == kind]) for part, kind in kinds.items()
    }
    return {"total": _sum(rows), **by_kind}


def _sum_text(total: dict[str, int]) -> str:
    tensors, values = counted(total["tensors"], "tensor"), counted(total["values"], "value")
    return f"{tensors}, {values}, {size_text(total['nbytes'])}"


def _total_lines(totals: dict[str, dict[str, int]]) -> list[tuple[str, str]]:
    parts = [part for part in totals if part == "total" or totals[part]["tensors"]]
    if totals["weights"] == totals["total"]:
        parts = ["total"]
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
        _say_notes(checkpoint)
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
@choice_options
@json_option
@storage_option
def info(path: str, as_json: bool, **options: Any) -> int:
    """Summarise a checkpoint or a model."""
    from bundle.graph.operations import outline

    status = 0
    try:
        checkpoint = bundle.open(path, **options)
    except bundle.CheckpointNotFoundError as error:
        if error.kind != "no-values":
            raise
        complain(f"note: {error}")
        checkpoint = bundle.open(path, **{**options, "constants": True})
    with checkpoint:
        rows = [row for _, row in _rows(checkpoint)]
        by_type = defaultdict(list)
        for row in rows:
            by_type[row["dtype"]].append(row)
        try:
            model, outlines, config = None, [], None
            model = checkpoint.saved_model
            outlines = [outline(meta.graph_def) for meta in model_of(checkpoint).meta_graphs]
            config = model_of(checkpoint).architecture
        except DAMAGE as error:
            complain(str(error))
            status = 1
        layers = list(architecture.layers(config)) if config else []
        _say_notes(checkpoint)
        others = others_beside(checkpoint)
    totals, types = _totals(rows), {name: _sum(by_type[name]) for name in sorted(by_type)}
    facts = {
        "prefix": checkpoint.prefix,
        "format": checkpoint.format,
        "shards": checkpoint.num_shards,
    }
    if as_json:
        rest = {"other_checkpoints": others, "saved_model": model and asdict(model)}
        graphs = {"graphs": list(map(asdict, outlines)), "layers": [x._asdict() for x in layers]}
        say_json({**facts, **totals, "types": types, **rest, **graphs})
        return status
    lines = [(name, str(value)) for name, value in facts.items()] + _total_lines(totals)
    lines += [(f"  {name}", _sum_text(total)) for name, total in types.items()]
    lines += [("other checkpoints", some(others, 20))] if others else []
    say_table(lines)
    for number, graph_outline in enumerate(outlines):
        graph = model.meta_graphs[number] if model else None
        say("", *(_graph_lines(graph) if graph else ["graph"]))
        say(*_outline_lines(graph_outline, with_ends=not (graph and graph.signatures)))
    if layers:
        say("", "layers")
        say_table(["  " * (layer.depth + 1) + layer.name, layer.class_name] for layer in layers)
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


def _outline_lines(outline: Any, with_ends: bool) -> Iterator[str]:
    if with_ends:
        for name, spec in outline.inputs.items():
            yield f"  input  {name}: {spec.dtype_name} {shape_text(spec.shape)}"
        yield from (f"  output {name} ({op})" for name, op in outline.outputs.items())
    yield "  ops: " + ", ".join(f"{op} {count:,}" for op, count in outline.ops.items())
    if outline.ops_that_touch_files:
        yield "  ops that touch files: " + ", ".join(outline.ops_that_touch_files)
    if outline.ops_that_run_python:
        yield "  ops that run Python: " + ", ".join(outline.ops_that_run_python)
