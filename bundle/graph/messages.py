"""Parsing a graph file: a bare GraphDef, a MetaGraphDef or a SavedModel, binary or text.

A frozen graph is mostly the bytes of its weights. Those stay in the file, and the parsed message
only says where they are. Nothing in a graph is imported or run.
"""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from google.protobuf.message import DecodeError

from bundle.errors import CorruptError, UnsupportedError

if TYPE_CHECKING:
    from bundle.pb import model_pb2 as pb

Kind = Literal["graph", "meta", "saved_model"]

LARGEST_BINARY = 2**31 - 1
"""Protobuf's own limit."""
LARGEST_TEXT = 256 << 20
# Protobuf's parser for text is written in Python, and takes some seconds for a million tokens.
_MOST_TOKENS = 5_000_000
_MOST_NODES = 2_000_000
_LONGEST_FUNCTION_NAME = 4096

_SIZE = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_NODE = rb"\x0a" + _SIZE + rb"\x0a" + _SIZE + rb"[\w.][\w./>@ -]*\x12[\x01-\x7f][A-Z_]"
_TEXT_START = rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*)*+"
_STARTS: list[tuple[Kind, bytes, bool]] = [
    ("graph", _TEXT_START + rb"(?:node|library|versions)\s*:?\s*[{<]", True),
    ("meta", _TEXT_START + rb"(?:meta_info_def|graph_def)\s*:?\s*[{<]", True),
    (
        "saved_model",
        _TEXT_START + rb"(?:saved_model_schema_version\s*:|meta_graphs\s*:?\s*[{<])",
        True,
    ),
    ("graph", _NODE, False),
    ("saved_model", rb"\x08\x01\x12" + _SIZE + rb"[\x0a\x12]", False),
    # A MetaGraphDef starts with a list of ops, with tags or a version, or with its graph.
    (
        "meta",
        rb"\x0a" + _SIZE + rb"(?:\x0a\x00)?\x12" + _SIZE + rb"\x0a" + _SIZE + rb"\x0a.[A-Z_]",
        False,
    ),
    ("meta", rb"\x0a" + _SIZE + rb"(?:\x12\x00)?[\x22\x2a][\x01-\x3f]\w", False),
    ("meta", rb"(?:\x0a\x00)?\x12" + _SIZE + _NODE, False),
]
_TOKEN = re.compile(
    r"(?:[\w.+-]++"
    r"""|(?P<string>"(?:[^"\\\n]++|\\.)*+"|'(?:[^'\\\n]++|\\.)*+')|(?P<unclosed>["'])"""
    r"|(?P<comment>(?:#[^\n]*+\s*+)++)"
    r"|\[type\.googleapis\.com/(?P<type>[\w.]++)\]"
    r"|\S)\s*+"
)
_STRING_PART = re.compile(r"(?:[^\\]|\\(?:[0-7]{1,3}|x[0-9a-fA-F]{1,2}|u.{4}|U.{8}|.)){1,2000}")
_LONG_STRING = 8000


def _sniff(head: bytes) -> tuple[Kind, bool] | None:
    found = (
        (kind, is_text) for kind, start, is_text in _STARTS if re.match(start, head, re.DOTALL)
    )
    return next(found, None)


def kind_of(head: bytes) -> Kind | None:
    """Which of the three a file that begins with these bytes is, if any."""
    return found[0] if (found := _sniff(head)) else None


def parse(
    head: bytes, name: str, whole: Callable[[], bytes], slim: Callable[[Any], bytes]
) -> tuple[Kind, pb.SavedModel]:
    """What a file is, and its graphs as a SavedModel would hold them.

    `whole` reads all of a text file. `slim` reads a binary one, given its message's descriptor.
    """
    from google.protobuf import text_format

    from bundle.pb import model_pb2 as pb

    by_name: Kind = "meta" if name.endswith(".meta") else "graph"
    by_name = "saved_model" if name.startswith("saved_model.") else by_name
    kind, is_text = _sniff(head) or (by_name, name.endswith(".pbtxt"))
    model = pb.SavedModel()
    message: Any = model
    if kind != "saved_model":
        message = model.meta_graphs.add() if kind == "meta" else model.meta_graphs.add().graph_def
    try:
        if is_text:
            text_format.Merge(_digestible(whole()), message, allow_unknown_field=True)
        else:
            message.ParseFromString(slim(message.DESCRIPTOR))
    except (DecodeError, CorruptError, text_format.ParseError, RecursionError) as error:
        if isinstance(error, CorruptError) and error.kind == "bad-archive":
            raise
        reason = "the graph file does not parse: it is truncated, or was changed as if it were text"
        raise CorruptError(reason, kind="bad-graph", remedy=_remedy(kind)) from None
    if not model.meta_graphs or (kind != "saved_model" and not model.meta_graphs[0].graph_def.node):
        raise CorruptError("the graph file holds no graph", kind="bad-graph", remedy=_remedy(kind))
    _check_size(model)
    return kind, model


def _check_size(model: pb.SavedModel) -> None:
    graphs = [meta.graph_def for meta in model.meta_graphs]
    nodes = sum(len(graph.node) for graph in graphs)
    for function in (function for graph in graphs for function in graph.library.function):
        nodes += len(function.node_def)
        # The name of a function is repeated in that of each of its constants.
        if len(function.signature.name) > _LONGEST_FUNCTION_NAME:
            reason = f"a function's name has over {_LONGEST_FUNCTION_NAME:,} characters"
            raise UnsupportedError(reason)
    if nodes > _MOST_NODES:
        raise UnsupportedError(f"the graph has over {_MOST_NODES:,} nodes")


def _remedy(kind: Kind) -> str | None:
    # A bare graph is all there is, so it cannot be said that its tensors still load.
    return "Download or copy it again, as binary." if kind == "graph" else None


def _digestible(data: bytes) -> str:
    """The same tokens, in a form that protobuf's parser can take.

    It needs over 100 bytes of memory for each character of a string, or of a run of spaces.
    """
    text, out = data.decode("utf-8-sig", "replace").lstrip(), io.StringIO()
    for count, match in enumerate(_TOKEN.finditer(text)):
        if count == _MOST_TOKENS:
            raise UnsupportedError(f"a graph in text format has over {_MOST_TOKENS:,} tokens")
        token, kind = match[0].rstrip(), match.lastgroup
        if kind == "unclosed":
            raise CorruptError("a string has no end")
        if kind == "type":
            # The parser would look these types up under TensorFlow's names.
            token = "spelled_out" if match["type"] == "tensorflow.AssetFileDef" else "other"
        elif kind == "string" and len(token) >= _LONG_STRING:
            # The parser joins strings that follow each other.
            quote = token[0]
            token = quote + f"{quote} {quote}".join(_STRING_PART.findall(token[1:-1])) + quote
        if kind != "comment":
            out.write(token + " ")
    return out.getvalue()
