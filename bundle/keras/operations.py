"""The TensorFlow functions that Keras 2 let a functional model call, as `keras.ops`.

Each has the argument names of TensorFlow's. A call with any other argument is refused.
"""

from collections.abc import Callable
from typing import Any

from keras import ops


def _binary(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda x, y: function(x, y)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axis=None, keepdims=False: function(x, axis=axis, keepdims=keepdims)


def _unary(function: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda x: function(x)


def _index(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return tuple(map(_index, item))
    if isinstance(item, dict):
        is_ellipsis = item.get("class_name") == "__ellipsis__"
        return ... if is_ellipsis else slice(item["start"], item["stop"], item["step"])
    return item


OPERATIONS: dict[str, Callable[..., Any]] = {
    "__operators__.add": _binary(ops.add),
    "math.add": _binary(ops.add),
    "math.subtract": _binary(ops.subtract),
    "math.multiply": _binary(ops.multiply),
    "math.truediv": _binary(ops.true_divide),
    "math.maximum": _binary(ops.maximum),
    "math.minimum": _binary(ops.minimum),
    "math.negative": _unary(ops.negative),
    "math.abs": _unary(ops.abs),
    "math.exp": _unary(ops.exp),
    "math.log": _unary(ops.log),
    "math.sqrt": _unary(ops.sqrt),
    "math.square": _unary(ops.square),
    "math.tanh": _unary(ops.tanh),
    "math.sigmoid": _unary(ops.sigmoid),
    "nn.relu": _unary(ops.relu),
    "nn.relu6": _unary(ops.relu6),
    "math.reduce_mean": _reduction(ops.mean),
    "math.reduce_sum": _reduction(ops.sum),
    "math.reduce_max": _reduction(ops.max),
    "math.reduce_min": _reduction(ops.min),
    "nn.softmax": lambda x, axis=None: ops.softmax(x, -1 if axis is None else axis),
    "concat": lambda values, axis: ops.concatenate(values, axis),
    "stack": lambda values, axis=0: ops.stack(values, axis),
    "expand_dims": lambda x, axis: ops.expand_dims(x, axis),
    "compat.v1.squeeze": lambda x, axis: ops.squeeze(x, axis),
    "compat.v1.transpose": lambda x, perm=None, conjugate=False: ops.transpose(x, perm),
    "reshape": lambda x, shape: ops.reshape(x, tuple(shape)),
    "cast": lambda x, dtype: ops.cast(x, dtype),
    "__operators__.getitem": lambda x, slice_spec: x[_index(slice_spec)],
}
